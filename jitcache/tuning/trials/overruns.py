"""Finds out whether a kernel writes beyond an array that is a slice of a larger allocation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.errors import Error, KernelError
from jitcache.runtime.cuda import api
from jitcache.runtime.interop.classes import TENSOR_MAP_BYTES
from jitcache.runtime.interop.storage import storage_of
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.python_path import Launch
from jitcache.runtime.launch.uses import ArrayUse, Output, has_room_for, managed_memory, region_of, scratch_memory
from jitcache.runtime.memory.allocation import mem_get_address_range
from jitcache.runtime.memory.regions import Region, copy_region
from jitcache.tuning.trials.comparers import Comparer

#: A guard band is as large as what it guards, within these limits. A copy keeps its address modulo `_ALIGNMENT`.
_LEAST_GUARD, _MOST_GUARD, _ALIGNMENT = 1 << 16, 1 << 22, 256
#: As a float this is tiny, so that adding to it shows.
_POISON = 0xA5


def _reach_of(use: ArrayUse) -> range:
    """The addresses at which a kernel may use an array. A span has its own size, but a pointer may be a mere base."""
    region = region_of(use)
    start, size = region.lowest, 0
    if not (use.rule.view or is_handler(use.array)):
        with contextlib.suppress(Error):  # The driver does not know all host memory.
            start, size = storage_of(use.array) or mem_get_address_range(region.lowest)
    is_inside = start <= region.lowest and region.end <= start + size
    return range(start, start + size) if is_inside else region.span


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(span.stop, merged[-1].stop))
        else:
            merged.append(span)
    return merged


def _other_words(data: Sequence[bytes], uses: Sequence[ArrayUse]) -> Iterator[tuple[int, int, int]]:
    """Yield (position, offset, value) for each word of a launch's parameters that could be a raw address."""
    sizes = ((use, TENSOR_MAP_BYTES if use.is_tensor_map else 1) for use in uses)
    arrays = {(use.position, use.offset + at) for use, size in sizes for at in range(0, size, POINTER_SIZE)}
    for position, each in enumerate(data):
        for offset in range(0, len(each) - POINTER_SIZE + 1, POINTER_SIZE):
            if (position, offset) not in arrays:
                yield position, offset, int.from_bytes(each[offset : offset + POINTER_SIZE], "little")


def _whole(use: ArrayUse, span: range) -> Output:
    """A whole allocation, as a flat array with the element type of `use`."""
    region = region_of(use)
    start = span.start + (region.address - span.start) % region.itemsize
    return Output(use, Region(start, ((span.stop - start) // region.itemsize,), (region.itemsize,), region.itemsize))


class _Copy:
    """A copy of some memory between guard bands.

    With `parts`, only those and their surroundings are copied and watched. The rest is untouched managed memory.
    """

    def __init__(self, span: range, parts: Sequence[Region], comparer: Comparer, stream: int) -> None:
        self._span, self._comparer, self._stream = span, comparer, stream
        guard = min(max(len(span), _LEAST_GUARD), _MOST_GUARD) // _ALIGNMENT * _ALIGNMENT

        def widened(start: int, stop: int) -> range:
            return range(start - start % _ALIGNMENT - guard, stop + -stop % _ALIGNMENT + guard)

        whole = widened(span.start, span.stop)
        self._windows = _merged(widened(part.lowest, part.end) for part in parts) or [whole]
        self._memory = (managed_memory if parts else scratch_memory)(len(whole))
        #: What to add to an address in the memory to get that of its copy.
        self.shift = int(self._memory) - whole.start
        for window in self._windows:
            start, stop = max(window.start, span.start), min(window.stop, span.stop)
            self._poison(range(window.start, start), range(stop, window.stop))
            api.call("cuMemcpyAsync", start + self.shift, start, stop - start, stream)
        self._original = self._checksums()

    def _poison(self, *spans: range) -> None:
        for span in filter(None, spans):
            api.call("cuMemsetD8Async", span.start + self.shift, _POISON, len(span), self._stream)

    def _checksums(self) -> list[int]:
        return [self._comparer.checksum(window.start + self.shift, len(window)) for window in self._windows]

    def has_changed_outside(self, regions: Iterable[Region]) -> bool:
        for region in regions:
            copy_region(region.shifted(self.shift), region, self._stream)
        return self._checksums() != self._original

    def has_changed_guards(self) -> bool:
        """Whether the guard bands of a whole copy have changed. This spoils the copy."""
        self._poison(self._span)
        found = self._checksums()
        self._poison(*self._windows)
        return found != self._checksums()


def written_around(
    launch: Launch, uses: Sequence[ArrayUse], comparer: Comparer, stream: int, may_skip: bool = True
) -> tuple[list[Output], list[range]]:
    """The allocations in which a launch writes more than its arrays. Raises `KernelError` if it writes beyond one.

    The kernel runs on copies. In the real memory, another stream's work on the rest would look like the kernel's. With
    `may_skip`, an allocation that is too large to copy is watched only near its arrays. Those are returned too.
    """
    arguments, name = launch._arguments, launch.loaded_kernel.name
    arrays = [use for use in uses if use.info.nbytes and not use.is_tensor_map]
    words, data = list(_other_words(arguments.data, uses)), list(arguments.data)
    found: list[Output] = []
    copies: list[tuple[range, _Copy, list[ArrayUse]]] = []
    skipped: list[range] = []
    try:
        for span in _merged(_reach_of(use) for use in arrays if use.may_write):
            inside = [use for use in arrays if region_of(use).lowest in span and region_of(use).end <= span.stop]
            written = [use for use in inside if use.may_write]
            if any(word == span.stop for *_, word in words):  # It may be this array's end, or the start of the next.
                if region_of(written[0]).packed_size < len(span):
                    found.append(_whole(written[0], span))
                continue
            # A kernel may compare two addresses in one allocation, so all of them move.
            moved = [(*use.place, region_of(use).address) for use in inside]
            moved += (raw := [each for each in words if each[2] in span])
            parts = [*map(region_of, inside), *(Region(word, (1,), (1,), 1) for *_, word in raw)]
            is_mostly_other = 2 * sum(len(part.span) for part in parts) < len(span)
            if may_skip and is_mostly_other and not has_room_for(len(span)):
                skipped.append(span)
            copies.append((span, copy := _Copy(span, parts if span in skipped else (), comparer, stream), written))
            for position, offset, address in moved:
                arguments.set_address(position, offset, address + copy.shift)
        if copies:
            launch.enqueue(stream)  # In debug mode, `enqueue_and_wait` would look at the arrays themselves.
            api.call("cuStreamSynchronize", stream)
    finally:
        arguments.data[:] = data
    for span, copy, written in copies:
        if copy.has_changed_outside(map(region_of, written)):
            if span in skipped:
                return written_around(launch, uses, comparer, stream, may_skip=False)
            if copy.has_changed_guards():
                raise KernelError(f"{name} wrote outside the memory of {written[0].name}", name)
            found.append(_whole(written[0], span))
    return found, skipped
