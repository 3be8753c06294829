"""The check of an array of indices. A kernel makes it as it goes, and reports a bad index in pinned memory."""

from __future__ import annotations

import ctypes
from typing import Any

from jitcache.arrays.base import DeviceArray, as_array
from jitcache.arrays.kernels.operation import contiguous
from jitcache.core.config import settings
from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import relaxed_capture
from jitcache.runtime.cuda.stream import is_capturing
from jitcache.runtime.memory.allocation import allocate
from jitcache.runtime.memory.default_pool import DefaultPool

#: Gives the place of `index + offset` in an array that is not empty, or `otherwise` if that is outside it. Where nobody
#: waits for a report, the kernel faults instead.
PLACE_OF = """
template <class Index>
__device__ long place_of(Index index, long offset, long size, long *report, long otherwise)
{
    long at = long(index) + offset, place = at < 0 ? at + size : at;
    if (size_t(place) < size_t(size) && (index > 0) == (long(index) > 0))
        return place;
    if (!report)
        __trap();
    *report = index ? long(index) : at;
    return otherwise;
}
"""


class OutOfRangeError(UsageError, IndexError):
    """An array of indices holds one that is outside the array that it indexes."""


def as_indices(indices: Any, stream: Any) -> DeviceArray:
    """Check that an array holds integers, and return it as a contiguous `GPUArray`."""
    array: DeviceArray = contiguous(as_array(indices), stream)
    if array._layout.dtype.kind not in "iu":
        raise ArgumentError(f"indices must be integers, but they are {array.dtype}")
    return array


def out_of_range(index: object, sizes: set[int]) -> OutOfRangeError:
    """The error for an index that is outside an array with one of these sizes."""
    listed = " or ".join(f"{size:,}" for size in sorted(sizes))
    return OutOfRangeError(f"{index} is outside the array, which has {listed} elements")


class Report:
    """A `with` block for kernels on a stream that report a bad index at `address`. Leaving it waits for them.

    The address is 0 in a graph, and if checks are off.
    """

    address = 0
    #: An index that they have reported, or 0.
    index = 0

    def __init__(self, pool: DefaultPool, stream: int) -> None:
        self._words, self._stream = pool.pinned_words, stream

    def __enter__(self) -> Report:
        if not (is_capturing(self._stream) or settings().check == "off"):
            try:
                self.address, self._word = self._words.pop()
            except IndexError:
                with relaxed_capture():
                    self.address = int(allocate("cuMemHostAlloc", 8, 8, 0))
                self._word = ctypes.c_int64.from_address(self.address)
            self._word.value = 0
        return self

    def __exit__(self, *problem: object) -> None:
        if self.address:
            api.call("cuStreamSynchronize", self._stream)
            self.index = self._word.value
            self._words.append((self.address, self._word))
