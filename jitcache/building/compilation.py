"""Handles a cache miss: preprocessing, a second look in the caches, and compiling."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from jitcache.building import outdated
from jitcache.building.header_records import HeaderRecords
from jitcache.building.lookup import Lookup
from jitcache.cache.manifest import digests, reasons
from jitcache.cache.manifest.conditions import Conditions, make_variant
from jitcache.cache.manifest.snapshot import ChangedDuringBuild
from jitcache.cache.manifest.variant import Variant, add_variants
from jitcache.cache.storage import format
from jitcache.cache.storage.tiers import NO_CACHE
from jitcache.core import hooks, log, scratch, turns
from jitcache.core.binary import BuildResult
from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.core.threads import Task
from jitcache.errors import CacheMissError, CompileError, CompileTimeoutError, Error, ToolchainError
from jitcache.toolchain.backend import Backend, BuildContext, KeyMaterial
from jitcache.toolchain.discovery import NoCompilerError

if TYPE_CHECKING:
    from jitcache.building.substitutes import Substitutes

RequestT = TypeVar("RequestT")


class Compilation:
    """Runs a backend's stages for a `Lookup` that has missed, and stores what they make.

    `substitutes` gives the search for another binary to use if there is no compiler.
    """

    def __init__(self, lookup: Lookup, substitutes: Callable[[], Substitutes] | None = None) -> None:
        self._substitutes = substitutes
        self._lookup, self._settings = lookup, lookup.settings
        self._query, self._tiers, self._deadline = lookup.query, lookup.tiers, lookup.deadline

    def run(
        self,
        load_backend: Callable[[], Backend[RequestT, Any, Any]],
        request: RequestT,
        *,
        keep: bool = False,
        recompile: str | None = None,
        name_expressions: Sequence[str] = (),
    ) -> BuildResult:
        """Have the backend compute the result key, and compile unless a cache has an entry with that key.

        `keep` leaves the intermediate files. `recompile` is a reason to compile even if there is an entry.
        If the request's `name_expressions` do not compile with `long`, `long long` is tried. Both are int64, and
        CUDA's atomic functions take only the second.
        """
        self._deadline.check()
        try:
            attempt = partial(self._attempt, load_backend(), request, keep, recompile)
            try:
                return attempt(False)
            except (CompileError, CacheMissError) as error:
                from jitcache.toolchain.cxx.instances import can_use_long_long

                if isinstance(error, CompileTimeoutError) or not can_use_long_long(name_expressions):
                    raise
                try:
                    return attempt(True)
                except (CompileError, CacheMissError) as second:
                    raise (second if isinstance(second, CompileTimeoutError) else error) from None
        except NoCompilerError as missing:
            return outdated.warn_if_wrong(self._without_compiler(missing, recompile), self._query.name)
        except OSError as problem:
            if isinstance(problem, Error):  # A CompileTimeoutError is an OSError.
                raise
            raise ToolchainError(f"the build failed: {problem}. Is the temporary folder (TMPDIR) full?") from problem

    def _attempt(
        self, backend: Backend[Any, Any, Any], request: object, keep: bool, recompile: str | None, uses_long_long: bool
    ) -> BuildResult:
        started = time.time_ns()
        with self._context(keep, started) as context, hooks.while_compiling(self._query.name):
            unit = backend.preprocess(request, context._replace(uses_long_long=uses_long_long))
            return self._fetch_or_compile(backend, unit, started, recompile)

    def _raise_if_hit_required(self, reason: str) -> None:
        if self._settings.require_hit:
            message = f"JITCACHE_REQUIRE_HIT is on, and {self._query.name} is not in the cache: {reason}"
            raise CacheMissError(message, reason)

    def _without_compiler(self, missing: NoCompilerError, recompile: str | None) -> BuildResult:
        """With no compiler to compare, use any variant whose user files and flags are unchanged."""
        if result := self._lookup.first_valid_variant(portable=True, compiler=missing.present):
            if path := missing.mistyped:
                message = f"there is no compiler at {path}, so a cached binary of {result.binary.compiler} is used."
                log.warn_about_cache(path, message)
            return result
        name, reason, lead = self._query.name, recompile or self._lookup.miss_reason(), ""
        if self._substitutes:
            substitutes = self._substitutes()
            # A check that the cache is complete must not pass on another arch's binary.
            if found := substitutes.nearest(only_added=self._settings.require_hit, compiler=missing.present):
                log.info("%s: with no exact match and no compiler, %s is used", name, found.text)
                return found.result
            lead = "" if self._settings.require_hit else substitutes.explain()
        self._raise_if_hit_required(reason)
        error = ToolchainError(f"{lead}\n{missing}\n{name} must be compiled because {reason}.".lstrip())
        error._lacks_compiler = True
        raise error from None

    @contextlib.contextmanager
    def _context(self, keep: bool, started: int) -> Iterator[BuildContext]:
        folder = scratch.make_folder(f"jitcache-keep-{os.urandom(6).hex()}" if keep else None)
        tiers, environ = self._tiers, self._settings.environ

        def digest(path: str) -> str:
            return digests.examine(path, tiers.local)[0]

        def hash_ahead(paths: Sequence[str]) -> None:
            new = [path for path in paths if not digests.is_remembered(path, tiers.local)]
            for task in [Task(partial(digests.examine, path, None)) for path in new]:
                task.wait()

        try:
            if keep:
                print(f"jitcache: the intermediate files are kept in {folder}", file=sys.stderr)
            trims = self._settings.trim_headers and tiers.local and not keep
            records = HeaderRecords(self._lookup, started) if trims else None
            roots = self._query.roots
            yield BuildContext(folder, self._deadline, environ, roots, digest, tiers.persist, keep, records, hash_ahead)
        finally:
            if not keep:
                scratch.remove(folder)

    def _unless_outdated(self, result: BuildResult | None) -> BuildResult | None:
        return None if result and outdated.reason_to_refresh(result.binary, self._settings.require_hit) else result

    def _fetch_or_compile(
        self, backend: Backend[Any, Any, Any], unit: object, started: int, recompile: str | None
    ) -> BuildResult:
        query, tiers = self._query, self._tiers
        material = backend.key(unit)
        key = format.make_key(material.fields)
        if tiers is NO_CACHE or material.uncacheable:
            reasons.remember(query, tiers, has_manifest=False)
            reason = (
                f"it cannot be cached: {material.uncacheable}" if material.uncacheable else self._lookup.miss_reason()
            )
            return self._lookup.finish(self._compile(backend, unit, key, reason)[0], material.log, None)
        with contextlib.ExitStack() as stack:
            result = None if recompile else self._unless_outdated(tiers.fetch(key, self._deadline))
            if result is None and not recompile and not self._settings.require_hit:
                result = self._unless_outdated(stack.enter_context(tiers.compile_lock(key, self._deadline)))
            reason = "" if result else recompile or self._lookup.miss_reason(material.compiler)
            # The dependencies are traced while the compiler runs.
            trace = partial(self._variant, key, material, partial(backend.dependencies, unit), started)
            tracing = Task(partial(turns.in_turn, trace))
            stack.callback(tracing.wait)
            if result:
                log.info("%s: hit (%s) after preprocessing", query.name, result.origin)
            else:
                result, output = self._compile(backend, unit, key, reason)
                variant = tracing.result()
                if not backend.matches_key(unit, output):
                    log.info("%s is not stored: an input changed while it was compiled", query.name)
                    return self._lookup.finish(result, material.log, None)
                states = variant.user_files.files if variant else ()
                files = [RootedPath(state.root, state.path).locate(query.roots) for state in states]
                tiers.store(key, result.binary, {**query.description, "files": files}, self._deadline)
        variant = tracing.result()
        reasons.remember(query, tiers, has_manifest=variant is not None)
        if variant is None:
            return self._lookup.finish(result, material.log, None)
        add_variants(tiers.local, query.key, [variant])
        return self._lookup.finish(result, material.log, Conditions(variant, query, tiers))

    def _compile(
        self, backend: Backend[Any, Any, Any], unit: object, key: str, reason: str
    ) -> tuple[BuildResult, object]:
        """Run the backend's last two stages. Returns the result, and the backend's own record of its output."""
        self._raise_if_hit_required(reason)
        log.info("%s: compiling, because %s", self._query.name, reason)
        output = backend.compile(unit)
        return BuildResult(backend.read_signatures(unit, output), key, "compiled", reason), output

    def _variant(
        self, key: str, material: KeyMaterial, trace: Callable[[], Dependencies | None], started: int
    ) -> Variant | None:
        """The manifest variant of this build, or None if what it read is not known for sure."""
        try:
            if (dependencies := trace()) is None:
                return None
            return make_variant(
                self._query,
                dependencies,
                self._tiers,
                self._settings.environ,
                started,
                key=key,
                compiler=material.compiler,
                log=material.log,
                fallback=material.fallback,
            )
        except (ChangedDuringBuild, OSError) as problem:
            log.info("no manifest is kept, because an input changed during the build: %s", problem)
            return None
