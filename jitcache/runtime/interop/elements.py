"""Element types: what arrays hold, by NumPy's names, and which of those a C++ pointer may point to."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

__all__ = ["DLPACK", "VECTORS", "Pointee", "name_of", "pointee"]

#: DLPack's (type code, bits) for each name.
DLPACK = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}

#: CUDA's vector types: the element and how many.
VECTORS = {
    f"{sign}{name}{lanes}": (f"{sign}{element}", lanes)
    for name, element in {
        "char": "int8",
        "short": "int16",
        "int": "int32",
        "long": "int64",
        "longlong": "int64",
        "float": "float32",
        "double": "float64",
    }.items()
    for sign in (("", "u") if "int" in element else ("",))
    for lanes in (1, 2, 3, 4)
}

_SCALARS = {
    "bool": "bool",
    "short": "int16",
    "char16_t": "uint16",
    "int": "int32",
    "wchar_t": "int32",
    "char32_t": "uint32",
    "long": "int64",
    "long long": "int64",
    "float": "float32",
    "double": "float64",
    "__half": "float16",
    "_Float16": "float16",
    "__nv_bfloat16": "bfloat16",
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
    "__nv_fp8_e8m0": "float8_e8m0fnu",
}
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double|__half|__nv_bfloat16)([1-4])(?:_(16|32)a)?")
_FP8_VECTOR = re.compile(r"__nv_fp8x([24])(_\w+)")
_COMPLEX = re.compile(r"(?:cuda|std|thrust|pycuda|c10)::(?:\w+::)*complex<(.+)>")


class Pointee(NamedTuple):
    """What a typed pointer takes."""

    #: The element type to suggest.
    wanted: str
    accepted: frozenset[str]
    alignment: int
    #: Whether a pointer takes other elements too, as one to a vector of bytes does.
    any_data: bool = False


@functools.lru_cache(maxsize=512)
def pointee(element: str | None) -> Pointee | None:
    """The rule for a pointer to this C++ type. None where any data will do: void, bytes and structs."""
    if element is None:
        return None
    if element.endswith("*"):
        element = "unsigned long"
    lanes, alignment = 1, 0
    if match := _VECTOR.fullmatch(element):
        element = "unsigned " * len(match[1]) + match[2].replace("longlong", "long long")
        lanes, alignment = int(match[3]), int(match[4] or 0)
    elif match := _FP8_VECTOR.fullmatch(element):
        element, lanes = f"__nv_fp8{match[2]}", int(match[1])
    elif match := _COMPLEX.fullmatch(element):
        element = match[1]
    of_bytes = match is not None and element in ("char", "unsigned char")
    scalar = "int8" if of_bytes else _SCALARS.get(element.removeprefix("unsigned "))
    if scalar is None:
        return None
    bits = DLPACK[scalar][1]
    accepted = {scalar, f"void{bits}"}
    if "int" in scalar:
        accepted |= {f"int{bits}", f"uint{bits}"}
    elif scalar == "bool":
        accepted |= {"int8", "uint8"}
    elif DLPACK[scalar][0] == DLPACK["float32"][0]:
        accepted.add(f"complex{2 * bits}")
    wanted = "u" + scalar if element.startswith("unsigned ") else scalar
    if match and match.re is _COMPLEX and f"complex{2 * bits}" in accepted:
        wanted = f"complex{2 * bits}"
    alignment = alignment or min(16, bits // 8 * (1 if lanes == 3 else lanes))
    return Pointee(wanted, frozenset(accepted), alignment, of_bytes)


@functools.lru_cache(maxsize=512)
def name_of(dtype: Any) -> str:
    """The name of a NumPy dtype. A struct whose fields all have one type, like a vector, counts as that type."""
    dtype = dtype.base
    if dtype.names:
        inner = {name_of(dtype[field]) for field in dtype.names}
        return inner.pop() if len(inner) == 1 else str(dtype)
    return str(dtype.name if dtype.isnative else f"byte-swapped {dtype.name}")
