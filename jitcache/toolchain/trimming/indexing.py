"""Making the index of a preprocessed header."""

from __future__ import annotations

import bisect
import re
from collections.abc import Collection, Iterator

from jitcache.core import log
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.trimming.index import NOT_SPLIT, Index
from jitcache.toolchain.trimming.names import Header
from jitcache.toolchain.trimming.split import SplitError, is_function, split

_LASTING_PRAGMA = re.compile(r"#pragma (?:GCC (?:diagnostic|visibility)|nv_diag|diag_|pack\b)")
#: These apply to the next declaration or statement, and are dropped with it.
_ATTACHED_PRAGMA = re.compile(r"#pragma (?:nv_exec_check_disable|hd_warning_disable|unroll|nounroll|GCC unroll)\b")
_MARKER = re.compile(r'# \d+ "')
#: These attributes make the compiler emit an entity that nothing uses.
_RETAINED = re.compile(r"__attribute__ ?\(\([^()]*\b_*(?:used|nv_used|retain)_*\b")
#: The body of such a function can decide a type or a constant.
_EVALUATED = re.compile(r"\b(?:auto|constexpr|consteval)\b")


def _mask(text: str) -> tuple[str, list[tuple[int, str]]]:
    """The text with spaces for its literals' contents and its directives, and each pragma with its offset."""
    pieces, pragmas, at = lexer.split_verbatim(text), [], 0
    for position in range(1, len(pieces), 2):
        at += len(pieces[position - 1])
        piece = pieces[position]
        if piece[0] != "#":
            if "\n#" in piece:
                raise SplitError("a raw string holds what looks like a directive")
            pieces[position] = piece if piece in ('"C"', '"C++"') else '""'.ljust(len(piece))
        else:
            if not _MARKER.match(piece):
                pragmas.append((at, piece.rstrip("\n")))
            pieces[position] = " " * len(piece)
        at += len(piece)
    unquoted = " ".join(pieces[::2])
    if any(mark in unquoted for mark in ('"', "'", "\\", "//", "/*", "<%", "%>")):
        raise SplitError("the text has a comment, a digraph or a stray character")
    return "".join(pieces), pragmas


def make_index(marked: bytes) -> Index:
    """Index preprocessed text that starts with a line marker. The result is `NOT_SPLIT` if any of it is in doubt."""
    try:
        code, pragmas = _mask(marked.decode("latin-1"))
        chunks = split(code)
    except SplitError as reason:
        log.info("a header cannot be trimmed: %s", reason)
        return NOT_SPLIT
    ends = [*(chunk.end for chunk in chunks), len(code)]  # The last chunk holds what follows the last declaration.
    always = {len(chunks), *(bisect.bisect(ends, match.start()) for match in _RETAINED.finditer(code))}
    lasting = []
    for at, pragma in pragmas:
        if _LASTING_PRAGMA.match(pragma):
            lasting.append((bisect.bisect(ends, at), pragma))
        elif not _ATTACHED_PRAGMA.match(pragma):
            always.add(bisect.bisect(ends, at))
    header, start = Header(code, chunks), 0
    scopes = [position for position, chunk in enumerate(chunks) if chunk.skeleton is None]
    by_name: dict[str, list[int]] = {}
    emitted = []
    for position, chunk in enumerate(chunks):
        if header.is_emitted(chunk, start):
            emitted.append(position)
        names, start = header.names(chunk, start), chunk.end
        if names is None:
            always.add(position)
        for name in names or ():
            by_name.setdefault(name, []).append(position)
    return Index(ends=ends, always=sorted(always), emitted=emitted, scopes=scopes, names=by_name, pragmas=lasting)


def interfaces(marked: bytes) -> Iterator[tuple[Collection[str] | None, str]]:
    """The names of each declaration, and its text without a function's body. Raises `SplitError`."""
    code = _mask(text := marked.decode("latin-1"))[0]
    chunks = split(code)
    header, start = Header(code, chunks), 0
    for chunk in chunks:
        has_body = is_function(chunk.skeleton or "") and not _EVALUATED.search(chunk.head)
        whole = "" if has_body else " ".join(re.sub(r'\n# \d+ ".*', "", text[start : chunk.end]).split())
        yield header.names(chunk, start), whole or chunk.head
        start = chunk.end
