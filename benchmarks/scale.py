"""That costs do not grow with the cache, and grow no faster than the source. Needs no GPU.

python benchmarks/scale.py
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

from jitcache.cache.storage import format
from jitcache.cache.storage.disk import DiskStore

_BUILD = """
import re, sys, time
from jitcache import build
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
row = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, // sixteen more\\n"
text = "__device__ const char table[] = {\\n" + row * (int(sys.argv[1]) // len(row)) + "};\\n"
text += "__global__ void k(char *x) { *x = table[threadIdx.x]; }"
before, start = peak(), time.perf_counter()
build(text, arch="sm_90")
print(time.perf_counter() - start, peak() - before)
"""


def filled(folder, count):
    store = DiskStore(os.path.join(folder, str(count)), max_size=5 << 30)
    keys = [format.make_key([str(index)]) for index in range(count)]
    for key in keys:
        store.put("entries", key, bytes(3000))
    return store, keys


def micros(action, keys):
    start = time.perf_counter()
    for key in keys:
        if not action(key):
            raise SystemExit("the cache failed")
    return (time.perf_counter() - start) / len(keys) * 1e6


def entries(folder):
    stores = {count: filled(folder, count) for count in (1_000, 100_000)}
    samples = {(count, what): [] for count in stores for what in ("hit", "store")}
    for _ in range(15):
        for count, (store, keys) in stores.items():
            new = [os.urandom(16).hex() for _ in range(20)]
            samples[count, "hit"].append(micros(lambda key, s=store: s.get("entries", key), random.sample(keys, 100)))
            samples[count, "store"].append(micros(lambda key, s=store: s.put("entries", key, bytes(3000)), new))
    print(f"{'one entry, µs':16}{'at 1,000':>10}{'at 100,000':>12}{'ratio':>8}")
    for what in ("hit", "store"):
        small, large = (statistics.median(samples[count, what]) for count in stores)
        print(f"  {what:14}{small:10.1f}{large:12.1f}{large / small:8.2f}")


def sources(folder):
    def run(size):
        environment = {**os.environ, "JITCACHE_CACHE_DIR": os.path.join(folder, "sources")}
        done = subprocess.run(
            [sys.executable, "-c", _BUILD, str(size)], env=environment, check=True, stdout=subprocess.PIPE
        )
        return list(map(float, done.stdout.split()))

    run(1000)
    print(f"\n{'a source of':16}{'1 MiB':>10}{'10 MiB':>12}{'ratio':>8}")
    for what in ("miss", "hit"):
        small, large = run(1 << 20), run(10 << 20)
        for unit, first, second in zip(("s", "MiB"), small, large, strict=True):
            print(
                f"  {what + ', ' + unit:14}{first:10.3f}{second:12.3f}{second / first if first else float('nan'):8.1f}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        entries(scratch)
        sources(scratch)
