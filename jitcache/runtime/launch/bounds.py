"""Refuses a launch that would access memory outside its arrays. The C extension searches the kernel's access table."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jitcache.core import log
from jitcache.core.config import settings
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentWarning
from jitcache.runtime.interop.storage import room_around

if TYPE_CHECKING:
    from jitcache.runtime._fast import Bounds
    from jitcache.runtime.cuda.kernel import Dims
    from jitcache.runtime.launch.arguments import Arguments, PlacedArray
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
        arguments.report(f"{self.text}{' Nothing was launched.' if settings().check == 'error' else ''} Check {fix}.")


def bounds_for(kernel: Kernel) -> Sequence[Bounds]:
    """What checks a kernel's launches, with an item for each of its tables. It is empty if nothing does."""
    return _bounds(kernel.symbol, kernel.accesses, *(param.size for param in kernel.params)) if kernel.accesses else ()


@functools.lru_cache(maxsize=4096)
def _bounds(symbol: str, tables: tuple[bytes, ...], *sizes: int) -> Sequence[Bounds]:
    try:
        from jitcache.runtime._fast import Bounds

        return [Bounds(table, sizes, room_around) for table in tables]
    except (ImportError, ValueError) as problem:
        log.info("launches of %s are not checked for overruns: %s", symbol, problem)
        return ()


def _versions_of(arguments: Arguments) -> Iterator[tuple[bytes, ...]]:
    """The bytes of the parameters. Arrays that have no memory yet share one address, and are also tried apart."""
    yield tuple(arguments.data)
    if abstract := [each for each in arguments.placed if each.info.is_abstract]:
        data = list(map(bytearray, arguments.data))
        for number, each in enumerate(abstract):
            struct.pack_into("<Q", data[each.position], each.place[1], each.info.pointer + number * _APART)
        yield tuple(map(bytes, data))


def find_overrun(kernel: Kernel, arguments: Arguments, config: LaunchConfig) -> Overrun | None:
    """Look for an access outside an array's storage, or outside dynamic shared memory.

    Which of a fatbin's archs will run is not known here, so each must have a witness.
    """
    if not (tables := bounds_for(kernel)) or 0 in config.grid:
        return None
    extents = tuple(
        (*each.place, each.info.nbytes, each.array if each.has_storage else None)
        for each in arguments.placed
        if each.info.nbytes is not None
    )
    witnesses = []
    for data in _versions_of(arguments):
        for table in tables:
            if not (found := table.find(data, config.grid, config.block, config.shared, extents)):
                return None
            witnesses.append(Witness(*found))
    witness = min(witnesses, key=lambda each: each.is_harmful)
    array = next((each for each in arguments.placed if each.place == witness.place), None)
    access = _describe(kernel, witness, array) if array else _describe_shared(witness)
    text = f"{kernel.label} would {'write' if witness.is_store else 'read'} {access}"
    return Overrun(witness, array, f"{text}: block {witness.block}, thread {witness.thread}.")


def harmful_overrun(kernel: Kernel, arguments: Arguments, config: LaunchConfig) -> Overrun | None:
    """The overrun for which a launch is to be refused, if any. The first of a kernel's other reads gives a warning."""
    if (overrun := find_overrun(kernel, arguments, config)) is None or overrun.witness.is_harmful:
        return overrun
    if settings().check != "off":
        advice = (
            "The value is not known to reach a store, so the launch goes on. If that is meant, ignore this warning."
        )
        log.warn(f"{overrun.text} {advice}", ArgumentWarning)
        for table in bounds_for(kernel):
            table.allow_stray_reads()
    return None


def _first_outside(witness: Witness) -> int:
    return witness.offset if witness.offset < 0 else max(witness.offset, witness.room[1])


def _describe_shared(witness: Witness) -> str:
    return f"byte {_first_outside(witness)} of dynamic shared memory, but the launch has shared={witness.room[1]}"


def _describe(kernel: Kernel, witness: Witness, array: PlacedArray) -> str:
    """Name the element that is outside, in the parameter's own type, and say how many there are."""
    name, (before, after) = array.name_in(kernel), witness.room
    size = array.rule.element_size or array.info.itemsize
    count = (array.info.nbytes or 0) // size
    text = f"{name}[{_first_outside(witness) // size}], but {name} has {count} element{'' if count == 1 else 's'}"
    if array.info.shape is not None and array.info.itemsize != size:
        text += f" of {size} bytes"
    if before or after != array.info.nbytes:
        text += f", in memory that goes from {name}[{-(before // size)}] to {name}[{after // size - 1}]"
    return text
