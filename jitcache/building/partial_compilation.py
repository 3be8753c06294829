"""Handles the misses of a `SourceModule`, for which a large source is checked first and compiled in parts later.

The later stages are imported where they are used, so that the preprocessor need not wait for that.
"""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from jitcache.building import part_store, usage
from jitcache.building.compilation import Compilation
from jitcache.building.lookup import Hit, Miss, make_hit
from jitcache.building.part_store import Part
from jitcache.building.usage import Instance, Recorder, Usage
from jitcache.cache.manifest.variant import Variant
from jitcache.cache.storage import entry, format
from jitcache.core import log, scratch
from jitcache.core.binary import BuildResult
from jitcache.core.deadline import Deadline
from jitcache.core.dependencies import RootedPath
from jitcache.core.request import Request
from jitcache.core.threads import Task, cores
from jitcache.errors import CompileError, CompileTimeoutError, Error, UsageError
from jitcache.toolchain.backend import Backend, BuildContext
from jitcache.toolchain.cxx.text import readable
from jitcache.toolchain.nvcc.backend import NvccBackend

if TYPE_CHECKING:
    from jitcache.toolchain.nvcc.unit import Unit

#: With less preprocessed text, an instance takes too little time to be worth building ahead.
_LEAST_BYTES_FOR_INSTANCES = 2 << 20


class _PartMaker(Compilation[Request]):
    def _part(self, unit: Unit, expression: str | None, may_compile: bool = True) -> Part | None:
        """Fetch or compile the part for `parts.sliced`. None if there can be none, or if it may not be compiled."""
        from jitcache.toolchain.nvcc import parts
        from jitcache.toolchain.signatures.registered import name_in

        with tempfile.TemporaryDirectory(dir=unit.command.context.folder, ignore_cleanup_errors=True) as folder:
            sliced = parts.sliced(unit.in_context(unit.command.context._replace(folder=folder)), expression)
            if sliced is None:
                return None
            key = format.make_key([b"part 1", *self._backend.key(sliced).fields])
            if (found := part_store.fetch(self._tiers, key)) or not may_compile:
                return found
            (name,), local = sliced.command.request.name_expressions, self._tiers.local
            self._miss.raise_if_hit_required(self._miss.reason())
            with local.compile_lock(key, unit.command.context.deadline) if local else contextlib.nullcontext():
                if found := part_store.fetch(self._tiers, key):
                    return found
                log.info("%s: compiling %s alone", self._query.name, name_in(name))
                part = Part(key, parts.compile_part(sliced), is_new=True)
                if self._backend.matches_key(sliced, None):
                    part_store.store(self._tiers, part)
                return part


class PartialCompilation(_PartMaker):
    """Gives a large source's outline, or the part for its name expression. Any other source is compiled whole."""

    _request: Request

    def __init__(
        self, miss: Miss, backend: Backend[Request, Any, Any], build_instance: Callable[[Instance, Deadline], object]
    ) -> None:
        super().__init__(miss, backend)
        self._build_instance = build_instance

    def _fetch_or_compile(self, preprocessed: object, started: int) -> Hit:
        hit = super()._fetch_or_compile(preprocessed, started)
        if hit.result.is_partial:
            part_store.units.put(hit.result.key, preprocessed)
        return hit

    def _compile(self, preprocessed: Any, key: str, reason: str) -> tuple[BuildResult, object]:
        from jitcache.toolchain.nvcc import outline

        unit: Unit = preprocessed
        self._request, identity = unit.command.request, outline.identity(unit)
        if not (identity and outline.can_split(unit)):
            return super()._compile(unit, key, reason)
        self._miss.raise_if_hit_required(reason)
        if self._request.name_expressions:
            if (part := self._part(unit, None)) is None or part.binary is None:
                return super()._compile(unit, key, reason)
            return BuildResult(part.binary, key, "compiled", reason, is_partial=True), None
        earlier = usage.load(self._tiers, identity) or Usage()
        with self._compiling_ahead(unit, earlier):
            return self._check_or_compile(unit, key, reason, identity, earlier)

    def _check_or_compile(
        self, unit: Unit, key: str, reason: str, identity: str, earlier: Usage
    ) -> tuple[BuildResult, object]:
        from jitcache.toolchain.nvcc import outline

        if not earlier.favours_parts:
            with contextlib.suppress(outline.ManyKernels):
                return self._compile_whole(unit, key, reason, identity, earlier, watches=not earlier.kernels)
        log.info("%s: checking, because %s", self._query.name, reason)
        binary = outline.check(unit)
        if binary is None or len(binary.kernels) < usage.LEAST_KERNELS:
            return self._compile_whole(unit, key, reason, identity, earlier, watches=False)
        expressions = {symbol: expression for expression, symbol in binary.names.items()}
        part_store.recorders.put(key, Recorder(self._tiers, identity, expressions, earlier))
        return BuildResult(binary, key, "compiled", reason, is_partial=True), None

    def _compile_whole(
        self, unit: Unit, key: str, reason: str, identity: str, earlier: Usage, *, watches: bool
    ) -> tuple[BuildResult, object]:
        """Compile, and record whether the source is large. If it `watches`, it may raise `ManyKernels`."""
        from jitcache.toolchain.nvcc import outline
        from jitcache.toolchain.signatures.registered import registered_kernels

        if watches:
            deadline = outline.UntilManyKernels(unit, usage.MANY_KERNELS)
            unit = unit.in_context(unit.command.context._replace(deadline=deadline))
        output: Any
        result, output = super()._compile(unit, key, reason)
        size = sum(len(segment.code) for segment in unit.passes[0].text.segments)
        if usage.is_large(result.binary):
            expressions = registered_kernels(readable(output.passes[0].lowered_stubs))
            earlier = earlier._replace(size=len(result.binary.image))
            part_store.recorders.put(key, Recorder(self._tiers, identity, expressions, earlier))
        elif result.binary.kernels.templates and size >= _LEAST_BYTES_FOR_INSTANCES:
            part_store.recorders.put(key, Recorder(self._tiers, identity, {}, Usage()))
        elif earlier != Usage():
            usage.store(self._tiers, identity, Usage())
        return result, output

    @contextlib.contextmanager
    def _compiling_ahead(self, unit: Unit, earlier: Usage) -> Iterator[None]:
        """Compile on the other cores what the program asked for last time, and wait for it unless the block raises."""
        context, cancel = unit.command.context, threading.Event()
        deadline = context.deadline.until(cancel)
        ahead = unit.in_context(context._replace(deadline=deadline))
        works: list[Callable[[], object]] = [
            partial(self._build_instance, each, deadline) for each in earlier.instances
        ]
        if earlier.favours_parts and not earlier.is_broad:
            works += (partial(self._part, ahead, expression) for expression in earlier.asked)

        def do_each(queue: Iterator[Callable[[], object]]) -> None:
            for work in queue:
                with contextlib.suppress(Error, OSError):  # The program meets the error if it asks for the kernel.
                    work()

        # A part takes two processes.
        tasks = list(map(Task, [partial(do_each, iter(works))] * min(len(works), cores() // 2)))
        try:
            yield
            for task in tasks:
                task.wait()
        finally:
            cancel.set()
            for task in tasks:
                task.wait()

    def _store_entry(self, result: BuildResult, variant: Variant | None) -> None:
        if not result.is_partial:
            super()._store_entry(result, variant)
            return
        # `jitcache export` compiles the whole binary from this request.
        content = entry.encode(result.binary, {"request": self._request._asdict(), "cwd": scratch.working_directory()})
        self._tiers.put_if_room("parts", result.key, content)


class LaterCompilation(_PartMaker):
    """Generates code for the source that gave a partial `result`. `unit` is its preprocessed text, if that was kept."""

    def __init__(self, miss: Miss, request: Request, result: BuildResult, unit: Unit | None) -> None:
        super().__init__(miss, NvccBackend())
        self._request, self._result, self.unit = request, result, unit

    def _preprocessed(self, context: BuildContext) -> Unit:
        """The module's unit. If it was not kept, the files must still give the same text."""
        for uses_long_long in (False, True) if self.unit is None else ():
            try:
                unit = self._backend.preprocess(self._request, context._replace(uses_long_long=uses_long_long))
            except CompileError as error:
                if isinstance(error, CompileTimeoutError):
                    raise
                break
            if format.make_key(self._backend.key(unit).fields) == self._result.key:
                self.unit = unit
                break
        if self.unit is None:
            raise UsageError(
                f"{self._query.name} needs more of its code compiled, but a header or the compiler has changed or "
                "gone since its module was made. Build the module again."
            )
        return self.unit.in_context(context)._replace(is_kept=True)

    def part(self, expression: str, symbol: str, may_compile: bool) -> Part | None:
        """The part for one of the outline's kernels. None if it should come from the whole binary."""
        from jitcache.toolchain.binary.demangle import demangle

        with self._compiling() as (context, _):
            part = self._part(self._preprocessed(context), expression, may_compile) if expression else None
        is_other = part and part.binary and demangle(part.binary.names[expression]) != demangle(symbol)
        return None if is_other else part

    def whole(self) -> BuildResult:
        """Fetch the whole binary, or compile and store it. The manifest has its key already."""
        if self.unit is None and (stored := self._tiers.fetch(self._result.key, self._deadline)):
            return stored
        with self._compiling() as (context, _), contextlib.ExitStack() as stack:
            unit = self._preprocessed(context)
            key = format.make_key(self._backend.key(unit).fields)
            if (result := self._fetch_or_lock(key, stack)) is None:
                result, output = self._compile(unit, key, self._miss.reason())
                if self._backend.matches_key(unit, output):
                    files = [RootedPath(root or None, path) for root, path in self._result.user_files]
                    self._store_with_files(result, files)
            return make_hit(result, unit.log).result._replace(user_files=self._result.user_files)
