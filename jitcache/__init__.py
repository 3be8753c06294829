"""Compile, cache and launch CUDA C++ kernels from Python."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jitcache import errors

if sys.platform == "win32":
    raise ImportError("jitcache does not support Windows. It needs Linux, which WSL 2 provides.")

import_module("jitcache.core.fork")  # Its hook must be in place before any import that is put off until first use.

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    # Type checkers cannot follow `__getattr__`. A test keeps these lines equal to `_PUBLIC`.
    from jitcache.building.artifact import Artifact as Artifact
    from jitcache.building.batches.many import BuildManyError as BuildManyError
    from jitcache.building.batches.many import build_many as build_many
    from jitcache.building.builds import build as build
    from jitcache.building.builds import compile as compile
    from jitcache.building.linking.links import link as link
    from jitcache.building.shipped import add_bundle as add_bundle
    from jitcache.errors import *  # noqa: F403
    from jitcache.errors import MemoryError as MemoryError
    from jitcache.errors import RuntimeError as RuntimeError
    from jitcache.modules.dynamic import DynamicModule as DynamicModule
    from jitcache.modules.dynamic import DynamicSourceModule as DynamicSourceModule
    from jitcache.modules.function import Function as Function
    from jitcache.modules.host import HostModule as HostModule
    from jitcache.modules.host_function import HostFunction as HostFunction
    from jitcache.modules.loading import load as load
    from jitcache.modules.module import Module as Module
    from jitcache.modules.source import SourceModule as SourceModule
    from jitcache.modules.template import Template as Template
    from jitcache.runtime.graph import Graph as Graph
    from jitcache.runtime.interop.strided import Strided as Strided
    from jitcache.runtime.launch.tensor_map import TensorMap as TensorMap
    from jitcache.runtime.memory.transfer import In as In
    from jitcache.runtime.memory.transfer import InOut as InOut
    from jitcache.runtime.memory.transfer import Out as Out
    from jitcache.tuning.autotune import autotune as autotune
    from jitcache.tuning.kernel import TunedKernel as TunedKernel

__version__ = "0.13.0"
#: The version, under PyCUDA's names.
VERSION = tuple(int(part) for part in __version__.split(".")[:3])
VERSION_STATUS = ""
VERSION_TEXT = __version__

#: The public names, by their module. Each is imported on first use, so that a build loads neither NumPy nor the driver.
_PUBLIC = {
    "building.artifact": ("Artifact",),
    "building.batches.many": ("BuildManyError", "build_many"),
    "building.builds": ("build", "compile"),
    "building.linking.links": ("link",),
    "building.shipped": ("add_bundle",),
    "errors": (*errors.__all__, "MemoryError", "RuntimeError"),
    "modules.dynamic": ("DynamicModule", "DynamicSourceModule"),
    "modules.function": ("Function",),
    "modules.loading": ("load",),
    "modules.module": ("Module",),
    "modules.host": ("HostModule",),
    "modules.host_function": ("HostFunction",),
    "modules.source": ("SourceModule",),
    "modules.template": ("Template",),
    "runtime.graph": ("Graph",),
    "runtime.interop.strided": ("Strided",),
    "runtime.launch.tensor_map": ("TensorMap",),
    "runtime.memory.transfer": ("In", "InOut", "Out"),
    "tuning.autotune": ("autotune",),
    "tuning.kernel": ("TunedKernel",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
if not TYPE_CHECKING:  # Type checkers would take a computed list for an empty one.
    __all__ = sorted(_HOMES.keys() - {"MemoryError", "RuntimeError"})  # `import *` must not hide those builtins.
# These need no import statement of their own. `autoinit` and `torch` do, since importing them has an effect.
_SUBMODULES = (
    "characterize", "compiler", "cumath", "curandom", "driver", "elementwise", "gpuarray", "jax", "notebook",
    "reduction", "runtime", "scan", "tools",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        from jitcache.core.attributes import raises_attribute_errors

        return raises_attribute_errors(import_module)(f"jitcache.{name}")  # `compiler` reads the settings on import.
    if name not in _HOMES:
        raise AttributeError(f"module 'jitcache' has no attribute {name!r}")
    _hook_into_ipython()
    value = globals()[name] = getattr(import_module(f"jitcache.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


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
