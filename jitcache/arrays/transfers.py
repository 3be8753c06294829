"""Copies into and out of a `GPUArray`, fills it, and exports it to other libraries.

A contiguous array needs no kernel for any of this, and so no compiler.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from jitcache.arrays.base import DeviceArray, DType, new_array
from jitcache.arrays.fills import fill
from jitcache.arrays.kernels.operation import NUMBERS, assign, contiguous, copy_into, copy_of, is_plain_copy
from jitcache.arrays.views import NOWHERE
from jitcache.core import log
from jitcache.core.attributes import raises_attribute_errors
from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import STREAM_LEGACY
from jitcache.runtime.cuda.capture import captures, refuse_export
from jitcache.runtime.cuda.context import is_capturing_here
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.ordering import on_device, order_streams
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.cuda.stream_state import busy, can_use_default_stream, order_work
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.strides import order_of
from jitcache.runtime.memory import copies
from jitcache.runtime.memory.host import Array, HostPointer, pagelocked_empty

if TYPE_CHECKING:
    from typing_extensions import Self


@functools.lru_cache(maxsize=256)
def _outer_first(strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The axes from the largest stride to the smallest, and the permutation that undoes that order."""
    axes = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return axes, np.argsort(axes).tolist()


@functools.lru_cache(maxsize=256)
def _dlpack_type(dtype: DType) -> tuple[int, DType]:
    """DLPack's code for a dtype, and a dtype of the same size that NumPy can export."""
    if dtype.name not in dlpack.TYPES or not dtype.isnative:
        raise BufferError(f"DLPack has no type for {dtype}")
    return dlpack.TYPES[dtype.name][0], np.dtype("c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}")


class TransferMethods(DeviceArray):
    """The methods of `GPUArray` that move data."""

    def _match_shape(self, other: Any) -> Any:
        """Check that `other` has this array's size and dtype, and return it in this array's shape."""
        if not isinstance(other, (np.ndarray, np.generic, DeviceArray)):
            raise ArgumentError(f"this needs a NumPy array or a GPUArray, but it got {type(other).__name__}")
        if other.shape == (layout := self._layout).shape and other.dtype == layout.dtype:
            return other
        if other.size != self.size or other.dtype != self.dtype:
            raise UsageError(
                f"the GPUArray holds {self.size} of {self.dtype}, and the other array {other.size} of {other.dtype}"
            )
        log.warn(f"copying between the shapes {self.shape} and {other.shape}")
        return (contiguous(other, order="C") if isinstance(other, DeviceArray) else other).reshape(self.shape)

    def set(self, ary: Any, async_: bool = False, stream: Any = None) -> None:
        """Copy another array into this one.

        Args:
            ary: A NumPy array or a `GPUArray`, of the same size and dtype. A different shape gives a warning.
            async_: Queue the copy on `stream`, and do not wait for it.
            stream: A stream of any library, or None for the default stream. It is used only with `async_`.

        Raises:
            ArgumentError: `ary` is not an array.
            UsageError: Its size or its dtype differs.
        """
        ary, stream, layout = self._match_shape(ary), stream if async_ else None, self._layout
        if not layout.forc and not isinstance(ary, DeviceArray):
            current_context(self._device)
            staged = new_array(self.shape, self.dtype, self.allocator, order_of(ary), stream)
            staged.set(ary, async_, stream)
            ary = staged
        self._switch_stream(stream)
        if isinstance(ary, DeviceArray):
            ary._switch_stream(stream)
            if is_plain_copy(self, ary) and not self._overlaps(ary, allow_same=True):
                copies.memcpy_dtod_async(self, ary, layout.nbytes, stream)
            else:
                copy_into(self, ary, stream)
        elif async_:
            copies.memcpy_htod_async(self, np.asarray(ary, None, layout.order), stream)
        else:
            copies.memcpy_htod(self, np.asarray(ary, None, layout.order))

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
        layout, target = self._layout, ary
        if pagelocked or not layout.forc:
            current_context(self._device)
        if not layout.forc:
            return self._get_strided(ary, pagelocked, async_, stream if async_ else None)
        if ary is None:
            target = (pagelocked_empty if pagelocked else np.empty)(layout.shape, layout.dtype, layout.order)
        elif isinstance(target := self._match_shape(ary), DeviceArray):
            raise ArgumentError("get() copies to a NumPy array. Between GPUArrays, use set()")
        elif layout.size and not (target.flags[layout.order] and (target is ary or np.may_share_memory(target, ary))):
            if async_:
                raise UsageError(f"an asynchronous get() needs an array that is contiguous in {layout.order} order")
            ary[...] = self.get().reshape(ary.shape)
            return target  # type: ignore[no-any-return]
        self._switch_stream(stream if async_ else None)
        if async_:
            copies.memcpy_dtoh_async(target, self, stream)
        else:
            copies.memcpy_dtoh(target, self)
        return target  # type: ignore[no-any-return]

    def _get_strided(self, ary: Any, pagelocked: bool, async_: bool, stream: Any) -> Array:
        if ary is not None:
            return copy_of(self, stream, order_of(self._match_shape(ary))).get(ary, pagelocked, async_, stream)
        axes, back = _outer_first(self.strides)
        host: Array = contiguous(self.transpose(axes), stream, "C").get(None, pagelocked, async_, stream)
        return host.transpose(back)

    def get_async(self, stream: Any = None, ary: Any = None) -> Array:
        """Queue a copy to `ary`, or to a new array, on `stream`, and return it. This is `get` with `async_=True`."""
        return self.get(ary, async_=True, stream=stream)

    def item(self) -> Any:
        """Return the only element as a Python value. Raises `ValueError` unless there is exactly one."""
        return self.get().item()

    def copy(self, order: str = "K") -> Self:
        """Return a copy with no gaps, in new memory from the same allocator.

        `order` is "C" or "F", or "K" for that of this array's strides. Raises `MemoryError` if the device is full.
        """
        return copy_of(self, None, order)

    def fill(self, value: Any, stream: Any = None) -> Self:
        """Set every element to `value`, and return this array. The work is queued on `stream`, or the default stream.

        `value` is converted to the dtype as in an assignment to a NumPy array, and raises the same errors.
        """
        element = np.zeros((), self._layout.dtype)
        element[()] = value
        if not self._layout.forc:
            if (
                element.dtype.char in "fd?bBhHiIlL"
                and element.dtype.isnative
                and not math.gcd(8, self._misalignment(), *self.strides) % self.itemsize
            ):
                assign(element[()], out=self, stream=stream)
                return self
            current_context(self._device)
            one = new_array((), self.dtype, self.allocator, stream=stream)
            copy_into(self, one.fill(element, stream), stream)
            return self
        self._switch_stream(stream)
        fill(self, element.tobytes(), stream)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        target = self[index]
        if isinstance(value, DeviceArray) and not value.shape and value.dtype == self.dtype:
            copy_into(target, value)
        elif isinstance(value, DeviceArray) or (not isinstance(value, NUMBERS) and np.ndim(value)):
            target.set(value)
        else:
            target.fill(value)


class ExportMethods(TransferMethods):
    """The protocols through which torch, CuPy, JAX and others share a `GPUArray`'s memory."""

    def _on_own_device(self) -> AbstractContextManager[None]:
        """Make a context on this array's GPU current inside a `with` block, unless one is current already."""
        return on_device(None if current_context(self._device).device.ordinal == self._device else self._device)

    def _numpy_proxy(self, dtype: DType) -> Array:
        """A NumPy array with this one's device address, shape and strides.

        Reading its elements would crash, and debuggers print local variables. So never bind it to a name.
        """
        return HostPointer(self._address or NOWHERE, self).as_array(self.shape, dtype, self.strides, False)

    def _is_on_default_stream(self) -> bool:
        """Whether all pending work on this array is on the default stream, of the current and primary context."""
        state, context = self.stream_state, current_context(self._device)
        return (
            not (busy or state.untracked or state.stream is not None)
            and context.is_primary
            and context._ordinal == state.device
        )

    def _make_streams_wait(self, streams: Iterable[int]) -> None:
        """Make these streams wait for all pending work on this array."""
        if self.stream_state.untracked and not is_capturing_here(self._device):
            Context.synchronize()  # The streams of that work are not known, and may have been destroyed.
            self.stream_state.untracked = False
        order_work(0, [(self.stream_state, True)])
        for theirs in streams:
            for ours in {0, handle_of(self.stream)} - {theirs}:
                order_streams(ours, theirs)

    def _stream_for_consumer(self) -> int | None:
        """Order a consumer of the CUDA array interface after the array's work, and return the stream to tell it."""
        stream = None if self.stream is None else handle_of(self.stream) or STREAM_LEGACY
        with self._on_own_device():
            # A consumer that waited for the default stream would break a capture.
            if is_capturing_here(self._device):
                return stream
            # torch ignores the "stream" field, so its current stream is made to wait here.
            is_primary = current_context().is_primary
            self._make_streams_wait({handle_of(self.stream), *(current_streams(self._device) if is_primary else ())})
            if is_primary or stream:
                return stream or STREAM_LEGACY
            api.call("cuStreamSynchronize", 0)  # A consumer would take the default stream to be the primary context's.
        return None

    @property
    @raises_attribute_errors
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if captures:
            refuse_export()
        layout = self._layout
        try:
            fields = [("", layout.dtype.str)] if layout.dtype.names is None else layout.dtype.descr
        except ValueError as problem:  # Its fields overlap or are out of order.
            raise UsageError(f"the CUDA array interface cannot describe {self.dtype}: {problem}") from None
        if self._is_on_default_stream() and not any(current_streams(self._device)) and can_use_default_stream():
            stream: int | None = STREAM_LEGACY
        else:
            stream = self._stream_for_consumer()
        self.stream_state.exported = self.stream_state.is_shared = True
        return {
            "version": 3,
            "data": (self.ptr, False),
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": layout.dtype.str,
            "descr": fields,
            "stream": stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if captures:
            refuse_export()
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("a GPUArray can be exported only to its own device. Use get() for a copy on the host")
        if copy:
            capsule = self.copy().__dlpack__(stream=stream, max_version=max_version)
            dlpack.add_flags(capsule, dlpack.IS_COPIED)
            return capsule
        code, carrier = _dlpack_type(self._layout.dtype)
        if stream == -1:  # The consumer asks for no ordering, and so uses the memory as one would a raw address.
            _ = self.ptr
        elif handle_of(stream) or not self._is_on_default_stream():
            with self._on_own_device():
                self._make_streams_wait([handle_of(stream)])
        self.stream_state.exported = self.stream_state.is_shared = True
        # NumPy makes the capsule, since its deleter is safe on any thread. The device and type are then corrected.
        try:
            capsule = self._numpy_proxy(carrier).__dlpack__(max_version=max_version)
        except TypeError:  # NumPy before 2.1.
            capsule = self._numpy_proxy(carrier).__dlpack__()
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.device_type, tensor.device_id, tensor.code = dlpack.CUDA, self._device, code
        if self._memory is None:
            tensor.data = 0
        return capsule
