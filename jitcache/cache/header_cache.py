"""Storing a backend's preprocessed and indexed headers, so that later builds need not repeat that work.

An index depends only on its key. A prelude depends on files too, so its record starts with a manifest of one variant:

    record = manifest "\\n" content

That variant counts the system's headers among the user's files, so that they are compared at each use.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jitcache.cache.manifest.conditions import Conditions, has_roots, make_variant
from jitcache.cache.manifest.query import CacheQuery
from jitcache.cache.manifest.snapshot import ChangedDuringBuild
from jitcache.cache.manifest.variant import decode_manifest, encode_manifest
from jitcache.cache.storage.format import make_key
from jitcache.cache.storage.tiers import Tiers
from jitcache.core import codec
from jitcache.core.dependencies import Dependencies
from jitcache.core.lru import LruCache

# These serve builds with any cache folder, such as the empty one that each build of an executor's worker has.
_recent: LruCache[str, tuple[Conditions, bytes]] = LruCache(16, max_bytes=32 << 20)
#: An index is looked for and then stored, and its fields hold the whole text of a header.
_index_keys: LruCache[tuple[bytes, ...], str] = LruCache(1024, max_bytes=32 << 20)


def _index_key(*fields: bytes) -> str:
    return _index_keys.get(fields) or _index_keys.put(fields, make_key(fields), sum(map(len, fields)))


class HeaderCache:
    """Implements `toolchain.backend.HeaderStore` for the build that began at `started`, in nanoseconds."""

    def __init__(self, query: CacheQuery, tiers: Tiers, environ: Mapping[str, str], started: int) -> None:
        self._query, self._tiers, self._environ, self._started = query, tiers, environ, started

    def fetch_index(self, fields: Sequence[bytes]) -> bytes | None:
        return self._tiers.get("indexes", _index_key(*fields))

    def store_index(self, fields: Sequence[bytes], content: bytes) -> None:
        self._tiers.put_if_room("indexes", _index_key(*fields), content)

    def digest_of_index(self, fields: Sequence[bytes]) -> str:
        return _index_key(*fields)

    def _prelude_key(self, fields: Sequence[bytes]) -> str:
        return make_key([*fields, codec.dump(self._query.compiler_variables)])

    def fetch_prelude(self, fields: Sequence[bytes]) -> bytes | None:
        key = self._prelude_key(fields)
        if (recent := _recent.get(key)) and recent[0].check_again(self._environ) is None:
            return recent[1]
        manifest, _, content = (self._tiers.get("preludes", key) or b"").partition(b"\n")
        for variant in decode_manifest(manifest):
            conditions = Conditions(variant, self._query, self._tiers) if has_roots(self._query, variant) else None
            if conditions and conditions.check_again(self._environ) is None:
                return _recent.put(key, (conditions, content), len(content))[1]
        return None

    def store_prelude(self, fields: Sequence[bytes], content: bytes, dependencies: Dependencies) -> bool:
        key = self._prelude_key(fields)
        dependencies = dependencies._replace(
            files=dependencies.files + dependencies.system_files,
            absent=dependencies.absent + dependencies.system_absent,
            system_files=(),
            system_absent=(),
        )
        try:
            variant = make_variant(self._query, dependencies, self._tiers, self._environ, self._started, key)
        except (ChangedDuringBuild, OSError):
            return False
        _recent.put(key, (Conditions(variant, self._query, self._tiers), content), len(content))
        self._tiers.put_if_room("preludes", key, encode_manifest([variant]) + b"\n" + content)
        return True
