"""Array operations on 2^27 float32 against torch, CuPy and PyCUDA, and the first use of each in an empty cache.

python benchmarks/arrays.py
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module

import numpy as np

SMALL, LARGE, ROUNDS = 1024, 1 << 27, 7


def operations(tool):
    """How a tool makes an array of ones, sums it, and makes a function that scans one array into another."""
    if tool == "torch":
        import torch

        return lambda n: torch.ones(n, device="cuda"), torch.sum, lambda: lambda a, out: torch.cumsum(a, 0, out=out)
    if tool == "cupy":
        import cupy

        return lambda n: cupy.ones(n, "f"), cupy.sum, lambda: lambda a, out: cupy.cumsum(a, out=out)
    _, gpuarray, scan = (import_module(f"{tool}.{name}") for name in ("autoprimaryctx", "gpuarray", "scan"))
    return lambda n: gpuarray.to_gpu(np.ones(n, "f")), gpuarray.sum, lambda: scan.InclusiveScanKernel("f", "a + b")


def rows_of(tool):
    """Each row's work, and how many calls of it are timed together."""
    ones, total, make_scan = operations(tool)
    large, out, scan = ones(LARGE), ones(LARGE), make_scan()
    found = total(large + large)
    assert (found.item() if tool == "torch" else found.get()) == 2 * LARGE
    return {
        "a + a, 2^27": (lambda: large + large, 20),
        "sum, 2^27": (lambda: total(large), 20),
        "inclusive scan, 2^27": (lambda: scan(large, out), 20),
    }


def microseconds(work, calls):
    from jitcache.driver import Context

    time.sleep(0.2)  # For a while after PyCUDA has freed much memory, any tool's kernels are a tenth slower.
    for _ in range(2):  # The first pass warms up.
        start = time.perf_counter()
        for _ in range(calls):
            work()
        Context.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def time_first_use(tool, operation):
    ones, total, make_scan = operations(tool)
    a = ones(SMALL)
    start = time.perf_counter()
    {"a + a": lambda: a + a, "sum": lambda: total(a), "scan": lambda: make_scan()(a, a)}[operation]().get()
    return time.perf_counter() - start


def first_use(tool, operation):
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"JITCACHE_CACHE_DIR": folder, "PYCUDA_CACHE_DIR": folder}
        command = [sys.executable, "-W", "ignore", __file__, tool, operation]
        return float(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def show(row, figures, unit):
    ours, *peers = figures.values()
    listed = "  ".join(f"{tool} {value:.1f}" for tool, value in figures.items())
    print(f"{row:24}{listed} {unit}" + (f"  ({ours / min(peers):.2f} of the best peer)" if peers else ""), flush=True)


def main():
    tools = [tool for tool in ("jitcache", "torch", "cupy", "pycuda") if importlib.util.find_spec(tool)]
    rows = {tool: rows_of(tool) for tool in tools}
    for row in rows["jitcache"]:
        rounds = [{tool: microseconds(*rows[tool][row]) for tool in tools} for _ in range(ROUNDS)]
        show(row, {tool: statistics.median(each[tool] for each in rounds) for tool in tools}, "µs")
    compilers = [tool for tool in tools if tool in ("jitcache", "pycuda")]
    for operation in ("a + a", "sum", "scan"):
        times = {tool: 1000 * statistics.median(first_use(tool, operation) for _ in range(3)) for tool in compilers}
        show(f"first {operation}", times, "ms")


if __name__ == "__main__":
    print(time_first_use(*sys.argv[1:])) if sys.argv[1:] else main()
