"""Giving a module the code of a large source when it is asked for, one kernel at a time.

A part that is in the cache starts no process, so `partial_compilation` is imported only on a miss.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jitcache.building import part_store, pipeline, query
from jitcache.building.lookup import Hit, Lookup, Miss, try_cache
from jitcache.building.options import Job
from jitcache.building.usage import Usage
from jitcache.cache.storage import entry
from jitcache.cache.storage.disk import DiskStore
from jitcache.core import codec
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.kernel import Kernel, Kernels
from jitcache.core.request import Request
from jitcache.errors import Error
from jitcache.toolchain import discovery

if TYPE_CHECKING:
    from jitcache.building.partial_compilation import LaterCompilation


class Parts:
    """The kernels and the whole binary of a job whose `result` may be partial."""

    def __init__(self, job: Job, settings: Settings, result: BuildResult) -> None:
        self._job, self._settings, self._result = job, settings, result
        self._tiers, self._compiled = pipeline.tiers_of(job, settings), 0
        #: Whether no kernel has been asked for. The first may always be a part.
        self._is_first = True
        self._unit, self._recorder = part_store.new_builds.get(result.key) or part_store.NewBuild(None, None)
        part_store.new_builds.discard(result.key)

    def note_use(self, kernel: Kernel, is_refused: bool = False) -> None:
        """Remember that the program asks for a kernel, so that the build after the next edit can allow for that."""
        if self._recorder:
            self._recorder.add(kernel.symbol, is_refused)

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
        return result

    def _lookup(self) -> Lookup:
        job, settings = self._job, self._settings
        return Lookup(query.for_request(job.request, settings), self._tiers, settings, Deadline(job.timeout))

    def _compilation(self, reason: str) -> LaterCompilation:
        miss = Miss(self._lookup(), reason)
        if self._unit is None:
            discovery.require_nvcc(self._job.request.nvcc, self._settings.environ)
        from jitcache.building.partial_compilation import LaterCompilation

        return LaterCompilation(miss, self._job.request, self._result, self._unit)


def complete_all(store: DiskStore, settings: Settings) -> Iterator[str]:
    """Compile the whole binary of each partial result in a folder. Gives the name of each source for which that fails.

    A result whose files have changed since cannot be completed. That is no failure if a later version can.
    """
    from jitcache.cache.storage import eviction

    is_complete: dict[str, bool] = {}
    for item in eviction.scan(store.base):
        content = store.peek("parts", item.key) if item.kind == "parts" else None
        about = entry.description(content) if content and entry.decode(content) else {}
        if "request" in about and not store.read("entries", item.key):
            job = Job(codec.convert(Request, about["request"]), store.folder)
            name = job.request.filename
            is_complete.setdefault(name, False)
            with contextlib.suppress(Error):
                result = pipeline.run_one(job, settings, None, None, True, may_compile=False, takes_partial=True)
                if result.key == item.key:
                    Parts(job, settings, result).whole()
                is_complete[name] = True
    return (name for name, is_done in is_complete.items() if not is_done)
