"""Runs one tuning: builds the configs, has each checked and timed, and stores the result."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitcache.building.batches.progress import progress
from jitcache.cache.storage.timings import StoredTrial
from jitcache.core import config
from jitcache.core.deadline import POLL
from jitcache.errors import (
    ArgumentError,
    CompileError,
    CompileTimeoutError,
    Error,
    LaunchError,
    LogicError,
    ToolchainError,
)
from jitcache.runtime.cuda.status import STICKY
from jitcache.tuning import verdicts
from jitcache.tuning.candidates import Build, BuildError, BuildQueue, ConfigTexts
from jitcache.tuning.problem import Problem
from jitcache.tuning.ranking import Ranking
from jitcache.tuning.search import Evolution, Exhaustive
from jitcache.tuning.space import Point, label
from jitcache.tuning.stored import Store
from jitcache.tuning.trials.bench import Run
from jitcache.tuning.trials.comparers import comparison_job
from jitcache.tuning.trials.measuring import Candidate, Measurements
from jitcache.tuning.variables import check_variables

#: If no config has worked when the budget ends, the search goes on, until this many have been tried.
_MOST_FAILURES = 100


@dataclass
class _Attempt:
    """The outcome for one config: an error before it could run, or else a candidate."""

    texts: ConfigTexts
    build: Build | None = None
    error: str | None = None
    #: Whether the error is the compiler's, and would come again.
    will_not_compile: bool = False
    candidate: Candidate | None = None

    def trial(self) -> StoredTrial:
        if self.candidate is None:
            return StoredTrial(dict(self.texts), None, self.error)
        timing = self.candidate.timing
        error = timing.error or (timing.mismatch and f"{verdicts.WRONG}: {timing.mismatch}")
        return StoredTrial(dict(self.texts), None if error else self.candidate.seconds, error)


class Session:
    """Tunes on one call's arguments. `options` are that call's own keywords, such as `stream`."""

    def __init__(self, problem: Problem, store: Store, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._problem, self._store, self._args, self._options = problem, store, args, options
        self._attempts: list[_Attempt] = []
        self._call_errors: list[Error] = []
        self._toolchain_errors: list[Error] = []
        self._builds = BuildQueue(problem.builder, args, problem.executor, problem.macros.resolve)
        self._measurements = Measurements(problem, store, args)

    def tune(self) -> tuple[Ranking, bool]:
        """Rank the configs and store that. Also returns whether the winner was checked on this very call.

        The arguments are left as they were. It may raise `Postponed`.
        """
        with contextlib.closing(self._builds), contextlib.closing(self._measurements) as measurements:
            if not config.settings().require_hit:
                self._builds.start(comparison_job(self._problem.options))
            with contextlib.closing(self._search()) as attempts:
                for attempt in attempts:
                    if attempt.candidate:
                        measurements.measure(attempt.candidate)
            winner = measurements.winner()
        if winner is None:
            raise self._nothing_works()
        winner_first = sorted(self._attempts, key=lambda attempt: attempt.candidate is not winner)
        builds = [(attempt.texts, attempt.build) for attempt in winner_first if attempt.build]
        trials = [attempt.trial() for attempt in self._attempts]
        failures = [attempt.trial() for attempt in self._attempts if attempt.will_not_compile]
        warnings, is_complete = list(self._warnings(trials)), not self._toolchain_errors
        ranking = self._store.put_result(self._args, trials, builds, failures, warnings, is_complete)
        return ranking, winner.checked_in is not None

    def _warnings(self, trials: Sequence[StoredTrial]) -> Iterator[str]:
        name, baseline = self._problem.builder.name, self._measurements.baseline
        yield from verdicts.warnings_about(name, baseline.run.label if baseline else None, trials)
        if self._measurements.all_skip:
            yield verdicts.all_skip(name)
        for parameter in sorted(self._problem.builder.launch_only):
            groups: dict[str, list[Candidate | None]] = {}
            for attempt in self._attempts:
                groups.setdefault(label({**attempt.texts, parameter: ""}), []).append(attempt.candidate)
            compared = [group for group in groups.values() if len(group) > 1 and any(group)]
            if compared and all(len(set(group)) == 1 for group in compared):
                yield verdicts.without_effect(name, parameter)

    def untuned(self) -> Ranking:
        """Rank the configs in the user's order. They are built up to the first that takes these arguments."""
        with contextlib.closing(self._builds), contextlib.closing(self._search()) as attempts:
            for attempt in attempts:
                if attempt.build and not attempt.trial().error:
                    builds = {label(each.texts): each.build for each in self._attempts if each.build}
                    return Ranking(self._problem, [each.trial() for each in self._attempts], builds, None)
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
                is_late = spent > (problem.budget or math.inf)
                if is_late and (self._measurements.best() or len(self._attempts) >= _MOST_FAILURES):
                    return
                # A guided search must not run far ahead of its results.
                room = (total or 1) if problem.budget is None else builds.width - len(builds)
                if room > 0 and not is_exhausted:
                    proposed = search.propose(room)
                    is_exhausted, configs = not proposed, list(map(problem.space.texts_at, proposed))
                    points.update(zip(map(label, configs), proposed, strict=True))
                    known = [each for each in configs if label(each) in failures]
                    self._attempts += [_Attempt(each, None, failures[label(each)], True) for each in known]
                    builds.add([each for each in configs if each not in known])
                # Once there is a baseline, a guided search does not wait for a slow build.
                in_order = problem.budget is None or not self._measurements.best()
                if builds and (built := builds.take(POLL, in_order)):
                    self._attempts.append(attempt := self._prepare(*built))
                    yield attempt
                    if attempt.candidate and attempt.candidate.seconds < math.inf:
                        search.observe(points[label(attempt.texts)], attempt.candidate.seconds)
        self._attempts.sort(key=lambda attempt: points[label(attempt.texts)] if problem.budget is None else ())

    def _prepare(self, texts: ConfigTexts, build: Build | BuildError) -> _Attempt:
        if isinstance(build, ToolchainError):
            if not build._lacks_compiler:
                raise build
            self._toolchain_errors.append(build)
            return _Attempt(texts, None, verdicts.of_compile(build))
        if isinstance(build, CompileError):
            return _Attempt(texts, None, verdicts.of_compile(build), not isinstance(build, CompileTimeoutError))
        self._problem.macros.check(texts, build)
        keywords = self._problem.trial_keywords(texts, self._args, self._options)
        try:
            function = self._problem.builder.function(build, texts, self._args)
            check_variables(function)
            launch = function._new_launch(self._args, keywords)
        except (ArgumentError, CompileError, LaunchError, LogicError) as error:
            if error.code in STICKY:
                raise
            if isinstance(error, ArgumentError) or (isinstance(error, LogicError) and error.code is None):
                self._call_errors.append(error)
            return _Attempt(texts, build, verdicts.of_refusal(error))
        run = Run(label(texts), build, function, launch)
        return _Attempt(texts, build, candidate=self._measurements.candidate(run))

    def _nothing_works(self) -> Error:
        """The error to raise. If every build refuses the arguments or lacks the kernel, it is the call's mistake."""
        if self._toolchain_errors and not any(each.build for each in self._attempts):
            return self._toolchain_errors[0]
        if self._call_errors and len(self._call_errors) == sum(bool(each.build) for each in self._attempts):
            return self._call_errors[0]
        return verdicts.nothing_works(self._problem.builder.name, [attempt.trial() for attempt in self._attempts])
