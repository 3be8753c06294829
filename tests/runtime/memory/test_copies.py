"""Copies, fills and host memory. The stand-in really copies and fills, so data can be compared with NumPy's."""

import functools
import gc
import pickle

import numpy as np
import pytest
import standin
from standin import kernels, libraries

import jitcache
from jitcache import ArgumentError, LogicError, UsageError, driver, gpuarray


@standin.isolated
def test_copies_and_fills():
    host = np.arange(6, dtype="i4")
    a, b, stream = driver.to_device(host), driver.mem_alloc_like(host), driver.Stream()
    driver.memcpy_dtod_async(b, a, 24, stream)
    driver.memset_d16_async(int(b) + 4, -1, 2, stream)
    driver.memcpy_htod_async(int(b) + 20, b"\7\0\0\0", stream)
    assert [call["stream"] for call in standin.calls("copy", "fill")] == [0, *[stream.handle] * 3]
    assert driver.from_device(b, (2, 3), "i4", "F").tolist() == [[0, 2, 4], [-1, 3, 7]]
    rows, pitch = driver.mem_alloc_pitch(8, 2, 4)
    driver.memset_d8(rows, 0, 2 * pitch)
    driver.memset_d2d32(rows, pitch, 5, 2, 2)
    assert driver.from_device(rows, (2, pitch // 4), "i4")[:, :3].tolist() == [[5, 5, 0]] * 2
    assert driver.from_device(driver.mem_alloc(0), 0, "f").size == 0


@standin.isolated
def test_bad_copies_are_refused():
    small, large, view = driver.mem_alloc(8), driver.mem_alloc(64), gpuarray.zeros(16, "f")[:2]
    cases = [
        (LogicError, "12 bytes would overrun dest, which holds 8", driver.memcpy_htod, small, bytes(12)),
        (LogicError, "overrun dest", driver.memcpy_htod, view, bytes(12)),
        (LogicError, "overrun src", driver.memcpy_dtoh, bytearray(9), small),
        (LogicError, "overrun src", driver.memcpy_dtod, large, small, 9),
        (LogicError, "overrun dest", driver.memset_d32, small, 0, 3),
        (LogicError, "overrun dest", driver.memset_d2d8, small, 8, 0, 1, 2),
        (LogicError, "holds 8 bytes", driver.memcpy_htod, int(small) + 4, bytes(8)),
        (UsageError, "read-only", driver.memcpy_dtoh, bytes(4), small),
        (UsageError, "not contiguous", driver.memcpy_htod, large, np.zeros(4)[::2]),
        (UsageError, "fit in 8 bits", driver.memset_d8, small, 256, 1),
        (UsageError, "size must be from 0", driver.mem_alloc, -1),
        (ArgumentError, "must be an integer", driver.mem_alloc, 4.0),
        (ArgumentError, "bit pattern", driver.memset_d32, small, 1.0, 1),
        (ArgumentError, "host buffer, but it got DeviceAllocation", driver.memcpy_htod, np.zeros(1), small),
        (ArgumentError, "Python objects", driver.memcpy_htod, small, np.array([None])),
        (MemoryError, "bytes free", driver.mem_alloc, 1 << 40),
    ]
    for kind, message, function, *args in cases:
        with pytest.raises(kind, match=message):
            function(*args)
    assert not standin.calls("copy")


@standin.isolated
def test_host_memory():
    record = np.dtype([("a", "i1"), ("b", "f8")], align=True)
    pinned = driver.pagelocked_zeros((2, 3), record, "F")
    assert (pinned.dtype, pinned.strides, pinned["b"].sum()) == (record, (16, 32), 0)
    assert pinned.base.get_device_pointer() == pinned.ctypes.data
    assert driver.pagelocked_empty_like(pinned).flags.f_contiguous
    standin.calls()
    row = pinned[1]
    del pinned
    assert not standin.calls("free")
    del row
    assert len(standin.calls("free")) == 1
    aligned = driver.aligned_zeros(5, "f", alignment=1 << 16)
    registered = driver.register_host_memory(aligned)
    registered[1] = 3
    assert (aligned.ctypes.data % (1 << 16), aligned[1], registered.base.base is aligned) == (0, 3, True)
    registered.base.unregister()
    with pytest.raises(LogicError, match="already"):
        registered.base.unregister()


@standin.isolated
def test_peers_and_managed_memory():
    peer, there = driver.Device(1).make_context(), driver.to_device(b"abcd")
    peer.pop()
    here, managed = driver.mem_alloc(4), driver.managed_zeros(1, "f")
    assert [driver.Device(0).can_access_peer(driver.Device(n)) for n in (0, 1)] == [False, True]
    standin.calls()
    driver.Context.enable_peer_access(peer)
    driver.memcpy_peer_async(here, there, 4, here.context, peer, 0x500)
    here.context.disable_peer_access(peer)
    managed.base.attach(driver.mem_attach_flags.SINGLE, 0x500)
    enable, copy, disable, attach = standin.calls()
    assert (enable["peer"], copy["stream"], disable["peer"]) == (peer.id, 0x500, peer.id)
    assert (attach["stream"], attach["pointer"], attach["flags"]) == (0x500, managed.ctypes.data, 4)
    assert driver.from_device(here, 4, "B").tobytes() == b"abcd"
    for action in (driver.Context.attach, lambda: peer.set_shared_config(1), lambda: here.as_buffer(4)):
        with pytest.raises(jitcache.UnsupportedError):
            action()


@standin.isolated
def test_no_copy_or_fill_overruns_a_variable():
    source = "__constant__ float taps[5]; __device__ int after[64]; __global__ void k() { after[0] = taps[0]; }"
    module = jitcache.Module(jitcache.build(source, arch="sm_90"))
    (taps, size), other = module.get_global("taps"), driver.mem_alloc(64)
    assert (type(taps), size) == (int, 20)

    def rows(at, nbytes):
        copy = driver.Memcpy2D()
        copy.set_src_device(other), copy.set_dst_device(at)
        copy.width_in_bytes, copy.height = nbytes // 2, 2
        copy()

    for action in (
        lambda at, nbytes: driver.memcpy_htod(at, np.ones(nbytes, "u1")),
        lambda at, nbytes: driver.memcpy_htod_async(np.uintp(at), bytes(nbytes)),
        lambda at, nbytes: driver.memcpy_dtoh_async(np.ones(nbytes, "u1"), at),
        lambda at, nbytes: driver.from_device(at, nbytes, "u1"),
        lambda at, nbytes: driver.memcpy_dtod(at, other, nbytes),
        lambda at, nbytes: driver.memcpy_peer_async(other, at, nbytes),
        lambda at, nbytes: driver.memset_d32(at, 0, nbytes // 4),
        lambda at, nbytes: driver.memset_d2d8_async(at, nbytes // 2, 0, nbytes // 2, 2),
        lambda at, nbytes: gpuarray.GPUArray(nbytes, "u1", gpudata=at),
        rows,
    ):
        for offset in (0, 8):
            action(taps + offset, size - offset)
            with pytest.raises(jitcache.LogicError, match=r"'taps', which holds 20|of dst, which holds"):
                action(taps + offset, size - offset + 4)
    with pytest.raises(jitcache.LogicError, match=r"40 bytes would overrun .* element type"):
        driver.memcpy_htod(taps, np.ones(5))
    context = driver.Context.get_current()
    del module
    gc.collect()
    assert context.variables.at(taps) is None


@standin.isolated
def test_a_copy_of_a_variable_is_ordered_with_torchs_stream():
    libraries.install(cupy=False)
    libraries.streams.torch = 0x110
    driver.from_device(kernels.module_with_variable().get_global("counter")[0], 3, "i")
    assert [(call["stream"], call["after"]) for call in standin.calls("wait")] == [(0, 0x110), (0x110, 0)]


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@standin.isolated
def test_a_copy_must_have_a_variables_element_type(backend):
    source = """typedef float real; __constant__ real taps[6]; namespace ns { __device__ int counts[2][2]; }
    __device__ float2 other, pair; __managed__ float shared; __device__ char text[8]; struct S { int a; float b; }; __device__ S s;
    __global__ void k() { static int calls; ns::counts[0][0] = taps[0] + pair.x + text[0] + s.a + calls++; }"""
    module = jitcache.Module(pickle.loads(pickle.dumps(jitcache.build(source, arch="sm_90", backend=backend))))
    for name, right, wrong in (
        ("taps", "f c8 B", "d i"),
        ("counts", "i I", "l f"),
        ("pair", "f", "d"),
        ("text", "d", ""),
    ):
        address, _ = module.get_global(name)
        for dtype in right.split():
            driver.memcpy_htod(address, np.ones(1, dtype))
        for dtype in wrong.split():
            for action in (
                functools.partial(driver.memcpy_htod, address, np.ones(1, dtype)),
                functools.partial(driver.memcpy_htod_async, address, np.dtype(dtype).type(1)),
                functools.partial(driver.from_device, address, 1, dtype),
                functools.partial(driver.memcpy_dtod, address, gpuarray.zeros(2, dtype), 8),
            ):
                with pytest.raises(
                    ArgumentError, match=f"'{name}' has .* elements, but the array has {np.dtype(dtype)}"
                ):
                    action()
    driver.memcpy_htod(module.get_global("s")[0], np.ones(1, "i,f"))
