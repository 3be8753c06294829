"""The compile stage of an nvcc build: compiling the preprocessed text as a `.cup` file."""

from __future__ import annotations

import glob
import os
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from jitcache.core import log, scratch
from jitcache.toolchain import diagnostics
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.cxx.linkage import Linkage, for_retry
from jitcache.toolchain.cxx.text import readable
from jitcache.toolchain.nvcc import front_end, trimmed
from jitcache.toolchain.nvcc.command import PHASES
from jitcache.toolchain.nvcc.dry_run import DryRun
from jitcache.toolchain.nvcc.own_headers import OwnHeaders
from jitcache.toolchain.nvcc.unit import Unit
from jitcache.toolchain.process import ProcessResult
from jitcache.toolchain.signatures.registered import instantiated_templates

#: ptxas compiles this many kernels at once, and a binary records the number, so it is the same on each machine.
_PTXAS_THREADS = 8
#: The flags with which threads do change the code, as of relocatable functions, or that choose them already.
_NO_THREADS = re.compile(r"--compile-only|-c$|-ewp|--extensible|-g$|--device-debug|--?split-compile")


class PassOutput(NamedTuple):
    """One run of nvcc, and the intermediate files that it kept. A file that it did not write is empty here."""

    result: ProcessResult
    ptx: bytes
    #: The `cudafe1.gpu` and `cudafe1.stub.c` files, which `signatures.lowered_c` reads.
    lowered_device_code: bytes
    lowered_stubs: bytes


class Output(NamedTuple):
    """A compiled unit."""

    image: bytes
    #: In the order of `Unit.passes`.
    passes: Sequence[PassOutput]
    #: The linkage with which it compiled.
    linkage: Linkage


def compile_unit(unit: Unit, flags: Sequence[str] = ()) -> Output:
    """Compile. `flags` are for nvcc, beyond the request's."""
    return _output(unit, *_compile(unit, flags, stops_early=False))


def check_unit(unit: Unit) -> tuple[ProcessResult, str]:
    """Run only the front end on a unit of one pass. Returns its result, and the stubs that it wrote."""
    (result,), _ = _compile(unit, (), stops_early=True)
    return result, readable(_kept_file(unit, 0, "cudafe1.stub.c"))


def _compile(unit: Unit, flags: Sequence[str], stops_early: bool) -> tuple[list[ProcessResult], Linkage]:
    """Compile, and repeat that without the `extern "C"` block if the block may have made it fail."""
    results = _compile_passes(unit, linkage := unit.linkage, flags, stops_early)
    if unit.linkage == "C" and results[-1].status:
        unit.runner.check_installation(results[-1])
        printed, codes = results[-1].stderr + results[-1].stdout, [each.text.user_code for each in unit.passes]
        if results[-1].status < 0 or diagnostics.may_blame_linkage(printed, codes):
            log.debug('trying again without extern "C"')
            results = _compile_passes(unit, linkage := for_retry(codes), flags, stops_early)
    unit.runner.check(results[-1], f"nvcc could not compile {unit.command.request.filename}")
    return results, linkage


def _compile_passes(unit: Unit, linkage: Linkage, flags: Sequence[str], stops_early: bool) -> list[ProcessResult]:
    """Compile each pass, up to the first that fails."""
    # Internal symbols are named after this number. Like the result key, it depends only on the code.
    results, seed = [], zlib.crc32(unit.key_of(unit.passes[0]))
    for index in range(len(unit.passes)):
        results.append(_run(unit, index, linkage, [*flags, *_arguments(unit, index, seed)], stops_early))
        if results[-1].status:
            break
    return results


def _run(unit: Unit, index: int, linkage: Linkage, arguments: Sequence[str], stops_early: bool) -> ProcessResult:
    """Write a pass's text to its file, and run nvcc on it."""
    each = unit.passes[index]
    own = OwnHeaders(unit, each, linkage)

    def run(headers: dict[bytes, bytes]) -> ProcessResult:
        text = each.text.render(linkage, trimmed=headers)
        scratch.write(unit.command.pass_file(index, "cup"), text + front_end.ENDING if stops_early else text)
        with unit.runner.started(arguments) as child:

            def wait() -> ProcessResult:
                result = child.wait(unit.command.context.deadline)
                return front_end.without_ending(result) if stops_early else result

            return trimmed.while_preparing(unit, each, wait, own.segments)

    result = run(headers := trimmed.trimmed_together([(unit, each)], own.roots, own.trimmable))
    if is_repeated := bool(headers) and trimmed.must_repeat_whole(unit, result, bool(own.trimmable)):
        result = run({})
    if own.segments and not result.status:
        is_refused = (is_repeated and bool(own.trimmable)) or trimmed.warns_about_own_header(unit, result)
        own.remember(instantiated_templates(readable(_kept_file(unit, index, "cudafe1.stub.c"))), is_refused)
    return result


def is_recent(compiler: str) -> bool:
    """Whether this is nvcc 13 or later."""
    return bool(re.match(r"nvcc (1[3-9]|[2-9]\d)\.", compiler))


def assembler_flags(unit: Unit) -> list[str]:
    """What ptxas gets beyond the request's flags."""
    each, words = unit.passes[0], (word for step in unit.dry_run.commands("ptxas") for word in step)
    kernels = [item for item in each.outline if item.is_kernel]
    has_several = len(kernels) > 1 or any(item.is_template for item in kernels) or each.text.includes("cub/config.cuh")
    is_split = has_several and is_recent(unit.runner.compiler) and not any(map(_NO_THREADS.match, words))
    return ["-v", f"--split-compile={_PTXAS_THREADS}"] if is_split else ["-v"]


def naming_flags(seed: int, compiler: str) -> list[str]:
    """The front end names internal symbols after the source's path. This made-up one is the same in each build."""
    flags = ["--orig_src_path_name", f"/jitcache/{seed:08x}"]
    return [*flags, "--frandom-seed", str(seed)] if is_recent(compiler) else flags


def _arguments(unit: Unit, index: int, seed: int) -> list[str]:
    command, target, source = unit.command, unit.command.request.target, unit.command.pass_file(index, "cup")
    for_cicc = naming_flags(seed, unit.runner.compiler)
    if target not in ("cubin", "fatbin"):  # For the other targets, the lowered C is written only on request.
        for flag, extension in (("gen_device", "gpu"), ("stub", "stub.c"), ("gen_c", "c")):
            for_cicc += [f"--{flag}_file_name", command.pass_file(index, f"cudafe1.{extension}")]
    arguments = [*PHASES[target], *unit.passes[index].arch_flags, *command.flags.common, "-Xcicc", ",".join(for_cicc)]
    if unit.dry_run.real_archs:
        arguments += ["-Xptxas", ",".join(assembler_flags(unit))]
    if len(unit.passes) > 1:
        arguments.append("-v")  # `_join_fatbins` reads the fatbinary command from what this prints.
    return [*arguments, "--keep", "--keep-dir", os.path.dirname(source), source, "-o", command.pass_file(index, target)]


def _kept_file(unit: Unit, index: int, extension: str) -> bytes:
    """An intermediate file of a pass's latest compile. nvcc may put the arch in its name."""
    paths = glob.glob(unit.command.pass_file(index, "*" + extension))
    return scratch.read(paths[0]) if paths else b""


def _output(unit: Unit, results: list[ProcessResult], linkage: Linkage) -> Output:
    """Collect the files of the latest compile, which gave `results`."""
    runner, target = unit.runner, unit.command.request.target
    if len(results) > 1:
        image = _join_fatbins(unit, results)
    else:
        image = runner.read_output(unit.command.pass_file(0, target), results[0])
    if target != "optixir" and not binaries.is_intact(image, target):
        raise runner.error(f"nvcc reported success but wrote a damaged {target}", results[0])
    passes = [
        PassOutput(
            result=result,
            ptx=_kept_file(unit, index, "ptx"),
            lowered_device_code=_kept_file(unit, index, "cudafe1.gpu"),
            lowered_stubs=_kept_file(unit, index, "cudafe1.stub.c"),
        )
        for index, result in enumerate(results)
    ]
    return Output(image, passes, linkage)


def _join_fatbins(unit: Unit, results: list[ProcessResult]) -> bytes:
    """Make one fatbin of the members that each pass made."""
    runner, command, folder = unit.runner, unit.command, unit.command.context.folder
    listings = (DryRun(result.stderr, command.nvcc, command.environ, folder) for result in results)
    lines = [listing.commands("fatbinary")[-1] for listing in listings]
    members = [word for line in lines for word in line if word.startswith("--image")]
    flags = [word for word in lines[0][1:] if not word.startswith(("--image", "--create"))]
    output = os.path.join(folder, "kernel.fatbin")
    result = runner.run([f"--create={output}", *flags, *members], unit.dry_run.program("fatbinary") or "fatbinary")
    return runner.read_output(output, runner.check(result, "fatbinary could not join the archs"))
