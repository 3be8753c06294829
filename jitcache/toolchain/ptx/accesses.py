"""Makes a kernel's access table, whose format `core/accesses.py` describes."""

from __future__ import annotations

import contextlib
import gc
import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jitcache.core import accesses as table
from jitcache.core.cxx.parameter import Param
from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.core.kernel import Kernel
from jitcache.toolchain.ptx.execution import Access, Execution, returning_functions
from jitcache.toolchain.ptx.expressions import FALSE, TRUE, ZERO, Graph, Node, TooComplex
from jitcache.toolchain.ptx.flow import span
from jitcache.toolchain.ptx.opcodes import Opcode
from jitcache.toolchain.ptx.parser import Function
from jitcache.toolchain.ptx.writes import pointer_bytes

#: A kernel with more instructions gets no table.
_MAX_INSTRUCTIONS = 4000
#: A module's kernels get tables, the smallest first, up to this many instructions plus one in so many of them all.
#: That keeps the work to a few percent of the compiler's.
_FREE_INSTRUCTIONS, _SHARE = 8000, 3
#: What is left of an address after an `and` or a `rem` with a number up to this tells only its alignment.
_MAX_ALIGNMENT = 4096
_NUMBERS = {op: number for number, op in enumerate(table.OPERATIONS)}


class _Row(NamedTuple):
    """A node of the table."""

    op: str
    detail: tuple[int, int]
    #: The positions of rows, followed by any number that the operation takes.
    operands: tuple[int, ...]
    #: A bit for each variable that it depends on.
    variables: int = 0
    #: A bit for each input that is a pointer and a part of its value. An offset could then lead to another array.
    pointers: int = 0


class _Place(NamedTuple):
    """What some accesses have in common, which differ only by a constant number of bytes."""

    is_load: bool
    base: int
    offset: int
    #: The row that tells whether the loaded value reaches a store.
    is_used: int
    size: int


def _uses(graph: Graph, stores: Iterable[Access]) -> dict[Node, Node]:
    """For each value, the condition under which it is sure to reach one of these stores."""
    uses: dict[Node, Node] = {}
    waiting: list[tuple[int, Node]] = []

    def use(node: Node, condition: Node) -> None:
        if node.loaded and condition is not FALSE:
            if (known := uses.get(node)) is None:
                heapq.heappush(waiting, (-node.number, node))
                uses[node] = condition
            elif known is not condition:
                uses[node] = graph.either(condition, known)

    for store in stores:
        for value in (store.address, *store.values):
            use(value, store.condition)
    while waiting:  # A value's users come after it, so they are done first.
        condition = uses[node := heapq.heappop(waiting)[1]]
        if node.op in ("select", "branch"):
            test, yes, no = node.args
            use(yes, graph.both(condition, graph.truth(test)))
            use(no, graph.both(condition, graph.negated(graph.truth(test))))
            if node.op == "select" or not (yes.args or no.args):
                use(test, condition)
        elif node.op in ("data", "add", "carried"):
            for source in node.args:
                use(source, condition)
    return uses


class _Builder:
    """Collects the expressions that can be known before a launch, and packs them."""

    def __init__(self, graph: Graph, params: Sequence[Param], converted: Collection[Node]) -> None:
        self._graph, self._params, self._converted = graph, params, converted
        self._pointers = list(map(pointer_bytes, params))
        self._rows = [_Row("unknown", (64, 0), ())]
        self._positions: dict[Node, int] = {}
        self._constants: dict[int, int] = {}
        self._inputs: dict[Node, int] = {}
        #: By the rows of a condition and of its part for the whole launch: the least and the most that is added.
        self._groups: dict[tuple[int, int], dict[_Place, tuple[int, int]]] = {}
        #: For each of those, 0 or the row of a condition that leads the search to where they hold.
        self._guides: dict[tuple[int, int], int] = {}
        #: A bit for each input that is a pointer and is compared with another.
        self._compared = 0
        self._surely = graph.quantified(lambda test: not self._row(test), graph.both)
        self._for_launch = graph.quantified(lambda test: bool(self._rows[self._row(test)].variables), graph.either)

    def _is_base(self, node: Node) -> bool:
        return node.op == "shared" or self._is_pointer(node)

    def _is_pointer(self, node: Node) -> bool:
        if node.op != "input" or node.detail[2] != POINTER_SIZE:
            return False
        position, offset, _ = node.detail
        if self._params[position].kind == "unknown":
            return node in self._converted
        return not span(offset, POINTER_SIZE) & ~self._pointers[position]

    def add_all(self, accesses: Sequence[Access]) -> None:
        """Add the accesses whose addresses and conditions can be known."""
        graph = self._graph
        split, split_strictly = (graph.splitter(self._is_base, is_strict) for is_strict in (False, True))

        def is_global(access: Access) -> bool:
            space = access.opcode.space
            return space == "global" if space else {base.op for base in split_strictly(access.address)} == {"input"}

        # A store to shared memory does not count, since a tile is often loaded whole and used in part.
        uses = _uses(graph, (access for access in accesses if access.is_store and is_global(access)))
        # An access that each side of a test on loaded data makes is sure to happen, though neither is alone.
        unsure: dict[tuple[Node, Opcode], Node] = {}
        for access in accesses:
            if not (offsets := split(access.address)):
                continue
            if (condition := self._surely(access.condition)) is not access.condition:
                key = access.address, access.opcode
                unsure[key] = graph.either(access.condition, unsure.get(key, FALSE))
                condition = self._surely(unsure[key])
            used = [FALSE if access.is_store else uses.get(value, FALSE) for value in access.values]
            for base, offset in offsets.items():
                space = "shared" if base.op == "shared" else "global"
                if condition is not FALSE and access.opcode.space in ("", space):
                    self._add(access, base, offset, condition, used)

    def _guide(self, condition: Node) -> int:
        """For a condition such as `i == n - 1`, which a search would not hit on, the row of `i <= n - 1`. Or else 0."""
        while condition.args and FALSE in condition.args[1:]:
            test, yes, no = condition.args
            if test.op == "equal" and no is FALSE and ZERO not in test.args:
                limit, index = sorted(test.args, key=lambda side: self._rows[self._row(side)].variables)
                if 0 < self._rows[self._row(test)].variables < 1 << 6:
                    is_past = self._graph.node("less", (limit, index), (test.detail[0], table.SIGNED))
                    return self._row(self._graph.negated(self._graph.truth(is_past)))
            condition = yes if no is FALSE else no
        return 0

    def _add(self, access: Access, base: Node, offset: Node, condition: Node, uses: Iterable[Node]) -> None:
        """Add the items of an access. `uses` has the condition under which each reaches a store."""
        offset, added = self._graph.without_constant(offset)
        bits = 32 if base.op == "shared" else 64  # The evaluator wraps the sum around at this width.
        added, size = (added + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1), access.opcode.size
        if not (row := self._row(offset)) or self._rows[row].pointers or abs(added) >> 30:
            return
        key = self._row(condition), self._row(self._for_launch(condition))
        if key not in self._groups:
            self._guides[key] = self._guide(condition)
        pointer = table.SHARED if base.op == "shared" else self._input(base)
        for at, used in zip(itertools.count(added, size), uses):
            is_used = self._row(self._surely(self._graph.given(used, condition)))
            place, places = _Place(not access.is_store, pointer, row, is_used, size), self._groups.setdefault(key, {})
            least, most = places.get(place, (at, at))
            places[place] = min(least, at), max(most, at)

    def _input(self, node: Node) -> int:
        if node not in self._inputs and len(self._inputs) == table.MAX_INPUTS:
            raise TooComplex
        return self._inputs.setdefault(node, len(self._inputs))

    def _row(self, node: Node) -> int:
        """The position of a node's row. It is 0 if the value is never known."""
        if (position := self._positions.get(node)) is None:
            position = self._positions[node] = self._new_row(node)
        return position

    def _new_row(self, node: Node) -> int:
        op = node.op
        if op in ("data", "parameter", "shared"):
            return 0
        if op == "carried" or (op == "branch" and node.args[1:] == (TRUE, FALSE)):
            return self._row(node.args[0])
        if op == "constant":
            row = _Row(op, (64, 0), (self._constants.setdefault(node.detail, len(self._constants)),))
        elif op == "input":
            row = _Row(op, (64, 0), (self._input(node),), 0, self._is_pointer(node) << self._input(node))
        elif op in ("size", "index"):
            row = _Row(op, (64, 0), (node.detail,), (op == "index") << node.detail)
        elif op == "iteration":
            last = self._row(node.args[0])
            row = _Row(op, (64, 0), (last, 6 + node.detail), self._rows[last].variables | 64 << node.detail)
        elif not (row := self._operation("select" if op == "branch" else op, node)).operands:
            return 0
        if len(self._rows) == table.MAX_NODES:
            raise TooComplex
        self._rows.append(row)
        return len(self._rows) - 1

    def _operation(self, op: str, node: Node) -> _Row:
        """The row of an operation on other nodes. It has no operands if it is never known."""
        operands, variables, pointers = list[int](), 0, 0
        for arg in node.args:
            if not (position := self._row(arg)) and (op != "select" or not operands):
                return self._rows[0]
            operands.append(position)
            variables |= self._rows[position].variables
            pointers |= self._rows[position].pointers
        if op == "select" and not any(operands[1:]):
            return self._rows[0]
        is_small = op in ("and", "rem") and node.args[1].op == "constant" and node.args[1].detail <= _MAX_ALIGNMENT
        if (is_test := op in ("less", "equal", "trips")) and pointers.bit_count() > 1:
            self._compared |= pointers
        return _Row(op, node.detail or (64, 0), tuple(operands), variables, 0 if is_small or is_test else pointers)

    def packed(self) -> bytes:
        """The table, which is empty if it has no access."""
        if not self._groups:
            return b""
        groups, accesses = [], list[bytes]()
        for variables, _, key, places in sorted(self._ordered_groups(), key=lambda each: (each[0] >> 6, *each[1:3])):
            if guide := self._guides[key]:  # The next search starts where this one ends.
                groups.append(table.GROUP.pack(guide, key[1], 0, self._rows[guide].variables))
            count = len(accesses)
            for place, ends in sorted(places.items()):
                fields = place.offset, place.is_used, place.base, place.size, not place.is_load
                accesses += (table.ACCESS.pack(added, *fields) for added in sorted(set(ends), reverse=True))
            groups.append(table.GROUP.pack(*key, len(accesses) - count, variables))
        nodes = [
            table.NODE.pack(_NUMBERS[op], _level(variables), *detail, *(*operands, 0, 0, 0)[:3])
            for op, detail, operands, variables, _ in self._rows
        ]
        inputs = [
            table.INPUT.pack(*node.detail, self._is_pointer(node) + (self._compared >> at & 1))
            for node, at in self._inputs.items()
        ]
        parts = (list(map(table.CONSTANT.pack, self._constants)), accesses, nodes, groups, inputs)
        return table.HEADER.pack(table.VERSION, *map(len, parts)) + b"".join(b"".join(part) for part in parts)

    def _ordered_groups(self) -> Iterator[tuple[int, bool, tuple[int, int], dict[_Place, tuple[int, int]]]]:
        """Each group after its variables, and whether it only loads. The simplest are to be searched first."""
        for key, places in self._groups.items():
            variables = self._rows[key[0]].variables
            for place in places:
                variables |= self._rows[place.offset].variables
            yield variables, all(place.is_load for place in places), key, places


def _level(variables: int) -> int:
    return max(variables.bit_length() - 4, 2) if variables >> 3 else int(variables > 0)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector. So many live nodes would make it scan the whole heap, as large as torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def _table(function: Function, params: Sequence[Param], shared: Collection[str], returning: Collection[str]) -> bytes:
    """A kernel's table. It is empty if nothing is known, and lacks whatever would take too long to find."""
    if ".blocksareclusters" in function.directives:  # The launch's grid is then not the kernel's.
        return b""
    try:
        execution = Execution(function, shared, returning)
    except TooComplex:
        return b""
    builder = _Builder(execution.graph, params, execution.converted)
    with contextlib.suppress(TooComplex, RecursionError):
        execution.run()
        builder.add_all(execution.accesses)
    return builder.packed()


def with_accesses(
    kernels: Sequence[Kernel], archs: Sequence[tuple[Sequence[Function], Collection[str]]]
) -> list[Kernel]:
    """Add the tables of the kernels whose writes are known. `archs` has each arch's functions and shared symbols."""
    tables: dict[str, list[bytes]] = {kernel.symbol: [] for kernel in kernels if kernel.writes}
    params = {kernel.symbol: kernel.params for kernel in kernels}
    for functions, shared in archs:
        by_name, returning = {each.name: each for each in functions}, returning_functions(functions)
        sizes = {each.name: each.body.count(";") for each in functions}
        left = _FREE_INSTRUCTIONS + sum(sizes.values()) // _SHARE
        for symbol in sorted(tables.keys() & sizes, key=lambda symbol: (sizes[symbol], symbol)):
            left -= sizes[symbol]
            is_skipped = left < 0 or sizes[symbol] > _MAX_INSTRUCTIONS
            tables[symbol].append(b"" if is_skipped else _table(by_name[symbol], params[symbol], shared, returning))
    known = {symbol: tuple(dict.fromkeys(each)) for symbol, each in tables.items() if all(each)}
    return [kernel._replace(accesses=known.get(kernel.symbol, ())) for kernel in kernels]
