"""`In`, `Out` and `InOut`: host arrays that a launch copies to the device and back."""

from __future__ import annotations

from typing import Any

from jitcache.runtime.cuda.context import current
from jitcache.runtime.memory.allocation import DeviceAllocation, mem_alloc
from jitcache.runtime.memory.copies import host_array, memcpy_dtoh, memcpy_htod

__all__ = ["ArgumentHandler", "In", "InOut", "Out"]


class ArgumentHandler:
    """A host array with device memory of the same size. A launch calls `pre_call`, and `post_call` if there is one."""

    def __init__(self, ary: Any) -> None:
        self.array = ary
        self.dev_alloc: DeviceAllocation | None = None

    def get_device_alloc(self) -> DeviceAllocation:
        nbytes = host_array(self.array).nbytes
        held = self.dev_alloc
        if held is None or held.nbytes != nbytes or held.context is not current():
            held = self.dev_alloc = mem_alloc(nbytes)
        return held

    def pre_call(self, stream: Any) -> None:
        pass


class In(ArgumentHandler):
    """Copy this array to the device before the kernel runs."""

    def pre_call(self, stream: Any) -> None:
        memcpy_htod(self.get_device_alloc(), self.array)


class Out(ArgumentHandler):
    """Wait for the kernel, and copy its result into this array. The kernel starts with uninitialised memory."""

    def post_call(self, stream: Any) -> None:
        memcpy_dtoh(self.array, self.get_device_alloc())


class InOut(In, Out):
    """Copy this array to the device before the kernel runs, and back after it."""
