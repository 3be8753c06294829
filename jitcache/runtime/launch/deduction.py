"""Deduces a kernel template's arguments, as C++ text, from the values of a call."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

import numpy as np

from jitcache.core.cxx.template import DEFAULT, DeductionSite, KernelTemplate, TemplateParameter
from jitcache.core.cxx.type_names import split_commas
from jitcache.core.cxx.types import SCALARS, TYPES_BY_DTYPE, WRAPPED_FLOATS
from jitcache.core.kernel import Kernels, normalise_name
from jitcache.errors import ArgumentError
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.readers import context_for
from jitcache.runtime.interop.strided import Strided
from jitcache.runtime.launch.arrays import describe, read_array
from jitcache.runtime.launch.values import attributes_of, spelling_in

#: The priority of each kind of value in deciding a parameter: an array, then a NumPy scalar, then a Python number.
_ARRAY, _SCALAR, _NUMBER = range(3)
#: If several values give different ones of these for a parameter, the latest in the list is used.
_WIDER = ("bool", "int", "long", "unsigned long", "double", "cuda::std::complex<double>")
_LITERAL = re.compile(r"true|false|-?\d+[uUlL]*")
_LAYOUTS = ("cuda::std::layout_right", "cuda::std::layout_stride")


class NotDeduced(ArgumentError):
    """A call does not show one of the template's arguments."""


class _Finding(NamedTuple):
    """The template argument that one deduction site suggests."""

    priority: int
    text: str
    site: DeductionSite


def cxx_text(argument: Any) -> str:
    """The C++ text of a template's argument, given as a dtype of any library, an int, a bool or text."""
    if isinstance(argument, str):
        return argument
    if isinstance(argument, (bool, np.bool_)):
        return str(bool(argument)).lower()
    if isinstance(argument, (int, np.integer)):
        return str(operator.index(argument))
    name = None
    if type(argument).__name__ == "dtype" and type(argument).__module__ == "torch":
        name = str(argument).removeprefix("torch.")
    elif isinstance(argument, np.dtype) or (isinstance(argument, type) and hasattr(argument, "dtype")):
        try:
            name = np.dtype(argument).name
        except TypeError:  # As for the abstract np.floating.
            name = None
    if name not in TYPES_BY_DTYPE:
        raise ArgumentError(
            f"{argument!r} is not C++ text, an integer or a dtype that has a C++ type. "
            'Write a type as "float" or np.float32, say.'
        )
    return TYPES_BY_DTYPE[name][0]


def _value_at(site: DeductionSite, args: Sequence[Any]) -> Any:
    """The argument or the field at a deduction site. None if the call has no such value."""
    value = args[site.argument] if site.argument < len(args) else None
    for name, position in site.path:
        if (attributes := attributes_of(type(value))) is not None and name:
            value = getattr(value, spelling_in(attributes, name), None)
        elif isinstance(value, Mapping):
            value = value.get(spelling_in(value, name))
        elif isinstance(value, (tuple, list)) and 0 <= position < len(value):
            value = value[position]
        elif name or not isinstance(value, np.ndarray):  # A NumPy array may stand for a list.
            return None
        else:
            value = value.flat[0] if value.size else None
    return None if value is ... else value.array if isinstance(value, Strided) else value


def _type_of_number(value: Any) -> str | None:
    """The type that a Python number has as a C++ literal."""
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if -(1 << 31) <= value < 1 << 31 else "long" if value < 1 << 63 else "unsigned long"
    return "double" if isinstance(value, float) else _WIDER[-1] if isinstance(value, complex) else None


def _type_of(dtype: str | None) -> str | None:
    return TYPES_BY_DTYPE[dtype][0] if dtype in TYPES_BY_DTYPE else None


def _from_array(site: DeductionSite, info: ArrayInfo) -> str | None:
    element = None if info.struct_dtype is not None else info.element
    if site.aspect in ("element", "value"):
        return _type_of(element) if site.aspect == "element" or (info.shape is not None and not info.shape) else None
    if site.aspect == "real":
        return {"complex64": "float", "complex128": "double"}.get(element or "")
    if info.shape is None:
        return None
    if site.aspect == "extent":
        return str(info.shape[site.axis]) if site.axis < len(info.shape) else None
    if site.aspect == "length":
        return str(math.prod(info.shape))
    if site.aspect == "layout":
        return _LAYOUTS[not replace(info, allows_fortran=False).is_contiguous()]
    return str(len(info.shape)) if site.aspect == "rank" else f"cuda::std::dextents<unsigned long, {len(info.shape)}>"


def _finding(template: KernelTemplate, site: DeductionSite, args: Sequence[Any]) -> _Finding | None:
    value = _value_at(site, args)
    if site.aspect == "value" and isinstance(value, np.generic):
        priority, text = _SCALAR, _type_of(value.dtype.name)
    elif site.aspect == "value" and (text := _type_of_number(value)):
        priority = _NUMBER
    else:
        try:
            info = None if value is None else read_array(value)
        except ArgumentMismatch as mismatch:
            message = f"{template.name}: {_place(site)} needs {mismatch.needs}, but it got {describe(value)}."
            raise ArgumentError(f"{message} {mismatch.fix}.") from mismatch.__cause__
        priority, text = _SCALAR if site.aspect == "value" else _ARRAY, _from_array(site, info) if info else None
    return _Finding(priority, text, site) if text else None


def _place(site: DeductionSite) -> str:
    path = "".join(f".{name}" if name else "[0]" for name, _ in site.path)
    return (
        f"{path[1:]} of argument {site.argument + 1}" if path.startswith(".") else f"argument {site.argument + 1}{path}"
    )


def _best_findings(template: KernelTemplate, position: int, args: Sequence[Any]) -> list[_Finding]:
    sites = (site for site in template.sites if site.parameter == position)
    found = list(filter(None, (_finding(template, site, args) for site in sites)))
    return [each for each in found if each.priority == min(each.priority for each in found)]


def findings(template: KernelTemplate, args: Sequence[Any]) -> dict[int, tuple[str, bool]]:
    """What a call shows of each parameter, by its position, and whether that is from an array's dtype."""
    best = {at: _best_findings(template, at, args) for at in {site.parameter for site in template.sites}}
    firsts = {at: found[0] for at, found in best.items() if found}
    return {at: (each.text, each.site.aspect in ("element", "real")) for at, each in firsts.items()}


def _deduced(template: KernelTemplate, position: int, args: Sequence[Any]) -> str | None:
    """Deduce one parameter, or return None if the call does not show it. Raises `ArgumentError` on a conflict."""
    best = _best_findings(template, position, args)
    # A default beats a bare number, or `Sum start` with `class Sum = float` would make a sum of ints when given 0.
    if not best or (best[0].priority == _NUMBER and template.parameters[position].default is not None):
        return None
    if best[0].priority == _NUMBER or best[0].site.aspect == "layout":
        return max((each.text for each in best), key=(_WIDER + _LAYOUTS).index)
    if other := next((each for each in best if each.text != best[0].text), None):
        one, two = (
            f"{each.text} by {_place(each.site)} ({describe(_value_at(each.site, args))})" for each in (best[0], other)
        )
        name = template.parameters[position].name
        raise NotDeduced(f"{template.name}: {name} would be {one}, but {two}. Convert one of them.")
    return best[0].text


def deduce(template: KernelTemplate, given: Sequence[str], args: Sequence[Any]) -> list[str]:
    """The template's arguments for a call: those `given`, and what `args` decide. Trailing defaults are left out.

    A given argument that is empty is still open. Raises `NotDeduced` if one stays open and has no default.
    """
    if has_gpu():
        context_for(args)  # Reading some arrays asks the driver.
    parameters = template.parameters
    padded = [*given, *[""] * (len(parameters) - len(given))]
    texts = [text or _deduced(template, position, args) for position, text in enumerate(padded)]
    while texts and texts[-1] is None and parameters[len(texts) - 1].default is not None:
        texts.pop()
    chosen: dict[str, str] = {}
    for position, parameter in enumerate(parameters[: len(texts)]):
        text = texts[position]
        if text is None and parameter.default is not None:
            text = texts[position] = DEFAULT if DEFAULT in chosen.values() else _default_of(parameter, chosen)
        elif text is None:
            raise _undeduced(template, position, texts, any(value is ... for value in args))
        chosen[parameter.name] = text
    if not parameters and not given:
        raise NotDeduced(
            f'several templates are called {template.name}. Give every argument of one: {template.name}["float", ...]'
        )
    return list(filter(None, texts))


def _default_of(parameter: TemplateParameter, chosen: Mapping[str, str]) -> str:
    """The text of a parameter's default if it needs no scope, and otherwise `DEFAULT`, which the compiler fills in."""
    text = parameter.default or DEFAULT
    if text in chosen:
        return chosen[text] if chosen[text] in SCALARS else DEFAULT
    is_built_in = text in SCALARS and "_" not in text
    return text if is_built_in or _LITERAL.fullmatch(text) else DEFAULT


def canonical(text: str, is_deduced: bool = False) -> str:
    """A template's argument in a form that can be compared. Deduced types with the same dtype are equal."""
    if is_deduced and (dtype := SCALARS[text].dtype if text in SCALARS else WRAPPED_FLOATS.get(text)):
        return dtype
    return text.rstrip("ul") if text[:1].isdigit() else normalise_name(text)


def built_instance(
    template: KernelTemplate, texts: Sequence[str], given: Sequence[str], kernels: Kernels
) -> str | None:
    """The symbol of an already built kernel that is this instance, or None.

    Its name may spell out the defaults. For a deduced type, it may have another type with the same dtype, such as `long
    long` for `long`. Of the arguments `texts`, those that were `given` were not deduced.
    """
    chosen: dict[str, str] = {}
    wanted = []
    for parameter, text in zip_longest(template.parameters, texts):
        if parameter and text in (None, DEFAULT):
            text = _default_of(parameter, chosen)
            if text == DEFAULT and "::" not in template.name:  # It then matches only if it names the very type.
                text = re.sub(r"\w+", lambda word: chosen.get(word[0], word[0]), parameter.default or "")
        wanted.append(text)
        chosen[parameter.name if parameter else ""] = text

    def compared(position: int, text: str) -> str:
        return canonical(text, text in SCALARS and position < len(texts) and not any(given[position : position + 1]))

    for kernel in kernels.values():
        name, _, arguments = kernel.name.partition("<")
        its = split_commas(arguments[:-1]) if name == template.name else []
        if its and list(starmap(compared, enumerate(its))) == list(starmap(compared, enumerate(wanted))):
            return kernel.symbol
    return None


def _undeduced(template: KernelTemplate, position: int, texts: Sequence[str | None], is_short: bool) -> NotDeduced:
    names = [parameter.name or "_" for parameter in template.parameters]
    last = max(at for at, text in enumerate(texts) if text is None)
    form = f"{template.name.rpartition('::')[2]}[{', '.join(names[: last + 1])}](...)"
    hint = " If the call leaves out an empty parameter, pass () for that, or the later arguments by name." * is_short
    return NotDeduced(
        f"{template.name}<{', '.join(names)}>: {names[position]} cannot be deduced from these arguments. "
        f"Give it in brackets, as in {form}, or by name with bind(), where a type is a dtype or C++ text such as "
        f'np.float32 or "float".{hint}'
    )
