"""Other libraries' arrays and buffers, each read into one kind of record. None of those libraries is imported."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcache.runtime.cuda.context import Context, current
from jitcache.runtime.cuda.stream import LEGACY, handle_of
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.elements import DLPACK, name_of
from jitcache.runtime.interop.libraries import current_stream
from jitcache.runtime.memory.allocation import DeviceAllocation, PointerHolderBase, is_pinned, pointer_device

__all__ = ["View", "context_for", "family", "is_dense", "raise_unless_repeated", "view_of"]

_DLPACK_NAMES = {code: name for name, code in DLPACK.items()}


class View(NamedTuple):
    """What a launch needs to know of an array."""

    pointer: int
    #: None for untyped memory.
    element: str | None = None
    #: None where it is not known.
    nbytes: int | None = None
    contiguous: bool = True
    readonly: bool = False
    #: The GPU that holds it, where its library says so. Otherwise the driver is asked.
    device: int | None = None
    #: The stream on which its library works with it.
    stream: int | None = None
    #: Whether a launch with no `stream=` should go to that stream.
    leads: bool = False
    #: What must live until the kernel ends, because its library cannot be made to wait.
    borrowed: object = None
    #: Why its memory does not hold its values, if so.
    flaw: str | None = None
    #: The GPU that `stream` belongs to, where that is known.
    stream_device: int | None = None
    #: Its library exported a copy, so what is written to it is lost.
    is_copy: bool = False
    #: Nothing says which library it comes from, as with a raw address.
    is_bare: bool = False
    #: A `GPUArray`'s record of its work, while `stream` is None and so no event orders it.
    last_work: Any = None

    def note_work_on(self, stream: int) -> None:
        """Tell a `GPUArray` of work that its `stream` does not cover."""
        if stream and self.last_work:
            self.last_work.untracked = True


def is_dense(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> bool:
    """Whether these strides are C order with no gaps."""
    if strides is None or 0 in shape:
        return True
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != itemsize:
            return False
        itemsize *= size
    return True


def _numpy(array: Any) -> View:
    pointer, readonly = array.__array_interface__["data"]
    return View(pointer, name_of(array.dtype), array.nbytes, array.flags.c_contiguous, readonly, borrowed=array)


@functools.lru_cache(maxsize=64)
def _torch_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _torch(tensor: Any) -> View:
    torch = sys.modules["torch"]
    device = tensor.device.index if tensor.is_cuda else None
    home = torch.cuda.current_device() if device is None and torch.cuda.is_initialized() else device
    stream = None if home is None else current_stream("torch", home)
    element = _torch_name(tensor.dtype)
    lazy = tensor.is_neg() or (element.startswith("complex") and tensor.is_conj())
    return View(
        tensor.data_ptr(),
        element,
        tensor.numel() * tensor.element_size(),
        tensor.is_contiguous(),
        device=device,
        stream=stream,
        leads=stream is not None,
        stream_device=home,
        borrowed=tensor if device is None else None,  # torch reuses pinned memory at once, whatever its streams do.
        flaw="is conjugated or negated only lazily. Pass tensor.resolve_conj().resolve_neg()" if lazy else None,
    )


def _cupy_memory(memory: Any) -> View:
    device = memory.device_id if memory.device_id >= 0 else None  # System memory has none.
    return View(memory.ptr, stream=current_stream("cupy", memory.device_id), leads=True, stream_device=device)


def _cupy(array: Any) -> View:
    data, contiguous = array.data, array.flags.c_contiguous
    return View(
        data.ptr,
        name_of(array.dtype),
        array.nbytes,
        contiguous,
        device=data.device_id,
        stream=current_stream("cupy", data.device_id),
        leads=True,
        stream_device=data.device_id if data.device_id >= 0 else None,
    )


def _gpuarray(array: Any) -> View:
    pointer = 0 if array.gpudata is None else int(array.gpudata)
    described = (pointer, name_of(array.dtype), array.nbytes, array.flags.forc)
    if (stream := getattr(array, "stream", None)) is None:
        return View(*described, last_work=getattr(array, "_last", None))
    return View(*described, stream=handle_of(stream), stream_device=getattr(array, "_device", None))


def _buffer(buffer: Any) -> View:
    pointer = int(buffer.handle)
    return View(pointer, None, buffer.size, borrowed=buffer if is_pinned(pointer) else None)


def _interface(array: Any, interface: dict[str, Any]) -> View:
    pointer, readonly = interface["data"]
    dtype = getattr(array, "dtype", None)  # It says more than the typestr of a struct or of bfloat16.
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and interface.get("descr", [("",)])[0][0]:
            dtype = np.dtype(interface["descr"])
    shape, stream = interface["shape"], interface.get("stream")
    return View(
        operator.index(pointer or 0),
        name_of(dtype),
        math.prod(shape) * dtype.itemsize,
        is_dense(shape, interface.get("strides"), dtype.itemsize),
        bool(readonly),
        stream=None if stream is None else handle_of(stream),
        leads=stream is not None,
        stream_device=None if stream is None else pointer_device(operator.index(pointer or 0)),
        flaw=None if interface.get("mask") is None else "has a mask, which a kernel would not see. Pass its data",
    )


def _dlpack(array: Any) -> View:
    # The exporter makes the default stream wait for the data, and the launch is ordered after that stream.
    on_gpu = array.__dlpack_device__()[0] in (dlpack.CUDA, 13)  # The second is managed memory.
    stream = LEGACY if on_gpu else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = dlpack.open_capsule(capsule)
    shape = tensor.shape[: tensor.ndim]
    return View(
        tensor.data + tensor.byte_offset,
        _DLPACK_NAMES.get((tensor.code, tensor.bits), f"DLPack type {tensor.code} of {tensor.bits} bits"),
        math.prod(shape) * tensor.bits * tensor.lanes // 8,
        is_dense(shape, tensor.strides[: tensor.ndim] if tensor.strides else None, 1),
        bool(flags & dlpack.READ_ONLY),
        device=tensor.device_id if tensor.device_type == dlpack.CUDA else None,
        stream_device=tensor.device_id if tensor.device_type == dlpack.CUDA else None,
        is_copy=bool(flags & dlpack.IS_COPIED),
        stream=0 if on_gpu else None,
        borrowed=capsule,
    )


def _other(value: Any) -> View | None:
    view = _by_protocol(value)
    if view and view.borrowed is None and is_pinned(view.pointer):
        return view._replace(borrowed=value)
    return view


def _by_protocol(value: Any) -> View | None:
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        return _interface(value, interface)
    if hasattr(value, "__dlpack__"):
        return _dlpack(value)
    if hasattr(value, "data_ptr"):
        dtype = str(getattr(value, "dtype", "")).rpartition(".")[2]
        contiguous = value.is_contiguous() if hasattr(value, "is_contiguous") else True
        element = dtype if dtype in DLPACK else None
        return View(operator.index(value.data_ptr()), element, None, contiguous, is_bare=True)
    if hasattr(value, "gpudata"):
        return View(int(value.gpudata))
    return None


_READERS: dict[str, Callable[[Any], View | None]] = {
    "numpy": _numpy,
    "torch": _torch,
    "cupy": _cupy,
    "cupy memory": _cupy_memory,
    "gpuarray": _gpuarray,
    "jax": lambda array: _dlpack(array)._replace(readonly=True),
    "allocation": lambda memory: View(int(memory), None, getattr(memory, "nbytes", None)),
    "buffer": _buffer,
    "other": _other,
}
_FAMILIES = {
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("cupy", "MemoryPointer"): "cupy memory",
    ("jitcache", "GPUArray"): "gpuarray",
    ("pycuda", "GPUArray"): "gpuarray",
    ("pycuda", "DeviceAllocation"): "allocation",
    ("pycuda", "PooledDeviceAllocation"): "allocation",
    ("pycuda", "PointerHolderBase"): "allocation",
    ("pycuda", "IPCMemoryHandle"): "allocation",
    ("jax", "Array"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("cuda", "Buffer"): "buffer",
}


@functools.lru_cache(maxsize=256)
def family(kind: type) -> str:
    """Which reader suits a type."""
    for base in kind.__mro__:
        if found := _FAMILIES.get((str(base.__module__).partition(".")[0], base.__name__)):
            return found
    return "allocation" if issubclass(kind, PointerHolderBase) else "other"


def view_of(value: object) -> View | None:
    """Describe an array or a buffer. None for anything else."""
    kind: type = type(value)
    return _READERS[family(kind)](value)


def raise_unless_repeated(error: Exception, read: Callable[[], object]) -> None:
    """Check that `error`, which reading an array raised, is the array's own. Its library may raise any type.

    An error that does not come again may be a signal handler's, which must reach the caller as it is.
    """
    try:
        read()
    except Exception as again:
        if type(again) is type(error):
            return
    raise error


def context_for(values: Sequence[Any]) -> Context:
    """The current context. A thread that has none gets the primary one of the first value that names a GPU."""
    return Context.get_current() or current(_device_of(values))


def _device_of(values: Sequence[Any]) -> int | None:
    for value in values:
        if isinstance(value, DeviceAllocation):
            return value.context.device.ordinal
        if hasattr(value, "__dlpack_device__"):
            try:
                kind, ordinal = value.__dlpack_device__()
            except Exception as problem:  # A bad array gets its own error later.
                raise_unless_repeated(problem, lambda: tuple(value.__dlpack_device__()))  # noqa: B023
                continue
            if kind == dlpack.CUDA:
                return int(ordinal)
    return None
