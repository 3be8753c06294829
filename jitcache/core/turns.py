"""Letting the threads of a batch take turns at their Python work, while their compilers run side by side.

A miss makes some hundreds of quick system calls. If several threads want the GIL, each of those hands it over, which
takes longer than the call. So a thread keeps its turn until it waits for something slow.

A turn protects nothing. One that is held for too long, as over a slow disk or after a fork, is taken over.
"""

from __future__ import annotations

import _thread
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 0.02

_turn = _thread.allocate_lock()
_turns_taken = 0
_this_thread = _thread._local()


def _take() -> None:
    global _turns_taken
    seen = None
    while seen != _turns_taken:
        seen = _turns_taken
        if _turn.acquire(True, _PATIENCE_SECONDS):
            break
    _turns_taken += 1
    _this_thread.has_turn = True


def _give_up() -> None:
    if not _has_turn():  # It was handed over.
        return
    _this_thread.has_turn = False
    with contextlib.suppress(RuntimeError):  # Another thread has taken it over, and is done.
        _turn.release()


def _has_turn() -> bool:
    return getattr(_this_thread, "has_turn", False)


@contextlib.contextmanager
def taken() -> Iterator[None]:
    """Take turns inside a `with` block, if this thread does not do so already."""
    if _has_turn():
        yield
        return
    _take()
    try:
        yield
    finally:
        _give_up()


def in_turn(work: Callable[[], T]) -> T:
    """Run `work` in turns with the other threads that do so."""
    with taken():
        return work()


def handed_over(work: Callable[[], T]) -> Callable[[], T]:
    """Keep this thread's turn for the thread that will call the result, which thus goes ahead of those that wait."""
    global _turns_taken
    if not _has_turn():
        return work
    _this_thread.has_turn = False
    _turns_taken += 1

    def run() -> T:
        _this_thread.has_turn = True
        try:
            return work()
        finally:
            _give_up()

    return run


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Leave the turn to others inside a `with` block, if this thread has it."""
    if not _has_turn():
        yield
        return
    _give_up()
    try:
        yield
    finally:
        _take()
