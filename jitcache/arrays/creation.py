"""The functions that create a `GPUArray`, named after NumPy's and PyCUDA's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitcache.arrays.gpuarray import GPUArray
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.layout import order_of
from jitcache.runtime.interop.views import context_for
from jitcache.runtime.memory.allocation import mem_alloc

Allocator = Callable[[int], Any]


def _like(other: Any, dtype: Any, order: str, allocator: Allocator | None = None) -> GPUArray:
    if not hasattr(other, "flags"):
        raise ArgumentError(f"this needs a NumPy array or a GPUArray, but it got {type(other).__name__}")
    if order in ("K", "A"):
        order = order_of(other)
    context_for([other])  # A thread with no context allocates on the other array's GPU.
    allocator = allocator or getattr(other, "allocator", mem_alloc)
    return GPUArray(other.shape, other.dtype if dtype is None else dtype, allocator, order=order)


def to_gpu(ary: Any, allocator: Allocator = mem_alloc) -> GPUArray:
    """Return a copy of the NumPy array `ary` on the device, in memory from `allocator(nbytes)`.

    Fortran order is kept, and any other layout becomes C order. Raises `ArgumentError` if `ary` is not an array, and
    `MemoryError` if the device is full.
    """
    array = _like(ary, None, "K", allocator)
    array.set(ary)
    return array


def to_gpu_async(ary: Any, allocator: Allocator = mem_alloc, stream: Any = None) -> GPUArray:
    """Like `to_gpu(ary, allocator)`, but the copy is queued on `stream`, which becomes the array's `stream`."""
    array = _like(ary, None, "K", allocator)
    array.set_async(ary, stream)
    return array


def zeros(shape: Any, dtype: Any = np.float64, allocator: Allocator = mem_alloc, order: str = "C") -> GPUArray:
    """Return `GPUArray(shape, dtype, allocator, order=order)`, filled with zeros. It raises what that raises."""
    return GPUArray(shape, dtype, allocator, order=order).fill(0)


def ones(shape: Any, dtype: Any = np.float64, allocator: Allocator = mem_alloc, order: str = "C") -> GPUArray:
    """Return `GPUArray(shape, dtype, allocator, order=order)`, filled with ones. It raises what that raises."""
    return GPUArray(shape, dtype, allocator, order=order).fill(1)


def empty_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    """Return an uninitialised `GPUArray` with the shape of another array.

    Args:
        other_ary: A NumPy array or a `GPUArray`. The latter's allocator is used too.
        dtype: The element type. The default is the other array's.
        order: "C" or "F", or "K" or "A" for the other array's order.

    Raises:
        ArgumentError: `other_ary` is not an array.
        MemoryError: The device has too little free memory.
    """
    return _like(other_ary, dtype, order)


def zeros_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    """Return `empty_like(other_ary, dtype, order)`, filled with zeros."""
    return _like(other_ary, dtype, order).fill(0)


def ones_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    """Return `empty_like(other_ary, dtype, order)`, filled with ones."""
    return _like(other_ary, dtype, order).fill(1)
