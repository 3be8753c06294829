"""Checking and timing a tuning's candidates, as far as that has not been stored."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitcache.cache.storage.format import make_key
from jitcache.cache.storage.timings import StoredTiming
from jitcache.core import config
from jitcache.errors import CacheMissError, KernelError, LaunchError, LogicError
from jitcache.modules.module import Function, Module
from jitcache.runtime.cuda.status import STICKY
from jitcache.runtime.launch.python_path import Launch
from jitcache.toolchain.binary.binaries import code_of
from jitcache.tuning import keys, verdicts
from jitcache.tuning.bench import Bench, outputs_for
from jitcache.tuning.problem import Problem
from jitcache.tuning.stored import Store

#: A candidate that is this much slower than the best after two runs gets no more. Others get `_FIRST_RUNS`.
_CLEAR_LOSER, _FIRST_RUNS = 1.3, 5
#: Up to `_MOST_FINALISTS` that are within this factor of the best are timed again, in turns.
_CONTENDER, _MOST_FINALISTS = 1.1, 8
_FINAL_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.25, 5, 200


@dataclass(eq=False)
class Candidate:
    """A kernel with its launch shape. Configs that give the same code and the same shape share one."""

    key: str
    code: str
    label: str
    function: Function
    launch: Launch
    timing: StoredTiming
    #: Whether its outputs have been checked in this tuning.
    is_checked: bool = False

    @property
    def seconds(self) -> float:
        """Its best-known time, or infinity if it cannot be used."""
        timing = self.timing
        seconds = timing.seconds if timing.final_seconds is None else timing.final_seconds
        return math.inf if seconds is None or timing.error or timing.mismatch else seconds


class Measurements:
    """The candidates for one call. `comparing` gives the module of `comparison_job`. Call `close` at the end."""

    def __init__(self, problem: Problem, store: Store, args: Sequence[Any], comparing: Callable[[], Module]) -> None:
        self._problem, self._store, self._args, self._comparing = problem, store, args, comparing
        self._sizes = keys.exact_sizes(args)
        self._candidates: dict[str, Candidate] = {}
        self._bench: Bench | None = None
        #: Without a reference, the first candidate that ran, whose outputs are taken for the right ones.
        self.baseline: Candidate | None = None

    def candidate(self, label: str, function: Function, launch: Launch) -> Candidate:
        """The candidate that a config gives, with what is stored about it."""
        code = make_key(code_of(function.module.artifact.image, function.kernel.symbol))
        key = self._store.timing_key(code, launch.config)
        if key not in self._candidates:
            timing = self._store.timing(key) or StoredTiming()
            self._candidates[key] = Candidate(key, code, label, function, launch, timing)
        return self._candidates[key]

    def _usable(self) -> list[Candidate]:
        return [each for each in self._candidates.values() if each.seconds < math.inf]

    def best(self) -> Candidate | None:
        return min(self._usable(), key=lambda candidate: candidate.seconds, default=None)

    def _record(self, candidate: Candidate, **changes: Any) -> None:
        candidate.timing = candidate.timing._replace(**changes)
        self._store.put_timing(candidate.key, candidate.timing)

    @contextlib.contextmanager
    def _running(self, candidate: Candidate) -> Iterator[None]:
        """Record a launch that the driver refuses as the candidate's error, and name the candidate if it faults."""
        try:
            yield
        except (LaunchError, LogicError) as error:
            if isinstance(error, KernelError) and error.code is None:  # Debug mode has caught a stray write.
                self._record(candidate, error=f"{verdicts.STRAYED}: {str(error).splitlines()[0]}")
                return
            if error.code not in STICKY:
                self._record(candidate, error=f"{verdicts.UNFIT}: {error}")
                return
            self._record(candidate, error=f"{verdicts.FAULTED}: {str(error).splitlines()[0].partition('. ')[0]}")
            raise verdicts.fault(self._problem.recipe.name, candidate.label, error) from None

    def _bench_for(self, candidate: Candidate) -> Bench:
        if candidate.launch.capturing:  # As when `launch=` names the stream.
            raise verdicts.Postponed(verdicts.IN_CAPTURE)
        if config.settings().require_hit:
            reason = f"it has no timing of {candidate.label} on {self._store.gpu} for ({self._store.arguments})"
            name = self._problem.recipe.name
            raise CacheMissError(f"{name} must be tuned, but JITCACHE_REQUIRE_HIT is on: {reason}", reason)
        if self._bench is None:
            first = self.baseline or candidate
            self._bench = Bench(self._problem, first.function, first.launch, self._args, self._comparing)
        return self._bench

    def measure(self, candidate: Candidate) -> None:
        """Check a candidate's outputs and time it. Raises `Postponed` if this call cannot tell right from wrong."""
        reference, timing = self._problem.reference, candidate.timing
        checked_by = make_key([self._store.checks, "" if reference else (self.baseline or candidate).code])
        is_checked = timing.checked_by == checked_by or (timing.checked_by and config.settings().require_hit)
        if not timing.error and not is_checked:
            self._check(candidate, checked_by)
        if not (reference or self.baseline or candidate.timing.error):
            self.baseline = candidate

    def _check(self, candidate: Candidate, checked_by: str) -> None:
        bench, reference = self._bench_for(candidate), self._problem.reference
        if not bench.covers(outputs_for(candidate.function, candidate.launch, self._args)):
            candidate.timing = StoredTiming(error=f"{verdicts.UNFIT}: it may write more arguments than the first")
            return
        if not bench.knows_outputs and reference:
            bench.learn_outputs(lambda: bench.run_reference(reference))
        elif not bench.knows_outputs:
            first = self.baseline or candidate
            with self._running(first):
                bench.learn_outputs(lambda: bench.run(first.launch))
            if first.timing.error:
                self.baseline = None
                self.measure(candidate)
                return
        with self._running(candidate):
            mismatch = bench.mismatch(candidate.launch) if reference or self.baseline else None
            if not mismatch and bench.proves_nothing:
                raise verdicts.Postponed(verdicts.NO_EFFECT)
            if not mismatch and candidate.timing.seconds is None:
                self._screen(candidate)
            self._record(candidate, checked_by=checked_by, mismatch=mismatch)
        candidate.is_checked = True

    def _screen(self, candidate: Candidate) -> None:
        """Time a candidate with a few runs."""
        graph = self._bench_for(candidate).graph(candidate.launch)
        best = min((each.seconds for each in self._usable() if each.timing.sizes == self._sizes), default=math.inf)
        times = [graph.sample()]
        for runs in (2, _FIRST_RUNS):  # A graph's first run can be slow, so a loser gets two unless it is far behind.
            if min(times) < best * (2 * _CLEAR_LOSER if runs == 2 else _CLEAR_LOSER) + 1e-5:
                times += [graph.sample() for _ in range(runs - len(times))]
        self._record(candidate, seconds=statistics.median_low(times), final_seconds=None, sizes=self._sizes)

    def winner(self) -> Candidate | None:
        """Time the contenders in turns, until the fastest is one that was timed so. Then return it."""
        if not self._usable():  # The stored mismatches may have come from a mistake in the call or in the reference.
            for each in self._candidates.values():
                if each.timing.mismatch and not each.is_checked:
                    self._check(each, each.timing.checked_by or "")
        usable = self._usable()
        # Times that were taken at different sizes do not compare.
        if len({each.timing.sizes for each in usable}) > 1:
            for each in usable:
                if each.timing.sizes != self._sizes:
                    with self._running(each):
                        self._screen(each)
        ranked = sorted(self._usable(), key=lambda each: each.timing.seconds or 0)[:_MOST_FINALISTS]
        finalists = [
            each for each in ranked if (each.timing.seconds or 0) <= _CONTENDER * (ranked[0].timing.seconds or 0)
        ]
        while best := self.best():
            finalists += [best] * (best not in finalists)
            if all(each.timing.final_seconds is not None for each in finalists):
                break
            self._time_in_turns(finalists)
            finalists = [each for each in finalists if each.seconds < math.inf]
        return best

    def _time_in_turns(self, finalists: Sequence[Candidate]) -> None:
        bench, deadline = self._bench_for(finalists[0]), time.monotonic() + _FINAL_SECONDS
        graphs = [bench.graph(each.launch) for each in finalists]
        times: list[list[float]] = [[] for _ in finalists]
        for rounds in range(_MOST_ROUNDS):
            if rounds >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
            for candidate, graph, its_times in zip(finalists, graphs, times, strict=True):
                with self._running(candidate):
                    its_times.append(graph.sample())
        for candidate, its_times in zip(finalists, times, strict=True):
            if its_times:
                self._record(candidate, final_seconds=statistics.median(its_times))

    def close(self) -> None:
        """Put the outputs back as they were."""
        if self._bench:
            self._bench.close()
