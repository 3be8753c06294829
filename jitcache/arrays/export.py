"""Handing a `GPUArray` to another library, by the CUDA array interface or DLPack."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from jitcache.arrays.transfers import TransferMethods
from jitcache.core.attributes import raises_attribute_errors
from jitcache.errors import UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import STREAM_LEGACY
from jitcache.runtime.cuda.context import is_capturing_here
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.ordering import on_device, order_streams
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.cuda.stream_state import order_work
from jitcache.runtime.interop import dlpack


class ExportMethods(TransferMethods):
    """The protocols through which torch, CuPy, JAX and others share a `GPUArray`'s memory."""

    def _on_own_device(self) -> AbstractContextManager[None]:
        """Make a context on this array's GPU current inside a `with` block, unless one is current already."""
        return on_device(None if current_context(self._device).device.ordinal == self._device else self._device)

    def _make_streams_wait(self, streams: Iterable[int]) -> None:
        """Make these streams wait for all pending work on this array."""
        if self.stream_state.untracked and not is_capturing_here(self._device):
            Context.synchronize()  # The streams of that work are not known, and may have been destroyed.
            self.stream_state.untracked = False
        order_work(0, [(self.stream_state, True)])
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
                is_primary = current_context().is_primary
                self._make_streams_wait(
                    {handle_of(self.stream), *(current_streams(self._device) if is_primary else ())}
                )
                if is_primary or stream:
                    stream = stream or STREAM_LEGACY
                else:  # A consumer would take the default stream to be the primary context's.
                    api.call("cuStreamSynchronize", 0)
        self.stream_state.exported = self.stream_state.is_shared = True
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
        self.stream_state.exported = self.stream_state.is_shared = True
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
