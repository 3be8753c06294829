"""Trimming the headers that are not standard: the user's own, and those of libraries such as CUTLASS.

What such a header means can depend on the code around it. So it is trimmed only where it has compiled whole: with the
same flags, after the same text, and before the same declarations of the names that it mentions. A record of that is
kept among the indexes:

    record = JSON: {"digests": [text], "trimmed": number, "later": text, "roots": [name], "is_refused": bool}
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitcache.core import codec, log
from jitcache.core.fork import cached_property
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.line_markers import Segment
from jitcache.toolchain.nvcc.unit import Pass, Unit
from jitcache.toolchain.trimming import index, reach
from jitcache.toolchain.trimming.reach import IndexedText

#: An `auto` parameter makes a template too.
_TEMPLATE = re.compile(r"\btemplate\b|[(,] ?(?:const )?auto\b")


class _Record(NamedTuple):
    #: The digest of each segment up to the last include, in the latest build.
    digests: Sequence[str] = ()
    #: How many of those segments may be trimmed. The next one is being edited.
    trimmed: int = 0
    #: `_later_declarations` for that many.
    later: str = ""
    #: The names of code that must stay although nothing uses it, since it may instantiate a kernel or a variable.
    roots: Sequence[str] = ()
    #: Whether these headers cause warnings, or did not compile when they were trimmed.
    is_refused: bool = False


def _later_declarations(headers: Sequence[Segment], later: Iterable[Segment]) -> str | None:
    """A digest of the declarations after some headers that those can reach, such as a type that they left incomplete.

    It is None if a template is among them, since unused code in the headers may be all that instantiates it.
    """
    from jitcache.toolchain.trimming.indexing import interfaces
    from jitcache.toolchain.trimming.split import SplitError

    def is_mentioned(name: str) -> bool:
        word = re.escape(name.encode("latin-1"))
        pattern = re.compile(rb"%s\b(?<!\w%s)" % (word, word))
        return any(pattern.search(each.code) for each in headers)

    try:
        found = [pair for each in later if not each.system and each.has_tokens for pair in interfaces(each.marked)]
    except SplitError:
        return None
    by_name: dict[str | None, list[int]] = {None: []}
    for position, (own, _) in enumerate(found):
        for name in (None,) if own is None else own:
            by_name.setdefault(name, []).append(position)
    names = set(filter(None, by_name))
    if len(names) > 100:  # One pass over the headers is then quicker than a search for each name.
        names &= set().union(*(reach.names_in(each.code) for each in headers))
    else:
        names = set(filter(is_mentioned, names))
    left, reached = [None, *names], set[int]()
    while left:
        reached.update(new := by_name.pop(left.pop(), []))
        left += (name for position in new for name in lexer.identifiers(found[position][1]))
    text = "\n".join(found[position][1] for position in sorted(reached))
    return None if _TEMPLATE.search(text) else hashlib.md5(encode(text), usedforsecurity=False).hexdigest()


class OwnHeaders:
    """The headers of one pass that are not standard."""

    def __init__(self, unit: Unit, each: Pass, linkage: Linkage) -> None:
        self._unit, self._pass, self._linkage = unit, each, linkage
        #: The segments that could be trimmed.
        self.segments: list[Segment] = []
        included = () if unit.is_kept or linkage == "C++" else each.text.included
        large = [one for one in included if len(one.marked) >= trimmed.MIN_BYTES and not self._is_standard(one)]
        if large and trimmed.can_trim(unit, each):
            between = {one.marked for one in each.text.user_segments(each.outline)}
            self.segments = [one for one in large if one.system or one.marked in between]

    def _is_standard(self, segment: Segment) -> bool:
        return segment.system and self._unit.host.is_standard_header(segment.path)

    @cached_property
    def _key(self) -> list[bytes]:
        unit, each = self._unit, self._pass
        fields = (index.VERSION, unit.tools.version, each.arch_flags, unit.command.flags.keyed, self._linkage)
        return [b"own headers", encode(repr((*fields, each.text.events)))]

    @cached_property
    def _stored(self) -> _Record:
        store = self._unit.command.context.header_store
        return codec.load_or_none(_Record, store.fetch_index(self._key) if store else None) or _Record()

    @cached_property
    def _digests(self) -> list[str]:
        return [trimmed.digest_of(self._unit, each.marked) for each in self._pass.text.included]

    @cached_property
    def _unchanged(self) -> int:
        """The number of leading segments that are as they were in the latest build."""
        pairs = enumerate(zip(self._digests, self._stored.digests, strict=False))
        return next((at for at, (now, then) in pairs if now != then), len(self._digests))

    def _first(self, count: int) -> tuple[dict[bytes, IndexedText], str | None]:
        """The indexes among the first `count` segments, and `_later_declarations` for those."""
        segments = self._pass.text.segments
        own = {each.marked for each in self.segments} - {each.marked for each in segments[count:]}
        headers = [each for each in segments[:count] if each.marked in own]
        indexes = trimmed.indexes_of(self._unit, headers).items()
        texts = {marked: text for marked, text in indexes if text and text.index.ends}
        # Code that is trimmed away may reach a later declaration through a header that is not trimmed.
        earlier = [each for each in segments[:count] if not self._is_standard(each)]
        return texts, _later_declarations(earlier, segments[count:]) if texts else None

    @cached_property
    def trimmable(self) -> dict[bytes, IndexedText]:
        """The index of each segment that may be trimmed now, by its marked text."""
        if not self.segments or self._stored.is_refused or not 0 < self._stored.trimmed <= self._unchanged:
            return {}
        texts, later = self._first(self._stored.trimmed)
        return texts if later == self._stored.later else {}

    @property
    def roots(self) -> Sequence[str]:
        """The names to keep in the `trimmable` segments, whatever the code mentions."""
        return self._stored.roots if self.trimmable else ()

    def _leading_to(self, templates: set[str]) -> set[str] | None:
        """The names of the headers' code that may instantiate one of these templates, or None in doubt."""
        segments = [each for each in self._pass.text.included if each.has_tokens and not self._is_standard(each)]
        if not any(encode(name) in each.code for name in templates for each in segments):
            return set()
        texts = [trimmed.indexed_now(self._unit, each) for each in segments]
        return reach.leading_to(texts, templates) if all(text.index.ends for text in texts) else None

    def remember(self, templates: Iterable[str], is_refused: bool) -> None:
        """Record that the pass has compiled, with instances of these kernel and variable `templates`."""
        store, stored, count = self._unit.command.context.header_store, self._stored, self._unchanged
        if store is None or not self.segments:
            return
        is_same = list(stored.digests) == self._digests
        if is_refused:
            log.info("the headers of %s are not trimmed, because of a message", self._unit.command.request.filename)
            record = _Record(self._digests, is_refused=True)
        elif is_same and (stored.is_refused or (self.trimmable and count == stored.trimmed)):
            return
        else:
            later = self._first(count)[1]
            roots = None if later is None else self._leading_to(set(templates))
            record = _Record(self._digests, 0 if roots is None else count, later or "", sorted(roots or ()))
        store.store_index(self._key, codec.dump(record._asdict()))
