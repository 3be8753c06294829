"""The declarations of torch's operators, from the headers that torch generated from their schemas.

Each operator thus has the installed torch's own overloads and defaults, and calls what torch exports for it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from jitcache.frameworks.extensions.installation import header

#: What the stand-in headers declare, of all that torch's generated code names with `at::` or `c10::`.
_KNOWN = {
    *("Tensor", "TensorList", "ITensorListRef", "TensorOptions", "Scalar", "ScalarType", "Device", "Layout"),
    *("MemoryFormat", "Generator", "IntArrayRef", "OptionalIntArrayRef", "ArrayRef", "string_view", "_ops", "impl"),
    *("SymInt", "SymIntArrayRef", "OptionalSymIntArrayRef", "fromIntArrayRefSlow", "AutoDispatchBelowADInplaceOrView"),
}
#: The names whose overloads that torch wrote by hand only call other operators, so that they can be taken too.
_PLAIN = {"to", "toType", "cpu", "cuda", "var", "std", "var_mean", "std_mean", "numel", "size", "stride"}
#: tensor.hpp has the overloads of these that torch wrote by hand.
_DECLARED = {"item"}
_BODY = r"\(.*\{\n(?:.*\n)*?"


class Operators(NamedTuple):
    """C++ for some operators, by the place where it goes."""

    #: Inside the class `Tensor`.
    members: str
    #: After that class.
    definitions: str


def _find(pattern: str, name: str, text: str) -> list[str]:
    """The matches of a pattern that start on a line which has a call or a declaration of `name`."""
    compiled = re.compile(pattern.replace("NAME", name))
    starts = dict.fromkeys(text.rfind("\n", 0, each.start()) + 1 for each in re.finditer(rf"{name}\(", text))
    return [match[0] for start in starts if (match := compiled.match(text, start))]


def _usable(overloads: Iterable[str], name: str) -> list[str] | None:
    """The overloads but those for named dimensions, which no value can reach. None if one needs an unknown type."""
    kept = [
        each.replace("c10::optTypeMetaToScalarType(options.dtype_opt())", "options.dtype_")
        for each in overloads
        if "Dimname" not in each
    ]
    return kept if _KNOWN | {name} >= set(re.findall(r"\b(?:at|c10)::(\w+)", "".join(kept))) else None


def _root(name: str) -> str:
    """The name of the header that has an operator."""
    if name.startswith("__"):
        return name.strip("_").removeprefix("dispatch_")
    return name.removesuffix("_out").removesuffix("_")


def _method(name: str) -> tuple[list[str], list[str]]:
    """The declarations of a method of `Tensor` and its definitions. They are empty if it cannot have all of them."""
    body, _, after = header("ATen/core/TensorBody.h").partition("\nclass TORCH_API Tensor:")[2].partition("\n};")
    by_hand = _find(rf"  (?:inline )?Tensor NAME{_BODY}  \}}\n", name, body) if name in _PLAIN else []
    declared = _find(r"  (?:const )?(?:at::|::std::|bool |int64_t |double |void ).* NAME\(.*\) const;\n", name, body)
    declared += _find(r"  (?:bool|int64_t|double|void) NAME\(.*\) const;\n", name, body)
    defined = _find(rf"inline .* Tensor::NAME{_BODY}\}}\n", name, after)
    is_whole = name in _PLAIN | _DECLARED or len(_find(r"  [\w:].*[ &]NAME\(", name, body)) == len(defined)
    inside, outside = _usable(declared, name), _usable(defined, name)
    if inside is None or outside is None or not is_whole or len(inside) != len(outside):
        return [], []
    return [*inside, *by_hand], outside


def _function(name: str) -> tuple[list[str], list[str]]:
    """The definitions of a function in `at`, and of the factory in `torch` that hides it."""
    pattern = rf"inline .* NAME{_BODY}\}}\n"
    generated = _find(pattern, name, header(f"ATen/ops/{_root(name)}.h"))
    if not all("_ops::" in each for each in generated):
        return [], []
    by_hand = _find(pattern, name, header("ATen/Functions.h"))
    in_at = _usable([*generated, *by_hand], name)
    in_torch = _usable(_find(pattern, name, header("torch/csrc/autograd/generated/variable_factories.h")), name)
    if not in_at or in_torch is None or (by_hand and name not in _PLAIN):
        return [], []
    return in_at, in_torch


def _exported(root: str, used: Iterable[str]) -> Iterable[str]:
    """The structs of the operators in one header, each with only the function that calls it."""
    pattern = r"struct TORCH_API (\w+) \{\n(?:.*\n)*?  (static .* call\(.*\);)"
    found = re.findall(pattern, header(f"ATen/ops/{root}_ops.h"))
    return (f"struct {name} {{ {call} }};\n" for name, call in found if name in used)


def declare(methods: Iterable[str], functions: Iterable[str]) -> Operators:
    """C++ for those of these names that are operators, and that need nothing which the stand-in headers lack."""
    methods, functions = set(methods), set(functions)
    methods |= {"to"} if methods & {"toType", "cpu", "cuda"} else set()
    members, in_at, in_torch, roots = list[str](), list[str](), list[str](), set[str]()
    for name in sorted(methods):
        if name in _PLAIN or header(f"ATen/ops/{_root(name)}_ops.h"):
            inside, outside = _method(name)
            members, in_at, roots = members + inside, in_at + outside, roots | {_root(name)}
    for name in sorted(functions):
        if name in _PLAIN or header(f"ATen/ops/{_root(name)}_ops.h"):
            ats, torchs = _function(name)
            in_at, in_torch, roots = in_at + ats, in_torch + torchs, roots | {_root(name)}
    used = set(re.findall(r"_ops::(\w+)::call", "".join(in_at)))
    structs = "".join(each for root in sorted(roots) for each in _exported(root, used))
    definitions = f"namespace at {{\nnamespace _ops {{\n{structs}}}\n{''.join(in_at)}}}\n"
    return Operators("".join(members), f"{definitions}namespace torch {{\n{''.join(in_torch)}}}\n")
