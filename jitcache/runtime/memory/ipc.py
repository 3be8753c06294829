"""Sharing device memory between processes."""

from __future__ import annotations

from typing import Any

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.stream_state import StreamState
from jitcache.runtime.memory.allocation import DeviceAllocation, mem_get_address_range, track
from jitcache.runtime.memory.copies import device_view

_LAZY_ENABLE_PEER_ACCESS = 1


def mem_get_ipc_handle(devptr: Any) -> bytes:
    """Return the bytes from which another process opens the allocation that holds `devptr`.

    `devptr` is an allocation, a contiguous device array or an address. The other process gets the start of the whole
    allocation, which must live for as long as that process has it open. Raises `LogicError` if it cannot be shared.
    """
    status, handle = api.attempt("cuIpcGetMemHandle", device_view(devptr, 0, "devptr").pointer)
    if status:
        raise api.error(status, "sharing memory", "Only live memory from mem_alloc or a pool can be shared.")
    return api.ipc_bytes(handle)


class IPCMemoryHandle(DeviceAllocation):
    """Another process's memory, opened in the current context. It can be used wherever an allocation can.

    Args:
        ipc_handle: What `mem_get_ipc_handle` returned in that process.
        flags: A combination of `ipc_mem_flags`.

    Raises:
        LogicError: The driver cannot open the handle.
    """

    def __init__(self, ipc_handle: bytes, flags: int = _LAZY_ENABLE_PEER_ACCESS) -> None:
        current_context()
        handle = api.ipc_handle_from(ipc_handle, "CUipcMemHandle")
        status, pointer = api.attempt("cuIpcOpenMemHandle", handle, int(flags))
        if status:
            advice = "The handle must come from another process, which must still hold the memory."
            raise api.error(status, "opening shared memory", advice)
        self._pointer = int(pointer)
        self._own(self._pointer, "cuIpcCloseMemHandle")
        _, self.nbytes = mem_get_address_range(self._pointer)
        self.stream_state = StreamState(self.context.device.ordinal)
        track(self)

    def close(self) -> None:
        """Give up this process's access now. Raises `LogicError` if it is closed already."""
        self.free()
