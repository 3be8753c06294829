"""Refuses a launch that would access memory outside its arrays. The C extension searches the kernel's access table."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jitcache.core import log
from jitcache.core.config import settings
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentWarning
from jitcache.runtime.interop.storage import room_around
from jitcache.runtime.launch.arguments import Arguments, PlacedArray

if TYPE_CHECKING:
    from jitcache.runtime._fast import Bounds
    from jitcache.runtime.cuda.kernel import Dims
    from jitcache.runtime.launch.config import LaunchConfig

#: More bytes than any array has.
_APART = 1 << 44


class Witness(NamedTuple):
    """A thread that accesses memory outside an array."""

    #: Whether it stores there, or loads a value that reaches a store.
    is_harmful: bool
    is_store: bool
    #: The position of the pointer's parameter and its offset in that. The position is -1 for dynamic shared memory.
    place: tuple[int, int]
    #: The bytes from the pointer to the access, and those of the access.
    offset: int
    size: int
    #: The bytes of the array's memory before the pointer, and from it on.
    room: tuple[int, int]
    block: Dims
    thread: Dims


class Overrun(NamedTuple):
    """A witness, with its array unless that is shared memory, and its description."""

    witness: Witness
    array: PlacedArray | None
    text: str

    def report(self, arguments: Arguments) -> None:
        """Raise `ArgumentError`, or do what else `JITCACHE_CHECK` says."""
        fix = "the kernel's bounds test, and the sizes that it is given" if self.array else "shared=, which is in bytes"
        if self.witness.offset < 0 and self.witness.room[1] >= 1 << 31:
            fix = "whether a 32-bit index overflows. If so, compute it as a size_t"
        refused = f"{self.text} Nothing was launched.\nCheck {fix}. JITCACHE_CHECK=warn would let it run."
        arguments.report(refused if settings().check == "error" else f"{self.text} Check {fix}.", is_overrun=True)


@functools.lru_cache(maxsize=4096)
def bounds_for(symbol: str, tables: tuple[bytes, ...]) -> Sequence[Bounds]:
    """What checks the launches of a kernel, with an item for each of its tables. It is empty if nothing does."""
    try:
        from jitcache.runtime._fast import Bounds

        return [Bounds(table, room_around) for table in tables]
    except (ImportError, ValueError) as problem:
        log.info("launches of %s are not checked for overruns: %s", symbol, problem)
        return ()


def _set_apart(arguments: Arguments) -> tuple[bytes, ...]:
    """The bytes of the parameters, with an address of its own for each array that has no memory yet."""
    data = list(map(bytearray, arguments.data))
    for number, (array, (position, offset, *_)) in enumerate(zip(arguments.placed, arguments.extents, strict=True)):
        if array.info.is_abstract:
            struct.pack_into("<Q", data[position], offset, array.info.pointer + number * _APART)
    return tuple(map(bytes, data))


def find_overrun(kernel: Kernel, arguments: Arguments, config: LaunchConfig, is_traced: bool = False) -> Overrun | None:
    """The overrun for which a launch is to be refused, if any. A kernel's first harmless one gives a warning.

    Which of a fatbin's archs will run is not known here, so each must have a witness. So must a traced launch both
    with one address for all its arrays, and with one for each.
    """
    if not (tables := bounds_for(kernel.symbol, kernel.accesses)) or 0 in config.grid:
        return None
    witnesses, extents = [], tuple(arguments.extents)
    for data in (tuple(arguments.data), _set_apart(arguments)) if is_traced else (tuple(arguments.data),):
        for table in tables:
            if not (found := table.find(data, config.grid, config.block, config.shared, extents)):
                return None
            witnesses.append(Witness(*found))
    witness = min(witnesses, key=lambda each: each.is_harmful)
    pairs = zip(arguments.placed, extents, strict=True)
    array = next((each for each, extent in pairs if extent[:2] == witness.place), None)
    access = _describe(kernel, witness, array) if array else _describe_shared(witness)
    verb = "write" if witness.is_store else "read"
    text = f"{kernel.label} would {verb} {access}: block {witness.block}, thread {witness.thread}."
    if witness.is_harmful:
        return Overrun(witness, array, text)
    if settings().check != "off":
        advice = "The kernel may not use that value, so the launch goes on. If it does, the load needs a bounds test."
        log.warn(f"{text} {advice}", ArgumentWarning)
        for table in tables:
            table.allow_stray_reads()
    return None


def _first_outside(witness: Witness) -> int:
    return witness.offset if witness.offset < 0 else max(witness.offset, witness.room[1])


def _describe_shared(witness: Witness) -> str:
    return f"byte {_first_outside(witness)} of dynamic shared memory, but the launch has shared={witness.room[1]}"


def _describe(kernel: Kernel, witness: Witness, array: PlacedArray) -> str:
    """Name the element that is outside, in the parameter's own type, and say how many there are."""
    name, (before, after) = array.name_in(kernel), witness.room
    size = array.rule.element_size or array.info.itemsize or 1
    count = (array.info.nbytes or 0) // size
    text = f"{name}[{_first_outside(witness) // size}], but {name} has {count} element{'' if count == 1 else 's'}"
    if array.info.shape is not None and array.info.itemsize != size:
        text += f" of {size} bytes"
    if before or after != array.info.nbytes:
        text += f", in memory that goes from {name}[{-(before // size)}] to {name}[{after // size - 1}]"
    return text
