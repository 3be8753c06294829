"""`Variables`: a module's `__constant__` and `__device__` variables, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jitcache.core.kernel import Variable, normalise_name
from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.capture import captures, refuse_in_graph
from jitcache.runtime.cuda.context import is_capturing_here, known_contexts
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.loading import loading
from jitcache.runtime.cuda.sharing import VariableLoader
from jitcache.runtime.cuda.stream_state import busy, can_use_default_stream
from jitcache.runtime.launch.variable_values import VariableType, array_of
from jitcache.runtime.memory.calls import NOW, call_plain
from jitcache.runtime.memory.copies import memcpy_dtoh, memcpy_htod


class _NoSuchVariable(LogicError, KeyError):
    """A `LogicError` that is also what a mapping raises for a missing key."""

    __str__ = LogicError.__str__


def _write(addresses: Iterable[int], data: bytes, needs_order: bool) -> None:
    """Write a value to a variable and its copies in the current context, and wait for that."""
    for address in addresses:
        if needs_order:
            memcpy_htod(address, data)
        else:
            call_plain("cuMemcpyHtoDAsync", len(data), None, (address, data, len(data)))
    api.call("cuStreamSynchronize", 0)  # A copy from ordinary memory can return before its data has arrived.


class Variables(Mapping[str, Any]):
    """The `__constant__` and `__device__` variables of a module or a tuned kernel, by their C++ names.

    Assigning converts and checks a value as an argument of the variable's type. The value reaches every instance of a
    template and every config, and each context that has had no assignment of its own. Reading gives a read-only NumPy
    array, which has no axes for a scalar or a struct. Both wait for earlier launches, and end before later ones start.

    Args:
        loader: The module that has the variables. `Module.variables` is how to get this object.

    Reading or assigning raises:
        LogicError: There is no such variable, and then it is a `KeyError` too. Or configs do not share it.
        ArgumentError: The value has the wrong type or length. The variable is unchanged.
        UsageError: A graph is being captured.
    """

    def __init__(self, loader: VariableLoader) -> None:
        self._loader = loader.owner or loader
        #: By each name that has been used.
        self._types: dict[str, VariableType] = {}

    def _matches(self, name: str) -> list[str]:
        wanted, known = normalise_name(name), {normalise_name(each): each for each in self._loader.variables}
        return [known[wanted]] if wanted in known else [known[key] for key in known if key.endswith(f"::{wanted}")]

    def _type_of(self, name: str) -> VariableType:
        if not isinstance(name, str):
            raise ArgumentError(f"a variable's name must be a str, but it is {name!r}")
        return self._types.get(name) or self._types.setdefault(name, self._find(name))

    def _find(self, name: str) -> VariableType:
        loader, found = self._loader, self._matches(name)
        if len(found) > 1:
            raise _NoSuchVariable(f"the variable name {name!r} is ambiguous. Use one of: {', '.join(found)}.")
        if not found and loader.binary.compiler:  # Only the driver knows those of a bare binary.
            raise _NoSuchVariable(
                f"no variable that can change is named {name!r}. This module has: {', '.join(self) or 'none'}. "
                "For a constant, use evaluate(). An instance of a variable template must be in name_expressions."
            )
        name, variable = (found[0], loader.variables[found[0]]) if found else (name, Variable())
        if not variable.size:
            size = loader.find_variable(current_context(), name)[1]
            return VariableType(name, array_of(variable.element, size), size)
        return VariableType(name, variable.field, variable.size)

    def _prepare(self, context: Context, what: str) -> bool:
        """Refuse a capture, and wait for the launches that no stream orders. Returns whether any streams do."""
        if captures:
            refuse_in_graph(what)
        has_streams = any(current_streams(context._ordinal))
        if (has_streams or not can_use_default_stream()) and is_capturing_here(context._ordinal):
            raise UsageError(f"{what} cannot be captured in a graph. Do that before the capture, or between replays.")
        if wait := self._loader.assignments.wait_for_launches:
            wait()
        return has_streams or bool(busy)

    def __getitem__(self, name: str) -> Any:
        kind, loader = self._type_of(name), self._loader
        values = np.empty(kind.shape, kind.dtype)
        if not api.has_gpu() and (data := self._without_gpu(kind.name, values.nbytes)):
            values = np.frombuffer(data, kind.dtype).reshape(kind.shape).copy()
        else:
            needs_order = self._prepare(context := current_context(), "reading a variable")
            address, size = loader.find_variable(context, kind.name)
            if needs_order:
                memcpy_dtoh(values.reshape(-1).view(np.uint8), address)
            else:
                call_plain("cuMemcpyDtoH", size, NOW, (values.ctypes.data, address, size))
        values.setflags(write=False)  # Or assigning to an item would seem to change the variable.
        return values

    def _without_gpu(self, name: str, size: int) -> bytes | None:
        """A variable's bytes, if they are known without loading the module."""
        is_zero = not self._loader.variables[name].initial
        return self._loader.assignments.latest.get(name, bytes(size) if is_zero else None)

    def __setitem__(self, name: str, value: Any) -> None:
        kind, loader, assignments = self._type_of(name), self._loader, self._loader.assignments
        context = current_context() if api.has_gpu() else None
        needs_order = context is not None and self._prepare(context, "setting a variable")
        name, (data, addressed) = kind.name, kind.convert(value)
        with assignments.lock:
            if context:
                loader.find_variable(context, name)
            # A module that is first used after this gets the new value then. Any other is among the targets.
            with loading:
                targets = loader.addresses_of(context, name) if context else []
                others = self._record(context, name, data, addressed)
            if targets:
                _write(targets, data, needs_order)
            for other in others:
                with other._made_current() as is_current:
                    if is_current:
                        with loading:
                            targets = loader.addresses_of(other, name)
                        _write(targets, data, self._prepare(other, "setting a variable"))

    def _record(self, context: Context | None, name: str, data: bytes, addressed: list[Any] | None) -> list[Context]:
        """Remember an assignment, and return the other contexts that follow it."""
        assignments = self._loader.assignments
        if context:
            assignments.by_context[name, context.id], assignments.arrays[name, context.id] = data, addressed
        if addressed is not None:  # An address means nothing in another context.
            assignments.latest.pop(name, None)
            return []
        assignments.latest[name] = data
        following = [key for key in self._loader.context_ids() if (name, key) not in assignments.by_context]
        return list(filter(None, map(known_contexts.get, following))) if following else []

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and len(self._matches(name)) == 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._loader.variables)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variables) and other._loader is self._loader

    def __repr__(self) -> str:
        fields = ((name, variable.field) for name, variable in self._loader.variables.items())
        shown = (
            f"{field.param} {name}{''.join(f'[{bound}]' for bound in field.shape)}" if field else name
            for name, field in fields
        )
        return f"<Variables: {', '.join(shown)}>"
