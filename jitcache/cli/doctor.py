"""The command `doctor`. It reports each tool that it finds, tests it, and gives the fix for each problem."""

from __future__ import annotations

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from jitcache import __version__
from jitcache.building import gpu
from jitcache.building.builds import run_job
from jitcache.building.options import BuildOptions
from jitcache.cache.storage import bundle, remote
from jitcache.cache.storage.tiers import tiers_for
from jitcache.cli.output import Report, Table, size_text
from jitcache.core import config, scratch
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.durations import format_duration
from jitcache.errors import Error
from jitcache.toolchain import arch, discovery, options, toolkit
from jitcache.toolchain.nvcc import installation
from jitcache.toolchain.nvjitlink.linker import find_linker
from jitcache.toolchain.nvrtc.library import library as load_nvrtc

_TRIAL = "#include <cuda_fp16.h>\n__global__ void trial(int* x) { *x = 42; }"


class Finding(NamedTuple):
    subject: str
    #: Only a `problem` stops builds or launches as they are set up.
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.rpartition(" ")[2].split(".")[:2] if part.isdecimal())


class _Checks:
    """Each public method makes one group of findings. Later ones use the versions that earlier ones found."""

    def __init__(self, settings: Settings, cache_dir: str | None) -> None:
        self._settings, self._cache_dir = settings, cache_dir
        self._compilers: dict[str, tuple[str, list[int]]] = {}
        self._driver: str | None = None
        self._gpu_archs: list[str] = []

    def _missing(self, backend: str, error: Error) -> Finding:
        """A missing compiler is a problem only if it is the chosen one and there is no read-only cache."""
        needed = backend == self._settings.backend and not self._settings.readonly_dirs
        return Finding(backend, "problem" if needed else "note", "not found", str(error))

    def nvcc(self) -> Iterator[Finding]:
        settings = self._settings
        try:
            path = discovery.require_nvcc(settings.nvcc, settings.environ)
            version = installation.short_version(installation.version_text(path, settings.environ))
        except Error as error:
            yield self._missing("nvcc", error)
            return
        how = "JITCACHE_NVCC" if settings.nvcc else (discovery.find_tool("nvcc", settings.environ) or ("", ""))[1]
        self._compilers["nvcc"] = (version, installation.supported_archs(path, settings.environ))
        yield Finding("nvcc", "ok", f"{version} at {path} (from {how}), toolkit {toolkit.toolkit_of(path)}")

    def libraries(self) -> Iterator[Finding]:
        try:
            library = load_nvrtc()
            self._compilers["nvrtc"] = (library.name, library.archs)
            yield Finding(
                "nvrtc", "ok", f"{library.name} at {library.path}, for sm_{library.archs[0]} to sm_{library.archs[-1]}"
            )
        except Error as error:
            yield self._missing("nvrtc", error)
        linker = find_linker()
        if linker is None:
            yield Finding(
                "linker",
                "note",
                "nvJitLink was not found, so linking needs a GPU",
                f"To get it, {discovery.INSTALL_HINT}.",
            )
        elif newer := [name for name, _ in self._compilers.values() if _version(name) > linker.version]:
            yield Finding(
                "linker",
                "note",
                f"{linker.name} is older than {newer[0]}",
                "To link its output, upgrade nvidia-nvjitlink.",
            )
        else:
            yield Finding("linker", "ok", f"{linker.name} at {linker.path}")

    def devices(self) -> Iterator[Finding]:
        from jitcache.runtime.cuda.api import bindings_advice, is_no_device
        from jitcache.runtime.cuda.attributes import arch_name
        from jitcache.runtime.cuda.device import Device

        try:
            self._driver = gpu.driver_version()
            devices = [Device(index) for index in range(Device.count())]
        except Error as error:
            absent = is_no_device(error) or str(error).startswith("no NVIDIA driver")
            yield Finding("driver", "note" if absent else "problem", "no GPU can be used", str(error))
            return
        yield Finding("driver", "ok", f"supports CUDA {self._driver}")
        if advice := bindings_advice():
            yield Finding("cuda-bindings", "note", "newer than the driver", advice)
        for index, device in enumerate(devices):
            self._gpu_archs.append(arch_name(device.compute_capability()))
            yield Finding(
                f"GPU {index}", "ok", f"{device.name()}, {self._gpu_archs[-1]}, {size_text(device.total_memory())}"
            )

    def extension(self) -> Iterator[Finding]:
        from jitcache.runtime.launch.dispatch import COMPILED

        if not COMPILED:
            detail = "not built, so launches are slower and are not checked for overruns, and JAX cannot launch"
            yield Finding(
                "C extension", "note", detail, "Install a C compiler and Python's headers, then jitcache again."
            )

    def mismatches(self) -> Iterator[Finding]:
        for backend, (name, known) in self._compilers.items():
            severity: Any = "problem" if backend == self._settings.backend else "note"
            if self._driver and _version(name) > _version(self._driver):
                detail = f"{name} is newer than the driver (CUDA {self._driver})"
                fix = f"Upgrade the driver, or use CUDA {self._driver}."
                if _version(name)[0] > _version(self._driver)[0]:
                    yield Finding("versions", severity, f"{detail}, which cannot load its output", fix)
                else:
                    yield Finding("versions", "note", f"{detail}, which loads its cubins but not its PTX", fix)
            for device in dict.fromkeys(self._gpu_archs):
                if known and arch.number(device) not in known:
                    works = arch.ptx_for(device, known)
                    detail = f"{name} does not know this GPU's {device}" + (", so it gets PTX" if works else "")
                    yield Finding("arch", "note" if works else severity, detail, arch.unsupported(device, name, known))

    def trials(self) -> Iterator[Finding]:
        settings = Settings(self._settings.environ, require_hit=False, record=None)
        for backend, (_, known) in self._compilers.items():
            chosen = backend == settings.backend
            wanted = None if settings.arch or self._gpu_archs else (known or [75])[0]
            try:
                flags = None if chosen else ()  # The default flags are meant for the chosen backend.
                trial = BuildOptions(options=flags, arch=wanted, cache_dir=False, backend=backend, timeout=120)
                artifact = run_job(trial.job(_TRIAL, settings), settings)
                detail = f"built a {artifact.target} for {artifact.arch} in {format_duration(artifact.seconds)}"
                if self._gpu_archs:
                    from jitcache.modules.loading import load

                    load(artifact)
                    detail += ", and loaded it"
                yield Finding(f"{backend} trial", "ok", detail)
            except Error as error:
                yield Finding(f"{backend} trial", "problem" if chosen else "note", "failed", str(error))

    def caches(self) -> Iterator[Finding]:
        settings = self._settings
        tiers = tiers_for(self._cache_dir, settings)
        if tiers.local is None:
            yield Finding(
                "cache", "note", "off", "Unset JITCACHE_DISABLE_CACHE, and set JITCACHE_CACHE_DIR if there is no home."
            )
        else:
            probe = "0" * 32
            detail = f"{tiers.local.folder}, up to {size_text(tiers.local.max_size)}"
            if tiers.local.put("tools", probe, b"probe"):
                scratch.remove(tiers.local.path("tools", probe))
                yield Finding("cache", "ok", detail)
            else:
                yield Finding(
                    "cache",
                    "problem",
                    f"{detail}, cannot be used",
                    "Make it yours and writable, or set JITCACHE_CACHE_DIR.",
                )
        for path in settings.readonly_dirs:
            try:
                if not os.path.isdir(path):
                    bundle.Bundle(path, settings.secret).close()
                yield Finding("read-only cache", "ok", path)
            except Error as error:
                yield Finding("read-only cache", "problem", path, str(error))
        if settings.remote and (server := tiers.remote):
            server.get("0" * 32, Deadline())
            where = remote.redact(settings.remote)
            yield (
                Finding("remote", "problem", where, f"Check JITCACHE_REMOTE: {server.problem}")
                if server.problem
                else Finding("remote", "ok", where)
            )


def _variables(environ: dict[str, str]) -> dict[str, str]:
    """The variables that affect builds, without passwords. A misspelt one of ours could hold a password too."""
    others = {
        *options.FLAG_VARIABLES,
        *options.SEARCH_VARIABLES,
        *(n for names in options.TOOL_VARIABLES.values() for n in names),
    }
    hide: dict[str, Callable[[str], str]] = {"JITCACHE_SECRET": lambda _: "***", "JITCACHE_REMOTE": remote.redact}
    names = (name for name in sorted(environ) if name.startswith(("JITCACHE_", "PYCUDA_")) or name in others)
    return {
        name: hide.get(name, str)(environ[name]) if name in (*hide, *config.VARIABLES, *others) else "(not a setting)"
        for name in names
    }


def run(args: Namespace) -> Report:
    settings = config.settings()
    checks = _Checks(settings, args.cache_dir)
    findings = [Finding("jitcache", "ok", f"{__version__} on Python {sys.version.split()[0]}")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The findings say the same.
        for part in (
            checks.nvcc,
            checks.libraries,
            checks.devices,
            checks.extension,
            checks.mismatches,
            checks.trials,
            checks.caches,
        ):
            findings += part()
    variables = _variables(dict(settings.environ))
    fixes = [f"\n{f.subject}: {f.fix}" for f in findings if f.fix and f.status == "note"]
    return Report(
        {"findings": [finding._asdict() for finding in findings], "environment": variables},
        [
            Table(("", "status", "found"), [f[:3] for f in findings]),
            "",
            Table(("variable", "value"), list(variables.items())),
            *fixes,
        ],
        [f"{f.subject}: {f.detail}. {f.fix}" for f in findings if f.status == "problem"],
    )
