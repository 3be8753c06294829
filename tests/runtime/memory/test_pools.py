"""Memory pools, on a stand-in whose memory can run out."""

import gc
import operator

import numpy as np
import pytest
import standin

import jitcache
from jitcache import LogicError, driver, gpuarray, tools

MIB = 1 << 20


@standin.isolated
def test_a_freed_block_serves_a_like_size():
    pool = tools.DeviceMemoryPool()
    first = pool.allocate(1000)
    address = int(first)
    assert (len(first), pool.active_blocks, pool.active_bytes, pool.managed_bytes) == (1000, 1, 1000, 1024)
    first.free()
    for action in (first.free, first.get_pointer):
        with pytest.raises(LogicError, match="freed"):
            action()
    larger, alike = pool.allocate(1025), pool.allocate(1024)
    assert int(alike) == address != int(larger) and not standin.calls("free")
    del larger
    pool.stop_holding()
    assert (pool.held_blocks, len(standin.calls("free"))) == (0, 1)
    del alike
    assert (pool.managed_bytes, len(standin.calls("free"))) == (0, 1)


@standin.isolated
def test_each_size_fits_its_bin_closely():
    for bits in (0, 2, 4):
        pool = tools.DeviceMemoryPool(bits)
        for size in (*range(1, 600), *(2**n + extra for n in range(9, 45) for extra in (-1, 0, 1))):
            block = pool.alloc_size(pool.bin_number(size))
            assert size <= block <= size * (1 + 2**-bits) and pool.bin_number(block) == pool.bin_number(size)
    assert [tools.bitlog2(n) for n in (0, 1, 2, 3, 1 << 40)] == [0, 0, 1, 1, 40]


@standin.isolated
def test_held_memory_is_given_back_before_an_allocation_fails():
    standin.configure(memory=64 * MIB)
    pool, a = tools.DeviceMemoryPool(), gpuarray.empty(MIB, "u1")
    for allocate in (driver.mem_alloc, tools.DeviceMemoryPool().allocate, lambda n: gpuarray.empty(n, "u1")):
        _ = pool.allocate(8 * MIB), a + a, a + a
        del _
        allocate(62 * MIB)
        assert pool.held_blocks == 0
    with pytest.raises(jitcache.MemoryError, match="bytes free"):
        pool.allocate(64 * MIB)
    assert pool.active_blocks == 0


@standin.isolated
def test_the_default_pool_keeps_little_and_mem_alloc_none():
    standin.configure(memory=64 * MIB)
    a = gpuarray.empty(MIB, "u1")
    free, _ = driver.mem_get_info()
    results = [a + a for _ in range(10)]
    standin.calls()
    results.clear()
    assert 6 <= len(standin.calls("free")) < 10
    assert driver.mem_get_info()[0] == free
    standin.calls()
    driver.mem_alloc(8), gpuarray.empty(8, "f", lambda nbytes: driver.mem_alloc(nbytes))
    assert len(standin.calls("free")) == 2


@standin.isolated
@pytest.mark.parametrize("way", ["array", "allocation", "copy"])
def test_a_block_that_another_stream_used_is_reused_only_after_a_wait(way):
    pool, stream = tools.DeviceMemoryPool(), driver.Stream()
    function = jitcache.SourceModule("__global__ void k(float *x) {}").get_function("k")
    seen = set()
    while not standin.calls("synchronize"):
        assert len(seen) < 100
        a = gpuarray.empty(8, "f", pool.allocate)
        is_reused = a.ptr in seen
        seen.add(a.ptr)
        if way == "copy":
            driver.memcpy_htod_async(a.gpudata, np.zeros(8, "f"), stream)
        else:
            function(a if way == "array" else a.gpudata, block=1, stream=stream)
        del a
        assert not is_reused or len(seen) == 16
    assert is_reused and len(seen) == 16


@standin.isolated
def test_a_result_is_reused_at_once_unless_its_address_was_read():
    a = gpuarray.zeros(8, "f")
    function = jitcache.SourceModule("__global__ void k(float *x) {}").get_function("k")
    for use, is_reused in (
        (lambda result: [function(each, block=1) for each in (result, result, result.gpudata)], True),
        (lambda result: (result * result).get(), True),
        (lambda result: result.ptr, False),
        (lambda result: result.gpudata.get_pointer(), False),
        (lambda result: operator.index(result.gpudata), False),
    ):
        result = a + a
        use(result)
        address, result = result._address, None
        assert ((a + a)._address == address) == is_reused


@standin.isolated
def test_an_empty_array_waits_once_for_its_blocks_last_owner_if_its_address_escapes():
    for read, waits in (
        (lambda a: a.ptr, 1),
        (lambda a: a[1:].gpudata, 1),
        (lambda a: a.__cuda_array_interface__, 1),
        (lambda a: a.__dlpack__(stream=-1), 1),
        (lambda a: a.__dlpack__(), 0),
        (lambda a: (a.__dlpack__(), a.ptr), 1),
    ):
        read(gpuarray.empty(8, "f"))  # A new block has had no owner.
        assert not standin.calls("synchronize")
        gpuarray.zeros(8, "f")
        a = gpuarray.empty(8, "f")
        read(a), read(a)
        assert len(standin.calls("synchronize")) == waits


@standin.isolated
def test_a_block_is_not_reused_while_another_context_or_a_forgotten_stream_may_use_it():
    a, b = gpuarray.zeros(8, "f"), gpuarray.zeros(8, "f").fill(1, driver.Stream())
    peer = driver.Device(1).make_context()
    driver.memcpy_peer_async(kept := driver.mem_alloc(32), a, 32)
    peer.pop()
    addresses, b.stream = (a._address, b._address), None
    del a, b
    assert [call["pointer"] for call in standin.calls("free")] == [addresses[0]]
    assert addresses[1] not in [each._address for each in (gpuarray.zeros(8, "f"), gpuarray.zeros(8, "f"), kept)]


@standin.isolated
def test_an_out_never_shows_an_earlier_arrays_data():
    function, result = jitcache.SourceModule("__global__ void k(float *x) {}").get_function("k"), np.ones(8, "f")
    for _ in range(2):
        gpuarray.ones(8, "f")
        function(driver.Out(result), block=1)
        assert not result.any()


def test_a_context_can_be_popped_by_a_finalizer_at_exit():
    done = standin.run("""
from jitcache import driver
class Holder:
    def __del__(self):
        self.context.pop()
holder = Holder()
holder.context = driver.Device(0).make_context()
""")
    assert (done.returncode, done.stderr) == (0, "")


def test_pinned_memory_outlives_its_copy_with_no_extension_too():
    done = standin.run(
        """
import sys
sys.modules["jitcache.runtime._fast"] = None
from jitcache import driver, tools
pool, memory = tools.PageLockedMemoryPool(), driver.mem_alloc(16)
for _ in range(20):
    driver.memcpy_htod_async(int(memory), pool.allocate(4, "f"))
print(pool.active_blocks)
""",
        busy=1,
    )
    assert done.stdout == "20\n", done.stderr


@standin.isolated
def test_a_copy_on_a_non_blocking_stream_waits_for_its_memorys_last_user():
    stream = driver.Stream(driver.stream_flags.NON_BLOCKING)
    for allocator in (tools.DeviceMemoryPool().allocate, driver.mem_alloc):
        gpuarray.to_gpu_async(np.zeros(8), allocator, stream)
        assert [(call["stream"], call["after"]) for call in standin.calls("wait")] == [(stream.handle, 0)]


@standin.isolated
def test_pinned_memory_goes_back_with_its_last_view():
    pool = tools.PageLockedMemoryPool()
    array = pool.allocate((4, 8), "f", order="F")
    address, view = array.ctypes.data, array[1]
    assert array.flags.f_contiguous and len(array.base) == 128
    del array
    assert pool.held_blocks == 0
    del view
    assert pool.held_blocks == 1 and pool.allocate(32, "i").ctypes.data == address
    del pool
    gc.collect()
    assert len(standin.calls("free")) == 1


def test_pools_that_outlive_their_module_end_quietly():
    done = standin.run("""
import os, sys
from jitcache.runtime.memory import pools
held, stopped = pools.DeviceMemoryPool(), pools.DeviceMemoryPool()
held.allocate(8), stopped.stop_holding()
sys.kept, os.kept = (os, pools), (held, stopped.allocate(8))  # Python clears `os` after `pools`.
""")
    assert (done.returncode, done.stderr) == (0, "")


@standin.isolated
def test_hasattr_answers_for_a_freed_block():
    block = tools.DeviceMemoryPool().allocate(8)
    block.free()
    assert [name for name in dir(block) if not hasattr(block, name)] == ["_address"]
