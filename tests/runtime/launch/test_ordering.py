"""Launches whose memory has no stream of its own, or is on the host or another GPU, and launches inside captures."""

import ctypes
import gc
import signal
import struct
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths, module
from standin.libraries import Tensor, interface, ndarray, streams

import jitcache
from jitcache import ArgumentError, In, Module, driver, gpuarray
from jitcache.runtime.cuda import lifetimes
from jitcache.runtime.interop import dlpack
from jitcache.runtime.launcher import COMPILED


def outcome(launch):
    return launch["stream"], launch["waits"]


@standin.isolated
def test_raw_memory_follows_the_current_stream_of_the_library_in_use():
    pointer, record, vector = BothPaths("take_floats"), BothPaths("take_mixed"), BothPaths("take_float4")
    assert outcome(pointer(0x1000)) == (0, ["launch"])
    libraries.install(cupy=False)
    streams.torch, streams.torch_started = 0x100, False
    assert outcome(pointer(0x1000)) == (0, ["launch"])
    streams.torch_started = True
    for take, value in (
        (pointer, 0x1000),
        (pointer, np.uintp(0x1000)),
        (record, bytes(16)),
        (BothPaths("take_u64"), 1 << 40),
    ):
        assert outcome(take(value)) == (0x100, ["launch"])
        assert take.compiled is not False
    for value in (ctypes.c_void_p(0x1000), np.array(0x1000)):
        assert outcome(pointer(value)) == (0x100, ["launch"])
    pointer.function.prepare("P")
    for _ in range(2):
        pointer.function.prepared_call(1, 1, 0x1000)
    assert [launch["stream"] for launch in standin.calls("launch")] == [0x100] * 2
    assert [pointer(None)["stream"], pointer(0)["stream"], vector(bytes(16))["stream"]] == [0] * 3
    assert BothPaths("saxpy")(1, None, None, 1 << 40)["stream"] == 0
    assert outcome(pointer(0x1000, stream=0x300)) == (0x300, ["launch"])
    libraries.install()
    streams.torch, streams.cupy = 0, 0x200
    assert outcome(pointer(0x1000)) == (0x200, [(0x200, 0), "launch", (0, 0x200)])
    streams.torch = standin.CAPTURING
    assert outcome(pointer(0x1000)) == (standin.CAPTURING, ["launch"])
    streams.torch, streams.cupy = 0x100, standin.CAPTURING
    assert outcome(pointer(0x1000)) == (standin.CAPTURING, ["launch"])


@standin.isolated
def test_an_address_that_may_be_ours_stays_ordered_with_the_default_stream():
    libraries.install(cupy=False)
    streams.torch, take, array = 0x100, BothPaths("take_floats"), gpuarray.zeros(4, "f")
    for value in (array.ptr, SimpleNamespace(data_ptr=array.gpudata.get_pointer)):
        assert outcome(take(value)) == (0x100, [(0x100, 0), "launch", (0, 0x100)])
    assert outcome(take(array)) == (0, ["launch"])


@standin.isolated
def test_a_context_of_our_own_does_not_follow_torch():
    libraries.install()
    streams.torch = 0x100
    context = driver.Device(0).make_context()
    assert outcome(BothPaths("take_floats")(0x1000)) == (0, ["launch"])
    context.detach()


@standin.isolated
def test_a_launch_that_joins_a_capture_keeps_its_module():
    libraries.install()
    streams.torch, tensor = standin.CAPTURING, Tensor()
    take = Module(module().artifact).get_function("take_floats")
    take(tensor, block=1, stream=0x300)
    with pytest.raises(jitcache.UsageError, match="default stream cannot join"):
        take(tensor, block=1, stream=0)
    del take
    gc.collect()
    assert [call["call"] for call in standin.calls("wait", "launch", "unload")] == ["wait", "launch", "wait"]
    assert outcome(BothPaths("saxpy")(1, ndarray(), tensor, 4)) == (standin.CAPTURING, ["launch"])


@standin.isolated
def test_a_peers_array_is_ordered_with_the_peers_stream():
    libraries.install()
    peer = driver.Device(1).retain_primary_context()
    peer.push()
    arrays = [Tensor(), ndarray(), interface(stream=1)]
    peer.pop()
    driver.Context.enable_peer_access(peer)
    take = module().get_function("take_floats")
    for handle in (0, 0x100):
        streams.torch = streams.cupy = handle
        arrays[2].__cuda_array_interface__["stream"] = handle or 1
        for array in arrays:
            take(array, block=1)
            calls = standin.calls("wait", "launch")
            assert [(call["stream"], call.get("after"), call.get("devices")) for call in calls] == [
                (0, handle, [0, 1]),
                (0, None, None),
                (handle, 0, [1, 0]),
            ]


@standin.isolated
def test_host_memory_lives_until_the_device_is_done_with_it():
    take, target = module().get_function("take_floats"), gpuarray.empty(4, "f")

    def through_the_interface(host):
        fields = {"version": 3, "data": (host.ctypes.data, False), "shape": (4,), "typestr": "<f4"}
        take(SimpleNamespace(host=host, __cuda_array_interface__=fields), block=1)

    for use in (lambda host: take(host, block=1), through_the_interface, target.set_async):
        standin.configure(busy=1)
        host = driver.pagelocked_zeros(4, "f")
        alive = weakref.ref(host.base)
        use(host)
        del host
        take._call(None, block=1)
        assert alive()
        standin.configure(busy=0)
        driver.Context.synchronize()
        assert not alive()
    queries = standin.calls("query")
    assert queries and all(query["relaxed"] for query in queries)  # Or they would break another thread's capture.


@standin.isolated
def test_a_call_with_only_in_neither_waits_nor_frees():
    take = module().get_function("take_floats")
    for _ in range(3):
        take(In(np.ones(4, "f")), block=1)
        calls = [call["call"] for call in standin.calls("copy", "launch", "free", "synchronize")]
        assert calls == ["copy", "launch"]
    driver.Context.synchronize()
    assert not lifetimes.in_use


@standin.isolated
def test_an_exported_gpuarray_covers_all_its_pending_work():
    libraries.install(cupy=False)
    take, array = BothPaths("take_floats"), gpuarray.zeros(4, "f")
    assert (array.__cuda_array_interface__["stream"], standin.calls("synchronize", "wait")) == (1, [])
    take(None)
    uses = [take.function, take._python, lambda a, block, stream: driver.memset_d8_async(a, 0, 4, stream)]
    for use in uses:
        for export in (lambda: array.__cuda_array_interface__, array.__dlpack__):
            use(array[1:], block=1, stream=0x300)
            export(), export()
            assert len(standin.calls("synchronize")) == 1
    streams.torch = 0x100
    assert array.__cuda_array_interface__["stream"] == 1
    assert [(call["stream"], call["after"]) for call in standin.calls("wait")] == [(0x100, 0)]
    streams.torch = standin.CAPTURING
    assert (array.__cuda_array_interface__["stream"], standin.calls("wait")) == (None, [])


@standin.isolated
def test_a_gpuarray_is_exported_in_its_own_gpus_context():
    peer = driver.Device(1).retain_primary_context()
    peer.push()
    array = gpuarray.zeros(4, "f")
    module().get_function("take_floats")(array, block=1, stream=0x300)
    driver.Device(0).retain_primary_context().push()
    assert array.__cuda_array_interface__["stream"] == 1
    assert [call["context"] for call in standin.calls("synchronize")] == [peer.id]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="this NumPy makes no versioned capsules")
@standin.isolated
def test_a_dlpack_copy_is_flagged_and_is_no_output():
    array = gpuarray.zeros(4, "f")
    flags = [dlpack.open_capsule(array.__dlpack__(max_version=(1, 0), copy=copy))[1] for copy in (None, True)]
    assert flags == [0, dlpack.IS_COPIED]
    copier = SimpleNamespace(
        __dlpack__=lambda **options: array.__dlpack__(**options, copy=True), __dlpack_device__=array.__dlpack_device__
    )
    module().get_function("take_const_floats")(copier, block=1)
    with pytest.raises(ArgumentError, match="writes would be lost"):
        BothPaths("take_floats")(copier)
    with pytest.raises(jitcache.UsageError, match="would be lost"):
        driver.memset_d8(copier, 0, 4)


@standin.isolated
def test_a_large_cluster_in_the_source_is_allowed():
    standin.configure(required_cluster=16)
    assert BothPaths("nothing")(grid=16)["grid"] == [16, 1, 1]


@pytest.mark.parametrize("path", ["__call__", "_call"])
@standin.isolated
def test_an_exception_of_a_signal_handler_is_never_lost(path):
    class Alarm(Exception):
        pass

    def ring(*_):
        raise Alarm

    class Holder(driver.PointerHolderBase):
        get_pointer = driver.mem_alloc(16).get_pointer

    launch, array = getattr(module().get_function("take_floats"), path), gpuarray.empty(4, "f", gpudata=Holder())
    launch(array, block=1)
    signal.signal(signal.SIGALRM, ring)
    real = type(array.gpudata).__index__
    for step in ("__index__", "__int__"):
        rings = [signal.SIGALRM]

        def interrupted(memory, rings=rings):
            while rings:
                signal.raise_signal(rings.pop())
            return real(memory)

        setattr(type(array.gpudata), step, interrupted)
        if step == ("__index__" if path == "__call__" and COMPILED else "__int__"):
            with pytest.raises(Alarm):
                launch(array, block=1)
        rings.clear()
    assert len(standin.calls("launch")) == 1


@standin.isolated
def test_a_call_under_way_does_not_bring_back_the_old_format():
    unknown = module().artifact.kernels["take_f32"]
    take = jitcache.Function(module(), unknown._replace(params=(unknown.params[0]._replace(kind="unknown"),)))

    class Prepares:
        def __index__(self):
            take.prepare("f")
            return 1

    take.prepare("i").prepared_call(1, 1, Prepares())
    take.prepared_call(1, 1, 1)
    assert [call["params"] for call in standin.calls("launch")] == [[struct.pack("i", 1)], [struct.pack("f", 1)]]
