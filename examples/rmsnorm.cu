// RMSNorm and its backward, for float, half and bfloat16. A block of whole warps takes each row.
#include <cuda/std/mdspan>
#include <cuda/std/span>

template <class T> using Matrix = cuda::std::mdspan<T, cuda::std::dextents<int, 2>>;
template <class T> using Vector = cuda::std::span<T>;

// Every thread of the block gets the sum of all their values.
__device__ inline float block_sum(float value) {
    __shared__ float sums[32];
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) total += sums[warp];
    return total;
}

// y = x * scale * weight, where a row's scale is 1 / sqrt(mean(x * x) + eps).
template <class T>
__global__ void rmsnorm(Matrix<const T> x, Vector<const T> weight, Matrix<T> y, Vector<float> scale, float eps) {
    int row = blockIdx.x, width = x.extent(1);
    float squares = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) squares += float(x(row, i)) * float(x(row, i));
    float s = rsqrtf(block_sum(squares) / width + eps);
    for (int i = threadIdx.x; i < width; i += blockDim.x) y(row, i) = T(float(x(row, i)) * s * float(weight[i]));
    if (threadIdx.x == 0) scale[row] = s;
}

// Writes the gradient of x to dx, and adds that of the weight to dweight.
template <class T>
__global__ void rmsnorm_backward(Matrix<const T> dy, Matrix<const T> x, Vector<const T> weight,
                                 Vector<const float> scale, Matrix<T> dx, Vector<float> dweight) {
    int row = blockIdx.x, width = x.extent(1);
    float s = scale[row], dot = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) dot += float(dy(row, i)) * float(weight[i]) * float(x(row, i));
    float mean = block_sum(dot) * s / width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float normal = float(x(row, i)) * s;
        dx(row, i) = T(s * (float(dy(row, i)) * float(weight[i]) - normal * mean));
        atomicAdd(&dweight[i], float(dy(row, i)) * normal);
    }
}
