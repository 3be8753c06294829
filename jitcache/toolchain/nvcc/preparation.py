"""Preparing for later builds while a compile runs: indexing its headers, and saving its prelude.

A process does each of the two for one build at a time. They are mostly Python, so more at once would only slow a batch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from jitcache.core import fork, log
from jitcache.core.deadline import POLL, Deadline
from jitcache.core.lru import LruCache
from jitcache.core.threads import Task
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.dependencies import find_dependencies
from jitcache.toolchain.nvcc.prelude import record, resuming
from jitcache.toolchain.nvcc.preprocess import Unit

T = TypeVar("T")

#: The build that is doing each kind of work.
_busy: dict[str, object] = {}
fork.after_fork(_busy.clear)
# By the headers that a build read: all that decided its prelude, and whether that prelude could not be saved.
_last_preludes: LruCache[Hashable, tuple[Hashable, bool]] = LruCache(16)


@contextlib.contextmanager
def preparing(unit: Unit) -> Iterator[None]:
    """Prepare while the body compiles `unit`. If the body raises, the preparation is abandoned."""
    context = unit.command.context
    with contextlib.ExitStack() as stack:

        def start(kind: str, work: Callable[[], T]) -> Task[T] | None:
            if _busy.setdefault(kind, unit) is not unit:
                return None
            stack.callback(_busy.pop, kind, None)
            return Task(work, daemon=True, needed=False)

        cancel, fields, headers = threading.Event(), _prelude_to_save(unit), trimmed.unindexed_headers(unit)
        saving = start("saving", lambda: _save_prelude(unit, fields, Deadline(None, cancel))) if fields else None
        if saving:  # It uses the build's folder, so it must end first.
            stack.callback(saving.wait)
            stack.callback(cancel.set)
        indexing = start("indexing", lambda: trimmed.make_indexes(headers)) if headers else None
        yield
        if context.records and (indexes := _result(indexing, context.deadline)):
            trimmed.store_indexes(indexes, context.records)
        _result(saving, context.deadline)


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


def _prelude_state(unit: Unit, fields: list[bytes]) -> tuple[Hashable, Hashable]:
    """The key of a build in `_last_preludes`, and what decided its prelude."""
    text = unit.passes[0].text
    return text.events, (*fields, *record.macro_values(unit.command.request), text.digest_of_includes())


def _prelude_to_save(unit: Unit) -> list[bytes]:
    """The fields under which the unit's prelude should be saved, or an empty list."""
    is_plain = unit.host.is_gcc and unit.dry_run.forced_includes() == ["cuda_runtime.h"] and unit.is_resumable
    fields = resuming.key_fields(unit.command) if is_plain else None
    if fields is None or unit.dry_run.fingerprint() is None:  # A script might pass other flags next time.
        return []
    # A prelude that changes with each build, as while a header is being edited, is not saved until it comes again.
    key, state = _prelude_state(unit, fields)
    last = _last_preludes.get(key)
    if last is None or last[0] != state:
        _last_preludes.put(key, (state, False))
    return fields if last is None or last == (state, False) else []


def _save_prelude(unit: Unit, fields: list[bytes], deadline: Deadline) -> None:
    with fork.no_fork():  # Most misses find their prelude, and are spared this import.
        from jitcache.toolchain.nvcc.prelude.saving import CannotSave, Saving

    command = unit.command
    runner = unit.runner._replace(command=command._replace(context=command.context._replace(deadline=deadline)))
    try:
        saving = Saving(runner)
        if dependencies := find_dependencies(unit):
            return saving.store(fields, dependencies)
        raise CannotSave("the files that it reads are not known")
    except CannotSave as reason:
        log.info("each build of %s must preprocess its headers: %s", command.request.filename, reason)
        key, state = _prelude_state(unit, fields)
        _last_preludes.put(key, (state, True))
