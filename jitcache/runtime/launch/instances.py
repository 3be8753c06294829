"""Chooses among the built instances of a template, for a call from which not all its arguments can be deduced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jitcache.core.cxx.template import KernelTemplate
from jitcache.core.cxx.type_names import split_commas
from jitcache.core.kernel import Kernel, Kernels
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.strided import Strided
from jitcache.runtime.launch import binding
from jitcache.runtime.launch.arrays import check_element, describe, read_array
from jitcache.runtime.launch.deduction import canonical, findings
from jitcache.runtime.launch.rules import ParamRule, rules_for
from jitcache.runtime.launch.values import attributes_of, encode, has_members, pair_up

#: The way from a call's argument to a field or an item, as in a `DeductionSite`.
Path = tuple[tuple[str, int], ...]

_MOST_LISTED = 8


def _arguments(kernel: Kernel) -> list[str]:
    return split_commas(kernel.name.partition("<")[2][:-1])


def built_instances(template: KernelTemplate, given: Sequence[str], kernels: Kernels) -> list[Kernel]:
    """The kernels that are instances of a template with the `given` arguments, of which the empty ones are open."""
    wanted = [(at, canonical(text)) for at, text in enumerate(given) if text]
    instances = (kernel for kernel in kernels.values() if kernel.name.startswith(f"{template.name}<"))
    return [
        kernel
        for kernel in instances
        if len(its := _arguments(kernel)) >= len(given) and all(canonical(its[at]) == text for at, text in wanted)
    ]


def choose(
    template: KernelTemplate, candidates: Sequence[Kernel], args: Sequence[Any], options: Mapping[str, Any]
) -> Kernel:
    """The one candidate that a call fits, or that is nearest to what C++ would choose. Raises `ArgumentError`."""
    scores: dict[Kernel, int] = {}
    refusals: dict[Kernel, str] = {}
    for kernel in candidates:
        try:
            values, _ = binding.bind(kernel, args, options)
            score = _score(template, _arguments(kernel), values)
            for rule, value in zip(rules_for(kernel.params), values, strict=True) if len(candidates) > 1 else ():
                _check_type(rule, value, rule.param.name or "an argument")
            scores[kernel] = score
        except ArgumentError as error:
            refusals[kernel] = (
                str(error).replace(kernel.signature, "it").replace(kernel.label, "it").removeprefix("it: ")
            )
    best = [kernel for kernel, score in scores.items() if score == max(scores.values())]
    if len(best) == 1:
        return best[0]
    if not best and len(reasons := set(refusals.values())) == 1 and (reason := reasons.pop()).startswith("it "):
        raise ArgumentError(template.name + reason.removeprefix("it"))  # The call has the wrong shape for any instance.
    shown_kernels = best or list(refusals)
    labels = _labels(template, shown_kernels)
    lines = [f"\n  {labels[each]}{'' if best else ': ' + refusals[each]}" for each in shown_kernels[:_MOST_LISTED]]
    lines += [f"\n  and {len(shown_kernels) - _MOST_LISTED} more"] if len(shown_kernels) > _MOST_LISTED else []
    if best:
        problem = f"{len(best)} built instances fit these arguments. Choose one with bind() or brackets"
    else:
        problem = "its arguments cannot all be deduced, and no built instance fits. Give them with bind() or brackets"
    raise ArgumentError(f"{template.name}: {problem}:{''.join(lines)}")


def _score(template: KernelTemplate, arguments: Sequence[str], values: Sequence[Any]) -> int:
    """How many of an instance's arguments are what a call shows, or else their defaults. An array's dtype must be."""
    shown, score = findings(template, values), 0
    for at, (parameter, own) in enumerate(zip(template.parameters, arguments, strict=False)):
        text, is_firm = shown.get(at, (parameter.default or "", False))
        is_same = canonical(own, is_deduced=True) == canonical(text, is_deduced=True)
        if is_firm and not is_same:
            raise ArgumentError(f"its {parameter.name} is {own}, and the call's is {text}")
        score += is_same
    return score


def _check_type(rule: ParamRule, value: Any, name: str) -> None:
    """Raise `ArgumentError` if a value's type does not fit, or it is not the integer that a tuple of CuTe's fixes.

    Ranges, shapes and addresses are left to the launch, so that equal types always give the same instance.
    """
    try:
        if rule.conversion in ("struct", "list") and has_members(rule, value):
            for label, member, item in pair_up(rule, value):
                _check_type(member.rule, item, name + label)
        elif isinstance(value, (int, float, np.number)) and not rule.takes_array:
            encode(rule, 0 if rule.size and isinstance(value, (int, np.integer)) else value)
        elif rule.takes_array:
            info = read_array(value.array if isinstance(value, Strided) else value)
            if info and info.element and info.struct_dtype is None:
                check_element(rule, info.element)
    except ArgumentMismatch as mismatch:
        raise ArgumentError(f"{name} needs {mismatch.needs}, but it got {describe(value)}") from None


def _labels(template: KernelTemplate, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
    """For each instance, the first few arguments that tell it from the others."""
    rows = list(map(_arguments, kernels))
    if any(len(row) != len(template.parameters) for row in rows) or len(rows) == 1:
        return {kernel: kernel.label for kernel in kernels}
    differing = [at for at, column in enumerate(zip(*rows, strict=True)) if len(set(column)) > 1]
    while len(differing) > 1 and len({tuple(row[at] for at in differing[:-1]) for row in rows}) == len(rows):
        differing.pop()
    names = [parameter.name or "_" for parameter in template.parameters]
    return {
        kernel: ", ".join(f"{names[at]}={row[at]}" for at in differing) or kernel.signature
        for kernel, row in zip(kernels, rows, strict=True)
    }


def deciding_values(
    candidates: Sequence[Kernel], chosen: Kernel, values: Sequence[Any]
) -> Iterator[tuple[int, Path, int | None]]:
    """The values of a call that decide among the candidates: each one's parameter, its path, and what it may equal.

    The last is None where its type decides, and otherwise a number that some candidate's type fixes.
    """
    for position, (param, value) in enumerate(zip(chosen.params, values, strict=True)):
        others = [each for each in candidates if position < len(each.params)]
        if value is not ... and any(each.params[position].type != param.type for each in others):
            fixed = {number for each in others for number in _fixed(rules_for(each.params)[position])}
            for path, leaf in _leaves(value, ()):
                yield position, path, None
                yield from ((position, path, number) for number in sorted(fixed) if type(leaf) is int)


def _fixed(rule: ParamRule) -> Iterator[int]:
    for form in rule.forms:
        yield from (member.rule.minimum for member in form.members or () if not member.rule.size)


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    parts: list[tuple[tuple[str, int], Any]]
    if (names := attributes_of(type(value))) is not None:
        parts = [((name, at), getattr(value, name)) for at, name in enumerate(names)]
    elif isinstance(value, Mapping):
        parts = [((name, -1), part) for name, part in value.items()]
    elif isinstance(value, (tuple, list)):
        parts = [(("", at), part) for at, part in enumerate(value)]
    else:
        yield path, value
        return
    for step, part in parts:
        yield from _leaves(part, (*path, step))
