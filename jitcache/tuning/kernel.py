"""`TunedKernel`, which finds the choice for each call, and tunes when there is none."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jitcache.building.artifact import Artifact
from jitcache.building.builds import run_job
from jitcache.cache.storage.format import make_key
from jitcache.cache.storage.timings import StoredTrial
from jitcache.core.attributes import raises_attribute_errors
from jitcache.core.config import settings
from jitcache.core.deadline import POLL
from jitcache.core.lru import LruCache
from jitcache.errors import ArgumentError, CacheMissError, CompileError, LogicError, ToolchainError
from jitcache.modules import identity
from jitcache.modules.function import Function
from jitcache.modules.variables import Variables
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.cuda.context import is_capturing_here, relaxed_capture
from jitcache.runtime.cuda.device import Device
from jitcache.runtime.cuda.stream import handle_of, is_capturing
from jitcache.runtime.interop.readers import context_for
from jitcache.runtime.launch import binding
from jitcache.runtime.launch.config import LaunchConfig
from jitcache.runtime.launch.uses import Place
from jitcache.toolchain import arch
from jitcache.tuning import keys, verdicts
from jitcache.tuning.candidates import Build, BuildQueue, ConfigTexts, function_for
from jitcache.tuning.choosing import MOST_CALLS, Call, Chooser
from jitcache.tuning.digests import tuning_lock
from jitcache.tuning.keys import Summaries, TracedValue
from jitcache.tuning.problem import Choice, Problem, Trial, no_sizes
from jitcache.tuning.ranking import Ranking
from jitcache.tuning.search import Evolution
from jitcache.tuning.space import Config
from jitcache.tuning.stored import Store
from jitcache.tuning.variables import TunedVariables, check_variables

T = TypeVar("T")
#: The model of the GPU, and the key of the arguments.
_Key = tuple[str, str]

#: How many configs are tried in the search for one that compiles, and so gives the kernel's signature.
_MOST_PROBES = 100

#: With a budget, a space of up to this size is still built whole. With none, the tuning builds it anyway.
_MOST_BUILT = 32

_OWN_KEYWORDS = frozenset(("stream", "time_kernel"))


@functools.cache
def _gpu_models() -> list[str]:
    return [Device(ordinal).name() for ordinal in range(Device.count())]


def _may_be_address(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and bool(value >= 1 << 32)


class TunedKernel:
    """A kernel that is called with its arguments alone, and launches the best config for them. See `autotune`.

    A call may name its arguments or leave some out, as for a `Function`, and have the keywords `stream` and
    `time_kernel`. `launch`, `key` and `reference` get the arguments by position, with `...` for one that was skipped.

    Args:
        problem: The arguments of `autotune`, which is how to make one.

    A call raises what a `Function` raises, and:
        TuningError: No config works, or one must be checked against `reference` during a graph capture.
        UsageError: The source has its own `#define` of a parameter, or the kernel reads a `__constant__` with no value.
        KernelError: A config faulted. The next process skips it.
        ArgumentError: The kernel may write through a raw address, which cannot be restored.
        CacheMissError: A timing is missing while `JITCACHE_REQUIRE_HIT` is on.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._launch, self._key = problem, problem.launch, problem.key
        self._summaries = Summaries(problem.key)
        #: The final choices by the quick summary of a call.
        self._by_summary: dict[object, Choice] = {}
        #: The chooser for each key. Its ranking has no result while the tuning is postponed.
        self._choosers: dict[_Key, Chooser] = {}
        #: How many calls each key has had outside a capture. A postponed tuning is retried at each power of two.
        self._calls: collections.Counter[_Key] = collections.Counter()
        #: Any config's kernel for a key, where `_exact_key` needs its signature.
        self._instances: LruCache[_Key, Function] = LruCache(64)
        #: For each number of positional arguments and each list of keywords, how such a call fills the parameters.
        self._sources: LruCache[tuple[int, tuple[str, ...]], binding.Sources] = LruCache(64)
        #: What `variables.exact_values` gave after the last assignment.
        self._exact_values = ""
        self._variables: TunedVariables | None = None
        self._ignores_stored = False
        self._last: Choice | None = None
        builder = problem.builder
        key = make_key([builder.source_text, builder.name, keys.as_text(problem.space.texts)])
        #: As for a `Function`.
        self._is_host = problem.launch is no_sizes
        self._identity = (identity.register(self, key, is_unique=True), builder.name, True, None)

    @property
    def _may_return_value(self) -> bool:
        return self._is_host and bool(self._first(self._problem.builder.kernel)._may_return_value)

    @property
    def best(self) -> Config | None:
        """The config that the last call launched, or None before the first call."""
        return dict(self._last.config) if self._last else None

    @property
    def trials(self) -> list[Trial]:
        """The configs that were tried for the last call's key, in this process or an earlier one."""
        return list(self._last.trials) if self._last else []

    @property
    @raises_attribute_errors
    def variables(self) -> Variables:
        """The `__constant__` variables, and the `__device__` ones that kernels only read. A value reaches every config.

        The first use builds a config, and raises what that raises.
        """
        return self._shared_variables()

    def get_global(self, name: str) -> tuple[int, int]:
        """Look up one of `variables` by its `name`, as `Module.get_global` does. A write reaches every config."""
        return self._shared_variables().get_global(name)

    def _shared_variables(self) -> TunedVariables:
        if self._variables is None:
            self._variables = TunedVariables(
                self._problem.builder, self._builds, lambda: bool(self._choosers), self._note_variables
            )
        return self._variables

    def _note_variables(self, exact_values: str) -> None:
        """Have calls be checked again, if the integers in the variables are new."""
        if exact_values != self._exact_values:
            self._exact_values, self._by_summary = exact_values, {}

    def retune(self) -> None:
        """Discard what is known of this kernel's configs. Later calls tune again, and replace what is stored."""
        with tuning_lock:
            self._ignores_stored = True
            self._choosers, self._by_summary = {}, {}

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if options and not options.keys() <= _OWN_KEYWORDS:
            return self._call(*args, **options)
        try:
            choice = self._last = self._by_summary[self._summaries.of(args)]
        except (KeyError, TypeError, RecursionError, TracedValue):  # The user's key need not be hashable.
            choice = None
        if choice is None:
            return self._call(*args, **options)
        if not options:
            return choice.kernel(*args, **self._launch(choice.config.copy(), *args))
        return choice.kernel(*args, **{**self._launch(choice.config.copy(), *args), **options})

    def _by_position(self, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call's arguments with those that it names in their places, and its own keywords."""
        own = binding.launch_keywords(options, self._is_host)
        if unknown := sorted(own.keys() - _OWN_KEYWORDS):
            name = self._problem.builder.name
            raise ArgumentError(f"{name} got {unknown[0]}=, but a tuned kernel takes its sizes from launch=")
        if len(own) == len(options):
            return args, own
        if (sources := self._sources.get(shape := (len(args), tuple(options)))) is None:
            kernel = self._first(self._problem.builder.kernel)
            signature = function_for(kernel, args, options).kernel
            sources = binding.sources_of(signature, args, options)
            full = [at for at, param in zip(sources, signature.params, strict=True) if not binding.is_empty(param)]
            if len(full) - full.count(None) == len(sources) - sources.count(None):  # No empty parameter was given.
                sources = full
            while sources[-1] is None:
                sources.pop()
            self._sources.put(shape, sources)
        return binding.placed(sources, args, options), own

    def _call(self, /, *given: Any, **keywords: Any) -> Any:
        """Make a call that names its arguments, or whose summary is new."""
        args, options = self._by_position(given, keywords)
        try:
            summary = self._summaries.of(args)
        except TracedValue as traced:
            raise ArgumentError(f"{self._problem.builder.name} got a value that has no data. {traced}.") from None
        except RecursionError:
            keys.exact_sizes(args)  # This explains it, unless the user's key is the cause.
            raise
        try:
            choice = self._last = self._by_summary[summary]
        except (KeyError, TypeError):
            choice, is_final = self._choose(args, options)
            if is_final and len(set(_gpu_models())) == 1:  # A summary does not tell one GPU from another.
                if len(self._by_summary) >= MOST_CALLS:
                    self._by_summary.clear()
                with contextlib.suppress(TypeError):
                    self._by_summary[summary] = choice
        return choice.kernel(*given, **{**self._launch(choice.config.copy(), *args), **keywords})

    def _choose(
        self,
        args: Sequence[Any],
        options: Mapping[str, Any],
        make_real: Callable[[], Sequence[Any]] | None = None,
        is_random: bool = False,
    ) -> tuple[Choice, bool]:
        """Return the choice for a call, and whether it holds for every call with the same summary.

        If the arrays are abstract, `make_real` gives real ones to tune and check on. If their data `is_random`, the
        result is stored under a key of its own, so that it is never used for real data.
        """
        device = context_for(args).device.ordinal
        key = (_gpu_models()[device], keys.stored_key(args, self._key))
        real_args = functools.cache(make_real) if make_real else lambda: args
        name, is_summarized = self._exact_key(args, key, device)
        call = Call(args, options, real_args, name + self._exact_values, is_random, in_capture=False)
        if (chooser := self._choosers.get(key)) and (choice := chooser.final_choice(call)):
            self._last = choice
            return choice, is_summarized
        call = call._replace(in_capture=is_capturing(handle_of(options.get("stream"))) or is_capturing_here(device))
        with tuning_lock, relaxed_capture():
            self._problem.macros.load_stored()
            if is_random and not self._load_stored(key, args):
                key = (key[0], f"{key[1]}, on made-up data")
            reason = None
            if self._is_due(key, call.in_capture) and not self._load_stored(key, args):
                reason = self._tune(key, call)
            choice, is_final = self._choosers[key].choose(call)
        if choice.kernel.module.artifact.state:
            check_variables(function_for(choice.kernel, args))
        self._last = choice
        if reason:
            self._problem.warn_once(verdicts.postponed(self._problem.builder.name, reason))
        return choice, is_final and is_summarized

    def _exact_key(self, args: Sequence[Any], key: _Key, device: int) -> tuple[str, bool]:
        """Return a call's exact key, and whether its summary holds all that the key does.

        The signature decides whether a large integer is an address, of which only the alignment counts, and whether an
        integer array with no axes is passed by value, which a summary does not show.
        """
        if not (keys.integer_scalars(args) or any(map(_may_be_address, args))):
            return keys.exact_call(args), True
        function = self._instances.get(key) or self._instances.put(key, self._any_instance(args))
        args, _ = binding.bind(function.kernel, args, {})
        addresses = [at for at, value in enumerate(args) if _may_be_address(value)]
        values = b""
        if scalars := keys.integer_scalars(args):
            arguments = function._recorded_arguments(args, device)
            values = b"".join(arguments.data[at] for at in scalars if all(use.position != at for use in arguments.uses))
        pointers = {at for at, param in enumerate(function.kernel.params) if param.kind == "pointer"} & set(addresses)
        masked = [math.gcd(value, keys.ALIGNED) if at in pointers else value for at, value in enumerate(args)]
        return keys.exact_call(masked) + values.hex(), not values

    def _store(self, key: _Key) -> Store:
        return Store(self._problem, *key, is_fresh=self._ignores_stored)

    def _add_chooser(self, key: _Key, store: Store, ranking: Ranking) -> Chooser:
        for warning in ((ranking.result and ranking.result.warning) or "").splitlines():
            self._problem.warn_once(warning)
        chooser = self._choosers[key] = Chooser(self._problem, store, ranking)
        return chooser

    def _is_tuned(self, key: _Key) -> bool:
        return key in self._choosers and self._choosers[key].ranking.result is not None

    def _load_stored(self, key: _Key, args: Sequence[Any]) -> bool:
        """Load the stored tuning for a key unless one is in memory, and return whether there is now one."""
        if not self._is_tuned(key) and (ranking := (store := self._store(key)).ranking(args)):
            self._add_chooser(key, store, ranking)
        return self._is_tuned(key)

    def _is_due(self, key: _Key, in_capture: bool) -> bool:
        """Whether to try to tune. A tuning that was postponed is tried again after twice as many calls each time."""
        if in_capture:
            return key not in self._choosers
        self._calls[key] += 1
        return key not in self._choosers or self._calls[key].bit_count() == 1

    def _tune(self, key: _Key, call: Call) -> tuple[str, str] | None:
        """Tune. If that must be postponed, rank the configs in the user's order instead, and return the reason."""
        from jitcache.tuning.trials.session import Session

        store, reason = self._store(key), verdicts.IN_CAPTURE
        session = functools.partial(Session, self._problem, store, call.real_args(), call.options)
        self._problem.macros.forget()
        if not call.in_capture:
            try:
                ranking, is_checked = session().tune()
            except verdicts.Postponed as postponed:
                reason = postponed.args[0]
            else:
                chooser = self._add_chooser(key, store, ranking)
                if is_checked:
                    chooser.accept_winner(call)
                return None
        if key not in self._choosers:
            self._add_chooser(key, store, session().untuned())
        return reason

    def _first(self, look_up: Callable[[Build, ConfigTexts], T]) -> T:
        """Build the first config that compiles, with no instance of a template, and return `look_up`'s result."""
        space, failed, missing = self._problem.space, [], None
        self._problem.macros.load_stored()
        points = space.points() if self._problem.budget is None else Evolution(space).propose(_MOST_PROBES)
        for texts in map(space.texts_at, itertools.islice(points, _MOST_PROBES)):
            try:
                return look_up(self._problem.macros.build(texts), texts)
            except CompileError as error:
                failed.append(StoredTrial(texts, None, verdicts.of_compile(error)))
            except ToolchainError as error:  # A later config may have been shipped.
                missing = missing or error
        raise missing or verdicts.nothing_works(self._problem.builder.name, failed)

    def _builds(self) -> Iterator[Build]:
        """The builds of the first configs that compile. There is at least one."""
        yield self._first(lambda build, _: build)
        space = self._problem.space
        for texts in map(space.texts_at, itertools.islice(space.points(), 1, _MOST_BUILT)):
            with contextlib.suppress(CompileError, ToolchainError):
                yield self._problem.macros.build(texts)

    def _build_ahead(self, args: Sequence[Any]) -> None:
        """Build all that tuning such a call will need, so that it is cached and recorded. Nothing is launched."""
        from jitcache.tuning.trials.comparers import comparison_job

        self._written_by_any(args)
        # With no GPU, these are for each device that the configs are for, without its special features.
        archs = sorted({f"sm_{arch.number(each)}" for each in self._any_artifact().arch.split(",")})
        for each in ["native"] if has_gpu() else archs:
            run_job(comparison_job(self._problem.options, each), settings())

    def _check_ahead(self, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Function, dict[str, Any]]:
        """Check a call's variables and `launch` without a GPU. Returns some config's kernel and its keywords."""
        args, _ = self._by_position(args, options)
        function, texts = self._first(lambda build, texts: (self._problem.builder.function(build, texts, args), texts))
        check_variables(function)
        LaunchConfig(function.kernel, args, **(keywords := self._problem.trial_keywords(texts, args, {})))
        return function, keywords

    def _any_artifact(self) -> Artifact:
        """The first config's artifact. Its key changes with the source and its headers."""
        return self._first(lambda build, _: build.artifact)

    def _any_instance(self, args: Sequence[Any]) -> Function:
        """Some config's kernel for a call. A framework reads from it what the call writes."""
        return self._first(lambda build, texts: self._problem.builder.function(build, texts, args))

    def _written_by_any(self, args: Sequence[Any]) -> set[Place]:
        """The position and the offset of each array in a call that some config may write. Nothing is launched.

        A framework must know this before the tuning. A config that cannot be examined is taken to write all that the
        signature allows.
        """
        problem, space = self._problem, self._problem.space
        uses = list(self._any_instance(args)._recorded_arguments(args).uses)
        is_complete = problem.budget is None or space.size <= _MOST_BUILT
        if is_complete:
            builds = BuildQueue(problem.builder, args, problem.executor, problem.macros.resolve)
            try:
                builds.add(list(map(space.texts_at, space.points())))
                while builds:
                    texts, build = builds.take(POLL, in_order=False) or ({}, None)
                    is_complete &= not isinstance(build, ToolchainError)
                    if isinstance(build, Build):
                        try:
                            uses += problem.builder.function(build, texts, args)._recorded_arguments(args).uses
                        except (ArgumentError, CompileError, LogicError):  # It may fit a later call of the graph.
                            is_complete = False
            except CacheMissError:
                is_complete = False
            finally:
                builds.close()
        return {use.place for use in uses if use.may_write or (use.is_writable and not is_complete)}

    def __repr__(self) -> str:
        state = f"best {self.best} of {len(self.trials)} trials" if self._last else "not called yet"
        return f"<TunedKernel {self._problem.builder.name}: {state}>"

    def _repr_html_(self) -> str | None:
        from jitcache.tuning import display

        return display.html(self._problem.builder.name, self._last) if self._last else None
