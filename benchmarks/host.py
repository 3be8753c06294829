"""Host code beside tvm-ffi and bare `nvcc -shared`: an edit, a process's first hit, and a call.

    python benchmarks/host.py [ROUNDS]

Each build runs in a new process, which has imported the tool. Its time ends with the first call's return. With no GPU,
it ends with the loading, and calls are not timed. tvm-ffi is left out if it is not installed.
"""

import importlib.util
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import jitcache.driver
from jitcache.runtime.cuda.api import has_gpu

KERNEL = """
__global__ void add_kernel(const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + y[i] * EDIT;
}
"""
LAUNCHER = KERNEL + """
extern "C" void run(const float* x, const float* y, float* out, int n) {
    add_kernel<<<(n + 255) / 256, 256>>>(x, y, out, n);
}
"""  # fmt: skip
FOR_TVM = "#include <tvm/ffi/extra/c_env_api.h>" + KERNEL + """
void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y, tvm::ffi::TensorView out, int n) {
    auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(x.device().device_type, x.device().device_id));
    add_kernel<<<(n + 255) / 256, 256, 0, stream>>>((float*)x.data_ptr(), (float*)y.data_ptr(), (float*)out.data_ptr(), n);
}
"""  # fmt: skip  # noqa: E501
SORT = """
#include <cub/device/device_radix_sort.cuh>
extern "C" int run(const float* x, float* scratch, float* out, int n) {
    size_t bytes = 4096 - EDIT % 1024;
    return cub::DeviceRadixSort::SortKeys(scratch, bytes, x, out, n);
}
"""
#: The launcher again, with the same loop in C++ and some functions whose calls need more than a launch's.
CALLS = "#include <optional>\n#include <string>\n#include <vector>\n" + LAUNCHER + """
void loop(const float* x, const float* y, float* out, int n, int count) { while (count--) run(x, y, out, n); }
int with_result(const float* x, const float* y, float* out, int n) { run(x, y, out, n); return n; }
template <class T> void generic(const T* x, const T* y, T* out, int n = 256) { run(x, y, out, n); }
void with_containers(const float* x, const float* y, float* out, const std::vector<int>& shape, const std::string& mode,
                     std::optional<int> limit = {}) { run(x, y, out, shape[0]); }
"""  # fmt: skip
#: What each tool's process does with `source`, `arch` and `folder`. The first line is not timed.
BUILDS = {
    "jitcache": """import jitcache; jitcache.HostModule
run = jitcache.HostModule(source, arch=arch).get_function("run")""",
    "bare nvcc": """import ctypes, subprocess
open(f"{folder}/bare.cu", "w").write(source)
subprocess.run(f"nvcc -shared -Xcompiler -fPIC -gencode arch=compute_{arch},code=sm_{arch} {folder}/bare.cu "
               f"-o {folder}/bare.so".split(), check=True)
library = ctypes.CDLL(f"{folder}/bare.so")
run = lambda *args: library.run(*(ctypes.c_void_p(each.data_ptr()) for each in args[:3]), args[3])""",
    "tvm-ffi": """import tvm_ffi.cpp
run = tvm_ffi.cpp.load_inline(name="edited", cuda_sources=source, functions=["run"]).run""",
}
PROCESS = """
import sys, time
source, arch, folder, has_gpu = sys.argv[1:]
if has_gpu:
    import torch
    x, y, out = (torch.ones(1024, device="cuda") for _ in range(3))
    torch.cuda.synchronize()
{}
started = time.perf_counter()
{}
loaded = time.perf_counter()
if has_gpu:
    run(x, y, out, 256)
print(loaded - started, time.perf_counter() - started)
"""
N, BATCH = 256, 400
HAS_TVM = importlib.util.find_spec("tvm_ffi") is not None
edits = itertools.count(int(time.time()) % 100_000)


def in_new_process(tool, source, arch, folder):
    """The seconds until a function is loaded, and until its first call has returned."""
    environ = {"JITCACHE_CACHE_DIR": f"{folder}/ours", "TVM_FFI_CACHE_DIR": f"{folder}/tvm"}
    environ["TVM_FFI_CUDA_ARCH_LIST"] = f"{arch[:-1]}.{arch[-1]}"
    program = PROCESS.format(*BUILDS[tool].split("\n", 1))
    command = [sys.executable, "-c", program, source, arch, folder, "yes" * has_gpu()]
    printed = subprocess.run(command, env=os.environ | environ, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(word) for word in printed.split()[-2:]]


def report(title, unit, figures, targets):
    print(f"\n{title}")
    for name, figure in figures.items():
        print(f"  {name:44}{figure:9.2f} {unit}")
    ours = next(iter(figures.values()))
    for name, most in targets.items():
        if name in figures:
            ratio = ours / figures[name]
            print(f"  over {name}: {ratio:.2f}, target {most}, {'met' if ratio <= most else 'MISSED'}")


def time_builds(arch, rounds):
    launchers = {"jitcache": LAUNCHER, "bare nvcc": LAUNCHER} | ({"tvm-ffi": FOR_TVM} if HAS_TVM else {})
    cases = (
        ("a launcher, after an edit", launchers, {"bare nvcc": 0.4, "tvm-ffi": 0.4}),
        ("a CUB sort, after an edit", {"jitcache": SORT, "bare nvcc": SORT}, {"bare nvcc": 0.5}),
    )
    for title, sources, targets in cases:
        with tempfile.TemporaryDirectory() as folder:
            times = {tool: [] for tool in sources}
            for edit in itertools.islice(edits, rounds + 1):
                for tool, source in sources.items():
                    times[tool].append(1000 * in_new_process(tool, source.replace("EDIT", str(edit)), arch, folder)[1])
            figures = {tool: statistics.median(each[1:]) for tool, each in times.items()}
            report(title, "ms", figures | {"jitcache, in an empty cache": times["jitcache"][0]}, targets)
            again = sources["jitcache"].replace("EDIT", str(edit))
            hits = [in_new_process("jitcache", again, arch, folder) for _ in range(rounds)]
            loaded, called = (1000 * statistics.median(each) for each in zip(*hits, strict=True))
            print(f"  a process's first hit: {loaded:.1f} ms, target 10; {called:.1f} ms with its first call")


def time_calls(rounds=100):
    import torch

    x, y, out = (torch.ones(N, device="cuda") for _ in range(3))
    module = jitcache.HostModule(CALLS.replace("EDIT", "1"))
    names = {"x": x, "y": y, "out": out, "N": N, "BATCH": BATCH}
    names |= {name: module.get_function(name) for name in ("run", "loop", "with_result", "generic", "with_containers")}
    rows = {
        "jitcache": "run(x, y, out, N)",
        "the loop in C++": "loop(x, y, out, N, BATCH)",
        "jitcache, by name": "run(out=out, x=x, y=y, n=N)",
        "jitcache, a template with a default": "generic(x, y, out)",
        "jitcache, with a result": "with_result(x, y, out, N)",
        "jitcache, with a vector and a string": "with_containers(x, y, out, [N, 1], 'sum')",
    }
    if HAS_TVM:
        import tvm_ffi.cpp

        names["theirs"] = tvm_ffi.cpp.load_inline(
            name="add", cuda_sources=FOR_TVM.replace("EDIT", "1"), functions=["run"]
        )
        names["their_run"], rows["tvm-ffi"] = names["theirs"].run, "their_run(x, y, out, N)"
    timers = {name: timeit.Timer(code, globals=names) for name, code in rows.items()}
    times = {name: [] for name in rows}
    for _ in range(rounds):
        for name, timer in random.sample(list(timers.items()), len(timers)):
            torch.cuda.synchronize()
            times[name].append(timer.timeit(1 if "BATCH" in rows[name] else BATCH) / BATCH * 1e6)
    figures = {name: statistics.median(each) for name, each in times.items()}
    report("a call that launches once, with three torch tensors", "µs", figures, {"the loop in C++": 1.3, "tvm-ffi": 1})


if __name__ == "__main__":
    capability = jitcache.driver.Device(0).compute_capability() if has_gpu() else (9, 0)
    if has_gpu():
        time_calls()
    time_builds("".join(map(str, capability)), int(sys.argv[1]) if sys.argv[1:] else 5)
