"""Finds the parameters and fields through which a kernel may store."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jitcache.core.cxx.params import Param
from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.core.signature import Kernel, Range, Writes
from jitcache.toolchain.ptx.flow import Flow, Value, span
from jitcache.toolchain.ptx.opcodes import Opcode, describe
from jitcache.toolchain.ptx.parser import Function, Operand

#: A call that is nested deeper than this, or is recursive, counts as a call of unknown code.
_MAX_DEPTH = 32
#: The driver's functions behind `printf` and `assert`.
_ONLY_PRINT = ("vprintf", "__assertfail")


class _Masks(NamedTuple):
    """The fields of `Writes`, as the masks that `flow` describes."""

    stored: int = 0
    escaped: int = 0
    indirect: int = 0
    elsewhere: int = False


class _Module:
    """The functions of one arch. Each device function is analysed once, when a call of it is first met."""

    def __init__(self, functions: Iterable[Function]) -> None:
        self.functions = {function.name: function for function in functions}
        self._summaries: dict[str, _Masks | None] = {}
        self._depth = 0

    def summary(self, name: str) -> _Masks | None:
        """What a device function does with its parameters, or None if that is not known."""
        if name not in self._summaries and name in self.functions and self._depth < _MAX_DEPTH:
            function, self._summaries[name] = self.functions[name], None
            wide = _laid_out(
                (each.size, span(0, each.size) * (each.size >= POINTER_SIZE)) for each in function.parameters
            )
            self._depth += 1
            self._summaries[name] = _Analysis(self, function, wide, wide).run()
            self._depth -= 1
        return self._summaries.get(name)


class _Analysis:
    """The analysis of one function. `pointers` and `tracked` are as for a `Flow`."""

    def __init__(self, module: _Module, function: Function, pointers: int, tracked: int) -> None:
        self._module, self._function, self._pointers = module, function, pointers
        self._flow = Flow(function.parameters, pointers, tracked)
        self._stored = self._escaped = self._indirect = self._elsewhere = 0
        #: For each variable that passes an argument or a result: the offset, size and register of each part of it.
        self._passed: dict[str, list[tuple[int | None, int, str]]] = defaultdict(list)

    def run(self) -> _Masks:
        instructions = self._function.instructions()
        opcodes = {name: describe(name) for name in {instruction.opcode for instruction in instructions}}
        # Any load can read a parameter that has a generic address, or the local one that a device function gives it.
        reads_anyhow = not self._function.is_kernel or any(name.startswith("cvta.param") for name in opcodes)
        followed = {name for name, opcode in opcodes.items() if _may_give_address(opcode, reads_anyhow)}
        acting = {name for name, opcode in opcodes.items() if opcode.role in ("store", "call", "unknown")}
        with_results = [each for each in instructions if each.opcode in followed]
        parsed = ((opcodes[each.opcode], each.operands()) for each in instructions if each.opcode in acting)
        effects = [(opcode, _relevant(opcode, operands, reads_anyhow)) for opcode, operands in parsed]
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
        return _Masks(self._stored, self._escaped & ~self._stored, self._indirect, self._elsewhere)

    def _escape(self, value: Value) -> None:
        self._escaped |= value.copied | value.derived | self._flow.reach(value)

    def _store(self, opcode: Opcode, target: Operand, others: Sequence[Operand]) -> None:
        flow = self._flow
        if opcode.space == "param" and target.names and others:
            offset, size = target.offset, opcode.size
            items = others[0].text.split(",")  # A vector may have numbers among its registers.
            for item, name in enumerate(others[0].names):
                is_placed = offset is not None and size and len(items) == len(others[0].names)
                self._passed[target.names[0]].append(((offset or 0) + item * size if is_placed else None, size, name))
            return
        address = flow.operand(target)
        if opcode.uses_tensor_map:
            self._stored |= address.at
            self._escaped |= address.within
            self._store_through_loaded(address)
        elif target.names:
            self._store_through(address, may_be_integer=True)
        for other in others:
            value = flow.operand(other)
            self._escape(Value(within=flow.reach(value)) if other.is_address else value)

    def _store_through(self, address: Value, may_be_integer: bool = False) -> None:
        """Record a store to an address. Integers and loaded values that are added to a pointer are only offsets."""
        self._stored |= address.copied & self._pointers & ~address.derived
        self._escaped |= address.derived
        if (address.copied | address.derived) & self._pointers:
            self._elsewhere |= address.is_foreign
        elif address.copied and may_be_integer and not (address.loaded or address.is_foreign):
            self._stored |= address.copied
        else:
            self._escaped |= address.copied
            self._indirect |= 0 if address.is_foreign else address.loaded
            self._elsewhere |= address.is_foreign or not address.loaded

    def _store_through_loaded(self, address: Value) -> None:
        """Record a store through a pointer or a tensor map that lies at an address."""
        self._indirect |= (address.copied & self._pointers) | address.loaded
        self._elsewhere |= address.is_foreign

    def _call(self, operands: Sequence[Operand]) -> None:
        """Record what a call does with its arguments. Those of unknown code escape."""
        name = operands[0].text.strip() if operands else ""
        arguments = operands[1].names if operands[1:] else []
        callee, summary = self._module.functions.get(name), self._module.summary(name)
        starts = itertools.accumulate((each.size for each in callee.parameters) if callee else (), initial=0)
        self._elsewhere |= summary.elsewhere if summary else name not in _ONLY_PRINT
        for argument in arguments:
            start = next(starts, None)
            self._escape(self._flow.value_of([argument]))  # That is for a register, which may be passed as it is.
            for offset, size, register in self._passed.pop(argument, ()):
                value = self._flow.value_of([register])
                if summary and start is not None and offset is not None and offset >= 0 and size >= POINTER_SIZE:
                    self._pass(value, summary, span(start + offset, size))
                else:
                    self._escape(value)

    def _pass(self, value: Value, summary: _Masks, part: int) -> None:
        """Record what a callee does with the value that it gets in the bytes `part` of its parameters."""
        self._escaped |= self._flow.reach(value)
        if summary.escaped & part:
            self._escape(value)
            self._elsewhere |= value.is_foreign
        if summary.stored & part:
            self._store_through(value)
        if summary.indirect & part:
            self._store_through_loaded(value)


def _may_give_address(opcode: Opcode, reads_anyhow: bool) -> bool:
    """Whether an instruction's result may be an address, or a part of a parameter."""
    if opcode.role == "load" or opcode.name == "atom":
        return opcode.is_wide or opcode.space == "param" or (reads_anyhow and opcode.space not in ("shared", "const"))
    return opcode.role in ("move", "compute")


def _relevant(opcode: Opcode, operands: list[Operand], reads_anyhow: bool) -> list[Operand]:
    """An instruction's operands without its results, and without the addresses that cannot matter."""
    if opcode.name == "atom" or (opcode.role == "call" and operands and operands[0].text[:1] == "("):
        del operands[:1]
    if opcode.role != "store" or not operands:
        return operands
    target, *others = operands
    if opcode.uses_tensor_map:
        return [target] if opcode.space == "global" else []
    is_private = opcode.space in ("shared", "local")
    return [Operand("[]", []) if is_private else target, *(x for x in others if reads_anyhow or not x.is_address)]


def _laid_out(parts: Iterable[tuple[int, int]]) -> int:
    """One mask from the size and the mask of each parameter."""
    mask = start = 0
    for size, part in parts:
        mask, start = mask | part << start, start + size
    return mask


def _pointer_bytes(param: Param) -> int:
    """The bytes of a parameter that are pointers, or of which nothing is known."""
    if (fields := param.fields) is None:
        return (
            span(0, param.size) if param.kind in ("pointer", "struct", "unknown") and param.size >= POINTER_SIZE else 0
        )
    mask = 0
    for field in fields:
        item = _pointer_bytes(field.param)
        for index in range(math.prod(field.shape) if item else 0):
            mask |= item << (field.offset + index * field.param.size)
    return mask


def _ranges(mask: int, params: Sequence[Param]) -> Iterator[Range]:
    for position, param in enumerate(params):
        if own := mask & span(0, param.size):
            yield from ((position, *run.span()) for run in re.finditer("1+", f"{own:b}"[::-1]))
        mask >>= param.size


def _writes_of(kernel: Kernel, modules: Sequence[_Module]) -> Writes | None:
    params, masks = kernel.params, _Masks()
    pointers = _laid_out((param.size, _pointer_bytes(param)) for param in params)
    is_wide = (param.size >= POINTER_SIZE and param.kind != "float" for param in params)
    tracked = _laid_out((param.size, span(0, param.size) * wide) for param, wide in zip(params, is_wide, strict=True))
    found = [(module, module.functions[kernel.symbol]) for module in modules if kernel.symbol in module.functions]
    for module, function in found:
        if [each.size for each in function.parameters] != [param.size for param in params]:
            return None
        masks = _Masks._make(map(int.__or__, masks, _Analysis(module, function, pointers, tracked).run()))
    stored, escaped, indirect = (tuple(_ranges(mask, params)) for mask in masks[:3])
    return Writes(stored, escaped, indirect, bool(masks.elsewhere)) if found else None


def with_writes(kernels: Iterable[Kernel], archs: Sequence[Sequence[Function]]) -> list[Kernel]:
    """Add what each kernel may write on any arch. `archs` has the functions of each, and none where there is no PTX."""
    modules = [_Module(functions) for functions in archs] if all(archs) else []
    return [kernel._replace(writes=_writes_of(kernel, modules)) for kernel in kernels]
