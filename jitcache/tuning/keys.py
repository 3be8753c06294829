"""The three keys that a tuned kernel derives from a call's arguments.

Calls with the same `stored_key` share a tuning, and calls with the same `exact_call` share a correctness check. A
summary is the quick, in-memory form of `exact_call`, which every call computes.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jitcache.cache.storage.format import make_key
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.classes import TRACED_CLASSES, find_by_class
from jitcache.runtime.interop.readers import ArrayWrapper, array_kind, values_in
from jitcache.runtime.launch.arrays import try_read_array
from jitcache.runtime.launch.values import check_depth
from jitcache.runtime.memory.allocation import DeviceAllocation

#: Addresses that are multiples of this count as equally well aligned.
ALIGNED = 16
#: The most bytes that a kernel's parameters can have.
_MOST_BY_VALUE = 32764

Summarizer = Callable[[Sequence[Any]], object]

_MOST_SIGNATURES = 256
#: For each kind of array, the source of its part of a summary. `{1}` masks the low bits of its address.
_ARRAYS = {
    "torch": "{0}.dtype, {0}.shape, {0}.is_contiguous() or {0}.stride(), {0}.data_ptr() & {1}",
    "cupy": "{0}.dtype, {0}.shape, {0}.strides, {0}.data.ptr & {1}",
    "gpuarray": "{0}.dtype, {0}.shape, {0}.strides, 0 if isinstance(at := {0}.gpudata, Whole) else int(at or 0) & {1}",
    "numpy": "{0}.dtype, {0}.shape, {0}.strides, {0}.ctypes.data & {1}, integers_in({0})",
    "jax": "{0}.dtype, {0}.shape",
}


def _rounded(value: Any) -> int:
    """An integer, rounded away from zero to a power of two."""
    number = int(value)
    return number and (1 if number > 0 else -1) << (abs(number) - 1).bit_length()


def _parts_of(value: Any, depth: int) -> Sequence[Any]:
    if parts := values_in(value):
        check_depth(depth)
    return [value[name] for name in sorted(value, key=str)] if isinstance(value, dict) else parts


def _describe(value: Any, size: Callable[[Any], object] | None, depth: int = 0) -> str:
    """A value's type in words. `size` converts each integer and extent. If it is None, those are left out."""
    if isinstance(value, (bool, np.bool_)) or value is None:
        return str(value) if size else ""
    if isinstance(value, (int, np.integer)):
        return str(size(value)) if size else ""
    if isinstance(value, (float, complex, np.generic)):
        return "real" if isinstance(value, float) else type(value).__name__
    if parts := _parts_of(value, depth):
        return f"({', '.join(_describe(part, size, depth + 1) for part in parts)})"
    if (info := try_read_array(value)) is None:
        return type(value).__name__
    shape = (info.nbytes or 0,) if info.shape is None else info.shape
    return (info.element or "bytes") + (f"[{', '.join(str(size(extent)) for extent in shape)}]" if size else "")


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
        return without_floats(np.asarray(value))
    return bytes(value) if isinstance(value, (bytes, bytearray)) or hasattr(value, "_b_base_") else None


def without_floats(data: Any) -> object:
    """The bytes of the integers in a NumPy array."""
    if data.dtype.names:
        return tuple(without_floats(data[name]) for name in data.dtype.names)
    return data.tobytes() if data.dtype.kind in "biu" else None


def describe_exactly(value: Any) -> str:
    """The part of `exact_call` for one value that is not a container. Floats and array data are left out."""
    if isinstance(value, (int, np.integer, np.bool_)):
        return hex(int(value))
    if (info := try_read_array(value)) is None:
        return str(integers_in(value))
    fields = (info.element, info.nbytes, tuple(info.shape or ()), tuple(info.strides or ()))
    return str((*fields, math.gcd(info.pointer, ALIGNED), integers_in(value)))


def exact_call(args: Sequence[Any]) -> str:
    """A digest of the dtypes, the shapes, the strides, the alignments and the integers of a call."""
    return make_key(map(describe_exactly, _leaves(args)))


def integer_scalars(args: Sequence[Any]) -> list[int]:
    """The positions of the integer arrays with no axes whose values `exact_call` does not read."""
    infos = ((at, try_read_array(value)) for at, value in enumerate(args) if not isinstance(value, np.ndarray))
    return [at for at, info in infos if info and info.shape == () and re.match("u?int|bool", info.element or "")]


def alignments(args: Sequence[Any], rows: bool = True) -> list[int]:
    """For each array of a call, the power of two up to `ALIGNED` that divides its address, and that of its `rows`."""
    found = []
    for info in filter(None, map(try_read_array, _leaves(args))):
        axes = zip(info.shape or (), info.byte_strides(), strict=False) if rows else ()
        steps = (stride for extent, stride in axes if extent > 1 and stride != info.itemsize)
        found.append(math.gcd(ALIGNED, info.pointer, *steps))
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


class TracedValue(Exception):
    """An argument is a placeholder of torch or JAX. The message says what to do."""


class Summaries:
    """Summarizes calls. Every call does this, so a function is generated for each list of argument classes.

    `key` is the user's function of a call's arguments, whose result is then part of a summary.
    """

    def __init__(self, key: Callable[..., Any] | None = None) -> None:
        self._key = key
        #: Summarizes the parts of a struct.
        self._inner = Summaries() if key else self
        self._by_classes: dict[tuple[type, ...], Summarizer] = {}
        #: The function for the classes of the latest call. It takes any other call too.
        self.of: Summarizer = self._of_new_classes

    def _of_new_classes(self, args: Sequence[Any]) -> object:
        self.of = summarize = self._summarizer(args)
        return summarize(args)

    def _summarizer(self, values: Sequence[Any]) -> Summarizer:
        classes = tuple(map(type, values))
        if (found := self._by_classes.get(classes)) is None:
            if len(self._by_classes) >= _MOST_SIGNATURES:
                self._by_classes.clear()
            found = self._by_classes[classes] = self._generate(classes)
        return found

    def _of_parts(self, value: Any) -> object:
        parts = values_in(value)
        return tuple(value) if isinstance(value, Mapping) else (), self._inner._summarizer(parts)(parts)

    def _generate(self, classes: Sequence[type]) -> Summarizer:
        names = [f"a{at}" for at in range(len(classes))]
        tests = " and ".join(["True", *(f"type({name}) is c{name}" for name in names)])
        items = "".join(f"{text}, " for text in map(_source_for, classes, names) if text)
        items += f"key({', '.join(names)})" if self._key else ""
        source = (
            "def summarize(args):\n"
            f"    if len(args) == {len(names)}:\n"
            f"        [{', '.join(names)}] = args\n"
            f"        if {tests}:\n"
            f"            return (mark, {items})\n"
            "    return other(args)\n"
        )
        scope: dict[str, Any] = {f"c{name}": cls for name, cls in zip(names, classes, strict=True)}
        scope |= {"mark": object(), "key": self._key, "other": self._of_new_classes, "of_parts": self._of_parts}
        scope |= {"Whole": DeviceAllocation, "describe": describe_exactly, "integers_in": integers_in}
        exec(source, scope)
        summarize: Summarizer = scope["summarize"]
        return summarize


def _source_for(cls: Any, name: str) -> str:
    """The source of the items that summarize the variable `name`, of the class `cls`."""
    kind = array_kind(cls)
    if kind in _ARRAYS:
        return _ARRAYS[kind].format(name, ALIGNED - 1)
    if issubclass(cls, (int, np.integer, np.bool_)):
        return name
    if issubclass(cls, (float, complex, np.inexact, type(None))):
        return ""
    if issubclass(cls, (dict, tuple, list, ArrayWrapper)) or hasattr(cls, "__dataclass_fields__"):
        return f"of_parts({name})"
    if kind == "traced":
        raise TracedValue(find_by_class(TRACED_CLASSES, cls))
    return f"describe({name})"
