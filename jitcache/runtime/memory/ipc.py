"""Shares device memory between processes."""

from __future__ import annotations

from typing import Any

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.memory.allocation import DeviceAllocation, mem_get_address_range
from jitcache.runtime.memory.calls import device_info

_LAZY_ENABLE_PEER_ACCESS = 1


def mem_get_ipc_handle(devptr: Any) -> bytes:
    """Return the bytes from which another process opens the allocation that holds `devptr`.

    `devptr` is an allocation, a contiguous device array or an address. The other process gets the start of the whole
    allocation, which must live for as long as that process has it open. Raises `LogicError` if it cannot be shared.
    """
    address, advice = (
        device_info(devptr, 0, "devptr").pointer,
        "Only live memory from mem_alloc or a pool can be shared.",
    )
    if isinstance(memory := getattr(devptr, "_memory", devptr), DeviceAllocation):
        memory.get_pointer()  # The default pool must know that others use the block.
    return api.ipc_bytes(api.call_with_advice("sharing memory", advice, "cuIpcGetMemHandle", address))


class IPCMemoryHandle(DeviceAllocation):
    """Another process's memory, opened in the current context. It can be used wherever an allocation can.

    Args:
        ipc_handle: What `mem_get_ipc_handle` returned in that process.
        flags: A combination of `ipc_mem_flags`.

    Raises:
        LogicError: The driver cannot open the handle.
    """

    _FREE = "cuIpcCloseMemHandle"

    def __init__(self, ipc_handle: bytes, flags: int = _LAZY_ENABLE_PEER_ACCESS) -> None:
        current_context()
        handle = api.ipc_handle_from(ipc_handle, "CUipcMemHandle")
        advice = "The handle must come from another process, which must still hold the memory."
        pointer = int(api.call_with_advice("opening shared memory", advice, "cuIpcOpenMemHandle", handle, int(flags)))
        super().__init__(pointer, 0)
        _, self.nbytes = mem_get_address_range(pointer)

    def close(self) -> None:
        """Give up this process's access now. Raises `LogicError` if it is closed already."""
        self.free()
