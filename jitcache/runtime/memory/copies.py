"""Copies and fills. One that would run past the end of a known allocation or array is refused."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import current
from jitcache.runtime.cuda.lifetimes import keep_forever, keep_until_done, release_finished
from jitcache.runtime.cuda.ordering import Ordering
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.interop.views import View, context_for, view_of
from jitcache.runtime.launch.scalars import Refusal, address_in
from jitcache.runtime.memory.allocation import DeviceAllocation, count_of, is_pinned, mem_alloc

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


def host_array(buffer: Any, *, writable: bool = False) -> np.ndarray[Any, Any]:
    """A NumPy array over the memory of a host array or buffer, which must have no gaps."""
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


def _device(memory: Any, nbytes: int, role: str) -> View:
    """Device memory that must hold `nbytes`. For a raw address, the driver checks the size."""
    context_for([memory])
    try:
        address = address_in(memory)
    except Refusal as refusal:
        raise UsageError(f"{role} must be {refusal.needs}, but it is {memory}") from None
    if address is not None:
        return View(address)
    view = view_of(memory)
    if view is None:
        raise ArgumentError(f"{role} must be device memory or its address, but it is {type(memory).__name__}")
    if not view.contiguous:
        raise UsageError(f"{role} is not contiguous")
    if view.readonly and role == "dest":
        raise UsageError("dest is read-only")
    if view.is_copy and role == "dest":
        raise UsageError("dest's library exports a copy of it, so what is written would be lost")
    if view.nbytes is not None and nbytes > view.nbytes:
        raise LogicError(f"{nbytes:,} bytes would overrun {role}, which holds {view.nbytes:,}")
    return view


def _host(array: np.ndarray[Any, Any]) -> View:
    return View(array.ctypes.data, borrowed=array)


def _run(function: str, nbytes: int, *args: int | View) -> None:
    """Call the driver, in order with each array's own stream. An `Async` function's last argument is its stream."""
    if not nbytes:
        return
    numbers = [arg.pointer if isinstance(arg, View) else arg for arg in args]
    stream = numbers[-1] if function.endswith("Async") else 0
    context, views = current(), [arg for arg in args if isinstance(arg, View)]
    theirs = [(view.stream, view.stream_device) for view in views if view.stream is not None]
    ordering = Ordering(stream, context.device.ordinal, theirs)
    ordering.before()
    status, _ = api.attempt(function, *numbers)
    if status:
        advice = f"Check that the device memory is allocated and aligned, and holds {nbytes:,} bytes."
        raise api.error(status, function, advice if status == api.INVALID_VALUE else "")
    ordering.after()
    for view in views:
        view.note_work_on(stream)
    if function.endswith("Async"):  # Ordinary host memory has been read or written by now.
        borrowed = [view.borrowed for view in views if view.borrowed is not None]
        if ordering.capturing:
            keep_forever(borrowed)
        elif any(view.borrowed is not None and (view.device is not None or is_pinned(view.pointer)) for view in views):
            release_finished(context)
            keep_until_done(context, stream, borrowed)


def _htod(function: str, dest: Any, src: Any, *stream: int) -> None:
    host = host_array(src)
    _run(function, host.nbytes, _device(dest, host.nbytes, "dest"), _host(host), host.nbytes, *stream)


def _dtoh(function: str, dest: Any, src: Any, *stream: int) -> None:
    host = host_array(dest, writable=True)
    _run(function, host.nbytes, _host(host), _device(src, host.nbytes, "src"), host.nbytes, *stream)


def _dtod(function: str, dest: Any, src: Any, size: int, *stream: int) -> None:
    size = count_of(size, "size")
    _run(function, size, _device(dest, size, "dest"), _device(src, size, "src"), size, *stream)


def memcpy_htod(dest: Any, src: Any) -> None:
    """Copy all of the host buffer `src` to the device."""
    _htod("cuMemcpyHtoD", dest, src)


def memcpy_htod_async(dest: Any, src: Any, stream: Any = None) -> None:
    _htod("cuMemcpyHtoDAsync", dest, src, handle_of(stream))


def memcpy_dtoh(dest: Any, src: Any) -> None:
    """Fill the host buffer `dest` from the device."""
    _dtoh("cuMemcpyDtoH", dest, src)


def memcpy_dtoh_async(dest: Any, src: Any, stream: Any = None) -> None:
    _dtoh("cuMemcpyDtoHAsync", dest, src, handle_of(stream))


def memcpy_dtod(dest: Any, src: Any, size: int) -> None:
    """Copy `size` bytes on the device."""
    _dtod("cuMemcpyDtoD", dest, src, size)


def memcpy_dtod_async(dest: Any, src: Any, size: int, stream: Any = None) -> None:
    _dtod("cuMemcpyDtoDAsync", dest, src, size, handle_of(stream))


def memcpy_peer(dest: Any, src: Any, size: int, dest_context: Any = None, src_context: Any = None) -> None:
    """Copy between contexts. With unified addressing, the driver finds both from the addresses."""
    _dtod("cuMemcpy", dest, src, size)


def memcpy_peer_async(
    dest: Any, src: Any, size: int, dest_context: Any = None, src_context: Any = None, stream: Any = None
) -> None:
    _dtod("cuMemcpyAsync", dest, src, size, handle_of(stream))


def _pattern(data: Any, bits: int) -> int:
    try:
        number = operator.index(data)
    except TypeError:
        raise ArgumentError(f"memset writes a bit pattern, so data must be an integer, but it is {data!r}") from None
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise UsageError(f"data must fit in {bits} bits, but it is {number}")
    return number % (1 << bits)


def _fill(bits: int, dest: Any, data: int, size: int, *stream: int) -> None:
    size = count_of(size, "size")
    nbytes = size * bits // 8
    function = f"cuMemsetD{bits}{'Async' * len(stream)}"
    _run(function, nbytes, _device(dest, nbytes, "dest"), _pattern(data, bits), size, *stream)


def _fill_rows(bits: int, dest: Any, pitch: int, data: int, width: int, height: int, *stream: int) -> None:
    pitch, width, height = count_of(pitch, "pitch"), count_of(width, "width"), count_of(height, "height")
    nbytes = pitch * (height - 1) + width * bits // 8 if width and height else 0
    function = f"cuMemsetD2D{bits}{'Async' * len(stream)}"
    _run(function, nbytes, _device(dest, nbytes, "dest"), pitch, _pattern(data, bits), width, height, *stream)


def memset_d8(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 8 bits."""
    _fill(8, dest, data, size)


def memset_d8_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    _fill(8, dest, data, size, handle_of(stream))


def memset_d2d8(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 8 bits in each of `height` rows, which are `pitch` bytes apart."""
    _fill_rows(8, dest, pitch, data, width, height)


def memset_d2d8_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    _fill_rows(8, dest, pitch, data, width, height, handle_of(stream))


def memset_d16(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 16 bits."""
    _fill(16, dest, data, size)


def memset_d16_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    _fill(16, dest, data, size, handle_of(stream))


def memset_d2d16(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 16 bits in each of `height` rows, which are `pitch` bytes apart."""
    _fill_rows(16, dest, pitch, data, width, height)


def memset_d2d16_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    _fill_rows(16, dest, pitch, data, width, height, handle_of(stream))


def memset_d32(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 32 bits."""
    _fill(32, dest, data, size)


def memset_d32_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    _fill(32, dest, data, size, handle_of(stream))


def memset_d2d32(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 32 bits in each of `height` rows, which are `pitch` bytes apart."""
    _fill_rows(32, dest, pitch, data, width, height)


def memset_d2d32_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    _fill_rows(32, dest, pitch, data, width, height, handle_of(stream))


def to_device(bf_obj: Any) -> DeviceAllocation:
    """A new allocation with a copy of a host buffer, in C order."""
    host = host_array(np.ascontiguousarray(bf_obj) if isinstance(bf_obj, np.ndarray) else bf_obj)
    allocation = mem_alloc(host.nbytes)
    memcpy_htod(allocation, host)
    return allocation


def from_device(devptr: Any, shape: Any, dtype: Any, order: Any = "C") -> np.ndarray[Any, Any]:
    """A new NumPy array with a copy of device memory."""
    array: np.ndarray[Any, Any] = np.empty(shape, dtype, order)
    memcpy_dtoh(array, devptr)
    return array


def from_device_like(devptr: Any, other_ary: Any) -> np.ndarray[Any, Any]:
    return from_device(devptr, other_ary.shape, other_ary.dtype, "F" if np.isfortran(other_ary) else "C")
