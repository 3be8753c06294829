"""`GPUArray`: typed, shaped device memory with no gaps. It stores and exchanges data, and computes nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jitcache.core import log
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES, USE_CUPY
from jitcache.errors import ArgumentError, UnsupportedError, UsageError
from jitcache.runtime.cuda.context import Context, current, is_capturing_here
from jitcache.runtime.cuda.ordering import on_device, order
from jitcache.runtime.cuda.stream import LEGACY, handle_of
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.elements import DLPACK
from jitcache.runtime.interop.libraries import current_streams
from jitcache.runtime.interop.views import is_dense
from jitcache.runtime.memory import copies
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.host import Array, HostPointer, layout, pagelocked_empty

__all__ = ["GPUArray"]

# Where an empty array is said to be, for NumPy, which takes a null address to mean that it should allocate.
_NOWHERE = 256
# Written in C, so that no frame holds the outline that it reads.
_layout_of = operator.attrgetter("__array_interface__", "shape", "dtype", "strides")


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    forc: bool


class _LastWork:
    """The stream of the last asynchronous work on some memory. An array shares one with all its views."""

    stream: Any = None
    #: Whether a launch or a copy used it on another stream, with no event to order that work.
    untracked = False


class GPUArray:
    """An array on the device, in C or Fortran order. `cupy.asarray(a)` and `torch.from_dlpack(a)` share its memory.

    `stream` is the stream of the last asynchronous copy or fill of it or of a view of its memory, or None.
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
        self.shape, self.dtype, self.strides = layout(shape, dtype, order)
        if strides is not None:
            self.strides = tuple(int(stride) for stride in strides)
        self.ndim, self.itemsize = len(self.shape), self.dtype.itemsize
        if len(self.strides) != self.ndim:
            raise UsageError(f"the strides {self.strides} do not fit the shape {self.shape}")
        self.size = self.mem_size = math.prod(self.shape)
        self.nbytes = self.size * self.itemsize
        c_order = is_dense(self.shape, self.strides, self.itemsize)
        f_order = is_dense(self.shape[::-1], self.strides[::-1], self.itemsize)
        if not (c_order or f_order):
            raise UnsupportedError(
                f"A GPUArray must be contiguous, in C or Fortran order. For strided views, {USE_CUPY}"
            )
        self.flags = Flags(c_order, f_order, True)
        if getattr(gpudata, "nbytes", self.nbytes) < self.nbytes:
            raise UsageError(f"this array needs {self.nbytes:,} bytes, but gpudata holds {gpudata.nbytes:,}")
        self.allocator, self.base = allocator, base
        self.gpudata = allocator(self.nbytes) if gpudata is None and self.nbytes else gpudata
        self._last: _LastWork = base._last if isinstance(base, GPUArray) else _LastWork()
        self._device: int = base._device if isinstance(base, GPUArray) else current().device.ordinal

    def _set_stream(self, stream: Any) -> None:
        self._last.stream = stream

    stream = property(operator.attrgetter("_last.stream"), _set_stream)

    @property
    def ptr(self) -> int:
        return 0 if self.gpudata is None else int(self.gpudata)

    def _work_on(self, stream: Any) -> None:
        """Note that work is about to go to a stream, and put it after the last asynchronous work."""
        current(self._device)
        if self.stream is not None and handle_of(self.stream) != handle_of(stream):
            order(handle_of(self.stream), handle_of(stream))
        self.stream = stream

    @property
    def _order(self) -> Any:
        return "C" if self.flags.c_contiguous else "F"

    def _fit(self, other: Any) -> Any:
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
        """Copy in a NumPy array or a GPUArray of the same size and dtype."""
        ary, stream = self._fit(ary), stream if async_ else None
        if isinstance(ary, GPUArray) and ary.strides != self.strides and ary._order != self._order:
            raise UnsupportedError(f"A copy between C and Fortran order is a transpose. For that, {USE_CUPY}")
        self._work_on(stream)
        if isinstance(ary, GPUArray):
            ary._work_on(stream)
            copies.memcpy_dtod_async(self, ary, self.nbytes, stream)
        elif async_:
            copies.memcpy_htod_async(self, np.asarray(ary, order=self._order), stream)
        else:
            copies.memcpy_htod(self, np.asarray(ary, order=self._order))

    def set_async(self, ary: Any, stream: Any = None) -> None:
        self.set(ary, True, stream)

    def get(self, ary: Any = None, pagelocked: bool = False, async_: bool = False, stream: Any = None) -> Array:
        """Copy out to a new NumPy array, or to `ary`."""
        current(self._device)
        if ary is None:
            ary = (pagelocked_empty if pagelocked else np.empty)(self.shape, self.dtype, self._order)
        target: Array = self._fit(ary)
        if isinstance(target, GPUArray):
            raise ArgumentError("get() copies to a NumPy array. Between GPUArrays, use set()")
        direct = target.flags[self._order] and (target is ary or np.may_share_memory(target, ary))
        if not direct and self.size:
            if async_:
                raise UsageError(f"an asynchronous get() needs an array that is contiguous in {self._order} order")
            ary[...] = self.get().reshape(ary.shape)
            return target
        self._work_on(stream if async_ else None)
        if async_:
            copies.memcpy_dtoh_async(target, self, stream)
        else:
            copies.memcpy_dtoh(target, self)
        return target

    def get_async(self, stream: Any = None, ary: Any = None) -> Array:
        return self.get(ary, async_=True, stream=stream)

    def item(self) -> Any:
        return self.get().item()

    def copy(self) -> GPUArray:
        current(self._device)
        new = GPUArray(self.shape, self.dtype, self.allocator, order=self._order)
        new.set(self)
        return new

    def fill(self, value: Any, stream: Any = None) -> GPUArray:
        """Set every element to `value`."""
        element = np.zeros((), self.dtype)
        element[()] = value
        pattern, start = element.tobytes(), self.ptr
        self._work_on(stream)
        width = next(width for width in (4, 2, 1) if self.itemsize % width == start % width == 0)
        words = [int.from_bytes(pattern[at : at + width], "little") for at in range(0, self.itemsize, width)]
        if len(set(words)) == 1:
            getattr(copies, f"memset_d{8 * width}_async")(start, words[0], self.nbytes // width, stream)
        else:  # Each element is a row, and each of its words is set as one column.
            for column, word in enumerate(words):
                fill = getattr(copies, f"memset_d2d{8 * width}_async")
                fill(start + column * width, self.itemsize, word, 1, self.size, stream)
        return self

    def _outline(self) -> Array:
        """A NumPy array with this one's address and layout, for NumPy to do the sums.

        Reading it would crash, and debuggers print locals: never bind it to a name or pass it to a Python function.
        """
        return HostPointer(self.ptr or _NOWHERE, self).as_array(self.shape, self.dtype, self.strides, False)

    def _view(self, interface: dict[str, Any], shape: tuple[int, ...], dtype: Any, strides: Any) -> GPUArray:
        return GPUArray(shape, dtype, self.allocator, self, None if 0 in shape else interface["data"][0], strides)

    def reshape(self, *shape: Any, order: str = "C") -> GPUArray:
        """The same memory with another shape. One size may be -1."""
        if order not in ("C", "F"):
            raise UsageError(f"order must be 'C' or 'F', but it is {order!r}")
        sizes = np.broadcast_to(False, self.shape).reshape(*shape).shape
        if sizes == self.shape:
            return self
        # As in PyCUDA, this reads the memory as it lies, and never copies.
        return GPUArray(sizes, self.dtype, self.allocator, self, self.ptr or None, order=order)

    def ravel(self) -> GPUArray:
        return self.reshape(self.size)

    def view(self, dtype: Any = None) -> GPUArray:
        """The same memory with another dtype."""
        return self._view(*_layout_of(self._outline().view(self.dtype if dtype is None else np.dtype(dtype))))

    def squeeze(self) -> GPUArray:
        return self._view(*_layout_of(self._outline().squeeze()))

    def transpose(self, axes: Any = None) -> GPUArray:
        return self._view(*_layout_of(self._outline().transpose(axes)))

    @property
    def T(self) -> GPUArray:
        return self.transpose()

    def __getitem__(self, index: Any) -> GPUArray:
        parts = index if isinstance(index, tuple) else (index,)
        basic = (int, np.integer, slice, type(None), type(...))
        if any(isinstance(part, bool) or not isinstance(part, basic) for part in parts):
            raise UnsupportedError(f"A GPUArray takes only ints and slices as an index. For more, {USE_CUPY}")
        # With an ellipsis, NumPy answers with a view even for one element.
        return self._view(*_layout_of(self._outline()[parts if ... in parts else (*parts, ...)]))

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

    def _at_home(self) -> AbstractContextManager[None]:
        """Make sure that the current context is on this array's GPU, for a moment."""
        return on_device(None if current(self._device).device.ordinal == self._device else self._device)

    def _hand_over(self, streams: Iterable[int]) -> None:
        """Make these streams wait for all pending work on this array."""
        if self._last.untracked and not is_capturing_here(self._device):
            Context.synchronize()  # The streams of that work are not known, and may have been destroyed.
            self._last.untracked = False
        for theirs in streams:
            for ours in {0, handle_of(self.stream)} - {theirs}:
                order(ours, theirs)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        stream = None if self.stream is None else handle_of(self.stream) or LEGACY
        with self._at_home():
            # During a capture, a consumer that waited for the default stream would break it.
            if not is_capturing_here(self._device):
                # torch ignores the field, so its current stream is made to wait here.
                libraries = current_streams(self._device) if current().is_primary else []
                self._hand_over({handle_of(self.stream), *libraries})
                stream = stream or LEGACY
        return {
            "version": 3,
            "data": (self.ptr, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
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
        if self.dtype.name not in DLPACK or not self.dtype.isnative:
            raise BufferError(f"DLPack has no type for {self.dtype}")
        if stream != -1:
            with self._at_home():
                self._hand_over([handle_of(stream)])
        # NumPy makes the capsule, with a deleter that is safe on any thread. Then it is pointed at the device.
        carrier = np.dtype("c16" if self.itemsize == 16 else f"u{self.itemsize}")
        try:
            capsule = self._outline().view(carrier).__dlpack__(max_version=max_version)
        except TypeError:  # NumPy before 2.1.
            capsule = self._outline().view(carrier).__dlpack__()
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.data, tensor.byte_offset = self.ptr, 0
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = DLPACK[self.dtype.name][0]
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

    def _compute(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(f"A GPUArray only stores data. For arithmetic, {USE_CUPY}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _compute
    __floordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __neg__ = __pos__ = __abs__ = _compute
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = __divmod__ = __rdivmod__ = _compute
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __rfloordiv__ = __rmod__ = __rmatmul__ = _compute
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _compute
    all = any = astype = conj = mul_add = reverse = _compute
    real = imag = property(_compute)

    def bind_to_texref(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(NO_TEXTURE_REFERENCES)

    bind_to_texref_ext = bind_to_texref


def _restore(host: Array) -> GPUArray:
    array = GPUArray(host.shape, host.dtype, order="F" if np.isfortran(host) else "C")
    array.set(host)
    return array
