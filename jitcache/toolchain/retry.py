"""Deciding whether a compile that failed inside the `extern "C"` wrapper must be repeated without it.

The repeat is the safety net for templates, overloads and clashes of linkage that `cxx.linkage` did not foresee. It is
skipped only when the log shows that the bare source would fail with the same errors.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from jitcache.toolchain.cxx import linkage
from jitcache.toolchain.diagnostics import without_wrapper_warnings

# These patterns are needed only after a failure, so they are not compiled on import.

#: The front end's errors that linkage has no part in: those of its lexer, its parser and name lookup, and the errors
#: that follow from them. nvcc and NVRTC share this front end.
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
#: A diagnostic with these words may be the wrapper's fault, even if it is only a warning.
_ABOUT_LINKAGE = (
    r"linkage|declaration is incompatible|conflict|redeclar|redefin|more than one instance|cannot overload"
    r"|already(?! been declared in the current scope)"  # The wrapper opens no scope, so it has no part in that one.
)
# A heading, and the indented lines after it: more of the message, the quoted source line and a caret.
_DIAGNOSTIC = (
    r"(?m)^(?:(?P<file>\S.*?)(?:\(\d+\))?: )?(?:catastrophic |internal )?(?P<severity>error|warning|remark|note)"
    r"(?: #[\w-]+)? *: (?P<message>.*)\n(?P<details>(?:[ \t].*\n)*)\n*"
)
_QUOTED_LINE = r"(?m)^  (.*)\n[ \t]*\^$"


class Diagnostic(NamedTuple):
    """One message of the compiler."""

    file: str
    severity: str
    message: str
    #: The source line that it points at, or None if it shows none, as for an error at the end of the source.
    quoted_line: str | None
    #: All of its text in the log.
    text: str


def parse_log(log: str) -> list[Diagnostic]:
    """The diagnostics in a log of the front end."""
    found = []
    for match in re.finditer(_DIAGNOSTIC, log):
        quoted = re.search(_QUOTED_LINE, match["details"])
        line = quoted[1] if quoted else None
        found.append(Diagnostic(match["file"] or "", match["severity"], match["message"], line, match[0]))
    return found


def syntax_errors(log: str) -> list[Diagnostic]:
    """The errors in `log` if each is a syntax error, and otherwise an empty list.

    Each of them quotes its line, unless it is at the end of the source.
    """
    errors = [item for item in parse_log(log) if item.severity == "error"]
    are_located = all(item.quoted_line is not None or item.file == "At end of source" for item in errors)
    return errors if are_located and all(re.fullmatch(_SYNTAX_ERROR, item.message) for item in errors) else []


def fails_without_wrapper(log: str, codes: Iterable[str], *, may_merge_names: bool) -> bool:
    """Whether the log of a failed compile in the wrapper is also what the bare source would give.

    That needs a syntax error, no word about linkage, and no sign that the parser was misled by the wrapper's own lines.

    Args:
        log: What the compiler printed.
        codes: The masked code of the user's files. A brace without a partner there could pair with the wrapper's.
        may_merge_names: Whether C linkage could silently merge names from different namespaces. That can cause almost
            any error that depends on a type or a value, so there must then be no such error.
    """
    log = without_wrapper_warnings(log)
    found = parse_log(log)
    errors = [item for item in found if item.severity == "error"]
    if linkage.MARK in log or any(error.quoted_line is None for error in errors):
        return False
    if any(re.search(_ABOUT_LINKAGE, item.message) for item in found):
        return False
    if may_merge_names and (not syntax_errors(log) or "has no member" in log):
        return False
    return any(re.fullmatch(_SYNTAX_ERROR, error.message) for error in errors) and all(map(linkage.braces_nest, codes))
