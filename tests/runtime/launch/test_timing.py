"""Timing and occupancy. The stand-in's answers depend on the launch, so that wrong arguments or sums would show."""

import numpy as np
import pytest
import standin
from standin.kernels import module

import jitcache
from jitcache import LaunchError, driver


@standin.isolated
def test_timing():
    take, host = module().get_function("take_floats"), np.zeros(4, "f")
    assert take(None, block=1, time_kernel=True) == 0.00025
    standin.calls()
    timing = take.benchmark(jitcache.Out(host), block=1, warmup=2, repeat=7)
    assert (timing, len(standin.calls("launch")), host.any()) == ((0.00025, 0, 0.00025, 7), 9, False)
    assert repr(take.benchmark(None, block=1)) == "median 250.00 µs, spread 0.00 µs, fastest 250.00 µs (400 runs)"
    with pytest.raises(jitcache.UsageError, match="repeat"):
        take.benchmark(None, block=1, repeat=0)


@standin.isolated
def test_the_statistics_of_uneven_runs():
    nothing = module().get_function("nothing")
    standin.configure(microseconds="9000,1,500,100,4000,200,800,300,1100,150,700,7")  # The first two are the warm-up.
    timing = nothing.benchmark(block=1, warmup=2, repeat=9)
    assert timing == pytest.approx((500e-6, 800e-6 - 200e-6, 100e-6, 9))
    assert repr(timing) == "median 500.00 µs, spread 600.00 µs, fastest 100.00 µs (9 runs)"
    standin.configure(microseconds="8000,1000,2000,4000")  # The quartiles fall between runs.
    timing = nothing.benchmark(block=1, warmup=0, repeat=4)
    assert repr(timing) == "median 3.00 ms, spread 3.25 ms, fastest 1.00 ms (4 runs)"
    standin.configure(microseconds=2_500_000)
    assert repr(nothing.benchmark(block=1, repeat=1)) == "median 2.50 s, spread 0.00 s, fastest 2.50 s (1 runs)"


@standin.isolated
def test_the_number_of_runs_follows_the_trial_after_the_warm_up():
    nothing = module().get_function("nothing")
    for trial, runs in ((0, 1000), (20, 1000), (2000, 50), (12500, 8), (900_000, 5)):
        standin.configure(microseconds=f"1,1,1,{trial},40")
        assert nothing.benchmark(block=1) == pytest.approx((40e-6, 0, 40e-6, runs))
        assert len(standin.calls("launch")) == 3 + 1 + runs


@standin.isolated
def test_each_timed_call_measures_its_own_kernel():
    nothing = module().get_function("nothing").prepare("")
    standin.configure(microseconds="100,2000,30,400")
    start = driver.Event().record()
    assert nothing(block=1, time_kernel=True) == pytest.approx(100e-6)
    first, second = nothing.prepared_timed_call(1, 1), nothing.prepared_timed_call(1, 1)
    nothing(block=1)
    assert (second(), first()) == pytest.approx((30e-6, 2000e-6))
    end = driver.Event().record()
    assert (end.time_since(start), start.time_till(end)) == pytest.approx((2.53, 2.53))


@standin.isolated
def test_active_blocks_depend_on_threads_registers_and_shared_memory():
    standin.configure(registers=64, static_shared=1000)
    blocks = module().get_function("nothing").max_active_blocks
    assert [blocks(size) for size in (1, 100, (8, 4, 8), 1024)] == [32, 8, 4, 1]
    assert [blocks(32, shared) for shared in (9000, 40_000, 100_000)] == [23, 5, 2]  # The last needs the opt-in.
    with pytest.raises(LaunchError, match="2048 threads"):
        blocks((64, 32))


@standin.isolated
def test_the_suggested_block_depends_on_registers_shared_memory_and_the_limit():
    standin.configure(registers=40)
    suggest = module().get_function("nothing").suggest_block_size
    assert suggest()._asdict() == {"block": 544, "min_grid": 12}
    assert [suggest(limit=200), suggest(100_000), suggest(100_000, 200)] == [(96, 68), (800, 8), (200, 8)]
    with pytest.raises(LaunchError, match="300000 bytes of dynamic"):
        suggest(300_000)


@standin.isolated
def test_the_advice_for_a_cooperative_launch_counts_its_shared_memory():
    with pytest.raises(LaunchError, match="12 such blocks fit, not 14"):
        module().get_function("nothing")(block=(8, 8), grid=(7, 2), shared=70_000, cooperative=True)
