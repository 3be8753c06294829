"""Turning a checked launch into the operands of the `launch` operator, in forms that torch compiles correctly.

torch may hand the operator a copy of a tensor that it writes. It does not keep the place of a view in such a copy when
the view's offset changes from run to run. So each written storage goes in as one base, and the launch makes its views.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._sympy.symbol import SymT, free_symbol_is_type

from jitcache.errors import UnsupportedError
from jitcache.frameworks.patterns import Pattern, with_leaves
from jitcache.frameworks.pytorch.tracing import position_in


def _base_of(tensor: Any) -> Any:
    base = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def _span(tensor: Any) -> tuple[Any, Any]:
    """The bytes of its storage from a tensor's first element to the end of its last."""
    start = tensor.storage_offset()
    end = start + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.element_size(), end * tensor.element_size()


def _holds(base: Any, other: Any) -> bool:
    """Whether every element of `other` is surely one of `base`."""
    (start, end), (its_start, its_end) = _span(base), _span(other)
    is_alike = (start, base.shape, base.stride()) == (its_start, other.shape, other.stride())
    return bool(
        (is_alike or end - start == base.numel() * base.element_size()) and start <= its_start <= its_end <= end
    )


def _bases_of(tensors: Sequence[Any]) -> list[Any]:
    """A base for each of some tensors that share a storage. `detach` makes a tensor forget its own."""
    bases = list(map(_base_of, tensors))
    for base in bases:
        if all(other is base or _holds(base, other) for other in bases):
            return [base] * len(bases)
    for one, other in itertools.combinations(bases, 2):
        if one is not other and _span(one)[0] < _span(other)[1] and _span(other)[0] < _span(one)[1]:
            raise UnsupportedError(
                "torch cannot trace a kernel launch whose arguments overlap but are not views of one tensor. "
                "Call detach() once, and take the views from its result."
            )
    return bases


class Operands:
    """The pattern, the tensors and the numbers of a `launch`. `written` has positions among the `tensors` of a call."""

    def __init__(self, pattern: Pattern, tensors: Sequence[Any], numbers: Sequence[Any], written: set[int]) -> None:
        self._tensors, self._numbers = tensors, numbers
        self.read: list[Any] = []
        self.written: list[Any] = []
        self.numbers: list[Any] = []
        #: Whether a number has become a tensor, whose value is read on the host.
        self.reads_values = False
        self._bases: dict[int, Any] = {}
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        for storage in {storages[position] for position in written}:
            sharing = [position for position, other in enumerate(storages) if other == storage]
            self._bases.update(zip(sharing, _bases_of([tensors[position] for position in sharing]), strict=True))
        self.pattern = with_leaves(pattern, self._leaf)

    def _leaf(self, leaf: Pattern) -> Pattern:
        if leaf[0] == "number":
            return self._number(self._numbers[leaf[1]])
        if leaf[0] not in ("tensor", "numpy"):
            return leaf
        tensor = self._tensors[leaf[1]]
        if leaf[1] not in self._bases:
            return leaf[0], position_in(self.read, tensor)
        base = self._bases[leaf[1]]
        position = position_in(self.written, base)
        if base is tensor:
            return "written", position
        offset = self._number(_span(tensor)[0] - _span(base)[0])
        shape, strides = ([self._number(each) for each in sizes] for sizes in (tensor.shape, tensor.stride()))
        return "view", position, str(tensor.dtype).removeprefix("torch."), offset, shape, strides

    def _number(self, number: Any) -> Pattern:
        if has_static_value(number):
            return "constant", guard_scalar(number)
        if isinstance(number, torch.SymFloat) and free_symbol_is_type(number.node.expr, SymT.FLOAT):
            # torch would freeze the value of a Python float here, and its caches can then serve it for another.
            self.read.append(torch.ones((), dtype=torch.float64, device="cpu") * number)
            self.reads_values = True
            return "item", len(self.read) - 1
        self.numbers.append(number)
        return "number", len(self.numbers) - 1
