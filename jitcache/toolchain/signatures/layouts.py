"""Giving each parameter the layout of its struct, from what a backend has learnt of single structs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from jitcache.core.cxx.parameter import MAX_FIELDS, MAX_NESTING, Field, Param, Struct
from jitcache.core.cxx.types import SCALARS
from jitcache.core.kernel import Default, Kernel
from jitcache.errors import CompileError


def enum_layout(integer: str) -> Struct:
    """The layout of an enum with this underlying type."""
    scalar = SCALARS[integer]
    return Struct(size=scalar.size, alignment=scalar.size, kind="unsigned" if scalar.kind == "bool" else scalar.kind)


def with_layouts(
    kernels: Iterable[Kernel], describe: Callable[[str], Struct], is_unsigned: Mapping[str, bool] | None = None
) -> list[Kernel]:
    """Set `layout` in the kernels' parameters, and in the fields of those layouts.

    `describe` gives the layout of a struct by its name. Pointers are followed once: behind a pointer, another pointer
    is only an address. That also ends the recursion for a struct that points to itself. A struct that would pass
    `MAX_NESTING` or `MAX_FIELDS` gets no fields. `is_unsigned` has the integer types whose sign the compiler chose.
    """
    counts: dict[int, int] = {}  # The number of fields in each layout, by its id.

    def complete(param: Param, is_behind_pointer: bool, depth: int) -> Param:
        if is_unsigned and param.type in is_unsigned:
            return param._replace(kind="unsigned" if is_unsigned[param.type] else "signed")
        if (name := param.struct_name) is None or param.layout is not None:
            return param
        if param.target:
            return param._replace(layout=Struct() if is_behind_pointer else layout_of(name, True, depth))
        layout = layout_of(name, is_behind_pointer, depth)
        # In LTO-IR a struct's size is not known, and is 0.
        return param._replace(layout=layout if param.size in (0, layout.size) else Struct(param.size))

    @functools.cache
    def layout_of(name: str, is_behind_pointer: bool, depth: int) -> Struct:
        layout = describe(name)
        fields, opaque = layout.fields, layout._replace(fields=None)
        # A field may hide a base's.
        if fields is None or depth > MAX_NESTING or len({field.param.name for field in fields}) < len(fields):
            return opaque
        kept = [
            each._replace(param=complete(each.param, is_behind_pointer, depth + 1))
            for each in fields
            if not is_empty(each)
        ]
        if (count := sum(1 + counts.get(id(field.param.layout), 0) for field in kept)) > MAX_FIELDS:
            return opaque
        layout = layout._replace(fields=tuple(kept))
        counts[id(layout)] = count
        return layout

    def is_empty(field: Field) -> bool:
        return 0 in field.shape or (
            field.param.struct_name == field.param.type and describe(field.param.type).fields == ()
        )

    return [kernel._replace(params=tuple(complete(param, False, 1) for param in kernel.params)) for kernel in kernels]


def with_field_layouts(
    fields: Mapping[str, Field], complete: Callable[[Sequence[Kernel]], Sequence[Kernel]]
) -> dict[str, Field]:
    """Set the layouts of variables' types, given a function that does so for kernels' parameters."""
    kernels = complete([Kernel(symbol, symbol, (field.param,)) for symbol, field in fields.items()])
    return {kernel.symbol: fields[kernel.symbol]._replace(param=kernel.params[0]) for kernel in kernels}


def merge_archs(earlier: Sequence[Kernel], kernels: Sequence[Kernel]) -> list[Kernel]:
    """Add the kernels of one more arch to those of a fatbin. A layout that the archs disagree on becomes unknown.

    The driver chooses which arch runs, so this raises `CompileError` if a kernel's parameters differ. Other parameters
    give a mangled kernel another symbol, so no name may both lose a symbol and gain one.
    """
    merged, symbols = {kernel.symbol: kernel for kernel in earlier}, {kernel.symbol for kernel in kernels}
    lost = {kernel.name.partition("<")[0]: kernel for kernel in earlier if kernel.symbol not in symbols}
    for kernel in kernels:
        other = merged.get(kernel.symbol) or lost.get(kernel.name.partition("<")[0]) or kernel
        if _types_of(other) != _types_of(kernel):
            raise CompileError(
                f"the archs of this fatbin disagree about a kernel: {other.signature} and {kernel.signature}. "
                "A kernel's parameters must not depend on __CUDA_ARCH__. Or build a cubin for each arch."
            )
        pairs = zip(merged.get(kernel.symbol, kernel).params, kernel.params, strict=True)
        common = (new if old.layout == new.layout else new._replace(layout=Struct()) for old, new in pairs)
        earlier_kernel = merged.get(kernel.symbol, kernel)
        merged[kernel.symbol] = kernel._replace(params=tuple(common), defaults=_common_defaults(earlier_kernel, kernel))
    return list(merged.values())


def _common_defaults(one: Kernel, other: Kernel) -> tuple[Default | None, ...]:
    """A default whose value depends on the arch counts as no constant."""
    pairs = zip(one.defaults, other.defaults, strict=False)
    return tuple(old and new and (new if old.data == new.data else new._replace(data=None)) for old, new in pairs)


def _types_of(kernel: Kernel) -> list[Param]:
    return [param._replace(name=None, layout=None) for param in kernel.params]
