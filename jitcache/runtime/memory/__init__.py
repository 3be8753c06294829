"""Allocates device and host memory, and copies and fills it."""

# Version 1 of the pickles names these here, where a file of this name once was.
from jitcache.runtime.interop.pointers import PointerHolderBase
from jitcache.runtime.memory.allocation import (
    DeviceAllocation,
    mem_alloc,
    mem_alloc_like,
    mem_alloc_pitch,
    mem_get_address_range,
    mem_get_info,
)

__all__ = [
    "DeviceAllocation",
    "PointerHolderBase",
    "mem_alloc",
    "mem_alloc_like",
    "mem_alloc_pitch",
    "mem_get_address_range",
    "mem_get_info",
]
