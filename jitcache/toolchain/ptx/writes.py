"""Finds the parameters and fields through which a kernel may store."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jitcache.core.cxx.parameter import Param
from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.core.kernel import Kernel, Range, Writes
from jitcache.toolchain.ptx.flow import NOTHING, STAGED, VARIABLE, Flow, Value, span
from jitcache.toolchain.ptx.opcodes import Opcode, describe
from jitcache.toolchain.ptx.parser import Function, Instruction, Operand
from jitcache.toolchain.ptx.renaming import renamed

#: A call that is nested deeper than this, or is recursive, counts as a call of unknown code.
_MAX_DEPTH = 32
#: A device function is analysed again for each new choice of which arguments are pointers, up to this many times.
#: After that, every parameter of 8 bytes or more is taken for a pointer.
_MAX_SUMMARIES = 4
#: The most instructions and registers for which a second pass is made. Beyond that, pointers that share a register
#: count as escaped.
_MAX_INSTRUCTIONS, _MAX_REGISTERS = 2000, 32
#: The driver's functions behind `printf` and `assert`.
_ONLY_PRINT = ("vprintf", "__assertfail")


class _Effects(NamedTuple):
    """What a function does. The first three are the fields of `Writes`, as the bit masks that `flow` describes."""

    stored: int = 0
    escaped: int = 0
    indirect: int = 0
    #: The origins of the addresses that it stores to, and of the values that it lets escape.
    targets: int = 0
    sources: int = 0
    #: The pointers through which it loaded the 64-bit values that it puts in shared or local memory.
    staged: int = 0


class _Module:
    """The functions of one arch. A device function is analysed when a call of it is first met."""

    def __init__(self, functions: Iterable[Function]) -> None:
        self.functions = {function.name: function for function in functions}
        self._summaries: dict[str, dict[int, _Effects]] = defaultdict(dict)
        self._calling: list[str] = []

    def summary(self, name: str, pointers: int) -> _Effects | None:
        """What a device function does if those bytes of its parameters are pointers. None if that is not known."""
        if name not in self.functions or name in self._calling or len(self._calling) >= _MAX_DEPTH:
            return None
        function, known = self.functions[name], self._summaries[name]
        sizes = [each.size for each in function.parameters]
        wide = _concatenated((size, span(0, size) if size >= POINTER_SIZE else 0) for size in sizes)
        pointers = pointers & wide if pointers & wide in known or len(known) < _MAX_SUMMARIES else wide
        if pointers not in known:
            self._calling.append(name)
            known[pointers] = self.analyse(function, pointers, wide)
            self._calling.pop()
        return known[pointers]

    def analyse(self, function: Function, pointers: int, tracked: int) -> _Effects:
        """What a function does. Its branches are followed only if a register holds several pointers in turn."""
        instructions, flow = function.instructions(), Flow(function.parameters, pointers, tracked)
        effects = _Analysis(self, flow, pointers).run(instructions, function.is_kernel)
        if not (registers := flow.reused_registers(effects.stored | effects.escaped)):
            return effects
        if len(instructions) <= _MAX_INSTRUCTIONS and len(registers) <= _MAX_REGISTERS:
            again = _Analysis(self, Flow(function.parameters, pointers, tracked), pointers)
            return again.run(renamed(instructions, registers), function.is_kernel)
        unsure = effects.stored & flow.value_of(registers).copied
        return effects._replace(stored=effects.stored & ~unsure, escaped=effects.escaped | unsure)


class _Analysis:
    """One pass over a function's stores, calls and unknown instructions. `pointers` are those of the `Flow`."""

    def __init__(self, module: _Module, flow: Flow, pointers: int) -> None:
        self._module, self._flow, self._pointers = module, flow, pointers
        self._stored = self._escaped = self._indirect = self._targets = self._sources = self._staged = 0
        #: For each variable that passes an argument or a result: the offset, size and register of each part of it.
        self._passed: dict[str, list[tuple[int | None, int, str]]] = defaultdict(list)

    def run(self, instructions: Sequence[Instruction], is_kernel: bool) -> _Effects:
        opcodes = {name: describe(name) for name in {instruction.opcode for instruction in instructions}}
        # Any load can read a parameter that has a generic address, or the local one that a device function gives it.
        params_in_memory = not is_kernel or any(name.startswith("cvta.param") for name in opcodes)
        followed = {name for name, opcode in opcodes.items() if _may_give_address(opcode, params_in_memory)}
        with_effects = {name for name, opcode in opcodes.items() if opcode.role in ("store", "call", "unknown")}
        with_results = [each for each in instructions if each.opcode in followed]
        parsed = ((opcodes[each.opcode], each.operands()) for each in instructions if each.opcode in with_effects)
        effects = [(opcode, _relevant(opcode, operands, params_in_memory)) for opcode, operands in parsed]
        names = {name: None for _, operands in effects for operand in operands for name in operand.names}
        self._flow.solve(with_results, names)
        for opcode, operands in effects:
            if opcode.role == "call":
                self._call(operands)
            elif opcode.role == "store" and operands and operands[0].is_address:
                self._store(opcode, operands[0], operands[1:])
            else:
                self._escape(self._flow.value_of(name for operand in operands for name in operand.names))
        # What no call has taken is the function's own result, or was written into one of its parameters.
        self._escape(self._flow.value_of(name for parts in self._passed.values() for _, _, name in parts))
        escaped = self._escaped & ~self._stored
        return _Effects(self._stored, escaped, self._indirect, self._targets, self._sources, self._staged)

    def _escape(self, value: Value) -> None:
        if value is not NOTHING:
            self._escaped |= value.copied | value.derived | value.picked | self._flow.reach(value)
            self._sources |= value.origins

    def _store(self, opcode: Opcode, target: Operand, others: Sequence[Operand]) -> None:
        flow = self._flow
        if opcode.space == "param" and target.names and others:
            offset, size, names = target.offset, opcode.size, others[0].names
            for item, name in enumerate(names):  # A vector may have numbers among its registers.
                place = offset + item * size if offset is not None and len(names) == opcode.lanes else None
                self._passed[target.names[0]].append((place, size, name))
            return
        address = flow.operand(target)
        if opcode.uses_tensor_map:
            self._stored |= address.at
            self._escaped |= address.within
            self._indirect |= address.within & ~self._pointers
            self._store_through_loaded(address)
        elif target.names:
            self._store_through(address)
        for other in others:
            value = flow.operand(other)
            self._escape(Value(within=flow.reach(value)) if other.is_address else value)
            if opcode.space in ("shared", "local") and opcode.size == POINTER_SIZE:
                self._staged |= value.loaded

    def _store_through(self, address: Value) -> None:
        """Note a store to an address. Integers and loaded values that are added to a pointer are only offsets."""
        self._stored |= address.copied & self._pointers & ~address.derived
        self._escaped |= address.derived | address.picked
        self._targets |= address.origins
        if (address.copied | address.derived | address.picked) & self._pointers or address.origins:
            self._escaped |= 0 if address.copied & self._pointers else address.copied
        elif address.loaded:
            self._indirect |= address.loaded
            self._escaped |= address.copied
        else:
            self._stored |= address.copied  # An integer is the address.
            self._targets |= 0 if address.copied or address.at or address.within else VARIABLE

    def _store_through_loaded(self, address: Value) -> None:
        """Note a store through a pointer or a tensor map that lies at an address."""
        self._indirect |= ((address.copied | address.picked) & self._pointers) | address.loaded
        self._targets |= (address.origins & VARIABLE) | (STAGED if address.origins & ~VARIABLE else 0)

    def _call(self, operands: Sequence[Operand]) -> None:
        """Note what a call does with its arguments. Those of unknown code escape."""
        name = operands[0].text.strip() if operands else ""
        callee, parts, pointers = self._module.functions.get(name), [], 0
        starts = itertools.accumulate((each.size for each in callee.parameters) if callee else (), initial=0)
        for argument in operands[1].names if operands[1:] else ():
            start = next(starts, None)
            self._escape(self._flow.value_of([argument])._replace(origins=0))  # A register may be passed as it is.
            for offset, size, register in self._passed.pop(argument, ()):
                value = self._flow.value_of([register])
                if start is None or offset is None or offset < 0 or size < POINTER_SIZE:
                    self._escape(value)
                    continue
                parts.append((value, part := span(start + offset, size)))
                pointers |= part if any(value._replace(copied=value.copied & self._pointers)) else 0
        summary = self._module.summary(name, pointers)
        if summary is None:
            summary = _Effects(escaped=-1, targets=0 if name in _ONLY_PRINT else VARIABLE)
        self._targets |= summary.targets
        self._sources |= summary.sources
        for value, part in parts:
            self._escape(value if summary.escaped & part else Value(within=self._flow.reach(value)))
            if summary.stored & part:
                self._store_through(value)
            if summary.indirect & part:
                self._store_through_loaded(value)


def _may_give_address(opcode: Opcode, params_in_memory: bool) -> bool:
    """Whether an instruction's result may be an address, or a part of a parameter."""
    if opcode.role == "load" or opcode.name == "atom":
        return (
            opcode.is_wide or opcode.space == "param" or (params_in_memory and opcode.space not in ("shared", "const"))
        )
    return opcode.role in ("move", "compute")


def _relevant(opcode: Opcode, operands: list[Operand], params_in_memory: bool) -> list[Operand]:
    """An instruction's operands without its results, and without the addresses that cannot matter."""
    if opcode.name == "atom" or (opcode.role == "call" and operands and operands[0].text[:1] == "("):
        del operands[:1]
    if opcode.role != "store" or not operands:
        return operands
    target, *others = operands
    if opcode.uses_tensor_map:
        return [target] if opcode.space == "global" else []
    is_private = opcode.space in ("shared", "local")
    return [
        Operand("[]", []) if is_private else target,
        *(x for x in others if params_in_memory or not x.is_address),
    ]


def _concatenated(parts: Iterable[tuple[int, int]]) -> int:
    """One bit mask for all parameters, from the size and the bit mask of each."""
    mask = start = 0
    for size, part in parts:
        mask, start = mask | part << start, start + size
    return mask


def pointer_bytes(param: Param) -> int:
    """The bytes of a parameter that are pointers, or of which nothing is known."""
    if (fields := param.fields) is None:
        may_be_pointer = param.kind in ("pointer", "struct", "unknown") and param.size >= POINTER_SIZE
        return span(0, param.size) if may_be_pointer else 0
    mask = 0
    for field in fields:
        item = pointer_bytes(field.param)
        for index in range(math.prod(field.shape) if item else 0):
            mask |= item << (field.offset + index * field.param.size)
    return mask


def _ranges(mask: int, params: Sequence[Param]) -> Iterator[Range]:
    """The runs of set bits in a bit mask, each within one parameter."""
    for position, param in enumerate(params):
        if own := mask & span(0, param.size):
            yield from ((position, *run.span()) for run in re.finditer("1+", f"{own:b}"[::-1]))
        mask >>= param.size


def _writes_of(kernel: Kernel, modules: Sequence[_Module]) -> Writes | None:
    params, total = kernel.params, _Effects()
    pointers = _concatenated((param.size, pointer_bytes(param)) for param in params)
    tracked = _concatenated(
        (param.size, span(0, param.size) if param.size >= POINTER_SIZE and param.kind != "float" else 0)
        for param in params
    )
    found = [(module, module.functions[kernel.symbol]) for module in modules if kernel.symbol in module.functions]
    for module, function in found:
        if [each.size for each in function.parameters] != [param.size for param in params]:
            return None
        total = _Effects._make(map(int.__or__, total, module.analyse(function, pointers, tracked)))
    elsewhere = total.targets & VARIABLE
    if total.targets & STAGED:  # The address was put in memory, from a variable, a parameter or a table of addresses.
        elsewhere |= total.sources & VARIABLE
        total = total if total.escaped & pointers else total._replace(indirect=total.indirect | total.staged)
    stored, escaped, indirect = (tuple(_ranges(mask, params)) for mask in total[:3])
    return Writes(stored, escaped, indirect, bool(elsewhere), bool(total.sources & VARIABLE)) if found else None


def with_writes(kernels: Iterable[Kernel], archs: Sequence[Sequence[Function]]) -> list[Kernel]:
    """Add what each kernel may write on any arch. `archs` has the functions of each, and none where there is no PTX."""
    modules = [_Module(functions) for functions in archs] if all(archs) else []
    return [kernel._replace(writes=_writes_of(kernel, modules)) for kernel in kernels]
