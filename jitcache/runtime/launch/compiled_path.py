"""The Python half of the compiled launch path.

It gives the C extension the driver's functions, tells it how to read each Python type, and packs a kernel's rules into
a plan, which is the array of C structs that it works from.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jitcache.core.config import DECLARED
from jitcache.core.cxx.parameter import Param, dtype_name
from jitcache.core.cxx.template import Aspect, DeductionSite
from jitcache.core.cxx.types import CONTAINERS, POINTER_SIZE
from jitcache.core.kernel import Kernel, Writes
from jitcache.errors import Error
from jitcache.runtime import _fast
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.capture import captures
from jitcache.runtime.cuda.library_streams import stream_source
from jitcache.runtime.cuda.stream_state import FOREIGN, UNKNOWN, busy, busy_with_unknown, marks, order_work
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.classes import handle_reader
from jitcache.runtime.interop.elements import element_name, struct_dtype_of
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.interop.strided import Strided
from jitcache.runtime.interop.structs import dtype_of_ctype
from jitcache.runtime.interop.tensors import find_negation_bit, find_storage, find_tracer_test, version_bumper
from jitcache.runtime.launch import arrays, values
from jitcache.runtime.launch.binding import Sources, default_of, is_empty
from jitcache.runtime.launch.keywords import own_keywords
from jitcache.runtime.launch.rules import Member, ParamRule, rules_for
from jitcache.runtime.launch.shortcut import CheckedArray
from jitcache.runtime.launch.tensor_map import TensorMap
from jitcache.runtime.launch.values import attributes_of
from jitcache.runtime.memory.allocation import allocations

_NUMPY_NUMBERS = {
    **{np.dtype(char).type: _fast.READ_SIGNED for char in "bhilq"},
    **{np.dtype(char).type: _fast.READ_UNSIGNED for char in "BHILQ"},
    **{np.dtype(char).type: _fast.READ_FLOAT for char in "fd"},
}
# For each library, the attribute of its streams that holds the handle.
_STREAM_FIELDS = {"jitcache": "_handle", "pycuda": "handle", "torch": "cuda_stream", "cupy": "ptr"}

#: C sees a set of element types as a 64-bit mask. Each known type has a bit, and all others share the last one.
ELEMENT_BITS = {name: bit for bit, name in enumerate(dlpack.TYPES)}
_INT64_MAX = 2**63 - 1
_MAX_CACHED_FITS = 64
#: How many shapes of call a kernel or a template remembers. Calls of any other go to Python.
_MAX_SHAPES = 32
# The layout of the struct `ParamRule` in csrc/types.h.
_PACKED_RULE = struct.Struct("=QqqQQIIIIIBBBBBBBBBB2x")
_ASPECTS: dict[Aspect, int] = {
    "element": _fast.ASPECT_ELEMENT,
    "real": _fast.ASPECT_ELEMENT,
    "value": _fast.ASPECT_VALUE,
    "extent": _fast.ASPECT_EXTENT,
    "length": _fast.ASPECT_LENGTH,
    "rank": _fast.ASPECT_RANK,
    "extents": _fast.ASPECT_RANK,
    "layout": _fast.ASPECT_LAYOUT,
}


@functools.cache
def enable() -> None:
    """Set up the compiled path, once. If the driver lacks a function that it needs, it stays disabled."""
    # DLPack does not say whether a complex tensor is lazily conjugated, so those go to Python.
    tensor_bits = {dlpack.TYPES[name]: bit for name, bit in ELEMENT_BITS.items() if "complex" not in name}
    variable = DECLARED["check"].variables[0].encode()
    streams = (marks, busy, busy_with_unknown, captures, FOREIGN, UNKNOWN, order_work)
    state = (allocations, api.recent_kernels, streams)
    _fast.enable(_reader_for, _element_bit, tensor_bits, stream_source, *state, Error, variable)


def _element_bit(dtype: Any) -> int:
    bit = ELEMENT_BITS.get(element_name(dtype), _fast.OTHER_ELEMENT)
    return bit if struct_dtype_of(dtype) is None else bit + _fast.RECORD


@functools.lru_cache(maxsize=256)
def _reader_for(cls: Any) -> tuple[int, object] | None:
    """Tell the compiled path how to read values of exactly this class, or return None to leave them to Python.

    The answer is a `READ_*` constant and its detail, both described in csrc/types.h. Users' subclasses of arrays are
    left to Python.
    """
    if cls in _NUMPY_NUMBERS:
        return _NUMPY_NUMBERS[cls], np.dtype(cls).itemsize
    if cls in (np.ndarray, np.void, np.complex64, np.complex128):
        return _fast.READ_NUMPY_STRUCT, cls is np.ndarray
    if cls is bytes:
        return _fast.READ_BYTES, None
    if issubclass(cls, ctypes.Structure):
        return _fast.READ_BYTES, ctypes.Structure
    if cls is Strided or cls is TensorMap:
        return _fast.READ_STRIDED if cls is Strided else _fast.READ_TENSOR_MAP, None
    if cls is CheckedArray:
        return _fast.READ_CHECKED, None
    if attributes_of(cls) is not None:
        return _fast.READ_ATTRIBUTES, None
    if read := handle_reader(cls):
        return _fast.READ_HANDLE, read
    library, name, group = cls.__module__.partition(".")[0], cls.__name__, array_kind(cls)
    if library == group == "torch" and name in ("Tensor", "Parameter"):
        exchange = getattr(cls, "__dlpack_c_exchange_api__", None)
        if type(exchange).__name__ != "PyCapsule":
            return None
        return _fast.READ_TENSOR, (exchange, version_bumper(), find_tracer_test(), find_storage(), *find_negation_bit())
    if library == group == "cupy":
        return _fast.READ_CUPY, None
    if library in ("jitcache", "pycuda") and group == "gpuarray":
        return _fast.READ_GPUARRAY, library == "jitcache"
    if library in ("jitcache", "pycuda") and name in ("DeviceAllocation", "PooledDeviceAllocation", "ResultAllocation"):
        return _fast.READ_ALLOCATION, library == "jitcache"
    if library in _STREAM_FIELDS and name in ("Stream", "ExternalStream"):
        return _fast.READ_STREAM, sys.intern(_STREAM_FIELDS[library])
    return None


class Plan(NamedTuple):
    """A kernel's rules as the compiled path reads them."""

    #: An array of C structs: the parameters' rules, and then those of their members.
    rules: bytes
    parameters: int
    #: The Python objects that the structs point to.
    objects: list[object]
    #: What `add_shape` has made. The list only grows.
    shapes: list[tuple[Any, ...]]
    bounds: _fast.Bounds | None = None


class _FitCache(dict[Any, Any]):
    """Remembers whether each dtype or class fits one rule. The C extension looks them up, and Python decides once.

    The value is a bool. For a named tuple or a dataclass that fits, it is the names of the attributes to read.
    """

    def __init__(self, rule: ParamRule) -> None:
        self._rule = rule

    def __missing__(self, key: Any) -> Any:
        if len(self) >= _MAX_CACHED_FITS:
            self.clear()
        try:
            answer = self[key] = self._decide(key)
        except ArgumentMismatch:
            answer = self[key] = False
        return answer

    def _decide(self, key: Any) -> bool | tuple[str, ...]:
        rule = self._rule
        if key is TensorMap:
            return rule.takes_tensor_map
        if isinstance(key, type) and issubclass(key, ctypes.Structure):
            values.check_layout(rule, dtype_of_ctype(key))
        elif isinstance(key, type):
            names = values.attributes_of(key)
            return rule.members is not None and tuple(values.match_names(rule.members, names or ()))
        elif rule.takes_array:
            arrays.check_struct_dtype(rule, key)
            return rule.conversion != "unknown"  # A parameter of unknown type may take the array by value.
        elif rule.conversion == "list" and rule.members and not key.names:  # Python converts any other item by item.
            item = rule.members[0].rule
            return item.conversion != "list" and not item.takes_array and element_name(key) == dtype_name(item.param)
        else:
            values.encode(rule, np.zeros(rule.size // (key.itemsize or 1), key))
        return True


def _members(rule: ParamRule) -> Iterator[Member]:
    """The rules that follow a rule in the plan. csrc/types.h describes those of a view."""
    yield from rule.members or ()
    yield from (Member("", 0, form) for form in rule.forms)
    if view := rule.view:
        index = ParamRule(rule.param, "integer", view.index_type.size, 0, arrays.largest_index(view))
        offset = POINTER_SIZE
        for extent in view.extents:
            own = index if extent is None else replace(index, size=0, minimum=extent, maximum=extent)
            yield Member("", offset, own)
            offset += own.size
        yield Member("", offset, index)


def _count(rule: ParamRule) -> int:
    """The number of a view's extents, of a list's items or of a struct's fields."""
    if rule.view:
        return len(rule.view.extents)
    if rule.param.kind == "sequence":  # It is 0 for any number.
        return sum(rule.param.items[0].shape) if rule.param.items[0].shape != (0,) else 1 << 31
    members = rule.members or ()
    return rule.size // members[0].rule.size if rule.conversion == "list" else len(members)


def _pack(member: Member, distance: int, objects: list[object]) -> bytes:
    """One `ParamRule` struct. Its members start `distance` rules further on. `objects` gets what it points to."""
    rule, name = member.rule, sys.intern(member.name)
    fits = _FitCache(rule)
    objects += (name, fits)
    elements = sum(rule.takes_element(name) << bit for name, bit in (*ELEMENT_BITS.items(), ("", _fast.OTHER_ELEMENT)))
    limits = (min(limit, _INT64_MAX) for limit in (rule.minimum, rule.maximum))  # C leaves larger ints to Python.
    numbers = (rule.size, member.offset, rule.element_size, distance, _count(rule))
    conversion = getattr(
        _fast, f"CONVERT_{(rule.param.kind if rule.param.kind in CONTAINERS else rule.conversion).upper()}"
    )
    order = getattr(_fast, f"ORDER_{rule.view.order.upper()}") if rule.view else 0
    flags = (conversion, rule.alignment, rule.takes_array, rule.may_hold_address, order, rule.may_write)
    is_repeated = rule.conversion == "list" and len(rule.members or ()) == 1
    more = (rule.is_stored or rule.is_indirect, rule.escapes, is_repeated, len(rule.forms))
    return _PACKED_RULE.pack(elements, *limits, id(name), id(fits), *numbers, *flags, *more)


@functools.lru_cache(maxsize=1024)
def plan_for(params: tuple[Param, ...], writes: Writes | None = None, defaults: object = ()) -> Plan | None:
    """Make a kernel's plan, or return None if only Python can launch it. Its shapes will hold the `defaults`."""
    rules = rules_for(params, writes)
    if len(rules) > _fast.MAX_PARAMS or sum(rule.size for rule in rules) > _fast.MAX_BYTES:
        return None
    queue, packed = [Member("", 0, rule) for rule in rules], []
    objects: list[object] = []
    for position, member in enumerate(queue):  # The queue grows.
        rule = member.rule
        if rule.size > 8 and rule.conversion in ("integer", "float"):  # Such as `__int128`.
            return None
        packed.append(_pack(member, len(queue) - position if rule.view or rule.members is not None else 0, objects))
        queue += _members(rule)
    return Plan(b"".join(packed), len(rules), objects, [])


def _has_room(shapes: Sequence[tuple[Any, ...]], count: int, keywords: tuple[str, ...]) -> bool:
    return len(shapes) < _MAX_SHAPES and all(each[:2] != (count, keywords) for each in shapes)


def add_shape(kernel: Kernel, count: int, keywords: tuple[str, ...], sources: Sources) -> None:
    """Add to a kernel's plan how calls of one shape fill its parameters. csrc/shapes.h describes the table."""
    plan = plan_for(kernel.params, kernel.writes, kernel.defaults)
    pairs = list(zip(kernel.params, sources, strict=True))
    # Whether an empty parameter takes a positional argument depends on its value, and not only on the shape.
    takes_empty = any(is_empty(param) and source is not None and source < count for param, source in pairs)
    if plan is None or takes_empty or not _has_room(plan.shapes, count, keywords):
        return
    numbers, defaults = [], b""
    for position, source in enumerate(sources):
        default = default_of(kernel, position) if source is None else None
        left_out = ~(4 * len(sources) + len(defaults)) if default else _fast.COMPUTED_DEFAULT
        numbers.append(left_out if source is None else source)
        defaults += default or b""
    table = struct.pack(f"={len(numbers)}i", *numbers) + defaults
    is_launch = bytes(keyword in own_keywords(kernel.result) for keyword in keywords)
    plan.shapes.append((count, tuple(map(sys.intern, keywords)), table, is_launch))


def add_dispatch(
    shapes: list[tuple[Any, ...]],
    count: int,
    keywords: tuple[str, ...],
    sources: Sources,
    sites: Iterable[DeductionSite],
    deciding: Iterable[tuple[int, object, int | None]],
    is_among_built: bool,
) -> None:
    """Add to a template's `_dispatch` where to look in calls of one shape, as csrc/templates.h reads that.

    `sites` are its open deduction sites, and `deciding` is what `instances.deciding_values` gives.
    """
    if _has_room(shapes, count, keywords):
        places: list[tuple[int, int, object, int]] = [(_ASPECTS[s.aspect], s.argument, s.path, s.axis) for s in sites]
        for position, path, number in deciding:
            places.append(
                (_fast.ASPECT_ELEMENT if number is None else _fast.ASPECT_EQUALS, position, path, number or 0)
            )
        given = (each for each in places if each[1] < len(sources) and sources[each[1]] is not None)
        packed = tuple(dict.fromkeys((aspect, sources[at], path, axis) for aspect, at, path, axis in given))
        shapes.append((count, tuple(map(sys.intern, keywords)), packed, {}, is_among_built))
