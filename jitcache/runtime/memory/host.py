"""NumPy arrays in special memory: pinned, aligned, registered and managed. Each array's `base` owns its memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import Resource, current
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.memory.allocation import count_of, track
from jitcache.runtime.memory.copies import host_array

__all__ = [
    "AlignedHostAllocation",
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

_ATTACH_GLOBAL = 1


def layout(shape: Any, dtype: Any, order: str) -> tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...]]:
    """The shape, the dtype and the strides of a new array, checked."""
    sizes = tuple(count_of(size, "a dimension") for size in (shape if np.iterable(shape) else (shape,)))
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise ArgumentError("Python objects cannot be stored in CUDA's memory; choose a numeric dtype")
    if order not in ("C", "F"):
        raise UsageError(f"order must be 'C' or 'F', but it is {order!r}")
    inner = [sizes[axis + 1 :] if order == "C" else sizes[:axis] for axis in range(len(sizes))]
    return sizes, dtype, tuple(dtype.itemsize * math.prod(max(size, 1) for size in part) for part in inner)


class HostPointer:
    """Memory at an address, as the `base` of a NumPy array."""

    def __init__(self, address: int, base: object = None) -> None:
        self.address = address
        self.base = base

    def as_array(self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...], readonly: bool) -> Array:
        """An array over this memory, which it keeps alive."""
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
        """The address at which kernels see this memory."""
        current()
        return int(api.call("cuMemHostGetDevicePointer", self.address, 0))


class _Owned(HostPointer, Resource):
    def __init__(self, address: int, release: str, base: object = None) -> None:
        super().__init__(address, base)
        self._own(address, release)
        track(self)

    def free(self) -> None:
        """Give the memory back now. Arrays over it must not be used afterwards."""
        if not self._release.alive:
            raise LogicError("this memory has been released already")
        self._release()


class PagelockedHostAllocation(_Owned):
    def get_flags(self) -> int:
        return int(api.call("cuMemHostGetFlags", self.address))


class RegisteredHostMemory(_Owned):
    def unregister(self) -> None:
        self.free()


class ManagedAllocation(_Owned):
    def get_device_pointer(self) -> int:
        return self.address

    __int__ = __index__ = get_device_pointer

    def attach(self, mem_flags: int, stream: Any = None) -> None:
        api.call("cuStreamAttachMemAsync", handle_of(stream), self.address, 0, int(mem_flags))


class AlignedHostAllocation(HostPointer):
    def free(self) -> None:
        """Does nothing: this is NumPy's memory, and goes with the last array over it."""


def _order_of(array: Array) -> str:
    return "F" if np.isfortran(array) else "C"


def _zeroed(array: Array) -> Array:
    array[...] = np.zeros((), array.dtype)
    return array


def _allocate(function: str, shape: tuple[int, ...], dtype: np.dtype[Any], flags: int) -> int:
    current()
    return int(api.call(function, max(1, math.prod(shape) * dtype.itemsize), int(flags)))


def pagelocked_empty(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    """An array in pinned memory, which kernels and asynchronous copies can use. `mem_flags`: `host_alloc_flags`."""
    shape, dtype, strides = layout(shape, dtype, order)
    memory = PagelockedHostAllocation(_allocate("cuMemHostAlloc", shape, dtype, mem_flags), "cuMemFreeHost")
    return memory.as_array(shape, dtype, strides, False)


def pagelocked_zeros(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    return _zeroed(pagelocked_empty(shape, dtype, order, mem_flags))


def pagelocked_empty_like(array: Array, mem_flags: int = 0) -> Array:
    return pagelocked_empty(array.shape, array.dtype, _order_of(array), mem_flags)


def pagelocked_zeros_like(array: Array, mem_flags: int = 0) -> Array:
    return _zeroed(pagelocked_empty_like(array, mem_flags))


def managed_empty(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    """An array that moves between host and device by itself. `mem_flags`: `mem_attach_flags`, by default GLOBAL."""
    shape, dtype, strides = layout(shape, dtype, order)
    memory = ManagedAllocation(_allocate("cuMemAllocManaged", shape, dtype, mem_flags or _ATTACH_GLOBAL), "cuMemFree")
    return memory.as_array(shape, dtype, strides, False)


def managed_zeros(shape: Any, dtype: Any, order: str = "C", mem_flags: int = 0) -> Array:
    return _zeroed(managed_empty(shape, dtype, order, mem_flags))


def managed_empty_like(array: Array, mem_flags: int = 0) -> Array:
    return managed_empty(array.shape, array.dtype, _order_of(array), mem_flags)


def managed_zeros_like(array: Array, mem_flags: int = 0) -> Array:
    return _zeroed(managed_empty_like(array, mem_flags))


def aligned_empty(shape: Any, dtype: Any, order: str = "C", alignment: int = 4096) -> Array:
    """An ordinary host array that starts at a multiple of `alignment`."""
    shape, dtype, strides = layout(shape, dtype, order)
    if count_of(alignment, "alignment").bit_count() != 1:
        raise UsageError(f"alignment must be a power of two, but it is {alignment}")
    room = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    memory = AlignedHostAllocation(room.ctypes.data + -room.ctypes.data % alignment, room)
    return memory.as_array(shape, dtype, strides, False)


def aligned_zeros(shape: Any, dtype: Any, order: str = "C", alignment: int = 4096) -> Array:
    return _zeroed(aligned_empty(shape, dtype, order, alignment))


def aligned_empty_like(array: Array, alignment: int = 4096) -> Array:
    return aligned_empty(array.shape, array.dtype, _order_of(array), alignment)


def aligned_zeros_like(array: Array, alignment: int = 4096) -> Array:
    return _zeroed(aligned_empty_like(array, alignment))


def register_host_memory(ary: Array, flags: int = 0) -> Array:
    """Pin an existing array. It stays pinned while the returned view of it lives."""
    array = host_array(ary)
    current()
    api.call("cuMemHostRegister", array.ctypes.data, array.nbytes, int(flags))
    memory = RegisteredHostMemory(array.ctypes.data, "cuMemHostUnregister", ary)
    return memory.as_array(array.shape, array.dtype, array.strides, not array.flags.writeable)
