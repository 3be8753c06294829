"""Name expressions for nvcc, which has none of its own. A function that takes each one's address stands in for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from jitcache.toolchain.cxx import constants, instances, lexer
from jitcache.toolchain.cxx.declarations import Declaration
from jitcache.toolchain.cxx.text import decode, encode

NAME_PROBE = "jitcache_name_"
_PROBE_PARAMETER = "jitcache_address"

_DEVICE_DATA = re.compile(r"\(\(\s*(?:device|constant|managed)\s*\)\)")
_PROBE = re.compile(rf'(?P<head>extern "C"[^;]*?{NAME_PROBE}(?P<number>\d+)_[^&]*&)(?P<address>.*?); \}}', re.DOTALL)


def name_probe(index: int, expression: str, salt: str) -> str:
    """A function that takes the address of a name expression. That instantiates it and puts its symbol in the C."""
    pointer = "const volatile void*"
    address = expression.strip().removeprefix("&")
    head = f'extern "C" __device__ void {NAME_PROBE}{index}_{salt}({pointer}* {_PROBE_PARAMETER})'
    return f"{head} {{ *{_PROBE_PARAMETER} = ({pointer})&{address}; }}\n"


def with_expanded_probes(preprocessed: bytes, outline: Sequence[Declaration]) -> bytes:
    """Replace each probe's expression, and put the code that it needs before the probe. See `cxx.instances`."""

    def expanded(probe: re.Match[str]) -> str:
        code, expression = instances.expand(_expression_in(probe), outline, int(probe["number"]))
        return f"{code} {probe['head']}{expression}; }}" if code else probe[0]

    return _with_probes_replaced(preprocessed, expanded)


def _with_probes_replaced(preprocessed: bytes, replace: Callable[[re.Match[str]], str]) -> bytes:
    if (first := preprocessed.find(NAME_PROBE.encode())) < 0:
        return preprocessed
    start = preprocessed.rindex(b'extern "C"', 0, first)
    return preprocessed[:start] + encode(_PROBE.sub(replace, decode(preprocessed[start:])))


def _expression_in(probe: re.Match[str]) -> str:
    """The preprocessor puts line markers round what a system header's macro expands to."""
    return re.sub(r"\n(?:#.*)?", " ", probe["address"])


def without_host_probes(preprocessed: bytes, outline: Sequence[Declaration]) -> tuple[bytes, dict[int, str]]:
    """Keep only the probes of what a library's source has on the device. Also returns `host_expressions`."""
    removed, source = dict[int, str](), preprocessed.partition(NAME_PROBE.encode())[0]

    def kept(probe: re.Match[str]) -> str:
        expression = _expression_in(probe).strip()
        if constants.is_constant(expression):
            names = lexer.identifiers(expression) - lexer.KEYWORDS
            defined, is_on_device = [], all(re.search(rb"\b%s\b" % encode(name), source) for name in names)
        else:
            name = instances.split(expression)[0].rpartition("::")[2]
            named = [(item, item.kernel() or item.host_function()) for item in outline if name in item.tokens]
            defined = [item for item, found in named if found and item.body and f"::{found.name}".endswith(f"::{name}")]
            is_variable = not defined and any(not found and _DEVICE_DATA.search(item.head) for item, found in named)
            is_on_device = is_variable or any(item.is_kernel for item in defined)
        if is_on_device:
            return probe[0]
        removed[int(probe["number"])] = expression if defined else ""
        return ""

    return _with_probes_replaced(preprocessed, kept), removed


def with_stored_probe_spelling(preprocessed: bytes) -> bytes:
    """Rename the probes' parameter to `p`, unless a name expression uses that name itself.

    The keys of stored entries were made with `p`. The main file uses a longer name, which no macro of the user's
    changes.
    """
    code, marker, probes = preprocessed.rpartition(f"{NAME_PROBE}0_".encode())
    if not marker or re.search(rb"\bp\b", probes):
        return preprocessed
    return code + marker + probes.replace(_PROBE_PARAMETER.encode(), b"p")


def probed_symbols(lowered_c: str, count: int) -> list[str | None]:
    """The symbol whose address each of the first `count` name probes takes, or None where it is missing."""
    found = re.finditer(rf"{NAME_PROBE}(\d+)_\w+\(\s*[^;{{]*\{{[^=]*=([^;]*);", lowered_c)
    symbols = {int(match[1]): re.findall(r"[A-Za-z_$][\w$]*", match[2])[-1] for match in found}
    return [symbols.get(index) for index in range(count)]
