"""The functions of `cumath`. Each takes a `GPUArray`, or an array of torch or CuPy, and keeps its dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitcache.arrays import formulas
from jitcache.arrays.base import as_array
from jitcache.arrays.kernels.operation import copy_of
from jitcache.errors import ArgumentError


def _check_out(out: Any, array: Any) -> None:
    if (wanted := as_array(array).dtype) != (found := as_array(out).dtype):
        raise ArgumentError(f"out must be an array of {wanted}, but it is one of {found}")


def _function(name: str) -> Callable[..., Any]:
    operation = formulas.library_function(name).__call__

    def function(array: Any, stream_or_out: Any = None, *, out: Any = None, stream: Any = None) -> Any:
        if stream_or_out is not None:
            out, stream = (stream_or_out, stream) if hasattr(stream_or_out, "shape") else (out, stream_or_out)
        if out is not None:
            _check_out(out, array)
        return operation(array, out=out, stream=stream)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""Return the C library's `{name}` of each element of `array`, in the array's dtype.

    The work goes to `stream`, and the result to `out` if that is given. Either may come second, as `stream_or_out`.
    """
    return function


fabs, ceil, floor = map(_function, ("fabs", "ceil", "floor"))
exp, log, log10, sqrt = map(_function, ("exp", "log", "log10", "sqrt"))
sin, cos, tan, asin, acos, atan = map(_function, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(_function, ("sinh", "cosh", "tanh"))


def fmod(arg: Any, mod: Any, stream: Any = None, *, out: Any = None) -> Any:
    """Return the remainders of `arg / mod`, which have the sign of `arg`. `stream` and `out` are as for `sin`."""
    return formulas.fmod(arg, mod, out=out, stream=stream)


def ldexp(significand: Any, exponent: Any, stream: Any = None, *, out: Any = None) -> Any:
    """Return `significand * 2 ** int(exponent)` for each element. `stream` and `out` are as for `sin`."""
    return formulas.ldexp(significand, exponent, out=out, stream=stream)


def _pair(first: Callable[..., Any], second: Callable[..., Any], arg: Any, out: Any, stream: Any) -> tuple[Any, Any]:
    if out is None:
        return first(arg, stream=stream), second(arg, stream=stream)
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise ArgumentError("this gives two arrays, so out must be a pair of them")
    source = copy_of(as_array(arg), stream)  # The first result may be written over `arg`.
    return first(source, out=out[0], stream=stream), second(source, out=out[1], stream=stream)


def frexp(arg: Any, stream: Any = None, *, out: Any = None) -> tuple[Any, Any]:
    """Return the significands and the exponents of `arg`, both in its dtype, on `stream`. `out` is a pair of arrays."""
    return _pair(formulas.significand, formulas.exponent, arg, out, stream)


def modf(arg: Any, stream: Any = None, *, out: Any = None) -> tuple[Any, Any]:
    """Return the fractional parts and the whole parts of `arg`, on `stream`. `out` is a pair of arrays."""
    return _pair(formulas.fraction, formulas.whole_part, arg, out, stream)
