"""Rewriting compiler messages to show the lines that the user wrote, and adding advice to errors."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

from jitcache.core import scratch
from jitcache.core.request import Request
from jitcache.errors import CompileError
from jitcache.toolchain.cxx import linkage
from jitcache.toolchain.cxx.text import clean, encode, readable, wide_encoding

# A diagnostic of the CUDA front end: the message, the line as the front end saw it, and a caret.
_EXCERPT = re.compile(
    r"^(?P<head>(?P<file>[^\n]+?)\((?P<line>\d+)\): [^\n]*\n(?: {6,}[^\n]*\n)*?)"
    r"  (?P<code>[^\n]*)\n  (?P<pad>[ \t]*)\^$",
    re.MULTILINE,
)
# A diagnostic of the host preprocessor, with any lines that it quotes.
_PREPROCESSOR = re.compile(
    r"^(?P<head>(?P<file>[^\n]+?):(?P<line>\d+):(?P<column>\d+): [^\n]*\n)(?: +\d* \|[^\n]*\n)*", re.MULTILINE
)
_MISSING = re.compile(r"fatal error: (.+?): No such file|cannot open source file \"(.+?)\"")
_ARCH_SPECIFIC = re.compile(r"'(wgmma|setmaxnreg|tensormap|tcgen05)\b[^\n]*?\b(?:sm|compute)_(\d+)'")
_DEVICE_LAUNCH = re.compile(r"error: (?:kernel launch from .* requires separate compilation|device-side kernel launch)")
_WIDTH = 160
#: After a syntax error, the parser says where it resumed. That can be the wrapper's brace, where the source has ended.
_RESTART_AT_WRAPPER = re.compile(rf"(?m)^.*: warning #12-D: .*\n  {re.escape(linkage.CLOSE)}\n *\^\n*")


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

    def from_front_end(match: re.Match[str]) -> str:
        if (line := line_of(match["file"], int(match["line"]))) is None:
            return match[0]
        return _excerpt(match, line, _column(match["code"].replace("\t", " "), len(match["pad"]), line))

    def from_preprocessor(match: re.Match[str]) -> str:
        # For an in-memory text, the host preprocessor quotes nothing, or quotes an unrelated file of the same name.
        if match["file"] not in texts or (line := line_of(match["file"], int(match["line"]))) is None:
            return match[0]
        column = len(line.encode()[: max(0, int(match["column"]) - 1)].decode(errors="ignore"))
        return _excerpt(match, line, column) + "\n"

    return _PREPROCESSOR.sub(from_preprocessor, _EXCERPT.sub(from_front_end, without_wrapper_warnings(log)))


def without_wrapper_warnings(log: str) -> str:
    """Drop the harmless warnings that the `extern "C"` wrapper causes."""
    return without_warnings(_RESTART_AT_WRAPPER.sub("", log), '"main" cannot be declared in a linkage-specification')


def without_warnings(log: str, pattern: str) -> str:
    """Drop the warnings that match `pattern`, and the remark on suppressing warnings if none is left."""
    log = re.sub(rf"(?m)^(?=.*(?:{pattern})).*warning #\d+-D: .*\n(?:.+\n)*\n*", "", log)
    without_remark = re.sub(r"Remark: The warnings can be suppressed.*\n*", "", log)
    return log if "warning" in without_remark else without_remark


def _excerpt(match: re.Match[str], line: str, column: int) -> str:
    start = max(0, column - _WIDTH // 2) if len(line) > _WIDTH else 0
    return f"{match['head']}{match['line']:>5} | {line[start : start + _WIDTH]}\n      | {' ' * (column - start)}^"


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
        return '. If the function is defined in another source, build both with options="-rdc=true" and link them'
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
    for name in dict.fromkeys(re.findall(r"(?m)^(.+?)(?::\d+:\d+|\(\d+\)): ", log)):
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
