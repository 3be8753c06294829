"""The format of an access table, which tells from a launch's numbers where a kernel loads and stores.

`toolchain/ptx` makes the table, the entry stores it, and `runtime/csrc/accesses.h` reads it. It is little-endian:

    table = HEADER CONSTANT* ACCESS* NODE* GROUP* INPUT*

A node computes a 64-bit value from earlier nodes. For a narrower register, only the low bits are meaningful. A node
whose result depends on the width first extends its operands from `bits`, with their sign if it has the flag `SIGNED`.
"""

import struct

VERSION = 1

#: The version, and the numbers of constants, accesses, nodes, groups and inputs.
HEADER = struct.Struct("<6H4x")
CONSTANT = struct.Struct("<Q")
#: A number of bytes that is added to the offset, the node of the offset, the node that tells whether a loaded value
#: reaches a store, the input that holds the pointer or else `SHARED`, the size in bytes, and whether it is a store.
ACCESS = struct.Struct("<iHHBB?x")
#: The operation, the level, the bits, the flags, and three operands. The level tells how often the value changes:
#: with the launch (0), the block (1), the thread (2), or the iteration of a loop (3 for the outermost, and so on).
NODE = struct.Struct("<BBBBHHH")
#: The accesses that happen under one condition. It has the node of that condition, that of the part of it which is
#: the same for the whole launch, the number of its accesses, and a bit for each variable that they depend on.
GROUP = struct.Struct("<HHHH")
#: Some bytes of a parameter: its position, their offset and their number. The last field is 1 for a pointer, 2 for one
#: that is compared with another, and otherwise 0.
INPUT = struct.Struct("<HHBB")

#: The operations, in the order of their numbers, each with how many of its operands are nodes.
OPERATIONS = {
    "unknown": 0,  # Whatever needs its value is unknown too.
    "constant": 0,  # The first operand is the position of a constant.
    "input": 0,  # The first operand is the position of an input.
    "size": 0,  # The first operand is 0 to 2 for the grid's sizes, and 3 to 5 for the block's.
    "index": 0,  # The same for the indices of the block and the thread, which are the first six variables.
    "iteration": 1,  # The variable in the second operand, but no more than the loop's last iteration, in the first.
    "extend": 1,
    **dict.fromkeys(("add", "sub", "mul", "and", "or", "xor", "shl"), 2),
    **dict.fromkeys(("shr", "mulhi", "div", "rem", "min", "max", "less", "equal"), 2),
    "select": 3,  # The second operand if the first is not 0, and otherwise the third.
    "trips": 3,  # For how many steps by the second operand the first stays below the third, without wrapping around.
}
#: The flags. With the last two, `trips` stays above its limit, and may equal it.
SIGNED, ABOVE, INCLUSIVE = 1, 2, 4

#: Loops that are nested this deep have a variable. Deeper ones are followed only into their first iteration.
MAX_DEPTH = 6
MAX_NODES, MAX_INPUTS = 1024, 128
#: In place of an input, this stands for the start of dynamic shared memory.
SHARED = 255
