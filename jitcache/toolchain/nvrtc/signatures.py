"""The last stage of an NVRTC build: describing the binary, from its PTX and from the results of the probes."""

from __future__ import annotations

import functools
import re

from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernels
from jitcache.toolchain import diagnostics
from jitcache.toolchain.binary import describe
from jitcache.toolchain.cxx.templates import kernel_templates
from jitcache.toolchain.nvrtc.compile import Output
from jitcache.toolchain.nvrtc.preprocess import Unit
from jitcache.toolchain.signatures import probe

_ASKS_FOR_REPORT = re.compile(r"-Xptxas=(?:.*[ ,])?(?:-v|--verbose)(?:[ ,].*)?")


def read_signatures(unit: Unit, output: Output) -> Binary:
    """Describe the kernels and variables of a compiled unit."""
    request, final, contents = unit.request, output.final, output.contents
    included = functools.cache(unit.scan.toolkit.paths)  # Only a source that has kernel templates asks.
    templates = kernel_templates(output.outline, lambda header: any(path.endswith("/" + header) for path in included()))
    names = describe.variable_names(contents.variables)
    names.update(zip(request.name_expressions, output.symbols, strict=True))
    messages = final.log if any(map(_ASKS_FOR_REPORT.fullmatch, unit.flags)) else describe.without_report(final.log)
    kernels = describe.with_effects(describe.with_resources(output.kernels, final.log), [contents])
    kernels, variables = describe.with_variables(kernels, [contents], output.variables, output.outline)
    return Binary(
        final.image,
        unit.target,
        unit.arch,
        Kernels(kernels, names, templates, variables),
        names,
        diagnostics.with_source_lines(messages, request, unit.names.source),
        compiler=unit.nvrtc.name,
        state=output.state,
        ptx=probe.without_probes(final.ptx) if unit.target == "cubin" else b"",
    )
