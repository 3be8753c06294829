"""Finds the memory that an array belongs to, which for a view is more than its own elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitcache.runtime.cuda.device import Resource
from jitcache.runtime.interop.pointers import mappable_range
from jitcache.runtime.interop.readers import array_kind, info_of

#: CuPy's pool rounds each size up to a multiple of this.
_CUPY_ROUNDING = 512


def storage_of(array: Any) -> tuple[int, int] | None:
    """The address and the size of the memory that an array's library allocated for it, if the library tells."""
    kind = array_kind(array.__class__)
    if kind == "torch":  # Storage that cannot be resized may be a part of another library's array.
        storage = array.untyped_storage()
        return (storage.data_ptr(), storage.nbytes()) if storage.resizable() else None
    if kind == "cupy":
        memory, whole = array.data.mem, array if array.base is None else array.base
        if type(memory).__name__ in ("UnownedMemory", "DLPackMemory"):
            return None
        is_rounded = whole.data.ptr == memory.ptr and whole.flags.forc and memory.size - whole.nbytes < _CUPY_ROUNDING
        return memory.ptr, whole.nbytes if is_rounded else memory.size
    if kind == "gpuarray":
        memory = array._memory if hasattr(array, "_memory") else array.gpudata
        return storage_of(memory if isinstance(memory, Resource) or array.base is None else array.base)
    if kind == "numpy" and isinstance(array.base, np.ndarray):
        return storage_of(array.base)
    owner = array.base if kind == "numpy" else array
    is_whole = kind == "jax" or (kind in ("numpy", "allocation") and (owner is None or isinstance(owner, Resource)))
    info = info_of(array) if is_whole else None
    return (info.pointer, info.nbytes) if info and info.nbytes is not None else None


def room_around(array: Any, address: int) -> tuple[int, int] | None:
    """The bytes of an array's memory before and from its first element, which is at `address`. None if not known.

    Where its library does not tell, the memory is the driver's allocation, which may be a whole pool.
    """
    if not address:  # An empty view may have no address, whatever its storage.
        return 0, 0
    start, size = storage_of(array) or mappable_range(address)
    return (address - start, start + size - address) if start <= address <= start + size and start else None
