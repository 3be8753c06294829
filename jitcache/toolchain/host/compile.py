"""The middle stages of an object's build: its key, and compiling it with its entries."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from jitcache.core import log
from jitcache.toolchain.backend import KeyMaterial
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.host import entries
from jitcache.toolchain.host.entries import EntryWriter
from jitcache.toolchain.host.exports import Export
from jitcache.toolchain.host.steps import Steps
from jitcache.toolchain.host.unit import ObjectUnit
from jitcache.toolchain.nvcc import key, trimmed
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


def seed_of(unit: ObjectUnit) -> int:
    return zlib.crc32(b"".join(each.key_of(each.passes[0]) for each in unit.units))


def compile_object(unit: ObjectUnit) -> ObjectOutput:
    """Compile with trimmed headers, and if that fails with whole ones. An entry that does not compile is left out."""
    host, device, seed = unit.host, unit.device, seed_of(unit)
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
