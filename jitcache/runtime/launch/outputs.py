"""The memory that a launch may write, and copies of it from which it can be put back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, SupportsInt

from jitcache import errors
from jitcache.errors import ArgumentError
from jitcache.runtime.cuda import api
from jitcache.runtime.interop.array_view import ArrayView
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.uses import ArrayUse, RecordedArguments
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.host import managed_empty
from jitcache.runtime.memory.regions import Region, copy_region

_SMALL = 1 << 26


class Output(NamedTuple):
    """An array that a launch may write, and its memory."""

    use: ArrayUse
    region: Region

    @property
    def place(self) -> tuple[int, int]:
        """The position of its parameter, and the offset of its address there."""
        return self.use.position, self.use.offset


def outputs_of(arguments: RecordedArguments) -> list[Output]:
    """The distinct arrays that a launch may write. Raises `ArgumentError` if it may write anywhere else."""
    uses = [use for use in arguments.uses if use.may_write]
    for position in (*arguments.raw_outputs, *(use.position for use in uses if use.view.nbytes is None)):
        kernel = arguments.kernel
        raise ArgumentError(
            f"{kernel.name}: argument {position + 1} ({kernel.params[position]}) is or holds a raw address, so what "
            "the kernel writes there has no known size and cannot be restored between runs. Pass an array, and a "
            "struct by its fields. If the kernel only reads there, declare the pointer const."
        )
    return distinct(uses)


def region_of(use: ArrayUse) -> Region:
    """The memory of an array's elements."""
    return region_at(int(use.array.get_device_alloc()) if is_handler(use.array) else use.view.pointer, use.view)


def region_at(address: int, view: ArrayView) -> Region:
    """The memory of a view's elements, if the first is at this address."""
    if view.shape is None:
        return Region(address, (view.nbytes or 0,), (1,), 1)
    return Region(address, tuple(view.shape), tuple(view.byte_strides()), view.itemsize)


def distinct(uses: Iterable[ArrayUse]) -> list[Output]:
    """The first use of each array that has elements."""
    found: dict[Region, Output] = {}
    for use in uses:
        if use.view.nbytes:
            found.setdefault(region := region_of(use), Output(use, region))
    return list(found.values())


def has_room_for(nbytes: int) -> bool:
    """Whether a copy of this size is small, or leaves the program half of the device's free memory."""
    return nbytes <= _SMALL or 2 * nbytes <= api.call("cuMemGetInfo")[0]


def managed_memory(nbytes: int) -> SupportsInt:
    """Memory that the driver can keep on the host, and that takes no room until it is used."""
    memory: SupportsInt = managed_empty(nbytes, "uint8").base  # type: ignore[assignment]
    return memory


def scratch_memory(nbytes: int) -> SupportsInt:
    """Memory for a copy. It is managed memory if the device is full."""
    try:
        return mem_alloc(nbytes)
    except errors.MemoryError:
        return managed_memory(nbytes)


class Snapshot:
    """A copy of some outputs, as they are after the work that is now on `stream`."""

    def __init__(self, outputs: Sequence[Output], stream: int) -> None:
        self.outputs: list[Output] = []
        #: Each output's region, and that of its copy.
        self.pairs: list[tuple[Region, Region]] = []
        self._memory: list[SupportsInt] = []
        for output in outputs:
            self.add(output, stream)

    def add(self, output: Output, stream: int) -> None:
        """Copy one more output."""
        self._memory.append(memory := scratch_memory(output.region.packed_size))
        copy_region(copy := output.region.packed_at(int(memory)), output.region, stream)
        self.outputs.append(output)
        self.pairs.append((output.region, copy))

    def restore(self, stream: int, only: Sequence[Output] | None = None) -> None:
        """Enqueue the copies that put the outputs back, or `only` some of them."""
        for region, copy in self.pairs:
            if only is None or any(region == output.region for output in only):
                copy_region(region, copy, stream)

    def restore_and_wait(self, stream: int) -> None:
        """Put the outputs back for good, unless a fault has ended the context."""
        if api.is_usable():
            self.restore(stream)
            api.call("cuStreamSynchronize", stream)
