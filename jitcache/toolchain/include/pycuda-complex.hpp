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

template <class Real>
struct complex {
    using value_type = Real;
    Real _M_re, _M_im;

    JITCACHE_BOTH constexpr complex(Real re = Real(), Real im = Real()) : _M_re(re), _M_im(im) {}
    JITCACHE_BOTH constexpr complex(const cuda::std::complex<Real> &z) : _M_re(z.real()), _M_im(z.imag()) {}
    // Widening is implicit, and narrowing is explicit.
    template <class Other, cuda::std::enable_if_t<(sizeof(Other) <= sizeof(Real)), int> = 0>
    JITCACHE_BOTH constexpr complex(const complex<Other> &z) : _M_re(Real(z._M_re)), _M_im(Real(z._M_im)) {}
    template <class Other, cuda::std::enable_if_t<(sizeof(Other) > sizeof(Real)), int> = 0>
    JITCACHE_BOTH explicit constexpr complex(const complex<Other> &z) : _M_re(Real(z._M_re)), _M_im(Real(z._M_im)) {}
    JITCACHE_BOTH constexpr operator cuda::std::complex<Real>() const { return {_M_re, _M_im}; }

    JITCACHE_BOTH constexpr Real real() const { return _M_re; }
    JITCACHE_BOTH constexpr Real imag() const { return _M_im; }
    JITCACHE_BOTH void real(Real value) { _M_re = value; }
    JITCACHE_BOTH void imag(Real value) { _M_im = value; }

    template <class Other>
    JITCACHE_BOTH complex &operator=(const complex<Other> &z) { return *this = complex(z); }
    // As a template, this leaves the type trivially copyable.
    template <class Other>
    JITCACHE_BOTH void operator=(const volatile complex<Other> &z) volatile { _M_re = z._M_re, _M_im = z._M_im; }

#define JITCACHE_ASSIGNMENT(op)                                                                                        \
    JITCACHE_BOTH complex &operator op##=(Real x) { return *this = *this op x; }                                       \
    template <class Other>                                                                                             \
    JITCACHE_BOTH complex &operator op##=(const complex<Other> &z) { return *this = *this op complex(z); }
    JITCACHE_ASSIGNMENT(+) JITCACHE_ASSIGNMENT(-) JITCACHE_ASSIGNMENT(*) JITCACHE_ASSIGNMENT(/)
#undef JITCACHE_ASSIGNMENT

    // These are no templates, so any real number converts to Real.
    friend JITCACHE_BOTH complex operator+(complex z) { return z; }
    friend JITCACHE_BOTH complex operator-(complex z) { return {-z._M_re, -z._M_im}; }
    friend JITCACHE_BOTH complex operator+(complex z, complex w) { return {z._M_re + w._M_re, z._M_im + w._M_im}; }
    friend JITCACHE_BOTH complex operator+(complex z, Real x) { return {z._M_re + x, z._M_im}; }
    friend JITCACHE_BOTH complex operator+(Real x, complex z) { return z + x; }
    friend JITCACHE_BOTH complex operator-(complex z, complex w) { return {z._M_re - w._M_re, z._M_im - w._M_im}; }
    friend JITCACHE_BOTH complex operator-(complex z, Real x) { return {z._M_re - x, z._M_im}; }
    friend JITCACHE_BOTH complex operator-(Real x, complex z) { return {x - z._M_re, -z._M_im}; }
    friend JITCACHE_BOTH complex operator*(complex z, complex w)  // As in NumPy, infinities get no special care.
    {
        return {z._M_re * w._M_re - z._M_im * w._M_im, z._M_re * w._M_im + z._M_im * w._M_re};
    }
    friend JITCACHE_BOTH complex operator*(complex z, Real x) { return {z._M_re * x, z._M_im * x}; }
    friend JITCACHE_BOTH complex operator*(Real x, complex z) { return z * x; }
    friend JITCACHE_BOTH complex operator/(complex z, complex w) { return z.standard() / w.standard(); }
    friend JITCACHE_BOTH complex operator/(complex z, Real x) { return {z._M_re / x, z._M_im / x}; }
    friend JITCACHE_BOTH complex operator/(Real x, complex z) { return complex(x) / z; }
    friend JITCACHE_BOTH bool operator==(complex z, complex w) { return z._M_re == w._M_re && z._M_im == w._M_im; }
    friend JITCACHE_BOTH bool operator!=(complex z, complex w) { return !(z == w); }

    // The same number, as libcu++'s type.
    JITCACHE_BOTH constexpr cuda::std::complex<Real> standard() const { return {_M_re, _M_im}; }
};

#define JITCACHE_FUNCTION(Result, name)                                                                                \
    template <class Real>                                                                                              \
    JITCACHE_BOTH Result name(const complex<Real> &z) { return cuda::std::name(z.standard()); }
JITCACHE_FUNCTION(Real, real) JITCACHE_FUNCTION(Real, imag) JITCACHE_FUNCTION(Real, abs) JITCACHE_FUNCTION(Real, arg)
JITCACHE_FUNCTION(Real, norm) JITCACHE_FUNCTION(complex<Real>, conj) JITCACHE_FUNCTION(complex<Real>, sqrt)
JITCACHE_FUNCTION(complex<Real>, exp) JITCACHE_FUNCTION(complex<Real>, log) JITCACHE_FUNCTION(complex<Real>, log10)
JITCACHE_FUNCTION(complex<Real>, sin) JITCACHE_FUNCTION(complex<Real>, cos) JITCACHE_FUNCTION(complex<Real>, tan)
JITCACHE_FUNCTION(complex<Real>, asin) JITCACHE_FUNCTION(complex<Real>, acos) JITCACHE_FUNCTION(complex<Real>, atan)
JITCACHE_FUNCTION(complex<Real>, sinh) JITCACHE_FUNCTION(complex<Real>, cosh) JITCACHE_FUNCTION(complex<Real>, tanh)
#undef JITCACHE_FUNCTION

// libcu++'s polar gives NaN for a negative radius, which PyCUDA's allows.
template <class Real>
JITCACHE_BOTH complex<Real> polar(const Real &radius, const Real &angle = Real())
{
    return radius * complex<Real>(cuda::std::polar(Real(1), angle));
}

// A small whole power is multiplied out, which is exact where the logarithm is not.
template <class Real>
JITCACHE_BOTH complex<Real> pow(const complex<Real> &z, const complex<Real> &w)
{
    if (w._M_im != 0 || !(-100 < w._M_re && w._M_re < 100) || w._M_re != Real(int(w._M_re)))
        return cuda::std::pow(z.standard(), w.standard());
    complex<Real> result = 1, square = z;
    for (int bits = int(w._M_re < 0 ? -w._M_re : w._M_re); bits; bits >>= 1, square *= square)
        if (bits & 1)
            result *= square;
    return w._M_re < 0 ? Real(1) / result : result;
}

template <class Real>
JITCACHE_BOTH complex<Real> pow(const complex<Real> &z, typename complex<Real>::value_type x)
{
    return pow(z, complex<Real>(x));
}

template <class Real>
JITCACHE_BOTH complex<Real> pow(typename complex<Real>::value_type x, const complex<Real> &z)
{
    return pow(complex<Real>(x), z);
}

}  // namespace pycuda

#undef JITCACHE_BOTH
}
#endif
