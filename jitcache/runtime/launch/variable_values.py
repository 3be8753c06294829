"""Converts a value for a device variable, by the rules of an argument."""

from __future__ import annotations

import contextlib
import ctypes
import math
from typing import Any

import numpy as np

from jitcache.core.cxx.parameter import Field, Param, dtype_of
from jitcache.core.cxx.type_names import numbers_in
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.cuda.context import current_ordinal
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.launch.arguments import Arguments, explain
from jitcache.runtime.launch.arrays import is_handler, read_array
from jitcache.runtime.launch.rules import ParamRule, has_pointer, rule_for_variable
from jitcache.runtime.launch.values import encode
from jitcache.runtime.memory.copies import memcpy_dtoh


class VariableType:
    """How the values of the variable `name` convert. With no `field`, only its `size` in bytes is known."""

    def __init__(self, name: str, field: Field | None, size: int) -> None:
        self.name, self._field = name, field or Field(Param(None, f"{size} bytes", size, "struct"), 0)
        self._rule = self._item = rule_for_variable(self._field)
        while self._item.conversion == "list" and self._item.members:
            self._item = self._item.members[0].rule
        dtype = dtype_of(self._field.param)
        #: Those of the array that reading it gives.
        self.dtype: np.dtype[Any] = np.dtype(np.uint8) if dtype is None else dtype
        self.shape: tuple[int, ...] = (size,) if dtype is None else self._field.shape
        self._is_numbers = dtype is not None and self._item.conversion in ("float", "integer")
        self._has_pointer = has_pointer([self._field.param])

    def convert(self, value: Any) -> tuple[bytes, list[Any] | None]:
        """A value's bytes. If those hold addresses, also the arrays that it has. Raises `ArgumentError`."""
        if self._is_numbers and (data := self._of_numbers(value)) is not None:
            return data, None
        converted = _Value(self.name, self._rule, value)
        try:
            if self._field.shape and not self._item.takes_array:
                value = _on_host(value)
            data = (self._of_numbers(value) if self._is_numbers else None) or converted._convert(self._rule, value)
        except ArgumentMismatch as mismatch:
            raise ArgumentError(converted._explain(mismatch)) from mismatch.__cause__
        if converted.handlers:
            raise ArgumentError(f"the variable {self.name} cannot hold In(), Out() or InOut(). Give it a device array.")
        has_addresses = converted.infos or (self._has_pointer and converted.has_raw_address)
        return data, [info.array for info in converted.infos] if has_addresses else None

    def _of_numbers(self, value: Any) -> bytes | None:
        """The bytes of plain numbers, or None unless they convert without error. This spares a loop in Python."""
        item, cls = self._item, type(value)
        if cls in (int, float) and not self.shape:
            with contextlib.suppress(ArgumentMismatch):
                return encode(item, value)
        if cls is list and set(map(type, value)) == {float}:
            value = np.array(value)
        if type(value) is not np.ndarray or not value.size or value.dtype.kind not in "biuf":
            return None
        if value.shape != self.shape and (not self.shape or value.shape != (math.prod(self.shape),)):
            return None
        if value.dtype != self.dtype:
            if item.conversion == "float":
                with np.errstate(over="ignore"):
                    value = value.astype(np.float64, copy=False).astype(self.dtype)
            elif value.dtype.kind != "f" and item.minimum <= int(value.min()) <= int(value.max()) <= item.maximum:
                value = value.astype(self.dtype)
            else:
                return None
        data: bytes = value.tobytes()
        return data


def array_of(element: str | None, size: int) -> Field | None:
    """The type of a variable of `size` bytes, of which an earlier release recorded only the type of its numbers."""
    if (numbers := numbers_in(element or "?")) is None:
        return None
    scalar = numbers.scalar
    return Field(Param(None, scalar.name, scalar.size, scalar.kind), 0, (size // scalar.size,) * (size > scalar.size))


class _Value(Arguments):
    """Converts one value for a variable, and words its errors."""

    def __init__(self, name: str, rule: ParamRule, value: Any) -> None:
        super().__init__(Kernel(name, name, ()), (), current_ordinal() if has_gpu() else 0, check=True)
        self._rule, self._value = rule, value

    def _explain(self, mismatch: ArgumentMismatch) -> str:
        rule, value = (self._path[-1][1].rule, self._path[-1][2]) if self._path else (self._rule, self._value)
        way = "".join(label for label, _, _ in self._path)
        subject = f"the variable {self._kernel.name}{way} ({rule.param._replace(name=None)})"
        return explain(subject, mismatch, value)


def _on_host(value: Any) -> Any:
    """Another library's array as a NumPy array. Any other value is returned as it is."""
    info = None if isinstance(value, np.ndarray) or is_handler(value) else read_array(value)
    if info is None or info.shape is None or info.element is None:
        return value
    if info.value_problem:
        raise ArgumentMismatch("an array whose memory holds its values", f"This one {info.value_problem}")
    if not info.is_contiguous():
        raise ArgumentMismatch("a contiguous array")
    try:
        if info.struct_dtype is None and info.element not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  This adds bfloat16 and the 8-bit floats to NumPy.
        array = np.zeros(math.prod(info.shape), info.struct_dtype or info.element)
    except (ImportError, TypeError):
        raise ArgumentMismatch("an array of a dtype that NumPy has", "Convert it, or install ml_dtypes") from None
    if info.is_abstract:
        return array.reshape(tuple(info.shape))
    if info.device is None and not hasattr(value, "__cuda_array_interface__"):
        ctypes.memmove(array.ctypes.data, info.pointer, array.nbytes)
    else:
        memcpy_dtoh(array, value)
    return np.ndarray(tuple(info.shape), array.dtype, array, strides=tuple(info.byte_strides()))
