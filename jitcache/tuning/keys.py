"""The keys of a call's arguments. Calls with one stored key share a tuning, and with one exact call, a check."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitcache.cache.storage.format import make_key
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.array_view import ArrayView
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.views import values_in
from jitcache.runtime.launch.arrays import read_array
from jitcache.runtime.launch.fields import check_depth

#: Addresses that are multiples of this count as equally well aligned.
ALIGNED = 16
#: The most bytes that a kernel's parameters can have.
_MOST_BY_VALUE = 32764


def _rounded(value: Any) -> int:
    """An integer, rounded away from zero to a power of two."""
    number = int(value)
    return number and (1 if number > 0 else -1) << (abs(number) - 1).bit_length()


def _parts_of(value: Any, depth: int) -> Sequence[Any]:
    if parts := values_in(value):
        check_depth(depth)
    return [value[name] for name in sorted(value, key=str)] if isinstance(value, dict) else parts


def _view_of(value: Any) -> ArrayView | None:
    try:
        return read_array(value)
    except ArgumentMismatch:  # Checking the call will explain it.
        return None


def _describe(value: Any, size: Callable[[Any], object] | None, depth: int = 0) -> str:
    if isinstance(value, (bool, np.bool_)) or value is None:
        return str(value) if size else ""
    if isinstance(value, (int, np.integer)):
        return str(size(value)) if size else ""
    if isinstance(value, (float, complex, np.generic)):
        return "real" if isinstance(value, float) else type(value).__name__
    if parts := _parts_of(value, depth):
        return f"({', '.join(_describe(part, size, depth + 1) for part in parts)})"
    if (view := _view_of(value)) is None:
        return type(value).__name__
    shape = (view.nbytes or 0,) if view.shape is None else view.shape
    return (view.element or "bytes") + (f"[{', '.join(str(size(extent)) for extent in shape)}]" if size else "")


def _leaves(values: Sequence[Any], depth: int = 0) -> Iterator[Any]:
    for value in values:
        parts = _parts_of(value, depth)
        yield from _leaves(parts, depth + 1) if parts else [value]


def exact_sizes(args: Sequence[Any]) -> str:
    """A digest of the dtypes, the shapes and the integers of a call."""
    return make_key(_describe(value, int) for value in args)


def integers_in(value: Any) -> object:
    """The integers in what may be passed by value: NumPy's scalars and small arrays, ctypes data, and bytes."""
    if isinstance(value, np.ndarray) and value.ndim and not (value.flags.owndata and value.nbytes <= _MOST_BY_VALUE):
        return None
    if isinstance(value, (np.generic, np.ndarray)):
        return _without_floats(np.asarray(value))
    return bytes(value) if isinstance(value, (bytes, bytearray)) or hasattr(value, "_b_base_") else None


def _without_floats(data: Any) -> object:
    if data.dtype.names:
        return tuple(_without_floats(data[name]) for name in data.dtype.names)
    return data.tobytes() if data.dtype.kind in "biu" else None


def describe_exactly(value: Any) -> str:
    """What a config's result may depend on in a value that holds no others, apart from floats and an array's data."""
    if isinstance(value, (int, np.integer, np.bool_)):
        return hex(int(value))
    if (view := _view_of(value)) is None:
        return str(integers_in(value))
    layout = (view.element, view.nbytes, tuple(view.shape or ()), tuple(view.strides or ()))
    return str((*layout, math.gcd(view.pointer, ALIGNED), integers_in(value)))


def exact_call(args: Sequence[Any]) -> str:
    """A digest of the dtypes, the shapes, the strides, the alignments and the integers of a call."""
    return make_key(map(describe_exactly, _leaves(args)))


def integer_scalars(args: Sequence[Any]) -> list[int]:
    """The positions of the integer arrays with no axes whose values `exact_call` does not read."""
    views = ((at, _view_of(value)) for at, value in enumerate(args) if not isinstance(value, np.ndarray))
    return [at for at, view in views if view and view.shape == () and re.match("u?int|bool", view.element or "")]


def alignments(args: Sequence[Any], rows: bool = True) -> list[int]:
    """For each array of a call, the power of two up to `ALIGNED` that divides its address, and that of its `rows`."""
    found = []
    for view in filter(None, map(_view_of, _leaves(args))):
        axes = zip(view.shape or (), view.byte_strides(), strict=False) if rows else ()
        steps = (stride for extent, stride in axes if extent > 1 and stride != view.itemsize)
        found.append(math.gcd(ALIGNED, view.pointer, *steps))
    return found


def as_text(value: Any) -> str:
    """A value as text that is the same in every process."""

    def plain(other: Any) -> Any:
        if isinstance(other, np.generic):
            return other.item()
        if " at 0x" in str(other) or isinstance(other, (set, frozenset)):
            raise ArgumentError(f"a tuning is stored by numbers, text, dtypes and tuples of those, not by {other!r}")
        return str(other).removeprefix("torch.")

    return json.dumps(value, default=plain, sort_keys=True)


def stored_key(args: Sequence[Any], key: Callable[..., Any] | None) -> str:
    """The key of a call, in words that are the same for any library. With the user's `key`, dtypes still count."""
    if key is None:
        return ", ".join(_describe(value, _rounded) for value in args)
    return ", ".join([*filter(None, (_describe(value, None) for value in args)), as_text(key(*args))])
