"""One tiled matrix product for float16, bfloat16 and float32 tensors, in whatever layout they have.

The kernel's signature is all the glue. The tensors' dtype chooses the instance, and each mdspan gets its tensor's shape
and strides, so transposed and sliced tensors need no copy.
"""

import torch

from jitcache import SourceModule

SOURCE = """
#include <cuda/std/mdspan>

template <class T>
using Matrix = cuda::std::mdspan<T, cuda::std::dextents<int, 2>, cuda::std::layout_stride>;

// An element as a float, or 0 outside the matrix, so that the tiles at the edges need no special code.
template <class T>
__device__ float element(Matrix<const T> matrix, int row, int column) {
    return row < matrix.extent(0) && column < matrix.extent(1) ? float(matrix(row, column)) : 0.0f;
}

// A block of TILE x TILE threads computes one tile of c, and passes the tiles of a and b through shared memory.
template <int TILE, class T>
__global__ void matmul(Matrix<const T> a, Matrix<const T> b, Matrix<T> c) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    const int x = threadIdx.x, y = threadIdx.y;
    const int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;

    float sum = 0;
    for (int start = 0; start < a.extent(1); start += TILE) {
        a_tile[y][x] = element(a, row, start + x);
        b_tile[y][x] = element(b, start + y, column);
        __syncthreads();
        for (int k = 0; k < TILE; k++) sum += a_tile[y][k] * b_tile[k][x];
        __syncthreads();
    }
    if (row < c.extent(0) && column < c.extent(1)) c(row, column) = T(sum);
}"""
TILE = 16

kernel = SourceModule(SOURCE).get_function("matmul")[TILE]


def matmul(a, b):
    """Return `a @ b`. A launch checks each tensor by itself, so how their shapes relate is checked here."""
    if a.shape[-1] != b.shape[0]:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    c = a.new_empty(a.shape[0], b.shape[-1])
    kernel(a, b, c, block=(TILE, TILE), threads=(c.shape[1], c.shape[0]))
    return c


if __name__ == "__main__":
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        a = torch.randn(70, 100, device="cuda", dtype=dtype).t()
        b = torch.randn(70, 90, device="cuda", dtype=dtype)[:, ::2]
        torch.testing.assert_close(matmul(a, b), (a.double() @ b.double()).to(dtype), atol=1e-4, rtol=1.6e-2)
        print(f"{kernel.instance_for(a, b, a).kernel.name} matches torch.")
