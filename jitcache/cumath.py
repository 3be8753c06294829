"""PyCUDA's `cumath` is not provided. Its names can be imported, and say what to use when they are called."""

from jitcache.core.unsupported import USE_CUPY, left_out

__all__: list[str] = []

__getattr__ = left_out(
    __name__,
    {
        "acos asin atan ceil cos cosh exp fabs floor fmod frexp ldexp log log10 modf sin sinh sqrt tan tanh": (
            f"For cupy.sin, cupy.exp and the rest, {USE_CUPY}"
        )
    },
)
