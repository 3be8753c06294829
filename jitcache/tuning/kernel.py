"""`TunedKernel`, which finds the choice for each call, and tunes when there is none."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jitcache.building.artifact import Artifact
from jitcache.cache.storage.format import make_key
from jitcache.cache.storage.timings import StoredTrial
from jitcache.core import log
from jitcache.errors import ArgumentError, CompileError, ToolchainError, TuningWarning
from jitcache.modules import identity
from jitcache.modules.module import Function
from jitcache.runtime.cuda.context import is_capturing_here, relaxed_capture
from jitcache.runtime.cuda.device import Device
from jitcache.runtime.cuda.stream import handle_of, is_capturing
from jitcache.runtime.interop.views import context_for
from jitcache.tuning import keys, verdicts
from jitcache.tuning.candidates import Build, Spelled
from jitcache.tuning.problem import Choice, Problem, Trial
from jitcache.tuning.search import Evolution
from jitcache.tuning.space import Config
from jitcache.tuning.stored import Store

T = TypeVar("T")
#: The model of the GPU, and the key of the arguments.
_Key = tuple[str, str]

_MOST_SUMMARIES = 4096
#: How many configs are built in the hope of one that shows the kernel's signature.
_MOST_PROBES = 100

# Held during a tuning, since two at once would spoil each other's timings.
_tuning = threading.RLock()


def outside_lock(reference: Callable[..., object]) -> Callable[..., object]:
    """A reference that lets other tunings run meanwhile, since it may wait for a thread that needs one."""

    @functools.wraps(reference)
    def call(*args: Any) -> object:
        _tuning.release()
        try:
            return reference(*args)
        finally:
            _tuning.acquire()

    return call


@functools.cache
def _gpu_models() -> list[str]:
    return [Device(ordinal).name() for ordinal in range(Device.count())]


class TunedKernel:
    """A kernel that is called with its arguments alone, and launches the best config for them. See `autotune`.

    A call may also have the keywords `stream` and `time_kernel`.

    Args:
        problem: The arguments of `autotune`, which is how to make one.

    A call raises what a `Function` raises, and:
        TuningError: No config works.
        KernelError: A config faulted. The next process skips it.
        ArgumentError: The kernel may write through a raw address, which cannot be restored.
        CacheMissError: A timing is missing while `JITCACHE_REQUIRE_HIT` is on.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._launch, self._key = problem, problem.launch, problem.key
        self._summaries = keys.Summaries(sizes=problem.key is None)
        #: The choices by their keys, and again by the quick summary of a call.
        self._choices: dict[_Key, Choice] = {}
        self._by_summary: dict[object, Choice] = {}
        #: What stands in for a choice while a tuning is postponed, and the calls that could have made it.
        self._untuned: dict[_Key, Choice] = {}
        self._calls: collections.Counter[_Key] = collections.Counter()
        self._ignores_stored = False
        self._last: Choice | None = None
        recipe = problem.recipe
        key = make_key([recipe.source_text, recipe.name, keys.as_text(problem.space.texts)])
        self._identity = (identity.register(self, key, is_unique=True), recipe.name, True, None)

    @property
    def best(self) -> Config | None:
        """The config that the last call launched, or None before the first call."""
        return dict(self._last.config) if self._last else None

    @property
    def trials(self) -> list[Trial]:
        """The configs that were tried for the last call's key, in this process or an earlier one."""
        return list(self._last.trials) if self._last else []

    def retune(self) -> None:
        """Discard what is known of this kernel's configs. Later calls tune again, and replace what is stored."""
        with _tuning:
            self._ignores_stored = True
            self._choices, self._by_summary, self._untuned = {}, {}, {}

    def _summary(self, args: Sequence[Any]) -> object:
        summaries = self._summaries
        summary = tuple([summaries[type(value)](value) for value in args])
        return summary if self._key is None else (summary, self._key(*args))

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        try:
            choice = self._last = self._by_summary[self._summary(args)]
        except (KeyError, TypeError, RecursionError, keys.TracedValue):  # The user's key need not be hashable.
            choice = None
        if choice is None:
            return self._call(*args, **options)
        if not options:
            return choice.kernel(*args, **self._launch(choice.config.copy(), *args))
        self._check_keywords(options)
        return choice.kernel(*args, **{**self._launch(choice.config.copy(), *args), **options})

    def _check_keywords(self, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - {"stream", "time_kernel"}):
            name = self._problem.recipe.name
            raise ArgumentError(
                f"{name} got {unknown[0]}=, but a tuned kernel takes its sizes from launch=, and arguments by position"
            )

    def _call(self, /, *args: Any, **options: Any) -> Any:
        """Make a call whose summary is new."""
        self._check_keywords(options)
        try:
            summary = self._summary(args)
        except keys.TracedValue as traced:
            raise ArgumentError(f"{self._problem.recipe.name} got a value that has no data. {traced}.") from None
        except RecursionError:
            keys.exact_sizes(args)  # This explains it, unless the user's key is the cause.
            raise
        choice, is_tuned = self._choose(args, options)
        if is_tuned and len(set(_gpu_models())) == 1:  # A summary does not tell one GPU from another.
            if len(self._by_summary) >= _MOST_SUMMARIES:
                self._by_summary.clear()
            with contextlib.suppress(TypeError):
                self._by_summary[summary] = choice
        return choice.kernel(*args, **{**self._launch(choice.config.copy(), *args), **options})

    def _choose(
        self,
        args: Sequence[Any],
        options: Mapping[str, Any],
        make_real: Callable[[], Sequence[Any]] | None = None,
        is_made_up: bool = False,
    ) -> tuple[Choice, bool]:
        """The choice for a call, and whether it is tuned.

        `make_real` gives arrays to tune on for abstract ones. If their data `is_made_up`, the tuning gets a key of its
        own, so that it never stands for one on real data.
        """
        device = context_for(args).device.ordinal
        key = (_gpu_models()[device], keys.stored_key(args, self._key))
        if key not in self._choices:
            in_capture = is_capturing(handle_of(options.get("stream"))) or is_capturing_here(device)
            with _tuning, relaxed_capture():
                if is_made_up and not self._recall(key, args):
                    key = (key[0], f"{key[1]}, on made-up data")
                if self._is_due(key, in_capture) and not self._recall(key, args):
                    self._tune(key, make_real() if make_real else args, options, in_capture)
        choice = self._last = self._choices.get(key) or self._untuned[key]
        return choice, key in self._choices

    def _store(self, key: _Key) -> Store:
        return Store(self._problem, *key, is_fresh=self._ignores_stored)

    def _recall(self, key: _Key, args: Sequence[Any]) -> bool:
        """Whether there is a choice for a key, in memory or stored."""
        if key not in self._choices and (choice := self._store(key).choice(args)):
            self._choices[key] = choice
        return key in self._choices

    def _is_due(self, key: _Key, in_capture: bool) -> bool:
        """Whether to try to tune. A tuning that was postponed is tried again after twice as many calls each time."""
        if in_capture:
            return key not in self._untuned
        self._calls[key] += 1
        return key not in self._untuned or self._calls[key].bit_count() == 1

    def _tune(self, key: _Key, args: Sequence[Any], options: Mapping[str, Any], in_capture: bool) -> None:
        from jitcache.tuning.session import Session

        when, advice = verdicts.IN_CAPTURE
        if not in_capture:
            try:
                self._choices[key] = Session(self._problem, self._store(key), args, options).tune()
                return
            except verdicts.Postponed as postponed:
                when, advice = postponed.args[0]
        if key not in self._untuned:
            choice = self._untuned[key] = Session(self._problem, self._store(key), args, options).first_that_fits()
            what = f"{self._problem.recipe.name} cannot be tuned {when}. It launches the first config that fits"
            log.warn(f"{what}, {choice.config}. {advice}", TuningWarning)

    def _first(self, look_up: Callable[[Build, Spelled], T]) -> T:
        """What `look_up` makes of the first config that compiles, from its build with no instance of a template."""
        space, failed, missing = self._problem.space, [], None
        points = space.points() if self._problem.budget is None else Evolution(space).propose(_MOST_PROBES)
        for spelled in map(space.spell, itertools.islice(points, _MOST_PROBES)):
            try:
                return look_up(self._problem.recipe.build(spelled), spelled)
            except CompileError as error:
                failed.append(StoredTrial(spelled, None, verdicts.of_compile(error)))
            except ToolchainError as error:  # A later config may have been shipped.
                missing = missing or error
        raise missing or verdicts.nothing_works(self._problem.recipe.name, failed)

    def _any_artifact(self) -> Artifact:
        """A build whose key changes with the source and its headers."""
        return self._first(lambda build, _: build.artifact)

    def _any_instance(self, args: Sequence[Any]) -> Function:
        """Some config's kernel for a call. A framework reads from it what the call writes."""
        return self._first(lambda build, spelled: self._problem.recipe.function(build, spelled, args))

    def __repr__(self) -> str:
        state = f"best {self.best} of {len(self.trials)} trials" if self._last else "not called yet"
        return f"<TunedKernel {self._problem.recipe.name}: {state}>"

    def _repr_html_(self) -> str | None:
        from jitcache.tuning import display

        return display.html(self._problem.recipe.name, self._last) if self._last else None
