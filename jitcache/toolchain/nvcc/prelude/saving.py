"""Saving the prelude of a source that was preprocessed whole.

The prelude is stored only if resuming from it gives exactly the output of the whole run.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from jitcache.core import log, scratch
from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.core.request import Request
from jitcache.toolchain import defines
from jitcache.toolchain.cxx import directives
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.nvcc.command import (
    LEVEL_GUARD,
    Command,
    make_command,
    preprocessor_arguments,
    with_hidden_defines,
    write_main_file,
)
from jitcache.toolchain.nvcc.prelude import record
from jitcache.toolchain.nvcc.prelude.macros import FORBID_POISON, CannotSave, MacroLog, closing_tests, names_to_test
from jitcache.toolchain.nvcc.prelude.record import Prelude
from jitcache.toolchain.nvcc.prelude.resuming import Resumption, is_silent, tail_of
from jitcache.toolchain.nvcc.preprocessed import TEMPORARY, Folders, marker_parts, pieces, start_of_main_file, unescape
from jitcache.toolchain.nvcc.runner import Runner

__all__ = ["CannotSave", "Saving"]

_ENTERED = re.compile(rb'\n# 1 "([^\n]*)" 1\b')
#: The macros are logged from a copy of the source's start in the main file, where this would cause a warning.
_PRAGMA_ONCE = re.compile(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b")
_TOKEN_LINE = re.compile(rb"(?m)^[ \t]*[^#\s]")


class _Cut(NamedTuple):
    """Where a prelude ends: in the output, and in the source as `Prelude` has it."""

    position: int
    line: int = 0
    open_conditionals: Sequence[bool] = ()


def _output(command: Command, data: bytes | None = None) -> bytes:
    """The output of the command's last run, or else `data`, without the path of the command's folder."""
    data = scratch.read(command.pass_file(0, "ii")) if data is None else data
    return data.replace(command.context.folder.encode(), TEMPORARY.encode())


def _entered(output: bytes) -> list[str]:
    """The path of each file that the preprocessor entered."""
    return list(map(unescape, _ENTERED.findall(output)))


def _find_cut(command: Command, whole: bytes) -> _Cut:
    """The end of the last of the source's own includes that was not in a skipped branch."""
    start = start_of_main_file(whole, command.main_file.replace(command.context.folder, TEMPORARY))
    lexed = record.lexed_start(command.request.source)
    if lexed and not lexed.text and start:
        return _Cut(start)
    if not (lexed and start) or any(each.name == "line" or each.name.isdigit() for each in lexed.directives):
        raise CannotSave("the source renumbers its lines")
    # The depth counts from the source's own file, which the main file may include.
    at, depth, line, cut = start - 1, -command.includes_source, 0, _Cut(0)
    for directive, text in pieces(whole[start:]):
        at += len(directive) + bool(directive)
        is_marker, flags = directive.startswith(b"# "), marker_parts(directive)[1]
        depth += is_marker * (flags.startswith(b" 1") - flags.startswith(b" 2"))
        line = int(directive.split(None, 2)[1]) if is_marker else line + 1
        if directive and depth == 0 and (flags.startswith(b" 2") or not is_marker):
            cut = _Cut(at + 1, line)
        at, line = at + len(text), line + text.count(b"\n")
    for each in lexed.directives:
        if directives.include(each) and lexed.text.count("\n", 0, lexed.offset(each.end)) + 2 == cut.line:
            return cut._replace(open_conditionals=directives.open_conditionals(lexed, each.start))
    raise CannotSave("the output does not show where the source's includes end")


def _in_subfolder(runner: Runner, request: Request, name: str) -> Runner:
    """A runner for another request, whose files do not disturb the build's."""
    original = runner.command
    context = original.context._replace(folder=os.path.join(original.context.folder, name))
    command = make_command(request, context)._replace(max_preamble=original.max_preamble)
    return runner._replace(command=with_hidden_defines(command, original.hidden_defines))


class Saving:
    """The two steps of saving the prelude of the runner's command. Both raise `CannotSave`.

    The constructor runs the preprocessor, and so can overlap the search for the dependencies that `store` needs.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, command = runner, runner.command
        request = command.request
        self._whole = _output(command)
        self._cut = cut = _find_cut(command, self._whole)
        self._start = request.source.removesuffix(tail_of(request.source, cut.line)) if cut.line else ""
        #: The headers of the prelude, in the order in which they were first read.
        own = (request.path, f"{TEMPORARY}/{LEVEL_GUARD}")
        self._headers = [path for path in dict.fromkeys(_entered(self._whole[: cut.position])) if path not in own]
        paths = (path.replace(TEMPORARY, command.context.folder) for path in self._headers)
        tested = names_to_test(chain([encode(self._start)], map(scratch.read, paths)))
        source = _PRAGMA_ONCE.sub("", self._start) + "#endif\n" * len(cut.open_conditionals) + closing_tests(tested)
        logged = request._replace(source=source, path=request.path if cut.line else None, name_expressions=())
        self._values: list[str] | None = None
        macro_log = self._log_macros(record.without_values(logged))
        if macro_log is None and logged != record.without_values(logged):  # The prelude may expand a macro.
            macro_log, self._values = self._log_macros(logged), record.macro_values(request)
        if macro_log is None:
            raise CannotSave("its start cannot be preprocessed alone")
        self._macro_log = macro_log

    def _log_macros(self, request: Request) -> MacroLog | None:
        runner = _in_subfolder(self._runner, request, "macros")
        command = runner.command
        write_main_file(command)
        first = scratch.write(os.path.join(command.context.folder, "first.h"), FORBID_POISON)
        if not is_silent(runner.preprocess(preprocessor_arguments(command, ["-dD", "-include", first]))):
            return None
        output, ours = _output(command), (f"{TEMPORARY}/first.h", f"{TEMPORARY}/{LEVEL_GUARD}", request.path)
        if [path for path in dict.fromkeys(_entered(output)) if path not in ours] != self._headers:
            raise CannotSave("its start reads other headers when it is preprocessed alone")
        hidden = {name for names in command.hidden_defines.values() for name in names}
        return MacroLog(output, defines.macro_names(command.late_defines), hidden, TEMPORARY + "/hiding/")

    def store(self, fields: list[bytes], folders: Folders, dependencies: Dependencies) -> None:
        """Check the prelude and store it under `fields`. `dependencies` are those of the whole build."""
        command, cut = self._runner.command, self._cut
        request, context = command.request, command.context
        dependencies = self._without_source(dependencies)
        output = self._whole[: cut.position]
        macros = self._macro_log.header(_flags_of_last_token(output))
        hidden = {name: sorted(names) for name, names in command.hidden_defines.items()}
        start = cut.line, cut.open_conditionals
        prelude = Prelude(output, macros, *start, self._values, hidden, folders, dependencies)
        runner = _in_subfolder(self._runner, request, "check")
        resumption = Resumption(runner.command, prelude)
        resumed = resumption.output(runner.preprocess(resumption.write_input())) if resumption.suits() else None
        if resumed is None or _output(runner.command, resumed) != self._whole:
            raise CannotSave("resuming from it does not give the output of a whole run")
        if not (context.records and context.records.store_prelude(fields, record.encode(prelude), dependencies)):
            raise CannotSave("a header changed during the build")
        log.debug("saved the prelude of %s", request.filename)

    def _without_source(self, dependencies: Dependencies) -> Dependencies:
        """The dependencies of the prelude. The source's start is in the record's key, and its tail may change."""
        command = self._runner.command
        name = os.path.basename(command.request.filename)
        if command.includes_source:
            namesakes = sum(os.path.basename(path) == name for path in _entered(self._whole))
            # The macros were logged from a copy of the source, beside which `__has_include` may find other files.
            if namesakes > 1 or dependencies.has_include_paths:
                raise CannotSave("its headers depend on the folder or the name of the source")
        files = tuple(file for file in dependencies.files if file != RootedPath("source", name))
        # All sources with no includes share one prelude, which must therefore not depend on this one's folder.
        if not self._cut.line and any(path.root == "source" for path in (*files, *dependencies.absent)):
            raise CannotSave("the source's folder is searched for the toolkit's headers")
        return dependencies._replace(files=files, copies=(), pinned=False)


def _flags_of_last_token(output: bytes) -> bytes:
    end = len(output)
    while (start := output.rfind(b"\n# ", 0, end)) >= 0:
        marker, _, text = output[start + 1 : end].partition(b"\n")
        if _TOKEN_LINE.search(text):
            return marker_parts(marker)[1].lstrip(b" 12")
        end = start
    return b""
