#include <mma.h>

using namespace nvcuda::wmma;

template <class In, class Out> __global__ void multiply(const In *a, const In *b, Out *c) {
    fragment<matrix_a, 16, 16, 16, In, row_major> left;
    fragment<matrix_b, 16, 16, 16, In, col_major> right;
    fragment<accumulator, 16, 16, 16, Out> sum;
    fill_fragment(sum, 0);
    load_matrix_sync(left, a, 16);
    load_matrix_sync(right, b, 16);
    mma_sync(sum, left, right, sum);
    store_matrix_sync(c, sum, 16, mem_row_major);
}

template __global__ void multiply(const half *, const half *, float *);
template __global__ void multiply(const __nv_bfloat16 *, const __nv_bfloat16 *, float *);
template __global__ void multiply(const signed char *, const signed char *, int *);
