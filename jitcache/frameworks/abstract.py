"""`AbstractArray`, which lets a traced launch be checked like any other although its arrays have no memory yet."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitcache.runtime.interop.array_info import ABSTRACT_ADDRESS, ArrayInfo
from jitcache.runtime.interop.strides import is_c_contiguous
from jitcache.runtime.launch.rules import ParamRule


class AbstractArray:
    """An array that has a dtype, a shape and strides, but no memory. Each framework has a subclass.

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
        address, nbytes = ABSTRACT_ADDRESS + itemsize * offset, itemsize * math.prod(shape)
        self.info = ArrayInfo(address, element, nbytes, self.shape, steps, itemsize, is_abstract=True)

    def choose_strides(self, rule: ParamRule) -> None:
        """Choose the strides that a parameter needs. Only JAX does so, since its arrays have no fixed memory order."""
