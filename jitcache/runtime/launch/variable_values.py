"""Converts a value for a device variable, by the rules of an argument."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from jitcache.core.cxx.parameter import Field, Param, dtype_of
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError
from jitcache.runtime.cuda.context import current_ordinal_or_zero
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.launch.arguments import Arguments
from jitcache.runtime.launch.arrays import describe, is_handler, read_array
from jitcache.runtime.launch.rules import ParamRule, has_pointer, rule_for_variable
from jitcache.runtime.memory.copies import memcpy_dtoh


class VariableValue(Arguments):
    """A value that is assigned to the variable `name`. Its bytes are `data[0]`, and `infos` has the arrays in it.

    Raises:
        ArgumentError: It does not fit the variable's type.
    """

    #: Whether a pointer in it is an address that came with no array.
    has_raw_pointer = False

    def __init__(self, name: str, field: Field, value: Any) -> None:
        super().__init__(Kernel(name, name, ()), (), current_ordinal_or_zero(), check=True)
        self._rule, self._value = rule_for_variable(field), value
        try:
            if field.shape and not self._rule_of_item().takes_array:
                value = _on_host(value)
            data = _in_bulk(self._rule_of_item(), field, value)
            self.data.append(self._convert(self._rule, value) if data is None else data)
        except ArgumentMismatch as mismatch:
            raise ArgumentError(self._explain(mismatch)) from mismatch.__cause__
        self.has_raw_pointer = self.has_raw_address and has_pointer([field.param])
        if self.handlers:
            raise ArgumentError(f"the variable {name} cannot hold In(), Out() or InOut(). Give it a device array.")

    def _rule_of_item(self) -> ParamRule:
        rule = self._rule
        while rule.conversion == "list" and rule.members:
            rule = rule.members[0].rule
        return rule

    def _explain(self, mismatch: ArgumentMismatch) -> str:
        rule, value = (self._path[-1][1].rule, self._path[-1][2]) if self._path else (self._rule, self._value)
        way = "".join(label for label, _, _ in self._path)
        subject = f"the variable {self._kernel.name}{way} ({rule.param._replace(name=None)})"
        text = f"{subject} needs {mismatch.needs}, but it got {describe(value)}."
        return f"{text} {mismatch.fix.rstrip('.')}." if mismatch.fix else text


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
        array = np.empty(math.prod(info.shape), info.struct_dtype or info.element)
    except (ImportError, TypeError):
        raise ArgumentMismatch("an array of a dtype that NumPy has", "Convert it, or install ml_dtypes") from None
    if info.device is None and not hasattr(value, "__cuda_array_interface__"):
        ctypes.memmove(array.ctypes.data, info.pointer, array.nbytes)
    else:
        memcpy_dtoh(array, value)
    return np.ndarray(tuple(info.shape), array.dtype, array, strides=tuple(info.byte_strides()))


def _in_bulk(item: ParamRule, field: Field, value: Any) -> bytes | None:
    """The bytes of a NumPy array for an array of numbers, if they convert without error. It spares a loop in Python."""
    if not isinstance(value, np.ndarray) or not field.shape or value.dtype.kind not in "biuf":
        return None
    if value.shape not in (field.shape, (math.prod(field.shape),)) or not value.size:
        return None
    dtype = dtype_of(field.param) if item.conversion in ("float", "integer") else None
    if dtype is None:
        return None
    if item.conversion == "integer":
        if value.dtype.kind == "f" or not item.minimum <= int(value.min()) <= int(value.max()) <= item.maximum:
            return None
    elif value.dtype.kind != "f" or value.itemsize > 8:
        value = value.astype(np.float64)
    with np.errstate(over="ignore"):
        data: bytes = value.astype(dtype).tobytes()
    return data


def untyped(size: int) -> Field:
    """The type of a variable of which only the size is known."""
    return Field(Param(None, f"{size} bytes", size, "struct"), 0)
