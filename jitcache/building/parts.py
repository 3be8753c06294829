"""Giving a module the code of a large source when it is asked for, one kernel at a time.

A part that is in the cache starts no process, so `partial_compilation` is imported only on a miss.
"""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import TYPE_CHECKING

from jitcache.building import part_store, pipeline, query
from jitcache.building.lookup import Hit, Lookup, Miss, try_cache
from jitcache.building.options import Job
from jitcache.building.usage import Instance, Usage
from jitcache.cache.storage import entry
from jitcache.cache.storage.disk import DiskStore
from jitcache.core import codec, scratch
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.kernel import Kernel, Kernels
from jitcache.core.request import Request
from jitcache.errors import Error
from jitcache.toolchain import discovery, options

if TYPE_CHECKING:
    from jitcache.building.partial_compilation import LaterCompilation


class Parts:
    """The kernels and the whole binary of a job whose `result` may be partial."""

    def __init__(self, job: Job, settings: Settings, result: BuildResult) -> None:
        self._job, self._settings, self._result = job, settings, result
        self._tiers, self._compiled = pipeline.tiers_of(job, settings), 0
        #: Whether no kernel has been asked for. The first may always be a part.
        self._is_first = True
        self._unit, self._recorder = part_store.units.get(result.key), part_store.recorders.get(result.key)
        part_store.recorders.discard(result.key)
        self._folder = scratch.working_directory()

    def note_use(self, kernel: Kernel, is_refused: bool = False) -> None:
        """Remember that the program asks for a kernel, so that the build after the next edit can allow for that."""
        if self._recorder:
            self._recorder.add(kernel.symbol, is_refused)

    def note_instance(self, instance: Instance) -> None:
        """Like `note_use`, for an instance that was built on demand."""
        if self._recorder:
            self._recorder.add_instance(instance)

    def binary_of(self, kernel: Kernel) -> Binary | None:
        """A binary with one kernel of the partial result, or None if that should come from the whole binary."""
        result, tiers = self._result, self._tiers
        if result.binary.image:
            return result.binary
        part = part_store.fetch_linked(tiers, result.key, kernel.symbol)
        if part is None and not (tiers.local and tiers.local.read("entries", result.key)):
            usage = self._recorder.earlier if self._recorder else Usage(len(result.binary.kernels))
            compilation = self._compilation(f"{kernel.label} has not been compiled")
            expression = next((text for text, symbol in result.binary.names.items() if symbol == kernel.symbol), "")
            is_expected = expression in usage.asked and not usage.is_broad
            may_compile = is_expected or self._is_first or self._compiled < usage.most_parts
            part = compilation.part(expression, kernel.symbol, may_compile)
            self._unit = compilation.unit
            if part:
                self._compiled += part.is_new and not is_expected
                part_store.link(tiers, result.key, kernel.symbol, part)
        self._is_first = False
        self.note_use(kernel, is_refused=part is not None and part.binary is None)
        if part is None or part.binary is None:
            return None
        # The symbols of internal names differ from one text to another. Callers know the whole binary's.
        (own,) = part.binary.kernels.values()
        kernels = Kernels([own._replace(symbol=kernel.symbol, name=kernel.name)])
        return part.binary._replace(kernels=kernels, names={kernel.symbol: own.symbol})

    def whole(self) -> BuildResult:
        """The whole binary. Raises `UsageError` if it must be compiled from files that have changed."""
        found = try_cache(self._lookup())
        if isinstance(found, Hit) and found.result.key == self._result.key:
            result = found.result
        else:
            result = self._compilation("all of its kernels are needed").whole()
        self._unit = None
        if self._recorder:
            self._recorder.set_size(result.binary)
        return result

    def _lookup(self) -> Lookup:
        job, settings = self._job, self._settings
        return Lookup(query.for_request(self._request(), settings), self._tiers, settings, Deadline(job.timeout))

    def _compilation(self, reason: str) -> LaterCompilation:
        miss = Miss(self._lookup(), reason)
        if self._unit is None:
            discovery.require_nvcc(self._job.request.nvcc, self._settings.environ)
        from jitcache.building.partial_compilation import LaterCompilation

        return LaterCompilation(miss, self._request(), self._result, self._unit)

    def _request(self) -> Request:
        """The job's request, whose folders mean what they did when it was built."""
        request = self._job.request
        if scratch.working_directory() == self._folder:
            return request
        located = partial(os.path.join, self._folder)
        folders, flags = map(located, request.include_dirs), options.with_folders(request.options, located)
        return request._replace(include_dirs=tuple(folders), options=flags)


def complete_all(store: DiskStore, settings: Settings) -> list[str]:
    """Compile the whole binary of each partial result in a folder. Returns the sources for which that fails.

    A file that has been edited since gives its latest version alone. This changes the working directory meanwhile.
    """
    from jitcache.cache.storage import eviction

    failed, done, home = list[tuple[str, Request]](), set[Request](), scratch.working_directory()
    for item in eviction.scan(store.base):
        content = store.peek("parts", item.key) if item.kind == "parts" else None
        about = entry.description(content) if content and entry.decode(content) else {}
        if "request" not in about:
            continue
        job = Job(codec.convert(Request, about["request"]), store.folder)
        # The versions of one file, or of one text with edited headers, have this in common.
        versions = job.request._replace(source="") if job.request.path else job.request
        failed.append((job.request.filename, versions))
        with contextlib.suppress(OSError):
            os.chdir(about["cwd"])
        with contextlib.suppress(Error):
            if not store.read("entries", item.key):
                result = pipeline.run_one(job, settings, None, None, True, may_compile=False, takes_partial=True)
                Parts(job, settings, result).whole()
            done.add(versions)
        os.chdir(home or "/")
    return sorted({name for name, versions in failed if versions not in done})
