"""Letting the forward pass of an `autograd.Function` launch a kernel from its closure.

Dynamo can use an object only if it knows the way to it, by which it checks that a later call has the same one. It
loses the way to `forward` in torch 2.10, and in later versions if the class has a `setup_context`.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch._dynamo.source import AttrSource, ClosureSource, GetItemSource
from torch._dynamo.variables import AutogradFunctionVariable, LazyVariableTracker


def _track_cells(tx: Any, function: Any, source: Any) -> None:
    """Tell Dynamo the way to each cell of a function's closure. It prefers a cell that it knows to a new one."""
    side_effects = tx.output.side_effects
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        if cell not in side_effects:
            way = GetItemSource(ClosureSource(source), index)
            with contextlib.suppress(ValueError):  # The cell is empty.
                content = LazyVariableTracker.create(cell.cell_contents, AttrSource(way, "cell_contents"))
                side_effects.track_cell_existing(way, cell, content)


def install() -> None:
    """Have Dynamo do so before it traces an `apply`."""
    call_apply = AutogradFunctionVariable.call_apply

    @functools.wraps(call_apply)
    def with_cells(self: Any, tx: Any, *args: Any, **keywords: Any) -> Any:
        for name in ("forward", "setup_context", "backward") if self.source else ():
            _track_cells(tx, getattr(self.fn_cls, name), AttrSource(self.source, name))
        return call_apply(self, tx, *args, **keywords)

    AutogradFunctionVariable.call_apply = with_cells
