"""Views, structs, templates and tensor maps on a real GPU, with each library's real arrays."""

import dataclasses
import functools
import gc
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, environment

import jitcache
from jitcache import ArgumentError, In, Out, Strided, TensorMap, gpuarray

pytestmark = pytest.mark.gpu

SOURCE = """
#include <cuda/std/mdspan>
#include <cuda/std/span>
using namespace cuda::std;
struct Range { int first, last; };
template <class T> struct Job { const T *in; span<T> out; Range range; float weights[2]; char sign; };
struct Particle { char tag; double mass; float2 xy; };
struct alignas(64) Map { unsigned long long opaque[16]; };

template <class View> __device__ void flatten(View x, span<float> out) {
    for (int i = 0; i < out.size(); i++) {
        array<typename View::index_type, View::rank()> index;
        for (int axis = View::rank() - 1, rest = i; axis >= 0; rest /= x.extent(axis--)) index[axis] = rest % x.extent(axis);
        out[i] = float(x[index]);
    }
}
template <class T, int R> __global__ void any(mdspan<const T, dextents<int, R>, layout_stride> x, span<float> out) { flatten(x, out); }
__global__ void right(mdspan<const float, extents<signed char, dynamic_extent, 3, dynamic_extent>> x, span<float> out) { flatten(x, out); }
__global__ void left(mdspan<const float, dextents<size_t, 3>, layout_left> x, span<float> out) { flatten(x, out); }
__global__ void mixed(mdspan<const float, extents<short, 2, dynamic_extent, 4>, layout_stride> x, span<float> out) { flatten(x, out); }
__global__ void fixed(mdspan<const float, extents<int, 2, 3, 4>, layout_stride> x, span<float> out) { flatten(x, out); }
__global__ void column(const float *x, int stride, span<float> out) { for (int i = 0; i < out.size(); i++) out[i] = x[i * stride]; }
template <class T> __global__ void job(Job<T> job) {
    for (int i = job.range.first; i < job.range.last; i++) job.out[i] = T(job.sign * job.weights[i % 2] * float(job.in[i]));
}
__global__ void particles(span<Particle> all, Particle one) { for (auto &p : all) p.mass += one.tag * one.xy.y + p.xy.x; }
__global__ void mark(mdspan<int, dextents<int, 2>> x) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < x.extent(0) && column < x.extent(1)) x(row, column)++;
}
__global__ void add(float a, span<float> x) { x[threadIdx.x] += a; }

// `primary` waits for `dependent` to start, which it can do only if the two overlap.
__global__ void primary(volatile int *flags) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (long long start = clock64(); !flags[0] && clock64() - start < 400000000;) {}
    flags[1] = flags[0];
}
__global__ void dependent(volatile int *flags) { flags[0] = 1; asm volatile("griddepcontrol.wait;"); }

__global__ void load_box(const __grid_constant__ Map map, int row, int column, span<float> out) {
    __shared__ alignas(1024) float tile[256];
    __shared__ unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(tile), at = __cvta_generic_to_shared(&barrier), bytes = out.size_bytes();
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(at) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(at), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(at) : "memory");
    for (int done = 0, tries = 0; !done && tries < 1000; tries++)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }" : "=r"(done) : "r"(at) : "memory");
    for (int i = 0; i < out.size(); i++) out[i] = tile[i];
}
__global__ void images(cudaTextureObject_t texture, cudaSurfaceObject_t surface) {
    surf2Dwrite(2 * tex2D<float>(texture, threadIdx.x, threadIdx.y), surface, 4 * threadIdx.x, threadIdx.y);
}
"""
CUBE = np.arange(24, dtype="f").reshape(2, 3, 4)


@functools.cache
def module(backend="nvcc"):
    return jitcache.SourceModule(SOURCE, backend=backend)


@pytest.fixture(params=["nvcc", "nvrtc"])
def find(request):
    return module(request.param).get_function


def results(function, *args, size):
    """What a kernel writes to its last parameter. The first call takes the Python path, and the last need not."""
    found = []
    for _ in range(3):
        out = gpuarray.zeros(size, "f")
        function(*args, out, block=1)
        found.append(out.get().tolist())
    assert str(found[0]) == str(found[1]) == str(found[2])
    return found[0]


def test_views_of_torch_and_cupy(find, torch, cp):
    for cube in (torch.tensor(CUBE, device="cuda"), cp.asarray(CUBE)):
        fortran = cube.swapaxes(0, 2).reshape(-1).reshape(4, 3, 2).swapaxes(0, 2)
        cases = [("right", cube), ("left", fortran), ("mixed", fortran[:, ::2]), ("fixed", fortran)]
        cases += [("any", each) for each in (cube.swapaxes(0, 1), cube[:, 1:, ::3], cube[1, :, 2], cube[:, None, 1])]
        for name, view in cases:
            expected = view.reshape(-1).tolist()
            assert results(find(name), view, size=len(expected)) == expected, name
        assert results(find("column"), Strided(cube[1, :, 2]), 4, size=3) == [14, 18, 22]


def test_channels_last_in_three_dtypes_and_what_is_refused(find, torch, cp):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        image = torch.arange(48, device="cuda").reshape(2, 3, 4, 2).to(dtype, memory_format=torch.channels_last)
        assert results(find("any"), image, size=48) == list(range(48))
        assert find("any")[dtype, 4].kernel == find("any").instance_for(image, None).kernel
    out = gpuarray.zeros(4, "f")
    for view, message in ((image[0, 0, 0, :1].expand(4), "zero stride"), (cp.zeros(4, "f")[::-1], "negative stride")):
        with pytest.raises(ArgumentError, match=message):
            find("any")(view, out, block=1)
    with pytest.raises(ArgumentError, match="index type"):
        find("right")(torch.zeros(20, 3, 4, device="cuda"), out, block=1)


def test_views_of_the_other_libraries():
    jnp, numba = pytest.importorskip("jax.numpy"), pytest.importorskip("numba.cuda")
    function, pinned = module().get_function("any"), jitcache.driver.pagelocked_zeros((2, 3, 4), "f")
    pinned[:] = CUBE
    for array in (
        jnp.asarray(CUBE),
        jnp.asarray(CUBE, jnp.bfloat16),
        numba.to_device(np.asfortranarray(CUBE)),
        In(CUBE),
        pinned,
    ):
        assert results(function, array, size=24) == list(range(24))
    assert results(function, pinned[:, 1], size=8) == CUBE[:, 1].ravel().tolist()
    assert function[jnp.bfloat16, 3].kernel.name == "any<__nv_bfloat16, 3>"


def test_a_struct_by_its_fields(find, torch):
    job = dataclasses.make_dataclass("Job", ["sign", "in_", "out", "range", "weights"])
    function, x = find("job"), torch.arange(6.0, device="cuda")
    for make in (
        lambda out: {"in": x, "out": out, "range": {"first": 1, "last": 5}, "weights": [2, 10], "sign": -1},
        lambda out: (x, out, (1, 5), np.array([2, 10], "f"), -1),
        lambda out: job(-1, x, out, (1, 5), (2, 10)),
    ):
        for _ in range(3):
            out = torch.zeros_like(x)
            function(make(out), block=1)
            assert out.tolist() == [0, -10, -4, -30, -8, 0]
    host = np.zeros(2)
    function((In(np.ones(2)), Out(host), (0, 2), (3, 4), 1), block=1)
    assert host.tolist() == [3, 4]


def test_records_made_from_a_parameters_dtype(find):
    function = find("particles")
    dtype = function.kernel.params[0].dtype
    records = gpuarray.to_gpu(np.array([(0, 1, (10, 0)), (0, 2, (20, 0))], dtype))
    for one in ((2, 0, (0, 50)), np.array((2, 0, (0, 50)), dtype)):
        function(records, one, block=1)
    assert records.get()["mass"].tolist() == [221, 242]


def test_threads(find, torch):
    x, mark = torch.zeros(70, 100, dtype=torch.int32, device="cuda"), find("mark")
    for options in ({}, {}, {"block": (7, 3)}, {"cluster": (2, 2)}):
        mark(x, threads=(100, 70), **options)
    assert (x == 4).all()


@pytest.mark.parametrize("path", ["python", "compiled"])
def test_pdl_lets_a_kernel_start_early(path):
    primary, dependent = map(module().get_function, ("primary", "dependent"))
    dependent(gpuarray.zeros(2, "i"), block=1)  # Loading a kernel waits for those that are running.
    for pdl in (False, True):
        flags, stream = gpuarray.zeros(2, "i"), jitcache.driver.Stream()
        primary(flags, block=1, stream=stream)
        (dependent._call if path == "python" else dependent)(flags, block=1, stream=stream, pdl=pdl)
        assert flags.get().tolist() == [1, pdl]


def test_tensor_maps(find, torch, cp):
    load_box, host = find("load_box"), np.arange(16 * 64, dtype="f").reshape(16, 64)
    for matrix in (torch.tensor(host, device="cuda"), cp.asarray(host)):
        assert results(load_box, TensorMap(matrix, (2, 8)), 3, 16, size=16) == host[3:5, 16:24].ravel().tolist()
    stepped = TensorMap(matrix[:, 4:], (4, 4), element_strides=(2, 1), l2_promotion=128, oob_fill="nan")
    np.testing.assert_array_equal(results(load_box, stepped, 14, 0, size=8), [*host[14, 4:8], *[np.nan] * 4])
    chunks = np.reshape(results(load_box, TensorMap(matrix, (8, 32), swizzle=128), 0, 0, size=256), (8, 8, 4))
    assert all((chunks[row, column ^ row] == host[row, 4 * column :][:4]).all() for row, column in np.ndindex(8, 8))


def test_the_driver_takes_the_maps_that_are_at_its_limits(torch):
    for shape, box, options in (
        ((16,), 4, {}),
        ((2, 1, 2, 2, 4), (1, 1, 2, 2, 4), {}),
        ((1, 3), (1, 4), {}),
        ((4, 4), (256, 200), {}),
        ((4, 4, 4), (2, 2, 4), {"interleave": 16}),
        ((4, 4, 8), (2, 2, 8), {"interleave": 32, "swizzle": 32}),
    ):
        assert any(bytes(TensorMap(torch.zeros(shape, device="cuda"), box, **options)))
    for dtype in (
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.int8,
        torch.int16,
        torch.int64,
        torch.float8_e4m3fn,
    ):
        assert any(bytes(TensorMap(torch.zeros(2, 16, device="cuda").to(dtype), (2, 16))))


def test_the_tensor_maps_of_cuda_core(torch):
    core = pytest.importorskip("cuda.core", minversion="1.0")
    from cuda.core.utils import StridedMemoryView

    core.Device().set_current()
    matrix = torch.arange(256.0, device="cuda").reshape(16, 16)
    theirs = StridedMemoryView.from_any_interface(matrix, stream_ptr=-1).as_tensor_map(box_dim=(2, 4))
    assert results(module().get_function("load_box"), theirs, 1, 4, size=8) == matrix[1:3, 4:8].flatten().tolist()


def test_the_textures_and_surfaces_of_cupy(cp):
    from cupy.cuda import runtime, texture

    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    source, target = (texture.CUDAarray(channel, 4, 3, flags=runtime.cudaArraySurfaceLoadStore) for _ in range(2))
    reading, writing = (
        texture.ResourceDescriptor(runtime.cudaResourceTypeArray, cuArr=each) for each in (source, target)
    )
    modes = texture.TextureDescriptor(
        (runtime.cudaAddressModeClamp,) * 2, runtime.cudaFilterModePoint, runtime.cudaReadModeElementType
    )
    handles, result = (texture.TextureObject(reading, modes), texture.SurfaceObject(writing)), np.empty((3, 4), "f")
    for plane in CUBE:
        source.copy_from(plane)
        module().get_function("images")(*handles, block=(4, 3))
        target.copy_to(result)
        assert (result == 2 * plane).all()


def test_a_device_scalar_is_refused_in_a_capture_which_goes_on(torch, cp):
    add, x = module().get_function("add"), torch.zeros(4, device="cuda")
    scalars = (torch.tensor(5.0, device="cuda"), cp.array(5.0))
    add(scalars[0], x, block=4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for scalar in scalars:
            with pytest.raises(ArgumentError, match=r"float a.*captured"):
                add(scalar, x, block=4)
        add(torch.tensor(1.0), x, block=4)
    graph.replay()
    assert x.tolist() == [6] * 4


def test_an_instance_can_be_built_during_a_capture(torch):
    twice = jitcache.SourceModule("template <class T> __global__ void twice(T *x) { *x += *x; }").get_function("twice")
    x, graph = torch.ones(1, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twice(x, threads=1, block=1), twice(x, block=1, pdl=False)
    del twice
    gc.collect()
    graph.replay()
    assert x.item() == 4


def test_the_tiled_example(torch):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/tiled_matmul.py"], env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("matches torch")) == (0, 3), done.stderr
