"""Finding the variables of a library's host code, and which of them each host function can reach.

Each function and each variable has a section of its own, so the relocations between sections show what reaches what.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.toolchain.binary import binaries, describe
from jitcache.toolchain.binary.binaries import HostSymbol
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx import lexer

_WRITABLE_SECTION = re.compile(r"\.(?:data(?!\.rel\.ro)|bss|tdata|tbss)|\?")

#: A section, by the position of its object and its own.
_Section = tuple[int, int]


def _is_variable(symbol: HostSymbol) -> bool:
    return symbol.is_data and bool(_WRITABLE_SECTION.match(symbol.section))


def host_state(symbols: Iterable[HostSymbol], code: str) -> tuple[str, ...]:
    """The names of an object's variables that the user's masked `code` defines, and that can change.

    One that is const counts too, since it may point to what changes, unless it is too small to.
    """
    named = [(demangle(each.name), each) for each in symbols if _is_variable(each)]
    named = [(name, each) for name, each in named if describe.is_users(name)]
    words, constants = (set(lexer.words(code)), describe.static_constants(code)) if named else (set(), set())
    state = []
    for name, symbol in named:
        word = re.sub(r"<.*>", "", name.rpartition("::")[2])
        if word in words and not (")::" in name and word in constants and symbol.size < POINTER_SIZE):
            state.append(name)
    return tuple(dict.fromkeys(state))


def reached_state(images: Sequence[bytes], entries: Iterable[str], state: Collection[str]) -> dict[str, list[str]]:
    """For each of these entries of some objects, those of the variables in `state` that its code refers to."""
    tables = list(map(binaries.host_symbols, images))
    homes: dict[str, _Section] = {}
    variables: dict[_Section, list[str]] = {}
    for number, table in enumerate(tables):
        for symbol in table:
            if symbol.section and symbol.is_global:
                homes.setdefault(symbol.name, (number, symbol.home))
            if _is_variable(symbol) and (name := demangle(symbol.name)) in state:
                variables.setdefault((number, symbol.home), []).append(name)
    users: dict[_Section, set[_Section]] = {}
    for number, (image, table) in enumerate(zip(images, tables, strict=True)):
        for section, symbol in ((section, table[at]) for section, at in binaries.host_references(image)):
            if target := (number, symbol.home) if symbol.section else homes.get(symbol.name):
                users.setdefault(target, set()).add((number, section))
    found: dict[str, list[str]] = {entry: [] for entry in entries}
    for start, names in variables.items():
        seen, queue = {start}, [start]
        for each in queue:  # The queue grows.
            new = users.get(each, set()) - seen
            seen |= new
            queue += new
        for entry, reached in found.items():
            reached += (name for name in names if homes.get(entry) in seen and name not in reached)
    return found
