"""What a tuning needs of the variables that a config's kernel uses."""

from __future__ import annotations

import numpy as np

from jitcache.cache.storage.format import make_key
from jitcache.core.cxx.parameter import dtype_of
from jitcache.errors import ArgumentError, UsageError
from jitcache.modules.function import Function
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.launch.rules import has_pointer
from jitcache.tuning import keys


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
        elif variable.is_constant and variable.initial is None:
            raise UsageError(
                f"{kernel.name} reads the __constant__ variable {name}, which has no value, so it would be tuned on "
                f'zeros. Set it first, as in tuned.variables["{name}"] = values, or give it an initialiser.'
            )


def exact_values(owner: ModuleLoader) -> str:
    """A digest of which variables are set, and of the integers in them. Those could break a config."""
    assignments, fields = owner.assignments, []
    for name in sorted(assignments.names()):
        field, data = owner.variables[name].field, assignments.latest.get(name)
        dtype = dtype_of(field.param) if field and data and owner.variables[name].size else None
        fields += [name, str(keys.without_floats(np.frombuffer(data, dtype)) if data and dtype else data)]
    return f", with {make_key(fields)}" if fields else ""
