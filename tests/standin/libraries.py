"""Just enough of torch and CuPy to hold the stand-in's memory. The real ones are tested in tests/gpu."""

import ctypes
import math
import sys
from types import SimpleNamespace

import numpy as np

from jitcache import driver
from jitcache.runtime.interop import dlpack

#: Each library's current stream.
streams = SimpleNamespace(torch=0, cupy=0, torch_started=True)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(dlpack.Tensor))
def _describe(tensor, out):
    code, bits = dlpack.TYPES[tensor.dtype.removeprefix("torch.")]
    out[0] = dlpack.Tensor(
        tensor.data_ptr(), 2, tensor.device.index, len(tensor.sizes), code, bits, 1,
        tensor.sizes, tensor.steps, 0,
    )  # fmt: skip
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
def _current_stream(kind, device, out):
    out[0] = streams.torch
    return 0


_TABLE = (ctypes.c_void_p * 7)(1, 0, 0, 0, 0, *(ctypes.cast(f, ctypes.c_void_p) for f in (_describe, _current_stream)))
_CAPSULE_NAME = b"dlpack_exchange_api"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Tensor:
    __module__ = "torch"
    __dlpack_c_exchange_api__ = _new_capsule(_TABLE, _CAPSULE_NAME, None)
    is_cuda, _version = True, 0

    def __init__(self, dtype="float32", shape=(4,), strides=(1,), offset=0, contiguous=True, conj=False, neg=False):
        self.memory, self.dtype = driver.mem_alloc(1024), f"torch.{dtype}"
        self.device = SimpleNamespace(index=self.memory.context.device.ordinal)
        self.sizes, self.steps = ((ctypes.c_int64 * len(shape))(*values) for values in (shape, strides))
        self.data_ptr, self.is_contiguous = lambda: int(self.memory) + offset, lambda: contiguous
        self.numel, self.element_size = lambda: math.prod(shape), lambda: np.dtype(dtype).itemsize
        self.get_device = lambda: self.device.index
        self.shape, self.stride = shape, lambda: strides
        storage = SimpleNamespace(data_ptr=lambda: int(self.memory), nbytes=lambda: 1024, resizable=lambda: True)
        self.untyped_storage = lambda: storage
        self.is_conj, self.is_neg = lambda: conj, lambda: neg
        self.__dlpack_device__ = lambda: (2, self.device.index)


class ndarray:
    __module__ = "cupy"

    def __init__(self, dtype="float32", contiguous=True):
        self.memory, self.dtype, self.nbytes = driver.mem_alloc(1024), np.dtype(dtype), 1024
        self.data = SimpleNamespace(ptr=int(self.memory), device_id=self.memory.context.device.ordinal)
        self.data.mem, self.base = SimpleNamespace(ptr=self.data.ptr, size=1024), None
        self.shape, self.strides = (4,), (self.dtype.itemsize if contiguous else 2 * self.dtype.itemsize,)
        self.itemsize = self.dtype.itemsize
        self._c_contiguous, self.flags = contiguous, SimpleNamespace(c_contiguous=contiguous, forc=contiguous)


def _increment_version(tensors):
    for tensor in tensors:
        tensor._version += 1


def install(cupy=True):
    cuda = SimpleNamespace(is_initialized=lambda: streams.torch_started, current_device=lambda: 0)
    internals = SimpleNamespace(
        _cuda_getCurrentRawStream=lambda _: streams.torch, _increment_version=_increment_version
    )
    sys.modules["torch"] = SimpleNamespace(_C=internals, cuda=cuda, Tensor=Tensor, __version__=(2, 11))
    cuda = SimpleNamespace(get_current_stream=lambda device=-1: SimpleNamespace(ptr=streams.cupy))
    if cupy:
        sys.modules["cupy"] = SimpleNamespace(cuda=cuda)


def interface(dtype="f4", readonly=False, **fields):
    """An object that has only `__cuda_array_interface__`."""
    memory = driver.mem_alloc(1024)
    described = {"version": 3, "data": (int(memory), readonly), "shape": (4,), "typestr": np.dtype(dtype).str, **fields}
    return SimpleNamespace(memory=memory, __cuda_array_interface__=described)


def like(library, host):
    """A device array of "torch", "cupy" or "interface" with the dtype, shape and strides of a NumPy array."""
    contiguous = host.flags.c_contiguous
    if library == "torch":
        steps = tuple(stride // host.itemsize for stride in host.strides)
        return Tensor(host.dtype.name, host.shape, steps, contiguous=contiguous)
    if library == "interface":
        array = interface(host.dtype, shape=host.shape, strides=host.strides)
        array.dtype = host.dtype
        return array
    array = ndarray(host.dtype, contiguous)
    array.shape, array.strides, array.nbytes = host.shape, host.strides, host.nbytes
    return array
