"""Turning the name of a template's instance into C++, where it leaves some choice to the compiler.

C++ can leave out only a template's last arguments. In a name expression, `default` stands for any argument's default,
as in `scale<default, float>`. A struct in the template's namespace then repeats the template's parameters, with the
defaulted ones last. That gives the instance's type, from which the compiler picks the instance by the real defaults.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jitcache.core.cxx.template import DEFAULT
from jitcache.core.cxx.type_names import split_commas
from jitcache.errors import CompileError
from jitcache.toolchain.cxx import constants, lexer
from jitcache.toolchain.cxx.declarations import Declaration
from jitcache.toolchain.cxx.templates import declared_parameters, declared_templates

_LONG = re.compile(r"(?<=[<,])(\s*(?:unsigned\s+)?long)(?=\s*[,>])")


class Expansion(NamedTuple):
    """The code that must follow the source, and the expression that then names the instance."""

    code: str
    expression: str


def with_long_long(expression: str) -> str:
    """A name expression with `long long` for each template argument that is `long`, and likewise if unsigned."""
    return expression if constants.is_constant(expression) else _LONG.sub(r"\1 long", expression)


def can_use_long_long(expressions: Sequence[str]) -> bool:
    """Whether `long long` may be tried if `long` does not compile. That must not change another template's instance."""
    return len({each.partition("<")[0] for each in expressions if with_long_long(each) != each}) == 1


def needs_expansion(expression: str) -> bool:
    """Whether a name expression asks for a constant's value, or has `default` among its template arguments."""
    return constants.is_constant(expression) or (DEFAULT in expression and DEFAULT in split(expression)[1])


def split(expression: str) -> tuple[str, list[str]]:
    """The name and the template arguments in a name expression."""
    name, _, arguments = expression.strip().removeprefix("&").partition("<")
    masked, start, found = lexer.Source(arguments.removesuffix(">")).masked, 0, []
    for part in split_commas(masked):  # A comma or a bracket may be a character literal.
        start = masked.index(part, start)
        found.append(arguments[start : (start := start + len(part))])
    return "".join(name.split()).removeprefix("::"), found


def expand(expression: str, outline: Sequence[Declaration], number: int, undefined: Collection[str] = ()) -> Expansion:
    """Expand the `number`th name expression. `undefined` are the macros that may have changed since the template."""
    if not needs_expansion(expression):
        return Expansion("", expression)
    if constants.is_constant(expression):
        return Expansion(*constants.expand(expression, number))
    name, arguments = split(expression)
    named = (each for each in declared_templates(outline, lambda _: True) if f"::{each.name}".endswith(f"::{name}"))
    template = min(named, key=lambda each: len(each.name), default=None)
    if template is None or len(arguments) > len(template.parameters):
        raise CompileError(f"{expression} leaves an argument to its default, but no one template has those parameters")
    item, function = next((item, found) for item in outline if (found := item.kernel()) and found.name == template.name)
    first, own_name = arguments.index(DEFAULT), template.name.rpartition("::")[2]
    later = {at for at, argument in enumerate(arguments) if at > first and argument != DEFAULT}
    is_deducible = later <= {site.parameter for site in template.sites if site.aspect != "rank"}
    names: list[str] = []
    given: list[str] = []
    defaulted: dict[str, str] = {}
    for at, (argument, (parameter, declaration)) in enumerate(zip(arguments, declared_parameters(item), strict=False)):
        own, default = parameter.name, template.parameters[at].default
        names.append(own or f"jitcache_{at}")
        if not own:
            declaration += f" {names[-1]}"
        picks_instance = own in function.parameters or not is_deducible
        if argument != DEFAULT:  # Its type may be a parameter that now comes after it.
            given.append(f"auto {names[-1]}" if lexer.identifiers(declaration) & defaulted.keys() else declaration)
        elif default and not (picks_instance and lexer.identifiers(default).intersection(undefined)):
            defaulted[names[-1]] = f"{declaration} = {default}"
        else:
            raise CompileError(f"in {expression}, the default of argument {at + 1} is not known. Give it in brackets.")
    address, struct = f"&{own_name}<{', '.join(names)}>", f"jitcache_instance_{number}"
    member = f"typedef decltype({address}) type;" if is_deducible else f"static constexpr auto address = {address};"
    code = f"template <{', '.join([*given, *defaulted.values()])}> struct {struct} {{ {member} }};"
    for namespace in reversed(item.namespace):
        code = f"namespace {namespace} {{ {code} }}"
    chosen = ", ".join(argument for argument in arguments if argument != DEFAULT)
    instance = item.qualified(f"{struct}<{chosen} >")
    if not is_deducible:
        return Expansion(code, f"*{instance}::address")
    # A cast would take the defaults of later parameters, where an initialisation deduces them.
    code += f" constexpr {instance}::type {struct}_address = &{template.name}<{', '.join(arguments[:first])} >;"
    return Expansion(code, f"*{struct}_address")
