#include <cuda/std/span>

#include "grid.cuh"

template <class T> __global__ void axpy(T a, cuda::std::span<const T> x, cuda::std::span<T> y) {
    size_t i = thread_index();
    if (i < x.size() && i < y.size()) y[i] += a * x[i];
}
