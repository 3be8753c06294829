"""`driver`, `gpuarray` and `tools`. The stand-in really copies and fills, so data can be compared with NumPy's."""

import gc
import importlib
import pickle
import traceback
import warnings

import numpy as np
import pytest
import standin
from standin.kernels import module

import jitcache
from jitcache import ArgumentError, LogicError, UsageError, driver, gpuarray, tools
from jitcache.core import config
from jitcache.runtime.interop import dlpack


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
def test_gpuarray_matches_numpy():
    host = np.arange(24, dtype="f").reshape(2, 3, 4)
    array = gpuarray.to_gpu(host)
    views = [
        lambda a: a[1], lambda a: a[-1, 1:], lambda a: a[1, 2, 3], lambda a: a[None, ..., :], lambda a: a[1:1],
        lambda a: a.T, lambda a: a.T[..., 1], lambda a: a.reshape(-1, 6)[2:], lambda a: a.reshape((4, 6)),
        lambda a: a.ravel()[5:9], lambda a: a.view("u2"), lambda a: a[:1].squeeze(), lambda a: a.T.copy().T,
    ]  # fmt: skip
    for view in views:
        np.testing.assert_array_equal(view(array).get(), view(host), strict=True)
    for target in (array, host):
        target[0, 1] = 7
        target[1] = np.ones((3, 4), "f")
        target[1, 0] = target[0, 0]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)).get(), host)
    array.set(np.asfortranarray(host[::-1]))
    for out in (np.empty_like(host), np.empty_like(host, order="F"), np.empty((2, 3, 8), "f")[..., ::2]):
        array.get(out)
        np.testing.assert_array_equal(out, host[::-1])
    assert gpuarray.zeros_like(array.T, "f8").strides == (8, 32, 96)
    assert gpuarray.to_gpu(host[:, ::2]).get().tolist() == host[:, ::2].tolist()
    for dtype, value in (("?", 1), ("i2", -2), ("f8", 0.1), ("c16", 1 + 2j), (gpuarray.vec.char3, (1, 2, 3))):
        whole = gpuarray.zeros(5, dtype)
        whole[1:4].fill(value)
        assert whole.get().tolist()[1:4] == [value] * 3
        assert not any(whole.get()[::4].tobytes())


@standin.isolated
def test_gpuarray_refuses():
    array = gpuarray.zeros((4, 4), "f")
    for action in (lambda: array + 1, lambda: np.float32(2) * array, lambda: array == array, lambda: array.astype("d"),
                   lambda: array & 1, lambda: array[:, 1], lambda: array[[0]], lambda: gpuarray.sum(array)):  # fmt: skip
        with pytest.raises(NotImplementedError, match=r"cupy.asarray\(a\)"):
            action()
    for other in (np.zeros((4, 4)), np.zeros(3, "f")):
        with pytest.raises(ValueError, match="holds 16 of float32"):
            array.set(other)
    with pytest.raises(ArgumentError, match=r"item\(\)"):
        float(array[0, 0])
    with pytest.raises(IndexError):
        array[4]
    with pytest.raises(TypeError, match=r"get\(\)"):
        np.asarray(array)
    with pytest.raises(UsageError, match="gpudata holds 4"):
        gpuarray.GPUArray(2, "f", gpudata=driver.mem_alloc(4))


@standin.isolated
def test_gpuarray_exports():
    stream, array = driver.Stream(), gpuarray.empty((2, 3), "f", order="F")
    fields = {"version": 3, "data": (array.ptr, False), "shape": (2, 3), "strides": (4, 8), "typestr": "<f4"}
    assert array.__cuda_array_interface__.items() >= {**fields, "stream": 1}.items()
    array.set_async(np.zeros((2, 3), "f"), stream)
    assert array.__cuda_array_interface__["stream"] == stream.handle
    standin.calls()
    capsules = [array.__dlpack__(stream=0x500), array.__dlpack__(stream=-1, max_version=(1, 0))]
    assert {(call["stream"], call["after"]) for call in standin.calls("wait")} == {(0x500, 0), (0x500, stream.handle)}
    del array
    gc.collect()
    assert not standin.calls("free")
    for tensor, _ in map(dlpack.open_capsule, capsules):
        assert (tensor.data, tensor.device_type, tensor.code, tensor.bits) == (fields["data"][0], 2, 2, 32)
        assert (tensor.shape[:2], tensor.strides[:2]) == ([2, 3], [1, 2])
    capsules.clear()
    assert len(standin.calls("free")) == 1


@standin.isolated
def test_devices_and_tools():
    device = driver.Device(1)
    assert (device.name(), device.warp_size, device.compute_capability()) == ("Stand-in GPU", 32, (9, 0))
    assert device.get_attributes()[driver.device_attribute.MAX_BLOCK_DIM_Z] == 64
    with pytest.raises(LogicError, match="0 to 1"):
        driver.Device(2)
    make = tools.context_dependent_memoize(lambda size: [size])
    outer, inner = make(1), []
    assert make(1) is outer is not make(2)
    warnings.simplefilter("ignore")  # pytest does not know the mark here.

    @tools.mark_cuda_test
    def marked():
        inner.append(make(1))

    marked()
    assert inner[0] is not outer is not make(1)
    assert len(standin.calls("destroy_context")) == 1
    assert [tools.dtype_to_ctype(t) for t in ("f4", np.uint32, gpuarray.vec.int2)] == ["float", "unsigned", "int2"]


@standin.isolated
def test_modules_from_files_and_buffers(tmp_path):
    image, heard = module().artifact.image, []
    (tmp_path / "m.cubin").write_bytes(image)
    for loaded in (driver.module_from_file(str(tmp_path / "m.cubin")), driver.module_from_buffer(bytearray(image))):
        loaded.get_function("take_i16")(np.int16(3), block=1)
    assert [call["params"] for call in standin.calls("launch")] == [[b"\3\0"]] * 2
    with pytest.raises(jitcache.Error):
        driver.module_from_buffer(b"garbage", message_handler=lambda ok, log, errors: heard.append((ok, bool(errors))))
    assert heard == [(False, True)]


def test_the_debugging_switch(monkeypatch):
    monkeypatch.setattr(config, "debugging", False)
    driver.CUDA_DEBUGGING = True
    assert config.debugging is True
    driver.set_debugging(False)
    assert config.debugging is driver.CUDA_DEBUGGING is False


@pytest.mark.parametrize(
    ("where", "name", "advice"),
    [
        ("elementwise", "ElementwiseKernel", "cupy.ElementwiseKernel"),
        ("reduction", "ReductionKernel", "cupy.ReductionKernel"),
        ("scan", "InclusiveScanKernel", "cupy.cumsum"),
        ("cumath", "sin", "cupy.asarray"),
        ("curandom", "rand", "cupy.random"),
        ("driver", "matrix_to_texref", "texture object"),
        ("tools", "DeviceData", "suggest_block_size"),
    ],
)
def test_what_is_left_out_says_what_to_use(where, name, advice):
    home = importlib.import_module(f"jitcache.{where}")
    left_out = getattr(home, name)
    with pytest.raises(jitcache.Error, match=f"{where}.{name} is not provided.*{advice}"):
        left_out()
    assert not hasattr(home, "no_such_name")


@standin.isolated
def test_no_traceback_holds_a_numpy_array_over_device_memory():
    array = gpuarray.zeros((4, 4), "f")
    for action in (lambda: array[:, 1], lambda: array[9], lambda: array.view("S3")):
        with pytest.raises((jitcache.Error, IndexError, ValueError)) as caught:
            action()
        error = caught.value
        while error:
            for frame, _ in traceback.walk_tb(error.__traceback__):
                assert not any(isinstance(value, np.ndarray) for value in frame.f_locals.values())
            error = error.__context__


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
def test_registering_dtypes():
    point = np.dtype([("u", "f4"), ("v", "i4")])
    tools.register_dtype(point, "Point")
    assert tools.get_or_register_dtype(["Point", "point_t"], point) == tools.get_or_register_dtype("point_t") == point
    assert (tools.dtype_to_ctype(point), tools.get_or_register_dtype("float")) == ("Point", np.float32)
    for action in (lambda: tools.register_dtype(point, "Again"), lambda: tools.get_or_register_dtype("float", point),
                   lambda: tools.get_or_register_dtype("Unheard")):  # fmt: skip
        with pytest.raises(UsageError):
            action()
