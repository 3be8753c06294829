"""Builds an extension's library with the stand-in headers or with the real ones, or fetches it from the cache."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from jitcache.building import libraries, pipeline
from jitcache.building.arguments import CacheDir
from jitcache.building.options import Job
from jitcache.core import log
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.errors import CacheMissError, ToolchainError
from jitcache.frameworks.extensions.extension import (
    CALLS_FILE,
    OPERATORS_FILE,
    QUICK_FILE,
    Extension,
    NeedsRealHeaders,
    headers_flag,
)
from jitcache.toolchain import discovery

if TYPE_CHECKING:
    from jitcache.frameworks.extensions.backends import RealBackend
    from jitcache.frameworks.extensions.linking import ExtensionLinker

T = TypeVar("T")
_NEVER = 1 << 30
_CUDA_FILE = Path(__file__).parents[2] / "toolchain" / "host" / "include" / "support.cpp"


class _Build:
    """One of the two ways of building an extension."""

    def __init__(self, extension: Extension, settings: Settings, cache_dir: CacheDir, is_quick: bool) -> None:
        self.extension, self.settings, self.is_quick = extension, settings, is_quick
        *self._jobs, self.library = extension.jobs(settings, is_quick, cache_dir)
        self._deadline = Deadline(None)

    def _backend(self, job: Job) -> RealBackend:
        from jitcache.frameworks.extensions.backends import QuickBackend, RealBackend

        return QuickBackend() if self.is_quick and job.request.path != str(CALLS_FILE) else RealBackend()

    def build_object(self, job: Job, deadline: Deadline, may_compile: bool = True) -> BuildResult:
        is_for_any_library = os.path.dirname(job.request.path or "") == str(_CUDA_FILE.parent)
        make = None if is_for_any_library else lambda: self._backend(job)
        return pipeline.run_one(job, self.settings, deadline, None, False, may_compile, make)

    def support_jobs(self, has_operators: bool = False) -> list[Job]:
        """The jobs for the objects that only extensions are linked with."""
        flags = [headers_flag(True)]
        files = [QUICK_FILE, OPERATORS_FILE][: 1 + has_operators] if self.is_quick else []
        for_calls = [*flags, "-DJITCACHE_CUDA"] if self.extension.with_cuda else flags
        pairs = [*((file, flags) for file in files), (CALLS_FILE, for_calls)]
        return [libraries.support_job(self.library, *pair) for pair in pairs]

    def build_objects(self, jobs: Sequence[Job]) -> list[BuildResult]:
        return libraries.build_objects(jobs, self.build_object, self._deadline)

    def fetch(self) -> BuildResult | None:
        """The library, if it is in the cache."""
        try:
            objects = [self.build_object(job, self._deadline, may_compile=False) for job in self._jobs]
            return pipeline.run_link(_Link(self, objects), self.settings, self._deadline, None, False)
        except CacheMissError:
            return None

    def can_compile(self) -> bool:
        settings = self.settings
        return not settings.require_hit and bool(discovery.find_nvcc(self.library.request.nvcc, settings.environ))

    def run(self) -> BuildResult:
        """Build the library. What it is linked with is compiled beside its sources."""
        extra = self.support_jobs() if self.can_compile() else []
        if extra and self.is_quick and len(self._jobs) > 2:  # The last source could undo the work on all the others.
            from jitcache.frameworks.extensions import choosing

            choosing.check_includes(job.request.source for job in self._jobs)
        if extra and self.extension.with_cuda:
            extra.append(libraries.support_job(self.library, _CUDA_FILE, ()))
        objects = self.build_objects([*self._jobs, *extra])[: len(self._jobs)]
        return pipeline.run_link(_Link(self, objects), self.settings, self._deadline, None, True)


class _Link(libraries.Link):
    def __init__(self, build: _Build, objects: Sequence[BuildResult]) -> None:
        kind = f"{headers_flag(build.is_quick)} {build.extension.with_cuda}"
        super().__init__(build.library, objects, build.build_object, kind)
        self._of = build

    def backend(self) -> ExtensionLinker:
        from jitcache.frameworks.extensions.linking import ExtensionLinker

        build = self._of

        def support(has_operators: bool) -> list[Binary]:
            return [each.binary for each in build.build_objects(build.support_jobs(has_operators))]

        return ExtensionLinker(support, is_quick=build.is_quick, with_cuda=build.extension.with_cuda)


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """With torch imported, one collection of all of Python's objects takes a sixth as long as a build."""
    young, middle, old = before = gc.get_threshold()
    if is_ours := 0 < old < _NEVER:  # Another thread's build may have set it.
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(*before)


def build(
    extension: Extension,
    settings: Settings,
    use: Callable[[BuildResult, bool], T],
    cache_dir: CacheDir = None,
    *,
    may_be_quick: bool = True,
) -> T:
    """Give the library to `use`, with whether it took the quick path. `use` may raise `NeedsRealHeaders` too."""
    quick, real = (functools.cache(partial(_Build, extension, settings, cache_dir, each)) for each in (True, False))
    result = quick().fetch() if may_be_quick else None
    if not result and (cached := real().fetch()):
        return use(cached, False)
    try:
        if may_be_quick:
            with _without_full_collections():
                result = result or quick().run()
            return use(result, True)
    except NeedsRealHeaders as reason:
        log.info("%s is built with torch's real headers, because it uses %s", extension.name, reason)
    except (CacheMissError, ToolchainError) as error:  # What was shipped may have been built with the real headers.
        if result or quick().can_compile():
            raise
        try:
            return use(real().run(), False)
        except (CacheMissError, ToolchainError):
            raise error from None
    return use(real().fetch() or real().run(), False)
