"""When a build must stop: at its timeout, or when its batch is interrupted."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from jitcache.errors import CompileTimeoutError

if TYPE_CHECKING:
    import threading

#: Code that waits checks its deadline at this interval, in seconds.
POLL = 0.05


class Deadline:
    """It passes `timeout` seconds from now, or when `cancel` is set. With neither, it never passes."""

    def __init__(self, timeout: float | None = None, cancel: threading.Event | None = None) -> None:
        self._timeout = timeout
        self._end = float("inf") if timeout is None else time.monotonic() + timeout
        self._cancels = [] if cancel is None else [cancel]

    def until(self, cancel: threading.Event) -> Deadline:
        """A deadline that passes with this one, or when `cancel` is set."""
        earlier = Deadline(self._timeout)
        earlier._end, earlier._cancels = self._end, [*self._cancels, cancel]
        return earlier

    def remaining(self) -> float:
        """The seconds that are left: infinity with no timeout, and never less than 0."""
        return max(0.0, self._end - time.monotonic())

    def check(self) -> None:
        """Raise `CompileTimeoutError` after the timeout, or KeyboardInterrupt if the build was cancelled."""
        if any(cancel.is_set() for cancel in self._cancels):
            raise KeyboardInterrupt
        if time.monotonic() > self._end:
            raise CompileTimeoutError(f"the build timed out after {self._timeout:g} s; give it a larger timeout=")
