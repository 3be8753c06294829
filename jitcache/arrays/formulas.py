"""The built-in elementwise operations: for each, its C++ and the dtypes of its operands and its result.

The result dtypes are PyCUDA's. They are NumPy's too, except that no operation changes the kind of its operands: a
comparison gives ones and zeros of their dtype, and the quotient or the root of integers is cut to an integer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitcache.arrays.base import DType
from jitcache.arrays.kernels.operation import Formula, Operation, computed_as
from jitcache.errors import ArgumentError

#: The dtype of an array or a NumPy number, or the class of a Python number.
Kind = Any

BOOL, INT64, UINT64, FLOAT64, COMPLEX128 = map(np.dtype, ("?", "i8", "u8", "f8", "c16"))


@functools.lru_cache(maxsize=256, typed=True)
def common_dtype(*kinds: Kind) -> DType:
    """The dtype that NumPy 2 computes in. A Python number takes that of the arrays, unless it is of a higher kind."""
    for kind in kinds:
        if isinstance(kind, np.dtype) and not (kind.kind in "biufc" and kind.isnative and kind.char not in "gG"):
            raise ArgumentError(f"arithmetic needs numbers, but the dtype is {kind}. Use an ElementwiseKernel")
    strong = np.result_type(*[kind for kind in kinds if isinstance(kind, np.dtype)], BOOL)
    weak = (
        next(base for base in (bool, int, float, complex) if issubclass(kind, base))
        for kind in kinds
        if isinstance(kind, type)
    )
    return np.result_type(np.zeros(1, strong), *(base() for base in weak))


@functools.lru_cache(maxsize=64)
def real_dtype(dtype: DType) -> DType:
    """The dtype of one part of a complex number, and any other dtype itself."""
    return np.zeros((), dtype).real.dtype


def require_real(name: str, *kinds: Kind) -> DType:
    """The common dtype of the operands of `name`. Raises `ArgumentError` if it is complex."""
    dtype = common_dtype(*kinds)
    if dtype.kind == "c":
        raise ArgumentError(f"{name} needs real numbers, but it got {dtype}. Use abs(a), a.real or a.imag")
    return dtype


def _inexact(dtype: DType) -> DType:
    """The dtype in which a function of the C library is computed."""
    return dtype if dtype.kind in "fc" else FLOAT64


def _first_array(*kinds: Kind) -> DType:
    return next(kind for kind in kinds if isinstance(kind, np.dtype))


def _arithmetic(symbol: str, x: Kind, y: Kind) -> Formula:
    dtype = common_dtype(x, y)
    # A real factor or divisor stays real, so that it scales each part of a complex number alone.
    used = [dtype if common_dtype(kind).kind == "c" or symbol in "+-" else real_dtype(dtype) for kind in (x, y)]
    return Formula(f"x {symbol} y", used, dtype)


def _power(x: Kind, y: Kind) -> Formula:
    dtype = common_dtype(x, y)
    if dtype.kind == "b":
        return Formula("x || !y", [dtype] * 2, dtype)
    expression = {"f": "y == 2 ? x * x : pow(x, y)", "c": "pow(x, y)"}.get(dtype.kind, "jitcache::integer_power(x, y)")
    return Formula(expression, [dtype] * 2, dtype)


def _comparison(symbol: str, has_number: bool, x: Kind, y: Kind) -> Formula:
    dtype = common_dtype(x, y) if symbol in ("==", "!=") else require_real(symbol, x, y)
    result = x if has_number else dtype
    own = [common_dtype(kind) for kind in (x, y)]
    if all(each.kind in "biu" for each in own) and dtype.kind == "f":
        wide = [UINT64 if each == UINT64 else INT64 for each in own]  # As floats, these would not compare exactly.
        return Formula(f"jitcache::compare(x, y) {symbol} 0", wide, result)
    return Formula(f"x {symbol} y", [dtype] * 2, result)


def _extreme(name: str, x: Kind, y: Kind) -> Formula:
    dtype = require_real(name, x, y)
    integers = "x < y ? y : x" if name == "max" else "y < x ? y : x"
    return Formula(f"f{name}(x, y)" if dtype.kind == "f" else integers, [dtype] * 2, _first_array(x, y), dtype)


def _choice(is_positive: bool, criterion: Kind, then: Kind, otherwise: Kind) -> Formula:
    is_record = isinstance(then, np.dtype) and then.kind == "V" and then == otherwise
    dtype = then if is_record else common_dtype(then, otherwise)
    tested = require_real("if_positive", criterion) if is_positive else BOOL
    return Formula("x > 0 ? y : z" if tested != BOOL else "x ? y : z", [tested, dtype, dtype], dtype)


def _unary(real: str, of_complex: str, gives_real: bool = False) -> Callable[[Kind], Formula]:
    def formula(x: Kind) -> Formula:
        dtype = common_dtype(x)
        return Formula(of_complex if dtype.kind == "c" else real, [dtype], real_dtype(dtype) if gives_real else dtype)

    return formula


def _absolute(x: Kind) -> Formula:
    real = {"f": "fabs(x)", "i": "x < 0 ? -x : x"}.get(common_dtype(x).kind, "x")
    return _unary(real, "abs(x)", gives_real=True)(x)


def _linear_combination(a: Kind, x: Kind, b: Kind, y: Kind) -> Formula:
    dtype = common_dtype(x, y)
    used = common_dtype(a, x, b, y)
    if used.kind != dtype.kind and used.kind in "fc":
        raise ArgumentError(f"mul_add gives {dtype}, which cannot hold the factors. Convert an array with astype()")
    return Formula("x * y + z * w", [dtype] * 4, dtype)


def _library_function(name: str, x: Kind) -> Formula:
    if name in ("fabs", "ceil", "floor") and (dtype := require_real(name, x)).kind != "f":
        return _absolute(x) if name == "fabs" else Formula("x", [dtype], dtype)
    dtype = common_dtype(x)
    # The parts of a complex result come from several rounded terms, so float would lose a few more bits.
    return Formula(f"{name}(x)", [COMPLEX128 if dtype.kind == "c" else _inexact(dtype)], dtype)


def _decomposition(name: str, expression: str, *kinds: Kind) -> Formula:
    """The formula of `fmod`, `ldexp`, `frexp` or `modf`. The result has the dtype of the first array."""
    require_real(name, *kinds)
    dtype = _first_array(*kinds)
    used = computed_as(_inexact(common_dtype(*kinds) if name == "fmod" else dtype))
    return Formula(expression, [used, FLOAT64 if name == "ldexp" else used][: len(kinds)], dtype, used)


def _operation(name: str, formula: Callable[..., Formula], *leading: Any) -> Operation:
    return Operation(name, functools.partial(formula, *leading))


add, subtract = _operation("add", _arithmetic, "+"), _operation("subtract", _arithmetic, "-")
multiply, divide = _operation("multiply", _arithmetic, "*"), _operation("divide", _arithmetic, "/")
power, mul_add = Operation("power", _power), Operation("mul_add", _linear_combination)
negative, absolute = Operation("negative", _unary("-x", "-x")), Operation("absolute", _absolute)
real, imag = Operation("real", _unary("x", "x.real()", True)), Operation("imag", _unary("0", "x.imag()", True))
conjugate = Operation("conjugate", _unary("x", "conj(x)"))
maximum, minimum = _operation("maximum", _extreme, "max"), _operation("minimum", _extreme, "min")
where, if_positive = _operation("where", _choice, False), _operation("if_positive", _choice, True)
logical_and = Operation("logical_and", lambda x, y: Formula("x && y", [BOOL] * 2, BOOL))
logical_or = Operation("logical_or", lambda x, y: Formula("x || y", [BOOL] * 2, BOOL))
logical_not = Operation("logical_not", lambda x: Formula("!x", [BOOL], BOOL))

#: By the operator, and by whether its second operand is a number.
comparisons = {
    (symbol, has_number): _operation(name, _comparison, symbol, has_number)
    for symbol, name in {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}.items()
    for has_number in (False, True)
}

fmod = _operation("fmod", _decomposition, "fmod", "fmod(x, y)")
ldexp = _operation("ldexp", _decomposition, "ldexp", "ldexp(x, int(fmax(fmin(y, 1e6), -1e6)))")
significand = _operation("significand", _decomposition, "frexp", "[&] { int e; return frexp(x, &e); }()")
exponent = _operation("exponent", _decomposition, "frexp", "[&] { int e; frexp(x, &e); return isfinite(x) ? e : 0; }()")
fraction = _operation("fraction", _decomposition, "modf", "[&] { auto whole = x; return modf(x, &whole); }()")
whole_part = _operation("whole_part", _decomposition, "modf", "trunc(x)")


def library_function(name: str) -> Operation:
    """The operation for a function of one argument in the C library, such as `sin`."""
    return _operation(name, _library_function, name)
