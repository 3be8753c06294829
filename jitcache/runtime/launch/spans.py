"""The extents and strides that a `cuda::std::span` or `mdspan` gets from an array."""

from __future__ import annotations

from collections.abc import Sequence

from jitcache.core.cxx.type_names import ViewType
from jitcache.runtime.interop.array_view import ArrayView
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.layout import is_c_contiguous

_USE_LAYOUT_STRIDE = "Declare the parameter as an mdspan with cuda::std::layout_stride, or pass a contiguous copy"


def largest_index(wanted: ViewType) -> int:
    """The largest value of a view's index type."""
    return (1 << (8 * wanted.index_type.size - (wanted.index_type.kind == "signed"))) - 1


def describe_layout(wanted: ViewType, size: int, array: ArrayView) -> bytes:
    """The extents and strides of a view whose elements have `size` bytes, or raise `ArgumentMismatch`."""
    if wanted.order == "span":
        shape, strides = [_length(array, size)], [1]
    else:
        shape, strides = _in_elements(wanted, array, size)
    for axis, (extent, fixed) in enumerate(zip(shape, wanted.extents, strict=True)):
        if fixed is not None and extent != fixed:
            where = "" if wanted.order == "span" else f" along axis {axis}"
            raise ArgumentMismatch(f"a static extent of {fixed} elements{where}", f"This one has {extent}")
    _check_order(wanted, shape, strides)
    _check_range(wanted, shape, strides)
    numbers = [extent for extent, fixed in zip(shape, wanted.extents, strict=True) if fixed is None]
    numbers += strides if wanted.order == "layout_stride" else []
    return b"".join(number.to_bytes(wanted.index_type.size, "little") for number in numbers)


def _length(array: ArrayView, size: int) -> int:
    """The number of elements in a span over all of an array."""
    if array.nbytes is None:
        raise ArgumentMismatch("an array whose size is known", "This one's library tells only its address")
    if not array.is_contiguous():
        raise ArgumentMismatch("a C-contiguous array", f"This view is strided or transposed. {_USE_LAYOUT_STRIDE}")
    if array.nbytes % size:
        raise ArgumentMismatch(f"a whole number of {size}-byte elements", f"This one has {array.nbytes} bytes")
    return array.nbytes // size


def _in_elements(wanted: ViewType, array: ArrayView, size: int) -> tuple[list[int], list[int]]:
    """An array's shape, and its strides in elements of `size` bytes.

    Libraries give any stride to an axis that has no second element. It becomes that of C order, or 1 if that is unfit.
    """
    if array.shape is None:
        raise ArgumentMismatch("an array that has a shape", "This one's library tells only its address or its size")
    shape, strides, rank = list(array.shape), list(array.byte_strides()), len(wanted.extents)
    is_empty = 0 in shape
    if array.itemsize != size:  # Its last axis may make up each element, as four floats make a float4.
        if (
            len(shape) != rank + 1
            or shape[-1] * array.itemsize != size
            or (strides[-1] != array.itemsize and not is_empty)
        ):
            needs = f"elements of {size} bytes, or a contiguous extra axis that makes up each"
            raise ArgumentMismatch(needs, f"This one has the shape {tuple(shape)} and {array.itemsize}-byte elements")
        del shape[-1], strides[-1]
    if len(shape) != rank:
        raise ArgumentMismatch(f"an array of rank {rank}", f"This one has the shape {tuple(shape)}")
    following = 1
    for axis, (extent, stride) in reversed(list(enumerate(zip(shape, strides, strict=True)))):
        if extent == 1 or is_empty:
            strides[axis] = following if 0 < following <= largest_index(wanted) else 1
        elif stride <= 0:
            kind = "a negative stride, as a reversed view has" if stride else "a zero stride, as a broadcast view has"
            raise ArgumentMismatch("positive strides", f"Axis {axis} has {kind}. Pass a contiguous copy")
        elif stride % size:
            raise ArgumentMismatch("strides of whole elements", f"Axis {axis} has a stride of {stride} bytes")
        else:
            strides[axis] = stride // size
        following = extent * strides[axis]
    return shape, strides


def _check_order(wanted: ViewType, shape: Sequence[int], strides: Sequence[int]) -> None:
    step = {"layout_right": 1, "layout_left": -1}.get(wanted.order)
    if step and not is_c_contiguous(shape[::step], strides[::step], 1):
        needs = f"a {'C' if step == 1 else 'Fortran'}-contiguous array for its {wanted.order}"
        found = f"This view has the shape {tuple(shape)} and the strides {tuple(strides)}"
        raise ArgumentMismatch(needs, f"{found}. {_USE_LAYOUT_STRIDE}")


def _check_range(wanted: ViewType, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Each extent must fit the index type, and so must the number of elements from the first to the last."""
    most = largest_index(wanted)
    reach = 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    if max([reach, *shape]) > most:
        axis = next((axis for axis, extent in enumerate(shape) if extent > most), None)
        found = f"It spans {reach} elements" if axis is None else f"The extent of axis {axis} is {shape[axis]}"
        fix = f"{found}, which would overflow. Use a wider index type, such as long long"
        raise ArgumentMismatch(f"an array within the range of its index type, {wanted.index_type.name}", fix)
