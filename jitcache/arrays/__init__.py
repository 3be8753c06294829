"""`GPUArray`, the array type of PyCUDA."""
