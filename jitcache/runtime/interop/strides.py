"""Computes with shapes, strides and memory order. Strides are in bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

from jitcache.errors import UsageError


def order_of(array: Any) -> Literal["C", "F"]:
    """The order for a copy of a NumPy array or a GPUArray: "F" if it is contiguous in Fortran order only, else "C"."""
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"


def check_order(order: str) -> None:
    """Raise `UsageError` unless `order` is "C" or "F"."""
    if order not in ("C", "F"):
        raise UsageError(f"order must be 'C' or 'F', but it is {order!r}")


def is_c_contiguous(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether the elements lie in C order with no gaps. The stride of an axis of length 1 does not matter."""
    if 0 in shape:
        return True
    expected = itemsize
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


@functools.lru_cache(maxsize=256)  # Launches ask about the same few arrays again and again.
def is_f_contiguous(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether the elements lie in Fortran order with no gaps."""
    return is_c_contiguous(shape[::-1], strides[::-1], itemsize)


def contiguous_strides(shape: Sequence[int], itemsize: int, inner_first: Sequence[int]) -> tuple[int, ...]:
    """Strides with no gaps. `inner_first` lists the axes from the smallest stride to the largest."""
    strides = [0] * len(shape)
    for axis in inner_first:
        strides[axis], itemsize = itemsize, itemsize * max(shape[axis], 1)
    return tuple(strides)


def reshaped_strides(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, new_shape: Sequence[int]
) -> list[int] | None:
    """The strides with which `new_shape` has an array's elements in the same C order. None if that needs a copy.

    The array must not be empty.
    """
    runs: list[list[int]] = []  # The length and the stride of each group of evenly spaced axes, innermost first.
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == math.prod(runs[-1]):
            runs[-1][0] *= length
        elif length > 1:
            runs.append([length, stride])
    new_strides, left, step = [], 1, itemsize
    for length in reversed(new_shape):
        if left == 1 and runs:
            left, step = runs.pop(0)
        if left % length:
            return None
        new_strides.append(step)
        left, step = left // length, step * length
    return new_strides[::-1]
