"""NVRTC's precompiled headers. Only the toolkit's headers go into one, so none can hide an edit of the user's.

A precompiled header works only in the process that made it, so they live in temporary folders.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import threading
from collections import Counter
from collections.abc import Hashable, Iterator

from jitcache.core import scratch, threads
from jitcache.toolchain.nvrtc.library import is_using_pch

#: With this many headers, one pays from its first use. With fewer, it is made once builds have started alike thrice.
_HEAVY = 100
_MAX_FOLDERS = 4
#: After this many were made in a row and never used, one is made only for a start that is seen again.
_MAX_WASTED = 2
_MESSAGE = re.compile(
    r'^(?:".*": (?:creating|using) precompiled header file|.*[Ww]arning.*(?:precompiled header|PCH)).*\n(?:  .*\n)*\n*',
    re.MULTILINE,
)

_lock = threading.Lock()
_folders: dict[Hashable, str] = {}
_seen: Counter[int] = Counter()
_wasted = 0


def without_messages(log: str) -> str:
    return _MESSAGE.sub("", log)


def _folder_for(key: Hashable, heavy: bool) -> str | None:
    global _wasted
    folder = _folders.pop(key, None)
    if folder is not None and os.path.isdir(folder):
        _wasted = 0
    elif _seen[hash(key)] >= (int(_wasted >= _MAX_WASTED) if heavy else 2):
        _wasted += heavy
        folder = scratch.make_folder()
        if len(_folders) >= _MAX_FOLDERS:
            scratch.remove(_folders.pop(next(iter(_folders))))
    else:
        folder = None
    if len(_seen) > 10_000:
        _seen.clear()
    _seen[hash(key)] += 1
    if folder:
        _folders[key] = folder
    return folder


@contextlib.contextmanager
def folder_for(key: Hashable | None, headers: int) -> Iterator[str | None]:
    """The folder for builds that start alike, or None. NVRTC has one heap for all, so only one thread gets one."""
    if key is None or is_using_pch() or not _lock.acquire(blocking=False):
        yield None
        return
    try:
        yield _folder_for(key, headers >= _HEAVY)
    except (KeyboardInterrupt, TimeoutError):  # The file may be half written.
        if key in _folders:
            scratch.remove(_folders.pop(key))
        raise
    finally:
        _lock.release()


@atexit.register
def _clean_up() -> None:
    threads.wait_for_tasks()  # A cancelled compile may still be writing.
    while _folders:
        scratch.remove(_folders.popitem()[1])


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _folders.clear()


os.register_at_fork(after_in_child=_forget)
