"""Runs configs on a call's own arrays, each from the same data, and checks their outputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitcache.errors import KernelError, LaunchError, LogicError, UsageError
from jitcache.modules.debug.addresses import variables_of
from jitcache.modules.module import Function
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.status import STICKY
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.outputs import Output, Snapshot, distinct, outputs_of
from jitcache.runtime.launch.python_path import Launch
from jitcache.runtime.launch.timing import Reset, TimedGraph
from jitcache.runtime.launch.uses import ArrayUse
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.tuning import comparison, verdicts
from jitcache.tuning.candidates import Build
from jitcache.tuning.comparers import Comparer, DeviceComparer, HostComparer
from jitcache.tuning.comparison import Expected
from jitcache.tuning.hazards import Hazards, hazards_of
from jitcache.tuning.overruns import written_around
from jitcache.tuning.problem import Problem


@dataclass(eq=False)
class Run:
    """A config that is ready to be launched on a call's arguments."""

    label: str
    build: Build
    function: Function
    launch: Launch

    @property
    def hazards(self) -> Hazards:
        return hazards_of(self.build, self.function.kernel.symbol)


class RunFailed(Exception):
    """A run was refused, wrote astray or faulted. `error` is for its trial. `fault` is to be raised if it is set."""

    def __init__(self, run: Run, error: str, fault: KernelError | None = None) -> None:
        self.run, self.error, self.fault = run, error, fault


class Bench:
    """A call's outputs, a copy of what they held, and a copy of what they should hold. Call `close` at the end.

    The outputs are what the reference or any run so far may write, so they grow. `first` is any config, and `kernels`
    are those of `load_kernels`.
    """

    def __init__(self, problem: Problem, args: Sequence[Any], first: Run, kernels: dict[str, Any]) -> None:
        self._problem, self._args, self._kernel = problem, args, first.function.kernel
        self._stream, self._device = first.launch.stream, first.launch.loaded_kernel.device
        self._comparer: Comparer = DeviceComparer(kernels, self._stream) if kernels else HostComparer(self._stream)
        self._uses: list[ArrayUse] = first.function._recorded_arguments(args, self._device).uses
        if problem.reference and any(is_handler(use.array) and hasattr(use.array, "post_call") for use in self._uses):
            raise UsageError("reference= writes the outputs where the kernel does, so pass device arrays for them")
        first.launch.before()
        api.call("cuStreamSynchronize", self._stream)  # An earlier kernel's fault must not be laid on a config.
        self._original = Snapshot([], self._stream)
        self._reset: Reset | None = None
        #: For each run that was admitted, its module's device variables and a copy of each.
        self._variables: dict[Run, list[tuple[range, Any]]] = {}
        self._synchronizes = self._swaps = False
        #: The right outputs for the call's data, and for that data with the numbers changed that were right already.
        self._expected: Expected | None = None
        self._disturbed: Expected | None = None
        #: The run that gave those, or None for the reference; and one that stands in for the reference in the latter.
        self._standard: Run | None = None
        self._stand_in: Run | None = None
        #: It goes up when a run that has passed might no longer do so.
        self.generation = 0
        #: Whether a wrong config would pass too, on this data.
        self.proves_nothing = False

    @property
    def has_outputs(self) -> bool:
        return bool(self._expected and self._expected.checks_anything)

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        """Turn the errors of a launch into `RunFailed`."""
        try:
            yield
        except (LaunchError, LogicError) as error:
            line = str(error).splitlines()[0]
            if isinstance(error, KernelError) and error.code is None:
                raise RunFailed(run, f"{verdicts.STRAYED}: {line}") from None
            if error.code not in STICKY:
                raise RunFailed(run, f"{verdicts.UNFIT}: {error}") from None
            fault = verdicts.fault(self._problem.recipe.name, run.label, error)
            raise RunFailed(run, f"{verdicts.FAULTED}: {line.partition('. ')[0]}", fault) from None

    def _forget_outputs(self) -> None:
        self.generation += 1
        self._expected = self._disturbed = None

    def _add(self, outputs: Sequence[Output]) -> None:
        """Restore and compare these from now on. The data must be the original."""
        for output in outputs:
            if all(output.region != each.region for each in self._original.outputs):
                self._original.add(output, self._stream)
                self._forget_outputs()

    def _admit(self, run: Run) -> None:
        """Save all that a config writes, before it first runs on the call's own arrays."""
        if run in self._variables:
            return
        arguments = run.function._recorded_arguments(self._args, self._device)
        self._original.restore(self._stream)
        self._add(outputs_of(arguments))
        self._variables[run] = [(each, mem_alloc(len(each))) for each in variables_of(run.function._loader)]
        for variable, copy in self._variables[run]:
            api.call("cuMemcpyAsync", int(copy), variable.start, len(variable), self._stream)
        _, synchronizes, swaps = run.hazards
        self._synchronizes, self._swaps = self._synchronizes or synchronizes, self._swaps or swaps
        run.launch.place_handlers()
        with self.running(run):
            around = written_around(run.launch, arguments.uses, self._comparer, self._stream)
        self._original.restore(self._stream)
        self._add(around)

    def _restore_variables(self, run: Run) -> None:
        for variable, copy in self._variables[run]:
            api.call("cuMemcpyAsync", variable.start, int(copy), len(variable), self._stream)

    def _write(self, run: Run | None) -> None:
        """Have a config or else the reference write the outputs, and wait for it."""
        if run:
            self._restore_variables(run)
            with self.running(run):
                run.launch.enqueue_and_wait(self._stream)
        elif self._problem.reference:
            api.call("cuStreamSynchronize", self._stream)
            try:
                self._problem.reference(*self._args)
            finally:
                for stream in {0, self._stream, *current_streams(self._device)}:
                    api.call("cuStreamSynchronize", stream)

    def _outputs_now(self) -> Expected:
        copy = Snapshot(self._original.outputs, self._stream)
        return Expected(self._problem, self._kernel, copy, self._uses, self._comparer)

    def _inputs(self) -> list[Output]:
        regions = {output.region for output in self._original.outputs}
        return [each for each in distinct(self._uses) if each.region not in regions]

    def _learn_with_reference(self) -> None:
        """Learn the right outputs. An array that the reference changes is an output, even if no config writes it."""
        while not self._expected:
            self._original.restore(self._stream)
            exposed = [each for each in self._inputs() if not (each.use.view.readonly or is_handler(each.use.array))]
            inputs = Snapshot(exposed, self._stream)
            try:
                self._learn(None)
            finally:
                self._original.restore_and_wait(self._stream)
                if api.is_usable() and (changed := comparison.changed_outputs(inputs, self._comparer)):
                    inputs.restore(self._stream, changed)
                    self._add(changed)

    def _learn(self, standard: Run | None) -> None:
        """Learn the right outputs from a config, or else from the reference.

        A config could skip a number that is right already. So those are changed for a second run, if there are any.
        """
        self._original.restore(self._stream)
        self._write(standard)
        expected = self._outputs_now()
        expected.spare_integers(self._synchronizes, self._swaps)
        self._original.restore(self._stream)
        is_idle = not expected.mismatch()
        if not standard:
            expected.stop_sparing_what_is_overwritten(functools.partial(self._write, None))
            self._original.restore(self._stream)
        disturbed = None
        if expected.disturb():
            self._write(self._stand_in or standard)
            disturbed = self._outputs_now()
            self._original.restore(self._stream)
            expected.disturb()
            is_idle = is_idle and not disturbed.mismatch()
        self._expected, self._disturbed, self._standard = expected, disturbed, standard
        if expected.checks_anything:
            is_blank = expected.is_blank() and (not disturbed or disturbed.is_blank())
            is_zero = functools.partial(comparison.is_zero, comparer=self._comparer)
            self.proves_nothing = is_idle or (is_blank and any(is_zero(each.region) for each in self._inputs()))
        else:
            self.proves_nothing = any(map(self._could_be_compared, self._uses))

    def _could_be_compared(self, use: ArrayUse) -> bool:
        name = self._kernel.params[use.position].name
        return bool(use.is_writable and use.view.nbytes and name not in self._problem.ignore)

    def mismatch(self, run: Run, standard: Run | None) -> str | None:
        """Run a config, and say how its outputs differ from those of `standard`, or of the reference if that is None.

        Raises `RunFailed` for either config.
        """
        for each in filter(None, (standard, run)):
            self._admit(each)
        if standard is not self._standard:
            self._forget_outputs()
        if not self._expected:
            learn: Callable[[], None] = (
                functools.partial(self._learn, standard) if standard else self._learn_with_reference
            )
            learn()
        if run is standard or not self._expected:
            return None
        self._original.restore(self._stream)
        self._write(run)
        if (found := self._expected.mismatch()) or not self._disturbed:
            return found
        self._original.restore(self._stream)
        self._expected.disturb()
        self._write(run)
        return (found := self._disturbed.mismatch()) and found + verdicts.WHEN_DISTURBED

    def follow(self, run: Run) -> None:
        """Let a config stand in for the reference on changed outputs, since all configs depend on what those held."""
        self._stand_in = run
        self._forget_outputs()

    def graph(self, run: Run) -> TimedGraph:
        """A graph that times one run of a config on the original data."""
        self._admit(run)
        self._reset = self._reset or Reset(self._original, self._problem.flush_cache, self._device)
        return TimedGraph(run.launch, self._reset)

    def close(self) -> None:
        """Put everything back as it was, unless a fault has ended the context, and free the copies."""
        for run in self._variables if api.is_usable() else ():
            self._restore_variables(run)
        self._original.restore_and_wait(self._stream)
        vars(self).clear()  # A traceback may keep this object.
