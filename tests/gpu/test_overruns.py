"""The overrun check against the GPU: its arithmetic, debug mode's guard bands, and real libraries' storage."""

import re
import warnings

import numpy as np
import overrunners
import pytest
from overrunners import refusal

import jitcache
from jitcache import ArgumentError, KernelError, SourceModule, driver, gpuarray

pytestmark = pytest.mark.gpu

PUT = "__global__ void put(float *y, long at) { y[at] = 1; }"


def zeros(count):
    return gpuarray.zeros(count, "f4")


def debugged(source, monkeypatch):
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", jitcache.CompilerWarning)
        plain = SourceModule(source)
        patch.setenv("JITCACHE_DEBUG", "1")
        return plain, SourceModule(source)


def strays(function, *args, **options):
    try:
        function(*args, **options)
    except KernelError as error:
        assert error.code is None
        return True
    return False


def test_the_gpu_computes_what_the_evaluator_is_held_to():
    source, calls = overrunners.instruction_cases()
    module, out = SourceModule(source), gpuarray.empty(len(calls), "i8")
    for at, (name, numbers, _) in enumerate(calls):
        module.get_function(name)(None, out[at:], *numbers, block=1)
    assert not str([(*call, value) for call, value in zip(calls, out.get(), strict=True) if call[2] != value])[1:-1]


@pytest.mark.parametrize("first", range(100, 220, 20))
def test_random_kernels_against_the_guard_bands(first, monkeypatch, tmp_path):
    seeds, found = range(first, first + 20), []
    plain, guarded = debugged(overrunners.device_source(seeds), monkeypatch)
    for case in overrunners.cases(seeds, tmp_path, 12):
        sizes, others = {"grid": case.grid, "block": case.block}, (gpuarray.to_gpu(case.flags), case.n, case.m)
        does_stray = strays(guarded.get_function(case.name, check=False), zeros(case.length), *others, **sizes)
        assert does_stray == bool(len(case.outside)), case
        with jitcache.Graph():  # It is never replayed, so an overrun that is missed does no harm.
            is_refused = bool(refusal(plain.get_function(case.name), zeros(case.length), *others, **sizes))
        assert does_stray or not is_refused, case
        found += [is_refused] * does_stray
    assert len(found) > 50 and sum(found) > 0.65 * len(found)


def test_the_usual_bugs_against_the_guard_bands(monkeypatch):
    _, guarded = debugged(overrunners.USUAL, monkeypatch)
    for name, arguments, sizes, expected in overrunners.LAUNCHES:
        if name in ("asserts", "traps", "relocated") or (name in ("staged", "spans") and expected):
            continue
        arrays = []
        values = overrunners.with_arrays(arguments, lambda n, arrays=arrays: arrays.append(zeros(n)) or arrays[-1])
        does_stray = strays(guarded.get_function(name, check=False), *values, **sizes)
        has_nan = any(np.isnan(each.get()).any() for each in arrays)
        assert (does_stray or has_nan) == (expected is not None), (name, arguments)


def test_debug_mode_refuses_what_its_guard_bands_cannot_take(monkeypatch):
    _, module = debugged(overrunners.USUAL + PUT, monkeypatch)
    put = module.get_function("put")
    assert strays(put, zeros(4), 4, block=1) and refusal(put, zeros(4), 1 << 30, block=1)
    assert refusal(put.benchmark, zeros(4), 4, block=1, graph=True)
    assert refusal(module.get_function("staged"), zeros(64), block=64)
    assert refusal(module.get_function("guarded"), zeros(3), zeros(4), 4, block=4)


@pytest.mark.parametrize(("layout", "needed"), [("row", 31 * 24 + 8), ("col", 7 * 40 + 32)])
def test_a_tile_of_the_tensor_cores(layout, needed, monkeypatch):
    source = f"""#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void tile(float *y, int stride) {{
        fragment<accumulator, 32, 8, 16, float> sums;
        fill_fragment(sums, 1);
        store_matrix_sync(y, sums, stride, mem_{layout}_major);
    }}"""
    plain, guarded = debugged(source, monkeypatch)
    for length in (needed, needed - 1):
        arguments = zeros(length), 24 if layout == "row" else 40
        assert strays(guarded.get_function("tile", check=False), *arguments, block=32) == (length < needed)
        assert bool(refusal(plain.get_function("tile"), *arguments, block=32)) == (length < needed)


def test_a_refused_launch_changes_nothing():
    torch = pytest.importorskip("torch")
    source = "__global__ void fill(float *y) { y[blockIdx.x * blockDim.x + threadIdx.x] = 1; }"
    fill, y = SourceModule(source).get_function("fill"), torch.zeros(1000, device="cuda")
    for _ in range(2):
        with pytest.raises(ArgumentError, match=re.escape("fill would write y[1023], but y has 1000 elements")):
            fill(y, block=256, grid=4)
        assert not y.any()
        fill(y, block=250, grid=4)
        assert y.all()
        y.zero_()


def test_each_librarys_views_reach_their_storage_and_no_further():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    put = SourceModule(PUT).get_function("put")
    wholes = [torch.zeros(1000, device="cuda"), cupy.zeros(1000, "f4"), zeros(1000), driver.managed_zeros(1000, "f4")]
    for whole in wholes:
        for _ in range(2):
            assert [refusal(put, whole[10:14], at, block=1) for at in (-10, 0, 989)] == [None] * 3, type(whole)
            assert "from y[-10] to y[989]" in str(refusal(put, whole[10:14], 990, block=1)), type(whole)
            assert refusal(put, whole[10:14], -11, block=1) and refusal(put, whole, 1000, block=1)
        driver.Context.synchronize()
    tensor, array = (each[10:14] for each in wholes[:2])
    borrowed = [torch.from_dlpack(array), torch.as_tensor(array, device="cuda"), cupy.from_dlpack(tensor)]
    borrowed.append(torch.zeros(1000).pin_memory()[10:14])  # torch cannot resize its storage either.
    for view in (*borrowed, cupy.asarray(tensor), cupy.ndarray(4, "f4", array.data)):
        assert [refusal(put, view, at, block=1) for at in (-10, 989)] == [None] * 2, view
        assert refusal(put, view, 1 << 40, block=1), view
    driver.Context.synchronize()


@pytest.mark.parametrize("library", ["numba.cuda", "pycuda.gpuarray"])
def test_arrays_whose_storage_only_the_driver_knows(library):
    module, put = pytest.importorskip(library), SourceModule(PUT).get_function("put")
    if library == "pycuda.gpuarray":
        pytest.importorskip("pycuda.autoprimaryctx")
    whole = (module.to_gpu if hasattr(module, "to_gpu") else module.to_device)(np.zeros(1024, "f4"))
    for _ in range(2):
        assert [refusal(put, whole[10:14], at, block=1) for at in (-10, 1013)] == [None] * 2
        assert refusal(put, whole[10:14], 1 << 30, block=1)
    driver.Context.synchronize()


def test_a_tuning_rejects_a_config_before_it_runs():
    source = "__global__ void fill(float *y) { y[blockIdx.x * BLOCK + threadIdx.x] = 1; }"

    def launch(config, y):
        return {"block": config["BLOCK"], "grid": -(-y.size // config["BLOCK"])}

    fill = jitcache.autotune(source, "fill", space={"BLOCK": [64, 100, 128]}, launch=launch)
    with pytest.warns(jitcache.TuningWarning, match="2 of 3 configs write where they must not"):
        fill(y := zeros(1000))
    assert y.get().all()
    errors = {trial.config["BLOCK"]: trial.error for trial in fill.trials}
    assert errors[100] is None and all("would write y[1023]" in errors[block] for block in (64, 128))
    with pytest.raises(ArgumentError, match="would write y"):
        fill(zeros(1001))
