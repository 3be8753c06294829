"""`Graph`: work that is captured once, and replayed by one call of the driver."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from types import TracebackType
from typing import TYPE_CHECKING, Any

from jitcache.errors import LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import functions, quick_context_id
from jitcache.runtime.cuda.capture import Capture, captures, current_capture, refuse_in_graph
from jitcache.runtime.cuda.context import is_capturing_here, relaxed_mode
from jitcache.runtime.cuda.device import Resource, current_context
from jitcache.runtime.cuda.library_streams import LIBRARIES, current_stream, is_started
from jitcache.runtime.cuda.stream import Stream, abandon_capture, end_capture, handle_of, watch_lent_streams
from jitcache.runtime.cuda.stream_state import UNKNOWN, StreamState, busy
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.interop.tensors import version_bumper
from jitcache.runtime.memory.calls import run_ordered
from jitcache.runtime.memory.default_pool import GraphPool

if TYPE_CHECKING:
    from typing_extensions import Self

_ADVICE = (
    "While a Graph captures, no other library and no other thread can use the default stream or wait for the device. "
    "Move such work out of the block."
)
_OTHER_THREAD = "a Graph's block must end on the thread that entered it"
_STRAYS = (
    "another library or thread queued work on a Stream during a Graph's block. That cannot be captured, and has not "
    "run. Move it out of the block"
)


class Graph(Resource):
    """A CUDA graph. `with Graph() as graph:` captures this thread's launches, copies and array operations.

    Nothing in the block runs until `replay`. The work is captured in order, whatever streams it is given, and with the
    addresses and the numbers that it has then. The graph keeps its arrays, temporaries and modules alive.

    Entering raises `UsageError` if the graph has been used, or if a capture is in progress. Inside the block, so does
    whatever needs a result on the host, such as `get`. If an exception leaves the block, there is nothing to replay.
    """

    _capture: Capture | None = None
    #: The graph that can be launched, as cuda.bindings has it.
    _graph: Any = None

    def __init__(self) -> None:
        #: The state of each piece of jitcache's memory, and whether a replay may write it.
        self._states: dict[StreamState, bool] = {}
        #: Those of torch and CuPy whose current streams a replay follows.
        self._libraries: list[str] = []
        #: The arrays of other libraries, and host memory.
        self._others: list[ArrayInfo] = []
        self._written_tensors: list[Any] = []

    def __enter__(self) -> Self:
        if self._capture:
            raise UsageError("a Graph captures only once. Make a new one")
        context = current_context()
        if current_capture() or is_capturing_here(context.device.ordinal):
            raise UsageError("a Graph cannot start while another graph is being captured. End that capture first")
        # While an ordinary stream captures, the driver refuses work on the default stream, which a replay would lack.
        self._streams = stream, side = Stream(), Stream(api.NON_BLOCKING)
        capture = Capture(context, stream._handle, side._handle, GraphPool(context))
        capture.refuse_library_streams()
        self._capture, self._thread = capture, threading.get_ident()
        try:
            api.call("cuStreamBeginCapture", stream._handle, relaxed_mode())
            captures[self._thread] = capture
            watch_lent_streams(capture)
        except BaseException:
            self.__exit__(BaseException, None, None)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        capture = self._capture
        if capture is None:
            raise UsageError(_OTHER_THREAD)
        is_elsewhere = threading.get_ident() != self._thread
        stream, side = self._streams
        try:
            with stream.context._made_current():
                has_strays = sum(abandon_capture(capture.watched.pop()._handle) for _ in list(capture.watched))
                if kind or has_strays or is_elsewhere:
                    abandon_capture(stream._handle)
                    if kind:
                        return
                    raise UsageError(_OTHER_THREAD if is_elsewhere else _STRAYS)
                self._own(handle := end_capture(stream._handle, _ADVICE), "cuGraphExecDestroy", stream.context)
                api.call("cuStreamSynchronize", side._handle)
            self._sort_memory(capture)
            self._graph = api.bindings().CUgraphExec(handle)
        finally:
            captures.pop(self._thread, None)
            del self._streams
            if self._graph is None:
                self._drop_memory()

    def _sort_memory(self, capture: Capture) -> None:
        """Work out what a replay must be ordered with."""
        self._states = {state: writes for state, writes in capture.states.items() if not state.has_fixed_stream}
        kinds, tensors, others = set(), {}, {}
        for info in capture.foreign:
            array = info.array
            while array_kind(array.__class__) == "gpuarray" and array.base is not None:  # It wraps a library's array.
                array = array.base
            kind = array_kind(array.__class__).partition(" ")[0]
            if kind == "torch" and info.is_written:
                tensors[id(array)] = array
            if kind in LIBRARIES:
                kinds.add(kind)
            if kind not in LIBRARIES or info.keep_alive is not None:
                stream = None if kind in LIBRARIES else info.stream
                others[info.pointer, info.is_written] = dataclasses.replace(info, stream=stream)
        if capture.has_raw_address or (capture.has_variables and not self._states):  # As in a launch.
            self._states[UNKNOWN] = True
        if capture.has_raw_address:
            kinds.update(library for library in LIBRARIES if self.context.is_primary and is_started(library))
        self._libraries = [library for library in LIBRARIES if library in kinds]
        self._others, self._written_tensors = list(others.values()), list(tensors.values())
        capture.foreign.clear()

    def replay(self, stream: Any = None) -> None:
        """Queue the captured work on `stream`, ordered with other work on its arrays as a launch is.

        `stream` is a stream of any library, or a handle. The default is the current stream of torch or CuPy if the
        graph has their arrays, and otherwise the default stream. Raises `UsageError` unless the block has ended well.
        """
        if self._graph is None:
            raise UsageError("this Graph holds nothing to replay, since its block has not ended, or ended in an error")
        is_current = quick_context_id() == self.context.id
        if is_current and not (busy or captures) and self._needs_no_events(stream):
            if status := functions["cuGraphLaunch"](self._graph, stream._stream if stream else 0)[0]:
                raise api.error(status, "replaying a graph")
        else:
            with contextlib.nullcontext(True) if is_current else self.context._made_current() as is_current:
                if not is_current:
                    raise LogicError("this graph's context has been detached, or is another library's and not current")
                self._launch(stream)
        if self._written_tensors:
            version_bumper()(self._written_tensors)

    def _needs_no_events(self, stream: Any) -> bool:
        """Whether CUDA itself orders a replay on this stream with all other work on its memory.

        It marks as untracked the memory that the replay will use on a stream other than its own.
        """
        if self._others or not (stream is None or (type(stream) is Stream and stream._is_ordinary)):
            return False
        for library in self._libraries:
            if current_stream(library, self.context._ordinal):
                return False
        for state in self._states:
            if state.stream is not stream:
                if state.stream is not None:
                    return False
                state.untracked = True
        return True

    def _launch(self, stream: Any) -> None:
        states, theirs = self._states, [current_stream(each, self.context._ordinal) for each in self._libraries]
        refuse_in_graph("the replay of another graph", "Call the code that made that graph instead")
        infos = [*self._others, *(ArrayInfo(0, stream=each) for each in theirs)]
        for state, writes in states.items():
            own = None if state.stream is None else handle_of(state.stream)
            infos.append(ArrayInfo(0, stream=own, stream_state=state, is_written=writes))
        handle = next(filter(None, theirs), 0) if stream is None else handle_of(stream)
        if stream is None and handle and states:
            infos.append(ArrayInfo(0, stream=0))
        run_ordered("cuGraphLaunch", [self._graph, handle], infos, "")

    def _drop_memory(self) -> None:
        if self._capture and not self._is_exiting():
            self._capture.kept.clear()
            self._capture.foreign.clear()
            self._capture.pool.stop_holding()  # An array that outlives the graph keeps only its own block.

    def __del__(self) -> None:
        self._release()
        self._drop_memory()
