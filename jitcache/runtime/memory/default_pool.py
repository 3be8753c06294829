"""The pools that arrays and their operations take memory from when the user has named no allocator."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jitcache.core.config import settings
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import quick_context_id
from jitcache.runtime.cuda.capture import current_capture
from jitcache.runtime.cuda.context import relaxed_capture
from jitcache.runtime.cuda.device import Context
from jitcache.runtime.cuda.stream_state import can_use_default_stream
from jitcache.runtime.interop.readers import context_for
from jitcache.runtime.memory import allocation
from jitcache.runtime.memory.allocation import DeviceAllocation, default_pools
from jitcache.runtime.memory.pools import DevicePool, PooledDeviceAllocation

# The default pool holds at most this share of the device's memory, since other libraries cannot ask it for any back.
_DEFAULT_SHARE = 1 / 16
_new = object.__new__


class ResultAllocation(PooledDeviceAllocation):
    """Memory from the default pool. The user did not opt in to pooling, so its address must be safe on any stream."""

    #: Whether it is uninitialised, so that the user has no reason to wait for the work of its block's last owner.
    _is_blank = False

    def get_pointer(self) -> int:
        """Return the address. From now on, the block is reused only after a wait for the device."""
        address = DeviceAllocation.get_pointer(self)
        if self._is_blank and address not in self._pool._idle:
            with self.context._made_current() as is_current, relaxed_capture():
                if is_current and can_use_default_stream():
                    api.call("cuStreamSynchronize", 0)
                    self._is_blank = False
        self.stream_state.exported = True
        return address

    __index__ = get_pointer


class DefaultPool(DevicePool):
    """The pool from which arrays take their memory by default, in one context. It does not keep that context alive."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._context: Callable[[], Any] = weakref.ref(context)
        # With a default stream for each thread, the default stream no longer orders a block's users.
        self._limit = 0 if settings().has_per_thread_stream else context.device.total_memory() * _DEFAULT_SHARE
        self._block_sizes.exact_above = self._limit
        #: Unused words of pinned memory, with their addresses, for kernels to answer in. They go with the context.
        self.pinned_words: list[tuple[int, Any]] = []

    def allocate(self, nbytes: int) -> ResultAllocation:
        """Return an allocation of `nbytes`. The pool's context must be current."""
        memory = _new(ResultAllocation)  # Calling the class would go through C, which is slower.
        PooledDeviceAllocation.__init__(memory, self, self._context(), nbytes, self._block_sizes[nbytes])
        return memory


class GraphPool(DefaultPool):
    """The pool for the results in a `Graph`'s block. It frees nothing while the graph lives.

    The graph runs its work in order, so a later result can take the block of one that has been dropped.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._limit = math.inf
        allocation.pools.discard(self)

    def _give_back(self, address: int, is_busy: bool = False) -> None:
        super()._give_back(address)

    _discard = _give_back


def default_pool(values: Sequence[Any] = ()) -> DefaultPool:
    """The current context's `DefaultPool`. A thread with no context gets one on the GPU of the first array."""
    pool: DefaultPool | None = default_pools.get(quick_context_id())
    if pool is None and (pool := default_pools.get((context := context_for(values)).id)) is None:
        pool = default_pools.setdefault(context.id, DefaultPool(context))
        weakref.finalize(context, default_pools.pop, context.id, None).atexit = False
    return pool


def pool_for_results(pool: DefaultPool) -> DefaultPool:
    """The pool of the `Graph` whose block this thread is in, or else `pool`."""
    capture = current_capture()
    return capture.pool if capture and capture.stream_in(pool._context_id) else pool


class Scratch:
    """Device memory for the work that is queued on one stream inside a `with` block, which gives its address.

    On any stream but the default one, it comes from the driver's stream-ordered pool, which another library's graph
    can capture.
    """

    def __init__(self, nbytes: int, stream: int) -> None:
        self._nbytes, self._stream = nbytes, 0 if current_capture() else stream
        self._memory: Any = None

    def __enter__(self) -> int:
        if not self._nbytes:
            return 0
        if self._stream:
            self._memory = allocation.allocate("cuMemAllocAsync", self._nbytes, self._nbytes, self._stream)
            return int(self._memory)
        self._memory = pool_for_results(default_pool()).allocate(self._nbytes)
        return int(self._memory._pointer)

    def __exit__(self, *problem: object) -> None:
        if self._stream and self._nbytes:
            api.attempt("cuMemFreeAsync", self._memory, self._stream)
        self._memory = None
