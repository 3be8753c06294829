"""Keeping a cache folder under its limits, least recently used first.

A small `usage` file counts what is written, so a write does not scan the folder. The count is only a trigger:
what is removed is decided by a scan, and a scan follows every so many writes in case the count has drifted.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from jitcache.cache.storage import locks
from jitcache.cache.storage.format import KINDS, is_key
from jitcache.core import log, scratch

MAX_FILES = 500_000
#: Eviction goes down to this share of a limit, so that scans stay rare.
_LOW_WATER = 0.9
#: The bytes, the files, and the writes since the last scan. Their CRC-32 follows.
_USAGE = struct.Struct("<QQQ")
_USAGE_BYTES = _USAGE.size + 4
_MIN_WRITES_BETWEEN_SCANS = 1000


class StoredRecord(NamedTuple):
    """A record's file, or a folder of sources. These sort by when they were last used."""

    used: float
    size: int
    kind: str
    key: str
    path: str


def _list_folder(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _size(entry: os.DirEntry[str]) -> int:
    if entry.is_dir(follow_symlinks=False):
        return sum(map(_size, _list_folder(entry.path)))
    return entry.stat(follow_symlinks=False).st_size


def scan(base: str) -> Iterator[StoredRecord]:
    """The records under `base`. Files that jitcache did not write are left out."""
    for kind in (*KINDS, "sources"):
        for shard in _list_folder(os.path.join(base, kind)):
            for entry in _list_folder(shard.path) if shard.is_dir(follow_symlinks=False) else ():
                if is_key(entry.name) and entry.name[:2] == shard.name:
                    with contextlib.suppress(OSError):
                        yield StoredRecord(
                            entry.stat(follow_symlinks=False).st_mtime, _size(entry), kind, entry.name, entry.path
                        )


def sweep(base: str) -> None:
    """Remove the temporary files and locks that killed processes left."""
    scratch.sweep(os.path.join(base, "tmp"), now=True)
    for entry in _list_folder(os.path.join(base, "locks")):
        if is_key(entry.name):
            locks.remove_if_free(entry.path)


@contextlib.contextmanager
def _usage_file(base: str, mode: int) -> Iterator[int]:
    path = os.path.join(base, "usage")
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode)
    except OSError:  # It is not a file, or it is another user's, which we may replace but not write.
        scratch.remove(path)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode)
    try:
        give_up = time.monotonic() + 1
        while not locks.try_lock(descriptor) and time.monotonic() < give_up:
            time.sleep(0.001)
        yield descriptor
    finally:
        locks.release(descriptor)


def _write_usage(descriptor: int, size: int, files: int, writes: int) -> None:
    counts = _USAGE.pack(size, files, writes)
    os.pwrite(descriptor, counts + zlib.crc32(counts).to_bytes(4, "little"), 0)


def _trim(base: str, descriptor: int, max_size: float, max_files: float, used_since: float = 0) -> list[StoredRecord]:
    items = sorted(scan(base))
    size, removed = _USAGE_BYTES + sum(item.size for item in items), 0
    for item in items:
        if size <= max_size and len(items) - removed <= max_files and item.used >= used_since:
            break
        scratch.remove(item.path)
        size, removed = size - item.size, removed + 1
    _write_usage(descriptor, size, len(items) - removed, 0)
    log.debug("scanned %s and removed %d of %d files", base, removed, len(items))
    return items[:removed]


def prune(base: str, mode: int, max_size: int, used_since: float = 0) -> list[StoredRecord]:
    """Remove records until the rest fit in `max_size` and were used after `used_since`. Returns those removed."""
    sweep(base)
    with _usage_file(base, mode) as descriptor:
        return _trim(base, descriptor, max_size, MAX_FILES, used_since)


def count_write(base: str, mode: int, size: int, max_size: int) -> None:
    """Count a record that was just written, and make room if it is needed."""
    with _usage_file(base, mode) as descriptor:
        data = os.pread(descriptor, _USAGE_BYTES, 0)
        if len(data) != _USAGE_BYTES or zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            _trim(base, descriptor, max_size, MAX_FILES)
            return
        total, files, writes = _USAGE.unpack(data[:-4])
        total, files, writes = total + size, files + 1, writes + 1
        if total > max_size or files > MAX_FILES:
            _trim(base, descriptor, max(max_size * _LOW_WATER, size + _USAGE_BYTES), MAX_FILES * _LOW_WATER)
        elif writes > max(_MIN_WRITES_BETWEEN_SCANS, files // 2):
            _trim(base, descriptor, max_size, MAX_FILES)
        else:
            _write_usage(descriptor, total, files, writes)
