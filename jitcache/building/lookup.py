"""Looks a query up in the manifests on disk. This starts no process and takes no lock."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcache.building import shipped
from jitcache.cache.manifest.conditions import OLD_REVISION_REASON, Conditions, has_roots
from jitcache.cache.manifest.query import CacheQuery
from jitcache.cache.manifest.variant import LEAST_SHIPPED_REVISION, Variant, decode_manifest
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.tiers import NO_CACHE, Tiers
from jitcache.core import log, scratch
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.dependencies import RootedPath
from jitcache.core.kernel import ENTRY_REVISION
from jitcache.errors import CacheMissError


class Lookup(NamedTuple):
    """What a build or a link looks for, and where."""

    query: CacheQuery
    tiers: Tiers
    settings: Settings
    deadline: Deadline
    #: Whether an outline or a part will do, where the whole binary is not stored.
    takes_partial: bool = False

    def fetch(self, key: str) -> BuildResult | None:
        """The stored result with this key."""
        return self.tiers.fetch(key, self.deadline) or (self.tiers.fetch_partial(key) if self.takes_partial else None)


class Hit(NamedTuple):
    """A result that was found, or that has just been compiled."""

    result: BuildResult
    #: How to tell whether the result is still valid. None if that cannot be told, so that it is not kept in memory.
    conditions: Conditions | None


class Miss(NamedTuple):
    lookup: Lookup
    #: Why the variants of the manifest are not valid, if it has any, or why a compile is forced.
    cause: str | None = None
    #: The compilers that made those variants.
    compilers: Sequence[str] = ()
    #: Why an added bundle's copy of this source did not match, if it has one.
    bundle_reason: str | None = None
    #: Whether to compile even if a cache has the entry.
    is_forced: bool = False

    def reason(self, compiler: str | None = None) -> str:
        """Why it missed, in words. `compiler` is the one that is installed now, where that is known."""
        from jitcache.cache.manifest import reasons

        query, tiers = self.lookup.query, self.lookup.tiers
        if self.bundle_reason and not self.compilers:
            return f"it is not what was shipped: {self.bundle_reason}"
        if tiers is NO_CACHE:
            return "the cache is disabled"
        if compiler and self.compilers and compiler not in self.compilers:
            return _compiler_change(self.compilers[0], compiler)
        return self.cause or reasons.explain(query, tiers)

    def raise_if_hit_required(self, reason: str) -> None:
        if self.lookup.settings.require_hit:
            message = f"JITCACHE_REQUIRE_HIT is on, and {self.lookup.query.name} is not in the cache: {reason}"
            raise CacheMissError(message, reason)


def try_cache(lookup: Lookup) -> Hit | Miss:
    """Look in the caches on disk, and then in the bundles that the program added."""
    found = try_manifests(lookup)
    if isinstance(found, Hit) or shipped.bundles is None:
        return found
    in_bundles = try_bundles(lookup._replace(tiers=shipped.bundles))
    if isinstance(in_bundles, Hit):
        return in_bundles
    has_source = shipped.bundles.get("recent", lookup.query.source_key)
    return found._replace(bundle_reason=in_bundles.reason()) if has_source else found


def try_manifests(lookup: Lookup, *, portable: bool = False, compiler: str | None = None) -> Hit | Miss:
    """Fetch the entry of the first variant that is still valid, and that `compiler` made if that is given.

    With `portable`, the installed compiler and its headers are not compared. Nor are they for a bundle's variant while
    `JITCACHE_REQUIRE_HIT` is on, since no compiler will run.
    """
    query, tiers, settings = lookup[:3]
    stored = [(each, store) for store in tiers.on_disk for each in decode_manifest(store.get("manifests", query.key))]
    cause = None
    for variant, store in stored:
        is_portable = portable or (settings.require_hit and (variant.is_imported or not isinstance(store, DiskStore)))
        if not has_roots(query, variant):
            cause = cause or "the include folders differ"
            continue
        conditions = Conditions(variant, query, tiers, portable=is_portable)
        if change := conditions.check_all(settings.environ):
            cause = cause or change
        elif compiler not in (None, variant.compiler):
            cause = cause or _compiler_change(variant.compiler, str(compiler))
        elif (result := lookup.fetch(variant.key)) is None:
            cause = "its entry is damaged or no longer in the cache"
            if tiers.get("parts", variant.key):
                cause = "it has only been compiled a kernel at a time"
        elif not is_portable and (outdated := reason_to_recompile(result.binary, settings)):
            cause = outdated
        else:
            conditions.accept(settings.environ)
            log.info("%s: hit (%s)", query.name, result.origin)
            return make_hit(result, variant.log, conditions)
    return Miss(lookup, cause, [variant.compiler for variant, _ in stored])


def try_bundles(lookup: Lookup) -> Hit | Miss:
    """Look in added bundles, whatever compiler is installed. A binary that may have been built wrongly is a miss."""
    found = try_manifests(lookup, portable=True)
    if isinstance(found, Miss) or found.conditions is None:
        return found
    variant, binary = found.conditions.variant, found.result.binary
    if variant.revision < LEAST_SHIPPED_REVISION:
        return Miss(lookup, OLD_REVISION_REASON)
    if binary.kernels.revision < ENTRY_REVISION:
        from jitcache.compat import entries

        if cause := entries.reason_to_distrust_bundle(binary, _user_code(lookup.query, variant)):
            return Miss(lookup, cause)
    return found


def reason_to_recompile(binary: Binary, settings: Settings) -> str | None:
    """Why an entry that another release wrote is a miss, or None if it can be used."""
    if binary.kernels.revision == ENTRY_REVISION:
        return None
    from jitcache.compat import entries

    return entries.reason_to_recompile(binary, settings.require_hit)


def make_hit(result: BuildResult, preprocessor_log: str, conditions: Conditions | None = None) -> Hit:
    """Add to a result what its entry does not hold: the preprocessor's messages, and the files that were read."""
    binary = result.binary._replace(log=preprocessor_log + result.binary.log)
    files = conditions.variant.user_files.files if conditions else ()
    digests = {(file.root or "", file.path): file.digest for file in files}
    return Hit(result._replace(binary=binary, user_files=digests), conditions)


def _user_code(query: CacheQuery, variant: Variant) -> Iterator[str]:
    """The text of the source and of each of the user's headers."""
    yield from query.texts
    roots = {**query.named_folders, **query.roots}
    for file in variant.user_files.files:
        yield scratch.read(RootedPath(file.root, file.path).locate(roots)).decode("latin-1")


def _compiler_change(old: str, new: str) -> str:
    """A change of compiler in words, as in `nvcc 13.0.88 -> 13.1.80`."""
    return f"{old} -> {new.removeprefix(old.partition(' ')[0] + ' ')}"
