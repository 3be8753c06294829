"""Kernels inside `torch.compile` and `jax.jit`."""
