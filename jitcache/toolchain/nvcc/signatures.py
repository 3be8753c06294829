"""The last stage of an nvcc build: describing the binary, from the PTX and the lowered C that nvcc kept."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from jitcache.core.binary import Binary
from jitcache.core.cxx.parameter import Field
from jitcache.core.cxx.template import KernelTemplate
from jitcache.core.kernel import Kernel, Kernels
from jitcache.errors import CompileError
from jitcache.toolchain import arch, diagnostics
from jitcache.toolchain.binary import binaries, describe
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx.declarations import Declaration
from jitcache.toolchain.cxx.templates import kernel_templates
from jitcache.toolchain.cxx.text import readable
from jitcache.toolchain.nvcc.compile import Output
from jitcache.toolchain.nvcc.evaluator import Evaluator
from jitcache.toolchain.nvcc.unit import Unit
from jitcache.toolchain.signatures.layouts import merge_archs, with_field_layouts, with_layouts
from jitcache.toolchain.signatures.lowered_c import LoweredC
from jitcache.toolchain.signatures.lowered_types import LoweredTypes
from jitcache.toolchain.signatures.name_probes import probed_symbols
from jitcache.toolchain.signatures.probe import is_probe


def read_signatures(unit: Unit, output: Output) -> Binary:
    """Describe the kernels and variables of every pass. Raises `CompileError` for a name expression that is neither."""
    request = unit.command.request
    kernels: list[Kernel] = []
    names: dict[str, str] = {}
    state: list[str] = []
    fields: dict[str, Field | None] = {}
    declarations: list[Declaration] = []
    templates: dict[str, KernelTemplate] = {}
    all_contents = []
    archs = sorted(unit.dry_run.virtual_archs, key=arch.number)
    for each, compiled, virtual in zip(unit.passes, output.passes, archs, strict=True):
        lowered = LoweredC(readable(compiled.lowered_device_code), readable(compiled.lowered_stubs))
        contents = binaries.read_ptx(compiled.ptx)
        all_contents.append(contents)
        code = each.text.forced_user_code() + each.text.user_code
        outline = [*each.text.outline(forced=True), *each.outline]
        declarations += outline
        state += describe.user_state(contents.variables, code, outline)
        own = describe.own_variables(contents.variables, state)
        evaluator = Evaluator(unit, each, virtual, output.linkage)
        types = LoweredTypes(lowered, code, evaluator, own)
        complete = partial(with_layouts, describe=types.layout, is_unsigned=_unsigned_characters(unit))
        found = (k for k in _kernels(lowered, types, contents if compiled.ptx else None) if not is_probe(k.symbol))
        kernels = merge_archs(kernels, evaluator.with_defaults(complete(found), outline))
        typed = {name: known for name in own if (known := types.variable(name, contents.declared[name].size))}
        typed = with_field_layouts(typed, complete)
        for own_symbol in own:  # A type that the archs disagree on becomes unknown.
            field = typed.get(own_symbol)
            fields[own_symbol] = field if fields.get(own_symbol, field) == field else None
        names.update(describe.variable_names(contents.variables))
        probed = probed_symbols(lowered.text, len(request.name_expressions))
        for index, (expression, symbol) in enumerate(zip(request.name_expressions, probed, strict=True)):
            if index in each.text.host_expressions:
                continue
            if symbol is None or (compiled.ptx and symbol not in contents.kernels and symbol not in contents.variables):
                message = f"the name expression {expression!r} is not a kernel or a device variable"
                raise unit.runner.error(message, output.passes[0].result)
            if names.setdefault(expression, symbol) != symbol:
                raise CompileError(
                    f"the archs of this fatbin disagree about {expression}: it is {demangle(names[expression])} and "
                    f"{demangle(symbol)}. It must not depend on __CUDA_ARCH__. Or build a cubin for each arch."
                )
        templates.update((template.name, template) for template in kernel_templates(outline, each.text.includes))
    printed = [re.sub(r"(?m)^#\$ .*\n?", "", each.result.stderr) + each.result.stdout for each in output.passes]
    kernels = describe.with_effects(describe.with_resources(kernels, "".join(printed)), all_contents)
    kernels, variables = describe.with_variables(kernels, all_contents, fields, declarations)
    ptx = b"\n".join(each.ptx.rstrip(b"\0") for each in output.passes if each.ptx)  # A pass may make only LTO-IR.
    return Binary(
        output.image,
        request.target,
        unit.arch,
        Kernels(kernels, names, templates.values(), variables),
        names,
        shown_log(unit, printed),
        compiler=unit.runner.compiler,
        state=tuple(dict.fromkeys(state)),
        ptx=ptx if request.target in ("cubin", "fatbin") else b"",
    )


def _kernels(lowered: LoweredC, types: LoweredTypes, ptx: binaries.Contents | None) -> Iterator[Kernel]:
    """The kernels of one pass. The PTX lists them and gives their parameters' sizes, for the targets that have PTX."""
    for symbol in ptx.kernels if ptx else lowered.kernels:
        info = ptx.kernels[symbol] if ptx else None
        if kernel := types.kernel(symbol, info.sizes if info else None):
            yield kernel
        elif info:
            yield describe.from_symbol(symbol, info)


def _unsigned_characters(unit: Unit) -> dict[str, bool]:
    """Whether `char` and `wchar_t` are unsigned, as on Arm. nvcc learns that from the host compiler."""
    flags = unit.dry_run.commands("cicc")[0]
    return {"char": "--unsigned_chars" in flags, "wchar_t": "--unsigned_wchar_t" in flags}


def shown_log(unit: Unit, printed: list[str]) -> str:
    """What the passes printed, without repeats, and without the warnings that nvcc already gave when preprocessing."""
    command = unit.command
    shown = printed if command.reports_resources else map(describe.without_report, printed)
    lines = (line for text in dict.fromkeys(shown) for line in text.splitlines(True))
    messages = "".join(line for line in lines if not (line.startswith("nvcc ") and line in unit.log))
    return diagnostics.with_source_lines(messages, command.request, command.names.source)
