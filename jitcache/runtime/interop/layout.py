"""`Layout`: an array's shape, dtype and strides.

Arrays that are alike share one `Layout`, which is compared by identity. That makes an array cheap to create, and makes
a layout a quick key for whatever an operation has worked out for it.

Equal dtypes can differ in their metadata, and their fields can be renamed. So a key with a dtype has its `id()` too.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jitcache.errors import ArgumentError
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.interop.strides import check_order, contiguous_strides, is_c_contiguous

DType = np.dtype[Any]

#: How many answers each function of layouts remembers, and how many plans each operation does.
REMEMBERED = 2048
remembered = functools.lru_cache(REMEMBERED, typed=True)


class Flags(NamedTuple):
    """A `GPUArray`'s `flags`: whether it is `c_contiguous`, `f_contiguous`, or either (`forc`)."""

    c_contiguous: bool
    f_contiguous: bool
    forc: bool


_FLAGS = {(c, f): Flags(c, f, c or f) for c in (False, True) for f in (False, True)}


class Layout:
    """All that describes an array but its memory. Get one from `layout_of`, and never change it."""

    __slots__ = (
        "dtype",
        "end",
        "flags",
        "forc",
        "itemsize",
        "nbytes",
        "ndim",
        "order",
        "shape",
        "size",
        "start",
        "strides",
    )

    def __init__(self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> None:
        self.shape, self.dtype, self.strides, self.ndim = shape, dtype, strides, len(shape)
        self.size, self.itemsize = size, itemsize = math.prod(shape), dtype.itemsize
        self.nbytes = size * itemsize
        is_c = is_c_contiguous(shape, strides, itemsize)
        is_f = is_c if len(shape) < 2 else is_c_contiguous(shape[::-1], strides[::-1], itemsize)
        self.flags, self.forc = _FLAGS[is_c, is_f], is_c or is_f
        #: The order for a copy: "F" if it is contiguous in Fortran order only, and otherwise "C".
        self.order: Any = "F" if is_f and not is_c else "C"
        #: The offsets from the first element of the lowest byte, and of the byte after the highest.
        self.start, self.end = 0, self.nbytes
        if not self.forc:
            ends = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
            self.start, self.end = sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + itemsize


def layout_of(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> Layout:
    """The `Layout` with this shape, dtype and strides."""
    return _layout_of(shape, dtype, strides, id(dtype))


@functools.lru_cache(4 * REMEMBERED)
def _layout_of(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], _: int) -> Layout:
    return Layout(shape, dtype, strides)


def require_constants(*values: object) -> None:
    """Raise `TypeError` if a value could change, as a torch scalar can. That keeps a call out of a cache."""
    if not all(value is None or isinstance(value, (int, float, str, type, np.generic, np.dtype)) for value in values):
        raise TypeError(f"these must be numbers: {values}")


def new_layout(shape: Any, dtype: Any, order: str = "C") -> Layout:
    """Check a user's description of a new array, and return its layout, which has no gaps."""
    try:
        if type(shape) is tuple:
            return _known_layout(id(dtype), dtype, order, *shape)
        return _known_layout(id(dtype), dtype, order, shape)
    except TypeError:
        return _new_layout(shape if np.iterable(shape) else (shape,), dtype, order)


@remembered
def _known_layout(_: int, dtype: Any, order: str, *shape: Any) -> Layout:
    require_constants(dtype, *shape)
    layout = _new_layout(shape, dtype, order)
    if layout.dtype.names and layout.dtype is not dtype:
        raise TypeError("each array gets fields of its own, as in NumPy")
    return layout


def _new_layout(shape: Any, dtype: Any, order: str) -> Layout:
    sizes, dtype = tuple([count_of(size, "a dimension") for size in shape]), np.dtype(dtype)
    if dtype.hasobject:
        raise ArgumentError("Python objects cannot be stored in CUDA's memory; choose a numeric dtype")
    check_order(order)
    axes = range(len(sizes))
    return layout_of(sizes, dtype, contiguous_strides(sizes, dtype.itemsize, axes[::-1] if order == "C" else axes))
