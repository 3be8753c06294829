"""A `Graph`'s replays give what running its block again gives."""

import functools
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import support
from cuda.bindings import driver as cuda

import jitcache
from jitcache import UsageError, cumath, curandom, driver, gpuarray, tools
from jitcache.elementwise import ElementwiseKernel
from jitcache.scan import InclusiveScanKernel

pytestmark = pytest.mark.gpu

SOURCE = """
__global__ void axpy(float a, const float *x, float *y, int n) { for (int i = 0; i < n; i++) y[i] += a * x[i]; }
__global__ void slow_fill(float *x, float value) { for (long t = clock64(); clock64() < t + 20000000;); *x = value; }
"""
NON_BLOCKING = 1


@functools.cache
def module():
    return jitcache.SourceModule(SOURCE)


def axpy(a, x, y, **options):
    module().get_function("axpy")(a, x, y, 4, block=1, **options)


def churn():
    """Overwrite any memory that has gone back to the default pool."""
    gc.collect()
    return [gpuarray.empty(size, "f").fill(-1) for size in (1, 4, 20_000) for _ in range(20)]


@pytest.mark.parametrize("flags", [None, 0, NON_BLOCKING])
def test_replays_are_the_block_run_again(flags):
    scan, mix = InclusiveScanKernel("f", "max(a, b)"), ElementwiseKernel("float *x, float *y", "x[i] += y[i] / 8")
    order, other = gpuarray.arange(19_999, -1, -1, dtype="i"), driver.Stream(NON_BLOCKING)

    def step(z):
        z += 1
        t = cumath.sin(z * z, stream=other) / 2 + gpuarray.max(z)
        z[1:] += z[:-1] / 16
        z[::2] = t[::2].copy()
        mix(z, scan(gpuarray.take(t, order), "new"))
        z -= gpuarray.subset_sum(order, gpuarray.ones(z.size, "d") * z) / z.size
        z[:4] = gpuarray.concatenate([z[10:12], gpuarray.zeros(2, "f")])
        z[7] = 3
        axpy(0.5, t, z, stream=other)
        driver.memcpy_dtod(z[100:], z[200:], 40)
        driver.memset_d32(z[50:], 0, 3)
        return gpuarray.sum(z)

    start = np.linspace(0, 1, 20_000, dtype="f")
    eager, replayed = gpuarray.to_gpu(start), gpuarray.to_gpu(start)
    with jitcache.Graph() as graph:
        total = step(replayed)
    assert (replayed.get() == start).all()
    stream = None if flags is None else driver.Stream(flags)
    for _ in range(3):
        expected, garbage = step(eager), churn()
        graph.replay(stream)
        assert (replayed.get() == eager.get()).all() and total.get() == expected.get()
        assert all((each.get() == -1).all() for each in garbage)


def test_a_graph_keeps_its_memory_and_modules():
    y = gpuarray.zeros(4, "f")
    x, freed, plain = gpuarray.ones(4, "f"), gpuarray.ones(4, "f"), driver.to_device(np.ones(4, "f"))
    pinned = driver.pagelocked_zeros(4, "f")
    pinned += 1
    with jitcache.Graph() as graph:
        function = jitcache.SourceModule(SOURCE + "__device__ int unique;").get_function("axpy")
        staged = gpuarray.to_gpu_async(pinned)
        for source in (x[:], freed, plain, staged):
            function(1, source, y, 4, block=1)
    for memory in (freed.gpudata, plain, pinned.base):
        memory.free()
    del x, function, source, staged, pinned, memory
    garbage = churn()
    graph.replay()
    assert y.get().tolist() == [4] * 4 and garbage


def test_temporaries_share_memory_which_goes_with_the_graph():
    z = gpuarray.zeros(1 << 20, "f")
    with jitcache.Graph() as graph:
        for _ in range(200):
            z += (z * 0 + 1) / 2
        result, blank = z * 2, gpuarray.empty_like(z)
        z += blank
    pool = result.gpudata._pool
    assert pool.managed_bytes <= 3 * z.nbytes
    blank.fill(1)
    graph.replay()
    del graph
    assert pool.managed_bytes == z.nbytes
    assert (result.get() == 200).all() and (z.get() == 101).all()


@pytest.mark.parametrize(
    "action",
    [
        lambda a: a.get(),
        lambda a: a[::2].get(),
        lambda a: a.set(np.ones(4, "f")),
        lambda a: a.set_async(np.ones(4, "f")),
        lambda a: a.get(pagelocked=True),
        lambda a: bool(a[0]),
        lambda a: gpuarray.to_gpu(np.ones(1 << 23, "f")),
        lambda a: curandom.rand(4),
        lambda a: axpy(1, jitcache.In(np.ones(4, "f")), a),
        lambda a: axpy(1, a, a, time_kernel=True),
        lambda a: driver.Context.synchronize(),
        lambda a: driver.Stream().synchronize(),
        lambda a: driver.Event().record().synchronize(),
        lambda a: jitcache.Graph().__enter__(),
    ],
)
def test_what_cannot_be_replayed_is_refused_and_the_capture_goes_on(action):
    a = gpuarray.zeros(4, "f")
    axpy(0, a, a)
    with jitcache.Graph() as graph:
        with pytest.raises(UsageError, match="graph"):
            action(a)
        a += 1
    graph.replay()
    assert a.get().tolist() == [1] * 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_ends_the_capture(error):
    a = gpuarray.zeros(4, "f")
    with pytest.raises(error), jitcache.Graph() as graph:
        a += a + 1
        raise error
    a += 5
    assert a.get().tolist() == [5] * 4
    with pytest.raises(UsageError, match="ended in an error"):
        graph.replay()
    with jitcache.Graph() as empty:
        pass
    empty.replay()


def test_another_librarys_work_is_never_left_out_silently(torch, cp):
    t, c = torch.zeros(4, device="cuda"), cp.zeros(4)
    t += 1
    c += 1
    with pytest.raises(Exception, match="captur"), jitcache.Graph():
        t += 1
    with pytest.raises(jitcache.LogicError, match="no other library"), jitcache.Graph():  # noqa: SIM117
        with pytest.raises(Exception, match=r"(?i)captur"):
            c += 1
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(UsageError, match="current stream"), jitcache.Graph():
        pass
    assert (t + 1).tolist() == (c + 1).tolist() == [2] * 4


@pytest.mark.parametrize("flags", [0, NON_BLOCKING])
def test_another_librarys_work_on_a_stream_of_ours_is_refused(flags):
    a, stream = gpuarray.zeros(4, "f"), driver.Stream(flags)
    handle, address = stream.handle, a.ptr
    with pytest.raises(UsageError, match="has not run"), jitcache.Graph():
        cuda.cuMemsetD32Async(address, 7, 4, handle)
    with jitcache.Graph() as graph:
        axpy(1, a + 1, a, stream=stream)
    graph.replay(stream)
    assert a.get().tolist() == [1] * 4


def test_jax_cannot_take_an_array_in_the_block():
    jnp, a = pytest.importorskip("jax.numpy"), gpuarray.zeros(4, "f")
    assert jnp.from_dlpack(a).tolist() == [0] * 4
    with jitcache.Graph() as graph:
        a += 1
        with pytest.raises(UsageError, match="another library's use of a GPUArray"):
            jnp.from_dlpack(a)
        with pytest.raises(TypeError):  # JAX asks with `hasattr`, and then finds no other way to convert it.
            jnp.asarray(a)
    graph.replay()
    assert a.get().tolist() == [1] * 4


def test_other_libraries_arrays(torch, cp):
    jnp = pytest.importorskip("jax.numpy")
    t, c, j, a = torch.zeros(4, device="cuda"), cp.ones(4, "f"), jnp.full(4, 10.0) * 2, gpuarray.ones(4, "f")
    with jitcache.Graph() as graph:
        for x in (c, j, a * t):
            axpy(1, x, t)
    del c, j
    version = t._version
    graph.replay()
    assert t.tolist() == [21] * 4 and t._version > version
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        t.fill_(100)
        graph.replay()
        assert t.tolist() == [221] * 4


@pytest.mark.parametrize("flags", [0, NON_BLOCKING])
def test_a_replay_is_ordered_as_a_launch_is(flags):
    slow_fill, x, y = module().get_function("slow_fill"), gpuarray.zeros(1, "f"), gpuarray.zeros(1, "f")
    with jitcache.Graph() as graph:
        slow_fill(y, 0, block=1)
        y += x
    first, second = driver.Stream(NON_BLOCKING), driver.Stream(flags)
    for value, (writer, reader) in enumerate([(first, None), (None, second), (first, second)], 1):
        slow_fill(x, value, block=1, stream=writer)
        graph.replay(reader)
        assert y.item() == value


def test_pinned_copies_events_generators_and_pools():
    source, result = driver.pagelocked_zeros(4, "f"), driver.pagelocked_zeros(4, "f")
    generator, pool = curandom.XORWOWRandomNumberGenerator(), tools.DeviceMemoryPool()
    a, start, end, stream = gpuarray.zeros(4, "f", pool.allocate), driver.Event(), driver.Event(), driver.Stream()
    with jitcache.Graph() as graph:
        start.record(stream)
        stream.wait_for_event(start)
        a.set_async(source, stream)
        (a * 2 + generator.gen_uniform(4, "f")).get_async(stream, result)
        end.record()
    seen = set()
    for value in (1, 2, 3):
        source[:] = value
        graph.replay()
        driver.Context.synchronize()
        noise = result - 2 * value
        assert ((noise > 0) & (noise <= 1)).all() and end.time_since(start) > 0
        seen.add(round(float(noise[0]), 4))
    assert len(seen) == 3


def test_a_replay_from_a_thread_with_no_context():
    a = gpuarray.zeros(4, "f")
    with jitcache.Graph() as graph:
        a += 1
    thread = threading.Thread(target=graph.replay)
    thread.start(), thread.join()
    assert a.get().tolist() == [1] * 4


def test_torchs_graph_keeps_pooled_memory_until_it_is_destroyed(torch):
    x, y, graph = gpuarray.ones(4, "f"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    axpy(0, x, y)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        axpy(1, x, y)
    alive, x = weakref.ref(x.gpudata), None
    driver.mem_get_info(), churn()
    graph.replay()
    assert y.tolist() == [1] * 4 and alive()
    del graph
    for _ in range(500):  # The driver reports the graph's end from a thread of its own.
        driver.Context.synchronize(), driver.mem_get_info()
        if not alive():
            break
        time.sleep(0.01)
    assert not alive()


def test_the_stencil_example():
    assert "ms as a graph" in support.python((support.ROOT / "examples/stencil.py").read_text()).stdout


def test_a_bad_index_in_a_graph_is_a_fault():
    done = support.python(
        """
import jitcache
from jitcache import gpuarray
a, indices = gpuarray.zeros(4, "f"), gpuarray.arange(5, dtype="i")
with jitcache.Graph() as graph:
    b = gpuarray.take(a, indices)
graph.replay()
print(b.get())
""",
        check=False,
    )
    assert "KernelError" in done.stderr and not done.stdout
