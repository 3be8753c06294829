"""`GPUArray`, which is PyCUDA's array type, with the functions that create one and the dtypes of C++ types."""
