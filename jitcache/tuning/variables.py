"""A tuned kernel's variables, and what a tuning needs of those that a config's kernel uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from jitcache.cache.storage.format import make_key
from jitcache.core.cxx.parameter import dtype_of
from jitcache.core.kernel import Variable
from jitcache.errors import ArgumentError, UsageError
from jitcache.modules.function import Function
from jitcache.modules.module import VariableOwner
from jitcache.modules.variables import Variables
from jitcache.runtime.cuda.sharing import VariableLoader
from jitcache.runtime.cuda.variables import can_copy, not_shared
from jitcache.runtime.launch.rules import has_pointer
from jitcache.runtime.launch.variable_values import VariableType
from jitcache.tuning import keys
from jitcache.tuning.candidates import Build, ConfigBuilder


class TunedVariables(Variables):
    """The variables of a tuned kernel. They live in a module that is never launched, which each config's follows.

    Args:
        builder: The builder of the configs.
        builds: Gives the builds of the first configs. There is at least one.
        is_in_use: Whether a config has been chosen for some call.
        on_change: Called with `exact_values` after each assignment.
    """

    def __init__(
        self,
        builder: ConfigBuilder,
        builds: Callable[[], Iterator[Build]],
        is_in_use: Callable[[], bool],
        on_change: Callable[[str], None],
    ) -> None:
        self._builder, self._builds, self._is_in_use, self._on_change = builder, builds, is_in_use, on_change
        if builder.owner is None:
            first = next(rest := builds())
            builder.share_variables(next((each for each in chain([first], rest) if each.artifact.state), first))
        assert builder.owner
        super().__init__(builder.owner.loader)

    def _find(self, name: str) -> VariableType:
        if not self._matches(name):
            self._move_to_config_with(name)
        found = super()._find(name)
        if not can_copy(variable := self._loader.variables.get(found.name, Variable()), variable):
            raise not_shared(found.name)
        return found

    def _move_to_config_with(self, name: str) -> None:
        """Look for a config that has this variable as well, as under an `#if`, unless the present ones are in use."""
        old = self._loader
        for build in () if old.assignments.exposed or self._is_in_use() else self._builds():
            new = VariableOwner(build.artifact)
            its = new.loader.variables
            is_wider = all(can_copy(old.variables[each], its.get(each, Variable())) for each in old.assignments.names())
            if is_wider and Variables(new.loader)._matches(name):
                self._builder.owner, self._loader, self._types = new, new.loader, {}
                new.loader.assignments = old.assignments
                return

    def __iter__(self) -> Iterator[str]:
        return (name for name, variable in self._loader.variables.items() if can_copy(variable, variable))

    def _type_of(self, name: str) -> VariableType:
        found = super()._type_of(name)
        self._loader.check_shared(found.name)
        return found

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._on_change(exact_values(self._loader))

    def get_global(self, name: str) -> tuple[int, int]:
        own = self._type_of(name).name
        found = self._loader.get_global(own)
        self._on_change(exact_values(self._loader))
        return found


def check_variables(function: Function) -> None:
    """Raise unless each variable that a config's kernel uses has the value that the program means it to have."""
    loader, kernel = function._loader, function.kernel
    given = (loader.owner or loader).assignments.names()
    for name in loader.used_by(kernel):
        variable = loader.variables[name]
        loader.variables_in_use.add(name)
        if name in given:
            loader.check_copy(name)
            is_writing = not kernel.writes or kernel.writes.elsewhere
            if is_writing and (not variable.field or has_pointer([variable.field.param])):
                raise ArgumentError(
                    f"{kernel.name} may write through an address in the variable {name}, and what it writes there "
                    "cannot be restored between runs. Pass that array as an argument."
                )
        elif variable.is_constant and variable.initial is None and not (kernel.result and variable.is_single):
            raise UsageError(
                f"{kernel.name} reads the __constant__ variable {name}, which has no value, so it would be tuned on "
                f'zeros. Set it first, as in tuned.variables["{name}"] = values, or give it an initialiser.'
            )


def exact_values(owner: VariableLoader) -> str:
    """A digest of which variables are set, and of the integers in them. Those could break a config."""
    assignments, fields = owner.assignments, []
    for name in sorted(assignments.names()):
        field, data = owner.variables[name].field, assignments.latest.get(name)
        dtype = dtype_of(field.param) if field and data and owner.variables[name].size else None
        fields += [name, str(keys.without_floats(np.frombuffer(data, dtype)) if data and dtype else data)]
    return f", with {make_key(fields)}" if fields else ""
