"""PyCUDA's `driver`, over jitcache's runtime."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from jitcache.core import config
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES, left_out
from jitcache.errors import CompileError, Error, LaunchError, LogicError, MemoryError, RuntimeError
from jitcache.modules.module import Function, Module, load
from jitcache.runtime.cuda import api, enums
from jitcache.runtime.cuda.api import init
from jitcache.runtime.cuda.context import Context, current, current_arch
from jitcache.runtime.cuda.context import driver_version as get_driver_version
from jitcache.runtime.cuda.device import Device
from jitcache.runtime.cuda.enums import *  # noqa: F403
from jitcache.runtime.cuda.linker import link_with_driver
from jitcache.runtime.cuda.stream import Event, Stream
from jitcache.runtime.memory import copies, host
from jitcache.runtime.memory.allocation import (
    DeviceAllocation,
    PointerHolderBase,
    mem_alloc,
    mem_alloc_like,
    mem_alloc_pitch,
    mem_get_address_range,
    mem_get_info,
)
from jitcache.runtime.memory.copies import *  # noqa: F403
from jitcache.runtime.memory.host import *  # noqa: F403
from jitcache.runtime.memory.transfer import ArgumentHandler, In, InOut, Out

__all__ = [
    "ArgumentHandler",
    "CompileError",
    "Context",
    "Device",
    "DeviceAllocation",
    "Error",
    "Event",
    "Function",
    "In",
    "InOut",
    "LaunchError",
    "LogicError",
    "MemoryError",
    "Module",
    "Out",
    "PointerHolderBase",
    "RuntimeError",
    "Stream",
    "get_driver_version",
    "get_version",
    "init",
    "mem_alloc",
    "mem_alloc_like",
    "mem_alloc_pitch",
    "mem_get_address_range",
    "mem_get_info",
    "module_from_buffer",
    "module_from_file",
    "set_debugging",
    "start_profiler",
    "stop_profiler",
]
__all__ += copies.__all__
__all__ += enums.__all__
__all__ += host.__all__

#: Build with `-g -G`, keep the intermediate files and use no cache.
CUDA_DEBUGGING: bool


def set_debugging(flag: bool = True) -> None:
    config.debugging = bool(flag)


def get_version() -> tuple[int, int, int]:
    """The version of CUDA that cuda-bindings was built for."""
    version = api.bindings().CUDA_VERSION
    return version // 1000, version % 1000 // 10, version % 10


def module_from_file(filename: str | os.PathLike[str]) -> Module:
    """Load a cubin, PTX or fatbin file."""
    return load(Path(filename))


def module_from_buffer(
    buffer: Any,
    options: Iterable[tuple[int, int]] = (),
    message_handler: Callable[[bool, str, str], object] | None = None,
) -> Module:
    """Load a cubin, PTX or fatbin.

    `options` are `(jit_option, value)` pairs for assembling PTX. `message_handler` gets (succeeded, log, errors).
    """
    image = buffer.encode() if isinstance(buffer, str) else bytes(memoryview(buffer))
    chosen, log = dict(options), ""
    try:
        if chosen and b"\0" not in image.rstrip(b"\0"):
            arch = "sm_{}{}".format(*current_arch())
            image, log = link_with_driver([("ptx", image, "buffer")], arch=arch, options=chosen)
        module = load(image)
    except Error as problem:
        if message_handler:
            message_handler(False, log, str(problem))
        raise
    if message_handler:
        message_handler(True, log, "")
    return module


def start_profiler() -> None:
    current()
    api.call("cuProfilerStart")


def stop_profiler() -> None:
    current()
    api.call("cuProfilerStop")


def initialize_profiler(config_file: str, output_file: str, output_mode: int) -> None:
    """Does nothing, as in CUDA 11 and later: Nsight takes its settings from its command line."""


class _Driver(ModuleType):
    """This module's type, so that assigning to `CUDA_DEBUGGING` reaches the compiler."""

    CUDA_DEBUGGING = property(lambda _: config.debugging, lambda _, flag: set_debugging(flag))


sys.modules[__name__].__class__ = _Driver

__getattr__ = left_out(
    __name__,
    {
        "Array ArrayDescriptor ArrayDescriptor3D SurfaceReference TRSF_NORMALIZED_COORDINATES TRSF_READ_AS_INTEGER "
        "TextureReference address_mode array3d_flags array_format bind_array_to_texref dtype_to_array_format "
        "filter_mode gpuarray_to_array make_multichannel_2d_array matrix_to_array matrix_to_texref memcpy_atoa "
        "memcpy_atod memcpy_atoh memcpy_dtoa memcpy_htoa np_to_array": NO_TEXTURE_REFERENCES,
        "Memcpy2D Memcpy3D Memcpy3DPeer": "Use cuMemcpy2D or cuMemcpy3D of cuda.bindings.driver, with int(allocation).",
        "IPCMemoryHandle mem_get_ipc_handle": "Use the cuIpc* calls of cuda.bindings.driver, with int(allocation).",
        "shared_config": "Shared memory's bank size has been fixed since Maxwell, so there is nothing to choose.",
        "Linker": "Use jitcache.link() or jitcache.DynamicModule.",
    },
)
