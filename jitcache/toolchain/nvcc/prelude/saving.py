"""Saving the prelude of a source that was preprocessed in full.

The prelude is stored only if resuming from it gives exactly the output of the full run.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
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
from jitcache.toolchain.nvcc.line_markers import (
    TEMPORARY,
    Folders,
    parse_marker,
    split_at_directives,
    start_of_main_file,
    unescape,
)
from jitcache.toolchain.nvcc.prelude import stored
from jitcache.toolchain.nvcc.prelude.macros import FORBID_POISON, CannotSave, MacroLog, closing_tests, names_to_test
from jitcache.toolchain.nvcc.prelude.resuming import ResumedRun, from_line, is_silent
from jitcache.toolchain.nvcc.prelude.stored import Prelude
from jitcache.toolchain.nvcc.runner import Runner, preprocessing_result
from jitcache.toolchain.search import spliced

_ENTERED = re.compile(rb'\n# 1 "([^\n]*)" 1\b')
#: The macros are logged from a copy of the source's start in the main file, where this would cause a warning.
_PRAGMA_ONCE = re.compile(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b")
#: Any use but `__has_include(<...>)` and the tests of whether it is defined.
_LOCAL_PROBE = re.compile(rb"(?mi)has_include(?!\s*\(\s*<|\s*\)|[ \t\r]*$)")
_TOKEN_LINE = re.compile(rb"(?m)^[ \t]*[^#\s]")


class _End(NamedTuple):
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


def _find_end(command: Command, full: bytes) -> _End:
    """The end of the last of the source's own includes that was not in a skipped branch."""
    start = start_of_main_file(full, command.main_file.replace(command.context.folder, TEMPORARY))
    lexed = stored.up_to_last_include(command.request.source)
    if lexed and not lexed.text and start:
        return _End(start)
    if not (lexed and start) or any(each.name == "line" or each.name.isdigit() for each in lexed.directives):
        raise CannotSave("the source renumbers its lines")
    # The depth counts from the source's own file, which the main file may include.
    at, depth, line, end = start - 1, -1 if command.includes_source else 0, 0, _End(0)
    for directive, text in split_at_directives(full[start:]):
        at += len(directive) + bool(directive)
        is_marker, flags = directive.startswith(b"# "), parse_marker(directive)[1]
        if is_marker:
            depth += flags.startswith(b" 1") - flags.startswith(b" 2")
        line = int(directive.split(None, 2)[1]) if is_marker else line + 1
        if directive and depth == 0 and (flags.startswith(b" 2") or not is_marker):
            end = _End(at + 1, line)
        at, line = at + len(text), line + text.count(b"\n")
    for each in lexed.directives:
        if directives.include(each) and lexed.text.count("\n", 0, lexed.offset(each.end)) + 2 == end.line:
            return end._replace(open_conditionals=directives.open_conditionals(lexed, each.start))
    raise CannotSave("the output does not show where the source's includes end")


def _in_subfolder(runner: Runner, request: Request, name: str) -> Runner:
    """A runner for another request, whose files do not disturb the build's."""
    original = runner.command
    context = original.context._replace(folder=os.path.join(original.context.folder, name))
    command = make_command(request, context)._replace(max_leading_includes=original.max_leading_includes)
    return runner._replace(command=with_hidden_defines(command, original.hidden_defines))


def save(
    runner: Runner, fields: list[bytes], folders: Folders, find_dependencies: Callable[[], Dependencies | None]
) -> None:
    """Check the prelude of the runner's command, and store it under `fields`. Raises `CannotSave`."""
    command, full = runner.command, _output(runner.command)
    request, store = command.request, command.context.header_store
    end = _find_end(command, full)
    output = full[: end.position]
    macro_log, values = _log_macros(runner, end, output)
    # By now the build's own search for its dependencies has usually ended, which makes this one quick.
    if (dependencies := find_dependencies()) is None:  # The cause may be in the text after the prelude.
        return
    prelude = Prelude(
        output=output,
        macros=macro_log.header(_flags_of_last_token(output)),
        line=end.line,
        open_conditionals=end.open_conditionals,
        values=values,
        hidden_defines={name: sorted(names) for name, names in command.hidden_defines.items()},
        folders=folders,
        headers=_without_source(dependencies, command, end, full),
    )
    check = _in_subfolder(runner, request, "check")
    run = ResumedRun(check.command, prelude)
    content, resumed = b"", None
    if run.is_possible():
        with check.started(run.write_input()) as child:
            content = stored.encode(prelude)
            resumed = run.output(preprocessing_result(check.command, child.wait(command.context.deadline), 0))
    if resumed is None or _output(check.command, resumed) != full:
        raise CannotSave("resuming from it does not give the output of a whole run")
    if not (store and store.store_prelude(fields, content, prelude.headers)):
        raise CannotSave("a header changed during the build")
    log.debug("saved the prelude of %s", request.filename)


def _log_macros(runner: Runner, end: _End, output: bytes) -> tuple[MacroLog, list[str] | None]:
    """Preprocess the prelude alone, whose `output` is known, to log its macros. Also returns `Prelude.values`."""
    request = runner.command.request
    ours = (request.path, f"{TEMPORARY}/{LEVEL_GUARD}", f"{TEMPORARY}/first.h")

    def headers_in(text: bytes) -> list[str]:
        return [path for path in dict.fromkeys(_entered(text)) if path not in ours]

    start = request.source.removesuffix(from_line(request.source, end.line)) if end.line else ""
    headers = headers_in(output)
    paths = (path.replace(TEMPORARY, runner.command.context.folder) for path in headers)
    tested = names_to_test(chain([encode(start)], map(scratch.read, paths)))
    source = _PRAGMA_ONCE.sub("", start) + "#endif\n" * len(end.open_conditionals) + closing_tests(tested)
    alone = request._replace(source=source, path=request.path if end.line else None, name_expressions=())
    # The first attempt fails if the prelude expands one of the request's macros.
    attempts: dict[Request, list[str] | None] = {stored.without_values(alone): None}
    attempts.setdefault(alone, stored.macro_values(request))
    for attempt, values in attempts.items():
        logger = _in_subfolder(runner, attempt, "macros")
        command = logger.command
        write_main_file(command)
        first = scratch.write(os.path.join(command.context.folder, "first.h"), FORBID_POISON)
        if is_silent(logger.preprocess(preprocessor_arguments(command, ["-dD", "-include", first]))):
            logged = _output(command)
            if headers_in(logged) != headers:
                raise CannotSave("its start reads other headers when it is preprocessed alone")
            hidden = {name for names in command.hidden_defines.values() for name in names}
            return MacroLog(logged, defines.macro_names(command.source_defines), hidden, TEMPORARY + "/hiding/"), values
    raise CannotSave("its start cannot be preprocessed alone")


def _without_source(dependencies: Dependencies, command: Command, end: _End, full: bytes) -> Dependencies:
    """The dependencies of the prelude. The source's start is in the prelude's key, and the rest of it may change."""
    name = os.path.basename(command.request.filename)
    if command.includes_source:
        files_of_that_name = sum(os.path.basename(path) == name for path in _entered(full))
        # The macros were logged from a copy of the source, beside which `__has_include` may find other files.
        if files_of_that_name > 1 or (dependencies.has_include_paths and _probes_own_folder(dependencies, command)):
            raise CannotSave("its headers depend on the folder or the name of the source")
    files = tuple(file for file in dependencies.files if file != RootedPath("source", name))
    # All sources with no includes share one prelude, which must therefore not depend on this one's folder.
    if not end.line and any(path.root == "source" for path in (*files, *dependencies.absent)):
        raise CannotSave("the source's folder is searched for the toolkit's headers")
    return dependencies._replace(files=files, copies=(), pinned=False)


def _probes_own_folder(dependencies: Dependencies, command: Command) -> bool:
    """Whether one of the user's files or macros may give `__has_include` a name that is not in angle brackets."""
    files = (scratch.read(file.locate(command.context.roots)) for file in dependencies.files)
    return any(
        _LOCAL_PROBE.search(spliced(text)) for text in chain(files, [encode(repr(command.request._replace(source="")))])
    )


def _flags_of_last_token(output: bytes) -> bytes:
    end = len(output)
    while (start := output.rfind(b"\n# ", 0, end)) >= 0:
        marker, _, text = output[start + 1 : end].partition(b"\n")
        if _TOKEN_LINE.search(text):
            return parse_marker(marker)[1].lstrip(b" 12")
        end = start
    return b""
