"""The argument formats of `Function.prepare`, checked against the kernel's signature."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitcache.core.signature import Kernel, Kind, Param
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.elements import pointee

__all__ = ["apply_format", "format_of"]

_INTEGERS = ("signed", "unsigned", "bool")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys("bhilqn", "signed"),
    **dict.fromkeys("BHILQN", "unsigned"),
    **dict.fromkeys("efd", "float"),
    "?": "bool",
    "P": "pointer",
    "c": "struct",
}
_COMPLEX = {"F": Param(None, "float2", 8, "struct"), "D": Param(None, "double2", 16, "struct")}


def format_of(arg_types: Iterable[Any]) -> str:
    """A `struct` format from format characters and NumPy types. Anything else, such as None, means a pointer."""
    parts = []
    for item in arg_types:
        if isinstance(item, np.dtype) or (isinstance(item, type) and issubclass(item, np.generic)):
            dtype = np.dtype(item)
            parts.append(f"{dtype.itemsize}s" if dtype.kind == "V" else dtype.char)
        else:
            parts.append(item if isinstance(item, str) else "P")
    return "".join(parts)


def _fields(text: str) -> list[Param]:
    if text.startswith(tuple("=<>!")):
        raise ArgumentError(
            f"the kernel fixes its arguments' byte order and layout: drop the {text[0]!r} from {text!r}"
        )
    fields = []
    for count, char in re.findall(r"(\d*)(\S)", text.removeprefix("@")):
        if char == "s":
            fields.append(Param(None, "bytes", int(count or 1), "struct"))
        elif char in _COMPLEX:
            fields += [_COMPLEX[char]] * int(count or 1)
        elif char in _KINDS:
            fields += [Param(None, repr(char), struct.calcsize(char), _KINDS[char])] * int(count or 1)
        elif char != "x":
            raise ArgumentError(f"{char!r} in {text!r} is not a format character of the struct module")
    return fields


def _merge(param: Param, field: Param) -> Param | None:
    """A parameter as its item of the format describes it. None if the two contradict each other."""
    kinds, same_size = {param.kind, field.kind}, param.size == field.size
    if kinds <= set(_INTEGERS):
        return param._replace(kind=field.kind) if same_size and "bool" not in kinds else param
    if not same_size:
        return None
    as_given = field._replace(name=param.name, const=True)
    if param.kind == "struct" and pointee(param.type):  # A vector or a complex number.
        return param if field.kind == "struct" else None
    if param.kind in ("unknown", "struct"):
        return as_given
    if field.kind == "struct":
        return None if field in _COMPLEX.values() else as_given
    if "float" in kinds:
        return param if len(kinds) == 1 else None
    return param if param.kind == "pointer" else param._replace(kind="pointer", const=True)


def apply_format(kernel: Kernel, text: str) -> Kernel:
    """The kernel as prepared calls see it: the format supplies the types that the signature lacks."""
    fields = _fields(text)
    if len(fields) != len(kernel.params):
        raise ArgumentError(f"the format {text!r} has {len(fields)} arguments, which does not fit {kernel.signature}")
    params = []
    for index, (param, field) in enumerate(zip(kernel.params, fields, strict=True)):
        merged = _merge(param, field)
        if merged is None:
            raise ArgumentError(
                f"{kernel.name}: argument {index + 1} ({param}) has {param.size} bytes, and does not fit the "
                f"{field.size}-byte {field.kind} value that the format {text!r} gives it"
            )
        params.append(merged)
    return kernel._replace(params=tuple(params))
