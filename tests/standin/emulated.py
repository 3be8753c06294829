"""Kernels for the tests of torch and JAX, each with a twin that does its work when the stand-in is the driver."""

import dataclasses
import functools
import os
import struct

import numpy as np
import support

import jitcache
import standin
from standin import floats

#: Whether this process has the stand-in for a driver, so that the frameworks' arrays are on the CPU.
EMULATED = "STANDIN_LOG" in os.environ

SOURCE = r"""
#include <cuda.h>
#include <cuda/std/mdspan>
namespace cs = cuda::std;
#define EACH(i, n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)
#define ONCE(i, n) if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n))

__global__ void twice(const float* x, float* out, int n) { ONCE(i, n) out[i] = 2 * x[i]; }
__global__ void loose(float* x, float* out, int n) { ONCE(i, n) out[i] = 2 * x[i]; }
__global__ void axpy(float a, const float* x, float* y, int n) { ONCE(i, n) y[i] += a * x[i]; }
__global__ void chain(const float* x, float* out, int n) { for (int i = 1; i < n; i++) out[i] = x[i - 1] + 1; }
__global__ void gather(const float* x, int step, float* out, int n) { ONCE(i, n) out[i] = x[i * step]; }
// One thread does it all in order, so the result is defined, and shows, however the arguments overlap.
__global__ void mix(const float* x, int dx, float* y, int dy, float* z, int dz, int n) {
    for (int i = 0; i < n; i++) {
        y[i * dy] += x[(n - 1 - i) * dx] + 1;
        z[i * dz] -= y[i / 2 * dy];
    }
}
template <class T> using Line = cs::mdspan<T, cs::dextents<int, 1>, cs::layout_stride>;
__global__ void blend(Line<const float> x, Line<float> y, Line<float> z) {
    for (int i = 0, n = x.extent(0); i < n; i++) {
        y(i) += x(n - 1 - i) + 1;
        z(i) -= y(i / 2);
    }
}
__global__ void double_in_place(float* x, int n) { ONCE(i, n) x[i] *= 2; }
template <class T, int K = 2> __global__ void times(const T* x, T* out, int n) { ONCE(i, n) out[i] = K * x[i]; }

struct Job { const float* x; float* out; int n; float scale; };
__global__ void run(Job job) { ONCE(i, job.n) job.out[i] = job.scale * job.x[i]; }

using Sizes = cs::dextents<int, 2>;
__global__ void rows(cs::mdspan<const float, Sizes, cs::layout_stride> x, cs::mdspan<float, Sizes, cs::layout_stride> y) {
    EACH(i, x.extent(0)) for (int j = 0; j < x.extent(1); j++) y(i, j) = x(i, j) + i;
}
__global__ void columns(cs::mdspan<const float, Sizes, cs::layout_left> x, cs::mdspan<float, Sizes, cs::layout_left> y) {
    EACH(i, x.extent(0)) for (int j = 0; j < x.extent(1); j++) y(i, j) = x(i, j) + i;
}

// Copies the first 8 by 32 tile of an array.
__global__ void tile(const __grid_constant__ CUtensorMap map, float* out) {
    __shared__ alignas(128) float data[256];
    __shared__ alignas(8) unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(data), bar = __cvta_generic_to_shared(&barrier);
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(bar) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;" ::"r"(bar) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, 0}], [%2];"
                 ::"r"(to), "l"(&map), "r"(bar) : "memory");
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again; }"
                 ::"r"(bar) : "memory");
    for (int i = 0; i < 256; i++) out[i] = data[i];
}
"""
STATEFUL = """
__device__ float total;
__global__ void deposit(const float* x) { total += *x; }
__global__ void withdraw(float* out) { *out = total; total = 0; }
"""
#: On the stand-in, this doubles `x` as `twice` does. So it does on a GPU, while `offset` is 0 and `scale` its default.
WEIGHTED = """
constexpr int BLOCK = 32;
__constant__ float offset;
struct Tag {};
template <class T, bool FLIP> __global__ void twice_plus(const T* x, T* out, int n, Tag, T scale = 2) {
    if (int i = blockIdx.x * BLOCK + threadIdx.x; i < n) out[i] = scale * x[FLIP ? n - 1 - i : i] + offset;
}"""


@dataclasses.dataclass
class Job:
    x: object
    out: object
    n: int
    scale: float


def edited(factor):
    """A kernel that has one name and one signature, whatever it multiplies by."""
    source = f"""
    __global__ void edited(const float* x, float* out, int n) {{ for (int i = 0; i < n; i++) out[i] = {factor} * x[i]; }}
    """
    return jitcache.SourceModule(source).get_function("edited")


def child(program, *arguments, **variables):
    """Run a program that can import this file."""
    paths = f"{support.ROOT / 'tests'}{os.pathsep}{support.environment()['PYTHONPATH']}"
    return support.python(program, *arguments, PYTHONPATH=paths, **variables)


def _scale(factor, x, out, n):
    floats(out, n)[:] = factor * floats(x, n)


def _axpy(a, x, y, n):
    floats(y, n)[:] += a * floats(x, n)


def _chain(x, out, n):
    for i in range(1, n):
        floats(out, n)[i] = floats(x, n)[i - 1] + 1


def _gather(x, step, out, n):
    floats(out, n)[:] = floats(x, n * step)[::step]


def _mix(x, dx, y, dy, z, dz, n):
    x, y, z = (floats(start, (n - 1) * step + 1)[::step] for start, step in ((x, dx), (y, dy), (z, dz)))
    for i in range(n):
        y[i] += x[n - 1 - i] + 1
        z[i] -= y[i // 2]


def _blend(*views):
    (x, n, dx), (y, _, dy), (z, _, dz) = (struct.unpack("Qii", view) for view in views)
    _mix(x, dx, y, dy, z, dz, n)


def _run(job):
    x, out, n, scale = struct.unpack("QQif", job)
    _scale(scale, x, out, n)


def _matrix(data):
    address, height, width, *steps = struct.unpack(f"Q{len(data) // 4 - 2}i", data)
    strides = [4 * step for step in steps or (1, height)]
    return np.lib.stride_tricks.as_strided(floats(address, 1), (height, width), strides)


def _add_row(x, y):
    _matrix(y)[:] = _matrix(x) + np.arange(len(_matrix(x)))[:, None]


_total = []


def _withdraw(out):
    floats(out, 1)[0] = sum(_total)
    _total.clear()


@functools.cache
def module():
    if EMULATED:
        standin.emulate(
            twice=("QQi", functools.partial(_scale, 2)),
            loose=("QQi", functools.partial(_scale, 2)),
            axpy=("fQQi", _axpy),
            chain=("QQi", _chain),
            gather=("QiQi", _gather),
            blend=(["16s"] * 3, _blend),
            mix=("QiQiQii", _mix),
            double_in_place=("Qi", lambda x, n: _scale(2, x, x, n)),
            timesIfLi2=("QQi", functools.partial(_scale, 2)),
            timesIfLi3=("QQi", functools.partial(_scale, 3)),
            run=(["24s"], _run),
            rows=(["24s"] * 2, _add_row),
            columns=(["16s"] * 2, _add_row),
            tile=("QQ", lambda array, out: _scale(1, array, out, 256)),
            deposit=("Q", lambda x: _total.append(floats(x, 1)[0])),
            withdraw=("Q", _withdraw),
        )
    return jitcache.SourceModule(SOURCE)


def kernel(name):
    return module().get_function(name)
