"""Array arguments: their checks, and the order of work between their streams."""

import gc
import importlib.util
import os
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths, address, module
from standin.libraries import Tensor, interface, ndarray, streams

import jitcache
from jitcache import ArgumentError, ArgumentWarning, In, InOut, Out, driver, gpuarray


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@standin.isolated
def test_element_types():
    libraries.install()
    accepted = {
        "floats": {"float32", "complex64"},
        "float4s": {"float32", "complex64"},
        "doubles": {"float64", "complex128"},
        "ints": {"int32", "uint32"},
        "halves": {"float16"},
        "bf16s": set(),
        "pointers": {"int64"},
        "bytes": {"uint8"},
        "structs": {"uint8"},
    }
    dtypes = ["float16", "float32", "float64", "complex64", "complex128", "int32", "uint32", "int64", "uint8"]
    makers = [Tensor, ndarray, interface, lambda t: gpuarray.empty(4, t), lambda t: OnlyDLPack(gpuarray.empty(4, t))]
    for key in (*accepted, "void"):
        take = BothPaths(f"take_{key}")
        for dtype in dtypes:
            for make in makers:
                if dtype in accepted.get(key, dtypes):
                    take(make(dtype))
                else:
                    with pytest.raises(
                        ArgumentError, match=rf"needs \w+ elements, but it got .* of {dtype}.*check=False"
                    ):
                        take(make(dtype))
    floats = BothPaths("take_floats")
    floats(gpuarray.empty(4, gpuarray.vec.float4))
    for dtype in (">f4", [("a", "f4"), ("b", "i4")]):
        with pytest.raises(ArgumentError, match="float32 elements"):
            floats(gpuarray.empty(4, dtype))


@standin.isolated
def test_common_arrays_take_the_compiled_path():
    libraries.install()
    take, tensor, array, stored = BothPaths("take_floats"), Tensor(offset=8), ndarray(), gpuarray.empty((2, 2), "f").T
    for value, pointer in [
        (tensor, tensor.data_ptr()),
        (array, array.memory),
        (stored, stored.ptr),
        (array.memory,) * 2,
    ]:
        assert take(value)["params"] == [address(pointer)]
        assert take.compiled is not False


@standin.isolated
def test_arrays_that_are_refused():
    libraries.install()
    other = driver.Device(1).make_context()
    elsewhere = [Tensor(), ndarray(), driver.mem_alloc(4)]
    other.pop()
    freed = driver.mem_alloc(4)
    freed.free()
    cases = [
        (Tensor(shape=(2, 2), strides=(1, 2), contiguous=False), "a C-contiguous array"),
        (ndarray(contiguous=False), "a C-contiguous array"),
        (interface(strides=(8,)), "a C-contiguous array"),
        (interface(readonly=True), "a writable array"),
        (interface(mask=object()), "has a mask"),
        (Tensor("complex64", conj=True), "resolve_conj"),
        (Tensor(shape=(1,), strides=(2,), neg=True), "resolve_neg"),
        (Tensor(shape=(), strides=(), neg=True), "resolve_neg"),
        (Tensor(neg=True), "resolve_neg"),
        (Tensor(offset=4), "a multiple of 16"),
        (np.zeros(4, "f"), r"pinned or managed memory.*In\(\)"),
        (OnlyDLPack(np.zeros(4, "f")), "pinned or managed memory"),
        (elsewhere[0], "It is on device 1"),
        (elsewhere[1], "It is on device 1"),
        (elsewhere[2], "device, pinned"),
        (freed, "has been freed"),
        (SimpleNamespace(__cuda_array_interface__={}), "Reading it failed"),
        (In(np.zeros(4)), r"float32 elements, but it got In\(\) of a numpy.ndarray of float64"),
        (In(np.zeros(8, "f")[::2]), "not contiguous"),
        (In([1.0]), "NumPy array or a host buffer"),
        (Out(np.broadcast_to(np.float32(0), (1,))), "read-only"),
    ]
    take = BothPaths("take_float4s")
    take(None)
    for value, message in cases:
        with pytest.raises(ArgumentError, match=message):
            take(value)


@standin.isolated
def test_arrays_that_are_allowed():
    libraries.install()
    take, pinned, memory = BothPaths("take_const_floats"), driver.pagelocked_zeros(8, "f"), driver.mem_alloc(4)
    assert take(pinned[2:])["params"] == [address(pinned.ctypes.data + 8)]
    assert take(gpuarray.empty(0, "f"))["params"] == [bytes(8)]
    for holder in (SimpleNamespace(gpudata=memory), SimpleNamespace(data_ptr=memory.get_pointer)):
        assert take(holder)["params"] == [address(memory)]
    take(driver.managed_zeros(4, "f"))
    take(interface(readonly=True))
    take(interface(shape=(1, 4), strides=(400, 4)))
    take(Tensor(shape=(1, 4), strides=(100, 1)))
    assert take.compiled is not False


@standin.isolated
def test_turning_the_checks_off():
    libraries.install()
    bad, unchecked = Tensor("float64", strides=(2,), contiguous=False), BothPaths("take_floats", check=False)
    assert unchecked(bad)["params"] == [address(bad.data_ptr())]
    assert unchecked.compiled is not False
    with pytest.raises(ArgumentError):
        unchecked(1.5)
    for mode, count in (("off", 0), ("warn", 1)):
        os.environ["JITCACHE_CHECK"] = mode
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            for _ in range(2):
                assert BothPaths("take_floats")(bad)["params"] == [address(bad.data_ptr())]
        assert [warning.category for warning in heard] == [ArgumentWarning] * count


@standin.isolated
def test_which_stream_and_what_waits():
    libraries.install()
    saxpy, tensor, array, stored = BothPaths("saxpy"), Tensor(), ndarray(), gpuarray.empty(4, "f")
    streams.torch, streams.cupy, given = 0x100, 0x200, 0x300
    filled = gpuarray.empty(4, "f").fill(0, given)

    def around(stream, *others):
        return stream, [*((stream, other) for other in others), "launch", *((other, stream) for other in others)]

    cases = [
        (tensor, tensor, None, around(0x100)),
        (array, array, None, around(0x200)),
        (tensor, array, None, around(0x100, 0x200)),
        (array, tensor, None, around(0x200, 0x100)),
        (stored, tensor, None, around(0x100, 0)),
        (None, tensor, 0x100, around(0x100)),
        (tensor, array, given, around(given, 0x100, 0x200)),
        (tensor, tensor, 0, around(0, 0x100)),
        (stored, stored, given, around(given)),
        (filled, filled, None, around(0, given)),
        (filled, filled, given, around(given)),
        (interface(stream=0x400), interface(stream=1), None, around(0x400, 0)),
        (interface(stream=1), stored, None, around(0)),
        (interface(stream=None), stored, given, around(given)),
        (OnlyDLPack(stored), stored, given, around(given, 0)),
        (tensor, tensor, standin.CAPTURING, around(standin.CAPTURING)),
    ]
    for x, y, stream, expected in cases:
        launch = saxpy(1, x, y, 4, stream=stream)
        assert (launch["stream"], launch["waits"]) == expected
    saxpy(1, tensor, tensor, 4)
    assert saxpy.compiled is not False


@standin.isolated
def test_kinds_of_stream():
    from cuda.bindings.driver import CUstream

    nothing, ours = BothPaths("nothing"), driver.Stream()
    assert nothing(stream=ours)["stream"] == ours.handle
    assert nothing.compiled is not False
    foreign = [type("Stream", (), {field: 0x500})() for field in ("cuda_stream", "ptr", "handle")]
    for stream in (*foreign, CUstream(0x500), np.intp(0x500), SimpleNamespace(__cuda_stream__=lambda: (0, 0x500))):
        assert nothing(stream=stream)["stream"] == 0x500
    for stream in ("0", 1.0, True, -1, driver.Event(), driver.mem_alloc(4)):
        with pytest.raises(ArgumentError, match="stream must be"):
            nothing(stream=stream)


@standin.isolated
def test_in_and_out():
    x, y, z = np.arange(4, dtype="f"), np.ones((2, 2), "f", order="F"), np.ones(4, "f")
    saxpy, source = module().get_function("saxpy"), In(x)
    saxpy(1, source, Out(y), 4, block=1, stream=0x500)
    calls = standin.calls("copy", "wait", "launch", "synchronize")
    assert [call["call"] for call in calls] == ["copy", "wait", "launch", "synchronize", "copy"]
    assert driver.from_device_like(int.from_bytes(calls[2]["params"][1], "little"), x).tolist() == [0, 1, 2, 3]
    assert not y.any()  # The stand-in runs no kernel, and an Out starts as zeros.
    standin.calls()
    module().get_function("saxpy", check=False)(1, In(x[:0]), InOut(z), 4, block=1)
    assert (z.tolist(), len(standin.calls("copy"))) == ([1] * 4, 2)
    with pytest.raises(ArgumentError):
        saxpy(1, source, InOut(z), 4.0, block=1)
    with pytest.raises(jitcache.UsageError, match="cannot be captured"):
        saxpy(1, source, None, 4, block=1, stream=standin.CAPTURING)
    assert not standin.calls("copy", "launch")


@standin.isolated
def test_a_dlpack_array_lives_until_its_kernel_has_ended():
    take, array = module().get_function("take_floats"), gpuarray.empty(4, "f")
    alive = weakref.ref(array.gpudata)
    standin.configure(busy=1)
    take(OnlyDLPack(array), block=1)
    del array
    take._call(None, block=1)
    gc.collect()
    assert alive()
    standin.configure(busy=0)
    take._call(None, block=1)
    assert not alive()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
@standin.isolated
def test_real_torch_tensors_on_the_host():
    import torch

    take, pinned = BothPaths("take_bf16s"), driver.pagelocked_zeros(8, "i2")
    tensor = torch.from_numpy(pinned).view(torch.bfloat16).requires_grad_()
    assert take(tensor[1:])["params"] == [address(pinned.ctypes.data + 2)]
    for value, message in ((tensor.clone(), "pinned"), (tensor[::2], "contiguous"), (tensor.to_sparse(), "Reading")):
        with pytest.raises(ArgumentError, match=message):
            take(value)
    assert BothPaths("take_i32")(torch.tensor(3))["params"] == [b"\3\0\0\0"]


@standin.isolated
def test_vectors_of_bytes_take_any_data_that_is_aligned():
    take = BothPaths("take_uchar4s")
    take(gpuarray.empty(4, "u4"))
    assert take.compiled is not False
    with pytest.raises(ArgumentError, match="multiple of 4"):
        take(gpuarray.empty(8, "B")[1:])


@standin.isolated
def test_an_empty_grid_leaves_out_arrays_alone():
    y = np.ones(4, "f")
    module().get_function("take_floats")(Out(y), block=1, grid=0)
    assert y.tolist() == [1] * 4


@standin.isolated
def test_a_reused_in_waits_for_the_earlier_kernel():
    take, source = module().get_function("take_floats"), In(np.ones(4, "f"))
    for _ in range(2):
        take(source, block=1, stream=0x500)
    calls = [(call["call"], call["stream"], call.get("after")) for call in standin.calls("launch", "wait", "copy")]
    assert calls[2:5] == [("launch", 0x500, None), ("wait", 0, 0x500), ("copy", 0, None)]


@standin.isolated
def test_views_and_copies_follow_a_gpuarrays_stream():
    array, host = gpuarray.empty(4, "f"), np.empty(2, "f")
    early = array[:2]
    for read in (array.get, early.get, lambda: driver.memcpy_dtoh(host, early)):
        array[2:].fill(1, 0x500)
        standin.calls()
        read()
        wait, copy = standin.calls("wait", "copy")[:2]
        assert (wait["stream"], wait["after"], copy["call"]) == (0, 0x500, "copy")


@standin.isolated
def test_events_of_other_contexts_are_not_queried():
    take = module().get_function("take_floats")
    other = driver.Device(0).make_context()
    take(OnlyDLPack(gpuarray.empty(4, "f")), block=1)
    other.pop()
    take._call(None, block=1)
    assert not standin.calls("query")


@standin.isolated
def test_ordinary_host_memory_is_refused_where_the_gpu_could_reach_it():
    standin.configure(pageable=1)
    libraries.install()
    take, host, tensor = BothPaths("take_floats"), np.zeros(4, "f"), libraries.Tensor()
    take(gpuarray.zeros(4, "f"))
    tensor.is_cuda, tensor.data_ptr, tensor.__dlpack_device__ = False, lambda: host.ctypes.data, lambda: (1, 0)
    with pytest.raises(ArgumentError, match="device, pinned or managed memory"):
        take._python(tensor, block=1)
    for value in (host, gpuarray.GPUArray(4, "f", gpudata=host.ctypes.data)):
        with pytest.raises(ArgumentError, match="device, pinned or managed memory"):
            take(value)
    assert take(np.array(0x1000))["params"] == [address(0x1000)]
    for value in (driver.pagelocked_zeros(4, "f"), driver.managed_zeros(4, "f", mem_flags=1)):
        assert take(value)["params"] == [address(value.ctypes.data)]
    system_memory = libraries.ndarray()  # CuPy orders this with its stream, and waits before the host reads it.
    system_memory.data.ptr, system_memory.data.device_id = host.ctypes.data, -1
    assert take(system_memory)["params"] == [address(host.ctypes.data)]
