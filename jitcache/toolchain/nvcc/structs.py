"""Reading the layouts of structs from the C that nvcc's front end lowers a source to.

That C defines each struct that the device code needs, with its bases as fields and its padding at the end spelled out.
Offsets follow from C's rules. Whatever those rules might not cover leaves the struct without fields.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jitcache.core.cxx.params import Field, Param, Struct
from jitcache.core.cxx.type_names import numbers_in
from jitcache.toolchain.binary import params
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.declarations import STRUCTURE, end_of_body
from jitcache.toolchain.nvcc.lowered import ATTRIBUTE, LoweredC

_DEFINITION = re.compile(r"^(?:#pragma pack\((?P<pack>\d*)\)|(?P<key>struct|union) (?P<tag>[\w$]+) \{)", re.MULTILINE)
_BOUNDS = r"(?:\[\d+\])*"
#: Such as `const float *x[2]`, `float (*rows)[4]` and `float (*function)(int)`.
_MEMBER = re.compile(
    rf"(?P<type>[\w$\s*]+?)\s*(?P<pointer>\(\*[\w\s]*?)?(?<![\w$])(?P<name>[\w$]+)(?P<bounds>{_BOUNDS})"
    rf"(?(pointer)\)(?:{_BOUNDS}|(?P<function>\(.*\))))",
    re.DOTALL,
)
#: An integer type, whose `signed` is always spelled out here, and a name that may be missing.
_BIT_FIELD = re.compile(
    r"(?:signed (?!char))?(?P<type>(?:\b(?:(?:un)?signed|char|short|int|long)\b ?)+|enum \S+ |[\w$]+ )"
    r"(?P<name>[\w$]*): (?P<width>\d+)"
)
_PADDING = ("__nv_no_debug_dummy", "__dummy_empty")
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


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _members(text: str, opening: int) -> Iterator[tuple[int, str]]:
    """The position and the text of each member of the struct whose brace is at `opening`."""
    start = at = opening + 1
    while (mark := STRUCTURE.search(text, at)) and mark[0] != "}":
        at = end_of_body(text, mark.start()) if mark[0] == "{" else mark.end()
        if mark[0] == ";":
            yield start, " ".join(text[start : mark.start()].split())
            start = at


def _stated_alignment(attributes: str) -> int:
    if re.search(r"vector_size|__mode__|aligned_*\b(?!\(\d+\))", attributes):
        raise _InDoubt
    return max(map(int, re.findall(r"aligned_*\((\d+)\)", attributes)), default=1)


class LoweredStructs:
    """The structs of one pass. `code` is the user's masked code."""

    def __init__(self, lowered: LoweredC, code: str) -> None:
        self._lowered, self._code = lowered, code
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
        fields: list[Field | None] = []  # None is a member that cannot be given by name.
        bits, alignment = 0, _stated_alignment(attributes)
        for start, member in _members(text, definition.start):
            at, is_packed = 0 if definition.is_union else bits, "packed" in attributes
            if bit_field := _BIT_FIELD.fullmatch(member):
                if is_packed or definition.pack:
                    raise _InDoubt
                unit, width = self._member(bit_field["type"] + " x")[0].size, int(bit_field["width"])
                # It starts a new unit of its type if it would not fit in the current one.
                at = at if width and at % (8 * unit) + width <= 8 * unit else _round_up(at, 8 * unit)
                needed = unit if bit_field["name"] else 1
                fields.append(None)
            else:
                param, shape, needed = self._aligned_member(start, member, is_packed, definition.pack)
                at, width = _round_up(at, 8 * needed), 8 * param.size * math.prod(shape)
                fields.append(Field(param, at // 8, shape) if param.name else None)
            bits, alignment = max(bits, at + width), max(alignment, needed)
        named = list(filter(None, fields))
        flat = None if definition.is_union or len(named) < len(fields) else self._flatten(named)
        # An empty struct has no bytes in this C. As a member, it is followed by padding.
        return _Measured(Struct(_round_up(bits, 8 * alignment) // 8, flat), alignment)

    def _aligned_member(
        self, start: int, member: str, is_packed: bool, pack: int
    ) -> tuple[Param, tuple[int, ...], int]:
        """A member that is no bit field, with its bounds and the alignment that it gets in its struct."""
        shape: tuple[int, ...] = ()
        if "{" in member:  # A union or a struct that has no name.
            opening = self._lowered.text.index("{", start)
            layout, natural = self._lay_out(_Definition(member.startswith("union"), opening, pack))
            param, attributes = Param(None, "?", layout.size or 0), ""
        else:
            param, shape, natural = self._member(ATTRIBUTE.sub("", member).strip())
            attributes = "".join(ATTRIBUTE.findall(member))
        needed = max(1 if is_packed or "packed" in attributes else natural, _stated_alignment(attributes))
        return param, shape, min(needed, pack or needed)

    def _member(self, text: str) -> tuple[Param, tuple[int, ...], int]:
        """A member's name and type, its bounds and its type's alignment."""
        match = _MEMBER.fullmatch(text)
        if match is None:
            raise _InDoubt
        name, lowered, bounds = match["name"], match["type"], match["bounds"]
        is_function = bool(match["function"])
        # `resolve` knows only the typedefs that have no bounds, parameters or attributes.
        last_word = lowered.split()[-1]
        typedef = re.search(rf"(?m)^typedef ([^;]*\b{re.escape(last_word)}[\[) ][^;]*);", self._lowered.typedef_text)
        if typedef and not match["pointer"] and (inner := _MEMBER.fullmatch(typedef[1])) and inner["name"] == last_word:
            match, lowered, bounds = inner, inner["type"], bounds + inner["bounds"]
            is_function = bool(inner["function"])
        spelled, is_struct = self._lowered.resolve(lowered + "*" * bool(match["pointer"]), for_layout=True)
        shape = tuple(map(int, re.findall(r"\d+", bounds)))
        if is_function:
            return params.describe("void (*)()", None, name), shape, 8
        param = params.describe(spelled, None, name, "struct" if is_struct or "*" in spelled else None)
        if param.kind == "unknown" or (param.type.endswith("long long") and self._may_be_int128(name)):
            raise _InDoubt
        if param.kind != "struct":
            return param, shape, param.size
        layout, alignment = self._measure(param.type)
        return param._replace(size=layout.size), shape, alignment

    def _may_be_int128(self, field: str) -> bool:
        """Whether a field that is written as `long long` may have 128 bits, since this C does not tell them apart."""
        statements = (
            (text for text in STRUCTURE.split(self._code) if "int128" in text) if "int128" in self._code else ()
        )
        words = {"typedef", "using", "<", self._without_bases(field)}
        return any(not words.isdisjoint(lexer.tokens(text)) for text in statements)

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
