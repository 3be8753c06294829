"""PyCUDA's `gpuarray`, as storage. For arithmetic, `cupy.asarray(a)` shares an array's memory."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitcache.arrays.gpuarray import GPUArray
from jitcache.core.unsupported import USE_CUPY, left_out
from jitcache.driver import mem_alloc
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.elements import VECTORS
from jitcache.runtime.interop.views import context_for

__all__ = [
    "GPUArray",
    "empty",
    "empty_like",
    "ones",
    "ones_like",
    "reshape",
    "to_gpu",
    "to_gpu_async",
    "transpose",
    "vec",
    "zeros",
    "zeros_like",
]

Allocator = Callable[[int], Any]

empty = GPUArray
reshape = GPUArray.reshape
transpose = GPUArray.transpose


def _maker(dtype: np.dtype[Any]) -> Callable[..., np.ndarray[Any, Any]]:
    def make(*values: Any, **named: Any) -> np.ndarray[Any, Any]:
        fields = dtype.names or ()
        if len(values) > len(fields) or set(named) != set(fields[len(values) :]):
            raise ArgumentError(f"this vector needs exactly {', '.join(fields)}")
        return np.array((*values, *(named[field] for field in fields[len(values) :])), dtype)

    return make


#: CUDA's vector types: `vec.float4` is a dtype, and `vec.make_float4(x, y, z, w)` makes a value.
vec = SimpleNamespace()
for _name, (_scalar, _lanes) in VECTORS.items():
    setattr(vec, _name, np.dtype([(field, _scalar) for field in "xyzw"[:_lanes]]))
    setattr(vec, f"make_{_name}", _maker(getattr(vec, _name)))


def _like(other: Any, dtype: Any, order: str, allocator: Allocator | None = None) -> GPUArray:
    if not hasattr(other, "flags"):
        raise ArgumentError(f"this needs a NumPy array or a GPUArray, but it got {type(other).__name__}")
    if order in ("K", "A"):
        order = "F" if other.flags.f_contiguous and not other.flags.c_contiguous else "C"
    context_for([other])
    allocator = allocator or getattr(other, "allocator", mem_alloc)
    return GPUArray(other.shape, other.dtype if dtype is None else dtype, allocator, order=order)


def to_gpu(ary: Any, allocator: Allocator = mem_alloc) -> GPUArray:
    """A copy of a NumPy array on the device."""
    array = _like(ary, None, "K", allocator)
    array.set(ary)
    return array


def to_gpu_async(ary: Any, allocator: Allocator = mem_alloc, stream: Any = None) -> GPUArray:
    array = _like(ary, None, "K", allocator)
    array.set_async(ary, stream)
    return array


def zeros(shape: Any, dtype: Any = np.float64, allocator: Allocator = mem_alloc, order: str = "C") -> GPUArray:
    return GPUArray(shape, dtype, allocator, order=order).fill(0)


def ones(shape: Any, dtype: Any = np.float64, allocator: Allocator = mem_alloc, order: str = "C") -> GPUArray:
    return GPUArray(shape, dtype, allocator, order=order).fill(1)


def empty_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    return _like(other_ary, dtype, order)


def zeros_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    return _like(other_ary, dtype, order).fill(0)


def ones_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    return _like(other_ary, dtype, order).fill(1)


__getattr__ = left_out(
    __name__,
    {
        "all any arange concatenate dot if_positive logical_and logical_not logical_or max maximum min minimum "
        "multi_put multi_take multi_take_put stack subset_dot subset_max subset_min subset_sum sum take where": (
            f"A GPUArray only stores data. To compute, {USE_CUPY}"
        )
    },
)
