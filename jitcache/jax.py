"""Kernels inside `jax.jit`: `jitcache.jax.call(kernel, *args, **launch)`."""

from jitcache.frameworks.xla.call import call

__all__ = ["call"]
