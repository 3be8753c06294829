"""Finding a source's kernel templates, and the places in their signatures that reveal their parameters.

This reads declarations and is no full parser. A wrong finding selects a wrong instance, whose real signature the call
is then checked against. A missed one makes the user give that argument in brackets.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from jitcache.core.cxx.template import DEFAULT, Aspect, DeductionSite, KernelTemplate, TemplateParameter
from jitcache.core.cxx.types import TYPES_BY_DTYPE
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.brackets import closing, comma_separated, outside_brackets
from jitcache.toolchain.cxx.declarations import Declaration, Function, declarations, head_tokens, parameter_names

Tokens = Sequence[str]
FunctionOf = Callable[[Declaration], Function | None]

_NOT_FIELDS = {"static", "using", "typedef", "friend", "template", "enum", "operator", "("}
#: Aliases and structs are followed to this depth, since one may mention itself.
_MAX_DEPTH = 8
#: At most this many structs are searched in one parameter, since their number can grow exponentially with the depth.
_MAX_STRUCTS = 64


class _TypeTemplate(NamedTuple):
    """An alias template or a struct template."""

    item: Declaration
    #: What an alias stands for, or None for a struct.
    meaning: Tokens | None
    has_bases: bool = False


#: A struct that is still to be searched: its template, its arguments, its place in a call, and its depth.
_PendingStruct = tuple[_TypeTemplate, Sequence[Tokens], DeductionSite, int]


def kernel_templates(
    outline: Sequence[Declaration], includes: Callable[[str], bool], function_of: FunctionOf = Declaration.kernel
) -> list[KernelTemplate]:
    """The `declared_templates` for the cache. A default that has a string is not spelled out: it may be a path."""

    def stored(parameter: TemplateParameter) -> TemplateParameter:
        return parameter._replace(default=DEFAULT) if '"' in (parameter.default or "") else parameter

    found = declared_templates(outline, includes, function_of)
    return [each._replace(parameters=tuple(map(stored, each.parameters))) for each in found]


def declared_templates(
    outline: Sequence[Declaration], includes: Callable[[str], bool], function_of: FunctionOf = Declaration.kernel
) -> list[KernelTemplate]:
    """The templates of the functions that `function_of` finds. `includes` says whether a header is included."""
    templates = [item for item in outline if item.is_template]
    functions = ((function, item) for item in templates if (function := function_of(item)))
    kernels = [(function, parameters) for function, item in functions if (parameters := _template_parameters(item))]
    if not kernels:
        return []
    types = dict(filter(None, map(_type_template, templates)))
    headers = sorted({header for _, header in TYPES_BY_DTYPE.values() if header})
    absent = tuple(header for header in headers if not includes(header))
    found: dict[str, KernelTemplate] = {}
    for function, parameters in kernels:
        finder = _SiteFinder(parameters, types)
        for position, tokens in enumerate(comma_separated(function.parameters)):
            finder.search_parameter(without_default(tokens), position)
        names = tuple(parameter_names(function.parameters))
        new = KernelTemplate(function.name, tuple(parameters), tuple(finder.sites), absent, names)
        found[function.name] = _merged(found.get(function.name, new), new)
    return list(found.values())


def _merged(first: KernelTemplate, second: KernelTemplate) -> KernelTemplate:
    """One template from two declarations with its name. If they differ they are overloads, and nothing is deduced."""
    if first.sites != second.sites or len(first.parameters) != len(second.parameters):
        return first._replace(parameters=(), sites=(), argument_names=())
    pairs = zip(first.parameters, second.parameters, strict=True)
    parameters = tuple(one._replace(default=one.default or other.default) for one, other in pairs)
    # A definition usually comes after its declaration.
    names = second.argument_names if any(second.argument_names) else first.argument_names
    return first._replace(parameters=parameters, argument_names=names)


def without_default(tokens: Tokens) -> Tokens:
    """The tokens of a parameter or a member, up to its `=`."""
    return tokens[: next((index for index in outside_brackets(tokens, "<([{") if tokens[index] == "="), len(tokens))]


def _listed(item: Declaration, tokens: Tokens, opening: int) -> Iterator[tuple[Tokens, str, str | None]]:
    """Each parameter in the brackets at `opening` among a head's `tokens`: its tokens, its text, and its default."""
    spans, text = lexer.token_spans(item.head), item.text or item.head

    def spelled(start: int, end: int) -> str:
        """The text of these tokens, with one space for each gap between them."""
        gaps = (" " if at > start and spans[at - 1][1] < spans[at][0] else "" for at in range(start, end))
        return "".join(gap + text[slice(*span)] for gap, span in zip(gaps, spans[start:end], strict=True))

    start = opening + 1
    for whole in comma_separated(tokens[start : closing(tokens, opening)]):
        head, end = without_default(whole), start + len(whole)
        yield head, spelled(start, start + len(head)), spelled(start + len(head) + 1, end) or None
        start = end + 1


def declared_parameters(item: Declaration) -> list[tuple[TemplateParameter, str]]:
    """A template's parameters, each with its text before any default. A specialisation has none."""
    if list(item.tokens[2:3]) == [">"]:
        return []
    found = []
    for head, text, default in _listed(item, head_tokens(item.head), 1):
        is_named = len(head) > 1 and lexer.is_word(head[-1]) and head[-1] not in lexer.KEYWORDS and head[-2] != "::"
        pointer = re.search(r"\(\s*[*&]\s*(\w+)\s*\)\s*[([]", text) if head[-1:] in ([")"], ["]"]) else None
        name = head[-1] if is_named else pointer[1] if pointer else ""
        found.append((TemplateParameter(name=name, default=default, is_pack="." in head), text))
    return found


def function_parameters(item: Declaration) -> list[tuple[str, str | None]]:
    """The text of each of a function's own parameters before any default, and that default."""
    function, tokens = item.kernel() or item.host_function(), head_tokens(item.head)
    start = [function.name.rpartition("::")[2] if function else "", "("]
    opening = next((at + 1 for at in outside_brackets(tokens, "<(") if tokens[at : at + 2] == start), None)
    return [(text, default) for _, text, default in _listed(item, tokens, opening)] if opening else []


def _template_parameters(item: Declaration) -> list[TemplateParameter]:
    return [parameter for parameter, _ in declared_parameters(item)]


def _type_template(item: Declaration) -> tuple[str, _TypeTemplate] | None:
    """The name and the description of a template that is an alias or a struct."""
    keyword, name, following, *rest = [*item.tokens[closing(item.tokens, 1) + 1 :], "", "", ""]
    if keyword == "using" and following == "=":
        return name, _TypeTemplate(item, meaning=list(filter(None, rest)))
    if keyword in ("struct", "class") and item.body and following != "<":
        return name, _TypeTemplate(item, meaning=None, has_bases=":" in (following, *rest))
    return None


def _substituted(tokens: Iterable[str], meanings: Mapping[str, Tokens]) -> list[str]:
    return [new for token in tokens for new in meanings.get(token, (token,))]


def _fields(body: str) -> Iterator[tuple[str, Tokens]]:
    """The name and the declaration of each data member in a struct's body."""
    for item in declarations(body[1:-1]):
        tokens = item.tokens[2:] if item.tokens[1:2] == [":"] else item.tokens  # As after `public:`.
        first, *others = map(without_default, comma_separated(tokens))
        outside = list(outside_brackets(first, "<["))
        if len(outside) < 2 or _NOT_FIELDS.intersection(first[index] for index in outside):
            continue
        base = first[: next((index for index in outside if first[index] == "*"), outside[-1])]
        for declaration in (first, *([*base, *other] for other in others)):
            yield next(iter(parameter_names(declaration)), None) or "", declaration


class _SiteFinder:
    """Looks through types for the parameters of one template. Each `place` is a site that lacks only its parameter."""

    def __init__(self, parameters: Sequence[TemplateParameter], types: Mapping[str, _TypeTemplate]) -> None:
        self._positions = {each.name: index for index, each in enumerate(parameters) if not each.is_pack}
        self._types = types
        self.sites: list[DeductionSite] = []

    def _add(self, tokens: Tokens, place: DeductionSite, aspect: Aspect, axis: int = 0) -> None:
        """Add a site, if these tokens name a parameter."""
        words = [token for token in tokens if token not in ("const", "volatile")]
        if len(words) == 1 and words[0] in self._positions:
            self.sites.append(place._replace(parameter=self._positions[words[0]], aspect=aspect, axis=axis))

    def _split(self, tokens: Tokens, depth: int) -> tuple[str, list[Tokens], int]:
        """A type's name, its template arguments and its number of stars, with aliases expanded."""
        outside = [tokens[index] for index in outside_brackets(tokens, "<[")]
        stars = outside.count("*")
        if "<" not in tokens:
            names = (word for word in outside if word in self._positions and "::" not in outside)
            return next(names, ""), [], stars
        opening = tokens.index("<")
        end = closing(tokens, opening)
        if not opening or "::" in tokens[end:] or depth > _MAX_DEPTH:
            return "", [], stars
        name, arguments = tokens[opening - 1], comma_separated(tokens[opening + 1 : end])
        if (alias := self._types.get(name)) and alias.meaning:
            return self._split(_substituted(alias.meaning, _bind(alias, arguments)) + ["*"] * stars, depth + 1)
        return name, arguments, stars

    def search_parameter(self, tokens: Tokens, position: int) -> None:
        """Search the declaration of a kernel's parameter, and then its structs level by level."""
        structs: list[_PendingStruct] = []
        self._search_type(tokens, DeductionSite(parameter=0, aspect="value", argument=position), 0, structs)
        for struct, arguments, place, depth in islice(structs, _MAX_STRUCTS):  # The list grows.
            meanings = _bind(struct, arguments)
            for at, (field, declaration) in enumerate(_fields(struct.item.body)):
                inner = place._replace(path=(*place.path, (field, -1 if struct.has_bases else at)))
                self._search_type(_substituted(declaration, meanings), inner, depth + 1, structs)

    def _search_type(self, tokens: Tokens, place: DeductionSite, depth: int, structs: list[_PendingStruct]) -> None:
        """Search the declaration of a parameter or a field. One that is a struct is added to `structs`."""
        name, arguments, stars = self._split(tokens, depth)
        bounds = tokens.count("[")
        if place.path:  # A field that is an array takes a list, whose first item stands for all.
            place = place._replace(path=place.path + (("", 0),) * bounds)
        elif bounds and "(" not in tokens:
            stars += 1
        if stars:
            if stars == 1:
                self._search_element(name, arguments, place)
        elif not arguments:
            self._add([name], place, "value")
        elif struct := self._types.get(name):
            if not self._positions.keys().isdisjoint(tokens):
                structs.append((struct, arguments, place, depth))
        elif name == "span" or name.endswith("mdspan"):
            self._search_view(name, arguments, place, depth)

    def _search_element(self, name: str, arguments: Sequence[Tokens], place: DeductionSite) -> None:
        if name == "complex" and arguments:
            self._add(arguments[0], place, "real")
        else:
            self._add([name], place, "element")

    def _search_view(self, name: str, arguments: Sequence[Tokens], place: DeductionSite, depth: int) -> None:
        element, extents, order, *_ = [*arguments, (), ()]
        element_name, element_arguments, stars = self._split(element, depth)
        if not stars:
            self._search_element(element_name, element_arguments, place)
        self._add(extents, place, "length" if name == "span" else "extents")
        self._add(order, place, "layout")
        kind, sizes, _ = self._split(extents, depth)
        if kind == "extents":
            for axis, size in enumerate(sizes[1:]):
                self._add(size, place, "extent", axis)
        elif kind in ("dextents", "dims") and sizes:
            self._add(sizes[-1 if kind == "dextents" else 0], place, "rank")


def _bind(template: _TypeTemplate, arguments: Sequence[Tokens]) -> dict[str, Tokens]:
    """What each parameter of an alias or a struct stands for."""
    meanings: dict[str, Tokens] = {}
    for index, parameter in enumerate(_template_parameters(template.item)):
        default = _substituted(lexer.tokens(parameter.default or "?"), meanings)
        meanings[parameter.name] = arguments[index] if index < len(arguments) else default
    return meanings
