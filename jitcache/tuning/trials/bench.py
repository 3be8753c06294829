"""Runs configs on a call's own arrays, each from the same data, and checks their outputs.

The expected outputs come from `reference=`, or else from a baseline config. A config that skips an element would pass
if that element happened to be right already. So a second run starts with those elements "disturbed", which means set to
other values.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitcache.errors import HostError, KernelError, LaunchError, LogicError, UsageError
from jitcache.modules.debug.addresses import variables_of
from jitcache.modules.function import Function
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.status import STICKY
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.python_path import Launch
from jitcache.runtime.launch.timing import Reset, TimedCalls, TimedGraph
from jitcache.runtime.launch.uses import (
    ArrayUse,
    Output,
    Place,
    Snapshot,
    distinct,
    has_room_for,
    outputs_of,
    region_of,
)
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.tuning import verdicts
from jitcache.tuning.candidates import Build
from jitcache.tuning.problem import Problem
from jitcache.tuning.trials import comparison
from jitcache.tuning.trials.comparers import checksum_of, comparer_for
from jitcache.tuning.trials.comparison import Expected
from jitcache.tuning.trials.hazards import Hazards, hazards_of
from jitcache.tuning.trials.overruns import written_around


@dataclass(eq=False)
class Run:
    """A config that is ready to be launched on a call's arguments."""

    label: str
    build: Build
    function: Function
    launch: Launch

    @property
    def hazards(self) -> Hazards:
        return hazards_of(self.build, self.function.kernel.symbol, is_exact=False)


class RunFailed(Exception):
    """A run was refused, made a stray write or faulted. `error` is for its trial. Raise `fault` if it is set."""

    def __init__(self, run: Run, error: str, fault: KernelError | None = None) -> None:
        self.run, self.error, self.fault = run, error, fault


class Bench:
    """Keeps copies of a call's original and expected outputs, and runs configs against them. Call `close` at the end.

    The outputs are all that the reference or any config so far may write, so the set can grow. `first` is any config.
    """

    def __init__(self, problem: Problem, args: Sequence[Any], first: Run) -> None:
        self._problem, self._args, self._kernel = problem, args, first.function.kernel
        self._stream, self._device = first.launch.stream, first.launch.loaded_kernel.device
        self._comparer = comparer_for(problem, self._device, self._stream)
        self._uses: list[ArrayUse] = first.function._recorded_arguments(args, self._device).uses
        if problem.reference and any(is_handler(use.array) and hasattr(use.array, "post_call") for use in self._uses):
            raise UsageError("reference= writes the outputs where the kernel does, so pass device arrays for them")
        first.launch.before()
        api.call("cuStreamSynchronize", self._stream)  # An earlier kernel's fault must not be blamed on a config.
        self._original = Snapshot([], self._stream)
        self._reset: Reset | None = None
        #: For each run so far, its module's device variables and a copy of each.
        self._variables: dict[Run, list[tuple[range, Any]]] = {}
        #: The arguments of `Expected.exclude_hazards`, combined over all those runs.
        self._excluded: tuple[frozenset[Place], bool, bool] = (frozenset(), False, False)
        #: The arguments of `Expected.disturb`.
        self._disturbance: tuple[int, set[Place]] = (0, set())
        #: The expected outputs for the call's data, and for the disturbed data.
        self._expected: Expected | None = None
        self._disturbed: Expected | None = None
        #: The run that gave those, or None for the reference. `_stand_in` replaces the reference for disturbed data.
        self._baseline: Run | None = None
        self._stand_in: Run | None = None
        #: It goes up when a run that has passed might no longer do so.
        self.generation = 0
        #: Whether the expected outputs are the same for the disturbed data, so that old values do not matter.
        self._overwrites = False
        #: Whether a wrong config would pass too, on this data.
        self.is_inconclusive = False

    @property
    def has_outputs(self) -> bool:
        return bool(self._expected and self._expected.checks_anything)

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        """Turn the errors of a launch into `RunFailed`."""
        try:
            yield
        except (HostError, LaunchError, LogicError) as error:
            line = str(error).splitlines()[0]
            if isinstance(error, KernelError) and error.code is None:
                raise RunFailed(run, f"{verdicts.STRAYED}: {line}") from None
            if error.code not in STICKY:
                raise RunFailed(run, f"{verdicts.UNFIT}: {error}") from None
            fault = verdicts.fault(self._problem.builder.name, run.label, error)
            raise RunFailed(run, f"{verdicts.FAULTED}: {line.partition('. ')[0]}", fault) from None

    def _discard_expected(self) -> None:
        self.generation += 1
        self._expected = self._disturbed = None

    def _add(self, outputs: Sequence[Output]) -> None:
        """Add these to the outputs that are restored and compared. The memory must hold the original data."""
        for output in outputs:
            if all(output.region != each.region for each in self._original.outputs):
                self._original.add(output, self._stream)
                self._discard_expected()

    def _save_outputs(self, run: Run) -> None:
        """Save all that a config writes, before it first runs on the call's own arrays."""
        if run in self._variables:
            return
        arguments = run.function._recorded_arguments(self._args, self._device)
        self._original.restore(self._stream)
        self._add(outputs_of(arguments))
        run.launch.copy_variables()
        self._variables[run] = [(each, mem_alloc(len(each))) for each in variables_of(run.function._loader)]
        for variable, copy in self._variables[run]:
            api.call("cuMemcpyAsync", int(copy), variable.start, len(variable), self._stream)
        if self._disturbed:  # Reading a config's PTX is slow, and is needed only if outputs are disturbed.
            self._exclude_hazards([run])
        run.launch.place_handlers()
        with self.running(run):
            around, skipped = written_around(run.launch, arguments.uses, self._comparer, self._stream)
        self._original.restore(self._stream)
        self._add(around)
        if skipped:
            self._refuse_far_writes(run, arguments.uses, skipped)

    def _exclude_hazards(self, runs: Iterable[Run]) -> None:
        """Stop disturbing the outputs in which other values could make one of these configs fault or hang."""
        controlling, synchronizes, swaps = before = self._excluded
        for run in runs:
            hazards = run.hazards
            if hazards.reads and self._overlapping(hazards.reads.controlling):
                exact = hazards_of(run.build, run.function.kernel.symbol).reads or hazards.reads
                controlling |= self._overlapping(exact.controlling)
            synchronizes, swaps = synchronizes or hazards.synchronizes, swaps or hazards.swaps
        self._excluded = (controlling, synchronizes, swaps)
        if self._excluded != before:
            self._discard_expected()

    def _overlapping(self, places: Collection[Place]) -> set[Place]:
        """The outputs that share memory with these arguments, as when one array is both the input and the output."""
        regions = [region_of(use) for use in self._uses if use.place in places and use.info.nbytes]
        return {
            output.use.place
            for output in self._original.outputs
            if any(each.lowest < output.region.end and output.region.lowest < each.end for each in regions)
        }

    def _refuse_far_writes(self, run: Run, uses: Sequence[ArrayUse], allocations: Sequence[range]) -> None:
        """Raise `UsageError` if a config writes far from its arrays, in allocations that there is no room to copy."""
        before = [checksum_of(each, self._comparer) for each in allocations]
        self._execute(run)
        self._original.restore(self._stream)
        if before == [checksum_of(each, self._comparer) for each in allocations]:
            return
        with self.running(run):  # It may have been another stream's work, which only a copy can show.
            around, _ = written_around(run.launch, uses, self._comparer, self._stream, may_skip=False)
        self._original.restore(self._stream)
        for output in around:
            if any(output.region.lowest in each for each in allocations):
                raise UsageError(
                    f"{self._kernel.name}: with {run.label}, it wrote far beyond the view {output.use.name}. There was "
                    "no room to save the rest of that allocation, so it has changed. Pass all that the kernel writes."
                )

    def _restore_variables(self, run: Run) -> None:
        for variable, copy in self._variables[run]:
            api.call("cuMemcpyAsync", variable.start, int(copy), len(variable), self._stream)

    def _execute(self, run: Run | None) -> None:
        """Run a config, or the reference if `run` is None, and wait for it."""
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

    def _try_to_execute(self, run: Run | None) -> bool:
        """`_execute` on disturbed data. Returns False if the reference raises on that data, as a factorization may."""
        try:
            self._execute(run)
        except Exception:
            if run or not api.is_usable():
                raise
            return False
        return True

    def _outputs_now(self) -> Expected:
        copy = Snapshot(self._original.outputs, self._stream)
        return Expected(self._problem, self._kernel, copy, self._uses, self._comparer)

    def _inputs(self) -> list[Output]:
        regions = {output.region for output in self._original.outputs}
        return [each for each in distinct(self._uses) if each.region not in regions]

    def _compute_from_reference(self) -> None:
        """Get the expected outputs from the reference. Any array that it changes becomes an output."""
        while not self._expected:
            self._original.restore(self._stream)
            inputs, watched = Snapshot([], self._stream), {}
            for each in self._inputs():
                use, span = each.use, each.region.span
                if use.info.readonly or is_handler(use.array):
                    continue
                if use.is_writable or len(span) != each.region.packed_size or has_room_for(len(span)):
                    inputs.add(each, self._stream)
                else:
                    watched[use.name, span] = checksum_of(span, self._comparer)
            try:
                self._compute_expected(None)
            finally:
                self._original.restore_and_wait(self._stream)
                if api.is_usable() and (changed := comparison.changed_outputs(inputs, self._comparer)):
                    inputs.restore(self._stream, changed)
                    self._add(changed)
            for (name, span), checksum in watched.items():
                if checksum != checksum_of(span, self._comparer):
                    raise UsageError(f"reference= has changed {name}, which is const, and was too large to save first")

    def _compute_expected(self, baseline: Run | None) -> None:
        """Get the expected outputs, for the original and the disturbed data, from a config or else the reference."""
        self._exclude_hazards(self._variables)
        self._original.restore(self._stream)
        self._execute(baseline)
        expected = self._outputs_now()
        self._original.restore(self._stream)
        is_idle = not expected.mismatch()
        expected.exclude_hazards(*self._excluded)
        if not baseline:
            expected.include_overwritten(functools.partial(self._try_to_execute, None))
        disturbed = self._choose_disturbance(expected, self._stand_in or baseline)
        if is_idle and disturbed:
            self._disturb(expected)
            is_idle = not disturbed.mismatch()
        self._expected, self._disturbed, self._baseline = expected, disturbed, baseline
        if expected.checks_anything:
            is_blank = expected.is_blank() and (not disturbed or disturbed.is_blank())
            is_zero = functools.partial(comparison.is_zero, comparer=self._comparer)
            self.is_inconclusive = is_idle or (is_blank and any(is_zero(each.region) for each in self._inputs()))
        else:
            self.is_inconclusive = any(map(self._could_be_compared, self._uses))

    def _disturb(self, expected: Expected) -> bool:
        self._original.restore(self._stream)
        return expected.disturb(*self._disturbance)

    def _choose_disturbance(self, expected: Expected, baseline: Run | None) -> Expected | None:
        """Choose how to disturb the outputs, and return the expected outputs for that data.

        A kernel that works in place may leave zeros alone too, as a clamp does. Then large numbers of each sign are
        tried, and the change is taken that leaves the fewest numbers right already.
        """
        all_reads = [run.hazards.reads for run in self._variables]
        loaded = self._overlapping({at for each in all_reads for at in (each.loaded if each else expected.floats())})
        best, fewest, found = (0, loaded), math.inf, None
        for sign in (0, 1, -1) if loaded else (0,):
            self._disturbance = (sign, loaded)
            if not self._disturb(expected):
                break
            if not self._try_to_execute(baseline):
                continue
            outputs, overwrites, count = self._outputs_now(), not expected.mismatch(), 0
            if loaded and not overwrites:
                self._disturb(expected)
                count = outputs.count_right(loaded)
            if count < fewest:
                best, fewest, found, self._overwrites = self._disturbance, count, outputs, overwrites
            del outputs
            if not count:
                break
        self._disturbance = best
        return found

    def _could_be_compared(self, use: ArrayUse) -> bool:
        name = self._kernel.params[use.position].name
        return bool(use.is_writable and use.info.nbytes and name not in self._problem.ignore)

    def mismatch(self, run: Run, baseline: Run | None) -> str | None:
        """Run a config, and say how its outputs differ from those of `baseline`, or of the reference if that is None.

        Raises `RunFailed` for either config.
        """
        for each in filter(None, (baseline, run)):
            self._save_outputs(each)
        if baseline is not self._baseline:
            self._discard_expected()
        if baseline and not self._expected:
            self._compute_expected(baseline)
        elif not self._expected:
            self._compute_from_reference()
        if run is baseline or not self._expected:
            return None
        self._original.restore(self._stream)
        self._execute(run)
        if (found := self._expected.mismatch()) or not self._disturbed:
            return found
        self._disturb(self._expected)
        self._execute(run)
        return (found := self._disturbed.mismatch()) and found + verdicts.WHEN_DISTURBED

    def use_as_stand_in(self, run: Run) -> bool:
        """Take the expected outputs for disturbed data from a config, because every config depends on old outputs.

        Returns whether that config skips outputs. It does not if it only adds to outputs that the reference overwrites.
        """
        reads = run.hazards.reads
        self.mismatch(run, None)
        wrong = self._disturbed.wrong_places() if self._disturbed else set()
        adds = reads and self._overwrites and wrong <= self._overlapping(reads.loaded | reads.accumulated)
        self._stand_in = run
        self._discard_expected()
        return not adds

    def graph(self, run: Run) -> TimedGraph | TimedCalls:
        """What times one run of a config on the original data. That is a graph, unless a host function may wait."""
        self._save_outputs(run)
        self._reset = self._reset or Reset(self._original, self._problem.flush_cache, self._device)
        return (TimedGraph if run.function._can_replay else TimedCalls)(run.launch, self._reset)

    def close(self) -> None:
        """Put everything back as it was, unless a fault has ended the context, and free the copies."""
        if api.is_usable():
            for run in self._variables:
                self._restore_variables(run)
        self._original.restore_and_wait(self._stream)
        if self._problem.reference:
            self._problem.reference.ignore_own_changes()
        vars(self).clear()  # A traceback may keep this object.
