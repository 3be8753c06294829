"""Converts what is passed by value: numbers, structs given as bytes, and structs given field by field."""

from __future__ import annotations

import ctypes
import keyword
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np

from jitcache.core.cxx.floats import pack_bfloat16, pack_float
from jitcache.core.cxx.parameter import MAX_FIELDS, MAX_NESTING
from jitcache.core.cxx.type_names import view_in
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.elements import element_name
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.interop.structs import dtype_of_ctype
from jitcache.runtime.launch.rules import Member, ParamRule

_CTYPES = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)
# The `struct` format of each IEEE type, by its size.
_FLOAT_FORMATS = {2: "=e", 4: "=f", 8: "=d"}


def encode(rule: ParamRule, value: Any) -> bytes:
    """Convert a value to the bytes of a parameter that is not a pointer, or raise `ArgumentMismatch`."""
    conversion = rule.conversion
    if conversion in ("struct", "list"):
        return _struct(rule, value)
    if conversion == "unknown":
        return _unknown(rule, value)
    if type(value) not in (int, float):
        value = _unwrap(value)
    return _integer(rule, value) if conversion in ("integer", "bool") else _float(rule, value)


def _unwrap(value: Any) -> Any:
    """Take the scalar out of a 0-d array or a ctypes number. Any other value is returned as it is."""
    if isinstance(value, ctypes._SimpleCData):
        return value.value
    if isinstance(value, np.generic) or getattr(value, "shape", None) != ():
        return value
    if isinstance(value, np.ndarray):
        return value[()]
    return value.item() if hasattr(value, "item") else value


def _float(rule: ParamRule, value: Any) -> bytes:
    real = isinstance(value, (float, int, np.floating, np.integer, np.bool_)) and not isinstance(value, np.timedelta64)
    if not real and not (isinstance(value, np.generic) and "float" in value.dtype.name):  # ml_dtypes has such types.
        if rule.param.kind == "struct" and len(data := raw_bytes(value) or b"") == rule.size:  # A float's wrapper.
            return data
        raise ArgumentMismatch("a real number")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    if rule.conversion == "bfloat16":
        return pack_bfloat16(number)
    if rule.size not in _FLOAT_FORMATS:
        raise ArgumentMismatch("a type that the device has", "Declare the parameter as a double")
    return pack_float(_FLOAT_FORMATS[rule.size], number)


def _integer(rule: ParamRule, value: Any) -> bytes:
    if type(value) is int:
        number = value
    elif isinstance(value, np.timedelta64):  # NumPy counts it among the integers.
        raise ArgumentMismatch("an integer")
    elif isinstance(value, np.integer) and value.itemsize == rule.size and rule.conversion != "bool":
        return value.tobytes()
    elif isinstance(value, (int, np.integer, np.bool_)) or _is_handle(value):
        number = int(value)
    elif _is_memory(value):
        raise ArgumentMismatch("an integer", "If the kernel expects an address, convert it with int()")
    elif hasattr(value, "__index__") and not hasattr(value, "shape"):
        number = operator.index(value)
    else:
        fix = "Convert it with int()" if isinstance(value, (float, np.floating)) else ""
        raise ArgumentMismatch("a bool" if rule.conversion == "bool" else "an integer", fix)
    if not rule.minimum <= number <= rule.maximum:
        raise ArgumentMismatch(f"an integer from {rule.minimum} to {rule.maximum}" if rule.size else str(rule.minimum))
    return number.to_bytes(rule.size, "little", signed=number < 0) if rule.size else b""


def _is_memory(value: object) -> bool:
    """Whether this is an allocation, whose `__index__` is its address."""
    kind: type = type(value)
    return array_kind(kind) in ("allocation", "cupy memory") or hasattr(kind, "get_device_pointer")


def _is_handle(value: object) -> bool:
    """Whether this is one of cuda.bindings' wrapped integers, such as a `CUtexObject`."""
    return hasattr(value, "getPtr") and hasattr(value, "__int__")


def raw_bytes(value: Any) -> bytes | None:
    """The bytes of a value that defines its own memory layout, such as a NumPy or ctypes value. Otherwise None."""
    if isinstance(value, (np.generic, np.ndarray)):
        return None if value.dtype.hasobject or not value.dtype.isnative else value.tobytes("C")
    if isinstance(value, (bytes, bytearray, memoryview, *_CTYPES)):
        return bytes(value)
    return None


def _struct(rule: ParamRule, value: Any) -> bytes:
    elements = rule.elements
    if isinstance(value, np.ndarray) and value.shape == () and value.dtype.kind == "c":
        value = value[()]
    if elements and isinstance(value, (complex, np.complexfloating)) and f"complex{8 * rule.size}" in elements.accepted:
        code = _FLOAT_FORMATS[rule.size // 2]
        return pack_float(code, float(value.real)) + pack_float(code, float(value.imag))
    is_plain_number = isinstance(value, ctypes._SimpleCData)
    if isinstance(value, (np.generic, np.ndarray)) and value.dtype.kind != "S" and not _is_untyped(value.dtype):
        if elements and element_name(value.dtype) not in elements.accepted:
            needs = f"{rule.size} bytes of {elements.wanted} elements"
            raise ArgumentMismatch(needs, "Convert the value, or pass its bytes")
        fills_vector = elements is not None and value.nbytes == rule.size  # As one float32 fills a `float1`.
        is_plain_number = value.shape == () and value.dtype.kind in "biufmM" and not fills_vector
    if is_plain_number:
        raise ArgumentMismatch(_forms_of(rule), "A plain number is not a struct")
    data = raw_bytes(value)
    if data is None or len(data) != rule.size:
        raise ArgumentMismatch(
            _forms_of(rule),
            "" if data is None else f"That is {len(data)} bytes. A NumPy dtype is padded as in C only with align=True",
        )
    if isinstance(value, (np.generic, np.ndarray, *_CTYPES)):
        check_layout(rule, dtype_of_ctype(type(value)) if isinstance(value, _CTYPES) else value.dtype)
    return data


def _forms_of(rule: ParamRule) -> str:
    """The forms in which a struct or a list can be given, worded to follow "needs"."""
    as_bytes = f"{rule.size} bytes, as a NumPy array or value, a ctypes structure or bytes"
    if view_in(rule.param.type):
        return f"{as_bytes}, since this compiler gives the view a layout that is not known"
    if rule.members is None:
        return as_bytes
    return f"{as_bytes}, or {'a list' if rule.conversion == 'list' else 'its fields in a dict, a tuple or a dataclass'}"


def check_layout(rule: ParamRule, dtype: np.dtype[Any]) -> None:
    """Raise `ArgumentMismatch` unless data of this dtype, which has a struct's size, has its offsets and types too."""
    if rule.matcher and not rule.view and (mismatch := rule.matcher.mismatch(dtype)):
        path, problem = mismatch
        fix = f"{rule.param.name or 'It'}{path} {problem}. Pass the fields by name, or use the parameter's .dtype"
        raise ArgumentMismatch(f"the layout of {rule.param.type}", fix)


def _is_untyped(dtype: np.dtype[Any]) -> bool:
    return dtype.type is np.void and not dtype.names


def _unknown(rule: ParamRule, value: Any) -> bytes:
    data = raw_bytes(value)
    if data is not None and len(data) == rule.size:
        return data
    needs = f"a NumPy scalar or bytes of size {rule.size}"
    if rule.takes_array:
        needs += ", or an array"
    fix = "Its C++ type is not known, so the value must say what it is"
    if rule.size in _FLOAT_FORMATS:
        fix += f", as in np.int{8 * rule.size}(n) or np.float{8 * rule.size}(x)"
    raise ArgumentMismatch(needs, fix)


def check_depth(depth: int) -> None:
    """Refuse an argument that is nested deeper than any struct can be, with a list between each two levels."""
    if depth > 2 * MAX_NESTING:
        raise ArgumentError(f"an argument contains itself, or has more than {MAX_NESTING} levels of structs")


def attributes_of(cls: type) -> Sequence[str] | None:
    """The fields of a named tuple or a dataclass. None for any other class."""
    if hasattr(cls, "__dataclass_fields__"):
        import dataclasses

        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def has_members(rule: ParamRule, value: object) -> bool:
    """Whether this value gives a struct's fields, or a list's items, one by one."""
    if not isinstance(value, np.ndarray):
        return isinstance(value, (Mapping, tuple, list)) or hasattr(type(value), "__dataclass_fields__")
    if rule.conversion != "list" or not rule.members or value.dtype.names or not value.ndim:
        return False
    if rule.param.kind == "struct" and value.nbytes == rule.size:  # A `std::array` takes such data as any struct does.
        return False
    item = rule.members[0].rule
    return value.ndim > 1 or (item.conversion not in ("struct", "list") and len(value) * item.size == rule.size)


def spelling_in(names: Collection[Any], field: str) -> str:
    """The name under which `names` has a field. One that is a Python keyword, such as `in`, may end in `_`."""
    return field + "_" if field not in names and keyword.iskeyword(field) and field + "_" in names else field


def match_names(members: Sequence[Member], names: Collection[Any]) -> list[str]:
    """For each member, its spelling in `names`. Raises `ArgumentMismatch` unless the two are the same set."""
    given = dict.fromkeys(names)
    matched = [spelling_in(given, member.name) for member in members]
    missing = [name for name in matched if name not in given]
    unknown = list(filterfalse(set(matched).__contains__, given))
    if missing or unknown:
        problems = {"Missing": missing, "Unknown": list(map(repr, unknown))}
        fix = ". ".join(f"{label}: {', '.join(listed)}" for label, listed in problems.items() if listed)
        raise ArgumentMismatch(_needs(members), fix)
    return matched


def _needs(members: Sequence[Member]) -> str:
    return f"the fields {', '.join(member.name for member in members)}" if members else "no fields"


def _flattened(value: Any, depth: int = 0) -> list[Any] | None:
    """The items of nested tuples and lists, or None if one of them gives fields by name."""
    if not isinstance(value, (tuple, list)):
        return None if isinstance(value, Mapping) or attributes_of(type(value)) else [value]
    check_depth(depth)
    parts = [_flattened(item, depth + 1) for item in value]
    return None if None in parts else [item for part in parts for item in part or ()]


def pair_up(rule: ParamRule, value: Any) -> list[tuple[str, Member, Any]]:
    """Match a value's parts with the members of a struct or a list. Returns (label for errors, member, part) each."""
    members, attributes = rule.members, attributes_of(type(value))
    if members is None:
        fix = (
            "Its fields are not known. It has a union, bit fields or a layout in doubt, or is past the limit of "
            f"{MAX_NESTING} levels or {MAX_FIELDS} fields. Or else its binary was loaded "
            "without its source, or was cached by an earlier version and cannot be compiled again here"
        )
        raise ArgumentMismatch(f"{rule.size} bytes, as a NumPy array or value, a ctypes structure or bytes", fix)
    if rule.forms and isinstance(value, (tuple, list)) and (items := _flattened(value)) is not None:
        for form in rule.forms:
            if len(form.members or ()) == len(items):
                return [(f"[{at}]", member, items[at]) for at, member in enumerate(form.members or ())]
        count, *others = (len(form.members or ()) for form in rule.forms)
        items_are = "items, an array and then integers" if rule.param.type.startswith("cute::Tensor") else "integers"
        open_only = f", or only the {others[0]} that its type leaves open" if others else ""
        raise ArgumentMismatch(f"a tuple of {count} {items_are}{open_only}", f"This one has {len(items)}")
    if rule.conversion == "list":
        item = members[0]
        length, is_sequence = rule.size // item.rule.size, isinstance(value, (tuple, list, np.ndarray))
        if not is_sequence or len(value) != length:
            raise ArgumentMismatch(f"a list of {length} items", f"This one has {len(value)}" if is_sequence else "")
        rules = [member.rule for member in members] * (length // len(members))
        return [(f"[{at}]", Member("", at * item.rule.size, rules[at]), each) for at, each in enumerate(value)]
    if attributes is not None:
        values = [getattr(value, name) for name in match_names(members, attributes)]
    elif isinstance(value, Mapping):
        values = [value[name] for name in match_names(members, value)]
    elif len(values := value) != len(members):
        missing = ", ".join(member.name for member in members[len(values) :])
        raise ArgumentMismatch(_needs(members), f"Missing: {missing}" if missing else f"This has {len(values)} items")
    return [("." + member.name, member, each) for member, each in zip(members, values, strict=True)]
