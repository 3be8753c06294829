"""Finding the declarations at namespace scope in masked code. A list of them is called an outline.

This is not a full parser, and need not be. Each finding is either checked by a compiler, or costs no more than a second
compile or a parameter's name if it is wrong.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from jitcache.core.cxx.types import SCALARS
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.brackets import closing, comma_separated, is_shift, outside_brackets

#: The characters at which a declaration's head can end.
STRUCTURE = re.compile(r"[{};]")
#: The words whose parentheses are no parameter list.
DECORATIONS = {
    *("__attribute__", "__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__align__", "alignas", "__declspec"),
    "decltype",
}
_TYPE_WORDS = {"void", *(word for name in SCALARS for word in name.split())}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__", "struct", "enum", "typename"}
#: A declaration that has one of these before its parentheses is of no function that can be called by its name.
_NO_FUNCTION = {"=", "operator", "typedef", "using", "~", "consteval", "["}
_MAX_HEAD = 8192
_ASSIGNMENT = re.compile(r"(?<![=<>!])=(?!=)")


class Function(NamedTuple):
    """The name and the parameters of a declared function."""

    name: str
    #: The tokens between its parentheses.
    parameters: Sequence[str]


class Declaration(NamedTuple):
    """One declaration at namespace scope."""

    #: The tokens before its `{` or `;`, without attributes.
    tokens: Sequence[str]
    #: `head` is the same part as masked text, with attributes. `body` is its masked braces and their content, if it has
    #: any.
    head: str
    body: str
    #: Where `head` starts in the code.
    start: int
    #: The names of the enclosing namespaces. An unnamed namespace is "".
    namespace: tuple[str, ...]
    #: The linkage that the code itself gives it: "C", "C++", or None.
    linkage: str | None
    #: If it is a template or has a `=`, `head` with its literals, where `declarations` was given the text.
    text: str = ""

    @property
    def has_template(self) -> bool:
        """Whether it is a template, or has one as a member."""
        return any("template" in text and re.search(r"\btemplate\s*<", text) for text in (self.head, self.body))

    @property
    def is_kernel(self) -> bool:
        return bool(re.search(r"\b__global__\b|\(\(\s*global\s*\)\)", self.head))

    @property
    def is_template(self) -> bool:
        return list(self.tokens[:2]) == ["template", "<"]

    def qualified(self, *names: str) -> str:
        """A name with this declaration's namespaces before it."""
        return "::".join(filter(None, (*self.namespace, *names)))

    def function(self) -> Function | None:
        """The function that this declares, unless it is a member, has a trailing return type or is one of several."""
        tokens = self.tokens[:-1] if self.tokens[-1:] == ["noexcept"] else self.tokens
        if "(" not in tokens or closing(tokens, opening := tokens.index("(")) != len(tokens) - 1:
            return None
        first = tokens.index("operator") if "operator" in tokens[:opening] else opening - 1
        if first < 0 or not lexer.is_word(tokens[first]) or "=" in tokens[:first] or tokens[first - 1] == "::":
            return None
        return Function("".join(tokens[first:opening]), tokens[opening + 1 : -1])

    def kernel(self) -> Function | None:
        """The kernel or kernel template that this declares, if any. Its name includes its namespaces."""
        return self._named_function() if self.is_kernel else None

    def host_function(self) -> Function | None:
        """The function or function template for the CPU that this declares, if any. A member may be among them."""
        spaces = re.findall(r"\(\(\s*(global|device|host)\s*\)\)", self.head)
        if "(" not in self.tokens or "global" in spaces or ("device" in spaces and "host" not in spaces):
            return None
        outside = [self.tokens[index] for index in outside_brackets(self.tokens, "<")]
        before = outside[: outside.index("(")] if "(" in outside else []
        if len(before) < 2 or not _NO_FUNCTION.isdisjoint(before) or before[-1] in _TYPE_WORDS:
            return None
        return self._named_function()

    def _named_function(self) -> Function | None:
        outside = list(outside_brackets(self.tokens, "<"))
        opening = next((index for index in outside if self.tokens[index] == "("), None)
        before = [self.tokens[index] for index in outside if opening and index < opening]
        if opening is None or not before or not lexer.is_word(before[-1]):
            return None
        names = [before.pop()]
        while len(before) > 1 and before.pop() == "::":
            names.insert(0, before.pop())
        parameters = self.tokens[opening + 1 : closing(self.tokens, opening)]
        return Function(self.qualified(*names), parameters)

    def initialised_names(self) -> list[str]:
        """The names, with their namespaces, of the variables to which this gives a first value."""
        parts = [[part[index] for index in outside_brackets(part, "<[")] for part in comma_separated(self.tokens)]
        names = []
        for tokens in parts:
            if "=" in tokens or "(" in tokens or (self.body and tokens is parts[-1]):
                end = next((at for at, token in enumerate(tokens) if token in "=("), len(tokens))
                names += tokens[max(end - 1, 0) : end]
        return list(map(self.qualified, names))

    def constant(self) -> str | None:
        """The name of the variable that this declares, if that is const."""
        tokens = [self.tokens[index] for index in outside_brackets(self.tokens, "<[")]
        declarator = tokens[: tokens.index("=")] if "=" in tokens else tokens
        last = declarator[len(declarator) - declarator[::-1].index("*") :] if "*" in declarator else declarator
        is_const = "const" in last or "constexpr" in declarator
        return last[-1] if last and is_const and "(" not in declarator and lexer.is_word(last[-1]) else None


def _without_attributes(tokens: list[str]) -> list[str]:
    """The tokens without attributes and the like, whose parentheses would look like a parameter list."""
    kept, index = [], 0
    while index < len(tokens):
        following = tokens[index + 1 : index + 2]
        if tokens[index] in DECORATIONS and following == ["("]:
            index = closing(tokens, index + 1)
        elif tokens[index] == "[" and following == ["["]:
            index = closing(tokens, index)
        else:
            kept.append(tokens[index])
        index += 1
    return kept


def head_tokens(head: str) -> list[str]:
    """The `lexer.tokens` of a declaration's head. A `<` or `>` in a default that is surely no bracket is a `?`."""
    tokens = _template_head_tokens(head)
    if "=" not in tokens or not (_is_kernel(tokens) or _has_default(tokens)):
        return tokens
    spans = lexer.token_spans(head[:_MAX_HEAD])
    start = closing(tokens, 1) if tokens[:2] == ["template", "<"] else 0
    defaults = [at for at in range(start, len(tokens)) if _ASSIGNMENT.match(head, spans[at][0])]
    # A template's arguments end within the parentheses, and before the next default.
    for index in reversed(range(defaults[0], len(tokens)) if defaults else ()):
        if tokens[index] == "<" and not is_shift(tokens, index):
            end = closing(tokens, index)
            if end == len(tokens) or any(index < at < end for at in defaults) or head.startswith("<=", spans[index][0]):
                tokens[index] = "?"
    return tokens


def _has_default(tokens: list[str]) -> bool:
    """Whether the first `=` after any template parameters is inside parentheses."""
    rest = tokens[closing(tokens, 1) :] if tokens[:2] == ["template", "<"] else tokens
    before = rest[: rest.index("=")] if "=" in rest else []
    return before.count("(") > before.count(")")


def _is_kernel(tokens: Sequence[str]) -> bool:
    return "__global__" in tokens or ("global" in tokens and "__attribute__" in tokens)


def _template_head_tokens(head: str) -> list[str]:
    tokens = lexer.tokens(head[:_MAX_HEAD])
    if tokens[:1] != ["template"] or ("=" not in tokens and "requires" not in tokens):
        return tokens
    declared = zip(tokens, tokens[1:], tokens[2:], strict=False)
    numbers = {name for kind, name, end in declared if (kind in _TYPE_WORDS or kind.endswith("_t")) and end in ",="}
    for index, (start, _) in enumerate(lexer.token_spans(head[:_MAX_HEAD])):
        before = tokens[index - 1]
        is_after_number = before == ")" or before[0].isdigit() or before in numbers
        if head.startswith(("<=", ">="), start) or (
            tokens[index] == "<" and is_after_number and not is_shift(tokens, index)
        ):
            tokens[index] = "?"
    # A default that starts by comparing a constant looks like a template's name, until the brackets fail to match.
    starts = [
        at
        for at in range(2, len(tokens) - 2)
        if tokens[at] == "<" and tokens[at - 2] == "=" and not is_shift(tokens, at)
    ]
    for index in sorted(starts, key=lambda at: (tokens[at + 2] not in "?&|", not tokens[at + 1][0].isdigit())):
        if closing(tokens, 1) == len(tokens) and "void" in tokens:
            tokens[index] = "?"
    return tokens


def _without_constraint(tokens: list[str]) -> list[str]:
    """A template's tokens without the `requires` clause that follows its parameters."""
    if tokens[:2] != ["template", "<"] or tokens[(start := closing(tokens, 1) + 1) : start + 1] != ["requires"]:
        return tokens
    index = start + 1
    while index < len(tokens):  # Each round skips one operand, and the `&&` or `||` after it.
        if tokens[index] == "requires":
            index, openers = index + 1, "({"
        elif tokens[index] == "(":
            openers = "("
        else:
            index, openers = index + 1 + (tokens[index] == "::"), "<"
        for opener in openers:
            index = closing(tokens, index) + 1 if tokens[index : index + 1] == [opener] else index
        if tokens[index : index + 2] in (["&", "&"], ["|", "|"]):
            index += 2
        elif tokens[index : index + 1] in (["and"], ["or"]):
            index += 1
        elif tokens[index : index + 1] != ["::"]:
            break
    return tokens[:start] + tokens[index:]


def _is_in_head(tokens: list[str]) -> bool:
    """Whether a brace after these tokens is still in a declaration's head: in a default or a constraint."""
    if tokens[:2] != ["template", "<"]:
        return _has_default(tokens) and tokens.count("(") > tokens.count(")")
    if closing(tokens, 1) == len(tokens):  # Either that, or a comparison in a default was taken for a bracket.
        return tokens[-1] == "=" or tokens[-2:-1] == ["="]
    outside = [tokens[index] for index in outside_brackets(tokens, "(")]
    is_constraint = outside[-1] == "requires" and outside[-2] in ("requires", "&", "|", "and", "or")
    return is_constraint or tokens.count("(") > tokens.count(")")


def _linkage(tokens: Sequence[str]) -> str | None:
    return tokens[1].strip('"') if list(tokens[:2]) in (["extern", '"C"'], ["extern", '"C++"']) else None


def declarations(code: str, text: str = "") -> list[Declaration]:
    """The declarations in the `code` of a `lexer.Source`, whose `spliced` is `text`.

    Text after the braces of a class or an initialiser counts as a declaration of its own.
    """
    found = []
    scopes: list[tuple[tuple[str, ...], str | None]] = [((), None)]  # The namespace and linkage of each open scope.
    at = 0
    while mark := STRUCTURE.search(code, at):
        tokens = head_tokens(head := code[at : mark.start()].lstrip())
        while (
            mark[0] == "{"
            and _is_in_head(tokens)
            and (later := STRUCTURE.search(code, closing(code, mark.start()) + 1))
        ):
            mark, tokens = later, head_tokens(head := code[at : later.start()].lstrip())
        start, at, body = mark.start() - len(head), mark.end(), ""
        tokens = _without_attributes(_without_constraint(tokens))
        # Code that closes more than it opened has left the `extern "C"` block round it, as some sources for PyCUDA do.
        namespace, linkage = scopes[-1] if scopes else ((), "C++")
        linkage, rest = (_linkage(tokens), tokens[2:]) if _linkage(tokens) else (linkage, tokens)
        if mark[0] == "}":
            del scopes[-1:]
            continue
        if mark[0] == "{":
            if tokens and not rest:
                # After the source has left that block, an `extern "C" {` only enters it again.
                scopes.append((namespace, linkage if scopes or linkage != "C" else None))
                continue
            if "namespace" in rest:  # A macro call may come before the keyword.
                names = [token for token in rest[rest.index("namespace") + 1 :] if token not in ("inline", "::")]
                scopes.append(((*namespace, *(names or [""])), linkage))
                continue
            at = closing(code, mark.start()) + 1
            body = code[mark.start() : at]
        if head:
            spelled = text[start : start + len(head)] if tokens[:1] == ["template"] or "=" in tokens else ""
            found.append(Declaration(tokens, head, body, start, namespace, linkage, text=spelled))
    return found


def parameter_names(parameters: Sequence[str]) -> list[str | None]:
    """The name of each of a function's parameters, or None where it has none or a macro declares it."""
    names: list[str | None] = []
    for parameter in comma_separated(parameters):
        tokens = [parameter[index] for index in outside_brackets(parameter, "<[")]
        tokens = tokens[: tokens.index("=")] if "=" in tokens else tokens
        opening = tokens.index("(") if "(" in tokens else None
        by_macro = opening is not None and tokens[opening + 1 : opening + 2] not in (["*"], ["&"])
        tokens = tokens[: tokens.index(")")] if ")" in tokens else tokens
        named = [
            token
            for token, following in zip(tokens, [*tokens[1:], ""], strict=False)
            if lexer.is_word(token) and token not in _QUALIFIERS and following != "::"
        ]
        names.append(named[-1] if len(named) > 1 and not by_macro and named[-1] not in _TYPE_WORDS else None)
    return names if list(parameters) not in ([], ["void"]) else []
