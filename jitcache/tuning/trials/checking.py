"""Finds the fastest config in a ranking that can take one exact call and gives the right result for it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jitcache.cache.storage.timings import StoredTrial
from jitcache.errors import ArgumentError, CacheMissError, CompileError, Error, LaunchError, LogicError, ToolchainError
from jitcache.modules.template import Template
from jitcache.runtime.cuda.status import STICKY
from jitcache.tuning import keys, verdicts
from jitcache.tuning.candidates import ConfigTexts
from jitcache.tuning.problem import Problem
from jitcache.tuning.ranking import Ranking
from jitcache.tuning.space import label
from jitcache.tuning.trials.bench import Bench, Run, RunFailed

#: An alignment that suits any vector.
_ANY = 1 << 10


class Check:
    """The check for one call. Nothing is timed, and the arguments are left as they were.

    `options` are the call's own keywords. `faulty` has the configs that are known to fault on this call.
    """

    def __init__(
        self,
        problem: Problem,
        ranking: Ranking,
        args: Sequence[Any],
        options: Mapping[str, Any],
        faulty: Iterable[StoredTrial],
    ) -> None:
        self._problem, self._ranking, self._args, self._options = problem, ranking, args, options
        self._runs: dict[str, Run] = {}
        self._unfit: list[Error] = []
        self._missing: dict[str, Error] = {}
        #: The configs that cannot serve this call, by their labels.
        self.rejected = {label(each.config): each for each in faulty}
        #: Whether the result is valid for other data too.
        self.is_conclusive = True
        self.warning: str | None = None

    def _reject(self, texts: ConfigTexts, error: str) -> None:
        self.rejected[label(texts)] = StoredTrial(dict(texts), None, error)

    def _prepare(self, texts: ConfigTexts) -> Run | None:
        """A config's run, or None if it has been rejected or does not fit."""
        name = label(texts)
        if name not in self._runs and name not in self.rejected:
            keywords = self._problem.trial_keywords(texts, self._args, self._options)
            try:
                kernel = self._ranking.kernel(texts, for_check=True)
                function = kernel.instance_for(*self._args) if isinstance(kernel, Template) else kernel
                launch = function._new_launch(self._args, keywords)
                self._runs[name] = Run(name, self._ranking.build(texts), function, launch)
            except CompileError as error:
                self._reject(texts, verdicts.of_compile(error))
            except (CacheMissError, ToolchainError) as error:
                self._missing[name] = error.with_traceback(None)
                self._reject(texts, verdicts.of_compile(error))
            except (ArgumentError, LaunchError, LogicError) as error:
                if error.code in STICKY:
                    raise
                self._unfit.append(error.with_traceback(None))
                self._reject(texts, verdicts.of_refusal(error))
        return None if name in self.rejected else self._runs[name]

    def _least_alignment(self, rows: bool) -> int:
        """The lowest alignment among the arrays that are less aligned than in the tuning, or `_ANY` if none is."""
        result, now = self._ranking.result, keys.alignments(self._args, rows)
        tuned = (result.alignments or [keys.ALIGNED] * len(now)) if result else ()
        return min((ours for ours, theirs in zip(now, tuned, strict=False) if ours < theirs), default=_ANY)

    def _fitting(self, configs: Iterable[ConfigTexts], rows: bool = True) -> Iterator[tuple[ConfigTexts, Run]]:
        """Yield the configs that take these arguments. Those that may fault on a misaligned array come last."""
        least, risky = self._least_alignment(rows), []
        for texts in configs:
            if run := self._prepare(texts):
                if least < _ANY and run.hazards.alignment > least:
                    risky.append((texts, run))
                else:
                    yield texts, run
        yield from sorted(risky, key=lambda pair: pair[1].hazards.alignment)

    def first_that_fits(self) -> tuple[ConfigTexts, Run]:
        """The first config in the user's order that takes these arguments. Nothing is run."""
        for found in self._fitting(self._ranking.in_order, rows=False):
            for name in map(label, itertools.takewhile(found[0].__ne__, self._ranking.in_order)):
                if self._ranking.result and name in self._missing:  # No other config can replace the baseline.
                    raise self._missing[name]
            return found
        raise self._nothing_works()

    def _nothing_works(self) -> Error:
        if self._missing and self._ranking.result:
            return next(iter(self._missing.values()))
        if len(self._unfit) == len(self.rejected) > 0:  # It is the call's mistake, as it would be for a plain kernel.
            return self._unfit[0]
        return verdicts.nothing_works(self._problem.builder.name, list(self.rejected.values()))

    def find(self) -> ConfigTexts:
        """Return the config for this call. Raises `Postponed` during a capture."""
        ranking = self._ranking
        if not self._problem.reference and (ranking.result is None or len(ranking.by_speed) == 1):
            return self.first_that_fits()[0]
        for _, run in self._fitting(ranking.by_speed):
            if run.launch.capturing:  # As when `launch=` names the stream.
                raise verdicts.Postponed(verdicts.IN_CAPTURE)
            with contextlib.closing(Bench(self._problem, self._args, run)) as bench:
                return self._find_on(bench)
        raise self._nothing_works()

    def _find_on(self, bench: Bench) -> ConfigTexts:
        ranking = self._ranking
        found = self._first_correct(bench, ranking.by_speed)
        dependent = [name for name, each in self.rejected.items() if verdicts.depends_on_old_outputs(each.error)]
        if found is None and dependent and self._problem.reference:
            order = [name for name in map(label, ranking.in_order) if name in dependent]
            if bench.use_as_stand_in(self._runs[(order or dependent)[0]]):
                self.warning = verdicts.all_skip(self._problem.builder.name)
            self.rejected = {name: each for name, each in self.rejected.items() if name not in dependent}
            found = self._first_correct(bench, ranking.by_speed)
        if found is None:
            raise self._nothing_works()
        if bench.is_inconclusive:
            self.is_conclusive = False
            return self._first_correct(bench, ranking.in_order) or found
        if not self._problem.reference:
            self._cross_check_baseline(bench, found)
        return found

    def _cross_check_baseline(self, bench: Bench, found: ConfigTexts) -> None:
        """Warn if another config disagrees with the baseline. If the baseline is fastest too, run the next to see."""
        first, baseline = self.first_that_fits()
        if found == first and not verdicts.trials_with(self.rejected.values(), verdicts.WRONG):
            others = (pair for pair in self._fitting(self._ranking.by_speed) if pair[1] is not baseline)
            for texts, run in itertools.islice(others, 1):
                if run.hazards.alignment <= self._least_alignment(rows=True):
                    self._first_correct(bench, [texts])
        wrong = verdicts.trials_with(self.rejected.values(), verdicts.WRONG)
        if wrong and found == first:
            self.warning = verdicts.disagreement(self._problem.builder.name, baseline.label, label(wrong[0].config))

    def _first_correct(self, bench: Bench, configs: Sequence[ConfigTexts]) -> ConfigTexts | None:
        """The first of `configs` whose outputs are right. Each one before it is rejected."""
        for texts, run in self._fitting(configs):
            while run.label not in self.rejected:
                first, baseline = (texts, None) if self._problem.reference else self.first_that_fits()
                try:
                    if not (mismatch := bench.mismatch(run, baseline)):
                        return texts
                    self._reject(texts, f"{verdicts.WRONG}: {mismatch}")
                except RunFailed as failed:
                    self._reject(texts if failed.run is run else first, failed.error)
                    if failed.fault:
                        raise failed.fault from None
        return None
