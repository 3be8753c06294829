"""The key of a call's arguments. Calls with equal keys share a tuning."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitcache.cache.storage.format import make_key
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.classes import find_by_class
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.traced import TRACED_CLASSES
from jitcache.runtime.interop.views import ArrayWrapper, array_kind, values_in
from jitcache.runtime.launch.arrays import read_array
from jitcache.runtime.launch.fields import check_depth


@functools.lru_cache(maxsize=1024)  # Every call of a tuned kernel asks, and a hit runs no Python.
def _rounded(value: Any) -> int:
    """An integer, rounded away from zero to a power of two."""
    number = int(value)
    return number and (1 if number > 0 else -1) << (abs(number) - 1).bit_length()


def _describe(value: Any, size: Callable[[Any], object] | None, depth: int = 0) -> str:
    if isinstance(value, (bool, np.bool_)) or value is None:
        return str(value) if size else ""
    if isinstance(value, (int, np.integer)):
        return str(size(value)) if size else ""
    if isinstance(value, (float, complex, np.generic)):
        return "real" if isinstance(value, float) else type(value).__name__
    if parts := values_in(value):
        check_depth(depth)
        parts = [value[name] for name in sorted(value, key=str)] if isinstance(value, dict) else parts
        return f"({', '.join(_describe(part, size, depth + 1) for part in parts)})"
    try:
        view = read_array(value)
    except ArgumentMismatch:  # Checking the call will explain it.
        view = None
    if view is None:
        return type(value).__name__
    shape = (view.nbytes or 0,) if view.shape is None else view.shape
    return (view.element or "bytes") + (f"[{', '.join(str(size(extent)) for extent in shape)}]" if size else "")


def exact_sizes(args: Sequence[Any]) -> str:
    """A digest of the dtypes, the shapes and the integers of a call."""
    return make_key(_describe(value, int) for value in args)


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


def code_digest(function: Any) -> str:
    """A digest that changes when a function's own code is edited."""
    if hasattr(function, "__wrapped__"):
        return code_digest(function.__wrapped__)
    if isinstance(function, functools.partial):
        bound = (*function.args, *function.keywords.values())
        return make_key([code_digest(function.func), *(repr(v) for v in bound if isinstance(v, (int, float, str)))])
    code = getattr(function, "__code__", function)
    if not hasattr(code, "co_code"):
        return str(getattr(function, "__name__", type(function).__qualname__))
    constants = (
        code_digest(c) if hasattr(c, "co_code") else repr(c) for c in code.co_consts if not isinstance(c, frozenset)
    )
    return make_key([code.co_code, *code.co_names, *constants])


class TracedValue(Exception):
    """A value is being traced. The message has advice."""


class Summaries(dict[type, Callable[[Any], object]]):
    """For each class, a quick function whose results are equal only for values that have the same stored key.

    That spares most calls the work of `stored_key`. Without `sizes`, shapes and integers are left out.
    """

    def __init__(self, sizes: bool) -> None:
        self._sizes = sizes

    def _of_parts(self, value: Any) -> object:
        names = tuple(value) if isinstance(value, Mapping) else ()
        return type(value), names, *[self[type(part)](part) for part in values_in(value)]

    def __missing__(self, cls: Any) -> Callable[[Any], object]:
        summarize: Callable[[Any], object]
        kind = array_kind(cls)
        if kind in ("torch", "cupy", "gpuarray", "jax", "numpy"):
            summarize = operator.attrgetter("dtype", "shape") if self._sizes else operator.attrgetter("dtype")
        elif cls in (bool, np.bool_) and self._sizes:
            summarize = str
        elif issubclass(cls, (int, np.integer)) and self._sizes:
            summarize = _rounded
        elif issubclass(cls, (int, float, complex, bytes, np.generic, type(None))):
            summarize = type
        elif issubclass(cls, (dict, tuple, list, ArrayWrapper)) or hasattr(cls, "__dataclass_fields__"):
            summarize = self._of_parts
        elif kind == "traced":
            raise TracedValue(find_by_class(TRACED_CLASSES, cls))
        else:
            summarize = lambda value: _describe(value, _rounded if self._sizes else None)  # noqa: E731
        self[cls] = summarize
        return summarize
