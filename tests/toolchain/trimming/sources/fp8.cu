#include <cuda_fp8.h>

__global__ void convert(__nv_fp8_e4m3 *a, __nv_fp8x2_e5m2 *b, __nv_fp8x4_e4m3 *c, float4 *f, double *d) {
    a[0] = __nv_fp8_e4m3(*d + float(a[1]) + int(a[2]));
    b[0] = __nv_fp8x2_e5m2(__half2(b[1]));
    f[0] = float4(c[0]);
    c[1] = __nv_fp8x4_e4m3(f[1]);
    a[3].__x = __nv_cvt_float_to_fp8(f[2].x, __NV_NOSAT, __NV_E5M2);
}
