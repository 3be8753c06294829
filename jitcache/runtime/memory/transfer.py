"""`In`, `Out` and `InOut`: host arrays that a launch copies to the device and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitcache.runtime.memory.allocation import DeviceAllocation, mem_alloc
from jitcache.runtime.memory.calls import host_array
from jitcache.runtime.memory.copies import memcpy_dtoh, memcpy_htod
from jitcache.runtime.memory.default_pool import default_pool
from jitcache.runtime.memory.memsets import memset_d8_async

__all__ = ["ArgumentHandler", "In", "InOut", "Out"]


class ArgumentHandler:
    """The base of `In` and `Out`: a kernel argument that pairs a host array with device memory of the same size.

    A launch calls `pre_call` before the kernel. If the handler has a `post_call`, it waits for the kernel and calls
    that.

    Args:
        ary: A contiguous NumPy array or host buffer, kept as the attribute `array`. A launch checks it.
    """

    def __init__(self, ary: Any) -> None:
        self.array = ary
        self.dev_alloc: DeviceAllocation | None = None

    def get_device_alloc(self) -> DeviceAllocation:
        """Return the device memory, which the default pool gives on first use, and again for a new size or context.

        It raises what `mem_alloc` raises.
        """
        array, held, pool = self.array, self.dev_alloc, default_pool()
        nbytes = (array if type(array) is np.ndarray else host_array(array)).nbytes
        if held is None or held.nbytes != nbytes or held._context_id != pool._context_id:
            held = self.dev_alloc = pool.allocate(nbytes) if nbytes else mem_alloc(0)
            if not isinstance(self, In):  # Fresh memory usually holds zeros, and programs come to rely on that.
                memset_d8_async(held, 0, nbytes)
        return held

    def pre_call(self, stream: Any) -> None:
        """Do nothing. A launch calls this before the kernel, with the `stream` that the launch was given."""


class In(ArgumentHandler):
    """A kernel argument that copies the host array `ary` to the device before the kernel runs."""

    def pre_call(self, stream: Any) -> None:
        """Copy the array to the device, synchronously whatever `stream` is. It raises what `memcpy_htod` raises."""
        memcpy_htod(self.get_device_alloc(), self.array)


class Out(ArgumentHandler):
    """A kernel argument that waits for the kernel, and copies its result into the host array `ary`.

    Its memory on the device starts as zeros.
    """

    def post_call(self, stream: Any) -> None:
        """Copy the result to the array, synchronously whatever `stream` is. It raises what `memcpy_dtoh` raises."""
        memcpy_dtoh(self.array, self.get_device_alloc())


class InOut(In, Out):
    """A kernel argument that copies the host array `ary` to the device before the kernel runs, and back after it."""
