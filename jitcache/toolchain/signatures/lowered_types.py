"""Describing kernels, variables and structs from nvcc's lowered C.

That C defines each struct that the device code needs, with its bases as members and its padding spelled out. The names
and the types of the members are read from it. The definitions are then compiled alone, to ask for every number.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from jitcache.core.cxx.parameter import Field, Param, Struct
from jitcache.core.cxx.type_names import numbers_in
from jitcache.core.cxx.types import INTEGERS, SCALARS
from jitcache.core.fork import cached_property
from jitcache.core.kernel import Kernel
from jitcache.toolchain.binary import params
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.signatures.layouts import enum_layout
from jitcache.toolchain.signatures.lowered_c import Declarator, LoweredC
from jitcache.toolchain.signatures.omissions import Doubt, Omissions

_NAME = re.compile(r"\b(?:struct|union|enum) [\w$]+|[\w$]+")
#: How the names of the members that the front end adds start.
_PADDING, _BASE, _VIRTUAL = ("__nv_no_debug_dummy", "__dummy_empty"), "__b_", ("__vptr", "__v_")

#: A struct's data members, each with the path that `offsetof` takes for it. None unless all can be named.
_Members = Sequence[tuple[str, Declarator]] | None


class Compiler(Protocol):
    """Gives the value of each constant expression. The result is empty if they do not compile."""

    def evaluate_after(self, code: str, expressions: Sequence[str]) -> dict[str, int]:
        """Evaluate them after some code that needs no header."""

    def evaluate_in_source(self, expressions: Sequence[str]) -> dict[str, int]:
        """Evaluate them at the end of the user's source."""


def _enum_questions(enum: str) -> list[str]:
    """The expressions for an enum's size, and for whether it is signed."""
    return [f"sizeof({enum})", f"(__underlying_type({enum}))-1 < 0"]


def _struct_questions(struct: str, members: _Members) -> list[str]:
    """The expressions for a struct's size and alignment, and then for each member's offset and size."""
    questions = [f"sizeof({struct})", f"__alignof__({struct})"]
    for path, _ in members or ():
        questions += [f"__builtin_offsetof({struct}, {path})", f"sizeof((({struct}*)0)->{path})"]
    return questions


class LoweredTypes:
    """The types of one pass's kernels and `variables`. The compiler runs only for a struct or an enum.

    `code` is the user's masked code.
    """

    def __init__(self, lowered: LoweredC, code: str, compiler: Compiler, variables: Collection[str] = ()) -> None:
        self._variables = lowered.variables(variables)
        self._lowered, self._code, self._compiler = lowered, code, compiler
        self._members_of = functools.cache(lowered.members)

    def kernel(self, symbol: str, sizes: Sequence[int] | None) -> Kernel | None:
        """A kernel, or None if it was not found. Each type is checked against the `sizes` in the binary, if given."""
        texts = self._lowered.kernels.get(symbol)
        if texts is None or (sizes is not None and len(sizes) != len(texts)):
            return None
        name, cxx_types = self._lowered.cxx_signature(symbol)
        found = (
            self._parameter(text, cxx_types[index] if cxx_types else None, sizes[index] if sizes else None)
            for index, text in enumerate(texts)
        )
        return Kernel(name, symbol, tuple(found))

    def _parameter(self, text: str, cxx_type: str | None, size: int | None) -> Param:
        """A parameter, from its declaration in the C and its type in the kernel's symbol.

        The symbol has exact names, but leaves enums and dependent types unresolved. The C resolves both, but loses
        names.
        """
        declarator = self._lowered.declarator(text)
        name = re.sub(r"^__\d+_\d+_\d+_|^__T\d+$", "", declarator.name) or None
        base, is_struct = self._base_of(declarator), declarator.has_struct_base
        if base == "?":
            return params.describe(cxx_type, size, name) if cxx_type else params.unknown(size, name)
        spelled = cxx_type or base + declarator.suffix
        is_unresolved = params.is_dependent(spelled) or (is_struct and params.has_expression(spelled))
        if is_unresolved and base != params.base_type(spelled):
            spelled = base + declarator.suffix
        if "::*" in spelled or params.base_type(spelled) in ("long double", "decltype(nullptr)"):
            return params.unknown(size, name, spelled)
        param = params.describe(spelled, size, name, "struct" if is_struct or declarator.is_pointer else base)
        points_to_enum = param.element and param.struct_name and not is_struct and base in SCALARS
        return param._replace(layout=enum_layout(base)) if points_to_enum else param

    def variable(self, symbol: str, size: int) -> Field | None:
        """The type and the bounds of a variable that has `size` bytes, or None if they are not known."""
        if symbol not in self._variables:
            return None
        declarator = self._lowered.declarator(self._variables[symbol])
        return self._field(declarator._replace(name=""), 0, size)

    def _field(self, member: Declarator, offset: int, total: int) -> Field | None:
        """A member or a variable, or None if its type does not fit the `total` bytes that it has."""
        count = math.prod(member.bounds)
        underlying = "struct" if member.has_struct_base or member.is_pointer else None
        param = params.describe(self._base_of(member) + member.suffix, None, member.name or None, underlying)
        if param.kind == "struct":
            param = param._replace(size=total // (count or 1))
        return None if param.kind == "unknown" or param.size * count != total else Field(param, offset, member.bounds)

    def layout(self, name: str) -> Struct:
        """The size, the alignment and the fields of a struct, as far as they are known."""
        layout = self._layouts.get(name, Struct())
        return layout._replace(size=1) if layout.size == 0 else layout

    def _base_of(self, declarator: Declarator) -> str:
        """The C++ name of a declarator's base type. An enum gives the integer type under it."""
        base = declarator.base
        if not base.startswith("enum "):
            return demangle(base.partition(" ")[2]) if declarator.has_struct_base else base
        if base not in self._lowered.definitions:  # It is one of the CUDA runtime's.
            return "int"
        size, is_signed = (self._answers.get(question, 0) for question in _enum_questions(base))
        return INTEGERS.get((size, bool(is_signed)), "?")

    @cached_property
    def _omissions(self) -> Omissions:
        return Omissions(self._lowered.text, self._code)

    @cached_property
    def _needed(self) -> dict[str, str]:
        """The code that defines each type that the parameters and variables lead to, in an order that compiles."""
        definitions = self._lowered.definitions
        texts, mentioned = [text for texts in self._lowered.kernels.values() for text in texts], set[str]()
        texts += self._variables.values()
        for text in texts:  # The list grows.
            new = set(_NAME.findall(text)) - mentioned
            mentioned |= new
            texts += (definitions[name].text for name in new if name in definitions)
        code = {}
        for name in sorted(mentioned - definitions.keys()):  # The built-in vectors and the runtime's enums are missing.
            if name.startswith("enum "):
                code[name] = f"{name} : int {{}};"
            elif name.startswith("struct ") and (vector := numbers_in(name.removeprefix("struct "))):
                code[name] = f"{name} {{ alignas({vector.alignment}) char bytes[{vector.size}]; }};"
        for name in filter(mentioned.__contains__, definitions):
            members = self._members_of(name)[0] if name.startswith(("struct ", "union ")) else []
            if all(each.base in code for each in members if each.has_struct_base and not each.is_pointer):
                # An empty struct has no bytes in C, and as a member it is followed by padding.
                text = definitions[name].text.replace("{}", "{ char none[0]; }")
                code[name] = f"#pragma pack({definitions[name].pack})\n{text}"
        return code

    @cached_property
    def _structs(self) -> dict[str, _Members]:
        """The members of each needed struct and union, without the padding, and with each base replaced by its own."""
        structs: dict[str, _Members] = {}
        for name in self._needed:
            if name in self._lowered.definitions and name.startswith(("struct ", "union ")):
                structs[name] = self._data_members(name, structs) if name.startswith("struct ") else None
        return structs

    def _data_members(self, struct: str, earlier: Mapping[str, _Members]) -> _Members:
        members, are_plain = self._members_of(struct)
        if not are_plain:
            return None
        found: list[tuple[str, Declarator]] = []
        for member in members:
            name = self._without_bases(member.name)
            if not name or name.startswith((*_VIRTUAL, *self._omissions.prefixes)):
                return None
            if name.startswith(_BASE):
                if (inherited := earlier.get(member.base)) is None:
                    return None
                found += [(f"{member.name}.{path}", each) for path, each in inherited]
            elif not name.startswith(_PADDING):
                found.append((member.name, member._replace(name=name)))
        return found

    @cached_property
    def _cxx_names(self) -> set[str]:
        return {demangle(name.partition(" ")[2]) for name in self._lowered.definitions}

    def _without_bases(self, name: str) -> str:
        """`x` for `__b_4Base_x`. A base's members get such names where the padding at its end is reused."""
        for mark in re.finditer("_", name) if name.startswith(_BASE) else ():
            if demangle("_Z" + name[len(_BASE) : mark.start()]) in self._cxx_names:
                return self._without_bases(name[mark.end() :])
        return name

    @cached_property
    def _answers(self) -> dict[str, int]:
        """The compiler's answer to each question about the needed enums and structs."""
        questions = [each for name in self._needed if name.startswith("enum ") for each in _enum_questions(name)]
        questions += [each for name, members in self._structs.items() for each in _struct_questions(name, members)]
        return self._compiler.evaluate_after("\n".join(self._needed.values()), questions) if questions else {}

    @cached_property
    def _layouts(self) -> dict[str, Struct]:
        """Each struct by its C++ name. Nothing is known where structs in unnamed namespaces have one name."""
        layouts: dict[str, Struct] = {}
        doubts: dict[str, Doubt] = {}
        to_ask: dict[str, _Members] = {}
        for struct, members in self._structs.items() if self._answers else ():
            name, layout = demangle(struct.partition(" ")[2]), self._measured(struct, members, self._answers)
            declared = self._members_of(struct)[0]
            if doubt := self._omissions.doubt_about(name, layout.alignment or 1, declared, doubts):
                doubts[struct] = doubt
                # In CUTLASS, many templates have bases, and another run of the front end would take seconds.
                # Some of their names are too long to demangle, and so cannot be asked about.
                if layout.size and not name.startswith("_Z") and (doubt == Doubt.LAYOUT or "<" not in name):
                    to_ask[name] = None if layout.fields is None else [(each.name, each) for _, each in members or ()]
                layout = layout._replace(alignment=None) if doubt == Doubt.ALIGNMENT else Struct()
            if name in layouts:
                layout = Struct()
                to_ask.pop(name, None)
            layouts[name] = layout
        questions = [each for name, members in to_ask.items() for each in _struct_questions(name, members)]
        if questions and (answers := self._compiler.evaluate_in_source(questions)):
            layouts.update((name, self._measured(name, members, answers)) for name, members in to_ask.items())
        return layouts

    def _measured(self, struct: str, members: _Members, answers: Mapping[str, int]) -> Struct:
        """A struct's layout from the answers about it. It has no fields if a member's size does not fit its type."""
        size, alignment, *numbers = (answers[question] for question in _struct_questions(struct, members))
        fields = []
        for (_, member), offset, total in zip(members or (), numbers[::2], numbers[1::2], strict=True):
            if (field := self._field(member, offset, total)) is None:
                return Struct(size, alignment=alignment)
            fields.append(field)
        return Struct(size, None if members is None else tuple(fields), alignment)
