"""What the compiler decides reaches the device: an arch's own code, template defaults and layouts."""

import numpy as np
import pytest

from jitcache import ArgumentError, SourceModule, driver, gpuarray

pytestmark = pytest.mark.gpu
BACKENDS = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

#: As in CUTLASS, the instructions that only sm_90a has are under that arch's macro, and the other branch traps.
WGMMA = """#include <cuda_fp16.h>
__global__ void product(float *out) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && __CUDA_ARCH_SPECIFIC__ == 900
    __shared__ alignas(128) __half tile[2048];
    for (int i = threadIdx.x; i < 2048; i += blockDim.x) tile[i] = %d;
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    unsigned long long matrix = __cvta_generic_to_shared(tile) >> 4 | 8ull << 16 | 16ull << 32;
    float a = 0, b = 0, c = 0, d = 0;
    asm volatile("wgmma.fence.sync.aligned;\\n"
                 "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%%0, %%1, %%2, %%3}, %%4, %%4, 1, 1, 1, 0, 0;\\n"
                 "wgmma.commit_group.sync.aligned;\\n"
                 "wgmma.wait_group.sync.aligned 0;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(matrix) : "memory");
    out[threadIdx.x] = a + b + c + d;
#else
    __trap();
#endif
}"""


@BACKENDS
def test_a_kernel_for_sm_90a_multiplies_matrices(backend):
    out = gpuarray.zeros(128, "f")
    if driver.Context.get_device().compute_capability() != (9, 0):
        pytest.skip("sm_90a runs only on Hopper")
    for value in (2, 3):
        SourceModule(WGMMA % value, arch="sm_90a", backend=backend).get_function("product")(out, block=128)
        assert (out.get() == 4 * 16 * value**2).all()


@BACKENDS
def test_defaults_layouts_and_64_bit_atomics(backend):
    source = """#include <cuda/std/span>
    #pragma pack(1)
    struct Packed { char c; alignas(8) int n; char z; };
    #pragma pack()
    enum Mask { NONE = -1, ALL = 0xffffffff };
    struct Job { char c; Mask mask; };
    struct alignas(16) Wide { float x[4]; };
    template <int A = 1 << 4, int B = A * 2, char OP = '+', class T>
    __global__ void k(T *out, cuda::std::span<Packed> items, Job job, Wide *wide) {
        atomicMax(out, T(B));
        out[1] = OP, out[2] = items.size() + items[0].n, out[3] = job.mask == NONE, wide[0] = wide[1];
    }"""
    kernel, out, wide = (
        SourceModule(source, backend=backend).get_function("k"),
        gpuarray.zeros(4, "i8"),
        gpuarray.zeros(12, "f"),
    )
    kernel(out, gpuarray.zeros(48, np.uint8), {"c": 0, "mask": -1}, wide, block=1)
    with pytest.raises(ArgumentError, match="multiple of 16"):
        kernel(out, gpuarray.zeros(48, np.uint8), (0, -1), wide[1:], block=1)
    assert out.get().tolist() == [32, ord("+"), 3, 1]
