"""Matches a call's arguments with a kernel's parameters: by position, by name, or by leaving them out.

In a list of values for all parameters, `...` stands for one that was left out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jitcache.core.cxx.parameter import Param
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError
from jitcache.runtime.launch.keywords import own_keywords, positions_by_keyword, unknown_keyword

#: For each parameter, the position of its value among a call's arguments and then its keywords, or None.
Sources = list[int | None]


def is_empty(param: Param) -> bool:
    """Whether a parameter is of a struct that has no data, as CuTe's static shapes and layouts are."""
    return param.kind == "struct" and param.fields == ()


def _is_empty_value(value: object) -> bool:
    return value is ... or (isinstance(value, (tuple, list, dict)) and not value)


def sources_by_name(
    kernel: str,
    names: Sequence[str | None],
    args: Sequence[Any],
    keywords: Iterable[str],
    skipped: Collection[int] = (),
    is_host: object = False,
) -> Sources:
    """Match a call with parameters of these `names`. The positional arguments pass over those that are `skipped`."""
    given = iter(range(len(args)))
    sources: Sources = [None if at in skipped else next(given, None) for at in range(len(names))]
    sources += given
    positions = positions_by_keyword(names, is_host)
    for index, keyword in enumerate(keywords, len(args)):
        if keyword not in own_keywords(is_host):
            if keyword not in positions or sources[positions[keyword]] is not None:
                raise unknown_keyword(kernel, names, keyword, is_host)
            sources[positions[keyword]] = index
    return sources


def sources_of(kernel: Kernel, args: Sequence[Any], keywords: Collection[str] = ()) -> Sources:
    """Match a call with a kernel's parameters, or raise `ArgumentError`.

    Unless every parameter has a positional argument, an empty one takes only an empty value, such as `()`.
    """
    params, skipped = kernel.params, set[int]()
    for at, param in enumerate(params if len(args) < len(params) else ()):
        if is_empty(param) and at - len(skipped) < len(args) and not _is_empty_value(args[at - len(skipped)]):
            skipped.add(at)
    sources = sources_by_name(kernel.label, [param.name for param in params], args, keywords, skipped, kernel.result)
    optional = [is_empty(param) or default_of(kernel, at) is not None for at, param in enumerate(params)]
    missing = [at for at, source in enumerate(sources[: len(params)]) if source is None and not optional[at]]
    if missing and (kernel.defaults or not own_keywords(kernel.result).keys() >= set(keywords)):
        raise missing_argument(kernel, missing[0])
    if missing or len(sources) > len(params):
        least, most = optional.count(False), len(params)
        count = f"{least} to {most} arguments" if least < most else f"{most} argument{'s' * (most != 1)}"
        problem = f"{_brief_signature(kernel)} takes {count}, but it got {len(args)}"
        if any(map(is_empty, params)):
            full = ", ".join(param.name or param.type for param in params if not is_empty(param))
            problem += f". It needs {full}. Its empty parameters take () or nothing, unless every argument is given"
        if kernel.result and not missing:
            problem += ". A cudaStream_t parameter is filled in, from the arrays or from stream="
        raise ArgumentError(problem)
    return sources


def _brief_signature(kernel: Kernel) -> str:
    return kernel.signature if kernel.label == kernel.name else kernel.label


def default_of(kernel: Kernel, position: int) -> bytes | None:
    """The bytes that a kernel gets for a parameter that is left out, or None if it cannot be."""
    default = kernel.defaults[position] if kernel.defaults else None
    if is_empty(param := kernel.params[position]):
        return bytes(param.size)
    return default.data if default else None


def missing_argument(kernel: Kernel, position: int) -> ArgumentError:
    subject = f"argument {position + 1} ({kernel.params[position]})"
    if kernel.defaults and (default := kernel.defaults[position]):
        return ArgumentError(
            f"{kernel.label}: {subject} must be passed. Its default, {default.text}, is not a constant in "
            "device code, or is declared in a way that hides it, as by a macro."
        )
    return ArgumentError(f"{_brief_signature(kernel)} is missing {subject}")


def placed(sources: Sources, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The value for each parameter."""
    values = (*args, *options.values())
    return tuple([... if source is None else values[source] for source in sources])


def launch_keywords(options: Mapping[str, Any], is_host: object = False) -> dict[str, Any]:
    """A call's keywords without those that are the kernel's arguments."""
    return {name: value for name, value in options.items() if name in own_keywords(is_host)}


def bind(kernel: Kernel, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The value for each of a kernel's parameters, and the keywords of the launch. Raises `ArgumentError`."""
    if len(args) == len(kernel.params):
        return args, options
    return placed(sources_of(kernel, args, options), args, options), launch_keywords(options, kernel.result)
