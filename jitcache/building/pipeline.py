"""The path of one build: the in-memory cache, then a `Lookup`, then a `Compilation`.

request -> (memory | manifest | preprocess -> key -> entry | compile) -> result
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitcache.building import outdated, query, shipped
from jitcache.building.lookup import Lookup
from jitcache.building.options import Job
from jitcache.cache import memory
from jitcache.cache.storage.tiers import NO_CACHE, Tiers, tiers_for
from jitcache.core import config, log
from jitcache.core.binary import BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.request import Request
from jitcache.errors import CompileError, CompileTimeoutError, ToolchainError
from jitcache.toolchain import discovery

if TYPE_CHECKING:
    from jitcache.building.substitutes import Substitutes
    from jitcache.toolchain.backend import Backend


def run(
    job: Job, settings: Settings, deadline: Deadline | None = None, *, recompile: str | None = None, exact: bool = False
) -> BuildResult:
    """Fetch a job's result from the cache, or compile it.

    `deadline` defaults to the job's timeout. `recompile` is a reason to compile even on a cache hit. With `exact`,
    no binary for another arch or with other flags may stand in.
    """
    is_refused = False
    try:
        return _run(job, settings, deadline, recompile, exact)
    except CompileError as error:
        is_refused = not isinstance(error, CompileTimeoutError)
        raise
    finally:
        if not is_refused:  # What does not compile would only make `warm` fail.
            record(job, settings)


def record(job: Job, settings: Settings) -> None:
    """Add a job's request to the recording, if there is one."""
    if settings.record:
        from jitcache.building import recording

        recording.record(job.request, settings.record)


def _run(job: Job, settings: Settings, deadline: Deadline | None, recompile: str | None, exact: bool) -> BuildResult:
    request, tiers, memory_key = _start(job, settings)
    keep = job.keep or config.debugging
    if keep:
        recompile = recompile or "keep=True needs a compile"
    # What is in memory may be a substitute.
    if not (recompile or exact) and (result := memory.get(memory_key, settings.environ, tiers.local)):
        return result
    lookup = _lookup(request, tiers, memory_key, settings, deadline or Deadline(job.timeout))
    if not recompile and (result := _stored(job, lookup)):
        return result
    from jitcache.building.compilation import Compilation

    compilation = Compilation(lookup, None if exact else lambda: _substitutes(job, lookup))
    try:
        backend, names = lambda: _backend(request, settings), request.name_expressions
        return compilation.run(backend, request, keep=keep, recompile=recompile, name_expressions=names)
    except (CompileError, ToolchainError) as problem:
        if exact or recompile or shipped.added is None or isinstance(problem, CompileTimeoutError):
            raise
        if (found := _substitutes(job, lookup).nearest(only_added=True)) is None:
            raise
        name, cause = lookup.query.name, str(problem).partition("\n")[0]
        log.warn_about_cache(lookup.query.key, f"{name} cannot be compiled here ({cause}), so {found.text} is used.")
        return outdated.warn_if_wrong(found.result, name)


def _substitutes(job: Job, lookup: Lookup) -> Substitutes:
    from jitcache.building.substitutes import Substitutes

    return Substitutes(job, lookup)


def _stored(job: Job, lookup: Lookup) -> BuildResult | None:
    """The result that a manifest leads to, in the caches or in a bundle that the program added."""
    if (result := lookup.by_manifest() or lookup.in_added_bundles()) or shipped.added is None:
        return result
    found = _substitutes(job, lookup).with_more_instances()
    return found.result if found else None


def cached_or_reason(job: Job, settings: Settings) -> BuildResult | str:
    """A job's result if it can be found without starting a tool, and otherwise the reason for the miss."""
    request, tiers, memory_key = _start(job, settings)
    if (result := memory.get(memory_key, settings.environ, tiers.local)) is None:
        lookup = _lookup(request, tiers, memory_key, settings, Deadline())
        if (result := _stored(job, lookup)) is None:
            return lookup.miss_reason()
    record(job, settings)
    return result


def user_headers(job: Job, key: str, settings: Settings) -> dict[tuple[str, str], str]:
    """The digest of each of the user's files that were read for a job's result with this key, by root and path.

    It is empty if the result has no manifest.
    """
    request, tiers, _ = _start(job, settings)
    lookup = _lookup(request, tiers, None, settings, Deadline())
    result = _stored(job, lookup) or lookup.first_valid_variant(portable=True)
    if result is None or result.key != key:
        _substitutes(job, lookup).nearest()
    files = lookup.variant.user_files.files if lookup.variant and lookup.variant.key == key else ()
    return {(file.root or "", file.path): file.digest for file in files}


def tiers_of(job: Job, settings: Settings) -> Tiers:
    """The caches that a job uses. While debugging is on, it uses none."""
    return NO_CACHE if config.debugging else tiers_for(job.cache_dir, settings)


def _start(job: Job, settings: Settings) -> tuple[Request, Tiers, tuple[object, ...]]:
    """A job's request, its caches, and its key in the in-memory cache."""
    request, tiers = job.request, tiers_of(job, settings)
    # What an added bundle may serve depends on which parts of the request came from the settings.
    from_settings = shipped.added and job.from_settings
    return request, tiers, (request, tiers, query.variables(settings, request.backend), from_settings)


def _lookup(
    request: Request, tiers: Tiers, memory_key: tuple[object, ...] | None, settings: Settings, deadline: Deadline
) -> Lookup:
    texts = (request.source, *(text for _, text in request.headers))
    return Lookup(query.for_request(request, settings), tiers, settings, deadline, memory_key, texts)


def _backend(request: Request, settings: Settings) -> Backend[Request, Any, Any]:
    """Import the request's backend. That is slow, so only a miss does it."""
    if request.backend == "nvrtc":
        from jitcache.toolchain.nvrtc.backend import NvrtcBackend

        return NvrtcBackend()
    discovery.require_nvcc(request.nvcc, settings.environ)  # A machine without nvcc is spared the import.
    from jitcache.toolchain.nvcc.backend import NvccBackend

    return NvccBackend()
