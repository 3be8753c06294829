"""The driver's enums under PyCUDA's names. Their members and values come from cuda.bindings."""

from __future__ import annotations

import enum
from typing import Any

from jitcache.runtime.cuda import api

__all__ = [
    "compute_mode",
    "ctx_flags",
    "device_attribute",
    "event_flags",
    "func_cache",
    "function_attribute",
    "host_alloc_flags",
    "jit_fallback",
    "jit_input_type",
    "jit_option",
    "jit_target",
    "limit",
    "mem_attach_flags",
    "mem_host_register_flags",
    "stream_flags",
]


class _Named(enum.IntEnum):
    def __str__(self) -> str:
        return self.name


def _make(name: str, members: dict[str, int]) -> Any:
    return _Named(name, members, module=__name__)  # type: ignore[arg-type, call-arg]


def _from_driver(name: str, source: str, prefix: str) -> Any:
    members = getattr(api.bindings(), source).__members__
    short = {key.removeprefix(prefix): int(value) for key, value in members.items()}
    short.pop("MAX", None)
    return _make(name, short)


compute_mode = _from_driver("compute_mode", "CUcomputemode", "CU_COMPUTEMODE_")
ctx_flags = _from_driver("ctx_flags", "CUctx_flags", "CU_CTX_")
device_attribute = _from_driver("device_attribute", "CUdevice_attribute", "CU_DEVICE_ATTRIBUTE_")
event_flags = _from_driver("event_flags", "CUevent_flags", "CU_EVENT_")
func_cache = _from_driver("func_cache", "CUfunc_cache", "CU_FUNC_CACHE_")
function_attribute = _from_driver("function_attribute", "CUfunction_attribute", "CU_FUNC_ATTRIBUTE_")
jit_fallback = _from_driver("jit_fallback", "CUjit_fallback", "CU_")
jit_input_type = _from_driver("jit_input_type", "CUjitInputType", "CU_JIT_INPUT_")
jit_option = _from_driver("jit_option", "CUjit_option", "CU_JIT_")
jit_target = _from_driver("jit_target", "CUjit_target", "CU_TARGET_")
limit = _from_driver("limit", "CUlimit", "CU_LIMIT_")
mem_attach_flags = _from_driver("mem_attach_flags", "CUmemAttach_flags", "CU_MEM_ATTACH_")
stream_flags = _from_driver("stream_flags", "CUstream_flags", "CU_STREAM_")
# These two are macros in cuda.h.
host_alloc_flags = _make("host_alloc_flags", {"PORTABLE": 1, "DEVICEMAP": 2, "WRITECOMBINED": 4})
mem_host_register_flags = _make(
    "mem_host_register_flags", {"PORTABLE": 1, "DEVICEMAP": 2, "IOMEMORY": 4, "READ_ONLY": 8}
)
