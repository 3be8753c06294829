#include <curand_kernel.h>

// The header's unused tables come before these, and so decide their places.
__device__ unsigned long long seed = 7;
__constant__ double mean = 2.5;

template <class State> __device__ double draw() {
    State state;
    curand_init(seed, threadIdx.x, 0, &state);
    return curand_uniform(&state) + curand_normal_double(&state) + curand_poisson(&state, mean);
}

__global__ void sample(double *x) { *x = draw<curandState>() + draw<curandStatePhilox4_32_10_t>(); }
