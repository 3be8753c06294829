"""Recognising numbers, vectors and array views by their type's name, as the demangler spells it."""

import functools
import re
from typing import Literal, NamedTuple

from jitcache.core.cxx.types import POINTER_SIZE, SCALAR_TYPES, VECTOR_ELEMENTS, ScalarType

# The demangler has one spelling for each type, so the table's aliases are not needed.
_SCALARS = {scalar.name: scalar for scalar in SCALAR_TYPES}
# The half-precision headers name their vectors after the scalar itself, as in `__half2`.
_VECTOR_ELEMENTS = VECTOR_ELEMENTS | {name: _SCALARS[name] for name in ("__half", "__nv_bfloat16")}
_VECTOR_ELEMENTS["dim"] = VECTOR_ELEMENTS["uint"]
_LARGEST_DEFAULT_ALIGNMENT = 16
_DYNAMIC_EXTENT = 2**64 - 1

# These patterns are compiled on first use, since most kernels have only scalars.
_VECTOR = r"(?!dim[124]$)(?P<element>\w+)(?P<lanes>[1-4])(?:_(?P<alignment>16|32)a)?"
_FP8_VECTOR = r"__nv_fp8x(?P<lanes>[24])(?P<format>_\w+)"
_COMPLEX = r"(?:cuda|std|thrust|pycuda|c10)::(?:\w+::)*complex<(?P<element>.+)>"
#: libcu++'s namespaces, with the inline one that holds its version.
_LIBCUDACXX = r"cuda::(?:std::)?(?:__\w+::)?"
_TEMPLATE = rf"{_LIBCUDACXX}(?P<name>\w+)<(?P<arguments>.*)>"
_PLAIN_ACCESSOR = rf"(?:{_LIBCUDACXX}_*(?:restrict|device|managed)_accessor<)*{_LIBCUDACXX}default_accessor<.*>"

#: How a view's elements lie in memory. A span's lie as in `layout_right`, whatever the array's rank.
Order = Literal["span", "layout_right", "layout_left", "layout_stride"]
_ORDERS: tuple[Order, ...] = ("layout_right", "layout_left", "layout_stride")


class Numbers(NamedTuple):
    """A type that is one number, or several of one type: a scalar, a vector or a complex number."""

    scalar: ScalarType
    lanes: int = 1
    #: The alignment, where the type's name states it.
    stated_alignment: int = 0
    is_complex: bool = False

    @property
    def size(self) -> int:
        return self.scalar.size * self.lanes

    @property
    def alignment(self) -> int:
        """A vector of three is aligned like its element."""
        natural = self.scalar.size if self.lanes == 3 else self.size
        return self.stated_alignment or min(_LARGEST_DEFAULT_ALIGNMENT, natural)


class ViewType(NamedTuple):
    """A `cuda::std::span` or `mdspan`.

    Its bytes are a pointer, then its dynamic extents, then for `layout_stride` its strides in elements.
    """

    element: str
    const: bool
    #: The type of its extents and strides.
    index_type: ScalarType
    #: None stands for a dynamic extent.
    extents: tuple[int | None, ...]
    order: Order

    @property
    def size(self) -> int:
        numbers = self.extents.count(None) + (len(self.extents) if self.order == "layout_stride" else 0)
        return POINTER_SIZE + -(-numbers * self.index_type.size // POINTER_SIZE) * POINTER_SIZE

    def __str__(self) -> str:
        """The type as a programmer would write it."""
        element, index = f"const {self.element}" if self.const else self.element, self.index_type.name
        if self.order == "span":
            return f"span<{element}>" if self.extents == (None,) else f"span<{element}, {self.extents[0]}>"
        if set(self.extents) == {None}:
            extents = f"dextents<{index}, {len(self.extents)}>"
        else:
            sizes = ("dynamic_extent" if size is None else str(size) for size in self.extents)
            extents = f"extents<{', '.join((index, *sizes))}>"
        return f"mdspan<{element}, {extents}{'' if self.order == 'layout_right' else ', ' + self.order}>"


def split_commas(text: str) -> list[str]:
    """Split a list of types or parameters that a compiler wrote, at the commas outside all brackets."""
    parts, depth, start = [], 0, 0
    for index, char in enumerate(text):
        depth += (char in "<([{") - (char in ">)]}")
        if char == "," and not depth:
            parts.append(text[start:index].strip())
            start = index + 1
    return [*parts, text[start:].strip()] if text.strip() not in ("", "void") else []


def numbers_in(name: str) -> Numbers | None:
    """The numbers that a type consists of, or None if it is no scalar, vector or complex number."""
    if name in _SCALARS:
        return Numbers(_SCALARS[name])
    if (match := re.fullmatch(_VECTOR, name)) and match["element"] in _VECTOR_ELEMENTS:
        return Numbers(_VECTOR_ELEMENTS[match["element"]], int(match["lanes"]), int(match["alignment"] or 0))
    if (match := re.fullmatch(_FP8_VECTOR, name)) and (scalar := _SCALARS.get(f"__nv_fp8{match['format']}")):
        return Numbers(scalar, int(match["lanes"]))
    if (match := re.fullmatch(_COMPLEX, name)) and match["element"] in _SCALARS:
        scalar = _SCALARS[match["element"]]
        # These two are aligned like one part, and the others like a vector.
        return Numbers(scalar, 2, scalar.size if name.startswith(("std::", "pycuda::")) else 0, is_complex=True)
    return None


def cute_integers(name: str) -> list[int | None] | None:
    """The integers of one of CuTe's tuples or layouts, in order, with None for each that is not fixed by the type.

    A tensor's pointer counts as one. The result is None for any other type, and for a tuple that holds something else.
    """
    match = re.fullmatch(r"cute::(?:tuple|Layout|Tensor)<(.*)>", name) if name.startswith("cute::") else None
    found: list[int | None] = []
    for part in split_commas(match[1]) if match else ():
        if fixed := re.fullmatch(r"cute::(?:C<|constant<[\w ]+, )(?:\([\w ]+\))?(-?\d+)[ul]*>", part):
            found.append(int(fixed[1]))
        elif part.startswith("cute::ViewEngine<") or (
            part in _SCALARS and _SCALARS[part].kind in ("signed", "unsigned")
        ):
            found.append(None)
        elif (inner := cute_integers(part)) is not None:
            found += inner
        else:
            return None
    return found if match else None


def _template(text: str) -> tuple[str, list[str]]:
    """The name and the arguments of one of libcu++'s templates. The name is empty for any other type."""
    match = re.fullmatch(_TEMPLATE, text) if text.startswith("cuda::") else None
    return (match["name"], split_commas(match["arguments"])) if match else ("", [])


def _extents(texts: list[str]) -> tuple[int | None, ...] | None:
    digits = [text.rstrip("ul") for text in texts]
    if not all(map(str.isdecimal, digits)):  # The symbol of a template leaves expressions unevaluated.
        return None
    return tuple(None if int(size) == _DYNAMIC_EXTENT else int(size) for size in digits)


@functools.lru_cache(maxsize=1024)
def view_in(name: str) -> ViewType | None:
    """The view that a type is, or None for any other type, and for an mdspan with a layout or accessor of its own."""
    template, arguments = _template(name)
    index, extents = None, None
    order: Order | None = "span"
    if template == "span" and len(arguments) == 2:
        index, extents = _SCALARS["unsigned long"], _extents(arguments[1:])
    elif template in ("mdspan", "restrict_mdspan", "device_mdspan", "managed_mdspan") and len(arguments) == 4:
        inner, sizes = _template(arguments[1])
        order = next((each for each in _ORDERS if re.fullmatch(_LIBCUDACXX + each, arguments[2])), None)
        if inner == "extents" and sizes and re.fullmatch(_PLAIN_ACCESSOR, arguments[3]):
            index, extents = _SCALARS.get(sizes[0]), _extents(sizes[1:])
    if index is None or index.size > POINTER_SIZE or extents is None or order is None:
        return None
    element = arguments[0].removesuffix(" volatile")
    return ViewType(element.removesuffix(" const"), element.endswith(" const"), index, extents, order)
