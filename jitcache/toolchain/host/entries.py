"""Writing the C++ that gives each exported host function an entry. `include/entries.hpp` has the part that is fixed.

Just after a function's declaration, where names mean what they do there, a struct repeats its parameters, calls it, and
returns each default. The compiler thus supplies every type and value. The entries themselves follow the source.
"""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from jitcache.core.cxx.template import DEFAULT
from jitcache.toolchain.cxx import instances
from jitcache.toolchain.cxx.brackets import closing
from jitcache.toolchain.cxx.declarations import Declaration, declarations
from jitcache.toolchain.cxx.templates import declared_parameters, function_parameters
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.host.exports import Export, find_exports
from jitcache.toolchain.nvcc.command import Command
from jitcache.toolchain.nvcc.line_markers import unescape
from jitcache.toolchain.nvcc.preprocessed import Preprocessed
from jitcache.toolchain.signatures.probe import prefixed

#: Ends the name of an entry whose function any source that includes its header has too.
SHARED = "_shared"
HEADER_FILE = Path(__file__).parent / "include" / "entries.hpp"
SUPPORT_FILE, CUBLAS_FILE = HEADER_FILE.with_name("support.cpp"), HEADER_FILE.with_name("cublas.cpp")

#: What messages call our code. Its line is the number of the export, by which an error is traced to that.
_FILE = "jitcache_entry"
_MARKER = re.compile(r'\n# (\d+) "([^\n]*)"(?: [12])?([ 34]*)(?=\n)')
_HANDLER = re.compile(r"\s*catch\b[^{]*")
_STATUS = "namespace jitcache_host { template <> struct result<cudaError> { typedef status type; }; }\n"


@functools.cache
def _templates() -> bytes:
    return HEADER_FILE.read_bytes()


def _marker(number: int) -> str:
    """The flag makes it a system header, in which the compilers give no warnings."""
    return f'\n# {number} "{_FILE}" 3\n'


def numbers_in(messages: str) -> set[int]:
    """The exports whose code these messages point at."""
    found = re.findall(rf"{_FILE}[(:](\d+)|line (\d+) of \"?{_FILE}", messages)
    return {int(one or other) for one, other in found}


def symbol_of(number: int, export: Export, seed: int) -> str:
    """The name of an entry. It differs between a library's sources, by their `seed`, and between their instances."""
    own = zlib.crc32(encode(export.request[1] if export.request else export.name), seed)
    return f"jitcache_{own:08x}_{number}{SHARED if export.is_shared else ''}"


class EntryWriter:
    """Finds the exports in one pass over a source, and writes its text with their entries."""

    def __init__(self, text: Preprocessed, command: Command) -> None:
        self._text, self._source = text, text.marked_source
        self._own_files = (command.names.source, command.request.path)
        is_ours = command.request.path in (str(SUPPORT_FILE), str(CUBLAS_FILE))
        outline = (
            []
            if is_ours or not command.context.reads_signatures
            else declarations(self._source.code, self._source.spliced)
        )
        self.exports = find_exports(outline, self._is_in_source, text.host_expressions)

    def _position(self, offset: int) -> tuple[int, str, str]:
        """The line, the file as markers spell it, and their flags, at an offset in the marked text."""
        text, start = self._source.text, offset
        while (start := text.rfind("\n# ", 0, start)) >= 0:
            if marker := _MARKER.match(text, start):
                return int(marker[1]) + text.count("\n", marker.end() + 1, offset), marker[2], marker[3]
        return 1, "", ""

    def _is_in_source(self, item: Declaration) -> bool:
        return unescape(encode(self._position(self._source.offset(item.start))[1])) in self._own_files

    def _end_of(self, item: Declaration) -> int:
        """The offset in the marked text at which a declaration ends, with any handlers of its `try`."""
        code, end = self._source.code, item.start + len(item.head) + len(item.body or ";")
        while handler := _HANDLER.match(code, end):
            end = closing(code, handler.end()) + 1
        return self._source.offset(end - 1) + 1

    def render(self, numbered: Mapping[int, Export], seed: int, trimmed: Mapping[bytes, bytes]) -> bytes:
        """The text to compile, with an entry for each of these exports. Their numbers start at 1."""
        edits, entries = [], []
        for number, export in numbered.items():
            structs = []
            for position, item in enumerate(export.declarations):
                end = self._end_of(item)
                code, struct = _struct(f"{seed:08x}_{number}_{position}", export, item)
                edits.append((end, end, _marker(number) + code + '\n# {} "{}"{}\n'.format(*self._position(end))))
                structs.append(struct)
            head = f'extern "C" __attribute__((visibility("default"))) int {symbol_of(number, export, seed)}'
            body = f"return jitcache_host::entry<{number}, {', '.join(structs)} >::run(@call, @params);"
            entries.append(_marker(number) + prefixed(f"{head}(void* @call, void** @params) {{ {body} }}"))
        text = self._text.render(trimmed=trimmed, edits=edits)
        if not entries:
            return text
        status = _STATUS if self._text.includes("driver_types.h") else ""
        return b'%s# 1 "entries.hpp" 3\n%s%s\n' % (text, _templates(), encode(status + "".join(entries)))


def _struct(suffix: str, export: Export, item: Declaration) -> tuple[str, str]:
    """The code that follows a function's declaration, on one line, and the name of the struct in it.

    The `suffix` of its names must differ between sources, or the linker would take one struct's code for another's.
    """
    name = f"jitcache_function_{suffix}"
    scope, _, callee = export.name.rpartition("::")
    parameters = function_parameters(item)
    head, alias, struct = "class = void", "", f"{name}<>"
    if export.request and "<" in export.request[1]:
        arguments = instances.split(export.request[1])[1]
        head, names, reordered = _template_heads(item, arguments, export.declarations)
        callee += f"<{names}>"
        alias = f"template <{reordered}> using jitcache_instance_{suffix} = {name}<{names}>;"
        struct = f"jitcache_instance_{suffix}<{', '.join(each for each in arguments if each != DEFAULT)} >"
    call = f"({callee})" + prefixed("(static_cast<@A&&>(@all)...)")
    members = [
        f"typedef void jitcache_type({', '.join(text for text, _ in parameters)});",
        prefixed("template <class... @A> static auto @call(@A&&... @all)")
        + f" -> decltype({call}) {{ return {call}; }}",
    ]
    for position, (_, default) in enumerate(parameters, 1):
        if default:
            members.append(prefixed(f"template <class @T> static @T @default(char (*)[{position}])"))
            members.append(f"{{ return {default}; }}")
    code = f'extern "C++" {{ template <{head}> struct {name} {{ {" ".join(members)} }}; {alias} }}'
    for namespace in reversed(list(filter(None, scope.removeprefix(item.qualified()).split("::")))):
        code = f"namespace {namespace} {{ {code} }}"  # The definition names its namespace.
    return code, "::".join(["", *filter(None, [scope]), struct])


def _template_heads(item: Declaration, arguments: Sequence[str], every: Sequence[Declaration]) -> tuple[str, str, str]:
    """A template's parameters without defaults, their names, and those that have `arguments` before the others.

    A default may be in any of `every` declaration of it.
    """
    plain, names, given, defaulted = (list[str]() for _ in range(4))
    for at, (parameter, text) in enumerate(declared_parameters(item)):
        name = parameter.name or f"jitcache_{at}"
        plain.append(text if parameter.name else f"{text} {name}")
        names.append(f"{name}..." if parameter.is_pack else name)
        default = next(filter(None, (declared_parameters(each)[at][0].default for each in every)), None)
        if default and (at >= len(arguments) or arguments[at] == DEFAULT):
            defaulted.append(f"{plain[-1]} = {default}")
        else:
            (defaulted if parameter.is_pack and defaulted else given).append(plain[-1])
    return ", ".join(plain), ", ".join(names), ", ".join([*given, *defaulted])


def without(numbered: Mapping[int, Export], failed: Collection[int]) -> dict[int, Export] | None:
    """The exports but those that `failed`. None if that is none of them, or would leave a name expression with none."""
    rest = {number: export for number, export in numbered.items() if number not in failed}
    asked, answered = ({export.request for export in each.values()} - {None} for each in (numbered, rest))
    return rest if len(rest) < len(numbered) and asked == answered else None
