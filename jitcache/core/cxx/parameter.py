"""A kernel's parameters, the structs that they use, and the NumPy dtypes of both."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from jitcache.core.cxx.type_names import Numbers, ViewType, numbers_in, view_in
from jitcache.core.cxx.types import CONTAINERS, POINTER_SIZE, Kind

# A quoted field type would start Python's compiler on import, which adds 2 ms to a process's first cache hit.
if TYPE_CHECKING:
    _OptionalStruct: TypeAlias = "Struct | None"
else:
    _OptionalStruct = Any


class Param(NamedTuple):
    """One parameter of a kernel, or one field of a struct.

    Attributes:
        name: Its name in the source, or None if that is not known.
        type: C++ text with typedefs resolved, such as `const float*` or `ns::Point`, or "?" if it is not known.
        size: Its size in bytes.
        kind: How a Python value converts. "float" covers `__half` and `__nv_bfloat16` too, an enum has its integer's
            kind, and a vector or a view is a "struct". A host function's string is "text". Its "sequence", "optional"
            or "tuple" has the types of the items as the fields of its layout.
        element: For a pointer, the type that it points to, without qualifiers or array bounds, or "?".
        const: For a pointer, whether the kernel cannot write through it.
        layout: The layout of `struct_name`. None if there is no such struct, or if no compile has looked at it.
    """

    name: str | None
    type: str
    size: int
    kind: Kind = "unknown"
    element: str | None = None
    const: bool = False
    layout: _OptionalStruct = None

    @property
    def view(self) -> ViewType | None:
        """The span or mdspan that this is, if the binary gives it the size that one has."""
        view = view_in(self.type) if self.kind in ("struct", "unknown") else None
        # Before CUDA 13, libcu++ can pad an mdspan that holds nothing but its pointer.
        fits = view and (view.size == self.size or (view.size, self.size) == (POINTER_SIZE, 2 * POINTER_SIZE))
        return view if fits else None

    @property
    def target(self) -> str | None:
        """The type of the elements that a pointer or a view refers to."""
        return view.element if (view := self.view) else self.element

    @property
    def struct_name(self) -> str | None:
        """The type that this is or refers to, if only the compiler can tell that type's layout."""
        name = self.target or (self.type if self.kind == "struct" else "?")
        return None if name in ("?", "void") or name.endswith("*") or numbers_in(name) else name

    @property
    def fields(self) -> "tuple[Field, ...] | None":
        """The fields of a struct, a vector or a view that is passed by value, where they are known."""
        if view := self.view:
            return _fields_of_view(view)
        if self.kind != "struct":
            return None
        if numbers := numbers_in(self.type):
            return (
                _fields_of_numbers(numbers) if numbers.size == self.size and numbers.scalar.kind != "struct" else None
            )
        return self.layout.fields if self.layout and self.layout.size == self.size else None

    @property
    def items(self) -> "tuple[Field, ...]":
        """The types that a host function's container holds. A `std::array`'s one item has its count as its shape."""
        return self.layout.fields or () if self.kind in CONTAINERS and self.layout else ()

    @property
    def pointee(self) -> "Param | None":
        """One element of a pointer or a view, described as a parameter. None if its size is not known."""
        name = self.target or "?"
        if name.endswith("*"):
            return Param(None, name, POINTER_SIZE, "pointer", "?")
        if numbers := numbers_in(name):
            return Param(None, name, numbers.size, numbers.scalar.kind if name == numbers.scalar.name else "struct")
        layout = self.layout
        return Param(None, name, layout.size, layout.kind, layout=layout) if layout and layout.size else None

    @property
    def dtype(self) -> Any:
        """The NumPy dtype of this, or of what it points to. A struct's has C++'s offsets. None if it is not known."""
        value = self.pointee if self.target else self
        return value and dtype_of(value)

    def __str__(self) -> str:
        shown = f"<{self.size} bytes>" if self.type == "?" else str(self.view or self.type)
        return f"{shown} {self.name}" if self.name else shown


class Field(NamedTuple):
    """A data member of a struct."""

    #: Its name and type. For an array, the type is that of one item.
    param: Param
    offset: int
    #: The bounds of an array, and otherwise empty.
    shape: tuple[int, ...] = ()


class Struct(NamedTuple):
    """The layout of a struct or an enum. A base's members count as the struct's own, and empty members are left out.

    Attributes:
        size: None for a type that the compiler did not describe.
        fields: None for an enum, a union, a struct with bit fields, and any layout that is in doubt.
        alignment: None where it is not known.
        kind: "struct", or for an enum the kind of its integer.
    """

    size: int | None = None
    fields: tuple[Field, ...] | None = None
    alignment: int | None = None
    kind: Kind = "struct"


#: A layout has at most this many levels of structs, and this many fields when those of each level are counted.
MAX_NESTING, MAX_FIELDS = 64, 100_000


def _fields_of_numbers(numbers: Numbers) -> tuple[Field, ...]:
    scalar, names = numbers.scalar, ("real", "imag") if numbers.is_complex else "xyzw"[: numbers.lanes]
    params = (Param(name, scalar.name, scalar.size, scalar.kind) for name in names)
    return tuple(Field(param, lane * scalar.size) for lane, param in enumerate(params))


def _fields_of_view(view: ViewType) -> tuple[Field, ...]:
    index, dynamic = view.index_type, view.extents.count(None)
    pointer = Param("data", f"{'const ' * view.const}{view.element}*", POINTER_SIZE, "pointer", "?", view.const)
    extents, strides = (Param(name, index.name, index.size, index.kind) for name in ("extents", "strides"))
    fields = (
        Field(pointer, 0),
        Field(extents, POINTER_SIZE, (dynamic,)),
        Field(strides, POINTER_SIZE + dynamic * index.size, (len(view.extents) * (view.order == "layout_stride"),)),
    )
    return tuple(field for field in fields if field.shape != (0,))


def dtype_name(param: Param) -> str | None:
    """The name of the dtype with the bits of a scalar, an enum, a pointer or a complex number."""
    if param.kind in ("signed", "unsigned", "pointer"):
        return f"{'' if param.kind == 'signed' else 'u'}int{8 * param.size}" if param.size <= POINTER_SIZE else None
    numbers = numbers_in(param.type)
    if numbers and numbers.is_complex and numbers.scalar.dtype in ("float32", "float64"):
        return f"complex{8 * param.size}"
    if numbers and numbers.scalar.name == param.type:
        return numbers.scalar.dtype
    return "bool" if param.kind == "bool" else None


def dtype_of(param: Param) -> Any:
    """The dtype of a value. A field that has none, such as a union, becomes untyped bytes."""
    import numpy as np

    if name := dtype_name(param):
        if name in np.sctypeDict:
            return np.dtype(name)
        try:
            import ml_dtypes
        except ImportError:  # NumPy itself has neither bfloat16 nor the 8-bit floats.
            return None
        return np.dtype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else None
    if (fields := param.fields) is None or param.size >= 1 << 31:  # That is NumPy's limit.
        return None
    dtypes = (dtype_of(field.param) for field in fields)
    formats = [
        (f"V{field.param.size}" if dtype is None else dtype, field.shape)
        for field, dtype in zip(fields, dtypes, strict=True)
    ]
    names, offsets = [str(field.param.name) for field in fields], [field.offset for field in fields]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": param.size})
