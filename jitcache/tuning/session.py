"""One tuning: build the configs, check each against the right outputs, time those that pass, and choose."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitcache.building.batches.progress import progress
from jitcache.cache.storage.format import make_key
from jitcache.cache.storage.timings import StoredTiming, StoredTrial
from jitcache.core import config
from jitcache.core.deadline import POLL
from jitcache.errors import (
    ArgumentError,
    CacheMissError,
    CompileError,
    CompileTimeoutError,
    Error,
    LaunchError,
    LogicError,
)
from jitcache.modules.module import Function, Module
from jitcache.runtime.cuda.status import STICKY
from jitcache.runtime.launch.python_path import Launch
from jitcache.toolchain.binary.binaries import code_of
from jitcache.tuning import verdicts
from jitcache.tuning.bench import Bench, outputs_for
from jitcache.tuning.candidates import Build, BuildQueue, Spelled
from jitcache.tuning.comparison import comparison_job
from jitcache.tuning.problem import Choice, Problem
from jitcache.tuning.search import Evolution, Exhaustive
from jitcache.tuning.space import Point, label
from jitcache.tuning.stored import Store

#: A candidate that is this much slower than the best after one run gets no more. Others get `_FIRST_RUNS`.
_CLEAR_LOSER, _FIRST_RUNS = 1.3, 5
#: Up to `_MOST_FINALISTS` that are within this factor of the best are timed again, in turns.
_CONTENDER, _MOST_FINALISTS = 1.1, 8
_FINAL_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.25, 5, 200
#: A budget is overrun until a config works, but for no more than this many.
_MOST_FAILURES = 100


@dataclass(eq=False)
class _Candidate:
    """A kernel with its launch shape. Configs that give the same code and the same shape share one."""

    key: str
    code: str
    label: str
    function: Function
    launch: Launch
    timing: StoredTiming

    @property
    def seconds(self) -> float:
        """Its best-known time, or infinity if it cannot be used."""
        timing = self.timing
        seconds = timing.seconds if timing.final_seconds is None else timing.final_seconds
        return math.inf if seconds is None or timing.error or timing.mismatch else seconds


@dataclass
class _Attempt:
    """What became of a config: an error before it could run, or else a candidate."""

    spelled: Spelled
    build: Build | None = None
    error: str | None = None
    #: Whether the error is the compiler's, and would come again.
    will_not_compile: bool = False
    candidate: _Candidate | None = None

    def trial(self) -> StoredTrial:
        if self.candidate is None:
            return StoredTrial(dict(self.spelled), None, self.error)
        timing = self.candidate.timing
        error = timing.error or (timing.mismatch and f"{verdicts.WRONG}: {timing.mismatch}")
        return StoredTrial(dict(self.spelled), None if error else self.candidate.seconds, error)


class Session:
    """The tuning of a problem for one call, whose own keywords, such as `stream`, are `options`."""

    def __init__(self, problem: Problem, store: Store, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._problem, self._store, self._args, self._options = problem, store, args, options
        self._attempts: list[_Attempt] = []
        self._candidates: dict[str, _Candidate] = {}
        self._argument_errors: list[ArgumentError] = []
        #: The first candidate that ran. Without a reference, its outputs are the right ones.
        self._baseline: _Candidate | None = None
        self._bench: Bench | None = None
        self._builds = BuildQueue(problem.recipe, args, problem.executor)

    def tune(self) -> Choice:
        """Find, store and return the best config. The arguments are left as they were."""
        try:
            if not config.settings().require_hit:
                self._builds.start(comparison_job(self._problem.options))
            with contextlib.closing(self._search()) as attempts:
                for attempt in attempts:
                    if attempt.candidate:
                        self._try(attempt.candidate)
            winner = self._final()
        finally:
            self._builds.close()
            if self._bench:
                self._bench.close()
        winner_first = sorted(self._attempts, key=lambda attempt: attempt.candidate is not winner)
        builds = [(attempt.spelled, attempt.build) for attempt in winner_first if attempt.build]
        trials = [attempt.trial() for attempt in self._attempts]
        failures = [attempt.trial() for attempt in self._attempts if attempt.will_not_compile]
        baseline = None if self._problem.reference or not self._baseline else self._baseline.label
        warning = verdicts.doubt(self._problem.recipe.name, baseline, trials)
        return self._store.put_result(self._args, trials, builds, failures, warning)

    def first_that_fits(self) -> Choice:
        """The first config that compiles, takes these arguments and is not known to be faulty. Nothing is run."""
        try:
            with contextlib.closing(self._search()) as attempts:
                for attempt in attempts:
                    if attempt.build and not attempt.trial().error:
                        kernel = self._problem.recipe.kernel(attempt.build, attempt.spelled)
                        return Choice(self._problem.space.config(attempt.spelled), kernel, [])
        finally:
            self._builds.close()
        raise self._nothing_works()

    def _search(self) -> Generator[_Attempt, None, None]:
        """Each config in turn, once it has been built and checked against the arguments."""
        problem, builds, started = self._problem, self._builds, time.monotonic()
        search = Exhaustive(problem.space) if problem.budget is None else Evolution(problem.space)
        total = search.total if isinstance(search, Exhaustive) else math.ceil(problem.budget or 0)
        failures, is_exhausted = self._store.failures(), False
        points: dict[str, Point] = {}
        with progress(total, "tried" if problem.budget is None else "seconds of tuning") as report:
            while builds or not is_exhausted:
                spent = time.monotonic() - started
                report(len(self._attempts) if problem.budget is None else min(int(spent), total))
                if spent > (problem.budget or math.inf) and (self._best() or len(self._attempts) >= _MOST_FAILURES):
                    return
                # A guided search must not run far ahead of its results.
                room = (total or 1) if problem.budget is None else builds.width - len(builds)
                if room > 0 and not is_exhausted:
                    proposed = search.propose(room)
                    is_exhausted, configs = not proposed, list(map(problem.space.spell, proposed))
                    points.update(zip(map(label, configs), proposed, strict=True))
                    known = [each for each in configs if label(each) in failures]
                    self._attempts += [_Attempt(each, None, failures[label(each)], True) for each in known]
                    builds.add([each for each in configs if each not in known])
                if builds and (built := builds.take(POLL)):
                    self._attempts.append(attempt := self._prepare(*built))
                    yield attempt
                    if attempt.candidate and attempt.candidate.seconds < math.inf:
                        search.observe(points[label(attempt.spelled)], attempt.candidate.seconds)
        self._attempts.sort(key=lambda attempt: points[label(attempt.spelled)] if problem.budget is None else ())

    def _prepare(self, spelled: Spelled, build: Build | CompileError) -> _Attempt:
        if isinstance(build, CompileError):
            return _Attempt(spelled, None, verdicts.of_compile(build), not isinstance(build, CompileTimeoutError))
        keywords = {**self._problem.launch_keywords(spelled, self._args), **self._options}
        keywords.pop("time_kernel", None)
        try:
            function = self._problem.recipe.function(build, spelled, self._args)
            launch = function._new_launch(self._args, keywords)
        except (ArgumentError, CompileError, LaunchError, LogicError) as error:
            if error.code in STICKY:
                raise
            self._argument_errors += [error] if isinstance(error, ArgumentError) else []
            return _Attempt(spelled, build, f"{verdicts.UNFIT}: {error}")
        code = make_key(code_of(function.module.artifact.image, function.kernel.symbol))
        key = self._store.timing_key(code, launch.config)
        if key not in self._candidates:
            timing = self._store.timing(key) or StoredTiming()
            self._candidates[key] = _Candidate(key, code, label(spelled), function, launch, timing)
        return _Attempt(spelled, build, candidate=self._candidates[key])

    def _best(self) -> _Candidate | None:
        best = min(self._candidates.values(), key=lambda candidate: candidate.seconds, default=None)
        return best if best and best.seconds < math.inf else None

    def _record(self, candidate: _Candidate, **changes: Any) -> None:
        candidate.timing = candidate.timing._replace(**changes)
        self._store.put_timing(candidate.key, candidate.timing)

    @contextlib.contextmanager
    def _running(self, candidate: _Candidate) -> Iterator[None]:
        """Record a launch that the driver refuses as the candidate's error, and name the candidate if it faults."""
        try:
            yield
        except (LaunchError, LogicError) as error:
            if error.code not in STICKY:
                self._record(candidate, error=f"{verdicts.UNFIT}: {error}")
                return
            self._record(candidate, error=f"{verdicts.FAULTED}: {str(error).partition('. ')[0]}")
            raise verdicts.fault(self._problem.recipe.name, candidate.label, error) from None

    def _bench_for(self, candidate: _Candidate) -> Bench:
        problem = self._problem
        if config.settings().require_hit:
            reason = f"it has no timing of {candidate.label} on {self._store.gpu} for ({self._store.arguments})"
            raise CacheMissError(
                f"{problem.recipe.name} must be tuned, but JITCACHE_REQUIRE_HIT is on: {reason}", reason
            )
        if self._bench is None:
            comparing = self._builds.start(comparison_job(problem.options))
            first = self._baseline or candidate
            self._bench = Bench(problem, first.function, first.launch, self._args, lambda: Module(comparing.result()))
        return self._bench

    def _try(self, candidate: _Candidate) -> None:
        """Check a candidate's outputs and time it, as far as that has not been stored."""
        problem, timing = self._problem, candidate.timing
        standard = "" if problem.reference else (self._baseline or candidate).code
        judge = make_key([self._store.standard, standard])
        is_judged = timing.judged_by == judge or (timing.judged_by and config.settings().require_hit)
        if not timing.error and not is_judged:
            bench = self._bench_for(candidate)
            if not bench.covers(outputs_for(candidate.function, candidate.launch, self._args)):
                candidate.timing = StoredTiming(error=f"{verdicts.UNFIT}: it may write more arguments than the first")
                return
            if bench.expected is None and (problem.reference or self._baseline):
                if problem.reference:
                    bench.run_reference(problem.reference)
                elif self._baseline:
                    bench.run(self._baseline.launch)
                bench.expect_present_outputs()
            with self._running(candidate):
                bench.run(candidate.launch)
                if bench.expected is None:
                    bench.expect_present_outputs()
                mismatch = bench.expected and bench.expected.mismatch()
                seconds = timing.seconds if mismatch or timing.seconds is not None else self._screen(bench, candidate)
                self._record(candidate, seconds=seconds, judged_by=judge, mismatch=mismatch)
        if self._baseline is None and not candidate.timing.error:
            self._baseline = candidate

    def _screen(self, bench: Bench, candidate: _Candidate) -> float:
        graph, best = bench.graph(candidate.launch), self._best()
        times = [graph.sample()]
        for runs in (2, _FIRST_RUNS):  # A graph's first run can be slow, so a loser gets two unless it is far behind.
            if best is None or min(times) < best.seconds * (2 * _CLEAR_LOSER if runs == 2 else _CLEAR_LOSER) + 1e-5:
                times += [graph.sample() for _ in range(runs - len(times))]
        return statistics.median_low(times)

    def _final(self) -> _Candidate:
        """Time the contenders in turns, until the fastest is one that was timed so. Then return it."""
        first_time = {
            key: each.timing.seconds or 0 for key, each in self._candidates.items() if each.seconds < math.inf
        }
        if not first_time:
            raise self._nothing_works()
        ranked = sorted(first_time, key=first_time.__getitem__)[:_MOST_FINALISTS]
        finalists = [self._candidates[key] for key in ranked if first_time[key] <= _CONTENDER * first_time[ranked[0]]]
        while best := self._best():
            finalists += [best] * (best not in finalists)
            if all(each.timing.final_seconds is not None for each in finalists):
                return best
            self._time_in_turns(finalists)
            finalists = [each for each in finalists if each.seconds < math.inf]
        raise self._nothing_works()

    def _time_in_turns(self, finalists: Sequence[_Candidate]) -> None:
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

    def _nothing_works(self) -> Error:
        """The error to raise. If every config that compiled refused the arguments, it is the call that is wrong."""
        if self._argument_errors and len(self._argument_errors) == sum(bool(each.build) for each in self._attempts):
            return self._argument_errors[0]
        return verdicts.nothing_works(self._problem.recipe.name, [attempt.trial() for attempt in self._attempts])
