"""Executes a kernel symbolically, to find the address and the condition of each load and store.

Every block is visited once. A register holds a list of its assignments, each with the condition under which it ran.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jitcache.toolchain.ptx.arithmetic import Operation, integer_type, operation_for
from jitcache.toolchain.ptx.expressions import FALSE, TRUE, ZERO, Graph, Node
from jitcache.toolchain.ptx.loops import Loop, find_loops
from jitcache.toolchain.ptx.opcodes import Opcode, describe
from jitcache.toolchain.ptx.parser import Function, Instruction, integer
from jitcache.toolchain.ptx.renaming import basic_blocks

_SPECIAL = {
    f"%{name}.{axis}": (op, first + at)
    for name, op, first in (("ctaid", "index", 0), ("tid", "index", 3), ("nctaid", "size", 0), ("ntid", "size", 3))
    for at, axis in enumerate("xyz")
}
#: The instructions that access as many bytes as their type has, at the address that they are given.
_ACCESS = re.compile(r"(?:ldu?|st|atom|red)\.(?!async|bulk)(?!.*::cluster)")
_COPY = re.compile(r"cp\.async\.c[ag]\.")
_TILE = re.compile(r"wmma\.(?:load|store)\.([a-d])\..*\.m(\d+)n(\d+)k(\d+)\..*[fsu](8|16|32|64)$")
_TILE_AXES = {"a": "mk", "b": "kn", "c": "mn", "d": "mn"}
_REGISTER = re.compile(r"(?<![\w.$#])[A-Za-z_$%][\w$#]*")
_MAY_NOT_RETURN = re.compile(r"\b(?:trap|exit|brkpt|call)\b")

#: The condition under which a register was assigned, its value or a function that gives that, and what came before.
Assignment = tuple[Node, "Node | Callable[[], Node]", "Assignment | None"]


class Access(NamedTuple):
    """A load or a store."""

    condition: Node
    address: Node
    opcode: Opcode
    is_store: bool
    #: The items that are loaded or stored, of which a vector has several.
    values: Sequence[Node]


class Execution:
    """The accesses of one kernel. `shared` names dynamic shared memory, and `returning` the functions that return."""

    def __init__(self, kernel: Function, shared: Collection[str], returning: Collection[str]) -> None:
        self.graph = graph = Graph()
        self.accesses: list[Access] = []
        #: The values that the code has converted to global addresses.
        self.converted: set[Node] = set()
        self._returning, self._sizes = returning, [each.size for each in kernel.parameters]
        known = {each.name: graph.node("parameter", (), at) for at, each in enumerate(kernel.parameters)}
        known |= dict.fromkeys(shared, graph.node("shared")) | {"WARP_SZ": graph.constant(32)}
        self._registers: dict[str, Assignment] = {name: (TRUE, node, None) for name, node in known.items()}
        required = re.search(r"\.reqntid\s+([\d\s,]+)", kernel.directives)
        #: The sizes of a block, if the kernel fixes them. A launch may then give a block of one thread instead.
        self._block = [*map(int, re.findall(r"\d+", required[1])), 1, 1] if required else []
        self._has_shared = any(name in kernel.body for name in shared)
        #: The condition under which the current instruction runs.
        self._condition = TRUE
        self._blocks = basic_blocks(kernel.instructions())[0]
        self._code = [[(each, each.texts()) for each in block if each.opcode != ":"] for block in self._blocks]
        self._labels: dict[str, int | None] = {}
        for at, block in enumerate(self._blocks):
            if block and block[0].opcode == ":":  # A branch to a label that inner blocks repeat is not followed.
                self._labels[block[0].text] = None if block[0].text in self._labels else at
        self._order, self._loops = find_loops([self._successors(at) for at in range(len(self._blocks))])

    def run(self) -> None:
        """Fill `accesses`, or raise `TooComplex`."""
        self._run_blocks(self._order, TRUE, 0)

    def _successors(self, at: int) -> list[int]:
        last = self._blocks[at][-1] if self._blocks[at] else Instruction("", "", "", {})
        name = describe(last.opcode).name
        goes_on = at + 1 < len(self._blocks) and (last.guard or name not in ("bra", "brx", "ret", "exit", "trap"))
        target = self._labels.get(last.text.strip()) if name == "bra" else None
        return [each for each in (target, at + 1 if goes_on else None) if each is not None]

    def _run_blocks(self, order: Sequence[int], condition: Node, depth: int) -> dict[int, Node]:
        """Execute the function or a loop's body. Return the condition of each way out of it, or back to its start."""
        arrivals = {order[0]: condition}
        for at in order:
            if (condition := arrivals.pop(at, FALSE)) is FALSE:
                continue
            is_inner = at in self._loops and not (depth and at == order[0])
            for target, taken in self._run_loop(at, condition, depth) if is_inner else self._run_block(at, condition):
                arrivals[target] = self.graph.either(taken, arrivals.get(target, FALSE))
        return arrivals

    def _run_loop(self, first: int, entered: Node, depth: int) -> Iterable[tuple[int, Node]]:
        graph, registers, loop = self.graph, self._registers, Loop(self.graph, depth)
        order = [at for at in self._order if at in self._loops[first]]
        targets = (operands[0] for at in order for _, operands in self._code[at])
        assigned = (name for target in targets for name in _registers_in(target))
        before = {name: registers.get(name) for name in assigned}
        values = {name: self._read(old, entered) for name, old in before.items() if old}
        starts = {name: (loop.carry(value), value) for name, value in values.items()}
        registers.update((name, (TRUE, node, None)) for name, (node, _) in starts.items())
        exits = self._run_blocks(order, entered, depth + 1)
        repeats = exits.pop(first, FALSE)
        carried = {node: (start, self._read(registers[name], repeats)) for name, (node, start) in starts.items()}
        at_exit = loop.close(carried, graph.given(repeats, entered))
        leaves = graph.both(entered, graph.negated(repeats))

        def after(assignment: Assignment | None) -> Node:
            return at_exit(self._read(assignment, leaves))

        for name, old in before.items():
            registers[name] = entered, functools.partial(after, registers.get(name)), old
        taken = ((target, graph.given(condition, leaves)) for target, condition in exits.items())
        return [(target, graph.both(entered, graph.truth(at_exit(condition)))) for target, condition in taken]

    def _run_block(self, at: int, condition: Node) -> Iterable[tuple[int, Node]]:
        graph, ways = self.graph, []
        for instruction, operands in self._code[at]:
            self._condition = condition
            if instruction.guard:
                (guard,) = instruction._replace(text=instruction.guard).texts()
                self._condition = graph.both(condition, graph.truth(self._value(guard)))
                if self._condition is FALSE:
                    continue
            run, detail = _decode(instruction.opcode)
            if run(self, detail, operands) is False:
                condition = graph.both(condition, graph.negated(self._condition))
                if detail == "bra" and (target := self._labels.get(instruction.text.strip())) is not None:
                    ways.append((target, self._condition))
                if condition is FALSE:
                    return ways
        return [*ways, (at + 1, condition)]

    def _read(self, assignment: Assignment | None, condition: Node) -> Node:
        """A register's value where `condition` holds."""
        graph = self.graph
        while assignment:
            assigned, value, assignment = assignment
            if assigned is not condition and (assigned := graph.given(assigned, condition)) is not TRUE:
                if assigned is FALSE:
                    continue
                earlier = self._read(assignment, graph.both(condition, graph.negated(assigned)))
                return graph.select(assigned, value if isinstance(value, Node) else value(), earlier)
            return value if isinstance(value, Node) else value()
        return graph.new()

    def _write(self, name: str, value: Node) -> None:
        old = self._registers.get(name)
        self._registers[name] = self._condition, value, old[2] if old and old[0] is self._condition else old

    def _write_all(self, operand: str, values: Sequence[Node] = ()) -> None:
        """Assign the registers in an operand. They become unknown unless there is a value for each."""
        names = _registers_in(operand)
        is_known = len(names) == len(values) and "." not in operand
        for at, name in enumerate(names):
            self._write(name, values[at] if is_known else self.graph.new())

    def _value(self, operand: str) -> Node:
        if (assignment := self._registers.get(operand)) is None:
            return self._other_value(operand)
        value = assignment[1]
        is_plain = (assignment[0] is self._condition or assignment[0] is TRUE) and type(value) is Node
        return value if is_plain else self._read(assignment, self._condition)  # type: ignore[return-value]

    def _other_value(self, operand: str) -> Node:
        """The value of an operand that is not an assigned register. For one in brackets, that is the address."""
        graph = self.graph
        if operand[:1] == "!":
            return graph.negated(graph.truth(self._value(operand[1:])))
        if operand[:1] == "[" or "+" in operand[1:]:
            name, plus, added = operand.strip("[]").partition("+")
            return graph.add(self._value(name), self._value(added)) if plus else self._value(name)
        if (number := integer(operand)) is not None:
            value = graph.constant(number)
        elif operand in _SPECIAL:
            op, number = _SPECIAL[operand]
            fixed = self._block[number - 3 :] if op == "size" and number >= 3 else ()
            value = graph.constant(fixed[0]) if fixed else graph.node(op, (), number)
        elif operand == "%laneid":
            value = ZERO
            for axis in "zyx":
                value = graph.apply("mul", (value, self._value(f"%ntid.{axis}")))
                value = graph.add(value, self._value(f"%tid.{axis}"))
            value = graph.node("and", (value, graph.constant(31)))
        else:
            return graph.new(loaded=0)
        self._registers[operand] = TRUE, value, None
        return value

    def _items(self, operand: str) -> list[Node]:
        """The values of an operand that may be a vector."""
        return list(map(self._value, operand.strip("{}").split(",")))

    # Each method that follows executes one kind of instruction. It returns False if the next one may not follow.

    def _leave(self, name: str, operands: Sequence[str]) -> bool:
        return False

    def _call(self, _: None, operands: Sequence[str]) -> bool:
        has_result = operands[0][:1] == "(" and len(operands) > 1
        self._write_all(operands[0] * has_result)
        return operands[has_result] in self._returning

    def _other(self, _: None, operands: Sequence[str]) -> None:
        self._write_all(operands[0])

    def _convert_address(self, space: str, operands: Sequence[str]) -> None:
        value = self._value(operands[-1])
        if space == "global":
            self.converted.add(value)
        self._write_all(operands[0], [value])

    def _move(self, bits: int, operands: Sequence[str]) -> None:
        graph, values, count = self.graph, self._items(operands[-1]), operands[0].count(",") + 1
        if len(values) > 1:
            values = [graph.data(values, bits // 8)]
        elif count > 1 and (values[0].op == "data" or bits > 64):
            values = [graph.new("data", tuple(values) * (values[0].detail == "loaded")) for _ in range(count)]
        elif count > 1:
            values = [
                graph.node("shr", (values[0], graph.constant(at * bits // count)), (bits, 0)) for at in range(count)
            ]
        self._write_all(operands[0], values)

    def _compute(self, operation: Operation, operands: Sequence[str]) -> None:
        target, *sources = operands
        values = list(map(self._value, sources))
        if operation.formula and operation.sources == len(values):
            for value in () if operation.takes_data else values:
                if value.op == "data":
                    break
            else:
                return self._write_one(target, operation.formula(self.graph, *values))
        return self._write_one(target, self.graph.data(operation.passed_on(values), operation.pack))

    def _write_one(self, operand: str, value: Node) -> None:
        if operand[:1] == "%" and operand[1:].isalnum():
            self._write(operand, value)
        else:
            self._write_all(operand, [value])

    def _load_parameter(self, opcode: str, operands: Sequence[str]) -> None:
        graph, kind = self.graph, integer_type(opcode.rpartition(".")[2])
        base, start = graph.without_constant(self._value(operands[-1]))
        size, values = describe(opcode).size, []
        for offset in range(start, start + size * describe(opcode).lanes, size or 1):
            if kind and base.op == "parameter" and offset + size <= self._sizes[base.detail]:
                value = graph.node("input", (), (base.detail, offset, size))
                values.append(graph.extend(value, *kind) if kind[1] else value)
        self._write_all(operands[0], values)

    def _load(self, opcode: Opcode, operands: Sequence[str]) -> None:
        address = self._value(operands[1]) if operands[1:] else self.graph.new()
        values = [self.graph.new("data", (address,), "loaded") for _ in range(opcode.lanes)]
        if "_" not in operands[0].strip("{}").split(","):
            self._note(opcode, address, False, values)
        self._write_all(operands[0], values)

    def _store(self, opcode: Opcode, operands: Sequence[str]) -> None:
        at = opcode.name == "atom"
        if len(operands) > at + 1 and "_" not in operands[at + 1].strip("{}").split(","):
            self._note(opcode, self._value(operands[at]), True, self._items(operands[at + 1]))
        self._write_all(operands[0])

    def _copy(self, opcode: Opcode, operands: Sequence[str]) -> None:
        if len(operands) > 2 and (size := integer(operands[2])) in (4, 8, 16):
            self._note(opcode._replace(size=size), self._value(operands[0]), True, [ZERO])
            if len(operands) == 3:  # A further operand may cut the load short.
                self._note(opcode._replace(size=size, space="global"), self._value(operands[1]), False, [ZERO])

    def _access_tile(self, detail: tuple[Opcode, int, int], operands: Sequence[str]) -> None:
        """Note the first and the last element of a matrix for the tensor cores, whose lines are a stride apart."""
        graph, (opcode, lines, length) = self.graph, detail
        if len(operands) > 1:
            first = self._value(operands[opcode.role == "load"])
            stride = graph.extend(self._value(operands[2]), 32, 0) if operands[2:] else graph.constant(length)
            line = graph.add(first, graph.apply("mul", (stride, graph.constant((lines - 1) * opcode.size))))
            for address in (first, graph.add(line, graph.constant((length - 1) * opcode.size))):
                self._note(opcode, address, opcode.role == "store", [ZERO])
        self._write_all(operands[0])

    def _note(self, opcode: Opcode, address: Node, is_store: bool, values: Sequence[Node]) -> None:
        if len(values) == opcode.lanes and (opcode.space != "shared" or self._has_shared):
            values = [value if value.loaded <= opcode.size else ZERO for value in values]
            self.accesses.append(Access(self._condition, address, opcode, is_store, values))


def returning_functions(functions: Iterable[Function]) -> set[str]:
    """The names of the functions whose calls are sure to return."""
    return {"vprintf", *(each.name for each in functions if not (each.is_kernel or _MAY_NOT_RETURN.search(each.body)))}


@functools.lru_cache(maxsize=4096)
def _decode(text: str) -> tuple[Callable[..., bool | None], object]:
    """The method that executes the instructions with this opcode, and its first argument."""
    opcode = describe(text)
    if opcode.name in ("bra", "brx", "ret", "exit", "trap", "brkpt"):
        return Execution._leave, opcode.name
    if opcode.role == "call":
        return Execution._call, None
    if opcode.name == "ld" and opcode.space == "param":
        return Execution._load_parameter, text
    if _ACCESS.match(text) and opcode.size and opcode.space in ("", "global", "shared"):
        return Execution._store if opcode.role == "store" else Execution._load, opcode
    if _COPY.match(text):
        return Execution._copy, opcode
    if (tile := _TILE.match(text)) and opcode.space in ("", "global", "shared"):
        sizes = dict(zip("mnk", map(int, tile.groups()[1:4]), strict=True))
        lines, length = (sizes[each] for each in _TILE_AXES[tile[1]][:: 1 if ".row" in text else -1])
        return Execution._access_tile, (opcode._replace(size=int(tile[5]) // 8), lines, length)
    if opcode.name == "cvta" and opcode.space in ("global", "shared", "param") and "::cluster" not in text:
        return Execution._convert_address, opcode.space
    if opcode.name == "mov" and text.count(".") == 1 and opcode.size:
        return Execution._move, 8 * opcode.size
    if (operation := operation_for(text)).formula or operation.passes_on != "none":
        return Execution._compute, operation
    return Execution._other, None


def _registers_in(operand: str) -> list[str]:
    """The registers that an instruction assigns if this is its first operand."""
    if operand[:1] == "%" and operand[1:].isalnum():
        return [operand]
    return [] if operand[:1] == "[" else _REGISTER.findall(operand)
