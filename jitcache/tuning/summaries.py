"""The quick summary of a call. Calls with equal summaries have the same `keys.exact_call`, and so launch one config."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitcache.runtime.interop.classes import find_by_class
from jitcache.runtime.interop.traced import TRACED_CLASSES
from jitcache.runtime.interop.views import ArrayWrapper, array_kind, values_in
from jitcache.runtime.memory.allocation import DeviceAllocation
from jitcache.tuning import keys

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


class TracedValue(Exception):
    """A value is being traced. The message has advice."""


class Summaries:
    """Summarizes calls. Every call pays for that, so each list of argument classes gets a function with no loop.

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
        scope |= {"Whole": DeviceAllocation, "describe": keys.describe_exactly, "integers_in": keys.integers_in}
        exec(source, scope)
        summarize: Summarizer = scope["summarize"]
        return summarize


def _source_for(cls: Any, name: str) -> str:
    """The source of the items that summarize the variable `name`, of the class `cls`."""
    kind = array_kind(cls)
    if kind in _ARRAYS:
        return _ARRAYS[kind].format(name, keys.ALIGNED - 1)
    if issubclass(cls, (int, np.integer, np.bool_)):
        return name
    if issubclass(cls, (float, complex, np.inexact, type(None))):
        return ""
    if issubclass(cls, (dict, tuple, list, ArrayWrapper)) or hasattr(cls, "__dataclass_fields__"):
        return f"of_parts({name})"
    if kind == "traced":
        raise TracedValue(find_by_class(TRACED_CLASSES, cls))
    return f"describe({name})"
