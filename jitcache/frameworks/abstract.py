"""Checking a launch whose arrays have no memory yet, by the rules of any other launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitcache.modules.module import Function
from jitcache.runtime.interop.errors import ArgumentMismatch, LayoutNeeded
from jitcache.runtime.interop.layout import is_c_contiguous
from jitcache.runtime.interop.views import ArrayView
from jitcache.runtime.launch.arguments import Arguments
from jitcache.runtime.launch.rules import ParamRule
from jitcache.runtime.launch.tensor_map import ARRAY_RULE

#: Where the storage of an abstract array is taken to start. It has every alignment that a kernel can ask for.
_BASE_ADDRESS = 1 << 32


class AbstractArray:
    """An array that has a dtype and a layout, but no memory. A framework's subclass says what it stands for.

    Args:
        description: What errors call it, as in "a torch.Tensor of float32".
        element: NumPy's name for its dtype.
        itemsize: The bytes in one element.
        shape: Its extents.
        strides: In elements, or None for C order.
        offset: The elements between the start of its storage and its first.
    """

    def __init__(
        self,
        description: str,
        element: str,
        itemsize: int,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        self.description, self.shape = description, tuple(shape)
        steps = None if strides is None or is_c_contiguous(shape, strides, 1) else [itemsize * s for s in strides]
        address, nbytes = _BASE_ADDRESS + itemsize * offset, itemsize * math.prod(shape)
        self.view = ArrayView(address, element, nbytes, self.shape, steps, itemsize, is_abstract=True)

    def lay_out_for(self, rule: ParamRule) -> None:
        """Take the layout that a parameter needs. That is only for a framework in which arrays have no fixed one."""


class ArrayUse(NamedTuple):
    """Where an array goes in a launch: `offset` bytes into the parameter at `position`, under `rule`."""

    array: Any
    rule: ParamRule
    position: int
    offset: int

    @property
    def is_tensor_map(self) -> bool:
        """Whether a tensor map of the array goes there, and not its address."""
        return self.rule is ARRAY_RULE

    @property
    def may_write(self) -> bool:
        """Whether the signature leaves it open that the kernel writes the array. A tensor map's type does not tell."""
        return self.rule.writes or self.is_tensor_map or self.rule.conversion == "unknown"


class TracedArguments(Arguments):
    """The checked arguments of a launch that is being traced, with a record of where each array goes."""

    def __init__(self, function: Function, values: Sequence[Any], only: ArgumentMismatch | None) -> None:
        self.uses: list[ArrayUse] = []
        self._only = only
        super().__init__(function.kernel, values, 0, function.check)

    def _take(self, rule: ParamRule, array: Any, view: ArrayView, any_strides: bool) -> int:
        if isinstance(array, AbstractArray):
            array.lay_out_for(rule)
        elif self._only:
            raise self._only
        self.uses.append(ArrayUse(array, rule, len(self.data), self._field_offset()))
        return super()._take(rule, array, view, any_strides)


def check_arguments(function: Function, values: Sequence[Any], only: ArgumentMismatch | None) -> TracedArguments:
    """Check the arguments of a traced launch, or raise `ArgumentError`.

    `only` is the mismatch of an array that is not an `AbstractArray`, or None if such an array is allowed.
    """
    try:
        return TracedArguments(function, values, only)
    except LayoutNeeded:
        function._learn_layouts()
        return TracedArguments(function, values, only)
