"""Where a `Graph` sends its work, and what it keeps. The stand-in does captured work at once, and replays nothing."""

import ctypes
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin
from standin import kernels, libraries

import jitcache
from jitcache import UsageError, curandom, driver, gpuarray


@standin.isolated
def test_all_work_in_the_block_goes_to_one_stream():
    take, a, stream = kernels.module().get_function("take_floats"), gpuarray.zeros(8, "f"), driver.Stream()
    take(a, block=1)
    standin.calls()
    with jitcache.Graph() as graph:
        take(a, block=1), take(a.ptr, block=1, stream=stream), take.prepare("P").prepared_call(1, 1, a.gpudata)
        a[:4] = (a + 1)[4:].copy()
        a.fill(2, stream), driver.memset_d8(a, 0, 4), gpuarray.ones(3, "d")
    work = standin.calls("launch", "copy", "fill", "wait")
    assert len(work) == 9 and len({call["stream"] for call in work} - {0, stream.handle}) == 1
    assert len({call["stream"] for call in work}) == 1 and a.stream is None
    graph.replay(), graph.replay(stream), take(a, block=1)
    assert [call["stream"] for call in standin.calls("graph", "launch")] == [0, stream.handle, 0]


@standin.isolated
def test_memory_and_modules_live_as_long_as_the_graph():
    a, b, memory = gpuarray.zeros(8, "f"), gpuarray.zeros(8, "f"), driver.mem_alloc(32)
    function = jitcache.SourceModule("__global__ void k(float *x, float *y, float *z) {}").get_function("k")
    with jitcache.Graph() as graph:
        function(a[1:], b + b, memory, block=1)
    alive = weakref.ref(a.gpudata)
    memory.free(), b.gpudata.free()
    del a, function
    gc.collect(), driver.mem_get_info()
    assert alive() and not standin.calls("free", "unload")
    del graph
    gc.collect(), driver.mem_get_info()
    assert sorted(call["call"] for call in standin.calls("free", "unload")) == ["free"] * 4 + ["unload"]


@standin.isolated
def test_a_replay_follows_torchs_stream_and_waits_for_busy_ones():
    libraries.install(cupy=False)
    take, a, stream = kernels.module().get_function("take_floats"), gpuarray.zeros(8, "f"), driver.Stream(1)
    with jitcache.Graph() as ours:
        take(a, block=1)
    with jitcache.Graph() as raw:
        take(a.ptr, block=1)
    take(a, block=1, stream=stream)
    standin.calls()
    ours.replay()
    assert [(call["call"], call["stream"]) for call in standin.calls("wait", "graph")] == [("wait", 0), ("graph", 0)]
    with jitcache.Graph(), pytest.raises(UsageError, match="has a current stream"):
        libraries.streams.torch = 0x100
        take(a, block=1)
    ours.replay(), raw.replay()
    assert [call["stream"] for call in standin.calls("graph")] == [0, 0x100]
    with pytest.raises(UsageError, match="has a current stream"), jitcache.Graph():
        pass


@standin.isolated
def test_memory_whose_address_was_read_in_the_block_is_kept():
    with jitcache.Graph() as graph:
        temporary = gpuarray.empty(100, "f")
        kernels.module().get_function("take_floats")(temporary[1:].gpudata, block=1)
    alive = weakref.ref(temporary.gpudata)
    del temporary
    assert alive()
    del graph
    assert not alive()


@standin.isolated
def test_a_replay_on_a_non_blocking_stream_is_ordered_with_copies_of_variables():
    module = jitcache.SourceModule("__device__ int counter; __global__ void bump() { counter++; }")
    with jitcache.Graph() as graph:
        module.get_function("bump")(block=1)
    graph.replay(driver.Stream(1))
    driver.from_device(module.get_global("counter")[0], 1, "i")
    assert [call["call"] for call in standin.calls("wait", "graph", "copy")] == ["wait", "graph", "wait", "copy"]


@standin.isolated
def test_another_librarys_graph_keeps_pooled_memory_and_modules_until_it_ends():
    a, function = gpuarray.empty(8, "f"), jitcache.SourceModule("__global__ void k(float *x) {}").get_function("k")
    function(a, block=1, stream=standin.CAPTURING)
    del a, function
    gc.collect(), driver.mem_get_info()
    assert not standin.calls("free", "unload")
    ctypes.CDLL("libcuda.so.1").standin_end_graph()
    driver.mem_get_info(), gc.collect()
    assert {call["call"] for call in standin.calls("free", "unload")} == {"free", "unload"}


@standin.isolated
def test_misuse_is_refused():
    a, graph = gpuarray.zeros(8, "f"), jitcache.Graph()
    with pytest.raises(UsageError, match="nothing to replay"):
        graph.replay()
    with graph:
        for action in (a.get, driver.Context.synchronize, lambda: a.set_async(np.zeros(8, "f"))):
            with pytest.raises(UsageError, match="cannot be captured in a graph"):
                action()
        with pytest.raises(UsageError, match="seed it again"):
            curandom.XORWOWRandomNumberGenerator(curandom.seed_getter_uniform)
        with pytest.raises(UsageError, match="another graph is being captured"), jitcache.Graph():
            pass
        context = driver.Device(1).make_context()
        with pytest.raises(UsageError, match="one context"):
            gpuarray.zeros(8, "f")
        context.pop()
    with pytest.raises(UsageError, match="only once"), graph:
        pass
    with pytest.raises(UsageError, match="replay of another graph"), jitcache.Graph() as failed:
        graph.replay()
    with pytest.raises(UsageError, match="ended in an error"):
        failed.replay()
    assert not a.get().any()
    standin.configure(nodes=1)
    with jitcache.Graph():
        unlent = driver.Stream()
    with pytest.raises(UsageError, match="another library or thread queued work"), jitcache.Graph():
        assert unlent.handle


@standin.isolated
def test_another_threads_work_is_not_captured():
    a, stream = gpuarray.zeros(8, "f"), driver.Stream()
    standin.calls()
    with jitcache.Graph():
        thread = threading.Thread(target=a.fill, args=(1, stream))
        thread.start(), thread.join()
    assert [call["stream"] for call in standin.calls("fill")] == [stream.handle]


@standin.isolated
def test_only_jitcache_can_take_an_array_by_a_protocol_in_the_block():
    take, a = kernels.module().get_function("take_floats"), gpuarray.zeros(8, "f")

    class ByInterface:
        __cuda_array_interface__ = property(lambda self: a.__cuda_array_interface__)

    class ByDLPack:
        __dlpack__, __dlpack_device__ = a.__dlpack__, a.__dlpack_device__

    standin.calls()
    with jitcache.Graph():
        take(ByInterface(), block=1), take(ByDLPack(), block=1)
        for export in (a.__dlpack__, lambda: a.__cuda_array_interface__):
            with pytest.raises(UsageError, match="another library's use of a GPUArray"):
                export()
    assert len(standin.calls("launch")) == 2
    assert a.__cuda_array_interface__["data"][0] == a.ptr


@standin.isolated
def test_a_block_that_ends_on_another_thread_ends_the_capture():
    a, graph = gpuarray.ones(8, "f"), jitcache.Graph().__enter__()
    with ThreadPoolExecutor() as pool, pytest.raises(UsageError, match="the thread that entered it"):
        pool.submit(graph.__exit__, None, None, None).result()
    assert a.get().all()
    with pytest.raises(UsageError, match="ended in an error"):
        graph.replay()
