"""Importing this makes the primary context current, on the device that `CUDA_DEVICE` names or else the first."""

from __future__ import annotations

from jitcache.driver import Device
from jitcache.tools import make_default_context

__all__ = ["context", "device"]

context = make_default_context(Device.retain_primary_context)
context.push()
device = context.device
