// Applying a function to each element of arrays. An operand is a pointer to an array, or one value for all elements.
#pragma once

#include "jitcache/pack.cuh"

namespace jitcache {

template <class T> __device__ T element(const T *array, size_t i) { return array[i]; }
template <class T> __device__ T element(T value, size_t) { return value; }
template <class T, int N> __device__ T element(Pack<T, N> pack, size_t i) { return pack.items[i]; }

template <int N, class T> __device__ bool has_packs(const T *array) { return Pack<T, N>::fits(array); }
template <int N, class T> __device__ bool has_packs(T) { return true; }

template <int N, class T> __device__ T pack_at(T value, size_t) { return value; }
template <int N, class T>
__device__ Pack<T, N> pack_at(const T *array, size_t i)
{
    Pack<T, N> pack;
    pack.load(array + i);
    return pack;
}

template <class Out, int N, class F, class... Packs>
__device__ Pack<Out, N> map_pack(F f, Packs... packs)
{
    Pack<Out, N> results;
#pragma unroll
    for (int k = 0; k < N; k++)
        results.items[k] = f(element(packs, k)...);
    return results;
}

// Does one thread's share of arrays that have `size` elements, no gaps and one order: Packs packs of N elements. The
// share of a block has no gaps either, and neighbouring threads have neighbouring packs.
template <int Block, int Packs, int N, class F, class Out, class... Operands>
__device__ void map_contiguous(size_t thread, size_t size, F f, Out *out, Operands... operands)
{
    size_t start = thread / Block * (Block * Packs * N), end = start + Block * Packs * N, lane = thread % Block;
    if (end <= size && (Pack<Out, N>::fits(out) && ... && has_packs<N>(operands))) {
        Pack<Out, N> results[Packs];  // All loads start before the first store, which might alias them.
#pragma unroll
        for (int k = 0; k < Packs; k++)
            results[k] = map_pack<Out, N>(f, pack_at<N>(operands, start + (k * Block + lane) * N)...);
#pragma unroll
        for (int k = 0; k < Packs; k++)
            results[k].store(out + start + (k * Block + lane) * N);
        return;
    }
#pragma unroll 1
    for (size_t i = start + lane; i < end && i < size; i += Block)
        out[i] = f(element(operands, i)...);
}

// A number for each axis, the innermost first: an array's shape, its strides in bytes, or a position in it.
template <int Rank>
struct Axes {
    long long of[Rank];
};

template <int Rank>
__device__ Axes<Rank> position_of(size_t i, Axes<Rank> shape)
{
    Axes<Rank> position;
#pragma unroll
    for (int axis = 0; axis < Rank - 1; axis++) {
        position.of[axis] = i % shape.of[axis];
        i /= shape.of[axis];
    }
    position.of[Rank - 1] = i;
    return position;
}

template <class T, int Rank>
__device__ T &element(T *array, Axes<Rank> strides, Axes<Rank> position)
{
    long long offset = 0;
#pragma unroll
    for (int axis = 0; axis < Rank; axis++)
        offset += strides.of[axis] * position.of[axis];
    return *(T *)((const char *)array + offset);
}

// An integer to an integer's power, exactly. It wraps round, and a fraction is cut to 0.
template <class T>
__device__ T integer_power(T base, T exponent)
{
    if (exponent != 0 && !(exponent > 0))
        return base == 1 || T(base + 1) == 0 ? (exponent & 1 ? base : T(1)) : T(0);
    unsigned long long result = 1, square = base;
    for (unsigned long long bits = exponent; bits; bits >>= 1, square *= square)
        if (bits & 1)
            result *= square;
    return T(result);
}

// The sign of x - y, for the one pair of integer types that no third type holds both of.
__device__ inline int compare(long x, unsigned long y) { return x < 0 || size_t(x) < y ? -1 : size_t(x) > y; }
__device__ inline int compare(unsigned long x, long y) { return -compare(y, x); }

}  // namespace jitcache
