"""The compile stage of an nvcc build: choosing a linkage, and compiling the preprocessed text as a `.cup` file."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jitcache.core import log, scratch
from jitcache.toolchain import arch, options, retry
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.comparison import choose_linkage
from jitcache.toolchain.cxx.linkage import Linkage, is_cut_short, unclosed_braces
from jitcache.toolchain.cxx.text import readable
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.command import PHASES
from jitcache.toolchain.nvcc.dry_run import DryRun
from jitcache.toolchain.nvcc.key import symbol_seed
from jitcache.toolchain.nvcc.preparation import compile_and_prepare
from jitcache.toolchain.nvcc.preprocess import Pass, Unit
from jitcache.toolchain.process import ProcessResult


class PassOutput(NamedTuple):
    """One run of nvcc, and the intermediate files that it kept. A file that it did not write is empty here."""

    result: ProcessResult
    ptx: bytes
    #: The `cudafe1.gpu` and `cudafe1.stub.c` files, which `lowered` reads.
    lowered_device_code: bytes
    lowered_stubs: bytes


class Output(NamedTuple):
    """A compiled unit."""

    image: bytes
    #: In the order of `Unit.passes`.
    passes: Sequence[PassOutput]
    #: The C++ names of the symbols that the wrapper left without their namespaces.
    cxx_names: Mapping[str, str]


def compile_unit(unit: Unit) -> Output:
    """Compile inside the `extern "C"` wrapper if that keeps the source's meaning, and otherwise without it."""
    if not unit.wraps:
        return _output(unit, _compile(unit, "bare"), {})
    if any(unclosed_braces(code) or is_cut_short(code) for code in (each.text.user_code for each in unit.passes)):
        # This is all but sure to raise, and the wrapper's closing brace would change the error.
        _compile(unit, "bare")
    results = _try_compile(unit, "wrapped")
    if results[-1].status and not _fails_without_wrapper(unit, results[-1]):
        log.debug('trying again without extern "C"')
        return _output(unit, _compile(unit, "bare"), {})
    _check(unit, results)
    if not unit.compares:
        return _output(unit, results, {})
    chosen, cxx_names = choose_linkage(lambda linkage: _ptx_for_comparison(unit, linkage))
    return _output(unit, results if chosen == "wrapped" else _compile(unit, chosen), cxx_names)


def _fails_without_wrapper(unit: Unit, failure: ProcessResult) -> bool:
    unit.runner.check_installation(failure)
    if failure.status < 0 or (unit.relocatable and unit.compares):  # The wrapper's edits may be at fault.
        return False
    codes = (each.text.user_code for each in unit.passes)
    return retry.fails_without_wrapper(failure.stderr + failure.stdout, codes, may_merge_names=unit.compares)


def _compile(unit: Unit, linkage: Linkage) -> list[ProcessResult]:
    return _check(unit, _try_compile(unit, linkage))


def _check(unit: Unit, results: list[ProcessResult]) -> list[ProcessResult]:
    unit.runner.check(results[-1], f"nvcc could not compile {unit.command.request.filename}")
    return results


def _try_compile(unit: Unit, linkage: Linkage) -> list[ProcessResult]:
    """Compile each pass, up to the first that fails."""
    results, seed = [], symbol_seed(unit)
    for index, each in enumerate(unit.passes):
        source = unit.command.pass_file(index, "cup")
        results.append(_run(unit, each, linkage, source, _arguments(unit, index, source, seed)))
        if results[-1].status:
            break
    return results


def _run(unit: Unit, each: Pass, linkage: Linkage, source: str, arguments: Sequence[str]) -> ProcessResult:
    """Write a pass's text to the file `source`, and run nvcc on it. Every compile goes through here."""
    if headers := trimmed.trimmed_headers(unit, each):
        scratch.write(source, each.text.render(linkage, unit.relocatable, headers))
        result = compile_and_prepare(unit, each, arguments)
        if not trimmed.must_repeat_whole(unit, result):
            return result
    scratch.write(source, each.text.render(linkage, unit.relocatable))
    return compile_and_prepare(unit, each, arguments)


def _arguments(unit: Unit, index: int, source: str, seed: int) -> list[str]:
    command, target = unit.command, unit.command.request.target
    # Internal symbols are named after the source's path. This made-up path is the same in each pass and each build.
    front_end = ["--orig_src_path_name", f"/jitcache/{seed:08x}"]
    if re.match(r"nvcc (1[3-9]|[2-9]\d)\.", unit.runner.compiler):
        front_end += ["--frandom-seed", str(seed)]
    if target not in ("cubin", "fatbin"):  # For the other targets, the lowered C is written only on request.
        for flag, extension in (("gen_device", "gpu"), ("stub", "stub.c"), ("gen_c", "c")):
            front_end += [f"--{flag}_file_name", command.pass_file(index, f"cudafe1.{extension}")]
    arguments = [*PHASES[target], *unit.passes[index].arch_flags, *command.flags.common, "-Xcicc", ",".join(front_end)]
    arguments += ["-Xptxas", "-v"] if unit.dry_run.real_archs else []
    arguments += ["-v"] if len(unit.passes) > 1 else []  # `_join_fatbins` reads the fatbinary command from this.
    return [*arguments, "--keep", "--keep-dir", os.path.dirname(source), source, "-o", command.pass_file(index, target)]


def _kept_file(unit: Unit, index: int, extension: str) -> bytes:
    """An intermediate file of a pass's latest compile. nvcc may put the arch in its name."""
    paths = glob.glob(unit.command.pass_file(index, "*" + extension))
    return scratch.read(paths[0]) if paths else b""


def _ptx_for_comparison(unit: Unit, linkage: Linkage) -> str | None:
    """The PTX of every pass with this linkage, or None if that does not compile. It follows the wrapped compile."""
    if linkage == "wrapped" and all(kept := [_kept_file(unit, index, "ptx") for index in range(len(unit.passes))]):
        return readable(b"".join(kept))
    flags = [flag for flag in unit.command.flags.common if not options.has_trait(flag, options.LTO)]
    flags += ["-rdc=true"] if unit.relocatable else []
    texts = []
    for each, virtual in zip(unit.passes, sorted(unit.dry_run.virtual_archs, key=arch.number), strict=True):
        source = os.path.join(unit.command.context.folder, linkage, "kernel.cup")
        arguments = ["-ptx", f"-arch={virtual}", *flags, source, "-o", source + ".ptx"]
        if _run(unit, each, linkage, source, arguments).status:
            return None
        texts.append(scratch.read(source + ".ptx"))
    return readable(b"".join(texts))


def _output(unit: Unit, results: list[ProcessResult], cxx_names: Mapping[str, str]) -> Output:
    """Collect the files of the latest compile, which gave `results`."""
    runner, target = unit.runner, unit.command.request.target
    if len(results) > 1:
        image = _join_fatbins(unit, results)
    else:
        image = runner.read_output(unit.command.pass_file(0, target), results[0])
    if target != "optixir" and not binaries.is_intact(image, target):
        raise runner.error(f"nvcc reported success but wrote a damaged {target}", results[0])
    passes = [
        PassOutput(result, *(_kept_file(unit, index, name) for name in ("ptx", "cudafe1.gpu", "cudafe1.stub.c")))
        for index, result in enumerate(results)
    ]
    return Output(image, passes, cxx_names)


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
