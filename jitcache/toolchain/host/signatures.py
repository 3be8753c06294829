"""Reading the types of host functions from the symbols that `include/entries.hpp` puts in an object."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jitcache.core.cxx.parameter import Field, Param, Struct
from jitcache.core.cxx.type_names import split_commas
from jitcache.core.cxx.types import POINTER_SIZE, Kind
from jitcache.core.kernel import Default, Kernel
from jitcache.toolchain.binary import params
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.templates import function_parameters
from jitcache.toolchain.host.entries import symbol_of
from jitcache.toolchain.host.exports import Export
from jitcache.toolchain.signatures import probe
from jitcache.toolchain.signatures.probed_structs import StructProbes

_DESCRIPTION = re.compile(r"_ZN13jitcache_host8describeILi(\d+)ELm(\d+)ELi(\d+)E")
_CONTAINERS: dict[str, Kind] = {"vector": "sequence", "array": "sequence", "optional": "optional", "tuple": "tuple"}
_NO_NUMBER = re.compile(r"long double|_Float\w+|__float128|decltype\(nullptr\)|.*::\*.*|.* _Complex")
_STREAM = "jitcache_host::stream"
_TEXT = Param(None, "const char*", POINTER_SIZE, "text")

Forms = Mapping[int, Sequence[tuple[str, int]]]


def _shown(name: str) -> str:
    """A type of the standard library as a programmer writes it."""
    name = re.sub(r"\bstd::__\w+::", "std::", name)
    name = re.sub(r"basic_(string(?:_view)?)<char, std::char_traits<char>(?:, std::allocator<char>)?>", r"\1", name)
    return re.sub(r", std::allocator<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>", "", name)


def _param(form: str, leaf: Callable[[Param], Param], is_result: bool) -> Param:
    """The parameter that one of the header's forms describes. `leaf` completes each value that is no container."""
    kind, _, listed = form.removeprefix("jitcache_host::").partition("<")
    name, *rest = split_commas(listed[:-1]) or ["?"]
    if kind in ("nothing", "status"):
        return Param(None, "void" if kind == "nothing" else "cudaError_t", 0)
    if kind == "c_string":
        as_result = _TEXT._replace(kind="optional", layout=Struct(fields=(Field(_TEXT, 0),)))
        return as_result if is_result else params.describe("char const*", POINTER_SIZE)
    if kind == "value" and not _NO_NUMBER.fullmatch(name):
        return leaf(params.describe(name, int(rest[0].rstrip("ul")), None, "struct" if rest[1] == name else rest[1]))
    if kind == "text":
        return _TEXT._replace(type=_shown(name))
    if kind in _CONTAINERS:
        shape = (int(rest.pop().rstrip("ul")),) if kind == "array" else ()
        items = tuple(Field(_param(each, leaf, is_result), 0, shape) for each in rest)
        return Param(None, _shown(name), POINTER_SIZE, _CONTAINERS[kind], layout=Struct(fields=items))
    return params.unknown(None, None, _shown(name))


def read_forms(symbols: Iterable[str]) -> Forms:
    """For each export: its struct, its result and its parameters. Each has its form, and where its default is."""
    found: dict[int, dict[int, tuple[str, int]]] = {}
    for symbol in symbols:
        if match := _DESCRIPTION.match(symbol):
            arguments = demangle(symbol).partition("describe<")[2].removesuffix(">()").split(", ", 3)
            found.setdefault(int(match[1]), {})[int(match[2])] = arguments[-1], int(match[3])
    return {number: [forms[at] for at in sorted(forms)] for number, forms in found.items()}


def _known_layouts(found: Iterable[Param]) -> Iterator[tuple[str, Struct]]:
    """The structs that kernels take by value. nvcc gives those one layout on the host and on the device."""
    for param in found:
        if param.kind == "struct" and param.layout and param.layout.fields is not None:
            yield param.type, param.layout


def host_functions(
    forms: Forms,
    exports: Mapping[int, Export],
    seed: int,
    kernels: Iterable[Kernel],
    source: Source,
    ask: probe.Ask,
) -> dict[int, Kernel]:
    """The signature of each export. `kernels` are the source's, and `ask` runs the host compiler on it."""
    leaves = dict[Param, None]()
    for _, _, *parameters in forms.values():
        for form, _ in parameters:
            _param(form, lambda param: leaves.setdefault(param) or param, False)

    def ask_with_support(code: str, expressions: Sequence[str]) -> Mapping[str, str] | None:
        return ask(f"#undef __device__\n#undef __global__\n#define __device__\n#define __global__\n"
                   f"{probe.SUPPORT_CODE}{code}", expressions)  # fmt: skip

    known = dict(_known_layouts(param for kernel in kernels for param in kernel.params))
    probes = StructProbes([source], ask_with_support, is_host=True, known=known)
    complete = dict(zip(leaves, probes.with_layouts([Kernel("", "", tuple(leaves))])[0].params, strict=True))
    return {
        number: _function(export, symbol_of(number, export, seed), forms[number], complete)
        for number, export in exports.items()
        if number in forms
    }


def _function(export: Export, symbol: str, forms: Sequence[tuple[str, int]], complete: Mapping[Param, Param]) -> Kernel:
    (struct, _), (result, _), *parameters = forms
    name, found, defaults = export.name, [], []
    if export.request and "<" in export.request[1]:
        name += f"<{(struct or export.request[1]).partition('<')[2]}"
    names = itertools.chain(export.parameter_names, itertools.repeat(None))  # A pack stands for any number.
    for at, ((form, declaration), own) in enumerate(zip(parameters, names, strict=False)):
        if form != _STREAM:
            found.append(_param(form, complete.__getitem__, False)._replace(name=own))
            text = declaration and function_parameters(export.declarations[declaration - 1])[at][1]
            defaults.append(Default("..." if "/" in text else text, b"") if text else None)  # It may be a path.
    returned = _param(result, lambda param: param, True)
    return Kernel(name, symbol, tuple(found), defaults=tuple(defaults) if any(defaults) else (), result=returned)


def takes_streams(forms: Forms) -> set[int]:
    """The exports that have a `cudaStream_t` parameter."""
    return {number for number, own in forms.items() if any(form == _STREAM for form, _ in own[2:])}
