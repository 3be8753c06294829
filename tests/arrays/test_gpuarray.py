"""`GPUArray` against NumPy. The stand-in really copies and fills, so their data can be compared."""

import gc
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin

import jitcache
from jitcache import ArgumentError, UsageError, cumath, driver, gpuarray
from jitcache.runtime.interop import dlpack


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
    for action in (lambda: array @ array, lambda: array & 1, lambda: array[[0]], lambda: array + array[0]):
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
def test_attributes_can_be_assigned_as_in_pycuda():
    class Early(gpuarray.GPUArray):
        def __init__(self, size):
            self.dtype, self._offset = np.float64, 3
            super().__init__(size, self.dtype)
            self.nbytes, self.flags = self.nbytes, self.flags

    host, a, other = np.arange(6.0).reshape(2, 3), Early(4).fill(1), gpuarray.zeros(4)
    assert a.get().tolist() == [1] * 4
    del a.gpudata
    a.gpudata, a.nbytes, a.size, a.mem_size = driver.mem_alloc_like(host), host.nbytes, host.size, host.size
    a.shape = host.shape
    a.set(host)
    assert (a[1].get().tolist(), other.size, other.nbytes) == ([3, 4, 5], 4, 32)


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
    driver.mem_get_info()
    assert not standin.calls("free")
    for tensor, _ in map(dlpack.open_capsule, capsules):
        assert (tensor.data, tensor.device_type, tensor.code, tensor.bits) == (fields["data"][0], 2, 2, 32)
        assert (tensor.shape[:2], tensor.strides[:2]) == ([2, 3], [1, 2])
    capsules.clear()
    driver.mem_get_info()
    assert len(standin.calls("free")) == 1


@standin.isolated
def test_no_traceback_holds_a_numpy_array_over_device_memory():
    array = gpuarray.zeros((4, 4), "f")
    for action in (lambda: array[:, ::0], lambda: array[9], lambda: array.view("S3")):
        with pytest.raises((jitcache.Error, IndexError, ValueError)) as caught:
            action()
        error = caught.value
        while error:
            for frame, _ in traceback.walk_tb(error.__traceback__):
                assert not any(isinstance(value, np.ndarray) for value in frame.f_locals.values())
            error = error.__context__


@standin.isolated
def test_contiguous_copies_need_no_kernel():
    host = np.arange(6, dtype="f")
    array = gpuarray.to_gpu(host)
    for each in (array, host):
        each[1:] = each[:-1]
        each[0] = each[4]
        each.shape = 2, -1
    assert array.astype("f").T.get().tolist() == host.T.tolist() and not standin.calls("launch")


@standin.isolated
def test_nothing_is_allocated_for_a_graph():
    a, indices, stream = gpuarray.zeros(8, "f"), gpuarray.zeros(8, "i"), standin.CAPTURING
    for action in (
        lambda: cumath.fabs(a, stream=stream),
        lambda: cumath.fabs(a[1:], out=a[:-1], stream=stream),
        lambda: a.view("c8")[::2].fill(7, stream),
        lambda: a.astype("d", stream),
        lambda: gpuarray.take(a, indices, out=a, stream=stream),
        lambda: gpuarray.sum(a, stream=stream),
        lambda: gpuarray.arange(3, stream=stream),
    ):
        with pytest.raises(UsageError, match="being captured"):
            action()
    assert not standin.calls("launch")
    cumath.fabs(a, out=a, stream=stream)
    assert [call["stream"] for call in standin.calls("launch")] == [stream]


@standin.isolated
def test_a_thread_with_no_context_runs_a_generated_kernel_on_its_arrays_gpu():
    driver.Device(1).retain_primary_context().push()
    a = gpuarray.zeros(8, "f")
    kernel = jitcache.elementwise.ElementwiseKernel("float *x", "x[i] = 1")
    for keywords in ({}, {"slice": slice(4)}):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(kernel, a, **keywords).result()
            assert thread.submit(driver.Context.get_device).result().ordinal == 1
