"""Keeping memory and modules alive for as long as the device may use them."""

from __future__ import annotations

import collections
import threading
from collections.abc import Sequence

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import Context, is_alive, relaxed_capture

__all__ = ["keep_forever", "keep_until_done", "release_finished"]

_captured: dict[int, object] = {}
_lock = threading.RLock()


class _Held:
    """What running work uses, with an event that follows that work."""

    def __init__(self, context: Context, stream: int, things: Sequence[object]) -> None:
        self.things = things
        self.event = int(api.call("cuEventCreate", api.DISABLE_TIMING))
        context.release_with(self, "cuEventDestroy", self.event)
        api.call("cuEventRecord", self.event, stream)


# By the context's id, oldest first.
_in_use: dict[int, collections.deque[_Held]] = {}


def keep_forever(things: Sequence[object]) -> None:
    """Keep what a captured graph uses. A graph can be replayed at any time, and nothing says when it is gone."""
    _captured.update((id(thing), thing) for thing in things)


def keep_until_done(context: Context, stream: int, things: Sequence[object]) -> None:
    """Keep `things` until `release_finished` finds that the work now on `stream` has ended."""
    if things:
        held = _Held(context, stream, things)
        with _lock:
            _in_use.setdefault(context.id, collections.deque()).append(held)


def release_finished(context: Context) -> None:
    """Drop what finished work used. `context` is the current one: another library may have destroyed any other."""
    if not _in_use:
        return
    finished: list[object] = []  # Dropped on return, outside the lock, since freeing memory can wait for the device.
    with _lock, relaxed_capture():
        waiting = _in_use.get(context.id)
        while waiting and not api.attempt("cuEventQuery", waiting[0].event)[0]:
            finished.append(waiting.popleft())
        for identity in [key for key, held in _in_use.items() if not held or not is_alive(key)]:
            finished.append(_in_use.pop(identity))
