"""Kernels beside torch, CuPy, JAX, Numba and cuda.core. The order of work is tested with a kernel that dawdles."""

import functools
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jitcache
from jitcache import ArgumentError, driver, gpuarray
from jitcache.runtime.cuda.context import synchronize_if_used
from jitcache.runtime.launcher import COMPILED

pytestmark = pytest.mark.gpu

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
template <class T> __device__ void widen(const T *x, float *y, int n) {
    if (threadIdx.x < n) y[threadIdx.x] = float(x[threadIdx.x]);
}
__global__ void copy(const float *x, float *y, int n) { widen(x, y, n); }
__global__ void from_float16(const __half *x, float *y, int n) { widen(x, y, n); }
__global__ void from_bfloat16(const __nv_bfloat16 *x, float *y, int n) { widen(x, y, n); }
__global__ void from_float8_e4m3fn(const __nv_fp8_e4m3 *x, float *y, int n) { widen(x, y, n); }
__global__ void from_float8_e5m2(const __nv_fp8_e5m2 *x, float *y, int n) { widen(x, y, n); }
__global__ void slow_add(const float *x, float *y, float by) {
    for (long long start = clock64(); clock64() - start < 100000000;) {}
    y[threadIdx.x] = x[threadIdx.x] + by;
}
"""
VALUES = [0.0, 1.0, 2.0, 3.0]


@functools.cache
def module():
    return jitcache.SourceModule(SOURCE)


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax.numpy")


@pytest.mark.skipif(not COMPILED, reason="the compiled path is not built")
def test_the_common_calls_never_enter_python(torch, cp):
    copy, x = module().get_function("copy"), torch.arange(4.0, device="cuda")
    copy(x, x, 4, block=4)
    copy._call = None
    streams = [None, driver.Stream(), torch.cuda.Stream(), cp.cuda.Stream()]
    for y in (torch.nn.Parameter(x * 0), cp.zeros(4, "f"), gpuarray.zeros(4, "f"), driver.mem_alloc(16)):
        copy(x, y, 4, block=4)
        assert driver.from_device(y, 4, "f").tolist() == VALUES
    for stream in streams:
        copy(y, y, 4, block=4, stream=stream)
    with streams[2]:
        copy(x, x, 4, block=4)
    with streams[3]:
        copy(cp.zeros(4, "f"), cp.zeros(4, "f"), 4, block=4)
    driver.Context.synchronize()


def test_torch_views_grad_and_empty_tensors(torch, kernel):
    x, y = torch.arange(8.0, device="cuda", requires_grad=True), torch.zeros(8, device="cuda")
    kernel("copy")(x[3:], y[1:], 4, block=4)
    assert y.tolist() == [0, 3, 4, 5, 6, 0, 0, 0]
    kernel("copy")(torch.empty(0, device="cuda"), y[:0], 0, block=4)
    kernel("copy")(torch.empty(0, device="cuda"), y[:0], 0, block=4, grid=0)
    torch.cuda.synchronize()


def test_torch_pinned_memory(torch, kernel):
    x, y = torch.arange(4.0).pin_memory(), torch.zeros(4).pin_memory()
    kernel("copy")(x, y, 4, block=4)
    torch.cuda.synchronize()
    assert y.tolist() == VALUES


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_small_floats(torch, kernel, name):
    x, y = torch.arange(4.0, device="cuda").to(getattr(torch, name)), torch.zeros(4, device="cuda")
    kernel(f"from_{name}")(x, y, 4, block=4)
    assert y.tolist() == VALUES
    with pytest.raises(ArgumentError, match=f"needs float32 elements, but it got a torch.Tensor of {name}"):
        kernel("copy")(x, y, 4, block=4)


def test_torch_tensors_that_are_refused(torch, kernel):
    y = torch.zeros(4, 4, device="cuda")
    lazy = torch.ones(4, dtype=torch.complex64, device="cuda").conj()
    cases = {"C-contiguous": y.T, "pinned": y.cpu(), "Reading it failed": y.to_sparse(), "resolve_conj": lazy}
    for message, x in {**cases, "that has data": y.to("meta"), "resolve_neg": lazy[:1].imag}.items():
        with pytest.raises(ArgumentError, match=message):
            kernel("copy")(x, y, 4, block=4)


def test_work_is_on_torchs_current_stream(torch, kernel):
    slow_add, x = kernel("slow_add"), torch.zeros(4, device="cuda")
    (x + 1).mul_(2).tolist()  # Loading torch's kernels would wait for the device.
    with torch.cuda.stream(torch.cuda.Stream()):
        y = x + 1
        slow_add(y, y, 1, block=4)
        assert y.mul_(2).tolist() == [4] * 4


def test_another_stream_is_ordered_with_torchs(torch, kernel):
    slow_add, copy, (x, y) = kernel("slow_add"), kernel("copy"), torch.zeros(2, 4, device="cuda")
    other = torch.cuda.Stream()
    slow_add(x, x, 1, block=4)
    copy(x, y, 4, block=4, stream=other)
    slow_add(y, y, 1, block=4, stream=other)
    assert y.tolist() == [2] * 4


def test_torch_graph_capture(torch, kernel):
    copy, (x, y, z), graph = kernel("copy"), torch.zeros(3, 4, device="cuda"), torch.cuda.CUDAGraph()
    garbage = [gpuarray.zeros(4), jitcache.load(module().artifact), driver.Stream(), driver.pagelocked_zeros(4, "f")]
    with torch.cuda.graph(graph):
        copy(x, y, 4, block=4)
        jitcache.load(module().artifact).get_function("copy")(y, z, 4, block=4)
        synchronize_if_used()
        with pytest.raises(jitcache.UsageError, match="cannot be captured"):
            copy(x, jitcache.Out(np.zeros(4, "f")), 4, block=4)
        garbage.clear()
    gc.collect()
    x += 5
    assert z.tolist() == [0] * 4
    graph.replay()
    assert z.tolist() == [5] * 4


def test_torch_from_a_context_of_our_own(torch, kernel):
    x, y = torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
    torch.cuda.synchronize()
    context = driver.Device(0).make_context()
    try:
        kernel("copy")(x, y, 4, block=4)
        context.synchronize()
    finally:
        context.detach()
    assert y.tolist() == VALUES


def test_cupy_arrays(cp, kernel):
    x, y = cp.arange(8, dtype="f"), cp.zeros(8, "f")
    kernel("copy")(x[3:], y[1:], cp.array(4), block=4)
    assert y.tolist() == [0, 3, 4, 5, 6, 0, 0, 0]
    kernel("copy")(cp.empty(0, "f"), y.data, 0, block=4)
    for message, bad in {"float32 elements": x.astype("d"), "C-contiguous": x[::2]}.items():
        with pytest.raises(ArgumentError, match=message):
            kernel("copy")(bad, y, 4, block=4)


def test_work_is_on_cupys_current_stream(cp, kernel):
    slow_add, x = kernel("slow_add"), cp.zeros(4, "f")
    x.tolist()
    with cp.cuda.Stream(non_blocking=True):
        slow_add(x, x, 1, block=4)
        assert x.tolist() == [1] * 4


def test_cupy_graph_capture(cp, kernel):
    copy, x, y = kernel("copy"), cp.arange(4, dtype="f"), cp.zeros(4, "f")
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        copy(x, y, 4, block=4)
        synchronize_if_used()
        graph = stream.end_capture()
        assert y.tolist() == [0] * 4
        graph.launch()
        assert y.tolist() == VALUES


def test_two_libraries_on_two_streams(torch, cp, kernel):
    slow_add, x, y = kernel("slow_add"), torch.zeros(4, device="cuda"), cp.zeros(4, "f")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cp.cuda.Stream(non_blocking=True):
        slow_add(y, y, 1, block=4)
        kernel("copy")(y, x, 4, block=4)
        slow_add(x, y, 1, block=4)
        assert y.tolist() == [2] * 4


def test_jax_arrays_are_read_only_inputs(jnp, kernel):
    y = gpuarray.zeros(4, "f")
    for name, dtype in (("copy", jnp.float32), ("from_bfloat16", jnp.bfloat16)):
        kernel(name)(jnp.arange(4, dtype=dtype), y.fill(0), 4, block=4)
        assert y.get().tolist() == VALUES
    with pytest.raises(ArgumentError, match="read-only"):
        kernel("copy")(y, jnp.zeros(4), 4, block=4)


def test_a_jax_array_is_ready_before_the_kernel_and_lives_until_it_ends(jnp, kernel):
    y, big, stream = gpuarray.zeros(4, "f"), jnp.ones((8192, 8192)), driver.Stream(1)
    for scale in (1, 2):
        kernel("copy")((scale * big) @ big, y, 4, block=4, stream=stream)
        stream.synchronize()
        assert y.get().tolist() == [8192 * scale] * 4
    jnp.full(4, 1.0).block_until_ready()
    kernel("slow_add")(jnp.full(4, 1.0), y, 1, block=4)
    overwriters = [jnp.full(4, 9.0) for _ in range(20)]
    assert (y.get().tolist(), len(overwriters)) == ([2] * 4, 20)


def test_numba_arrays_and_streams(kernel):
    cuda = pytest.importorskip("numba.cuda")
    stream = cuda.stream()
    x, y = cuda.to_device(np.array(VALUES, "f"), stream=stream), cuda.device_array(4, "f", stream=stream)
    kernel("slow_add")(x, y, 1, block=4)
    kernel("slow_add")(y, y, 1, block=4, stream=stream)
    result = y.copy_to_host(stream=stream)
    stream.synchronize()
    assert result.tolist() == [2, 3, 4, 5]
    assert cuda.as_cuda_array(gpuarray.to_gpu(result)).copy_to_host().tolist() == [2, 3, 4, 5]


def test_cuda_core_buffers_and_streams(kernel):
    from cuda.bindings import driver as cu

    device = pytest.importorskip("cuda.core").Device()
    device.set_current()
    stream, x = device.create_stream(), gpuarray.to_gpu(np.array(VALUES, "f"))
    buffer = device.allocate(16, stream=stream)
    driver.Context.synchronize()
    kernel("slow_add")(x, buffer, 1, block=4, stream=stream)
    kernel("slow_add")(cu.CUdeviceptr(int(buffer.handle)), buffer, 1, block=4, stream=cu.CUstream(int(stream.handle)))
    stream.sync()
    assert driver.from_device(buffer, 4, "f").tolist() == [2, 3, 4, 5]
    buffer.close(stream)


def test_a_gpuarray_is_shared_with_each_library(torch, cp, jnp):
    host = np.arange(12, dtype="f").reshape(3, 4)
    for source in (host, host.T):
        array = gpuarray.to_gpu(source)
        views = [
            cp.asarray(array),
            cp.from_dlpack(array),
            torch.from_dlpack(array),
            torch.as_tensor(array, device="cuda"),
        ]
        assert jnp.from_dlpack(array).tolist() == source.tolist()
        views[0] += 1
        assert array.get().tolist() == (source + 1).tolist()
        del array
        assert [view.tolist() for view in views] == [(source + 1).tolist()] * 4
    assert torch.from_dlpack(gpuarray.empty((0, 3), "f")).shape == (0, 3)
    assert gpuarray.ones(4, "f", allocator=cp.cuda.alloc)[1:].get().tolist() == [1] * 3


def test_an_exported_gpuarray_is_ordered_after_its_stream(torch, kernel):
    array, stream = gpuarray.zeros(4, "f"), driver.Stream(1)
    driver.Context.synchronize()  # A non-blocking stream does not wait for `zeros`.
    kernel("slow_add")(array.fill(1, stream), array, 1, block=4, stream=stream)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(array).tolist() == [2] * 4


def test_no_array_library_is_imported_by_us():
    code = """if True:
        import sys, jitcache.autoinit
        from jitcache import SourceModule, gpuarray
        f, x = SourceModule("__global__ void f(double *x) { *x = 1; }").get_function("f"), gpuarray.zeros(1)
        f(x, block=1), f(x, block=1)
        assert not {"torch", "cupy", "jax", "numba", "pycuda", "cuda.core"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_examples(library):
    pytest.importorskip(library)
    example = Path(__file__).parents[2] / "examples" / f"with_{library}.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "match" in result.stdout
