"""Raw addresses: reading them from Python values, and asking the driver what memory they point to."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from jitcache.errors import UnsupportedError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.attributes import device_count
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.status import Status
from jitcache.runtime.interop.errors import ArgumentMismatch

# Values of `CUmemorytype`.
_MEMORYTYPE_HOST, _MEMORYTYPE_DEVICE = 1, 2

_device_count = functools.cache(device_count)


class PointerHolderBase:
    """A base for objects that stand for device memory. A subclass defines `get_pointer`.

    Kernels and copies then take its instances as untyped memory, and `int()` gives their address.
    """

    def get_pointer(self) -> int:
        """Return the device address. Raises `NotImplementedError` unless a subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} must define get_pointer()")

    def __index__(self) -> int:
        return int(self.get_pointer())

    def __int__(self) -> int:
        return self.__index__()

    def as_buffer(self, size: int, offset: int = 0) -> NoReturn:
        """Raise `UnsupportedError` for any `size` and `offset`, since the host cannot read device memory."""
        raise UnsupportedError(
            "as_buffer is not provided, since the host cannot read device memory. Use from_device() for a copy, "
            "managed_empty() for memory that both can read, or int(allocation) for the address."
        )


def address_in(value: Any) -> int | None:
    """The address in a raw pointer: None, an int, a 64-bit NumPy integer, a `c_void_p` or a `CUdeviceptr`.

    Returns None for any other value, and raises `ArgumentMismatch` for an int that does not fit in 64 bits.
    """
    if value is None:
        return 0
    if isinstance(value, np.ndarray) and value.shape == () and value.dtype in (np.intp, np.uintp):
        current_context()
        if device_pointer(value.ctypes.data) is not None:  # In pinned or managed memory, it counts as an array.
            return None
        value = value[()]
    if isinstance(value, np.integer):
        return int(value) % (1 << 64) if value.dtype.kind in "iu" and value.itemsize == 8 else None
    if isinstance(value, int) and not isinstance(value, bool):
        if not 0 <= value < 1 << 64:
            raise ArgumentMismatch("an address from 0 to 2**64 - 1")
        return value
    if isinstance(value, ctypes.c_void_p):
        return value.value or 0
    return int(value) if type(value).__name__ == "CUdeviceptr" else None


@functools.cache
def _attribute_list(names: tuple[str, ...]) -> list[Any]:
    return [getattr(api.bindings().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]


def _pointer_attributes(address: int, names: tuple[str, ...]) -> list[Any]:
    """Read attributes of any address. Each is 0 if the address does not have it.

    This uses `cuPointerGetAttributes`, because `cuPointerGetAttribute` fails for ordinary host memory.
    """
    status, values = api.attempt("cuPointerGetAttributes", len(names), _attribute_list(names), address)
    # INVALID_CONTEXT is the answer for memory of a context that the current one cannot see.
    if status and status not in (Status.INVALID_VALUE, Status.INVALID_CONTEXT):
        raise api.error(status, "cuPointerGetAttributes")
    return [0] * len(names) if status else values


def memory_at(address: int) -> Sequence[int]:
    """The address at which kernels of the current context see this memory, and its `CUmemorytype`. Either may be 0."""
    found = api.quick_memory_at(address)
    return found or [int(value) for value in _pointer_attributes(address, ("DEVICE_POINTER", "MEMORY_TYPE"))]


def device_pointer(address: int, allow_pageable: bool = False) -> int | None:
    """The address at which kernels of the current context see this memory, or None if they cannot reach it.

    With ATS or HMM, kernels reach ordinary host memory too, but its owner would not wait for them. The driver gives
    such memory no type, and it counts only with `allow_pageable`.
    """
    seen, memory_type = memory_at(address)
    return (seen or None) if allow_pageable or memory_type else None


def mappable_range(address: int) -> tuple[int, int]:
    """The start and the size of the allocation or the reserved range that holds an address. Both may be 0."""
    start, size = _pointer_attributes(address, ("RANGE_START_ADDR", "RANGE_SIZE"))
    return int(start), int(size)


def is_pinned(address: int) -> bool:
    """Whether this is host memory that the device reads and writes in place."""
    return memory_at(address)[1] == _MEMORYTYPE_HOST


def pointer_device(address: int) -> int | None:
    """The ordinal of the GPU that holds this memory. None for host or managed memory, or if there is only one GPU."""
    if _device_count() == 1:
        return None
    memory_type, is_managed, ordinal = _pointer_attributes(address, ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL"))
    return int(ordinal) if memory_type == _MEMORYTYPE_DEVICE and not is_managed else None
