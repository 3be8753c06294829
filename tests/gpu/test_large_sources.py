"""The kernels of a large source run alike from their parts and from the whole binary. tests/modules runs this too."""

import pickle

import numpy as np
import pytest
from standin.emulated import EMULATED

from jitcache import ArgumentError, SourceModule, gpuarray
from jitcache.building import usage

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(EMULATED, reason="the stand-in cannot do this")

SOURCE = """
#include <cstdio>
__device__ int count;
__constant__ float offset;
static const __device__ float table[4] = {1, 2, 4, 8};
static __device__ float negated(float x) { return -x; }
__global__ void scale(const float *x, float *y, float a = 3) { y[threadIdx.x] = a * x[threadIdx.x]; }
__global__ void look(float *y) { y[threadIdx.x] = table[threadIdx.x]; if (y[0] < 0) printf("never"); }
__global__ void up() { atomicAdd(&count, 2); }
__global__ void down(float *y) { *y = atomicAdd(&count, -1) + offset; }
template <class T, int N> __global__ void fill(T *y) { y[threadIdx.x] = N; }
template <float (*op)(float)> __global__ void map(float *y) { y[threadIdx.x] = op(y[threadIdx.x]); }
void launch() { fill<float, 5><<<1, 1>>>(0); fill<int, 6><<<1, 1>>>(0); map<negated><<<1, 1>>>(0); }
"""


@pytest.fixture
def module(cache, monkeypatch):
    monkeypatch.setattr(usage, "load", lambda *_: usage.Usage(400))
    monkeypatch.setattr(usage.Usage, "most_parts", 100)
    module = SourceModule(SOURCE)
    assert module._is_partial
    return module


def test_parts_are_launched_and_checked(module):
    x, y = gpuarray.to_gpu(np.arange(4, dtype=np.float32)), gpuarray.to_gpu(np.zeros(4, np.float32))
    negate = module.get_function("map<&negated>")
    steps = [
        (lambda: module.get_function("scale")(x, y, block=4), [0, 3, 6, 9]),
        (lambda: negate(y, block=4), [0, -3, -6, -9]),
        (lambda: module.get_function("look")(y, block=4), [1, 2, 4, 8]),
        (lambda: module.get_function("fill").bind(N=5)(y, block=4), [5] * 4),
        (lambda: module.get_function("fill").bind(N=7)(y, block=4), [7] * 4),
    ]
    for launch, expected in steps:
        for _ in range(3):  # Later launches take the compiled path.
            launch()
        assert EMULATED or y.get().tolist() == expected
    with pytest.raises(ArgumentError):
        module.get_function("scale")(gpuarray.to_gpu(np.zeros(4)), y, block=4)
    assert module._is_partial
    for function in (negate, pickle.loads(pickle.dumps(negate)), module.get_function("map<&negated>")):
        function(y, block=4)
    assert EMULATED or y.get().tolist() == [-7] * 4


def test_variables_stay_single(module):
    y, before = gpuarray.to_gpu(np.zeros(4, np.float32)), module.get_function("look")
    module.get_function("up")(block=8)
    module.variables["offset"] = 0.5
    module.get_function("down")(y, block=1)
    assert EMULATED or (y.get()[0], module.variables["count"]) == (16.5, 15)
    before(y, block=4)
    assert EMULATED or y.get().tolist() == [1, 2, 4, 8]


def test_a_call_chooses_among_the_instances(module):
    y = gpuarray.to_gpu(np.zeros(4, np.int32))
    assert module.get_function("fill").instance_for(y, block=4).kernel.name == "fill<int, 6>"


@real_gpu
def test_a_part_under_torch_compile(module, torch):
    import jitcache.torch  # noqa: F401

    scale, fill = module.get_function("scale"), module.get_function("fill").bind(N=5)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(x):
        y, z = torch.empty_like(x), torch.empty_like(x)
        scale(x + 1, y, block=4)
        fill(z, block=4)
        return y + z

    assert run(torch.arange(4.0, device="cuda")).tolist() == [8, 11, 14, 17] and module._is_partial


@real_gpu
def test_a_part_under_jax(module):
    jax = pytest.importorskip("jax")
    import jitcache.jax

    scale = module.get_function("scale")
    run = jax.jit(lambda x: jitcache.jax.call(scale, x, jax.ShapeDtypeStruct(x.shape, x.dtype), block=4))
    assert np.ravel(run(jax.numpy.arange(4.0))).tolist() == [0, 3, 6, 9] and module._is_partial
