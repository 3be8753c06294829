"""Parses PTX into functions, instructions and operands.

It expects text that a compiler has accepted. Other text gives some result, and never an error. A large module has
hundreds of thousands of instructions, so a body and an instruction's operands are parsed only when they are asked for.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_HEADER = re.compile(
    r"\.(entry|func)\b\s*(?:\.attribute\s*\((?:[^()]|\([^()]*\))*\)\s*)?(?:\([^()]*\)\s*)?([\w$%]+)\s*"
    r"(?:\(([^()]*)\))?([^{;()]*)\{"
)
_PARAMETER = re.compile(r"\.(?:[busf]|bf)(\d+)(x2)?\b.*?([\w$%]+)\s*(?:\[\s*(\d*)\s*\])?\s*$", re.DOTALL)
_LOCATION = r"\.loc\s[\d\s]+(?:,\s*function_name\s+[\w$]+(?:\s*\+\s*\d+)?\s*,\s*inlined_at\s[\d\s]+)?"
# A brace, a guarded or plain statement, a label, or a `.loc`, which has no semicolon.
_STATEMENT = re.compile(
    rf"\s*(?:([{{}}])|{_LOCATION}|(?:@\s*(!?\s*[\w$%]+)\s+)?([a-z.][\w.]*(?:::[\w.]+)*)(?![\w$]|\s*:)([^;]*);?"
    r"|([\w$%]+)\s*:?|\S|$)"
)
_OPERAND = re.compile(r"\[[^\]]*\]?|\{[^}]*\}?|\([^)]*\)?|[^,\s][^,]*")
_NAME = re.compile(r"(?<![\w.$])[A-Za-z_$%][\w$]*")
_DECLARED = re.compile(r"(?<![\w.$])([A-Za-z_$%][\w$]*)\s*(?:<\s*(\d+)\s*>)?")
_INTEGER = re.compile(r"([+-]?)(?:0[xX]([\da-fA-F]{1,16})|(0|[1-9]\d{0,19}))U?")

_new = tuple.__new__  # This makes a named tuple three times as quickly as its class does.


class Parameter(NamedTuple):
    name: str
    size: int
    is_aggregate: bool


class Operand(NamedTuple):
    """A register, a symbol, a number, a vector or list of those, or an address in brackets."""

    text: str
    #: The registers and symbols in it. One that an inner block declares has that block's number added, as in `low#3`.
    names: list[str]

    @property
    def is_address(self) -> bool:
        return self.text[:1] == "["

    @property
    def number(self) -> int | None:
        """The value of an integer literal, or None for any other operand."""
        return integer(self.text)

    @property
    def offset(self) -> int | None:
        """What is added to the first name of an address or a symbol. None if that is no integer literal."""
        name, plus, added = self.text.strip("[]").partition(",")[0].partition("+")
        if "-" in name or "[" in name:
            return None
        return integer(added) if plus else 0


class Instruction(NamedTuple):
    """An instruction. A label is one too, with the opcode `:` and its name as the operand."""

    #: The predicate that it depends on, with any `!`. Otherwise it is empty.
    guard: str
    #: With its modifiers, as in `st.global.v4.f32`.
    opcode: str
    #: The text of its operands.
    text: str
    #: The full name of everything that the inner blocks around it declare.
    scope: Mapping[str, str]

    def operands(self) -> list[Operand]:
        if self.scope or "{" in self.text or "(" in self.text:
            return [Operand(text, self._names(text)) for text in _OPERAND.findall(self.text)]
        return list(map(_plain_operand, self.text.split(","))) if self.text.strip() else []

    def texts(self) -> list[str]:
        """The text of each operand, with the full names and no spaces. This is much quicker than `operands`."""
        text, scope = self.text, self.scope
        text = "".join((_NAME.sub(lambda name: scope.get(name[0], name[0]), text) if scope else text).split())
        return _OPERAND.findall(text) if "{" in text or "(" in text else text.split(",")

    def destinations(self) -> list[str]:
        """The names in the first operand, which is where an instruction that has a result puts it."""
        if self.scope or "{" in self.text:
            return self._names(found[0]) if (found := _OPERAND.search(self.text)) else []
        return _plain_operand(self.text.partition(",")[0]).names

    def _names(self, text: str) -> list[str]:
        names, scope = _NAME.findall(text), self.scope
        return [scope.get(name, name) for name in names] if scope else names


class Function(NamedTuple):
    """The definition of a kernel or a device function."""

    name: str
    is_kernel: bool
    parameters: list[Parameter]
    #: The text between its parameters and its body, such as `.reqntid 128`.
    directives: str
    #: The text after its opening brace. It may go on past the closing one.
    body: str

    def instructions(self) -> list[Instruction]:
        """The instructions of its body and of the blocks in it, in order."""
        found: list[Instruction] = []
        scope: dict[str, str] = {}
        outer: list[dict[str, str]] = []
        for brace, guard, opcode, text, label in _STATEMENT.findall(self.body):
            if opcode:
                if opcode[0] != ".":
                    found.append(_new(Instruction, (guard, opcode, text, scope)))
                elif outer and opcode.startswith((".reg", ".param")):
                    scope = scope | {name: f"{name}#{len(found)}" for name in _declared(text)}
            elif brace == "{":
                outer.append(scope)
            elif brace:
                if not outer:
                    break
                scope = outer.pop()
            elif label:
                found.append(Instruction("", ":", label, scope))
        return found


def _plain_operand(text: str) -> Operand:
    """An operand outside any inner block. Most are one register, which needs no search."""
    text = text.strip()
    return _new(Operand, (text, [text] if text[:1] == "%" and text[1:].isalnum() else _NAME.findall(text)))


def _declared(text: str) -> Iterator[str]:
    """The names that a declaration gives. `%r<3>` stands for `%r0`, `%r1` and `%r2`."""
    for name, count in _DECLARED.findall(text):
        yield from (f"{name}{number}" for number in range(int(count[:5]))) if count else (name,)


def integer(text: str) -> int | None:
    """The value of an integer literal, or None for any other text."""
    found = _INTEGER.fullmatch(text.strip())
    return found and (int(found[1] + found[2], 16) if found[2] else int(found[1] + found[3]))


def _parameter(text: str) -> Parameter:
    if found := _PARAMETER.search(text):
        bits, is_pair, name, count = found.groups()
        return Parameter(name, int(bits) // 8 * (2 if is_pair else 1) * int(count or 1), count is not None)
    return Parameter(text.split()[-1], 8, False)  # This is a reference to a texture, a sampler or a surface.


def without_comments(ptx: bytes) -> str:
    """The text of some PTX, with a space for each comment and string."""
    return _COMMENT.sub(" ", ptx.decode("latin-1"))


def functions(text: str) -> list[Function]:
    """The functions that are defined in PTX that has no comments."""
    headers, found = list(_HEADER.finditer(text)), []
    for header, following in itertools.zip_longest(headers, headers[1:]):
        kind, name, parameters, directives = header.groups("")
        body = text[header.end() : following and following.start()].partition(".section")[0]
        listed = [_parameter(part) for part in parameters.split(",") if part.strip()]
        found.append(Function(name, kind == "entry", listed, directives, body))
    return found
