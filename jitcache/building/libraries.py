"""Builds a library: an object for each source, side by side, and then their link. Each of those is cached alone."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from jitcache.building import query
from jitcache.building.lookup import Hit, Lookup, Miss
from jitcache.building.options import Job
from jitcache.cache.manifest.query import CacheQuery
from jitcache.cache.storage import format
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import POLL, Deadline
from jitcache.core.request import Request
from jitcache.core.threads import Task, cores
from jitcache.errors import CompileError
from jitcache.toolchain import options
from jitcache.toolchain.discovery import NoCompilerError

if TYPE_CHECKING:
    from jitcache.toolchain.host.linking import LibraryBackend

#: Fetches or compiles one object.
BuildObject = Callable[[Job, Deadline], BuildResult]
_NOT_FOR_LINKING = options.FOLDER | options.PREPROCESSOR_ONLY | options.DEBUG | options.ARCH


def object_jobs(job: Job) -> list[Job]:
    """The job for each of a library's sources."""
    request, own = job.request, job.own
    if own:
        own = own._replace(options=tuple(options.split_linking(own.options)[0]), target="object")
    shared = request._replace(
        options=tuple(options.split_linking(request.options)[0]), target="object", more_sources=()
    )
    return [job._replace(request=shared._replace(source=text, path=path), own=own) for text, path in request.sources]


def blank_request(target: str, nvcc: str | None) -> Request:
    """A request for host code that has no source, flag or arch yet."""
    return Request("", None, (), (), None, target, "nvcc", True, (), (), (), (), nvcc, False)


def support_job(library: Job, file: Path, defines: Sequence[str]) -> Job:
    """The job for an object of jitcache's own. Of the library's flags, only the choice of host compiler applies."""
    from jitcache.building.arguments import read_source

    chosen = options.host_compiler_choice(library.request.options)
    flags = ("-O2", "-Xcompiler", "-fvisibility=hidden", *defines, *chosen)
    text, path = read_source(file)
    blank = blank_request("object", library.request.nvcc)
    return Job(blank._replace(source=text, path=path, options=flags), library.cache_dir)


def build_objects(jobs: Sequence[Job], build: BuildObject, deadline: Deadline) -> list[BuildResult]:
    """Build on other threads, so that this one can stop them all. The first error does so too."""
    cancel, queue = threading.Event(), enumerate(jobs)
    results: dict[int, BuildResult] = {}
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for number, job in queue:  # The threads share this iterator.
                results[number] = build(job, deadline.until(cancel))
        except BaseException as error:
            errors.append(error)
            cancel.set()

    tasks = [Task(work) for _ in range(min(len(jobs), cores()))]
    try:
        while not all(task.wait(POLL) for task in tasks):
            pass
    finally:
        cancel.set()
        for task in tasks:
            task.wait()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(jobs))]


class Link:
    """The link of a job's `objects`. `kind` stands for all that a subclass changes in its result."""

    def __init__(self, job: Job, objects: Sequence[BuildResult], build: BuildObject, kind: str = "") -> None:
        self.job, self._objects, self._build = job, objects, build
        archs = next(filter(None, (each.binary.arch for each in objects)), None)
        parsed = options.parse(job.request.options)
        flags = tuple(word for option in parsed if not option.has(_NOT_FOR_LINKING) for word in option.words())
        blank = blank_request("library", job.request.nvcc)
        self._request = blank._replace(options=flags, arch=tuple(archs.split(",")) if archs else ())
        rest, libraries, self._folders, others = options.split_linking(flags)
        self._flags = [*rest, *(f"-l{name}" for name in libraries), *others]
        numbered = enumerate(job.request.sources, 1)
        self._names = [os.path.basename(path or f"source {number}") for number, (_, path) in numbered]
        self._source_key = format.make_key([*(each.key for each in objects), *filter(None, [kind])])
        self.key = format.make_key([self._source_key, str(len(self._folders)), *self._flags])

    def query(self, settings: Settings) -> CacheQuery:
        name, archs = "library of " + ", ".join(self._names), ",".join(self._request.arch)
        flags, paths = map(dict, query.variables(settings, "nvcc"))
        return CacheQuery(
            key=self.key,
            source_key=self._source_key,
            description={"name": name, "options": self._flags, "arch": archs, "target": "library"},
            roots={f"L{number}": folder for number, folder in enumerate(self._folders)},
            flag_variables={},
            path_variables=paths | flags | {"LIBRARY_PATH": settings.environ.get("LIBRARY_PATH", "")},
            locate=query.locator(self._request),
        )

    def backend(self) -> LibraryBackend:
        from jitcache.toolchain.host.linking import LibraryBackend

        return LibraryBackend()

    def on_miss(self, miss: Miss) -> Hit:
        from jitcache.building.compilation import Compilation
        from jitcache.toolchain.host.linking import LinkRequest

        objects, build = [each.binary for each in self._objects], partial(self._support, miss.lookup)
        request = LinkRequest(self._request, objects, self._source_key, self._names, build)
        try:
            return Compilation(miss, self.backend(), keep=self.job.keep).run(request)
        except NoCompilerError as error:
            from jitcache.building import substitutes

            return substitutes.instead_of_error(error, miss, None)

    def _support(self, lookup: Lookup, file: Path, defines: Sequence[str]) -> Binary:
        return build_objects([support_job(self.job, file, defines)], self._build, lookup.deadline)[0].binary

    def result(self, linked: BuildResult) -> BuildResult:
        """The link's result, with what only its objects tell."""
        binary, objects = linked.binary, self._objects
        for expression in self.job.request.name_expressions:
            if expression not in binary.names and not binary.kernels.matches(expression):
                raise CompileError(f"the name expression {expression!r} is nothing that the sources define")
        reason = next(filter(None, (each.miss_reason for each in objects)), linked.miss_reason)
        return linked._replace(
            binary=binary._replace(log="".join(each.binary.log for each in (*objects, linked))),
            origin="compiled" if reason else linked.origin,
            miss_reason=reason,
            user_files={name: digest for each in (*objects, linked) for name, digest in each.user_files.items()},
        )
