"""The Python half of the compiled launch path. It gives `_fast` the driver's functions, and readers of types."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from jitcache.core.config import DECLARED, settings
from jitcache.core.fork import after_fork
from jitcache.errors import Error
from jitcache.runtime import _fast
from jitcache.runtime.cuda import api, faults
from jitcache.runtime.cuda.library_streams import stream_source
from jitcache.runtime.cuda.stream_state import FOREIGN, UNKNOWN, busy, busy_with_unknown, marks, order_work
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.elements import element_name, record_of
from jitcache.runtime.interop.handles import handle_reader
from jitcache.runtime.interop.strided import Strided
from jitcache.runtime.interop.tensors import find_negation_bit, find_tracer_test, version_bumper
from jitcache.runtime.interop.views import array_kind
from jitcache.runtime.launch.fields import attributes_of
from jitcache.runtime.launch.plans import ELEMENT_BITS
from jitcache.runtime.launch.tensor_map import TensorMap
from jitcache.runtime.memory.allocation import allocations

# In the order in which `_fast.enable` takes them.
_DRIVER_FUNCTIONS = (
    b"cuCtxGetId",
    b"cuLaunchKernel",
    b"cuStreamIsCapturing",
    b"cuPointerGetAttributes",
    b"cuLaunchKernelEx",
    b"cuCtxGetCurrent",
    b"cuTensorMapReplaceAddress",
    b"cuGetErrorName",
    b"cuStreamGetFlags",
    b"cuStreamGetId",
    b"cuEventRecord",
)
# Values of `CUdriverProcAddress_flags`.
_PROC_ADDRESS_DEFAULT, _PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 0, 2

_NUMPY_NUMBERS = {
    **{np.dtype(char).type: _fast.READ_SIGNED for char in "bhilq"},
    **{np.dtype(char).type: _fast.READ_UNSIGNED for char in "BHILQ"},
    **{np.dtype(char).type: _fast.READ_FLOAT for char in "fd"},
}
# For each library, the attribute of its streams that holds the handle.
_STREAM_FIELDS = {"jitcache": "handle", "pycuda": "handle", "torch": "cuda_stream", "cupy": "ptr"}


@functools.cache
def enable() -> None:
    """Set up the extension, once. If the driver lacks a function that it needs, it stays disabled."""
    # Take the same variants of the functions as cuda.bindings does, so that both paths use the same default stream.
    flags = _PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM if settings().has_per_thread_stream else _PROC_ADDRESS_DEFAULT
    functions = tuple(
        int(api.call("cuGetProcAddress", name, api.OLDEST_DRIVER, flags)[0]) for name in _DRIVER_FUNCTIONS
    )
    # DLPack does not say whether a complex tensor is lazily conjugated, so those go to Python.
    tensor_bits = {dlpack.TYPES[name]: bit for name, bit in ELEMENT_BITS.items() if "complex" not in name}
    if all(functions):
        variable = DECLARED["check"].variables[0].encode()
        state = (allocations, faults.recent, (marks, busy, busy_with_unknown, FOREIGN, UNKNOWN, order_work))
        _fast.enable(functions, _reader_for, _element_bit, tensor_bits, stream_source, *state, Error, variable)
        after_fork(_fast.disable)


def _element_bit(dtype: Any) -> int:
    return ELEMENT_BITS.get(element_name(dtype), _fast.OTHER_ELEMENT) + (
        0 if record_of(dtype) is None else _fast.RECORD
    )


@functools.lru_cache(maxsize=256)
def _reader_for(cls: Any) -> tuple[int, object] | None:
    """Tell the compiled path how to read values of exactly this class, or return None to leave them to Python.

    The answer is a `READ_*` constant and its detail, both described in csrc/types.h. Users' subclasses of arrays are
    left to Python.
    """
    if cls in _NUMPY_NUMBERS:
        return _NUMPY_NUMBERS[cls], np.dtype(cls).itemsize
    if cls in (np.ndarray, np.void, np.complex64, np.complex128):
        return _fast.READ_NUMPY_STRUCT, cls is np.ndarray
    if cls is bytes:
        return _fast.READ_BYTES, None
    if issubclass(cls, ctypes.Structure):
        return _fast.READ_BYTES, ctypes.Structure
    if cls is Strided or cls is TensorMap:
        return _fast.READ_STRIDED if cls is Strided else _fast.READ_TENSOR_MAP, None
    if attributes_of(cls) is not None:
        return _fast.READ_ATTRIBUTES, None
    if read := handle_reader(cls):
        return _fast.READ_HANDLE, read
    library, name, group = cls.__module__.partition(".")[0], cls.__name__, array_kind(cls)
    if library == group == "torch" and name in ("Tensor", "Parameter"):
        exchange = getattr(cls, "__dlpack_c_exchange_api__", None)
        if type(exchange).__name__ != "PyCapsule":
            return None
        return _fast.READ_TENSOR, (exchange, version_bumper(), find_tracer_test(), *find_negation_bit())
    if library == group == "cupy":
        return _fast.READ_CUPY, None
    if library in ("jitcache", "pycuda") and group == "gpuarray":
        return _fast.READ_GPUARRAY, library == "jitcache"
    if library in ("jitcache", "pycuda") and name in ("DeviceAllocation", "PooledDeviceAllocation", "ResultAllocation"):
        return _fast.READ_ALLOCATION, name != "DeviceAllocation" if library == "jitcache" else None
    if library in _STREAM_FIELDS and name in ("Stream", "ExternalStream"):
        return _fast.READ_STREAM, sys.intern(_STREAM_FIELDS[library])
    return None
