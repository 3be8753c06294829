"""Copies of contiguous memory. One that would run past the end of a known allocation, array or variable is refused."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitcache.core.attributes import old_names
from jitcache.runtime.cuda.api import count_of, functions, quick_context_id
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.lifetimes import is_lingering, linger
from jitcache.runtime.interop.pointers import is_pinned
from jitcache.runtime.interop.strides import order_of
from jitcache.runtime.memory import staging
from jitcache.runtime.memory.allocation import DeviceAllocation, mem_alloc, plain_address
from jitcache.runtime.memory.calls import NOW, call_ordered, call_plain, device_info, host_array, host_info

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
    "to_device",
]

_NDARRAY = np.ndarray


def _copy_host(function: str, is_upload: bool, device: Any, host: Any, stream: Any) -> None:
    """Copy all of the buffer `host`, to the device or from it."""
    if (
        type(host) is _NDARRAY
        and (nbytes := host.nbytes) < staging.LEAST_BYTES
        and host.dtype.kind in "fiubc"
        and (view := host.data).contiguous  # cuda.bindings would take an array of one integer for an address.
        and (is_upload or not view.readonly)
        and (address := plain_address(device, nbytes, None if stream is NOW else stream))
    ):
        args = (address, view, nbytes) if is_upload else (view, address, nbytes)
        if stream is NOW:
            return call_plain(function, nbytes, stream, args)
        if stream is None or not functions["cuStreamIsCapturing"](stream._stream)[1]:
            call_plain(function, nbytes, stream, args)
            owner = host if host.base is None else host.base
            key = quick_context_id() or current_context().id, stream, id(owner)
            # The driver has already finished with any pageable memory.
            if not is_lingering(key) and is_pinned(host.ctypes.data):
                linger(current_context(), key, owner)
            return
    array = host_array(host, writable=not is_upload)
    sides = device_info(device, array.nbytes, "dest" if is_upload else "src", host), host_info(array)
    call_ordered(function, array.nbytes, stream, *sides[:: 1 if is_upload else -1], array.nbytes)


def _dtod(function: str, dest: Any, src: Any, size: int, stream: Any) -> None:
    if type(size) is not int or size >> 63:
        size = count_of(size, "size")
    on = None if stream is NOW else stream
    if (target := plain_address(dest, size, on)) and (source := plain_address(src, size, on)):
        call_plain(function, size, stream, (target, source, size))
    else:
        sides = device_info(dest, size, "dest", src), device_info(src, size, "src", dest)
        call_ordered(function, size, stream, *sides, size)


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
    _copy_host("cuMemcpyHtoD", True, dest, src, NOW)


def memcpy_htod_async(dest: Any, src: Any, stream: Any = None) -> None:
    """Queue a copy of the host buffer `src` to `dest` on `stream`, with the checks and errors of `memcpy_htod`.

    `stream` is a stream of any library, a handle, or None for the default stream. The copy can overlap with the host
    only if `src` is pinned, and `src` is then kept alive until the copy ends.
    """
    _copy_host("cuMemcpyHtoDAsync", True, dest, src, stream)


def memcpy_dtoh(dest: Any, src: Any) -> None:
    """Fill the whole host buffer `dest` from the device memory `src`, with the checks and errors of `memcpy_htod`."""
    _copy_host("cuMemcpyDtoH", False, src, dest, NOW)


def memcpy_dtoh_async(dest: Any, src: Any, stream: Any = None) -> None:
    """Queue `memcpy_dtoh(dest, src)` on `stream`. Synchronize that stream before reading a pinned `dest`."""
    _copy_host("cuMemcpyDtoHAsync", False, src, dest, stream)


def memcpy_dtod(dest: Any, src: Any, size: int) -> None:
    """Copy `size` bytes from `src` to `dest`, both on the device, with the checks and errors of `memcpy_htod`."""
    _dtod("cuMemcpyDtoD", dest, src, size, NOW)


def memcpy_dtod_async(dest: Any, src: Any, size: int, stream: Any = None) -> None:
    """Queue `memcpy_dtod(dest, src, size)` on `stream`, which is the default stream if it is None."""
    _dtod("cuMemcpyDtoDAsync", dest, src, size, stream)


def memcpy_peer(dest: Any, src: Any, size: int, dest_context: Any = None, src_context: Any = None) -> None:
    """Copy `size` bytes from `src` to `dest`, which may be in different contexts. Errors are as for `memcpy_htod`.

    `dest_context` and `src_context` are ignored: with unified addressing, the driver finds both from the addresses.
    """
    _dtod("cuMemcpy", dest, src, size, NOW)


def memcpy_peer_async(
    dest: Any, src: Any, size: int, dest_context: Any = None, src_context: Any = None, stream: Any = None
) -> None:
    """Queue `memcpy_peer(dest, src, size, dest_context, src_context)` on `stream`, or on the default stream."""
    _dtod("cuMemcpyAsync", dest, src, size, stream)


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


__getattr__ = old_names(
    __name__,
    "memset_d2d8 memset_d2d8_async memset_d2d16 memset_d2d16_async memset_d2d32 memset_d2d32_async "
    "memset_d8 memset_d8_async memset_d16 memset_d16_async memset_d32 memset_d32_async",
)
