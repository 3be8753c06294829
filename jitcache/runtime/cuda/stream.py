"""Streams and events, and the handles of other libraries' streams."""

from __future__ import annotations

import operator
import threading
import weakref
from typing import Any

from jitcache.errors import ArgumentError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import EVENT_IN_GRAPH, functions
from jitcache.runtime.cuda.capture import Capture, captures, current_capture, refuse_in_graph
from jitcache.runtime.cuda.context import relaxed_mode
from jitcache.runtime.cuda.device import Context, Resource, current_context
from jitcache.runtime.cuda.lifetimes import in_use, lingering, release_finished
from jitcache.runtime.cuda.status import Status

# The streams whose `handle` has been read.
_lent: weakref.WeakSet[Stream] = weakref.WeakSet()


def handle_of(stream: Any) -> int:
    """The driver's handle for any library's stream. The default stream, which None also means, is always 0."""
    if stream is None:
        return 0
    if type(stream) is Stream:
        return stream._handle
    handle = _find_handle(stream)
    if handle is None or not 0 <= handle < 1 << 64:
        raise ArgumentError(
            "stream must be a Stream of jitcache, PyCUDA, torch or CuPy, a CUstream, an object with "
            f"__cuda_stream__, or a handle as an int, but it is {stream!r}"
        )
    return 0 if handle == api.STREAM_LEGACY else handle


def _find_handle(stream: Any) -> int | None:
    if isinstance(stream, int):
        return None if isinstance(stream, bool) else stream
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    names = {base.__name__ for base in type(stream).__mro__}
    if names & {"CUstream", "cudaStream_t"}:
        return int(stream)
    # Go by the class's name: events and allocations have a `handle` or a `ptr` too, on which the driver would crash.
    if any(name.endswith("Stream") for name in names):
        for field in ("cuda_stream", "ptr", "handle"):
            if hasattr(stream, field):
                value = getattr(stream, field)
                return int(getattr(value, "value", value) or 0)
    return operator.index(stream) if "integer" in names else None


def is_capturing(handle: int) -> bool:
    """Whether work for this stream goes into a CUDA graph, as all does inside a `Graph`'s block."""
    if captures and current_capture():
        return True
    if not handle:
        return False
    status, answer = functions["cuStreamIsCapturing"](handle)
    if status:
        raise api.error(status, "cuStreamIsCapturing")
    return bool(answer)


def end_capture(stream: int, advice: str = "") -> int:
    """End a stream's capture, and return the handle of a graph that can be launched."""
    graph = api.call_with_advice("capturing a graph", advice, "cuStreamEndCapture", stream)
    try:
        return int(api.call("cuGraphInstantiate", graph, 0))
    finally:
        api.attempt("cuGraphDestroy", graph)


def abandon_capture(stream: int) -> bool:
    """End a stream's capture, discard what it holds, and say whether it had been given any work."""
    status, graph = api.attempt("cuStreamEndCapture", stream)
    if status:
        return True
    _, count = api.call("cuGraphGetNodes", graph)
    api.attempt("cuGraphDestroy", graph)
    return bool(count)


def watch_lent_streams(capture: Capture) -> None:
    """Begin a capture on each stream that this thread may have given to another library, to notice its work there."""
    for stream in list(_lent):
        is_mine = stream._lent_by == threading.get_ident() and stream.context is capture.context
        if is_mine and not any(api.attempt("cuStreamIsCapturing", stream._handle)):
            api.call("cuStreamBeginCapture", stream._handle, relaxed_mode())
            capture.watched.append(stream)


def _is_done(query: str, handle: Any) -> bool:
    if captures:
        refuse_in_graph("asking whether work has ended")
    status = functions[query](handle)[0]
    if status and int(status) != Status.NOT_READY:
        raise api.error(status, query)
    return not status


class Stream(Resource):
    """A queue of work on the device, created in the current context and destroyed when it is garbage collected.

    Args:
        flags: A combination of `stream_flags`. The driver raises `LogicError` for others.
    """

    #: The thread that last read `handle`, and so may have given it to another library.
    _lent_by: int | None = None

    def __init__(self, flags: int = 0) -> None:
        context = current_context()
        #: The handle as cuda.bindings has it, which is quicker to pass than an int.
        status, self._stream = functions["cuStreamCreate"](int(flags))
        if status:
            raise api.error(status, "cuStreamCreate")
        #: Whether CUDA orders it with the default stream.
        self._is_ordinary = not flags
        self._handle = int(self._stream)
        self._own(self._handle, "cuStreamDestroy", context)

    @property
    def handle(self) -> int:
        """The `CUstream`, as an int."""
        if self._lent_by != (thread := threading.get_ident()):
            self._lent_by = thread
            _lent.add(self)
            if capture := current_capture():
                watch_lent_streams(capture)
        return self._handle

    def synchronize(self) -> None:
        """Wait for all work on this stream. Raises `LaunchError` if a kernel has faulted."""
        if captures:
            refuse_in_graph("a wait for a stream")
        if status := functions["cuStreamSynchronize"](self._stream)[0]:
            raise api.error(status, "cuStreamSynchronize")
        if (in_use or lingering) and (context := Context.get_current()):
            release_finished(context)

    def is_done(self) -> bool:
        """Return whether all work on this stream has ended. Raises `LaunchError` if a kernel has faulted."""
        return _is_done("cuStreamQuery", self._stream)

    def wait_for_event(self, evt: Event) -> None:
        """Make later work on this stream wait for `evt`. Raises `ArgumentError` if that is not an `Event`."""
        if not isinstance(evt, Event):
            raise _not_an_event(evt)
        if captures and (capture := current_capture()):
            if evt not in capture.events:  # A graph runs its work in order, so it need not wait for its own events.
                api.call("cuStreamWaitEvent", capture.stream, evt.handle, EVENT_IN_GRAPH)
                capture.keep(evt)
        elif status := functions["cuStreamWaitEvent"](self._stream, evt._event, 0)[0]:
            raise api.error(status, "cuStreamWaitEvent")

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<Stream {self._handle:#x}>"


class Event(Resource):
    """A point in a stream's work, created in the current context and destroyed when it is garbage collected.

    Args:
        flags: A combination of `event_flags`. The driver raises `LogicError` for others.
    """

    def __init__(self, flags: int = 0) -> None:
        context = current_context()
        status, self._event = functions["cuEventCreate"](int(flags))
        if status:
            raise api.error(status, "cuEventCreate")
        self.handle = int(self._event)
        self._own(self.handle, "cuEventDestroy", context)

    def record(self, stream: Any = None) -> Event:
        """Place this event after the work that is now on `stream`, and return the event.

        `stream` is a stream of any library, a handle, or None for the default stream. Others raise `ArgumentError`.
        """
        if captures and (capture := current_capture()):
            api.call("cuEventRecordWithFlags", self.handle, capture.stream, EVENT_IN_GRAPH)
            capture.events.append(self)
            return self
        on = stream._stream if type(stream) is Stream else handle_of(stream)
        if functions["cuEventRecord"](self._event, on)[0]:
            current_context()  # The thread may have had none.
            api.call("cuEventRecord", self._event, handle_of(stream))
        return self

    def synchronize(self) -> Event:
        """Wait for the work before this event, and return the event. Raises `LaunchError` if a kernel has faulted."""
        if captures:
            refuse_in_graph("a wait for an event")
        if status := functions["cuEventSynchronize"](self._event)[0]:
            raise api.error(status, "cuEventSynchronize")
        return self

    def query(self) -> bool:
        """Return whether the work before this event has ended. Raises `LaunchError` if a kernel has faulted."""
        return _is_done("cuEventQuery", self._event)

    def time_since(self, event: Event) -> float:
        """Return the milliseconds from `event` to this event. Raises `LogicError` unless both have completed."""
        if not isinstance(event, Event):
            raise _not_an_event(event)
        status, milliseconds = functions["cuEventElapsedTime"](event._event, self._event)
        if status:
            raise api.error(status, "timing", "Record both events, with timing on, and synchronize the later one.")
        return milliseconds  # type: ignore[no-any-return]

    def time_till(self, event: Event) -> float:
        """Return the milliseconds from this event to `event`. Raises `LogicError` unless both have completed."""
        if not isinstance(event, Event):
            raise _not_an_event(event)
        return event.time_since(self)

    def ipc_handle(self) -> bytes:
        """Return the bytes from which another process opens this event. Raises `LogicError` if its flags forbid it."""
        advice = "Create the event with event_flags.INTERPROCESS | event_flags.DISABLE_TIMING."
        return api.ipc_bytes(api.call_with_advice("sharing an event", advice, "cuIpcGetEventHandle", self.handle))

    @staticmethod
    def from_ipc_handle(handle: bytes) -> Event:
        """Open the event of another process, whose `ipc_handle()` gave `handle`, or raise `LogicError`."""
        current_context()
        shared = api.ipc_handle_from(handle, "CUipcEventHandle")
        advice = "It must come from another process that is running."
        event = Event.__new__(Event)
        event._event = api.call_with_advice("opening a shared event", advice, "cuIpcOpenEventHandle", shared)
        event.handle = int(event._event)
        event._own(event.handle, "cuEventDestroy")
        return event


def _not_an_event(value: object) -> ArgumentError:
    return ArgumentError(f"this needs a jitcache.driver.Event, but it got {value!r}")
