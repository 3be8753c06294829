"""`Operation`: a built-in elementwise function of arrays and numbers, for any dtypes and strides."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from jitcache.arrays.base import MOST_BLOCKS, DeviceArray, DType, as_array, new_result, remember, shapes_error
from jitcache.arrays.dtypes import dtype_to_ctype
from jitcache.arrays.kernels.elementwise import elementwise_source
from jitcache.arrays.kernels.source import build_built_in
from jitcache.arrays.views import in_words, packed
from jitcache.errors import ArgumentError
from jitcache.runtime.interop.layout import REMEMBERED, Layout
from jitcache.runtime.interop.strided import Strided
from jitcache.runtime.memory.copies import memcpy_dtod_async
from jitcache.runtime.memory.default_pool import default_pool

if TYPE_CHECKING:
    from jitcache.modules.function import Function

_Array = TypeVar("_Array", bound=DeviceArray)

#: What counts as a number.
NUMBERS = (int, float, complex, np.number, np.bool_)

# The threads in a block. Over contiguous arrays, each does this many vector loads of this many bytes for each array.
_BLOCK, _LOADS, _VECTOR_BYTES = 128, 2, 16
# Over strided arrays, each thread does this many elements, once there are enough blocks to fill a GPU.
_STRIDED_STEPS, _FULL_GRID = 4, 4096
# A smaller contiguous array has a thread for each element.
_LEAST_TILED = 1 << 14


class Formula(NamedTuple):
    """How an operation computes one element."""

    #: C++, in which the operands are `x`, `y`, `z` and `w`.
    expression: str
    #: What each operand is converted to first.
    dtypes: Sequence[DType]
    #: The dtype of a new result.
    result: DType
    #: The dtype of the expression, if it is another. Only a new result is then cut to `result`.
    exact: DType | None = None

    def written_as(self, dtype: DType) -> str:
        """The expression, converted to its result's dtype, and from there to that of the array that it is stored in."""
        computed = computed_as(self.result if self.exact is None else self.exact)
        value = f"({self.expression})" if computed.kind == "V" else f"({dtype_to_ctype(computed)})({self.expression})"
        return converted(value, computed, dtype)


class _Plan(NamedTuple):
    """How to launch an operation for operands of certain shapes, dtypes and strides."""

    #: Takes the grid, the block, the stream and the arguments.
    launch: Callable[..., None]
    #: The position of each argument that cannot go as it is, counting the output as 0, and what converts it.
    converters: Sequence[tuple[int, Callable[[Any], Any]]]
    #: The arguments that follow the operands.
    sizes: tuple[Any, ...]
    grid: int
    #: The position of the operand whose allocator a new result takes, and that result's layout.
    like: int
    layout: Layout


class Operation:
    """An elementwise function. Its arrays must have one shape, or no axes, and a new result takes the first's order.

    Args:
        name: What errors and profilers call it.
        formula: Takes the dtype of each array and NumPy number, and the class of each Python number. It raises
            `ArgumentError` for those that the operation does not take.
    """

    def __init__(self, name: str, formula: Callable[..., Formula]) -> None:
        self._name, self._formula = name, functools.lru_cache(REMEMBERED, typed=True)(formula)
        self._kernel = functools.lru_cache(REMEMBERED, typed=True)(self._find_kernel)
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def __call__(self, *operands: Any, out: Any = None, stream: Any = None, allocator: Any = None) -> Any:
        """Queue the operation on `stream`, or on the default stream, and return `out` or a new array."""
        target: Any = out if out is None or isinstance(out, DeviceArray) else as_array(out, is_written=True)
        pool = default_pool(operands if out is None else (target,))
        key: tuple[Any, ...] = (pool.device, None if out is None else target._layout)
        for each in operands:  # This is `key_of`, whose call would add a twentieth to a small operation.
            key += (each._layout if isinstance(each, DeviceArray) else type(each),)
        plan = self._plans.get(key)
        if plan is None:
            if not all(isinstance(each, (DeviceArray, *NUMBERS)) for each in operands):
                result = self(*map(as_operand, operands), out=target, stream=stream, allocator=allocator)
                return result if out is None else out
            plan = remember(self._plans, key, self._plan(operands, target, pool.device))
        launch, converters, sizes, grid, like, layout = plan
        if out is None:
            out = target = new_result(
                layout, operands[like].allocator if allocator is None else allocator, pool, stream
            )
        else:
            # A thread may read only what no other writes, so an operand that overlaps `out` in another way is copied.
            for at, each in enumerate(operands):
                if each is not target and isinstance(each, DeviceArray) and each._overlaps(target, allow_same=True):
                    self(*operands[:at], copy_of(each, stream), *operands[at + 1 :], out=target, stream=stream)
                    return out
        if stream is not None:
            target._write_on(stream)
        args: Any = (grid, _BLOCK, 0 if stream is None else stream, target) + operands + sizes  # noqa: RUF005  It is quicker.
        if converters:
            args = list(args)
            for at, convert in converters:
                args[at + 3] = convert(args[at + 3])
        launch(*args)
        return out

    def _plan(self, operands: Sequence[Any], out: DeviceArray | None, device: int) -> _Plan:
        arrays = [each for each in (out, *operands) if isinstance(each, DeviceArray)]
        if not arrays:
            raise ArgumentError(f"{self._name} needs a GPUArray, but it got only numbers")
        model = out if out is not None else next((array for array in arrays if array.shape), arrays[0])
        if any(array.shape not in (model.shape, ()) for array in arrays):
            raise shapes_error(self._name, arrays)
        kinds: list[Any] = [getattr(each, "dtype", type(each)) for each in operands]
        result = self._formula(*kinds).result
        layout = packed(model._layout, result) if out is None else out._layout
        if result.kind == "c" != layout.dtype.kind and self is not assign:
            raise ArgumentError(f"{self._name} gives {result}, which an array of {layout.dtype} cannot hold")
        ranks = tuple([min(each.ndim, 1) if isinstance(each, DeviceArray) else None for each in operands])
        walked = [layout, *(each._layout for each, rank in zip(operands, ranks, strict=True) if rank)]
        sizes: list[Any] = []
        if not all(each.forc and each.order == layout.order for each in walked):
            axes = _merged_axes(model.shape, [each.strides for each in walked])
            sizes = [struct.pack(f"{len(axes)}q", *each) for each in zip(*axes, strict=True)]
        function, converters, lanes = self._kernel(device, layout.dtype, len(axes) if sizes else 0, ranks, *kinds)
        like = next((at for at, each in enumerate(operands) if each is model), 0)
        size, tile = layout.size, lanes * _LOADS * _BLOCK
        blocks = -(-size // _BLOCK)
        if sizes:
            grid = max(min(blocks, _FULL_GRID), blocks // _STRIDED_STEPS)
            return _Plan(function._queue(), converters, (*sizes, size), min(grid, MOST_BLOCKS), like, layout)
        tiles = size // tile if size >= _LEAST_TILED else 0
        grid = tiles + blocks - tiles * tile // _BLOCK
        return _Plan(function._queue(), converters, (size, tiles), grid, like, layout)

    def _find_kernel(
        self, device: int, dtype: DType, rank: int, ranks: tuple[int | None, ...], *kinds: Any
    ) -> tuple[Function, list[tuple[int, Callable[[Any], Any]]], int]:
        """The part of a plan that holds for any size: its function, its converters, and the elements in a vector.

        `rank` counts the strided axes. In `ranks`, an array with axes has 1, one without has 0, and a number None.
        """
        formula = self._formula(*kinds)
        operands = tuple(
            _Operand(used, used) if own is None else _Operand(kind, used, bool(own), True)
            for kind, used, own in zip(kinds, formula.dtypes, ranks, strict=True)
        )
        itemsizes = [dtype.itemsize, *(each.stored.itemsize for each in operands if each.has_axes)]
        lanes = 1 if rank or any(_VECTOR_BYTES % size for size in itemsizes) else _VECTOR_BYTES // max(itemsizes)
        converters: list[tuple[int, Callable[[Any], Any]]] = [(0, Strided)] if rank else []
        for at, (kind, operand) in enumerate(zip(kinds, operands, strict=True), 1):
            convert = (Strided if rank else None) if operand.is_array else _number_as(operand.stored, kind)
            converters += [(at, convert)] if convert else []
        return (
            _kernel(self._name, formula.written_as(dtype), operands, dtype, _Traversal(rank, lanes), device),
            converters,
            lanes,
        )


def as_operand(value: Any) -> Any:
    """A number, or a device array as a `GPUArray`. A NumPy array with no axes counts as a number."""
    if isinstance(value, np.ndarray) and not value.shape:
        value = value[()]
    return value if isinstance(value, NUMBERS) else as_array(value)


def _number_as(dtype: DType, kind: Any) -> Callable[[Any], Any] | None:
    """What converts a number of this kind for a parameter of `dtype`. None if the launch does the same itself."""
    if dtype.kind in "iu":  # NumPy before version 2 lets an int wrap round, so the launch checks the range.
        return None if kind is int else int
    if dtype.char in "fd" and (kind is float or (isinstance(kind, np.dtype) and kind == dtype)):
        return None
    return bool if dtype.kind == "b" else dtype.type


def _merged_axes(shape: tuple[int, ...], strides: list[tuple[int, ...]]) -> list[list[int]]:
    """The fewest axes that walk these arrays together, each as its length and every array's stride.

    They are in the order of the first array's memory, from its innermost axis on.
    """
    merged: list[list[int]] = []
    for length, *steps in sorted(zip(shape, *strides, strict=True), key=lambda axis: abs(axis[1])):
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1:]]:
            merged[-1][0] *= length
        elif length != 1:
            merged.append([length, *steps])
    return merged


class _Operand(NamedTuple):
    """What a kernel's code depends on in one operand."""

    stored: DType
    used: DType
    has_axes: bool = False
    is_array: bool = False


class _Traversal(NamedTuple):
    """How a kernel walks its arrays: along `rank` strided axes, or if that is 0, by vectors of `lanes` elements."""

    rank: int
    lanes: int


def converted(code: str, source: DType, target: DType) -> str:
    """C++ that converts a value as NumPy's `astype` does."""
    if source == target:
        return code
    if source == np.float16:
        return converted(f"float({code})", np.dtype(np.float32), target)
    if target.kind == "b":
        return f"(({code}) != ({dtype_to_ctype(source)})0)"
    if target == np.float16:
        return f"__double2half({converted(code, source, np.dtype(np.float64))})"
    return f"static_cast<{dtype_to_ctype(target)}>({f'({code}).real()' if source.kind == 'c' != target.kind else code})"


def computed_as(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are computed."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


@functools.lru_cache(maxsize=REMEMBERED)
def _kernel(
    name: str, expression: str, operands: tuple[_Operand, ...], dtype: DType, traversal: _Traversal, device: int
) -> Function:
    """Build the kernel that writes `expression` to an array of `dtype`. Each `device` may have another arch."""
    parameters, strides = [f"{dtype_to_ctype(dtype)} *out"], ["out"]
    formals, values, arguments = [], [], []
    for variable, (stored, used, has_axes, is_array) in zip("xyzw", operands, strict=False):
        parameters.append(f"const {dtype_to_ctype(stored)} {'*' if is_array else ''}{variable}")
        formals.append(f"{dtype_to_ctype(stored)} stored_{variable}")
        values.append(f"auto {variable} = {converted(f'stored_{variable}', stored, computed_as(used))};")
        if has_axes and traversal.rank:
            strides.append(variable)
            arguments.append(f"jitcache::element({variable}, {variable}_strides, position)")
        else:
            arguments.append(f"*{variable}" if is_array and not has_axes else variable)
    function = f"auto f = []({', '.join(formals)}) {{ {' '.join(values)} return {expression}; }}"
    if traversal.rank:
        parameters += [
            f"jitcache::Axes<{traversal.rank}> {each}" for each in ("shape", *(f"{x}_strides" for x in strides))
        ]
        operation = "auto position = jitcache::position_of(i, shape);\n"
        operation += f"jitcache::element(out, out_strides, position) = f({', '.join(arguments)})"
        source = elementwise_source(f"gpuarray_{name}", ", ".join(parameters), operation, before=function)
    else:
        sizes = f"<{_BLOCK}, {_LOADS}, {traversal.lanes}>"
        source = f"""extern "C" __global__ void gpuarray_{name}({", ".join(parameters)}, size_t size, unsigned tiles)
{{
    {function};
    jitcache::map_contiguous{sizes}(size, tiles, f, out, {", ".join(arguments)});
}}
"""
    kernel: Function = build_built_in(source, "map.cuh").get_function(f"gpuarray_{name}")
    return kernel


def _conversion(dtype: DType) -> Formula:
    return Formula("x", [dtype], dtype)


#: Copies an array into `out`, and converts it to the dtype of that.
assign = Operation("assign", _conversion)
_assign = assign.__call__


def is_plain_copy(target: DeviceArray, source: DeviceArray) -> bool:
    """Whether both are contiguous in the same order, so that the driver can copy them with no kernel."""
    mine, theirs = target._layout, source._layout
    return mine.forc and theirs.forc and mine.size == theirs.size and mine.order == theirs.order


def copy_into(target: DeviceArray, source: DeviceArray, stream: Any = None) -> None:
    """Copy between arrays of one dtype, which may be any, and of any strides. `source` may have no axes."""
    layout = target._layout
    if not layout.size:
        return
    if is_plain_copy(target, source):
        source = copy_of(source, stream) if source._overlaps(target, allow_same=True) else source
        if stream is None:
            target._switch_stream(None)
        target._write_on(stream)
        memcpy_dtod_async(target, source, layout.nbytes, stream)
    else:
        alignment = math.gcd(8, target._misalignment(), source._misalignment())
        theirs, mine = in_words(source._layout, layout, alignment)
        _assign(source._view(theirs), out=target._view(mine), stream=stream)


def copy_of(array: _Array, stream: Any = None, order: str = "K") -> _Array:
    """A copy with no gaps, in the `order` "C" or "F", or with "K", in that of the array's own strides."""
    layout = packed(array._layout, None, order)
    copy: _Array = new_result(layout, array.allocator, default_pool((array,)), stream)
    if stream is None and layout is array._layout and layout.forc:
        memcpy_dtod_async(copy, array, layout.nbytes)
    else:
        copy_into(copy, array, stream)
    return copy


def contiguous(array: _Array, stream: Any = None, order: str | None = None) -> _Array:
    """The array itself if it is contiguous in `order`, or in either if that is None, and otherwise a copy that is."""
    flags = array._layout.flags
    fits = flags.forc if order is None else flags.f_contiguous if order == "F" else flags.c_contiguous
    return array if fits else copy_of(array, stream, order or "C")
