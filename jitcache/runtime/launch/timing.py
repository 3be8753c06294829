"""Timing a kernel on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from jitcache.errors import UsageError
from jitcache.runtime.memory.allocation import count_of

if TYPE_CHECKING:
    from jitcache.runtime.launch.launch import Launch

__all__ = ["Timing", "measure"]

_BUDGET_SECONDS = 0.1


class Timing(NamedTuple):
    """How long a kernel takes, in seconds. `spread` is the width of the middle half of the runs."""

    median: float
    spread: float
    minimum: float
    runs: int

    def __repr__(self) -> str:
        scale, unit = (1, "s") if self.median >= 1 else (1e3, "ms") if self.median >= 1e-3 else (1e6, "µs")
        median, spread, minimum = (f"{value * scale:.2f} {unit}" for value in self[:3])
        return f"median {median}, spread {spread}, fastest {minimum} ({self.runs} runs)"


def measure(launch: Launch, warmup: int, repeat: int | None) -> Timing:
    """Run a launch many times. With no `repeat`, as often as fits in a tenth of a second, from 5 to 1,000 times."""
    import statistics

    if repeat is not None and count_of(repeat, "repeat") < 1:
        raise UsageError("repeat must be at least 1")
    launch.before()
    for _ in range(count_of(warmup, "warmup")):
        launch.enqueue()
    if repeat is None:
        repeat = max(5, round(_BUDGET_SECONDS / max(launch.enqueue_timed()(), _BUDGET_SECONDS / 1000)))
    runs = [launch.enqueue_timed() for _ in range(repeat)]
    launch.after(copy_back=False)
    times = [seconds() for seconds in runs]
    low, median, high = statistics.quantiles(times, method="inclusive") if repeat > 1 else times * 3
    return Timing(median, high - low, min(times), repeat)
