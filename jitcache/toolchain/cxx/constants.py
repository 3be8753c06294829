"""Name expressions that ask for the value of a constant expression, as `constexpr(TILE / 2)` does.

Such a name stands for an instance of an empty kernel template, whose arguments spell the value. So its symbol is the
answer, and is cached, recorded and shipped as that of any name expression is.
"""

from __future__ import annotations

import math
import re

from jitcache.core.cxx.types import SCALARS
from jitcache.errors import ArgumentError
from jitcache.toolchain.cxx.brackets import is_balanced
from jitcache.toolchain.cxx.lexer import Source, token_spans
from jitcache.toolchain.cxx.text import clean

_PREFIX = "constexpr("
_BOOL, _SIGNED, _UNSIGNED, _POSITIVE, _NEGATIVE, _NAN = range(6)
#: The exponent of infinity, which is beyond any double's.
_INFINITE = 4096

_INTEGERS = " ".join(
    f"constexpr @number @of({name} @x) {{ return {{{_SIGNED if SCALARS[name].kind == 'signed' else _UNSIGNED}, "
    "(unsigned long long)@x, 0}; }"
    for name in ("int", "unsigned int", "long", "unsigned long", "long long", "unsigned long long")
)
# A float is scaled by powers of two until it is a whole number of 53 bits, which C++11 can do at compile time.
_CODE = f"""
struct @number {{ int @kind; unsigned long long @bits; int @exponent; }};
constexpr @number @scaled(int @kind, double @x, int @e) {{
    return @x == 0 ? @number{{@kind, 0, 0}}
        : @x > 1.7976931348623157e308 ? @number{{@kind, 1, {_INFINITE}}}
        : @x >= 1e30 ? @scaled(@kind, @x / 4294967296.0, @e + 32)
        : @x < 1 ? @scaled(@kind, @x * 4294967296.0, @e - 32)
        : @x >= 9007199254740992.0 ? @scaled(@kind, @x / 2, @e + 1)
        : @x < 4503599627370496.0 ? @scaled(@kind, @x * 2, @e - 1)
        : @number{{@kind, (unsigned long long)@x, @e}};
}}
constexpr @number @of(double @x) {{
    return @x != @x ? @number{{{_NAN}, 0, 0}}
        : __builtin_copysign(1.0, @x) < 0 ? @scaled({_NEGATIVE}, -@x, 0) : @scaled({_POSITIVE}, @x, 0);
}}
constexpr @number @of(bool @x) {{ return {{{_BOOL}, @x, 0}}; }}
{_INTEGERS}
template <class @T> @number @of(@T*) = delete;
@number @of(...) = delete;
template <class @T, bool = __is_enum(@T)> struct @integer {{}};
template <class @T> struct @integer<@T, true> {{ typedef __underlying_type(@T) @type; }};
template <class @T, class @I = typename @integer<@T>::@type> constexpr @number @of(@T @x) {{ return @of((@I)@x); }}
template <int, unsigned long long, int> __attribute__((global)) void @value() {{}}
"""


def name_of(expression: str) -> str:
    """The name expression that asks for an expression's value. Raises `ArgumentError` if that is not one expression."""
    source = Source(clean(expression))
    text = _without_comments(source)
    is_closed = all(is_balanced(source.masked, opener) for opener in "([{")
    if not text or not is_closed or source.directives or source.ambiguity:
        raise ArgumentError(f'{expression!r} is not one C++ expression, such as "TILE / 2"')
    return f"{_PREFIX}{text})"


def _without_comments(source: Source) -> str:
    spans = token_spans(source.masked)
    gaps = (" " * (at > 0 and spans[at - 1][1] < spans[at][0]) for at in range(len(spans)))
    return "".join(gap + source.spliced[slice(*span)] for gap, span in zip(gaps, spans, strict=True))


def is_same(given: str, name: str) -> bool:
    """Whether a name expression that a build was given asks what `name` does."""
    return is_constant(given) and name in (given, name_of(given[len(_PREFIX) : -1]))


def is_constant(name: str) -> bool:
    """Whether a name expression asks for a value."""
    return name.startswith(_PREFIX)


def expand(name: str, number: int) -> tuple[str, str]:
    """The code that must follow the source for the `number`th name expression, and the instance that it then names."""
    scope, result = f"jitcache_probe::jitcache_{number}", f"jitcache_result_{number}"
    code = f"namespace @probe {{ namespace @{number} {{ {' '.join(_CODE.split())} }} }}".replace("@", "jitcache_")
    value = f"({name.removeprefix('constexpr')})"
    code += f"\nconstexpr auto {result} = {scope}::jitcache_of{value};"
    members = ", ".join(f"{result}.jitcache_{member}" for member in ("kind", "bits", "exponent"))
    return code, f"{scope}::jitcache_value<{members}>"


def value_in(symbol: str) -> bool | int | float:
    """The value that the symbol of such a name expression spells."""
    kind, bits, exponent = (int(text.replace("n", "-")) for text in re.findall(r"L[iy](n?\d+)E", symbol))
    if kind in (_BOOL, _SIGNED, _UNSIGNED):
        return bool(bits) if kind == _BOOL else bits - (bits >> 63 << 64 if kind == _SIGNED else 0)
    size = math.nan if kind == _NAN else math.inf if exponent == _INFINITE else math.ldexp(bits, exponent)
    return -size if kind == _NEGATIVE else size
