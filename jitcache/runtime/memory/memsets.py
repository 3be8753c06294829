"""Memsets. One that would run past the end of a known allocation, array or variable is refused."""

from __future__ import annotations

import operator
from typing import Any

from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.memory.allocation import plain_address
from jitcache.runtime.memory.calls import NOW, call_ordered, call_plain, device_info

__all__ = [
    "memset_d2d8",
    "memset_d2d8_async",
    "memset_d2d16",
    "memset_d2d16_async",
    "memset_d2d32",
    "memset_d2d32_async",
    "memset_d8",
    "memset_d8_async",
    "memset_d16",
    "memset_d16_async",
    "memset_d32",
    "memset_d32_async",
]


def _fill_value(data: Any, bits: int) -> int:
    """Convert `data`, signed or unsigned, to the unsigned value of `bits` bits that the driver's memset takes."""
    try:
        number = operator.index(data)
    except TypeError:
        raise ArgumentError(f"memset writes a bit pattern, so data must be an integer, but it is {data!r}") from None
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise UsageError(f"data must fit in {bits} bits, but it is {number}")
    return number % (1 << bits)


def _fill(function: str, bits: int, dest: Any, data: int, size: int, stream: Any) -> None:
    if type(size) is not int or type(data) is not int or size >> 63 or data >> bits:
        size, data = count_of(size, "size"), _fill_value(data, bits)
    nbytes = size * bits >> 3
    if address := plain_address(dest, nbytes, None if stream is NOW else stream):
        call_plain(function, nbytes, stream, (address, data, size))
    else:
        call_ordered(function, nbytes, stream, device_info(dest, nbytes, "dest"), data, size)


def _fill_rows(
    function: str, bits: int, dest: Any, pitch: int, data: int, width: int, height: int, stream: Any
) -> None:
    if (
        not (type(pitch) is type(width) is type(height) is type(data) is int)
        or (pitch | width | height) >> 63
        or data >> bits
    ):
        pitch, width, height = count_of(pitch, "pitch"), count_of(width, "width"), count_of(height, "height")
        data = _fill_value(data, bits)
    nbytes = pitch * (height - 1) + (width * bits >> 3) if width and height else 0
    if address := plain_address(dest, nbytes, None if stream is NOW else stream):
        call_plain(function, nbytes, stream, (address, pitch, data, width, height))
    else:
        call_ordered(function, nbytes, stream, device_info(dest, nbytes, "dest"), pitch, data, width, height)


def memset_d8(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 8 bits, in the device memory `dest`, to the integer `data`.

    Raises `LogicError` if that would overrun `dest`, and `UsageError` if `data` does not fit in 8 bits.
    """
    _fill("cuMemsetD8", 8, dest, data, size, NOW)


def memset_d8_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    """Queue `memset_d8(dest, data, size)` on `stream`, which is the default stream if it is None."""
    _fill("cuMemsetD8Async", 8, dest, data, size, stream)


def memset_d2d8(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 8 bits to `data` in each of `height` rows of `dest`, which are `pitch` bytes apart.

    It raises what `memset_d8` raises.
    """
    _fill_rows("cuMemsetD2D8", 8, dest, pitch, data, width, height, NOW)


def memset_d2d8_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    """Queue `memset_d2d8(dest, pitch, data, width, height)` on `stream`, or on the default stream if it is None."""
    _fill_rows("cuMemsetD2D8Async", 8, dest, pitch, data, width, height, stream)


def memset_d16(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 16 bits, in the device memory `dest`, to the integer `data`.

    Raises `LogicError` if that would overrun `dest`, and `UsageError` if `data` does not fit in 16 bits.
    """
    _fill("cuMemsetD16", 16, dest, data, size, NOW)


def memset_d16_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    """Queue `memset_d16(dest, data, size)` on `stream`, which is the default stream if it is None."""
    _fill("cuMemsetD16Async", 16, dest, data, size, stream)


def memset_d2d16(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 16 bits to `data` in each of `height` rows of `dest`, which are `pitch` bytes apart.

    It raises what `memset_d16` raises.
    """
    _fill_rows("cuMemsetD2D16", 16, dest, pitch, data, width, height, NOW)


def memset_d2d16_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    """Queue `memset_d2d16(dest, pitch, data, width, height)` on `stream`, or on the default stream if it is None."""
    _fill_rows("cuMemsetD2D16Async", 16, dest, pitch, data, width, height, stream)


def memset_d32(dest: Any, data: int, size: int) -> None:
    """Set `size` elements of 32 bits, in the device memory `dest`, to the integer `data`.

    Raises `LogicError` if that would overrun `dest`, and `UsageError` if `data` does not fit in 32 bits.
    """
    _fill("cuMemsetD32", 32, dest, data, size, NOW)


def memset_d32_async(dest: Any, data: int, size: int, stream: Any = None) -> None:
    """Queue `memset_d32(dest, data, size)` on `stream`, which is the default stream if it is None."""
    _fill("cuMemsetD32Async", 32, dest, data, size, stream)


def memset_d2d32(dest: Any, pitch: int, data: int, width: int, height: int) -> None:
    """Set `width` elements of 32 bits to `data` in each of `height` rows of `dest`, which are `pitch` bytes apart.

    It raises what `memset_d32` raises.
    """
    _fill_rows("cuMemsetD2D32", 32, dest, pitch, data, width, height, NOW)


def memset_d2d32_async(dest: Any, pitch: int, data: int, width: int, height: int, stream: Any = None) -> None:
    """Queue `memset_d2d32(dest, pitch, data, width, height)` on `stream`, or on the default stream if it is None."""
    _fill_rows("cuMemsetD2D32Async", 32, dest, pitch, data, width, height, stream)
