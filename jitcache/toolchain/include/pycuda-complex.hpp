// pycuda::complex, for code that was written for PyCUDA. libcu++ does the mathematics.
//
// It is a struct of its own, and no alias of cuda::std::complex, so that it is aligned like one of its parts. That is
// how PyCUDA and NumPy lay it out inside a struct.
#ifndef JITCACHE_PYCUDA_COMPLEX_HPP
#define JITCACHE_PYCUDA_COMPLEX_HPP

extern "C++" {
#include <cuda/std/complex>

#define JITCACHE_BOTH __host__ __device__

namespace pycuda {

template <class T>
struct complex {
    using value_type = T;
    T _M_re, _M_im;

    JITCACHE_BOTH constexpr complex(T re = T(), T im = T()) : _M_re(re), _M_im(im) {}
    JITCACHE_BOTH constexpr complex(const cuda::std::complex<T> &z) : _M_re(z.real()), _M_im(z.imag()) {}
    // Widening is implicit, and narrowing is explicit.
    template <class U, cuda::std::enable_if_t<(sizeof(U) <= sizeof(T)), int> = 0>
    JITCACHE_BOTH constexpr complex(const complex<U> &z) : _M_re(T(z._M_re)), _M_im(T(z._M_im)) {}
    template <class U, cuda::std::enable_if_t<(sizeof(U) > sizeof(T)), int> = 0>
    JITCACHE_BOTH explicit constexpr complex(const complex<U> &z) : _M_re(T(z._M_re)), _M_im(T(z._M_im)) {}
    JITCACHE_BOTH constexpr operator cuda::std::complex<T>() const { return {_M_re, _M_im}; }

    JITCACHE_BOTH constexpr T real() const { return _M_re; }
    JITCACHE_BOTH constexpr T imag() const { return _M_im; }
    JITCACHE_BOTH void real(T value) { _M_re = value; }
    JITCACHE_BOTH void imag(T value) { _M_im = value; }

    template <class U>
    JITCACHE_BOTH complex &operator=(const complex<U> &z) { return *this = complex(z); }
    // As a template, this leaves the type trivially copyable.
    template <class U>
    JITCACHE_BOTH void operator=(const volatile complex<U> &z) volatile { _M_re = z._M_re, _M_im = z._M_im; }

#define JITCACHE_ASSIGNMENT(op)                                                                                        \
    JITCACHE_BOTH complex &operator op##=(T x) { return *this = *this op x; }                                          \
    template <class U>                                                                                                 \
    JITCACHE_BOTH complex &operator op##=(const complex<U> &z) { return *this = *this op complex(z); }
    JITCACHE_ASSIGNMENT(+) JITCACHE_ASSIGNMENT(-) JITCACHE_ASSIGNMENT(*) JITCACHE_ASSIGNMENT(/)
#undef JITCACHE_ASSIGNMENT

    // These are no templates, so any real number converts to T.
    friend JITCACHE_BOTH complex operator+(complex z) { return z; }
    friend JITCACHE_BOTH complex operator-(complex z) { return {-z._M_re, -z._M_im}; }
    friend JITCACHE_BOTH complex operator+(complex z, complex w) { return {z._M_re + w._M_re, z._M_im + w._M_im}; }
    friend JITCACHE_BOTH complex operator+(complex z, T x) { return {z._M_re + x, z._M_im}; }
    friend JITCACHE_BOTH complex operator+(T x, complex z) { return z + x; }
    friend JITCACHE_BOTH complex operator-(complex z, complex w) { return {z._M_re - w._M_re, z._M_im - w._M_im}; }
    friend JITCACHE_BOTH complex operator-(complex z, T x) { return {z._M_re - x, z._M_im}; }
    friend JITCACHE_BOTH complex operator-(T x, complex z) { return {x - z._M_re, -z._M_im}; }
    friend JITCACHE_BOTH complex operator*(complex z, complex w)  // As in NumPy, infinities get no special care.
    {
        return {z._M_re * w._M_re - z._M_im * w._M_im, z._M_re * w._M_im + z._M_im * w._M_re};
    }
    friend JITCACHE_BOTH complex operator*(complex z, T x) { return {z._M_re * x, z._M_im * x}; }
    friend JITCACHE_BOTH complex operator*(T x, complex z) { return z * x; }
    friend JITCACHE_BOTH complex operator/(complex z, complex w) { return z.standard() / w.standard(); }
    friend JITCACHE_BOTH complex operator/(complex z, T x) { return {z._M_re / x, z._M_im / x}; }
    friend JITCACHE_BOTH complex operator/(T x, complex z) { return complex(x) / z; }
    friend JITCACHE_BOTH bool operator==(complex z, complex w) { return z._M_re == w._M_re && z._M_im == w._M_im; }
    friend JITCACHE_BOTH bool operator!=(complex z, complex w) { return !(z == w); }

    // The same number, as libcu++'s type.
    JITCACHE_BOTH constexpr cuda::std::complex<T> standard() const { return {_M_re, _M_im}; }
};

#define JITCACHE_FUNCTION(Result, name)                                                                                \
    template <class T>                                                                                                 \
    JITCACHE_BOTH Result name(const complex<T> &z) { return cuda::std::name(z.standard()); }
JITCACHE_FUNCTION(T, real) JITCACHE_FUNCTION(T, imag) JITCACHE_FUNCTION(T, abs) JITCACHE_FUNCTION(T, arg)
JITCACHE_FUNCTION(T, norm) JITCACHE_FUNCTION(complex<T>, conj) JITCACHE_FUNCTION(complex<T>, sqrt)
JITCACHE_FUNCTION(complex<T>, exp) JITCACHE_FUNCTION(complex<T>, log) JITCACHE_FUNCTION(complex<T>, log10)
JITCACHE_FUNCTION(complex<T>, sin) JITCACHE_FUNCTION(complex<T>, cos) JITCACHE_FUNCTION(complex<T>, tan)
JITCACHE_FUNCTION(complex<T>, asin) JITCACHE_FUNCTION(complex<T>, acos) JITCACHE_FUNCTION(complex<T>, atan)
JITCACHE_FUNCTION(complex<T>, sinh) JITCACHE_FUNCTION(complex<T>, cosh) JITCACHE_FUNCTION(complex<T>, tanh)
#undef JITCACHE_FUNCTION

// libcu++'s polar gives NaN for a negative radius, which PyCUDA's allows.
template <class T>
JITCACHE_BOTH complex<T> polar(const T &radius, const T &angle = T())
{
    return radius * complex<T>(cuda::std::polar(T(1), angle));
}

// A small whole power is multiplied out, which is exact where the logarithm is not.
template <class T>
JITCACHE_BOTH complex<T> pow(const complex<T> &z, const complex<T> &w)
{
    if (w._M_im != 0 || !(-100 < w._M_re && w._M_re < 100) || w._M_re != T(int(w._M_re)))
        return cuda::std::pow(z.standard(), w.standard());
    complex<T> result = 1, square = z;
    for (int bits = int(w._M_re < 0 ? -w._M_re : w._M_re); bits; bits >>= 1, square *= square)
        if (bits & 1)
            result *= square;
    return w._M_re < 0 ? T(1) / result : result;
}

template <class T>
JITCACHE_BOTH complex<T> pow(const complex<T> &z, typename complex<T>::value_type x) { return pow(z, complex<T>(x)); }

template <class T>
JITCACHE_BOTH complex<T> pow(typename complex<T>::value_type x, const complex<T> &z) { return pow(complex<T>(x), z); }

}  // namespace pycuda

#undef JITCACHE_BOTH
}
#endif
