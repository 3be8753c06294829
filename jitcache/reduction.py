"""PyCUDA's `reduction`: kernels that combine the elements of their arrays into one value."""

from jitcache.arrays.kernels.tiles import ReductionKernel

__all__ = ["ReductionKernel"]
