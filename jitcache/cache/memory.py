"""The results that this process used last. Each is checked against its conditions before it is used again."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping

from jitcache.cache.manifest.conditions import Conditions
from jitcache.core.binary import BuildResult
from jitcache.core.lru import LruCache

#: A hit in memory also marks the records on disk as used, but at most once in this many seconds.
_TOUCH_EVERY = 0.02


class _Item:
    __slots__ = ("conditions", "result", "touched")

    def __init__(self, result: BuildResult, conditions: Conditions) -> None:
        self.result, self.conditions = result._replace(origin="memory", miss_reason=None), conditions
        self.touched = time.monotonic()


results: LruCache[Hashable, _Item] = LruCache(512, max_bytes=256 << 20)


def get(key: Hashable, environ: Mapping[str, str]) -> BuildResult | None:
    """The result that was put under `key`, if its conditions are still met."""
    item = results.get(key)
    if item is None or item.conditions.check_again(environ):
        return None
    now, store = time.monotonic(), item.conditions.tiers.local
    if store and now > item.touched + _TOUCH_EVERY:
        item.touched = now
        store.touch("parts" if item.result.is_partial else "entries", item.result.key)
        store.touch("manifests", item.conditions.query.key)
    return item.result


def put(key: Hashable, result: BuildResult, conditions: Conditions) -> None:
    """Remember a result for as long as its conditions are met."""
    size = sum(map(len, (*conditions.query.texts, result.binary.image, result.binary.ptx)))
    results.put(key, _Item(result, conditions), size)
