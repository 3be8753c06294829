"""A kernel as loaded in one context: the limits on its launches, and its block and grid for `threads=`."""

from __future__ import annotations

import functools
import math
import operator
import sys
from typing import Any

from jitcache.errors import ArgumentError, LaunchError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.attributes import fixed_attribute
from jitcache.runtime.cuda.status import Status
from jitcache.runtime.cuda.variables import VariableCopies

Dims = tuple[int, int, int]

#: For a kernel that requires a certain block, the driver takes this one to mean that block.
ANY_BLOCK = (1, 1, 1)

# The most blocks in a cluster that every device with clusters allows. More need an opt-in.
_PORTABLE_CLUSTER = 8

#: Enough warps to hide latency, and few enough that several blocks share a multiprocessor whatever their registers.
_GOOD_BLOCK = 256
_WARP = 32
_UNKNOWN_BLOCK = (0, 0, 0)


def dims(value: Any, what: str) -> Dims:
    """Convert an int, or a sequence of one to three, to (x, y, z). `what` names the value in errors."""
    if type(value) is int:
        return value, 1, 1
    try:
        sizes = [operator.index(size) for size in (value if hasattr(value, "__len__") else (value,))]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or isinstance(value, (bytes, set, dict)):
        raise ArgumentError(f"{what} must be an int or a tuple of one to three ints, but it is {value!r}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


class LoadedKernel:
    """A `CUfunction`, with the limits on its launches. It is valid while its module stays loaded."""

    #: Whether it is a host function, which has the methods `call` and `finish`.
    is_host = False

    def __init__(self, name: str, handle: int, device: int, has_variables: bool) -> None:
        self.name = sys.intern(name)
        self.handle = handle
        self.device = device
        #: Whether its module may have device variables, which a copy may use before or after a launch.
        self.has_variables = has_variables
        #: Those that it uses and that are copies of another module's. The loader sets this.
        self.copies: VariableCopies | None = None
        self.max_threads = self.attribute("MAX_THREADS_PER_BLOCK")
        self._max_block = [fixed_attribute(device, f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"]
        self._max_grid = [fixed_attribute(device, f"MAX_GRID_DIM_{axis}") for axis in "XYZ"]
        self._last_checked: tuple[Dims, Dims] | None = None
        #: Whether the device has compute capability 9.0, which brought clusters and programmatic dependent launch.
        self.has_clusters = bool(fixed_attribute(device, "CLUSTER_LAUNCH"))
        #: The kernel's `__cluster_dims__`, or zeros.
        self.required_cluster = self._read_required_cluster()
        self._allow_cluster(self.required_cluster)
        #: The block of the kernel's `__block_size__` or `.reqntid`. The loader sets it if the binary can be read.
        self.required_block: Dims | None = None
        #: Whether the driver takes the grid in clusters. That is so with `__block_size__`, which fixes the cluster
        #: without the attribute that `__cluster_dims__` sets. The loader corrects this from the binary too.
        self.grid_counts_clusters = any(self.required_cluster) and not self.attribute("CLUSTER_SIZE_MUST_BE_SET")

    def attribute(self, name: str) -> int:
        """Read a `CUfunction_attribute`. `name` lacks the driver's prefix, as in `NUM_REGS`."""
        return int(api.call("cuFuncGetAttribute", _attribute(name), self.handle))

    def check(self, grid: Dims, block: Dims, shared: int, cluster: Dims | None) -> None:
        """Raise a `LaunchError` that names any limit that a launch would break. Opt in to higher limits as needed."""
        if (grid, block) != self._last_checked:
            self._check_sizes(grid, block)
            self._last_checked = grid, block
        if shared:
            self.allow_shared(shared)
        if cluster:
            self._check_cluster(grid, cluster)

    def _check_sizes(self, grid: Dims, block: Dims) -> None:
        for what, sizes, least, limits in (("block", block, 1, self._max_block), ("grid", grid, 0, self._max_grid)):
            for axis, size, most in zip("xyz", sizes, limits, strict=True):
                if not least <= size <= most:
                    raise self._error(f"{what}.{axis} is {size}, but on this device it must be from {least} to {most}")
        if self.required_block and block not in (self.required_block, ANY_BLOCK):
            raise self._error(f"it is compiled for blocks of {self.required_block}, but block is {block}")
        if math.prod(block) > self.max_threads:
            raise self._error(f"a block of {math.prod(block)} threads is too large: {self._thread_limit()}")

    def _thread_limit(self) -> str:
        """Explain what limits the threads in a block: the device, the registers, or `__launch_bounds__`."""
        most, registers = self.max_threads, self.attribute("NUM_REGS")
        if most == fixed_attribute(self.device, "MAX_THREADS_PER_BLOCK"):
            return f"this device allows {most} threads in a block"
        available = fixed_attribute(self.device, "MAX_REGISTERS_PER_BLOCK")
        # Registers are allocated in multiples of eight for each thread, and for four warps (128 threads) at a time.
        if -(-registers // 8) * 8 * (most + 128) > available:
            return (
                f"the kernel uses {registers} registers in each thread and a block has {available}, which allows "
                f"{most} threads. Use a smaller block, __launch_bounds__ or -maxrregcount"
            )
        return f"the kernel's __launch_bounds__ allows {most}"

    def allow_shared(self, shared: int) -> None:
        """Opt in to more dynamic shared memory than the default, if `shared` needs that."""
        if shared <= self.attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            return
        static = self.attribute("SHARED_SIZE_BYTES")
        limit = fixed_attribute(self.device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        if static + shared > limit:
            raise self._error(
                f"{shared} bytes of dynamic and {static} of static shared memory are more than the "
                f"{limit} that this device allows in a block"
            )
        # Opt in to the maximum, so that a thread that needs less cannot lower the limit under another thread.
        api.call("cuFuncSetAttribute", self.handle, _attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"), limit - static)

    def _check_cluster(self, grid: Dims, cluster: Dims) -> None:
        if not self.has_clusters:
            raise self._error("this device has no clusters; they need compute capability 9.0")
        if self.grid_counts_clusters:
            if cluster != self.required_cluster:
                raise self._error(f"it is compiled for clusters of {self.required_cluster}, but cluster is {cluster}")
        elif min(cluster) < 1 or any(size % step for size, step in zip(grid, cluster, strict=True)):
            raise self._error(f"the grid {grid} counts blocks, so it must be a multiple of the cluster {cluster}")
        self._allow_cluster(cluster)

    def _read_required_cluster(self) -> tuple[int, ...]:
        sides = ("WIDTH", "HEIGHT", "DEPTH")
        return tuple(self.attribute(f"REQUIRED_CLUSTER_{side}") if self.has_clusters else 0 for side in sides)

    def _allow_cluster(self, cluster: tuple[int, ...]) -> None:
        if math.prod(cluster) > _PORTABLE_CLUSTER:
            api.call("cuFuncSetAttribute", self.handle, _attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"), 1)

    def blocks_per_multiprocessor(self, threads: int, shared: int) -> int:
        """How many blocks of `threads` threads and `shared` dynamic bytes fit on one multiprocessor at once."""
        return int(api.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self.handle, threads, shared))

    def advice(self, status: int, grid: Dims, block: Dims, shared: int, cluster: Dims | None) -> str:
        """Explain why the driver refused a launch that had passed `check`. Return "" if the reason is not known."""
        if status == Status.COOPERATIVE_LAUNCH_TOO_LARGE:
            count = fixed_attribute(self.device, "MULTIPROCESSOR_COUNT")
            most = count * self.blocks_per_multiprocessor(math.prod(block), shared)
            return f"A cooperative grid must be resident all at once: {most} such blocks fit, not {math.prod(grid)}."
        if status in (Status.INVALID_VALUE, Status.INVALID_CLUSTER_SIZE):
            if self.grid_counts_clusters and status == Status.INVALID_VALUE:
                return f"The block {block} may differ from the kernel's __block_size__."
            fixed = self._read_required_cluster()
            if any(fixed) and (cluster or any(size % (step or 1) for size, step in zip(grid, fixed, strict=True))):
                return f"The kernel is compiled for clusters of {fixed}, and the grid {grid} must be a multiple."
            if blocks := math.prod(cluster or fixed):
                return f"A cluster of {blocks} blocks may be too large: {_PORTABLE_CLUSTER} always fit."
        return ""

    def _error(self, problem: str) -> LaunchError:
        return LaunchError(f"{self.name} was not launched: {problem}.")


def _attribute(name: str) -> Any:
    return getattr(api.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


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
