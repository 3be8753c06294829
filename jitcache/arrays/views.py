"""The layouts of an array's views and copies. Each function remembers its answers."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from jitcache.core.unsupported import USE_CUPY
from jitcache.errors import UnsupportedError, UsageError
from jitcache.runtime.interop.layout import DType, Layout, layout_of, new_layout, remembered, require_constants
from jitcache.runtime.interop.strides import check_order, contiguous_strides, reshaped_strides
from jitcache.runtime.memory.host import HostPointer

#: The address that NumPy is given for an array with no memory. Given a null one, it would allocate.
NOWHERE = 256
_INTEGERS = (int, np.integer)


def packed(layout: Layout, dtype: DType | None = None, order: str = "K") -> Layout:
    """The same shape with no gaps, for `dtype`, in the `order` "C" or "F", or with "K", in that of its own strides."""
    return _packed(layout, dtype, order, id(dtype))


@remembered
def _packed(layout: Layout, dtype: DType | None, order: str, _: int) -> Layout:
    axes, dtype = range(layout.ndim), layout.dtype if dtype is None else new_layout((), dtype).dtype
    if order != "K":
        check_order(order)
    if order == "K" and not layout.forc:
        inner_first = sorted(axes, key=lambda axis: (abs(layout.strides[axis]), -axis))
    else:
        inner_first = list(axes if (layout.order if order == "K" else order) == "F" else reversed(axes))
    return layout_of(layout.shape, dtype, contiguous_strides(layout.shape, dtype.itemsize, inner_first))


@remembered
def reshaped(layout: Layout, order: str, *shape: Any) -> Layout:
    """The layout for `GPUArray.reshape`. It is `layout` itself if the shape is the same."""
    require_constants(*shape)
    check_order(order := layout.order if order == "A" else order)
    sizes = np.broadcast_to(False, layout.shape).reshape(shape).shape
    if sizes == layout.shape:
        return layout
    if layout.flags.c_contiguous if order == "C" else layout.flags.f_contiguous:
        return new_layout(sizes, layout.dtype, order)
    way = 1 if order == "C" else -1
    strides = reshaped_strides(layout.shape[::way], layout.strides[::way], layout.itemsize, sizes[::way])
    if strides is None:
        raise UsageError(
            f"an array with the shape {layout.shape} and the strides {layout.strides} has no view with the shape "
            f"{sizes} in {order} order. For NumPy's values, reshape a.copy(order={order!r})"
            + (". For the elements as they lie in memory, reshape a.ravel(order='A')" if layout.forc else "")
        )
    return layout_of(sizes, layout.dtype, tuple(strides[::way]))


def _proxy(layout: Layout) -> Any:
    """A NumPy array with this layout and no memory, so that NumPy can compute a view's.

    Reading its elements would crash, and debuggers print local variables. So never bind it to a name, and never pass
    it to a Python function.
    """
    return HostPointer(NOWHERE).as_array(layout.shape, layout.dtype, layout.strides, False)


# Reads the arguments of `layout_of` from a `_proxy`. It runs in C, so no Python frame holds the proxy.
_description = operator.attrgetter("shape", "dtype", "strides")


@remembered
def retyped(layout: Layout, dtype: Any, _: int) -> Layout:
    """The layout for `GPUArray.view`. The last argument is the dtype's `id()`."""
    dtype, shape, itemsize = np.dtype(dtype), layout.shape, layout.itemsize
    inner = [axis for axis in range(layout.ndim) if shape[axis] > 1 and layout.strides[axis] == itemsize]
    if not inner or (layout.flags.c_contiguous and not shape[-1] * itemsize % (dtype.itemsize or 1)):
        return layout_of(*_description(_proxy(layout).view(dtype)))
    return layout_of(*_description(_proxy(layout).swapaxes(inner[0], -1).view(dtype).swapaxes(inner[0], -1)))


@remembered
def squeezed(layout: Layout) -> Layout:
    """The layout without its axes of length 1."""
    return layout_of(*_description(_proxy(layout).squeeze()))


@remembered
def transposed(layout: Layout, axes: tuple[int, ...] | None = None) -> Layout:
    """The layout with its axes permuted, by default reversed."""
    return layout_of(*_description(_proxy(layout).transpose(axes)))


@remembered
def in_words(source: Layout, target: Layout, alignment: int) -> tuple[Layout, Layout]:
    """The layouts of a copy's two sides, with each element as a row of the widest unsigned integers that fit.

    Both addresses are multiples of `alignment`. A source with no axes is repeated.
    """
    width = math.gcd(alignment, target.itemsize, *source.strides, *target.strides)
    shape, dtype = (*target.shape, target.itemsize // width), np.dtype(f"u{width}")
    strides = source.strides if source.shape else (0,) * target.ndim
    return layout_of(shape, dtype, (*strides, width)), layout_of(shape, dtype, (*target.strides, width))


@remembered
def reversed_of(layout: Layout) -> tuple[Layout, int]:
    """`indexed`, for the slices that reverse every axis."""
    return indexed(layout, (slice(None, None, -1),) * layout.ndim)


@remembered
def sliced(layout: Layout, start: Any, stop: Any, step: Any) -> tuple[Layout, int]:
    """`indexed`, for one slice."""
    require_constants(start, stop, step)
    return indexed(layout, (slice(start, stop, step),))


@remembered
def row_of(layout: Layout) -> Layout:
    """The layout without its first axis."""
    return layout_of(layout.shape[1:], layout.dtype, layout.strides[1:])


def indexed(layout: Layout, parts: tuple[Any, ...]) -> tuple[Layout, int]:
    """The layout of the view that NumPy gives for an index of ints, slices, None and `...`, and its offset in bytes."""
    shape, strides = layout.shape, layout.strides
    lengths: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    offset, axis, has_ellipsis = 0, 0, False
    for part in parts:
        if part is None:
            lengths, steps = (*lengths, 1), (*steps, 0)
        elif part is ...:
            if has_ellipsis:
                raise IndexError("an index can have only one ellipsis")
            end = axis + max(layout.ndim - sum(each is not None and each is not ... for each in parts), 0)
            lengths, steps, axis, has_ellipsis = lengths + shape[axis:end], steps + strides[axis:end], end, True
        elif type(part) is not slice and (type(part) is bool or not isinstance(part, _INTEGERS)):
            raise UnsupportedError(
                f"A GPUArray takes only ints and slices as an index. Use gpuarray.take(), or {USE_CUPY}"
            )
        elif axis == layout.ndim:
            raise IndexError(f"too many indices for an array with the shape {shape}")
        elif type(part) is slice:
            chosen = range(shape[axis])[part]
            length, stride = len(chosen), strides[axis]
            lengths += (length,)
            steps += (stride * chosen.step if length else stride,)
            offset += stride * chosen.start
            axis += 1
        elif -shape[axis] <= (at := int(part)) < shape[axis]:
            offset += strides[axis] * (at % shape[axis])
            axis += 1
        else:
            raise IndexError(f"index {part} is out of bounds for axis {axis} with size {shape[axis]}")
    return layout_of(lengths + shape[axis:], layout.dtype, steps + strides[axis:]), offset
