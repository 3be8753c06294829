"""The memory that a launch may write, and copies of it from which it can be put back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitcache.errors import ArgumentError
from jitcache.runtime.cuda import api
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.uses import ArrayUse, RecordedArguments
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.regions import Region, copy_region


class Output(NamedTuple):
    """An array that a launch may write, and its memory."""

    use: ArrayUse
    region: Region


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
    found: dict[Region, Output] = {}
    for use in uses:
        view = use.view
        if nbytes := view.nbytes:
            address = int(use.array.get_device_alloc()) if is_handler(use.array) else view.pointer
            region = Region(address, (nbytes,), (1,), 1)
            if view.shape is not None:
                region = Region(address, tuple(view.shape), tuple(view.byte_strides()), view.itemsize)
            found.setdefault(region, Output(use, region))
    return list(found.values())


class Snapshot:
    """A copy of some outputs, as they are after the work that is now on `stream`."""

    def __init__(self, outputs: Sequence[Output], stream: int) -> None:
        self.outputs = outputs
        self._memory = [mem_alloc(output.region.packed_size) for output in outputs]
        #: Each output's region, and that of its copy.
        self.pairs = [(o.region, o.region.packed_at(int(at))) for o, at in zip(outputs, self._memory, strict=True)]
        for region, copy in self.pairs:
            copy_region(copy, region, stream)

    def restore(self, stream: int) -> None:
        """Enqueue the copies that put the outputs back."""
        for region, copy in self.pairs:
            copy_region(region, copy, stream)

    def restore_and_wait(self, stream: int) -> None:
        """Put the outputs back for good, unless a fault has ended the context."""
        if api.is_usable():
            self.restore(stream)
            api.call("cuStreamSynchronize", stream)
