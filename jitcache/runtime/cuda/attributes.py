"""Facts about devices, by ordinal. Reading them creates no context."""

from __future__ import annotations

import functools

from jitcache.core.config import settings
from jitcache.errors import UsageError
from jitcache.runtime.cuda import api


def device_count() -> int:
    """The number of GPUs that this process can see."""
    return int(api.call("cuDeviceGetCount"))


@functools.cache
def fixed_attribute(ordinal: int, name: str) -> int:
    """Read and remember an attribute that never changes. `name` lacks the driver's prefix, as in `WARP_SIZE`."""
    attribute = getattr(api.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(api.call("cuDeviceGetAttribute", attribute, ordinal))


def default_ordinal() -> int:
    """The device to use when no context is current: the one that `CUDA_DEVICE` names, or else the first."""
    text = settings().cuda_device
    if text is None:
        return 0
    count = device_count()
    if not text.isdecimal() or int(text) >= count:
        raise UsageError(f"CUDA_DEVICE={text!r} is not valid: use a device number from 0 to {count - 1}")
    return int(text)


def compute_capability(ordinal: int) -> tuple[int, int]:
    """A device's compute capability, as (major, minor)."""
    return fixed_attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), fixed_attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


def arch_name(capability: tuple[int, int]) -> str:
    """The arch of a compute capability: `sm_90` for (9, 0)."""
    major, minor = capability
    return f"sm_{major}{minor}"
