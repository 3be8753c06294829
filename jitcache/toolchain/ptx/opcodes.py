"""What each PTX instruction does with the addresses that it is given."""

from __future__ import annotations

import functools
import re
from typing import Literal, NamedTuple

from jitcache.core.cxx.types import POINTER_SIZE

#: "none"     It stores nothing, and its result cannot be or hold an address.
#: "move"     Its result is one of its operands, perhaps with an offset or other low bits.
#: "compute"  Its result is some other function of its operands.
#: "load"     Its result comes from memory.
#: "store"    It writes at its first address. It may also load there, or read a second address.
#: "call", and "unknown" for any instruction that is not listed.
Role = Literal["none", "move", "compute", "load", "store", "call", "unknown"]

_ROLES: dict[Role, str] = {
    "none": """
        : activemask applypriority bar barrier bra brkpt brx cos createpolicy elect ex2 exit fence getctarank
        griddepcontrol isspacep istypep lg2 match membar mma nanosleep pmevent prefetch prefetchu ret set setmaxnreg
        setp sin tanh testp trap vote wgmma wmma.mma cp.async.commit_group cp.async.wait_all cp.async.wait_group
        cp.async.bulk.commit_group cp.async.bulk.wait_group cp.async.bulk.prefetch cp.async.mbarrier mbarrier
    """,
    "move": "add addc and cvt cvta mad madc mapa mov or selp shfl sub subc",
    "compute": """
        abs bfe bfi bfind bmsk brev clz cnot copysign div dp2a dp4a fma fns lop3 mad24 max min movmatrix mul mul24 neg
        not popc prmt rcp redux rem rsqrt sad shf shl shr slct sqrt szext xor
    """,
    "load": "ld ldmatrix ldu multimem.ld_reduce suld suq tex tld4 txq wmma.load",
    "store": """
        atom cp.async cp.reduce.async.bulk discard multimem.red multimem.st red st stmatrix sured sust
        tensormap.cp_fenceproxy tensormap.replace wmma.store
    """,
    "call": "call",
}
_ROLE_BY_NAME = {name: role for role, names in _ROLES.items() for name in names.split()}
#: The instructions that keep the bits of a float. The result of arithmetic on floats is never taken for an address.
_KEEP_BITS = ("mov", "selp", "shfl", "slct")
_NOT_INTEGER = re.compile(r"\.(?:f64|t?f32|b?f16|e\dm\d|pred)")
_SPACE = re.compile(r"\.(global|shared|local|param|const)\b")
_TYPE = re.compile(r"\.b?[busf](\d+)(x2)?\b")


class Opcode(NamedTuple):
    #: Its first word, such as `ld`.
    name: str
    role: Role
    #: The state space of its first address, or "" for a generic one.
    space: str
    #: The bytes in one value of its last type, or 0 if it has none.
    size: int
    #: How many values it moves at once.
    lanes: int
    #: Whether it moves enough bytes at once for an address.
    is_wide: bool
    #: Whether its first address is that of a tensor map, which tells where the data is.
    uses_tensor_map: bool


@functools.lru_cache(maxsize=4096)
def describe(opcode: str) -> Opcode:
    """What an opcode such as `st.global.v4.f32` does. The longest start of it that is listed gives its role."""
    words = opcode.split(".")
    starts = (".".join(words[:count]) for count in range(4, 0, -1))
    role: Role = next((_ROLE_BY_NAME[start] for start in starts if start in _ROLE_BY_NAME), "unknown")
    if role in ("move", "compute") and words[0] not in _KEEP_BITS and _NOT_INTEGER.search(opcode):
        role = "unknown" if words[-1] in ("u64", "s64") else "none"  # An address that is made a float has escaped.
    space, (bits, is_pair) = _SPACE.search(opcode), [("0", ""), *_TYPE.findall(opcode)][-1]
    size = int(bits) // 8 * (2 if is_pair else 1)
    lanes = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 1)
    is_wide = size >= POINTER_SIZE or (lanes > 1 and not _NOT_INTEGER.search(opcode))
    return Opcode(words[0], role, space[1] if space else "", size, lanes, is_wide, "tensor" in words)
