#include <algorithm>
#include <array>
#include <cassert>
#include <complex>
#include <iostream>
#include <numeric>
#include <tuple>
#include <vector>
#line 9 "library.cu"  // The assert holds this name.

template <class T> __global__ void fill(T *x) { *x = std::numeric_limits<T>::max(); }

template <class T> struct Buffer {
    Buffer() = default;
    Buffer(const Buffer &) { fill<T><<<1, 1>>>(nullptr); }
};

// These reach instances of the kernel only through the library's own templates.
void on_the_host(std::vector<Buffer<short>> &buffers, std::vector<double *> &pointers) {
    buffers.push_back(buffers[0]);
    std::for_each(pointers.begin(), pointers.end(), [](auto *x) { fill<<<1, 1>>>(x); });
    std::cout << buffers.size() << std::endl;
}

__global__ void constants(int *x, double *y) {
    using namespace std::complex_literals;
    constexpr auto z = 2.0i;
    constexpr std::array<int, 3> table = {4, 5, 6};
    auto [a, b] = std::make_tuple(x[0], y[0]);
    assert(a > 0);
    *x = std::clamp(table[a], 1, 5) + std::gcd(a, 12) + std::max({a, 2, x[1]}) + (std::pair(a, 1) < std::pair(2, a));
    *y = z.imag() + std::abs(a) + std::abs(b) + std::pow(a, 2) + std::sqrt(float(b));
}
