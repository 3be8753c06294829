"""The values that a program gives a module's variables, and how they reach the modules of its instances and configs.

Each such module has its own copy of a variable. An assignment is written to every copy. A variable whose address the
program has asked for can change unseen, so it is copied again before each launch. So is every variable in a graph.
"""

from __future__ import annotations

import array
import threading
from collections.abc import Callable, Iterable, Mapping

from jitcache.core.binary import Binary
from jitcache.core.kernel import Variable
from jitcache.errors import LogicError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import relaxed_capture

#: A larger `__device__` variable is not copied, since that may be done for every launch. No `__constant__` is larger.
_MOST_COPIED_BYTES = 1 << 16


def variables_by_name(binary: Binary) -> dict[str, Variable]:
    """Each of a binary's variables that can change, by its C++ name."""
    return {name: binary.kernels.variables.get(binary.names.get(name, name), Variable()) for name in binary.state}


def can_copy(source: Variable | None, target: Variable) -> bool:
    """Whether `target` can stand in for the variable of the same name in another module."""
    if source is None or source.is_single or target.is_single:
        return False
    return (source.field, source.size) == (target.field, target.size) and (target.size or 0) <= _MOST_COPIED_BYTES


def not_shared(name: str) -> LogicError:
    """The error for a variable that a tuned kernel's configs cannot share."""
    return LogicError(
        f"each config has its own {name}, since a kernel may write it, it is over {_MOST_COPIED_BYTES:,} bytes, or its "
        "type or first value differs between them. Pass that data as an argument."
    )


class Assignments:
    """What a program has done to the variables of a module, by their C++ names."""

    def __init__(self) -> None:
        #: Held during an assignment.
        self.lock = threading.RLock()
        #: The last value that was assigned. It holds in every context that has had no assignment of its own.
        self.latest: dict[str, bytes] = {}
        #: The last value that was assigned in a context, by the name and the context's id.
        self.by_context: dict[tuple[str, int], bytes] = {}
        #: The arrays whose addresses those values hold.
        self.arrays: dict[tuple[str, int], list[object] | None] = {}
        #: The variables whose address the program has.
        self.exposed: set[str] = set()
        #: Waits for launches that jitcache does not see. A framework that makes some sets this.
        self.wait_for_launches: Callable[[], None] | None = None

    def values_in(self, context: int) -> dict[str, bytes]:
        """The values that a module starts with in the context with this id."""
        return self.latest | {name: data for (name, where), data in self.by_context.items() if where == context}

    def names(self) -> set[str]:
        """The variables that the program has set, or may have."""
        return {*self.latest, *(name for name, _ in self.by_context), *self.exposed}


def write_first_values(values: Mapping[int, bytes]) -> None:
    """Write values to these addresses in a module that nothing has used yet. This may be done during a capture."""
    if values:
        with relaxed_capture():
            stream = api.call("cuStreamCreate", api.NON_BLOCKING)
            try:
                for address, data in values.items():
                    api.call("cuMemcpyHtoDAsync", address, data, len(data), stream)
                api.call("cuStreamSynchronize", stream)
            finally:
                api.attempt("cuStreamDestroy", stream)


class VariableCopies:
    """The copies that one kernel uses in one context. Each of `items` is a name, a target, a source and a size."""

    def __init__(self, items: Iterable[tuple[str, int, int, int]], exposed: Iterable[str]) -> None:
        self._rows = {name: row for name, *row in items}
        # This is the struct `Copies` of csrc/types.h.
        self._table = array.array("Q", [len(self._rows), *(n for row in self._rows.values() for n in (*row, 0))])
        self.address = self._table.buffer_info()[0]
        for name in exposed:
            self.expose(name)

    def expose(self, name: str) -> None:
        """Have each launch copy this variable from now on, if the kernel uses it."""
        if name in self._rows:
            self._table[4 * list(self._rows).index(name) + 4] = 1

    def enqueue(self, stream: int, everything: bool) -> None:
        """Queue the copies of the exposed variables, or of all."""
        for row, is_exposed in zip(self._rows.values(), self._table[4::4], strict=True):
            if everything or is_exposed:
                api.call("cuMemcpyAsync", *row, stream)
