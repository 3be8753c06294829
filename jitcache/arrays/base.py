"""`DeviceArray`, the part of `GPUArray` that describes memory: its shape, its views and its streams."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from jitcache.arrays import views
from jitcache.core.attributes import as_attribute_error, raises_attribute_errors
from jitcache.core.unsupported import USE_CUPY
from jitcache.errors import ArgumentError, Error, UnsupportedError, UsageError
from jitcache.runtime.cuda.api import quick_context_id
from jitcache.runtime.cuda.capture import captures, current_capture
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.ordering import order_streams
from jitcache.runtime.cuda.stream import Stream, handle_of, is_capturing
from jitcache.runtime.cuda.stream_state import StreamState, busy, order_work
from jitcache.runtime.device_data import splay
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.layout import REMEMBERED, Flags, Layout, layout_of, new_layout
from jitcache.runtime.interop.layout import DType as DType
from jitcache.runtime.interop.readers import address_of
from jitcache.runtime.interop.tensors import bump_version
from jitcache.runtime.launch.arrays import describe, device_address, read_array
from jitcache.runtime.memory.allocation import ArrayBase, DeviceAllocation, mem_alloc
from jitcache.runtime.memory.default_pool import DefaultPool, default_pool, pool_for_results

if TYPE_CHECKING:
    from typing_extensions import Self

Allocator = Callable[[int], Any]
#: The most blocks that a grid can have along x.
MOST_BLOCKS = (1 << 31) - 1

_Plan = TypeVar("_Plan")
_OWNERS = (DeviceAllocation, ArrayBase)
_new = object.__new__
_geometry = operator.attrgetter("shape", "strides", "itemsize")


def _from_layout(name: str, assign: Callable[[Any, Any], None] | None = None) -> Any:
    """The property for a field of the array's layout. Reading it runs no Python."""

    def replace(array: DeviceArray, value: Any) -> None:
        if name == "flags":
            value = Flags(value.c_contiguous, value.f_contiguous, value.c_contiguous or value.f_contiguous)
        if value != getattr(array._layout, name):  # Libraries for PyCUDA assign to these, one at a time.
            array._layout = copy.copy(array._layout)
            setattr(array._layout, name, value)

    return property(operator.attrgetter(f"_layout.{name}"), assign or replace, doc=f"As NumPy's `{name}`.")


class DeviceArray(ArrayBase):
    """The base of `GPUArray`, which documents it. The classes between the two each add one group of methods."""

    #: `GPUArray` itself, which is the class of every view and result. It is set where that class is defined.
    _result_class: ClassVar[Any]

    _layout = new_layout(0, np.uint8)
    #: What allocates the results of operations on this array. With `mem_alloc`, they come from the default pool.
    allocator: Any = staticmethod(mem_alloc)
    #: The array that this one is a view of, or another object that it keeps alive, or None.
    base: Any = None

    def __init__(
        self,
        shape: Any,
        dtype: Any,
        allocator: Allocator | None = mem_alloc,
        base: Any = None,
        gpudata: Any = None,
        strides: Any = None,
        order: str = "C",
    ) -> None:
        layout = self._layout = new_layout(shape, dtype, order)
        if strides is not None:
            self._set_strides(strides)
            layout = self._layout
        if allocator is not mem_alloc and allocator is not None:
            self.allocator = allocator
        elif gpudata is None and base is None and layout.end and not layout.start:
            memory = self._memory = default_pool().allocate(layout.end)
            self.stream_state, memory._is_blank = memory.stream_state, True
            return
        if layout.start and (gpudata is None or hasattr(gpudata, "nbytes")):
            raise UsageError(f"with the strides {layout.strides}, elements would lie before the start of the memory")
        if getattr(gpudata, "nbytes", layout.end) < layout.end:
            raise UsageError(f"this array needs {layout.end:,} bytes, but gpudata holds {gpudata.nbytes:,}")
        if base is None and isinstance(gpudata, int) and (variable := current_context().variables.at(gpudata)):
            variable.check_room(gpudata, layout.end)
        self.base = base
        self._set_memory(self.allocator(layout.end) if gpudata is None and layout.end else gpudata, base)

    def _set_memory(self, memory: Any, base: Any = None) -> None:
        self._memory, self._view_offset = memory, None
        owner = base if base is not None and isinstance(base, _OWNERS) else memory
        if isinstance(owner, _OWNERS):
            self.stream_state = owner.stream_state
        else:
            self.stream_state = StreamState(current_context().device.ordinal)
            self.stream_state.is_shared = owner is not None

    def _set_shape(self, shape: Any) -> None:
        is_resized = self.size != math.prod(self.shape) and self.size == np.prod(shape)  # `size` was assigned first.
        self._layout = new_layout(shape, self.dtype) if is_resized else self.reshape(shape)._layout

    def _set_dtype(self, dtype: Any) -> None:
        self._layout = views.retyped(self._layout, dtype := np.dtype(dtype), id(dtype))

    def _set_strides(self, strides: Any) -> None:
        strides = tuple(map(int, strides))
        if len(strides) != self.ndim:
            raise UsageError(f"the strides {strides} do not fit the shape {self.shape}")
        self._layout = layout_of(self.shape, self.dtype, strides)

    def _set_stream(self, stream: Any) -> None:
        state = self.stream_state
        state.untracked = state.untracked or not (state.stream is None or state.stream is stream)
        state.stream = stream

    shape: tuple[int, ...] = _from_layout("shape", _set_shape)
    dtype: DType = _from_layout("dtype", _set_dtype)
    strides: tuple[int, ...] = _from_layout("strides", _set_strides)
    flags: Flags = _from_layout("flags")
    ndim: int = _from_layout("ndim")
    itemsize: int = _from_layout("itemsize")
    size: int = _from_layout("size")
    mem_size = size
    nbytes: int = _from_layout("nbytes")
    stream = property(
        operator.attrgetter("stream_state.stream"),
        _set_stream,
        doc="The stream of the last copy, fill or result that was queued for this array or its views, or None.",
    )
    _device = property(operator.attrgetter("stream_state.device"))
    # Programs for PyCUDA read these two, to launch kernels of their own.
    _grid = property(lambda self: splay(self.size)[0])
    _block = property(lambda self: splay(self.size)[1])

    @property
    def gpudata(self) -> Any:
        """The array's memory, or None if it has none. For a view, it is the address of the first element."""
        return self._memory if self._view_offset is None else self.ptr

    @gpudata.setter
    def gpudata(self, memory: Any) -> None:
        self._set_memory(memory, None if isinstance(memory, DeviceAllocation) else self)

    @gpudata.deleter
    def gpudata(self) -> None:
        self._memory = self._view_offset = None

    @property
    def ptr(self) -> int:
        """The address of the first element, or 0 if there is no memory. Raises `LogicError` if it has been freed."""
        memory = self._memory
        try:
            address = (
                memory.get_pointer() if isinstance(memory, DeviceAllocation) else 0 if memory is None else int(memory)
            )
        except Error as error:
            raise as_attribute_error(error) from None
        return address + (self._view_offset or 0)

    @property
    @raises_attribute_errors
    def _address(self) -> int:
        """`ptr`, but a pool is not told that the address was read. Use it only for work that jitcache orders."""
        return address_of(self._memory) + (self._view_offset or 0)

    def _misalignment(self) -> int:
        """How far the first element is past a multiple of 8 bytes."""
        return ((self._view_offset or 0) if isinstance(self._memory, DeviceAllocation) else self._address) % 8

    def _overlaps(self, other: DeviceArray, allow_same: bool = False) -> bool:
        """Whether the two may share memory. With `allow_same`, sharing it element for element does not count."""
        mine, theirs, memory = self._layout, other._layout, self._memory
        if memory is other._memory:
            distance = (other._view_offset or 0) - (self._view_offset or 0)
        elif isinstance(memory, DeviceAllocation) and isinstance(other._memory, DeviceAllocation):
            return False
        else:
            distance = other._address - self._address
        if allow_same and not distance and _geometry(mine) == _geometry(theirs):
            return False
        return (
            bool(mine.size and theirs.size)
            and mine.start < theirs.end + distance
            and theirs.start + distance < mine.end
        )

    def _switch_stream(self, stream: Any) -> None:
        """Make `stream` the array's stream, and order it after the work on the previous one.

        A view of another library's array keeps that library's stream, which each launch and copy is ordered with.
        """
        state = self.stream_state
        if quick_context_id() is None:
            current_context(state.device)
        if state.stream is stream or state.has_fixed_stream or (captures and current_capture()):
            return
        handle = handle_of(stream)
        if state.stream is not None and handle_of(state.stream) != handle:
            order_streams(handle_of(state.stream), handle)
        state.stream = stream

    def _write_on(self, stream: Any) -> None:
        """Prepare for an operation on `stream` that writes this array, after all work on the default stream."""
        if stream is not None:
            self._switch_stream(stream)
            needs_order = busy or not (type(stream) is Stream and stream._is_ordinary)
            if needs_order and not is_capturing(handle := handle_of(stream)):
                order_work(handle, [(self.stream_state, True)], after_default_stream=True)

    def _view(self, layout: Layout, offset: int = 0) -> Self:
        """An array with this layout, whose first element is `offset` bytes after this one's."""
        view: Self = _new(self._result_class)
        view._layout, view.stream_state, view.base = layout, self.stream_state, self
        if layout.size:
            view._memory, view._view_offset = self._memory, (self._view_offset or 0) + offset
        if self.allocator is not mem_alloc:
            view.allocator = self.allocator
        return view

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        """Return a view with another `shape`, whose values are those of NumPy's `reshape`. One size may be -1.

        `order` is "C" or "F", or "A" for the order in which the array is contiguous. It never copies: where NumPy
        would, it raises `ValueError`, as it does if the number of elements would change.
        """
        if len(shape) == 1 and type(first := shape[0]) is not int:
            shape = first if type(first) is tuple else tuple(first) if np.iterable(first) else shape
        try:
            layout = views.reshaped(self._layout, order, *shape)
        except TypeError:  # A size may be no constant.
            layout = views.reshaped(self._layout, order, *map(operator.index, shape))
        return self if layout is self._layout else self._view(layout)

    def ravel(self, order: str = "C") -> Self:
        """Return `reshape(-1, order=order)`. `order` may also be "K", which sorts the axes by their strides."""
        if order == "K":
            return self.transpose(sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis]))).ravel()
        layout = views.reshaped(self._layout, order, self._layout.size)
        return self if layout is self._layout else self._view(layout)

    def view(self, dtype: Any = None) -> Self:
        """Return a view of the same memory with another `dtype`. If its size differs, so does the innermost axis.

        As in NumPy, that axis must have no gaps, and its bytes must divide evenly. Otherwise this raises `ValueError`.
        """
        if dtype is None:
            return self._view(self._layout)
        dtype = dtype if type(dtype) is type else np.dtype(dtype)
        return self._view(views.retyped(self._layout, dtype, id(dtype)))

    def squeeze(self) -> Self:
        """Return a view without the axes of length 1."""
        return self._view(views.squeezed(self._layout))

    def transpose(self, axes: Any = None) -> Self:
        """Return a view with its `axes` permuted, by default reversed."""
        if axes is not None:
            axes = tuple(map(operator.index, axes if np.iterable(axes) else (axes,)))
        return self._view(views.transposed(self._layout, axes))

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self._view(views.transposed(self._layout))

    def __getitem__(self, index: Any) -> Self:
        layout = self._layout
        if type(index) is slice:
            try:
                view, offset = views.sliced(layout, index.start, index.stop, index.step)
            except TypeError:  # A bound may be no constant.
                view, offset = views.indexed(layout, (index,))
        elif type(index) is int and layout.ndim and 0 <= index < layout.shape[0]:
            view, offset = views.row_of(layout), index * layout.strides[0]
        else:
            view, offset = views.indexed(layout, index if isinstance(index, tuple) else (index,))
        return self._view(view, offset)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1


def current_device(values: Sequence[Any] = ()) -> int:
    """The ordinal of the current context's GPU. A thread with no context gets one on the GPU of the first array."""
    return default_pool(values).device


def new_result(
    layout: Layout, allocator: Allocator | None, pool: DefaultPool, stream: Any = None, is_written: bool = True
) -> Any:
    """A new array for work on `stream` to write. Where `mem_alloc` would allocate it, it comes from `pool`.

    Unless it `is_written` at once, it takes no block of a graph's, which a replay would overwrite.
    """
    if captures and current_capture():
        pool = pool_for_results(pool) if is_written else pool
    elif stream is not None and is_capturing(handle_of(stream)):  # The graph would outlive the memory.
        raise UsageError(
            "this operation needs a new array, which cannot be allocated while its stream is being captured. Capture "
            "with jitcache.Graph, or pass out= and use contiguous arrays that do not overlap"
        )
    array = _new(DeviceArray._result_class)
    array._layout = layout
    if allocator is not mem_alloc and allocator is not None:
        array.allocator = allocator
        array._set_memory(allocator(layout.nbytes) if layout.nbytes else None)
    elif layout.nbytes:
        memory = array._memory = pool.allocate(layout.nbytes)
        array.stream_state = memory.stream_state
        if not is_written:
            memory._is_blank = True
    else:
        array._set_memory(None)
    return array


def new_array(shape: Any, dtype: Any, allocator: Allocator | None = None, order: str = "C", stream: Any = None) -> Any:
    """`new_result`, for a shape and a dtype."""
    return new_result(new_layout(shape, dtype, order), allocator, default_pool(), stream)


def key_of(values: Sequence[Any]) -> tuple[Any, ...]:
    """The layout of each `GPUArray`, and the class of each other value. A plan for a call depends on nothing else."""
    key: tuple[Any, ...] = ()
    for value in values:
        key += (value._layout if isinstance(value, DeviceArray) else type(value),)
    return key


def remember(plans: dict[Any, _Plan], key: Any, plan: _Plan) -> _Plan:
    """Store a plan in a table that must stay small, and return it."""
    if len(plans) >= REMEMBERED:
        plans.clear()
    plans[key] = plan
    return plan


def as_array(value: Any, is_written: bool = False, describe_only: bool = False) -> Any:
    """A `GPUArray` as it is, or a view of another library's device array, whose stream it takes over.

    With `describe_only`, the result just describes the array, which the caller passes to a launch itself.
    """
    if isinstance(value, DeviceArray):
        return value
    try:
        info = None if isinstance(value, np.ndarray) and not describe_only else read_array(value)
        if info is None or info.shape is None or info.element is None:
            raise ArgumentMismatch("a device array", "Copy a NumPy array to the device with gpuarray.to_gpu()")
        if not describe_only:
            device_address(info, current_device([value]), "Move it to the device")
            if info.value_problem or (is_written and (info.readonly or info.is_copy)):
                raise ArgumentMismatch(
                    "an array that it can use in place", f"This one {info.value_problem or 'is read-only'}"
                )
            if info.keep_alive is not None:
                raise ArgumentMismatch("an array of jitcache, torch or CuPy", "ElementwiseKernel takes any array")
        try:
            dtype = np.dtype(info.element if info.struct_dtype is None else info.struct_dtype)
        except TypeError:
            raise ArgumentMismatch("a dtype that NumPy has", "ElementwiseKernel takes any array") from None
    except ArgumentMismatch as mismatch:
        raise ArgumentError(f"this needs {mismatch.needs}, but it got {describe(value)}. {mismatch.fix}") from None
    if is_written:
        bump_version(value)
    array = DeviceArray._result_class(info.shape, dtype, mem_alloc, value, info.pointer, info.byte_strides())
    if info.stream is not None:
        state = array.stream_state
        state.stream, state.has_fixed_stream, state.is_shared = info.stream, True, False
    return array


class _ShapesError(UsageError, UnsupportedError):
    """Arrays have different shapes. For that, PyCUDA raises `ValueError` or `NotImplementedError`."""


def shapes_error(name: str, arrays: Sequence[DeviceArray]) -> UsageError:
    """The error for arrays whose shapes do not fit each other."""
    shapes = " and ".join(dict.fromkeys(str(array.shape) for array in arrays))
    return _ShapesError(
        f"{name}: the shapes {shapes} do not match. Only a number or an array with no axes is broadcast. For more, "
        + USE_CUPY
    )
