"""Copies a launch's arrays between guard bands, and finds what the kernel changed in the copies.

A guard band is memory that is filled with a known value, so that a write to it shows. Each group of overlapping arrays
is copied twice. The kernel gets one copy, which is afterwards compared with the other:

    guard band | the group, with its gaps filled as the bands are | guard band
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernels
from jitcache.modules.debug.groups import Array, ArrayGroup
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.launch.uses import Output, Place, Snapshot
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.regions import copy_region, download

_KERNEL = "jitcache_difference"
_BLOCK, _MOST_BLOCKS = 256, 2048
_NOWHERE = (1 << 64) - 1

#: A guard band is as long as its group, within these limits.
_SHORTEST_BAND, _LONGEST_BAND = 64 << 10, 16 << 20
#: The addresses of a group and of its copies are equal modulo this, so that a kernel finds the same alignment.
_ALIGNMENT = 1024


@functools.cache
def _loader() -> ModuleLoader:
    return ModuleLoader(Binary(Path(__file__).with_name("difference.ptx").read_bytes(), "ptx", "", Kernels(), {}))


class _Differences:
    """Finds and copies differing bytes on `stream`, by difference.ptx. `answer` points to 8 bytes of scratch."""

    def __init__(self, stream: int, answer: int) -> None:
        self._stream, self._answer = stream, answer
        self._kernel = _loader().kernel_in(current_context(), _KERNEL, _KERNEL).handle

    def _enqueue(self, before: int, after: int, size: int, target: int) -> None:
        values = np.array([before, after, size, target, self._answer], np.uint64)
        params = np.array([values.ctypes.data + 8 * at for at in range(len(values))], np.uint64)
        sizes = (min(-(-size // _BLOCK), _MOST_BLOCKS), 1, 1, _BLOCK, 1, 1)
        api.call("cuLaunchKernel", self._kernel, *sizes, 0, self._stream, params.ctypes.data, 0)

    def first(self, before: int, after: int, size: int) -> int | None:
        """The offset of the first of `size` bytes that differs, or None."""
        if size <= 0:
            return None
        api.call("cuMemsetD8Async", self._answer, 0xFF, 8, self._stream)
        self._enqueue(before, after, size, 0)
        offset = int(download(self._answer, 1, np.uint64, self._stream)[0])
        return None if offset == _NOWHERE else offset

    def copy(self, before: int, after: int, size: int, target: int) -> None:
        """Enqueue a copy of just the bytes that differ, from `after` to `target`."""
        self._enqueue(before, after, size, target)


def _poison(group: ArrayGroup, serial: int) -> int:
    """The 32-bit word that fills a group's bands.

    It is a NaN in every float format of 16 bits or more, so a stray read shows in the results. As a double it is a
    signalling NaN, which arithmetic changes. It differs between groups, or a copy from band to band would go unseen.
    """
    if any(array.use.info.element and array.use.info.itemsize == 1 for array in group.arrays):
        return 0x01010101 * (0xA5 + serial % 64)
    return (0x7FF1 + serial % 7) << 16 | (0xFF91 + serial % 100)


def _with_bands(group: ArrayGroup) -> range:
    band = min(max(group.end - group.start, _SHORTEST_BAND), _LONGEST_BAND)
    start, end = group.start - band, group.end + band
    return range(start - start % _ALIGNMENT, end + -end % _ALIGNMENT)


class StrayWrite(NamedTuple):
    """A write that a kernel must not make. `address` is where it would have gone without the copy."""

    group: ArrayGroup
    address: int


class Copies:
    """The copies for one launch on `stream`. Creating them raises `MemoryError` if the device has no room.

    The kernel is to get copies of the `guarded` groups.
    """

    def __init__(self, guarded: Sequence[ArrayGroup], stream: int) -> None:
        self._stream = stream
        self._spans = {group: _with_bands(group) for group in guarded}
        # The kernel's copies come last, so that a long overrun cannot alter what they are compared with.
        order = [*guarded, *guarded]
        *offsets, size = itertools.accumulate((len(self._spans[group]) for group in order), initial=_ALIGNMENT)
        self._memory = mem_alloc(size + _ALIGNMENT)
        base = int(self._memory) + -int(self._memory) % _ALIGNMENT
        shifts = [(group, base + at - self._spans[group].start) for group, at in zip(order, offsets, strict=True)]
        #: The offset from each group to its unchanged copy, and to the copy that the kernel gets.
        self._before, self.shifts = dict(shifts[: len(self._spans)]), dict(shifts[len(self._spans) :])
        self._differences = _Differences(stream, base)
        for serial, group in enumerate(guarded):
            self._fill(group, _poison(group, serial))
        self._strided = {group: Snapshot(self._strided_outputs(group), stream) for group in guarded}

    def _strided_outputs(self, group: ArrayGroup) -> list[Output]:
        """A group's writable arrays that have gaps, at their addresses in the unchanged copy."""
        arrays = (array for array in group.arrays if array.may_write and array.has_gaps and array.use.info.nbytes)
        return [Output(use, region.shifted(self._before[group])) for use, region in arrays]

    def _copy(self, target: int, source: int, size: int) -> None:
        api.call("cuMemcpyAsync", target, source, size, self._stream)

    def _fill(self, group: ArrayGroup, poison: int) -> None:
        span, shift = self._spans[group], self.shifts[group]
        api.call("cuMemsetD32Async", span.start + shift, poison, len(span) // 4, self._stream)
        for region in {array.region for array in group.arrays if array.use.info.nbytes}:
            copy_region(region.shifted(shift), region, self._stream)
        self._copy(span.start + self._before[group], span.start + shift, len(span))

    def _first_change(self, group: ArrayGroup, start: int, end: int) -> int | None:
        before, after = start + self._before[group], start + self.shifts[group]
        offset = self._differences.first(before, after, end - start)
        return None if offset is None else start + offset

    def is_guarded(self, place: Place, offset: int) -> bool:
        """Whether a write at this offset from the array at `place` goes to a copy or to its bands."""
        arrays = ((array, span) for group, span in self._spans.items() for array in group.arrays)
        return any(array.use.place == place and array.region.address + offset in span for array, span in arrays)

    def stray_write(self) -> StrayWrite | None:
        """The first write to a copy that went anywhere but to an element of a writable array."""
        for group in self.shifts:
            if (address := self._stray_write_in(group)) is not None:
                return StrayWrite(group, address)
        return None

    def _stray_write_in(self, group: ArrayGroup) -> int | None:
        writable = [array for array in group.arrays if array.may_write and array.use.info.nbytes]
        # The elements of an array with gaps are made equal in both copies for a while, so that only its gaps differ.
        saved = self._strided[group]
        for _, region in saved.outputs:
            copy_region(region, region.shifted(self.shifts[group] - self._before[group]), self._stream)
        span = self._spans[group]
        allowed = [(array.region.lowest, array.region.end) for array in writable if not array.has_gaps]
        position = span.start
        for start, end in (*sorted(allowed), (span.stop, span.stop)):
            if (address := self._first_change(group, position, start)) is not None:
                return address
            position = max(position, end)
        saved.restore(self._stream)
        return None

    def changed(self) -> list[tuple[ArrayGroup, Array]]:
        """The writable arrays that the kernel has changed."""
        pairs = ((group, array) for group in self._spans for array in group.arrays if array.may_write)
        return [(g, a) for g, a in pairs if self._first_change(g, a.region.lowest, a.region.end) is not None]

    def write_back(self, group: ArrayGroup) -> None:
        """Enqueue the kernel's changes to a guarded group. Another stream may be writing its other bytes."""
        before, after = group.start + self._before[group], group.start + self.shifts[group]
        self._differences.copy(before, after, group.end - group.start, group.start)

    def free(self) -> None:
        self._strided.clear()
        self._memory.free()
