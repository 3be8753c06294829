"""Taking apart the value for a host function's text, sequence, optional or tuple. `entries.hpp` describes the bytes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitcache.core.cxx.parameter import dtype_name
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.launch.rules import ParamRule

#: The classes that are text. For a `const char*`, `TEXT_FOLLOWS` then stands in place of an address.
TEXT = (str, bytes, os.PathLike)
TEXT_FOLLOWS = b"\xff" * 8


def _count(number: int) -> bytes:
    return number.to_bytes(8, "little")


def encode_text(value: Any, ends_at_nul: bool = False) -> bytes:
    """The bytes of some text. A C string `ends_at_nul`, so it must hold none."""
    if not isinstance(value, TEXT):
        raise ArgumentMismatch("a str, bytes or a path")
    text = os.fspath(value)
    try:
        data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    except UnicodeEncodeError:
        raise ArgumentMismatch("text that UTF-8 can hold") from None
    if ends_at_nul and b"\0" in data:
        raise ArgumentMismatch("text with no NUL in it", "Take a std::string")
    return _count(len(data)) + data + b"\0"


def split(rule: ParamRule, value: Any) -> tuple[bytes, Sequence[tuple[ParamRule, Any]]]:
    """The bytes with which a container starts, and the rule and the value of each item that follows them."""
    kind, items = rule.param.kind, [member.rule for member in rule.members or ()]
    if kind == "text":
        return encode_text(value), ()
    if kind == "optional":
        return (_count(0), ()) if value is None else (_count(1), [(items[0], value)])
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    if not is_array and (isinstance(value, TEXT) or not isinstance(value, Sequence)):
        raise ArgumentMismatch("a list, a tuple or a NumPy array")
    wanted = (len(items),) if kind == "tuple" else rule.param.items[0].shape
    if wanted not in ((), (len(value),)):
        raise ArgumentMismatch(f"{wanted[0]} items", f"That has {len(value)}")
    if kind == "tuple":
        return b"", list(zip(items, value, strict=True))
    is_flat = type(value) is np.ndarray and value.ndim == 1 and value.dtype.isnative and not items[0].takes_array
    if is_flat and value.dtype.name == dtype_name(items[0].param):
        return _count(len(value)) + value.tobytes(), ()
    return _count(len(value)), [(items[0], item) for item in value]
