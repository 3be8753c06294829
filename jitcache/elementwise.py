"""PyCUDA's `elementwise` is not provided. Its names can be imported, and say what to use when they are called."""

from jitcache.core.unsupported import USE_CUPY, left_out

__all__: list[str] = []

__getattr__ = left_out(
    __name__,
    {"ElementwiseKernel": (f"For cupy.ElementwiseKernel, {USE_CUPY}")},
)
