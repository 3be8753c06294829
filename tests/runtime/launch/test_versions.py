"""Both launch paths bump the version of each tensor that the kernel may write, and of no other."""

import numpy as np
import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths
from standin.libraries import Tensor
from support import python

import jitcache
from jitcache import ArgumentError, Strided, TensorMap, driver

SOURCE = r"""
#include <cuda/std/span>
struct __align__(64) Map { unsigned long long words[16]; };
struct Maps { Map maps[2]; };
struct Job { float* x; float* list[2]; cuda::std::span<float> rest; };
__global__ void loose(float* x, float* y) { *y = *x; }
__global__ void cast(const float* x, const float* y) { *(float*)y = *x; }
__global__ void job(Job job) { *job.list[1] = job.rest[0] = *job.x + *job.list[0]; }
__global__ void address(size_t x, size_t y) { *(float*)y = *(float*)x; }
__global__ void maps(const __grid_constant__ Maps all) {
    asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];" ::"l"(all.maps + 1), "r"(0));
}
__global__ void picked(const __grid_constant__ Maps all, int at) {
    asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];" ::"l"(all.maps + at), "r"(0));
}
__global__ void hidden(const __grid_constant__ Map map, Map* copy) { *copy = map; }
"""


def both(name):
    libraries.install()
    return BothPaths(jitcache.SourceModule(SOURCE, arch="sm_90").get_function(name))


def versions(*tensors):
    return [tensor._version for tensor in tensors]


@pytest.mark.parametrize("name", ["loose", "cast"])
@standin.isolated
def test_pointers(name):
    call, x, y = both(name), Tensor(), Tensor()
    call(x, y), call(x, Strided(y))
    assert versions(x, y) == [0, 4] and call.compiled is not False
    call.function(x, y, block=1, grid=0)
    with pytest.raises(ArgumentError):
        call(Tensor("int32"), y)
    call.function.prepare("PP")
    for _ in range(2):
        call.function.prepared_call(1, 1, x, y)
    assert versions(x, y) == [0, 6]
    call(libraries.interface(readonly=True), y)
    with pytest.raises(ArgumentError, match="read-only, and the kernel stores through it"):
        call(x, libraries.interface(readonly=True))


@standin.isolated
def test_fields():
    call, tensors = both("job"), [Tensor() for _ in range(4)]
    call({"x": tensors[0], "list": tensors[1:3], "rest": tensors[3]})
    assert versions(*tensors) == [0, 0, 2, 2] and call.compiled is not False


@standin.isolated
def test_integers_that_are_prepared_as_pointers():
    function, x, y = both("address").function.prepare("PP"), Tensor(), Tensor()
    for _ in range(2):
        function.prepared_call(1, 1, x, y)
    assert versions(x, y) == [0, 2]
    with pytest.raises(ArgumentError, match=r"argument 2 .* raw address"):
        function.benchmark(x.data_ptr(), y.data_ptr(), block=1, restore=True)


@standin.isolated
def test_tensor_maps():
    call, hidden, x, y = both("maps"), both("hidden"), Tensor(), Tensor()
    for readonly in (False, True):
        call([[TensorMap(x, 4, readonly=readonly), TensorMap(y, 4)]])
    assert versions(x, y) == [0, 4] and call.compiled is not False
    with pytest.raises(ArgumentError, match=r"all\.maps\[1\] .* leave out readonly=True"):
        call([[TensorMap(x, 4), TensorMap(y, 4, readonly=True)]])
    hidden(TensorMap(x, 4, readonly=True), None), hidden(TensorMap(y, 4), None)
    assert versions(x, y) == [0, 6]


@standin.isolated
def test_a_tensor_map_that_is_picked_at_run_time():
    call, x, y = both("picked"), Tensor(), Tensor()
    call([[TensorMap(x, 4, readonly=True), TensorMap(y, 4)]], 1)
    assert versions(x, y) == [0, 2]
    with pytest.raises(ArgumentError, match="stores through one of its tensor maps, but all are read-only"):
        call([[TensorMap(each, 4, readonly=True) for each in (x, y)]], 1)


@standin.isolated
def test_copies_and_array_operations():
    libraries.install()
    x, y = Tensor(), Tensor()
    driver.memcpy_dtod(y, x, 16), driver.memcpy_htod(y, np.ones(4, "f")), driver.memset_d32(y, 0, 4)
    jitcache.cumath.sin(jitcache.gpuarray.zeros(4, "f"), out=y)
    jitcache.elementwise.ElementwiseKernel("float* x, float* y", "y[i] = x[i]")(x, y)
    assert versions(x, y) == [0, 5]


@pytest.mark.parametrize(
    "mode", ["contextlib.nullcontext()", "torch.inference_mode()", "torch._subclasses.FakeTensorMode()"]
)
def test_the_real_torch_sees_each_bump(framework, mode):
    framework("torch")
    python(f"""
import contextlib, torch
from jitcache.runtime.interop.tensors import find_negation_bit, version_bumper
from jitcache.runtime.launcher import COMPILED
with {mode}:
    bump, bit = version_bumper(), find_negation_bit()
assert all(bit) and (bump is not torch._C._increment_version) == COMPILED
with torch.inference_mode():
    inference = torch.ones(2)
x, y, parameter = torch.ones(2), torch.ones(2), torch.nn.Parameter(torch.ones(2))
bump([x, x[1:], inference, y.data, parameter])
assert (x._version, y._version, parameter._version) == (2, 0, 1)
""")
