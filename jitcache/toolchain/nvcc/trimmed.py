"""Trimming the headers of a build, and preparing that for later builds: indexing headers, and saving the prelude.

A process does each kind of preparation for one build at a time, while its compile runs. That work is mostly Python, so
more at once would only slow a batch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from jitcache.core import codec, fork, log, turns
from jitcache.core.deadline import POLL, Deadline
from jitcache.core.lru import LruCache
from jitcache.core.threads import Task
from jitcache.toolchain import diagnostics
from jitcache.toolchain.backend import HeaderStore
from jitcache.toolchain.nvcc.dependencies import find_dependencies
from jitcache.toolchain.nvcc.line_markers import Segment, is_system
from jitcache.toolchain.nvcc.prelude import resuming, stored
from jitcache.toolchain.nvcc.unit import Pass, Unit
from jitcache.toolchain.process import ProcessResult
from jitcache.toolchain.trimming import index, reach
from jitcache.toolchain.trimming.reach import IndexedText

T = TypeVar("T")
#: An index that has just been made, and its encoded form.
_NewIndex = tuple[index.Index, bytes]


class StoredBase(NamedTuple):
    """A `reach.Base` as it is stored, in a JSON array. Its key holds `index.VERSION`, through the texts' digests."""

    #: The chunks of each text, in the order of those digests.
    chunks: list[list[int]]
    names: list[str]


#: A smaller header is not worth an index.
MIN_BYTES = 4096
_MIN_BYTES_FOR_BASE = 3 << 20

# These are keyed by a segment's marked text. That is usually the same object from build to build, with its hash stored.
_indexed: LruCache[bytes, IndexedText] = LruCache(256, max_bytes=32 << 20)
#: The indexes of headers that have not yet compiled without trimming.
_not_yet_stored: LruCache[bytes, _NewIndex] = LruCache(32, max_bytes=32 << 20)
_made_now: LruCache[bytes, IndexedText] = LruCache(256, max_bytes=32 << 20)
_names: LruCache[bytes, set[str]] = LruCache(256, max_bytes=32 << 20)

#: The build that is doing each kind of work.
_busy: dict[str, object] = {}
fork.after_fork(_busy.clear)
#: The lists of headers that builds have read, each with its flags.
_seen_headers: LruCache[Hashable, bool] = LruCache(16)
#: For each prelude that builds have read: the folder of the latest of them, or `_CANNOT_SAVE`.
_seen_preludes: LruCache[Hashable, str] = LruCache(256)
_CANNOT_SAVE = ""


def _fields(marked: bytes) -> list[bytes]:
    return [b"%d" % index.VERSION, marked]


def _find(marked: bytes, store: HeaderStore) -> IndexedText | None:
    if text := _indexed.get(marked):
        return text
    content = store.fetch_index(_fields(marked))
    found = index.decode(content) if content else None
    return None if found is None else _indexed.put(marked, IndexedText(marked, found), len(marked))


def digest_of(unit: Unit, marked: bytes) -> str:
    """A digest of a segment's marked text."""
    store = unit.command.context.header_store
    return store.digest_of_index(_fields(marked)) if store else ""


def _base(unit: Unit, texts: Mapping[bytes, IndexedText]) -> reach.Base:
    """What any code reaches in those of the texts that have stored indexes. It is stored too, if they are large."""
    store = unit.command.context.header_store
    texts = {marked: text for marked, text in texts.items() if _indexed.get(marked)}
    if store is None or sum(map(len, texts)) < _MIN_BYTES_FOR_BASE:
        return reach.Base()
    ordered = sorted(texts, key=partial(digest_of, unit))
    fields = [b"base", *(digest_of(unit, marked).encode() for marked in ordered)]
    stored = codec.load_or_none(StoredBase, store.fetch_index(fields))
    if stored and len(stored.chunks) == len(ordered):
        return reach.Base(dict(zip(map(texts.__getitem__, ordered), stored.chunks, strict=True)), stored.names)
    base = reach.base_of(list(texts.values()))
    store.store_index(fields, codec.dump([[sorted(base.chunks[texts[each]]) for each in ordered], sorted(base.names)]))
    return base


def can_trim(unit: Unit, each: Pass) -> bool:
    """Whether anything may be left out of a pass."""
    if unit.command.context.header_store is None or not unit.host.is_gcc or unit.dry_run.is_debug:
        return False
    return not each.text.includes_inside(each.outline)


def indexes_of(unit: Unit, segments: Iterable[Segment]) -> dict[bytes, IndexedText | None]:
    """The marked text of each of these segments that is worth trimming, with its index if it has one yet."""
    store = unit.command.context.header_store
    return {each.marked: _find(each.marked, store) for each in segments if store and len(each.marked) >= MIN_BYTES}


def indexed_now(unit: Unit, segment: Segment) -> IndexedText:
    """A segment with its stored index, or else with one that is made now and kept only in memory."""
    from jitcache.toolchain.trimming.indexing import make_index

    marked = segment.marked
    found = indexes_of(unit, [segment]).get(marked) or _made_now.get(marked)
    return found or _made_now.put(marked, IndexedText(marked, make_index(marked)), len(marked))


def _headers(unit: Unit, each: Pass) -> dict[bytes, IndexedText | None]:
    """`indexes_of` the standard headers, which mean the same wherever they are included."""
    segments = each.text.segments if can_trim(unit, each) else ()
    return indexes_of(unit, (one for one in segments if one.system and unit.host.is_standard_header(one.path)))


def _names_in(marked: bytes) -> set[str]:
    if len(marked) < MIN_BYTES:
        return reach.names_in(marked)
    return _names.get(marked) or _names.put(marked, reach.names_in(marked), len(marked))


def trimmed_headers(unit: Unit, each: Pass) -> dict[bytes, bytes]:
    """What `Preprocessed.render` should put in place of each header that has an index. It is empty to trim nothing."""
    return trimmed_together([(unit, each)])


def trimmed_together(
    passes: Sequence[tuple[Unit, Pass]],
    also: Iterable[str] = (),
    others: Mapping[bytes, IndexedText] = {},
    sliced: Collection[IndexedText] = (),
) -> dict[bytes, bytes]:
    """Like `trimmed_headers`. Each pass keeps what the names that any of them reaches, or those in `also`, lead to.

    `others` are further segments to trim, and `sliced` is as for `reach.trim`.
    """
    texts = {marked: text for unit, each in passes for marked, text in _headers(unit, each).items() if text}
    texts = {**(texts if all(text.index.ends for text in texts.values()) else {}), **others}
    if not texts:
        return {}
    whole = (segment.marked for _, each in passes for segment in each.text.segments if segment.marked not in texts)
    names, keeps_columns = set(also).union(*map(_names_in, whole)), any(unit.uses_positions for unit, _ in passes)
    base = partial(_base, passes[0][0], texts)
    kept = reach.trim(list(texts.values()), names, keeps_columns=keeps_columns, sliced=sliced, base=base)
    log.debug("trimmed the headers from %d to %d bytes", sum(map(len, texts)), sum(map(len, kept)))
    return dict(zip(texts, kept, strict=True))


def warns_about_own_header(unit: Unit, result: ProcessResult) -> bool:
    """Whether the compiler said something about a file other than the source and the standard headers."""
    files = {diagnostic.file for diagnostic in diagnostics.parse_log(result.stderr + result.stdout)}
    folders = unit.host.folders(unit.command.context.folder)
    files -= {unit.command.names.source, unit.command.request.filename}
    return any(not (is_system(file, folders) and unit.host.is_standard_header(file)) for file in files)


def must_repeat_whole(unit: Unit, result: ProcessResult, has_own_headers: bool = False) -> bool:
    """Whether a trimmed compile failed, or warned about a trimmed header. Trimming could be the cause of either."""
    files = (diagnostic.file for diagnostic in diagnostics.parse_log(result.stderr + result.stdout))
    folders = unit.host.folders(unit.command.context.folder)
    warns = any(is_system(file, folders) for file in files) or (
        has_own_headers and warns_about_own_header(unit, result)
    )
    if result.status > 0 or (not result.status and warns):
        log.info("%s: compiling again with whole headers", unit.command.request.filename)
        log.debug("with trimmed headers, the compiler said: %s", result.stderr + result.stdout)
        return True
    return False


def _make_indexes(unit: Unit, headers: Sequence[bytes], deadline: Deadline) -> dict[bytes, _NewIndex]:
    # Most misses find their indexes, and are spared this import.
    from jitcache.toolchain.trimming import child

    context = unit.command.context
    new = [marked for marked in headers if not _not_yet_stored.get(marked)]
    encoded = child.encoded_indexes(new, context.environ, context.folder, deadline)

    def make(marked: bytes) -> _NewIndex:
        deadline.check()
        # A header that could not be split is tried again here, which logs the reason.
        if marked in encoded and (made := index.decode(encoded[marked])) and made.ends:
            return made, encoded[marked]
        from jitcache.toolchain.trimming.indexing import make_index

        made = make_index(marked)
        return made, index.encode(made)

    return {
        marked: _not_yet_stored.get(marked) or _not_yet_stored.put(marked, make(marked), len(marked))
        for marked in headers
    }


def _store_indexes(indexes: dict[bytes, _NewIndex], store: HeaderStore) -> None:
    """Store the indexes of headers that have compiled whole, so that trimming cannot hide an error in them."""
    for marked, (made, content) in indexes.items():
        _not_yet_stored.discard(marked)
        _indexed.put(marked, IndexedText(marked, made), len(marked))
        store.store_index(_fields(marked), content)


def while_preparing(
    unit: Unit, each: Pass, compile: Callable[[], ProcessResult], others: Iterable[Segment] = ()
) -> ProcessResult:
    """Prepare a pass's headers while `compile` compiles it. If that is interrupted, the preparation is abandoned.

    The segments in `others` are indexed too.
    """
    if unit.is_kept:
        return compile()
    context, cancel = unit.command.context, threading.Event()
    deadline = Deadline(None, cancel)
    with contextlib.ExitStack() as stack:

        def start(kind: str, work: Callable[[], T], *, is_urgent: bool = False) -> Task[T] | None:
            if (request := unit.command.request).target == "object":
                kind += " for plain C++" if request.is_plain_cxx else " for the host"
            if _busy.setdefault(kind, unit) is not unit:
                return None
            stack.callback(_busy.pop, kind, None)
            task = Task(turns.handed_over(work) if is_urgent else work, daemon=True, needed=False)
            stack.callback(task.wait)  # It uses the build's folder, so it must end first.
            stack.callback(cancel.set)
            return task

        headers = [marked for marked, text in (_headers(unit, each) | indexes_of(unit, others)).items() if not text]
        indexing = start("indexing", partial(_make_indexes, unit, headers, deadline)) if headers else None
        fields = _prelude_to_save(unit)
        # Saving runs the preprocessor twice, one run after the other, and must start at once to end before nvcc does.
        saving = start("saving", partial(_save_prelude, unit, fields, deadline), is_urgent=True) if fields else None
        result = compile()
        if (indexes := _result(indexing, context.deadline)) and context.header_store and not result.status:
            _store_indexes(indexes, context.header_store)
        _result(saving, context.deadline)
        return result


def _result(task: Task[T] | None, deadline: Deadline) -> T | None:
    """The result of a task, or None if it fails or the build's time runs out. Neither fails the build."""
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
    """The key's fields under which the prelude should be saved, or an empty list if it should not be."""
    command, text = unit.command, unit.passes[0].text
    # A script, which has no fingerprint, might pass other flags next time.
    if unit.prelude or not unit.host.is_gcc or unit.tools.fingerprint is None or resuming.has_warnings(unit.log):
        return []
    start = resuming.source_of_prelude(command) if unit.dry_run.forced_includes() == ["cuda_runtime.h"] else None
    if start is None or not resuming.may_resume_with(command.request.source[len(start) :]):
        return []
    fields, folder = stored.key_fields(command, start), command.context.folder
    headers, prelude = (text.events, *stored.key_fields(command, "")), _prelude_identity(unit, fields)
    reader = _seen_preludes.get(prelude)
    if reader in (folder, _CANNOT_SAVE):
        return []
    # A prelude that changes with each build, as while a header is being edited, is not saved until it comes again.
    is_worth_saving = reader is not None or not _seen_headers.get(headers)
    _seen_headers.put(headers, True)
    _seen_preludes.put(prelude, folder)
    return fields if is_worth_saving else []


def _prelude_identity(unit: Unit, fields: list[bytes]) -> Hashable:
    return *fields, unit.passes[0].text.digest_of_includes()


def _save_prelude(unit: Unit, fields: list[bytes], deadline: Deadline) -> None:
    # Most misses find their prelude, and are spared this import.
    from jitcache.toolchain.nvcc.prelude.macros import CannotSave
    from jitcache.toolchain.nvcc.prelude.saving import save

    command = unit.command
    runner = unit.runner._replace(command=command._replace(context=command.context._replace(deadline=deadline)))
    try:
        save(runner, fields, unit.host.folders(command.context.folder), lambda: find_dependencies(unit))
    except CannotSave as reason:
        log.info("each build of %s must preprocess its headers: %s", command.request.filename, reason)
        _seen_preludes.put(_prelude_identity(unit, fields), _CANNOT_SAVE)
