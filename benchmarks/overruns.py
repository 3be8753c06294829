"""What the overrun check adds to a launch, for sizes that it has seen and for new ones. It needs a GPU and torch.

    python benchmarks/overruns.py

Each kernel is timed beside itself without its access table, on arrays so small that the host sets the pace.
"""

import functools
import statistics
import time

import torch

import jitcache
from jitcache.runtime.launch.function import KernelFunction

SOURCE = """
#define I (int)(blockIdx.x * blockDim.x + threadIdx.x)
__global__ void guarded(const float *a, const float *b, float *y, int n, int m) { if (I < n) y[I] = a[I] + b[I]; }
__global__ void strided(const float *a, const float *b, float *y, int n, int m) {
    for (int i = I; i < n; i += gridDim.x * blockDim.x) y[i] = a[i] + b[i];
}
__global__ void product(const float *a, const float *b, float *y, int n, int m) {
    float sum = 0;
    if (I >= n) return;
    for (int k = 0; k < m; k++) sum += a[I / m * m + k] * b[k * m + I % m];
    y[I] = sum;
}
__global__ void padded(const float *a, const float *b, float *y, int n, int m) {
    float sum = 0;
    if (I >= n) return;
    for (int row = I / 8 - m / 2, i = 0; i < m; i++)
        for (int column = I % 8 - m / 2, j = 0; j < m; j++)
            if (row + i >= 0 && row + i < n / 8 && column + j >= 0 && column + j < 8)
                sum += a[(row + i) * 8 + column + j] * b[i * m + j];
    y[I] = sum;
}"""
BATCH, ROUNDS = 500, 120


def microseconds(function, arrays, sizes):
    call = functools.partial(function, *arrays)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for n in sizes:
        call(n, 2, block=256, grid=(n + 255) // 256)
    return (time.perf_counter() - start) / len(sizes) * 1e6


def compare(label, function, arrays, sizes_in):
    """Print the median difference between neighbouring batches, with and without the check."""
    pair = [
        KernelFunction(function._loader, function.kernel._replace(accesses=each))
        for each in ((), function.kernel.accesses)
    ]
    rounds = [[microseconds(each, arrays, sizes_in(number)) for each in pair] for number in range(ROUNDS)]
    added = statistics.median(checked - plain for plain, checked in rounds)
    print(f"{label}: {added:.2f} µs more than {statistics.median(plain for plain, _ in rounds):.2f}")


def main():
    module, tensors = jitcache.SourceModule(SOURCE), [torch.zeros(1 << 16, device="cuda") for _ in range(3)]
    for name in module.artifact.kernels:
        function = module.get_function(name)
        compare(f"{name}, sizes seen before", function, tensors, lambda _: [1000] * BATCH)
        compare(f"{name}, new sizes", function, tensors, lambda number: range(100 + number, 100 + 20 * BATCH, 20))
    guarded = module.get_function("guarded")
    compare(
        "guarded, GPUArrays", guarded, [jitcache.gpuarray.zeros(1000, "f4") for _ in range(3)], lambda _: [1000] * BATCH
    )
    compare("guarded, three views that are base addresses", guarded, [x[:1] for x in tensors], lambda _: [1000] * BATCH)


if __name__ == "__main__":
    main()
