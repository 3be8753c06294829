"""Locks that keep processes from compiling the same thing. Results are correct without them, so any may fail.

`flock` is used directly: the waiting is tied to a heartbeat, and importing a locking library would cost a
tenth of a small compile.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator

from jitcache.core.deadline import Deadline
from jitcache.core.threads import Task
from jitcache.errors import CompileTimeoutError

#: The holder of a lock shows every `HEARTBEAT` seconds that it is alive. Others stop waiting for it after `SILENCE`
#: seconds without that sign, or after `MAX_WAIT` in all.
HEARTBEAT = 1.0
SILENCE = 10.0
MAX_WAIT = 600.0


def try_lock(descriptor: int) -> bool:
    """Take the lock on an open file without waiting. Returns False only if someone else holds it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # This file system has no locks.
        pass
    return True


def release(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # Closing is not enough if the process forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextlib.contextmanager
def heartbeat(beat: Callable[[], object]) -> Iterator[None]:
    """Call `beat` on another thread every `HEARTBEAT` seconds, for as long as the block runs."""
    working = threading.Lock()  # Not an Event, which Ctrl-C can leave locked.
    working.acquire()

    def keep_beating() -> None:
        with contextlib.suppress(OSError):
            while not working.acquire(timeout=HEARTBEAT):
                beat()

    task = None
    try:
        task = Task(keep_beating, daemon=True, needed=False)
        yield
    finally:
        working.release()
        if task:
            task.wait()


def _wait_for(descriptor: int, deadline: Deadline, give_up: float, finished: Callable[[], bool]) -> bool:
    last_beat, heard = None, 0.0
    while not try_lock(descriptor):
        deadline.check()
        now = time.monotonic()
        if (beat := os.fstat(descriptor).st_mtime_ns) != last_beat:
            last_beat, heard = beat, now
        if now > min(give_up, heard + SILENCE) or finished():
            return False
        time.sleep(0.01)
    return True


def _acquire(path: str, mode: int, deadline: Deadline, finished: Callable[[], bool]) -> int | None:
    give_up = time.monotonic() + MAX_WAIT
    while time.monotonic() < give_up:
        with contextlib.ExitStack() as closing:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode)
            closing.callback(os.close, descriptor)
            if not _wait_for(descriptor, deadline, give_up, finished):
                return None
            # The last holder removes the file, and a lock on a removed file keeps nobody out.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    closing.pop_all()
                    return descriptor
    return None


@contextlib.contextmanager
def held(path: str, mode: int, deadline: Deadline, finished: Callable[[], bool]) -> Iterator[None]:
    """Hold the lock at `path` if it can be had. The wait ends early once `finished` returns True."""
    try:
        descriptor = _acquire(path, mode, deadline, finished)
    except CompileTimeoutError:
        raise
    except OSError:
        descriptor = None
    if descriptor is None:
        yield
        return
    try:
        with heartbeat(lambda: os.utime(descriptor)):
            yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
        release(descriptor)


def remove_if_free(path: str) -> None:
    """Remove a lock file that a killed process left."""
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        if try_lock(file.fileno()) and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            os.unlink(path)
