"""Keeping `data_ptr()` safe in a function that Dynamo compiles.

An address becomes a number only at a graph break. There Dynamo frees each tensor that the function does not name
again, which would leave the address dangling. So a function that has taken an address gets no graph break after that
point: Dynamo compiles it in one piece, or else runs the rest of it eagerly.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._dynamo.variables import DataPtrVariable, TensorVariable, VariableTracker

#: The methods of a tensor that give its address, or an object that does.
_METHODS = ("data_ptr", "const_data_ptr", "untyped_storage", "storage")
_REFUSAL = (
    "torch cannot trace a kernel launch with a data_ptr() that the compiled function takes. Pass the tensor itself, "
    "or a slice of it."
)


def break_on_address(context: Any) -> None:
    """For `comptime`: break the graph if the local variable `args` holds the result of a `data_ptr()`."""

    def visit(variable: Any) -> None:
        if type(variable) is DataPtrVariable:
            context.graph_break(_REFUSAL)

    VariableTracker.visit(visit, context.get_local("args")._i_will_not_complain_if_bc_breaks_VariableTracker())


def install() -> None:
    """Have Dynamo note where a function takes an address."""
    call_method = TensorVariable.call_method

    @functools.wraps(call_method)
    def noting_addresses(self: Any, tx: Any, name: str, *args: Any, **keywords: Any) -> Any:
        if name in _METHODS:
            tx.output.root_tx.should_compile_partial_graph = lambda: False
        return call_method(self, tx, name, *args, **keywords)

    TensorVariable.call_method = noting_addresses
