"""Parsing compiler messages, rewriting them to show the lines that the user wrote, and adding advice to errors."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.core.request import Request
from jitcache.errors import CompileError
from jitcache.toolchain.cxx import brackets, linkage
from jitcache.toolchain.cxx.text import clean, encode, readable, wide_encoding

# A heading in the style of the CUDA front end, `file(line):`, or of gcc, `file:line:column:`, and then indented lines.
_DIAGNOSTIC = re.compile(
    r"^(?:(?P<file>\S.*?)(?:[(:](?P<line>\d+)(?:\)|:(?P<column>\d+)))?: )?(?:catastrophic |internal |fatal )?"
    r"(?P<severity>[Ee]rror|[Ww]arning|remark|note)(?: #[\w-]+)? *: (?P<message>.*)(?:\n[ \t].*)*\n*",
    re.MULTILINE,
)
#: How the front end and gcc quote the line that a diagnostic is about.
_FRONT_END_QUOTE = re.compile(r"^  (?P<code>.*)\n  (?P<indent>[ \t]*)\^$", re.MULTILINE)
_GCC_QUOTE = re.compile(r"(?:\n +\d* \|.*)+|$", re.MULTILINE)
#: The front end's errors from its lexer, its parser and name lookup, and the errors that follow from them. nvcc and
#: NVRTC share this front end. The pattern is needed only after a failure, so it is not compiled on import.
_SYNTAX_ERROR = (
    r'expected (?:an? )?"[^"]+"(?: or (?:an? )?"[^"]+"| introducing .*)?|expected either .*'
    r"|expected an? (?:expression|identifier|declaration|statement|type specifier|member name)"
    r'|(?:identifier|label) "[^"]+" (?:is undefined|was referenced but not defined)'
    r'|(?:class|namespace|union|enum) "[^"]+" has no member "[^"]+"|the global scope has no "[^"]+"'
    r'|name followed by "::" must be a class or namespace name|(?:parameter|variable) "[^"]+" is not a type name'
    r"|unrecognized token|missing closing quote|extra text after expected end of number|invalid (?:octal|floating).*"
    r"|this declaration has no storage class or type specifier|explicit type is missing .*|type name is not allowed"
    r'|invalid combination of type specifiers|attribute "\w+" does not apply here'
    r'|incomplete type (?:"void" )?is not allowed|a (?:break|continue) statement may only be used within .*'
    r"|#error directive: .*|cannot open source file .*"
)
#: A diagnostic with these words may be caused by the `extern "C"` block, even if it is only a warning.
_ABOUT_LINKAGE = (
    r"linkage|declaration is incompatible|conflict|redeclar|redefin|more than one instance|cannot overload"
    r"|already(?! been declared in the current scope)"  # The block opens no scope, so it cannot cause that one.
)
_MISSING = re.compile(r"fatal error: (.+?): No such file|cannot open source file \"(.+?)\"")
_ARCH_SPECIFIC = re.compile(r"'(wgmma|setmaxnreg|tensormap|tcgen05)\b[^\n]*?\b(?:sm|compute)_(\d+)'")
_DEVICE_LAUNCH = re.compile(r"error: (?:kernel launch from .* requires separate compilation|device-side kernel launch)")
_WIDTH = 160


class Diagnostic(NamedTuple):
    """One message of nvcc, of its host preprocessor or of NVRTC."""

    file: str
    #: These count from 1, and are 0 where the message gives none. Only gcc gives a column, which is in bytes.
    line: int
    column: int
    severity: str
    message: str
    #: All of its text in the log.
    text: str

    @property
    def quoted_line(self) -> str | None:
        """The source line that the front end shows. There is none for an error at the end of the source."""
        quote = _FRONT_END_QUOTE.search(self.text)
        return quote["code"] if quote else None

    @property
    def without_quotes(self) -> str:
        """Its text without the lines of the source that it shows."""
        return _GCC_QUOTE.sub("", _FRONT_END_QUOTE.sub("", self.text))

    @property
    def is_syntax_error(self) -> bool:
        """Whether it is about the spelling of the code or an undeclared name, and not about a type or a value."""
        return bool(re.fullmatch(_SYNTAX_ERROR, self.message))


def _parse(match: re.Match[str]) -> Diagnostic:
    return Diagnostic(
        file=match["file"] or "",
        line=int(match["line"] or 0),
        column=int(match["column"] or 0),
        severity=match["severity"].lower(),
        message=match["message"],
        text=match[0],
    )


def parse_log(log: str) -> list[Diagnostic]:
    """The diagnostics in a compiler's output."""
    return list(map(_parse, _DIAGNOSTIC.finditer(log)))


def errors_in(log: str) -> list[Diagnostic]:
    """The errors in a compiler's output."""
    return [item for item in parse_log(log) if item.severity == "error"]


def without_warnings(log: str, is_unwanted: Callable[[Diagnostic], bool]) -> str:
    """Drop the unwanted warnings with their notes, and the remark on suppressing warnings if none is left."""
    drops = False
    for item in parse_log(log):
        if item.severity != "note":
            drops = item.severity == "warning" and is_unwanted(item)
        if drops:
            log = log.replace(item.text, "", 1)
    without_remark = re.sub(r"Remark: The warnings can be suppressed.*\n*", "", log)
    return log if "warning" in without_remark else without_remark


def _without_linkage_warnings(log: str) -> str:
    """Drop the harmless warnings that the `extern "C"` block causes.

    One is about `main`. The other says where the parser resumed after an error, if that is the block's closing brace.
    """

    def is_unwanted(item: Diagnostic) -> bool:
        resumes_at_brace = item.message.startswith("parsing restarts") and item.quoted_line == linkage.CLOSE
        return resumes_at_brace or '"main" cannot be declared in a linkage-specification' in item.message

    return without_warnings(log, is_unwanted)


def may_blame_linkage(log: str, codes: Iterable[str]) -> bool:
    """Whether the `extern "C"` block may have caused or changed these errors, so that a bare compile must follow.

    It has not if there is a syntax error, no word about linkage, and no sign that the block's own lines misled the
    parser. `codes` is the user's masked code by file, in which a brace with no partner could pair with the block's.
    """
    log = _without_linkage_warnings(log)
    errors = errors_in(log)
    return (
        not any(error.is_syntax_error for error in errors)
        or any(re.search(_ABOUT_LINKAGE, item.message) for item in parse_log(log))
        or linkage.MARK in log
        or any(error.quoted_line is None for error in errors)
        or not all(brackets.is_balanced(code, "{") for code in codes)
    )


def _column(seen: str, column: int, original: str) -> int:
    """Map a column of the preprocessed line `seen` to a column of the line as it was written."""
    from difflib import SequenceMatcher

    if max(len(seen), len(original)) > 4000:
        return min(column, len(original))
    for tag, start, end, other, _ in SequenceMatcher(None, seen, original, autojunk=False).get_opcodes():
        if start <= column < end:
            return other + (column - start if tag == "equal" else 0)
    return len(original.rstrip())


def with_source_lines(log: str, request: Request, source_name: str) -> str:
    """Replace each quoted line of preprocessed text by the numbered line that the user wrote.

    `source_name` is the name by which the compiler knows the request's source.
    """
    texts = {source_name: request.source, **dict(request.headers)}
    files: dict[str, list[str]] = {}

    def line_of(name: str, number: int) -> str | None:
        if name not in files:
            files[name] = []
            with contextlib.suppress(OSError, ValueError):
                files[name] = readable(encode(texts[name] if name in texts else clean(scratch.read(name)))).split("\n")
        return files[name][number - 1].replace("\t", " ") if 0 < number <= len(files[name]) else None

    def rewrite(match: re.Match[str]) -> str:
        item = _parse(match)
        if (quote := _FRONT_END_QUOTE.search(item.text)) and (line := line_of(item.file, item.line)) is not None:
            column = _column(quote["code"].replace("\t", " "), len(quote["indent"]), line)
            return item.text.replace(quote[0], _excerpt(item.line, line, column), 1)
        # For an in-memory text, gcc quotes nothing, or quotes an unrelated file of the same name.
        if item.column and item.file in texts and (line := line_of(item.file, item.line)) is not None:
            column = len(line.encode()[: item.column - 1].decode(errors="ignore"))
            return _GCC_QUOTE.sub(lambda _: "\n" + _excerpt(item.line, line, column), item.text, count=1)
        return item.text

    return _DIAGNOSTIC.sub(rewrite, _without_linkage_warnings(log))


def _excerpt(number: int, line: str, column: int) -> str:
    """A numbered source line with a caret below it. A long line is cut to the text around the column."""
    start = max(0, column - _WIDTH // 2) if len(line) > _WIDTH else 0
    return f"{number:>5} | {line[start : start + _WIDTH]}\n      | {' ' * (column - start)}^"


def _hint(log: str, request: Request) -> str:
    """Advice to append to the error's first line, for the mistakes that can be recognised from the log."""
    if missing := _MISSING.search(log):
        name = missing[1] or missing[2]
        if name.startswith("pycuda-"):
            return f". {name} comes with PyCUDA, which is not installed"
        is_quoted = re.search(rf'include\s*"{re.escape(name)}"', log)
        if "cannot open source file" in log and not os.path.isfile(name) and not is_quoted:
            return (
                f'. If {name} is a host header, NVRTC lacks it: use <cuda/std/...> or backend="nvcc". '
                "Otherwise pass its folder in include_dirs="
            )
        where = "include_dirs=['.']" if os.path.isfile(name) else "its folder in include_dirs=, or its text in headers="
        return f". To find {name}, pass {where}"
    if "Unresolved extern function" in log:
        hint = '. If the function is defined in another source, build both with options="-rdc=true" and link them'
        if "Unresolved extern function '_Z" in log:
            hint += '. If it is one of the toolkit\'s, such as __nv_expf, write extern "C" before its declaration'
        return hint
    if "linkage specification is incompatible" in log:
        return '. Write extern "C" before the first declaration too, or before none'
    if _DEVICE_LAUNCH.search(log):
        return '. A kernel that launches kernels needs DynamicSourceModule, or options="-rdc=true" and a link'
    if refused := _ARCH_SPECIFIC.search(log):
        instruction, number = refused[1], int(refused[2])
        if f"sm_{number}a" in request.arch and request.target == "fatbin":
            return f'. nvcc also puts PTX for sm_{number} in this fatbin. To leave that out, pass code="sm_{number}a"'
        if instruction == "wgmma":
            return '. wgmma is only for Hopper GPUs, and needs arch="sm_90a"'
        if number >= (100 if instruction == "tcgen05" else 90):
            return f'. {instruction} needs an arch with the suffix "a": pass arch="sm_{number}a"'
    for name in dict.fromkeys(item.file for item in parse_log(log) if item.line):
        with contextlib.suppress(OSError):
            if wide_encoding(scratch.read(name)):
                return f". {name} is saved as UTF-16, which compilers cannot include: save it as UTF-8"
    return ""


def compile_error(
    what: str, request: Request, command: Sequence[str], stdout: str, stderr: str, name: str
) -> CompileError:
    """The error for a failed compile. `what` is its first line, and `name` is what diagnostics call the source."""
    stderr = with_source_lines(stderr, request, name)
    return CompileError(what + _hint(stderr, request), command, stdout, stderr, readable(encode(request.source)), name)
