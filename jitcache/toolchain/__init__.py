"""Turns CUDA C++ text into binaries. It knows nothing of the cache or the GPU."""
