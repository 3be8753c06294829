"""`GPUArray`: contiguous device memory with a shape and a dtype. It stores and exchanges data, and does no math."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jitcache.core import log
from jitcache.core.attributes import raises_attribute_errors
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES, USE_CUPY
from jitcache.errors import ArgumentError, UnsupportedError, UsageError
from jitcache.runtime.cuda.api import STREAM_LEGACY
from jitcache.runtime.cuda.context import is_capturing_here
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.ordering import on_device, order_streams
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.layout import check_order, is_c_contiguous, is_f_contiguous, new_layout, order_of
from jitcache.runtime.interop.views import StreamState
from jitcache.runtime.memory import copies
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.host import Array, HostPointer, pagelocked_empty

# The address that NumPy is given for an empty array, since it takes a null address to mean that it should allocate.
_EMPTY_ADDRESS = 256
# Reads the layout of a `_numpy_proxy()`. An attrgetter runs in C, so no Python frame holds the proxy.
_layout_of = operator.attrgetter("__array_interface__", "shape", "dtype", "strides")


class Flags(NamedTuple):
    """A `GPUArray`'s `flags`: whether it is `c_contiguous`, `f_contiguous`, or either (`forc`, which is always so)."""

    c_contiguous: bool
    f_contiguous: bool
    forc: bool


class GPUArray:
    """An array on the device, in C or Fortran order. `cupy.asarray(a)` and `torch.from_dlpack(a)` share its memory.

    Like a NumPy array, it has `shape`, `dtype`, `strides`, `ndim`, `size`, `itemsize`, `nbytes` and `flags`. Indexing
    with ints and slices gives a view, which must be contiguous too.

    Args:
        shape: An int or a sequence of ints.
        dtype: The element type, which cannot hold Python objects.
        allocator: Takes a number of bytes, and returns device memory whose `int()` is its address.
        base: An object to keep alive along with the array, such as the array that this one is a view of.
        gpudata: Existing memory or its address. By default, uninitialised memory comes from `allocator`.
        strides: The strides in bytes. They take precedence over `order`.
        order: "C" or "F".

    Raises:
        UsageError: The shape, the strides or the order is not valid, or `gpudata` is too small.
        UnsupportedError: The strides are not contiguous.
        MemoryError: The device has too little free memory.
    """

    __array_ufunc__ = None

    def __init__(
        self,
        shape: Any,
        dtype: Any,
        allocator: Callable[[int], Any] = mem_alloc,
        base: Any = None,
        gpudata: Any = None,
        strides: Any = None,
        order: str = "C",
    ) -> None:
        self.shape, self.dtype, self.strides = new_layout(shape, dtype, order)
        if strides is not None:
            self.strides = tuple(int(stride) for stride in strides)
        self.ndim, self.itemsize = len(self.shape), self.dtype.itemsize
        if len(self.strides) != self.ndim:
            raise UsageError(f"the strides {self.strides} do not fit the shape {self.shape}")
        self.size = self.mem_size = math.prod(self.shape)
        self.nbytes = self.size * self.itemsize
        c_order = is_c_contiguous(self.shape, self.strides, self.itemsize)
        f_order = is_f_contiguous(self.shape, self.strides, self.itemsize)
        if not (c_order or f_order):
            raise UnsupportedError(
                f"A GPUArray must be contiguous, in C or Fortran order. For strided views, {USE_CUPY}"
            )
        self.flags = Flags(c_order, f_order, True)
        if getattr(gpudata, "nbytes", self.nbytes) < self.nbytes:
            raise UsageError(f"this array needs {self.nbytes:,} bytes, but gpudata holds {gpudata.nbytes:,}")
        self.allocator, self.base = allocator, base
        self.gpudata = allocator(self.nbytes) if gpudata is None and self.nbytes else gpudata
        #: For the runtime's own use: the array's GPU, and which streams have work pending on its memory.
        self.stream_state: StreamState = (
            base.stream_state if isinstance(base, GPUArray) else StreamState(current_context().device.ordinal)
        )
        self._device = self.stream_state.device

    def _set_stream(self, stream: Any) -> None:
        self.stream_state.stream = stream

    stream = property(
        operator.attrgetter("stream_state.stream"),
        _set_stream,
        doc="The stream of the last asynchronous copy or fill of this array or of a view of its memory, or None.",
    )

    @property
    @raises_attribute_errors
    def ptr(self) -> int:
        """The address of the first element, or 0 if there is no memory. Raises `LogicError` if it has been freed."""
        return 0 if self.gpudata is None else int(self.gpudata)

    def _switch_stream(self, stream: Any) -> None:
        """Make `stream` the array's stream, and order it after the work on the previous one."""
        current_context(self._device)
        if self.stream is not None and handle_of(self.stream) != handle_of(stream):
            order_streams(handle_of(self.stream), handle_of(stream))
        self.stream = stream

    def _match_shape(self, other: Any) -> Any:
        """Check that `other` has this array's size and dtype, and return it in this array's shape."""
        if not isinstance(other, (np.ndarray, np.generic, GPUArray)):
            raise ArgumentError(f"this needs a NumPy array or a GPUArray, but it got {type(other).__name__}")
        if other.size != self.size or other.dtype != self.dtype:
            raise UsageError(
                f"the GPUArray holds {self.size} of {self.dtype}, and the other array {other.size} of {other.dtype}"
            )
        if other.shape != self.shape:
            log.warn(f"copying between the shapes {self.shape} and {other.shape}")
        return other.reshape(self.shape) if other.shape != self.shape else other

    def set(self, ary: Any, async_: bool = False, stream: Any = None) -> None:
        """Copy another array into this one.

        Args:
            ary: A NumPy array or a `GPUArray`, of the same size and dtype. A different shape gives a warning.
            async_: Queue the copy on `stream`, and do not wait for it.
            stream: A stream of any library, or None for the default stream. It is used only with `async_`.

        Raises:
            ArgumentError: `ary` is not an array.
            UsageError: Its size or its dtype differs.
            UnsupportedError: It is a `GPUArray` in the other order, which would need a transpose.
        """
        ary, stream = self._match_shape(ary), stream if async_ else None
        if isinstance(ary, GPUArray) and ary.strides != self.strides and order_of(ary) != order_of(self):
            raise UnsupportedError(f"A copy between C and Fortran order is a transpose. For that, {USE_CUPY}")
        self._switch_stream(stream)
        if isinstance(ary, GPUArray):
            ary._switch_stream(stream)
            copies.memcpy_dtod_async(self, ary, self.nbytes, stream)
        elif async_:
            copies.memcpy_htod_async(self, np.asarray(ary, order=order_of(self)), stream)
        else:
            copies.memcpy_htod(self, np.asarray(ary, order=order_of(self)))

    def set_async(self, ary: Any, stream: Any = None) -> None:
        """Queue a copy of `ary` into this array on `stream`. This is `set` with `async_=True`."""
        self.set(ary, True, stream)

    def get(self, ary: Any = None, pagelocked: bool = False, async_: bool = False, stream: Any = None) -> Array:
        """Copy this array to the host.

        Args:
            ary: A NumPy array of the same size and dtype to copy into. The default is a new one.
            pagelocked: Allocate the new array in pinned memory.
            async_: Queue the copy on `stream`, and do not wait for it.
            stream: A stream of any library, or None for the default stream. It is used only with `async_`.

        Returns:
            The NumPy array, in this array's shape.

        Raises:
            ArgumentError: `ary` is not a NumPy array.
            UsageError: Its size or its dtype differs, or the copy is asynchronous and its memory order differs.
        """
        current_context(self._device)
        if ary is None:
            ary = (pagelocked_empty if pagelocked else np.empty)(self.shape, self.dtype, order_of(self))
        target: Array = self._match_shape(ary)
        if isinstance(target, GPUArray):
            raise ArgumentError("get() copies to a NumPy array. Between GPUArrays, use set()")
        direct = target.flags[order_of(self)] and (target is ary or np.may_share_memory(target, ary))
        if not direct and self.size:
            if async_:
                raise UsageError(f"an asynchronous get() needs an array that is contiguous in {order_of(self)} order")
            ary[...] = self.get().reshape(ary.shape)
            return target
        self._switch_stream(stream if async_ else None)
        if async_:
            copies.memcpy_dtoh_async(target, self, stream)
        else:
            copies.memcpy_dtoh(target, self)
        return target

    def get_async(self, stream: Any = None, ary: Any = None) -> Array:
        """Queue a copy to `ary`, or to a new array, on `stream`, and return it. This is `get` with `async_=True`."""
        return self.get(ary, async_=True, stream=stream)

    def item(self) -> Any:
        """Return the only element as a Python value. Raises `ValueError` unless there is exactly one."""
        return self.get().item()

    def copy(self) -> GPUArray:
        """Return a copy in new device memory from the same allocator. Raises `MemoryError` if there is too little."""
        current_context(self._device)
        new = GPUArray(self.shape, self.dtype, self.allocator, order=order_of(self))
        new.set(self)
        return new

    def fill(self, value: Any, stream: Any = None) -> GPUArray:
        """Set every element to `value`, and return this array. The work is queued on `stream`, or the default stream.

        `value` is converted to the dtype as in an assignment to a NumPy array, and raises the same errors.
        """
        element = np.zeros((), self.dtype)
        element[()] = value
        pattern, start = element.tobytes(), self.ptr
        self._switch_stream(stream)
        width = next(width for width in (4, 2, 1) if self.itemsize % width == start % width == 0)
        words = [int.from_bytes(pattern[at : at + width], "little") for at in range(0, self.itemsize, width)]
        if len(set(words)) == 1:
            getattr(copies, f"memset_d{8 * width}_async")(start, words[0], self.nbytes // width, stream)
        else:  # Treat each element as a row of a 2D region, and set each of its words as one column.
            for column, word in enumerate(words):
                fill = getattr(copies, f"memset_d2d{8 * width}_async")
                fill(start + column * width, self.itemsize, word, 1, self.size, stream)
        return self

    def _numpy_proxy(self) -> Array:
        """A NumPy array with this one's device address and layout, so that NumPy can compute the layouts of views.

        Reading its elements would crash, and debuggers print local variables. So never bind it to a name, and never
        pass it to a Python function.
        """
        return HostPointer(self.ptr or _EMPTY_ADDRESS, self).as_array(self.shape, self.dtype, self.strides, False)

    def _view(self, interface: dict[str, Any], shape: tuple[int, ...], dtype: Any, strides: Any) -> GPUArray:
        return GPUArray(shape, dtype, self.allocator, self, None if 0 in shape else interface["data"][0], strides)

    def reshape(self, *shape: Any, order: str = "C") -> GPUArray:
        """Return a view of the same memory with another `shape`, read in the `order` "C" or "F". It never copies.

        One size may be -1. Raises `ValueError` if the number of elements would change.
        """
        check_order(order)
        sizes = np.broadcast_to(False, self.shape).reshape(*shape).shape
        if sizes == self.shape:
            return self
        # As in PyCUDA, this reinterprets the memory in the given order, and never copies.
        return GPUArray(sizes, self.dtype, self.allocator, self, self.ptr or None, order=order)

    def ravel(self) -> GPUArray:
        """Return a one-dimensional view, with the elements in the order in which they lie in memory."""
        return self.reshape(self.size)

    def view(self, dtype: Any = None) -> GPUArray:
        """Return a view of the same memory with another `dtype`. As in NumPy, sizes that misfit raise `ValueError`."""
        return self._view(*_layout_of(self._numpy_proxy().view(self.dtype if dtype is None else np.dtype(dtype))))

    def squeeze(self) -> GPUArray:
        """Return a view without the axes of length 1."""
        return self._view(*_layout_of(self._numpy_proxy().squeeze()))

    def transpose(self, axes: Any = None) -> GPUArray:
        """Return a view with its `axes` permuted, by default reversed. Raises `UnsupportedError` unless contiguous."""
        return self._view(*_layout_of(self._numpy_proxy().transpose(axes)))

    @property
    @raises_attribute_errors
    def T(self) -> GPUArray:
        """A view with the axes reversed. Raises `LogicError` if the memory has been freed."""
        return self.transpose()

    def __getitem__(self, index: Any) -> GPUArray:
        parts = index if isinstance(index, tuple) else (index,)
        basic = (int, np.integer, slice, type(None), type(...))
        if any(isinstance(part, bool) or not isinstance(part, basic) for part in parts):
            raise UnsupportedError(f"A GPUArray takes only ints and slices as an index. For more, {USE_CUPY}")
        # With an ellipsis, NumPy answers with a view even for one element.
        return self._view(*_layout_of(self._numpy_proxy()[parts if ... in parts else (*parts, ...)]))

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, GPUArray) or np.ndim(value):
            self[index].set(value)
        else:
            self[index].fill(value)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __bool__(self) -> bool:
        if self.size != 1:
            raise UsageError("only a GPUArray of one element has a truth value")
        return bool(self.get())

    def _on_own_device(self) -> AbstractContextManager[None]:
        """Make a context on this array's GPU current inside a `with` block, unless one is current already."""
        return on_device(None if current_context(self._device).device.ordinal == self._device else self._device)

    def _make_streams_wait(self, streams: Iterable[int]) -> None:
        """Make these streams wait for all pending work on this array."""
        if self.stream_state.untracked and not is_capturing_here(self._device):
            Context.synchronize()  # The streams of that work are not known, and may have been destroyed.
            self.stream_state.untracked = False
        for theirs in streams:
            for ours in {0, handle_of(self.stream)} - {theirs}:
                order_streams(ours, theirs)

    @property
    @raises_attribute_errors
    def __cuda_array_interface__(self) -> dict[str, Any]:
        try:
            fields = self.dtype.descr
        except ValueError as problem:  # Its fields overlap or are out of order.
            raise UsageError(f"the CUDA array interface cannot describe {self.dtype}: {problem}") from None
        stream = None if self.stream is None else handle_of(self.stream) or STREAM_LEGACY
        with self._on_own_device():
            # During a capture, a consumer that waited for the default stream would break it.
            if not is_capturing_here(self._device):
                # torch ignores the "stream" field, so its current stream is made to wait here.
                libraries = current_streams(self._device) if current_context().is_primary else []
                self._make_streams_wait({handle_of(self.stream), *libraries})
                stream = stream or STREAM_LEGACY
        return {
            "version": 3,
            "data": (self.ptr, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "descr": fields,
            "stream": stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("a GPUArray can be exported only to its own device. Use get() for a copy on the host")
        if copy:
            capsule = self.copy().__dlpack__(stream=stream, max_version=max_version)
            dlpack.add_flags(capsule, dlpack.IS_COPIED)
            return capsule
        if self.dtype.name not in dlpack.TYPES or not self.dtype.isnative:
            raise BufferError(f"DLPack has no type for {self.dtype}")
        if stream != -1:  # With -1, the consumer asks for no synchronisation.
            with self._on_own_device():
                self._make_streams_wait([handle_of(stream)])
        # NumPy makes the capsule, since its deleter is safe on any thread. The device and type are then corrected.
        carrier = np.dtype("c16" if self.itemsize == 16 else f"u{self.itemsize}")
        try:
            capsule = self._numpy_proxy().view(carrier).__dlpack__(max_version=max_version)
        except TypeError:  # NumPy before 2.1.
            capsule = self._numpy_proxy().view(carrier).__dlpack__()
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.data, tensor.byte_offset = self.ptr, 0
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = dlpack.TYPES[self.dtype.name][0]
        return capsule

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise ArgumentError("a GPUArray is on the device. Use get() to copy it to a NumPy array")

    def __float__(self) -> NoReturn:
        raise ArgumentError("a GPUArray is on the device. Use item() for its one element, or ptr for its address")

    __int__ = __complex__ = __float__

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.get(),)

    def __repr__(self) -> str:
        return repr(self.get())

    def __str__(self) -> str:
        return str(self.get())

    def _no_math(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raise `UnsupportedError` for any `args` and `keywords`. For arithmetic, use `cupy.asarray(a)`."""
        raise UnsupportedError(f"A GPUArray only stores data. For arithmetic, {USE_CUPY}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _no_math
    __floordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __neg__ = __pos__ = __abs__ = _no_math
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = __divmod__ = __rdivmod__ = _no_math
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __rfloordiv__ = __rmod__ = __rmatmul__ = _no_math
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _no_math
    all = any = astype = conj = mul_add = reverse = _no_math
    real = imag = property(raises_attribute_errors(_no_math))

    def bind_to_texref(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raise `UnsupportedError` for any `args` and `keywords`, since CUDA 12 removed texture references."""
        raise UnsupportedError(NO_TEXTURE_REFERENCES)

    bind_to_texref_ext = bind_to_texref


def _restore(host: Array) -> GPUArray:
    """Unpickle an array into the current context. Pickles refer to this function by its name."""
    array = GPUArray(host.shape, host.dtype, order=order_of(host))
    array.set(host)
    return array
