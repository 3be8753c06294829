"""Which threads are inside a `Graph`'s block, and what the work that they have queued there uses."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from jitcache.errors import UsageError
from jitcache.runtime.cuda.library_streams import current_streams


class Capture:
    """What one graph has captured.

    Args:
        context: The graph's context.
        stream: The handle of the stream that takes all work in the block.
        side_stream: That of a non-blocking stream, which is not captured. It is waited for when the block ends.
        pool: The pool for the results of array operations in the block.
    """

    def __init__(self, context: Any, stream: int, side_stream: int, pool: Any) -> None:
        self.context, self.stream, self.side_stream, self.pool = context, stream, side_stream, pool
        #: By `id()`, the objects that must live as long as the graph.
        self.kept: dict[int, object] = {}
        #: The `StreamState` of each piece of memory, and whether the graph may write it. A temporary's drops out.
        self.states: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        #: The `ArrayInfo` of each array that another library manages.
        self.foreign: list[Any] = []
        #: Whether a launch was given an address with no array.
        self.has_raw_address = False
        #: Whether a kernel's module has device variables.
        self.has_variables = False
        #: The streams on which another library's work would be missing from the graph.
        self.watched: list[Any] = []
        #: The events that the graph records.
        self.events: list[object] = []
        #: Whether jitcache itself is reading an argument's array protocol, which may forward to a `GPUArray`'s.
        self.is_reading = False
        _living.add(self)

    def stream_in(self, context_id: int) -> int:
        """The stream for work in the current context, which has that id."""
        if context_id != self.context.id:
            raise UsageError("a graph holds the work of one context, and another has been made current in its block")
        self.refuse_library_streams()
        return self.stream

    def refuse_library_streams(self) -> None:
        """Raise `UsageError` if torch or CuPy has a current stream, on which the driver would not refuse their work."""
        if self.context.is_primary and any(current_streams(self.context.device.ordinal)):
            raise UsageError(
                "a Graph cannot capture while torch or CuPy has a current stream, on which their work would run once "
                "and be missing from the graph. Capture outside that stream's block, and replay inside it"
            )

    def keep(self, *objects: Any) -> None:
        """Keep these alive for as long as the graph lives."""
        for each in objects:
            self.kept[id(each)] = each
            if hasattr(type(each), "_is_captured"):
                each._is_captured = True

    def add(self, info: Any) -> None:
        """Note that the captured work uses the memory that an `ArrayInfo` describes."""
        state, memory = info.stream_state, getattr(info.array, "_memory", info.array)
        if state:
            self.states[state] = info.is_written or self.states.get(state, False)
        if not state or state.has_fixed_stream or info.keep_alive is not None:
            self.foreign.append(info)
        self.keep_memory(memory, info.array, info.keep_alive)

    def keep_memory(self, memory: Any, *others: Any) -> None:
        """Keep an allocation or an array with some other objects, unless it is the pool's, which may reuse it."""
        if getattr(memory, "_pool", None) is not self.pool:
            self.keep(memory, *others)
            while (memory := getattr(memory, "base", None)) is not None:  # The owner of a pinned array.
                self.keep(memory)


#: By its thread's id, each capture in progress. While this is empty, work goes to the stream that it asks for.
captures: dict[int, Capture] = {}
_living: weakref.WeakSet[Capture] = weakref.WeakSet()


def current_capture() -> Capture | None:
    """The capture of the `Graph` whose block this thread is in."""
    return captures.get(threading.get_ident()) if captures else None


def after_graphs(memory: object, release: Callable[[], None]) -> None:
    """Call `release` as soon as no graph holds this allocation."""
    token = functools.partial(release)  # Any new object that allows weak references would do. Each graph holds it.
    weakref.finalize(token, release).atexit = False
    for capture in _living:
        if id(memory) in capture.kept:
            capture.keep(token)


def refuse_export() -> None:
    """Raise `UsageError` inside a `Graph`'s block if the library that asks for an array is not jitcache itself."""
    if (capture := current_capture()) and not capture.is_reading:
        refuse_in_graph("another library's use of a GPUArray", "Its work would run once. Move it out of the block")


def refuse_in_graph(what: str, fix: str = "Do that before the block, or after a replay") -> None:
    """Raise `UsageError` if this thread is inside a `Graph`'s block, where nothing runs until a replay."""
    if current_capture():
        raise UsageError(f"{what} cannot be captured in a graph. {fix}.")
