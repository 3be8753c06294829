"""PyCUDA's `tools`: helpers for contexts, and the C++ names of dtypes."""

from jitcache.arrays.dtypes import dtype_to_ctype, get_or_register_dtype, register_dtype
from jitcache.core.unsupported import left_out
from jitcache.runtime.context_tools import (
    clear_context_caches,
    context_dependent_memoize,
    make_default_context,
    mark_cuda_test,
)

__all__ = [
    "clear_context_caches",
    "context_dependent_memoize",
    "dtype_to_ctype",
    "get_or_register_dtype",
    "make_default_context",
    "mark_cuda_test",
    "register_dtype",
]

__getattr__ = left_out(
    __name__,
    {
        "DeviceData OccupancyRecord": "Use Function.suggest_block_size() or Function.max_active_blocks().",
        "DebugMemoryPool DeviceMemoryPool PageLockedMemoryPool": (
            "For pooled memory, pass allocator=cupy.cuda.alloc to gpuarray's functions, or use CuPy's arrays."
        ),
    },
)
