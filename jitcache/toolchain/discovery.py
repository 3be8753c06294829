"""Finding compilers and toolkits. Every cache hit imports this module, which starts no process and loads no library."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping

from jitcache.core.config import settings
from jitcache.core.dependencies import Dependencies
from jitcache.errors import ToolchainError

_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
_USUAL_FOLDERS = ("/usr/local/cuda", "/opt/cuda", "/usr/lib/nvidia-cuda-toolkit")
_WHEEL_LIBRARIES = {
    "libnvrtc": ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"),
    "libnvJitLink": ("cu13/lib/libnvJitLink.so.13", "nvjitlink/lib/libnvJitLink.so.12"),
}
#: The folder of the headers that stand in for PyCUDA's.
OWN_HEADERS = os.path.join(os.path.dirname(__file__), "include")
INSTALL_HINT = "install jitcache with its cuda13 extra (pip install '.[cuda13]' in a clone), or NVIDIA's CUDA toolkit"


class NoCompilerError(ToolchainError):
    """No compiler is installed, so a cached binary may be used without checking which compiler made it.

    `present` is nvcc's version, if only its host compiler is missing. `mistyped` is the name that the user gave for
    nvcc, if there is no such program although PATH has an nvcc.
    """

    def __init__(self, message: str, *, present: str | None = None, mistyped: str | None = None) -> None:
        super().__init__(message)
        self.present, self.mistyped = present, mistyped


def is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


@functools.lru_cache(maxsize=64)
def _candidates_on_path(name: str, path: str) -> list[bytes]:
    """Where `which` looks. Every hit tries each path, which is quicker for bytes than for text."""
    file, folders = os.fsencode(name), dict.fromkeys(os.fsencode(path).split(b":"))
    if b"/" in file:
        return [file]
    return [folder + file if folder.endswith(b"/") else b"%s/%s" % (folder or b".", file) for folder in folders]


def which(name: str, path: str) -> str | None:
    """The program that a shell would run for `name`, if `path` were its PATH."""
    for candidate in _candidates_on_path(name, path):
        if os.access(candidate, os.X_OK) and os.path.isfile(candidate):  # `is_program`, without a call on every hit
            return os.fsdecode(candidate)
    return None


def wheel_folders() -> list[str]:
    """The `nvidia` folders that NVIDIA's wheels install into."""
    folders = (os.path.join(item, "nvidia") for item in sys.path if os.path.isabs(item))
    return [folder for folder in folders if os.path.isdir(folder)]


def installations(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The folders that may hold a toolkit, best first, each with a few words on how it was found."""
    yield from ((environ[name], name) for name in _HOME_VARIABLES if environ.get(name))
    yield from ((os.path.join(folder, "cu13"), "NVIDIA's wheels") for folder in wheel_folders())
    if environ.get("CONDA_PREFIX"):
        yield environ["CONDA_PREFIX"], "conda"
    yield sys.prefix, "the Python environment"
    yield from ((folder, "the usual folders") for folder in _USUAL_FOLDERS)
    versions = [name for name in _listing("/usr/local") if re.fullmatch(r"cuda-[\d.]+", name)]
    for name in sorted(versions, key=lambda name: list(map(int, re.findall(r"\d+", name))), reverse=True):
        yield os.path.join("/usr/local", name), "the usual folders"


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def find_tool(name: str, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The path of a toolkit program and a few words on how it was found, or None."""
    if found := which(name, environ.get("PATH", os.defpath)):
        return found, "PATH"
    for folder, how in installations(environ):
        if is_program(candidate := os.path.join(folder, "bin", name)):
            return candidate, how
    return None


def find_nvcc(named: str | None, environ: Mapping[str, str]) -> str | None:
    """The path of the nvcc that the user `named`, or of the best one if none was named. None if there is none."""
    if named is not None:
        return which(named, environ.get("PATH", os.defpath))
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
        mistyped=named if which("nvcc", environ.get("PATH", os.defpath)) else None,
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
        return pycuda_headers()
    if question in _WHEEL_LIBRARIES:
        return _library_search_path(question)
    if not question.startswith("which:"):  # The manifest was written by a later release.
        return None
    name, _, before = question.removeprefix("which:").partition(":")
    path = environ.get("PATH", os.defpath)
    return which(name, before + os.pathsep + path if before else path)


def script_text(path: str) -> str | None:
    """The text of a program if it is a script, and otherwise None."""
    with open(path, "rb") as file:
        return os.fsdecode(file.read(1 << 20)) if file.read(2) == b"#!" else None


def programs_named(script: str) -> list[str]:
    """The programs that a script names by absolute path, except its interpreter."""
    paths = re.findall(
        r"""(?<=")/[^"\n]+(?=")|(?<=')/[^'\n]+(?=')|(?<![\w$}.])/[^\s"';|&()<>]+""", script.partition("\n")[2]
    )
    return [path for path in dict.fromkeys(paths) if is_program(path)]


def toolkit_of(nvcc: str) -> str:
    """The toolkit folder that an nvcc belongs to, after following symlinks and simple wrapper scripts."""
    for _ in range(8):
        nvcc = os.path.realpath(nvcc)
        wrapped = [path for path in programs_named(script_text(nvcc) or "") if os.path.basename(path) == "nvcc"]
        if not wrapped:
            break
        nvcc = wrapped[-1]
    return os.path.dirname(os.path.dirname(nvcc))


def find_toolkit_file(
    patterns: tuple[str, ...], first: str | None, nvcc: str | None, environ: Mapping[str, str]
) -> str | None:
    """Find a toolkit file by glob patterns: in the toolkit `first`, then in nvcc's toolkit, then in any other."""
    import glob

    compiler = find_nvcc(nvcc, environ)
    toolkits = [first, compiler and toolkit_of(compiler), *(folder for folder, _ in installations(environ))]
    for toolkit in filter(None, toolkits):
        for pattern in patterns:
            # A pattern reaches CUDA 12's wheels by `..`, from a `cu13` folder that need not exist.
            if found := sorted(glob.glob(os.path.normpath(os.path.join(glob.escape(toolkit), pattern)))):
                return found[0]
    return None


def pycuda_headers() -> str:
    """The folder that holds `pycuda-complex.hpp`: PyCUDA's if that is installed, and otherwise ours."""
    from importlib.machinery import PathFinder

    package = sys.modules["pycuda"].__spec__ if sys.modules.get("pycuda") else PathFinder.find_spec("pycuda")
    folders = (os.path.join(folder, "cuda") for folder in (package and package.submodule_search_locations) or ())
    return next((each for each in folders if os.path.isfile(os.path.join(each, "pycuda-complex.hpp"))), OWN_HEADERS)


def pycuda_searches(dependencies: Dependencies, answer: str) -> list[tuple[str, str | None]]:
    """The lookup of PyCUDA's folder, if the build searched for a PyCUDA header. Other builds need not check it."""
    paths = (*dependencies.files, *dependencies.absent, *dependencies.system_files, *dependencies.system_absent)
    names = (os.path.basename(path) for _, path in paths if "pycuda-" in path)
    return [("pycuda", answer)] if any("pycuda-" in name for name in names) else []
