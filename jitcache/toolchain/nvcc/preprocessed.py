"""The output of `nvcc -E`: whose code each part is, how it is hashed, and where `extern "C"` goes."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from jitcache.core.lru import LruCache
from jitcache.toolchain.cxx import lexer, linkage
from jitcache.toolchain.cxx.declarations import declarations
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.cxx.text import decode, edited, encode

# A line marker, or an #include that `-dI` echoed.
_DIRECTIVE = re.compile(rb'\n(#(?: \d+ "|include|import)[^\n]*)')
_SPACES = bytes.maketrans(b"\t\n\v\f", b"    ")
_SEPARATOR = b"\n#jitcache_system_header\n"
_OPEN_C, _OPEN_CXX, _CLOSE = (encode("\n" + line) for line in (linkage.OPEN_C, linkage.OPEN_CXX, linkage.CLOSE))
_POSITIONS = re.compile(rb"__builtin_(?:LINE|COLUMN|FILE|source_location)")
_ESCAPE = re.compile(rb"\\([0-7]{3}|.)")


class Include(NamedTuple):
    """An `#include` after macro expansion, whether or not a guard then skipped the file."""

    name: str
    quoted: bool
    is_next: bool


class Enter(NamedTuple):
    path: str
    system: bool


class Leave(NamedTuple):
    pass


class Segment(NamedTuple):
    """Consecutive text of one owner."""

    system: bool
    #: With line markers, and without.
    marked: bytes
    code: bytes


def _unescape(spelled: bytes) -> str:
    def char(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else {b"n": b"\n", b"t": b"\t"}.get(match[1], match[1])

    return os.fsdecode(_ESCAPE.sub(char, spelled) if b"\\" in spelled else spelled)


def _ends_in_raw_string(text: bytes) -> bytes | None:
    """What would close the raw string that is open at the end of `text`."""
    closer = lexer.unclosed_raw_string(decode(text)) if b'R"' in text else None
    return encode(closer) if closer else None


def _pieces(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each directive with the text after it. A line inside a raw string is text, whatever it looks like."""
    parts = iter(_DIRECTIVE.split(b"\n" + data))
    yield b"", next(parts)
    for directive in parts:
        text = next(parts)
        while (closer := _ends_in_raw_string(text)) is not None:
            swallowed = [text]
            for inner in parts:
                swallowed.append(inner + next(parts))
                if closer in swallowed[-1]:
                    break
            text = b"\n".join(swallowed)
            if len(swallowed) == 1:
                break
        yield directive, text


def tokens_only(text: bytes) -> bytes:
    """Code without its layout, so that it is the same after a comment edit."""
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


#: Given a path, and whether the preprocessor calls it a system header.
IsSystem = Callable[[str, bool], bool]


#: What the build's temporary folder is called_names in the text, so that it reaches neither the key nor the binary.
TEMPORARY = "/jitcache-build"

# For each open file: its path as spelled in markers, its path, and whether it is the system's.
_Stack = tuple[tuple[bytes, str, bool], ...]
_NO_OPEN_FILES: _Stack = ((b"\0", "", False),)


class _Section:
    """Part of the output, which starts with a line marker, inside the files of `open_files`."""

    def __init__(self, data: bytes, open_files: _Stack, is_system: IsSystem) -> None:
        self.events: list[Include | Enter | Leave] = []
        self.uses_file_macro = False
        self.reads_positions = bool(_POSITIONS.search(data))
        stack = list(open_files)
        segments: list[tuple[bool, list[bytes]]] = [(False, [])]
        for directive, text in _pieces(data):
            marker = b"\n"
            if directive.startswith(b"# "):
                spelled, _, flags = directive.partition(b'"')[2].rpartition(b'"')
                if flags.startswith(b" 1"):
                    path = _unescape(spelled)
                    stack.append((spelled, path, is_system(path, b"3" in flags)))
                    self.events.append(Enter(path, stack[-1][2]))
                elif flags.startswith(b" 2") and len(stack) > 1:
                    stack.pop()
                    self.events.append(Leave())
                if segments[-1][0] != stack[-1][2]:
                    segments.append((not segments[-1][0], []))
                marker += directive
            elif directive:
                keyword, _, name = directive.partition(b" ")
                end = name.find(b'"' if name.startswith(b'"') else b">", 1)
                self.events.append(Include(os.fsdecode(name[1:end]), name.startswith(b'"'), keyword.endswith(b"_next")))
            spelled, path, system = stack[-1]
            if b'"' in text and spelled in text:
                if not system:
                    self.uses_file_macro = True
                else:  # An assert in a toolkit header must not tie the key to where the toolkit is.
                    text = text.replace(spelled, spelled.rpartition(b"/")[2])
            segments[-1][1].extend((marker, text))
        self.open_files = tuple(stack)
        self.ends_in_string = _ends_in_raw_string(segments[-1][1][-1]) is not None
        self.segments = [Segment(system, b"".join(pieces), b"".join(pieces[1::2])) for system, pieces in segments]

    @functools.cached_property
    def digest(self) -> bytes:
        """Of the code without line markers, and the user's part without its layout."""
        md5 = hashlib.md5(usedforsecurity=False)
        for segment in self.segments:
            if _has_tokens(segment.code):
                code = segment.code if segment.system else tokens_only(segment.code)
                md5.update(b"%d %d " % (segment.system, len(code)))
                md5.update(code)
        return md5.digest()

    def _system_code(self) -> bytes:
        return b"".join(segment.code for segment in self.segments if segment.system)

    @functools.cached_property
    def called_names(self) -> set[bytes]:
        """The names that a parenthesis follows in system headers. This is quick, and saves asking for `c_names`."""
        # Read backwards, each match starts at a parenthesis, which is many times quicker to search for.
        return {name[::-1] for name in set(re.findall(rb"\([\s)]*(\w+)", self._system_code()[::-1]))}

    @functools.cached_property
    def c_names(self) -> set[str]:
        """The words of the system headers' declarations that have C linkage."""
        outline = declarations(lexer.Source(decode(self._system_code())).code)
        return {token for item in outline if item.linkage == "C" for token in item.tokens}


def _has_tokens(code: bytes) -> bool:
    return bool(code) and not code.isspace()


# Nearly all of the text is headers, which are the same from one build to the next.
_recent: LruCache[Hashable, _Section] = LruCache(6)
_MIN_CACHED_BYTES, _MAX_CACHED_BYTES = 1 << 16, 32 << 20


def _cached_section(data: bytes, is_system: IsSystem, folders_key: Hashable) -> _Section:
    if not _MIN_CACHED_BYTES < len(data) < _MAX_CACHED_BYTES:
        return _Section(data, _NO_OPEN_FILES, is_system)
    key = (folders_key, data)
    return _recent.get(key) or _recent.put(key, _Section(data, _NO_OPEN_FILES, is_system))


def _end_of_includes(data: bytes, start: int) -> int:
    """Where the marker is that returns to the user's code for the last time."""
    end = len(data)
    while (end := data.rfind(b'" 2\n', start, end)) >= 0:
        line = data.rfind(b"\n", 0, end) + 1
        if data.startswith(b"# ", line) and TEMPORARY.encode() not in data[line:end]:
            return line
    return start


class Preprocessed:
    """One arch's preprocessed text of the file `source`, which is in the temporary `folder`.

    `is_system` tells the toolkit's and the host compiler's headers from the user's. `folders` is what it goes by.
    """

    def __init__(self, data: bytes, source: str, is_system: IsSystem, folders_key: Hashable, folder: str) -> None:
        data = data.replace(folder.encode(), TEMPORARY.encode())
        start = data.find(b'\n# 1 "%s"' % source.replace(folder, TEMPORARY).encode(), 1) + 1
        self._prelude = _cached_section(data[:start], is_system, folders_key)
        end = _end_of_includes(data, start)
        head = _cached_section(data[start:end], is_system, folders_key)
        if head.ends_in_string:  # That was no marker.
            head, end = _Section(b"", _NO_OPEN_FILES, is_system), start
        self._sections = (self._prelude, head, _Section(data[end:], head.open_files, is_system))
        self._main = [segment for section in self._sections[1:] for segment in section.segments]
        self.events = tuple(event for section in self._sections for event in section.events)
        #: The user's files whose user_parts path is in the code, through `__FILE__`.
        self.uses_file_macro = any(section.uses_file_macro for section in self._sections)
        self.reads_positions = any(section.reads_positions for section in self._sections)

    @functools.cached_property
    def user_code(self) -> str:
        """The masked code of the source and of the user's headers that it includes."""
        return lexer.Source(decode(b"".join(segment.code for segment in self._main if not segment.system))).code

    def forced_user_code(self) -> str:
        """The masked code of the user's headers that come through `-include`, outside the wrapper."""
        return lexer.Source(
            decode(b"".join(segment.code for segment in self._prelude.segments if not segment.system))
        ).code

    def all_user_text(self) -> bytes:
        """The text of all of the user's files, with its literals."""
        return b"".join(segment.code for segment in (*self._prelude.segments, *self._main) if not segment.system)

    def has_c_function(self, name: str) -> bool:
        """Whether a system header, or one that comes through `-include`, may declare this name with C linkage."""
        word = encode(name)
        forced = any(word in segment.code for segment in self._prelude.segments if not segment.system)
        return forced or any(word in section.called_names and name in section.c_names for section in self._sections)

    def digest(self) -> bytes:
        """What stands for the code in the key."""
        return b"".join(section.digest for section in self._sections)

    def render(self, chosen: Linkage = "bare", relocatable: bool = False) -> bytes:
        """What is compiled. The wrapper goes round the user's code, and not the system headers that it includes."""
        wrap, user_parts = chosen != "bare", [segment.marked for segment in self._main if not segment.system]
        if chosen == "isolated" or (wrap and relocatable):
            source = lexer.Source(decode(_SEPARATOR.join(user_parts)))
            user_parts = encode(edited(source.text, linkage.insertions(source, chosen, relocatable))).split(_SEPARATOR)
        out = [*(segment.marked for segment in self._prelude.segments), _OPEN_C if wrap else b""]
        out[0] = out[0].lstrip(b"\n")
        user_parts.reverse()
        for segment in self._main:
            if wrap and segment.system and _has_tokens(segment.code):
                out += [_OPEN_CXX, segment.marked, _CLOSE]
            else:
                out.append(segment.marked if segment.system else user_parts.pop())
        return b"".join([*out, _CLOSE if wrap else b"", b"\n"])
