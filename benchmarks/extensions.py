"""`load_inline` beside torch's: the first build, an edit, a process's first hit, and a call.

    python benchmarks/extensions.py [PROGRAMS]

Each build runs in a new process, which has imported torch and started CUDA. Its time includes importing the function.
PROGRAMS is a JSON file with a list of the keyword arguments of other calls, whose edits are timed too. They run side by
side, one for every two cores. With no GPU, calls are not timed. This needs a torch for CUDA, and ninja.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SMALL = {
    "name": "small",
    "cpp_sources": "torch::Tensor add(torch::Tensor x, torch::Tensor y);",
    "cuda_sources": """
__global__ void add_kernel(const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + y[i];
}
torch::Tensor add(torch::Tensor x, torch::Tensor y) {
    auto out = torch::empty_like(x);
    int n = x.numel();
    add_kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), out.data_ptr<float>(), n);
    return out;
}""",
    "functions": ["add"],
}
MODULES = {"jitcache": "jitcache.cpp_extension", "torch": "torch.utils.cpp_extension"}
PROCESS = """
import importlib, json, sys, time, torch
module, arguments = sys.argv[1], json.load(sys.stdin)
if torch.cuda.is_available():
    torch.ones(1, device="cuda")
started = time.perf_counter()
importlib.import_module(module).load_inline(**arguments)
print(time.perf_counter() - started)
"""


def edited(call, number):
    source = call["cuda_sources"]
    edit = f"\n__global__ void edited(int* x) {{ *x = {number}; }}"
    return call | {"cuda_sources": source + edit if isinstance(source, str) else [*source, edit], "verbose": False}


def folders(folder):
    arch = {} if torch.cuda.is_available() else {"TORCH_CUDA_ARCH_LIST": "9.0"}
    return {"JITCACHE_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/torchs", **arch}


def seconds(tool, call, folder):
    command = [sys.executable, "-c", PROCESS, MODULES[tool]]
    done = subprocess.run(
        command, input=json.dumps(call), env=os.environ | folders(folder), text=True, stdout=-1, check=True
    )
    return float(done.stdout.split()[-1])


def time_builds(call, folder, edits):
    """For each tool, the first build, the median of its `edits`, and a hit."""
    figures = {}
    for tool in MODULES:
        first, *later = (seconds(tool, edited(call, number), folder) for number in range(edits[tool] + 1))
        hits = [seconds(tool, edited(call, edits[tool]), folder) for _ in range(edits[tool] if call is SMALL else 0)]
        figures[tool] = (first, statistics.median(later), statistics.median(hits or [0]))
    return figures


def report(title, ours, torchs, unit, least):
    ratio = torchs / ours
    verdict = f", target {least}, {'met' if ratio >= least else 'MISSED'}" if least else ""
    print(f"{title:40}jitcache {ours:8.2f} {unit:2}  torch {torchs:8.2f} {unit:2}  {ratio:6.2f} times sooner{verdict}")


def time_calls(folder, edits, rounds=100, batch=400):
    os.environ.update(folders(folder))
    modules = {tool: __import__(name, fromlist=["load_inline"]) for tool, name in MODULES.items()}
    functions = {tool: module.load_inline(**edited(SMALL, edits[tool])).add for tool, module in modules.items()}
    x, times = torch.ones(256, device="cuda"), {tool: [] for tool in MODULES}
    for _ in range(rounds):
        for tool in random.sample(list(MODULES), 2):
            torch.cuda.synchronize()
            times[tool].append(timeit.timeit("add(x, x)", globals={"add": functions[tool], "x": x}, number=batch))
    ours, torchs = (statistics.median(each) / batch * 1e6 for each in times.values())
    report("a call that allocates and launches", ours, torchs, "µs", 1)


def main(programs):
    edits = {"jitcache": 3, "torch": 1}
    with tempfile.TemporaryDirectory() as folder:
        small = time_builds(SMALL, f"{folder}/small", edits)
        with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1)) as pool:
            others = list(pool.map(lambda at: time_builds(programs[at], f"{folder}/{at}", edits), range(len(programs))))
        ours, torchs = small.values()
        report("the first build, in an empty cache", ours[0], torchs[0], "s", 10)
        report("a build after an edit", ours[1], torchs[1], "s", 50)
        report("a process's first hit (target 20 ms)", 1000 * ours[2], 1000 * torchs[2], "ms", None)
        if others:
            middle = sorted(others, key=lambda each: each["torch"][1] / each["jitcache"][1])[(len(others) - 1) // 2]
            report(
                f"an edit, at the median of {len(others)} programs", middle["jitcache"][1], middle["torch"][1], "s", 50
            )
        if torch.cuda.is_available():
            time_calls(f"{folder}/small", edits)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()) if sys.argv[1:] else [])
