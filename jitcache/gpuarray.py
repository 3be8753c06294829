"""PyCUDA's `gpuarray`: an array on the device, with arithmetic and reductions."""

from jitcache.arrays.creation import (
    arange,
    concatenate,
    empty_like,
    ones,
    ones_like,
    stack,
    to_gpu,
    to_gpu_async,
    zeros,
    zeros_like,
)
from jitcache.arrays.dtypes import vec
from jitcache.arrays.functions import if_positive, logical_and, logical_not, logical_or, maximum, minimum, where
from jitcache.arrays.gpuarray import GPUArray
from jitcache.arrays.indexing import multi_put, multi_take, multi_take_put, take
from jitcache.arrays.reductions import all as all
from jitcache.arrays.reductions import any as any
from jitcache.arrays.reductions import dot, subset_dot, subset_max, subset_min, subset_sum
from jitcache.arrays.reductions import max as max
from jitcache.arrays.reductions import min as min
from jitcache.arrays.reductions import sum as sum
from jitcache.runtime.device_data import splay

# `all`, `any`, `max`, `min` and `sum` are public too. They are left out so that `import *` does not hide the builtins.
__all__ = [
    "GPUArray",
    "arange",
    "concatenate",
    "dot",
    "empty",
    "empty_like",
    "if_positive",
    "logical_and",
    "logical_not",
    "logical_or",
    "maximum",
    "minimum",
    "multi_put",
    "multi_take",
    "multi_take_put",
    "ones",
    "ones_like",
    "reshape",
    "splay",
    "stack",
    "subset_dot",
    "subset_max",
    "subset_min",
    "subset_sum",
    "take",
    "to_gpu",
    "to_gpu_async",
    "transpose",
    "vec",
    "where",
    "zeros",
    "zeros_like",
]

empty = GPUArray
reshape = GPUArray.reshape
transpose = GPUArray.transpose
