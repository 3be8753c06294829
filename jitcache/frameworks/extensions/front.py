"""From the arguments of `load` and `load_inline` to a loaded extension, or to torch's own function."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from jitcache.building import arguments
from jitcache.core import config, log
from jitcache.core.binary import BuildResult
from jitcache.errors import ArgumentError, CacheMissError, CompileError, LinkError, ToolchainError, UsageError
from jitcache.frameworks.extensions import building, loading
from jitcache.frameworks.extensions.extension import Extension, has_cuda_source, split_flags
from jitcache.toolchain.cxx.text import clean

_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
#: torch's own functions, once they have been replaced.
_torchs: dict[str, Callable[..., Any]] = {}


class ExtensionCompileError(CompileError, RuntimeError):
    """torch raises a RuntimeError, and programs catch that."""


class ExtensionLinkError(LinkError, RuntimeError):
    """torch raises a RuntimeError, and programs catch that."""


def replace_torchs(functions: Mapping[str, Callable[..., Any]]) -> None:
    from torch.utils import cpp_extension

    for name, function in functions.items():
        _torchs.setdefault(name, getattr(cpp_extension, name))
        setattr(cpp_extension, name, function)


def load(function: str, given: dict[str, Any]) -> Any:
    """Do what torch's `function` does with these arguments."""
    if reason := _reason_to_hand_over(given):
        return _hand_over(function, given, reason)
    settings = config.settings()
    folder = given["build_directory"] and arguments.word(given["build_directory"], "build_directory")
    extension = _extension(given, folder).with_arch(settings)

    def record(is_quick: bool) -> None:
        if settings.record:
            from jitcache.building import recording

            recording.record_extension(extension._asdict(), is_quick, settings.record)

    def use(result: BuildResult, is_quick: bool) -> Any:
        loaded = loading.load(extension, settings, bool(given["is_python_module"]), folder, result, is_quick)
        record(is_quick)
        if given["verbose"]:
            how = "compiled" if result.origin == "compiled" else "found in the cache"
            line = f"jitcache: {extension.name} was {how}, with {'stand-ins for ' if is_quick else ''}torch's headers"
            print(log.printable(f"{line}\n{result.binary.log}".rstrip()), file=sys.stderr)
        return loaded

    failure = f"Error building extension '{extension.name}'"
    try:
        return building.build(extension, settings, use)
    except CacheMissError:
        record(True)
        raise
    except CompileError as error:
        parts = (error.command_line, error.stdout, error.stderr, error.source, error.filename)
        raise ExtensionCompileError(f"{failure}: {error.msg}", *parts) from None
    except LinkError as error:
        raise ExtensionLinkError(f"{failure}: {error.msg}", error.log) from None
    except ToolchainError as error:
        if extension.with_cuda or not error._lacks_compiler:
            raise
    return _hand_over(function, given, "there is no nvcc")


def _reason_to_hand_over(given: Mapping[str, Any]) -> str | None:
    sources = given.get("sources") or ()
    if [int(part) for part in re.findall(r"\d+", torch.__version__)[:2]] < [2, 10]:
        return "this torch is older than 2.10"
    if torch.version.hip or sys.platform != "linux":
        return "this torch is not one for CUDA on Linux"
    if given["with_sycl"] or given.get("sycl_sources") or ".sycl'" in repr(sources):
        return "it has SYCL"
    if re.search("[$`]", repr([given[each] for each in _FLAGS])):
        return "its flags are for a shell to expand"
    return "it is a program of its own" if given.get("is_standalone") else None


def _hand_over(function: str, given: Mapping[str, Any], reason: str) -> Any:
    """An older torch has fewer parameters, so it is given only those that do not have their defaults."""
    from torch.utils import cpp_extension

    log.info("torch builds %s, because %s", given["name"], reason)
    defaults = dict.fromkeys(("is_python_module", "with_pytorch_error_handling", "keep_intermediates"), True)
    defaults |= dict.fromkeys(("verbose", "use_pch", "no_implicit_headers", "is_standalone"), False)
    chosen = {name: value for name, value in given.items() if value is not defaults.get(name)}
    return (_torchs.get(function) or getattr(cpp_extension, function))(**chosen)


def _extension(given: Mapping[str, Any], folder: str | None) -> Extension:
    name = given["name"]
    if not isinstance(name, str) or not re.fullmatch(r"[^\s/'\"\\$`,]+", name):
        raise UsageError(f"{name!r} cannot be the name of an extension. Use letters, digits and underscores.")
    folders = [each.strip() for each in arguments.words(given["extra_include_paths"] or (), "extra_include_paths")]
    cpp, cuda, paths = None, None, list[str]()
    if "sources" in given:
        paths = list(dict.fromkeys(map(os.path.abspath, arguments.words(given["sources"], "sources"))))
        if not paths:
            raise UsageError("an extension needs at least one source")
    else:
        cpp, cuda = _inline_sources(given)
        if folder:  # torch writes the two files there, so they can include what is beside them.
            folders.insert(0, folder)
    cflags, cuda_cflags, ldflags = (split_flags(given[each], each, folder) for each in _FLAGS)
    with_cuda = has_cuda_source(cuda, paths) or bool(given["with_cuda"])
    if with_cuda and (added := os.environ.get("CUDA_INC_PATH")):
        folders.append(added)
    if with_cuda and (cudnn := os.environ.get("CUDNN_HOME") or os.environ.get("CUDNN_PATH")):
        folders.append(os.path.join(cudnn, "include"))
        ldflags += ("-L", os.path.join(cudnn, "lib64"))
    folders = [os.path.abspath(each) for each in folders if each != "/usr/include"]
    return Extension(name, cpp, cuda, paths, cflags, cuda_cflags, ldflags, folders, with_cuda)


def _inline_sources(given: Mapping[str, Any]) -> tuple[str, str | None]:
    """The text of main.cpp, and of cuda.cu if there is one. Each line has the number that it has in torch's files."""
    cpp, cuda = (_texts(given[each], each) for each in ("cpp_sources", "cuda_sources"))
    if not given["no_implicit_headers"]:
        cpp.insert(0, "#include <torch/extension.h>")
        cuda[:0] = [f"#include <{name}.h>" for name in ("torch/types", "cuda", "cuda_runtime")] if cuda else []
    if (functions := given["functions"]) is not None:
        if not isinstance(functions, str | list | tuple | Mapping):
            raise UsageError(f"functions must be a name, a list of names or a dict, not {type(functions).__name__}")
        if not isinstance(functions, Mapping):
            functions = {name: name for name in _texts(functions, "functions")}
        wrap = "torch::wrap_pybind_function({})" if given["with_pytorch_error_handling"] else "{}"
        lines = (f'm.def("{name}", {wrap.format(name)}, "{docstring}");' for name, docstring in functions.items())
        cpp += ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]
    return clean("\n".join(cpp)), clean("\n".join(cuda)) if cuda else None


def _texts(value: object, what: str) -> list[str]:
    texts = [value] if isinstance(value, str) else value or []
    if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
        raise ArgumentError(f"{what} must be a str or a list of them, not {type(value).__name__}")
    return [] if value == "" and what == "cuda_sources" else list(texts)
