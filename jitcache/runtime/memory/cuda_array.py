"""CUDA arrays: the opaque memory that texture and surface objects read."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitcache.core.attributes import raises_attribute_errors
from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.device import Resource
from jitcache.runtime.cuda.enums import array_format
from jitcache.runtime.memory.allocation import allocate

_FORMATS = {
    **{np.dtype(f"uint{bits}"): array_format[f"UNSIGNED_INT{bits}"] for bits in (8, 16, 32)},
    **{np.dtype(f"int{bits}"): array_format[f"SIGNED_INT{bits}"] for bits in (8, 16, 32)},
    np.dtype(np.float16): array_format.HALF,
    np.dtype(np.float32): array_format.FLOAT,
}
_ALL_FORMATS = set(array_format)


def dtype_to_array_format(dtype: Any) -> Any:
    """Return the `array_format` for the NumPy `dtype`. Raises `ArgumentError` if there is none."""
    if np.dtype(dtype) not in _FORMATS:
        raise ArgumentError(f"an Array holds integers of up to 32 bits, float16 or float32, but not {np.dtype(dtype)}")
    return _FORMATS[np.dtype(dtype)]


@dataclass(slots=True)
class ArrayDescriptor:
    """The size and format of an `Array` of one or two dimensions.

    Attributes:
        width: The elements in a row.
        height: The rows, or 0 for one dimension.
        format: The `array_format` of each channel.
        num_channels: The channels in an element: 1, 2 or 4.
    """

    width: int = 0
    height: int = 0
    format: int = 0
    num_channels: int = 0


@dataclass(slots=True)
class ArrayDescriptor3D(ArrayDescriptor):
    """The size and format of an `Array` of one to three axes. The first parameters are those of `ArrayDescriptor`.

    Attributes:
        depth: The slices or layers, or 0 for fewer dimensions.
        flags: A combination of `array3d_flags`.
    """

    depth: int = 0
    flags: int = 0


@functools.lru_cache(maxsize=64)
def _driver_descriptor(kind: int, channels: int, width: int, height: int, depth: int, flags: int) -> tuple[Any, int]:
    """The driver's descriptor of such an array, and the bytes of its elements."""
    wanted = api.bindings().CUDA_ARRAY3D_DESCRIPTOR()
    wanted.Width, wanted.Height, wanted.Depth, wanted.Flags = width, height, depth, flags
    wanted.Format, wanted.NumChannels = api.bindings().CUarray_format(kind), channels
    channel_size = next((dtype.itemsize for dtype, known in _FORMATS.items() if known == kind), 1)
    return wanted, width * (height or 1) * (depth or 1) * channels * channel_size


class Array(Resource):
    """A CUDA array in the current context, which is freed when it is garbage collected.

    Args:
        descriptor: An `ArrayDescriptor` or an `ArrayDescriptor3D`.

    Raises:
        UsageError: The descriptor lacks its width, its format or its channels.
        LogicError: The device does not allow such an array.
        MemoryError: The device has too little free memory.
    """

    def __init__(self, descriptor: ArrayDescriptor) -> None:
        if not isinstance(descriptor, ArrayDescriptor):
            raise ArgumentError(f"this needs an ArrayDescriptor or an ArrayDescriptor3D, but it got {descriptor!r}")
        more = (descriptor.depth, descriptor.flags) if isinstance(descriptor, ArrayDescriptor3D) else (0, 0)
        if not (descriptor.width and descriptor.format in _ALL_FORMATS and descriptor.num_channels in (1, 2, 4)):
            raise UsageError(f"an Array needs a width, an array_format and 1, 2 or 4 channels, but it got {descriptor}")
        sizes = map(count_of, (descriptor.width, descriptor.height, *more), ("width", "height", "depth", "flags"))
        wanted, nbytes = _driver_descriptor(descriptor.format, descriptor.num_channels, *sizes)
        self._handle = int(allocate("cuArray3DCreate", nbytes, wanted))
        self._own(self._handle, "cuArrayDestroy")

    @property
    @raises_attribute_errors
    def handle(self) -> int:
        """The `CUarray`, as an int. Raises `LogicError` if the array has been freed."""
        if not (self._owned and self.context.alive):
            raise LogicError("this Array has been freed")
        return self._handle

    def free(self) -> None:
        """Free the array now. Raises `LogicError` if it has been freed already."""
        if not self._owned:
            raise LogicError("this Array has been freed already")
        self._release_unless_captured()

    def get_descriptor_3d(self) -> ArrayDescriptor3D:
        """Return the array's descriptor, whatever its dimensions."""
        found = api.call("cuArray3DGetDescriptor", self.handle)
        kind = array_format(int(found.Format))
        return ArrayDescriptor3D(found.Width, found.Height, kind, found.NumChannels, found.Depth, found.Flags)

    def get_descriptor(self) -> ArrayDescriptor:
        """Return the descriptor of an array of one or two dimensions. Raises `LogicError` if it has three."""
        found = self.get_descriptor_3d()
        if found.depth:
            raise LogicError("this Array has three dimensions. Use get_descriptor_3d()")
        return ArrayDescriptor(found.width, found.height, found.format, found.num_channels)


def handle_of_array(array: object) -> int:
    """The `CUarray` of an argument that must be an `Array`."""
    if not isinstance(array, Array):
        raise ArgumentError(f"this needs a driver.Array, but it got {type(array).__name__}")
    return array._handle if array._owned and array.context.alive else array.handle
