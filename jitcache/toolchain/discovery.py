"""Finding compilers and linkers. Every cache hit imports this module, which starts no process and loads no library."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping

from jitcache.core.config import settings
from jitcache.errors import ToolchainError

_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
_USUAL_FOLDERS = ("/usr/local/cuda", "/opt/cuda", "/usr/lib/nvidia-cuda-toolkit")
_WHEEL_LIBRARIES = {
    "libnvrtc": ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"),
    "libnvJitLink": ("cu13/lib/libnvJitLink.so.13", "nvjitlink/lib/libnvJitLink.so.12"),
}
#: CUDA 13's libraries share the first of these folders.
_LIBRARY_WHEELS = ("cu13", "cublas", "cufft", "curand", "cusolver", "cusparse", "cudnn", "nccl")
INSTALL_HINT = "install jitcache with its cuda13 extra (pip install '.[cuda13]' in a clone), or NVIDIA's CUDA toolkit"


class NoCompilerError(ToolchainError):
    """No compiler is installed, so a cached binary may be used without checking which compiler made it.

    `present` is nvcc's version, if only its host compiler is missing. `mistyped` is the name that the user gave for
    nvcc, if there is no such program although PATH has an nvcc.
    """

    def __init__(self, message: str, *, present: str | None = None, mistyped: str | None = None) -> None:
        super().__init__(message)
        self.present, self.mistyped = present, mistyped


@functools.lru_cache(maxsize=64)
def _candidates(name: str, path: str) -> list[bytes]:
    folders = [""] if "/" in name else dict.fromkeys(folder or "." for folder in path.split(os.pathsep))
    return [os.fsencode(os.path.join(folder, name)) for folder in folders]


def _search(name: str, path: str) -> str | None:
    """Like `shutil.which`, for the searches that every cache hit repeats. With that, a hit takes 70% longer."""
    for candidate in _candidates(name, path):
        if os.access(candidate, os.X_OK) and os.path.isfile(candidate):
            return os.fsdecode(candidate)
    return None


def wheel_folders() -> list[str]:
    """The `nvidia` folders that NVIDIA's wheels install into."""
    folders = (os.path.join(item, "nvidia") for item in sys.path if os.path.isabs(item))
    return [folder for folder in folders if os.path.isdir(folder)]


def library_wheels(part: str) -> list[str]:
    """The `include` or the `lib` folders of the wheels that hold NVIDIA's libraries, such as cuBLAS."""
    folders = (os.path.join(folder, name, part) for folder in wheel_folders() for name in _LIBRARY_WHEELS)
    return list(filter(os.path.isdir, folders))


def installations(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The folders that may hold a toolkit, best first, each with a few words on how it was found."""
    yield from ((environ[name], name) for name in _HOME_VARIABLES if environ.get(name))
    yield from ((os.path.join(folder, "cu13"), "NVIDIA's wheels") for folder in wheel_folders())
    if environ.get("CONDA_PREFIX"):
        yield environ["CONDA_PREFIX"], "conda"
    yield sys.prefix, "the Python environment"
    yield from ((folder, "the usual folders") for folder in _USUAL_FOLDERS)
    import glob

    versions = [path for path in glob.glob("/usr/local/cuda-*") if re.fullmatch(r"/usr/local/cuda-[\d.]+", path)]
    for path in sorted(versions, key=lambda path: list(map(int, re.findall(r"\d+", path))), reverse=True):
        yield path, "the usual folders"


def find_tool(name: str, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The path of a toolkit program and a few words on how it was found, or None."""
    if found := _search(name, environ.get("PATH", os.defpath)):
        return found, "PATH"
    for folder, how in installations(environ):
        if candidate := _search(os.path.join(folder, "bin", name), ""):
            return candidate, how
    return None


def find_nvcc(named: str | None, environ: Mapping[str, str]) -> str | None:
    """The path of the nvcc that the user `named`, or of the best one if none was named. None if there is none."""
    if named is not None:
        return _search(named, environ.get("PATH", os.defpath))
    found = find_tool("nvcc", environ)
    return found[0] if found else None


def require_nvcc(named: str | None, environ: Mapping[str, str]) -> str:
    """Like `find_nvcc`, but raises a `NoCompilerError` that says where it looked."""
    if found := find_nvcc(named, environ):
        return found
    if named is not None:
        origin = "JITCACHE_NVCC" if named == settings().nvcc else "nvcc="
        where = f"{origin} names {named!r}, which is not a program. Correct it, or leave it out to have nvcc looked for"
    else:
        folders = ", ".join(dict.fromkeys(os.path.join(folder, "bin") for folder, _ in installations(environ)))
        where = (
            f"Looked on PATH, under {', '.join(_HOME_VARIABLES)}, in NVIDIA's wheels and conda, and so in {folders}. "
            f"Set JITCACHE_NVCC to its path, or {INSTALL_HINT}"
        )
    raise NoCompilerError(
        f'nvcc was not found. {where}. Or use backend="nvrtc" or JITCACHE_BACKEND=nvrtc, which needs no nvcc.',
        mistyped=named if _search("nvcc", environ.get("PATH", os.defpath)) else None,
    )


@functools.cache
def _library_search_path(name: str) -> str:
    """The paths that decide which copy of a library is loaded. Like that copy, they are fixed for the process."""
    wheels = (os.path.join(folder, file) for folder in wheel_folders() for file in _WHEEL_LIBRARIES[name])
    if found := [path for path in wheels if os.path.exists(path)]:
        return os.pathsep.join(found)
    return os.pathsep.join([sys.prefix, *(settings().environ.get(n, "") for n in ("CONDA_PREFIX", "LD_LIBRARY_PATH"))])


def locate(question: str, nvcc: str | None, environ: Mapping[str, str]) -> str | None:
    """Look up a tool. A manifest stores each `question` with its answer, so that a hit can check the answer.

    The question is `nvcc`, `pycuda`, the name of a library, or `which:NAME:BEFORE` for a program that is searched for
    in the folders BEFORE and then on PATH.
    """
    if question == "nvcc":
        return find_nvcc(nvcc, environ)
    if question == "pycuda":
        from jitcache.toolchain import pycuda_headers

        return pycuda_headers.folder()
    if question in _WHEEL_LIBRARIES:
        return _library_search_path(question)
    if not question.startswith("which:"):  # The manifest was written by a later release.
        return None
    name, _, before = question.removeprefix("which:").partition(":")
    path = environ.get("PATH", os.defpath)
    return _search(name, before + os.pathsep + path if before else path)
