"""Preprocessing only the text that follows a saved prelude.

This module is imported before the preprocessor starts, so what is needed only after that is imported where it is used.
"""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.text import failing_macro, line_directive, system_header
from jitcache.toolchain.nvcc.command import (
    Command,
    main_file_in,
    preprocessor_arguments,
    with_hidden_defines,
    write_main_file,
)
from jitcache.toolchain.nvcc.line_markers import TEMPORARY, Folders, start_of_main_file
from jitcache.toolchain.nvcc.prelude import stored
from jitcache.toolchain.nvcc.prelude.stored import Prelude
from jitcache.toolchain.process import ProcessResult
from jitcache.toolchain.search import embeds

#: Marks the place in the output where the source resumes.
_RESUME_MARK = "#pragma jitcache_resume\n"
#: These need state that a header of macros cannot restore.
_POPPING_PRAGMAS = ("pop_macro", "pop_options", "reset_options")
#: These depend on files, which a copy of the source would see differently.
_FILE_MACROS = ("__TIMESTAMP__", "__has_include", "__has_include_next", "__has_embed")
#: The header that makes a resumed run fail if it uses one of those, even through a macro.
_GUARDS = system_header(*map(failing_macro, _FILE_MACROS), f"#pragma GCC poison {' '.join(_POPPING_PRAGMAS)}\n")
_ECHOED_INCLUDE = re.compile(rb"\n#(?:include|import)")


def source_of_prelude(command: Command) -> str | None:
    """The source up to its last include, which identifies its prelude, or None if the command cannot have a prelude."""
    request = command.request
    is_copied = request.path is not None and not command.includes_source
    if command.context.header_store is None or request.target == "fatbin" or request.is_plain_cxx or is_copied:
        return None
    start = stored.up_to_last_include(request.source)
    if start is None or (start.text and command.names.source != request.filename):  # That name changes with each edit.
        return None
    return start.text


def from_line(source: str, line: int) -> str:
    """The source from this line on."""
    return source.split("\n", max(line - 1, 0))[-1]


def may_resume_with(rest: str) -> bool:
    """Whether the text after a prelude seems to need no full run. If a macro hides such a need, the run fails."""
    text = rest.replace("\\\n", "")
    if "embed" in text and embeds(lexer.Source(rest)):
        return False
    return not any(word in text for word in (*_POPPING_PRAGMAS, *_FILE_MACROS))


def has_warnings(messages: str) -> bool:
    """Whether any of a run's messages come from the host preprocessor, and not from nvcc."""
    return not all(line.startswith("nvcc ") for line in messages.splitlines())


def is_silent(result: ProcessResult) -> bool:
    """Whether a run succeeded with no word from the host preprocessor."""
    from jitcache.toolchain.nvcc import host_compiler

    return not (result.status or has_warnings(host_compiler.without_verbose_output(result.stderr)))


@functools.lru_cache(maxsize=4)
def _parse(output: bytes, folders: Folders) -> None:
    from jitcache.toolchain.nvcc.preprocessed import Preprocessed

    main_file = main_file_in(TEMPORARY)
    if not start_of_main_file(output, main_file):  # The prelude of a source with no includes ends just before this.
        output += b'# 1 "%s"\n' % main_file.encode()
    Preprocessed(output, main_file, folders, TEMPORARY).digest()


class ResumedRun(NamedTuple):
    """A run of the preprocessor that resumes from a prelude."""

    command: Command
    prelude: Prelude

    def is_possible(self) -> bool:
        """Whether the prelude is valid for the request's macros, and the rest seems to need no full run."""
        request, prelude = self.command.request, self.prelude
        has_values = prelude.values in (None, stored.macro_values(request))
        return has_values and may_resume_with(from_line(request.source, prelude.line))

    def write_input(self) -> list[str]:
        """Write the main file and the saved macros, and return the arguments that preprocess them."""
        command, prelude = self
        rest = "".join("#if 0\n#else\n" if in_else else "#if 1\n" for in_else in prelude.open_conditionals)
        rest += _RESUME_MARK + line_directive(command.names.source, prelude.line)
        write_main_file(command, rest + from_line(command.request.source, prelude.line) if prelude.line else None)
        macros = scratch.write(os.path.join(command.context.folder, "macros.h"), prelude.macros)
        guards = scratch.write(os.path.join(command.context.folder, "guards.h"), _GUARDS)
        return [*preprocessor_arguments(command, ["-include", macros]), "-include", guards]

    def parse_ahead(self) -> None:
        """Parse the prelude while the preprocessor runs. `Preprocessed` then finds those sections in its cache."""
        _parse(self.prelude.output, self.prelude.folders)

    def output(self, result: ProcessResult) -> bytes | None:
        """What a full run would have written, or None if one is needed. Only a full run gives the right messages."""
        if not is_silent(result):
            return None
        command, prelude = self
        try:
            data = scratch.read(command.pass_file(0, "ii"))
        except FileNotFoundError:
            return None
        if prelude.line:
            mark = re.search(rb'%s+# \d+ "[^\n]*\n' % _RESUME_MARK.encode(), data)
            start, includes = mark.end() if mark else 0, 0
        else:
            start, includes = start_of_main_file(data, command.main_file), 2 if command.includes_source else 0
        # A changed macro can reach an include that was skipped when the prelude was saved.
        if not start or len(_ECHOED_INCLUDE.findall(data, start - 1)) != includes:
            return None
        return prelude.output + data[start:]


def find(command: Command) -> ResumedRun | None:
    """The run that resumes from the command's saved prelude, if it has a valid one."""
    store, start = command.context.header_store, source_of_prelude(command)
    content = store.fetch_prelude(stored.key_fields(command, start)) if store and start is not None else None
    prelude = stored.decode(content) if content else None
    if prelude is None or not ResumedRun(command, prelude).is_possible():
        return None
    return ResumedRun(with_hidden_defines(command, prelude.hidden_defines), prelude)
