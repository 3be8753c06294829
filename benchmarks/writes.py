"""What it costs to know what a kernel writes: reading the PTX in a miss, and bumping a tensor's version in a launch.

    python benchmarks/writes.py [FILE.cu ...] [-- NVCC FLAG ...]

The first figures are the time of finding the writes, and of making the access tables, over that of the rest of a miss.
The second needs a GPU and torch, and compares two kernels that take one tensor or eight, of which one writes them all
and the other writes none. It includes the overrun check, which only the first kernel needs.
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
from jitcache.toolchain.ptx.accesses import with_accesses
from jitcache.toolchain.ptx.writes import with_writes

EXAMPLES = Path(__file__).parents[1] / "examples"
SAXPY = "__global__ void saxpy(float a, const float *x, float *y) { y[threadIdx.x] += a * x[threadIdx.x]; }"
TILES = [f"-D{each}" for each in ("BM=64", "BN=64", "BK=8", "TM=4", "TN=4")]
BATCH = 400


def share_of_a_miss(source, flags, backend):
    """The seconds of a miss after an edit, and what finding the writes and the accesses each add to the rest of it."""
    text, misses = source.read_text() if isinstance(source, Path) else source, []
    folders = [source.parent] if isinstance(source, Path) else []
    with tempfile.TemporaryDirectory() as folder:
        for edit in range(4):
            start = time.perf_counter()
            edited = f"{text}\n__device__ int edit{edit};"
            artifact = jitcache.build(
                edited, arch="sm_90", options=flags, backend=backend, cache_dir=folder, include_dirs=folders
            )
            misses.append(time.perf_counter() - start)
        contents, kernels = read_ptx(str(artifact.ptx).encode()), list(artifact.kernels.values())
    steps = (
        lambda: with_writes(kernels, [contents.functions]),
        lambda: with_accesses(kernels, [(contents.functions, contents.shared)]),
    )
    writes, accesses = (min(timeit.repeat(step, "gc.enable()", number=1, repeat=3)) for step in steps)
    return min(misses), writes / (min(misses) - writes), accesses / (min(misses) - accesses)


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
        seconds, writes, accesses = share_of_a_miss(source, its_flags, backend)
        print(
            f"{name}, {backend}: a miss takes {seconds:.3f} s. Its writes add {writes:.1%}, its accesses {accesses:.1%}"
        )
    try:
        import torch
    except ImportError:
        return
    for count in (1, 8) if torch.cuda.is_available() else ():
        for path, microseconds in microseconds_for_a_bump(torch, count).items():
            print(f"bumping {count} on the {path} path: {microseconds:.3f} µs for each tensor; target 0.15")


if __name__ == "__main__":
    main()
