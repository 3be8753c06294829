"""Preparing for later builds while a compile runs: indexing its headers, and saving its prelude.

A process does each of the two for one build at a time. They are mostly Python, so more at once would only slow a batch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from jitcache.core import fork, log
from jitcache.core.deadline import POLL, Deadline
from jitcache.core.lru import LruCache
from jitcache.core.threads import Task
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.dependencies import find_dependencies
from jitcache.toolchain.nvcc.prelude import record, resuming
from jitcache.toolchain.nvcc.preprocess import Pass, Unit
from jitcache.toolchain.process import ProcessResult

T = TypeVar("T")

#: The build that is doing each kind of work.
_busy: dict[str, object] = {}
fork.after_fork(_busy.clear)


class _Attempt(NamedTuple):
    """A build that preprocessed its headers."""

    #: All that decided its prelude.
    inputs: Hashable
    #: Its temporary folder, which tells it from other builds.
    folder: str
    failed: bool = False


#: The latest such build for each list of headers.
_attempts: LruCache[Hashable, _Attempt] = LruCache(16)


def compile_and_prepare(unit: Unit, each: Pass, arguments: Sequence[str]) -> ProcessResult:
    """Run nvcc on a pass. If that is interrupted, the preparation is abandoned."""
    context, cancel = unit.command.context, threading.Event()
    with contextlib.ExitStack() as stack:

        def start(kind: str, work: Callable[[], T]) -> Task[T] | None:
            if _busy.setdefault(kind, unit) is not unit:
                return None
            stack.callback(_busy.pop, kind, None)
            return Task(work, daemon=True, needed=False)

        child = stack.enter_context(unit.runner.started(arguments))
        fields, headers = _prelude_to_save(unit), trimmed.unindexed_headers(unit, each)
        saving = start("saving", lambda: _save_prelude(unit, fields, Deadline(None, cancel))) if fields else None
        if saving:  # It uses the build's folder, so it must end first.
            stack.callback(saving.wait)
            stack.callback(cancel.set)
        indexing = start("indexing", lambda: trimmed.make_indexes(headers)) if headers else None
        result = child.wait(context.deadline)
        if (indexes := _result(indexing, context.deadline)) and context.records and not result.status:
            trimmed.store_indexes(indexes, context.records)
        _result(saving, context.deadline)
        return result


def _result(task: Task[T] | None, deadline: Deadline) -> T | None:
    """The result of a task, or None if it fails or the build's time runs out. The binary is made by now."""
    if task is None:
        return None
    try:
        while not task.wait(POLL):
            deadline.check()
        return task.result()
    except Exception as problem:
        log.info("later builds will not be sped up: %r", problem)
        return None


def _prelude_to_save(unit: Unit) -> list[bytes]:
    """The fields under which the unit's prelude should be saved, or an empty list."""
    command, text = unit.command, unit.passes[0].text
    # A script, which has no fingerprint, might pass other flags next time.
    if unit.prelude or not unit.host.is_gcc or unit.tools.fingerprint is None or resuming.has_warnings(unit.log):
        return []
    if unit.dry_run.forced_includes() != ["cuda_runtime.h"] or (fields := resuming.key_fields(command)) is None:
        return []
    inputs = (*fields, *record.macro_values(command.request), text.digest_of_includes())
    last = _attempts.get(text.events)
    if last and last.inputs == inputs and (last.failed or last.folder == command.context.folder):
        return []
    _attempts.put(text.events, _Attempt(inputs, command.context.folder))
    # A prelude that changes with each build, as while a header is being edited, is not saved until it comes again.
    return fields if last is None or last.inputs == inputs else []


def _save_prelude(unit: Unit, fields: list[bytes], deadline: Deadline) -> None:
    with fork.no_fork():  # Most misses find their prelude, and are spared this import.
        from jitcache.toolchain.nvcc.prelude.saving import CannotSave, Saving

    command = unit.command
    runner = unit.runner._replace(command=command._replace(context=command.context._replace(deadline=deadline)))
    try:
        saving = Saving(runner)
        if dependencies := find_dependencies(unit):
            return saving.store(fields, unit.host.folders(command.context.folder), dependencies)
        raise CannotSave("the files that it reads are not known")
    except CannotSave as reason:
        log.info("each build of %s must preprocess its headers: %s", command.request.filename, reason)
        if attempt := _attempts.get(events := unit.passes[0].text.events):
            _attempts.put(events, attempt._replace(failed=True))
