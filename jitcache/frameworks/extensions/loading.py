"""Loading an extension's library into the process: its Python module, its operators, or both."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any

import torch

from jitcache.cache.storage.tiers import tiers_for
from jitcache.core import log, scratch
from jitcache.core.binary import BuildResult
from jitcache.core.config import Settings
from jitcache.core.fork import new_lock
from jitcache.core.kernel import Library
from jitcache.frameworks.extensions import registrations
from jitcache.frameworks.extensions.extension import TORCH_LIBRARIES, Extension, NeedsRealHeaders
from jitcache.runtime.host_code import images
from jitcache.toolchain import options, shared_libraries

#: A symbol of torch's that this release lacks, or that the stand-ins declare and do not define. Not among them are the
#: instances of `data_ptr` and `item` for a type that is no dtype.
_TORCH_SYMBOL = re.compile(r"undefined symbol: (?:_Z[A-Z]*N[KRO]*(?:2at|3c10|5torch|6caffe2|8pybind11)|aoti_|torch_)")
_INSTANCE = re.compile(r"(?:data_ptr|4item)I")

#: Each library that has been loaded with its path, and each module, by the library's key.
_libraries: dict[str, tuple[ctypes.PyDLL, str]] = {}
_modules: dict[str, ModuleType] = {}
_lock = new_lock()


def load(
    extension: Extension, settings: Settings, is_module: bool, folder: str | None, result: BuildResult, is_quick: bool
) -> ModuleType | str:
    """The extension's module, or else its library's path. The same library is loaded only once."""
    key, file = result.key, f"{extension.name}.so"
    if folder:
        _save(os.path.join(folder, file), result.binary.image)
    with _lock:
        if key not in _libraries:
            # Programs give this path to torch, which must find the library that is loaded.
            stored = os.path.join(tiers_for(None, settings).persist({file: result.binary.image}), file)
            registrations.make_room(extension)
            _libraries[key] = _open(extension, settings, result, stored, is_module, is_quick)
        opened, path = _libraries[key]
        registrations.register(extension, opened, is_quick)
        if not is_module:
            torch.ops.loaded_libraries.add(path)
            return path
        if key not in _modules:
            _modules[key] = _import(extension.name, key, opened, path, is_quick)
        return _modules[key]


def _save(path: str, image: bytes) -> None:
    """Leave the library where torch would. It is never read from there."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if not os.path.isfile(path) or scratch.read(path) != image:
            with scratch.replacing(path) as temporary:
                scratch.write(temporary, image)
    except OSError as problem:
        log.warn_about_cache(
            path, f"{path} cannot be written ({problem.strerror}). The extension is loaded without it."
        )


def _open(
    extension: Extension, settings: Settings, result: BuildResult, stored: str, is_module: bool, is_quick: bool
) -> tuple[ctypes.PyDLL, str]:
    library = result.binary.kernels.library or Library()
    needed = [name for name in library.needed if name[3:-3] not in TORCH_LIBRARIES]
    own_folders = options.split_linking(extension.link_flags)[2]
    try:
        images.load_needed(needed, lambda: shared_libraries.load_folders(settings.nvcc, settings.environ), own_folders)
        if not os.statvfs(stored).f_flag & os.ST_NOEXEC:
            opened, path = ctypes.PyDLL(stored), stored
        else:
            with images.in_memory(result.binary.image) as path:
                opened = ctypes.PyDLL(path)
    except OSError as problem:
        reason = images.reason_of(problem).removeprefix(f"{stored}: ")
        if is_quick and _TORCH_SYMBOL.search(reason) and not _INSTANCE.search(reason):
            raise NeedsRealHeaders(_demangled(reason).partition(": ")[2]) from None
        error = ImportError if is_module else OSError
        raise error(f"the extension {extension.name} cannot be loaded: {_demangled(reason)}") from None
    if extension.with_cuda:
        images.set_flags(opened, library.keeps_default_stream, bool(library.state))
    return opened, path


def _demangled(reason: str) -> str:
    from jitcache.toolchain.binary.demangle import demangle

    return re.sub(r"\b_Z\w+", lambda symbol: f"{demangle(symbol[0])} ({symbol[0]})", reason)


def _import(name: str, key: str, opened: ctypes.PyDLL, path: str, is_quick: bool) -> ModuleType:
    """pybind11 remembers a module by its spec's name, so that has the key. Only its last part names the entry point."""
    loader = ExtensionFileLoader(f"jitcache_{key}.{name}", path)
    module = loader.create_module(spec := ModuleSpec(loader.name, loader, origin=path))
    if sys.modules.pop(loader.name, None):  # Python lists a module that has only one phase.
        sys.modules[name] = module
    module.__name__, module.__file__, module.__spec__ = name, path, spec
    loader.exec_module(module)
    spec.name = name
    if is_quick:
        registrations.check_support(opened)
    error = ctypes.py_object(getattr(torch, "AcceleratorError", RuntimeError))
    for each in _functions_in(module, set()):
        opened.jitcache_watch(ctypes.py_object(each), error)
    return module


def _functions_in(owner: Any, seen: set[int]) -> Iterator[object]:
    """All that may be a C++ function in a module or a class, and in those that it holds."""
    seen.add(id(owner))
    for value in vars(owner).values():
        if not isinstance(value, type | ModuleType):
            yield from (getattr(value, part, value) for part in ("__func__", "fget", "fset"))
        elif id(value) not in seen and "__file__" not in vars(value):
            yield from _functions_in(value, seen)
