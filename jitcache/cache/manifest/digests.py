"""Digests of files, and the rule for when a file's stat may stand for its content."""

from __future__ import annotations

import hashlib
import os
import stat as stat_module
import time
from operator import attrgetter, eq

from jitcache.cache.storage import format
from jitcache.cache.storage.disk import DiskStore
from jitcache.core.lru import LruCache

#: A file's size, mtime, ctime and inode.
Stamp = list[int]
_stamp_fields = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")

#: File systems' clocks are coarse, so a file this new could change again without its stamp changing.
SETTLE_NS = 2_000_000_000
#: The digests of files this large, such as compilers, are kept on disk as well as in memory.
_LARGE = 1 << 20
#: A thread needs the GIL twice for each block that it hashes, and may have to wait for it.
_BLOCK = 4 << 20

# Each key ends with a path and its stamp.
_digests: LruCache[tuple[object, ...], str] = LruCache(20_000)
_known_to_be_stored: LruCache[tuple[object, ...], bool] = LruCache(32)


def stamp(stat: os.stat_result) -> Stamp:
    return list(_stamp_fields(stat))


def have_stamps(paths: list[str], stamps: list[Stamp | None]) -> bool:
    """Whether each path exists and has its stamp. Every hit calls this, so it loops in C."""
    try:
        return all(map(eq, map(list, map(_stamp_fields, map(os.stat, paths))), stamps))
    except OSError:
        return False


def settled_stamp(stat: os.stat_result) -> Stamp | None:
    """The stamp if any later change is sure to alter it, and otherwise None."""
    return stamp(stat) if stat.st_ctime_ns < time.time_ns() - SETTLE_NS else None


def is_remembered(path: str, store: DiskStore | None) -> bool:
    """Whether `examine` is likely to give a large file's digest without reading it."""
    identity = (path, *stamp(os.stat(path)))
    return bool(_digests.get(identity) or (store and os.path.isfile(store.path("tools", _record_key(identity)))))


def _record_key(identity: tuple[object, ...]) -> str:
    return format.make_key(map(str, identity))


def examine(path: str, store: DiskStore | None) -> tuple[str, Stamp | None]:
    """A file's digest, and the stamp that may stand for it, if any. Raises OSError unless it is a readable file."""
    stat = os.stat(path)
    if not stat_module.S_ISREG(stat.st_mode):
        raise FileNotFoundError(path)
    settled = settled_stamp(stat)
    identity = (path, *stamp(stat))
    digest = _digests.get(identity)
    if stat.st_size < _LARGE or not settled or (digest and _known_to_be_stored.get((store, *identity))):
        store = None
    key = _record_key(identity) if store else ""
    stored = store.get("tools", key) if store else None
    if stored:
        digest = stored.decode("latin-1")
    if digest is None:
        with open(path, "rb", buffering=0) as file:
            sha, block = hashlib.sha256(), memoryview(bytearray(min(stat.st_size + 1, _BLOCK)))
            while size := file.readinto(block):
                sha.update(block[:size])
            digest = sha.hexdigest()[:32]
            if stamp(os.fstat(file.fileno())) != stamp(stat):
                return digest, None
    if settled:
        _digests.put(identity, digest)
        if store:
            if not stored:
                store.put("tools", key, digest.encode())
            _known_to_be_stored.put((store, *identity), True)
    return digest, settled
