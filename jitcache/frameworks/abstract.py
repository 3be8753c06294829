"""`AbstractArray`, with which a launch whose arrays have no memory yet is checked by the rules of any other."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitcache.runtime.interop.array_view import ArrayView
from jitcache.runtime.interop.layout import is_c_contiguous
from jitcache.runtime.launch.rules import ParamRule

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
