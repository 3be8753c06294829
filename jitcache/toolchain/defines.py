"""Deciding where in the source each of a request's `defines` takes effect.

A define is a macro for the user's code, and for any header that tests it. But the toolkit's headers use names such as
`T` and `BLOCK_THREADS` for their own parameters, so a define must be hidden from the headers that it would break.

For most builds, a guess from the name is enough. An early define, such as `BLOCK_SIZE` or `NDEBUG`, is passed as `-D`.
A late define, such as `T`, is defined after the preamble, which is the toolkit includes that the source starts with.
Each backend then corrects the guess.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.toolchain.cxx import directives, lexer
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import as_included
from jitcache.toolchain.options import defined_name, is_early
from jitcache.toolchain.search import file_stamp

Defines = list[tuple[str, str]]

# Finds the conditions and the defined names in a header, and some false matches, so that few headers need to be lexed.
# It misses a directive with a comment or a line splice before its name.
_MACRO_LINES = re.compile(r"#[ \t]*(?:(?:el)?if[^\n]*(?:(?<=\\)\n[^\n]*)*|(?:define|undef)[ \t]+\w+)")
#: For more names than this, splitting a header into words is quicker than searching it for each name.
_MAX_SEPARATE_SEARCHES = 16


def split(defines: Iterable[tuple[str, str]], is_late: Callable[[str], bool] | None = None) -> tuple[Defines, Defines]:
    """Split defines into early and late ones. `is_late` can pick out names that are late though they look early."""
    early: Defines = []
    late: Defines = []
    for pair in defines:
        (early if is_early(pair[0]) and not (is_late and is_late(defined_name(pair[0]))) else late).append(pair)
    return early, late


def macro_names(defines: Iterable[tuple[str, str]]) -> frozenset[str]:
    """The names of the macros, without their parameters."""
    return frozenset(defined_name(name) for name, _ in defines)


def definitions(defines: Defines) -> str:
    """The `#define` lines. The comment at the end of each keeps a final backslash from joining two lines."""
    return "".join(f"#define {name} {value} /**/\n" for name, value in defines)


class Preamble(NamedTuple):
    """The start of a source, up to the last of its leading toolkit includes, and the number of those includes."""

    text: str = ""
    includes: int = 0


def preamble(
    source: Source, is_toolkit_header: Callable[[str], bool], late: Defines, max_includes: int | None = None
) -> Preamble:
    """Find the source's preamble, with at most `max_includes` includes.

    If there are `late` defines, the preamble holds only lines that keep their meaning when they are read before those
    defines, and when they are read twice.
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
    """The `names` that occur in `text` as whole words."""
    if len(names) > _MAX_SEPARATE_SEARCHES:
        return set(names).intersection(lexer.words(text))
    return {name for name in names if name in text and re.search(rf"{re.escape(name)}\b(?<!\w{re.escape(name)})", text)}


def _read_headers(paths: Iterable[str]) -> Iterator[str]:
    return (as_included(scratch.read(path)) for path in paths)


def tested_by(paths: tuple[str, ...], names: frozenset[str]) -> frozenset[str]:
    """The `names` that these system headers test in an `#if`."""
    return _tested_by(paths, tuple(map(file_stamp, paths)), names, or_defined=False) if names else names


def conflicting_names(toolkit_paths: tuple[str, ...], names: frozenset[str]) -> frozenset[str]:
    """The `names` that these toolkit headers use in their code, except the macros that configure them."""
    return _conflicting_names(toolkit_paths, tuple(map(file_stamp, toolkit_paths)), names)


# These two take the headers' stamps so that an edit is a miss in their caches.
@functools.lru_cache(maxsize=64)
def _tested_by(paths: tuple[str, ...], stamps: Hashable, names: frozenset[str], *, or_defined: bool) -> frozenset[str]:
    found: set[str] = set()
    for text in _read_headers(paths if names else ()):
        if _words_in(names - found, "\n".join(_MACRO_LINES.findall(text))):
            source = Source(text)
            found |= names & directives.tested_names(source)
            found |= names.intersection(map(directives.macro_name, source.directives) if or_defined else ())
    return frozenset(found)


@functools.lru_cache(maxsize=64)
def _conflicting_names(toolkit_paths: tuple[str, ...], stamps: Hashable, names: frozenset[str]) -> frozenset[str]:
    used: set[str] = set()
    for text in _read_headers(toolkit_paths):
        if used == names:
            break
        if present := _words_in(names - used, text):
            used |= _words_in(present, Source(text).code)
    return frozenset(used) - _tested_by(toolkit_paths, stamps, frozenset(filter(is_early, used)), or_defined=True)
