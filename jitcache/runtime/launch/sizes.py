"""The block and the grid of a launch that gives `threads=`."""

from __future__ import annotations

import functools
from typing import Any

from jitcache.errors import LaunchError
from jitcache.runtime.cuda.kernel import ANY_BLOCK, Dims, LoadedKernel, dims

#: Enough warps to hide latency, and few enough that several blocks share a multiprocessor whatever their registers.
_GOOD_BLOCK = 256
_WARP = 32
_UNKNOWN_BLOCK = (0, 0, 0)


def default_blocks(kernel: LoadedKernel) -> tuple[Dims, Dims, Dims]:
    """The block for `threads=` with one, two and three sizes. It is zeros if the kernel's own block is not known."""
    if kernel.required_block or kernel.grid_counts_clusters:
        return (kernel.required_block or _UNKNOWN_BLOCK,) * 3
    return _good_blocks(kernel.max_threads)


@functools.cache
def _good_blocks(max_threads: int) -> tuple[Dims, Dims, Dims]:
    threads = min(_GOOD_BLOCK, max_threads)
    x = min(_WARP, threads)
    z = 2 if threads >= 4 * _WARP else 1
    return (threads, 1, 1), (x, threads // x, 1), (x, threads // x // z, z)


def sizes_for(threads: Any, block: Dims | None, cluster: Dims | None, kernel: LoadedKernel) -> tuple[Dims, Dims]:
    """The smallest grid of whole clusters that has this many threads along each axis, and its block."""
    counts = dims(threads, "threads")
    if min(counts) < 0:
        raise LaunchError(f"{kernel.name} was not launched: threads is {threads}, but no size may be negative.")
    if block is None or (block == ANY_BLOCK and (kernel.required_block or kernel.grid_counts_clusters)):
        block = default_blocks(kernel)[len(threads) - 1 if hasattr(threads, "__len__") else 0]
        if block == _UNKNOWN_BLOCK:
            raise LaunchError(
                f"{kernel.name} was not launched: its __block_size__ cannot be read from a compressed fatbin. "
                "Pass that size as block=."
            )
    # A size below 1 in the block or the cluster is reported later, with the other limits.
    steps = [max(step, 1) for step in cluster or kernel.required_cluster]
    x, y, z = (
        -(-count // (max(size, 1) * step)) * (1 if kernel.grid_counts_clusters else step)
        for count, size, step in zip(counts, block, steps, strict=True)
    )
    return (x, y, z), block
