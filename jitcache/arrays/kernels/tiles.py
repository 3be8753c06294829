"""`ReductionKernel` and the scan kernels.

Each block reduces or scans one tile, which is a fixed number of consecutive elements. The tiles' totals are then
reduced or scanned in the same way, level by level. `tiles.cuh` has the device code.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jitcache.arrays.base import DeviceArray, DType, as_array, current_device, key_of, new_array, new_result, remember
from jitcache.arrays.dtypes import Argument, dtype_to_ctype
from jitcache.arrays.kernels.elementwise import made_complex, real_scalars
from jitcache.arrays.kernels.sizes import SizeCheck
from jitcache.arrays.kernels.source import (
    BuildSettings,
    build_module,
    check_name,
    index_type,
    names_in,
    parameter_list,
    user_code,
)
from jitcache.core.fork import cached_property
from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.interop.layout import Layout, new_layout
from jitcache.runtime.launch.arrays import try_read_array
from jitcache.runtime.memory.default_pool import Scratch, default_pool

if TYPE_CHECKING:
    from jitcache.modules.function import Function

# A block has 8 warps, and each thread has 4 vectors of elements. tiles.cuh has the same numbers.
_BLOCK, _ROWS = 8 * 32, 4
_VECTOR_BYTES, _REDUCED_LANES = 16, 4
_REDUCED_TILE = _BLOCK * _ROWS * _REDUCED_LANES


def _type_definition(alias: str, dtype: DType) -> str:
    message = f"the C++ type and its NumPy dtype, which has {dtype.itemsize} bytes, differ in size"
    return f'typedef {dtype_to_ctype(dtype)} {alias};\nstatic_assert(sizeof({alias}) == {dtype.itemsize}, "{message}");'


def _function(label: str, code: str, formals: str, result: str) -> str:
    """A lambda that returns the value of the user's expression."""
    return user_code(label, code, f"[&]({formals}) {{ return static_cast<{result}>((", ")); }")


def _literal(value: Any) -> str:
    """C++ for a number. Text stays as it is."""
    if isinstance(value, (bool, np.bool_)):
        return str(value).lower()
    if isinstance(value, (complex, np.complexfloating)):
        return f"{{{_literal(value.real)}, {_literal(value.imag)}}}"
    if isinstance(value, (float, np.floating)) and not np.isfinite(value):
        return f"__int_as_float({np.float32(value).view(np.int32)})"
    return str(value)


def _neutral_value(neutral: Any) -> str:
    return user_code("neutral", _literal(neutral), after=";")


@functools.lru_cache(maxsize=256)
def _levels(count: int, tile: int, left_over: int, itemsize: int) -> tuple[list[int], list[int]]:
    """The number of totals at each level, and where each level starts in their memory, followed by that memory's size.

    A level makes one total for each of its tiles, less `left_over`.
    """
    counts = []
    while count > tile:
        count = -(-count // tile) - left_over
        counts.append(count)
    return counts, [0, *itertools.accumulate(-(-count * itemsize // 256) * 256 for count in counts)]


def _stream_of(stream: Any, arrays: Sequence[Any]) -> int:
    """The stream that one launch with these arrays would choose."""
    if stream is not None:
        return handle_of(stream)
    for array in arrays:
        is_foreign = not (array is None or isinstance(array, DeviceArray))
        if is_foreign and (info := try_read_array(array)) and info.chooses_stream:
            return info.stream or 0
    return 0


def _one_stream(stream: Any, arrays: Sequence[Any], out: Any) -> int:
    """Choose the stream for several launches that write `out`."""
    if stream is not None and isinstance(out, DeviceArray):
        out._write_on(stream)
    return _stream_of(stream, (*arrays, out))


class ReductionKernel:
    """A kernel that maps each element of its arrays to a value, and combines those values into one.

    Args:
        dtype_out: The dtype in which values are combined. A struct needs `tools.register_dtype`.
        neutral: C++ text or a number, for the value that leaves any other as it is.
        reduce_expr: Combines `a` and `b`. It must be associative, and need not commute.
        map_expr: The value for the signed index `i`. The default is `in[i]`.
        arguments: The parameters, as for `ElementwiseKernel`. The default is one array of `dtype_out`, called `in`.
        name: The kernel's name.
        keep, options: As for `SourceModule`.
        preamble: Code that comes before the kernel, such as includes, types and device functions.
        allocator: Allocates the results. The default is that of the first array.

    Raises:
        CompileError: The code does not compile.
    """

    def __init__(
        self,
        dtype_out: Any,
        neutral: Any,
        reduce_expr: str,
        map_expr: str | None = None,
        arguments: str | Iterable[Argument] | None = None,
        name: str = "reduce_kernel",
        keep: bool = False,
        options: Sequence[str] | None = None,
        preamble: str = "",
        allocator: Callable[[int], Any] | None = None,
    ) -> None:
        self.dtype_out: DType = np.dtype(dtype_out)
        self._name, self._allocator, self._settings = check_name(name), allocator, BuildSettings(keep, options)
        self._map = "in[i]" if map_expr is None else map_expr
        parameters = "const out_type *in" if arguments is None else parameter_list(arguments)
        n = "jitcache_n" if "n" in names_in(parameters) else "n"
        index = index_type([self._map, reduce_expr, str(neutral)], preamble, self._settings)
        added = f", out_type *jitcache_out, const void *jitcache_partials, {index} {n})"
        self._source = f"""{user_code("preamble", preamble)}
{_type_definition("out_type", self.dtype_out)}
extern "C" __global__ void __launch_bounds__({_BLOCK}) {name}({user_code("arguments", parameters, after=added)}
{{
    out_type jitcache_neutral = {_neutral_value(neutral)}
    auto jitcache_map = {_function("map_expr", self._map, f"{index} i", "out_type")};
    auto jitcache_op = {_function("reduce_expr", reduce_expr, "out_type a, out_type b", "out_type")};
    jitcache::reduce_tile<{_REDUCED_LANES}>(
        jitcache_out, (const out_type *)jitcache_partials, {n}, jitcache_neutral, jitcache_map, jitcache_op);
}}
"""
        self._built: dict[int, tuple[Function, SizeCheck]] = {}
        self._build()

    def _build(self, args: Sequence[Any] = ()) -> tuple[Function, SizeCheck]:
        device = current_device(args)
        if device not in self._built:
            function = build_module(self._source, self._settings, "tiles.cuh").get_function(self._name)
            count = len(function.kernel.params) - 3
            self._built[device] = function, SizeCheck(self._name, function.kernel, count, self._map)
        return self._built[device]

    def __call__(self, *args: Any, stream: Any = None, out: Any = None, allocator: Any = None) -> Any:
        """Reduce over the elements of the first array. With none, the result is the neutral value.

        Args:
            *args: A number for each scalar, and a contiguous device array of any library for each pointer.
            stream: As in a launch.
            out: A device array of one element, of `dtype_out`, for the result. The default is a new `GPUArray`.
            allocator: Allocates that new array.

        Returns:
            `out`, or the new array, which has no axes.

        Raises:
            ArgumentError: An argument does not fit its parameter, or the arrays' sizes do not match.
            UsageError: `out` has another dtype or size.
        """
        pool = default_pool(args)
        key = (pool.device, key_of(args))
        function, reals, count, first, foreign = self._plans.get(key) or self._plan(key, args)
        if out is None:
            handle = _stream_of(stream, foreign) if foreign or stream is not None else 0
            allocator = allocator or self._allocator or getattr(args[first], "allocator", None)
            out = new_result(self._layout, allocator, pool, handle or None)
            if stream is not None:
                out._write_on(stream)
        elif (given := as_array(out, is_written=True)).dtype != self.dtype_out or given.size != 1:
            raise UsageError(f"out must hold one {self.dtype_out}, but it holds {given.size} of {given.dtype}")
        else:
            handle = _one_stream(stream, foreign, out)
        if reals:
            args = made_complex(args, reals)
        if count <= _REDUCED_TILE:
            function(*args, out, 0, count, block=_BLOCK, grid=1, stream=handle)
            return out
        counts, offsets = _levels(count, _REDUCED_TILE, 0, self._layout.itemsize)
        with Scratch(offsets[-1], handle) as start:
            source = 0
            for tiles, offset in zip(counts, offsets, strict=False):
                function(*args, start + offset, source, count, block=_BLOCK, grid=tiles, stream=handle)
                source, count = start + offset, tiles
            function(*args, out, source, count, block=_BLOCK, grid=1, stream=handle)
        return out

    @cached_property
    def _plans(self) -> dict[tuple[Any, ...], tuple[Any, ...]]:
        """The answers of `_plan` that can be remembered."""
        return {}

    @cached_property
    def _layout(self) -> Layout:
        return new_layout((), self.dtype_out)

    def _plan(self, key: tuple[Any, ...], args: Sequence[Any]) -> tuple[Any, ...]:
        """Check a call's sizes.

        Returns its function, its `real_scalars`, its count, the position of its first array, and any arrays that may
        choose its stream.
        """
        function, sizes = self._build(args)
        count = sizes.size_of(args)
        plan = function, real_scalars(function, args), count, sizes.first
        if sizes.check(args, range(count), is_whole=True):
            return remember(self._plans, key, (*plan, ()))
        return *plan, sizes.arrays_in(args)


class _ScanKernel:
    _IS_EXCLUSIVE: ClassVar[bool]

    def __init__(
        self,
        dtype: Any,
        scan_expr: str,
        neutral: Any = None,
        name_prefix: str = "scan",
        options: Sequence[str] | None = None,
        preamble: str = "",
        devices: object = None,
    ) -> None:
        if self._IS_EXCLUSIVE and neutral is None:
            raise UsageError("an exclusive scan starts with the neutral value, so pass one, such as neutral='0'")
        self.dtype: DType = np.dtype(dtype)
        self.neutral = neutral
        self._name, self._settings = check_name(name_prefix), BuildSettings(options=options)
        self._lanes = 1 if _VECTOR_BYTES % self.dtype.itemsize else _VECTOR_BYTES // self.dtype.itemsize
        first = _neutral_value(neutral) if self._IS_EXCLUSIVE else "*in;"
        self._source = f"""{user_code("preamble", preamble)}
{_type_definition("scan_type", self.dtype)}
struct jitcache_op {{
    __device__ scan_type operator()(scan_type a, scan_type b) const
    {{
        {user_code("scan_expr", scan_expr, "return static_cast<scan_type>((", "));")}
    }}
}};
extern "C" __global__ void __launch_bounds__({_BLOCK}) {name_prefix}_totals(const scan_type *in, void *totals, size_t n)
{{
    jitcache::total_tile<{self._lanes}>(in, (scan_type *)totals, n, jitcache_op());
}}
extern "C" __global__ void __launch_bounds__({_BLOCK})
{name_prefix}_tiles(const scan_type *in, scan_type *out, const void *totals, size_t n, bool is_exclusive)
{{
    scan_type first = {first}
    jitcache::scan_tile<{self._lanes}>(in, out, (const scan_type *)totals, n, is_exclusive, first, jitcache_op());
}}
"""
        self._built: dict[int, tuple[Function, Function]] = {}
        self._build()

    def _build(self, args: Sequence[Any] = ()) -> tuple[Function, Function]:
        device = current_device(args)
        if device not in self._built:
            find = build_module(self._source, self._settings, "tiles.cuh").get_function
            self._built[device] = find(f"{self._name}_totals"), find(f"{self._name}_tiles")
        return self._built[device]

    def __call__(self, input_ary: Any, output_ary: Any = None, allocator: Any = None, stream: Any = None) -> Any:
        """Scan an array of one axis, and return the result.

        Args:
            input_ary: A contiguous device array of any library, of the kernel's dtype.
            output_ary: An array like it for the result, or "new" for a new `GPUArray`. The default is `input_ary`.
            allocator: Allocates that new array.
            stream: As in a launch.

        Raises:
            ArgumentError: An array has another dtype, or is not contiguous.
            UsageError: The shapes do not fit, or the two arrays overlap in part.
        """
        total_tiles, scan_tiles = self._build([input_ary])
        source = as_array(input_ary, describe_only=True)
        if isinstance(output_ary, str) and output_ary == "new":
            allocator = allocator or source.allocator
            output_ary = new_array(source.shape, self.dtype, allocator, stream=_stream_of(stream, [input_ary]))
        output_ary = input_ary if output_ary is None else output_ary
        target = as_array(output_ary, describe_only=True)
        mine, theirs = source._layout, target._layout
        if mine.ndim != 1 or mine.shape != theirs.shape:
            raise UsageError(f"a scan needs one axis of one length, but it got {source.shape} and {target.shape}")
        if not mine.dtype == theirs.dtype == self.dtype:
            raise ArgumentError(f"this scan is for {self.dtype}, but it got {source.dtype} and {target.dtype}")
        if source._overlaps(target, allow_same=True):
            raise UsageError("the input and the output of a scan overlap in part. Scan a copy of the input")
        tile, n = _BLOCK * _ROWS * self._lanes, mine.size
        handle = _one_stream(stream, (input_ary,), output_ary)
        if n <= tile:
            scan_tiles(input_ary, output_ary, 0, n, self._IS_EXCLUSIVE, block=_BLOCK, grid=min(n, 1), stream=handle)
            return output_ary
        counts, offsets = _levels(n, tile, 1, mine.itemsize)
        with Scratch(offsets[-1], handle) as start:
            totals = [start + offset for offset in offsets[:-1]]
            levels = list(zip([input_ary, *totals], [output_ary, *totals], [*totals, 0], [n, *counts], strict=True))
            for (array, _, above, n), tiles in zip(levels, counts, strict=False):
                total_tiles(array, above, n, block=_BLOCK, grid=tiles, stream=handle)
            for array, result, above, n in reversed(levels):
                is_exclusive = self._IS_EXCLUSIVE and result is output_ary
                scan_tiles(array, result, above, n, is_exclusive, block=_BLOCK, grid=-(-n // tile), stream=handle)
        return output_ary


class InclusiveScanKernel(_ScanKernel):
    """A prefix sum with any associative operator. Each result includes the element at its own index.

    Args:
        dtype: The elements' dtype. A struct needs `tools.register_dtype` and a default constructor.
        scan_expr: Combines `a` with `b`, which comes after it.
        neutral: C++ text or a number, for the value that leaves any other as it is. Only an exclusive scan uses it.
        name_prefix: How the kernels' names begin.
        options: As for `SourceModule`.
        preamble: Code that comes before the kernels, such as includes, types and device functions.
        devices: It is ignored.

    Raises:
        CompileError: The code does not compile.
    """

    _IS_EXCLUSIVE = False


class ExclusiveScanKernel(_ScanKernel):
    """A prefix sum whose results cover only the elements before their index, so that the first is `neutral`.

    The parameters are those of `InclusiveScanKernel`, and `neutral` is required.
    """

    _IS_EXCLUSIVE = True
