"""Finds the allocation that an array is a view of, and whether a kernel writes beyond the view."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.errors import Error, KernelError
from jitcache.runtime.cuda import api
from jitcache.runtime.interop.views import array_kind, view_of
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.outputs import Output, region_of, scratch_memory
from jitcache.runtime.launch.python_path import Launch
from jitcache.runtime.launch.uses import ArrayUse
from jitcache.runtime.memory.allocation import mem_get_address_range
from jitcache.runtime.memory.regions import Region, copy_region
from jitcache.tuning.comparers import Comparer

#: A guard band is as large as what it guards, within these limits. A copy keeps its address modulo `_ALIGNMENT`.
_LEAST_GUARD, _MOST_GUARD, _ALIGNMENT = 1 << 16, 1 << 22, 256
#: As a float this is tiny, so that adding to it shows.
_POISON = 0xA5


def _allocation_of(array: Any) -> tuple[int, int] | None:
    """The address and the size of the memory that an array's library allocated for it, if the library tells."""
    kind = array_kind(array.__class__)
    if kind == "torch":
        return (storage := array.untyped_storage()).data_ptr(), storage.nbytes()
    if kind == "cupy":
        return array.data.mem.ptr, array.data.mem.size
    if kind in ("gpuarray", "numpy") and array.base is not None and (found := _allocation_of(array.base)):
        return found
    if kind == "gpuarray":
        return _allocation_of(array.gpudata)
    if kind in ("numpy", "allocation", "buffer") and (view := view_of(array)) and view.nbytes:
        return view.pointer, view.nbytes
    return None


def _reach_of(use: ArrayUse) -> range:
    """The addresses at which a kernel may use an array. A span has its own size, but a pointer may be a mere base."""
    region = region_of(use)
    start, size = region.lowest, 0
    if not (use.rule.view or is_handler(use.array)):
        with contextlib.suppress(Error):  # The driver does not know all host memory.
            start, size = _allocation_of(use.array) or mem_get_address_range(region.lowest)
    is_inside = start <= region.lowest and region.end <= start + size
    return range(start, start + size) if is_inside else range(region.lowest, region.end)


def _merged(spans: Sequence[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(span.stop, merged[-1].stop))
        else:
            merged.append(span)
    return merged


def _other_words(data: Sequence[bytes], uses: Sequence[ArrayUse]) -> Iterator[int]:
    """The words of a launch's parameters that could be raw addresses."""
    arrays = {(use.position, use.offset) for use in uses}
    for position, each in enumerate(data):
        for offset in range(0, len(each) - POINTER_SIZE + 1, POINTER_SIZE):
            if (position, offset) not in arrays:
                yield int.from_bytes(each[offset : offset + POINTER_SIZE], "little")


def _whole(use: ArrayUse, span: range) -> Output:
    """All of an allocation, as an array with the elements of one of its views."""
    region = region_of(use)
    start = span.start + (region.address - span.start) % region.itemsize
    return Output(use, Region(start, ((span.stop - start) // region.itemsize,), (region.itemsize,), region.itemsize))


class _Copy:
    """A copy of some memory between guard bands."""

    def __init__(self, span: range, comparer: Comparer, stream: int) -> None:
        self._span, self._comparer, self._stream = span, comparer, stream
        guard = min(max(len(span), _LEAST_GUARD), _MOST_GUARD) // _ALIGNMENT * _ALIGNMENT
        self._size = (len(span) // _ALIGNMENT + 3) * _ALIGNMENT + 2 * guard
        self._memory = scratch_memory(self._size)
        self._start = int(self._memory)
        #: What to add to an address in the memory to get that of its copy.
        self.shift = self._start + guard + (span.start - self._start) % _ALIGNMENT - span.start
        self._poison(self._start, self._size)
        api.call("cuMemcpyAsync", span.start + self.shift, span.start, len(span), stream)
        self._original = self._checksum()

    def _poison(self, address: int, nbytes: int) -> None:
        api.call("cuMemsetD8Async", address, _POISON, nbytes, self._stream)

    def _checksum(self) -> int:
        return self._comparer.checksum(self._start, self._size)

    def has_changed_outside(self, regions: Sequence[Region]) -> bool:
        for region in regions:
            copy_region(region._replace(address=region.address + self.shift), region, self._stream)
        return self._checksum() != self._original

    def has_changed_guards(self) -> bool:
        self._poison(self._span.start + self.shift, len(self._span))
        found = self._checksum()
        self._poison(self._start, self._size)
        return found != self._checksum()


def written_around(launch: Launch, uses: Sequence[ArrayUse], comparer: Comparer, stream: int) -> list[Output]:
    """The allocations in which a launch writes more than its arrays. Raises `KernelError` if it writes beyond one.

    The kernel runs on copies. In the real memory, another stream's work on the rest would look like the kernel's.
    """
    arguments, name = launch._arguments, launch.loaded_kernel.name
    arrays = [use for use in uses if use.view.nbytes and not use.is_tensor_map]
    words, data = list(_other_words(arguments.data, arrays)), list(arguments.data)
    found: list[Output] = []
    copies: list[tuple[range, _Copy, list[ArrayUse]]] = []
    try:
        for span in _merged([_reach_of(use) for use in arrays if use.may_write]):
            inside = [use for use in arrays if region_of(use).lowest in span and region_of(use).end <= span.stop]
            written = [use for use in inside if use.may_write]
            if any(span.start <= word <= span.stop for word in words):  # A kernel may compare the two addresses.
                found += [_whole(written[0], span)] if region_of(written[0]).packed_size < len(span) else []
                continue
            copies.append((span, copy := _Copy(span, comparer, stream), written))
            for use in inside:
                arguments.set_address(use.position, use.offset, region_of(use).address + copy.shift)
        if copies:
            launch.enqueue(stream)
            api.call("cuStreamSynchronize", stream)
    finally:
        arguments.data[:] = data
    for span, copy, written in copies:
        if copy.has_changed_outside(list(map(region_of, written))):
            if copy.has_changed_guards():
                raise KernelError(f"{name} wrote outside the memory of {written[0].name}", name)
            found.append(_whole(written[0], span))
    return found
