"""Gives each assignment of a register a name of its own, by following the function's branches.

A compiler may use one register for two pointers in turn. After renaming, an instruction sees only the assignments
that can reach it, as in static single assignment form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from jitcache.toolchain.ptx.opcodes import describe
from jitcache.toolchain.ptx.parser import Instruction

_ENDS = ("bra", "brx", "ret", "exit", "trap")


def _move(target: str, source: str) -> Instruction:
    return Instruction("", "mov.b64", "a, b", {"a": target, "b": source})


def basic_blocks(instructions: Sequence[Instruction]) -> tuple[list[list[Instruction]], list[list[int]]]:
    """The runs of instructions that have no branch in or out, and for each, those that can come just before it."""
    blocks: list[list[Instruction]] = [[]]
    labelled = defaultdict(list)  # Inner blocks may repeat a label. A branch is then taken to go to each of them.
    for instruction in instructions:
        if instruction.opcode == ":":
            labelled[instruction.text].append(len(blocks))
            blocks.append([])
        blocks[-1].append(instruction)
        if describe(instruction.opcode).name in _ENDS:
            blocks.append([])
    predecessors: list[list[int]] = [[] for _ in blocks]
    for index, block in enumerate(blocks):
        name = describe(block[-1].opcode).name if block else ""
        labels = list(labelled) if name == "brx" else [block[-1].text.strip()] if name == "bra" else []
        targets = [target for label in labels for target in labelled.get(label, ())]
        if index + 1 < len(blocks) and (name not in _ENDS or block[-1].guard):
            targets.append(index + 1)
        for target in targets:
            predecessors[target].append(index)
    return blocks, predecessors


def _renamed_block(
    block: Sequence[Instruction], index: int, current: dict[str, str], wanted: set[str]
) -> Iterator[Instruction]:
    """Rename one block. `current` has each register's name, and is updated. `wanted` gets the names that are used."""
    for position, instruction in enumerate(block):
        if not instruction.scope and not any(name in instruction.text for name in current):
            yield instruction
            continue
        operands = instruction.operands()
        opcode = describe(instruction.opcode)
        has_result = opcode.role in ("move", "compute", "load") or opcode.name == "atom"
        keeps_old = instruction.guard or (operands and "." in operands[0].text)  # As when it sets `vector.x`.
        results = operands.pop(0).names if operands and has_result else []
        sources = [name for operand in operands for name in operand.names]
        renamed = {name: current[name] for name in sources if name in current}
        for name in (each for each in results if each in current):
            # An instruction has one name for a register. If it also reads or keeps the old value, that is moved in.
            new = f"{name}@{index}.{position}"
            if name in sources or keeps_old:
                wanted.add(current[name])
                yield _move(new, current[name])
            renamed[name] = current[name] = new
        wanted.update(renamed.values())
        if renamed:
            inner = {short: renamed.get(full, full) for short, full in instruction.scope.items()}
            instruction = instruction._replace(scope=renamed | inner)
        yield instruction


def renamed(instructions: Sequence[Instruction], registers: Collection[str]) -> list[Instruction]:
    """The instructions with these registers renamed, and with moves that join the names where branches meet."""
    blocks, predecessors = basic_blocks(instructions)
    at_exit = [{name: f"{name}@{index}" for name in registers} for index in range(len(blocks))]
    at_entry = {new: (name, index) for index, names in enumerate(at_exit) for name, new in names.items()}
    wanted: set[str] = set()
    result = [each for at, block in enumerate(blocks) for each in _renamed_block(block, at, at_exit[at], wanted)]
    queue = sorted(wanted)
    for new in queue:  # The list grows.
        name, index = at_entry.get(new, ("", 0))
        for old in [at_exit[before][name] for before in predecessors[index]] if name else ():
            result.append(_move(new, old))
            if old not in wanted:
                wanted.add(old)
                queue.append(old)
    return result
