"""What a kernel may write, as `toolchain/ptx` reads it from the kernel's code."""

from typing import NamedTuple

#: Some bytes of a parameter: its position, and the offsets at which they start and end.
Range = tuple[int, int, int]


class Writes(NamedTuple):
    """The parameters, or the parts of them, through which a kernel may store. It only reads through any other.

    Attributes:
        stored: The pointers, tensor maps, surfaces and integers that some instruction stores through.
        escaped: Those that could not be followed, as when one is put in memory or passed to unknown code.
        indirect: The pointers to memory from which the kernel takes an address or a tensor map to store through.
        elsewhere: Whether it may also store to memory that no parameter leads to, such as a `__device__` variable.
    """

    stored: tuple[Range, ...] = ()
    escaped: tuple[Range, ...] = ()
    indirect: tuple[Range, ...] = ()
    elsewhere: bool = False

    def overlap(self, position: int, start: int, end: int) -> list[bool]:
        """For each of the first three fields, whether it has any of these bytes of a parameter."""
        return [any(at == position and low < end and start < high for at, low, high in ranges) for ranges in self[:3]]
