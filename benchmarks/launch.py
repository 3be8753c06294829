"""The host's cost of one launch with three arrays and two scalars, beside a C loop and each peer that is installed.

    python benchmarks/launch.py [--json FILE]

Needs a GPU, torch, CuPy and a C compiler. Every row runs the same sum and has its result checked. The rows take turns,
in batches short enough that the driver's queue never fills, and each figure is the median over the batches.
"""

import argparse
import ctypes
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import tempfile
import time
import timeit
from pathlib import Path

import cupy
import numpy as np
import torch
from cuda.bindings.driver import CUtensorMap

import jitcache
from jitcache import driver, gpuarray
from jitcache.runtime.launcher import COMPILED

SOURCE = """
extern "C" __global__ void axpy(float a, const float *x, const float *y, float *out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + y[i];
}"""
#: The same sum, with the other kinds of parameter.
VARIANTS = """
#include <cuda/std/mdspan>
template <class T> using Vector = cuda::std::mdspan<T, cuda::std::dextents<int, 1>, cuda::std::layout_stride>;
struct Job { const float *x, *y; float *out; };
struct alignas(64) Map { unsigned long long opaque[16]; };
#define AXPY(a, X, Y, out, n) { int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) out[i] = a * X[i] + Y[i]; }
__global__ void views(float a, Vector<const float> x, Vector<const float> y, Vector<float> out, int n)
    AXPY(a, x, y, out, n)
__global__ void fields(float a, Job job, int n) AXPY(a, job.x, job.y, job.out, n)
__global__ void mapped(float a, const float *x, const float *y, float *out, int n, const __grid_constant__ Map map)
    AXPY(a, x, y, out, n)
template <class T> __global__ void generic(T a, const T *x, const T *y, T *out, int n) { AXPY(a, x, y, out, n) }
__global__ void optional(float a, const float *x, const float *y, float *out, int n = 256, const float *bias = nullptr,
                         long stride = 0, uint3 sizes = make_uint3(0, 0, 0)) AXPY(a, x, y, out, n)
"""
#: The same sum in templates that are not simply deduced: one that reads a constant, and one whose instances are built.
INSTANCES = """
namespace cute {
template <int N> struct C {};
template <class A, class B> struct tuple;
template <int N> struct tuple<C<N>, int> { int second; };
template <int N> struct tuple<int, C<N>> { int first; };
}
struct Tile {};
__constant__ float one;
#define AXPY { int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) out[i] = a * x[i] + y[i] * FACTOR; }
#define FACTOR one
template <class T> __global__ void constant(T a, const T *x, const T *y, T *out, int n) AXPY
#undef FACTOR
#define FACTOR 1
template <class Stride>
__global__ void tiled(Tile, float a, const float *x, const float *y, float *out, int n, Stride) AXPY
"""
N, BATCH = 256, 400
FLOOR, TORCH, CUPY, PREPARED = "C loop", "jitcache, torch", "jitcache, CuPy", "jitcache, prepared_call"
CUPY_OWN = "CuPy, unchecked"
MDSPANS, TEMPLATE, STRUCT = (
    "jitcache, torch as mdspans",
    "jitcache, torch, deduced template",
    "jitcache, torch in a dict",
)
NAMED, DEFAULTS = "jitcache, torch, by name", "jitcache, torch, four defaults left out"
#: Each row that has a target, the row that it is compared with, and the largest ratio.
TARGETS = (
    (TORCH, FLOOR, 1.15),
    (MDSPANS, FLOOR, 1.3),
    (TEMPLATE, FLOOR, 1.3),
    (STRUCT, FLOOR, 1.5),
    (NAMED, FLOOR, 1.35),
    (DEFAULTS, FLOOR, 1.35),
    (CUPY, CUPY_OWN, 0.8),
    (PREPARED, FLOOR, 1.2),
)


def repeated(statement, **names):
    """A function that runs a statement BATCH times, with no call around each."""
    timer = timeit.Timer(statement, globals=names)
    return lambda: timer.timeit(BATCH)


def c_rows(kernel, tensors, pointers):
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_name("launch_loop.c"), Path(folder, "loop.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", path], check=True)
        loops, cuda, address = ctypes.PyDLL(str(path)), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    first = (cuda.cuLaunchKernel, address(kernel.handle), BATCH, ctypes.c_float(2))
    yield FLOOR, functools.partial(loops.launch_loop, *first, *map(address, pointers), N)
    if capsule := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):
        unwrap = ctypes.PYFUNCTYPE(address, ctypes.py_object, ctypes.c_char_p)
        table = address(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api"))
        rest = (*map(ctypes.py_object, tensors.values()), N, cuda.cuCtxGetId, table)
        yield "C loop, asking torch and the driver", functools.partial(loops.asking_loop, *first, *rest)


def our_rows(module, tensors, arrays, pointers):
    f, plain = module.get_function("axpy"), module.get_function("axpy")
    call = "f(2.0, x, y, out, n, block=256, grid=1)"
    stored = {name: gpuarray.GPUArray(N, np.float32, gpudata=value.data_ptr()) for name, value in tensors.items()}
    x, y, out = pointers
    yield from c_rows(f, tensors, pointers)
    yield TORCH, repeated(call, f=f, n=N, **tensors)
    yield CUPY, repeated(call, f=f, n=N, **arrays)
    yield "jitcache, GPUArray", repeated(call, f=f, n=N, **stored)
    prepared = "f.prepared_call((1, 1), (256, 1, 1), 2.0, x, y, out, n)"
    yield PREPARED, repeated(prepared, f=f.prepare("fPPPi"), n=N, x=x, y=y, out=out)
    yield "jitcache, torch, Python path", repeated(call, f=plain._call, n=N, **tensors)
    raw, scalars = cupy.RawKernel(SOURCE, "axpy"), {"a": np.float32(2), "n": np.int32(N)}
    yield CUPY_OWN, repeated("f((1,), (256,), (a, x, y, out, n))", f=raw, **scalars, **arrays)


def variant_rows(module, tensors, arrays, pointers):
    variants, plain, sizes = jitcache.SourceModule(VARIANTS), module.get_function("axpy"), "block=256, grid=1"
    call, names = "f(2.0, x, y, out, n, {})".format, {"n": N, **tensors}
    yield MDSPANS, repeated(call(sizes), f=variants.get_function("views"), **names)
    yield TEMPLATE, repeated(call(sizes), f=variants.get_function("generic"), **names)
    by_field = f"f(2.0, {{'x': x, 'y': y, 'out': out}}, n, {sizes})"
    yield STRUCT, repeated(by_field, f=variants.get_function("fields"), **names)
    yield "jitcache, torch, threads=", repeated(call("threads=n"), f=plain, **names)
    parsed = json.loads('{"block": [256, 1, 1], "grid": [1, 1]}')
    yield "jitcache, torch, keywords from JSON", repeated(call("**parsed"), f=plain, parsed=parsed, **names)
    looked_up = "m.get_function('generic<float>')" + call(sizes)[1:]
    yield "jitcache, torch, get_function each time", repeated(looked_up, m=variants, **names)
    unchecked = repeated(call(sizes), f=plain, **names | {"x": tensors["x"].view(torch.int32)})
    yield "jitcache, torch, a failed check turned off", functools.partial(with_checks_off, unchecked)
    if torch.cuda.get_device_capability() >= (9, 0):
        maps = {"TensorMap": jitcache.TensorMap(tensors["x"], 4), "CUtensorMap": CUtensorMap()}
        for name, value in maps.items():
            mapped = repeated(call(f"map, {sizes}"), f=variants.get_function("mapped"), map=value, **names)
            yield f"jitcache, torch and a {name}", mapped


def named_rows(module, tensors, arrays, pointers):
    variants, names, sizes = jitcache.SourceModule(VARIANTS), {"n": N, **tensors}, "block=256, grid=1"
    by_name, plain = f"f(out=out, x=x, y=y, a=2.0, n=n, {sizes})", f"f(2.0, x, y, out, n, {sizes})"
    yield NAMED, repeated(by_name, f=module.get_function("axpy"), **names)
    yield DEFAULTS, repeated(f"f(2.0, x, y, out, {sizes})", f=variants.get_function("optional"), **names)
    yield "jitcache, torch, template, by name", repeated(by_name, f=variants.get_function("generic"), **names)
    bound = f"f.bind(T='float'){plain[1:]}"
    yield "jitcache, torch, bind each time", repeated(bound, f=variants.get_function("generic"), **names)
    built = ["tiled<cute::tuple<cute::C<1>, int>>", "tiled<cute::tuple<int, cute::C<1>>>"]
    assigned, exposed = (jitcache.SourceModule(INSTANCES, name_expressions=built) for _ in range(2))
    assigned.variables["one"] = 1
    driver.memcpy_htod(exposed.get_global("one")[0], np.float32([1]))
    chosen = f"f(2.0, x, y, out, n, (n, 1), {sizes})"
    yield "jitcache, torch, one of two built instances", repeated(chosen, f=assigned.get_function("tiled"), **names)
    yield "jitcache, torch, instance with a constant", repeated(plain, f=assigned.get_function("constant"), **names)
    yield "jitcache, torch, the same after get_global", repeated(plain, f=exposed.get_function("constant"), **names)


def with_checks_off(batch):
    os.environ["JITCACHE_CHECK"] = "off"
    batch()
    del os.environ["JITCACHE_CHECK"]


def pycuda_rows(module, tensors, arrays, pointers):
    import pycuda.autoprimaryctx
    import pycuda.driver

    f = pycuda.driver.module_from_buffer(module.artifact.image).get_function("axpy")
    call, scalars = "f(a, x, y, out, n, block=(256, 1, 1), grid=(1, 1))", {"a": np.float32(2), "n": np.int32(N)}
    x, y, out = pointers
    yield "PyCUDA, torch, unchecked", repeated(call, f=f, **scalars, **tensors)
    yield "PyCUDA, CuPy, unchecked", repeated(call, f=f, **scalars, **arrays)
    prepared = "f.prepared_call((1, 1), (256, 1, 1), 2.0, x, y, out, n)"
    yield "PyCUDA, prepared_call", repeated(prepared, f=f.prepare("fPPPi"), n=N, x=x, y=y, out=out)


def cuda_core_rows(module, tensors, arrays, pointers):
    from cuda.core import Device, LaunchConfig, ObjectCode, launch

    device = Device()
    device.set_current()
    code = ObjectCode.from_cubin(module.artifact.image)
    names = {"launch": launch, "stream": device.default_stream, "config": LaunchConfig(grid=1, block=256), "code": code}
    call = "launch(stream, config, f, a, x.data_ptr(), y.data_ptr(), out.data_ptr(), n)"
    scalars = {"a": np.float32(2), "n": np.int32(N)}
    yield "cuda.core, data_ptr(), unchecked", repeated(call, f=code.get_kernel("axpy"), **names, **scalars, **tensors)


def triton_rows(module, tensors, arrays, pointers):
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def axpy(a, x, y, out, n):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + i, a * tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)

    yield "Triton", repeated("f[(1,)](2.0, x, y, out, n)", f=axpy, n=N, **tensors)


def measure(rounds=200):
    """Microseconds for one launch, by row."""
    tensors = {name: torch.rand(N, device="cuda") for name in ("x", "y", "out")}
    arrays = {name: cupy.asarray(value) for name, value in tensors.items()}
    inputs = (jitcache.SourceModule(SOURCE), tensors, arrays, [value.data_ptr() for value in tensors.values()])
    rows = dict(our_rows(*inputs)) | dict(variant_rows(*inputs)) | dict(named_rows(*inputs))
    for package, peer in (("pycuda", pycuda_rows), ("cuda.core", cuda_core_rows), ("triton", triton_rows)):
        if importlib.util.find_spec(package):
            rows.update(peer(*inputs))
        else:
            print(f"{package} is not installed, and is left out")
    for name, batch in rows.items():
        tensors["out"].zero_()
        batch()
        torch.testing.assert_close(tensors["out"], 2 * tensors["x"] + tensors["y"], msg=f"{name} gave a wrong result")
    samples = {name: [] for name in rows}
    for _ in range(rounds):
        for name, batch in rows.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            batch()
            samples[name].append((time.perf_counter() - start) / BATCH * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    destination = parser.parse_args().json
    figures, gpu = measure(), driver.Context.get_device().name()
    print(f"{gpu}; the compiled launch path is {'in use' if COMPILED else 'NOT built'}\n")
    print(f"{'launch':44}{'µs':>7}{'/ C loop':>10}")
    for name, micros in figures.items():
        print(f"{name:44}{micros:7.2f}{micros / figures[FLOOR]:10.2f}")
    print()
    for ours, peer, target in TARGETS:
        ratio = figures[ours] / figures[peer]
        print(f"{ours} / {peer}: {ratio:.2f}, target {target}, {'met' if ratio <= target else 'MISSED'}")
    if destination:
        destination.write_text(json.dumps({"gpu": gpu, "microseconds": figures}, indent=1))


if __name__ == "__main__":
    main()
