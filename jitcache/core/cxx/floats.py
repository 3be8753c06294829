"""Rounding a Python float to the bytes of a narrower type."""

import math
import struct


def pack_float(code: str, number: float) -> bytes:
    """Pack a float with the `struct` format `code`. A number that is too large becomes infinity, as in C."""
    try:
        return struct.pack(code, number)
    except OverflowError:
        return struct.pack(code, math.copysign(math.inf, number))


def pack_bfloat16(number: float) -> bytes:
    """Round once, to the nearest value with eight significant bits. Going through float32 would round twice."""
    if abs(number) < 2.0**128:
        step = 2.0 ** max(math.frexp(number)[1] - 8, -133)
        number = math.copysign(round(number / step) * step, number)
    return pack_float("<f", number)[2:]
