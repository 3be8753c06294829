"""PyCUDA's classes for a device's limits and a kernel's occupancy. `jitcache.tools` exports them."""

from __future__ import annotations

from jitcache.errors import UsageError
from jitcache.runtime.cuda.attributes import fixed_attribute
from jitcache.runtime.cuda.device import Context, Device

# Since Maxwell, a multiprocessor has four schedulers, which each give their warps registers in units of 256.
_SCHEDULERS, _REGISTER_UNIT = 4, 256
# Kernels that are written for PyCUDA's `splay` size their shared arrays for its largest block.
_MOST_THREADS, _MOST_BLOCKS = 128, 16384


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def splay(n: int, dev: Device | None = None) -> tuple[tuple[int, int], tuple[int, int, int]]:
    """Return a grid and a block for a kernel that loops over `n` elements in strides of its whole grid.

    As in PyCUDA, a block has at most 128 threads. The sizes suit any device, so `dev` is ignored.
    """
    if n <= _MOST_THREADS:
        return (1, 1), (max(_round_up(n, 32), 32), 1, 1)
    return (min(-(-n // _MOST_THREADS), _MOST_BLOCKS), 1), (_MOST_THREADS, 1, 1)


class DeviceData:
    """The limits of the device `dev`, or of the current context's.

    Attributes:
        max_threads, registers, shared_memory: The most threads, registers and static shared memory of a block.
        warp_size: The threads in a warp.
        warps_per_mp, thread_blocks_per_mp: The most warps and blocks that a multiprocessor holds.
        registers_per_mp, shared_memory_per_mp: The registers and the bytes of shared memory of a multiprocessor.
        reserved_shared_memory: The bytes of shared memory that the driver takes for each block.
        smem_granularity: The number of shared memory's banks.
        smem_alloc_granularity: The unit in which shared memory is given to a block.
    """

    smem_granularity = 32
    register_allocation_unit = "warp"

    def __init__(self, dev: Device | None = None) -> None:
        ordinal = (dev or Context.get_device()).ordinal
        self.max_threads = fixed_attribute(ordinal, "MAX_THREADS_PER_BLOCK")
        self.registers = fixed_attribute(ordinal, "MAX_REGISTERS_PER_BLOCK")
        self.shared_memory = fixed_attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK")
        self.warp_size = fixed_attribute(ordinal, "WARP_SIZE")
        self.warps_per_mp = fixed_attribute(ordinal, "MAX_THREADS_PER_MULTIPROCESSOR") // self.warp_size
        self.thread_blocks_per_mp = fixed_attribute(ordinal, "MAX_BLOCKS_PER_MULTIPROCESSOR")
        self.registers_per_mp = fixed_attribute(ordinal, "MAX_REGISTERS_PER_MULTIPROCESSOR")
        self.shared_memory_per_mp = fixed_attribute(ordinal, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
        self.reserved_shared_memory = fixed_attribute(ordinal, "RESERVED_SHARED_MEMORY_PER_BLOCK")
        self.smem_alloc_granularity = 128 if fixed_attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR") >= 8 else 256

    def align_bytes(self, word_size: int = 4) -> int:
        """Return the alignment at which reads of `word_size` bytes coalesce. That must be 4, 8 or 16."""
        if word_size not in (4, 8, 16):
            raise UsageError(f"word_size must be 4, 8 or 16, but it is {word_size}")
        return 64 if word_size == 4 else 128

    def align(self, bytes: int, word_size: int = 4) -> int:
        """Round `bytes` up to a multiple of `align_bytes(word_size)`."""
        return _round_up(bytes, self.align_bytes(word_size))

    def align_words(self, word_size: int) -> int:
        """Return `align_bytes(word_size)` in words."""
        return self.align_bytes(word_size) // word_size

    def align_dtype(self, elements: int, dtype_size: int) -> int:
        """Round a number of `elements` up to a multiple of `align_words(dtype_size)`."""
        return _round_up(elements, self.align_words(dtype_size))

    def coalesce(self, thread_count: int) -> int:
        """Round `thread_count` up to whole half-warps."""
        return _round_up(thread_count, self.warp_size // 2)

    @staticmethod
    def make_valid_tex_channel_count(size: int) -> int:
        """Round `size` up to 1, 2 or 4. Raises `UsageError` if it is more than 4."""
        if size > 4:
            raise UsageError(f"a texture has at most 4 channels, but {size} were asked for")
        return 4 if size == 3 else max(size, 1)


class OccupancyRecord:
    """How many blocks of a kernel a multiprocessor holds. For a built kernel, see `Function.max_active_blocks`.

    Args:
        devdata: The device's `DeviceData`.
        threads: The threads in a block.
        shared_mem: The bytes of shared memory in a block.
        registers: The registers in each thread.

    Attributes:
        tb_per_mp, warps_per_mp: The blocks and the warps on each multiprocessor.
        limited_by: What sets `tb_per_mp`: "device", "warps", "regs" or "smem".
        occupancy: The share of the multiprocessor's warps that are in use, from 0 to 1.

    Raises:
        UsageError: The device cannot run such a block.
    """

    def __init__(self, devdata: DeviceData, threads: int, shared_mem: int = 0, registers: int = 0) -> None:
        warps = -(-threads // devdata.warp_size)
        warp_registers = _round_up(registers * devdata.warp_size, _REGISTER_UNIT)
        for what, needed, least, most in (
            ("threads", threads, 1, devdata.max_threads),
            ("registers", warps * warp_registers, 0, devdata.registers),
            ("bytes of shared memory", shared_mem, 0, devdata.shared_memory),
        ):
            if not least <= needed <= most:
                raise UsageError(f"a block can have from {least} to {most:,} {what}, but this one has {needed:,}")
        limits = [(devdata.thread_blocks_per_mp, "device"), (devdata.warps_per_mp // warps, "warps")]
        if registers:
            limits.append((devdata.registers_per_mp // _SCHEDULERS // warp_registers * _SCHEDULERS // warps, "regs"))
        if shared_mem:
            taken = _round_up(shared_mem + devdata.reserved_shared_memory, devdata.smem_alloc_granularity)
            limits.append((devdata.shared_memory_per_mp // taken, "smem"))
        self.tb_per_mp_limits = limits
        self.tb_per_mp, self.limited_by = min(limits)
        self.warps_per_mp = self.tb_per_mp * warps
        self.occupancy = self.warps_per_mp / devdata.warps_per_mp
