"""The package's one fork hook.

A forked child has only the thread that forked. Locks that other threads held stay held in it, and open files and
connections are shared with the parent. Code that owns such state registers a function here that resets it.
"""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable

_resets: list[Callable[[], object]] = []
_no_fork = _thread.RLock()


def after_fork(reset: Callable[[], object]) -> Callable[[], object]:
    """Call `reset` in every forked child. It is returned, so that this can be used as a decorator."""
    _resets.append(reset)
    return reset


def no_fork() -> _thread.RLock:
    """A lock that a fork waits for. Hold it around a slow import, whose own lock would stay held in the child."""
    return _no_fork


def _in_child() -> None:
    global _no_fork
    _no_fork = _thread.RLock()
    for reset in _resets:
        reset()


os.register_at_fork(
    before=lambda: _no_fork.acquire(), after_in_parent=lambda: _no_fork.release(), after_in_child=_in_child
)
