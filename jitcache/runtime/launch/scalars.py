"""Values that are passed by value: the bytes for a number or a struct, by the parameter's type."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from typing import Any

import numpy as np

from jitcache.core.signature import Param
from jitcache.runtime.cuda.context import current
from jitcache.runtime.interop.elements import name_of, pointee
from jitcache.runtime.interop.views import family
from jitcache.runtime.memory.allocation import device_pointer

__all__ = ["Refusal", "address_in", "encode", "may_hold_address", "raw_bytes"]

_CTYPES = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)
_FLOAT_FORMATS = {2: "=e", 4: "=f", 8: "=d"}


class Refusal(Exception):
    """A value does not suit its parameter. The launch turns this into an error that names both."""

    def __init__(self, needs: str, fix: str = "") -> None:
        super().__init__(needs)
        self.needs = needs
        self.fix = fix


def encode(param: Param, value: Any) -> bytes:
    """The bytes that the kernel receives for any parameter but a pointer."""
    if param.kind == "struct":
        return _struct(param, value)
    if param.kind == "unknown":
        return _unknown(param, value)
    if type(value) not in (int, float):
        value = _unwrap(value)
    return _float(param, value) if param.kind == "float" else _integer(param, value)


def may_hold_address(param: Param, params: tuple[Param, ...]) -> bool:
    """Whether this by-value parameter, one of `params`, could hold a pointer.

    A 64-bit integer is taken for a size, unless the kernel has no pointer by which to reach memory.
    """
    if param.size < 8:
        return False
    if param.kind in ("signed", "unsigned"):
        return not any(other.kind == "pointer" for other in params)
    return param.kind == "unknown" or (param.kind == "struct" and not pointee(param.type))


def _unwrap(value: Any) -> Any:
    """The scalar in a 0-d array or a ctypes number."""
    if isinstance(value, ctypes._SimpleCData):
        return value.value
    if isinstance(value, np.generic) or getattr(value, "shape", None) != ():
        return value
    if isinstance(value, np.ndarray):
        return value[()]
    return value.item() if hasattr(value, "item") else value


def _float(param: Param, value: Any) -> bytes:
    real = isinstance(value, (float, int, np.floating, np.integer, np.bool_)) and not isinstance(value, np.timedelta64)
    if not real and not (isinstance(value, np.generic) and "float" in value.dtype.name):  # As from ml_dtypes.
        raise Refusal("a real number")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    if "bfloat16" in param.type:
        return _bfloat16(number)
    if param.size not in _FLOAT_FORMATS:
        raise Refusal("a type that the device has", "Declare the parameter as a double")
    return _pack_float(_FLOAT_FORMATS[param.size], number)


def _pack_float(layout: str, number: float) -> bytes:
    try:
        return struct.pack(layout, number)
    except OverflowError:
        return struct.pack(layout, math.copysign(math.inf, number))


def _bfloat16(number: float) -> bytes:
    """Round once, to the nearest value with eight significant bits. Going through float32 would round twice."""
    if abs(number) < 2.0**128:
        step = 2.0 ** max(math.frexp(number)[1] - 8, -133)
        number = math.copysign(round(number / step) * step, number)
    return _pack_float("<f", number)[2:]


def _integer(param: Param, value: Any) -> bytes:
    if type(value) is int:
        number = value
    elif isinstance(value, np.timedelta64):  # NumPy counts it among the integers.
        raise Refusal("an integer")
    elif isinstance(value, np.integer) and value.itemsize == param.size and param.kind != "bool":
        return value.tobytes()
    elif isinstance(value, (int, np.integer, np.bool_)) or _is_handle(value):
        number = int(value)
    elif _is_memory(value):
        raise Refusal("an integer", "If the kernel expects an address, convert it with int()")
    elif hasattr(value, "__index__") and not hasattr(value, "shape"):
        number = operator.index(value)
    else:
        floating = isinstance(value, (float, np.floating))
        raise Refusal("a bool" if param.kind == "bool" else "an integer", "Convert it with int()" * floating)
    bits = 1 if param.kind == "bool" else 8 * param.size
    low = -(1 << bits - 1) if param.kind == "signed" else 0
    if not low <= number < low + (1 << bits):
        raise Refusal(f"an integer from {low} to {low + (1 << bits) - 1}")
    return number.to_bytes(param.size, "little", signed=number < 0)


def _is_memory(value: object) -> bool:
    """Whether this is an allocation, whose `__index__` is its address."""
    kind: type = type(value)
    return family(kind) in ("allocation", "cupy memory") or hasattr(kind, "get_device_pointer")


def _is_handle(value: object) -> bool:
    """Whether this is one of cuda.bindings' wrapped integers, such as a `CUtexObject`."""
    return hasattr(value, "getPtr") and hasattr(value, "__int__")


def raw_bytes(value: Any) -> bytes | None:
    """The bytes of a value that has a layout of its own. None for any other."""
    if isinstance(value, (np.generic, np.ndarray)):
        return None if value.dtype.hasobject or not value.dtype.isnative else value.tobytes("C")
    if isinstance(value, (bytes, bytearray, memoryview, *_CTYPES)):
        return bytes(value)
    if type(value).__name__ in ("CUtensorMap", "CUtensorMap_st"):
        return ctypes.string_at(value.getPtr(), 128)
    return None


def _struct(param: Param, value: Any) -> bytes:
    rule = pointee(param.type)
    if isinstance(value, np.ndarray) and value.shape == () and value.dtype.kind == "c":
        value = value[()]
    if rule and isinstance(value, (complex, np.complexfloating)) and f"complex{8 * param.size}" in rule.accepted:
        layout = _FLOAT_FORMATS[param.size // 2]
        return _pack_float(layout, float(value.real)) + _pack_float(layout, float(value.imag))
    number = isinstance(value, ctypes._SimpleCData)
    if isinstance(value, (np.generic, np.ndarray)) and value.dtype.kind != "S" and not _is_untyped(value.dtype):
        number = value.shape == () and value.dtype.kind in "biufmM"
        if rule and name_of(value.dtype) not in rule.accepted:
            raise Refusal(f"{param.size} bytes of {rule.wanted} elements", "Convert the value, or pass its bytes")
        number = number and not (rule and value.nbytes == param.size)
    if number:
        raise Refusal(
            f"{param.size} bytes, as a NumPy array or structured value, a ctypes structure or bytes",
            "A plain number is not a struct",
        )
    data = raw_bytes(value)
    if data is None or len(data) != param.size:
        raise Refusal(
            f"{param.size} bytes, as a NumPy array or value, a ctypes structure or bytes",
            "" if data is None else f"That is {len(data)} bytes. A NumPy dtype is padded as in C only with align=True",
        )
    return data


def _is_untyped(dtype: np.dtype[Any]) -> bool:
    return dtype.type is np.void and not dtype.names


def _unknown(param: Param, value: Any) -> bytes:
    data = raw_bytes(value)
    if data is None or len(data) != param.size:
        example = f", as in np.int{8 * param.size}(n) or np.float{8 * param.size}(x)" * (param.size in (2, 4, 8))
        raise Refusal(
            f"a NumPy scalar or bytes of size {param.size}{', or an array' * (param.size == 8)}",
            f"Its C++ type is not known, so the value must say what it is{example}",
        )
    return data


def address_in(value: Any) -> int | None:
    """The address that a raw pointer holds. None if the value is not one."""
    if value is None:
        return 0
    if isinstance(value, np.ndarray) and value.shape == () and value.dtype in (np.intp, np.uintp):
        current()
        if device_pointer(value.ctypes.data) is not None:  # Pinned or managed: an array of one element.
            return None
        value = value[()]
    if isinstance(value, np.integer):
        return int(value) % (1 << 64) if value.dtype.kind in "iu" and value.itemsize == 8 else None
    if isinstance(value, int) and not isinstance(value, bool):
        if not 0 <= value < 1 << 64:
            raise Refusal("an address from 0 to 2**64 - 1")
        return value
    if isinstance(value, ctypes.c_void_p):
        return value.value or 0
    return int(value) if type(value).__name__ == "CUdeviceptr" else None
