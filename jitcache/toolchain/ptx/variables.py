"""Reads a module's variables from its PTX: their memory, their first values, and which kernels use them."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jitcache.core.kernel import Kernel, Variable
from jitcache.toolchain.ptx.parser import Function

_DECLARATION = re.compile(
    r"^(?:\.(?:visible|weak|common)\s+)*\.(?P<space>global|const)\s(?P<type>[^;=\[]*?)(?P<symbol>[\w$]+)\s*"
    r"(?:\[(?P<count>\d*)\]\s*)?(?:=(?P<initial>[^;]*))?;",
    re.MULTILINE,
)
_DYNAMIC_SHARED = re.compile(r"\.extern\s+\.shared\s[^;\[]*?([\w$]+)\s*\[\s*\]")
_SYMBOL = re.compile(r"(?<![\w.$%])[A-Za-z_$][\w$]*")


class Declared(NamedTuple):
    """A variable as PTX declares it."""

    is_constant: bool
    size: int
    #: The text of its first value. PTX leaves out zeros.
    initial: str


def declared_variables(text: str) -> dict[str, Declared]:
    """The variables that PTX with no comments defines, by their symbols."""
    found = {}
    for match in _DECLARATION.finditer(text):
        bits = re.search(r"\.[busf](\d+)\b", match["type"])
        size = (int(bits[1][:4]) // 8 if bits else 0) * int((match["count"] or "1")[:20])
        found[match["symbol"]] = Declared(match["space"] == "const", size, match["initial"] or "")
    return found


def dynamic_shared(text: str) -> list[str]:
    """The symbols of the `extern __shared__` arrays in PTX that has no comments."""
    return _DYNAMIC_SHARED.findall(text)


def with_uses(
    kernels: Iterable[Kernel], functions: Iterable[Function], declared: Mapping[str, Declared], own: Collection[str]
) -> list[Kernel]:
    """Add to each kernel the variables among `own` that it can reach. A call through a pointer can reach any."""
    if not own:
        return list(kernels)
    texts = {symbol: each.initial for symbol, each in declared.items()} | {each.name: each.body for each in functions}
    named = {symbol: texts.keys() & set(_SYMBOL.findall(text)) for symbol, text in texts.items()}
    found = []
    for kernel in kernels:
        reached, left = {kernel.symbol}, [kernel.symbol]
        while left:
            left += (new := named.get(left.pop(), set()) - reached)
            reached |= new
        calls_pointer = any(".callprototype" in texts.get(symbol, "") for symbol in reached)
        found.append(kernel._replace(variables=tuple(each for each in own if calls_pointer or each in reached)))
    return found


def describe_variables(
    own: Iterable[str], declared: Mapping[str, Declared], kernels: Iterable[Kernel], functions: Iterable[Function]
) -> dict[str, Variable]:
    """Describe the variables `own`, but for their types. The `kernels` have their `variables` and `writes`."""
    changed: set[str] = set()
    for kernel in kernels:
        if not kernel.writes or kernel.writes.elsewhere or kernel.writes.leaks_variable:
            changed.update(kernel.variables)
    # The address of a function means nothing in another module, and any variable could hold one.
    has_function_pointers = any(".callprototype" in each.body for each in functions)
    addressed = {symbol for each in declared.values() for symbol in _SYMBOL.findall(each.initial)}
    found = {}
    for symbol in own:
        is_constant, size, initial = declared[symbol]
        has_addresses = has_function_pointers or bool(_SYMBOL.search(initial))
        is_single = has_addresses or symbol in addressed or (symbol in changed and not is_constant)
        digest = f"{zlib.crc32(initial.strip().encode()):08x}" if initial else None
        found[symbol] = Variable(None, size, is_constant, digest, is_single)
    return found
