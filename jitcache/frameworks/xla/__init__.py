"""Launches in the programs that JAX compiles with XLA."""
