"""The block and the grid of a launch that gives `threads=`."""

from __future__ import annotations

import functools
from typing import Any

from jitcache.errors import LaunchError
from jitcache.runtime.cuda.kernel import Dims, LoadedKernel, dims

#: Enough warps to hide latency, and few enough that several blocks share a multiprocessor whatever their registers.
_GOOD_BLOCK = 256
_WARP = 32


@functools.cache
def default_blocks(max_threads: int) -> tuple[Dims, Dims, Dims]:
    """The block for `threads=` with one, two and three sizes, if the kernel allows `max_threads` in a block."""
    threads = min(_GOOD_BLOCK, max_threads)
    x = min(_WARP, threads)
    z = 2 if threads >= 4 * _WARP else 1
    return (threads, 1, 1), (x, threads // x, 1), (x, threads // x // z, z)


def sizes_for(threads: Any, block: Dims | None, cluster: Dims | None, kernel: LoadedKernel) -> tuple[Dims, Dims]:
    """The smallest grid of whole clusters that has this many threads along each axis, and its block."""
    counts = dims(threads, "threads")
    if min(counts) < 0:
        raise LaunchError(f"{kernel.name} was not launched: threads is {threads}, but no size may be negative.")
    block = block or default_blocks(kernel.max_threads)[len(threads) - 1 if hasattr(threads, "__len__") else 0]
    steps = zip(counts, block, cluster or kernel.required_cluster, strict=True)
    # A size below 1 in the block or the cluster is reported later, with the other limits.
    x, y, z = (-(-count // (max(size, 1) * max(step, 1))) * max(step, 1) for count, size, step in steps)
    return (x, y, z), block
