"""NumPy arrays in special memory: pinned, aligned, registered and managed. Each array's `base` owns its memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from jitcache.errors import LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.device import Resource, current_context
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.interop.layout import new_layout
from jitcache.runtime.interop.strides import order_of
from jitcache.runtime.memory.allocation import allocate, track
from jitcache.runtime.memory.calls import host_array

__all__ = [
    "AlignedHostAllocation",
    "HostAllocation",
    "HostPointer",
    "ManagedAllocation",
    "PagelockedHostAllocation",
    "RegisteredHostMemory",
    "aligned_empty",
    "aligned_empty_like",
    "aligned_zeros",
    "aligned_zeros_like",
    "managed_empty",
    "managed_empty_like",
    "managed_zeros",
    "managed_zeros_like",
    "pagelocked_empty",
    "pagelocked_empty_like",
    "pagelocked_zeros",
    "pagelocked_zeros_like",
    "register_host_memory",
]

Array = np.ndarray[Any, Any]

_MEM_ATTACH_GLOBAL = 1


class HostPointer:
    """Host memory that serves as the `base` of a NumPy array.

    Args:
        address: The start of the memory.
        base: Any object to keep alive along with it, such as the memory's owner.
    """

    def __init__(self, address: int, base: object = None) -> None:
        self.address = address
        self.base = base

    def as_array(self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...], readonly: bool) -> Array:
        """Return an array over this memory, with that `shape`, `dtype`, `strides` in bytes and `readonly` flag.

        The array keeps this object alive. Nothing checks that the memory is large enough.
        """
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, readonly),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{dtype.itemsize}",
            "descr": dtype,  # Unlike a typestr, this can be any dtype.
        }
        return np.asarray(self)

    def get_device_pointer(self) -> int:
        """Return the address at which kernels see this memory. Raises `LogicError` if it is not pinned."""
        current_context()
        return int(api.call("cuMemHostGetDevicePointer", self.address, 0))


class _DriverHostMemory(HostPointer, Resource):
    """Host memory that the driver allocated or pinned, and that is released when this object is garbage collected."""

    def __init__(self, address: int, release: str, base: object = None) -> None:
        self.address, self.base = address, base
        self._own(address, release)
        track(self)

    def free(self) -> None:
        """Release the memory now. Arrays over it must not be used afterwards. A second call raises `LogicError`."""
        if not self._owned:
            raise LogicError("this memory has been released already")
        self._release_unless_captured()


class PagelockedHostAllocation(_DriverHostMemory):
    """Pinned memory, which is the `base` of an array from `pagelocked_empty`.

    Args:
        address: The start of the memory, which this object takes ownership of.
        release: The name of the driver function that releases it.
        base: Any object to keep alive along with it.
    """

    def get_flags(self) -> int:
        """Return the `host_alloc_flags` that the memory was allocated with, as an int."""
        return int(api.call("cuMemHostGetFlags", self.address))


HostAllocation = PagelockedHostAllocation


class RegisteredHostMemory(_DriverHostMemory):
    """Ordinary memory that has been pinned, which is the `base` of an array from `register_host_memory`.

    Args:
        address: The start of the memory, which this object takes ownership of.
        release: The name of the driver function that releases it.
        base: Any object to keep alive along with it.
    """

    def unregister(self) -> None:
        """Unpin the memory now. A second call raises `LogicError`."""
        self.free()


class ManagedAllocation(_DriverHostMemory):
    """Managed memory, which is the `base` of an array from `managed_empty`. `int()` gives its address.

    Args:
        address: The start of the memory, which this object takes ownership of.
        release: The name of the driver function that releases it.
        base: Any object to keep alive along with it.
    """

    def get_device_pointer(self) -> int:
        """Return the address, which is the same on the host and on the device."""
        return self.address

    __int__ = __index__ = get_device_pointer

    def attach(self, mem_flags: int, stream: Any = None) -> None:
        """Queue on `stream` a change of which streams may use this memory. `mem_flags` is a `mem_attach_flags`.

        Raises `LogicError` if the driver refuses that combination.
        """
        api.call("cuStreamAttachMemAsync", handle_of(stream), self.address, 0, int(mem_flags))


class AlignedHostAllocation(HostPointer):
    """The `base` of an array from `aligned_empty`: an aligned `address` inside the larger NumPy array `base`."""

    def free(self) -> None:
        """Do nothing. The memory is NumPy's, and is freed with the last array over it."""


def _zeroed(array: Array) -> Array:
    array[...] = 0 if array.dtype.kind in "biufc" else np.zeros((), array.dtype)
    return array


def _allocate(function: str, nbytes: int, flags: int) -> int:
    return int(allocate(function, nbytes, nbytes or 1, int(flags)))


def pagelocked_empty(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    """Return a new, uninitialised NumPy array in pinned memory, which kernels and asynchronous copies can use.

    Args:
        shape: An int or a sequence of ints.
        dtype: The element type, which cannot hold Python objects.
        order: "C" or "F".
        mem_flags: A combination of `host_alloc_flags`.

    Raises:
        MemoryError: The driver cannot pin that much memory.
        UsageError: The shape or the order is not valid.
    """
    layout = new_layout(shape, dtype, order)
    memory = PagelockedHostAllocation(_allocate("cuMemHostAlloc", layout.nbytes, mem_flags), "cuMemFreeHost")
    return memory.as_array(layout.shape, layout.dtype, layout.strides, False)


def pagelocked_zeros(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    """Return `pagelocked_empty(shape, dtype, order, mem_flags)`, filled with zeros."""
    return _zeroed(pagelocked_empty(shape, dtype, order, mem_flags))


def pagelocked_empty_like(array: Array, mem_flags: int = 0) -> Array:
    """Return `pagelocked_empty` with the shape, the dtype and the order of `array`, and with `mem_flags`."""
    return pagelocked_empty(array.shape, array.dtype, order_of(array), mem_flags)


def pagelocked_zeros_like(array: Array, mem_flags: int = 0) -> Array:
    """Return `pagelocked_empty_like(array, mem_flags)`, filled with zeros."""
    return _zeroed(pagelocked_empty_like(array, mem_flags))


def managed_empty(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    """Return a new, uninitialised NumPy array in managed memory, which both the host and kernels can use.

    Args:
        shape: An int or a sequence of ints.
        dtype: The element type, which cannot hold Python objects.
        order: "C" or "F".
        mem_flags: One of `mem_attach_flags`. The default is `GLOBAL`.

    Raises:
        MemoryError: The driver cannot allocate that much memory.
        UsageError: The shape or the order is not valid.
    """
    layout = new_layout(shape, dtype, order)
    memory = ManagedAllocation(
        _allocate("cuMemAllocManaged", layout.nbytes, mem_flags or _MEM_ATTACH_GLOBAL), "cuMemFree"
    )
    return memory.as_array(layout.shape, layout.dtype, layout.strides, False)


def managed_zeros(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    """Return `managed_empty(shape, dtype, order, mem_flags)`, filled with zeros."""
    return _zeroed(managed_empty(shape, dtype, order, mem_flags))


def managed_empty_like(array: Array, mem_flags: int = 0) -> Array:
    """Return `managed_empty` with the shape, the dtype and the order of `array`, and with `mem_flags`."""
    return managed_empty(array.shape, array.dtype, order_of(array), mem_flags)


def managed_zeros_like(array: Array, mem_flags: int = 0) -> Array:
    """Return `managed_empty_like(array, mem_flags)`, filled with zeros."""
    return _zeroed(managed_empty_like(array, mem_flags))


def aligned_empty(shape: Any, dtype: Any, order: str = "C", alignment: int = 4096) -> Array:
    """Return a new, uninitialised NumPy array in ordinary host memory, at an aligned address. It needs no GPU.

    Args:
        shape: An int or a sequence of ints.
        dtype: The element type, which cannot hold Python objects.
        order: "C" or "F".
        alignment: The address is a multiple of this power of two.

    Raises:
        UsageError: The shape, the order or the alignment is not valid.
    """
    layout = new_layout(shape, dtype, order)
    if count_of(alignment, "alignment").bit_count() != 1:
        raise UsageError(f"alignment must be a power of two, but it is {alignment}")
    padded = np.empty(layout.nbytes + alignment, np.uint8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(padded.data))  # This is quicker than NumPy's own way.
    memory = AlignedHostAllocation(start + -start % alignment, padded)
    return memory.as_array(layout.shape, layout.dtype, layout.strides, False)


def aligned_zeros(shape: Any, dtype: Any, order: str = "C", alignment: int = 4096) -> Array:
    """Return `aligned_empty(shape, dtype, order, alignment)`, filled with zeros."""
    return _zeroed(aligned_empty(shape, dtype, order, alignment))


def aligned_empty_like(array: Array, alignment: int = 4096) -> Array:
    """Return `aligned_empty` with the shape, the dtype and the order of `array`, and with `alignment`."""
    return aligned_empty(array.shape, array.dtype, order_of(array), alignment)


def aligned_zeros_like(array: Array, alignment: int = 4096) -> Array:
    """Return `aligned_empty_like(array, alignment)`, filled with zeros."""
    return _zeroed(aligned_empty_like(array, alignment))


def register_host_memory(ary: Array, flags: int = 0) -> Array:
    """Pin the memory of an existing array, so that kernels and asynchronous copies can use it.

    Args:
        ary: A contiguous NumPy array.
        flags: A combination of `mem_host_register_flags`.

    Returns:
        A view of the array. The memory stays pinned while this view lives, or until its `base.unregister()`.

    Raises:
        UsageError: The array is not contiguous.
        LogicError: The driver refuses, as when the memory is pinned already.
    """
    array = host_array(ary)
    current_context()
    api.call("cuMemHostRegister", array.ctypes.data, array.nbytes, int(flags))
    memory = RegisteredHostMemory(array.ctypes.data, "cuMemHostUnregister", ary)
    return memory.as_array(array.shape, array.dtype, array.strides, not array.flags.writeable)
