"""Device memory."""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from typing import Any, NoReturn

from jitcache.errors import ArgumentError, LogicError, UnsupportedError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import Resource, current
from jitcache.runtime.cuda.device import Device
from jitcache.runtime.cuda.lifetimes import release_finished

__all__ = [
    "DeviceAllocation",
    "PointerHolderBase",
    "count_of",
    "device_pointer",
    "is_pinned",
    "mem_alloc",
    "mem_alloc_like",
    "mem_alloc_pitch",
    "mem_get_address_range",
    "mem_get_info",
    "owns_memory",
    "pointer_device",
    "track",
]

#: A weak reference to each living allocation of ours. The compiled launch path reads its size.
allocations: set[weakref.ref[Any]] = set()
_device_count = functools.cache(Device.count)


def track(allocation: object) -> None:
    """Count an allocation in `owns_memory` for as long as it lives."""
    allocations.add(weakref.ref(allocation, allocations.discard))


def owns_memory() -> bool:
    """Whether an address could be of jitcache's or PyCUDA's memory, which is worked on in the default stream."""
    return bool(allocations) or "pycuda" in sys.modules


class PointerHolderBase:
    """A base for objects that stand for device memory. Subclasses define `get_pointer`."""

    def get_pointer(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define get_pointer()")

    def __index__(self) -> int:
        return int(self.get_pointer())

    def __int__(self) -> int:
        return self.__index__()

    def as_buffer(self, size: int, offset: int = 0) -> NoReturn:
        raise UnsupportedError(
            "as_buffer is not provided, since the host cannot read device memory. Use from_device() for a copy, "
            "managed_empty() for memory that both can read, or int(allocation) for the address."
        )


class DeviceAllocation(Resource, PointerHolderBase):
    """`nbytes` of device memory, freed with the last reference. `int()` gives its address."""

    def __init__(self, pointer: int, nbytes: int) -> None:
        self._pointer: int | None = pointer
        self.nbytes = nbytes
        self._own(pointer, "cuMemFree")
        track(self)

    def get_pointer(self) -> int:
        if self._pointer is None:
            raise LogicError("this device allocation has been freed")
        if not self.context.alive:
            raise LogicError("this device allocation was freed when its context was detached")
        return self._pointer

    __index__ = get_pointer

    def free(self) -> None:
        if self._pointer is None:
            raise LogicError("this device allocation has been freed already")
        self._pointer = None
        self._release()

    def __repr__(self) -> str:
        where = "freed" if self._pointer is None else f"at {self._pointer:#x}"
        return f"<DeviceAllocation of {self.nbytes} bytes, {where}>"


def count_of(value: Any, what: str) -> int:
    """A size or a count as an int that the driver can take."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be an integer, but it is {value!r}") from None
    if not 0 <= count < 1 << 63:
        raise UsageError(f"{what} must be from 0 to 2**63 - 1, but it is {count}")
    return count


def mem_alloc(bytes: int) -> DeviceAllocation:
    """Allocate device memory. No bytes give the null pointer."""
    nbytes = count_of(bytes, "the size")
    context = current()
    status, pointer = api.attempt("cuMemAlloc", nbytes) if nbytes else (0, 0)
    if status == api.OUT_OF_MEMORY:
        import gc

        api.attempt("cuCtxSynchronize")  # Allocations may be waiting for their kernels, or in reference cycles.
        release_finished(context)
        gc.collect()
        status, pointer = api.attempt("cuMemAlloc", nbytes)
    if status:
        advice = (
            "The device has {:,} of {:,} bytes free.".format(*mem_get_info()) if status == api.OUT_OF_MEMORY else ""
        )
        raise api.error(status, f"allocating {nbytes:,} bytes", advice)
    return DeviceAllocation(int(pointer), nbytes)


def mem_alloc_like(ary: Any) -> DeviceAllocation:
    return mem_alloc(ary.nbytes)


def mem_alloc_pitch(width: int, height: int, access_size: int) -> tuple[DeviceAllocation, int]:
    """Allocate `height` rows of `width` bytes, padded for fast access. Also returns the bytes from row to row."""
    current()
    height = count_of(height, "height")
    pointer, pitch = api.call("cuMemAllocPitch", count_of(width, "width"), height, access_size)
    return DeviceAllocation(int(pointer), pitch * height), pitch


def mem_get_info() -> tuple[int, int]:
    """The free and the total bytes of the current device."""
    current()
    free, total = api.call("cuMemGetInfo")
    return free, total


def mem_get_address_range(ptr: Any) -> tuple[int, int]:
    """The start and the size of the allocation that holds an address."""
    current()
    base, size = api.call("cuMemGetAddressRange", int(ptr))
    return int(base), size


@functools.cache
def _attribute_list(name: str) -> list[Any]:
    return [getattr(api.bindings().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")]


def _pointer_attribute(name: str, address: int) -> int:
    """An attribute of any address, or 0. Unlike the call for one attribute, this does not fail on ordinary memory."""
    status, values = api.attempt("cuPointerGetAttributes", 1, _attribute_list(name), address)
    if status not in (0, api.INVALID_VALUE, 201):  # The last is for memory of a context that this one cannot see.
        raise api.error(status, "cuPointerGetAttributes")
    return 0 if status else int(values[0])


def device_pointer(address: int) -> int | None:
    """The address at which kernels of the current context see this memory, or None if they cannot reach it."""
    return _pointer_attribute("DEVICE_POINTER", address) or None


def is_pinned(address: int) -> bool:
    """Whether this is host memory that the device reads and writes in place."""
    return _pointer_attribute("MEMORY_TYPE", address) == 1


def pointer_device(address: int) -> int | None:
    """Which of several GPUs holds this memory. None if it is the host's or managed, or if there is only one GPU."""
    if _device_count() == 1 or _pointer_attribute("MEMORY_TYPE", address) != 2:
        return None
    return None if _pointer_attribute("IS_MANAGED", address) else _pointer_attribute("DEVICE_ORDINAL", address)
