// Reductions and scans, a tile for each block. Elements are combined in their order and in a fixed tree, so the
// operator need not commute, and every run gives the same bits.
//
// A warp has ROWS rows of a tile, one after the other. In each row, a thread has N neighbouring elements.
// CUB is not used, since compiling its headers takes longer than all the rest.
#pragma once

#include "jitcache/pack.cuh"

namespace jitcache {

constexpr int WARPS = 8, ROWS = 4;  // tiles.py has the same numbers.

// The index of this thread's first element in a row of a tile.
template <int N>
__device__ size_t first_in_row(size_t tile, int row)
{
    return (((tile * WARPS + threadIdx.x / 32) * ROWS + row) * 32 + threadIdx.x % 32) * N;
}

// The value that another lane of this warp has.
template <class T>
__device__ T from_lane(T value, unsigned lane)
{
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, (const void *)&value, sizeof(T));
#pragma unroll
    for (unsigned &word : words)
        word = __shfl_sync(~0u, word, lane % 32);
    memcpy((void *)&value, words, sizeof(T));
    return value;
}

// Shares the value of each warp's lane 0 with the whole block. It is kept as bytes, since T may have a constructor.
template <class T>
__device__ const T *share(T value)
{
    struct alignas(T) Bytes { unsigned char bytes[sizeof(T)]; };
    __shared__ Bytes values[WARPS];
    if (threadIdx.x % 32 == 0)
        memcpy(&values[threadIdx.x / 32], (const void *)&value, sizeof(T));
    __syncthreads();
    return reinterpret_cast<const T *>(values);
}

// Combines the values of a warp. Lane 0 gets the result.
template <class T, class Op>
__device__ T reduce_warp(T value, Op op)
{
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2)
        value = op(value, from_lane(value, threadIdx.x + distance));
    return value;
}

// Writes this block's total, given each thread's total for a row as `of_row(row)`.
template <class T, class Row, class Op>
__device__ void write_total(T *totals, Row of_row, Op op)
{
    T rows[ROWS] = {of_row(0), of_row(1), of_row(2), of_row(3)};  // All loads start before any is waited for.
    T total = reduce_warp(rows[0], op);
#pragma unroll
    for (int row = 1; row < ROWS; row++)
        total = op(total, reduce_warp(rows[row], op));
    const T *warps = share(total);
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < WARPS; warp++)
            total = op(total, warps[warp]);
        totals[blockIdx.x] = total;
    }
}

// Reduces a tile of `map(0)` to `map(n - 1)`, or else of `partials`, which are the totals of an earlier launch.
template <int N, class T, class Map, class Op>
__device__ void reduce_tile(T *totals, const T *partials, size_t n, T neutral, Map map, Op op)
{
    auto whole_row = [&](int row) {
        T total = neutral;
#pragma unroll
        for (int k = 0; k < N; k++)
            total = op(total, map(first_in_row<N>(blockIdx.x, row) + k));
        return total;
    };
    auto any_row = [&](int row) {
        T total = neutral;
#pragma unroll 1
        for (size_t i = first_in_row<N>(blockIdx.x, row), end = i + N; i < end && i < n; i++)
            total = op(total, partials ? T(partials[i]) : map(i));
        return total;
    };
    if (!partials && (blockIdx.x + 1ull) * (WARPS * ROWS * 32 * N) <= n)
        write_total(totals, whole_row, op);
    else
        write_total(totals, any_row, op);
}

// This thread's elements of a tile that is scanned.
template <class T, int N>
struct Rows {
    Pack<T, N> rows[ROWS];
    size_t tile, n;

    __device__ bool has_packs(const T *array) const
    {
        return Pack<T, N>::fits(array) && (tile + 1) * (WARPS * ROWS * 32 * N) <= n;
    }

    // Loads them, and scans each row's N. Past the end, the last element repeats, which changes no result.
    template <class Op>
    __device__ Rows(const T *in, size_t tile, size_t n, Op op) : tile(tile), n(n)
    {
        if (has_packs(in)) {
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                rows[row].load(in + first_in_row<N>(tile, row));
        } else {
#pragma unroll
            for (int at = 0; at < ROWS * N; at++) {
                size_t i = first_in_row<N>(tile, at / N) + at % N;
                rows[at / N].items[at % N] = in[i < n ? i : n - 1];
            }
        }
#pragma unroll
        for (int at = 0; at < ROWS * N; at++)
            if (at % N)
                rows[at / N].items[at % N] = op(rows[at / N].items[at % N - 1], rows[at / N].items[at % N]);
    }

    __device__ T total(int row) const { return rows[row].items[N - 1]; }

    __device__ void store(T *out, int row) const
    {
        size_t first = first_in_row<N>(tile, row);
        if (has_packs(out))
            return rows[row].store(out + first);
#pragma unroll
        for (int k = 0; k < N; k++)
            if (first + k < n)
                out[first + k] = rows[row].items[k];
    }
};

// A scan's first pass writes the total of each tile but the last.
template <int N, class T, class Op>
__device__ void total_tile(const T *in, T *totals, size_t n, Op op)
{
    Rows<T, N> mine(in, blockIdx.x, n, op);
    write_total(totals, [&](int row) { return mine.total(row); }, op);
}

// Its last pass scans each tile, given the inclusive scan of those totals. An exclusive scan starts with `neutral`.
template <int N, class T, class Op>
__device__ void scan_tile(const T *in, T *out, const T *totals, size_t n, bool is_exclusive, T neutral, Op op)
{
    size_t tile = gridDim.x - 1 - blockIdx.x;  // The first pass has left the last tiles in the L2 cache.
    unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Rows<T, N> mine(in, tile, n, op);
    T before_warp = tile ? T(totals[tile - 1]) : neutral;

    T before_row[ROWS], warp_total = neutral;  // Within the warp. The first row of lane 0 has nothing before it.
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        T running = mine.total(row);
#pragma unroll
        for (unsigned distance = 1; distance < 32; distance *= 2) {
            T earlier = from_lane(running, lane - distance);
            if (lane >= distance)
                running = op(earlier, running);
        }
        if (row)
            running = op(warp_total, running);
        T previous = from_lane(running, lane - 1);
        before_row[row] = lane ? previous : warp_total;
        warp_total = from_lane(running, 31);
    }
    const T *warps = share(warp_total);
    for (unsigned other = 0; other < warp; other++)
        before_warp = tile || other ? op(before_warp, warps[other]) : T(warps[other]);

#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        bool leads_warp = !row && !lane, leads_all = leads_warp && !tile && !warp;
        T before = leads_warp ? before_warp : tile || warp ? op(before_warp, before_row[row]) : before_row[row];
        T previous = before;
#pragma unroll
        for (T &item : mine.rows[row].items) {
            T inclusive = leads_all ? item : op(before, item);
            item = is_exclusive ? previous : inclusive;
            previous = inclusive;
        }
        mine.store(out, row);
    }
}

}  // namespace jitcache
