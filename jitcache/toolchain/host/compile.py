"""The later stages of an object's build: its key, compiling it with its entries, and describing it."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from jitcache.core import log
from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernel, Kernels, Library
from jitcache.toolchain import diagnostics
from jitcache.toolchain.backend import KeyMaterial
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.host import entries
from jitcache.toolchain.host.entries import EntryWriter
from jitcache.toolchain.host.exports import Export, host_templates
from jitcache.toolchain.host.signatures import host_functions, read_forms, takes_streams
from jitcache.toolchain.host.state import host_state
from jitcache.toolchain.host.steps import Steps
from jitcache.toolchain.host.unit import ObjectUnit
from jitcache.toolchain.nvcc import key, trimmed
from jitcache.toolchain.nvcc.compile import Output
from jitcache.toolchain.nvcc.signatures import read_signatures
from jitcache.toolchain.nvcc.unit import Pass
from jitcache.toolchain.process import ProcessResult

#: What the code that nvcc generates for the host needs of the headers, and the object that starts up `std::cout`.
_GENERATED_CODE_NAMES = (
    *("cudaError", "cudaError_t", "cudaStream_t", "cudaKernel_t", "cudaLaunchKernel", "cudaSuccess", "atexit"),
    *("__cudaGetKernel", "__cudaLaunchKernel_helper", "__cudaPopCallConfiguration", "textureReference", "__ioinit"),
    # It also defines CUDA's own mathematical functions, such as `rsqrt`, by these.
    *("exit", "sqrt", "fabs", "floor", "fmod", "sin", "cos", "log", "exp", "exp2", "log2", "erfc", "copysign"),
    *("__isnan", "__isinf", "__finite", "__signbit", "round", "log1p"),
)
_WRITES_VARIABLES = ("cudaMemcpyToSymbol", "cudaGetSymbolAddress")


class ObjectOutput(NamedTuple):
    """A compiled object. `exports` are those that have an entry, by their numbers."""

    image: bytes
    steps: Steps
    exports: Mapping[int, Export]
    result: ProcessResult


def key_material(unit: ObjectUnit) -> KeyMaterial:
    """The fields of both sides' keys, and the host compiler's. Another source's name expressions are left out."""
    host, materials = unit.host, []
    request, elsewhere = host.command.request, host.passes[0].text.host_expressions
    own = tuple(text for at, text in enumerate(request.name_expressions) if elsewhere.get(at) != "")
    for each in unit.units:
        command = each.command._replace(request=each.command.request._replace(name_expressions=own))
        materials.append(key.key_material(each._replace(runner=each.runner._replace(command=command))))
    fields = [*filter(None, elsewhere.values()), "", *host.host.target_flags()]
    fields += map(host.command.context.digest, unit.host_tools())
    # Which functions get an entry depends on the file that each is in.
    fields += (f"{export.name} {export.is_shared}" for export in unit.writer.exports)
    if "-g" in host.dry_run.steps[-1]:
        fields.append(os.getcwd())
        materials.append(materials[0]._replace(fields=[host.passes[0].text.render()]))
    return materials[0]._replace(
        fields=[*map(encode, fields), *(field for each in materials for field in each.fields)],
        log="".join(dict.fromkeys(each.log for each in materials)),
    )


def _seed(unit: ObjectUnit) -> int:
    return zlib.crc32(b"".join(each.key_of(each.passes[0]) for each in unit.units))


def compile_object(unit: ObjectUnit) -> ObjectOutput:
    """Compile with trimmed headers, and if that fails with whole ones. An entry that does not compile is left out."""
    host, device, seed = unit.host, unit.device, _seed(unit)
    steps, exports = Steps(host, device, seed), dict(enumerate(unit.writer.exports, 1))
    passes = [(each, one) for each in unit.units for one in each.passes]
    headers = trimmed.trimmed_together(passes, _GENERATED_CODE_NAMES)

    def device_text(each: Pass) -> bytes:
        """The device's pass must see a use of each function that may launch a kernel, so as to compile the kernel."""
        numbers = {export.identity: number for number, export in exports.items() if not export.is_emitted}
        if not (device and numbers):
            return each.text.render(trimmed=headers)
        writer = EntryWriter(each.text, device.command)
        own = {numbers[export.identity]: export for export in writer.exports if export.identity in numbers}
        return writer.render(own, seed, headers)

    while True:
        result = steps.compile(unit.writer.render(exports, seed, headers), device_text)
        printed = "".join(each.result.stderr for each in steps.device_outputs) + result.stderr
        if headers and trimmed.must_repeat_whole(host, result._replace(stderr=printed)):
            headers = {}
        elif result.status > 0 and (rest := entries.without(exports, entries.numbers_in(result.stderr))) is not None:
            log.info("some functions of %s cannot be called: %s", host.command.request.filename, result.stderr)
            exports = rest
        else:
            break
    host.runner.check(result, f"nvcc could not compile {host.command.request.filename}")
    return ObjectOutput(host.runner.read_output(steps.output_file, result), steps, exports, result)


def describe_object(unit: ObjectUnit, output: ObjectOutput) -> Binary:
    """Describe an object's kernels, host functions and variables."""
    host, (image, steps, exports, result) = unit.host, output
    request, text, outline = host.command.request, host.passes[0].text, host.passes[0].outline
    binary = Binary(image, "object", host.arch, Kernels(), {}, compiler=host.runner.compiler)
    if unit.device:
        binary = read_signatures(unit.device, Output(image, steps.device_outputs, "bare"))
    symbols, on_device = binaries.host_symbols(image), binary.kernels
    forms = read_forms(each.name for each in symbols)
    functions = host_functions(forms, exports, _seed(unit), on_device.values(), text.marked_source, steps.symbols_of)
    asked = ((export.request[0], functions[number]) for number, export in exports.items() if export.request)
    symbols_of: dict[str, list[str]] = {}
    for position, function in asked:
        symbols_of.setdefault(request.name_expressions[position], []).append(function.symbol)
    names = {**binary.names, **{expression: found[0] for expression, found in symbols_of.items() if len(found) == 1}}
    variables = on_device.variables
    if any(each.name.startswith(_WRITES_VARIABLES) for each in symbols):
        variables = {symbol: each._replace(is_single=True) for symbol, each in variables.items()}
    # Two spellings of one instance have an entry each, of which the first is listed.
    with_streams = takes_streams(forms)
    keys = {number: (each.name, each.params, number in with_streams) for number, each in functions.items()}
    distinct = {keys[number]: each for number, each in reversed(functions.items())}
    listed = {each.symbol: distinct[keys[number]].symbol for number, each in functions.items()}
    names = {expression: listed.get(symbol, symbol) for expression, symbol in names.items()}
    called, last = list[Kernel](), list[Kernel]()
    for (name, params, has_stream), each in reversed(distinct.items()):
        if is_twin := has_stream and (name, params, False) in distinct:  # Only its stream tells it from an overload.
            names[f"{name}({', '.join([*(param.type for param in params), 'cudaStream_t'])})"] = each.symbol
        (last if is_twin else called).append(each)
    templates = [*on_device.templates, *host_templates(outline, text.includes, [t.name for t in on_device.templates])]
    state = host_state(symbols, text.user_code)
    library = Library(state=tuple(name for name in state if name not in binary.state))
    messages = diagnostics.with_source_lines(result.stderr, request, host.command.names.source)
    new = (each.text for each in diagnostics.parse_log(messages) if each.text.strip() not in binary.log)
    return binary._replace(
        target="object",
        arch=host.arch,
        kernels=Kernels([*on_device.values(), *called, *last], names, templates, variables, library=library),
        names=names,
        log=binary.log + "".join(new),
    )
