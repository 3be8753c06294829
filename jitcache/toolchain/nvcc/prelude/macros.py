"""Turning gcc's log of macro definitions (`-dD`) into a header that restores the preprocessor's state."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from jitcache.toolchain.cxx.text import decode, encode
from jitcache.toolchain.nvcc.preprocessed import marker_parts, pieces

#: Ends the text whose macros are logged, so that the output shows how often `__COUNTER__` was expanded.
COUNTER_PROBE = "\n__COUNTER__\n"

_LOGGED = re.compile(rb'\n(#(?: \d+ "|define |undef )[^\n]*)')
_MACRO = re.compile(rb"#(define|undef) ([^ (]+)")
_PREDEFINED = (b"<built-in>", b"<command-line>")


class CannotSave(Exception):
    """A prelude cannot be saved. The message says why."""


class MacroLog:
    """The macros at the end of the `output` of a run with `-dD`, whose input ended with `COUNTER_PROBE`.

    Every run defines its command line's macros and its `late` defines itself, so those are left out. So is what the
    headers in `hiding_folder` do to the `hidden` defines, since they undo it.
    """

    def __init__(self, output: bytes, late: Collection[str], hidden: Collection[str], hiding_folder: str) -> None:
        #: Each macro that a file changed: its `#define` or None, and the flags of that file's line markers.
        self._changes: dict[bytes, tuple[bytes | None, bytes]] = {}
        self._undefined: set[bytes] = set()
        self._defined: set[bytes] = set()
        self._counter = int(output[-64:].split()[-1])
        late_names, hidden_names, hiding = set(map(encode, late)), set(map(encode, hidden)), encode(hiding_folder)
        path = flags = b""
        for directive, _ in pieces(output, _LOGGED):
            if (macro := _MACRO.match(directive)) is None:
                path, flags = marker_parts(directive)
            elif not path.startswith(hiding):
                name, is_definition = macro[2], macro[1] == b"define"
                (self._defined if is_definition else self._undefined).add(name)
                if path in _PREDEFINED or (path == b"defines" and name in late_names):
                    self._changes.pop(name, None)
                else:
                    self._changes[name] = (directive if is_definition else None, flags.lstrip(b" 12"))
        if changed := self._changes.keys() & (late_names | hidden_names):
            raise CannotSave(f"a header changes the define {decode(min(changed))}")

    def check_popped(self, names: Iterable[bytes]) -> None:
        """Raise `CannotSave` if `#pragma pop_macro` may have defined one of these macros, which gcc does not log."""
        if popped := self._defined.intersection(names):
            raise CannotSave(f"a header pops the macro {decode(min(popped))}")

    def users_of(self, words: Iterable[str]) -> set[str]:
        """The macros whose expansion can hold one of these words, directly or through other macros."""
        definitions = b"\n".join(definition for definition, _ in self._changes.values() if definition)
        found: set[bytes] = set()
        new = set(map(encode, words))
        while new:
            uses = re.finditer(rb"(?:%s)\b" % b"|".join(map(re.escape, new)), definitions)
            macros = (_MACRO.match(definitions, definitions.rfind(b"\n", 0, use.start()) + 1) for use in uses)
            new = {macro[2] for macro in macros if macro} - found
            found |= new
        return set(map(decode, found))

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
