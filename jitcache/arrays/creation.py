"""The functions that create a `GPUArray`, named after NumPy's and PyCUDA's."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jitcache.arrays.base import Allocator, DType, as_array, key_of, new_array, new_result, shapes_error
from jitcache.arrays.dtypes import dtype_to_ctype
from jitcache.arrays.fills import fill
from jitcache.arrays.formulas import common_dtype, real_dtype
from jitcache.arrays.gpuarray import GPUArray
from jitcache.arrays.kernels.elementwise import elementwise_source
from jitcache.arrays.kernels.operation import assign, computed_as, converted, copy_into
from jitcache.arrays.kernels.source import BuildSettings, build_module
from jitcache.arrays.views import indexed, packed
from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.device_data import splay
from jitcache.runtime.interop.layout import Layout, new_layout, remembered, require_constants
from jitcache.runtime.interop.strides import order_of
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.copies import memcpy_dtod_async
from jitcache.runtime.memory.default_pool import default_pool
from jitcache.runtime.memory.memsets import memset_d32_async

if TYPE_CHECKING:
    from jitcache.modules.function import Function


def _layout_like(other: Any, dtype: Any, order: str) -> Layout:
    if isinstance(other, GPUArray):
        return packed(
            other._layout, None if dtype is None else np.dtype(dtype), other._layout.order if order == "A" else order
        )
    if not hasattr(other, "flags"):
        raise ArgumentError(f"this needs a NumPy array or a GPUArray, but it got {type(other).__name__}")
    return new_layout(
        other.shape, other.dtype if dtype is None else dtype, order_of(other) if order in ("K", "A") else order
    )


def _like(
    other: Any, dtype: Any, order: str, allocator: Allocator | None = None, stream: Any = None, is_written: bool = True
) -> GPUArray:
    """`new_result`, for an array like another. A thread with no context uses the other's GPU."""
    allocator = allocator or getattr(other, "allocator", None)
    array: GPUArray = new_result(
        _layout_like(other, dtype, order), allocator, default_pool((other,)), stream, is_written
    )
    return array


def _zeroed(array: GPUArray) -> GPUArray:
    nbytes = array._layout.nbytes
    if nbytes % 4 or array.allocator is not mem_alloc:
        fill(array, bytes(array.itemsize), None)
    else:
        memset_d32_async(array, 0, nbytes >> 2)
    return array


def to_gpu(ary: Any, allocator: Allocator = mem_alloc) -> GPUArray:
    """Return a copy of the NumPy array `ary` on the device, in memory from `allocator(nbytes)`.

    Fortran order is kept, and any other order becomes C order. Raises `ArgumentError` if `ary` is not an array, and
    `MemoryError` if the device is full.
    """
    array = _like(ary, None, "K", allocator)
    array.set(ary)
    return array


def to_gpu_async(ary: Any, allocator: Allocator = mem_alloc, stream: Any = None) -> GPUArray:
    """Like `to_gpu(ary, allocator)`, but the copy is queued on `stream`, which becomes the array's `stream`."""
    array = _like(ary, None, "K", allocator, stream)
    array.set(ary, True, stream)
    return array


def zeros(shape: Any, dtype: Any = np.float64, allocator: Allocator = mem_alloc, order: str = "C") -> GPUArray:
    """Return `GPUArray(shape, dtype, allocator, order=order)`, filled with zeros. It raises what that raises."""
    return _zeroed(new_array(shape, dtype, allocator, order))


def ones(shape: Any, dtype: Any = np.float64, allocator: Allocator = mem_alloc, order: str = "C") -> GPUArray:
    """Return `GPUArray(shape, dtype, allocator, order=order)`, filled with ones. It raises what that raises."""
    array: GPUArray = new_array(shape, dtype, allocator, order)
    return array.fill(1)


def empty_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    """Return an uninitialised `GPUArray` with the shape of another array.

    Args:
        other_ary: A NumPy array or a `GPUArray`. The latter's allocator is used too.
        dtype: The element type. The default is the other array's.
        order: "C" or "F", "K" for the order of the other array's strides, or "A" for its own of the two.

    Raises:
        ArgumentError: `other_ary` is not an array.
        MemoryError: The device has too little free memory.
    """
    return _like(other_ary, dtype, order, is_written=False)


def zeros_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    """Return `empty_like(other_ary, dtype, order)`, filled with zeros."""
    return _zeroed(_like(other_ary, dtype, order))


def ones_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    """Return `empty_like(other_ary, dtype, order)`, filled with ones."""
    return _like(other_ary, dtype, order).fill(1)


@functools.cache
def _arange_kernel(dtype: DType, device: int) -> Function:
    """The kernel of `arange`. It is built for the current GPU, so `device` is part of the cache's key."""
    used = computed_as(dtype) if dtype.kind in "fc" else np.dtype(np.uint64)  # Integers wrap round into their dtype.
    ctype, index = dtype_to_ctype(used), converted("i", np.dtype(np.uint64), used)
    operation = f"out[i] = {converted(f'first + {index} * step', used, dtype)}"
    name, parameters = "gpuarray_arange", f"{dtype_to_ctype(dtype)} *out, {ctype} first, {ctype} step"
    function: Function = build_module(elementwise_source(name, parameters, operation), BuildSettings()).get_function(
        name
    )
    return function


def arange(*args: Any, dtype: Any = None, stream: Any = None, **bounds: Any) -> GPUArray:
    """Return the numbers from `start` on, `step` apart, that come before `stop`.

    Args:
        *args: `stop`, or `start` and `stop`, or those and `step`. A dtype may follow them.
        dtype: The element type. The default is the common dtype of the three numbers.
        stream: The stream to work on, or None for the default stream.
        **bounds: Any of `start`, `stop` and `step`. The defaults are 0 for `start`, and 1 for `step`.

    Raises:
        UsageError: `stop` is missing, a number is given twice, or the step is 0 in the dtype.
    """
    try:
        layout, first, step = _arange(dtype, *args, **bounds)
    except TypeError:  # A number may be no constant.
        args, bounds = tuple(map(_constant, args)), {name: _constant(each) for name, each in bounds.items()}
        layout, first, step = _arange(dtype if dtype is None else np.dtype(dtype), *args, **bounds)
    pool = default_pool()
    result: GPUArray = new_result(layout, None, pool, stream)
    result._write_on(stream)
    grid, block = splay(size := layout.size)
    _arange_kernel(layout.dtype, pool.device)(
        result, first, step, size, block=block, grid=grid if size else 0, stream=stream
    )
    return result


def _constant(value: Any) -> Any:
    return value if isinstance(value, (np.dtype, type, str)) else np.asarray(value)[()]


@remembered
def _arange(dtype: Any, /, *args: Any, **bounds: Any) -> tuple[Layout, Any, Any]:
    """The layout of `arange`'s result, and its first value and its step as the kernel takes them."""
    require_constants(*args, *bounds.values())
    if args and isinstance(args[-1], (np.dtype, type, str)) and dtype is None:
        args, dtype = args[:-1], args[-1]
    names = ("stop",) if len(args) == 1 and "stop" not in bounds else ("start", "stop", "step")
    given = dict(zip(names, args, strict=False)) | bounds
    if len(given) != len(args) + len(bounds) or "stop" not in given or not given.keys() <= {"start", "stop", "step"}:
        raise UsageError("arange takes stop, and may take start and step, each once")
    start, stop, step = (
        np.asarray(each).item() for each in (given.get("start", 0), given["stop"], given.get("step", 1))
    )
    dtype = common_dtype(np.array([*given.values(), 0]).dtype if dtype is None else np.dtype(dtype))
    if dtype.kind in "biu":
        start, stop, step = int(start), int(stop), int(step)
    if not step or not math.isfinite(stop - start):
        raise UsageError(f"arange needs finite bounds, and a step that is not 0 as {dtype}")
    if all(isinstance(each, int) for each in (start, stop, step)):
        size = len(range(start, stop, step))
    else:  # As in PyCUDA, the size is computed in the dtype.
        rounded = real_dtype(computed_as(dtype)).type
        size = max(0, math.ceil((rounded(stop) - rounded(start)) / rounded(step)))
    start += 0  # As a key, -0.0 is 0.0, so it must give the same.
    first, step = (n % (1 << 64) if dtype.kind in "biu" else computed_as(dtype).type(n) for n in (start, step))
    return new_layout(size, dtype), first, step


@functools.lru_cache(maxsize=256)
def _parts(layouts: tuple[Layout, ...], axis: int, is_stacked: bool) -> tuple[Layout, list[tuple[Layout, int]]] | None:
    """The layout of joined arrays, and the layout and offset of each one's place. None if the shapes do not fit."""
    first, before = layouts[0].shape, (slice(None),) * axis
    if any(
        each.ndim != len(first)
        or (each.shape != first if is_stacked else _without(each.shape, axis) != _without(first, axis))
        for each in layouts
    ):
        return None
    ends = [0, *itertools.accumulate(1 if is_stacked else each.shape[axis] for each in layouts)]
    dtypes = {each.dtype for each in layouts}
    dtype = layouts[0].dtype if len(dtypes) == 1 else common_dtype(*dtypes)
    shape = (*first[:axis], ends[-1], *first[axis + (not is_stacked) :])
    whole = new_layout(shape, dtype, "F" if is_stacked and axis else "C")
    places = (start if is_stacked else slice(start, end) for start, end in itertools.pairwise(ends))
    return whole, [indexed(whole, (*before, place)) for place in places]


def _joined(name: str, values: Sequence[Any], axis: int, allocator: Allocator | None) -> GPUArray:
    arrays = list(map(as_array, values))
    if not arrays:
        raise UsageError(f"{name} needs at least one array")
    rank = arrays[0]._layout.ndim + (name == "stack")
    if not -rank <= axis < rank:
        raise UsageError(f"{name}: the result has {rank} axes, so there is no axis {axis}")
    if not (found := _parts(key_of(arrays), operator.index(axis) % rank, name == "stack")):
        raise shapes_error(name, arrays)
    result: GPUArray = new_result(found[0], allocator or arrays[0].allocator, default_pool(arrays))
    for array, (layout, offset) in zip(arrays, found[1], strict=True):
        part = result._view(layout, offset)
        if layout is array._layout and layout.forc:
            memcpy_dtod_async(part, array, layout.nbytes)
        elif layout.dtype == array.dtype:
            copy_into(part, array)
        else:
            assign(array, out=part)
    return result


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def concatenate(arrays: Sequence[Any], axis: int = 0, allocator: Allocator | None = None) -> GPUArray:
    """Return `arrays` joined along an existing `axis`, in C order and in their common dtype.

    The memory comes from `allocator`, or from that of the first array. Raises `UsageError` if the other axes differ.
    """
    return _joined("concatenate", arrays, axis, allocator)


def stack(arrays: Sequence[Any], axis: int = 0, allocator: Allocator | None = None) -> GPUArray:
    """Return `arrays` joined along a new `axis`: in C order if that is the first, and otherwise in Fortran order.

    The memory comes from `allocator`, or from that of the first array. Raises `UsageError` if the shapes differ.
    """
    return _joined("stack", arrays, axis, allocator)
