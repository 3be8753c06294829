"""Timing a kernel on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from jitcache.errors import UsageError
from jitcache.runtime.cuda.api import count_of

if TYPE_CHECKING:
    from jitcache.runtime.launch.python_path import Launch

_BUDGET_SECONDS = 0.1
_FEWEST_RUNS, _MOST_RUNS = 5, 1000


class Timing(NamedTuple):
    """How long a kernel takes, as `Function.benchmark` returns it.

    Attributes:
        median: The median of the runs, in seconds.
        spread: Their interquartile range, in seconds.
        minimum: The fastest run, in seconds.
        runs: How many runs were timed.
    """

    median: float
    spread: float
    minimum: float
    runs: int

    def __repr__(self) -> str:
        scale, unit = (1, "s") if self.median >= 1 else (1e3, "ms") if self.median >= 1e-3 else (1e6, "µs")
        median, spread, minimum = (f"{value * scale:.2f} {unit}" for value in self[:3])
        return f"median {median}, spread {spread}, fastest {minimum} ({self.runs} runs)"


def measure(launch: Launch, warmup: int, repeat: int | None) -> Timing:
    """Time `repeat` runs of a launch. With None, time as many as fit in a tenth of a second, from 5 to 1,000."""
    import statistics

    if repeat is not None and count_of(repeat, "repeat") < 1:
        raise UsageError("repeat must be at least 1")
    launch.before()
    for _ in range(count_of(warmup, "warmup")):
        launch.enqueue()
    if repeat is None:
        trial_seconds = max(launch.enqueue_timed()(), _BUDGET_SECONDS / _MOST_RUNS)
        repeat = max(_FEWEST_RUNS, round(_BUDGET_SECONDS / trial_seconds))
    runs = [launch.enqueue_timed() for _ in range(repeat)]
    launch.after(copy_back=False)
    times = [seconds() for seconds in runs]
    low, median, high = statistics.quantiles(times, method="inclusive") if repeat > 1 else times * 3
    return Timing(median, high - low, min(times), repeat)
