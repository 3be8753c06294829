"""The preprocessed text of one pass: finding the user's code in it, and assembling what nvcc compiles."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from jitcache.core.fork import cached_property
from jitcache.core.request import SOURCE_NAME
from jitcache.toolchain.cxx import lexer, linkage
from jitcache.toolchain.cxx.declarations import Declaration, declarations
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.cxx.text import decode, edited, encode, escaped
from jitcache.toolchain.nvcc.line_markers import NO_OPEN_FILES, TEMPORARY, Folders, Segment, start_of_main_file
from jitcache.toolchain.nvcc.sections import HashedSection, cached_section, digest_of

_MARKER_START = re.compile(rb'# \d+ "')
_MARKER_LINE = re.compile(rb'\n# \d+ "[^\n]*')
_SEPARATOR = b"\n#jitcache_system_header\n"


def _user_text(segments: Iterable[Segment]) -> bytes:
    return b"".join(segment.code for segment in segments if not segment.system)


def _end_of_includes(data: bytes, start: int) -> int:
    """The position of the line marker at which the last include ends, or `start` if there is none."""
    end = len(data)
    while (end := data.rfind(b'" 2\n', start, end)) >= 0:
        line = data.rfind(b"\n", 0, end) + 1
        if data.startswith(b"# ", line) and TEMPORARY.encode() not in data[line:end]:
            return line
    return start


def _with_base_file(data: bytes, main_file: str, name: str) -> bytes:
    """The text with `name` wherever `__BASE_FILE__` gave the main file's path. The line markers are left alone."""
    parts: list[bytes] = []
    path, done, at = encode(main_file), 0, -1
    while (at := data.find(path, at + 1)) >= 0:
        if not _MARKER_START.fullmatch(data, data.rfind(b"\n", 0, at) + 1, at):
            parts += (data[done:at], encode(escaped(name)))
            done = at + len(path)
    return b"".join([*parts, data[done:]]) if parts else data


class Preprocessed:
    """One pass's preprocessed text of the main file `source`, which is in the temporary `folder`.

    The text has three sections: the headers that nvcc and `-include` put before the source, the source up to the end of
    its last include, and the rest. The first two are cached. `name` is what `__BASE_FILE__` should give.
    """

    #: For a library, the name expressions that have no probe in the text, by their positions. One that names a host
    #: function has its text with the macros expanded. One that this source does not define is empty.
    host_expressions: Mapping[int, str] = {}
    #: The digest of a `sliced` copy, which has no sections.
    _digest = b""

    def __init__(self, data: bytes, source: str, folders: Folders, folder: str, name: str = SOURCE_NAME) -> None:
        main_file, written = source.replace(folder, TEMPORARY), data.replace(folder.encode(), TEMPORARY.encode())
        data = _with_base_file(written, main_file, name)
        start = start_of_main_file(data, main_file)
        self._forced = cached_section(data[:start], folders)
        end = _end_of_includes(data, start)
        head = cached_section(data[start:end], folders)
        if head.ends_in_string:  # What looked like a line marker was inside a raw string.
            head, end = HashedSection(b"", NO_OPEN_FILES, folders), start
        self._sections = (self._forced, head, HashedSection(data[end:], head.open_files, folders))
        self._main = [segment for section in self._sections[1:] for segment in section.segments]
        self.segments = [*self._forced.segments, *self._main]
        #: The segments up to the end of the last include.
        self.included = [*self._forced.segments, *head.segments]
        self.events = tuple(chain.from_iterable(section.events for section in self._sections))
        #: Whether the path of one of the user's files is in the code, as `__FILE__` puts it there.
        self.uses_file_macro = data is not written or any(section.uses_file_macro for section in self._sections)
        #: Whether the code uses a builtin that gives a file name, a line or a column.
        self.reads_positions = any(section.reads_positions for section in self._sections)

    @cached_property
    def _user_source(self) -> lexer.Source:
        return lexer.Source(decode(_user_text(self._main)))

    @cached_property
    def _forced_source(self) -> lexer.Source:
        return lexer.Source(decode(_user_text(self._forced.segments)))

    @cached_property
    def marked_source(self) -> lexer.Source:
        """The text of `user_code` with its line markers, to which the edits of `render` refer."""
        return lexer.Source(decode(_SEPARATOR.join(each.marked for each in self._main if not each.system)))

    @property
    def user_code(self) -> str:
        """The masked code of the source and of the user's headers that it includes."""
        return self._user_source.code

    def forced_user_code(self) -> str:
        """The masked code of the user's headers that come through `-include`, which never get C linkage."""
        return self._forced_source.code

    def outline(self, *, forced: bool = False) -> list[Declaration]:
        """The declarations in `user_code`, or else in `forced_user_code`."""
        source = self._forced_source if forced else self._user_source
        return declarations(source.code, source.spliced)

    def all_user_text(self) -> bytes:
        """The text of all of the user's files, with its literals."""
        return _user_text(self.segments)

    def includes(self, header: str) -> bool:
        """Whether the preprocessor entered a system header whose path ends with this name."""
        marker = b'/%s" 1' % encode(header)
        return any(segment.system and marker in segment.marked for segment in self.segments)

    def _starting_inside(self, outline: Sequence[Declaration]) -> Iterator[int]:
        """The position in `_main` of each segment that starts inside one of the declarations of `user_code`."""
        at = 0
        for position, segment in enumerate(self._main):
            if before := bisect.bisect_left(outline, at, key=lambda item: item.start):
                item = outline[before - 1]
                # A declaration's last character is its closing brace, or else its semicolon.
                if at <= item.start + len(item.head) + max(len(item.body) - 1, 0):
                    yield position
            if not segment.system and position + 1 < len(self._main):
                at += len(decode(segment.code).replace("\\\n", ""))

    def includes_inside(self, outline: Sequence[Declaration]) -> bool:
        """Whether a system header's code lies inside one of these declarations, which are those of `user_code`."""
        return any(self._main[at].system and self._main[at].has_tokens for at in self._starting_inside(outline))

    def user_segments(self, outline: Sequence[Declaration]) -> list[Segment]:
        """The segments of `user_code` that start between its declarations."""
        inside = {self._main[at].marked for at in self._starting_inside(outline)}
        return [each for each in self._main if not each.system and each.has_tokens and each.marked not in inside]

    def sliced(self, texts: Mapping[bytes, bytes], added: bytes) -> Preprocessed:
        """A copy with other `texts` in place of the marked text of some of the user's segments, and more at its end."""

        def replaced(segment: Segment, marked: bytes) -> Segment:
            return segment._replace(marked=marked, code=_MARKER_LINE.sub(b"", marked))

        main = [replaced(each, texts[each.marked]) if each.marked in texts else each for each in self._main]
        main.append(Segment(False, added, added, ""))
        copy = object.__new__(Preprocessed)
        copy._forced, copy._main, copy.segments = self._forced, main, [*self._forced.segments, *main]
        copy.uses_file_macro, copy.reads_positions = self.uses_file_macro, self.reads_positions
        copy._digest = self._forced.digest + digest_of(main)
        return copy

    def with_marked_source(self, text: str) -> Preprocessed:
        """A copy in which `marked_source` has this text."""
        users = (each.marked for each in self._main if not each.system)
        return self.sliced(dict(zip(users, encode(text).split(_SEPARATOR), strict=True)), b"")

    def digest(self) -> bytes:
        """The hash of the code for the result key, unless positions in the source matter."""
        return self._digest or b"".join(section.digest for section in self._sections)

    def digest_of_includes(self) -> bytes:
        """Like `digest`, but only of the code up to the end of the last include."""
        return b"".join(section.digest for section in self._sections[:2])

    def render(
        self,
        chosen: Linkage = "bare",
        trimmed: Mapping[bytes, bytes] | None = None,
        edits: Sequence[tuple[int, int, str]] = (),
    ) -> bytes:
        """The text to compile, with the user's code in a block of this linkage. System headers keep C++ linkage.

        `trimmed` maps the marked text of segments to what takes its place. `edits` are for `marked_source`, and undo
        any trimming of the user's segments.
        """
        forced, main = (_texts(segments, trimmed) for segments in (self._forced.segments, self._main))
        if chosen == "C":
            for index, segment in enumerate(self._main):
                if segment.system and segment.has_tokens:
                    main[index] = _in_block("C++", main[index])
        elif chosen == "C++":
            edits = [*edits, *linkage.edits_for_cxx_block(self.marked_source)]
        if edits:
            users = iter(encode(edited(self.marked_source.text, edits)).split(_SEPARATOR))
            main = [text if segment.system else next(users) for segment, text in zip(self._main, main, strict=True)]
        if chosen != "bare":
            main = [_in_block(chosen, *main)]
        return b"".join([forced[0].lstrip(b"\n"), *forced[1:], *main, b"\n"])

    def render_built_ins(self, trimmed: Mapping[bytes, bytes]) -> bytes:
        """The text of the system headers that come before the source, such as `cuda_runtime.h`."""
        return b"".join(_texts([each for each in self._forced.segments if each.system], trimmed)).lstrip(b"\n") + b"\n"


def _texts(segments: Iterable[Segment], trimmed: Mapping[bytes, bytes] | None) -> list[bytes]:
    return [trimmed.get(each.marked, each.marked) if trimmed else each.marked for each in segments]


def _in_block(chosen: Linkage, *texts: bytes) -> bytes:
    return b"".join([b"\n", encode(linkage.opening(chosen)), *texts, b"\n", encode(linkage.CLOSE)])
