#include <cuda/barrier>
#include <cuda/std/array>
#include <cuda/std/chrono>
#include <cuda/std/complex>
#include <cuda/std/limits>
#include <cuda/std/tuple>

__device__ int calls;

__global__ void containers(float *x, long *ticks) {
    using namespace cuda::std;
    array<float, 3> values = {x[0], x[1], numeric_limits<float>::epsilon()};
    for (float value : values) x[2] += value;
#if __CUDACC_VER_MAJOR__ > 12
    auto [first, second, third] = values;
#else
    float first = values[0], second = values[1], third = values[2];
#endif
    x[3] = (make_tuple(first, 1) < make_tuple(second, calls++)) + (make_pair(1, third) == make_pair(1, x[4]));
    x[4] = abs(exp(complex<float>(x[5], x[6])) * 2.0f + 1.0f);
    *ticks = (chrono::milliseconds(*ticks) + chrono::seconds(2) * 3).count();
}

__global__ void barrier(int *x) {
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> done;
    __shared__ int staged[64];
    if (threadIdx.x == 0) init(&done, blockDim.x);
    cuda::memcpy_async(staged, x, sizeof staged, done);
    done.arrive_and_wait();
    *x = staged[threadIdx.x];
}
