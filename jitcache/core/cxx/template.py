"""A kernel template: its parameters, and where a call's arguments reveal them."""

from typing import Literal, NamedTuple

#: What a template's parameter is to an argument:
#:
#: | aspect | as `X` is in |
#: | --- | --- |
#: | element | `X* a`, `span<X> a` and `mdspan<X, ...> a` |
#: | real | `complex<X>* a` |
#: | value | `X a` |
#: | extent | `mdspan<T, extents<int, 3, X>> a` |
#: | length | `span<T, X> a` |
#: | rank | `mdspan<T, dextents<int, X>> a` |
#: | extents | `mdspan<T, X> a` |
#: | layout | `mdspan<T, E, X> a` |
Aspect = Literal["element", "real", "value", "extent", "length", "rank", "extents", "layout"]


#: In the name of an instance, this stands for an argument's default.
DEFAULT = "default"


class TemplateParameter(NamedTuple):
    """One parameter of a template."""

    #: Empty if it has none.
    name: str
    #: The C++ text of its default.
    default: str | None = None
    is_pack: bool = False


class DeductionSite(NamedTuple):
    """A place in a call's arguments that reveals one of the template's parameters."""

    #: The position of the template's parameter.
    parameter: int
    aspect: Aspect
    #: The position of the kernel's argument.
    argument: int
    #: The way from a struct argument to one of its fields. Each step is a field's name and its position.
    path: tuple[tuple[str, int], ...] = ()
    #: Which extent, for that aspect.
    axis: int = 0


class KernelTemplate(NamedTuple):
    """A `__global__` function template, or in a library, a host function's."""

    #: Its C++ name, with namespaces.
    name: str
    #: Empty if several templates have this name, so that nothing can be deduced.
    parameters: tuple[TemplateParameter, ...] = ()
    sites: tuple[DeductionSite, ...] = ()
    #: The headers of the type table that the source does not include. An instance may need one of them.
    absent_headers: tuple[str, ...] = ()
    #: The names of the kernel's own parameters. One that has none, or whose name is in doubt, has None.
    argument_names: tuple[str | None, ...] = ()
    is_host: bool = False
    #: For a host function, whether its declaration has another result than `void` or `cudaError_t`.
    may_return_value: bool = False
