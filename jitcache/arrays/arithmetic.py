"""The operators of `GPUArray`, and its other methods that compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from jitcache.arrays import formulas, reductions
from jitcache.arrays.base import DeviceArray, new_result
from jitcache.arrays.kernels.operation import NUMBERS, Operation, as_operand, assign, copy_into, copy_of
from jitcache.arrays.views import packed, reversed_of
from jitcache.core.attributes import raises_attribute_errors
from jitcache.core.unsupported import USE_CUPY
from jitcache.errors import ArgumentError, UnsupportedError
from jitcache.runtime.cuda.stream import Event
from jitcache.runtime.memory.default_pool import default_pool

if TYPE_CHECKING:
    from typing_extensions import Self

Method = Callable[[Any, Any], Any]

_OPERANDS = (DeviceArray, *NUMBERS, np.ndarray)


def _is_operand(value: Any) -> bool:
    """Whether an operator accepts this value. For any other it returns `NotImplemented`."""
    return isinstance(value, _OPERANDS) or hasattr(type(value), "__dlpack__")


def _operators(operation: Operation) -> tuple[Method, Method, Method]:
    """The plain, the reflected and the in-place method of an operator."""
    apply = operation.__call__

    def plain(self: Any, other: Any) -> Any:
        return apply(self, other) if isinstance(other, _OPERANDS) or _is_operand(other) else NotImplemented

    def reflected(self: Any, other: Any) -> Any:
        return apply(other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Any, other: Any) -> Any:
        if not isinstance(other, DeviceArray):
            if not _is_operand(other):
                return NotImplemented
            if self._layout.dtype.kind in "biu":
                check_fits(self, other := as_operand(other))
        return apply(self, other, out=self)

    return plain, reflected, in_place


def check_fits(array: Any, number: Any) -> None:
    """Refuse a number with a fraction, where the result keeps the dtype of an array of integers."""
    if isinstance(number, (float, np.floating)) and isinstance(array, DeviceArray) and array.dtype.kind in "biu":
        raise ArgumentError(
            f"the result is of {array.dtype}, so {number!r} would be cut. Pass an int, or convert with astype()"
        )


def _widest(number: int) -> Any:
    """Convert a Python int to a NumPy number that compares with any integer element in the same way."""
    if -(1 << 63) <= number < 1 << 64:
        return np.uint64(number) if number >= 1 << 63 else np.int64(number)
    return np.float64(np.inf if number > 0 else -np.inf)


def _comparison(symbol: str) -> Method:
    with_array, with_number = (formulas.comparisons[symbol, has_number].__call__ for has_number in (False, True))

    def compare(self: Any, other: Any) -> Any:
        if isinstance(other, DeviceArray):
            return with_array(self, other)
        if not _is_operand(other):
            return NotImplemented
        other = as_operand(other)
        if isinstance(other, int) and self.dtype.kind in "biu":
            other = _widest(other)
        return (with_array if isinstance(other, DeviceArray) else with_number)(self, other)

    return compare


class ArithmeticMethods(DeviceArray):
    """The methods of `GPUArray` that compute. Their other operand is a number, or an array of the same shape."""

    # NumPy's numbers and arrays leave their operators to ours.
    __array_ufunc__ = None

    __add__, __radd__, __iadd__ = _operators(formulas.add)
    __sub__, __rsub__, __isub__ = _operators(formulas.subtract)
    __mul__, __rmul__, __imul__ = _operators(formulas.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(formulas.divide)
    __pow__, __rpow__, __ipow__ = _operators(formulas.power)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("==", "!=", "<", "<=", ">", ">="))

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Any:
        return formulas.negative(self)

    def __abs__(self) -> Any:
        return formulas.absolute(self)

    def _not_provided(self, *args: Any) -> NoReturn:
        raise UnsupportedError(
            f"A GPUArray has only + - * / ** and comparisons. See gpuarray.logical_and and cumath.fmod, or {USE_CUPY}"
        )

    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _not_provided
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _not_provided
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __matmul__ = __rmatmul__ = _not_provided

    def _new_like_me(self, dtype: Any = None, order: str = "K", stream: Any = None) -> Any:
        """A new array for a result. Programs for PyCUDA call this too."""
        layout = packed(self._layout, None if dtype is None else np.dtype(dtype), order)
        return new_result(layout, self.allocator, default_pool((self,)), stream)

    def mul_add(
        self, selffac: Any, other: Any, otherfac: Any, add_timer: Any = None, stream: Any = None, out: Any = None
    ) -> Any:
        """Return `selffac * self + otherfac * other`, in one pass, in the common dtype of the two arrays.

        The work goes to `stream`, and the result to `out` if that is given. `add_timer` is called with the number of
        arithmetic operations, and a function that waits for the kernel and gives its seconds.
        """
        if add_timer is None:
            return formulas.mul_add(selffac, self, otherfac, other, out=out, stream=stream)
        start = Event().record(stream)
        result = self.mul_add(selffac, other, otherfac, None, stream, out)
        end = Event().record(stream)
        add_timer(3 * self.size, lambda: end.synchronize().time_since(start) / 1000)
        return result

    def astype(self, dtype: Any, stream: Any = None) -> Any:
        """Return a copy that is converted to `dtype` as NumPy converts, on `stream`."""
        if (dtype := np.dtype(dtype)) == self.dtype:
            return copy_of(self, stream)
        formulas.common_dtype(self.dtype, dtype)
        return assign(self, out=self._new_like_me(dtype, stream=stream), stream=stream)

    def reverse(self, stream: Any = None) -> Any:
        """Return a copy with every axis reversed, on `stream`."""
        result = self._new_like_me(stream=stream)
        copy_into(result, self._view(*reversed_of(self._layout)), stream)
        return result

    @property
    @raises_attribute_errors
    def real(self) -> Any:
        """A new array of the real parts, or this array if it is real."""
        return formulas.real(self) if self.dtype.kind == "c" else self

    @property
    @raises_attribute_errors
    def imag(self) -> Any:
        """A new array of the imaginary parts, which are zeros if this array is real."""
        return formulas.imag(self) if self.dtype.kind == "c" else self._new_like_me().fill(0)

    def conj(self, out: Any = None) -> Any:
        """Return the complex conjugates, in `out` if that is given. Without it, a real array returns itself."""
        return self if out is None and self.dtype.kind != "c" else formulas.conjugate(self, out=out)

    conjugate = conj

    def any(self, stream: Any = None, allocator: Any = None) -> Any:
        """Return `gpuarray.any(self, stream, allocator)`."""
        return reductions.any(self, stream, allocator)

    def all(self, stream: Any = None, allocator: Any = None) -> Any:
        """Return `gpuarray.all(self, stream, allocator)`."""
        return reductions.all(self, stream, allocator)
