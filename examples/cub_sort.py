"""Sort pairs with CUB's device-wide radix sort, which is host code that launches several kernels."""

import torch

import jitcache

SOURCE = """
#include <cub/device/device_radix_sort.cuh>
#include <cuda/std/span>

using cuda::std::span;

// With no scratch memory, CUB only says how much it needs.
size_t scratch_bytes(size_t n) {
    size_t bytes = 0;
    cub::DeviceRadixSort::SortPairs(nullptr, bytes, (const float*)0, (float*)0, (const int*)0, (int*)0, n);
    return bytes;
}

cudaError_t sort(span<const float> keys, span<const int> values, span<float> sorted_keys, span<int> sorted_values,
                 span<unsigned char> scratch, cudaStream_t stream) {
    size_t n = keys.size(), bytes = scratch.size();
    if (values.size() != n || sorted_keys.size() != n || sorted_values.size() != n)
        throw "the arrays must have one length";
    return cub::DeviceRadixSort::SortPairs(scratch.data(), bytes, keys.data(), sorted_keys.data(), values.data(),
                                           sorted_values.data(), n, 0, 32, stream);
}
"""

module = jitcache.HostModule(SOURCE)
n = 1_000_000
keys, values = torch.rand(n, device="cuda"), torch.arange(n, dtype=torch.int32, device="cuda")
sorted_keys, order = torch.empty_like(keys), torch.empty_like(values)
scratch = torch.empty(module.get_function("scratch_bytes")(n), dtype=torch.uint8, device="cuda")

module.get_function("sort")(keys, values, sorted_keys, order, scratch)  # The stream is filled in.

expected = keys.sort(stable=True)
assert torch.equal(sorted_keys, expected.values) and torch.equal(order.long(), expected.indices)
print(f"sorted {n:,} pairs")
