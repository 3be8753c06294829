"""Hashing a section of preprocessed text for the result key, and keeping the sections that many builds share."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable

from jitcache.core.fork import cached_property
from jitcache.core.lru import LruCache
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.text import decode, encode
from jitcache.toolchain.nvcc.line_markers import NO_OPEN_FILES, Folders, Section, Segment

_SPACES = bytes.maketrans(b"\t\n\v\f", b"    ")


def tokens_only(text: bytes) -> bytes:
    """The code with its spacing normalised, so that editing a comment or whitespace does not change it."""
    parts = list(map(encode, lexer.split_verbatim(decode(text))))
    out = []
    for index in range(0, len(parts), 2):
        code = b"\0" + parts[index].translate(_SPACES) + b"\0"
        while b"  " in code:
            code = code.replace(b"  ", b" ")
        for mark in (b"(", b")", b"{", b"}", b";", b","):
            code = code.replace(b" " + mark, mark).replace(mark + b" ", mark)
        out += [code, *parts[index + 1 : index + 2]]
    return b"".join(out).removeprefix(b"\0").removesuffix(b"\0").strip()


def digest_of(segments: Iterable[Segment]) -> bytes:
    """The hash of the code, without line markers and with the user's code as `tokens_only` gives it."""
    md5 = hashlib.md5(usedforsecurity=False)
    for segment in segments:
        if segment.has_tokens:
            code = segment.code if segment.system else tokens_only(segment.code)
            md5.update(b"%d %d " % (segment.system, len(code)))
            md5.update(code)
    return md5.digest()


class HashedSection(Section):
    """A section with its hash, which is computed once for all the builds that share the section."""

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.segments)


# Nearly all of the text comes from headers, and is the same from one build to the next, so parsed sections are kept.
_recent: LruCache[Hashable, HashedSection] = LruCache(6)
_MIN_CACHED_BYTES, _MAX_CACHED_BYTES = 1 << 16, 32 << 20


def cached_section(data: bytes, folders: Folders) -> HashedSection:
    """The section for text that starts outside any file."""
    if not _MIN_CACHED_BYTES < len(data) < _MAX_CACHED_BYTES:
        return HashedSection(data, NO_OPEN_FILES, folders)
    key = (folders, data)
    return _recent.get(key) or _recent.put(key, HashedSection(data, NO_OPEN_FILES, folders))
