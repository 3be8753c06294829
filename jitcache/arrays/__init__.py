"""`GPUArray`, which is PyCUDA's array type, with its functions, its generated kernels and its random numbers."""
