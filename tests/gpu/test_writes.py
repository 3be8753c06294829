"""What jitcache reads from PTX, against what kernels change when they run."""

import functools

import pytest
import writers

import jitcache

pytestmark = pytest.mark.gpu

SOURCE = r"""
#include <cuda.h>
__global__ void double_in_place(float* x) { x[threadIdx.x] *= 2; }
__global__ void loose(float* x, float* out) { out[threadIdx.x] = x[threadIdx.x]; }
__global__ void copy_tile(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to) {
    __shared__ alignas(128) float data[256];
    __shared__ alignas(8) unsigned long long barrier;
    unsigned tile = __cvta_generic_to_shared(data), bar = __cvta_generic_to_shared(&barrier);
    asm volatile("mbarrier.init.shared.b64 [%1], 1; fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [%1], 1024;"
                 "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {0, 0}], [%1];"
                 "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%1], 0; @!p bra again; }"
                 "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%3, {0, 0}], [%0];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 ::"r"(tile), "r"(bar), "l"(&from), "l"(&to) : "memory");
}
"""


@functools.cache
def module():
    return jitcache.SourceModule(SOURCE)


def run(torch, function):
    """The names of the arrays that a run changes, and of those whose version it bumps."""
    before = torch.rand(3, 1024, device="cuda")
    arrays = dict(zip("abc", (row.clone() for row in before), strict=True))
    function(*arrays.values(), 1, block=32)
    changed = {name for name, old in zip("abc", before, strict=True) if not torch.equal(arrays[name], old)}
    return changed, {name for name, array in arrays.items() if array._version}


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_each_way_to_write(torch, backend):
    source = jitcache.SourceModule(writers.cases(), backend=backend)
    for _ in ("Python path", "compiled path"):
        found = {name: run(torch, source.get_function(name)) for name in writers.CASES}
        assert found == {name: (set(each[1]), set("".join(each[1:]))) for name, each in writers.CASES.items()}


@pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
@pytest.mark.parametrize(("seed", "options"), list(enumerate([{}, {"backend": "nvrtc"}, {"options": ["-G"]}])))
def test_random_kernels(torch, seed, options):
    made = writers.random_kernels(100 + seed, 200)
    source = jitcache.SourceModule(writers.source({name: body for name, (body, *_) in made.items()}), **options)
    for name, (body, written, _) in made.items():
        changed, bumped = run(torch, source.get_function(name))
        assert written == changed <= bumped, body


def test_autograd_refuses_a_saved_tensor_that_a_kernel_wrote(torch, kernel):
    x = torch.ones(4, device="cuda", requires_grad=True)
    a = x * 1
    y = (a * a).sum()
    kernel("loose")(a, torch.empty_like(a), block=4)
    assert torch.autograd.grad(y, x, retain_graph=True)[0].tolist() == [2] * 4
    kernel("double_in_place")(a[:2], block=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with torch.inference_mode():
        kernel("double_in_place")(inference := torch.ones(4, device="cuda"), block=4)
    assert inference.tolist() == [2] * 4


def test_a_tensor_map_is_written_only_if_the_kernel_stores_through_it(torch, kernel):
    copy_tile, x, y = kernel("copy_tile"), torch.rand(8, 32, device="cuda"), torch.empty(8, 32, device="cuda")
    copy_tile(jitcache.TensorMap(x, (8, 32)), jitcache.TensorMap(y, (8, 32)), block=1)
    assert (x._version, y._version) == (0, 1) and torch.equal(x, y)
    with pytest.raises(jitcache.ArgumentError, match="leave out readonly=True"):
        copy_tile(jitcache.TensorMap(x, (8, 32)), jitcache.TensorMap(y, (8, 32), readonly=True), block=1)


def test_whatever_else_writes_a_tensor_bumps_it(torch):
    x, array = torch.ones(64, device="cuda"), jitcache.gpuarray.zeros(64, "f")
    writes = [
        lambda y: jitcache.elementwise.ElementwiseKernel("float* x, float* y", "y[i] = x[i]")(x, y),
        lambda y: jitcache.scan.InclusiveScanKernel("f", "a + b")(x, y),
        lambda y: jitcache.reduction.ReductionKernel("f", "0", "a + b", "x[i]", "float* x")(x, out=y[:1]),
        lambda y: jitcache.cumath.cos(array, out=y),
        lambda y: jitcache.curandom.XORWOWRandomNumberGenerator().fill_uniform(y),
        lambda y: jitcache.driver.memcpy_dtod(y, x, 256),
    ]
    for write in writes:
        write(y := torch.zeros(64, device="cuda"))
        assert (y[0].item() > 0, y._version > 0, x._version) == (True, True, 0)
