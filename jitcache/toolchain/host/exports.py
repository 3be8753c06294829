"""Choosing the host functions of a source that get an entry, from its outline."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache.core.cxx.template import KernelTemplate
from jitcache.toolchain.cxx import instances
from jitcache.toolchain.cxx.brackets import comma_separated, outside_brackets
from jitcache.toolchain.cxx.declarations import Declaration, Function, parameter_names
from jitcache.toolchain.cxx.templates import declared_parameters, kernel_templates, without_default

_LOCAL = {"static", "inline", "__inline", "__inline__", "constexpr"}
_STREAMS = {"cudaStream_t", "CUstream"}
#: The words that may differ between two declarations of one function.
_QUALIFIERS = {"__restrict__", "__restrict"}


class Export(NamedTuple):
    """A host function, or an instance of a template, that Python may call."""

    #: With its namespaces.
    name: str
    definition: Declaration
    #: The prototypes that may have some of its defaults. The compiler tells which are of this very overload.
    prototypes: Sequence[Declaration]
    #: Whether it is a header's, so that other sources may have it too.
    is_shared: bool
    #: The name expression that asked for it, by its position and with its macros expanded.
    request: tuple[int, str] | None = None

    @property
    def identity(self) -> object:
        """What is the same in each pass over the source."""
        return self.name, _types(self.definition), self.request

    @property
    def is_emitted(self) -> bool:
        """Whether the compiler generates its code, and the kernels that it launches, though nothing calls it."""
        return not self.request and not _is_local(self.definition)

    @property
    def declarations(self) -> list[Declaration]:
        return [self.definition, *self.prototypes]

    @property
    def parameter_names(self) -> list[str | None]:
        same = (each for each in self.declarations if _types(each) == _types(self.definition))
        columns = zip(*(parameter_names(_function(each).parameters) for each in same), strict=False)
        return [next(filter(None, names), None) for names in columns]


def _function(item: Declaration) -> Function:
    function = item.host_function()
    assert function
    return function


def _is_local(item: Declaration) -> bool:
    """Whether a function is inline, or has internal linkage."""
    return "" in item.namespace or not _LOCAL.isdisjoint(item.tokens[: item.tokens.index("(")])


def _types(item: Declaration) -> tuple[tuple[str, ...], ...]:
    """The tokens of each parameter's type, as far as the text shows them."""
    parameters = _function(item).parameters
    pairs = zip(comma_separated(parameters), parameter_names(parameters), strict=False)
    heads = ((without_default(tokens), name) for tokens, name in pairs)
    return tuple(tuple(token for token in head if token != name and token not in _QUALIFIERS) for head, name in heads)


def _functions(outline: Sequence[Declaration]) -> dict[str, list[Declaration]]:
    """The declarations of each host function that is no member, and no specialisation of a template."""
    namespaces = {"::".join(filter(None, item.namespace[:end])) for item in outline for end in range(9)}
    found = collections.defaultdict(list)
    for item in outline:
        function = item.host_function()
        if function and function.name.rpartition("::")[0] in namespaces and function.name != "main":
            is_plain = "template" not in item.tokens and "." not in _without_defaults(function)
            if is_plain or (item.is_template and declared_parameters(item)):
                found[function.name].append(item)
    return found


def _without_defaults(function: Function) -> Iterator[str]:
    for tokens in comma_separated(function.parameters):
        yield from without_default(tokens)


def _prototypes(definition: Declaration, overloads: Sequence[Declaration]) -> list[Declaration]:
    """The declarations with defaults that may be of the same function. A template's must spell its types alike."""
    own = _types(definition)
    alike = (each for each in overloads if not each.body and "=" in each.tokens and len(_types(each)) == len(own))
    if not definition.is_template:
        return [each for each in alike if not each.is_template]
    count = len(declared_parameters(definition))
    return [
        each for each in alike if each.is_template and (_types(each), len(declared_parameters(each))) == (own, count)
    ]


def _launches(item: Declaration) -> bool:
    """Whether a function's own text shows that it is for work on the device."""
    return "<<<" in item.body or not _STREAMS.isdisjoint(item.tokens)


def find_exports(
    outline: Sequence[Declaration], is_in_source: Callable[[Declaration], bool], expressions: Mapping[int, str]
) -> list[Export]:
    """The functions that the source's own file defines, some of its headers', and those that `expressions` name.

    A header's inline and static functions are many, and most are helpers, so only those that launch are taken.
    """
    functions, found = _functions(outline), list[Export]()
    wanted = [(instances.split(text)[0], (index, text)) for index, text in expressions.items() if text]
    for name, overloads in functions.items():
        # A name that is some function's whole name means no other, such as one in a library's namespace.
        requests = [
            request
            for asked, request in wanted
            if name == asked or (asked not in functions and name.endswith(f"::{asked}"))
        ]
        for item in (each for each in overloads if each.body):
            own: list[tuple[int, str] | None] = [each for each in requests if ("<" in each[1]) == item.is_template]
            if not item.is_template and (is_in_source(item) or not _is_local(item) or _launches(item)):
                own = own[:1] or [None]
            found += (
                Export(name, item, _prototypes(item, overloads), not is_in_source(item), request) for request in own
            )
    return found


def host_templates(
    outline: Sequence[Declaration], includes: Callable[[str], bool], taken: Collection[str]
) -> list[KernelTemplate]:
    """The templates of host functions that a source defines, but for those whose names kernels have `taken`."""
    functions = {
        name: overloads
        for name, overloads in _functions(outline).items()
        if name not in taken and any(each.body and not re.search(r"\(\(\s*device", each.head) for each in overloads)
    }
    wanted = {id(item) for overloads in functions.values() for item in overloads}

    def without_streams(item: Declaration) -> Function | None:
        if id(item) not in wanted:
            return None
        function = _function(item)
        kept = [each for each in comma_separated(function.parameters) if not _is_stream(each)]
        return function._replace(parameters=[token for each in kept for token in (",", *each)][1:])

    return [
        template._replace(is_host=True, may_return_value=any(map(_may_return_value, functions[template.name])))
        for template in kernel_templates(outline, includes, without_streams)
    ]


def _may_return_value(item: Declaration) -> bool:
    outside = [item.tokens[at] for at in outside_brackets(item.tokens, "<")]
    before = outside[: outside.index("(")]
    return "*" in before or {"void", "cudaError_t", "cudaError"}.isdisjoint(before)


def _is_stream(tokens: Sequence[str]) -> bool:
    head = without_default(tokens)
    return not _STREAMS.isdisjoint(head) and {"*", "<", "&", "["}.isdisjoint(head)
