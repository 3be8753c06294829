#include <thrust/complex.h>
#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/random.h>

__global__ void sequential(float *x, thrust::complex<double> *z) {
    thrust::default_random_engine engine(threadIdx.x);
    auto first = thrust::make_counting_iterator(0);
    thrust::for_each(thrust::seq, first, first + 4, [&](int i) { x[i] = thrust::normal_distribution<float>()(engine); });
    *z = sqrt(*z) * 2.0 + conj(z[1]);
}

struct Twice {
    __device__ void operator()(float &x) const { x *= 2; }
};

// Only this host function instantiates Thrust's kernel.
void on_the_host(float *x) { thrust::for_each(thrust::device, x, x + 100, Twice()); }
