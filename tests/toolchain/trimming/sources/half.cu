#include <cuda_fp16.h>

struct Scale {
    __device__ operator __half() const { return 2.0f; }
};

__global__ void scalars(__half *h, float *f, int *i) {
    h[0] = -h[1] * h[2] + hexp(h[3]) / __hfma(h[4], h[5], __float2half_rn(*f));
    h[1] += Scale() + Scale();  // Neither operand is a __half.
    *f = float(hsqrt(h[6])) + sqrtf(h[7]) + (h[0] < h[1]) + __hisnan(h[2]);
    *i = __half2int_rd(__shfl_xor_sync(~0u, __ldg(h), 1)) + int(atomicAdd(h, h[8]));
}

__global__ void pairs(half2 *h, float2 *f) {
    h[0] = h[1] * h[2] - h2sin(__hmax2(h[3], __lowhigh2highlow(h[4])));
    *f = __half22float2(atomicAdd(h, __float22half2_rn(*f)));
}
