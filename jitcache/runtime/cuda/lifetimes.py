"""Keeps memory and modules alive for as long as the device may use them."""

from __future__ import annotations

import collections
import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import TrackedContext, is_alive, relaxed_capture

# By the id of another library's capture: a word that is set when its graph has gone, and what it uses, by `id()`.
_captured: dict[int, tuple[ctypes.c_int64, dict[int, object]]] = {}
# `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC` and `CU_GRAPH_USER_OBJECT_MOVE`.
_NO_DESTRUCTOR_SYNC = _MOVE = 1
_lock = threading.RLock()
#: For each context's id, what its unfinished work uses, oldest first, each with an event that comes after that work.
in_use: dict[int, collections.deque[tuple[Any, Sequence[object]]]] = {}
#: What queued work uses with no event after it, by its context's id, its `Stream` or None, and a number for the memory.
#: Each stays until its stream is found idle, so using a few buffers again and again needs no event.
lingering: dict[tuple[Any, Any, int], object] = {}
_MOST_LINGERING = 8


def keep_with_graph(stream: int, objects: Sequence[object]) -> None:
    """Keep `objects` alive for as long as the graph lives that another library is capturing on `stream`."""
    is_capturing, identity, graph, *_ = api.call("cuStreamGetCaptureInfo", stream)
    if not (objects and is_capturing):  # An empty launch does not join another stream's capture.
        return
    with _lock:
        if int(identity) not in _captured:
            release_ended_graphs()
            # The driver calls a function with an address when the graph has gone. That must run no Python, so it is
            # the C library's `time`, which stores a number there. The word is never freed, as that can be at exit.
            libc = ctypes.CDLL(None)
            libc.calloc.restype = ctypes.c_void_p
            word, on_end = libc.calloc(1, 8), api.bindings().CUhostFn(ctypes.cast(libc.time, ctypes.c_void_p).value)
            watcher = api.call("cuUserObjectCreate", word, on_end, 1, _NO_DESTRUCTOR_SYNC)
            api.call("cuGraphRetainUserObject", graph, watcher, 1, _MOVE)
            _captured[int(identity)] = ctypes.c_int64.from_address(word), {}
        _captured[int(identity)][1].update((id(item), item) for item in objects)


def release_ended_graphs() -> None:
    """Drop what the graphs that have gone were using."""
    for identity, (word, _) in list(_captured.items()):
        if word.value:
            _captured.pop(identity, None)


def keep_until_done(context: TrackedContext, stream: int, objects: Sequence[object]) -> None:
    """Keep `objects` alive until `release_finished` finds that the work now on `stream` has ended."""
    if objects:
        event = api.call("cuEventCreate", api.EVENT_DISABLE_TIMING)
        if status := api.attempt("cuEventRecord", event, stream)[0]:
            api.attempt("cuEventDestroy", event)
            raise api.error(status, "cuEventRecord")
        with _lock:
            if context.id not in in_use:
                in_use[context.id] = collections.deque()
            in_use[context.id].append((event, objects))


def is_lingering(key: tuple[Any, Any, int]) -> bool:
    """Whether `lingering` will hold this key until the work that is now on its stream has ended."""
    with _lock:  # Another thread may have found the stream idle just before that work was queued.
        return key in lingering


def linger(context: TrackedContext, key: tuple[Any, Any, int], owner: object) -> None:
    """Add to `lingering` what the work that has just been queued uses, and drop what finished work was using."""
    release_finished(context)
    with _lock:
        lingering[key] = owner


def _release_lingering(context: TrackedContext, finished: list[object]) -> None:
    is_crowded = len(lingering) >= _MOST_LINGERING
    for key in list(lingering):
        identity, handle = key[0], key[1]._handle if key[1] else 0
        if not is_alive(identity):
            finished.append(lingering.pop(key, None))
        elif identity == context.id and not any(api.attempt("cuStreamIsCapturing", handle)):
            if not api.attempt("cuStreamQuery", handle)[0]:
                finished.append(lingering.pop(key, None))
            elif is_crowded:
                keep_until_done(context, handle, [lingering.pop(key, None)])


def release_finished(context: TrackedContext) -> None:
    """Drop the objects that finished work was using in `context`, and those of contexts that are gone.

    `context` must be current. No other context's events are queried, since another library may have destroyed it.
    """
    if not (in_use or lingering):
        return
    finished: list[object] = []  # Dropped on return, outside the lock, since freeing memory can wait for the device.
    with _lock, relaxed_capture():
        if lingering:
            _release_lingering(context, finished)
        waiting = in_use.get(context.id)
        while waiting and not api.attempt("cuEventQuery", waiting[0][0])[0]:
            event, objects = waiting.popleft()
            finished.append(objects)
            api.attempt("cuEventDestroy", event)
        if not waiting or len(in_use) > 1:  # The events of a context that is gone went with it.
            for identity in [key for key, queue in in_use.items() if not queue or not is_alive(key)]:
                finished.append(in_use.pop(identity))
