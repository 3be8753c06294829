#include <cuda/atomic>

__device__ unsigned counter;
__constant__ float weights[3] = {1, 2, 3};

__global__ void builtin(int *i, unsigned *u, unsigned long long *l, float *f, double *d, unsigned short *s) {
    i[1] = atomicAdd(i, 1) + atomicSub(i, 2u) + atomicExch(i, 'a') + atomicMin(i, 3.5f) + atomicCAS(i, 1, 2L);
    u[1] = atomicInc(&counter, 9) + atomicDec(u, 9) + atomicAnd(u, 1) + atomicOr_block(u, 2) + atomicXor_system(u, 3);
    l[1] = atomicMax(l, 4) + atomicAdd(l, 1.0) + atomicCAS(s, (unsigned short)1, (unsigned short)2);
    f[1] = atomicAdd(f, weights[*i]) + atomicExch(f, 1) + atomicAdd_system(d, 1.0f);
}

__global__ void library(int *x, cuda::atomic<float, cuda::thread_scope_device> *total) {
    cuda::atomic_ref<int, cuda::thread_scope_block> counter(*x);
    int expected = 3;
    counter.compare_exchange_strong(expected, counter.fetch_add(1, cuda::memory_order_relaxed));
    total->fetch_add(expected);
    cuda::atomic_thread_fence(cuda::memory_order_release);
}
