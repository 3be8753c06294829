"""Reading what the preprocessor wrote for each arch, and running it again where that is needed."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from jitcache.core import log
from jitcache.errors import UsageError
from jitcache.toolchain import arch, diagnostics
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx import instances, linkage
from jitcache.toolchain.cxx.declarations import Declaration
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.nvcc import define_placement, installation
from jitcache.toolchain.nvcc.command import (
    INCLUDE_LEVEL,
    Command,
    preprocessor_arguments,
    write_main_file,
)
from jitcache.toolchain.nvcc.dry_run import DryRun, Tools
from jitcache.toolchain.nvcc.host_compiler import HostReport
from jitcache.toolchain.nvcc.line_markers import Include
from jitcache.toolchain.nvcc.prelude import resuming
from jitcache.toolchain.nvcc.prelude.stored import Prelude
from jitcache.toolchain.nvcc.preprocessed import Preprocessed
from jitcache.toolchain.nvcc.runner import Runner
from jitcache.toolchain.process import ProcessResult
from jitcache.toolchain.signatures.name_probes import (
    with_expanded_probes,
    with_stored_probe_spelling,
    without_host_probes,
)


class Pass(NamedTuple):
    """The source as one virtual arch sees it. Only a fatbin can have several passes."""

    arch_flags: Sequence[str]
    text: Preprocessed
    #: The declarations in the user's code.
    outline: list[Declaration]


class Unit(NamedTuple):
    """A preprocessed request."""

    runner: Runner
    tools: Tools
    host: HostReport
    passes: Sequence[Pass]
    #: The arch of the binary, or a fatbin's archs with commas between them.
    arch: str
    #: The preprocessor's warnings.
    log: str
    #: The linkage that the code is first compiled with.
    linkage: Linkage
    #: The saved prelude that the preprocessor resumed from, or None if it read the headers.
    prelude: Prelude | None
    #: Whether PTX for an older arch is built, because nvcc does not know the device's.
    fallback: bool = False
    #: Whether its build has ended, and its text was kept to generate code from. Its headers are then not prepared.
    is_kept: bool = False

    @property
    def command(self) -> Command:
        return self.runner.command

    @property
    def dry_run(self) -> DryRun:
        return self.tools.dry_run

    @property
    def uses_positions(self) -> bool:
        """Whether file names, lines or columns can reach the binary, so that the source's whitespace matters."""
        return self.dry_run.has_line_info or any(each.text.reads_positions for each in self.passes)

    def in_context(self, context: BuildContext) -> Unit:
        """This unit, to be compiled in another folder or by another deadline."""
        return self._replace(runner=self.runner._replace(command=self.command._replace(context=context)))

    def key_of(self, each: Pass) -> bytes:
        """What the result key holds of a pass's code."""
        return each.text.render() if self.uses_positions else each.text.digest()


class _Output(NamedTuple):
    """The parsed output of the preprocessor, and the runner whose command gave it."""

    runner: Runner
    results: list[ProcessResult]
    host: HostReport
    texts: list[Preprocessed]


def make_unit(
    command: Command,
    tools: Tools,
    results: list[ProcessResult],
    resumed: resuming.ResumedRun | None,
    leading_includes: int,
) -> Unit:
    """The unit for the `results` of a command's first run. `leading_includes` is what `write_main_file` returned."""
    request = command.request
    dry_run, runner = tools.dry_run, Runner(command, installation.short_version(tools.version))
    if resumed and (data := resumed.output(results[0])):
        log.debug("resumed from the saved prelude of %s", request.filename)
        output = _parse(runner._replace(command=resumed.command), dry_run, results, data)
    else:
        if resumed:
            resumed, leading_includes = None, write_main_file(command)
            results = [runner.preprocess(preprocessor_arguments(command))]
        output = _with_defines_placed(runner, dry_run, results, leading_includes)
    arch_flags = _arch_flags_of_passes(command, dry_run)
    passes = [Pass(flags, text, text.outline()) for flags, text in zip(arch_flags, output.texts, strict=True)]
    messages = "".join(dict.fromkeys(map(runner.messages, output.results)))
    codes = [(each.text.user_code, each.outline) for each in passes]
    return Unit(
        runner=output.runner,
        tools=tools,
        host=output.host,
        passes=passes,
        arch=_arch_of_binary(command, dry_run),
        log=diagnostics.with_source_lines(messages, request, command.names.source),
        linkage="bare" if request.no_extern_c else linkage.for_preprocessed(codes),
        prelude=resumed.prelude if resumed else None,
    )


def _arch_flags_of_passes(command: Command, dry_run: DryRun) -> list[Sequence[str]]:
    """A preprocessed text holds only one arch's `#if` branches, so a fatbin needs a pass for each virtual arch."""
    if command.request.target != "fatbin" or len(dry_run.virtual_archs) == 1:
        return [command.flags.arch]
    passes: dict[str, list[str]] = {name: [] for name in sorted(dry_run.virtual_archs, key=arch.number)}
    for code, virtual in dry_run.fatbin_members():
        passes[virtual].append(f"-gencode=arch={virtual},code={code}")
    return list(passes.values())


def arguments_of_passes(command: Command, dry_run: DryRun) -> list[list[str]]:
    """The arguments that make nvcc preprocess each pass."""
    passes, host_flags = _arch_flags_of_passes(command, dry_run), []
    if passes != [command.flags.arch]:  # Run on its own, a pass would find only its own arch in this macro.
        arch_list = re.search(r"-D__CUDA_ARCH_LIST__=\S+", " ".join(dry_run.preprocessing[0]))
        host_flags = ["-U__CUDA_ARCH_LIST__", arch_list[0]] if arch_list else []
    return [preprocessor_arguments(command, host_flags, index, arch_flags) for index, arch_flags in enumerate(passes)]


def _with_defines_placed(
    runner: Runner, dry_run: DryRun, results: list[ProcessResult], leading_includes: int
) -> _Output:
    """Parse the preprocessor's output, and run it again until each define reaches the headers that it should."""
    while True:
        if leading_includes and any(result.status for result in results):
            command: Command | None = runner.command._replace(max_leading_includes=0)  # One of them may need a define.
        else:
            output = _parse(runner, dry_run, results)
            forced, in_toolkit = dry_run.forced_includes(), output.host.in_toolkit
            command = define_placement.corrected(runner.command, output.texts, leading_includes, forced, in_toolkit)
        if command is None:
            return output
        runner, leading_includes = runner._replace(command=command), write_main_file(command)
        results = [runner.preprocess(each, index) for index, each in enumerate(arguments_of_passes(command, dry_run))]


def _parse(runner: Runner, dry_run: DryRun, results: list[ProcessResult], resumed: bytes | None = None) -> _Output:
    """Parse the output of each pass, which is in its file unless the one pass was `resumed`."""
    command = runner.command
    request, context = command.request, command.context
    for result in results:
        runner.check(result, f"nvcc could not preprocess {request.filename}")
    arguments = [*command.flags.host, *dry_run.preprocessing[0]]
    host = HostReport(
        results[0].stderr, arguments, context.roots, command.environ, command.pycuda_folder, context.system_folders
    )
    folders, texts = host.folders(context.folder), []
    for index, result in enumerate(results):
        data = resumed or runner.read_output(command.pass_file(index, "ii"), result)
        data = with_stored_probe_spelling(data) if request.name_expressions else data
        parse = partial(
            Preprocessed, source=command.main_file, folders=folders, folder=context.folder, name=command.names.source
        )
        text = parse(data)
        requested: Mapping[int, str] = {}
        if context.is_for_library and request.name_expressions:
            data, requested = without_host_probes(data, [*text.outline(forced=True), *text.outline()])
            text = parse(data)
        if any(map(instances.needs_expansion, request.name_expressions)):
            text = parse(with_expanded_probes(data, [*text.outline(forced=True), *text.outline()]))
        text.host_expressions = requested
        texts.append(text)
        if request.path and not command.includes_source:
            _check_quoted_includes(texts[-1], host, command)
    return _Output(runner, results, host, texts)


def _check_quoted_includes(text: Preprocessed, host: HostReport, command: Command) -> None:
    """A copy of the source finds its headers by `-iquote`. Refuse if that misled an include in a header."""
    roots = command.context.roots
    folders = [folder.rooted.locate(roots) for folder in (*host.quoted, *host.angled)]
    others = folders[1:] if folders[:1] == [roots["source"]] and host.quoted else folders
    for event in text.events:
        if isinstance(event, Include) and event.quoted and event.includer:
            own_folder = os.path.dirname(event.includer)
            paths = ((os.path.join(each, event.name) for each in (own_folder, *rest)) for rest in (folders, others))
            ours, nvccs = (next(filter(os.path.isfile, each), None) for each in paths)
            if ours and nvccs and not os.path.samefile(ours, nvccs):
                raise UsageError(
                    f"{event.includer} would include {ours} in place of {nvccs}, since {command.request.filename} is "
                    f"compiled from a copy. Rename one of them, or save the source as UTF-8 without {INCLUDE_LEVEL}."
                )


def _arch_of_binary(command: Command, dry_run: DryRun) -> str:
    target = command.request.target
    if command.request.is_plain_cxx:
        return ""
    if target in ("fatbin", "object"):
        codes = dict.fromkeys(code for code, _ in dry_run.fatbin_members())
        return ",".join(sorted(codes, key=lambda code: (arch.is_virtual(code), arch.number(code), code)))
    if target == "cubin":
        return dry_run.real_archs[0]
    virtual = dry_run.virtual_archs[0]
    return arch.real(virtual) if "=sm_" in command.flags.arch[-1] else virtual
