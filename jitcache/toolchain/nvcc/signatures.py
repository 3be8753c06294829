"""The last stage of an nvcc build: describing the binary, from the PTX and the lowered C that nvcc kept."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcache.core import log, scratch
from jitcache.core.binary import Binary
from jitcache.core.cxx.template import KernelTemplate
from jitcache.core.kernel import Kernel, Kernels
from jitcache.errors import CompileError
from jitcache.toolchain import arch, diagnostics, options
from jitcache.toolchain.binary import binaries, describe
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx.templates import kernel_templates
from jitcache.toolchain.cxx.text import encode, readable
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.command import stop_word
from jitcache.toolchain.nvcc.compile import Output
from jitcache.toolchain.nvcc.unit import Pass, Unit
from jitcache.toolchain.ptx.writes import with_writes
from jitcache.toolchain.signatures.layouts import merge_archs, with_layouts
from jitcache.toolchain.signatures.lowered_c import LoweredC
from jitcache.toolchain.signatures.lowered_types import LoweredTypes
from jitcache.toolchain.signatures.name_probes import probed_symbols

_ANSWERS = re.compile(rb"jitcache_answersE\[\d+\]\s*=\s*\{([\d\s,]*)\}")


def read_signatures(unit: Unit, output: Output) -> Binary:
    """Describe the kernels and variables of every pass. Raises `CompileError` for a name expression that is neither."""
    request = unit.command.request
    kernels: list[Kernel] = []
    names: dict[str, str] = {}
    state: list[str] = []
    variables: dict[str, str] = {}
    templates: dict[str, KernelTemplate] = {}
    functions = []
    archs = sorted(unit.dry_run.virtual_archs, key=arch.number)
    for each, compiled, virtual in zip(unit.passes, output.passes, archs, strict=True):
        lowered = LoweredC(readable(compiled.lowered_device_code), readable(compiled.lowered_stubs))
        contents = binaries.read_ptx(compiled.ptx)
        functions.append(contents.functions)
        code = each.text.forced_user_code() + each.text.user_code
        outline = [*each.text.outline(forced=True), *each.outline]
        types = LoweredTypes(lowered, code, _Evaluator(unit, each, virtual))
        found = _kernels(lowered, types, contents if compiled.ptx else None)
        kernels = merge_archs(kernels, with_layouts(found, types.layout, _unsigned_characters(unit)))
        names.update(describe.variable_names(contents.variables))
        probed = probed_symbols(lowered.text, len(request.name_expressions))
        for expression, symbol in zip(request.name_expressions, probed, strict=True):
            if symbol is None or (compiled.ptx and symbol not in contents.kernels and symbol not in contents.variables):
                message = f"the name expression {expression!r} is not a kernel or a device variable"
                raise unit.runner.error(message, output.passes[0].result)
            if names.setdefault(expression, symbol) != symbol:
                raise CompileError(
                    f"the archs of this fatbin disagree about {expression}: it is {demangle(names[expression])} and "
                    f"{demangle(symbol)}. It must not depend on __CUDA_ARCH__. Or build a cubin for each arch."
                )
        state += describe.user_state(contents.variables, code, outline)
        own = {symbol for symbol in contents.variables if state and demangle(symbol) in state}
        for symbol, element in types.element_types(own).items():
            variables[symbol] = element if variables.get(symbol, element) == element else "?"
        templates.update((template.name, template) for template in kernel_templates(outline, each.text.includes))
    printed = [re.sub(r"(?m)^#\$ .*\n?", "", each.result.stderr) + each.result.stdout for each in output.passes]
    kernels = with_writes(describe.with_resources(kernels, "".join(printed)), functions)
    ptx = b"\n".join(each.ptx.rstrip(b"\0") for each in output.passes if each.ptx)  # A pass may make only LTO-IR.
    return Binary(
        output.image,
        request.target,
        unit.arch,
        Kernels(kernels, names, templates.values(), describe.of_numbers(variables)),
        names,
        _log(unit, printed),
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


def _log(unit: Unit, printed: list[str]) -> str:
    """What the passes printed, without repeats, and without the warnings that nvcc already gave when preprocessing."""
    command = unit.command
    shown = printed if command.reports_resources else map(describe.without_report, printed)
    lines = (line for text in dict.fromkeys(shown) for line in text.splitlines(True))
    messages = "".join(line for line in lines if not (line.startswith("nvcc ") and line in unit.log))
    return diagnostics.with_source_lines(messages, command.request, command.names.source)


class _Evaluator(NamedTuple):
    """Has nvcc evaluate constant expressions for one pass, as `lowered_types.Compiler` describes."""

    unit: Unit
    own_pass: Pass
    virtual_arch: str

    def evaluate_after(self, code: str, expressions: Sequence[str]) -> dict[str, int]:
        """The code changes only when a type does, so the cache keeps the values, each as 8 bytes, little-endian."""
        unit, text = self.unit, encode(f"namespace jitcache {{\n{code}\n}}\n")
        cache = unit.command.context.header_store
        front_end = [word for word in unit.dry_run.commands("cicc")[0] if word.startswith("--")]
        key = [b"measures 1", *map(encode, (unit.tools.version, *front_end, *expressions)), text]
        data = cache.fetch_index(key) if cache else None
        if not data or len(data) != 8 * len(expressions):
            data = self._compile(text, expressions)
            if cache and data:
                cache.store_index(key, data)
        return _values(expressions, data)

    def evaluate_in_source(self, expressions: Sequence[str]) -> dict[str, int]:
        headers = trimmed.trimmed_headers(self.unit, self.own_pass)
        return _values(expressions, self._compile(self.own_pass.text.render(trimmed=headers), expressions))

    def _compile(self, text: bytes, expressions: Sequence[str]) -> bytes:
        """The bytes of an array that holds the expressions' values. It is empty if they do not compile."""
        command = self.unit.command
        # PTX gives no values for an array of zeros, so this one ends with a 1.
        array = f"__attribute__((device)) unsigned long long jitcache_answers[] = {{{', '.join([*expressions, '1'])}}};"
        path = os.path.join(command.context.folder, "measures", "types.cup")
        scratch.write(path, text + encode(f"namespace jitcache {{ {array} }}\n"))
        flags = [flag for flag in command.flags.common if not options.has_trait(flag, options.LTO)]
        output = scratch.write(path + ".ptx", b"")
        # nvcc would have ptxas check the PTX, which is not needed.
        result = self.unit.runner.run(
            ["-ptx", f"-arch={self.virtual_arch}", *flags, "-w", "-Xptxas", stop_word(command), path, "-o", output]
        )
        answers = _ANSWERS.search(scratch.read(output)) if os.path.exists(output) else None
        if answers is None:
            log.info("some layouts of %s are not known: %s", command.request.filename, result.stderr)
            return b""
        return bytes(map(int, answers[1].split(b",")))[: 8 * len(expressions)]


def _values(expressions: Sequence[str], data: bytes) -> dict[str, int]:
    return dict(zip(expressions, struct.unpack(f"<{len(data) // 8}Q", data), strict=False))
