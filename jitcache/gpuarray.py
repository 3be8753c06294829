"""PyCUDA's `gpuarray`, as storage. For arithmetic, `cupy.asarray(a)` shares an array's memory."""

from jitcache.arrays.creation import empty_like, ones, ones_like, to_gpu, to_gpu_async, zeros, zeros_like
from jitcache.arrays.dtypes import vec
from jitcache.arrays.gpuarray import GPUArray
from jitcache.core.unsupported import USE_CUPY, left_out

__all__ = [
    "GPUArray",
    "empty",
    "empty_like",
    "ones",
    "ones_like",
    "reshape",
    "to_gpu",
    "to_gpu_async",
    "transpose",
    "vec",
    "zeros",
    "zeros_like",
]

empty = GPUArray
reshape = GPUArray.reshape
transpose = GPUArray.transpose


__getattr__ = left_out(
    __name__,
    {
        "all any arange concatenate dot if_positive logical_and logical_not logical_or max maximum min minimum "
        "multi_put multi_take multi_take_put stack subset_dot subset_max subset_min subset_sum sum take where": (
            f"A GPUArray only stores data. To compute, {USE_CUPY}"
        )
    },
)
