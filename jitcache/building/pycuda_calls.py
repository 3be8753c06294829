"""PyCUDA's lower-level calls of nvcc. They add nothing to a source, and need neither an arch nor a GPU.

`jitcache.compiler` documents each function.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitcache.building import gpu
from jitcache.building.arguments import CacheDir, Source
from jitcache.building.builds import run_job, warn_about_log
from jitcache.building.options import BuildOptions, Job
from jitcache.cache.storage.tiers import NO_CACHE
from jitcache.core import config, scratch
from jitcache.core.deadline import Deadline
from jitcache.errors import Error
from jitcache.toolchain import discovery
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.options import roots


def _find(nvcc: str) -> str:
    settings = config.settings()
    return discovery.require_nvcc(BuildOptions(nvcc).compiler(settings), settings.environ)


def nvcc_version(nvcc: str) -> str:
    from jitcache.toolchain.nvcc.installation import version_text

    return version_text(_find(nvcc), config.settings().environ)


def _job(source: Source, options: Sequence[str], nvcc: str, target: str) -> Job:
    settings = config.settings()

    def device_or_oldest_arch() -> str:
        try:
            return gpu.device_arch()
        except Error:
            from jitcache.toolchain.nvcc.installation import supported_archs

            return f"sm_{supported_archs(_find(nvcc), settings.environ)[0]}"

    chosen = BuildOptions(nvcc, options, no_extern_c=True, target=target, backend="nvcc")
    return chosen.job(source, settings, device_or_oldest_arch)


def compile(source: Source, options: Sequence[str], keep: bool, nvcc: str, cache_dir: CacheDir, target: str) -> bytes:
    job = _job(source, options, nvcc, target)._replace(cache_dir=cache_dir, keep=bool(keep))
    return warn_about_log(run_job(job, config.settings())).image


def preprocess(source: Source, options: Sequence[str], nvcc: str) -> str:
    from jitcache.toolchain.nvcc.backend import preprocessed_text

    request, environ = _job(source, options, nvcc, "cubin").request, config.settings().environ
    with scratch.temporary_folder() as folder:
        # No key is made, so a tool's path can stand in for its digest.
        context = BuildContext(folder, Deadline(), environ, roots(request, environ), str, NO_CACHE.persist)
        return preprocessed_text(request, context)
