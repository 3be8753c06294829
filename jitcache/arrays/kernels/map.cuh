// Applying a function to each element of arrays. An operand is a pointer to an array, or one value for all elements.
#pragma once

#include "jitcache/pack.cuh"

namespace jitcache {

template <class Item> __device__ Item element(const Item *array, size_t i) { return array[i]; }
template <class Item> __device__ Item element(Item value, size_t) { return value; }
template <class Item, int Width> __device__ Item element(Pack<Item, Width> pack, size_t i) { return pack.items[i]; }

template <int Width, class Item> __device__ bool has_packs(const Item *array) { return Pack<Item, Width>::fits(array); }
template <int Width, class Item> __device__ bool has_packs(Item) { return true; }

template <int Width, class Item> __device__ Item pack_at(Item value, size_t) { return value; }
template <int Width, class Item>
__device__ Pack<Item, Width> pack_at(const Item *array, size_t i)
{
    Pack<Item, Width> pack;
    pack.load(array + i);
    return pack;
}

template <class Out, int Width, class Function, class... Packs>
__device__ Pack<Out, Width> map_pack(Function f, Packs... packs)
{
    Pack<Out, Width> results;
#pragma unroll
    for (int k = 0; k < Width; k++)
        results.items[k] = f(element(packs, k)...);
    return results;
}

// Does one thread's share of arrays that have `size` elements, no gaps and one order. Each of the first `tiles` blocks
// does a tile with no gaps, in which a thread has Packs packs of Width elements, and neighbouring threads have
// neighbouring packs. The other blocks do the rest, an element for each thread, which is the soonest to end.
template <int Block, int Packs, int Width, class Function, class Out, class... Operands>
__device__ void map_contiguous(size_t size, unsigned tiles, Function f, Out *out, Operands... operands)
{
    constexpr size_t tile = Block * Packs * Width;
    if (blockIdx.x >= tiles) {
        size_t i = tiles * (tile - Block) + size_t(blockIdx.x) * Block + threadIdx.x;
        if (i < size)
            out[i] = f(element(operands, i)...);
        return;
    }
    size_t start = blockIdx.x * tile, lane = threadIdx.x;
    if ((Pack<Out, Width>::fits(out) && ... && has_packs<Width>(operands))) {
        Pack<Out, Width> results[Packs];  // All loads start before the first store, which might alias them.
#pragma unroll
        for (int k = 0; k < Packs; k++)
            results[k] = map_pack<Out, Width>(f, pack_at<Width>(operands, start + (k * Block + lane) * Width)...);
#pragma unroll
        for (int k = 0; k < Packs; k++)
            results[k].store(out + start + (k * Block + lane) * Width);
        return;
    }
#pragma unroll 1
    for (size_t i = start + lane; i < start + tile; i += Block)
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

template <class Item, int Rank>
__device__ Item &element(Item *array, Axes<Rank> strides, Axes<Rank> position)
{
    long long offset = 0;
#pragma unroll
    for (int axis = 0; axis < Rank; axis++)
        offset += strides.of[axis] * position.of[axis];
    return *(Item *)((const char *)array + offset);
}

// An integer to an integer's power, exactly. It wraps round, and a fraction is cut to 0.
template <class Item>
__device__ Item integer_power(Item base, Item exponent)
{
    if (exponent != 0 && !(exponent > 0))
        return base == 1 || Item(base + 1) == 0 ? (exponent & 1 ? base : Item(1)) : Item(0);
    unsigned long long result = 1, square = base;
    for (unsigned long long bits = exponent; bits; bits >>= 1, square *= square)
        if (bits & 1)
            result *= square;
    return Item(result);
}

// The sign of x - y, for the one pair of integer types that no third type holds both of.
__device__ inline int compare(long x, unsigned long y) { return x < 0 || size_t(x) < y ? -1 : size_t(x) > y; }
__device__ inline int compare(unsigned long x, long y) { return -compare(y, x); }

}  // namespace jitcache
