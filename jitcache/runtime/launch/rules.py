"""The rule table: what each parameter of a kernel accepts. Both launch paths read it, and derive no rules."""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from jitcache.core.cxx.parameter import Field, Param
from jitcache.core.cxx.type_names import ViewType, cute_integers, numbers_in
from jitcache.core.cxx.types import CONTAINERS, INTEGERS, POINTER_SIZE, SCALAR_TYPES, WRAPPED_FLOATS
from jitcache.core.kernel import Writes
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.classes import TENSOR_MAP_BYTES
from jitcache.runtime.interop.elements import ElementRule, element_rule
from jitcache.runtime.interop.structs import StructMatcher

#: How a Python value becomes a parameter's bytes. "float" is for the IEEE formats, and "integer" covers enums too.
#: "view" is for a span or an mdspan, and "list" for an array that is a struct's field. "container" is for a host
#: function's text, sequence, optional or tuple, whose members are the rules of its items.
Conversion = Literal[
    "integer", "bool", "float", "bfloat16", "pointer", "view", "struct", "list", "unknown", "container"
]

#: No instruction needs more, and allocators promise little more.
_MAX_ALIGNMENT = 128
#: The room that the compiled path has for a container. Python takes a call with more.
_CONTAINER_BYTES = 256
_ONE_BYTE_TYPES = ("bool", *(name for name in dlpack.TYPES if name.startswith(("float8", "float4"))))
_CUTLASS_ARRAY = re.compile(r"cutlass::(?:Aligned)?Array<([\w:]+),.*>")
_STD_ARRAY = re.compile(r"(?:cuda::)?std::(?:__\w+::)?array<.*>")


class Member(NamedTuple):
    """A field of a struct, or an item of a list."""

    name: str
    offset: int
    rule: ParamRule


@dataclass(frozen=True, slots=True)
class ParamRule:
    """What one parameter accepts, or one field of a struct."""

    param: Param
    conversion: Conversion
    #: The bytes that the kernel receives.
    size: int
    #: The smallest and the largest Python int that fits an integer, a bool or a pointer. Otherwise the range is empty.
    minimum: int = 0
    maximum: int = -1
    #: Whether it takes an array, and receives the array's address.
    takes_array: bool = False
    #: The element types that fit: those of an array for a pointer or a view, and those of a NumPy value for a vector or
    #: a complex number. None if any data fits.
    elements: ElementRule | None = None
    #: An array's address must be a multiple of this.
    alignment: int = 1
    #: Whether it is a pointer or a view that is not `const`.
    is_writable: bool = False
    #: Whether the kernel's code stores through it, lets it escape, or stores through an address that it leads to. See
    #: `Writes`. Where the code is not known, everything escapes.
    is_stored: bool = False
    escapes: bool = True
    is_indirect: bool = False
    #: Whether the kernel may write an array that is passed for it. Only `rules_for` sets this.
    may_write: bool = False
    #: Whether a value that is not an array could hold an address. That affects the choice of the launch's stream.
    may_hold_address: bool = False
    #: The fields of a struct, if they are known. A list whose items have one rule has one member, which is
    #: repeated to fill its size.
    members: tuple[Member, ...] | None = None
    #: For a tuple of CuTe's, the rules of the flat tuples that it takes. An integer that its type fixes has size 0.
    forms: tuple[ParamRule, ...] = ()
    #: Checks NumPy or ctypes data against the struct that is passed by value, or that a pointer or a view refers to.
    matcher: StructMatcher | None = None
    view: ViewType | None = None
    #: The bytes in one element of a pointer or a view, or 0 if that is not known.
    element_size: int = 0
    #: A shortcut for the Python path: the class of number that `pack` converts. `pack` raises for one out of range.
    number_class: type | None = None
    pack: Callable[[Any], bytes] = bytes

    def takes_element(self, name: str) -> bool:
        """Whether an array whose dtype has this name fits. Structured dtypes are checked by `matcher`."""
        if self.elements:
            return name in self.elements.accepted
        # A pointer to an opaque struct takes any array. A view does not, since it must count its elements.
        return not self.matcher or self.matcher.consists_of(name) or (not self.view and self.matcher.is_opaque)

    @property
    def needs_writable(self) -> bool:
        """Whether a read-only array is refused: the kernel stores through it, or may and it is not `const`."""
        return self.is_stored or (self.escapes and self.is_writable)

    @property
    def takes_tensor_map(self) -> bool:
        """Whether this is a `CUtensorMap`, or could be the user's own declaration of one."""
        is_opaque = self.conversion in ("struct", "unknown") and not (self.matcher and self.matcher.has_floats)
        return is_opaque and self.size == TENSOR_MAP_BYTES


@functools.lru_cache(maxsize=1024)
def rules_for(params: tuple[Param, ...], writes: Writes | None = None) -> tuple[ParamRule, ...]:
    """The rule of each parameter in a kernel's signature."""
    kernel_has_pointer = has_pointer(params)
    rules = (_rule_for(param, kernel_has_pointer) for param in params)
    return tuple(_with_shortcut(_with_writes(rule, writes, at, 0)) for at, rule in enumerate(rules))


def rule_for_variable(field: Field) -> ParamRule:
    """The rule of a device variable. Any kernel may write through a pointer in it that is not `const`."""
    return _with_writes(_field_rule(field.param, field.shape, True), None, 0, 0)


def _with_writes(rule: ParamRule, writes: Writes | None, position: int, offset: int) -> ParamRule:
    """Add what the kernel does with a parameter, or with the field that is `offset` bytes into it."""
    end = offset + (POINTER_SIZE if rule.view else rule.size)
    is_stored, escapes, is_indirect = writes.overlap(position, offset, end) if writes else (False, True, False)
    members = rule.members
    if members and rule.conversion == "list" and writes and rule.may_hold_address and (is_stored or escapes):
        members = tuple(members[0]._replace(offset=at) for at in range(0, rule.size, members[0].rule.size))
    if members:
        members = tuple(m._replace(rule=_with_writes(m.rule, writes, position, offset + m.offset)) for m in members)
    # A pointer with no element type is one that only `prepare` declared, and its `const` means nothing.
    is_untyped = rule.conversion == "unknown" or (rule.conversion == "pointer" and rule.param.element is None)
    return replace(
        rule,
        members=members,
        forms=_flat_forms(rule, members),
        is_stored=is_stored,
        escapes=escapes,
        is_indirect=is_indirect,
        may_write=is_stored or (escapes and (rule.is_writable or is_untyped)),
        may_hold_address=rule.may_hold_address or (is_stored and not rule.takes_array and rule.size >= POINTER_SIZE),
    )


def _flat_forms(rule: ParamRule, members: tuple[Member, ...] | None) -> tuple[ParamRule, ...]:
    """A tuple of CuTe's takes all its integers, or only those that its type leaves open. A tensor's array leads."""
    if members is None or rule.conversion != "struct" or not (integers := cute_integers(rule.param.type)):
        return ()
    stored = sorted(_innermost(members, 0), key=lambda member: member.rule.conversion != "pointer")
    if len(stored) != integers.count(None) or not {each.rule.conversion for each in stored} <= {"integer", "pointer"}:
        return ()
    rest, fixed = iter(stored), Param(None, "fixed by the type", 0, "signed")
    every = [next(rest) if n is None else Member("", 0, ParamRule(fixed, "integer", 0, n, n)) for n in integers]
    return tuple(replace(rule, members=tuple(each)) for each in ([every, stored] if every != stored else [every]))


def _innermost(members: Iterable[Member], offset: int) -> Iterator[Member]:
    for member in members:
        if member.rule.conversion == "struct" and member.rule.members is not None:
            yield from _innermost(member.rule.members, offset + member.offset)
        else:
            yield member._replace(offset=offset + member.offset)


def _with_shortcut(rule: ParamRule) -> ParamRule:
    """Give the rule of a plain integer or float its `number_class` and `pack`."""
    for scalar in SCALAR_TYPES if rule.conversion in ("integer", "float") and not rule.may_hold_address else ():
        if scalar.format_chars and (scalar.kind, scalar.size) == (rule.param.kind, rule.size):
            pack = struct.Struct(scalar.format_chars[0]).pack
            return replace(rule, number_class=float if scalar.kind == "float" else int, pack=pack)
    return rule


def has_pointer(params: Iterable[Param]) -> bool:
    """Whether one of these parameters is a pointer, or has one among its fields."""
    return any(
        param.kind == "pointer" or has_pointer(field.param for field in param.fields or param.items) for param in params
    )


def _rule_for(param: Param, kernel_has_pointer: bool) -> ParamRule:
    size, fits_address = param.size, param.size >= POINTER_SIZE
    if param.kind == "pointer" or param.view:
        return _array_rule(param)
    if param.kind in CONTAINERS:
        items = tuple(Member("", 0, _rule_for(item.param, kernel_has_pointer)) for item in param.items)
        return ParamRule(param, "container", _CONTAINER_BYTES, members=items)
    if param.kind in ("signed", "unsigned"):
        # A 64-bit integer is taken to be a size, unless the kernel has no pointer by which to reach memory.
        limits = _range(8 * size, signed=param.kind == "signed")
        return ParamRule(param, "integer", size, *limits, may_hold_address=fits_address and not kernel_has_pointer)
    if param.kind == "bool":
        return ParamRule(param, "bool", size, *_range(1, signed=False))
    if param.kind == "float":
        return ParamRule(param, "bfloat16" if "bfloat16" in param.type else "float", size)
    wrapped = WRAPPED_FLOATS.get(param.type) if size == 2 and not param.type.endswith("_raw") else None
    if wrapped:  # Its one field holds bits, so it takes a number as `__half` does, and never that field.
        return ParamRule(param, "bfloat16" if wrapped == "bfloat16" else "float", size)
    if param.kind == "struct":
        return _struct_rule(param, kernel_has_pointer)
    return ParamRule(param, "unknown", size, takes_array=size == POINTER_SIZE, may_hold_address=fits_address)


def _array_rule(param: Param) -> ParamRule:
    view, pointee = param.view, param.pointee
    is_struct = pointee and param.struct_name and pointee.kind == "struct"
    rule = ParamRule(
        param,
        "view" if view else "pointer",
        param.size,
        takes_array=True,
        elements=_elements_of(param),
        alignment=min(_alignment_of(param), _MAX_ALIGNMENT),
        matcher=StructMatcher(pointee) if pointee and is_struct else None,
        element_size=pointee.size if pointee else 0,
    )
    if view:
        return replace(rule, is_writable=not view.const, may_hold_address=True, view=view)
    minimum, maximum = _range(8 * POINTER_SIZE, signed=False)
    return replace(rule, minimum=minimum, maximum=maximum, is_writable=not param.const)


def _elements_of(param: Param) -> ElementRule | None:
    """The element types that a pointer or a view takes. None if that is any, or depends on a struct's fields."""
    name, pointee = param.target or "?", param.pointee
    if name.endswith("std::byte") or (name == "char" and not param.view):  # In a view, `char` is a number.
        return None
    array = _CUTLASS_ARRAY.fullmatch(name)  # Its fields are words, into which it packs small floats.
    if wrapped := WRAPPED_FLOATS.get(array[1] if array else name):
        return ElementRule(wrapped, frozenset((wrapped, "int8", "uint8")))
    if pointee and param.struct_name and pointee.kind != "struct":  # This is an enum.
        name = INTEGERS.get((pointee.size, pointee.kind == "signed"), "?")
    elements = element_rule(name)
    if elements and pointee and not param.view and elements.wanted in ("int8", "uint8"):
        # Bytes are how kernels read masks and 8-bit floats, and a vector of them may be one word, as a pixel is.
        words = (f"int{8 * pointee.size}", f"uint{8 * pointee.size}")
        return elements._replace(accepted=elements.accepted.union(words, _ONE_BYTE_TYPES))
    return elements


def _alignment_of(param: Param) -> int:
    name = param.target or "?"
    if numbers := numbers_in(name):
        return numbers.alignment
    return POINTER_SIZE if name.endswith("*") else (param.layout and param.layout.alignment) or 1


def _struct_rule(param: Param, kernel_has_pointer: bool) -> ParamRule:
    fields, members = param.fields, None
    if fields is not None:
        rules = (_field_rule(field.param, field.shape, kernel_has_pointer) for field in fields)
        members = tuple(Member(str(f.param.name), f.offset, rule) for f, rule in zip(fields, rules, strict=True))
        if len(members) == 1 and members[0].rule.conversion == "list" and _STD_ARRAY.fullmatch(param.type):
            return replace(members[0].rule, param=param)
    elements = element_rule(param.type)  # A vector or a complex number has one, and holds only numbers.
    return ParamRule(
        param,
        "struct",
        param.size,
        elements=elements,
        may_hold_address=param.size >= POINTER_SIZE and elements is None,
        members=members,
        matcher=StructMatcher(param) if fields else None,
    )


def _field_rule(param: Param, shape: tuple[int, ...], kernel_has_pointer: bool) -> ParamRule:
    if not shape:
        return _rule_for(param, kernel_has_pointer)
    item = _field_rule(param, shape[1:], kernel_has_pointer)
    return ParamRule(
        param._replace(type=param.type + "".join(f"[{bound}]" for bound in shape), kind="unknown"),
        "list",
        param.size * math.prod(shape),
        may_hold_address=item.may_hold_address or item.takes_array,
        members=(Member("", 0, item),),
        matcher=StructMatcher(param, shape),
    )


def _range(bits: int, *, signed: bool) -> tuple[int, int]:
    minimum = -(1 << bits) // 2 if signed else 0
    return minimum, minimum + (1 << bits) - 1
