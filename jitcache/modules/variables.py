"""`Variables`: a module's `__constant__` and `__device__` variables, by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jitcache.core.kernel import Variable, normalise_name
from jitcache.errors import ArgumentError, LogicError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.capture import refuse_in_graph
from jitcache.runtime.cuda.context import is_capturing_here, known_contexts
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.module import ModuleLoader, loading
from jitcache.runtime.cuda.variables import can_copy, not_shared


class _NoSuchVariable(LogicError, KeyError):
    """A `LogicError` that is also what a mapping raises for a missing key."""

    __str__ = LogicError.__str__


class Variables(Mapping[str, Any]):
    """The `__constant__` and `__device__` variables of a module or a tuned kernel, by their C++ names.

    Assigning converts and checks a value as an argument of the variable's type. The value reaches every instance of a
    template and every config, and each context that has had no assignment of its own. Reading gives a read-only NumPy
    array, which has no axes for a scalar or a struct. Both wait for earlier launches, and end before later ones start.

    Args:
        loader: The module that has the variables. `Module.variables` is how to get this object.
        on_change: Called after each assignment.
        is_owner_idle: Whether only copies of that module are launched, so that what kernels write never reaches it.

    Reading or assigning raises:
        LogicError: There is no such variable, and then it is a `KeyError` too. Or configs do not share it.
        ArgumentError: The value has the wrong type or length. The variable is unchanged.
        UsageError: A graph is being captured.
    """

    def __init__(
        self, loader: ModuleLoader, on_change: Callable[[], None] | None = None, is_owner_idle: bool = False
    ) -> None:
        self._loader, self._on_change, self._is_owner_idle = loader.owner or loader, on_change, is_owner_idle

    def _matches(self, name: str) -> list[str]:
        wanted, known = normalise_name(name), {normalise_name(each): each for each in self._loader.variables}
        return [known[wanted]] if wanted in known else [known[key] for key in known if key.endswith(f"::{wanted}")]

    def _find(self, name: str) -> tuple[str, Variable]:
        if not isinstance(name, str):
            raise ArgumentError(f"a variable's name must be a str, but it is {name!r}")
        loader, found = self._loader, self._matches(name)
        if not found and not loader.binary.compiler:  # Only the driver knows those of a bare binary.
            return name, Variable()
        if len(found) > 1:
            raise _NoSuchVariable(f"the variable name {name!r} is ambiguous. Use one of: {', '.join(found)}.")
        if not found:
            raise _NoSuchVariable(
                f"no variable that can change is named {name!r}. This module has: {', '.join(self) or 'none'}. "
                "For a constant, use evaluate(). An instance of a variable template must be in name_expressions."
            )
        variable = loader.variables[found[0]]
        if self._is_owner_idle and not can_copy(variable, variable):
            raise not_shared(found[0])
        loader.check_shared(found[0])
        return found[0], variable

    def _context(self, what: str) -> Context:
        """The current context, once the launches that no stream orders have ended."""
        refuse_in_graph(what)
        context = current_context()
        if is_capturing_here(context.device.ordinal):
            raise UsageError(f"{what} cannot be captured in a graph. Do that before the capture, or between replays.")
        if wait := self._loader.assignments.wait_for_launches:
            wait()
        return context

    def __getitem__(self, name: str) -> Any:
        import numpy as np

        from jitcache.core.cxx.parameter import dtype_of
        from jitcache.runtime.memory.copies import from_device

        name, variable = self._find(name)
        data = None if api.has_gpu() else self._loader.assignments.latest.get(name)
        if data is None:
            address, size = self._loader.find_variable(self._context("reading a variable"), name)
            data = from_device(address, size, np.uint8).tobytes()
        field = variable.field if variable.size else None
        dtype = dtype_of(field.param) if field else None
        values = np.frombuffer(data, dtype or np.uint8).reshape(field.shape if field and dtype else -1).copy()
        values.flags.writeable = False  # Or assigning to an item would seem to change the variable.
        return values

    def __setitem__(self, name: str, value: Any) -> None:
        from jitcache.runtime.launch.variable_values import VariableValue, untyped

        name, variable = self._find(name)
        loader, assignments = self._loader, self._loader.assignments
        context = self._context("setting a variable") if api.has_gpu() or not variable.size else None
        size = variable.size or loader.find_variable(current_context(), name)[1]
        converted = VariableValue(name, (variable.size and variable.field) or untyped(size), value)
        (data,), arrays = converted.data, [info.array for info in converted.infos]
        with loading:
            is_portable = not (arrays or converted.has_raw_pointer)  # An address means nothing in another context.
            if context:
                loader.find_variable(context, name)
                self._write(context, name, data)
                assignments.by_context[name, context.id], assignments.arrays[name, context.id] = data, arrays
            if is_portable:
                assignments.latest[name] = data
                for other in filter(None, map(known_contexts.get, loader.context_ids())):
                    if (name, other.id) not in assignments.by_context:
                        with other._made_current() as is_current:
                            if is_current:
                                self._write(other, name, data)
            else:
                assignments.latest.pop(name, None)
        if self._on_change:
            self._on_change()

    def _write(self, context: Context, name: str, data: bytes) -> None:
        """Write a value to the variable and to each copy of it in `context`, which must be current."""
        from jitcache.runtime.memory.copies import memcpy_htod

        for address in self._loader.addresses_of(context, name):
            memcpy_htod(address, data)
        api.call("cuStreamSynchronize", 0)  # A copy from ordinary memory can return before its data has arrived.

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and len(self._matches(name)) == 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._loader.variables)

    def __len__(self) -> int:
        return len(self._loader.variables)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variables) and other._loader is self._loader

    def __repr__(self) -> str:
        fields = ((name, variable.field) for name, variable in self._loader.variables.items())
        shown = (
            f"{field.param} {name}{''.join(f'[{bound}]' for bound in field.shape)}" if field else name
            for name, field in fields
        )
        return f"<Variables: {', '.join(shown)}>"
