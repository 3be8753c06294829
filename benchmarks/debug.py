"""What debug mode costs for a launch, beside a plain launch that is waited for, and one under compute-sanitizer.

python benchmarks/debug.py
"""

import os
import shutil
import statistics
import subprocess
import sys
import time

import peers

SIZES = {"1,024": 1 << 10, "2^20": 1 << 20, "2^26": 1 << 26}
RUNS = 50


def measure():
    """Print the median microseconds of a saxpy of each size."""
    from jitcache import SourceModule, driver, gpuarray

    saxpy = SourceModule(peers.source("saxpy", 0)).get_function("kernel")
    for size in SIZES.values():
        x, y, times = gpuarray.ones(size, "f4"), gpuarray.zeros(size, "f4"), []
        for _ in range(RUNS):
            start = time.perf_counter()
            saxpy(1, x, y, size, threads=size)
            driver.Context.synchronize()
            times.append(time.perf_counter() - start)
        assert (y.get() == RUNS).all()
        print(statistics.median(times) * 1e6)


def main():
    worker = [sys.executable, __file__, "--measure"]
    ways = {"plain": (worker, "0"), "debug mode": (worker, "1")}
    if sanitizer := shutil.which("compute-sanitizer"):
        ways["compute-sanitizer"] = ([sanitizer, "--log-file", os.devnull, *worker], "0")
    print(f"{'µs, and over plain':20}", *(f"{size:>20}" for size in SIZES))
    plain = None
    for name, (command, debug) in ways.items():
        output = subprocess.check_output(command, env=os.environ | {"JITCACHE_DEBUG": debug}, text=True)
        times = list(map(float, output.split()))
        plain = plain or times
        print(f"{name:20}", *(f"{each:12.1f} {each / base:6.1f}x" for each, base in zip(times, plain, strict=True)))


if __name__ == "__main__":
    measure() if sys.argv[1:] else main()
