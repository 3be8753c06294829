"""A record that carries its own manifest, and is used only while that holds.

    record = manifest "\\n" content

The manifest has one variant. Its snapshot of the user's files has the system headers too, so that those are compared
at each use, and not once in a process.
"""

from __future__ import annotations

from collections.abc import Mapping

from jitcache.cache.manifest import variant
from jitcache.cache.manifest.conditions import Conditions, has_roots, make_variant
from jitcache.cache.manifest.query import CacheQuery
from jitcache.cache.manifest.snapshot import ChangedDuringBuild
from jitcache.cache.storage import format
from jitcache.cache.storage.format import Kind
from jitcache.cache.storage.tiers import Tiers
from jitcache.core.dependencies import Dependencies
from jitcache.core.lru import LruCache

# A record here serves builds with any cache folder, such as the empty one that each build of an executor's worker has.
_recent: LruCache[str, tuple[Conditions, bytes]] = LruCache(16, max_bytes=32 << 20)


def fetch(kind: Kind, key: str, query: CacheQuery, tiers: Tiers, environ: Mapping[str, str]) -> bytes | None:
    """A record's content, if its files and tools are unchanged. The key must stand for the roots and the variables."""
    if (recent := _recent.get(key)) and recent[0].check_again(environ) is None:
        return recent[1]
    manifest, _, content = (tiers.get(kind, key) or b"").partition(b"\n")
    for each in variant.decode_manifest(manifest):
        if has_roots(query, each) and (conditions := Conditions(each, query, tiers)).check_again(environ) is None:
            return _recent.put(key, (conditions, content), len(content))[1]
    return None


def store(
    kind: Kind,
    key: str,
    content: bytes,
    dependencies: Dependencies,
    query: CacheQuery,
    tiers: Tiers,
    environ: Mapping[str, str],
    started: int,
) -> bool:
    """Store what a build that began at `started` made. Returns False if a dependency has changed since then."""
    dependencies = dependencies._replace(
        files=dependencies.files + dependencies.system_files,
        absent=dependencies.absent + dependencies.system_absent,
        system_files=(),
        system_absent=(),
    )
    try:
        made = make_variant(query, dependencies, tiers, environ, started, key=key, compiler="", log="", fallback=False)
    except (ChangedDuringBuild, OSError):
        return False
    _recent.put(key, (Conditions(made, query, tiers), content), len(content))
    tiers.put_if_room(kind, key, format.dump([variant.encode(made)]) + b"\n" + content)
    return True
