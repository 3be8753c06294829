"""Giving each parameter the layout of its struct, from what a backend has learnt of single structs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from jitcache.core.cxx.params import Field, Param, Struct
from jitcache.core.signature import Kernel


def with_layouts(kernels: Iterable[Kernel], describe: Callable[[str], Struct]) -> list[Kernel]:
    """Set `layout` in the kernels' parameters, and in the fields of those layouts.

    `describe` gives the size and the fields of a struct by its name. Pointers are followed once: behind a pointer,
    another pointer is only an address. That also ends the recursion for a struct that points to itself.
    """

    def complete(param: Param, is_behind_pointer: bool) -> Param:
        if (name := param.struct_name) is None:
            return param
        if param.target:
            return param._replace(layout=Struct() if is_behind_pointer else layout_of(name, True))
        layout = layout_of(name, is_behind_pointer)
        # In LTO-IR a struct's size is not known, and is 0.
        return param._replace(layout=layout if param.size in (0, layout.size) else Struct(param.size))

    @functools.cache
    def layout_of(name: str, is_behind_pointer: bool) -> Struct:
        size, fields = describe(name)
        if fields is None or len({field.param.name for field in fields}) < len(fields):  # A field may hide a base's.
            return Struct(size)
        kept = (field for field in fields if not is_empty(field))
        return Struct(size, tuple(field._replace(param=complete(field.param, is_behind_pointer)) for field in kept))

    def is_empty(field: Field) -> bool:
        return 0 in field.shape or (
            field.param.struct_name == field.param.type and describe(field.param.type).fields == ()
        )

    return [kernel._replace(params=tuple(complete(param, False) for param in kernel.params)) for kernel in kernels]
