"""Copies of rectangles and boxes between host memory, device memory and CUDA arrays."""

from __future__ import annotations

from typing import Any, ClassVar

from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.capture import current_capture
from jitcache.runtime.cuda.device import Context
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.pointers import address_in
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.memory.copies import device_info, host_array, host_info, run_ordered
from jitcache.runtime.memory.cuda_array import Array, handle_of_array

_ADVICE = "Check that the region lies inside both sides, and that an Array's offset and width are whole elements."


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

    __slots__ = ("_sides", "dst_pitch", "dst_x_in_bytes", "dst_y", "height", "src_pitch", "src_x_in_bytes", "src_y",
                 "width_in_bytes")  # fmt: skip
    _IS_3D: ClassVar[bool] = False
    width_in_bytes: int
    height: int

    def __init__(self) -> None:
        for cls in type(self).__mro__:
            for name in getattr(cls, "__slots__", ()):
                setattr(self, name, 0)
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
        driver = api.bindings()
        copy = driver.CUDA_MEMCPY3D() if self._IS_3D else driver.CUDA_MEMCPY2D()
        copy.WidthInBytes, copy.Height = self._count("width_in_bytes"), self._count("height")
        if self._IS_3D:
            copy.Depth = self._count("depth")
        if not (copy.WidthInBytes and copy.Height and (not self._IS_3D or copy.Depth)):
            return
        infos = [info for side in ("src", "dst") if (info := self._describe(side, copy))]
        function = "cuMemcpy3D" if self._IS_3D else "cuMemcpy2D"
        if stream is None or isinstance(stream, bool):
            run_ordered(function if self._IS_3D else "cuMemcpy2DUnaligned", [copy], infos, _ADVICE)
        else:
            run_ordered(f"{function}Async", [copy, handle_of(stream)], infos, _ADVICE)

    def _count(self, name: str) -> int:
        return count_of(getattr(self, name, 0), name)

    def _choose(self, side: str, kind: str, memory: Any) -> None:
        if kind == "ARRAY":
            handle_of_array(memory)
        else:
            self._info(side, kind, memory)
        self._sides[side] = kind, memory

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

    def _describe(self, side: str, copy: Any) -> ArrayInfo | None:
        """Fill in one side of the driver's `copy`, and check that it holds the region. Returns None for an `Array`."""
        if side not in self._sides:
            raise UsageError(f"the copy has no {side}. Call set_{side}_host, set_{side}_device or set_{side}_array")
        kind, memory = self._sides[side]
        x, y, z = (self._count(f"{side}_{name}") for name in ("x_in_bytes", "y", "z"))
        memory_type = getattr(api.bindings().CUmemorytype, f"CU_MEMORYTYPE_{kind}")
        fields = {"MemoryType": memory_type, "XInBytes": x, "Y": y, **({"Z": z} if self._IS_3D else {})}
        info = None
        if kind == "ARRAY":
            fields["Array"] = handle_of_array(memory)
            if capture := current_capture():
                capture.keep(memory)
        else:
            info = self._info(side, kind, memory)
            pitch, rows = (
                self._count(f"{side}_pitch") or copy.WidthInBytes,
                self._count(f"{side}_height") or copy.Height,
            )
            last_slice = z + (copy.Depth - 1 if self._IS_3D else 0)
            if copy.WidthInBytes > pitch and (copy.Height > 1 or last_slice):
                raise LogicError(f"{side}_pitch is {pitch}, which is less than width_in_bytes, {copy.WidthInBytes}")
            end = (last_slice * rows + y + copy.Height - 1) * pitch + x + copy.WidthInBytes
            if info.nbytes is not None and end > info.nbytes:
                raise LogicError(f"the region ends at byte {end:,} of {side}, which holds {info.nbytes:,}")
            fields |= {"Host" if kind == "HOST" else "Device": info.pointer, "Pitch": pitch}
            fields |= {"Height": rows} if self._IS_3D else {}
        for name, value in fields.items():
            setattr(copy, side + name, value)
        return info


class Memcpy3D(Memcpy2D):
    """A copy of `depth` slices, each as a `Memcpy2D` copies it.

    Attributes:
        depth: The number of slices.
        src_z, dst_z: The first slice on each side. They begin as 0.
        src_height, dst_height: The rows from one slice to the next. An `Array` has none, and 0 means `height`.
    """

    __slots__ = ("depth", "dst_height", "dst_lod", "dst_z", "src_height", "src_lod", "src_z")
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
