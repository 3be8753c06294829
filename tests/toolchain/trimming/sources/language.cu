// The compiler looks up much of what this needs without being given its name.
struct Shape {
    __device__ virtual int corners() const = 0;
    __device__ virtual ~Shape() {}
};
struct Square : Shape {
    __device__ int corners() const override { return 4; }
};
struct alignas(64) Wide {
    char bytes[256];
};
struct Range {
    int *first;
    __device__ friend int *begin(Range range) { return range.first; }
    __device__ friend int *end(Range range) { return range.first + 3; }
};
template <class T> __device__ auto has_norm(T x, int) -> decltype(norm3df(x, x, x), 1) { return 1; }
template <class T> __device__ int has_norm(T, long) { return 2; }
template <class T, int = sizeof(T)> __device__ int is_complete(int) { return 1; }
template <class T> __device__ int is_complete(long) { return 2; }

__global__ void implicit(int *x, Wide *wide, Shape **shapes, float *f) {
    shapes[0] = new Square;
    x[0] = shapes[1]->corners();
    delete shapes[2];
    delete[] new int[*x];
    new (x + 1) int(3);
    wide[0] = wide[1];
    wide[2] = {};
    for (int value : Range{x}) *x += value;
    for (int value : {1, 2, 3}) *x *= value;
    x[2] = has_norm(1.0f, 0) * 10 + has_norm(Range(), 0) + is_complete<struct cudaDeviceProp>(0) * 100;
    *f = __builtin_sqrtf(*f) + __builtin_fabs(f[1]) + __builtin_powf(f[2], 3) + __builtin_popcount(*x);
    __builtin_memcpy(x, f, *x);
}

__global__ void images(cudaTextureObject_t texture, cudaSurfaceObject_t surface, float4 *x) {
    *x = tex2D<float4>(texture, x->x, threadIdx.y);
    surf1Dwrite(make_uchar2(1, warpSize), surface, gridDim.x, cudaBoundaryModeClamp);
    printf("%f %lld\n", x->y, clock64());
}

__global__ void unrolled(int *x) {
#pragma unroll cudaMemcpyDefault  // A name that only a pragma mentions.
    for (int i = 0; i < *x; i++) x[i + 1] ^= i;
}
