"""A launch that would overrun an array is refused, on both paths, and no other is."""

import gc
import os
import pickle
import re
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import overrunners
import pytest
import standin
from overrunners import refusal
from standin import libraries
from standin.kernels import BothPaths

import jitcache
from jitcache import ArgumentError, ArgumentWarning, In, InOut, Out, Strided, driver, gpuarray
from jitcache.elementwise import ElementwiseKernel
from jitcache.reduction import ReductionKernel

pytest.importorskip("jitcache.runtime._fast")

FILL = "__global__ void fill(float *y) { y[blockIdx.x * blockDim.x + threadIdx.x] = 1; }"
SHIFTED = "__global__ void put(float *y, long at) { y[at] = 1; }"


def function(source, check=True, **options):
    module = jitcache.SourceModule(source, **options)
    return BothPaths(module.get_function(next(iter(module.artifact.kernels)), check))


def floats(count):
    return gpuarray.empty(count, "f4")


@standin.isolated
def test_the_message_names_the_element_and_the_thread():
    fill = function(FILL)
    assert refusal(fill, floats(1000), block=256, grid=4).startswith(
        "fill would write y[1023], but y has 1000 elements: block (3, 0, 0), thread (255, 0, 0). Nothing was launched."
    )
    assert fill(floats(1024), block=256, grid=4)["grid"] == [4, 1, 1] and fill.compiled
    assert "y has 0 elements" in refusal(fill, floats(0))
    assert "y has 1 element:" in refusal(fill, floats(1), block=2)
    fill.function(floats(0), threads=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "nvrtc"},
        {"arch": "sm_100"},
        {"arch": ["sm_80", "sm_90"], "target": "fatbin"},
        {"options": ["-lineinfo"]},
    ],
    ids=str,
)
@standin.isolated
def test_the_bugs_that_people_write(options):
    module = jitcache.Module(jitcache.build(overrunners.USUAL, **{"arch": "sm_90"} | options))
    warnings.simplefilter("error")
    for name, arguments, sizes, expected in overrunners.LAUNCHES:
        found = refusal(BothPaths(module.get_function(name)), *overrunners.with_arrays(arguments, floats), **sizes)
        assert (found is None) if expected is None else re.search(expected, found or ""), (name, arguments, found)


@pytest.mark.parametrize(("first", "arch"), [(0, "sm_90"), (20, "sm_100"), (40, "sm_80")])
@standin.isolated
def test_random_kernels_are_refused_only_for_a_store_that_their_twins_make(first, arch, tmp_path):
    seeds, found = range(first, first + 20), []
    warnings.simplefilter("ignore")
    module = jitcache.Module(jitcache.build(overrunners.device_source(seeds), arch=arch, backend="nvrtc"))
    for case in overrunners.cases(seeds, tmp_path, 20):
        arguments = floats(case.length), gpuarray.to_gpu(case.flags), case.n, case.m
        if message := refusal(BothPaths(module.get_function(case.name)), *arguments, grid=case.grid, block=case.block):
            index, _, x, y, _, column, row, _ = map(int, re.findall(r"(?<!\w)-?\d+", message))
            assert [x, y, column, row, index] in case.outside.tolist(), case
        found += [bool(message)] * bool(len(case.outside))
    assert len(found) > 100 and sum(found) > 0.7 * len(found)


@standin.isolated
def test_a_32_bit_index_that_overflows():
    source = """__global__ void k(char *y, size_t n) {
        INDEX i = (INDEX)blockIdx.x * blockDim.x + threadIdx.x;
        if (i < (long)n) y[i] = 1;
    }"""
    y = libraries.Tensor("int8", shape=(n := 3 << 30,))
    libraries.install()
    y.untyped_storage().nbytes = lambda: n
    message = refusal(function(source.replace("INDEX", "int")), y, n, threads=n, block=256)
    assert "y[-" in message and "32-bit index overflows" in message
    assert refusal(function(source.replace("INDEX", "long")), y, n, threads=n, block=256) is None


@standin.isolated
def test_a_view_may_reach_all_of_its_storage():
    put, whole = function(SHIFTED), floats(256)
    libraries.install()
    sliced = libraries.ndarray()
    sliced.base, sliced.nbytes, sliced.data.ptr = libraries.ndarray(), 16, sliced.data.ptr + 40
    sliced.base.data.ptr = sliced.data.mem.ptr
    foreign = libraries.interface()
    foreign.__cuda_array_interface__["data"] = (int(foreign.memory) + 40, False)
    borrowed = libraries.Tensor(offset=40)
    borrowed.untyped_storage().nbytes, borrowed.untyped_storage().resizable = lambda: 56, lambda: False
    views = [whole[10:14], libraries.Tensor(offset=40), sliced, borrowed, Strided(whole[10:2:-2])]
    views += [
        foreign,
        driver.managed_empty(256, "f4")[10:14],
        gpuarray.GPUArray(4, "f4", gpudata=int(whole.gpudata) + 40),
    ]
    for view in views[:-1]:
        assert [refusal(put, view, at) for at in (-10, 0, 4, 245)] == [None] * 4, view
        assert "in memory that goes from y[-10] to y[245]" in refusal(put, view, 246)
        assert "would write y[-11], but y has 4 elements" in refusal(put, view, -11)
    assert refusal(put, views[-1], 245) is None and refusal(put, views[-1], 1 << 20)
    put(views[0], 100)
    assert put.compiled


@standin.isolated
def test_each_kind_of_array_is_checked_after_the_first_call_too():
    put, host = function(SHIFTED).function, np.zeros(256, "f4")
    libraries.install()
    put.prepare("Pl")
    calls = [lambda y, at: put(y, at, block=1), lambda y, at: put.prepared_call(1, 1, y, at)]
    calls += [lambda y, at: put(y=y, at=at, block=1, time_kernel=True), lambda y, at: put.benchmark(y, at, block=1)]
    arrays = [floats(256), driver.mem_alloc(1024), libraries.Tensor(), libraries.ndarray(), libraries.interface()]
    for array in (*arrays, In(host), Out(host), InOut(host)):
        for call in calls:
            for _ in range(2):
                call(array, 255)
                standin.calls()
                assert "y[256]" in refusal(call, array, 256) and not standin.calls("launch")


@standin.isolated
def test_a_remembered_verdict_holds_only_for_its_own_sizes():
    source = "__global__ void k(float *y, const float *b, int n) { y[blockIdx.z * blockDim.y + n + (b ? 1 : 0)] = 1; }"
    call, y = function(source), floats(10)
    for _ in range(2):
        for n in range(-300, 300):
            assert (refusal(call, y, None, n) is None) == (0 <= n < 10)
        assert refusal(call, floats(9), None, 9) and refusal(call, y, y, 9)
        assert not refusal(call, y, None, 8, grid=(1, 1, 2)) and refusal(call, y, None, 8, grid=(1, 1, 3))
        assert refusal(call, y, None, 8, grid=(1, 1, 2), block=(1, 2))


@standin.isolated
def test_it_does_not_hold_for_other_pointers_that_the_kernel_compares():
    call = function("__global__ void k(float *y, float *end) { for (; y < end; y++) *y = 1; }")
    y = floats(64)
    assert not refusal(call, y, int(y.gpudata) + 256) and refusal(call, y, int(y.gpudata) + 512)


@standin.isolated
def test_a_view_with_more_elements_than_memory_is_bound_by_the_memory():
    put = function(SHIFTED)
    libraries.install()
    for library in ("torch", "cupy", "interface"):
        view = Strided(libraries.like(library, np.broadcast_to(np.zeros(1, "f4"), 1000)))
        assert not refusal(put, view, 0) and refusal(put, view, 256), library
    assert refusal(put, Strided(floats(9)[::-1]), 1)


@standin.isolated
def test_a_holder_of_a_part_of_an_allocation_may_reach_the_rest():
    class Part(driver.PointerHolderBase):
        memory, nbytes = driver.mem_alloc(1024), 16

        def get_pointer(self):
            return int(self.memory)

    put = function(SHIFTED)
    for array in (Part(), gpuarray.GPUArray(4, "f4", gpudata=Part())):
        assert not refusal(put, array, 255) and refusal(put, array, 256)


@standin.isolated
def test_raw_addresses_are_not_checked_but_the_arrays_beside_them_are():
    call, y = function("__global__ void k(const float *x, float *y) { y[9] = x[9]; }"), floats(4)
    assert refusal(call, int(y.gpudata), int(y.gpudata)) is None
    assert "write y[9]" in refusal(call, int(y.gpudata), y)


@standin.isolated
def test_a_load_that_reaches_no_store_gives_one_warning():
    module = jitcache.SourceModule(overrunners.USUAL)
    for name in ("prefetch", "masked", "tile_in_part", "low_half", "replaced", "scratch", "capped", "last_word"):
        kernel, y = module.get_function(name), floats(102)
        x = gpuarray.empty(406, "u1") if name == "last_word" else floats(102)
        with pytest.warns(ArgumentWarning, match=rf"{name} would read x\[\d+\], but x has .*the launch goes on"):
            kernel(x, y, 102, block=128)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert (call := BothPaths(kernel))(x, y, 102, block=128) and call.compiled
            assert "write y[101]" in refusal(call, x, floats(101), 102, block=128)


@standin.isolated
def test_the_check_can_be_turned_off():
    y = floats(4)
    assert function(FILL, check=False)(y, block=5)
    fill = function(FILL)
    os.environ["JITCACHE_CHECK"] = "off"
    warnings.simplefilter("error")
    assert fill(y, block=5) and fill.compiled
    os.environ["JITCACHE_CHECK"] = "warn"
    with pytest.warns(ArgumentWarning, match=r"y\[4\]") as caught:
        assert fill(y, block=5)
    assert len(caught) == 1 and "Nothing was launched" not in str(caught[0].message)
    del os.environ["JITCACHE_CHECK"]
    assert refusal(fill, y, block=5)


@standin.isolated
def test_a_fatbin_is_refused_only_if_the_code_of_each_arch_overruns():
    source = "__global__ void k(float *y) { y[__CUDA_ARCH__ == FIRST ? 9 : 4] = 1; }"
    for first in (800, 900):
        built = jitcache.build(source, arch=["sm_80", "sm_90"], target="fatbin", options=[f"-DFIRST={first}"])
        call = BothPaths(jitcache.Module(built).get_function("k"))
        assert refusal(call, floats(5)) is None and refusal(call, floats(4))


@standin.isolated
def test_the_table_is_kept_wherever_the_kernel_goes(tmp_path):
    artifact = jitcache.build(FILL, arch="sm_90")
    artifact.save(tmp_path / "saved")
    linked = jitcache.link([jitcache.build(FILL, arch="sm_90", target="ptx")], arch="sm_90")
    artifacts = [pickle.loads(pickle.dumps(artifact)), jitcache.Artifact.load(tmp_path / "saved"), linked]
    modules = [*map(jitcache.Module, artifacts), driver.module_from_buffer(str(artifact.ptx).encode())]
    for module in modules:
        fill = module.get_function("fill")
        assert refusal(fill, floats(4), block=5) and not refusal(fill, floats(5), block=5)
    template = jitcache.SourceModule("template <class T> " + FILL.replace("float", "T")).get_function("fill")
    for _ in range(2):
        assert not refusal(template, floats(5), block=5) and refusal(template, floats(4), block=5)


@standin.isolated
def test_a_refused_launch_is_not_captured():
    fill, y = function(FILL).function, floats(4)
    with jitcache.Graph():
        standin.calls()
        assert refusal(fill, y, block=5) and not standin.calls("launch")


@standin.isolated
def test_generated_kernels_are_checked_whatever_their_snippets_look_like():
    x, z = floats(5000), floats(5000)
    for snippet, wrong in (("z[i] = x[i + 1]", r"x\[5000\]"), ("if (i < 4000) z[i] = x[i - 1]", r"x\[-1\]")):
        with pytest.raises(ArgumentError, match=wrong):
            ElementwiseKernel("float *z, const float *x", snippet)(z, x)
    guarded = ElementwiseKernel("float *z, const float *x, int m", "if (i < m) z[i] = x[i]")
    assert not refusal(guarded, z, floats(100), 100) and refusal(guarded, z, floats(100), 101)
    table = ElementwiseKernel("float *z, const float *x", "z[i] = x[i / 2]")
    assert not refusal(table, z, floats(2500)) and refusal(table, z, floats(2499))
    with pytest.warns(ArgumentWarning, match=r"x\[5000\]"):
        ReductionKernel("f4", 0, "a + b", "x[i + 1]", "const float *x")(x)


@standin.isolated
def test_checking_keeps_no_array_alive_and_passes_on_an_error_of_its_library():
    put, whole = function(SHIFTED), floats(256)
    view = whole[1:]
    count = sys.getrefcount(view)
    gc.disable()
    for at in (0, -1, -2) * 50:
        refusal(put.function, view, at, block=1)
    assert sys.getrefcount(view) == count
    libraries.install()
    tensor = libraries.Tensor()
    tensor.untyped_storage = lambda: SimpleNamespace(resizable=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        put.function(tensor, 100, block=1)
