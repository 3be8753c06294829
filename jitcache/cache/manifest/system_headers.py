"""The snapshot of the toolkit's and the host compiler's headers.

These are much the same for every kernel, so the snapshot is a record of its own, which a process checks at most
once a second.
"""

from __future__ import annotations

import math
import time

from jitcache.cache.manifest import snapshot
from jitcache.cache.manifest.watch import Watch
from jitcache.cache.storage import format
from jitcache.cache.storage.tiers import Tiers
from jitcache.core.dependencies import Dependencies
from jitcache.core.lru import LruCache

#: The seconds for which headers that were found to be unchanged are trusted.
TRUSTED_SECONDS = 1.0
#: The records that this process has found to hold, each with the time of that by `time.monotonic`.
verified: LruCache[str, tuple[Watch, float]] = LruCache(64)
#: The latest snapshots with their records' content, by the paths in them.
_recent: LruCache[object, tuple[Watch, bytes]] = LruCache(4)


def _store(watch: Watch, content: bytes, tiers: Tiers) -> str:
    key = format.make_key([content])
    if tiers.local and tiers.local.get("headers", key) is None:
        tiers.local.put("headers", key, content)
    verified.put(key, (watch, time.monotonic()))
    return key


def store_snapshot(dependencies: Dependencies, tiers: Tiers, started: int) -> str | None:
    """Store the snapshot of a build's system headers and return its key, or None if the build read none."""
    paths = (dependencies.system_files, dependencies.system_absent)
    if not any(paths):
        return None
    recent = _recent.get(paths)
    if recent is None or not recent[0].is_untouched():
        taken = snapshot.take(*paths, {}, started, tiers.local)
        recent = _recent.put(paths, (Watch(taken, {}, "system header", None), format.dump(taken._asdict())))
    return _store(*recent, tiers)


def check(key: str, tiers: Tiers) -> tuple[str | None, str]:
    """Compare the record `key` with the headers. Returns what changed or None, and the key to use from now on.

    The key is a new one if the headers are the same and their stamps are not, as on another machine.
    """
    watch, checked = verified.get(key) or (None, -math.inf)
    if (now := time.monotonic()) < checked + TRUSTED_SECONDS:
        return None, key
    if watch is None:
        try:
            stored = snapshot.decode(format.parse(tiers.get("headers", key) or b""))
        except format.MalformedRecord:
            return "the record of the toolkit's headers is gone", key
        if stored.roots():
            return "the record of the toolkit's headers is damaged", key
        watch = Watch(stored, {}, "system header", tiers.local)
    if reason := watch.change():
        return reason, key
    verified.put(key, (watch, now))
    is_new = watch.renewed and checked == -math.inf
    return None, _store(watch, format.dump(watch.snapshot._asdict()), tiers) if is_new else key
