"""Copies and fills. One that would run past the end of a known allocation, array or variable is refused.

Each goes straight to the driver if `plain_address` allows that, and is otherwise ordered with the streams that its
arrays' libraries work on. The private helpers take the user's stream, or `_NOW` for the synchronous form of a call.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitcache.errors import ArgumentError, Error, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of, functions, quick_context_id
from jitcache.runtime.cuda.capture import captures, current_capture, refuse_in_graph
from jitcache.runtime.cuda.context import Variable
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.lifetimes import is_lingering, keep_until_done, keep_with_graph, linger, release_finished
from jitcache.runtime.cuda.ordering import StreamOrdering
from jitcache.runtime.cuda.status import Status
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.cuda.stream_state import UNKNOWN, busy, order_work
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.elements import element_rule
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.pointers import address_in, is_pinned
from jitcache.runtime.interop.readers import context_for, info_of
from jitcache.runtime.interop.strides import order_of
from jitcache.runtime.interop.tensors import bump_version
from jitcache.runtime.memory import staging
from jitcache.runtime.memory.allocation import DeviceAllocation, mem_alloc, plain_address, pooled_memory

__all__ = [
    "from_device",
    "from_device_like",
    "memcpy_dtod",
    "memcpy_dtod_async",
    "memcpy_dtoh",
    "memcpy_dtoh_async",
    "memcpy_htod",
    "memcpy_htod_async",
    "memcpy_peer",
    "memcpy_peer_async",
    "memset_d2d8",
    "memset_d2d8_async",
    "memset_d2d16",
    "memset_d2d16_async",
    "memset_d2d32",
    "memset_d2d32_async",
    "memset_d8",
    "memset_d8_async",
    "memset_d16",
    "memset_d16_async",
    "memset_d32",
    "memset_d32_async",
    "to_device",
]

_NOW, _NDARRAY = object(), np.ndarray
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


def _variable_info(variable: Variable, address: int, nbytes: int, context: Context, other: Any) -> ArrayInfo:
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


def _run(function: str, nbytes: int, stream: Any, *args: int | ArrayInfo) -> None:
    numbers = [arg.pointer if isinstance(arg, ArrayInfo) else arg for arg in args]
    numbers += [] if stream is _NOW else [handle_of(stream)]
    if nbytes:
        run_ordered(function, numbers, [arg for arg in args if isinstance(arg, ArrayInfo)], _ADVICE.format(nbytes))


def _failure(status: int, function: str, nbytes: int) -> Error:
    return api.error(status, function, _ADVICE.format(nbytes) if int(status) == Status.INVALID_VALUE else "")


def _copy_host(function: str, is_upload: bool, device: Any, host: Any, stream: Any) -> None:
    """Copy all of the buffer `host`, to the device or from it."""
    if (
        type(host) is _NDARRAY
        and (nbytes := host.nbytes) < staging.LEAST_BYTES
        and host.dtype.kind in "fiubc"
        and (view := host.data).contiguous  # cuda.bindings would take an array of one integer for an address.
        and (is_upload or not view.readonly)
        and (address := plain_address(device, nbytes, None if stream is _NOW else stream))
    ):
        target, source = (address, view) if is_upload else (view, address)
        if stream is _NOW:
            if status := functions[function](target, source, nbytes)[0]:
                raise _failure(status, function, nbytes)
            return
        if stream is None or not functions["cuStreamIsCapturing"](stream._stream)[1]:
            if status := functions[function](target, source, nbytes, stream._stream if stream else 0)[0]:
                raise _failure(status, function, nbytes)
            key = (
                quick_context_id() or current_context().id,
                stream,
                id(owner := host if host.base is None else host.base),
            )
            # The driver has already finished with any pageable memory.
            if not is_lingering(key) and is_pinned(host.ctypes.data):
                linger(current_context(), key, owner)
            return
    array = host_array(host, writable=not is_upload)
    sides = device_info(device, array.nbytes, "dest" if is_upload else "src", host), host_info(array)
    _run(function, array.nbytes, stream, *sides[:: 1 if is_upload else -1], array.nbytes)


def _dtod(function: str, dest: Any, src: Any, size: int, stream: Any) -> None:
    if type(size) is not int or size >> 63:
        size = count_of(size, "size")
    on = None if stream is _NOW else stream
    if (target := plain_address(dest, size, on)) and (source := plain_address(src, size, on)):
        copy = functions[function]
        if status := (
            copy(target, source, size) if stream is _NOW else copy(target, source, size, on._stream if on else 0)
        )[0]:
            raise _failure(status, function, size)
    else:
        _run(function, size, stream, device_info(dest, size, "dest", src), device_info(src, size, "src", dest), size)


def memcpy_htod(dest: Any, src: Any) -> None:
    """Copy a whole host buffer to the device.

    Args:
        dest: An allocation, a contiguous device array of any library, or an address.
        src: A contiguous NumPy array, or any other object with the buffer protocol.

    Raises:
        LogicError: The copy would run past the end of the device memory.
        UsageError: One side is not contiguous, or the destination is read-only.
        ArgumentError: One side is not memory of the right kind, or is a variable whose type the other's dtype is not.
    """
    _copy_host("cuMemcpyHtoD", True, dest, src, _NOW)


def memcpy_htod_async(dest: Any, src: Any, stream: Any = None) -> None:
    """Queue a copy of the host buffer `src` to `dest` on `stream`, with the checks and errors of `memcpy_htod`.

    `stream` is a stream of any library, a handle, or None for the default stream. The copy can overlap with the host
    only if `src` is pinned, and `src` is then kept alive until the copy ends.
    """
    _copy_host("cuMemcpyHtoDAsync", True, dest, src, stream)


def memcpy_dtoh(dest: Any, src: Any) -> None:
    """Fill the whole host buffer `dest` from the device memory `src`, with the checks and errors of `memcpy_htod`."""
    _copy_host("cuMemcpyDtoH", False, src, dest, _NOW)


def memcpy_dtoh_async(dest: Any, src: Any, stream: Any = None) -> None:
    """Queue `memcpy_dtoh(dest, src)` on `stream`. Synchronize that stream before reading a pinned `dest`."""
    _copy_host("cuMemcpyDtoHAsync", False, src, dest, stream)


def memcpy_dtod(dest: Any, src: Any, size: int) -> None:
    """Copy `size` bytes from `src` to `dest`, both on the device, with the checks and errors of `memcpy_htod`."""
    _dtod("cuMemcpyDtoD", dest, src, size, _NOW)


def memcpy_dtod_async(dest: Any, src: Any, size: int, stream: Any = None) -> None:
    """Queue `memcpy_dtod(dest, src, size)` on `stream`, which is the default stream if it is None."""
    _dtod("cuMemcpyDtoDAsync", dest, src, size, stream)


def memcpy_peer(dest: Any, src: Any, size: int, dest_context: Any = None, src_context: Any = None) -> None:
    """Copy `size` bytes from `src` to `dest`, which may be in different contexts. Errors are as for `memcpy_htod`.

    `dest_context` and `src_context` are ignored: with unified addressing, the driver finds both from the addresses.
    """
    _dtod("cuMemcpy", dest, src, size, _NOW)


def memcpy_peer_async(
    dest: Any, src: Any, size: int, dest_context: Any = None, src_context: Any = None, stream: Any = None
) -> None:
    """Queue `memcpy_peer(dest, src, size, dest_context, src_context)` on `stream`, or on the default stream."""
    _dtod("cuMemcpyAsync", dest, src, size, stream)


def _fill_value(data: Any, bits: int) -> int:
    """Convert `data`, signed or unsigned, to the unsigned value of `bits` bits that the driver's memset takes."""
    try:
        number = operator.index(data)
    except TypeError:
        raise ArgumentError(f"memset writes a bit pattern, so data must be an integer, but it is {data!r}") from None
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise UsageError(f"data must fit in {bits} bits, but it is {number}")
    return number % (1 << bits)


def _fill(function: str, bits: int, dest: Any, data: int, size: int, stream: Any) -> None:
    if type(size) is not int or type(data) is not int or size >> 63 or data >> bits:
        size, data = count_of(size, "size"), _fill_value(data, bits)
    nbytes, on = size * bits >> 3, None if stream is _NOW else stream
    if address := plain_address(dest, nbytes, on):
        fill = functions[function]
        if status := (
            fill(address, data, size) if stream is _NOW else fill(address, data, size, on._stream if on else 0)
        )[0]:
            raise _failure(status, function, nbytes)
    else:
        _run(function, nbytes, stream, device_info(dest, nbytes, "dest"), data, size)


def _fill_rows(
    function: str, bits: int, dest: Any, pitch: int, data: int, width: int, height: int, stream: Any
) -> None:
    if (
        not (type(pitch) is type(width) is type(height) is type(data) is int)
        or (pitch | width | height) >> 63
        or data >> bits
    ):
        pitch, width, height = count_of(pitch, "pitch"), count_of(width, "width"), count_of(height, "height")
        data = _fill_value(data, bits)
    nbytes, on = (
        pitch * (height - 1) + (width * bits >> 3) if width and height else 0,
        None if stream is _NOW else stream,
    )
    if address := plain_address(dest, nbytes, on):
        args = (
            (address, pitch, data, width, height)
            if stream is _NOW
            else (address, pitch, data, width, height, on._stream if on else 0)
        )
        if status := functions[function](*args)[0]:
            raise _failure(status, function, nbytes)
    else:
        _run(function, nbytes, stream, device_info(dest, nbytes, "dest"), pitch, data, width, height)


def memset_d8(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 8 bits, in the device memory `dest`, to the integer `data`.

    Raises `LogicError` if that would overrun `dest`, and `UsageError` if `data` does not fit in 8 bits.
    """
    _fill("cuMemsetD8", 8, dest, data, size, _NOW)


def memset_d8_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    """Queue `memset_d8(dest, data, size)` on `stream`, which is the default stream if it is None."""
    _fill("cuMemsetD8Async", 8, dest, data, size, stream)


def memset_d2d8(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 8 bits to `data` in each of `height` rows of `dest`, which are `pitch` bytes apart.

    It raises what `memset_d8` raises.
    """
    _fill_rows("cuMemsetD2D8", 8, dest, pitch, data, width, height, _NOW)


def memset_d2d8_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    """Queue `memset_d2d8(dest, pitch, data, width, height)` on `stream`, or on the default stream if it is None."""
    _fill_rows("cuMemsetD2D8Async", 8, dest, pitch, data, width, height, stream)


def memset_d16(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 16 bits, in the device memory `dest`, to the integer `data`.

    Raises `LogicError` if that would overrun `dest`, and `UsageError` if `data` does not fit in 16 bits.
    """
    _fill("cuMemsetD16", 16, dest, data, size, _NOW)


def memset_d16_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    """Queue `memset_d16(dest, data, size)` on `stream`, which is the default stream if it is None."""
    _fill("cuMemsetD16Async", 16, dest, data, size, stream)


def memset_d2d16(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 16 bits to `data` in each of `height` rows of `dest`, which are `pitch` bytes apart.

    It raises what `memset_d16` raises.
    """
    _fill_rows("cuMemsetD2D16", 16, dest, pitch, data, width, height, _NOW)


def memset_d2d16_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    """Queue `memset_d2d16(dest, pitch, data, width, height)` on `stream`, or on the default stream if it is None."""
    _fill_rows("cuMemsetD2D16Async", 16, dest, pitch, data, width, height, stream)


def memset_d32(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 32 bits, in the device memory `dest`, to the integer `data`.

    Raises `LogicError` if that would overrun `dest`, and `UsageError` if `data` does not fit in 32 bits.
    """
    _fill("cuMemsetD32", 32, dest, data, size, _NOW)


def memset_d32_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    """Queue `memset_d32(dest, data, size)` on `stream`, which is the default stream if it is None."""
    _fill("cuMemsetD32Async", 32, dest, data, size, stream)


def memset_d2d32(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 32 bits to `data` in each of `height` rows of `dest`, which are `pitch` bytes apart.

    It raises what `memset_d32` raises.
    """
    _fill_rows("cuMemsetD2D32", 32, dest, pitch, data, width, height, _NOW)


def memset_d2d32_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    """Queue `memset_d2d32(dest, pitch, data, width, height)` on `stream`, or on the default stream if it is None."""
    _fill_rows("cuMemsetD2D32Async", 32, dest, pitch, data, width, height, stream)


def to_device(bf_obj: Any) -> DeviceAllocation:
    """Return a new allocation with a copy of the host array or buffer `bf_obj`, in C order.

    It raises what `mem_alloc` and `memcpy_htod` raise.
    """
    host = host_array(np.ascontiguousarray(bf_obj) if isinstance(bf_obj, np.ndarray) else bf_obj)
    allocation = mem_alloc(host.nbytes)
    memcpy_htod(allocation, host)
    return allocation


def from_device(devptr: Any, shape: Any, dtype: Any, order: Any = "C") -> np.ndarray[Any, Any]:
    """Copy device memory to a new NumPy array, and return that. It raises what `memcpy_dtoh` raises.

    Args:
        devptr: An allocation, a contiguous device array of any library, or an address.
        shape: The new array's shape.
        dtype: Its element type.
        order: "C" or "F", the order in which the elements lie on the device.
    """
    array: np.ndarray[Any, Any] = np.empty(shape, dtype, order)
    memcpy_dtoh(array, devptr)
    return array


def from_device_like(devptr: Any, other_ary: Any) -> np.ndarray[Any, Any]:
    """Return `from_device` of `devptr`, with the shape, the dtype and the order of the array `other_ary`."""
    return from_device(devptr, other_ary.shape, other_ary.dtype, order_of(other_ary))
