"""GPUs and what they can do."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

from jitcache.core.config import settings
from jitcache.errors import LogicError, UsageError
from jitcache.runtime.cuda import api

if TYPE_CHECKING:
    from jitcache.runtime.cuda.context import Context

__all__ = ["Device", "default_ordinal", "fixed_attribute"]


@functools.cache
def fixed_attribute(ordinal: int, name: str) -> int:
    """An attribute that never changes, by the end of its name in the driver: `WARP_SIZE`."""
    attribute = getattr(api.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(api.call("cuDeviceGetAttribute", attribute, ordinal))


def default_ordinal() -> int:
    """The device to use where no context says otherwise: `CUDA_DEVICE`, or the first."""
    text = settings().cuda_device
    if text is None:
        return 0
    count = Device.count()
    if not text.isdecimal() or int(text) >= count:
        raise UsageError(f"CUDA_DEVICE={text!r} is not valid: use a device number from 0 to {count - 1}")
    return int(text)


class Device:
    """A GPU, by its number or its PCI bus id. Its attributes read as fields too: `device.warp_size`."""

    def __init__(self, number: int | str) -> None:
        if isinstance(number, str):
            number = int(api.call("cuDeviceGetByPCIBusId", number.encode()))
        self.ordinal = operator.index(number)
        if not 0 <= self.ordinal < self.count():
            raise LogicError(f"there is no device {number}: the numbers run from 0 to {self.count() - 1}")

    @staticmethod
    def count() -> int:
        return int(api.call("cuDeviceGetCount"))

    def name(self) -> str:
        return self._text("cuDeviceGetName")

    def pci_bus_id(self) -> str:
        return self._text("cuDeviceGetPCIBusId")

    def _text(self, query: str) -> str:
        return bytes(api.call(query, 256, self.ordinal)).partition(b"\0")[0].decode()

    def compute_capability(self) -> tuple[int, int]:
        return (
            fixed_attribute(self.ordinal, "COMPUTE_CAPABILITY_MAJOR"),
            fixed_attribute(self.ordinal, "COMPUTE_CAPABILITY_MINOR"),
        )

    def total_memory(self) -> int:
        return int(api.call("cuDeviceTotalMem", self.ordinal))

    def get_attribute(self, attr: int) -> int:
        from jitcache.runtime.cuda.enums import compute_mode, device_attribute

        value = int(api.call("cuDeviceGetAttribute", api.bindings().CUdevice_attribute(int(attr)), self.ordinal))
        return compute_mode(value) if attr == device_attribute.COMPUTE_MODE else value

    def get_attributes(self) -> dict[Any, int]:
        """Every `device_attribute` that this driver knows."""
        from jitcache.runtime.cuda.enums import device_attribute

        found = {}
        for attribute in device_attribute:
            try:
                found[attribute] = self.get_attribute(attribute)
            except LogicError:
                continue
        return found

    def can_access_peer(self, dev: Device) -> bool:
        return bool(api.call("cuDeviceCanAccessPeer", self.ordinal, dev.ordinal))

    def make_context(self, flags: int = 0) -> Context:
        """Create a context of its own and make it current."""
        from jitcache.runtime.cuda.context import create

        return create(self, flags)

    def retain_primary_context(self) -> Context:
        """The context that torch, CuPy, JAX and the runtime API share. It is not made current."""
        from jitcache.runtime.cuda.context import primary

        return primary(self.ordinal)

    def __getattr__(self, name: str) -> int:
        from jitcache.runtime.cuda.enums import device_attribute

        if name.upper() not in device_attribute.__members__:
            raise AttributeError(f"'Device' object has no attribute {name!r}")
        return self.get_attribute(device_attribute[name.upper()])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.ordinal == self.ordinal

    def __hash__(self) -> int:
        return self.ordinal

    def __repr__(self) -> str:
        return f"Device({self.ordinal})"
