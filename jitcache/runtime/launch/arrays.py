"""Reads an array argument, checks it for a pointer parameter, and gives a span or an mdspan its shape."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitcache.core.cxx.type_names import ViewType
from jitcache.errors import Error
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.stream import handle_of, is_capturing
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.classes import refuse_traced
from jitcache.runtime.interop.elements import element_name, struct_dtype_of
from jitcache.runtime.interop.errors import ArgumentMismatch, raise_unless_repeated
from jitcache.runtime.interop.pointers import device_pointer
from jitcache.runtime.interop.readers import READERS, ArrayWrapper, array_kind, context_for, info_of
from jitcache.runtime.interop.strides import is_c_contiguous
from jitcache.runtime.launch.rules import ParamRule
from jitcache.runtime.memory.calls import host_array

NOT_ARRAYS = (bool, int, float, complex, str, bytes, np.generic)
_HOST_MEMORY_FIX = "Wrap a NumPy array in In(), Out() or InOut(), or move the data to the device"
_STRIDED_FIX = (
    "This view is strided or transposed. Declare the parameter as a cuda::std::mdspan with layout_stride, pass "
    "Strided(array) if the kernel knows the strides, or pass a contiguous copy"
)

_USE_LAYOUT_STRIDE = "Declare the parameter as an mdspan with cuda::std::layout_stride, or pass a contiguous copy"


def is_handler(value: object) -> bool:
    """Whether this is an `In`, `Out` or `InOut`, ours or PyCUDA's."""
    return hasattr(type(value), "get_device_alloc")


def _handler_info(handler: Any) -> ArrayInfo:
    """Describe the array of an `In`, `Out` or `InOut`, which has no device memory yet."""
    array = host_array(handler.array, writable=hasattr(handler, "post_call"))
    sizes = (array.nbytes, array.shape, None if array.flags.c_contiguous else array.strides, array.itemsize)
    return ArrayInfo(
        0, element_name(array.dtype), *sizes, allows_fortran=True, struct_dtype=struct_dtype_of(array.dtype)
    )


def read_array(value: Any) -> ArrayInfo | None:
    """Describe an array or an `In` or `Out`. Returns None for any other value, or raises `ArgumentMismatch`."""
    cls: type = type(value)
    read = _reader_of(cls)
    try:
        return read(value)
    except ArgumentMismatch:
        raise
    except Exception as problem:  # Its library may raise any type. The error is kept as the cause.
        if isinstance(problem, Error) and problem.code is not None:  # The driver failed, and not the array.
            raise
        raise_unless_repeated(problem, functools.partial(read, value))
        raise ArgumentMismatch("an array whose memory can be used", f"Reading it failed: {problem}") from problem


def try_read_array(value: Any) -> ArrayInfo | None:
    """Like `read_array`, but returns None for an array that cannot be used. The launch will then report why."""
    try:
        return read_array(value)
    except ArgumentMismatch:
        return None


@functools.lru_cache(maxsize=256)
def _reader_of(cls: Any) -> Callable[[Any], ArrayInfo | None]:
    if issubclass(cls, NOT_ARRAYS):
        return lambda _: None
    return _handler_info if hasattr(cls, "get_device_alloc") else READERS[array_kind(cls)]


def check_struct_dtype(rule: ParamRule, dtype: np.dtype[Any]) -> None:
    """Raise `ArgumentMismatch` unless an array with this structured dtype fits a pointer or a view."""
    matcher, name, size, given = rule.matcher, rule.param.target, rule.element_size, dtype.itemsize
    if matcher is None:
        check_element(rule, element_name(dtype))
    if matcher or rule.elements:
        is_exact = matcher and dtype.names  # Otherwise either may be several of the other, as two float2 make a float4.
        if given != size and (is_exact or (given % size and size % given)):
            raise ArgumentMismatch(f"records of {size} bytes, as {name} has", f"Its records have {given} bytes")
    if matcher and (mismatch := matcher.mismatch(dtype)):
        fix = f"{name}{' '.join(mismatch)}. The parameter's .dtype has the right layout"
        raise ArgumentMismatch(f"records with the layout of {name}", fix)


def check_element(rule: ParamRule, element: str) -> None:
    """Raise `ArgumentMismatch` unless an array whose dtype has this name fits a pointer or a view."""
    if not rule.takes_element(element):
        wanted = rule.elements.wanted if rule.elements else rule.param.target
        fix = "Convert the array, or change the parameter's type"
        if rule.takes_element("uint8"):
            fix += ". To pass its bytes as they are, view it as uint8"
        raise ArgumentMismatch(f"{wanted} elements", fix)


def check_array(rule: ParamRule, info: ArrayInfo, any_strides: bool) -> None:
    """Raise `ArgumentMismatch` if an array's element type, strides, writability or alignment breaks the rule."""
    element, elements = info.element, rule.elements
    if info.struct_dtype is not None:
        check_struct_dtype(rule, info.struct_dtype)
    elif not (elements and element in elements.accepted) and element is not None:
        check_element(rule, element)
    if info.value_problem:
        raise ArgumentMismatch("an array whose memory holds its values", f"This one {info.value_problem}")
    if info.strides is not None and not any_strides and not info.is_contiguous():
        raise ArgumentMismatch("a C-contiguous array", _STRIDED_FIX)
    if (info.readonly or info.is_copy) and rule.needs_writable:
        raise _not_writable(rule, info)
    if info.pointer % rule.alignment and info.nbytes != 0:
        needs = f"an address that is a multiple of {rule.alignment}"
        raise ArgumentMismatch(needs, f"This view starts at {info.pointer:#x}")


def _not_writable(rule: ParamRule, info: ArrayInfo) -> ArgumentMismatch:
    cause = "the kernel stores through it" if rule.is_stored else "the kernel may write it. If not, declare it const"
    if info.readonly:
        fix = f"This one is read-only, and {cause}. For an output of JAX, launch with jitcache.jax.call"
        return ArgumentMismatch("a writable array", fix)
    fix = f"This one's library exports a copy, so writes would be lost, and {cause}"
    return ArgumentMismatch("an array that is not copied", fix)


def device_address(info: ArrayInfo, device: int, host_memory_fix: str = _HOST_MEMORY_FIX) -> int:
    """The address at which a kernel on `device` sees an array. Raises `ArgumentMismatch` if it cannot reach it."""
    if (info.device == device and info.pointer) or info.nbytes == 0 or info.is_abstract:
        return info.pointer
    address = device_pointer(info.pointer, info.is_ordered_by_owner()) if info.pointer else None
    if address is not None:
        return address
    if info.device not in (None, device):
        raise ArgumentMismatch(f"memory that device {device} can reach", f"It is on device {info.device}")
    raise ArgumentMismatch("device, pinned or managed memory", host_memory_fix)


def describe(value: Any) -> str:
    """Name a value for an error message, as in "the float 2.0" or "a torch.Tensor of float64"."""
    kind: type = type(value)
    if is_handler(value) or isinstance(value, ArrayWrapper):
        return f"{kind.__name__}() of {describe(value.array)}"
    if array_kind(kind) == "abstract":
        return str(value.description)
    library = kind.__module__.partition(".")[0]
    name = kind.__name__ if library in ("builtins", "__main__") else f"{library}.{kind.__name__}"
    if value is None:
        return "None"
    if isinstance(value, NOT_ARRAYS):
        huge = isinstance(value, int) and value.bit_length() > 256
        shown = str(value) if isinstance(value, np.generic) else "of that size" if huge else reprlib.repr(value)
        return f"the {name} {shown}"
    dtype = getattr(value, "dtype", None)
    if dtype is None and array_kind(kind) == "other":
        try:
            info = info_of(value)
        except Exception as problem:  # The error being reported is another one, so do without the dtype.
            raise_unless_repeated(problem, functools.partial(info_of, value))
            info = None
        dtype = info and info.element
    text = f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"
    return text if dtype is None else f"{text} of {str(dtype).removeprefix('torch.')}"


def _is_on_device(value: Any) -> bool:
    cls: type = type(value)
    kind = array_kind(cls)
    if kind == "traced":
        refuse_traced(value)
    if kind == "torch":
        return bool(value.is_cuda)
    if kind == "jax":
        return any(device.platform != "cpu" for device in value.devices())
    return kind in ("cupy", "gpuarray") or hasattr(value, "__cuda_array_interface__")


def refuse_copy_in_capture(value: Any, stream: Any, args: Sequence[Any]) -> None:
    """Raise `ArgumentMismatch` if a number has no value yet, or if fetching it would end a graph capture."""
    if not _is_on_device(value):
        return
    others = (arg for arg in args if array_kind(arg.__class__) == "other")
    streams = [stream, *(getattr(arg, "__cuda_array_interface__", {}).get("stream") for arg in others)]
    if any(map(is_capturing, [*map(handle_of, streams), *current_streams(context_for(args).device.ordinal)])):
        raise ArgumentMismatch(
            "a value on the host while a graph is being captured",
            "Copying it from the device would end the capture. Pass a number, or have the kernel take a pointer to it",
        )


def largest_index(wanted: ViewType) -> int:
    """The largest value of a view's index type."""
    return (1 << (8 * wanted.index_type.size - (wanted.index_type.kind == "signed"))) - 1


def extents_and_strides(wanted: ViewType, size: int, array: ArrayInfo) -> bytes:
    """Pack the extents and strides of a view whose elements have `size` bytes, or raise `ArgumentMismatch`."""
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


def _length(array: ArrayInfo, size: int) -> int:
    """The number of elements in a span over all of an array."""
    if array.nbytes is None:
        raise ArgumentMismatch("an array whose size is known", "This one's library tells only its address")
    if not array.is_contiguous():
        raise ArgumentMismatch("a C-contiguous array", f"This view is strided or transposed. {_USE_LAYOUT_STRIDE}")
    if array.nbytes % size:
        raise ArgumentMismatch(f"a whole number of {size}-byte elements", f"This one has {array.nbytes} bytes")
    return array.nbytes // size


def _in_elements(wanted: ViewType, array: ArrayInfo, size: int) -> tuple[list[int], list[int]]:
    """An array's shape, and its strides in elements of `size` bytes.

    Libraries give an arbitrary stride to an axis of length 1, and to the axes of an empty array. Such a stride is
    replaced by that of C order, or by 1 if that does not fit the index type.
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
