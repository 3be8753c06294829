"""PyCUDA's `curandom` is not provided. Its names can be imported, and say what to use when they are called."""

from jitcache.core.unsupported import USE_CUPY, left_out

__all__: list[str] = []

__getattr__ = left_out(
    __name__,
    {
        "MRG32k3aRandomNumberGenerator ScrambledSobol32RandomNumberGenerator ScrambledSobol64RandomNumberGenerator "
        "Sobol32RandomNumberGenerator Sobol64RandomNumberGenerator XORWOWRandomNumberGenerator rand "
        "seed_getter_uniform seed_getter_unique": (f"For cupy.random, {USE_CUPY}")
    },
)
