"""PyCUDA's `driver`: devices, contexts, streams, memory and copies."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jitcache.core import config
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES, left_out
from jitcache.errors import CompileError, Error, LaunchError, LogicError
from jitcache.errors import MemoryError as MemoryError
from jitcache.errors import RuntimeError as RuntimeError
from jitcache.runtime.cuda import enums
from jitcache.runtime.cuda.api import get_version, init
from jitcache.runtime.cuda.context import driver_version as get_driver_version
from jitcache.runtime.cuda.device import Context, Device, start_profiler, stop_profiler
from jitcache.runtime.cuda.device import initialize_profiler as initialize_profiler
from jitcache.runtime.cuda.enums import *  # noqa: F403
from jitcache.runtime.cuda.stream import Event, Stream
from jitcache.runtime.interop.pointers import PointerHolderBase
from jitcache.runtime.memory import array_copies, copies, host, memsets
from jitcache.runtime.memory.allocation import (
    DeviceAllocation,
    mem_alloc,
    mem_alloc_like,
    mem_alloc_pitch,
    mem_get_address_range,
    mem_get_info,
)
from jitcache.runtime.memory.array_copies import *  # noqa: F403
from jitcache.runtime.memory.copies import *  # noqa: F403
from jitcache.runtime.memory.cuda_array import Array, ArrayDescriptor, ArrayDescriptor3D, dtype_to_array_format
from jitcache.runtime.memory.host import *  # noqa: F403
from jitcache.runtime.memory.ipc import IPCMemoryHandle, mem_get_ipc_handle
from jitcache.runtime.memory.memsets import *  # noqa: F403
from jitcache.runtime.memory.pitched import Memcpy2D, Memcpy3D, Memcpy3DPeer
from jitcache.runtime.memory.pools import PooledDeviceAllocation, PooledHostAllocation
from jitcache.runtime.memory.transfer import ArgumentHandler, In, InOut, Out

if TYPE_CHECKING:
    from jitcache.modules.function import Function
    from jitcache.modules.loading import module_from_buffer, module_from_file
    from jitcache.modules.module import Module

# `MemoryError` and `RuntimeError` are public too. They are left out so that `import *` does not hide the builtins.
__all__ = [
    "ArgumentHandler",
    "Array",
    "ArrayDescriptor",
    "ArrayDescriptor3D",
    "CompileError",
    "Context",
    "Device",
    "DeviceAllocation",
    "Error",
    "Event",
    "Function",
    "IPCMemoryHandle",
    "In",
    "InOut",
    "LaunchError",
    "LogicError",
    "Memcpy2D",
    "Memcpy3D",
    "Memcpy3DPeer",
    "Module",
    "Out",
    "PointerHolderBase",
    "PooledDeviceAllocation",
    "PooledHostAllocation",
    "Stream",
    "dtype_to_array_format",
    "get_driver_version",
    "get_version",
    "init",
    "mem_alloc",
    "mem_alloc_like",
    "mem_alloc_pitch",
    "mem_get_address_range",
    "mem_get_info",
    "mem_get_ipc_handle",
    "module_from_buffer",
    "module_from_file",
    "set_debugging",
    "start_profiler",
    "stop_profiler",
]
__all__ += array_copies.__all__
__all__ += copies.__all__
__all__ += enums.__all__
__all__ += host.__all__
__all__ += memsets.__all__

#: Build with `-g -G`, keep the intermediate files and use no cache.
CUDA_DEBUGGING: bool


def set_debugging(flag: bool = True) -> None:
    """Set `CUDA_DEBUGGING` to `flag`. While it is on, builds use `-g -G`, keep their files and skip the cache."""
    config.debugging = bool(flag)


class _Driver(ModuleType):
    """This module's type, so that assigning to `CUDA_DEBUGGING` reaches the compiler."""

    CUDA_DEBUGGING = property(lambda _: config.debugging, lambda _, flag: set_debugging(flag))


sys.modules[__name__].__class__ = _Driver

_left_out = left_out(
    __name__,
    {
        "SurfaceReference TRSA_OVERRIDE_FORMAT TRSF_NORMALIZED_COORDINATES TRSF_READ_AS_INTEGER TR_DEFAULT "
        "TextureReference address_mode bind_array_to_texref filter_mode matrix_to_texref": NO_TEXTURE_REFERENCES,
        "array_cubemap_face graphics_register_flags": "For OpenGL, use the cuGraphics* calls of cuda.bindings.driver.",
        "profiler_output_mode": "The profiler that it configured is gone. Use start_profiler() under Nsight Systems.",
        "shared_config": "Shared memory's bank size has been fixed since Maxwell, so there is nothing to choose.",
        "Linker": "Use jitcache.link() or jitcache.DynamicModule.",
    },
)

# These are imported on first use, so that a program that only manages memory does not load the toolchain or the cache.
_FROM_MODULES = ("Function", "Module", "module_from_buffer", "module_from_file")


def __getattr__(name: str) -> Any:
    if name not in _FROM_MODULES:
        return _left_out(name)
    from jitcache.modules import function, loading, module

    value = globals()[name] = getattr({"Function": function, "Module": module}.get(name, loading), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_FROM_MODULES})
