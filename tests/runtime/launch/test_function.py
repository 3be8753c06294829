"""Launch sizes and limits, prepared calls and introspection."""

import inspect
import struct

import numpy as np
import pytest
import standin
from standin.kernels import BothPaths, address, module

import jitcache
from jitcache import ArgumentError, LaunchError, driver, gpuarray
from jitcache.core.cxx.parameter import Param
from jitcache.core.kernel import Kernel
from jitcache.runtime.launcher import COMPILED


@standin.isolated
def test_sizes():
    nothing = BothPaths("nothing")
    for size in ((4, 2), [4, 2, 1], (np.int64(4), 2), np.array([4, 2])):
        launch = nothing(block=size, grid=size)
        assert launch["block"] == launch["grid"] == [4, 2, 1]
    for size in (2.0, (), (1, 1, 1, 1), (1, 2.0), "4", b"4"):
        with pytest.raises(ArgumentError, match="grid must be an int or a tuple of one to three"):
            nothing(grid=size)
    with pytest.raises(ArgumentError, match="unknown keyword 'blocks'"):
        nothing(blocks=1)
    with pytest.raises(ArgumentError, match="unknown keyword 'check'"):
        nothing(check=False)
    with pytest.raises(ArgumentError, match="block=256"):
        nothing.function(grid=1)
    with pytest.raises(jitcache.UsageError, match="shared must be from 0"):
        nothing(shared=-1)
    nothing(texrefs=[])
    with pytest.raises(NotImplementedError, match="texture object"):
        nothing(texrefs=[object()])
    nothing.function(block=1, grid=(4, 0))
    assert not standin.calls("launch")


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"block": 1025}, "block.x is 1025.* 1 to 1024"),
        ({}, {"block": 0}, "block.x is 0"),
        ({}, {"block": (64, 32)}, "2048 threads is too large: this device allows 1024"),
        ({}, {"grid": 2**32 + 1}, "grid.x is 4294967297.* 2147483647"),
        ({}, {"grid": (1, 70000)}, "grid.y is 70000.* 65535"),
        ({"registers": 128}, {"block": 513}, "128 registers in each thread .* allows 512 threads"),
        ({"launch_bounds": 128}, {"block": 256}, "__launch_bounds__ allows 128"),
        ({"static_shared": 1000}, {"shared": 231449}, "231449 bytes of dynamic and 1000 of static.* 232448"),
        ({}, {"grid": 3, "cluster": 2}, "multiple of the cluster"),
        ({"capability": (8, 0)}, {"grid": 2, "cluster": 2}, "compute capability 9.0"),
        ({}, {"block": 1024, "grid": 9, "cooperative": True}, "8 such blocks fit, not 9"),
    ],
)
@standin.isolated
def test_limits_are_named(settings, options, message):
    standin.configure(**settings)
    nothing = BothPaths("nothing")
    nothing()
    with pytest.raises(LaunchError, match=message):
        nothing(**options)


@standin.isolated
def test_shared_memory_clusters_and_cooperation():
    standin.configure(static_shared=1000)
    nothing = BothPaths("nothing")
    nothing()
    for shared in (49000, 231448):
        nothing.function(block=1, shared=shared)
        assert standin.calls("launch")[0]["shared"] == shared
    launch = nothing(grid=(4, 2), cluster=(2, 2), cooperative=True, stream=0x500, shared=8)
    assert [launch[key] for key in ("grid", "cluster", "cooperative", "stream", "shared")] == [
        [4, 2, 1],
        [2, 2, 1],
        1,
        0x500,
        8,
    ]
    assert nothing.compiled is not False
    assert nothing.function.suggest_block_size(limit=256) == (256, 32)
    assert nothing.function.max_active_blocks((16, 16)) == 8


@standin.isolated
def test_prepared_calls():
    saxpy, x, stream = module().get_function("saxpy"), gpuarray.zeros(4, "f"), driver.Stream()
    with pytest.raises(jitcache.LogicError, match=r"prepare\(\)"):
        saxpy.prepared_call(1, 1, 2, x, x, 4)
    expected = [struct.pack("f", 2), address(x.ptr), address(x.ptr), address(4)]
    for types in ("fPPN", "f2Pi", [np.float32, np.intp, None, np.dtype("u8")]):
        assert saxpy.prepare(types) is saxpy
        for python in (True, False):
            if COMPILED and not python:
                saxpy._prepared_call = saxpy._prepared_async_call = None
            saxpy.prepared_call((3, 2), (4, 1, 1), 2, x.gpudata, x.ptr, 4, shared_size=16)
            saxpy.prepared_async_call(3, 4, stream, 2, x, x, 4)
            first, second = standin.calls("launch")
            assert first["params"] == second["params"] == expected
            assert (first["grid"], first["block"], first["shared"], first["stream"]) == ([3, 2, 1], [4, 1, 1], 16, 0)
            assert second["stream"] == stream.handle
        vars(saxpy).pop("_prepared_call", vars(saxpy).pop("_prepared_async_call", None))
    assert saxpy.prepared_timed_call(1, 1, 2, x, x, 4)() == 0.00025
    with pytest.raises(ArgumentError, match="float32 elements"):
        saxpy.prepared_call(1, 1, 2, gpuarray.zeros(4), x, 4)
    for types, message in (("fPP", "3 arguments"), ("dPPN", "argument 1"), ("iPPN", "argument 1"), ("fPPz", "'z'")):
        with pytest.raises(ArgumentError, match=message):
            saxpy.prepare(types)


@standin.isolated
def test_a_format_supplies_unknown_types():
    take = jitcache.Function(module(), Kernel("take_f32", "take_f32", (Param(None, "?", 4),)))
    for letter in "fifi":
        take.prepare(letter)
        take.prepared_call(1, 1, 3)
        take.prepared_call(1, 1, 3)
        assert [call["params"] for call in standin.calls("launch")] == [[struct.pack(letter, 3)]] * 2
    with pytest.raises(ArgumentError, match="not known"):
        take(3, block=1)


@standin.isolated
def test_attributes():
    standin.configure(registers=40, static_shared=96)
    saxpy = module().get_function("saxpy")
    assert (saxpy.num_regs, saxpy.shared_size_bytes, saxpy.max_threads_per_block) == (40, 96, 1024)
    saxpy.set_attribute(driver.function_attribute.PREFERRED_SHARED_MEMORY_CARVEOUT, 50)
    assert saxpy.preferred_shared_memory_carveout == 50
    saxpy.set_cache_config(driver.func_cache.PREFER_L1)
    assert standin.calls("cache_config")[0]["value"] == 2
    assert not hasattr(saxpy, "num_legs")


@standin.isolated
def test_introspection_needs_no_driver():
    saxpy = module().get_function("saxpy")
    assert str(inspect.signature(saxpy)).startswith(
        "(a: 'float', x: 'const float*', y: 'float*', n: 'unsigned long', *, block"
    )
    assert "saxpy(float a, const float* x" in saxpy.__doc__
    assert list(inspect.signature(module().get_function("awkward")).parameters)[:4] == [
        "block_",
        "arg1",
        "lambda_",
        "block",
    ]
    assert "get_function" in jitcache.Function.__doc__
    assert not standin.calls()


@standin.isolated
def test_what_a_format_may_change():
    memory, take = driver.mem_alloc(4), module().get_function("take_u64").prepare("P")
    for _ in range(2):
        take.prepared_call(1, 1, memory)
    assert [call["params"] for call in standin.calls("launch")] == [[address(memory)]] * 2
    with pytest.raises(ArgumentError, match="an integer"):
        take.prepare("Q").prepared_call(1, 1, memory)
    for key, text, message in (("float2", "d", "not fit"), ("f64", "F", "not fit"), ("floats", "=P", "drop the '='")):
        with pytest.raises(ArgumentError, match=message):
            module().get_function(f"take_{key}").prepare(text)


@standin.isolated
def test_misplaced_keywords_are_explained():
    take = module().get_function("take_i32").prepare("i")
    with pytest.raises(ArgumentError, match="leave out time_kernel"):
        take.benchmark(1, block=1, time_kernel=True)
    for call in (take.prepared_call, take.prepared_timed_call):
        with pytest.raises(ArgumentError, match=r"'shared'.*shared_size="):
            call(1, 1, 1, shared=3)
