"""Memory pools, which keep freed blocks to serve later allocations of a like size.

Each block is a whole allocation of the driver's, so it can be shared by IPC and given back alone. A block that is
reused on the default stream needs no wait, which makes taking one far quicker than any call of the driver.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

from jitcache.core.attributes import raises_attribute_errors
from jitcache.errors import LogicError, UsageError
from jitcache.runtime.cuda.api import count_of, quick_context_id
from jitcache.runtime.cuda.capture import after_graphs, captures
from jitcache.runtime.cuda.context import current_context_id, release_in
from jitcache.runtime.cuda.device import Context, Resource, current_context
from jitcache.runtime.cuda.stream_state import StreamState
from jitcache.runtime.interop.layout import new_layout
from jitcache.runtime.memory import allocation
from jitcache.runtime.memory.allocation import DeviceAllocation
from jitcache.runtime.memory.host import Array, HostPointer

# A pool waits for the device, so as to reuse the blocks that other streams had, once it has this many or this much.
_BUSY_BLOCKS, _BUSY_BYTES = 16, 256 << 20
_REMEMBERED_SIZES = 1024
_new = object.__new__


def bitlog2(number: int) -> int:
    """Return the position of the highest set bit of `number`, and 0 for 0."""
    return max(count_of(number, "the number").bit_length() - 1, 0)


def _bin_number(size: int, bits: int) -> int:
    last = max(size - 1, 0)
    shift = max(last.bit_length() - 1 - bits, 0)
    return (shift << bits) + (last >> shift)


def _bin_size(number: int, bits: int) -> int:
    shift = max((number >> bits) - 1, 0)
    return (number - (shift << bits) + 1) << shift


class _BlockSizes(dict[int, int]):
    """The bytes of the block that serves each size, for a pool with these leading `bits`. It remembers the latest."""

    #: A larger block would not be kept, and so is not rounded up.
    exact_above = math.inf

    def __init__(self, bits: int) -> None:
        self._bits = bits

    def __missing__(self, size: int) -> int:
        if len(self) > _REMEMBERED_SIZES:
            self.clear()
        if count_of(size, "the size") > self.exact_above:
            return size
        return self.setdefault(size, _bin_size(_bin_number(size, self._bits), self._bits))


class _Pool:
    """The bookkeeping that all pools share. Blocks come back from finalizers on any thread, so it takes no lock."""

    #: The driver's function that frees a block.
    _FREE: ClassVar[str]
    #: Once Python exits, finalizers may find this module's names cleared. The memory goes with the process anyway.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, context: Context, leading_bits_in_bin_id: int) -> None:
        self._context_id = context.id
        self._bits = count_of(leading_bits_in_bin_id, "leading_bits_in_bin_id")
        self._limit, self._block_sizes = math.inf, _BlockSizes(self._bits)
        #: By block size, the addresses of the unused blocks.
        self._held: collections.defaultdict[int, list[int]] = collections.defaultdict(list)
        #: The address and the size of each unused block on which another stream may still have work.
        self._busy: list[tuple[int, int]] = []
        self._held_bytes = 0
        #: The blocks that have had no owner since they were allocated, or since a wait for the device.
        self._idle: set[int] = set()
        #: By address, the bytes that were asked for and the block's size.
        self._active: dict[int, tuple[int, int]] = {}
        allocation.track(self)
        allocation.pools.add(self)

    @property
    def held_blocks(self) -> int:
        """The number of unused blocks that the pool keeps."""
        return sum(map(len, list(self._held.values()))) + len(self._busy)

    @property
    def active_blocks(self) -> int:
        """The number of blocks in use."""
        return len(self._active)

    @property
    def active_bytes(self) -> int:
        """The bytes that were asked for, over the blocks in use."""
        return sum(nbytes for nbytes, _ in list(self._active.values()))

    @property
    def managed_bytes(self) -> int:
        """The bytes of all its blocks, used or not."""
        return self._held_bytes + sum(size for _, size in list(self._active.values()))

    def bin_number(self, size: int) -> int:
        """Return the number of the bin that serves `size` bytes. Sizes with the same leading bits share one."""
        return _bin_number(count_of(size, "the size"), self._bits)

    def alloc_size(self, bin_nr: int) -> int:
        """Return the bytes of a block in the bin `bin_nr`, which is the largest size that the bin serves."""
        return _bin_size(count_of(bin_nr, "the bin"), self._bits)

    def free_held(self) -> None:
        """Give all unused blocks back to the driver."""
        blocks = [(address, size) for size, held in list(self._held.items()) if held for address in _drain(held)]
        for address, size in blocks + _drain(self._busy) if self._busy else blocks:
            self._held_bytes -= size
            self._idle.discard(address)
            release_in(self._context_id, self._FREE, address)

    def stop_holding(self) -> None:
        """Give all unused blocks back to the driver, and from now on each block as soon as it is freed."""
        self._limit = 0
        self.free_held()

    def _new_block(self, size: int) -> int:
        raise NotImplementedError

    def _take(self, nbytes: int, size: int) -> int:
        try:
            address = self._held[size].pop()
            self._held_bytes -= size
        except IndexError:
            if captures or (len(self._busy) < _BUSY_BLOCKS and sum(each for _, each in self._busy) < _BUSY_BYTES):
                self._idle.add(address := self._new_block(size))
            else:
                self._wait_for_busy_blocks()
                return self._take(nbytes, size)
        self._active[address] = nbytes, size
        return address

    def _wait_for_busy_blocks(self) -> None:
        blocks = _drain(self._busy)
        try:
            Context.synchronize()
        except BaseException:
            self._busy += blocks
            raise
        for address, size in blocks:
            self._idle.add(address)
            self._held[size].append(address)

    def _give_back(self, address: int, is_busy: bool = False) -> None:
        _, size = self._active.pop(address)
        self._idle.discard(address)
        if self._held_bytes + size > self._limit and not self._is_exiting():
            if size > self._limit:
                return release_in(self._context_id, self._FREE, address)
            self.free_held()
        self._held_bytes += size
        if is_busy:
            self._busy.append((address, size))
        else:
            self._held[size].append(address)

    def _discard(self, address: int) -> None:
        """Give a block that was in use to the driver, which waits for all work on it."""
        del self._active[address]
        self._idle.discard(address)
        if not self._is_exiting():
            release_in(self._context_id, self._FREE, address)

    def __del__(self) -> None:
        if not self._is_exiting() and hasattr(self, "_active"):  # The constructor may have raised.
            self.stop_holding()

    __reduce__ = Resource.__reduce__


def _drain(items: list[Any]) -> list[Any]:
    """Empty a list that other threads may be taking from or adding to, and return what it held."""
    taken = []
    try:
        while True:
            taken.append(items.pop())
    except IndexError:
        return taken


@contextlib.contextmanager
def _inside(context: Context) -> Iterator[None]:
    with context._made_current() as is_current:
        if not is_current:
            raise LogicError("this pool's context has been detached, or is another library's and is not current")
        yield


class PooledDeviceAllocation(DeviceAllocation):
    """Device memory from `DeviceMemoryPool.allocate`. It goes back to the pool when it is freed or garbage collected.

    Args:
        pool: The pool to take a block from.
        context: The pool's context.
        nbytes: The bytes that are needed. `len()` gives them too.
        size: The bytes of the block.
    """

    _pointer: int | None = None
    #: Whether it has been used in another context, whose work the pool cannot wait for.
    _is_abroad = False

    def __init__(self, pool: DevicePool, context: Context, nbytes: int, size: int) -> None:
        self._pool, self.context, self.nbytes = pool, context, nbytes
        self._context_id, self.stream_state = context.id, _new(StreamState)  # Its constructor takes twice as long.
        self.stream_state.device = pool.device
        self._pointer = pool._take(nbytes, size)

    def free(self) -> None:
        """Return the memory to its pool now. Raises `LogicError` if it has been freed already."""
        if self._pointer is None:
            raise LogicError("this device allocation has been freed already")
        if self._is_captured:
            address, self._pointer = self._pointer, None
            after_graphs(self, functools.partial(self._pool._discard, address))
        self.__del__()

    @property
    @raises_attribute_errors
    def _address(self) -> int:
        self._is_abroad = self._is_abroad or current_context_id()[1] not in (self._context_id, None)
        return DeviceAllocation.get_pointer(self)

    def __del__(self) -> None:
        address, self._pointer = self._pointer, None
        if address is None:
            return
        if self._is_abroad:
            self._pool._discard(address)
        else:
            state = self.stream_state
            self._pool._give_back(address, state.untracked or state.exported or state.stream is not None)

    def __len__(self) -> int:
        return self.nbytes


class DevicePool(_Pool):
    """A pool whose blocks are device memory."""

    _FREE = "cuMemFree"

    def __init__(self, context: Context, leading_bits_in_bin_id: int = 4) -> None:
        super().__init__(context, leading_bits_in_bin_id)
        #: The ordinal of its GPU.
        self.device = context.device.ordinal

    def _new_block(self, size: int) -> int:
        return int(allocation.allocate("cuMemAlloc", size, size))


class DeviceMemoryPool(DevicePool):
    """A pool of device memory in the current context. Pass its `allocate` as the `allocator` of a `GPUArray`.

    A block that a launch or a copy has used on a stream other than the default one is reused only after a wait for
    the device. The pool cannot see work that was given a bare address.

    Args:
        leading_bits_in_bin_id: How many bits of a size, after its first, choose its bin. With more, blocks waste less
            memory and are reused less often.
    """

    def __init__(self, leading_bits_in_bin_id: int = 4) -> None:
        self._context = current_context()
        super().__init__(self._context, leading_bits_in_bin_id)

    def allocate(self, size: int) -> PooledDeviceAllocation:
        """Return an allocation of `size` bytes. It raises what `mem_alloc` raises."""
        nbytes = size if type(size) is int else count_of(size, "the size")  # `_block_sizes` checks its range.
        if quick_context_id() == self._context_id:
            return PooledDeviceAllocation(self, self._context, nbytes, self._block_sizes[nbytes])
        with _inside(self._context):
            return PooledDeviceAllocation(self, self._context, nbytes, self._block_sizes[nbytes])


class PageLockedAllocator:
    """The settings of a `PageLockedMemoryPool`. `flags` is a combination of `host_alloc_flags`."""

    def __init__(self, flags: int = 0) -> None:
        self.flags = count_of(flags, "flags")


class PooledHostAllocation(HostPointer):
    """Pinned memory from a `PageLockedMemoryPool`, which is the `base` of its arrays.

    Args:
        pool: The pool to take a block from.
        nbytes: The bytes that are needed. `len()` gives them too.
    """

    _is_active = _is_captured = False

    def __init__(self, pool: PageLockedMemoryPool, nbytes: int) -> None:
        self.address, self.base = pool._take(nbytes, pool._block_sizes[nbytes]), pool
        self._pool, self._nbytes, self._is_active = pool, nbytes, True

    def free(self) -> None:
        """Return the memory to its pool now. Its arrays must not be used again. A second call raises `LogicError`."""
        if not self._is_active:
            raise LogicError("this memory has been released already")
        if self._is_captured:
            self._is_active = False
            after_graphs(self, functools.partial(self._pool._discard, self.address))
        self.__del__()

    def __del__(self) -> None:
        if self._is_active:
            self._is_active = False
            self._pool._give_back(self.address)

    def __len__(self) -> int:
        return self._nbytes


class PageLockedMemoryPool(_Pool):
    """A pool of pinned host memory, in the current context.

    Args:
        allocator: A `PageLockedAllocator` with the flags of the memory, or None for no flags.
        leading_bits_in_bin_id: As for `DeviceMemoryPool`.
    """

    _FREE = "cuMemFreeHost"

    def __init__(self, allocator: PageLockedAllocator | None = None, leading_bits_in_bin_id: int = 4) -> None:
        if not isinstance(allocator, PageLockedAllocator | None):
            raise UsageError(f"allocator must be a PageLockedAllocator, but it is {allocator!r}")
        self._context, self._flags = current_context(), allocator.flags if allocator else 0
        super().__init__(self._context, leading_bits_in_bin_id)

    def allocate(self, shape: Any, dtype: Any, order: str = "C") -> Array:
        """Return an uninitialised NumPy array, as `pagelocked_empty(shape, dtype, order)` does."""
        layout = new_layout(shape, dtype, order)
        if quick_context_id() == self._context_id:
            memory = PooledHostAllocation(self, layout.nbytes)
        else:
            with _inside(self._context):
                memory = PooledHostAllocation(self, layout.nbytes)
        return memory.as_array(layout.shape, layout.dtype, layout.strides, False)

    def _new_block(self, size: int) -> int:
        return int(allocation.allocate("cuMemHostAlloc", size, size, self._flags))
