"""Asking NVRTC for the types of kernels and variables.

NVRTC reports the symbol of any name expression. A probe is the name expression of an instance of our own template,
whose argument is a function type. The probe's symbol therefore spells out the types of that function's parameters.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from jitcache.core.cxx.parameter import Field, Param
from jitcache.core.cxx.type_names import split_commas
from jitcache.core.kernel import Kernel
from jitcache.toolchain import diagnostics
from jitcache.toolchain.binary import params
from jitcache.toolchain.binary.binaries import Contents, KernelInfo
from jitcache.toolchain.binary.demangle import demangle, split_function
from jitcache.toolchain.binary.describe import from_symbol
from jitcache.toolchain.signatures.guesses import KernelGuesses


def prefixed(code: str) -> str:
    """The code with `jitcache_` for each `@`. That keeps our names apart from the user's macros."""
    return code.replace("@", "jitcache_")


_NAMESPACE = prefixed("@probe")
#: What is appended to the source when it has probes. `@made_of` gives an enum's integer, or `@struct` for a class.
#: For a kernel's address, `@of` lists the parameters and then what each is made of. For a variable's, it is a `@field`.
SUPPORT_CODE = prefixed("""#line 1 "@probe"

namespace @probe {
struct @struct {};
template <class @T, bool = __is_enum(@T), bool = __is_class(@T) || __is_union(@T)>
struct @made_of { typedef @T @type; };
template <class @T> struct @made_of<@T, true, false> { typedef __underlying_type(@T) @type; };
template <class @T> struct @made_of<@T, false, true> { typedef @struct @type; };
template <unsigned long long...> struct @list {};
template <class @T, unsigned long long... @N> struct @array { typedef @T @item; typedef @list<@N...> @bounds; };
template <class @T, unsigned long long @M, unsigned long long... @N>
struct @array<@T[@M], @N...> : @array<@T, @N..., @M> {};
template <class @T, unsigned long long @offset, class @I = typename @array<@T>::@item> struct @field {
    typedef @list<@offset, sizeof(@I), alignof(@I)> @place;
    typedef typename @made_of<@I>::@type @underlying;
    typedef void @type(@place, typename @array<@T>::@bounds, @I, @underlying);
    typedef void @unnamed(@place, typename @array<@T>::@bounds, @underlying, @underlying);
};
template <class @T> struct @of { typedef void @type(@T); };
template <class @T> struct @of<@T*> : @field<@T, 0> {};
template <class... @A> struct @of<void (*)(@A...)> { typedef void @type(@A..., typename @made_of<@A>::@type...); };
#if __cplusplus >= 201402L
template <class @T> __device__ char @signature;
#else
template <class @T> __global__ void @signature() {}
#endif
}
""")
#: What diagnostics call the support code, and the list of name expressions that NVRTC appends after it.
FILE_NAMES = (_NAMESPACE, "__nv_name_map")
#: A probe in PTX: a variable, or before C++14 an empty kernel, with any comment or prototype that names it.
_PTX_PROBE = re.compile(
    rb"^(?:\t// \.\w+\t|(?:\.\w+ )*\.global \.align 1 \.[bu]8 |(?:\.\w+ )*\.entry )_ZN14jitcache_probe[\w$]+"
    rb"(?:;|\s*\(\s*\)\s*(?:;|\{\s*ret;\s*\}))?\n",
    re.MULTILINE,
)

#: Takes code to append to the source, and name expressions. Returns their symbols, or None if that does not compile.
Ask = Callable[[str, Sequence[str]], Mapping[str, str] | None]


class ProbeResult(NamedTuple):
    """What NVRTC answered for one kernel."""

    #: The kernel's name, as it was given to `signature_of`.
    name: str
    #: The types of its parameters, and then what each is made of.
    types: list[str]


def question(function_type: str) -> str:
    """The probe for the parameter types of a function type."""
    return f"&{_NAMESPACE}::jitcache_signature<{function_type}>"


def answer(symbol: str) -> list[str]:
    """The types in the symbol of a `question`. There are none if it cannot be read."""
    inner = re.search(r"jitcache_signature<(void ?\(.*\))>", demangle(symbol))
    return (split_function(inner[1]) or ("", []))[1] if inner else []


def integers(listed: str) -> list[int]:
    """The numbers in a type of an answer that is a `@list`."""
    return [int(number.rstrip("ul")) for number in split_commas(listed.partition("<")[2][:-1])]


def underlying(made_of: str) -> str:
    """What `params.describe` takes as `underlying`, from a type of an answer that `@made_of` gave."""
    return "struct" if made_of.endswith("jitcache_struct") else made_of


def address_of(name: str) -> str:
    """The name expression that gives the symbol of a kernel or variable."""
    return "&" + name.strip().removeprefix("&")


def signature_of(name: str) -> str:
    """The probe for the parameters of a kernel, or for the type of a variable's address."""
    return _parameters_of(f"decltype({address_of(name)})")


def _parameters_of(pointer_type: str) -> str:
    return question(f"{_NAMESPACE}::jitcache_of<{pointer_type}>::jitcache_type")


def is_probe(symbol: str) -> bool:
    """Whether a symbol belongs to a probe, and not to the user's code."""
    return _NAMESPACE in symbol


def is_mentioned(name: str, log: str) -> bool:
    """Whether a diagnostic quotes the probe of this kernel or variable."""
    return f"decltype({address_of(name)})" in log


def results(symbols: Mapping[str, str], probed: Iterable[str]) -> dict[str, ProbeResult]:
    """The result of each kernel's probe by the kernel's symbol, given the symbol of each name expression."""
    return {
        symbols[address]: ProbeResult(address[1:], answer(symbols[signature_of(address)]))
        for address in map(address_of, probed)
        if address in symbols
    }


def kernels_to_probe(contents: Contents, probed: Container[str]) -> list[Kernel]:
    """The kernels that have not been probed, and whose symbols leave a parameter's type unknown."""
    kernels = (from_symbol(s, info) for s, info in contents.kernels.items() if s not in probed and not is_probe(s))
    return [kernel for kernel in kernels if any(map(_is_unresolved, kernel.params))]


def among_overloads(kernel: Kernel, guesses: KernelGuesses, ask: Ask) -> dict[str, ProbeResult]:
    """Like `results`, for a kernel with C linkage whose name is overloaded. A cast picks it, which NVRTC confirms."""
    name = guesses.qualified(kernel.name)
    for pointer_type in guesses.pointer_types.get(name, ()) if kernel.name == kernel.symbol else ():
        address, parameters = f"static_cast<{pointer_type}>(&{name})", _parameters_of(pointer_type)
        if (symbols := ask("", [address, parameters])) and symbols[address] == kernel.symbol:
            return {kernel.symbol: ProbeResult(name, answer(symbols[parameters]))}
    return {}


def _is_unresolved(param: Param) -> bool:
    return param.kind == "unknown" or param.element == "?" or params.has_expression(param.type)


def describe_kernel(symbol: str, info: KernelInfo, result: ProbeResult | None, guesses: KernelGuesses) -> Kernel:
    """A kernel with the parameter types that its probe or its symbol gives, and the names that the source gives."""
    kernel, count = from_symbol(symbol, info), len(info.sizes)
    name, found = result.name if result and kernel.name == symbol else kernel.name, kernel.params
    if result and len(result.types) == 2 * count:
        columns = zip(result.types[:count], result.types[count:], info.sizes, strict=True)
        found = tuple(params.describe(text, size, None, underlying(made_of)) for text, made_of, size in columns)
    named = zip(found, guesses.parameter_names(name, count), strict=True)
    return kernel._replace(name=name, params=tuple(param._replace(name=label) for param, label in named))


def field_in(types: Sequence[str], name: str | None, unnamed: str = "?") -> tuple[Field, int]:
    """A field and its alignment, from the answer about a `@field`. `unnamed` is the type's name if it has none."""
    place, bounds, text, made_of = types
    offset, size, alignment = integers(place)
    param = params.describe(unnamed if underlying(text) == "struct" else text, size, name, underlying(made_of))
    return Field(param, offset, tuple(integers(bounds))), alignment


def variable_types(variables: Mapping[str, str], symbols: Mapping[str, str], ask: Ask) -> dict[str, Field]:
    """The type of each variable by its symbol, given its name. `symbols` may hold some answers already."""
    questions = {symbol: signature_of(name) for symbol, name in variables.items()}
    if missing := [each for each in questions.values() if each not in symbols]:
        symbols = {**symbols, **(ask("", missing) or {})}
    answers = {symbol: answer(symbols[each]) for symbol, each in questions.items() if each in symbols}
    fields = {symbol: field_in(types, None)[0] for symbol, types in answers.items() if len(types) == 4}
    return {symbol: field for symbol, field in fields.items() if field.param.kind != "unknown"}


def without_probes(ptx: bytes) -> bytes:
    """The PTX without the probes, which no code refers to. It is empty if a probe has a form that is not known."""
    if _NAMESPACE.encode() not in ptx:
        return ptx
    rest = _PTX_PROBE.sub(b"", ptx)
    return b"" if _NAMESPACE.encode() in rest else rest


def without_probe_errors(log: str, name_expressions: Iterable[str]) -> str:
    """Remove the errors that a broken source causes in the probes. Errors in these `name_expressions` stay."""
    errors = diagnostics.errors_in(log)
    kept_lines = {f"#pragma nv_mangled_name {address_of(name)}" for name in name_expressions}
    ours = [item for item in errors if item.file in FILE_NAMES and item.quoted_line not in kept_lines]
    if len(ours) in (0, len(errors)):
        return log
    for item in ours:
        log = log.replace(item.text, "", 1)
    log = diagnostics.without_warnings(log, lambda item: item.file in FILE_NAMES)
    count = len(errors) - len(ours)
    return re.sub(r"(?m)^\d+ errors(?= detected)", "1 error" if count == 1 else f"{count} errors", log)
