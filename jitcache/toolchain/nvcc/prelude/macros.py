"""Turning gcc's log of macro definitions (`-dD`) into a header that restores the preprocessor's state.

The preprocessor has more state than its log shows. The compiler itself is made to report any use of that state:

| state | how a use is noticed |
| --- | --- |
| a macro that `pop_macro` brought back | the logged text ends with a test of each macro that a file undefines |
| `__COUNTER__` | the logged text ends with an expansion of it |
| poisoned names | the word `poison` is itself poisoned in the logged text |
| pushed macros and options | the pragmas that pop them are poisoned after the prelude: see `resuming` |
| the files that `__has_include` and `__TIMESTAMP__` look at | those macros expand to an error after the prelude |
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.text import decode, encode
from jitcache.toolchain.nvcc.line_markers import parse_marker, split_at_directives
from jitcache.toolchain.search import spliced

#: A header that is read before the text whose macros are logged.
FORBID_POISON = b"#pragma GCC poison poison\n"

_LOGGED = re.compile(rb'\n(#(?: \d+ "|define |undef )[^\n]*)')
_MACRO = re.compile(rb"#(define|undef) ([^ (]+)")
_PREDEFINED = (b"<built-in>", b"<command-line>")
#: A line splice or a trigraph, which would be read differently the second time.
_UNSTABLE = re.compile(rb"\\\s*\Z|\?\?")
#: The words that cannot be a macro's name.
_RESERVED = b"and and_eq bitand bitor compl not not_eq or or_eq xor xor_eq defined poison __VA_ARGS__ __VA_OPT__"
_GAP = rb"(?:[ \t]|/\*.*?\*/)*"
_UNDEFINED = re.compile(rb"undef\b%s(\w+)" % _GAP, re.DOTALL)
_ASSERTION = re.compile(rb"(?:#|%%:)%sassert\b" % _GAP, re.DOTALL)
#: This is much quicker to search for, and few headers have it.
_ASSERT_AS_WORD = re.compile(rb"assert(?<!\wassert)\b")


class CannotSave(Exception):
    """A prelude cannot be saved. The message says why."""


def names_to_test(texts: Iterable[bytes]) -> set[bytes]:
    """The macros that these files may undefine. Raises `CannotSave` for `#assert`, whose effect is not logged."""
    names: set[bytes] = set()
    for text in map(spliced, texts):
        if _ASSERT_AS_WORD.search(text) and _ASSERTION.search(text):
            raise CannotSave("a header uses #assert")
        names.update(name for name in _UNDEFINED.findall(text) if not name[:1].isdigit())
    return names - set(_RESERVED.split())


def closing_tests(names: Iterable[bytes]) -> str:
    """The text that ends the logged text. It writes a string for each of these macros that is undefined."""
    tests = b"".join(b'#ifndef %s\n"%s"\n#endif\n' % (name, name) for name in sorted(names))
    return f"\n#pragma jitcache_tests\n{decode(tests)}__COUNTER__\n"


class MacroLog:
    """The macros at the end of the `output` of a run with `-dD`, whose input ended with `closing_tests`.

    Every run defines its command line's macros and its `in_source` defines itself, so those are left out. So is what
    the headers in `hiding_folder` do to the `hidden` defines, since they undo it.
    """

    def __init__(self, output: bytes, in_source: Collection[str], hidden: Collection[str], hiding_folder: str) -> None:
        #: Each macro that a file changed: its `#define` or None, and the flags of that file's line markers.
        self._changes: dict[bytes, tuple[bytes | None, bytes]] = {}
        self._undefined: set[bytes] = set()
        log, _, tests = output.rpartition(b"\n#pragma jitcache_tests\n")
        self._counter = int(tests.split()[-1])
        source_names, hidden_names, hiding = (
            set(map(encode, in_source)),
            set(map(encode, hidden)),
            encode(hiding_folder),
        )
        path = flags = b""
        for directive, text in split_at_directives(log, _LOGGED):
            if b'R"' in directive + text and (_LOGGED.search(text) or lexer.unclosed_raw_string(decode(directive))):
                raise CannotSave("a raw string hides where a macro's definition ends")
            if (macro := _MACRO.match(directive)) is None:
                path, flags = parse_marker(directive)
            elif not path.startswith(hiding):
                name, is_definition = macro[2], macro[1] == b"define"
                if not is_definition:
                    self._undefined.add(name)
                if path in _PREDEFINED or (path == b"defines" and name in source_names):
                    self._changes.pop(name, None)
                else:
                    self._changes[name] = (directive if is_definition else None, flags.lstrip(b" 12"))
        if changed := self._changes.keys() & (source_names | hidden_names):
            raise CannotSave(f"a header changes the define {decode(min(changed))}")
        confirmed = set(re.findall(rb'(?m)^"(\w+)"$', tests))
        for name, (definition, _) in self._changes.items():
            if _UNSTABLE.search(definition) if definition else name not in confirmed:
                raise CannotSave(f"the log of macros does not show what {decode(name)} is")

    def header(self, last_flags: bytes) -> bytes:
        """The header. `last_flags` are those of the line marker that the prelude's last token stood under.

        gcc writes a line marker wherever the tokens turn from a system header's to the user's or back, also within a
        macro's expansion. So each macro, and the last token, must again come from the same kind of file.
        """
        by_flags: dict[bytes, list[bytes]] = {}
        for name, (definition, flags) in self._changes.items():
            lines = by_flags.setdefault(flags, [])
            lines += [b"#undef " + name] if name in self._undefined else []
            lines += [definition] if definition else []
        counter = [b"#if __COUNTER__\n#endif"] * self._counter
        groups = [*by_flags.items(), (last_flags, [*counter, b";"])]
        return b"".join(b'# 1 "macros" %s\n%s\n' % (flags, b"\n".join(lines)) for flags, lines in groups)
