"""Deciding whether a source needs torch's real headers: before it is compiled, and after that has failed."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from itertools import takewhile

from jitcache.frameworks.extensions import installation, stand_ins
from jitcache.frameworks.extensions.extension import NeedsRealHeaders
from jitcache.frameworks.extensions.real_names import RealNames
from jitcache.frameworks.extensions.stand_ins import Usage
from jitcache.toolchain import diagnostics
from jitcache.toolchain.cxx import directives, lexer

#: Gives the real headers' names, which takes seconds the first time, or None if they cannot be known.
Names = Callable[[], RealNames | None]

_TORCH_MACRO = re.compile(r"(?:TORCH|AT|ATEN|C10|CAFFE2?|PYBIND11|THO|STD_TORCH|USE)_\w+")
#: These have the macros whose names do not show that they are torch's, such as `CHECK`.
_LOGGING_HEADERS = ("Logging", "logging_is_not_google_glog")
_TORCH_SCOPES = (*stand_ins.SCOPES, "cuda")
_TENSOR = ("Tensor", "TensorBase")
_TORCH_TYPE = re.compile(r"\b(?:torch|at|c10|caffe2|pybind11|jitcache_torch)::")
_QUOTE = "[\"'‘’]"  # noqa: RUF001
#: How the CUDA front end and gcc say that a name is not declared. Each has the group `name`, and most have `scope`.
_UNDECLARED = [
    re.compile(pattern.replace("~", _QUOTE))
    for pattern in (
        r"(?:identifier )?~(?P<name>\w+)~ (?:is undefined|(?:was not|has not been) declared|does not name a type)",
        r"(?:namespace|class) ~(?P<scope>.+)~ has no member ~(?P<name>\w+)~",
        r"~(?:const )?(?:class |struct |using .* = class )?(?P<scope>.+?)~"
        r"(?: \{aka .*\})? has no member named ~(?P<name>\w+)~",
        r"~(?P<name>\w+)~ (?:is not a member of|in namespace) ~(?P<scope>[\w:]+)~",
    )
]
#: These hold whatever else torch declares: it adds no conversion to a number, a pointer or an enum to these types.
_CERTAIN = re.compile(
    rf"no suitable conversion function from {_QUOTE}(?:const )?at::(?:Tensor|DeprecatedTypeProperties)\b"
    r"|argument of type .* is incompatible with parameter of type|a value of type .* cannot be"
    rf"|too (?:few|many) arguments|no matching function for call to {_QUOTE}at::Tensor::(?:size|stride)\("
)
#: These may come from a missing declaration, though they name no type of torch's.
_DOUBTFUL = re.compile(r"std::|incomplete|not a template|non-template|must be a class or namespace name|ambiguous")


def is_real_header(name: str) -> bool:
    """Whether a header is torch's, and has no stand-in."""
    folders = installation.SYSTEM_FOLDERS[:2]
    return name not in (*stand_ins.REPLACED, *stand_ins.LIGHT) and any(
        os.path.isfile(os.path.join(each, name)) for each in folders
    )


def check_includes(texts: Iterable[str]) -> None:
    """Raise `NeedsRealHeaders` if one of these sources includes a header that has no stand-in."""
    for include in (each for text in texts for each in directives.includes(lexer.Source(text))):
        if include.name and is_real_header(include.name):
            raise NeedsRealHeaders(f"<{include.name}>")


def reason_before(used: Usage, main_header: str, names: Names) -> str | None:
    """What the source uses that only the real headers have, as far as its words show."""
    if name := next(filter(is_real_header, sorted(used.headers)), None):
        return f"<{name}>"
    known = stand_ins.known_words(main_header) | used.defined | {"TORCH_EXTENSION_NAME"}
    macros, qualified = set(filter(_TORCH_MACRO.fullmatch, used.words)) - known, used.qualified - known
    logging = "".join(installation.header(f"c10/util/{name}.h") for name in _LOGGING_HEADERS)
    macros |= {name for name in used.tested - known if name.startswith("HAVE_") or f"#define {name}(" in logging}
    for name in sorted(macros | qualified):
        real = names()
        if real is None or real.has(name, None if name in qualified else [""]):
            return name
    return None


def reason_after(log: str, used: Usage, unexpanded: set[str], known: set[str], names: Names) -> str | None:
    """What may have made a compile fail that the real headers have. None if they would fail too.

    Only the first error counts, since the others may follow from it. `unexpanded` are the words of the user's code that
    the preprocessor left. One that is a macro of the real headers can cause any error.
    `known` are the stand-ins' words.
    """
    found = diagnostics.parse_log(log)
    first = next((at for at, each in enumerate(found) if each.severity == "error"), None)
    if first is None or re.search("No such file|cannot open source file", found[first].message):
        return None
    error, notes = found[first], takewhile(lambda each: each.severity == "note", found[first + 1 :])
    said = " ".join(each.without_quotes for each in (error, *notes))
    if error.file.startswith((installation.INCLUDE, stand_ins.MAIN_HEADER, *os.listdir(stand_ins.FOLDER))):
        return f"what the stand-ins lack here: {error.message}"
    if undeclared := next(filter(None, (pattern.match(error.message) for pattern in _UNDECLARED)), None):
        alias = re.search(rf"\{{aka {_QUOTE}(?:const )?(?:class |struct )?(.*?){_QUOTE}\}}", error.message)
        scope = undeclared.groupdict().get("scope")
        if _may_be_declared(undeclared["name"], alias[1] if alias and scope else scope, used, names):
            return undeclared["name"]
    elif not _CERTAIN.match(error.message) and (_TORCH_TYPE.search(said) or _DOUBTFUL.search(error.message)):
        return f"what the stand-ins lack here: {error.message}"
    macros = set(real.macros) if (real := names()) else None
    if real and not undeclared:  # gcc takes an unknown template or namespace for a mistake of syntax.
        scoped = re.findall(r"(\w+)\s*(?:::|<[^<>;]*>)|using\s+namespace\s+(\w+)", error.text.partition("\n")[2])
        unknown: set[str] = {word for pair in scoped for word in pair} & unexpanded - known
        if name := next((word for word in sorted(unknown) if real.has(word) and not real.has(word, ["std"])), None):
            return name
    words = (word for word in sorted(unexpanded) if word not in used.defined)
    return next(
        (word for word in words if macros is None or word in macros or (word in used.called and f"{word}(" in macros)),
        None,
    )


def _may_be_declared(name: str, scope: str | None, used: Usage, names: Names) -> bool:
    scope = scope and re.sub(r"<.*>", "", scope)
    if scope and scope.partition("::")[0] not in (*_TORCH_SCOPES, *used.aliases, "std", "thrust"):
        return False
    if (real := names()) is None:
        return True
    if scope is None:  # A function may be found through its arguments' namespaces.
        return real.has(name, None if used.opened or name in used.called else [""])
    if scope.endswith(_TENSOR):
        return real.has(name, _TENSOR)
    if scope in (*_TORCH_SCOPES, "std"):
        return real.has(name, [scope, *_TORCH_SCOPES] if scope != "std" else [scope])
    return name in real.words
