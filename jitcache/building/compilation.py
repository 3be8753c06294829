"""Handles a cache miss: preprocesses, looks for an entry with the result key, compiles, and stores the result."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from jitcache.building.lookup import Hit, Miss, make_hit, reason_to_recompile
from jitcache.cache.header_cache import HeaderCache
from jitcache.cache.manifest import digests, reasons
from jitcache.cache.manifest.conditions import Conditions, make_variant
from jitcache.cache.manifest.snapshot import ChangedDuringBuild
from jitcache.cache.manifest.variant import Variant, add_variants
from jitcache.cache.storage import format
from jitcache.cache.storage.tiers import NO_CACHE
from jitcache.core import hooks, log, scratch, turns
from jitcache.core.binary import BuildResult
from jitcache.core.dependencies import RootedPath
from jitcache.core.threads import Task
from jitcache.errors import CacheMissError, CompileError, CompileTimeoutError, Error, ToolchainError
from jitcache.toolchain.backend import Backend, BuildContext, KeyMaterial

RequestT = TypeVar("RequestT")


class Compilation(Generic[RequestT]):
    """Runs a backend's stages after a miss. `keep` leaves the intermediate files."""

    def __init__(self, miss: Miss, backend: Backend[RequestT, Any, Any], *, keep: bool = False) -> None:
        self._miss, self._backend, self._keep = miss, backend, keep
        self._query, self._tiers, self._settings, self._deadline = miss.lookup[:4]

    def run(self, request: RequestT, name_expressions: Sequence[str] = ()) -> Hit:
        """Make the request's result. Raises `NoCompilerError` if the backend's tools are not installed.

        If the request's `name_expressions` do not compile with `long`, `long long` is tried. Both are int64, and
        CUDA's atomic functions take only the second.
        """
        self._deadline.check()
        try:
            return self._attempt(request, uses_long_long=False)
        except (CompileError, CacheMissError) as error:
            from jitcache.toolchain.cxx.instances import can_use_long_long

            if isinstance(error, CompileTimeoutError) or not can_use_long_long(name_expressions):
                raise
            try:
                return self._attempt(request, uses_long_long=True)
            except (CompileError, CacheMissError) as second:
                raise (second if isinstance(second, CompileTimeoutError) else error) from None

    def _attempt(self, request: RequestT, uses_long_long: bool) -> Hit:
        with self._compiling() as (context, started):
            preprocessed = self._backend.preprocess(request, context._replace(uses_long_long=uses_long_long))
            return self._fetch_or_compile(preprocessed, started)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[tuple[BuildContext, int]]:
        """Give what `_context` gives, tell the listeners, and report a failure of the disk as the toolchain's."""
        try:
            with self._context() as entered, contextlib.ExitStack() as listeners:
                for listener in hooks.while_compiling:
                    listeners.enter_context(listener(self._query.name))
                yield entered
        except OSError as problem:
            if isinstance(problem, Error):  # A CompileTimeoutError is an OSError.
                raise
            raise ToolchainError(f"the build failed: {problem}. Is the temporary folder (TMPDIR) full?") from problem

    def _fetch_or_compile(self, preprocessed: object, started: int) -> Hit:
        """Make the result key, fetch its entry or else compile and store one, and add the build to the manifest."""
        query, tiers = self._query, self._tiers
        material = self._backend.key(preprocessed)
        key = format.make_key(material.fields)
        if tiers is NO_CACHE or material.uncacheable:
            reasons.remember(query, tiers, has_manifest=False)
            reason = f"it cannot be cached: {material.uncacheable}" if material.uncacheable else self._miss.reason()
            return make_hit(self._compile(preprocessed, key, reason)[0], material.log)
        with contextlib.ExitStack() as stack:
            result = self._fetch_or_lock(key, stack)
            reason = "" if result else self._miss.reason(material.compiler)
            # The manifest's variant is made on another thread, which gets its turn once the compiler has started.
            stack.enter_context(turns.taken())
            make = partial(self._make_variant, preprocessed, key, material, started)
            pending_variant = Task(lambda: turns.in_turn(make))
            stack.callback(pending_variant.wait)
            if result:
                log.info("%s: hit (%s) after preprocessing", query.name, result.origin)
            else:
                result, output = self._compile(preprocessed, key, reason)
                variant = pending_variant.result()
                if not self._backend.matches_key(preprocessed, output):
                    log.info("%s is not stored: an input changed while it was compiled", query.name)
                    return make_hit(result, material.log)
                self._store_entry(result, variant)
        variant = pending_variant.result()
        reasons.remember(query, tiers, has_manifest=variant is not None)
        if variant is None:
            return make_hit(result, material.log)
        add_variants(tiers.local, query.key, [variant])
        return make_hit(result, material.log, Conditions(variant, query, tiers))

    def _fetch_or_lock(self, key: str, stack: contextlib.ExitStack) -> BuildResult | None:
        """Fetch the entry with this key. If there is none, take the lock on compiling it, until `stack` closes.

        A forced compile does neither, and no lock is taken where compiling is forbidden.
        """

        def if_usable(result: BuildResult | None) -> BuildResult | None:
            return None if result and reason_to_recompile(result.binary, self._settings) else result

        lookup = self._miss.lookup
        if self._miss.is_forced:
            return None
        if (result := if_usable(lookup.fetch(key))) or self._settings.require_hit:
            return result
        result = stack.enter_context(self._tiers.compile_lock(key, self._deadline))
        return if_usable(result or (self._tiers.fetch_partial(key) if lookup.takes_partial else None))

    def _compile(self, preprocessed: object, key: str, reason: str) -> tuple[BuildResult, object]:
        """Compile, and read the signatures. Returns the result, and the backend's raw output."""
        self._miss.raise_if_hit_required(reason)
        log.info("%s: compiling, because %s", self._query.name, reason)
        output = self._backend.compile(preprocessed)
        return BuildResult(self._backend.read_signatures(preprocessed, output), key, "compiled", reason), output

    def _store_entry(self, result: BuildResult, variant: Variant | None) -> None:
        files = variant.user_files.files if variant else ()
        self._store_with_files(result, [RootedPath(file.root, file.path) for file in files])

    def _store_with_files(self, result: BuildResult, files: Sequence[RootedPath]) -> None:
        paths = [file.locate(self._query.roots) for file in files]
        self._tiers.store(result.key, result.binary, {**self._query.description, "files": paths}, self._deadline)

    def _make_variant(self, preprocessed: object, key: str, material: KeyMaterial, started: int) -> Variant | None:
        """The manifest variant of this build, or None if what it read is not known for sure."""
        try:
            if (dependencies := self._backend.dependencies(preprocessed)) is None:
                return None
            variant = make_variant(self._query, dependencies, self._tiers, self._settings.environ, started, key)
        except (ChangedDuringBuild, OSError) as problem:
            log.info("no manifest is kept, because an input changed during the build: %s", problem)
            return None
        return variant._replace(compiler=material.compiler, log=material.log, fallback=material.fallback)

    @contextlib.contextmanager
    def _context(self) -> Iterator[tuple[BuildContext, int]]:
        """Give the backend a temporary folder, and what it needs from the cache. Also gives the time at the start."""
        query, tiers, settings = self._query, self._tiers, self._settings
        hashing: dict[str, Task[object]] = {}

        def hash_ahead(paths: Sequence[str]) -> None:
            for path in paths:
                if path not in hashing and not digests.is_remembered(path, tiers.local):
                    hashing[path] = Task(partial(digests.examine, path, None))

        def digest(path: str) -> str:
            if path in hashing:
                hashing[path].wait()
            return digests.examine(path, tiers.local)[0]

        with scratch.temporary_folder(keep=self._keep) as folder:
            # Making the folder changed its parent, in which `__has_include` may look. That is no change of an input.
            started = time.time_ns()
            if self._keep:
                print(f"jitcache: the intermediate files are kept in {folder}", file=sys.stderr)
            trims = settings.trim_headers and tiers.local and not self._keep
            context = BuildContext(
                folder=folder,
                deadline=self._deadline,
                environ=settings.environ,
                roots=query.roots,
                digest=digest,
                persist=tiers.persist,
                keep=self._keep,
                header_store=HeaderCache(query, tiers, settings.environ, started) if trims else None,
                hash_ahead=hash_ahead,
            )
            yield context, started
