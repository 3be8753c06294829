"""Times a kernel on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from jitcache.core.durations import format_duration
from jitcache.errors import UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.attributes import fixed_attribute
from jitcache.runtime.cuda.context import relaxed_mode
from jitcache.runtime.cuda.device import Resource
from jitcache.runtime.cuda.stream import Event, Stream, abandon_capture, end_capture
from jitcache.runtime.launch.uses import RecordedArguments, Snapshot, outputs_of
from jitcache.runtime.memory.allocation import mem_alloc

if TYPE_CHECKING:
    from jitcache.runtime.launch.python_path import Launch

_BUDGET_SECONDS = 0.1
_FEWEST_RUNS, _MOST_RUNS = 5, 1000
#: A short kernel that needs no reset runs this many times in one graph, to spread the cost of the two events.
_RUNS_IN_A_GRAPH = 20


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
        median, spread, minimum = (format_duration(value, unit_of=self.median) for value in self[:3])
        return f"median {median}, spread {spread}, fastest {minimum} ({self.runs} runs)"


class Reset:
    """What comes before each timed run: restoring a snapshot, and then flushing the L2 cache. Either is optional."""

    def __init__(self, snapshot: Snapshot | None, flush_cache: bool, device: int) -> None:
        self._snapshot = snapshot
        self._filler = mem_alloc(fixed_attribute(device, "L2_CACHE_SIZE")) if flush_cache else None

    def enqueue(self, stream: int) -> None:
        if self._snapshot:
            self._snapshot.restore(stream)
        if self._filler is not None:
            api.call("cuMemsetD8Async", int(self._filler), 0, self._filler.nbytes, stream)


class TimedGraph(Resource):
    """A CUDA graph that resets, and then launches a kernel `runs` times between two events."""

    def __init__(self, launch: Launch, reset: Reset, runs: int = 1) -> None:
        stream = Stream(api.NON_BLOCKING)
        self._launch, self._reset, self._runs, self._events = launch, reset, runs, (Event(), Event())
        api.call("cuStreamBeginCapture", stream._handle, relaxed_mode())
        try:
            reset.enqueue(stream._handle)
            api.call("cuEventRecordWithFlags", self._events[0].handle, stream._handle, api.EVENT_IN_GRAPH)
            for _ in range(runs):
                launch.enqueue(stream._handle)
            api.call("cuEventRecordWithFlags", self._events[1].handle, stream._handle, api.EVENT_IN_GRAPH)
        except BaseException:
            abandon_capture(stream._handle)
            raise
        self._handle = end_capture(stream._handle)
        self._own(self._handle, "cuGraphExecDestroy")

    def sample(self) -> float:
        """Run the graph on the launch's stream, wait for it, and return the seconds of one run of the kernel."""
        api.call("cuGraphLaunch", self._handle, self._launch.stream)
        api.call("cuStreamSynchronize", self._launch.stream)
        return self._events[1].time_since(self._events[0]) / 1000 / self._runs


class TimedCalls(NamedTuple):
    """Like `TimedGraph`, for a host function that cannot be captured. Its time includes any for which the GPU idles."""

    launch: Launch
    reset: Reset

    def sample(self) -> float:
        self.reset.enqueue(self.launch.stream)
        return self.launch.enqueue_timed()()


def measure(
    launch: Launch, warmup: int, repeat: int | None, graph: bool, flush_cache: bool, restored: RecordedArguments | None
) -> Timing:
    """Time a launch as `Function.benchmark` describes. With `restored`, its arguments, outputs are restored."""
    import statistics

    if repeat is not None and count_of(repeat, "repeat") < 1:
        raise UsageError("repeat must be at least 1")
    warmup = count_of(warmup, "warmup")
    launch.refuse_timing_in_capture()
    launch.before()
    snapshot = Snapshot(outputs_of(restored), launch.stream) if restored else None
    reset = Reset(snapshot, flush_cache, launch.loaded_kernel.device)

    def by_events() -> Callable[[], float]:
        reset.enqueue(launch.stream)
        return launch.enqueue_timed()

    try:
        for _ in range(warmup):
            reset.enqueue(launch.stream)
            launch.enqueue()
        trial_seconds = max(by_events()(), _BUDGET_SECONDS / _MOST_RUNS) if repeat is None or graph else 0
        runs = _RUNS_IN_A_GRAPH if graph and not (snapshot or flush_cache) and trial_seconds < 1e-3 else 1
        repeat = repeat or max(_FEWEST_RUNS, round(_BUDGET_SECONDS / trial_seconds / runs))
        if graph:
            timed = TimedGraph(launch, reset, runs)
            times = [timed.sample() for _ in range(repeat)]
        else:
            times = [seconds() for seconds in [by_events() for _ in range(repeat)]]
    finally:
        if snapshot:
            snapshot.restore_and_wait(launch.stream)
    launch.after(copy_back=False)
    low, median, high = statistics.quantiles(times, method="inclusive") if repeat > 1 else times * 3
    return Timing(median, high - low, min(times), repeat)
