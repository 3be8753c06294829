"""The driver's enums under PyCUDA's names. Their members and values come from cuda.bindings."""

from __future__ import annotations

import enum
from typing import Any

from jitcache.runtime.cuda import api

__all__ = [
    "array3d_flags",
    "array_format",
    "compute_mode",
    "ctx_flags",
    "device_attribute",
    "event_flags",
    "func_cache",
    "function_attribute",
    "host_alloc_flags",
    "ipc_mem_flags",
    "jit_fallback",
    "jit_input_type",
    "jit_option",
    "jit_target",
    "limit",
    "mem_attach_flags",
    "mem_host_register_flags",
    "memory_type",
    "pointer_attribute",
    "stream_flags",
]


class _Named(enum.IntEnum):
    """An enum whose members print as their names, as PyCUDA's do."""

    def __str__(self) -> str:
        return self.name


def _make(name: str, members: dict[str, int], meaning: str) -> Any:
    made = _Named(name, members, module=__name__)  # type: ignore[arg-type, call-arg]
    made.__doc__ = f"{meaning}. Calling it with a `value` returns that member, or raises `ValueError`."
    return made


def _from_driver(name: str, source: str, prefix: str, meaning: str) -> Any:
    """Copy the enum `source` of cuda.bindings, without the `prefix` of its members' names."""
    members = getattr(api.bindings(), source).__members__
    short = {key.removeprefix(prefix): int(value) for key, value in members.items()}
    short.pop("MAX", None)
    return _make(name, short, f"{meaning} (`{source}`)")


array_format = _from_driver("array_format", "CUarray_format", "CU_AD_FORMAT_", "The type of an `Array`'s channels")
compute_mode = _from_driver("compute_mode", "CUcomputemode", "CU_COMPUTEMODE_", "Who may create contexts on a device")
ctx_flags = _from_driver("ctx_flags", "CUctx_flags", "CU_CTX_", "The flags of `Device.make_context`")
device_attribute = _from_driver(
    "device_attribute", "CUdevice_attribute", "CU_DEVICE_ATTRIBUTE_", "What `Device.get_attribute` can read"
)
event_flags = _from_driver("event_flags", "CUevent_flags", "CU_EVENT_", "The flags of an `Event`")
func_cache = _from_driver("func_cache", "CUfunc_cache", "CU_FUNC_CACHE_", "How to divide L1 cache and shared memory")
function_attribute = _from_driver(
    "function_attribute", "CUfunction_attribute", "CU_FUNC_ATTRIBUTE_", "What `Function.get_attribute` can read"
)
ipc_mem_flags = _from_driver("ipc_mem_flags", "CUipcMem_flags", "CU_IPC_MEM_", "The flags of an `IPCMemoryHandle`")
jit_fallback = _from_driver("jit_fallback", "CUjit_fallback", "CU_", "What to load if no cubin matches the GPU exactly")
jit_input_type = _from_driver("jit_input_type", "CUjitInputType", "CU_JIT_INPUT_", "The kinds of input to a link")
jit_option = _from_driver("jit_option", "CUjit_option", "CU_JIT_", "The options of the driver's assembler and linker")
jit_target = _from_driver("jit_target", "CUjit_target", "CU_TARGET_", "The archs for `jit_option.TARGET`")
limit = _from_driver("limit", "CUlimit", "CU_LIMIT_", "What `Context.set_limit` can set")
mem_attach_flags = _from_driver(
    "mem_attach_flags", "CUmemAttach_flags", "CU_MEM_ATTACH_", "Which streams may use managed memory"
)
memory_type = _from_driver("memory_type", "CUmemorytype", "CU_MEMORYTYPE_", "The kinds of memory")
pointer_attribute = _from_driver(
    "pointer_attribute", "CUpointer_attribute", "CU_POINTER_ATTRIBUTE_", "What the driver knows of an address"
)
stream_flags = _from_driver("stream_flags", "CUstream_flags", "CU_STREAM_", "The flags of a `Stream`")
# cuda.bindings has no enums for these, since they are macros in cuda.h.
array3d_flags = _make(
    "array3d_flags",
    {"LAYERED": 1, "ARRAY3D_LAYERED": 1, "2DARRAY": 1, "SURFACE_LDST": 2, "CUBEMAP": 4, "TEXTURE_GATHER": 8},
    "The flags of an `ArrayDescriptor3D`",
)
host_alloc_flags = _make(
    "host_alloc_flags", {"PORTABLE": 1, "DEVICEMAP": 2, "WRITECOMBINED": 4}, "The flags of `pagelocked_empty`"
)
mem_host_register_flags = _make(
    "mem_host_register_flags",
    {"PORTABLE": 1, "DEVICEMAP": 2, "IOMEMORY": 4, "READ_ONLY": 8},
    "The flags of `register_host_memory`",
)
