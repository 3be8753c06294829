"""Our errors as IPython shows them: the user's own frames, and the compiler's messages in colour.

This is text with ANSI codes, which every front end escapes, and colours to suit its theme.
"""

from __future__ import annotations

import re
from types import TracebackType

from pygments import highlight
from pygments.formatters import TerminalFormatter
from pygments.lexers import get_lexer_by_name
from pygments.token import Keyword, Number, String, Token

from jitcache.errors import CompileError
from jitcache.notebook.shell import running_shell

# Bold red would be too dark to read in Jupyter's dark theme. The marker is black on yellow.
_BOLD, _RED, _MARKER, _RESET = "\x1b[1m", "\x1b[31m", "\x1b[30;43m", "\x1b[0m"
# Colours that a light and a dark background both leave readable.
_SCHEME = {
    kind: (colour, colour) for kind, colour in {Token: "", Keyword: "blue", Number: "green", String: "green"}.items()
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EXCERPT = re.compile(r"( *\d+ \| )(.*)")
_CARET = re.compile(r"( +\| )([ ~]*\^[ ~]*)")
_MESSAGE = re.compile(r"(\S.*?: )((?:fatal |catastrophic )?error|warning)\b(.*)")


def _printable(text: str) -> str:
    """Replace control characters by their symbols, so that a source cannot recolour or erase what is shown."""
    return _CONTROL.sub(lambda match: chr(0x2400 + ord(match[0])) if match[0] < " " else "\ufffd", text)


def _code(line: str, column: int | None) -> str:
    """A line of source in colours, with the word at `column` marked: a caret is lost under a line that wraps."""
    lexer, formatter = get_lexer_by_name("cuda", ensurenl=False), TerminalFormatter(colorscheme=_SCHEME)
    word = None if column is None else re.compile(r"\w+|\S").match(line, column)
    if word is None:
        return str(highlight(line, lexer, formatter))
    before, after = (highlight(part, lexer, formatter) for part in (line[: word.start()], line[word.end() :]))
    return f"{before}{_MARKER}{word[0]}{_RESET}{after}"


def coloured(log: str) -> str:
    """A compiler's output, with its messages, source lines and carets picked out."""
    plain, lines = _printable(log).strip("\n").split("\n"), []
    for line, following in zip(plain, [*plain[1:], ""], strict=True):
        if match := _EXCERPT.fullmatch(line):
            caret = _CARET.fullmatch(following)
            line = match[1] + _code(match[2], caret[2].index("^") if caret else None)
        elif match := _CARET.fullmatch(line):
            line = f"{match[1]}{_BOLD}{match[2]}{_RESET}"
        elif match := _MESSAGE.fullmatch(line):
            line = f"{_BOLD}{match[1]}{_RESET}{_BOLD if match[2] == 'warning' else _RED}{match[2]}{_RESET}{match[3]}"
        lines.append(line)
    return "\n".join(lines)


def _users_frames(whole: TracebackType | None) -> TracebackType | None:
    """The traceback without jitcache, IPython, and the call that IPython makes of a cell magic."""
    links = []
    while whole:
        links.append(whole)
        whole = whole.tb_next
    kept, callee = None, ""
    for link in reversed(links):
        frame = link.tb_frame
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        machinery = package in ("jitcache", "IPython", "ipykernel") or (package == "contextlib" and not kept)
        if not machinery and callee != "run_cell_magic":
            kept = TracebackType(kept, frame, link.tb_lasti, link.tb_lineno)
        callee = frame.f_code.co_name
    return kept


def render(error: BaseException) -> list[str]:
    """The lines that IPython shows in place of a full traceback."""
    shell, frames = running_shell(), _users_frames(error.__traceback__)
    lines: list[str] = []
    if shell and frames:
        # The blank exception has no chain of causes to show, and its message, which comes last, is dropped.
        lines += shell.InteractiveTB.structured_traceback(type(error), Exception(), frames, tb_offset=0)[:-1]
    headline, _, log = str(error).partition("\n")
    lines.append(f"{_RED}{type(error).__name__}{_RESET}: {_printable(headline)}")
    if log and isinstance(error, CompileError):
        lines.append("\n" + coloured(log))
    elif log:
        lines.append(_printable(log))
    return [*lines, *(_printable(str(note)) for note in getattr(error, "__notes__", ()))]
