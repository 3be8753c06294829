"""Orders work on non-blocking streams for memory that no other library manages, such as a `GPUArray`'s.

CUDA orders the default stream with every blocking stream, so those count as one here, and need no bookkeeping. Each
non-blocking stream has an event, its `StreamMark`, which is recorded after its work. Later work on the same memory
waits for that event if either of the two writes. Other work is free to overlap. csrc/marks.h reads this state too, and
calls `order_work` only if needed.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import known_contexts
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.ordering import order_streams

_MOST_MARKS = 256


class StreamMark:
    """An event that is recorded after each use that one non-blocking stream makes of such memory.

    Waiting for it is safe even after the stream has been destroyed, or has begun a capture.
    """

    #: The compiled path sets this whenever it records the event, which it does without the lock.
    has_moved = False
    #: The first mark of the stream, which destroys the event.
    _owner: StreamMark | None = None

    def __init__(self, stream_id: int) -> None:
        context, self.stream_id = current_context(), stream_id
        self.event, self._context_id = int(api.call("cuEventCreate", api.EVENT_DISABLE_TIMING)), context.id
        context.release_with(self, "cuEventDestroy", self.event)

    def successor(self) -> StreamMark:
        """A new mark that shares this one's event, and that is not yet in any allocation's `users`."""
        new = StreamMark.__new__(StreamMark)
        new.stream_id, new.event, new._context_id = self.stream_id, self.event, self._context_id
        new._owner = self._owner or self
        return new

    @property
    def context(self) -> Context | None:
        """The event's context, or None if that has been destroyed, which ended its work."""
        context: Context | None = known_contexts.get(self._context_id)
        return context if context and context.alive else None

    def record(self, stream: int) -> None:
        """Record the event after the work that is now on the stream."""
        if api.attempt("cuEventRecord", self.event, stream)[0]:  # A copy can go to another context's stream.
            api.call("cuStreamSynchronize", stream)

    def delay(self, stream: int) -> None:
        """Make later work on `stream` wait for the mark."""
        if self.context:
            api.call("cuStreamWaitEvent", stream, self.event, 0)


class StreamState:
    """Which streams have work pending on an allocation. Its arrays and their views share this object."""

    #: The stream of the last asynchronous copy, fill or operation that wrote it, as the user gave it, or None.
    stream: Any = None
    #: Whether `stream` is that of another library's array, and so must not change.
    has_fixed_stream = False
    #: The mark of each non-blocking stream that is using it, and whether that stream wrote it. Each of those streams
    #: has waited for the last write. The mapping is replaced and never changed.
    users: Mapping[StreamMark, bool] = {}
    #: Whether another library uses it too, on the default stream, which must then wait for other streams at once.
    is_shared = False
    #: Whether a launch or a copy has used the memory on a stream that is neither `stream` nor the default one.
    untracked = False
    #: Whether its address has been handed out, so that work that jitcache does not see may use it on any stream.
    exported = False

    def __init__(self, device: int) -> None:
        #: The ordinal of the GPU that holds the memory. A pool sets this itself, to skip the constructor.
        self.device = device


#: The state of all memory that belongs to a library that works on the default stream, such as PyCUDA.
FOREIGN = StreamState(-1)
FOREIGN.is_shared = True
#: The state of all memory whose owner is not known. It could be any allocation.
UNKNOWN = StreamState(-1)

#: By the driver's id of its stream, which unlike a handle is never used twice.
marks: dict[int, StreamMark] = {}
#: The marks that the default stream has not waited for. While this is empty, work on that stream needs no ordering.
busy: set[StreamMark] = set()
#: Those of them whose streams have used `UNKNOWN` memory.
busy_with_unknown: set[StreamMark] = set()
_lock = threading.RLock()


def order_work(
    stream: int, uses: Sequence[tuple[StreamState, bool]], after_default_stream: bool = False
) -> Callable[[], None] | None:
    """Make work that is about to go to `stream`, which is not capturing, wait for earlier work on its memory.

    Args:
        stream: The stream's handle.
        uses: The state of each piece of memory, and whether the work writes it.
        after_default_stream: Wait for the default stream even if that has no known work on this memory.

    Returns:
        A function to call once the work is queued, or None if there is nothing more to do.
    """
    if not uses:
        return None
    if not (stream and api.call("cuStreamGetFlags", stream)):
        if busy:
            with _lock:
                _before_ordinary_work(stream, uses)
        return None
    with _lock:
        mark, is_shared = _mark_of(stream), any(state.is_shared for state, _ in uses)
        _before_non_blocking_work(stream, mark, uses, after_default_stream or is_shared)
    return functools.partial(_after_non_blocking_work, stream, mark, uses, is_shared)


def _before_ordinary_work(stream: int, uses: Sequence[tuple[StreamState, bool]]) -> None:
    awaited = set(busy_with_unknown)
    for state, writes in uses:
        if state is UNKNOWN or state.is_shared:  # Either could be another allocation's memory.
            awaited.update(busy)
        elif state.users:
            conflicts = {mark for mark, wrote in state.users.items() if wrote or writes}
            state.users = {mark: False for mark in state.users if mark not in conflicts}
            awaited |= conflicts
    _delay_default_stream(awaited & busy, stream)


def _before_non_blocking_work(
    stream: int, mark: StreamMark, uses: Sequence[tuple[StreamState, bool]], needs_default_stream: bool
) -> None:
    needs_default_stream = needs_default_stream or mark not in busy
    awaited: set[StreamMark] = set()
    for state, writes in uses:
        users = state.users
        if state is UNKNOWN:
            needs_default_stream = needs_default_stream or mark not in busy_with_unknown
        elif mark not in users or (writes and (len(users) > 1 or not users[mark])):
            needs_default_stream = True
            awaited.update(other for other, wrote in users.items() if (wrote or writes) and other is not mark)
            # The default stream has already waited for any stream that is not busy, and is waited for below.
            state.users = {mark: True} if writes else {**{m: users[m] for m in users if m in busy}, mark: False}
    for other in awaited:
        other.delay(stream)
    if needs_default_stream:
        if can_use_default_stream():
            order_streams(0, stream)
        # Record the mark now, so that it covers the awaited work even if the new work is never queued.
        _after_non_blocking_work(stream, mark, uses, is_shared=False)


def _after_non_blocking_work(
    stream: int, mark: StreamMark, uses: Sequence[tuple[StreamState, bool]], is_shared: bool
) -> None:
    with _lock:
        mark.record(stream)
        busy.add(mark)
        if is_shared:
            _delay_default_stream([mark], 0)
        elif any(state is UNKNOWN for state, _ in uses):
            busy_with_unknown.add(mark)


def _mark_of(stream: int) -> StreamMark:
    identity = int(api.call("cuStreamGetId", stream))
    if identity not in marks:
        if len(marks) >= _MOST_MARKS:  # The driver does not tell which of these streams have been destroyed.
            _delay_default_stream(list(busy), 0)
            marks.clear()
        marks[identity] = StreamMark(identity)
    return marks[identity]


def can_use_default_stream() -> bool:
    """False while an ordinary stream is capturing a graph, which any use of the default stream would end."""
    return not api.attempt("cuStreamIsCapturing", 0)[0]


def _delay_default_stream(awaited: Iterable[StreamMark], stream: int) -> None:
    """Make the default stream of each mark's context wait for the mark, and the ordinary `stream` too."""
    for mark in awaited:
        context = mark.context
        is_here = context is Context.get_current()
        if stream or not is_here:
            mark.delay(stream)
        mark.has_moved = False
        if context:
            with contextlib.nullcontext(True) if is_here else context._made_current() as is_current:
                if not (is_current and can_use_default_stream()):
                    continue
                mark.delay(0)
        # Once `busy` is empty, default-stream work no longer updates `users`. A new mark makes the old entries stale.
        if marks.get(mark.stream_id) is mark:
            marks[mark.stream_id] = mark.successor()
        for each in (busy_with_unknown, busy):
            if not mark.has_moved:
                each.discard(mark)
