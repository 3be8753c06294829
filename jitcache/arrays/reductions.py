"""The built-in reductions. Each returns a `GPUArray` with no axes."""

from __future__ import annotations

import builtins
import functools
from typing import Any

import numpy as np

from jitcache.arrays.base import DType, as_array, key_of, remember
from jitcache.arrays.dtypes import dtype_to_ctype
from jitcache.arrays.formulas import BOOL, INT64, common_dtype, require_real
from jitcache.arrays.kernels.indices import PLACE_OF, Report, as_indices, out_of_range
from jitcache.arrays.kernels.operation import computed_as, contiguous, converted
from jitcache.arrays.kernels.tiles import ReductionKernel
from jitcache.core.attributes import old_names
from jitcache.errors import UsageError
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.memory.default_pool import default_pool

# The dtype of a sum, by the kind of its elements. As in NumPy, only sums widen, and `dot` does not.
_WIDENED = {"b": INT64, "i": INT64, "u": np.dtype(np.uint64)}

# By a reduction's name, dtype and layouts: its kernel, its result's dtype, and the order to copy its arrays to, if any.
_plans: dict[tuple[Any, ...], tuple[ReductionKernel, DType, str | None]] = {}


def _combination(name: str, dtype: DType) -> tuple[str, str]:
    """The neutral value and the operator of a reduction, in C++."""
    if name in ("any", "all") or dtype == BOOL:
        return ("true", "a && b") if name in ("all", "min") else ("false", "a || b")
    if name in ("sum", "dot"):
        return "0", "a + b"
    if require_real(name, dtype).kind == "f":  # These functions take NaN for a missing value.
        return "__int_as_float(0x7fc00000)", f"f{name}(a, b)"
    limit = np.iinfo(dtype).max if name == "min" else np.iinfo(dtype).min
    return f"out_type({limit % (1 << 64)}ull)", "b < a ? b : a" if name == "min" else "a < b ? b : a"


@functools.lru_cache(maxsize=256)
def _kernel(name: str, dtype: DType, inputs: tuple[DType, ...], index: DType | None) -> ReductionKernel:
    """The reduction of one array, or of the products of two. With an `index` dtype, it reads only chosen elements."""
    used = computed_as(common_dtype(dtype, *inputs)) if len(inputs) > 1 else dtype
    parameters = [f"const {dtype_to_ctype(each)} *{variable}" for variable, each in zip("xy", inputs, strict=False)]
    at = "i"
    if index is not None:
        parameters = [f"const {dtype_to_ctype(index)} *subset", *parameters, "long size, long *report"]
        at = "place_of(subset[i], 0, size, report, 0)"
    factors = [converted(f"{variable}[{at}]", each, used) for variable, each in zip("xy", inputs, strict=False)]
    value = converted(" * ".join(factors), used, dtype)
    arguments, preamble = ", ".join(parameters), "" if index is None else PLACE_OF
    return ReductionKernel(dtype, *_combination(name, dtype), value, arguments, f"gpuarray_{name}", preamble=preamble)


def _plan(name: str, arrays: list[Any], dtype: Any, index: DType | None) -> tuple[ReductionKernel, DType, str | None]:
    first = arrays[0]._layout
    if dtype is None and name == "sum":
        dtype = _WIDENED.get(first.dtype.kind)
    dtype = common_dtype(*(array.dtype for array in arrays)) if dtype is None else dtype
    common_dtype(dtype, *(array.dtype for array in arrays))
    if builtins.any(array.size != first.size for array in arrays):
        raise UsageError(f"{name}: the sizes {' and '.join(f'{array.size:,}' for array in arrays)} do not match")
    # Elements pair up by index if the shapes are equal, and otherwise in C order.
    order = first.order if builtins.all(array.shape == first.shape for array in arrays) else "C"
    fits = builtins.all(array.flags.f_contiguous if order == "F" else array.flags.c_contiguous for array in arrays)
    kernel = _kernel(name, computed_as(dtype), tuple(array.dtype for array in arrays), index)
    return kernel, dtype, None if fits else order


def _reduce(name: str, values: list[Any], dtype: Any, stream: Any, allocator: Any, subset: Any = None) -> Any:
    arrays = list(map(as_array, values))
    first, index = arrays[0], None
    if subset is not None:
        pool, subset = default_pool(arrays), as_indices(subset, stream)
        index = subset.dtype
    if name in ("min", "max") and not (first if subset is None else subset)._layout.size:
        raise UsageError(f"an empty array has no {name}")
    dtype = None if dtype is None else np.dtype(dtype)
    key = (name, dtype, index, key_of(arrays))
    if (plan := _plans.get(key)) is None:
        default_pool(arrays)  # The kernel is built for the arrays' GPU.
        plan = remember(_plans, key, _plan(name, arrays, dtype, index))
    kernel, dtype, order = plan
    if order:
        arrays = [contiguous(array, stream, order) for array in arrays]
    if subset is None:
        result = kernel(*arrays, stream=stream, allocator=allocator)
    else:
        if subset.size and not first.size:
            raise out_of_range("every index", {0})
        allocator = allocator or first.allocator
        with Report(pool, handle_of(stream)) as report:
            result = kernel(subset, *arrays, first.size, report.address, stream=stream, allocator=allocator)
        if bad := report.index:
            raise out_of_range(f"the index {bad % (1 << 64) if subset.dtype.kind == 'u' else bad}", {first.size})
    return result if kernel.dtype_out == dtype else result.astype(dtype, stream)


def sum(a: Any, dtype: Any = None, stream: Any = None, allocator: Any = None) -> Any:
    """Return the sum of the elements of `a`.

    Args:
        a: A `GPUArray`, or an array of torch or CuPy.
        dtype: The dtype of the sum. As in NumPy, the default is int64 for bools and signed integers, uint64 for
            unsigned ones, and otherwise that of `a`.
        stream: The stream to work on, or None for the default stream.
        allocator: Allocates the result. The default is that of `a`.
    """
    return _reduce("sum", [a], dtype, stream, allocator)


def dot(a: Any, b: Any, dtype: Any = None, stream: Any = None, allocator: Any = None) -> Any:
    """Return the sum of the products of `a` and `b`, unconjugated. The other parameters are those of `sum`.

    As in NumPy, the default `dtype` is the common one of the two arrays, even for bools and small integers.
    """
    return _reduce("dot", [a, b], dtype, stream, allocator)


def min(a: Any, stream: Any = None) -> Any:
    """Return the least element of `a`, on `stream`. NaNs are skipped. Raises `UsageError` if it is empty."""
    return _reduce("min", [a], None, stream, None)


def max(a: Any, stream: Any = None) -> Any:
    """Return the greatest element of `a`, on `stream`. NaNs are skipped. Raises `UsageError` if it is empty."""
    return _reduce("max", [a], None, stream, None)


def any(a: Any, stream: Any = None, allocator: Any = None) -> Any:
    """Return whether any element is nonzero. The parameters are those of `sum`."""
    return _reduce("any", [a], BOOL, stream, allocator)


def all(a: Any, stream: Any = None, allocator: Any = None) -> Any:
    """Return whether all elements are nonzero. The parameters are those of `sum`."""
    return _reduce("all", [a], BOOL, stream, allocator)


def subset_sum(subset: Any, a: Any, dtype: Any = None, stream: Any = None, allocator: Any = None) -> Any:
    """Return `sum(take(a, subset), dtype, stream, allocator)`, with no array in between."""
    return _reduce("sum", [a], dtype, stream, allocator, subset)


def subset_dot(subset: Any, a: Any, b: Any, dtype: Any = None, stream: Any = None, allocator: Any = None) -> Any:
    """Return `dot(take(a, subset), take(b, subset), dtype, stream, allocator)`. The default dtype is that of `a`."""
    return _reduce("dot", [a, b], as_array(a).dtype if dtype is None else dtype, stream, allocator, subset)


def subset_min(subset: Any, a: Any, stream: Any = None) -> Any:
    """Return `min(take(a, subset), stream)`, with no array in between."""
    return _reduce("min", [a], None, stream, None, subset)


def subset_max(subset: Any, a: Any, stream: Any = None) -> Any:
    """Return `max(take(a, subset), stream)`, with no array in between."""
    return _reduce("max", [a], None, stream, None, subset)


__getattr__ = old_names(__name__, "OutOfRangeError")
