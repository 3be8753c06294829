"""The path of every build and link: the in-memory cache, then the caches on disk (`lookup`), then `compilation`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from jitcache.building import query, shipped
from jitcache.building.lookup import Hit, Lookup, Miss, try_cache
from jitcache.building.options import Job
from jitcache.cache import memory
from jitcache.cache.storage.tiers import NO_CACHE, Tiers, tiers_for
from jitcache.core import config
from jitcache.core.binary import BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.request import HOST_TARGETS, Request
from jitcache.errors import CacheMissError, CompileError, CompileTimeoutError, LinkError, ToolchainError
from jitcache.toolchain import discovery

if TYPE_CHECKING:
    from jitcache.building.libraries import Link
    from jitcache.building.usage import Instance
    from jitcache.toolchain.backend import Backend

    MakeBackend = Callable[[], Backend[Request, Any, Any]]


def run(
    job: Job,
    settings: Settings,
    deadline: Deadline | None = None,
    *,
    recompile: str | None = None,
    exact: bool = False,
    may_compile: bool = True,
    takes_partial: bool = False,
) -> BuildResult:
    """Fetch a job's result from the cache, or compile it.

    Args:
        job: What to build.
        settings: The current settings.
        deadline: By default, that of the job's timeout.
        recompile: A reason to compile even on a cache hit.
        exact: If True, never return a substitute, such as a binary for another arch or with other flags.
        may_compile: If False, a miss raises `CacheMissError` and starts no tool.
        takes_partial: If True, the result for a large source may be its outline, or the part for its one name
            expression. See `parts`.
    """
    if job.keep or config.debugging:
        recompile = recompile or "keep=True needs a compile"
    should_record = True
    try:
        if job.request.target == "library":
            return _run_library(job, settings, deadline, recompile, exact, may_compile)
        return run_one(job, settings, deadline, recompile, exact, may_compile, takes_partial=takes_partial)
    except (CompileError, CacheMissError, LinkError) as error:
        # A source that does not compile would only make `jitcache warm` fail.
        should_record = may_compile and isinstance(error, CompileTimeoutError | CacheMissError)
        raise
    finally:
        if should_record:
            record(job, settings)


def run_one(
    job: Job,
    settings: Settings,
    deadline: Deadline | None,
    recompile: str | None,
    exact: bool,
    may_compile: bool,
    make_backend: MakeBackend | None = None,
    takes_partial: bool = False,
) -> BuildResult:
    """`run`, for anything but a library, and with no recording. `make_backend` replaces the request's own backend."""
    request, tiers = job.request, tiers_of(job, settings)

    def make_lookup() -> Lookup:
        # Other machines count on finding whole binaries at a remote that this one writes to.
        is_partial = takes_partial and not recompile and not (settings.remote and not settings.remote_readonly)
        until = deadline or Deadline(job.timeout)
        return Lookup(query.for_request(request, settings), tiers, settings, until, is_partial)

    def on_miss(miss: Miss) -> Hit:
        return _handle_miss(job, miss, exact, may_compile, make_backend)

    # What an added bundle may serve depends on which parts of the request came from the settings.
    variables = query.variables(settings, request.backend)
    memory_key = (request, tiers, variables, shipped.bundles and job.own, settings.require_hit)
    if takes_partial and not recompile and (result := memory.get((memory_key, "partial"), settings.environ)):
        return result
    # What is in memory may be a substitute, so an exact build skips it.
    return fetch_or_make(memory_key, settings, make_lookup, on_miss, use_memory=not exact, recompile=recompile)


def _run_library(
    job: Job, settings: Settings, deadline: Deadline | None, recompile: str | None, exact: bool, may_compile: bool
) -> BuildResult:
    from jitcache.building import libraries

    def build_object(part: Job, until: Deadline) -> BuildResult:
        return run_one(part, settings, until, recompile, exact, may_compile)

    until = deadline or Deadline(job.timeout)
    link = libraries.Link(job, libraries.build_objects(libraries.object_jobs(job), build_object, until), build_object)
    return run_link(link, settings, until, recompile, may_compile)


def run_link(
    link: Link, settings: Settings, deadline: Deadline, recompile: str | None, may_compile: bool
) -> BuildResult:
    """Fetch the library of some objects from the cache, or link it."""

    def on_miss(miss: Miss) -> Hit:
        if not may_compile:
            raise CacheMissError("it is not in the cache", miss.reason())
        return link.on_miss(miss)

    job, tiers = link.job, tiers_of(link.job, settings)
    lookup = Lookup(link.query(settings), tiers, settings, deadline)
    memory_key = (link.key, *lookup.query.roots.values(), *lookup.query.path_variables.items(), job.request.nvcc, tiers)
    return link.result(fetch_or_make(memory_key, settings, lambda: lookup, on_miss, recompile=recompile))


def fetch_or_make(
    memory_key: Hashable,
    settings: Settings,
    make_lookup: Callable[[], Lookup],
    on_miss: Callable[[Miss], Hit],
    *,
    use_memory: bool = True,
    recompile: str | None = None,
) -> BuildResult:
    """Walk through the caches, and call `on_miss` if none has the result. Builds and links share this.

    `recompile` is a reason to skip the caches.
    """
    if use_memory and not recompile and (result := memory.get(memory_key, settings.environ)):
        return result
    lookup = make_lookup()
    found = Miss(lookup, recompile, is_forced=True) if recompile else try_cache(lookup)
    result, conditions = found if isinstance(found, Hit) else on_miss(found)
    if conditions:
        memory.put((memory_key, "partial") if result.is_partial else memory_key, result, conditions)
    return result


def _handle_miss(job: Job, miss: Miss, exact: bool, may_compile: bool, make_backend: MakeBackend | None) -> Hit:
    """Compile the job. Where that is needless or not possible, use a stored binary of the same source."""
    if shipped.bundles and not miss.is_forced:
        from jitcache.building import substitutes

        if hit := substitutes.with_more_instances(job, miss):
            return hit
    if not may_compile:
        raise CacheMissError("it is not in the cache", miss.reason())
    try:
        backend = _backend(job.request, miss.lookup.settings, make_backend)
        request = job.request
        if miss.lookup.takes_partial and (request.backend, request.target) == ("nvcc", "cubin"):
            from jitcache.building.partial_compilation import PartialCompilation

            def build_instance(instance: Instance, deadline: Deadline) -> object:
                own, is_partial = job.with_instances([instance.name]).with_flags(instance.flags), instance.takes_partial
                return run_one(own, miss.lookup.settings, deadline, None, False, True, takes_partial=is_partial)

            return PartialCompilation(miss, backend, build_instance).run(request, request.name_expressions)
        from jitcache.building.compilation import Compilation

        return Compilation(miss, backend, keep=job.keep or config.debugging).run(request, request.name_expressions)
    except (CacheMissError, CompileError, ToolchainError) as error:
        from jitcache.building import substitutes

        return substitutes.instead_of_error(error, miss, None if exact else job)


def _backend(request: Request, settings: Settings, make_backend: MakeBackend | None) -> Backend[Request, Any, Any]:
    """Import the request's backend. That is slow, so only a miss does it."""
    if request.backend == "nvrtc":
        from jitcache.toolchain.nvrtc.backend import NvrtcBackend

        return NvrtcBackend()
    discovery.require_nvcc(request.nvcc, settings.environ)  # A machine without nvcc is spared the import.
    if make_backend:
        return make_backend()
    if request.target == "object":
        from jitcache.toolchain.host.objects import ObjectBackend

        return ObjectBackend()
    from jitcache.toolchain.nvcc.backend import NvccBackend

    return NvccBackend()


def tiers_of(job: Job, settings: Settings) -> Tiers:
    """The caches that a job uses. While debugging is on, it uses none."""
    return NO_CACHE if config.debugging else tiers_for(job.cache_dir, settings, job.request.target in HOST_TARGETS)


def record(job: Job, settings: Settings) -> None:
    """Add a job's request to the recording, if there is one."""
    if settings.record and job.request.target != "object":  # Its library is recorded.
        from jitcache.building import recording

        recording.record(job.request, settings.record)
