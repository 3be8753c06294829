"""Choosing a linkage by comparing its PTX with the bare source's PTX. `cxx.linkage` says why that is needed."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator

from jitcache.toolchain.binary.demangle import demangle, split_function
from jitcache.toolchain.cxx.linkage import Linkage

_NOT_CODE = re.compile(
    r"//.*|\.visible\b|^\s*\.(?:loc|file|version|target|address_size)\s.*|^\s*\.section\s+\.debug\w+\s*\{[^}]*\}",
    re.MULTILINE,
)
_TOKEN = re.compile(r"[\w$.%]+|\S")


def _cxx_name(symbol: str) -> str:
    text = demangle(symbol)
    return (split_function(text) or (text,))[0]


def _definitions(tokens: list[str]) -> Iterator[list[str]]:
    """The tokens of each variable and function, without the forward declarations, which depend on their order."""
    start = depth = 0
    for index, token in enumerate(tokens):
        depth += (token == "{") - (token == "}")
        if not depth and token in ("}", ";"):
            item, start = tokens[start : index + 1], index + 1
            if token == "}" or ".extern" in item or not {".func", ".entry"}.intersection(item):
                yield item


def _normal_forms(tokens: list[str], plain: set[str]) -> Counter[tuple[str | int, ...]]:
    """The definitions as a multiset, in each of which symbols and labels are numbered by first appearance."""
    names = {token for token in set(tokens) if token in plain or re.fullmatch(r"(?=.*[_$])[\w$]+", token)}
    forms: Counter[tuple[str | int, ...]] = Counter()
    for item in _definitions(tokens):
        numbers: dict[str, int] = {}
        forms[tuple(numbers.setdefault(token, len(numbers)) if token in names else token for token in item)] += 1
    return forms


def cxx_names(bare_ptx: str, other_ptx: str) -> dict[str, str] | None:
    """The C++ name of each symbol that is mangled in `bare_ptx` and not in `other_ptx`.

    Returns None if the two differ in more than their names. C linkage can only merge functions and variables, which
    either leaves fewer of them or changes the code that uses them.
    """
    bare, other = (_TOKEN.findall(_NOT_CODE.sub("", ptx)) for ptx in (bare_ptx, other_ptx))
    mangled, kept = (
        {name for token in set(tokens) if "_Z" in token and (name := _cxx_name(token)) != token}
        for tokens in (bare, other)
    )
    lost = [name for name in mangled - kept if "(" not in name]  # A function's static variables stay mangled.
    plain = {name.rpartition("::")[2]: name for name in lost}
    if len(plain) < len(lost):
        return None
    symbols = {name.rpartition("::")[2] for name in mangled}
    return plain if _normal_forms(bare, symbols) == _normal_forms(other, symbols) else None


def choose_linkage(ptx_of: Callable[[Linkage], str | None]) -> tuple[Linkage, dict[str, str]]:
    """The first of "wrapped", "isolated" and "bare" that gives the bare compiler's code, with its `cxx_names`.

    `ptx_of` compiles with a linkage, and returns None if that fails. It is called at most once for each. If the source
    compiles only inside the wrapper, its isolated form takes the place of the bare one as the reference.
    """
    ptx_of = functools.cache(ptx_of)  # The isolated form can be both the reference and a candidate.
    bare = ptx_of("bare") or ptx_of("isolated")
    if bare is None:
        return "wrapped", {}
    candidates: tuple[Linkage, ...] = ("wrapped", "isolated")
    for linkage in candidates:
        if (ptx := ptx_of(linkage)) is not None and (names := cxx_names(bare, ptx)) is not None:
            return linkage, names
    return "bare", {}
