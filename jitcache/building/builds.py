"""`build` and `compile`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

from jitcache.building import pipeline
from jitcache.building.arguments import Arch, CacheDir, Folders, Options, Sources, StrPath
from jitcache.building.artifact import Artifact, artifact_of, warn_if_outdated
from jitcache.building.options import BuildOptions, Job
from jitcache.core import config, log
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.errors import CompilerWarning


def build(
    source: Sources,
    nvcc: StrPath = "nvcc",
    options: Options = None,
    keep: bool = False,
    no_extern_c: bool = False,
    arch: Arch = None,
    code: Arch = None,
    cache_dir: CacheDir = None,
    include_dirs: Folders = None,
    *,
    target: str = "cubin",
    backend: str | None = None,
    defines: Mapping[str, object] | None = None,
    headers: Mapping[str, str | bytes] | None = None,
    name_expressions: Iterable[str] = (),
    timeout: float | None = None,
    libraries: Iterable[str] = (),
) -> Artifact:
    """Compile CUDA C++, or fetch the result from the cache. No GPU is needed when the arch is given.

    Args:
        source: Code as `str` or `bytes`, or a `pathlib.Path` to read it from. A library may have a list of them.
        nvcc: The compiler. The default means `JITCACHE_NVCC`, and otherwise a search of the usual places.
        options: The compiler's flags, as a list or one string. None means the default flags.
        keep: Compile even on a cache hit, keep the intermediate files, and print their folder.
        no_extern_c: Do not wrap the source in `extern "C"`.
        arch: An arch such as `"sm_90"`, `90` or `"compute_80"`, or a list of them. The default is `JITCACHE_ARCH`,
            and otherwise the current device's.
        code: nvcc's `-code`, for a single `arch`.
        cache_dir: The cache folder, None for the default one, or False for no cache of any kind.
        include_dirs: Folders to search for headers.
        target: `"cubin"`, `"ptx"`, `"fatbin"`, `"ltoir"`, `"optixir"`, or `"library"` for a shared library with
            the host code. The default becomes a fatbin for several archs, and PTX for a virtual one.
        backend: `"nvcc"` or `"nvrtc"`. The default is `JITCACHE_BACKEND`, and otherwise nvcc.
        defines: Macros by name. A value of True or None is 1.
        headers: The text of in-memory headers by name. They are searched before `include_dirs`.
        name_expressions: Template kernels and variables to instantiate, such as `"saxpy<float>"`.
        timeout: The seconds after which the build is stopped.
        libraries: What a library is linked with: names such as `"cublas"`, or files.

    Returns:
        The binary, with its kernels' signatures and where it came from.

    Raises:
        CompileError: The compiler refuses the source, or `timeout` passes (`CompileTimeoutError`).
        LinkError: A library uses a symbol that neither its sources nor its `libraries` define.
        ToolchainError: The source must be compiled, and the compiler is missing or does not know the arch.
        CacheMissError: The source must be compiled while `JITCACHE_REQUIRE_HIT` is on.
        ArgumentError, UsageError: An argument or a setting has a wrong type or value.

    Warns:
        CompilerWarning: The compiler printed something, now or when the cached binary was made.
        CacheWarning: A cache cannot be used. The build goes on without it.
    """
    chosen = BuildOptions(
        nvcc, options, keep, no_extern_c, arch, code, cache_dir, include_dirs, target, backend, defines, headers,
        name_expressions, timeout, libraries,
    )  # fmt: skip
    return _build(source, chosen)


def compile(
    source: Sources,
    nvcc: StrPath = "nvcc",
    options: Options = None,
    keep: bool = False,
    no_extern_c: bool = False,
    arch: Arch = None,
    code: Arch = None,
    cache_dir: CacheDir = None,
    include_dirs: Folders = None,
    target: str = "cubin",
    *,
    backend: str | None = None,
    defines: Mapping[str, object] | None = None,
    headers: Mapping[str, str | bytes] | None = None,
    name_expressions: Iterable[str] = (),
    timeout: float | None = None,
    libraries: Iterable[str] = (),
) -> bytes:
    """Like `build`, with the same parameters and errors, but return only the binary's bytes, as PyCUDA does."""
    chosen = BuildOptions(
        nvcc, options, keep, no_extern_c, arch, code, cache_dir, include_dirs, target, backend, defines, headers,
        name_expressions, timeout, libraries,
    )  # fmt: skip
    return _build(source, chosen).image


def _build(source: Sources, options: BuildOptions) -> Artifact:
    settings = config.settings()
    return warn_about_log(run_job(options.job(source, settings), settings))


def run_job(
    job: Job,
    settings: Settings,
    deadline: Deadline | None = None,
    *,
    recompile: str | None = None,
    takes_partial: bool = False,
) -> Artifact:
    """Run the pipeline for a job, and return the result as an artifact."""
    started = time.perf_counter()
    result = pipeline.run(job, settings, deadline, recompile=recompile, takes_partial=takes_partial)
    warn_if_outdated(result, job.request.filename)
    return artifact_of(result, started, job)


def warn_about_log(artifact: Artifact) -> Artifact:
    """Issue what the compiler printed as a warning, on a hit as on a miss, and return the artifact."""
    if artifact.log:
        log.warn(f"{artifact.compiler} said:\n{artifact.log.rstrip()}", CompilerWarning)
    return artifact
