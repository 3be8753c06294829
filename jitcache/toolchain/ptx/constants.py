"""Reads what a kernel stores, if it does nothing but store constants through its one pointer."""

from __future__ import annotations

import re
import struct

from jitcache.core.cxx.floats import pack_bfloat16, pack_float
from jitcache.toolchain.ptx.parser import Function, Operand

#: The toolkit converts to its 16-bit floats in assembly, which the optimiser leaves as it is.
_TO_SMALL_FLOAT = re.compile(r"cvt\.rn\.(?P<target>b?f16)\.(?P<kind>[fsu])(?P<bits>16|32|64)")
_FLOAT = re.compile(r"0[fd]([\dA-Fa-f]+)")


def stored_constants(kernel: Function) -> dict[int, int | str] | None:
    """The bits or the symbol that a kernel stores at each offset. None if it does anything else.

    A store of a register that was never assigned, as for a struct's padding, is left out.
    """
    registers: dict[str, int | str] = {}
    stored: dict[int, int | str] = {}

    def value_of(operand: Operand) -> int | str | None:
        if operand.names and operand.names[0].startswith("%"):
            return registers.get(operand.names[0])
        bits = _FLOAT.fullmatch(operand.text)
        return int(bits[1], 16) if bits else operand.text if operand.number is None else operand.number

    for instruction in kernel.instructions():
        opcode, operands = instruction.opcode, instruction.operands()
        if opcode.startswith(("ld.param.", "cvta.to.global.")) or opcode in ("ret", ":"):
            continue
        if instruction.guard or len(operands) < 2 or "{" in instruction.text:
            return None
        target, value, *others = operands[0], *map(value_of, operands[1:])
        if opcode.startswith("st.volatile.") and target.offset is not None:
            if value is not None:
                stored[target.offset] = value
        elif value is None:
            return None
        elif opcode.startswith("mov."):
            registers[target.names[0]] = value
        elif opcode == "shr.u16" and isinstance(value, int) and isinstance(others[0], int):
            registers[target.names[0]] = (value & 0xFFFF) >> others[0]
        elif (conversion := _TO_SMALL_FLOAT.fullmatch(opcode)) and isinstance(value, int):
            registers[target.names[0]] = _converted(value, conversion)
        else:
            return None
    return stored


def _converted(bits: int, conversion: re.Match[str]) -> int:
    kind, size = conversion["kind"], int(conversion["bits"]) // 8
    data = (bits % (1 << 8 * size)).to_bytes(size, "little")
    if kind == "f":
        (number,) = struct.unpack({2: "<e", 4: "<f", 8: "<d"}[size], data)
    else:
        number = float(int.from_bytes(data, "little", signed=kind == "s"))
    packed = pack_bfloat16(number) if conversion["target"] == "bf16" else pack_float("<e", number)
    return int.from_bytes(packed, "little")
