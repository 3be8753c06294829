"""The module paths of earlier releases. Pickles name classes and functions by them, so each must keep working."""

from __future__ import annotations

import functools
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: For each old module, the modules that now hold its names. All are below `jitcache`.
MOVED = {
    "arrays.arguments": ("arrays.dtypes",),
    "artifact": ("compat.artifacts",),
    "batch": ("building.batches.many",),
    "dynamic": ("modules.dynamic", "compat.artifacts"),
    "linking": ("building.linking.links",),
    "listings": ("building.listings",),
    "pipeline": ("building.builds",),
    "request": ("core.request",),
    "signature": ("compat.signatures",),
    "core.signature": ("compat.signatures", "core.kernel"),
    "core.cxx.params": ("compat.signatures", "core.cxx.parameter"),
    "core.cxx.templates": ("compat.signatures", "core.cxx.template"),
    "runtime.api": ("runtime.cuda.api",),
    "runtime.context": ("runtime.cuda.context", "runtime.cuda.device"),
    "runtime.copies": ("runtime.memory.copies", "runtime.memory.memsets"),
    "runtime.cuda.profiler": ("runtime.cuda.device",),
    "runtime.device": ("runtime.cuda.device",),
    "runtime.enums": ("runtime.cuda.enums",),
    "runtime.function": ("modules.function", "runtime.launch.function"),
    "runtime.host": ("runtime.memory.host",),
    "runtime.module": ("modules.module",),
    "runtime.storage": ("arrays.gpuarray",),
    "runtime.stream": ("runtime.cuda.stream",),
    "runtime.timing": ("runtime.launch.timing",),
    "runtime.transfer": ("runtime.memory.transfer",),
}
#: The same for the modules that still exist. Each lists the names that it has lost: see `core.attributes.old_names`.
SPLIT = {
    "arrays.reductions": ("arrays.kernels.indices",),
    "modules": ("modules.loading", "compat.artifacts"),
    "modules.module": ("modules.loading",),
    "modules.source": ("compat.artifacts",),
    "notebook.names": ("notebook.names",),
    "runtime.memory": ("runtime.memory.allocation", "runtime.interop.pointers"),
    "runtime.memory.copies": ("runtime.memory.memsets",),
}
_RENAMED = {"Family": "KernelFamily"}


def find(module: str, name: str) -> Any:
    """The object that earlier releases had under this name in this module."""
    for home in () if name.startswith("__") else (MOVED | SPLIT)[module.removeprefix("jitcache.")]:
        if (found := vars(import_module(f"jitcache.{home}")).get(_RENAMED.get(name, name))) is not None:
            return found
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Forwarder(Loader):
    """Makes an empty module that looks each name up in its new homes."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find, module.__name__)


def find_spec(name: str) -> ModuleSpec | None:
    """How to import the module `name`, or None if no earlier release had it."""
    return ModuleSpec(name, _Forwarder()) if name.removeprefix("jitcache.") in MOVED else None
