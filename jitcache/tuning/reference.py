"""The user's `reference`, and the lock that it is called outside of."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from jitcache.tuning import digests

#: Held during a tuning or a check, since two at once would spoil each other's timings.
tuning_lock = threading.RLock()


class Reference:
    """A function that writes the right outputs, with a digest that ignores what its own calls change."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        #: The digest when the program last changed the function, and the one after the function's latest calls.
        self._digest = self._latest = ""
        self._has_run = False

    def digest(self) -> str:
        """A digest of all that the function depends on. A counter of its own calls keeps its first value."""
        if (now := digests.digest(self._function)) != self._latest:
            self._digest = self._latest = now
        return self._digest

    def ignore_own_changes(self) -> None:
        """Keep what the latest calls have changed out of the digest. Call this before the program goes on."""
        if self._has_run:
            self._latest, self._has_run = digests.digest(self._function), False

    def __call__(self, *args: Any) -> None:
        """Call the function. Other tunings may run meanwhile, since it may wait for a thread that needs one."""
        self._has_run = True
        tuning_lock.release()
        try:
            self._function(*args)
        finally:
            tuning_lock.acquire()
