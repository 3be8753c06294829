"""Parsing the host preprocessor's output, whose line markers show which file each piece of text comes from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.text import decode, encode

# A line marker, or an #include that `-dI` echoed.
_DIRECTIVE = re.compile(rb'\n(#(?: \d+ "|include|import)[^\n]*)')
_POSITIONS = re.compile(rb"__builtin_(?:LINE|COLUMN|FILE|source_location)")
#: A line marker that ends like this neither enters a file nor leaves one.
_IN_SAME_FILE = (b'"', b'" 3', b'" 3 4')
#: Looking for a number in bytes is several times as quick as looking for bytes.
_QUOTE = ord('"')
_ESCAPE = re.compile(rb"\\([0-7]{3}|.)")


class Include(NamedTuple):
    """An `#include` after macro expansion, whether or not a guard then skipped the file."""

    name: str
    quoted: bool
    is_next: bool
    #: The path of the file that holds it, or "" for the main file.
    includer: str


class Enter(NamedTuple):
    """The preprocessor starts to read a file."""

    path: str
    system: bool


class Leave(NamedTuple):
    """The preprocessor returns to the including file."""


class Segment(NamedTuple):
    """A span of the text that is all from system headers, or all from the user's files."""

    system: bool
    #: The text with its line markers, and without them.
    marked: bytes
    code: bytes
    #: The path of the file in which it starts.
    path: str

    @property
    def has_tokens(self) -> bool:
        return bool(self.code) and not self.code.isspace()


def unescape(spelled: bytes) -> str:
    """The path that a line marker spells with C's escapes."""

    def char(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else {b"n": b"\n", b"t": b"\t"}.get(match[1], match[1])

    return os.fsdecode(_ESCAPE.sub(char, spelled) if b"\\" in spelled else spelled)


def parse_marker(marker: bytes) -> tuple[bytes, bytes]:
    """The path in a line marker as it is spelled, and its flags: 1 enters, 2 returns, 3 means a system header."""
    spelled, _, flags = marker.partition(b'"')[2].rpartition(b'"')
    return spelled, flags


def _ends_in_raw_string(text: bytes) -> bytes | None:
    """The delimiter that would close a raw string that is open at the end of `text`, or None."""
    closer = lexer.unclosed_raw_string(decode(text)) if b'R"' in text else None
    return encode(closer) if closer else None


def split_at_directives(data: bytes, pattern: re.Pattern[bytes] = _DIRECTIVE) -> Iterator[tuple[bytes, bytes]]:
    """Each directive with the text after it. A line inside a raw string is text, whatever it looks like."""
    parts = iter(pattern.split(b"\n" + data))
    yield b"", next(parts)
    for directive in parts:
        text = next(parts)
        while _QUOTE in text and (closer := _ends_in_raw_string(text)) is not None:
            swallowed = [text]
            for inner in parts:
                swallowed.append(inner + next(parts))
                if closer in swallowed[-1]:
                    break
            text = b"\n".join(swallowed)
            if len(swallowed) == 1:
                break
        yield directive, text


def start_of_main_file(data: bytes, main_file: str) -> int:
    """The position of the line marker at which the preprocessor turns from the forced includes to the main file."""
    return data.find(b'\n# 1 "%s"' % main_file.encode(), 1) + 1


#: The include folders, longest first and each ending in a slash, with whether it is a system folder.
Folders = tuple[tuple[str, bool], ...]


def is_system(path: str, folders: Folders, flagged: bool = False) -> bool:
    """Whether a header is in a system folder.

    gcc resolves a system header's symlinks, which can lead out of every include folder. The answer is then `flagged`,
    which says whether gcc's line marker calls the file a system header.
    """
    return next((system for prefix, system in folders if path.startswith(prefix)), flagged)


#: Replaces the build's temporary folder in the text, so that the folder's path reaches neither the key nor the binary.
TEMPORARY = "/jitcache-build"

#: A file's path as line markers spell it, the same without escapes, and whether it is a system header.
_OpenFile = tuple[bytes, str, bool]
_Stack = tuple[_OpenFile, ...]
NO_OPEN_FILES: _Stack = ((b"\0", "", False),)


class Section:
    """A parsed span of the output. It starts at a line marker, at which `open_files` are being read."""

    def __init__(self, data: bytes, open_files: _Stack, folders: Folders) -> None:
        #: What the preprocessor did with files, in order.
        self.events: list[Include | Enter | Leave] = []
        self.uses_file_macro = False
        self.reads_positions = bool(_POSITIONS.search(data))
        stack = list(open_files)
        spelled, path, system = stack[-1]
        # Each segment's pieces are its line markers and the text after each, in turn.
        pieces: list[bytes] = []
        segments = [(False, pieces, path)]
        for directive, text in split_at_directives(data):
            marker = b"\n"
            if directive.startswith(b"# "):
                if not directive.endswith(_IN_SAME_FILE):
                    self._follow_marker(directive, stack, folders)
                    spelled, path, system = stack[-1]
                if segments[-1][0] != system:
                    pieces = []
                    segments.append((system, pieces, path))
                marker += directive
            elif directive:
                keyword, _, name = directive.partition(b" ")
                quoted = name.startswith(b'"')
                end = name.find(b'"' if quoted else b">", 1)
                self.events.append(Include(os.fsdecode(name[1:end]), quoted, keyword.endswith(b"_next"), path))
            if _QUOTE in text and spelled in text:
                if not system:
                    self.uses_file_macro = True
                else:  # An assert in a toolkit header must not tie the key to where the toolkit is.
                    text = text.replace(spelled, spelled.rpartition(b"/")[2])
            pieces += (marker, text)
        self.open_files = tuple(stack)
        self.ends_in_string = _ends_in_raw_string(pieces[-1]) is not None
        self.segments = [Segment(system, b"".join(out), b"".join(out[1::2]), path) for system, out, path in segments]

    def _follow_marker(self, marker: bytes, stack: list[_OpenFile], folders: Folders) -> None:
        spelled, flags = parse_marker(marker)
        if flags.startswith(b" 1"):
            path = unescape(spelled)
            stack.append((spelled, path, is_system(path, folders, b"3" in flags)))
            self.events.append(Enter(path, stack[-1][2]))
        elif flags.startswith(b" 2") and len(stack) > 1:
            stack.pop()
            self.events.append(Leave())
