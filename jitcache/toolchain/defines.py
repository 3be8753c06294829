"""Where `defines` take effect.

A define is a macro for the user's code, and for any header that tests it. But the toolkit's headers use names such as
`T` and `BLOCK_THREADS` for their own parameters, so a define is hidden from those that would be broken by it.

Most builds need only a guess by name. An early define, such as `BLOCK_SIZE` or `NDEBUG`, is given as `-D`. A late one,
such as `T`, is defined after the toolkit headers that the source opens with. Each backend then corrects the guess.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.toolchain.cxx import directives, lexer
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import as_included
from jitcache.toolchain.options import defined_name, is_early

Defines = list[tuple[str, str]]

# A quick way to the few headers that are worth lexing: it finds each directive that is spelled plainly, and more.
_MACRO_LINES = re.compile(r"#[ \t]*(?:(?:el)?if[^\n]*(?:(?<=\\)\n[^\n]*)*|(?:define|undef)[ \t]+\w+)")
_MAX_SEPARATE_SEARCHES = 16


def split(defines: Iterable[tuple[str, str]], is_late: Callable[[str], bool] | None = None) -> tuple[Defines, Defines]:
    """The early and the late defines. `is_late` can make more of them late than their names do."""
    early: Defines = []
    late: Defines = []
    for pair in defines:
        (early if is_early(pair[0]) and not (is_late and is_late(defined_name(pair[0]))) else late).append(pair)
    return early, late


def macro_names(defines: Iterable[tuple[str, str]]) -> frozenset[str]:
    """The names of the macros, without their parameters."""
    return frozenset(defined_name(name) for name, _ in defines)


def definitions(defines: Defines) -> str:
    return "".join(f"#define {name} {value} /**/\n" for name, value in defines)


class Preamble(NamedTuple):
    """The start of a source, up to the last of the toolkit headers that it opens with."""

    text: str = ""
    includes: int = 0


def preamble(
    source: Source, is_toolkit_header: Callable[[str], bool], late: Defines, max_includes: int | None = None
) -> Preamble:
    """Find a preamble with at max_includes `max_includes` includes.

    With `late` defines, it holds only what means the same when it is read before them, and read twice.
    """
    names = macro_names(late)
    end = count = at = 0
    for directive in () if source.ambiguity else source.directives:
        if source.code[at : directive.start].strip() or directive.end == len(source.code) or count == max_includes:
            break
        at = directive.end
        if (include := directives.include(directive)) and directive.name == "include":
            if not (include.name and is_toolkit_header(include.name)):
                break
            end, count = source.offset(directive.end) + 1, count + 1
        elif not (macro := directives.macro_name(directive)) or (late and (end or macro in names)):
            break
    return Preamble(source.text[:end], count)


def _words_in(names: frozenset[str] | set[str], text: str) -> set[str]:
    """Those of the names that stand in the text as words."""
    if len(names) > _MAX_SEPARATE_SEARCHES:
        return set(names).intersection(lexer.words(text))
    return {name for name in names if name in text and re.search(rf"{re.escape(name)}\b(?<!\w{re.escape(name)})", text)}


def _read_headers(paths: Iterable[str]) -> Iterator[str]:
    return (as_included(scratch.read(path)) for path in paths)


@functools.lru_cache(maxsize=64)
def tested_by(paths: tuple[str, ...], names: frozenset[str], *, or_defined: bool = False) -> frozenset[str]:
    """Those of the names that these system headers test in a condition, or with `or_defined` define themselves."""
    found: set[str] = set()
    for text in _read_headers(paths if names else ()):
        if _words_in(names - found, "\n".join(_MACRO_LINES.findall(text))):
            source = Source(text)
            found |= names & directives.tested_names(source)
            found |= names.intersection(map(directives.macro_name, source.directives) if or_defined else ())
    return frozenset(found)


@functools.lru_cache(maxsize=64)
def conflicting_names(toolkit_paths: tuple[str, ...], names: frozenset[str]) -> frozenset[str]:
    """Those of the names that these toolkit headers use in their code, and are not configured by."""
    used: set[str] = set()
    for text in _read_headers(toolkit_paths):
        if used == names:
            break
        if present := _words_in(names - used, text):
            used |= _words_in(present, Source(text).code)
    return frozenset(used) - tested_by(toolkit_paths, frozenset(filter(is_early, used)), or_defined=True)
