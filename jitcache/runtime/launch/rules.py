"""The rule table: what each parameter of a kernel accepts. Both launch paths read it, and derive no rules."""

import functools
from typing import Literal, NamedTuple

from jitcache.core.cxx_types import POINTER_SIZE
from jitcache.core.signature import Param
from jitcache.runtime.interop.elements import ElementRule, element_rule

#: How a Python value becomes a parameter's bytes. "float" is for the IEEE formats, and "integer" covers enums too.
Conversion = Literal["integer", "bool", "float", "bfloat16", "pointer", "struct", "unknown"]


class ParamRule(NamedTuple):
    """What one parameter accepts."""

    conversion: Conversion
    #: The bytes that the kernel receives.
    size: int
    #: The smallest and the largest Python int that fits an integer, a bool or a pointer. Otherwise the range is empty.
    minimum: int = 0
    maximum: int = -1
    #: Whether it takes an array, and receives the array's address.
    takes_array: bool = False
    #: The element types that fit: those of an array for a pointer, and those of a NumPy value for a vector or a
    #: complex number. None if any data fits.
    elements: ElementRule | None = None
    #: An array's address must be a multiple of this.
    alignment: int = 1
    #: Whether the kernel may write through it, so that an array must be writable.
    writes: bool = False
    #: Whether a value that is not an array could hold an address. That affects the choice of the launch's stream.
    may_hold_address: bool = False


@functools.lru_cache(maxsize=1024)
def rules_for(params: tuple[Param, ...]) -> tuple[ParamRule, ...]:
    """The rule of each parameter in a kernel's signature."""
    has_pointer = any(param.kind == "pointer" for param in params)
    return tuple(_rule_for(param, has_pointer) for param in params)


def _rule_for(param: Param, kernel_has_pointer: bool) -> ParamRule:
    size, fits_address = param.size, param.size >= POINTER_SIZE
    if param.kind == "pointer":
        pointee = element_rule(param.element)
        return ParamRule(
            "pointer",
            size,
            *_range(8 * POINTER_SIZE, signed=False),
            takes_array=True,
            elements=None if pointee is None or pointee.is_byte_vector else pointee,
            alignment=pointee.alignment if pointee else 1,
            writes=not param.const,
        )
    if param.kind in ("signed", "unsigned"):
        # A 64-bit integer is taken to be a size, unless the kernel has no pointer by which to reach memory.
        limits = _range(8 * size, signed=param.kind == "signed")
        return ParamRule("integer", size, *limits, may_hold_address=fits_address and not kernel_has_pointer)
    if param.kind == "bool":
        return ParamRule("bool", size, *_range(1, signed=False))
    if param.kind == "float":
        return ParamRule("bfloat16" if "bfloat16" in param.type else "float", size)
    if param.kind == "struct":
        elements = element_rule(param.type)  # A vector or a complex number has one, and holds only numbers.
        return ParamRule("struct", size, elements=elements, may_hold_address=fits_address and elements is None)
    return ParamRule("unknown", size, takes_array=size == POINTER_SIZE, may_hold_address=fits_address)


def _range(bits: int, *, signed: bool) -> tuple[int, int]:
    minimum = -(1 << bits) // 2 if signed else 0
    return minimum, minimum + (1 << bits) - 1
