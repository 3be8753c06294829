"""Loads binaries and launches their kernels. It knows no compiler or cache, and importing it never starts CUDA."""
