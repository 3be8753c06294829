"""The compile stage of an NVRTC build: compiling with probes for the kernels' signatures."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jitcache.core import log
from jitcache.core.cxx.parameter import Field
from jitcache.core.kernel import Kernel
from jitcache.errors import CompileError
from jitcache.toolchain import diagnostics, sources
from jitcache.toolchain.binary import binaries, describe
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx import directives, instances, linkage
from jitcache.toolchain.cxx.declarations import Declaration
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.nvrtc import pch
from jitcache.toolchain.nvrtc.branches import compiled_outline
from jitcache.toolchain.nvrtc.headers import InMemoryHeaders
from jitcache.toolchain.nvrtc.library import CallResult
from jitcache.toolchain.nvrtc.preprocess import Unit
from jitcache.toolchain.nvrtc.program import Program, leading_includes
from jitcache.toolchain.options import defined_name
from jitcache.toolchain.signatures import probe
from jitcache.toolchain.signatures.guesses import KernelGuesses, variables_in
from jitcache.toolchain.signatures.layouts import with_field_layouts
from jitcache.toolchain.signatures.probed_structs import StructProbes


class Output(NamedTuple):
    """A compiled unit."""

    #: The call that made the image.
    final: CallResult
    #: The call whose PTX describes the image, and what that PTX holds. It is `final` for a cubin or for PTX.
    described: CallResult
    contents: binaries.Contents
    kernels: Sequence[Kernel]
    outline: Sequence[Declaration]
    #: The symbol of each of the request's name expressions.
    symbols: Sequence[str]
    #: As `Binary.state`, and the type of each of those variables by its symbol.
    state: tuple[str, ...]
    variables: Mapping[str, Field | None]


class _Attempt(NamedTuple):
    """The result of compiling with one linkage."""

    linkage: Linkage
    result: CallResult
    #: The kernels whose probes are in the result.
    probed: Sequence[str]


def compile_unit(unit: Unit) -> Output:
    """Compile, with a precompiled header for the leading toolkit headers where that is safe and likely to pay."""
    request, scan = unit.request, unit.scan
    headers = InMemoryHeaders(unit)
    is_unsafe = unit.options.forced or scan.toolkit.includes_user_header or unit.uncacheable
    pch_key = None
    if unit.nvrtc.version >= (12, 8) and not is_unsafe:
        inputs = (leading_includes(unit, request.source), scan.toolkit.digest, *headers.precompilable().items())
        settings = (unit.names.source, unit.arch, unit.target, bool(request.headers), *unit.flags, *unit.folders)
        pch_key = (*settings, *inputs)
    with pch.folder_for(pch_key, len(scan.toolkit)) as pch_folder:
        # A precompiled header is reused only with the same -I flags, so the request's headers are written beside it.
        header_folders = sources.write_headers(request, unit.names, pch_folder or unit.context.folder)
        return _compile(Program(unit, headers, [*header_folders, *unit.folders], pch_folder))


def _compile(program: Program) -> Output:
    unit = program.unit
    guesses = KernelGuesses(unit.scan.sources, set(map(defined_name, unit.given_macros)))
    outline = compiled_outline(program, guesses.outline)
    guessed_variables = variables_in(outline)
    program = program._replace(instances=_instances(unit, outline), variables=set(guessed_variables))
    named = (each for each in program.expressions if not each.startswith("*"))  # The others are known by their symbols.
    # Debug information would name the probes' source, which is not a file. They then get a compile of their own, below.
    wanted = [] if unit.debug else list(dict.fromkeys([*guesses.names, *guessed_variables, *named]))
    # LTO-IR and OptiX-IR cannot be read, so their kernels are described by a compile to PTX.
    target = unit.target if unit.target in ("cubin", "ptx") else "ptx"
    attempt = _compile_with_fallback(program, wanted, target)
    final = described = _check(program, attempt.result, target)
    if target != unit.target:
        final = _check(program, program.compile(attempt.linkage, [], unit.target), unit.target)
    if not final.image:
        message = f'NVRTC made no {unit.target}. For the option -dlto, use target="ltoir".'
        raise CompileError(message, ["nvrtc", *program.flags(unit.target)])
    contents = binaries.read_ptx(described.ptx)
    probes = probe.results(described.symbols, attempt.probed)
    # The names of kernels that macros made, and of instances of templates, are known only now.
    if unprobed := probe.kernels_to_probe(contents, probes):
        names = [guesses.qualified(kernel.name) for kernel in unprobed]
        again = _compile_with_corrections(program, attempt.linkage, names, "ptx")
        probes |= probe.results(again.result.symbols, again.probed) if again.result.succeeded else {}
    ask = functools.partial(program.ask, attempt.linkage, target)
    for kernel in probe.kernels_to_probe(contents, probes):
        probes |= probe.among_overloads(kernel, guesses, ask)
    kernels = [
        probe.describe_kernel(symbol, info, probes.get(symbol), guesses)
        for symbol, info in contents.kernels.items()
        if not probe.is_probe(symbol)
    ]
    structs = StructProbes(unit.scan.sources, ask)
    kernels = _with_defaults(program, attempt.linkage, structs.with_layouts(kernels), guesses.outline)
    state = describe.user_state(contents.variables, unit.code, outline)
    own = describe.own_variables(contents.variables, state)
    names_by_symbol = {symbol: demangle(symbol) for symbol in own if not symbol.startswith("_ZZ")}  # Not the statics.
    typed = with_field_layouts(probe.variable_types(names_by_symbol, described.symbols, ask), structs.with_layouts)
    variables = {symbol: typed.get(symbol) for symbol in own}
    symbols = [final.symbols[probe.address_of(expression)] for expression in program.expressions]
    return Output(
        final=final,
        described=described,
        contents=contents,
        kernels=kernels,
        outline=outline,
        symbols=symbols,
        state=state,
        variables=variables,
    )


def _with_defaults(
    program: Program, chosen: Linkage, kernels: list[Kernel], outline: Sequence[Declaration]
) -> list[Kernel]:
    """Add the kernels' default arguments, which takes one more compile if there are any."""
    if not any("=" in item.tokens and item.is_kernel for item in outline):
        return kernels
    from jitcache.toolchain.signatures import defaults

    files = program.unit.scan.files

    def compile(edits: Sequence[list[defaults.Edit]], code: str) -> tuple[bytes, str]:
        by_path = {
            file.path: [*own, *(linkage.edits_for_cxx_block(file.source) if chosen == "C++" else ())]
            for file, own in zip(files, edits, strict=True)
        }
        result = program.optimised_ptx(chosen, code, by_path)
        return result.ptx if result.succeeded else b"", result.log

    if not defaults.needs_source(kernels, outline):
        return kernels
    sources = [file.source for file in files]
    return defaults.with_defaults(kernels, sources, [directives.code_without(each, False) for each in sources], compile)


def _instances(unit: Unit, outline: Sequence[Declaration]) -> list[instances.Expansion]:
    names = unit.request.name_expressions
    spelled = map(instances.with_long_long, names) if unit.context.uses_long_long else names
    undefined = {d.text.strip() for source in unit.scan.sources for d in source.directives if d.name == "undef"}
    return [instances.expand(name, outline, number, undefined) for number, name in enumerate(spelled)]


def _check(program: Program, result: CallResult, target: str) -> CallResult:
    """Return `result` if the call succeeded, and otherwise raise its errors."""
    if result.succeeded:
        return result
    request, name = program.unit.request, program.unit.names.source
    errors = describe.without_report(probe.without_probe_errors(result.log, program.expressions))
    message = f"NVRTC could not compile {request.filename}"
    raise diagnostics.compile_error(message, request, ["nvrtc", *program.flags(target)], "", errors, name)


def _compile_with_fallback(program: Program, wanted: Sequence[str], target: str) -> _Attempt:
    """Compile, and repeat that without the `extern "C"` block if the block may have made it fail."""
    unit = program.unit
    if unit.linkage == "bare" and linkage.is_malformed(unit.scan.sources[0].code):
        wanted = []  # The errors would be reported in the probes, which follow the source.
    attempt = _compile_with_corrections(program, unit.linkage, wanted, target)
    if unit.linkage == "C" and not attempt.result.succeeded:
        errors = probe.without_probe_errors(attempt.result.log, ())
        codes = [source.code for source in unit.scan.sources]
        if diagnostics.may_blame_linkage(errors, codes):
            log.debug('trying again without extern "C"')
            return _compile_with_corrections(program, linkage.for_retry(codes), wanted, target)
    return attempt


def _compile_with_corrections(program: Program, chosen: Linkage, probed: Sequence[str], target: str) -> _Attempt:
    """Compile, and repeat while the errors come from a probe, or from a wrong guess in the in-memory headers."""
    failures: list[tuple[int, CallResult]] = []
    while not (result := program.compile(chosen, probed, target)).succeeded:
        files = [error.file for error in diagnostics.errors_in(result.log) if error.file]
        if probed and (not files or files[0] in probe.FILE_NAMES):  # A probe must never fail the build.
            unmentioned = [name for name in probed if not probe.is_mentioned(name, result.log)]
            probed = unmentioned if len(unmentioned) < len(probed) else []
            continue
        failures.append((len(files), result))
        if not program.headers.correct(diagnostics.errors_in(probe.without_probe_errors(result.log, ()))):
            # The failure with the fewest errors has only the source's own. But a wrong guess can hide an error about
            # linkage, so a compile in the block is judged by its last failure, which has every correction.
            if chosen != "C":
                _, result = min(reversed(failures), key=lambda failure: failure[0])
            break
    return _Attempt(chosen, result, probed)
