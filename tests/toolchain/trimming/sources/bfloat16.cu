#include <cuda_bf16.h>

__global__ void mixed(nv_bfloat16 *b, nv_bfloat162 *p, float *f, double *d) {
    b[0] = b[1] * b[2] - hlog(b[3]) + nv_bfloat16(*d) + __int2bfloat16_rz(3);
    p[0] = __hfma2_relu(p[1], p[2] / p[3], __bfloat162bfloat162(b[4]));
    *f = fmaxf(b[5], 1) + __low2float(p[4]) + (b[6] >= b[7]) + float(atomicAdd(b, b[8]));
}
