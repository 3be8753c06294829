"""The names through which code can reach each declaration of a header.

A name too many only keeps a declaration that is not needed. So a declaration that fits no known form has no names, and
is always kept, as is any that the compiler finds without being given its name.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.brackets import closing, comma_separated, outside_brackets
from jitcache.toolchain.trimming.split import ANGLES, PARENTHESES, Chunk, is_function

_CLASS_KEY = r"\b(?:struct|class|union|enum(?: class| struct)?) +"
#: The keywords that can stand where a name was expected.
_KEYWORDS = {
    *("struct", "class", "union", "enum", "auto", "const", "volatile", "void", "bool", "char", "short", "int", "long"),
    *("signed", "unsigned", "float", "double", "__int128", "_Complex", "__complex__"),
}
_NAME = rf"((?:\w+ *{ANGLES}? *:: *(?:template +)?)*)~? *(\w+) *{ANGLES}? *"
# Matching the reversed text from its start finds the name before a parameter list in linear time.
_REVERSED_NAME = re.compile(rf" *{ANGLES}? *(\w+) *~?((?:(?: +etalpmet)? *:: *{ANGLES}? *\w+)*)", re.ASCII)
_DECLARATOR = re.compile(rf"\b{_NAME}(?=[\[{{,;])", re.ASCII)
_TAG = re.compile(rf"{_CLASS_KEY}(\w+)\b(?! *{ANGLES}? *::)", re.ASCII)
#: Initialisers, base classes, array bounds, `final` and `requires` clauses hold words that are not declared.
_NOT_DECLARED = re.compile(r"=[^,;]*|(?<!:):(?!:)[^{;]*|(?<=\[)[^\]]*|\bfinal\b")
_ALWAYS_IN_EFFECT = re.compile(rf"\b(?:namespace|using enum|using\b.*\boperator)\b|^ *;|[<>{PARENTHESES}]")
_UNSCOPED_ENUM = re.compile(r"\benum\b(?! +(?:class|struct)\b)[^;]*\{")
_EXPLICIT_INSTANTIATION = re.compile(rf"(?:inline |static )? *template\b(?! *{ANGLES})")
_TEMPLATE = re.compile(rf"\btemplate *{ANGLES}")
_INLINE_OR_STATIC = re.compile(r"\b(?:inline|__inline|__inline__|constexpr|consteval|static)\b")
_MEMORY_SPACE = re.compile(r"\(\( ?(global|device|constant|managed|shared) ?\)\)")
_FRIEND_KERNEL = re.compile(r"friend\b[^;{]*\(\(global\)\)|\(\(global\)\)[^;{]*\bfriend\b")
_STATIC = re.compile(r"static\b|\(\((?:constant|managed)\)\)")
#: `T x(1)` looks like a prototype.
_VALUE_IN_PARENTHESES = re.compile(r"\( ?[-+\d]")


class Header:
    """Classifies the `chunks` of a header whose masked text is `code`."""

    def __init__(self, code: str, chunks: Sequence[Chunk]) -> None:
        self._code = code
        scopes = " ".join(chunk.head for chunk in chunks if chunk.skeleton is None)
        skeletons = "\n".join(chunk.skeleton or "" for chunk in chunks)
        tags = set(_TAG.findall(skeletons))
        aliases = set(re.findall(r"(?:using|namespace) +(\w+) *=(?![^\n]*\b\1\b)", skeletons))
        aliases.update(re.findall(r"typedef\b(?! +(?:struct|union|class) )[^\n]*?(\w+) *;", skeletons))
        # Which entity a name means is not worked out, so a name that may mean two kinds of entity counts as neither.
        self._namespaces = set(lexer.words(scopes)) - tags - aliases
        self._classes = tags - aliases - set(lexer.words(scopes))

    def names(self, chunk: Chunk, start: int) -> Collection[str] | None:
        """The names that lead to the chunk that begins at `start`, or None if it is a declaration that must stay."""
        skeleton = chunk.skeleton
        if skeleton is None:
            return ()
        # An assertion held when the text was compiled whole. An explicit instantiation does nothing but emit.
        if skeleton.startswith("static_assert") or _EXPLICIT_INSTANTIATION.match(skeleton):
            return ()
        if is_function(skeleton):
            return self._function_names(chunk.head, skeleton)
        if _FRIEND_KERNEL.search(self._code, start, chunk.end):  # Its attributes apply to the kernel.
            return None
        declarators = _NOT_DECLARED.sub("", skeleton)
        if _ALWAYS_IN_EFFECT.search(declarators):
            return None
        names = set(_TAG.findall(declarators))
        for qualifiers, name in _DECLARATOR.findall(declarators):
            owner = name if declarators.startswith("using ") else self._owner(qualifiers, name)
            if owner is None:
                return None
            names.add(owner)
        if _UNSCOPED_ENUM.search(skeleton):
            names.update(re.findall(r"[{,]\s*(\w+)", self._code[start : chunk.end]))
        return names - _KEYWORDS or None

    def is_emitted(self, chunk: Chunk, start: int) -> bool:
        """Whether the compiler may put a chunk into its output although nothing uses it."""
        skeleton = chunk.skeleton
        if skeleton is None or _TEMPLATE.search(skeleton):
            return False
        return _is_emitted(chunk.head, skeleton) or self._has_static_local(chunk, start)

    def _has_static_local(self, chunk: Chunk, start: int) -> bool:
        """Whether device code in a chunk has a static variable. `-rdc` and nvcc 12 emit that for an unused function."""
        if "{" not in chunk.head:
            return False
        text = self._code[start : chunk.end]
        depth = 1 if is_function(chunk.skeleton or "") else 2
        statics = (match.start() for match in _STATIC.finditer(text)) if _MEMORY_SPACE.search(text) else ()
        return any(text.count("{", 0, at) - text.count("}", 0, at) >= depth for at in statics)

    def _owner(self, qualifiers: str, name: str) -> str | None:
        """The name that leads to a declarator: its own, or its class's if it is a member. None if that is unclear."""
        for qualifier in lexer.words(qualifiers):
            if qualifier not in self._namespaces:
                return qualifier if qualifier in self._classes else None
        return name

    def _function_names(self, head: str, skeleton: str) -> Collection[str] | None:
        before, _, after = skeleton.partition(PARENTHESES)
        declares_more = "," in after and not after.endswith("}")
        if declares_more or "<" in before or ">" in before or after.lstrip().startswith((PARENTHESES, "[")):
            return None
        if "operator" in before and (operator := re.search(r"\boperator\b", before)):
            before = before[: operator.end()]
        found = _REVERSED_NAME.match(before[::-1])
        name = self._owner(found[2][::-1], found[1][::-1]) if found else None
        if name == "operator":
            return self._operand_class(head)
        return None if name is None or name in _KEYWORDS else (name,)

    def _operand_class(self, head: str) -> tuple[str] | None:
        """The class template that an operator deduces one of its operands from, as from `const pair<A, B>&`.

        Deduction allows no conversion, so the operator is viable only where that class is used. Any other operator may
        be reached through a conversion, with no name at all.
        """
        tokens = lexer.tokens(head)
        if tokens[:2] != ["template", "<"]:
            return None
        deduced = {each[-1] for each in comma_separated(tokens[2 : closing(tokens, 1)]) if each and "=" not in each}
        opening = tokens.index("(", tokens.index("operator"))
        for parameter in comma_separated(tokens[opening + 1 : closing(tokens, opening)]):
            if "<" in parameter and "(" not in parameter:
                start = parameter.index("<")
                arguments = comma_separated(parameter[start + 1 : closing(parameter, start)])
                is_deduced = any(len(set(each) - {"."}) == 1 and each[0] in deduced for each in arguments)
                is_nested = any(parameter[at] == "::" for at in outside_brackets(parameter, "<") if at > start)
                if is_deduced and not is_nested and parameter[start - 1] in self._classes:
                    return (parameter[start - 1],)
        return None


def _is_emitted(head: str, skeleton: str) -> bool:
    """Whether the compiler may put a declaration that is not a template into its output, although nothing uses it."""
    if _EXPLICIT_INSTANTIATION.match(skeleton):
        return True
    spaces = _MEMORY_SPACE.findall(head)
    if not is_function(skeleton):
        return bool(spaces)
    if skeleton.endswith("}"):
        return "global" in spaces or not _INLINE_OR_STATIC.search(skeleton)
    return bool(spaces) and (spaces[0] != "device" or bool(_VALUE_IN_PARENTHESES.search(head)))
