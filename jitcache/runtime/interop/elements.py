"""Element types: what arrays hold, by NumPy's names, and which of them fit a C++ type."""

import functools
import re
from typing import Any, NamedTuple

from jitcache.core.cxx_types import SCALAR_TYPES, VECTOR_ELEMENTS, ScalarType

# A signature spells each type as the demangler does, so the table's aliases are not needed.
_SCALARS = {scalar.name: scalar for scalar in SCALAR_TYPES}
# The half-precision headers name their vectors after the scalar itself, as in `__half2`.
_VECTOR_ELEMENTS = VECTOR_ELEMENTS | {name: _SCALARS[name] for name in ("__half", "__nv_bfloat16")}
# These patterns are compiled on first use, since most kernels have only scalars.
_VECTOR = r"(?P<element>\w+)(?P<lanes>[1-4])(?:_(?P<alignment>16|32)a)?"
_FP8_VECTOR = r"__nv_fp8x(?P<lanes>[24])(?P<format>_\w+)"
_COMPLEX = r"(?:cuda|std|thrust|pycuda|c10)::(?:\w+::)*complex<(?P<element>.+)>"
_LARGEST_DEFAULT_ALIGNMENT = 16


class ElementRule(NamedTuple):
    """Which NumPy data can stand for values of one C++ type."""

    #: The dtype that error messages ask for.
    wanted: str
    #: The names of all dtypes that fit.
    accepted: frozenset[str]
    alignment: int
    #: Whether the type is a vector of bytes, such as `uchar4`. Like `char*`, a pointer to one takes any data.
    is_byte_vector: bool = False


def element_rule(cxx_type: str | None) -> ElementRule | None:
    """The rule for a scalar, vector, complex or pointer type. None where any data fits: void, bytes and structs."""
    if cxx_type is None:
        return None
    if cxx_type in _SCALARS:
        return None if _is_byte(_SCALARS[cxx_type]) else _rule(_SCALARS[cxx_type])
    if cxx_type.endswith("*"):
        return _rule(_SCALARS["unsigned long"])
    if (match := re.fullmatch(_VECTOR, cxx_type)) and match["element"] in _VECTOR_ELEMENTS:
        return _rule(_VECTOR_ELEMENTS[match["element"]], int(match["lanes"]), int(match["alignment"] or 0))
    if match := re.fullmatch(_FP8_VECTOR, cxx_type):
        return _rule(_SCALARS.get(f"__nv_fp8{match['format']}"), int(match["lanes"]))
    match = re.fullmatch(_COMPLEX, cxx_type)
    return _rule(_SCALARS.get(match["element"]), is_complex=True) if match else None


def _is_byte(scalar: ScalarType) -> bool:
    return scalar.dtype in ("int8", "uint8")


def _rule(
    scalar: ScalarType | None, lanes: int = 1, alignment: int = 0, *, is_complex: bool = False
) -> ElementRule | None:
    if scalar is None or scalar.dtype is None:
        return None
    bits, wanted = 8 * scalar.size, scalar.dtype
    accepted = {scalar.dtype, f"void{bits}"}
    if scalar.kind in ("signed", "unsigned", "bool"):
        accepted |= {f"int{bits}", f"uint{bits}"}
    elif scalar.dtype == f"float{bits}":  # A complex number is a pair of these.
        accepted.add(f"complex{2 * bits}")
        if is_complex:
            wanted = f"complex{2 * bits}"
    # A vector of three is aligned like its element.
    alignment = alignment or min(_LARGEST_DEFAULT_ALIGNMENT, scalar.size * (1 if lanes == 3 else lanes))
    return ElementRule(wanted, frozenset(accepted), alignment, _is_byte(scalar))


@functools.lru_cache(maxsize=512)
def element_name(dtype: Any) -> str:
    """The name of a NumPy dtype. A struct whose fields all have one type, like a vector, counts as that type."""
    dtype = dtype.base
    if dtype.names:
        inner = {element_name(dtype[field]) for field in dtype.names}
        return inner.pop() if len(inner) == 1 else str(dtype)
    return str(dtype.name if dtype.isnative else f"byte-swapped {dtype.name}")
