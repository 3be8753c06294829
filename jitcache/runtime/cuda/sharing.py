"""Finds a binary's variables in each context, and ties them to those of the module that they are copies of."""

from __future__ import annotations

import weakref

from jitcache.core.binary import Binary
from jitcache.core.fork import cached_property
from jitcache.core.kernel import Kernel, Variable, normalise_name
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.loading import BinaryLoader, LoadedModule, loading
from jitcache.runtime.cuda.status import Status
from jitcache.runtime.cuda.variables import (
    Assignments,
    VariableCopies,
    can_copy,
    not_shared,
    variables_by_name,
    write_first_values,
)


class VariableLoader(BinaryLoader):
    """The device variables of a `Binary`."""

    def __init__(self, binary: Binary) -> None:
        super().__init__(binary)
        #: The module whose variables this one's are copies of.
        self.owner: VariableLoader | None = None
        #: What the program has done to the variables. A module that has an owner goes by that one's.
        self.assignments = Assignments()
        #: Where there is an owner, the variables of the kernels that may be launched.
        self.variables_in_use: set[str] = set()

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The variables that can change, by their C++ names."""
        return variables_by_name(self.binary)

    @cached_property
    def _copiers(self) -> weakref.WeakSet[VariableLoader]:
        return weakref.WeakSet()

    def copy_variables_of(self, owner: VariableLoader) -> None:
        """Make this module's variables follow those of another, where they can. Nothing may have used it yet."""
        with loading:
            self.owner = owner
            owner._copiers.add(self)

    def used_by(self, kernel: Kernel) -> list[str]:
        """The names of the variables that a kernel uses. Of a binary from before version 0.10, that may be all."""
        names, variables = self.binary.names, self.variables
        return [name for name in variables if names.get(name, name) in kernel.variables or not variables[name].size]

    def single_variables(self, kernel: Kernel) -> list[str]:
        """Those of a kernel's variables for which no copy would do."""
        return [name for name in self.used_by(kernel) if not can_copy(self.variables[name], self.variables[name])]

    def follows(self, name: str, by_address: bool = False) -> bool:
        """Whether this module's variable can follow its owner's. To do so `by_address`, both must start out equal."""
        source, own = self.owner.variables.get(name) if self.owner else None, self.variables.get(name)
        if source is None or own is None or not can_copy(source, own):
            return False
        return not by_address or (source.initial or "") == (own.initial or "")

    def check_copy(self, name: str, by_address: bool = False) -> None:
        """Raise `LogicError` if this module has such a variable, and what is done to its owner's would not reach it."""
        is_exposed = by_address or (self.owner is not None and name in self.owner.assignments.exposed)
        if name in self.variables and not self.follows(name, is_exposed):
            raise not_shared(name)

    def check_shared(self, name: str, by_address: bool = False) -> None:
        """Raise `LogicError` unless this module's variable stands for that of each module which is to follow it."""
        with loading:
            for each in self._copiers:
                if name in each.variables_in_use:
                    each.check_copy(name, by_address)

    def _with_values(self, context: Context) -> LoadedModule:
        """The module in `context`, once its variables have the values that were assigned before it was loaded."""
        if (loaded := self._module_in(context)).has_values:
            return loaded
        with loading:
            if not loaded.has_values:
                values = (self.owner or self).assignments.values_in(context.id)
                wanted = (name for name in values if not self.owner or self.follows(name))
                write_first_values({self._look_up(context, loaded, name)[0]: values[name] for name in wanted})
                loaded.has_values = True
        return loaded

    def _copies_for(self, context: Context, symbol: str) -> VariableCopies | None:
        if not (owner := self.owner):
            return None
        kernel = self.binary.kernels[symbol]
        items = [
            (name, self.find_variable(context, name)[0], *owner.find_variable(context, name))
            for name in self.used_by(kernel)
            if self.follows(name, by_address=True)
        ]
        return VariableCopies(items, owner.assignments.exposed) if items else None

    def context_ids(self) -> list[int]:
        """The ids of the contexts into which this module, or one that follows it, has been loaded."""
        return list({key for each in self._family() for key in each._loaded})

    def addresses_of(self, context: Context, name: str) -> list[int]:
        """Where `context` has a variable and its copies. One that has not been used yet will get its value then."""
        return [
            each._look_up(context, loaded, name)[0]
            for each in self._family()
            if (loaded := each._loaded.get(context.id)) and loaded.has_values and (each is self or each.follows(name))
        ]

    def _family(self) -> tuple[VariableLoader, ...]:
        return (self, *self._copiers) if self._copiers else (self,)

    def find_variable(self, context: Context, name: str) -> tuple[int, int]:
        """The address and the size of a variable in `context`, which must be current. `name` is as for `get_global`."""
        return self._look_up(context, self._with_values(context), name)[:2]

    def get_global(self, name: str) -> tuple[int, int]:
        """Give the program the address and the size of a variable in the current context.

        `name` is its C++ name or its symbol. Its namespaces may be left out where no other variable has that name.
        """
        context = current_context()
        address, size, symbol = self._look_up(context, self._with_values(context), name)
        own = next((each for each in self.variables if self.binary.names.get(each, each) == symbol), None)
        if own is None:
            return address, size
        if self.owner and own in self.owner.variables:
            return self.owner.get_global(own)
        with loading:
            if own not in self.assignments.exposed:
                self.check_shared(own, by_address=True)
                self.assignments.exposed.add(own)
                for loaded in [loaded for each in self._copiers for loaded in each._loaded.values()]:
                    for copies in filter(None, (kernel.copies for kernel in loaded.kernels.values())):
                        copies.expose(own)
        return address, size

    def _look_up(self, context: Context, loaded: LoadedModule, name: str) -> tuple[int, int, str]:
        """A variable's address, size and symbol. Copies to that address are checked from now on."""
        if name in loaded.places:
            return loaded.places[name]
        names = self.binary.names
        status, found = loaded.find_variable(symbol := names.get(name, name))
        if status:
            kernels = {kernel.symbol for kernel in self.binary.kernels.values()}
            variables = {normalise_name(key): symbol for key, symbol in names.items() if symbol not in kernels}
            wanted = normalise_name(name)
            symbols = {symbol for key, symbol in variables.items() if f"::{key}".endswith(f"::{wanted}")}
            if status == Status.NOT_FOUND and len(symbols) < 2 and (symbol := min(symbols, default=wanted)) != name:
                status, found = loaded.find_variable(symbol)
        if status:
            known = ", ".join(key for key, value in names.items() if value not in kernels)
            advice = f"This module has: {known}." if known else "It must be a __device__ or __constant__ variable."
            raise api.error(status, f"finding the variable {name!r}", advice if status == Status.NOT_FOUND else "")
        element = self.binary.kernels.variables.get(symbol, Variable()).element
        with loading:
            context.variables.add(name, int(found[0]), found[1], loaded, element)
        return loaded.places.setdefault(name, (int(found[0]), found[1], symbol))
