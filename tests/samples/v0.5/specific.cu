extern "C" __global__ void k(int *x) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    *x = 1;
#else
    *x = 2;
#endif
}
