"""Looking up a build on disk and remotely, after an in-memory miss and without running a tool."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from jitcache.building import outdated, shipped
from jitcache.cache import memory
from jitcache.cache.manifest.conditions import OLD_REVISION, Conditions, has_roots
from jitcache.cache.manifest.query import CacheQuery
from jitcache.cache.manifest.variant import LEAST_SHIPPED_REVISION, Variant, decode_manifest
from jitcache.cache.storage.tiers import NO_CACHE, Tiers
from jitcache.core import log, scratch
from jitcache.core.binary import BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.dependencies import RootedPath


class Lookup:
    """The search for one query's result through its manifests. A `Compilation` takes over if that fails.

    What it finds goes into the in-memory cache under `memory_key`, unless that is None. `texts` are the source and its
    in-memory headers.
    """

    def __init__(
        self,
        query: CacheQuery,
        tiers: Tiers,
        settings: Settings,
        deadline: Deadline,
        memory_key: Hashable,
        texts: Sequence[str] = (),
    ) -> None:
        self.query, self.tiers, self.settings, self.deadline = query, tiers, settings, deadline
        self._memory_key, self._texts = memory_key, texts
        self._variants: list[Variant] = []
        #: The variant that led to the result, if one has.
        self.variant: Variant | None = None
        self._conditions: Conditions | None = None
        self._in_bundles: Lookup | None = None
        #: Why the variants do not hold, once they have been checked.
        self._variants_reason: str | None = None

    def for_query(self, query: CacheQuery, tiers: Tiers) -> Lookup:
        """A lookup of another query or in other caches, which keeps nothing in memory."""
        return Lookup(query, tiers, self.settings, self.deadline, None, self._texts)

    def adopt(self, result: BuildResult, other: Lookup) -> BuildResult:
        """Take the result that another lookup has found for this one's own, and return it."""
        self.variant = other.variant
        return self.finish(result, "", other._conditions)

    def by_manifest(self, *, portable: bool = False, compiler: str | None = None) -> BuildResult | None:
        """The result, if a manifest leads to it. This starts no process and takes no lock."""
        manifests = (store.get("manifests", self.query.key) for store in self.tiers.on_disk)
        self._variants = [variant for content in manifests for variant in decode_manifest(content)]
        return self.first_valid_variant(portable=portable, compiler=compiler)

    def as_shipped(self) -> BuildResult | None:
        """The result in added bundles, unless it is so old that an installed compiler should make it again."""
        result = self.by_manifest(portable=True)
        if result and self.variant and self.variant.revision < LEAST_SHIPPED_REVISION:
            self._variants_reason = OLD_REVISION
        elif result and (
            outdated.may_be_wrong(binary := result.binary) or outdated.may_have_wrong_layouts(binary, self._code())
        ):
            self._variants_reason = outdated.reason_to_recompile(binary)
        else:
            return result
        return None

    def _code(self) -> Iterator[str]:
        """The text of the source, and of each of the user's files in the variant that was found."""
        yield from self._texts
        roots = {**self.query.named_folders, **self.query.roots}
        for file in self.variant.user_files.files if self.variant else ():
            yield scratch.read(RootedPath(file.root, file.path).locate(roots)).decode("latin-1")

    def in_added_bundles(self) -> BuildResult | None:
        """The result, if a bundle that the program added has it. Whatever compiler is installed plays no part."""
        if shipped.added is None:
            return None
        lookup = self._in_bundles = self.for_query(self.query, shipped.added)
        result = lookup.as_shipped()
        return self.adopt(result, lookup) if result else None

    def miss_reason(self, compiler: str | None = None) -> str:
        """Why `by_manifest` found nothing. `compiler` is the one that is installed now, where that is known."""
        from jitcache.cache.manifest import reasons

        if self._in_bundles and not self._variants and self._in_bundles.tiers.get("recent", self.query.source_key):
            return f"it is not what was shipped: {self._in_bundles.miss_reason()}"
        if self.tiers is NO_CACHE:
            return "the cache is disabled"
        compilers = [variant.compiler for variant in self._variants]
        if compiler and compilers and compiler not in compilers:
            return _compiler_change(compilers[0], compiler)
        return self._variants_reason or reasons.explain(self.query, self.tiers)

    def first_valid_variant(self, *, portable: bool = False, compiler: str | None = None) -> BuildResult | None:
        """The result of the first variant that holds, was made by `compiler` if that is given, and has its entry."""
        query, environ = self.query, self.settings.environ
        self._variants_reason = None
        for variant in self._variants:
            if not has_roots(query, variant):
                self._variants_reason = self._variants_reason or "the include folders differ"
                continue
            conditions = Conditions(variant, query, self.tiers, portable=portable)
            reason = conditions.check_all(environ)
            if not reason and compiler is not None and compiler != variant.compiler:
                reason = _compiler_change(variant.compiler, compiler)
            if reason:
                self._variants_reason = self._variants_reason or reason
            elif (result := self.tiers.fetch(variant.key, self.deadline)) is None:
                self._variants_reason = "its entry is damaged or no longer in the cache"
            elif not portable and (reason := outdated.reason_to_refresh(result.binary, self.settings.require_hit)):
                self._variants_reason = reason
            else:
                conditions.accept(environ)
                self.variant, self._conditions = variant, conditions
                log.info("%s: hit (%s)", query.name, result.origin)
                return self.finish(result, variant.log, conditions)
        return None

    def finish(self, result: BuildResult, preprocessor_log: str, conditions: Conditions | None) -> BuildResult:
        """Add the preprocessor's messages to a result, and keep it in memory if there are conditions to check it by."""
        if preprocessor_log:
            result = result._replace(binary=result.binary._replace(log=preprocessor_log + result.binary.log))
        if conditions and self._memory_key is not None:
            memory.put(self._memory_key, sum(map(len, self._texts)), result, conditions, self.query.key)
        return result


def _compiler_change(old: str, new: str) -> str:
    """A change of compiler in words, as in `nvcc 13.0.88 -> 13.1.80`."""
    return f"{old} -> {new.removeprefix(old.partition(' ')[0] + ' ')}"
