"""Launches on a real GPU, with nothing but NumPy."""

import concurrent.futures
import ctypes
import functools
import gc
import multiprocessing
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
from support import changed

import jitcache
from jitcache import In, InOut, Out, driver, gpuarray

pytestmark = pytest.mark.gpu

SOURCE = """
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
struct Mixed { char tag; double weight; short count; };
__device__ int counter = 7;
__constant__ float table[4];

__global__ void saxpy(float a, const float *x, float *y, size_t n) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
__global__ void scalars(double *out, signed char a, double b, unsigned short c, __half d, long long e, bool f,
                        __nv_bfloat16 g, Mixed h, float4 i, unsigned j, const int *null) {
    double all[] = {(double)a, b, (double)c, __half2float(d), (double)e, (double)f, __bfloat162float(g),
                    h.tag + h.weight * h.count, i.x + i.w, (double)j, (double)!null};
    for (int k = 0; k < 11; k++) out[k] = all[k];
}
__global__ void count(int *total) { atomicAdd(total, 1); }
__global__ void globals(float *out) { out[threadIdx.x] = table[threadIdx.x] * counter; }
__global__ void slow_store(int *out, int value, long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
    *out = value;
}
__global__ void shared_sum(int *out, int n) {
    __shared__ int fixed[256];
    extern __shared__ int room[];
    fixed[threadIdx.x] = 0;
    for (int i = threadIdx.x; i < n; i += 256) room[i] = 1;
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += 256) fixed[threadIdx.x] += room[n - 1 - i];
    __syncthreads();
    atomicAdd(out, fixed[255 - threadIdx.x]);
}
__global__ void __launch_bounds__(128) bounded() {}
__global__ void greedy(double *data, int rounds) {
    double r[64];
#pragma unroll
    for (int i = 0; i < 64; i++) r[i] = data[i * 32 + threadIdx.x];
    while (rounds--)
#pragma unroll
        for (int i = 0; i < 64; i++) r[i] = r[i] * r[(i + 17) % 64] + r[(i + 5) % 64];
#pragma unroll
    for (int i = 0; i < 64; i++) data[i * 32 + threadIdx.x] = r[i];
}
__global__ void reverse_blocks(int *stage, int *out) {
    stage[blockIdx.x] = blockIdx.x;
    cg::this_grid().sync();
    out[blockIdx.x] = stage[gridDim.x - 1 - blockIdx.x];
}
#if __CUDA_ARCH__ >= 900
__global__ void ranks(int *out) { out[blockIdx.x] = cg::this_cluster().block_rank(); }
__global__ void __cluster_dims__(2) paired(int *out) { out[blockIdx.x] = cg::this_cluster().block_rank(); }
__global__ void store_tile(const __grid_constant__ CUtensorMap map) {
    __shared__ alignas(128) int tile[64];
    for (int i = 0; i < 64; i++) tile[i] = i;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%1}], [%2];"
                 :: "l"(&map), "r"(64), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}
#endif
"""
TINY = "__global__ void add(int *x, int by) { *x += by; }"


@functools.cache
def module():
    return jitcache.SourceModule(SOURCE)


def kernel(name):
    return module().get_function(name)


def need_hopper():
    if driver.Context.get_device().compute_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")


def run(code):
    prelude = "import numpy as np\nfrom jitcache import Error, LaunchError, SourceModule, driver, gpuarray\n"
    return subprocess.run([sys.executable, "-c", prelude + textwrap.dedent(code)], capture_output=True, text=True)


@pytest.mark.parametrize("flags", [None, 0, 1])
def test_host_arrays_go_in_and_out_on_any_stream(flags):
    x, y = np.random.default_rng(0).random((2, 1_000_000), np.float32)
    expected, stream = y + 2 * x, None if flags is None else driver.Stream(flags)
    kernel("saxpy")(2.0, In(x), InOut(y), x.size, block=256, grid=4000, stream=stream)
    np.testing.assert_allclose(y, expected, rtol=1e-6)


def test_every_kind_of_value_arrives_on_both_paths():
    class Mixed(ctypes.Structure):
        _fields_ = (("tag", ctypes.c_byte), ("weight", ctypes.c_double), ("count", ctypes.c_short))

    scalars, vector = kernel("scalars"), gpuarray.vec.make_float4(1, 2, 3, 4)
    for _ in range(2):  # The first call goes through Python.
        out = gpuarray.zeros(11)
        scalars(out, -5, 1, 65535, 0.5, -(2**40), True, 3.0, Mixed(1, 2.5, 4), vector, np.int32(-1), None, block=1)
        assert out.get().tolist() == [-5, 1, 65535, 0.5, -(2**40), 1, 3, 11, 5, 2**32 - 1, 1]


def test_globals():
    (table, size), (counter, _) = module().get_global("table"), module().get_global("counter")
    assert size == 16
    assert driver.from_device(counter, 1, np.int32) == [7]
    driver.memcpy_htod(table, np.arange(4, dtype=np.float32))
    out = np.zeros(4, np.float32)
    kernel("globals")(Out(out), block=4)
    assert out.tolist() == [0, 7, 14, 21]
    with pytest.raises(jitcache.LogicError, match="20 bytes would overrun the variable 'table'"):
        driver.memcpy_htod(table, np.zeros(5, np.float32))
    with pytest.raises(jitcache.LogicError, match="variable 'missing'"):
        module().get_global("missing")


@pytest.mark.parametrize("make", [driver.pagelocked_zeros, driver.managed_zeros, "registered"])
def test_pinned_and_managed_arrays_are_reachable(make):
    total = driver.register_host_memory(driver.aligned_zeros(1, "i")) if make == "registered" else make(1, "i")
    kernel("count")(total, block=32, grid=2)
    driver.Context.synchronize()
    assert total[0] == 64
    total.base.free()


def test_ordinary_host_memory_is_refused():
    with pytest.raises(jitcache.ArgumentError, match="pinned or managed"):
        kernel("count")(np.zeros(1, np.int32), block=1)


def test_dynamic_shared_memory_up_to_the_limit():
    shared_sum = kernel("shared_sum")
    room = driver.Context.get_device().max_shared_memory_per_block_optin - shared_sum.shared_size_bytes
    for size in (1024, 1024, 49152, room, room):
        total = gpuarray.zeros(1, np.int32)
        shared_sum(total, size // 4, block=256, shared=size)
        assert total.get()[0] == size // 4
    with pytest.raises(jitcache.LaunchError, match=f"{room + 1} bytes of dynamic and 1024 of static"):
        shared_sum(total, 0, block=256, shared=room + 1)


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("count", {"block": (32, 33)}, "device allows 1024 threads"),
        ("count", {"block": (1, 1, 65)}, "block.z is 65.* 64"),
        ("count", {"block": 1, "grid": (1, 65536)}, "grid.y is 65536.* 65535"),
        ("bounded", {"block": 129}, "__launch_bounds__ allows 128"),
        ("greedy", {"block": 1024}, r"uses \d+ registers"),
    ],
)
def test_a_launch_that_is_too_large_names_the_limit(name, sizes, message):
    function = kernel(name)
    args = {"count": [gpuarray.zeros(1, np.int32)], "bounded": [], "greedy": [gpuarray.zeros(4096), 0]}[name]
    function(*args, block=1)  # So that the compiled path sees the bad one first.
    with pytest.raises(jitcache.LaunchError, match=message):
        function(*args, **sizes)
    driver.Context.synchronize()


def test_occupancy():
    greedy, device = kernel("greedy"), driver.Context.get_device()
    block, grid = greedy.suggest_block_size()
    assert 32 <= block <= greedy.max_threads_per_block < 1024
    assert grid == greedy.max_active_blocks(block) * device.multiprocessor_count
    assert kernel("count").suggest_block_size(limit=64).block <= 64


def test_cooperative_launch():
    reverse, (stage, out) = kernel("reverse_blocks"), (gpuarray.zeros(16, np.int32) for _ in range(2))
    reverse(stage, out, block=32, grid=16, cooperative=True)
    assert out.get().tolist() == list(range(15, -1, -1))
    with pytest.raises(jitcache.LaunchError, match="resident all at once"):
        reverse(*(gpuarray.zeros(100_000, np.int32) for _ in range(2)), block=1024, grid=100_000, cooperative=True)


def test_clusters():
    need_hopper()
    out = gpuarray.zeros(32, np.int32)
    for size in (4, 16):
        kernel("ranks")(out, block=1, grid=32, cluster=size)
        assert out.get().tolist() == [rank % size for rank in range(32)]
    with pytest.raises(jitcache.Error, match="cluster of 32 blocks"):
        kernel("ranks")(out, block=1, grid=32, cluster=32)
    paired = kernel("paired")
    paired(out, block=1, grid=32)
    assert out.get().tolist() == [0, 1] * 16
    with pytest.raises(jitcache.Error, match=r"clusters of \(2, 1, 1\)"):
        paired(out, block=1, grid=3)


def test_a_tensor_map_as_a_grid_constant():
    from cuda.bindings import driver as cu

    need_hopper()
    out, store_tile = gpuarray.zeros(128, np.int32), kernel("store_tile")
    status, tensor_map = cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_INT32, 1, out.ptr,
        [cu.cuuint64_t(128)], [cu.cuuint64_t(512)], [cu.cuuint32_t(64)], [cu.cuuint32_t(1)],
        cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle(0), cu.CUtensorMapL2promotion(0),
        cu.CUtensorMapFloatOOBfill(0),
    )  # fmt: skip
    assert status == 0
    for value in (tensor_map, ctypes.string_at(tensor_map.getPtr(), 128)):
        out.fill(0)
        store_tile(value, block=1)
        assert out.get().tolist() == [0] * 64 + list(range(64))


def test_timing():
    slow, out = kernel("slow_store"), gpuarray.zeros(1, np.int32)
    start = time.perf_counter()
    seconds = slow(out, 1, 20_000_000, block=1, time_kernel=True)
    assert 0.004 < seconds < time.perf_counter() - start  # No GPU's clock reaches 5 GHz.
    timing = slow.benchmark(out, 1, 2_000_000, block=1)
    assert 0.0004 < timing.minimum <= timing.median
    assert 5 <= timing.runs <= 250


def test_eight_threads_that_have_no_context():
    count, total = kernel("count"), gpuarray.zeros(1, np.int32)
    barrier = threading.Barrier(8)

    def work(_):
        assert driver.Context.get_current() is None
        barrier.wait()
        for _ in range(2000):
            count(total, block=2)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert total.get()[0] == 32_000


def test_one_function_in_several_contexts():
    add, first = jitcache.SourceModule(TINY).get_function("add"), gpuarray.zeros(1, np.int32)
    for step in (1, 2, 3):
        add(first, step, block=1)
        context = driver.Device(0).make_context()
        second = gpuarray.zeros(1, np.int32)
        add(second, step, block=1)
        add(second, step, block=1)
        assert second.get()[0] == 2 * step
        context.detach()
    assert first.get()[0] == 6


def test_a_function_is_pickled_to_a_spawned_process():
    slow = kernel("slow_store")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        code = "f(Out(x), 42, 0, block=1) or x"
        assert pool.submit(eval, code, {"f": slow, "Out": Out, "x": np.zeros(1, np.int32)}).result() == [42]


def test_dropping_a_module_does_not_disturb_its_running_kernel():
    out = gpuarray.zeros(1, np.int32)
    jitcache.load(module().artifact).get_function("slow_store")(out, 5, 200_000_000, block=1, stream=driver.Stream())
    gc.collect()
    assert out.get()[0] == 5


def test_a_fatbin_that_only_the_driver_can_read():
    image = jitcache.compile(TINY, target="fatbin", options=["-Xfatbin", "-compress-all"])
    loaded = jitcache.Module(jitcache.Artifact(image, "", "fatbin", "", type(module().artifact.kernels)(), {}))
    add, x = loaded.get_function("add"), gpuarray.zeros(1, np.int32)
    assert [param.size for param in add.kernel.params] == [8, 4]
    add(x, np.int32(3), block=1)
    assert x.get()[0] == 3
    with pytest.raises(jitcache.ArgumentError, match="not known"):
        add(x, 3, block=1)
    with pytest.raises(jitcache.LogicError, match=r"has:\s+add"):
        loaded.get_function("sub")


def test_images_that_the_driver_refuses():
    ptx = jitcache.build(TINY, target="ptx")
    version = ptx.image.split(b".version ")[1].split()[0]
    with pytest.raises(jitcache.ToolchainError, match=r"version 99.0.* newer than the driver, which supports CUDA 1"):
        jitcache.Module(changed(ptx, image=ptx.image.replace(b".version " + version, b".version 99.0"))).load()
    with pytest.raises(jitcache.LogicError, match=r"line \d+"):
        jitcache.Module(changed(ptx, image=ptx.image.replace(b"ret;", b"nonsense;"))).load()
    other = "sm_75" if driver.Context.get_device().compute_capability()[0] != 7 else "sm_80"
    with pytest.raises(jitcache.ToolchainError, match=f"built for {other}"):
        jitcache.Module(jitcache.build(TINY, arch=other)).load()
    for image in (b"", b"garbage"):
        with pytest.raises(jitcache.Error):
            jitcache.Module(changed(ptx, image=image)).load()


def test_the_drivers_linker():
    from jitcache.runtime.cuda.linker import link_with_driver

    arch = "sm_{}{}".format(*driver.Context.get_device().compute_capability())
    caller = "__device__ int twice(int);\n__global__ void call(int *x) { *x = twice(*x); }"
    main, helper = (
        jitcache.compile(source, target="ptx", options=["-rdc=true"])
        for source in (caller, "__device__ int twice(int x) { return 2 * x; }")
    )
    image, log = link_with_driver([("ptx", main, "main"), ("ptx", helper, "helper")], arch=arch, verbose=True)
    x = np.array([21], np.int32)
    jitcache.load(image).get_function("call")(InOut(x), block=1)
    assert x[0] == 42
    assert "registers" in log
    with pytest.raises(jitcache.LinkError, match="twice"):
        link_with_driver([("ptx", main, "main")], arch=arch)


def test_an_illegal_access_gives_one_error_and_a_quiet_exit():
    result = run(f"""
        add = SourceModule({TINY!r}).get_function("add")
        things = [gpuarray.zeros(9), driver.Stream(), driver.Event(), driver.pagelocked_zeros(9, "f")]
        more = [driver.mem_alloc(64) for _ in range(20)]
        add(16, 1, block=1)
        del more
        try:
            driver.Context.synchronize()
        except LaunchError as error:
            print(error)
        things.pop()
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("the process must restart") == 1


def test_printf_arrives_though_the_program_never_waits():
    result = run("""
        source = '#include <stdio.h>\\n__global__ void hello(int n) { printf("hello %d\\\\n", n); }'
        hello = SourceModule(source).get_function("hello")
        hello(3, block=1)
    """)
    assert (result.stdout, result.stderr) == ("hello 3\n", "")


def test_after_a_fork():
    result = run(f"""
        import os, warnings
        warnings.simplefilter("ignore")
        add, x = SourceModule({TINY!r}).get_function("add"), gpuarray.zeros(1, np.int32)
        add(x, 1, block=1)
        if not os.fork():
            try:
                add(x, 1, block=1)
            except Error as error:
                print(error)
            del x, add
            raise SystemExit
        assert os.wait()[1] == 0
        add(x, 1, block=1)
        print(x.get())
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert "forked" in result.stdout
    assert result.stdout.endswith("[2]\n")


@pytest.mark.parametrize("form", [{}, {"backend": "nvrtc"}, {"arch": "compute_90"}, {"arch": ["sm_90", "compute_90"]}])
def test_threads_with_block_size(form):
    if driver.Context.get_device().compute_capability() != (9, 0) or driver.get_version() < (13,):
        pytest.skip("needs compute capability 9.0 and CUDA 13")
    source = """
    __global__ void __block_size__((128, 1, 1), (2, 1, 1)) pairs(int *n) { atomicAdd(n, 1); }
    __global__ void __block_size__((512, 1, 1)) large(int *n) { atomicAdd(n, 1); }
    __global__ void __block_size__((16, 4, 2), (1, 2, 1)) cube(int *n) { atomicAdd(n, 1); }
    __global__ void __cluster_dims__(2, 1, 1) plain(int *n) { atomicAdd(n, 1); }"""
    loaded, count = jitcache.Module(jitcache.build(source, **form)), gpuarray.zeros(1, "i")
    for name, options, wanted in (
        ("pairs", {"threads": 1024}, 1024),
        ("pairs", {"threads": 1025, "block": 128}, 1280),
        ("pairs", {"threads": 700, "block": 1, "cluster": 2}, 768),
        ("pairs", {"grid": 3, "block": 128}, 768),
        ("large", {"threads": 1024}, 1024),
        ("cube", {"threads": (32, 9, 2)}, 32 * 16 * 2),
        ("plain", {"threads": 1024}, 1024),
    ):
        function = loaded.get_function(name)
        for call in (function._call, function):
            call(count.fill(0), **options)
            assert count.item() == wanted
