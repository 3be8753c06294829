"""Gathers and scatters by arrays of indices. An index counts in C order, or in Fortran order in such an array."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jitcache.arrays.base import MOST_BLOCKS, DeviceArray, DType, as_array, new_result
from jitcache.arrays.dtypes import dtype_to_ctype
from jitcache.arrays.kernels.elementwise import elementwise_source
from jitcache.arrays.kernels.indices import PLACE_OF, Report, as_indices, out_of_range
from jitcache.arrays.kernels.operation import contiguous, copy_of
from jitcache.arrays.kernels.source import build_built_in
from jitcache.arrays.views import packed
from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.interop.layout import new_layout
from jitcache.runtime.memory.default_pool import default_pool

if TYPE_CHECKING:
    from jitcache.modules.function import Function

_BLOCK = 256


@functools.lru_cache(maxsize=256)
def _kernel(width: int, to_dtype: DType | None, from_dtype: DType | None, device: int) -> Callable[..., None]:
    """What launches the kernel that copies elements in words of `width` bytes. With no words, it only checks indices.

    The dtypes are those of any indices.
    """
    word, parameters, places = dtype_to_ctype(np.dtype(f"u{width}")), [], []
    for name, dtype, offset in (("out", to_dtype, "0"), ("in", from_dtype, "offset")):
        parameters += [] if dtype is None else [f"const {dtype_to_ctype(dtype)} *{name}_indices"]
        place = "i" if dtype is None else f"place_of({name}_indices[i], {offset}, {name}_size, report, -1)"
        places.append(f"long {name}_at = {place};")
    parameters.append("void *out, long out_size, const void *in, long in_size, long offset, long *report, int words")
    operation = " ".join(places) + (
        " for (int k = 0; k < words && (out_at | in_at) >= 0; k++)"
        f" (({word} *)out)[out_at * words + k] = ((const {word} *)in)[in_at * words + k]"
    )
    source = elementwise_source("gpuarray_move", ", ".join(parameters), operation, preamble=PLACE_OF)
    kernel: Function = build_built_in(source, "pack.cuh").get_function("gpuarray_move")
    return kernel._queue()


def _move(
    arrays: Sequence[Any],
    outs: Sequence[Any] | None,
    stream: Any,
    dest_indices: Any = None,
    src_indices: Any = None,
    dest_shape: Any = None,
    offsets: Sequence[int] | None = None,
) -> list[Any]:
    """For each array, do `out[dest_indices[i]] = array[src_indices[i] + offset]`. Indices of None stand for `i`."""
    count = len(arrays)
    if (offsets is not None and len(offsets) != count) or (outs is not None and len(outs) != count):
        raise UsageError("out and src_offsets must each have one item for each array")
    if not count:
        return []
    if outs is None and dest_indices is not None and dest_shape is None:
        raise UsageError("pass dest_shape, or the arrays to write to as out")
    pool, handle, results = default_pool(arrays), handle_of(stream), []
    moves: list[tuple[Any, ...]] = []
    dest = None if dest_indices is None else as_indices(dest_indices, stream)
    src = None if src_indices is None else as_indices(src_indices, stream)
    for at, array in enumerate(arrays):
        source = contiguous(as_array(array), stream)
        dtype = source._layout.dtype
        if outs is None:
            layout = packed(src._layout, dtype) if dest is None and src is not None else new_layout(dest_shape, dtype)
            results.append(target := new_result(layout, source.allocator, pool, stream))
        else:
            results.append(outs[at])
            target = as_array(outs[at], is_written=True)
            if dtype != target.dtype or not target._layout.forc:
                raise ArgumentError("out must be contiguous, and have the dtype of the array that it is filled from")
        moves.append((target, source, 0 if offsets is None else int(offsets[at])))
    # New arrays are filled while the indices are checked. The user's must not change if an index is bad.
    with Report(pool, handle) as report:
        for target, source, offset in moves if outs is None or report.address else ():
            _move_one(dest, src, target, source, offset, pool.device, stream, report.address, outs is None)
    if bad := report.index:
        is_unsigned = all(indices.dtype.kind == "u" for indices in (dest, src) if indices is not None)
        sizes = {move[side].size for move in moves for side, indices in enumerate((dest, src)) if indices is not None}
        raise out_of_range(f"the index {bad % (1 << 64) if is_unsigned else bad}", sizes)
    if outs is not None:
        for target, source, offset in moves:
            to, of, source = (_apart_from(target, each, stream) for each in (dest, src, source))
            _move_one(to, of, target, source, offset, pool.device, stream)
    return results


def _move_one(
    dest: Any,
    src: Any,
    target: Any,
    source: Any,
    offset: int,
    device: int,
    stream: Any,
    report: int = 0,
    copies: bool = True,
) -> None:
    # On each side, `i` walks the indices, or else the array itself. The two must pair up element for element.
    written, read = (target if dest is None else dest)._layout, (source if src is None else src)._layout
    if written.size != read.size:
        raise UsageError(f"the sizes {written.size:,} and {read.size:,} do not match")
    if not written.size:
        return
    mine, theirs = target._layout, source._layout
    if not (mine.size and theirs.size):
        raise out_of_range("every index", {0})
    if written.order != read.order and written.shape == read.shape and copies:
        source, src = (
            (copy_of(source, stream, written.order), None)
            if src is None
            else (source, copy_of(src, stream, written.order))
        )
    width = math.gcd(8, theirs.itemsize, source._misalignment(), target._misalignment())
    indices = (src,) if dest is None else (dest,) if src is None else (dest, src)
    launch = _kernel(width, None if dest is None else dest.dtype, None if src is None else src.dtype, device)
    words, grid = theirs.itemsize // width if copies else 0, min(-(-written.size // _BLOCK), MOST_BLOCKS)
    target._write_on(stream)
    args = (*indices, target, mine.size, source, theirs.size, offset, report, words, written.size)
    launch(grid, _BLOCK, 0 if stream is None else stream, *args)


def _apart_from(target: DeviceArray, array: DeviceArray | None, stream: Any) -> Any:
    """The array, or a copy of it if writing to `target` could change it."""
    return copy_of(array, stream) if array is not None and array._overlaps(target) else array


def take(a: Any, indices: Any, out: Any = None, stream: Any = None) -> Any:
    """Return the elements of `a` at `indices`, an array of integers, of which negative ones count from the end.

    The work goes to `stream`, and the result to `out` if that is given. This waits for a check of the indices, and
    raises `IndexError` if one is outside the array.
    """
    return _move([a], None if out is None else [out], stream, src_indices=indices)[0]


def multi_take(arrays: Sequence[Any], indices: Any, out: Sequence[Any] | None = None, stream: Any = None) -> list[Any]:
    """Return `take(a, indices, stream=stream)` for each of `arrays`. `out` is a list of arrays for the results."""
    return _move(arrays, out, stream, src_indices=indices)


def multi_put(
    arrays: Sequence[Any],
    dest_indices: Any,
    dest_shape: Any = None,
    out: Sequence[Any] | None = None,
    stream: Any = None,
) -> list[Any]:
    """Write each of `arrays` to the places `dest_indices` of an array in `out`, on `stream`, and return those arrays.

    Without `out`, they are new arrays of `dest_shape`, whose other elements are uninitialised. See also `take`.
    """
    return _move(arrays, out, stream, dest_indices, dest_shape=dest_shape)


def multi_take_put(
    arrays: Sequence[Any],
    dest_indices: Any,
    src_indices: Any,
    dest_shape: Any = None,
    out: Sequence[Any] | None = None,
    stream: Any = None,
    src_offsets: Sequence[int] | None = None,
) -> list[Any]:
    """Like `multi_put`, with the same parameters, but write only the elements at `src_indices`.

    `src_offsets` has a number for each array, which is added to those indices.
    """
    return _move(arrays, out, stream, dest_indices, src_indices, dest_shape, src_offsets)
