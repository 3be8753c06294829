"""Checks and times a tuning's candidates. Results that are already stored are reused."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitcache.cache.storage.format import make_key
from jitcache.cache.storage.timings import StoredTiming
from jitcache.core import config
from jitcache.errors import CacheMissError
from jitcache.toolchain.binary.binaries import code_of
from jitcache.tuning import keys, verdicts
from jitcache.tuning.problem import Problem
from jitcache.tuning.stored import Store
from jitcache.tuning.trials.bench import Bench, Run, RunFailed

#: A candidate that is this much slower than the best after two runs gets no more. Others get `_FIRST_RUNS`.
_CLEAR_LOSER, _FIRST_RUNS = 1.3, 5
#: Up to `_MOST_FINALISTS` that are within this factor of the best are timed again, interleaved.
_CONTENDER, _MOST_FINALISTS = 1.1, 8
_FINAL_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.25, 5, 200


@dataclass(eq=False)
class Candidate:
    """A kernel with its launch shape. Configs that give the same code and the same shape share one."""

    key: str
    code: str
    run: Run
    timing: StoredTiming
    #: The bench's generation when its outputs were checked, or None if that was not in this tuning.
    checked_in: int | None = None

    @property
    def seconds(self) -> float:
        """Its best-known time, or infinity if it cannot be used."""
        timing = self.timing
        seconds = timing.seconds if timing.final_seconds is None else timing.final_seconds
        return math.inf if seconds is None or timing.error or timing.mismatch else seconds


class Measurements:
    """Checks and times the candidates for one call. Call `close` at the end."""

    def __init__(self, problem: Problem, store: Store, args: Sequence[Any]) -> None:
        self._problem, self._store, self._args = problem, store, args
        self._sizes, self._checks = keys.exact_sizes(args), store.checks
        self._candidates: dict[str, Candidate] = {}
        self._bench: Bench | None = None
        #: Without a reference, the first candidate that ran, whose outputs are taken to be right.
        self.baseline: Candidate | None = None
        #: Whether all candidates, unlike the reference, depend on the outputs' old values, and whether they skip some.
        self._are_all_dependent = self.all_skip = False

    def candidate(self, run: Run) -> Candidate:
        """The candidate that a config gives, with what is stored about it."""
        artifact, symbol = run.function.module.artifact, run.function.kernel.symbol
        code = make_key([artifact.key, symbol] if artifact.target == "library" else code_of(artifact.image, symbol))
        key = self._store.timing_key(code, run.launch.config)
        if key not in self._candidates:
            self._candidates[key] = Candidate(key, code, run, self._store.timing(key) or StoredTiming())
        return self._candidates[key]

    def _usable(self) -> list[Candidate]:
        return [each for each in self._candidates.values() if each.seconds < math.inf]

    def best(self) -> Candidate | None:
        return min(self._usable(), key=lambda candidate: candidate.seconds, default=None)

    def _update(self, candidate: Candidate, **changes: Any) -> None:
        candidate.timing = candidate.timing._replace(**changes)
        self._store.put_timing(candidate.key, candidate.timing)

    @contextlib.contextmanager
    def _recording_failures(self) -> Iterator[None]:
        """Record a run that fails as its candidate's error. Only a fault is raised."""
        try:
            yield
        except RunFailed as failed:
            self._update(next(each for each in self._candidates.values() if each.run is failed.run), error=failed.error)
            if failed.fault:
                raise failed.fault from None

    def _bench_for(self, candidate: Candidate) -> Bench:
        run = candidate.run
        if run.launch.capturing:  # As when `launch=` names the stream.
            raise verdicts.Postponed(verdicts.IN_CAPTURE)
        if config.settings().require_hit:
            reason = f"it has no timing of {run.label} on {self._store.gpu} for ({self._store.arguments})"
            name = self._problem.builder.name
            raise CacheMissError(f"{name} must be tuned, but JITCACHE_REQUIRE_HIT is on: {reason}", reason)
        if self._bench is None:
            self._bench = Bench(self._problem, self._args, run)
        return self._bench

    def _checked_by(self, candidate: Candidate) -> str:
        return make_key([self._checks, "" if self._problem.reference else (self.baseline or candidate).code])

    def measure(self, candidate: Candidate) -> None:
        """Check a candidate's outputs and time it. Raises `Postponed` if this call cannot tell right from wrong."""
        checked_by = candidate.timing.checked_by
        is_checked = checked_by == self._checked_by(candidate) or (checked_by and config.settings().require_hit)
        if not candidate.timing.error and not is_checked:
            self._check(candidate)
        if not (self._problem.reference or self.baseline or candidate.timing.error):
            self.baseline = candidate

    def _check(self, candidate: Candidate) -> None:
        bench = self._bench_for(candidate)
        with self._recording_failures():
            baseline = None if self._problem.reference else (self.baseline or candidate).run
            mismatch = bench.mismatch(candidate.run, baseline)
            if not mismatch and bench.is_inconclusive and bench.has_outputs:  # A later candidate may bring outputs.
                raise verdicts.Postponed(verdicts.NO_EFFECT)
            if not mismatch and candidate.timing.seconds is None:
                with bench.running(candidate.run):
                    self._time_briefly(candidate)
            self._update(candidate, checked_by=self._checked_by(candidate), mismatch=mismatch)
        candidate.checked_in = bench.generation
        if self.baseline and self.baseline.timing.error:
            self.baseline = None
            self.measure(candidate)

    def _time_briefly(self, candidate: Candidate) -> None:
        """Time a candidate with a few runs."""
        graph = self._bench_for(candidate).graph(candidate.run)
        best = min((each.seconds for each in self._usable() if each.timing.sizes == self._sizes), default=math.inf)
        times = [graph.sample()]
        for runs in (2, _FIRST_RUNS):  # A graph's first run can be slow, so a loser gets two unless it is far behind.
            if min(times) < best * (2 * _CLEAR_LOSER if runs == 2 else _CLEAR_LOSER) + 1e-5:
                times += [graph.sample() for _ in range(runs - len(times))]
        self._update(candidate, seconds=statistics.median_low(times), final_seconds=None, sizes=self._sizes)

    def winner(self) -> Candidate | None:
        """The fastest right candidate. If anything has run in this tuning, it has been checked on all the outputs."""
        for each in self._usable():
            if self._bench and each.checked_in not in (None, self._bench.generation):
                self._check(each)
        while True:
            if not self._usable():
                self._recheck_wrong()
            best = self._fastest()
            if not (best and self._bench) or best.checked_in == self._bench.generation:
                break
            self._check(best)
        if best and self._bench and self._bench.is_inconclusive:
            raise verdicts.Postponed(verdicts.NO_EFFECT)
        return best

    def _recheck_wrong(self) -> None:
        """Check the candidates with wrong results again, since no right one is left."""
        for each in self._candidates.values():
            is_wrong = each.timing.mismatch or verdicts.kind_of(each.timing.error) == verdicts.STRAYED
            if is_wrong and each.checked_in is None:  # A stored result may have come from a mistake in the call.
                each.timing = each.timing._replace(error=None, checked_by=None)
                self.measure(each)
        dependent = [
            each for each in self._candidates.values() if verdicts.depends_on_old_outputs(each.timing.mismatch)
        ]
        if dependent and self._problem.reference and not (self._usable() or self._are_all_dependent):
            self._are_all_dependent = True
            self._checks += " by a stand-in"  # Or a later tuning with a better config would trust these results.
            with self._recording_failures():
                self.all_skip = self._bench_for(dependent[0]).use_as_stand_in(dependent[0].run)
            for each in dependent:
                self._check(each)

    def _fastest(self) -> Candidate | None:
        """Time the closest candidates again, until the fastest has had that longer timing. Then return it."""
        usable = self._usable()
        # Times that were taken at different sizes do not compare.
        if len({each.timing.sizes for each in usable}) > 1:
            for each in usable:
                if each.timing.sizes != self._sizes:
                    with self._recording_failures(), self._bench_for(each).running(each.run):
                        self._time_briefly(each)
        ranked = sorted(self._usable(), key=lambda each: each.timing.seconds or 0)[:_MOST_FINALISTS]
        finalists = [
            each for each in ranked if (each.timing.seconds or 0) <= _CONTENDER * (ranked[0].timing.seconds or 0)
        ]
        while best := self.best():
            if best not in finalists:
                finalists.append(best)
            if all(each.timing.final_seconds is not None for each in finalists):
                break
            self._time_interleaved(finalists)
            finalists = [each for each in finalists if each.seconds < math.inf]
        return best

    def _time_interleaved(self, finalists: Sequence[Candidate]) -> None:
        bench, deadline = self._bench_for(finalists[0]), time.monotonic() + _FINAL_SECONDS
        graphs = []
        with self._recording_failures():
            graphs = [bench.graph(each.run) for each in finalists]
        if not graphs:
            return
        times: list[list[float]] = [[] for _ in finalists]
        for rounds in range(_MOST_ROUNDS):
            if rounds >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
            for candidate, graph, its_times in zip(finalists, graphs, times, strict=True):
                with self._recording_failures(), bench.running(candidate.run):
                    its_times.append(graph.sample())
        for candidate, its_times in zip(finalists, times, strict=True):
            if its_times:
                self._update(candidate, final_seconds=statistics.median(its_times))

    def close(self) -> None:
        """Put the outputs back as they were."""
        if self._bench:
            self._bench.close()
