"""Expressions for the values of a kernel's registers, and for the conditions under which its instructions run.

Equal expressions are one object. A condition is a reduced ordered binary decision diagram, so the conditions of two
branches that meet again add up to the very condition that they started from.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitcache.core.accesses import SIGNED

MASK = (1 << 64) - 1
#: The most nodes and steps of simplification for one kernel.
_MAX_WORK = 20_000


class TooComplex(Exception):
    """The analysis of a kernel would take too long, or cannot follow its branches."""


class Node:
    """An expression. `op` is one of the operations in `core/accesses.py`, or else one of these:

    data       A value that is not known, such as a loaded one or a float. `args` are the values that it is made from.
    branch     A condition: the second of `args` if the first is not 0, and otherwise the third.
    carried    A register at the start of an iteration. Once the whole loop is known, its one argument is that value.
    parameter  The address of a parameter.
    shared     The address of dynamic shared memory.

    `detail` is a constant's value, an input's place, a number of a variable, or an operation's bits and flags.
    """

    __slots__ = ("args", "detail", "loaded", "number", "op")

    def __init__(self, op: str, args: tuple[Node, ...], detail: Any, number: int, loaded: int) -> None:
        self.op, self.args, self.detail = op, args, detail
        #: Its place in the order of creation.
        self.number = number
        #: 0 if no loaded value can be a part of it. For a pack of values, its bytes, all of which a user must keep
        #: to be sure of any one. Otherwise 1.
        self.loaded = loaded


FALSE, TRUE = (Node("constant", (), value, value, 0) for value in (0, 1))
ZERO = FALSE

#: For each base that an expression may be built on, what is added to it. That is unknown where the base is another.
Offsets = dict[Node, Node]


class Graph:
    """Makes and simplifies the expressions of one kernel."""

    def __init__(self) -> None:
        #: The number of the next node.
        self.count = 2
        self._nodes: dict[tuple[Any, ...], Node] = {("constant", (), 0): FALSE, ("constant", (), 1): TRUE}
        self._results: dict[tuple[Node, ...], Node] = {}

    def new(self, op: str = "data", args: tuple[Node, ...] = (), detail: Any = None, loaded: int = 1) -> Node:
        """A node that equals no other."""
        self.count = number = self.count + 1
        return Node(op, args, detail, number - 1, loaded)

    def data(self, sources: Sequence[Node], loaded: int = 1) -> Node:
        """An unknown value that is made from these. It is a pack if one of them is."""
        for source in sources:
            loaded = source.loaded if source.loaded > loaded else loaded
        return self.new("data", tuple(sources), None, loaded)

    def node(self, op: str, args: tuple[Node, ...] = (), detail: Any = None) -> Node:
        """The one node that has these parts."""
        if (found := self._nodes.get(key := (op, args, detail))) is None:
            loaded = max(args[0].loaded, args[len(args) // 2].loaded, args[-1].loaded) if args else 0
            found = self._nodes[key] = self.new(op, args, detail, loaded)
        return found

    def constant(self, value: int) -> Node:
        return self.node("constant", (), value & MASK)

    def add(self, one: Node, other: Node) -> Node:
        """A sum, with any constant as its last term. Neighbouring addresses then share all the rest."""
        one, first = self.without_constant(one)
        other, second = self.without_constant(other)
        total = one if other is ZERO else other if one is ZERO else self.node("add", (one, other))
        if (constant := first + second & MASK) == 0:
            return total
        return self.constant(constant) if total is ZERO else self.node("add", (total, self.constant(constant)))

    @staticmethod
    def without_constant(node: Node) -> tuple[Node, int]:
        """A sum's other terms, and its constant."""
        if node.op == "add" and node.args[1].op == "constant":
            return node.args[0], node.args[1].detail
        return (ZERO, node.detail) if node.op == "constant" else (node, 0)

    def extend(self, node: Node, bits: int, flags: int) -> Node:
        """The low `bits` of a value, as a 64-bit one."""
        if bits == 64 or (node.op in ("size", "index", "branch") and bits == 32):
            return node
        if node.op == "constant":
            sign = (1 << bits - 1) * (flags & SIGNED)
            return self.constant((node.detail % (1 << bits) ^ sign) - sign)
        return self.node("extend", (node,), (bits, flags))

    def apply(self, op: str, args: tuple[Node, ...], detail: Any = None) -> Node:
        """The result of any operation."""
        if op == "add":
            return self.add(*args)
        if op == "sub" and args[1].op == "constant":
            return self.add(args[0], self.constant(-args[1].detail))
        if op == "mul" and (ZERO in args or TRUE in args):
            return ZERO if ZERO in args else args[args[0] is TRUE]
        if op in ("select", "branch"):
            return self.select(self.truth(args[0]), args[1], args[2])
        return self.extend(args[0], *detail) if op == "extend" else self.node(op, args, detail)

    def truth(self, node: Node) -> Node:
        """The condition that a predicate or the result of a comparison is true."""
        if node.op == "constant":
            return TRUE if node.detail else FALSE
        return node if node.op == "branch" else self.node("branch", (node, TRUE, FALSE))

    def select(self, condition: Node, yes: Node, no: Node) -> Node:
        """One of two values. It is a condition if both of them are."""
        if condition is TRUE or yes is no:
            return yes
        if condition is FALSE:
            return no
        if (yes.op != "branch" and yes.number > 1) or (no.op != "branch" and no.number > 1):
            return self.node("select", (condition, yes, no))
        if yes is TRUE and no is FALSE:
            return condition
        if (found := self._results.get(key := (condition, yes, no))) is None:
            top = condition.args[0]
            for each in (yes, no):
                if each.args and each.args[0].number > top.number:
                    top = each.args[0]
            (a, b), (c, d), (e, f) = _sides(condition, top), _sides(yes, top), _sides(no, top)
            found = self._remember(key, self._branch(top, self.select(a, c, e), self.select(b, d, f)))
        return found

    def _branch(self, variable: Node, yes: Node, no: Node) -> Node:
        return yes if yes is no else self.node("branch", (variable, yes, no))

    def _remember(self, key: tuple[Node, ...], result: Node) -> Node:
        if len(self._results) + self.count > _MAX_WORK:
            raise TooComplex
        self._results[key] = result
        return result

    def both(self, one: Node, other: Node) -> Node:
        return one if one is other or other is TRUE else other if one is TRUE else self.select(one, other, FALSE)

    def either(self, one: Node, other: Node) -> Node:
        return one if one is other or other is FALSE else other if one is FALSE else self.select(one, TRUE, other)

    def negated(self, condition: Node) -> Node:
        return self.select(condition, FALSE, TRUE)

    def given(self, condition: Node, known: Node) -> Node:
        """A simpler condition that agrees with this one wherever `known` holds. It is `TRUE` if `known` implies it."""
        if condition is known:
            return TRUE
        if not (condition.args and known.args):
            return condition
        if (found := self._results.get(key := (condition, known))) is None:
            top, yes, no = condition.args
            if known.args[0].number > top.number:
                found = self.given(condition, self.either(*known.args[1:]))
            elif FALSE in (sides := _sides(known, top)):
                found = self.given(no, sides[1]) if sides[0] is FALSE else self.given(yes, sides[0])
            else:
                found = self._branch(top, self.given(yes, sides[0]), self.given(no, sides[1]))
            self._remember(key, found)
        return found

    def quantified(self, is_dropped: Callable[[Node], bool], join: Callable[..., Node]) -> Callable[[Node], Node]:
        """A function that removes some variables from a condition, and joins the two cases of each with `join`."""
        done = {TRUE: TRUE, FALSE: FALSE}

        def without(condition: Node) -> Node:
            if condition not in done:
                top, yes, no = condition.args
                yes, no = without(yes), without(no)
                done[condition] = join(yes, no) if is_dropped(top) else self._branch(top, yes, no)
            return done[condition]

        return without

    def splitter(self, is_base: Callable[[Node], bool], is_strict: bool) -> Callable[[Node], Offsets]:
        """A function that takes an expression apart. If `is_strict`, it gives nothing for one that may have no base."""
        done: dict[Node, Offsets] = {}

        def split(node: Node) -> Offsets:
            if node not in done:
                done[node] = {node: ZERO} if is_base(node) else parts_of(node.op, *node.args) if node.args else {}
            return done[node]

        def parts_of(op: str, first: Node, *others: Node) -> Offsets:
            if op in ("add", "sub") and (found := split(first)):
                return {base: self.apply(op, (offset, others[0])) for base, offset in found.items()}
            if op == "add":
                return {base: self.add(first, offset) for base, offset in split(others[0]).items()}
            if op == "select":
                yes, no = map(split, others)
                bases = yes | no if (yes and no) or not is_strict else {}
                return {
                    base: self.select(first, yes.get(base) or self.new(), no.get(base) or self.new()) for base in bases
                }
            if op == "extend":  # The address of shared memory has any width.
                return split(first) if [base.op for base in split(first)] == ["shared"] else {}
            return split(first) if op == "carried" else {}

        return split


def _sides(condition: Node, variable: Node) -> tuple[Node, ...]:
    """A condition where a variable is true and where it is false. No variable of the condition comes later."""
    return condition.args[1:] if condition.args and condition.args[0] is variable else (condition, condition)
