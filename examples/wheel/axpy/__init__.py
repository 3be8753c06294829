"""`y += a * x` on the GPU, from kernels that were compiled when the wheel was built."""

import functools
import math
from pathlib import Path

import jitcache

_HERE = Path(__file__).parent
if (_HERE / "kernels.zip").exists():
    jitcache.add_bundle(_HERE / "kernels.zip")


@functools.cache
def _kernel():
    return jitcache.SourceModule(_HERE / "axpy.cu").get_function("axpy")


def axpy(a, x, y):
    """Add `a * x` to `y`. They are device arrays of float32 or float64, of any library."""
    _kernel()(a, x, y, threads=math.prod(y.shape))
