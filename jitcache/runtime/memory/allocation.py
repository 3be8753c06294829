"""Device memory."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from jitcache.core.attributes import raises_attribute_errors
from jitcache.errors import LogicError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of, functions, quick_context_id
from jitcache.runtime.cuda.capture import captures, current_capture
from jitcache.runtime.cuda.device import Resource, current_context
from jitcache.runtime.cuda.lifetimes import release_ended_graphs, release_finished
from jitcache.runtime.cuda.status import Status
from jitcache.runtime.cuda.stream import Stream
from jitcache.runtime.cuda.stream_state import StreamState, busy
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.layout import Layout
from jitcache.runtime.interop.pointers import PointerHolderBase

#: A weak reference to each live allocation of jitcache's. The compiled launch path checks whether this is empty.
allocations: set[weakref.ref[Any]] = set()


#: Every memory pool. They give their unused blocks back before an allocation fails.
pools: weakref.WeakSet[Any] = weakref.WeakSet()
#: By the id of its context, each pool that arrays take their memory from by default.
default_pools: dict[int | None, Any] = {}


def track(allocation: object) -> None:
    """Count an allocation in `owns_memory` for as long as it lives."""
    allocations.add(weakref.ref(allocation, allocations.discard))


def owns_memory() -> bool:
    """Whether jitcache or PyCUDA may hold memory. A raw address could then be theirs, used on the default stream."""
    return bool(allocations) or "pycuda" in sys.modules


class ArrayBase:
    """What copies and launches read from a `GPUArray`. csrc/arrays.h reads these attributes too.

    Results and views skip the constructor, and set only the attributes that differ from those of the class.
    """

    #: Its shape, dtype and strides.
    _layout: Layout
    #: An allocation, an address, whatever else was given as `gpudata`, or None. Views share it.
    _memory: Any = None
    #: For a view, the bytes from the start of `_memory` to its first element.
    _view_offset: int | None = None
    #: For the runtime's own use: the array's GPU, and which streams have work pending on its memory.
    stream_state: StreamState


class DeviceAllocation(Resource, PointerHolderBase):
    """Device memory, as `mem_alloc` returns it. It is freed when it is garbage collected. `int()` gives its address.

    Args:
        pointer: The address of memory from `cuMemAlloc` in the current context. This object takes ownership of it.
        nbytes: Its size in bytes, kept as the attribute `nbytes`.
    """

    #: The driver function that releases the memory.
    _FREE = "cuMemFree"

    def __init__(self, pointer: int, nbytes: int) -> None:
        self._pointer: int | None = pointer
        self.nbytes = nbytes
        self._own(pointer, self._FREE, context := current_context())
        self._context_id = context.id
        #: For the runtime's own use: which streams may have work on this memory.
        self.stream_state = StreamState(context._ordinal)
        track(self)

    def get_pointer(self) -> int:
        """Return the address. Raises `LogicError` if the memory has been freed or its context detached."""
        if self._pointer is None:
            raise LogicError("this device allocation has been freed")
        if not self.context.alive:
            raise LogicError("this device allocation was freed when its context was detached")
        if captures and (capture := current_capture()):  # The address may be about to go into the graph.
            capture.keep_memory(self)
        return self._pointer

    __index__ = get_pointer
    #: The address for work that jitcache itself orders. The default pool does not count this as an export.
    _address = property(raises_attribute_errors(get_pointer))

    def free(self) -> None:
        """Free the memory now. Raises `LogicError` if it has been freed already."""
        if self._pointer is None:
            raise LogicError("this device allocation has been freed already")
        self._pointer = None
        self._release_unless_captured()

    def __repr__(self) -> str:
        where = "freed" if self._pointer is None else f"at {self._pointer:#x}"
        return f"<DeviceAllocation of {self.nbytes} bytes, {where}>"


def plain_address(memory: Any, nbytes: int, stream: Any = None) -> int:
    """The address of an allocation or a `GPUArray`, or a raw one, for a copy of `nbytes` on `stream`.

    It is 0 unless the driver's bare call does all that is needed, with nothing to order, to capture or to refuse. So
    `stream` must be None or an ordinary `Stream`.
    """
    if busy or captures or not nbytes:
        return 0
    offset = 0
    if isinstance(memory, DeviceAllocation):
        state, room = memory.stream_state, memory.nbytes
    elif type(memory) is int:
        return memory if stream is None and 0 < memory < 1 << 64 and not current_context().variables.at(memory) else 0
    elif not isinstance(memory, ArrayBase) or not (layout := memory._layout).forc:
        return 0
    else:
        state, room, offset, memory = memory.stream_state, layout.nbytes, memory._view_offset or 0, memory._memory
        if not isinstance(memory, DeviceAllocation) or (state.stream is not None and state.stream is not stream):
            return 0
    if nbytes > room or memory._context_id != quick_context_id() or not (address := memory._pointer):
        return 0
    if stream is not None:
        if type(stream) is not Stream or not stream._is_ordinary:
            return 0
        if state.stream is not stream:
            state.untracked = True
    return address + offset


def pooled_memory(infos: Iterable[ArrayInfo]) -> list[DeviceAllocation]:
    """The allocations of these arrays that a pool would hand out again once they are dropped."""
    found = (info.array._memory if isinstance(info.array, ArrayBase) else info.array for info in infos)
    return [memory for memory in found if isinstance(memory, DeviceAllocation) and hasattr(memory, "_pool")]


def allocate(function: str, nbytes: int, *args: Any) -> Any:
    """Call the driver's `function` for about `nbytes`. If memory is short, free all that is unused and call again."""
    context = current_context()
    if not (answer := functions[function](*args))[0]:
        return answer[1] if len(answer) == 2 else answer[1:]
    status, result = int(answer[0]), None
    if status == Status.OUT_OF_MEMORY:
        import gc

        if not captures:  # Allocations may be waiting for their kernels, or in reference cycles.
            api.attempt("cuCtxSynchronize")
        release_finished(context)
        release_ended_graphs()
        gc.collect()
        for pool in list(pools):
            pool.free_held()
        status, result = api.attempt(function, *args)
    if status:
        device_is_full = status == Status.OUT_OF_MEMORY and "Host" not in function
        advice = "The device has {:,} of {:,} bytes free.".format(*mem_get_info()) if device_is_full else ""
        raise api.error(status, f"allocating {nbytes:,} bytes", advice)
    return result


def empty_default_pools() -> None:
    """Give back the memory that the default pools keep unused."""
    release_ended_graphs()
    for pool in list(default_pools.values()):
        pool.free_held()


def mem_alloc(bytes: int) -> DeviceAllocation:
    """Allocate device memory in the current context.

    Args:
        bytes: The size. A size of 0 gives the null pointer.

    Returns:
        The allocation, whose contents are uninitialised.

    Raises:
        MemoryError: The device has too little free memory, even after waiting for its kernels, collecting garbage and
            emptying the memory pools.
        ArgumentError: The size is not an integer.
        UsageError: The size is negative or too large.
    """
    nbytes = count_of(bytes, "the size")
    return DeviceAllocation(int(allocate("cuMemAlloc", nbytes, nbytes)) if nbytes else 0, nbytes)


def mem_alloc_like(ary: Any) -> DeviceAllocation:
    """Return a new allocation with as many bytes as the array `ary`. It raises what `mem_alloc` raises."""
    return mem_alloc(ary.nbytes)


def mem_alloc_pitch(width: int, height: int, access_size: int) -> tuple[DeviceAllocation, int]:
    """Allocate a two-dimensional region, with each row padded for coalesced access.

    Args:
        width: The bytes in a row.
        height: The number of rows.
        access_size: The size of the largest reads and writes that kernels will make: 4, 8 or 16 bytes.

    Returns:
        The allocation, and the pitch, which is the number of bytes from one row to the next.

    Raises:
        MemoryError: The device has too little free memory.
    """
    width, height = count_of(width, "width"), count_of(height, "height")
    pointer, pitch = allocate("cuMemAllocPitch", width * height, width, height, access_size)
    return DeviceAllocation(int(pointer), pitch * height), pitch


def mem_get_info() -> tuple[int, int]:
    """Return the free bytes and the total bytes of the current context's device.

    The unused memory that the default pool keeps for arrays is given back first.
    """
    release_ended_graphs()
    if (pool := default_pools.get(current_context().id)) and pool._held_bytes:
        pool.free_held()
    free, total = api.call("cuMemGetInfo")
    return free, total


def mem_get_address_range(ptr: Any) -> tuple[int, int]:
    """Return the start and the size of the allocation that holds the address `ptr`, or raise `LogicError`."""
    current_context()
    status, base, size = functions["cuMemGetAddressRange"](int(ptr))
    if status:
        raise api.error(status, "cuMemGetAddressRange")
    return int(base), size
