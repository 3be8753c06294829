"""Copies of rectangles and boxes between host memory, device memory and CUDA arrays."""

from __future__ import annotations

import functools
import operator
from typing import Any, ClassVar

from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of, functions
from jitcache.runtime.cuda.capture import current_capture
from jitcache.runtime.cuda.device import Context
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.pointers import address_in
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.memory.allocation import plain_address
from jitcache.runtime.memory.calls import device_info, host_array, host_info, run_ordered
from jitcache.runtime.memory.cuda_array import Array, handle_of_array

_ADVICE = "Check that the region lies inside both sides, and that an Array's offset and width are whole elements."


@functools.cache
def _memory_type(kind: str) -> Any:
    return getattr(api.bindings().CUmemorytype, f"CU_MEMORYTYPE_{kind}")


def _buffer_info(buffer: Any, is_written: bool) -> ArrayInfo:
    """Describe a host buffer. A NumPy array may have gaps, since the pitch says where its rows lie."""
    cls: type = type(buffer)
    if array_kind(cls) != "numpy" or buffer.flags.forc:
        return host_info(host_array(buffer, writable=is_written))
    if min(buffer.strides) < 0:
        raise UsageError("the host array has a negative stride. Use np.ascontiguousarray(array)")
    info = host_info(host_array(buffer[(slice(1),) * buffer.ndim], writable=is_written))
    info.nbytes = buffer.itemsize + sum((n - 1) * step for n, step in zip(buffer.shape, buffer.strides, strict=True))
    return info


class Memcpy2D:
    """A copy of `height` rows of `width_in_bytes` bytes. Choose its two sides, set its attributes, and call it.

    Attributes:
        width_in_bytes, height: The size of the region.
        src_x_in_bytes, src_y, dst_x_in_bytes, dst_y: Where the region starts on each side. They begin as 0.
        src_pitch, dst_pitch: The bytes from one row to the next. An `Array` has none, and 0 means `width_in_bytes`.
    """

    _FIELDS: ClassVar[tuple[str, ...]] = (
        "width_in_bytes", "height", "src_x_in_bytes", "src_y", "src_pitch", "dst_x_in_bytes", "dst_y", "dst_pitch"
    )  # fmt: skip
    __slots__ = ("_last", "_sides", *_FIELDS)
    _fields_of = operator.attrgetter(*_FIELDS)
    _IS_3D: ClassVar[bool] = False
    width_in_bytes: int
    height: int

    def __init__(self) -> None:
        for name in self._FIELDS:
            setattr(self, name, 0)
        #: The fields of the last call, the driver's description of them, and each side's address and end.
        self._last: tuple[tuple[Any, ...], Any, list[tuple[int, int]]] | None = None
        #: For "src" and "dst", the name of the driver's type of memory, and the object.
        self._sides: dict[str, tuple[str, Any]] = {}

    def set_src_host(self, buffer: Any) -> None:
        """Copy from `buffer`, a NumPy array or another host buffer."""
        self._choose("src", "HOST", buffer)

    def set_src_device(self, devptr: Any) -> None:
        """Copy from `devptr`, an allocation, a contiguous device array or an address."""
        self._choose("src", "DEVICE", devptr)

    def set_src_array(self, array: Array) -> None:
        """Copy from the CUDA `array`."""
        self._choose("src", "ARRAY", array)

    def set_src_unified(self, buffer: Any) -> None:
        """Copy from `buffer`, which is host, managed or device memory."""
        self._choose("src", "UNIFIED", buffer)

    def set_dst_host(self, buffer: Any) -> None:
        """Copy to `buffer`, a NumPy array or another host buffer."""
        self._choose("dst", "HOST", buffer)

    def set_dst_device(self, devptr: Any) -> None:
        """Copy to `devptr`, an allocation, a contiguous device array or an address."""
        self._choose("dst", "DEVICE", devptr)

    def set_dst_array(self, array: Array) -> None:
        """Copy to the CUDA `array`."""
        self._choose("dst", "ARRAY", array)

    def set_dst_unified(self, buffer: Any) -> None:
        """Copy to `buffer`, which is host, managed or device memory."""
        self._choose("dst", "UNIFIED", buffer)

    def __call__(self, stream: Any = None, aligned: bool = False) -> None:
        """Make the copy, or queue it on `stream`. Any pitch will do, so `aligned`, which may come first, is ignored.

        Raises `LogicError` if the region runs past the end of a side, and `UsageError` if a side is not chosen.
        """
        is_async = not (stream is None or isinstance(stream, bool))
        function = ("cuMemcpy3D" if self._IS_3D else "cuMemcpy2D") + (
            "Async" if is_async else "" if self._IS_3D else "Unaligned"
        )
        fields, last, sides = self._fields_of(self), self._last, self._sides
        if last and last[0] == fields:  # Device memory that has not moved needs no new description.
            (source, source_end), (target, target_end), on = *last[2], stream if is_async else None
            if (
                plain_address(sides["src"][1], source_end, on) == source
                and plain_address(sides["dst"][1], target_end, on) == target
            ):
                status = (functions[function](last[1], stream._handle) if is_async else functions[function](last[1]))[0]
                if status:
                    raise api.error(status, function, _ADVICE)
                return
        counts = dict(zip(self._FIELDS, map(count_of, fields, self._FIELDS), strict=True))
        if not (counts["width_in_bytes"] and counts["height"] and counts.get("depth", 1)):
            return
        driver = api.bindings()
        copy = driver.CUDA_MEMCPY3D() if self._IS_3D else driver.CUDA_MEMCPY2D()
        copy.WidthInBytes, copy.Height = counts["width_in_bytes"], counts["height"]
        if self._IS_3D:
            copy.Depth = counts["depth"]
        found = [each for side in ("src", "dst") if (each := self._describe(side, copy, counts))]
        run_ordered(function, [copy, handle_of(stream)] if is_async else [copy], [info for info, _ in found], _ADVICE)
        if sides["src"][0] == sides["dst"][0] == "DEVICE":
            self._last = fields, copy, [(info.pointer, end) for info, end in found]

    def _choose(self, side: str, kind: str, memory: Any) -> None:
        if kind == "ARRAY":
            handle_of_array(memory)
        else:
            self._info(side, kind, memory)
        self._sides[side], self._last = (kind, memory), None

    @staticmethod
    def _info(side: str, kind: str, memory: Any) -> ArrayInfo:
        cls: type = type(memory)
        is_buffer = array_kind(cls) == "numpy" or isinstance(memory, (bytes, bytearray, memoryview))
        if kind == "HOST" or (kind == "UNIFIED" and is_buffer):
            return _buffer_info(memory, side == "dst")
        if (
            is_buffer
            and address_in(memory) is None
            and not hasattr(getattr(memory, "base", None), "get_device_pointer")
        ):
            raise ArgumentError(f"this is host memory. Use set_{side}_host()")
        return device_info(memory, 0, "dest" if side == "dst" else side)

    def _describe(self, side: str, copy: Any, counts: dict[str, int]) -> tuple[ArrayInfo, int] | None:
        """Fill in one side of the driver's `copy`, and check that it holds the region.

        Returns its memory and the offset of the region's end, or None for an `Array`.
        """
        if side not in self._sides:
            raise UsageError(f"the copy has no {side}. Call set_{side}_host, set_{side}_device or set_{side}_array")
        kind, memory = self._sides[side]
        x, y, z = counts[f"{side}_x_in_bytes"], counts[f"{side}_y"], counts.get(f"{side}_z", 0)
        setattr(copy, f"{side}MemoryType", _memory_type(kind))
        for name, value in (("XInBytes", x), ("Y", y), ("Z", z)):
            if value:
                setattr(copy, side + name, value)
        if kind == "ARRAY":
            setattr(copy, f"{side}Array", handle_of_array(memory))
            if capture := current_capture():
                capture.keep(memory)
            return None
        info, width, height = self._info(side, kind, memory), counts["width_in_bytes"], counts["height"]
        pitch, rows = counts[f"{side}_pitch"] or width, counts.get(f"{side}_height") or height
        last_slice = z + counts.get("depth", 1) - 1
        if width > pitch and (height > 1 or last_slice):
            raise LogicError(f"{side}_pitch is {pitch}, which is less than width_in_bytes, {width}")
        end = (last_slice * rows + y + height - 1) * pitch + x + width
        if info.nbytes is not None and end > info.nbytes:
            raise LogicError(f"the region ends at byte {end:,} of {side}, which holds {info.nbytes:,}")
        setattr(copy, side + ("Host" if kind == "HOST" else "Device"), info.pointer)
        setattr(copy, f"{side}Pitch", pitch)
        if self._IS_3D:
            setattr(copy, f"{side}Height", rows)
        return info, end


class Memcpy3D(Memcpy2D):
    """A copy of `depth` slices, each as a `Memcpy2D` copies it.

    Attributes:
        depth: The number of slices.
        src_z, dst_z: The first slice on each side. They begin as 0.
        src_height, dst_height: The rows from one slice to the next. An `Array` has none, and 0 means `height`.
    """

    __slots__ = ("depth", "dst_height", "dst_lod", "dst_z", "src_height", "src_lod", "src_z")
    _FIELDS = (*Memcpy2D._FIELDS, *__slots__)
    _fields_of = operator.attrgetter(*_FIELDS)
    _IS_3D = True
    depth: int


class Memcpy3DPeer(Memcpy3D):
    """A `Memcpy3D` between two contexts. With unified addressing, the driver finds both from the memory itself."""

    __slots__ = ()

    def set_src_context(self, ctx: Context) -> None:
        """Accept `ctx` as the context of one side. Raises `ArgumentError` if it is not a `Context`."""
        if not isinstance(ctx, Context):
            raise ArgumentError(f"this needs a jitcache.driver.Context, but it got {ctx!r}")

    set_dst_context = set_src_context
