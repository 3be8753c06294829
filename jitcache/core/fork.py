"""The package's one fork hook.

A forked child has only the thread that forked. Locks that other threads held stay held in it, and open files and
connections are shared with the parent. Code that owns such state registers a function here that resets it. An import
holds a lock that cannot be reset, so a fork waits for the imports that jitcache is making on other threads.
"""

from __future__ import annotations

import _imp
import _thread
import os
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: An import may itself be waiting for the thread that forks.
_PATIENCE_SECONDS = 10

_resets: list[Callable[[], object]] = []
_no_fork = _thread.RLock()


def after_fork(reset: Callable[[], object]) -> Callable[[], object]:
    """Call `reset` in every forked child. It is returned, so that this can be used as a decorator."""
    _resets.append(reset)
    return reset


def new_lock() -> _thread.LockType:
    """A lock that is free in a forked child. It lives as long as the process."""
    lock = _thread.allocate_lock()
    after_fork(lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


def no_fork() -> _thread.RLock:
    """A lock that a fork waits for. Hold it during a short step whose half-done state would harm the child or us."""
    return _no_fork


class cached_property(Generic[T]):
    """Like functools's, which before Python 3.12 holds a lock for all instances while it computes a value."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


def _is_importing(frame: FrameType | None) -> bool:
    """Whether a thread is importing a part of jitcache, or something that jitcache asked for."""
    is_in_import = False
    while frame:
        code = frame.f_code
        is_in_import = is_in_import or code.co_filename == "<frozen importlib._bootstrap>"
        if code.co_filename.startswith(_PACKAGE) and (is_in_import or code.co_name == "<module>"):
            return True
        frame = frame.f_back
    return False


def _before_fork() -> None:
    give_up, own = time.monotonic() + _PATIENCE_SECONDS, _thread.get_ident()
    while True:
        _no_fork.acquire()
        _imp.acquire_lock()  # No import can start while this is held. Python takes it for the fork in any case.
        others = (frame for thread, frame in sys._current_frames().items() if thread != own)
        if not any(map(_is_importing, others)) or time.monotonic() > give_up:
            return
        _in_parent()
        time.sleep(0.002)


def _in_parent() -> None:
    _imp.release_lock()
    _no_fork.release()


def _in_child() -> None:
    global _no_fork
    _imp.release_lock()
    _no_fork = _thread.RLock()
    for reset in _resets:
        reset()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
