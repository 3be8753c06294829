"""Compile, cache and launch CUDA C++ kernels from Python."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .artifact import Artifact
    from .batch import BuildManyError, build_many
    from .dynamic import DynamicModule, DynamicSourceModule
    from .errors import (
        ArgumentError,
        ArgumentWarning,
        CacheMissError,
        CacheWarning,
        CompileError,
        CompilerWarning,
        CompileTimeoutError,
        Error,
        LaunchError,
        LinkError,
        LogicError,
        MemoryError,
        RuntimeError,
        ToolchainError,
        UnsupportedError,
        UsageError,
    )
    from .linking import link
    from .modules import SourceModule, load
    from .pipeline import build, compile
    from .runtime.function import Function
    from .runtime.module import Module
    from .runtime.transfer import In, InOut, Out

__version__ = "0.1.1"
#: The version, under PyCUDA's names.
VERSION = tuple(int(part) for part in __version__.split(".")[:3])
VERSION_TEXT = __version__

__all__ = [
    "ArgumentError",
    "ArgumentWarning",
    "Artifact",
    "BuildManyError",
    "CacheMissError",
    "CacheWarning",
    "CompileError",
    "CompileTimeoutError",
    "CompilerWarning",
    "DynamicModule",
    "DynamicSourceModule",
    "Error",
    "Function",
    "In",
    "InOut",
    "LaunchError",
    "LinkError",
    "LogicError",
    "MemoryError",
    "Module",
    "Out",
    "RuntimeError",
    "SourceModule",
    "ToolchainError",
    "UnsupportedError",
    "UsageError",
    "build",
    "build_many",
    "compile",
    "link",
    "load",
]

# Each name is imported on first use, so that a program that only builds never loads NumPy or the driver.
_HOMES = {
    "artifact": ("Artifact",),
    "batch": ("BuildManyError", "build_many"),
    "linking": ("link",),
    "dynamic": ("DynamicModule", "DynamicSourceModule"),
    "modules": ("SourceModule", "load"),
    "pipeline": ("build", "compile"),
    "runtime.function": ("Function",),
    "runtime.module": ("Module",),
    "runtime.transfer": ("In", "InOut", "Out"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jitcache' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "errors")
    value = globals()[name] = getattr(import_module(f"jitcache.{home}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(ipython: Any) -> None:
    """What `%load_ext jitcache` calls."""
    import_module("jitcache.notebook").load_extension(ipython)
