"""Describing a binary's kernels and variables, from its symbols, from ptxas's report and from the source."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from jitcache.core.binary import Binary
from jitcache.core.cxx.parameter import Field, Param
from jitcache.core.kernel import Kernel, Kernels, Variable
from jitcache.errors import UsageError
from jitcache.toolchain.binary import binaries, params
from jitcache.toolchain.binary.binaries import KernelInfo
from jitcache.toolchain.binary.demangle import demangle, split_function
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.declarations import Declaration
from jitcache.toolchain.ptx.accesses import with_accesses
from jitcache.toolchain.ptx.variables import describe_variables, with_uses
from jitcache.toolchain.ptx.writes import with_writes

#: How the names of the toolkit's variables, and of our own, start.
_LIBRARY = re.compile(r"(?:cub|thrust|cuda|cooperative_groups|nv|nvcuda|std|jitcache_probe)::|__cccl_")
_RESOURCES = ("registers", "shared_bytes", "local_bytes", "spill_bytes")
_REPORT = re.compile(r"^(?:ptxas info .*|(?:ptxas +\.)? +\d+ bytes stack frame.*)\n?", re.MULTILINE)


def from_symbol(symbol: str, info: KernelInfo) -> Kernel:
    """A kernel with the parameter types that are mangled in its symbol. Under `extern "C"` they are unknown."""
    name, types = split_function(demangle(symbol)) or (symbol, [])
    if len(types) != len(info.sizes):
        found = tuple(params.unknown(size) for size in info.sizes)
    else:
        aggregates = info.aggregates or (False,) * len(types)
        found = tuple(
            params.describe(text, size, None, "struct" if aggregate and not params.is_dependent(text) else None)
            for text, size, aggregate in zip(types, info.sizes, aggregates, strict=True)
        )
    return Kernel(
        name, symbol, found, registers=info.registers, shared_bytes=info.shared_bytes, local_bytes=info.local_bytes
    )


def with_resources(kernels: Iterable[Kernel], report: str) -> list[Kernel]:
    """Add the registers, memory and spills that `ptxas -v` reported. Of several archs, the last counts."""
    usage: dict[str, dict[str, Any]] = {}
    for block in report.split("Compiling entry function '")[1:]:
        symbol = block.partition("'")[0]
        local = re.search(
            rf"properties for {re.escape(symbol)}\s.*?(\d+) bytes stack frame, (\d+) bytes spill", block, re.DOTALL
        )
        if used := re.search(r"Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?", block):
            figures = (used[1], used[2] or 0, *(local.groups() if local else (0, 0)))
            usage[symbol] = dict(zip(_RESOURCES, map(int, figures), strict=True))
    return [kernel._replace(**usage.get(kernel.symbol, {})) for kernel in kernels]


def with_effects(kernels: Iterable[Kernel], contents: Sequence[binaries.Contents]) -> list[Kernel]:
    """Add what each kernel may write, and where it loads and stores, from the PTX of each arch."""
    kernels = with_writes(kernels, [arch.functions for arch in contents])
    return with_accesses(kernels, [(arch.functions, arch.shared) for arch in contents])


def without_report(log: str) -> str:
    """Remove the lines that `ptxas -v` printed."""
    return _REPORT.sub("", log)


def variable_names(symbols: Iterable[str]) -> dict[str, str]:
    """The symbol of each device variable by its C++ name, for those where the two differ."""
    named = ((demangle(symbol), symbol) for symbol in symbols)
    return {name: symbol for name, symbol in named if name != symbol and not _LIBRARY.match(name)}


def own_variables(symbols: Iterable[str], state: Collection[str]) -> list[str]:
    """The symbols of the variables whose names `user_state` gave."""
    return [symbol for symbol in symbols if demangle(symbol) in state] if state else []


def with_variables(
    kernels: Iterable[Kernel],
    contents: Sequence[binaries.Contents],
    fields: Mapping[str, Field | None],
    outline: Iterable[Declaration],
) -> tuple[list[Kernel], dict[str, Variable]]:
    """Describe the variables whose types are in `fields`, and add to each kernel those that it uses on any arch."""
    kernels, variables = list(kernels), dict[str, Variable]()
    # PTX does not tell a first value of zero from none.
    initialised = {name for item in outline for name in item.initialised_names()} if fields else set()
    for each in contents:
        own = [symbol for symbol in fields if symbol in each.declared]
        users = with_uses(kernels, each.functions, each.declared, own)
        for symbol, new in describe_variables(own, each.declared, users, each.functions).items():
            initial = "" if new.initial is None and demangle(symbol).partition("<")[0] in initialised else new.initial
            old = variables.get(symbol, new)
            variables[symbol] = new._replace(
                field=fields[symbol], initial=initial, is_single=new.is_single or old.is_single or old.size != new.size
            )
        pairs = zip(kernels, users, strict=True)
        kernels = [old._replace(variables=tuple(dict.fromkeys(old.variables + new.variables))) for old, new in pairs]
    return kernels, variables


def is_users(name: str) -> bool:
    """Whether a variable's name is not a library's, nor that of something which the compiler adds, such as a guard."""
    return not _LIBRARY.match(name) and " for " not in name


def user_state(symbols: Iterable[str], code: str, outline: Iterable[Declaration]) -> tuple[str, ...]:
    """The names of the device variables among `symbols` that the user's masked `code` defines and that can change."""
    names = [name for name in map(demangle, symbols) if is_users(name)]
    if not names:
        return ()
    const_names, pastes_tokens = {item.constant() for item in outline}, "##" in code
    words, const_statics = (cache(partial(read, code)) for read in (_words, static_constants))
    state = []
    for name in dict.fromkeys(names):
        word = re.sub(r"<.*>", "", name).rpartition("::")[2]
        is_const = word in const_names or "$" in word or ("::" in name and word in const_statics())
        if not is_const and (word in words() or (pastes_tokens and not word.startswith("__"))):
            state.append(name)
    return tuple(state)


def _words(code: str) -> set[str]:
    return set(lexer.words(code))


def static_constants(code: str) -> set[str]:
    """The names for which every static variable of that name, in a function or a class, is const."""
    is_const: dict[str, bool] = {}
    for head in re.findall(r"\b(?:const\s+|constexpr\s+)?static\b[^;=(){}]*", code) if "static" in code else ():
        const = always = False
        for token in lexer.tokens(head):
            always = always or token == "constexpr"
            const = always or token == "const" or (const and token != "*")
            is_const[token] = is_const.get(token, True) and const
    return {word for word, const in is_const.items() if const}


def from_image(image: bytes, known: Mapping[str, Kernel] | None = None) -> Binary:
    """Describe a binary that was linked or loaded. `known` has the signatures from its inputs' builds, by symbol."""
    kind = binaries.kind_of(image)
    if kind is None:
        raise UsageError("this is not a cubin, PTX or fatbin. For CUDA C++ source, use SourceModule or build().")
    if kind == "ptx":
        image = image.rstrip(b"\0").removeprefix(b"\xef\xbb\xbf")
    contents = binaries.read(image)
    kernels = []
    for symbol, info in contents.kernels.items():
        kernel = from_symbol(symbol, info)
        earlier = (known or {}).get(symbol)
        if earlier and (sized := _with_sizes(earlier.params, info.sizes)) is not None:
            kernel = kernel._replace(
                name=earlier.name,
                params=sized,
                spill_bytes=earlier.spill_bytes,
                writes=earlier.writes,
                accesses=earlier.accesses,
                defaults=earlier.defaults,
            )
        kernels.append(kernel)
    if contents.functions:
        kernels = with_effects(kernels, [contents])
    return Binary(image, kind, contents.arch, Kernels(kernels), variable_names(contents.variables))


def _with_sizes(known: Sequence[Param], sizes: Sequence[int]) -> tuple[Param, ...] | None:
    """The parameters with a binary's sizes, or None if they have others. In LTO-IR, a struct's size is 0."""
    pairs = list(zip(known, sizes, strict=False))
    fits = len(known) == len(sizes) and all(param.size in (0, size) for param, size in pairs)
    return tuple(param._replace(size=size) for param, size in pairs) if fits else None
