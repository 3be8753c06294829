"""Work on another thread, in a way that survives Ctrl-C, a fork and the interpreter's shutdown.

`threading.Thread.start` and `threading.Event.wait` take locks in Python code, which an interrupt can leave held.
So this module uses the primitives of `_thread`, which an interrupt cannot cut in half.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from jitcache.core import turns
from jitcache.core.fork import after_fork

T = TypeVar("T")

_running: set[Task[Any]] = set()
_starting = _thread.allocate_lock()


class Task(Generic[T]):
    """Runs `work` on a new thread, which the process waits for at exit unless it is a `daemon`.

    Where no thread can be started, as during shutdown, the constructor runs the work itself if it is `needed`.
    `stack_size` is in bytes, and 0 means the system's default.
    """

    def __init__(
        self, work: Callable[[], T], *, daemon: bool = False, needed: bool = True, stack_size: int = 0
    ) -> None:
        self._finished = False
        self._busy = _thread.allocate_lock()
        self._busy.acquire()
        self._results: list[T] = []
        self._problem: BaseException | None = None
        for size in dict.fromkeys((stack_size, stack_size // 8, 0)):  # Address space may be limited.
            with contextlib.suppress(RuntimeError):
                self._start(work, daemon, size)
                return
        self._run(work, daemon) if needed else self._finish()

    def _start(self, work: Callable[[], T], daemon: bool, stack_size: int) -> None:
        if not stack_size:
            _thread.start_new_thread(self._run, (work, daemon))
            return
        with _starting:  # The size is a setting of the whole process.
            previous = _thread.stack_size(stack_size)
            try:
                _thread.start_new_thread(self._run, (work, daemon))
            finally:
                _thread.stack_size(previous)

    def _run(self, work: Callable[[], T], daemon: bool) -> None:
        if not daemon:
            _running.add(self)
        try:
            self._results.append(work())
        except BaseException as problem:
            self._problem = problem
        self._finish()

    def _finish(self) -> None:
        self._finished = True
        _running.discard(self)
        self._busy.release()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the work to end, for at most `seconds`, and say whether it has."""
        if not self._finished:
            with turns.waiting():
                if self._busy.acquire(True, -1 if seconds is None else seconds):
                    self._busy.release()
        return self._finished

    def result(self) -> T:
        """Wait for the work, and return its result or raise its error."""
        self.wait()
        if self._problem:
            raise self._problem
        return self._results[0]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def side_by_side(*works: Callable[[], T]) -> list[T]:
    """Run the first work on this thread and each other on its own. Wait for all, and raise the first one's error."""
    tasks = list(map(Task, works[1:]))
    try:
        first = works[0]()
    finally:
        for task in tasks:
            task.wait()
    return [first, *(task.result() for task in tasks)]


@atexit.register
def wait_for_tasks() -> None:
    """Wait at exit for work that nobody waited for. A library's destructors would crash a thread still inside it."""
    try:
        for task in _running.copy():
            task.wait()
    except KeyboardInterrupt:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(130)


@after_fork
def _forget_threads() -> None:
    global _starting
    _starting = _thread.allocate_lock()
    _running.clear()
