"""What PTX's instructions on integers and predicates compute, as expressions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from jitcache.core.accesses import SIGNED
from jitcache.toolchain.ptx.expressions import FALSE, TRUE, ZERO, Graph, Node
from jitcache.toolchain.ptx.opcodes import describe

#: Takes the graph and an instruction's sources.
Formula = Callable[..., Node]
#: Which sources are sure to have an effect on a result:
#: "product"  An added term, and a factor if the other is a constant that keeps its low byte.
#: "shift"    The first, if it is shifted by only a few bits.
#: "extreme"  All, unless one is chosen by a condition, as a mask is.
#: "loaded"   One that comes straight from memory. Any other could have its value in the bits that are dropped.
PassesOn = Literal["all", "product", "shift", "extreme", "loaded", "none"]

_INTEGER = re.compile(r"([bus])(8|16|32|64)")
#: For each comparison: its operation, whether the operands are swapped, and whether the result is negated.
_COMPARISONS = {
    "eq": ("equal", False, False),
    "ne": ("equal", False, True),
    **dict.fromkeys(("lt", "lo"), ("less", False, False)),
    **dict.fromkeys(("ge", "hs"), ("less", False, True)),
    **dict.fromkeys(("gt", "hi"), ("less", True, False)),
    **dict.fromkeys(("le", "ls"), ("less", True, True)),
}
_LOGIC: dict[str, Formula] = {
    "and": Graph.both,
    "or": Graph.either,
    "xor": lambda graph, a, b: graph.select(a, graph.negated(b), b),
    "not": Graph.negated,
    "mov": lambda _, a: a,
}
_FLOAT_ARITHMETIC = re.compile("abs|add|cos|cvt|div|ex2|fma|lg2|mad|mul|neg|rcp|r?sqrt|setp|sin|sub|tanh")
_INTEGER_ARITHMETIC = ("abs", "add", "neg", "not", "setp", "sub", "xor")


class Operation(NamedTuple):
    #: The number of sources that `formula` takes. That is None if the result is not known exactly.
    sources: int
    formula: Formula | None
    #: Whether the formula is of use even if a source is not known.
    takes_data: bool
    passes_on: PassesOn
    #: The largest pack of values that it keeps whole, and the one that it makes. Each is in bytes, or 1 for no pack.
    kept: int
    pack: int

    def passed_on(self, sources: list[Node]) -> list[Node]:
        """Those of an instruction's sources that are sure to have an effect on its result."""
        rule = self.passes_on
        if rule in ("product", "shift"):
            number = sources[1].detail if sources[1:] and sources[1].op == "constant" else None
            is_kept = number is not None and (number % 256 != 0 if rule == "product" else number < 8)
            sources = sources[:is_kept] + sources[2:]
        elif rule == "loaded":
            sources = [each for each in sources if each.detail == "loaded"]
        elif rule == "none" or (rule == "extreme" and any(each.op == "select" and not each.loaded for each in sources)):
            return []
        return [each for each in sources if 0 < each.loaded <= self.kept]


def integer_type(word: str) -> tuple[int, int] | None:
    """The bits and the flags of a type such as `s32`, or None if it is not an integer's."""
    found = _INTEGER.fullmatch(word)
    return found and (int(found[2]), SIGNED * (found[1] == "s"))


def operation_for(opcode: str) -> Operation:
    """What an opcode computes."""
    sources, formula = _formula(opcode) or (0, None)
    takes_data, passes_on = opcode.startswith("selp") or opcode.endswith(".pred"), _passes_on(opcode)
    kept = describe(opcode).size if passes_on in ("all", "extreme") and not opcode.startswith(("cvt", "setp")) else 1
    packed = re.match(r"cvt\..*?(?:(16x2|pack)|x2)", opcode)
    return Operation(sources, formula, takes_data, passes_on, max(kept, 1), (4 if packed[1] else 2) if packed else 1)


def _passes_on(opcode: str) -> PassesOn:
    name, *words = opcode.split(".")
    types = [found for word in words if (found := integer_type(word))]
    if words[-1:] == ["pred"] or _LOGIC.keys() & words:
        return "none"
    if name == "cvt" and len(types) == 2:
        return "all" if types[0][0] >= types[1][0] else "loaded"
    if name in ("min", "max"):
        return "extreme"
    if types and name in ("mul", "mad", "shl", "shr"):
        return "none" if "hi" in words else "shift" if name.startswith("sh") else "product"
    if types and name != "cvt":
        return "all" if name in _INTEGER_ARITHMETIC else "none"
    return "all" if _FLOAT_ARITHMETIC.fullmatch(name) else "none"


def _formula(opcode: str) -> tuple[int, Formula] | None:
    """The number of an opcode's sources and its formula, or None if it is not known exactly."""
    name, *words = opcode.split(".")
    if not words:
        return None
    if words == ["pred"] and name in _LOGIC:
        return 1 + (name not in ("not", "mov")), lambda g, *args: _LOGIC[name](g, *map(g.truth, args))
    if name == "selp":
        return 3, lambda g, a, b, c: g.select(g.truth(c), a, b)
    if not (kind := integer_type(words.pop())):
        return None
    if name == "cvt":
        return _conversion(kind, integer_type(words[0])) if len(words) == 1 else None
    if name == "setp":
        return _comparison(kind, *words) if 0 < len(words) < 3 and words[0] in _COMPARISONS else None
    if name in ("mul", "mad", "mul24", "mad24"):
        return _product(kind, name, words[0]) if len(words) == 1 else None
    return None if words else _plain(kind, name)


def _conversion(source: tuple[int, int], result: tuple[int, int] | None) -> tuple[int, Formula] | None:
    if result is None:
        return None
    if result[0] <= source[0]:
        return 1, lambda g, a: g.extend(a, *result)
    if source[1] and not result[1]:
        return 1, lambda g, a: g.extend(g.extend(a, *source), *result)
    return 1, lambda g, a: g.extend(a, *source)


def _comparison(kind: tuple[int, int], name: str, logic: str = "") -> tuple[int, Formula] | None:
    op, is_swapped, is_negated = _COMPARISONS[name]
    detail = kind[0], 0 if op == "equal" or name in ("lo", "hs", "hi", "ls") else kind[1]

    def compare(g: Graph, a: Node, b: Node) -> Node:
        if op == "equal" and a.op == "branch" and b in (TRUE, FALSE):
            holds = a if b is TRUE else g.negated(a)
        else:
            holds = g.truth(g.node(op, (b, a) if is_swapped else (a, b), detail))
        return g.negated(holds) if is_negated else holds

    if not logic:
        return 2, compare
    return (3, lambda g, a, b, c: _LOGIC[logic](g, compare(g, a, b), g.truth(c))) if logic in _LOGIC else None


def _product(kind: tuple[int, int], name: str, part: str) -> tuple[int, Formula] | None:
    bits, flags = kind
    if part not in (("lo",) if name.endswith("24") else ("lo", "hi", "wide")):
        return None
    width = 24 if name.endswith("24") else 64 if part == "lo" else bits

    def multiply(g: Graph, a: Node, b: Node, added: Node = ZERO) -> Node:
        if part == "hi" and bits == 64:
            return g.add(g.node("mulhi", (a, b), kind), added)
        product = g.apply("mul", (g.extend(a, width, flags), g.extend(b, width, flags)))
        return g.add(g.node("shr", (product, g.constant(bits)), (64, flags)) if part == "hi" else product, added)

    return 2 + name.startswith("mad"), multiply


def _plain(kind: tuple[int, int], name: str) -> tuple[int, Formula] | None:
    if name in ("add", "sub", "and", "or", "xor"):
        return 2, lambda g, a, b: g.apply(name, (a, b))
    if name in ("div", "rem", "min", "max"):
        return 2, lambda g, a, b: g.node(name, (a, b), kind)
    if name in ("shl", "shr"):  # The amount always has 32 bits.
        return 2, lambda g, a, b: g.node(name, (a, g.extend(b, 32, 0)), kind if name == "shr" else None)
    if name == "neg":
        return 1, functools.partial(_negative, kind)
    if name == "not":
        return 1, lambda g, a: g.apply("sub", (g.constant(-1), a))
    if name == "abs":
        return 1, lambda g, a: g.node("max", (a, _negative(kind, g, a)), kind)
    if name in ("bfe", "bfi"):
        return 3 + (name == "bfi"), functools.partial(_bit_field, kind)
    return None


def _negative(kind: tuple[int, int], g: Graph, a: Node) -> Node:
    """The GPU may keep a 17th bit when it negates -32768. As a quotient, that result is unknown."""
    return g.node("div", (a, g.constant(-1)), kind) if kind[0] == 16 else g.apply("sub", (ZERO, a))


def _bit_field(kind: tuple[int, int], g: Graph, a: Node, *others: Node) -> Node:
    """Extract a field from `a`, or with one more source, insert `a` into that. Its place must be a constant."""
    *target, start, length = others
    if not (start.op == length.op == "constant" and 0 < length.detail <= kind[0] - start.detail):
        return g.new()
    if not target:
        return g.extend(g.node("shr", (a, start), kind), length.detail, kind[1])
    kept = g.node("and", (target[0], g.constant(~((1 << length.detail) - 1 << start.detail))))
    return g.node("or", (kept, g.node("shl", (g.extend(a, length.detail, 0), start))))
