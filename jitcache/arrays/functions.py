"""The elementwise functions of `gpuarray`. Each operand is a number, a `GPUArray`, or an array of torch or CuPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitcache.arrays import formulas
from jitcache.arrays.arithmetic import check_fits
from jitcache.arrays.base import DeviceArray, new_array
from jitcache.arrays.kernels.operation import NUMBERS, Operation, as_operand


def where(criterion: Any, then_: Any, else_: Any, out: Any = None, stream: Any = None) -> Any:
    """Return the element of `then_` where that of `criterion` is nonzero, and that of `else_` elsewhere.

    The work goes to `stream`, and the result to `out` if that is given. Raises `UsageError` if the shapes differ.
    """
    return formulas.where(criterion, then_, else_, out=out, stream=stream)


def if_positive(criterion: Any, then_: Any, else_: Any, out: Any = None, stream: Any = None) -> Any:
    """Return `where(criterion > 0, then_, else_, out, stream)`, in one pass."""
    return formulas.if_positive(criterion, then_, else_, out=out, stream=stream)


def _extreme(operation: Operation, a: Any, b: Any, out: Any, stream: Any) -> Any:
    if not (isinstance(a, DeviceArray) and isinstance(b, DeviceArray)):
        a, b = as_operand(a), as_operand(b)
        if not isinstance(a, DeviceArray):
            a, b = b, a
        check_fits(a if out is None else out, b)
    return operation(a, b, out=out, stream=stream)


def maximum(a: Any, b: Any, out: Any = None, stream: Any = None) -> Any:
    """Return the greater of `a` and `b` for each element, in the dtype of the first array. A NaN loses to a number.

    The work goes to `stream`, and the result to `out` if that is given. Raises `UsageError` if the shapes differ.
    """
    return _extreme(formulas.maximum, a, b, out, stream)


def minimum(a: Any, b: Any, out: Any = None, stream: Any = None) -> Any:
    """Return the lesser of the two for each element. The parameters are those of `maximum`."""
    return _extreme(formulas.minimum, a, b, out, stream)


def _logical(operation: Operation, operands: tuple[Any, ...], out: Any, allocator: Any) -> Any:
    if out is None and isinstance(operands[0], NUMBERS) and isinstance(operands[-1], NUMBERS):
        out = new_array((), np.bool_, allocator)
    return operation(*operands, out=out, allocator=allocator)


def logical_and(x1: Any, x2: Any, /, out: Any = None, *, allocator: Any = None) -> Any:
    """Return where both `x1` and `x2` are nonzero, in `out` or in a new array of bools from `allocator`."""
    return _logical(formulas.logical_and, (x1, x2), out, allocator)


def logical_or(x1: Any, x2: Any, /, out: Any = None, *, allocator: Any = None) -> Any:
    """Return where `x1` or `x2` is nonzero, in `out` or in a new array of bools from `allocator`."""
    return _logical(formulas.logical_or, (x1, x2), out, allocator)


def logical_not(x: Any, /, out: Any = None, *, allocator: Any = None) -> Any:
    """Return where `x` is zero, in `out` or in a new array of bools from `allocator`."""
    return _logical(formulas.logical_not, (x,), out, allocator)
