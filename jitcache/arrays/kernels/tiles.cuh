// Reductions and scans, a tile for each block. Elements are combined in their order and in a fixed tree, so the
// operator need not commute, and every run gives the same bits.
//
// A warp has row_count rows of a tile, one after the other. In each row, a thread has Width neighbouring elements.
// CUB is not used, since compiling its headers takes longer than all the rest.
#pragma once

#include "jitcache/pack.cuh"

namespace jitcache {

constexpr int warp_count = 8, row_count = 4;  // tiles.py has the same numbers.

// The index of this thread's first element in a row of a tile.
template <int Width>
__device__ size_t first_in_row(size_t tile, int row)
{
    return (((tile * warp_count + threadIdx.x / 32) * row_count + row) * 32 + threadIdx.x % 32) * Width;
}

// The value that another lane of this warp has.
template <class Item>
__device__ Item from_lane(Item value, unsigned lane)
{
    unsigned words[(sizeof(Item) + 3) / 4] = {};
    memcpy(words, (const void *)&value, sizeof(Item));
#pragma unroll
    for (unsigned &word : words)
        word = __shfl_sync(~0u, word, lane % 32);
    memcpy((void *)&value, words, sizeof(Item));
    return value;
}

// Shares the value of each warp's lane 0 with the whole block. It is kept as bytes, since Item may have a constructor.
template <class Item>
__device__ const Item *share(Item value)
{
    struct alignas(Item) Bytes { unsigned char bytes[sizeof(Item)]; };
    __shared__ Bytes values[warp_count];
    if (threadIdx.x % 32 == 0)
        memcpy(&values[threadIdx.x / 32], (const void *)&value, sizeof(Item));
    __syncthreads();
    return reinterpret_cast<const Item *>(values);
}

// Combines the values of a warp. Lane 0 gets the result.
template <class Item, class Op>
__device__ Item reduce_warp(Item value, Op op)
{
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2)
        value = op(value, from_lane(value, threadIdx.x + distance));
    return value;
}

// Writes this block's total, given each thread's total for a row as `of_row(row)`.
template <class Item, class Row, class Op>
__device__ void write_total(Item *totals, Row of_row, Op op)
{
    Item rows[row_count] = {of_row(0), of_row(1), of_row(2), of_row(3)};  // All loads start before any is waited for.
    Item total = reduce_warp(rows[0], op);
#pragma unroll
    for (int row = 1; row < row_count; row++)
        total = op(total, reduce_warp(rows[row], op));
    const Item *warps = share(total);
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < warp_count; warp++)
            total = op(total, warps[warp]);
        totals[blockIdx.x] = total;
    }
}

// Reduces a tile of `map(0)` to `map(n - 1)`, or else of `partials`, which are the totals of an earlier launch.
template <int Width, class Item, class Map, class Op>
__device__ void reduce_tile(Item *totals, const Item *partials, size_t n, Item neutral, Map map, Op op)
{
    auto whole_row = [&](int row) {
        Item total = neutral;
#pragma unroll
        for (int k = 0; k < Width; k++)
            total = op(total, map(first_in_row<Width>(blockIdx.x, row) + k));
        return total;
    };
    auto any_row = [&](int row) {
        Item total = neutral;
#pragma unroll 1
        for (size_t i = first_in_row<Width>(blockIdx.x, row), end = i + Width; i < end && i < n; i++)
            total = op(total, partials ? Item(partials[i]) : map(i));
        return total;
    };
    if (!partials && (blockIdx.x + 1ull) * (warp_count * row_count * 32 * Width) <= n)
        write_total(totals, whole_row, op);
    else
        write_total(totals, any_row, op);
}

// This thread's elements of a tile that is scanned.
template <class Item, int Width>
struct Rows {
    Pack<Item, Width> rows[row_count];
    size_t tile, n;

    __device__ bool has_packs(const Item *array) const
    {
        return Pack<Item, Width>::fits(array) && (tile + 1) * (warp_count * row_count * 32 * Width) <= n;
    }

    // Loads them, and scans each pack. Past the end, the last element repeats, which changes no result.
    template <class Op>
    __device__ Rows(const Item *in, size_t tile, size_t n, Op op) : tile(tile), n(n)
    {
        if (has_packs(in)) {
#pragma unroll
            for (int row = 0; row < row_count; row++)
                rows[row].load(in + first_in_row<Width>(tile, row));
        } else {
#pragma unroll
            for (int at = 0; at < row_count * Width; at++) {
                size_t i = first_in_row<Width>(tile, at / Width) + at % Width;
                rows[at / Width].items[at % Width] = in[i < n ? i : n - 1];
            }
        }
#pragma unroll
        for (Pack<Item, Width> &row : rows)
#pragma unroll
            for (int k = 1; k < Width; k++)
                row.items[k] = op(row.items[k - 1], row.items[k]);
    }

    __device__ Item total(int row) const { return rows[row].items[Width - 1]; }

    __device__ void store(Item *out, int row) const
    {
        size_t first = first_in_row<Width>(tile, row);
        if (has_packs(out))
            return rows[row].store(out + first);
#pragma unroll
        for (int k = 0; k < Width; k++)
            if (first + k < n)
                out[first + k] = rows[row].items[k];
    }
};

// A scan's first pass writes the total of each tile but the last.
template <int Width, class Item, class Op>
__device__ void total_tile(const Item *in, Item *totals, size_t n, Op op)
{
    Rows<Item, Width> mine(in, blockIdx.x, n, op);
    write_total(totals, [&](int row) { return mine.total(row); }, op);
}

// Its last pass scans each tile, given the inclusive scan of those totals. An exclusive scan starts with `neutral`.
template <int Width, class Item, class Op>
__device__ void scan_tile(const Item *in, Item *out, const Item *totals, size_t n, bool is_exclusive, Item neutral,
                          Op op)
{
    size_t tile = gridDim.x - 1 - blockIdx.x;  // The first pass has left the last tiles in the L2 cache.
    unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Rows<Item, Width> mine(in, tile, n, op);
    Item before_warp = tile ? Item(totals[tile - 1]) : neutral;

    // These are within the warp. The first row of lane 0 has nothing before it.
    Item before_row[row_count], warp_total = neutral;
#pragma unroll
    for (int row = 0; row < row_count; row++) {
        Item running = mine.total(row);
#pragma unroll
        for (unsigned distance = 1; distance < 32; distance *= 2) {
            Item earlier = from_lane(running, lane - distance);
            if (lane >= distance)
                running = op(earlier, running);
        }
        if (row)
            running = op(warp_total, running);
        Item previous = from_lane(running, lane - 1);
        before_row[row] = lane ? previous : warp_total;
        warp_total = from_lane(running, 31);
    }
    const Item *warps = share(warp_total);
    for (unsigned other = 0; other < warp; other++)
        before_warp = tile || other ? op(before_warp, warps[other]) : Item(warps[other]);

#pragma unroll
    for (int row = 0; row < row_count; row++) {
        bool leads_warp = !row && !lane, leads_all = leads_warp && !tile && !warp;
        Item before = leads_warp ? before_warp : tile || warp ? op(before_warp, before_row[row]) : before_row[row];
        Item previous = before;
#pragma unroll
        for (Item &item : mine.rows[row].items) {
            Item inclusive = leads_all ? item : op(before, item);
            item = is_exclusive ? previous : inclusive;
            previous = inclusive;
        }
        mine.store(out, row);
    }
}

}  // namespace jitcache
