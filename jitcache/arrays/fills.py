"""Fills an array with an element of any size, with no compiler."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jitcache.arrays.base import MOST_BLOCKS, DeviceArray
from jitcache.core.binary import Binary
from jitcache.core.cxx.parameter import Param
from jitcache.core.kernel import Kernel, Kernels
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.launch.function import KernelFunction
from jitcache.runtime.memory import memsets
from jitcache.runtime.memory.calls import device_info

_BLOCK, _WORDS_PER_THREAD = 256, 4
_MEMSETS = {1: memsets.memset_d8_async, 2: memsets.memset_d16_async, 4: memsets.memset_d32_async}


@functools.cache
def _kernel() -> Callable[..., None]:
    loader = ModuleLoader(Binary(Path(__file__).with_name("fill.ptx").read_bytes(), "ptx", "PTX", Kernels(), {}))
    words = (Param(name, "unsigned long", 8, "unsigned") for name in ("even", "odd", "count"))
    params = (Param("out", "void*", 8, "pointer", "void"), *words)
    return KernelFunction(loader, Kernel("jitcache_fill", "jitcache_fill", params))._queue()


def _split(pattern: bytes, width: int) -> list[int]:
    return [int.from_bytes(pattern[at : at + width], "little") for at in range(0, len(pattern), width)]


@functools.lru_cache(maxsize=256)
def _words(pattern: bytes, misalignment: int) -> tuple[int, list[int]]:
    """The size of the words to fill with, and a pattern's words. If those are all equal, it gives just one.

    A memset writes words of up to 4 bytes. The kernel writes one or two of 8 bytes, in turn.
    """
    width = math.gcd(4, len(pattern), misalignment)
    words = _split(pattern, width)
    if len(set(words)) > 1 and math.gcd(8, len(pattern), misalignment) == 8:
        wide = _split(pattern, 8)
        if len(set(wide)) == 1 or len(wide) == 2:
            width, words = 8, wide
    return width, words[:1] if len(set(words)) == 1 else words


def fill(array: DeviceArray, pattern: bytes, stream: Any) -> None:
    """Queue on `stream` a fill of a contiguous array, whose elements each get these bytes."""
    if not (nbytes := array._layout.nbytes):
        return
    width, words = _words(pattern, array._misalignment())
    total = nbytes // width
    if width == 8:
        grid = min(-(-total // (_BLOCK * _WORDS_PER_THREAD)), MOST_BLOCKS)
        _kernel()(grid, _BLOCK, 0 if stream is None else stream, array, words[0], words[-1], total)
    elif len(words) == 1:
        _MEMSETS[width](array, words[0], total, stream)
    else:  # Treat each element as a row of a 2D region, and set each of its words as one column.
        target = device_info(array, 0, "dest")
        for word in words:
            getattr(memsets, f"memset_d2d{8 * width}_async")(target, len(pattern), word, 1, array.size, stream)
            target.pointer += width
