"""The `extern "C"` wrapper, which gives kernels unmangled symbols and must not change what a source means.

C linkage ignores namespaces: `a::x` and `b::x` become one variable, and `safe::sqrt` becomes the library's `sqrt`. A
source to which that could happen is also compiled bare, without the wrapper, and the two results are compared.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, takewhile
from typing import Literal

from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.declarations import Declaration, Function, declarations
from jitcache.toolchain.cxx.directives import branches, macro_bodies
from jitcache.toolchain.cxx.lexer import Source

#: How a source is compiled. "wrapped" puts all of it inside the wrapper. "isolated" does too, but gives C++ linkage to
#: everything in a namespace except kernels. "bare" has no wrapper.
Linkage = Literal["wrapped", "isolated", "bare"]

#: Ends each line that the wrapper adds, so that a diagnostic which quotes such a line can be recognised.
MARK = "/* jitcache wrapper */"
OPEN_C, OPEN_CXX, CLOSE = f'extern "C" {{ {MARK}', f'extern "C++" {{ {MARK}', f"}} {MARK}"

_NAMESPACE = re.compile(r"\b(?:(using)\s+|inline\s+)?namespace\b(?!\s*\w+\s*=)")
_INLINE = {"inline", "__inline__", "__inline", "__forceinline__", "constexpr"}
_WITHOUT_LINKAGE = {"using", "typedef", "static_assert", "namespace"}
_CLASS_KEYS = {"struct", "class", "union", "enum"}


def _is_wrapped(item: Declaration) -> bool:
    return item.linkage != "C++"


def cannot_be_wrapped(outline: Sequence[Declaration]) -> bool:
    """Whether `extern "C"` around this code is sure to be an error, because it has a template or an overload."""
    if any(_is_wrapped(item) and item.has_template for item in outline):
        return True
    defined: Counter[tuple[str, tuple[str, ...]]] = Counter()
    exempt = set()  # A function keeps the linkage of its first declaration, and static ones may overload.
    for item in outline:
        if function := item.function():
            if not _is_wrapped(item) or "static" in item.tokens:
                exempt.add(function.name)
            elif item.body and len(lexer.words(" ".join(item.tokens))) > 1:
                defined[function.name, item.namespace if "" in item.namespace else ()] += 1
    return any(count > 1 and name not in exempt for (name, _), count in defined.items())


def may_open_namespace(masked: str) -> bool:
    """Whether text that has not been preprocessed might define a namespace, itself or through a library's macro."""
    return "NAMESPACE" in masked or any(not match[1] for match in _NAMESPACE.finditer(masked))


def _declares_in_enclosing_namespace(item: Declaration) -> bool:
    """Whether an item's body has an `extern` or `friend` declaration, which belongs to the namespace."""
    return any(word in item.body and word in lexer.words(item.body) for word in ("extern", "friend"))


def _has_no_symbol(item: Declaration) -> bool:
    """Whether an item declares nothing with external linkage: an alias, a type, a constant or a static."""
    tokens = item.tokens
    named = [token for token in takewhile(":".__ne__, tokens) if token not in (*_CLASS_KEYS, "final")]
    is_type = tokens[0] in _CLASS_KEYS and len(named) < 2
    is_constant = item.constant() and not {"extern", "inline", "volatile", ","} & set(tokens)
    return bool(tokens[0] in _WITHOUT_LINKAGE or is_type or is_constant or "static" in tokens)


def _is_initialised_in_parentheses(item: Declaration, function: Function) -> bool:
    """Whether what looks like a prototype is a variable, as in `__constant__ float g(9.8f)`."""
    starts_with_value = re.match(r"[\d.+-]", "".join(function.parameters[:1]))
    return not item.body and bool(starts_with_value or re.search(r"\(\((?:constant|shared|managed)\)\)", item.head))


def needs_comparing(outline: Sequence[Declaration], is_system_function: Callable[[str], bool]) -> bool:
    """Whether the wrapper could merge names in this preprocessed code, so that it must be compared with bare code.

    That is so if a namespace holds anything but types, constants, and functions with unique names. A variable always
    counts, since its C++ name can be learnt only from the comparison.
    """
    namespaces_of: dict[str, set[tuple[str, ...]]] = {}
    for item in outline if any(item.namespace for item in outline) else ():
        for word in (
            *(item.tokens if item.tokens[:1] != ["using"] else ()),
            *(lexer.words(item.body) if _declares_in_enclosing_namespace(item) else ()),
        ):
            namespaces_of.setdefault(word, set()).add(item.namespace)
    for item in outline:
        if not (item.namespace and item.linkage is None and item.tokens):
            continue
        if _declares_in_enclosing_namespace(item):
            return True
        if not _has_no_symbol(item):
            if (function := item.function()) is None or _is_initialised_in_parentheses(item, function):
                return True
            name = function.name
            if namespaces_of.get(name) != {item.namespace} or name.startswith("__") or is_system_function(name):
                return True
    return False


def _shared_inline_functions(outline: Sequence[Declaration]) -> list[Declaration]:
    """The inline functions in namespaces. With C linkage, a linker would silently merge those of one name."""
    functions = [
        (item, (item.namespace, function.name))
        for item in outline
        if item.namespace and item.linkage is None and not item.is_kernel and (function := item.function())
    ]
    inline = {name for item, name in functions if _INLINE.intersection(item.tokens)}
    inline -= {name for item, name in functions if "static" in item.tokens}
    return [item for item, name in functions if name in inline]


def is_edited_for_linking(outline: Sequence[Declaration]) -> bool:
    """Whether relocatable code needs `insertions`, lest the wrapper share something with other sources."""
    return any("" in item.namespace for item in outline) or bool(_shared_inline_functions(outline))


def _isolating_edits(code: str, *, only_unnamed: bool = False) -> Iterable[tuple[int, str]]:
    """The insertions that give namespaces C++ linkage, and their kernels C linkage."""
    for match in _NAMESPACE.finditer(code):
        if not match[1] and (not only_unnamed or re.compile(r"\s*\{").match(code, match.end())):
            yield match.start(), 'extern "C++" '
    for item in declarations(code + ";"):
        has_linkage = item.linkage or {"static", "extern", "template"}.intersection(item.tokens)
        if item.is_kernel and not has_linkage and (not only_unnamed or "" in item.namespace):
            yield item.start + _end_of_macro_calls(item.head), 'extern "C" '


def _end_of_macro_calls(head: str) -> int:
    """Where a kernel's declaration starts in `head`, after any macros that open or close a namespace."""
    calls = re.match(r"(?:(?!__)[A-Z_][A-Z_\d]*\b\s*(?:\([^()]*\))?\s*)*", head)
    return calls.end() if calls else 0


def insertions(source: Source, linkage: Linkage, relocatable: bool) -> list[tuple[int, int, str]]:
    """The edits that a source needs inside the wrapper, in the form that `text.edited` takes."""
    found: list[tuple[int, str]] = []
    if linkage == "isolated":
        for start, code in ((0, source.code), *macro_bodies(source)):
            found += [(start + offset, text) for offset, text in _isolating_edits(code)]
    elif linkage == "wrapped" and relocatable:
        found += [(item.start, 'extern "C++" ') for item in _shared_inline_functions(declarations(source.code))]
        found += _isolating_edits(source.code, only_unnamed=True)
    return [(source.offset(position), source.offset(position), text) for position, text in found]


def unclosed_braces(code: str) -> int:
    """How many more braces masked code opens than it closes. With or without the wrapper, only 0 can compile."""
    return code.count("{") - code.count("}")


def is_cut_short(code: str) -> bool:
    """Whether masked code ends inside a declaration. One that ends in `)` may end with the call of a macro."""
    return code.rstrip()[-1:] not in ("", ";", "}", ")")


def braces_nest(code: str) -> bool:
    """Whether each brace in masked code is paired with another in it, and so cannot pair with one of the wrapper's."""
    depths = accumulate(1 if brace == "{" else -1 for brace in re.findall("[{}]", code))
    return not unclosed_braces(code) and all(depth >= 0 for depth in depths)


def shows_all_braces(source: Source) -> bool:
    """Whether a source's braces can be counted without preprocessing it.

    That needs them to be paired within each macro's body, each `#if` branch, and each pair of parentheses, which may
    hold a macro's arguments.
    """
    depth, depths_at_parentheses = 0, []
    for mark in re.findall("[(){}]", source.code):
        depth += (mark == "{") - (mark == "}")
        if mark == "(":
            depths_at_parentheses.append(depth)
        elif mark == ")" and depths_at_parentheses and depths_at_parentheses.pop() != depth:
            return False
    bodies = (body.replace("<%", "{").replace("%>", "}") for _, body in macro_bodies(source))
    conditional = (source.code[branch.opener.end : branch.end] for branch in branches(source))
    return not source.ambiguity and all(map(braces_nest, (*bodies, *conditional)))
