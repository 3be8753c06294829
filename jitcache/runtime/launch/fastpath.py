"""What the compiled launch path is told: the driver's entry points, each kernel's plan, and how to read each type."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from typing import Any

import numpy as np

from jitcache.core.config import settings
from jitcache.core.signature import Param
from jitcache.errors import Error
from jitcache.runtime import _fast
from jitcache.runtime.cuda import api
from jitcache.runtime.interop import libraries
from jitcache.runtime.interop.elements import DLPACK, name_of, pointee
from jitcache.runtime.interop.views import family
from jitcache.runtime.launch.scalars import may_hold_address
from jitcache.runtime.memory import allocation

__all__ = ["plan"]

_ENTRY_POINTS = (
    b"cuCtxGetId",
    b"cuLaunchKernel",
    b"cuStreamIsCapturing",
    b"cuPointerGetAttribute",
    b"cuLaunchKernelEx",
    b"cuCtxGetCurrent",
)
_ELEMENTS = {name: index for index, name in enumerate(DLPACK)}
_OTHER_ELEMENT = 63
#: The largest size of torch's `TensorImpl`, in words.
_TENSOR_WORDS = 26
_NEEDS = {
    "signed": _fast.NEED_SIGNED,
    "unsigned": _fast.NEED_UNSIGNED,
    "bool": _fast.NEED_BOOL,
    "float": _fast.NEED_FLOAT,
    "pointer": _fast.NEED_POINTER,
    "struct": _fast.NEED_STRUCT,
    "unknown": _fast.NEED_UNKNOWN,
}
_NUMBERS = {
    **{np.dtype(char).type: _fast.READ_SIGNED for char in "bhilq"},
    **{np.dtype(char).type: _fast.READ_UNSIGNED for char in "BHILQ"},
    **{np.dtype(char).type: _fast.READ_FLOAT for char in "fd"},
}
_STREAM_FIELDS = {"jitcache": "handle", "pycuda": "handle", "torch": "cuda_stream", "cupy": "ptr"}


@functools.lru_cache(maxsize=1024)
def plan(params: tuple[Param, ...], check: bool) -> bytes | None:
    """The array of `Slot` for a signature. None if only Python can launch it."""
    _enable()
    if len(params) > _fast.MAX_PARAMS or sum(param.size for param in params) > _fast.MAX_BYTES:
        return None
    if any(param.size > 8 and param.kind not in ("struct", "unknown") for param in params):
        return None
    return b"".join(_slot(param, check, may_hold_address(param, params)) for param in params)


def _slot(param: Param, check: bool, is_raw: bool) -> bytes:
    need = _fast.NEED_BFLOAT if param.kind == "float" and "bfloat16" in param.type else _NEEDS[param.kind]
    by_value = param.kind == "struct"
    rule = pointee(param.type) if by_value else pointee(param.element) if check else None
    elements = (1 << 64) - 1
    if rule and (by_value or not rule.any_data):
        elements = sum(1 << _ELEMENTS[name] for name in rule.accepted if name in _ELEMENTS)
    alignment = rule.alignment if rule else 1
    return struct.pack("=QIBBBB", elements, param.size, alignment, is_raw, need, check)


@functools.cache
def _enable() -> None:
    # Take the variants that cuda.bindings takes, so that both paths mean the same by the default stream.
    per_thread = settings().environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "0") not in ("", "0")
    entry_points = tuple(int(api.call("cuGetProcAddress", name, 12000, 2 * per_thread)[0]) for name in _ENTRY_POINTS)
    # DLPack does not say whether a complex tensor is lazily conjugated, so those go to Python.
    tensor_elements = {DLPACK[name]: index for name, index in _ELEMENTS.items() if "complex" not in name}
    if all(entry_points):
        _fast.enable(
            entry_points,
            _classify,
            _element_of,
            tensor_elements,
            libraries.stream_source,
            allocation.allocations,
            Error,
        )
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_fast.disable)


def _element_of(dtype: Any) -> int:
    return _ELEMENTS.get(name_of(dtype), _OTHER_ELEMENT)


@functools.cache
def _negation_bit() -> tuple[int, int, int]:
    """Where torch notes that a tensor is lazily negated, or zeros if that cannot be found.

    These are the word of the Python object that points to the C++ one, the word of that with its flags, and the bit.
    DLPack does not report negation, and calling `is_neg()` adds 5% to a launch for each tensor. The place is found by
    comparing two tensors with what torch says of them. Without it, the compiled path calls `is_neg()`.
    """
    torch = sys.modules["torch"]
    try:
        plain = torch.empty(1, device="cpu")
        tensors = (plain, torch._neg_view(plain))
        keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in tensors]
        objects = [tensor._cdata for tensor in tensors]
    except (AttributeError, RuntimeError, TypeError):
        return 0, 0, 0

    def find(values: list[int], addresses: list[int], words: int) -> int | None:
        read = ctypes.c_uint64.from_address
        return next((i for i in range(words) if [read(a + 8 * i).value for a in addresses] == values), None)

    pointer = find(objects, list(map(id, tensors)), type(plain).__basicsize__ // 8)
    flags, bit = find(keys, objects, _TENSOR_WORDS), keys[1] & ~keys[0]
    return (0, 0, 0) if pointer is None or flags is None or bit.bit_count() != 1 else (pointer, flags, bit)


@functools.lru_cache(maxsize=256)
def _classify(kind: Any) -> tuple[int, object] | None:
    """How the compiled path reads values of exactly this type. Users' subclasses of arrays are left to Python."""
    if kind in _NUMBERS:
        return _NUMBERS[kind], np.dtype(kind).itemsize
    if kind in (np.ndarray, np.void, np.complex64, np.complex128):
        return _fast.READ_RECORD, kind is np.ndarray
    if kind is bytes:
        return _fast.READ_BYTES, None
    if issubclass(kind, ctypes.Structure):
        return _fast.READ_BYTES, ctypes.Structure
    library, name, group = kind.__module__.partition(".")[0], kind.__name__, family(kind)
    if library == group == "torch" and name in ("Tensor", "Parameter"):
        exchange = getattr(kind, "__dlpack_c_exchange_api__", None)
        return (_fast.READ_TENSOR, (exchange, *_negation_bit())) if type(exchange).__name__ == "PyCapsule" else None
    if library == group == "cupy":
        return _fast.READ_CUPY, None
    if library in ("jitcache", "pycuda") and group == "gpuarray":
        return _fast.READ_GPUARRAY, library == "jitcache"
    if library in ("jitcache", "pycuda") and name in ("DeviceAllocation", "PooledDeviceAllocation"):
        return _fast.READ_ALLOCATION, None
    if library in _STREAM_FIELDS and name in ("Stream", "ExternalStream"):
        return _fast.READ_STREAM, sys.intern(_STREAM_FIELDS[library])
    return None
