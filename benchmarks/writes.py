"""What it costs to know what a kernel writes: reading the PTX in a miss, and bumping a tensor's version in a launch.

    python benchmarks/writes.py [FILE.cu ...] [-- NVCC FLAG ...]

The first figure is the reader's time over that of the rest of the miss. The second needs a GPU and torch, and compares
two kernels that take one tensor or eight, of which one writes them all and the other writes none.
"""

import functools
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jitcache
from jitcache.toolchain.binary.binaries import read_ptx
from jitcache.toolchain.ptx.writes import with_writes

EXAMPLES = Path(__file__).parents[1] / "examples"
SAXPY = "__global__ void saxpy(float a, const float *x, float *y) { y[threadIdx.x] += a * x[threadIdx.x]; }"
TILES = [f"-D{each}" for each in ("BM=64", "BN=64", "BK=8", "TM=4", "TN=4")]
BATCH = 400


def share_of_a_miss(source, flags, backend):
    misses, reads = [], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            artifact = jitcache.build(source, arch="sm_90", options=flags, backend=backend, cache_dir=folder)
            misses.append(time.perf_counter() - start)
            functions = read_ptx(str(artifact.ptx).encode()).functions
        start = time.perf_counter()
        with_writes(artifact.kernels.values(), [functions])
        reads.append(time.perf_counter() - start)
    return min(misses), min(reads) / (min(misses) - min(reads))


def microseconds_for_a_bump(torch, count):
    names = [f"x{at}" for at in range(count)]
    head = f"({', '.join(f'float *{name}' for name in names)})"
    body = f"{{ if (threadIdx.x) *{' = *'.join(names)} = 1; }}"
    module = jitcache.SourceModule(f"__global__ void reads{head} {{}} __global__ void writes{head} {body}")
    tensors, functions = [torch.zeros(1, device="cuda") for _ in names], map(module.get_function, ("reads", "writes"))
    calls = [functools.partial(path, *tensors, block=1) for each in functions for path in (each, each._call)]
    times = [[] for _ in calls]
    for _ in range(200):
        for call, its_times in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            its_times.append(timeit.timeit(call, number=BATCH) / BATCH * 1e6)
    assert tensors[0]._version == 2 * 200 * BATCH
    medians = list(map(statistics.median, times))
    return {path: (medians[2 + at] - medians[at]) / count for at, path in enumerate(("compiled", "Python"))}


def main():
    words = [*sys.argv[1:], "--"]
    files, flags = words[: words.index("--")], words[words.index("--") + 1 : -1]
    rows = [(name, Path(name), flags, "nvcc") for name in files] or [
        (name, source, its_flags, backend)
        for name, source, its_flags in (("saxpy", SAXPY, []), ("matmul.cu", EXAMPLES / "matmul.cu", TILES))
        for backend in ("nvcc", "nvrtc")
    ]
    for name, source, its_flags, backend in rows:
        seconds, share = share_of_a_miss(source, its_flags, backend)
        print(f"{name}, {backend}: a miss takes {seconds:.3f} s, and reading the PTX adds {share:.1%}; target 3%")
    try:
        import torch
    except ImportError:
        return
    for count in (1, 8) if torch.cuda.is_available() else ():
        for path, microseconds in microseconds_for_a_bump(torch, count).items():
            print(f"bumping {count} on the {path} path: {microseconds:.3f} µs for each tensor; target 0.15")


if __name__ == "__main__":
    main()
