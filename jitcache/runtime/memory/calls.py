"""How copies, memsets and replays call the driver.

A call goes straight to the driver if `plain_address` allows that. Otherwise its memory is described and checked, and it
is ordered with the streams that its arrays' libraries work on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import functions
from jitcache.runtime.cuda.capture import captures, current_capture, refuse_in_graph
from jitcache.runtime.cuda.context import LoadedVariable
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.lifetimes import keep_until_done, keep_with_graph, release_finished
from jitcache.runtime.cuda.ordering import StreamOrdering
from jitcache.runtime.cuda.status import Status
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.cuda.stream_state import UNKNOWN, busy, order_work
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.elements import element_rule
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.pointers import address_in, is_pinned
from jitcache.runtime.interop.readers import context_for, info_of
from jitcache.runtime.interop.tensors import bump_version
from jitcache.runtime.memory import staging
from jitcache.runtime.memory.allocation import pooled_memory

#: Stands in for the stream in the synchronous form of a call.
NOW = object()
_ADVICE = "Check that the device memory is allocated and aligned, and holds {:,} bytes."


def host_array(buffer: Any, *, writable: bool = False) -> np.ndarray[Any, Any]:
    """View a host array or buffer as a NumPy array. It must be contiguous, and writable if `writable` is set."""
    try:
        array = np.asarray(buffer if isinstance(buffer, (np.ndarray, np.generic)) else memoryview(buffer))
    except TypeError:
        raise ArgumentError(f"this needs a NumPy array or a host buffer, but it got {type(buffer).__name__}") from None
    if array.dtype.hasobject:
        raise ArgumentError("an array of Python objects cannot be copied to or from the device")
    if not array.flags.forc:
        raise UsageError("the host array is not contiguous. Use np.ascontiguousarray(array)")
    if writable and (not array.flags.writeable or isinstance(buffer, np.generic)):
        raise UsageError("the host array is read-only, so nothing can be copied into it")
    return array


def device_info(memory: Any, nbytes: int, role: str, other: Any = None) -> ArrayInfo:
    """Describe the device memory `role` ("dest" or "src") and check that it holds `nbytes`.

    For a raw address, the size is left to the driver to check, unless it is in a module's variable. The driver sees
    all of those as one allocation. `other` is the copy's other side, whose dtype must suit such a variable.
    """
    if type(memory) is ArrayInfo:  # The caller has made it, in a context.
        return memory
    context = context_for([memory])
    try:
        address = address_in(memory)
    except ArgumentMismatch as mismatch:
        raise UsageError(f"{role} must be {mismatch.needs}, but it is {memory}") from None
    if address is not None:
        variable = context.variables.at(address)
        if variable is None:
            return ArrayInfo(address, stream_state=UNKNOWN)
        return _variable_info(variable, address, nbytes, context, other)
    info = info_of(memory)
    if info is None:
        raise ArgumentError(f"{role} must be device memory or its address, but it is {type(memory).__name__}")
    info.is_written, info.array = role == "dest", memory
    if not info.is_contiguous():
        raise UsageError(f"{role} is not contiguous")
    if info.readonly and role == "dest":
        raise UsageError("dest is read-only")
    if info.is_copy and role == "dest":
        raise UsageError("dest's library exports a copy of it, so what is written would be lost")
    if info.nbytes is not None and nbytes > info.nbytes:
        raise LogicError(f"{nbytes:,} bytes would overrun {role}, which holds {info.nbytes:,}")
    if info.is_written:
        bump_version(memory)
    return info


def _variable_info(variable: LoadedVariable, address: int, nbytes: int, context: Context, other: Any) -> ArrayInfo:
    """Describe a module's variable from `address` on. Kernels may be using it on the stream of torch or CuPy."""
    variable.check_room(address, nbytes)
    elements = element_rule(variable.element) if hasattr(other, "dtype") and variable.element != "char" else None
    given = (
        elements and (info := info_of(np.asarray(other) if isinstance(other, np.generic) else other)) and info.element
    )
    if elements and given and given not in (*elements.accepted, "int8", "uint8") and not given.startswith("void"):
        raise ArgumentError(
            f"the variable {variable.name!r} has {elements.wanted} elements, but the array has {given}. "
            "Convert it with astype, or to copy its bytes as they are, view it as uint8"
        )
    streams = filter(None, current_streams(context.device.ordinal) if context.is_primary else ())
    return ArrayInfo(address, nbytes=variable.end - address, stream=next(streams, None), stream_state=UNKNOWN)


def host_info(array: np.ndarray[Any, Any]) -> ArrayInfo:
    """Describe a contiguous host array as untyped memory."""
    return ArrayInfo(array.ctypes.data, None, array.nbytes, keep_alive=array, is_host_buffer=True, array=array)


def run_ordered(function: str, args: Sequence[Any], infos: Sequence[ArrayInfo], advice: str) -> None:
    """Call the driver's `function`, ordered with the stream of each view. An `Async` function's stream comes last.

    `advice` goes into the error for an invalid value.
    """
    is_async = function.endswith("Async") or function == "cuGraphLaunch"
    stream = args[-1] if is_async else 0
    context = current_context()
    if not (is_async or busy or captures or any(map(_has_own_ordering, infos))):
        if not _stage(function, args):
            _call(function, args, advice)
        return
    if capture := current_capture():
        _call(_captured_form(function, infos), [*args[: len(args) - is_async], capture.stream_in(context.id)], advice)
        for info in infos:
            capture.add(info)
        return
    array_streams = [(info.stream, info.stream_device) for info in infos if info.stream is not None]
    ordering = StreamOrdering(stream, context.device.ordinal, array_streams)
    ordering.before()
    finish = None
    if (stream or busy) and not ordering.capturing:
        finish = order_work(stream, [(info.stream_state, info.is_written) for info in infos if info.stream_state])
    if ordering.capturing or not _stage(function, args):
        _call(function, args, advice)
    ordering.after()
    if finish:
        finish()
    for info in infos:
        info.note_work_on(stream)
        if info.needs_host_wait and not ordering.capturing:
            info.wait_if_written(stream)
    if is_async:
        held = [info for info in infos if info.keep_alive is not None]
        owners = [info.keep_alive for info in held]
        if ordering.capturing:
            keep_with_graph(stream, [*owners, *pooled_memory(infos)])
        # The driver has already finished with any pageable host memory, so that need not be kept.
        elif any(info.device is not None or is_pinned(info.pointer) for info in held):
            release_finished(context)
            keep_until_done(context, stream, owners)


def _has_own_ordering(info: ArrayInfo) -> bool:
    return info.stream is not None or info.needs_host_wait


def _captured_form(function: str, infos: Sequence[ArrayInfo]) -> str:
    """The driver's function that does the work of `function` in a graph. Raises `UsageError` if a replay cannot."""
    is_async = function.endswith("Async")
    for info in infos:
        if info.is_host_buffer and not (is_async and is_pinned(info.pointer)):
            fix = "Nothing runs until a replay, so copy inputs before the block, and read results after a replay"
            fix = "Use an array from pagelocked_empty" if is_async else fix
            refuse_in_graph("a copy to or from the host, as in get, item, set, to_gpu or printing an array,", fix)
    if "Ato" in function or function.endswith("toA"):
        refuse_in_graph("this copy of a CUDA array", "Use Memcpy2D")
    return function if is_async else f"{function.removesuffix('Unaligned')}Async"


def _call(function: str, args: Sequence[Any], advice: str) -> None:
    if status := api.attempt(function, *args)[0]:
        raise api.error(status, function, advice if status == Status.INVALID_VALUE else "")


def _stage(function: str, args: Sequence[Any]) -> bool:
    """Do the work of the driver's `function` by a staged copy if that is quicker, and say whether it was done."""
    if not function.startswith(("cuMemcpyHtoD", "cuMemcpyDtoH")) or args[2] < staging.LEAST_BYTES:
        return False
    (target, source, nbytes, *stream), is_upload = args, "HtoD" in function
    return staging.copy(is_upload, *((target, source) if is_upload else (source, target)), nbytes, sum(stream))


def call_ordered(function: str, nbytes: int, stream: Any, *args: int | ArrayInfo) -> None:
    """`run_ordered`, for work on `nbytes` and the user's stream or `NOW`. An `ArrayInfo` stands for its address."""
    numbers = [arg.pointer if isinstance(arg, ArrayInfo) else arg for arg in args]
    numbers += [] if stream is NOW else [handle_of(stream)]
    if nbytes:
        run_ordered(function, numbers, [arg for arg in args if isinstance(arg, ArrayInfo)], _ADVICE.format(nbytes))


def call_plain(function: str, nbytes: int, stream: Any, args: tuple[Any, ...]) -> None:
    """Call the driver's `function` at once, with addresses that `plain_address` has given for this stream or `NOW`."""
    if stream is not NOW:
        args += (stream._stream if stream else 0,)
    if status := functions[function](*args)[0]:
        raise api.error(status, function, _ADVICE.format(nbytes) if int(status) == Status.INVALID_VALUE else "")
