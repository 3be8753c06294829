"""Reading the layouts of structs from the C that nvcc's front end lowers a source to.

That C defines each struct that the device code needs, with its bases as fields and its padding at the end spelled out.
Offsets follow from C's rules. Whatever those rules might not cover leaves the struct without fields.
"""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple

from jitcache.core.cxx.params import Field, Param, Struct
from jitcache.core.cxx.type_names import numbers_in
from jitcache.toolchain.binary import params
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx.declarations import end_of_body
from jitcache.toolchain.nvcc.lowered import ATTRIBUTE, LoweredC

_DEFINITION = re.compile(r"^(?:#pragma pack\((?P<pack>\d*)\)|(?P<key>struct|union) (?P<tag>[\w$]+) \{)", re.MULTILINE)
_BOUNDS = r"(?:\[\d+\])*"
#: Such as `const float *x[2]`, `float (*rows)[4]` and `float (*function)(int)`.
_MEMBER = re.compile(
    rf"(?P<type>[\w$\s*]+?)\s*(?P<pointer>\(\*[\w\s]*?)?(?<![\w$])(?P<name>[\w$]+)(?P<bounds>{_BOUNDS})"
    rf"(?(pointer)\)(?:{_BOUNDS}|(?P<function>\(.*\))))",
    re.DOTALL,
)
_PADDING = ("__nv_no_debug_dummy_end_padding", "__dummy")
_BASE, _VIRTUAL = "__b_", ("__vptr", "__v_")


class _InDoubt(Exception):
    """A struct has something whose size or alignment is not known for sure."""


class _Definition(NamedTuple):
    is_union: bool
    #: The position of its opening brace.
    start: int
    #: The limit that `#pragma pack` puts on its members' alignment, or 0.
    pack: int


class _Measured(NamedTuple):
    layout: Struct
    alignment: int


def _stated_alignment(attributes: str) -> int:
    if re.search(r"vector_size|__mode__|aligned_*\b(?!\(\d+\))", attributes):
        raise _InDoubt
    return max(map(int, re.findall(r"aligned_*\((\d+)\)", attributes)), default=1)


class LoweredStructs:
    """The structs of one pass. `may_have_int128` is needed because that type is written as `long long` in a field."""

    def __init__(self, lowered: LoweredC, may_have_int128: bool) -> None:
        self._lowered, self._may_have_int128 = lowered, may_have_int128
        self._measured: dict[str, _Measured] = {}

    @functools.cached_property
    def _definitions(self) -> dict[str, _Definition | None]:
        """Each definition by its C++ name. None where structs in an unnamed namespace make a name ambiguous."""
        found: dict[str, _Definition | None] = {}
        pack = 0
        for match in _DEFINITION.finditer(self._lowered.text):
            if match["tag"]:
                name = demangle(match["tag"])
                found[name] = None if name in found else _Definition(match["key"] == "union", match.end() - 1, pack)
            else:
                pack = int(match["pack"] or 0)
        return found

    def describe(self, name: str) -> Struct:
        """The size and the fields of a struct, as far as they are known."""
        try:
            size, fields = self._measure(name).layout
        except _InDoubt:
            return Struct()
        return Struct(size or 1, fields)

    def _measure(self, name: str) -> _Measured:
        if name not in self._measured:
            if definition := self._definitions.get(name):
                self._measured[name] = self._lay_out(definition)
            elif numbers := numbers_in(name):  # The built-in vector types have no definition here.
                self._measured[name] = _Measured(Struct(numbers.size), numbers.alignment)
            else:
                raise _InDoubt
        return self._measured[name]

    def _lay_out(self, definition: _Definition) -> _Measured:
        text = self._lowered.text
        end = end_of_body(text, definition.start)
        attributes = text[end : text.index(";", end)]
        fields: list[Field] = []
        size, alignment = 0, _stated_alignment(attributes)
        for member in filter(str.strip, text[definition.start + 1 : end - 1].split(";")):
            own_attributes = "".join(ATTRIBUTE.findall(member))
            param, shape, natural = self._member(ATTRIBUTE.sub("", member).strip())
            is_packed = "packed" in attributes + own_attributes
            needed = max(1 if is_packed else natural, _stated_alignment(own_attributes))
            needed = min(needed, definition.pack or needed)
            offset = 0 if definition.is_union else -(-size // needed) * needed
            fields.append(Field(param, offset, shape))
            size = max(size, offset + param.size * math.prod(shape))
            alignment = max(alignment, needed)
        # An empty struct has no bytes in this C. As a member, it is followed by padding.
        layout = Struct(-(-size // alignment) * alignment, None if definition.is_union else self._flatten(fields))
        return _Measured(layout, alignment)

    def _member(self, text: str) -> tuple[Param, tuple[int, ...], int]:
        """A member's name and type, its bounds and its type's alignment."""
        match = _MEMBER.fullmatch(text)
        if match is None:  # A bit field, or a union with no name.
            raise _InDoubt
        name, lowered, bounds = match["name"], match["type"], match["bounds"]
        is_function = bool(match["function"])
        # `resolve` knows only the typedefs that have no bounds, parameters or attributes.
        last_word = lowered.split()[-1]
        typedef = re.search(rf"(?m)^typedef ([^;]*\b{re.escape(last_word)}[\[) ][^;]*);", self._lowered.text)
        if typedef and not match["pointer"] and (inner := _MEMBER.fullmatch(typedef[1])) and inner["name"] == last_word:
            match, lowered, bounds = inner, inner["type"], bounds + inner["bounds"]
            is_function = bool(inner["function"])
        spelled, is_struct = self._lowered.resolve(lowered + "*" * bool(match["pointer"]), for_layout=True)
        shape = tuple(map(int, re.findall(r"\d+", bounds)))
        if is_function:
            return params.describe("void (*)()", None, name), shape, 8
        param = params.describe(spelled, None, name, "struct" if is_struct or "*" in spelled else None)
        if param.kind == "unknown" or (self._may_have_int128 and param.type.endswith("long long")):
            raise _InDoubt
        if param.kind != "struct":
            return param, shape, param.size
        layout, alignment = self._measure(param.type)
        return param._replace(size=layout.size), shape, alignment

    def _flatten(self, fields: list[Field]) -> tuple[Field, ...] | None:
        """The fields without the padding, and with each base replaced by its own. None if there is a virtual table."""
        flat: list[Field] = []
        for field in fields:
            name = self._without_bases(str(field.param.name))
            if name.startswith(_VIRTUAL):
                return None
            if name.startswith(_BASE):
                inherited = self._measure(field.param.type).layout.fields
                if inherited is None:
                    return None
                flat += [each._replace(offset=field.offset + each.offset) for each in inherited]
            elif not name.startswith(_PADDING):
                flat.append(field._replace(param=field.param._replace(name=name)))
        return tuple(flat)

    def _without_bases(self, name: str) -> str:
        """`x` for `__b_4Base_x`. A base's fields get such names where the padding at its end is reused."""
        for mark in re.finditer("_", name) if name.startswith(_BASE) else ():
            if demangle("_Z" + name[len(_BASE) : mark.start()]) in self._definitions:
                return self._without_bases(name[mark.end() :])
        return name
