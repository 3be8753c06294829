"""Memory that names no stream, captures, and how a program ends, on a real GPU."""

import functools
import gc
import shutil
import struct
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
from support import environment

import jitcache
from jitcache import In, driver, gpuarray
from jitcache.runtime.launcher import COMPILED

pytestmark = pytest.mark.gpu

SOURCE = """
struct Job { const float *x; float *y; };
__global__ void copy(const float *x, float *y) { y[threadIdx.x] = x[threadIdx.x]; }
__global__ void copy_job(Job job) { job.y[threadIdx.x] = job.x[threadIdx.x]; }
__global__ void slow_add(const float *x, float *y, float by) {
    for (long long start = clock64(); clock64() - start < 400000000;) {}
    y[threadIdx.x] = x[threadIdx.x] + by;
}
"""


@functools.cache
def module():
    return jitcache.SourceModule(SOURCE)


def test_addresses_and_bytes_follow_torch(torch, kernel):
    copy, copy_job, slow_add = map(kernel, ("copy", "copy_job", "slow_add"))
    (x, y, z), graph = torch.zeros(3, 4, device="cuda"), torch.cuda.CUDAGraph()

    def copy_twice():
        copy(x.data_ptr(), y.data_ptr(), block=4)
        copy_job(struct.pack("PP", y.data_ptr(), z.data_ptr()), block=4)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        slow_add(x, x, 1, block=4)
        copy_twice()
        assert z.tolist() == [1] * 4
    with torch.cuda.graph(graph):
        copy_twice()
    x.fill_(5)
    graph.replay()
    assert z.tolist() == [5] * 4


def test_addresses_and_memory_pointers_follow_cupy(cp, kernel):
    copy, slow_add, (x, y, z) = kernel("copy"), kernel("slow_add"), cp.zeros((3, 4), "f")
    driver.Context.synchronize()
    with cp.cuda.Stream(non_blocking=True):
        slow_add(x, x, 1, block=4)
        copy(x.data.ptr, y.data.ptr, block=4)
        copy(y.data, z.data, block=4)
        assert z.tolist() == [1] * 4


def test_a_gpuarrays_address_stays_ordered_under_a_torch_stream(torch, kernel):
    slow_add, array = kernel("slow_add"), gpuarray.zeros(4, "f")
    slow_add(array, array, 1, block=4)
    with torch.cuda.stream(torch.cuda.Stream()):
        slow_add(array.ptr, array.ptr, 1, block=4)
    assert array.get().tolist() == [2] * 4


def test_pinned_memory_is_not_reused_under_its_kernel(torch, kernel):
    slow_add, y, stored = kernel("slow_add"), torch.zeros(4, device="cuda"), gpuarray.zeros(4, "f")
    for convert in (lambda tensor: tensor, torch.Tensor.numpy):
        slow_add(convert(torch.ones(4).pin_memory()), y, 1, block=4)
        stored.set_async(torch.ones(4).pin_memory().numpy())
        later = [torch.full((4,), 9.0).pin_memory() for _ in range(8)]
        assert (y.tolist(), stored.get().tolist(), len(later)) == ([2] * 4, [1] * 4, 8)


@pytest.mark.parametrize("flags", [None, 0, 1])
def test_an_exported_gpuarray_waits_for_its_kernel(torch, cp, kernel, flags):
    slow_add, stream = kernel("slow_add"), None if flags is None else driver.Stream(flags)
    readers = (cp.asarray, cp.from_dlpack, torch.from_dlpack, lambda array: torch.as_tensor(array, device="cuda"))
    for read in readers:
        array = gpuarray.zeros(4, "f")
        driver.Context.synchronize()
        slow_add(array, array, 1, block=4, stream=stream)
        with cp.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
            assert read(array).tolist() == [1] * 4


def test_a_gpuarray_is_exported_inside_a_capture(cp):
    array, y = gpuarray.ones(4, "f"), cp.zeros(4, "f")
    copy = module().get_function("copy")
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        copy(cp.asarray(array), y, block=4)
        stream.end_capture().launch()
        assert y.tolist() == [1] * 4


def test_a_side_stream_in_a_capture_keeps_its_module(torch):
    (x, y), graph, side = torch.zeros(2, 4, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        jitcache.load(module().artifact).get_function("copy")(x, y, block=4, stream=side)
    gc.collect()
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [5] * 4


def test_a_launch_leaves_another_threads_capture_alone(torch):
    class OnlyDLPack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    copy, (x, y), graph = module().get_function("copy"), torch.zeros(2, 4, device="cuda"), torch.cuda.CUDAGraph()
    a, b, stream, results = gpuarray.ones(4, "f"), gpuarray.zeros(4, "f"), driver.Stream(1), []
    copy(OnlyDLPack(a), b, block=4)
    copy(In(np.ones(4, "f")), b, block=4)
    thread = threading.Thread(target=lambda: results.append(copy._call(a, b, block=4, stream=stream)))
    with torch.cuda.graph(graph, capture_error_mode="global"):
        copy(x, y, block=4)
        thread.start()
        thread.join()
    x.fill_(5)
    graph.replay()
    assert (y.tolist(), results) == ([5] * 4, [None])


@pytest.mark.skipif(not COMPILED, reason="the compiled path is not built")
def test_a_lazily_negated_tensor_is_refused_by_the_compiled_path(torch):
    copy, x = module().get_function("copy"), torch.ones(4, device="cuda")
    copy(x, x, block=4)
    for lazy in (
        torch._neg_view(x),
        torch.ones(4, dtype=torch.complex64, device="cuda").conj().imag.as_strided([4], [1]),
    ):
        with pytest.raises(jitcache.ArgumentError, match="resolve_neg"):
            copy(lazy, x, block=4)


def test_a_call_with_only_in_returns_before_its_kernel_ends():
    slow_add, y = module().get_function("slow_add"), gpuarray.zeros(4, "f")
    for by in (1, 2):
        slow_add(In(np.ones(4, "f")), y, by, block=4)
        assert not driver.Event().record().query()
    assert y.get().tolist() == [3] * 4


def test_sixteen_blocks_in_a_cluster_that_the_source_fixes():
    if driver.Context.get_device().compute_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")
    source = """#include <cooperative_groups.h>
    __global__ void __cluster_dims__(16, 1, 1) k(int *x) { x[blockIdx.x] = cooperative_groups::this_cluster().block_rank(); }"""
    ranks = gpuarray.zeros(32, "i")
    jitcache.SourceModule(source).get_function("k")(ranks, block=1, grid=32)
    assert ranks.get().tolist() == [*range(16)] * 2


STORE = "from jitcache import *; k = SourceModule('__global__ void k(long long *x) { *x = 1; }').get_function('k')\n"


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("", ""),
        ("import torch; torch.zeros(1, device='cuda')\n", "import time; time.sleep(0.2)"),
        ("from jitcache import driver; context = driver.Device(0).make_context()\n", "context.detach()"),
    ],
)
def test_a_fault_that_only_the_exit_sees_fails_the_process(start, end):
    if "torch" in start:
        pytest.importorskip("torch")
    program = f"{start}{STORE}k(16, block=1)\n{end}"
    done = subprocess.run([sys.executable, "-c", program], env=environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "must restart" in done.stderr, done.stderr


def test_a_right_program_is_clean_under_compute_sanitizer():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    program = f"""{STORE}
import threading, numpy as np
from jitcache import driver, gpuarray
x, host = gpuarray.zeros(1, "l"), np.zeros(1, "l")
k(x, block=1), k(np.array(x.ptr), block=1), k(Out(host), block=1), k(driver.pagelocked_zeros(1, "l"), block=1)
thread = threading.Thread(target=lambda: k(x, block=1))
thread.start(), thread.join()
driver.Context.pop()
"""
    command = ["compute-sanitizer", "--error-exitcode", "7", sys.executable, "-c", program]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    if "not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this machine")
    assert done.returncode == 0 and "0 errors" in done.stdout, done.stdout + done.stderr


@pytest.fixture(params=["torch", "cupy", "jitcache"])
def new_stream(request, torch, cp):
    """Makes a non-blocking stream."""
    makers = {"torch": torch.cuda.Stream, "cupy": lambda: cp.cuda.Stream(non_blocking=True)}
    return makers.get(request.param, lambda: driver.Stream(driver.stream_flags.NON_BLOCKING))


def test_a_gpuarray_is_read_after_its_non_blocking_kernel(kernel, new_stream):
    slow_add, copy, out = kernel("slow_add"), kernel("copy"), gpuarray.zeros(4, "f")

    def by_launch(a, stream):
        copy(a, out, block=4, stream=stream)
        return out.get()[0]

    readers = [lambda a: a.get()[0], lambda a: gpuarray.max(a).item(), lambda a: (a + a).get()[0] / 2]
    readers += [functools.partial(by_launch, stream=each) for each in (None, driver.Stream(), new_stream())]
    readers += [lambda a: driver.from_device(a.ptr, 1, "f")[0]]
    for read in readers:
        a, stream = gpuarray.zeros(4, "f"), new_stream()
        read(a)  # This compiles and loads its kernels, which would wait for the device.
        copy(a, a, block=4, stream=stream)
        slow_add(a, a, 1, block=4, stream=stream)
        del stream
        assert read(a) == 1


def test_a_non_blocking_kernel_follows_the_work_before_it(kernel, new_stream):
    slow_add, stream = kernel("slow_add"), new_stream()
    for name in (lambda a: a, lambda a: a.gpudata, lambda a: a.ptr):
        a, b = gpuarray.zeros(4, "f"), gpuarray.zeros(4, "f")
        slow_add(a, a, 1, block=4)
        kernel("copy")(name(a), name(b), block=4, stream=stream)
        slow_add(name(a), name(a), 1, block=4, stream=stream)
        assert (a.get().tolist(), b.get().tolist()) == ([2] * 4, [1] * 4)
    for _ in range(3):  # Each stream is destroyed while it works, and the next may get its handle.
        slow_add(a, a, 1, block=4, stream=new_stream())
    assert a.get().tolist() == [5] * 4


def test_inputs_can_be_overwritten_at_once(torch, kernel):
    slow_add, stream, other = kernel("slow_add"), torch.cuda.Stream(), gpuarray.zeros(4, "f")
    for x, clear in ((gpuarray.ones(4, "f"), lambda x: x.fill(0)), (torch.ones(4, device="cuda"), torch.Tensor.zero_)):
        gpuarray.sum(x), torch.ones(4, device="cuda").zero_()
        slow_add(other, other, 1, block=4, stream=stream)
        total = gpuarray.sum(x, stream=stream)
        clear(x)
        assert total.item() == 4


def test_other_arrays_do_not_wait_for_a_non_blocking_kernel(kernel):
    (a, b, x), stream = (gpuarray.ones(4, "f") for _ in range(3)), driver.Stream(1)
    slow_add, copy = kernel("slow_add"), kernel("copy")
    b + b  # Loading a kernel or freeing memory would wait for the device.
    gc.collect()
    driver.Context.synchronize()
    slow_add(x, a, 1, block=4, stream=stream)
    copy(x, b, block=4)
    assert (b + b).get().tolist() == [2] * 4 and not stream.is_done()
    stream.synchronize()


def test_an_array_that_was_exported_earlier_is_read_after_its_kernel(torch, kernel):
    a, stream = gpuarray.zeros(4, "f"), torch.cuda.Stream()
    tensor = torch.from_dlpack(a)
    for wanted in (1, 2):
        kernel("slow_add")(a, a, 1, block=4, stream=stream)
        assert tensor.tolist() == [wanted] * 4


def test_a_written_dlpack_array_can_be_read_at_once(torch, kernel):
    x = torch.zeros(4, device="cuda")
    theirs = types.SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel("slow_add")(theirs, theirs, 1, block=4)
        assert x.tolist() == [1] * 4


def test_a_stream_that_used_a_gpuarray_can_then_capture_it(torch, cp, kernel):
    copy, (a, b, c), stream = kernel("copy"), (gpuarray.zeros(4, "f") for _ in range(3)), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    for each in (b, c):
        copy(a, each, block=4, stream=stream)
    with torch.cuda.graph(graph, stream=stream):
        for source in (a, a.gpudata, a.ptr):
            copy(source, b, block=4, stream=stream)
        copy(a, c, block=4)
    a.fill(3)
    graph.replay()
    assert b.get().tolist() == [3] * 4
    with cp.cuda.Stream() as ordinary:  # The default stream cannot be used while this captures.
        ordinary.begin_capture()
        copy(a, b, block=4, stream=ordinary)
        copy(a, c, block=4, stream=stream)
        ordinary.end_capture().launch()
    assert c.get().tolist() == [3] * 4


def test_a_variable_is_read_after_the_kernel_on_torchs_stream(torch):
    source = """__device__ float total, taps[5];
    __global__ void k(const float *x) { for (long long t = clock64(); clock64() - t < 400000000;) {} total = *x + *taps; }"""
    loaded, x = jitcache.SourceModule(source), torch.ones(1, device="cuda")
    with pytest.raises(jitcache.LogicError, match="overrun the variable 'taps'"):
        driver.memcpy_htod(loaded.get_global("taps")[0], np.ones(5))
    with torch.cuda.stream(torch.cuda.Stream()):
        driver.memcpy_htod(loaded.get_global("taps")[0], np.ones(5, "f"))
        loaded.get_function("k")(x, block=1)
        assert driver.from_device(loaded.get_global("total")[0], 1, "f") == 2


def test_a_variable_is_read_after_a_kernel_that_takes_no_array(new_stream):
    source = """__device__ float total;
    __global__ void k(float by) { for (long long t = clock64(); clock64() - t < 400000000;) {} total += by; }"""
    loaded, stream = jitcache.SourceModule(source), new_stream()
    k, (total, _) = loaded.get_function("k"), loaded.get_global("total")
    for by in (1, 2):
        driver.memcpy_htod(total, np.float32(10))
        k(by, block=1, stream=stream)
        assert driver.from_device(total, 1, "f") == 10 + by
