"""PyCUDA's `scan`: prefix sums with any associative operator."""

from jitcache.arrays.kernels.tiles import ExclusiveScanKernel, InclusiveScanKernel

__all__ = ["ExclusiveScanKernel", "InclusiveScanKernel"]
