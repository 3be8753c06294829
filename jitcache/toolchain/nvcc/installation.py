"""Asking nvcc for its version and archs, and recognising the failures that are the installation's fault."""

from __future__ import annotations

import re
from collections.abc import Mapping

from jitcache.errors import ToolchainError
from jitcache.toolchain import arch, discovery, process

#: nvcc before 12.8 has the second wording.
_UNKNOWN_ARCH = re.compile(
    r"Unsupported gpu architecture '(\w+_\d+[af]?)'|Value '(\w+_\d+[af]?)' is not defined for option 'gpu-(?:arch|code)"
)


class UnknownArchError(ToolchainError):
    """nvcc does not know an arch. `substitute` is a virtual arch whose PTX such a GPU can run, if there is one."""

    def __init__(self, message: str, substitute: str | None = None) -> None:
        super().__init__(message)
        self.substitute = substitute


def version_text(nvcc: str, environ: Mapping[str, str]) -> str:
    """The output of `nvcc --version`."""
    return process.run_standalone([nvcc, "--version"], environ).stdout


def short_version(text: str) -> str:
    """A name such as `nvcc 13.0.88`, from the output of `nvcc --version`."""
    match = re.search(r"\bV(\d+\.\d+\S*)", text)
    release = re.search(r"release (\d+\.\d+)", text)
    if match and (not release or match[1].startswith(release[1])):
        return f"nvcc {match[1]}"
    return f"nvcc {release[1]}" if release else "nvcc"


def supported_archs(nvcc: str, environ: Mapping[str, str]) -> list[int]:
    """The numbers of the archs that nvcc supports, in order."""
    listing = process.run_standalone([nvcc, "--list-gpu-arch"], environ).stdout
    return sorted(set(map(int, re.findall(r"compute_(\d+)", listing))))


def check_target(target: str, compiler: str) -> None:
    """Raise `ToolchainError` if nvcc is too old for a target. Some versions would read `-ltoir` as a library."""
    version = tuple(map(int, re.findall(r"\d+", compiler)[:2]))
    if target == "ltoir" and () < version < (12, 8):
        raise ToolchainError(
            f'target="ltoir" needs nvcc 12.8 or later, and this is {compiler}. Upgrade it, or use backend="nvrtc".'
        )


def diagnose(output: str, nvcc: str, compiler: str, environ: Mapping[str, str]) -> ToolchainError | None:
    """The error for a failed run, if its `output` shows a missing or unsuitable tool. `compiler` is nvcc's version."""
    if unknown := _UNKNOWN_ARCH.search(output):
        known = supported_archs(nvcc, environ)
        name = arch.real(unknown[1] or unknown[2])
        return UnknownArchError(arch.unsupported(name, compiler, known) if known else output, arch.ptx_for(name, known))
    if "Argument list too long" in output:
        return ToolchainError(
            "the options and include folders are too long for one command, which the system limits to 128 KiB. "
            "Pass macros in defines=, and reach headers through fewer folders."
        )
    if "host compiler properties" in output and re.search("No such file|not found|cannot execute", output):
        return discovery.NoCompilerError(
            f"{compiler} needs a host C++ compiler, and found none ({output.splitlines()[0]}). Install g++, or "
            'name one with options=["-ccbin", PATH] or NVCC_CCBIN. Or use backend="nvrtc", which needs none.',
            present=compiler,
        )
    if rejected := re.search(r"error: #error -* *(unsupported (?:GNU|clang) version[^\n]*?supported!?)", output):
        host = re.search(r"(?m)^.*?\b((?:gcc|clang) version \S+)", output)
        return ToolchainError(
            f"{compiler} rejects the host compiler, {host[1] if host else 'of unknown version'}: "
            f"{rejected[1]} "
            'Name a supported one with options=["-ccbin", "g++-12"] or NVCC_CCBIN, install a newer toolkit, or use '
            'backend="nvrtc". The option -allow-unsupported-compiler skips the check.'
        )
    return None
