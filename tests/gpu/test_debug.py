"""Debug mode. tests/modules/test_debug.py runs this file on the stand-in too, with the kernels compiled for the CPU."""

import functools
import os
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import python

import jitcache
from jitcache import In, InOut, KernelError, Out, Strided, driver, gpuarray

pytestmark = pytest.mark.gpu
on_a_real_gpu = pytest.mark.skipif("STANDIN_LOG" in os.environ, reason="the stand-in cannot do this")

SOURCE = r"""
#define I (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void poke(float *y, long at) { y[at] = 7; }
__global__ void poke4(float4 *y, long at) { y[at].z = 7; }
__global__ void sneak(const float *x, float *y, int at) { const_cast<float *>(x)[at] = 7; y[0] = 1; }
__global__ void peek(const float *x, float *y, int at) { y[0] = x[at]; }
__global__ void loose(float *x, float *y) { y[I] = 2 * x[I]; }
__global__ void chain(const float *x, float *y, int n) { for (int i = 0; i < n; i++) y[i] = x[i] + 1; }
__global__ void offset(const char *x, int *out) { *out = size_t(x) % 512; }
__global__ void every(const float *x, float *y, int step) { y[I * step] = x[I * step] + 1; }
struct Job { const float *x; float *ys[2]; int n; };
__global__ void run(Job job) { job.ys[1][job.n] = job.x[0]; }
__global__ void publish(float *x, float **table, unsigned long long *number) { *table = x + 1; *number = size_t(x + 2); }
__global__ void through(float **table, float *x, float *out) { **table = 5; *out = x[1]; }
__global__ void deep(float ***table, float *x, float *out) { ***table = 5; *out = x[1]; }
__global__ void fill(float *begin, float *end) { for (volatile float *x = begin; x < end; x++) *x = 3; }
#define OF(T, name) \
    __global__ void copy_##name(const T *x, T *y) { y[I] = x[I]; } \
    __global__ void scale_##name(T *y) { y[I] *= 3; }
OF(float, float32) OF(double, float64) OF(unsigned char, uint8) OF(short, int16) OF(long, int64)
"""


@pytest.fixture(autouse=True)
def debug(monkeypatch):
    monkeypatch.setenv("JITCACHE_DEBUG", "1")


@functools.cache
def module():
    return jitcache.SourceModule(SOURCE)


def call(name, *args, block=1, **options):
    return module().get_function(name)(*args, block=block, **options)


def caught(*args, **options):
    with pytest.raises(KernelError) as info:
        call(*args, **options)
    assert info.value.code is None and info.value.kernel == args[0]
    return info.value


def ramp(n):
    return gpuarray.to_gpu(np.arange(n, dtype="f4"))


@pytest.mark.parametrize("at", [10, 11, 5000, -1, -5000])
def test_a_write_outside_is_named_and_harms_nothing(at):
    whole = ramp(20_000)
    error = caught("poke", whole[9000:9010], at)
    side = "past the end" if at > 0 else "before the start"
    assert f"poke wrote outside argument 1 (float* y): y[{at}] is {side} of its 10 elements." in str(error)
    assert (error.parameter, error.index) == ("y", at)
    assert (whole.get() == np.arange(20_000)).all()
    call("poke", whole[9000:9010], 9)  # The context lives on.
    assert whole.get()[9008:9011].tolist() == [9008, 7, 9010]


def test_the_error_shows_the_launch_and_can_be_pickled():
    error = caught("copy_float32", ramp(6).reshape(2, 3), ramp(6), block=4, grid=2)
    assert str(error).splitlines()[1:5] == [
        "The launch of copy_float32(const float* x, float* y)",
        "  grid=(2, 1, 1), block=(4, 1, 1)",
        "  x: a jitcache.GPUArray of float32, shape (2, 3)",
        "  y: a jitcache.GPUArray of float32, shape (6,)",
    ]
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.kernel, copy.parameter, copy.index) == (str(error), "copy_float32", "y", 6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int16", "int64"])
def test_an_overrun_shows_though_it_only_copies_or_scales_the_poison(dtype):
    x, y = (gpuarray.to_gpu(np.ones(7, dtype)) for _ in range(2))
    assert caught(f"copy_{dtype}", x, y, block=8).index == 7
    if "STANDIN_LOG" not in os.environ or dtype != "float32":  # Unlike a GPU, a CPU keeps a float NaN's payload.
        assert caught(f"scale_{dtype}", y, block=8).index == 7


def test_the_index_counts_the_parameters_elements():
    assert caught("poke4", ramp(8), 2).index == 2


@pytest.mark.parametrize(
    "kind", ["allocation", "InOut", "Out", "pinned", "empty view", "prepared", "timed", "benchmark"]
)
def test_any_array_and_any_way_to_launch(kind):
    host, poke = np.zeros(4, "f4"), module().get_function("poke")
    launch = {
        "allocation": lambda at: poke(driver.mem_alloc(16), at, block=1),
        "InOut": lambda at: poke(InOut(host), at, block=1),
        "Out": lambda at: poke(Out(host), at, block=1),
        "pinned": lambda at: poke(driver.pagelocked_zeros(4, "f4"), at, block=1),
        "empty view": lambda at: poke(driver.pagelocked_zeros(4, "f4")[: 4 * (at < 4)], at, block=1),
        "prepared": lambda at: poke.prepare("Pl").prepared_call(1, 1, ramp(4).gpudata, at),
        "timed": lambda at: poke(ramp(4), at, block=1, time_kernel=True),
        "benchmark": lambda at: poke.benchmark(ramp(4), at, block=1, repeat=2),
    }[kind]
    for _ in range(2):  # The second call would take the compiled path.
        launch(3)
    assert host[3] == 7 * kind.endswith("Out")
    with pytest.raises(KernelError, match=r"y\[4\] is past the end"):
        launch(4)


def test_a_field_is_named():
    error = caught("run", {"x": ramp(1), "ys": [ramp(9), ramp(3)], "n": 3})
    assert (error.parameter, error.index) == ("job.ys[1]", 3)


def test_a_write_through_const():
    x, y = ramp(4), ramp(4)
    error = caught("sneak", x, y, 2)
    assert "sneak wrote to x[2], although argument 1 (const float* x) is const" in str(error)
    assert x.get().tolist() == y.get().tolist() == [0, 1, 2, 3]
    call("sneak", x, x, 2)  # The other parameter may write there.
    assert x.get().tolist() == [1, 1, 7, 3]
    assert caught("sneak", x, x[:2], 3).parameter == "x"


def test_a_stray_read_gives_nan():
    out = ramp(1)
    call("peek", ramp(9)[:4], out, 4)
    assert np.isnan(out.get()[0])


def test_overlapping_arguments_still_alias():
    x = gpuarray.zeros(6, "f4")
    call("chain", x[:5], x[1:], 5)
    assert x.get().tolist() == [0, 1, 2, 3, 4, 5]
    assert caught("chain", x[:5], x[1:], 6).index == 5


def test_alignment_is_kept():
    x, out = gpuarray.zeros(600, "u1"), gpuarray.zeros(1, "i4")
    call("offset", x[300:], out)
    assert out.get()[0] == (x.ptr + 300) % 512


def test_the_gaps_of_a_strided_array_are_guarded():
    x = ramp(8)
    call("every", Strided(x[::2]), Strided(x[1::2]), 2, block=4)
    assert x.get().tolist() == [0, 1, 2, 3, 4, 5, 6, 7]
    call("every", Strided(x[1::2]), Strided(x[::2]), 2, block=4)
    assert x.get().tolist() == [2, 1, 4, 3, 6, 5, 8, 7]
    call("poke", Strided(x[::-2]), -2)
    assert x.get().tolist() == [2, 1, 4, 3, 6, 7, 8, 7]
    assert "y[3] is in a gap between its elements" in str(caught("poke", Strided(x.reshape(2, 4)[:, :3]), 3))
    assert "wrote to x[0], although" in str(caught("every", Strided(x[1::2]), Strided(x[::2]), 1, block=2))


def test_an_address_that_a_kernel_stores_is_the_originals():
    x, table, number = ramp(4), gpuarray.zeros(1, np.uintp), gpuarray.zeros(1, np.uint64)
    call("publish", x, table, number)
    assert (table.get()[0], number.get()[0]) == (x.ptr + 4, x.ptr + 8)


def test_a_table_of_other_arrays_leaves_the_guards_on(messages):
    x = ramp(4)
    table = In(np.array([x.ptr + 8], np.uintp))  # It points to the neighbour.
    call("through", table, x[:2], ramp(1))
    assert x.get().tolist() == [0, 1, 5, 3] and not messages("not guarded")


def test_an_array_that_is_reached_another_way_is_not_copied(messages):
    x, out = ramp(4), ramp(1)
    call("through", In(np.array([x.ptr + 4], np.uintp)), x, out)
    assert (x.get().tolist(), out.get()[0], messages("x is not guarded")) == ([0, 5, 2, 3], 5, 1)
    table = gpuarray.to_gpu(np.array([x.ptr + 4], np.uintp))
    for name, route in (("through", table.ptr), ("deep", In(np.array([table.ptr], np.uintp)))):
        call(name, route, x.fill(0), out.fill(0))
        assert out.get()[0] == 5
    empty = {"data": (x.ptr + 16, False), "shape": (0,), "typestr": "<f4", "version": 3}
    for end in (x.ptr + 16, types.SimpleNamespace(__cuda_array_interface__=empty)):
        call("fill", x.fill(0), end)
        assert x.get().tolist() == [3] * 4


@on_a_real_gpu
def test_an_address_in_a_device_variable():
    kept = jitcache.SourceModule("""
    __device__ float *kept;
    __global__ void keep(float *x) { kept = x; }
    __global__ void use(volatile float *x) { *kept = 4; x[1] = x[0]; }""")
    x = ramp(2)
    for name in ("keep", "use"):
        kept.get_function(name)(x, block=1)
    assert x.get().tolist() == [4, 4]


def test_a_prepared_pointer_of_unknown_type_may_be_written():
    x = ramp(2)
    untyped = jitcache.load(module().artifact.image).get_function("poke").prepare("Pl")
    untyped.prepared_call(1, 1, x.gpudata, 1)
    assert x.get().tolist() == [0, 7]
    with pytest.raises(KernelError, match="wrote outside"):
        untyped.prepared_call(1, 1, x.gpudata, 2)


def test_threads_that_update_one_array_lose_nothing():
    x = gpuarray.zeros(1, "f4")
    call("loose", x, x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: call("chain", x, x, 1), range(200)))
    assert x.get()[0] == 200


@pytest.fixture
def zeros(torch, monkeypatch):
    if "STANDIN_LOG" in os.environ:
        monkeypatch.setenv("STANDIN_MANAGED", "1")
    return functools.partial(torch.zeros, device="cpu" if "STANDIN_LOG" in os.environ else "cuda")


def test_autograd_notices_a_tensor_that_is_written(torch, zeros):
    weight, x, y = zeros(4).requires_grad_(), zeros(4) + 1, zeros(4)
    of_x, of_y = (weight * x).sum(), (weight * y).sum()
    call("loose", x, y, block=4)
    assert (x._version, y._version, y.tolist()) == (0, 1, [2] * 4)
    of_x.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_y.backward()
    call("fill", y, y.data_ptr() + 16)  # It is not guarded.
    assert y._version == 2
    with torch.inference_mode():
        call("loose", x, inference := zeros(4), block=4)
    assert inference.tolist() == [2] * 4


def test_a_neighbouring_tensor_is_unharmed(zeros):
    tensors = [zeros(128) for _ in range(8)]
    assert caught("copy_float32", zeros(256) + 1, tensors[3], block=256).index == 128
    assert not any(tensor.any() for tensor in tensors)


def test_under_torch_compile(torch, zeros):
    import jitcache.torch  # noqa: F401

    copy = module().get_function("copy_float32")

    @torch.compile(fullgraph=True, backend="aot_eager" if "STANDIN_LOG" in os.environ else "inductor")
    def copied(x, threads):
        copy(x, out := torch.empty_like(x), block=threads)
        return out + 1

    assert copied(zeros(8), 8).tolist() == [1] * 8
    with pytest.raises(KernelError, match=r"y\[8\]"):
        copied(zeros(8), 9)


def test_under_jax(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setenv("STANDIN_MANAGED", "1")
    loose = module().get_function("loose")
    x = jax.numpy.arange(6.0).reshape(2, 3)

    def doubled(x, threads=6):
        return jitcache.jax.call(loose, x, jax.ShapeDtypeStruct(x.shape, x.dtype), block=threads)

    for function in (doubled, jax.jit(doubled)):
        same, twice = function(x)
        assert (same == x).all() and (twice == 2 * x).all()
    with pytest.raises(Exception, match=r"KernelError: loose wrote outside .* y\[6\] is past the end"):
        jax.block_until_ready(doubled(x, 7))


@on_a_real_gpu
def test_a_capture_is_neither_waited_for_nor_copied(torch):
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    call("poke", x, 0)
    with torch.cuda.graph(graph):
        call("poke", x, 1)
    assert x.tolist() == [7, 0, 0, 0]
    graph.replay()
    assert x.tolist() == [7, 7, 0, 0]


@on_a_real_gpu
def test_a_config_that_overruns_cannot_win(cache):
    source = "__global__ void ones(float *y, int n) { for (int i = threadIdx.x; i < n + OVER; i += 32) y[i] = 1; }"
    ones = jitcache.autotune(source, "ones", {"OVER": [1, 0]}, lambda *_: {"block": 32})
    whole = gpuarray.zeros(101, "f4")
    with pytest.warns(jitcache.TuningWarning, match=r"1 of 2 configs write where they must not.*y\[100\]"):
        ones(whole[:100], 100)
    assert ones.best == {"OVER": 0} and whole.get().tolist() == [1] * 100 + [0]


FAULTS = """
import sys, jitcache
module = jitcache.SourceModule(r\"""#include <cassert>
#include <cuda/std/mdspan>
#include <cuda/std/span>
__global__ void fine(float *x, int n) {}
__global__ void wild(float *x, int n) { x[1L << 40] = n; }
__global__ void checked(float *x, int n) {
    assert(n < 3 && "too many");
}
__global__ void span(cuda::std::span<float> x, int n) { x[n] = 1; }
__global__ void mdspan(cuda::std::mdspan<float, cuda::std::dextents<int, 1>> x, int n) { x(n) = 1; }
\""")
x = jitcache.gpuarray.zeros(3, "f4")
try:
    for name in ("fine", "fine", sys.argv[1]):
        module.get_function(name)(x, 3, block=2)
    x.get()
except jitcache.KernelError as error:
    print(error.__traceback__.tb_lineno, error.kernel, error.code, error)
"""


@on_a_real_gpu
@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wild", "wild faulted: an illegal memory access"),
        ("checked", 'kernel.cu:7: assertion `n < 3 && "too many"` failed in block [0,0,0], thread ['),
        ("checked", '\n    assert(n < 3 && "too many");\n'),
        ("span", "index out of range` failed"),
        ("mdspan", "out of bounds access` failed"),
    ],
)
def test_a_fault_is_raised_by_its_launch(name, words, backend):
    done = python(FAULTS, name, JITCACHE_BACKEND=backend)
    assert done.stdout.startswith(f"17 {name} {700 if name == 'wild' else 710} ") and words in done.stdout
    assert "block=(2, 1, 1)\n  x: a jitcache.GPUArray of float32, shape (3,)\n  n: the int 3\n" in done.stdout
    assert ("Assertion" in done.stderr) == (name != "wild")


@on_a_real_gpu
def test_without_debug_mode_a_fault_names_the_last_kernels():
    done = python(FAULTS, "wild", JITCACHE_DEBUG=None)
    assert done.stdout.startswith("18 None 700 ")
    assert "were: wild, fine" in done.stdout and "run with JITCACHE_DEBUG=1" in done.stdout
