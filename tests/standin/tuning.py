"""The kernels of jitcache/tuning/compare.cu for arrays of floats, so that the stand-in can judge candidates."""

import ctypes
import struct

import numpy as np

import standin

_NUMBERS = "Q16q16q3i"
_BYTES = f"{struct.calcsize(_NUMBERS + '0q')}s"


def _array(numbers):
    address, *axes, rank, _, size = struct.unpack_from(_NUMBERS, numbers)
    first = np.frombuffer((ctypes.c_char * size).from_address(address), f"f{size}")
    return np.lib.stride_tricks.as_strided(first, axes[:rank], axes[16 : 16 + rank])


def _words(address, count, dtype):
    return np.frombuffer((ctypes.c_uint64 * count).from_address(address), dtype)


def _compare(got, wanted, count, rtol, atol, found):
    (differing,) = np.nonzero(~np.isclose(_array(got), _array(wanted), rtol, atol, equal_nan=True).ravel())
    _words(found, 2, np.int64)[:] = len(differing), count - min(differing, default=count)


def _gather(numbers, indexes, values, count):
    _words(values, count, np.float64)[:] = _array(numbers).flat[_words(indexes, count, np.int64)]


def add_one(y):
    standin.floats(y, 2)[:] += 1


def emulate(**kernels):
    """As `standin.emulate`. By default, a kernel named `add` changes the array that is its first argument."""
    standin.emulate(
        compare=([_BYTES, _BYTES, *"qddQ"], _compare),
        gather=([_BYTES, *"QQi"], _gather),
        clear=([_BYTES], lambda numbers: _array(numbers).fill(0)),
        **(kernels or {"add": ("Q", add_one)}),
    )
