"""Compile, cache and launch CUDA C++ kernels from Python."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("jitcache does not support Windows. It needs Linux, which WSL 2 provides.")

import_module("jitcache.core.fork")  # Its hook must be in place before any import that is put off until first use.

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from jitcache.building.artifact import Artifact
    from jitcache.building.batches.many import BuildManyError, build_many
    from jitcache.building.builds import build, compile
    from jitcache.building.linking.links import link
    from jitcache.building.shipped import add_bundle
    from jitcache.errors import (
        ArgumentError,
        ArgumentWarning,
        CacheMissError,
        CacheWarning,
        CompileError,
        CompilerWarning,
        CompileTimeoutError,
        Error,
        KernelError,
        LaunchError,
        LinkError,
        LogicError,
        ToolchainError,
        TuningError,
        TuningWarning,
        UnsupportedError,
        UsageError,
    )
    from jitcache.errors import MemoryError as MemoryError
    from jitcache.errors import RuntimeError as RuntimeError
    from jitcache.modules.dynamic import DynamicModule, DynamicSourceModule
    from jitcache.modules.module import Function, Module, load
    from jitcache.modules.source import SourceModule
    from jitcache.modules.template import Template
    from jitcache.runtime.interop.strided import Strided
    from jitcache.runtime.launch.tensor_map import TensorMap
    from jitcache.runtime.memory.transfer import In, InOut, Out
    from jitcache.tuning.autotune import autotune
    from jitcache.tuning.kernel import TunedKernel

__version__ = "0.7.0"
#: The version, under PyCUDA's names.
VERSION = tuple(int(part) for part in __version__.split(".")[:3])
VERSION_STATUS = ""
VERSION_TEXT = __version__

# `MemoryError` and `RuntimeError` are public too. They are left out so that `import *` does not hide the builtins.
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
    "KernelError",
    "LaunchError",
    "LinkError",
    "LogicError",
    "Module",
    "Out",
    "SourceModule",
    "Strided",
    "Template",
    "TensorMap",
    "ToolchainError",
    "TunedKernel",
    "TuningError",
    "TuningWarning",
    "UnsupportedError",
    "UsageError",
    "add_bundle",
    "autotune",
    "build",
    "build_many",
    "compile",
    "link",
    "load",
]
_PUBLIC = (*__all__, "MemoryError", "RuntimeError")

# Each name is imported on first use, so that a program that only builds never loads NumPy or the driver.
# The names that are not listed here are in `errors`.
_HOMES = {
    "building.artifact": ("Artifact",),
    "building.batches.many": ("BuildManyError", "build_many"),
    "building.builds": ("build", "compile"),
    "building.linking.links": ("link",),
    "building.shipped": ("add_bundle",),
    "modules.dynamic": ("DynamicModule", "DynamicSourceModule"),
    "modules.module": ("Function", "Module", "load"),
    "modules.source": ("SourceModule",),
    "modules.template": ("Template",),
    "runtime.interop.strided": ("Strided",),
    "runtime.launch.tensor_map": ("TensorMap",),
    "runtime.memory.transfer": ("In", "InOut", "Out"),
    "tuning.autotune": ("autotune",),
    "tuning.kernel": ("TunedKernel",),
}
# These need no import statement of their own. `autoinit` and `torch` do, since importing them has an effect.
_SUBMODULES = (
    "characterize", "compiler", "cumath", "curandom", "driver", "elementwise", "errors", "gpuarray", "jax", "notebook",
    "reduction", "runtime", "scan", "tools",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        from jitcache.core.attributes import raises_attribute_errors

        return raises_attribute_errors(import_module)(f"jitcache.{name}")  # `compiler` reads the settings on import.
    if name not in _PUBLIC:
        raise AttributeError(f"module 'jitcache' has no attribute {name!r}")
    _hook_into_ipython()
    home = next((module for module, names in _HOMES.items() if name in names), "errors")
    value = globals()[name] = getattr(import_module(f"jitcache.{home}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_PUBLIC})


def load_ipython_extension(ipython: Any) -> None:
    """Add the `%%cuda` magic to the shell `ipython`. `%load_ext jitcache` calls this."""
    from jitcache import notebook

    notebook.load_extension(ipython)


def _hook_into_ipython() -> None:
    if "IPython" in sys.modules:
        from jitcache import notebook

        notebook.install_hooks()


class _OldPathFinder:
    """The last finder that Python asks. It answers for modules that earlier releases had, which pickles name."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("jitcache.") or name.startswith("jitcache.compat"):
            return None
        from jitcache.compat import moved

        return moved.find_spec(name)


sys.meta_path.append(_OldPathFinder)
_hook_into_ipython()
