"""Refusing to copy a number from the device while a graph is captured. The copy would end the capture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.stream import handle_of, is_capturing
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.traced import refuse_traced
from jitcache.runtime.interop.views import array_kind, context_for


def _is_on_device(value: Any) -> bool:
    cls: type = type(value)
    kind = array_kind(cls)
    if kind == "traced":
        refuse_traced(value)
    if kind == "torch":
        return bool(value.is_cuda)
    if kind == "jax":
        return any(device.platform != "cpu" for device in value.devices())
    return kind in ("cupy", "gpuarray") or hasattr(value, "__cuda_array_interface__")


def refuse_copy_in_capture(value: Any, stream: Any, args: Sequence[Any]) -> None:
    """Raise `ArgumentMismatch` if `value` is traced, or is on the device while the launch is being captured."""
    if not _is_on_device(value):
        return
    others = (arg for arg in args if array_kind(arg.__class__) == "other")
    streams = [stream, *(getattr(arg, "__cuda_array_interface__", {}).get("stream") for arg in others)]
    if any(map(is_capturing, [*map(handle_of, streams), *current_streams(context_for(args).device.ordinal)])):
        raise ArgumentMismatch(
            "a value on the host while a graph is being captured",
            "Copying it from the device would end the capture. Pass a number, or have the kernel take a pointer to it",
        )
