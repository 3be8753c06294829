"""Running candidates on a call's own arrays, each from the same data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitcache.errors import UsageError
from jitcache.modules.module import Function, Module
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.outputs import Output, Snapshot, outputs_of
from jitcache.runtime.launch.python_path import Launch
from jitcache.runtime.launch.timing import Reset, TimedGraph
from jitcache.tuning.comparison import Expected
from jitcache.tuning.problem import Problem


def outputs_for(function: Function, launch: Launch, args: Sequence[Any]) -> list[Output]:
    """What a launch may write. Raises `ArgumentError` if that cannot be restored."""
    return outputs_of(function._recorded_arguments(args, launch.loaded_kernel.device))


class Bench:
    """A call's outputs, a copy of what they held, and a copy of what they should hold. Call `close` at the end.

    `function` and `launch` are those of any candidate. `comparing` gives the module of `comparison_job`.
    """

    def __init__(
        self, problem: Problem, function: Function, launch: Launch, args: Sequence[Any], comparing: Callable[[], Module]
    ) -> None:
        self._problem, self._kernel, self._args = problem, function.kernel, args
        self._stream, self._device = launch.stream, launch.loaded_kernel.device
        self._outputs = outputs_for(function, launch, args)
        if problem.reference and any(is_handler(output.use.array) for output in self._outputs):
            raise UsageError("reference= writes the outputs where the kernel does, so pass device arrays for them")
        self._module = comparing()
        launch.before()
        api.call("cuStreamSynchronize", self._stream)  # An earlier kernel's fault must not be laid on a candidate.
        self._original = Snapshot(self._outputs, self._stream)
        self._reset = Reset(self._original, problem.flush_cache, self._device)
        self._expected: Expected | None = None
        #: The original data as the right outputs, if they pass for those.
        self._unchanged: Expected | None = None
        #: Whether a candidate that does nothing would pass all the same.
        self.proves_nothing = False

    def covers(self, outputs: Sequence[Output]) -> bool:
        """Whether all of these outputs are restored between runs."""
        return {output.region for output in outputs} <= {output.region for output in self._outputs}

    def _start(self, cleared: Expected | None = None) -> None:
        """Put back the original data, and then set the outputs that `cleared` checks to zeros."""
        self._original.restore(self._stream)
        if cleared:
            cleared.clear_outputs()

    def run(self, launch: Launch) -> None:
        """Run a candidate, and wait for it."""
        launch.place_handlers()
        launch.enqueue_and_wait(self._stream)

    def run_reference(self, reference: Callable[..., object]) -> None:
        """Have the user's function write the outputs, and wait for whichever stream its library uses."""
        api.call("cuStreamSynchronize", self._stream)
        reference(*self._args)
        for stream in {0, self._stream, *current_streams(self._device)}:
            api.call("cuStreamSynchronize", stream)

    @property
    def knows_outputs(self) -> bool:
        return self._expected is not None

    def learn_outputs(self, write: Callable[[], None]) -> None:
        """Find the right outputs, which `write` makes from the data that it finds.

        If the original data would pass for them, so would a candidate that does nothing. That is so if the outputs were
        right already, or change very little. Candidates are then also run from outputs of zeros.
        """
        expected: Expected | None
        expected, passes_idle = self._outputs_from(write)
        if passes_idle:
            expected = None  # Its copy is freed first. The original stands for it, and is one tolerance away.
            self._unchanged = Expected(self._problem, self._kernel, self._original, self._stream, self._module, slack=2)
            expected, self.proves_nothing = self._outputs_from(write)
        self._expected = expected

    def _outputs_from(self, write: Callable[[], None]) -> tuple[Expected, bool]:
        """What `write` makes of the data, and whether the data would pass for that."""
        self._start(self._unchanged)
        write()
        copy = Snapshot(self._outputs, self._stream)
        expected = Expected(self._problem, self._kernel, copy, self._stream, self._module)
        self._start(self._unchanged)
        return expected, expected.checks_anything and not expected.mismatch()

    def mismatch(self, launch: Launch) -> str | None:
        """Run a candidate, and say how its outputs differ from the right ones."""
        for cleared, expected in ((None, self._unchanged), (self._unchanged, self._expected)):
            if expected:
                self._start(cleared)
                self.run(launch)
                if found := expected.mismatch():
                    return f"{found}, when the outputs start as zeros" if cleared else found
        return None

    def graph(self, launch: Launch) -> TimedGraph:
        """A graph that times one run of a candidate on the original data."""
        launch.place_handlers()
        return TimedGraph(launch, self._reset)

    def close(self) -> None:
        """Put the outputs back as they were, unless a fault has ended the context, and free the copies."""
        self._original.restore_and_wait(self._stream)
        del self._original, self._reset, self._expected, self._unchanged  # A traceback may keep this object.
