"""The last stage of an object's build: describing its kernels, host functions and variables."""

from __future__ import annotations

from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernel, Kernels, Library
from jitcache.toolchain import diagnostics
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.host.compile import ObjectOutput, seed_of
from jitcache.toolchain.host.exports import host_templates
from jitcache.toolchain.host.signatures import host_functions, read_forms, takes_streams
from jitcache.toolchain.host.state import host_state
from jitcache.toolchain.host.unit import ObjectUnit
from jitcache.toolchain.nvcc.compile import Output
from jitcache.toolchain.nvcc.signatures import read_signatures

_WRITES_VARIABLES = ("cudaMemcpyToSymbol", "cudaGetSymbolAddress")


def describe_object(unit: ObjectUnit, output: ObjectOutput) -> Binary:
    """Describe an object's kernels, host functions and variables."""
    host, (image, steps, exports, result) = unit.host, output
    request, text, outline = host.command.request, host.passes[0].text, host.passes[0].outline
    binary = Binary(image, "object", host.arch, Kernels(), {}, compiler=host.runner.compiler)
    if unit.device:
        binary = read_signatures(unit.device, Output(image, steps.device_outputs, "bare"))
    symbols, on_device = binaries.host_symbols(image), binary.kernels
    forms = read_forms(each.name for each in symbols)
    functions = host_functions(forms, exports, seed_of(unit), on_device.values(), text.marked_source, steps.symbols_of)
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
