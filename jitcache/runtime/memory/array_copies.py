"""Copies to and from CUDA arrays, and new CUDA arrays that hold a matrix or a volume."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.enums import array3d_flags, array_format
from jitcache.runtime.interop.strides import check_order
from jitcache.runtime.memory.allocation import plain_address
from jitcache.runtime.memory.calls import device_info, host_array, host_info, run_ordered
from jitcache.runtime.memory.cuda_array import Array, ArrayDescriptor3D, dtype_to_array_format, handle_of_array
from jitcache.runtime.memory.pitched import Memcpy3D

__all__ = [
    "gpuarray_to_array",
    "make_multichannel_2d_array",
    "matrix_to_array",
    "memcpy_atoa",
    "memcpy_atod",
    "memcpy_atoh",
    "memcpy_dtoa",
    "memcpy_htoa",
    "np_to_array",
]

# CUDA arrays have no format for these, so they are stored as several 32-bit channels.
_WIDE_DTYPES = tuple(map(np.dtype, (np.float64, np.complex64, np.complex128)))


def _place(array: Array, index: int) -> tuple[int, int]:
    return handle_of_array(array), count_of(index, "the index")


def _copy(function: str, target: Any, source: Any, size: int) -> None:
    """Copy between two sides. Each is a `_place`, or else host or device memory, as the function's name says."""
    args: list[Any] = []
    infos = []
    size = count_of(size, "len")
    for side, kind, role in ((target, function[-1], "dest"), (source, function[-4], "src")):
        if kind == "A":
            args += side
        elif kind == "D" and (address := plain_address(side, size)):
            args.append(address)
        else:
            infos.append(host_info(side) if kind == "H" else device_info(side, size, role))
            args.append(infos[-1].pointer)
    if size:
        run_ordered(function, [*args, size], infos, "The bytes must be whole elements, and lie inside the Array.")


def memcpy_htoa(ary: Array, index: int, src: Any) -> None:
    """Copy the whole host buffer `src` into the 1D CUDA array `ary`, from its byte `index` on.

    Raises `LogicError` unless the bytes are whole elements that lie inside the array.
    """
    host = host_array(src)
    _copy("cuMemcpyHtoA", _place(ary, index), host, host.nbytes)


def memcpy_atoh(dest: Any, ary: Array, index: int) -> None:
    """Fill the host buffer `dest` from the 1D CUDA array `ary`, from its byte `index` on. See `memcpy_htoa`."""
    host = host_array(dest, writable=True)
    _copy("cuMemcpyAtoH", host, _place(ary, index), host.nbytes)


def memcpy_dtoa(ary: Array, index: int, src: Any, len: int) -> None:
    """Copy `len` bytes of the device memory `src` into `ary`, from its byte `index` on. See `memcpy_htoa`."""
    _copy("cuMemcpyDtoA", _place(ary, index), src, len)


def memcpy_atod(dest: Any, ary: Array, index: int, len: int) -> None:
    """Copy `len` bytes of `ary`, from its byte `index` on, to the device memory `dest`. See `memcpy_htoa`."""
    _copy("cuMemcpyAtoD", dest, _place(ary, index), len)


def memcpy_atoa(dest: Array, dest_index: int, src: Array, src_index: int, len: int) -> None:
    """Copy `len` bytes from the byte `src_index` of `src` to the byte `dest_index` of `dest`. See `memcpy_htoa`."""
    _copy("cuMemcpyAtoA", _place(dest, dest_index), _place(src, src_index), len)


def _sizes(data: Any, order: str, ranks: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an array that lies in memory in that order, with the innermost axis first."""
    check_order(order)
    if not hasattr(data, "flags"):
        raise ArgumentError(f"this needs a NumPy array or a GPUArray, but it got {type(data).__name__}")
    if data.ndim not in ranks:
        raise UsageError(f"this needs an array with {' or '.join(map(str, ranks))} axes, but its shape is {data.shape}")
    return tuple(data.shape if order == "F" else data.shape[::-1])


def _filled(data: Any, order: str, sizes: tuple[int, ...], channels: int = 1, for_surface: bool = False) -> Array:
    """A new CUDA array of `sizes` elements, innermost first, that holds a NumPy array or a GPUArray."""
    width, height, depth = (*sizes, 0)[:3]
    if data.dtype in _WIDE_DTYPES and channels == 1:
        descriptor = ArrayDescriptor3D(width, height, array_format.SIGNED_INT32, data.itemsize // 4, depth)
    else:
        descriptor = ArrayDescriptor3D(width, height, dtype_to_array_format(data.dtype), channels, depth)
    if for_surface:  # As in PyCUDA, a matrix becomes the one layer of a layered array.
        descriptor.depth = depth or 1
        descriptor.flags = array3d_flags.SURFACE_LDST | (0 if depth else array3d_flags.LAYERED)
    copy = Memcpy3D()
    if isinstance(data, np.ndarray):
        copy.set_src_host(np.asfortranarray(data) if order == "F" else np.ascontiguousarray(data))
    elif data.flags.f_contiguous if order == "F" else data.flags.c_contiguous:
        copy.set_src_device(data)
    else:
        raise UsageError(f"the GPUArray is not contiguous in {order} order")
    array = Array(descriptor)
    copy.set_dst_array(array)
    copy.width_in_bytes, copy.height, copy.depth = width * channels * data.itemsize, height, depth or 1
    copy()
    return array


def matrix_to_array(matrix: Any, order: str, allow_double_hack: bool = False) -> Array:
    """Return a new CUDA array that holds the 2D NumPy array `matrix`.

    With the `order` "C", its element (x, y) is `matrix[y, x]`, and with "F" it is `matrix[x, y]`. float64 needs
    `allow_double_hack`, and is stored as pairs of 32-bit integers. Raises `ArgumentError` for a dtype with no format.
    """
    sizes = _sizes(matrix, order.upper(), (2,))
    if not (allow_double_hack and matrix.dtype == np.float64):
        dtype_to_array_format(matrix.dtype)
    return _filled(matrix, order.upper(), sizes)


def np_to_array(nparray: Any, order: str, allowSurfaceBind: bool = False) -> Array:
    """Return a new CUDA array that holds `nparray`, which has two or three axes.

    x is its last axis if `order` is "C", and its first if it is "F". float64 and complex numbers are stored as several
    32-bit integers. With `allowSurfaceBind`, a surface can use the array, and a matrix becomes its one layer.
    """
    return _filled(nparray, order, _sizes(nparray, order, (2, 3)), for_surface=allowSurfaceBind)


def gpuarray_to_array(gpuarray: Any, order: str, allowSurfaceBind: bool = False) -> Array:
    """Return `np_to_array(gpuarray, order, allowSurfaceBind)` for a `GPUArray` that is contiguous in that order."""
    return np_to_array(gpuarray, order, allowSurfaceBind)


def make_multichannel_2d_array(ndarray: Any, order: str) -> Array:
    """Return a new 2D CUDA array of several channels that holds `ndarray`.

    Its shape is (height, width, channels) if `order` is "C", and (channels, width, height) if it is "F".
    """
    channels, *sizes = _sizes(ndarray, order.upper(), (3,))
    return _filled(ndarray, order.upper(), tuple(sizes), channels)
