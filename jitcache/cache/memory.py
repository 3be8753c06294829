"""The results that this process used last. Each is checked against its conditions before it is used again."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping

from jitcache.cache.manifest.conditions import Conditions
from jitcache.cache.storage.disk import DiskStore
from jitcache.core.binary import BuildResult
from jitcache.core.lru import LruCache

#: A hit in memory also marks the records on disk as used, but at most once in this many seconds.
_TOUCH_EVERY = 0.02


class _Item:
    __slots__ = ("conditions", "manifest_key", "result", "touched")

    def __init__(self, result: BuildResult, conditions: Conditions, manifest_key: str) -> None:
        self.result = BuildResult(result.binary, result.key, "memory")
        self.conditions, self.manifest_key = conditions, manifest_key
        self.touched = time.monotonic()


results: LruCache[Hashable, _Item] = LruCache(512, max_bytes=256 << 20)


def get(key: Hashable, environ: Mapping[str, str], store: DiskStore | None) -> BuildResult | None:
    """The result that was put under `key`, if its conditions still hold. `store` is the local cache folder."""
    item = results.get(key)
    if item is None or item.conditions.check_again(environ):
        return None
    now = time.monotonic()
    if store and now > item.touched + _TOUCH_EVERY:
        item.touched = now
        store.touch("entries", item.result.key)
        store.touch("manifests", item.manifest_key)
    return item.result


def put(key: Hashable, source_bytes: int, result: BuildResult, conditions: Conditions, manifest_key: str) -> None:
    """Remember a result. `source_bytes` is the size of the source that `key` keeps alive."""
    size = source_bytes + len(result.binary.image) + len(result.binary.ptx)
    results.put(key, _Item(result, conditions, manifest_key), size)
