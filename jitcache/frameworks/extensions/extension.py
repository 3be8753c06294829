"""What `load` and `load_inline` are asked to build, and the requests for it, with the flags that torch would use."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from jitcache.building import arguments
from jitcache.building.libraries import blank_request
from jitcache.building.options import Job, OwnChoices, resolve_arch
from jitcache.core.config import Settings
from jitcache.core.request import Request
from jitcache.errors import UsageError
from jitcache.toolchain import arch as archs
from jitcache.toolchain import options

#: Says which headers a request is for, and of which torch and Python.
HEADERS_MACRO = "JITCACHE_TORCH"
#: What an extension on the quick path is linked with, what one with TORCH_LIBRARY is too, and what any is.
QUICK_FILE = Path(__file__).with_name("include") / "quick.cpp"
OPERATORS_FILE, CALLS_FILE = map(QUICK_FILE.with_name, ("operators.cpp", "calls.cpp"))
TORCH_FOLDER = os.path.dirname(torch.__file__)
#: The libraries of torch's that an extension may use. The process has loaded them already.
TORCH_LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch", "torch_python")

_CUDA_FLAGS = (
    *("-D__CUDA_NO_HALF_OPERATORS__", "-D__CUDA_NO_HALF_CONVERSIONS__", "-D__CUDA_NO_BFLOAT16_CONVERSIONS__"),
    *("-D__CUDA_NO_HALF2_OPERATORS__", "--expt-relaxed-constexpr"),
)
_NUMBERED_ARCH = r"(\d+)\.(\d[af]?)(\+PTX)?"


class NeedsRealHeaders(Exception):
    """The stand-in headers will not do. The message names what the extension uses that they lack."""


class MainCpp(Request):
    """The request for the C++ that `load_inline` was given."""

    filename = "main.cpp"


class CudaCu(Request):
    """The request for the CUDA that `load_inline` was given."""

    filename = "cuda.cu"


class CxxFile(Request):
    """The request for a file that is not CUDA. torch compiles that as C++, whatever its name."""

    is_plain_cxx = True


class Extension(NamedTuple):
    """The arguments that decide an extension's library. A recording stores these fields."""

    name: str
    #: The text of `load_inline`'s two files, or the absolute paths of `load`'s.
    cpp: str | None
    cuda: str | None
    paths: Sequence[str]
    cflags: Sequence[str]
    cuda_cflags: Sequence[str]
    ldflags: Sequence[str]
    include_dirs: Sequence[str]
    with_cuda: bool
    #: Empty where `cuda_cflags` name the archs, or there is no CUDA source.
    arch: Sequence[str] = ()
    #: Whether the archs are those of this machine's GPUs.
    native: bool = False

    @property
    def needs_arch(self) -> bool:
        """torch adds none if the word is anywhere in a flag."""
        return has_cuda_source(self.cuda, self.paths) and not any("arch" in flag for flag in self.cuda_cflags)

    @property
    def link_flags(self) -> list[str]:
        return _for_linker(self.ldflags)

    def with_arch(self, settings: Settings) -> "Extension":
        """With the archs of `TORCH_CUDA_ARCH_LIST`, of `JITCACHE_ARCH` or else of the GPUs."""
        listed = settings.environ.get("TORCH_CUDA_ARCH_LIST") or "native"
        if not self.needs_arch:
            return self
        if listed != "native":
            return self._replace(arch=_listed_archs(listed))
        if settings.arch not in (None, "native"):
            return self._replace(arch=resolve_arch(None, settings, lambda: _gpu_archs()[0])[0])
        return self._replace(arch=_gpu_archs(), native=True)

    def jobs(self, settings: Settings, is_quick: bool, cache_dir: arguments.CacheDir = None) -> list[Job]:
        """The job for each source, and last the one for their link."""
        environ = settings.environ
        blank = blank_request("object", _nvcc(settings))
        shared = [headers_flag(is_quick), f"-DTORCH_EXTENSION_NAME={self.name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
        shared += (word for folder in self.include_dirs for word in ("-I", folder))
        cxx, cc = (["-ccbin", environ[name]] if environ.get(name) else [] for name in ("CXX", "CC"))
        cuda_flags = [_with_gpu_arch(option) for option in options.parse(self.cuda_cflags)]
        cuda_words = options.split_linking(word for each in cuda_flags for word in each)[0]
        for_cxx = blank._replace(options=_without_torchs(*cxx, *shared, *_for_host_compiler(self.cflags)))
        for_cuda = blank._replace(options=_without_torchs(*cc, *shared, *_CUDA_FLAGS, *cuda_words))
        for_cuda = for_cuda._replace(arch=tuple(self.arch), native=self.native)
        requests: list[Request] = []
        for text, kind, base in ((self.cpp, MainCpp, for_cxx), (self.cuda, CudaCu, for_cuda)):
            if text is not None:
                requests.append(kind._make(base)._replace(source=text))
        for path in self.paths:
            base = for_cuda if _is_cuda_file(path) else CxxFile._make(for_cxx)
            requests.append(base._replace(source=arguments.read_source(Path(path))[0], path=path))
        jobs = [Job(each, cache_dir, own=OwnChoices(each.options, "object", self.native, False)) for each in requests]
        first, *others = (("", each.filename) for each in requests)
        link = blank._replace(path=first[1], more_sources=tuple(others), target="library")
        return [*jobs, Job(link._replace(options=(*cxx, *self.link_flags)), cache_dir)]


def _is_cuda_file(path: str) -> bool:
    return path.endswith((".cu", ".cuh"))


def has_cuda_source(inline: str | None, paths: Sequence[str]) -> bool:
    return inline is not None or any(map(_is_cuda_file, paths))


def _is_torchs(folder: str) -> bool:
    return os.path.realpath(folder).startswith(os.path.realpath(TORCH_FOLDER) + "/")


def _without_torchs(*words: str) -> tuple[str, ...]:
    """The flags but those that name torch's include folders, which are searched anyway and are not the user's."""
    kept = (each for each in options.parse(words) if not (each.has(options.FOLDER) and _is_torchs(each.value or "")))
    return tuple(word for each in kept for word in each.words())


def headers_flag(is_quick: bool) -> str:
    """A library fits one build of torch and one version of Python."""
    parts = ("quick" if is_quick else "real", torch.__version__, torch.version.git_version[:10])
    return f"-D{HEADERS_MACRO}=" + re.sub(r"\W", "_", f"{'_'.join(parts)}_{sys.implementation.cache_tag}{sys.abiflags}")


def split_flags(flags: object, what: str, folder: str | None) -> list[str]:
    """torch joins its flags into a command for a shell. This splits them as the shell would, and expands nothing.

    torch runs that command in the build's `folder`, so the folders in the flags are relative to that if it is given.
    """
    try:
        words = shlex.split(" ".join(arguments.words(flags or (), what)))
    except ValueError as problem:
        raise UsageError(f"{what} cannot be split into flags: {problem}") from None
    for at, word in enumerate(words if folder else ()):
        is_apart = at and words[at - 1] in ("-I", "-L", "-isystem")
        if folder and (is_apart or (word.startswith(("-I", "-L")) and word[2:])):
            flag = "" if is_apart else word[:2]
            words[at] = flag + os.path.normpath(os.path.join(os.path.abspath(folder), word[len(flag) :]))
    return words


def _nvcc(settings: Settings) -> str | None:
    """The user's choice, or else that of torch's variables."""
    environ = settings.environ
    home = environ.get("CUDA_HOME") or environ.get("CUDA_PATH")
    paths = (environ.get("PYTORCH_NVCC"), home and os.path.join(home, "bin", "nvcc"))
    return settings.nvcc or next((path for path in paths if path and os.path.isfile(path)), None)


def _gpu_archs() -> tuple[str, ...]:
    """A GPU that is newer than all that torch was built for gets the PTX of the newest of those."""
    if not torch.cuda.is_available():
        raise UsageError("torch sees no GPU to build for. Set TORCH_CUDA_ARCH_LIST, as in TORCH_CUDA_ARCH_LIST=9.0.")
    newest = max(archs.number(name) for name in torch.cuda.get_arch_list() if name.startswith("sm_"))
    numbers = {
        10 * major + minor for major, minor in map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    }
    names = [f"sm_{number}" for number in sorted({min(number, newest) for number in numbers})]
    return (*names, f"compute_{newest}") if max(numbers) > newest else tuple(names)


def _listed_archs(listed: str) -> tuple[str, ...]:
    found = [re.fullmatch(_NUMBERED_ARCH, item) for item in listed.replace(" ", ";").split(";")]
    names = {
        f"{kind}_{each[1]}{each[2]}" for each in found if each for kind in ("sm", "compute")[: 2 if each[3] else 1]
    }
    if not all(found):  # torch knows what a name such as Hopper means, and refuses any other.
        from torch.utils.cpp_extension import _get_cuda_arch_flags

        names = {flag.rpartition("code=")[2] for flag in _get_cuda_arch_flags()}
    return tuple(sorted(names, key=lambda name: (archs.is_virtual(name), archs.number(name), name)))


def _with_gpu_arch(option: options.Option) -> list[str]:
    """An option's words, with what `-arch=native` means here spelled out."""
    if option != ("-arch", "native"):
        return option.words()
    return [f"-gencode=arch={archs.virtual(name)},code={name}" for name in _gpu_archs()]


def _forwarded(flag: str, word: str) -> list[str]:
    """nvcc splits a forwarded word at commas, and gives it to a shell."""
    return [flag, shlex.quote(word).replace("\\", "\\\\").replace(",", "\\,").replace('"', '\\"')]


def _for_host_compiler(flags: Sequence[str]) -> list[str]:
    """The host compiler's flags as nvcc takes them. Those that name headers stay visible to the cache."""
    words, rest = list[str](), iter(flags)
    for flag in rest:
        if named := re.fullmatch(r"(-I|-isystem|-include)(.*)", flag):
            words += options.Option(named[1], named[2] or next(rest, "")).words()
        else:
            words += _forwarded("-Xcompiler", flag)
    return words


def _for_linker(flags: Sequence[str]) -> list[str]:
    """The flags of the host compiler's link as nvcc takes them, without those for torch's own libraries."""
    words, rest = list[str](), iter(flags)
    for flag in rest:
        if named := re.fullmatch(r"(-L|-l|-Xlinker)(.*)", flag):
            kind, value = named[1], named[2] or next(rest, "")
            if kind == "-Xlinker":
                words += _forwarded(kind, value)
            elif kind == "-L" and not _is_torchs(value):
                words += ("-L", value)
            elif kind == "-l" and value not in (*TORCH_LIBRARIES, "cudart"):
                words += ("--library", value)
        elif flag.startswith("-Wl,"):
            words += (word for part in flag.split(",")[1:] for word in _forwarded("-Xlinker", part))
        elif flag.startswith("-"):
            words += _forwarded("-Xcompiler", flag)
        else:
            words += _forwarded("-Xlinker", flag) if flag.endswith(".o") else arguments.library_flags([flag], True, ())
    return words
