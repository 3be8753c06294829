"""Gathering and scattering by arrays of indices. An index counts elements in the order in which they lie in memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitcache.arrays.base import DeviceArray, DType, as_array, device_here, new_array
from jitcache.arrays.dtypes import dtype_to_ctype
from jitcache.arrays.kernels.elementwise import ElementwiseKernel
from jitcache.arrays.kernels.operation import contiguous, copy_of
from jitcache.arrays.reductions import checked_indices
from jitcache.errors import ArgumentError, UsageError
from jitcache.runtime.interop.layout import order_of


@functools.lru_cache(maxsize=256)
def _kernel(width: int, to_dtype: DType | None, from_dtype: DType | None) -> ElementwiseKernel:
    """Moves elements as rows of `words` unsigned integers. A side with no dtype has no indices, and goes in order."""
    word = dtype_to_ctype(np.dtype(f"u{width}"))
    parameters = [f"{word} *out, long out_size, const {word} *in, long in_size, long offset, int words"]
    places = []
    for name, dtype, offset in (("out", to_dtype, "0"), ("in", from_dtype, "offset")):
        if dtype is not None:
            parameters.append(f"const {dtype_to_ctype(dtype)} *{name}_indices")
        places.append(f"long {name}_at = {'i' if dtype is None else f'{name}_indices[i]'} + {offset};")
        places.append(f"{name}_at += {name}_at < 0 ? {name}_size : 0;")
    operation = " ".join(places) + " for (int k = 0; k < words; k++) out[out_at * words + k] = in[in_at * words + k]"
    return ElementwiseKernel(", ".join(parameters), operation, "gpuarray_move")


def _move(
    arrays: Sequence[Any], outs: Sequence[Any] | None, shape: Any, to: Any, of: Any, offsets: Any, stream: Any
) -> list[Any]:
    """For each array, do `out[to[i]] = array[of[i] + offset]`, where indices that are None stand for `i`."""
    sources = [contiguous(as_array(array), stream) for array in arrays]
    offsets = [0] * len(sources) if offsets is None else [int(offset) for offset in offsets]
    if len(offsets) != len(sources) or (outs is not None and len(outs) != len(sources)):
        raise UsageError("out and src_offsets must each have one item for each array")
    if not sources:
        return []
    device_here(sources)
    lists = [as_array(each) for each in (to, of) if each is not None]
    count, order = lists[0].size, order_of(lists[0])
    if outs is None:
        if shape is None and to is not None:
            raise UsageError("pass dest_shape, or the arrays to write to as out")
        shape, new_order = (lists[0].shape, order) if to is None else (shape, "C")
        outs = [new_array(shape, source.dtype, source.allocator, new_order) for source in sources]
    targets = [as_array(out, is_written=True) for out in outs]
    for source, target in zip(sources, targets, strict=True):
        if source.dtype != target.dtype or not target.flags.forc:
            raise ArgumentError(f"out must be a contiguous array of {source.dtype}")
        sizes = {count, lists[-1].size, *([target.size] if to is None else []), *([source.size] if of is None else [])}
        if len(sizes) > 1:
            raise UsageError(f"the sizes {' and '.join(f'{size:,}' for size in sorted(sizes))} do not match")
    if to is None and targets[0].shape == lists[0].shape:
        of = contiguous(lists[0], stream, order_of(targets[0]))
    indices = [checked_indices(to, min(target.size for target in targets), stream)] if to is not None else []
    if of is not None:
        reach = range(min(offsets), max(offsets) + 1)
        indices.append(checked_indices(of, min(source.size for source in sources), stream, reach))
    dtypes = (None if to is None else indices[0].dtype, None if of is None else indices[-1].dtype)
    for source, target, offset in zip(sources, targets, offsets, strict=True):
        source, *reads = (_apart_from(target, array, stream) for array in (source, *indices))
        width = next(w for w in (8, 4, 2, 1) if not (source.itemsize | source._address | target._address) % w)
        if stream is not None:
            target._write_on(stream)
        out, words = (
            array._view_at(array._address, (array.nbytes // width,), f"u{width}", None) for array in (target, source)
        )
        args = (out, target.size, words, source.size, offset, source.itemsize // width, *reads)
        _kernel(width, *dtypes)(*args, range=range(count), stream=stream)
    return list(outs)


def _apart_from(target: DeviceArray, array: DeviceArray, stream: Any) -> Any:
    """The array, or a copy of it if writing to `target` could change it."""
    is_shared = array.size and target.size and (array._address == target._address or array._overlaps_elsewhere(target))
    return copy_of(array, stream) if is_shared else array


def take(a: Any, indices: Any, out: Any = None, stream: Any = None) -> Any:
    """Return the elements of `a` at `indices`, an array of integers, of which negative ones count from the end.

    The work goes to `stream`, and the result to `out` if that is given. This waits for a check of the indices, and
    raises `IndexError` if one is outside the array.
    """
    return _move([a], None if out is None else [out], None, None, indices, None, stream)[0]


def multi_take(arrays: Sequence[Any], indices: Any, out: Sequence[Any] | None = None, stream: Any = None) -> list[Any]:
    """Return `take(a, indices, stream=stream)` for each of `arrays`. `out` is a list of arrays for the results."""
    return _move(arrays, out, None, None, indices, None, stream)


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
    return _move(arrays, out, dest_shape, dest_indices, None, None, stream)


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
    return _move(arrays, out, dest_shape, dest_indices, src_indices, src_offsets, stream)
