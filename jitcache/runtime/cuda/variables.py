"""Where the device variables that `get_global` has found lie, so that a copy to a bare address can be checked."""

import bisect
import operator
import weakref
from typing import NamedTuple

from jitcache.errors import LogicError

_start_of = operator.attrgetter("start")


class Variable(NamedTuple):
    """A `__device__` or `__constant__` variable. Its memory goes when `module` does."""

    name: str
    start: int
    end: int
    module: weakref.ref[object]
    #: The C++ type of its elements, if they are numbers.
    element: str | None

    def check_room(self, address: int, nbytes: int) -> None:
        """Raise `LogicError` if `nbytes` from `address` on would run past its end."""
        if address + nbytes > self.end:
            place = f" from byte {address - self.start:,} on" if address != self.start else ""
            raise LogicError(
                f"{nbytes:,} bytes{place} would overrun the variable {self.name!r}, which holds "
                f"{self.end - self.start:,}. Check that the data has the variable's element type and length"
            )


class Variables:
    """The known variables of one context."""

    def __init__(self) -> None:
        # Sorted by address. The list is replaced and never changed, so that reading it needs no lock.
        self._sorted: list[Variable] = []

    def add(self, name: str, start: int, size: int, module: object, element: str | None) -> None:
        """Remember a variable for as long as `module` lives. Only one thread at a time may add one."""
        if size and not self.at(start):
            living = [variable for variable in self._sorted if variable.module() is not None]
            bisect.insort(living, Variable(name, start, start + size, weakref.ref(module), element), key=_start_of)
            self._sorted = living

    def at(self, address: int) -> Variable | None:
        """The variable that holds this address."""
        known = self._sorted
        position = bisect.bisect(known, address, key=_start_of)
        found = known[position - 1] if position else None
        return found if found and address < found.end and found.module() is not None else None
