"""One order's way through the caches: manifest, then result key, then the compiler."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator

from . import log, scratch
from .artifact import Artifact
from .cache import digests, format, manifest, reasons
from .cache.layers import NOWHERE, Layers
from .cache.manifest import Conditions, Order, Variant
from .cache.memo import Memo
from .cache.snapshot import Unsteady
from .config import Settings
from .deadline import Deadline
from .errors import CacheMissError, Error, ToolchainError
from .request import Place, Prepared, Workshop
from .toolchain import discovery

memo = Memo()

#: A manifest is rewritten on a hit once this many of its files had to be compared by content.
_RENEW_AFTER = 4
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError)


class NotCached(Exception):
    """What `hit_only` raises in place of starting a tool. Its text is the reason."""


class Job:
    """One order's way through the caches, once the memo has failed it."""

    def __init__(
        self, order: Order, layers: Layers, settings: Settings, deadline: Deadline, identity: Hashable, weight: int
    ) -> None:
        self._order, self._layers, self._settings, self._deadline = order, layers, settings, deadline
        self._identity, self._weight = identity, weight
        self._variants: list[Variant] = []
        self._reason: str | None = None

    def run(
        self, prepare: Callable[[Workshop], Prepared], *, keep: bool = False, refresh: str | None = None,
        hit_only: bool = False,
    ) -> Artifact:  # fmt: skip
        if not refresh:
            self._variants = manifest.variants(self._order, self._layers)
            if artifact := self._recall():
                return artifact
        if hit_only:
            raise NotCached(self._why(None))
        self._deadline.check()
        try:
            with self._workshop(keep) as shop, _activity(self._order):
                started = time.time_ns()
                return self._make(prepare(shop), started, refresh)
        except discovery.NoCompilerError as missing:
            return self._without_compiler(missing, refresh)
        except OSError as problem:
            if isinstance(problem, Error):
                raise
            raise ToolchainError(f"the build failed: {problem}. Is the temporary folder (TMPDIR) full?") from problem

    def _recall(self, *, portable: bool = False, compiler: str | None = None) -> Artifact | None:
        """The result of the first variant that still holds. Otherwise, notes why the newest does not."""
        order, environ = self._order, self._settings.environ
        self._reason = None
        for variant in self._variants:
            try:
                conditions = Conditions(variant, order, self._layers, portable=portable)
                reason = conditions.first_change(environ)
                if not reason and compiler not in (None, variant["compiler"]):
                    reason = reasons.compiler_change(variant["compiler"], compiler or "")
                artifact = None if reason else self._layers.fetch(variant["key"], self._deadline)
            except _MALFORMED:  # Also a root that this request lacks.
                self._reason = self._reason or "the include folders differ"
                continue
            if artifact is None:
                self._reason = self._reason or reason if reason else "its entry is damaged or no longer in the cache"
                continue
            if portable:
                conditions.expect_same_machine(environ)
            elif conditions.renewed >= _RENEW_AFTER:
                manifest.add(order.key, [variant], self._layers)
            log.info("%s: hit (%s)", order.about["name"], artifact.origin)
            return self._finish(artifact, variant["log"], conditions)
        return None

    def _finish(self, artifact: Artifact, preprocessor_log: str, conditions: Conditions | None) -> Artifact:
        artifact = artifact._replace(log=preprocessor_log + artifact.log)
        if conditions:
            memo.put(self._identity, artifact, conditions, self._order.key, self._weight)
        return artifact

    def _why(self, compiler: str | None) -> str:
        if self._layers is NOWHERE:
            return "the cache is disabled"
        compilers = [str(variant.get("compiler")) for variant in self._variants]
        if compiler and compilers and compiler not in compilers:
            return reasons.compiler_change(compilers[0], compiler)
        return self._reason or reasons.explain(self._order, self._layers)

    def _refuse_miss(self, reason: str) -> None:
        if self._settings.require_hit:
            name = self._order.about["name"]
            raise CacheMissError(f"JITCACHE_REQUIRE_HIT is on, and {name} is not in the cache: {reason}", reason)

    def _without_compiler(self, missing: discovery.NoCompilerError, refresh: str | None) -> Artifact:
        if artifact := self._recall(portable=True, compiler=missing.present):
            if missing.mistyped:
                log.cache_trouble(
                    missing.mistyped,
                    f"there is no compiler at {missing.mistyped}, so a cached binary of {artifact.compiler} is used.",
                )
            return artifact
        reason = refresh or self._why(None)
        self._refuse_miss(reason)
        raise ToolchainError(f"{missing}\n{self._order.about['name']} must be compiled because {reason}.") from None

    @contextlib.contextmanager
    def _workshop(self, keep: bool) -> Iterator[Workshop]:
        folder = scratch.make_folder(f"jitcache-keep-{os.urandom(6).hex()}" if keep else None)
        layers = self._layers

        def digest(path: str) -> str:
            return digests.examine(path, layers.local)[0]

        try:
            if keep:
                print(f"jitcache: the intermediate files are kept in {folder}", file=sys.stderr)
            yield Workshop(
                folder, self._deadline, self._settings.environ, self._order.roots, digest, layers.persist, keep
            )
        finally:
            if not keep:
                scratch.remove(folder)

    def _make(self, prepared: Prepared, started: int, refresh: str | None) -> Artifact:
        from .threads import Task

        order, layers = self._order, self._layers
        key = format.make_key(prepared.fields)
        if layers is NOWHERE or prepared.uncacheable:
            reasons.remember(order, layers, has_manifest=False)
            reason = f"it cannot be cached: {prepared.uncacheable}" if prepared.uncacheable else self._why(None)
            return self._finish(self._compile(prepared, key, reason), prepared.log, None)
        with contextlib.ExitStack() as stack:
            artifact = None
            if not refresh:
                artifact = layers.fetch(key, self._deadline)
                if artifact is None and not self._settings.require_hit:
                    artifact = stack.enter_context(layers.turn_to_build(key, self._deadline))
            reason = "" if artifact else refresh or self._why(prepared.compiler)
            recording = Task(lambda: self._variant(key, prepared, started))
            stack.callback(recording.wait)
            if artifact is None:
                artifact = self._compile(prepared, key, reason)
                variant = recording.result()
                if not prepared.unchanged():
                    log.info("%s is not stored: an input changed while it was compiled", order.about["name"])
                    return self._finish(artifact, prepared.log, None)
                files = [Place(*state[:2]).locate(order.roots) for state in variant["user"]["files"]] if variant else []
                layers.store(artifact, {**order.about, "files": files}, self._deadline)
            else:
                log.info("%s: hit (%s) after preprocessing", order.about["name"], artifact.origin)
        variant = recording.result()
        reasons.remember(order, layers, has_manifest=variant is not None)
        if variant:
            manifest.add(order.key, [variant], layers)
        return self._finish(artifact, prepared.log, Conditions(variant, order, layers) if variant else None)

    def _compile(self, prepared: Prepared, key: str, reason: str) -> Artifact:
        self._refuse_miss(reason)
        log.info("%s: compiling, because %s", self._order.about["name"], reason)
        return prepared.compile()._replace(key=key, miss_reason=reason)

    def _variant(self, key: str, prepared: Prepared, started: int) -> Variant | None:
        try:
            inputs = prepared.inputs()
            return inputs and manifest.make(
                key, prepared, inputs, self._order, self._layers, self._settings.environ, started
            )
        except (Unsteady, OSError) as problem:
            log.info("no manifest is kept, because an input changed during the build: %s", problem)
            return None


def _activity(order: Order) -> contextlib.AbstractContextManager[object]:
    """In a notebook, a sign that a slow build is working."""
    if "ipykernel" not in sys.modules:
        return contextlib.nullcontext()
    from .notebook.activity import working

    return working(str(order.about["name"]))
