"""Running candidates on a call's own arrays, each from the same data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitcache.errors import UsageError
from jitcache.modules.module import Function, Module
from jitcache.runtime.cuda import api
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
        self._comparing, self._stream = comparing, launch.stream
        self._outputs = outputs_for(function, launch, args)
        if problem.reference and any(is_handler(output.use.array) for output in self._outputs):
            raise UsageError("reference= writes the outputs where the kernel does, so pass device arrays for them")
        launch.before()
        api.call("cuStreamSynchronize", self._stream)  # An earlier kernel's fault must not be laid on a candidate.
        self._original = Snapshot(self._outputs, self._stream)
        self._reset = Reset(self._original, problem.flush_cache, launch.loaded_kernel.device)
        self.expected: Expected | None = None

    def covers(self, outputs: Sequence[Output]) -> bool:
        """Whether all of these outputs are restored between runs."""
        return {output.region for output in outputs} <= {output.region for output in self._outputs}

    def run(self, launch: Launch) -> None:
        """Run a candidate on the original data, and wait for it."""
        self._original.restore(self._stream)
        launch.place_handlers()
        launch.enqueue(self._stream)
        api.call("cuStreamSynchronize", self._stream)

    def run_reference(self, reference: Callable[..., object]) -> None:
        """Have the user's function write the outputs, on whichever stream its library uses."""
        self._original.restore(self._stream)
        api.call("cuStreamSynchronize", self._stream)
        reference(*self._args)
        api.call("cuCtxSynchronize")

    def expect_present_outputs(self) -> None:
        """Take the outputs as they are now for the right ones."""
        tolerances = self._problem.rtol, self._problem.atol
        self.expected = Expected(self._kernel, self._outputs, self._stream, self._comparing(), *tolerances)

    def graph(self, launch: Launch) -> TimedGraph:
        """A graph that times one run of a candidate on the original data."""
        launch.place_handlers()
        return TimedGraph(launch, self._reset)

    def close(self) -> None:
        """Put the outputs back as they were, unless a fault has ended the context."""
        if api.is_usable():
            self._original.restore(self._stream)
            api.call("cuStreamSynchronize", self._stream)
