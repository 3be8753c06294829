"""Which threads are inside a `Graph`'s block, and what the work that they have queued there uses."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from jitcache.errors import UsageError


class Capture:
    """What one graph has captured.

    Args:
        context_id: The id of the graph's context.
        stream: The handle of the stream that takes all work in the block.
        side_stream: That of a non-blocking stream, which is not captured. It is waited for when the block ends.
        pool: The pool for the results of array operations in the block.
    """

    def __init__(self, context_id: int, stream: int, side_stream: int, pool: Any) -> None:
        self.context_id, self.stream, self.side_stream, self.pool = context_id, stream, side_stream, pool
        #: By `id()`, the objects that must live as long as the graph.
        self.kept: dict[int, object] = {}
        #: The `StreamState` of each piece of memory, and whether the graph may write it. A temporary's drops out.
        self.states: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        #: The `ArrayInfo` of each array that another library manages.
        self.foreign: list[Any] = []
        #: Whether a launch was given an address with no array.
        self.has_raw_address = False
        _living.add(self)

    def stream_in(self, context_id: int) -> int:
        """The stream for work in the current context, which has that id."""
        if context_id != self.context_id:
            raise UsageError("a graph holds the work of one context, and another has been made current in its block")
        return self.stream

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
        if getattr(memory, "_pool", None) is not self.pool:  # The pool keeps its own blocks, and may reuse them.
            self.keep(info.array, memory, info.keep_alive)
            while (memory := getattr(memory, "base", None)) is not None:  # The owner of a pinned array.
                self.keep(memory)


#: By its thread's id, each capture in progress. While this is empty, work goes to the stream that it asks for.
captures: dict[int, Capture] = {}
_living: weakref.WeakSet[Capture] = weakref.WeakSet()


def current_capture() -> Capture | None:
    """The capture of the `Graph` whose block this thread is in."""
    return captures.get(threading.get_ident()) if captures else None


def graphs_using(memory: object) -> list[Capture]:
    """The captures of the graphs that hold this allocation. Freeing it must wait until those are collected."""
    return [capture for capture in _living if id(memory) in capture.kept]


def refuse_in_graph(what: str, fix: str = "Do that before the block, or after a replay") -> None:
    """Raise `UsageError` if this thread is inside a `Graph`'s block, where nothing runs until a replay."""
    if current_capture():
        raise UsageError(f"{what} cannot be captured in a graph. {fix}.")
