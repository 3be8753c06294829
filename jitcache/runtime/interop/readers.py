"""Reads any library's array or buffer into an `ArrayInfo`."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from jitcache.errors import ArgumentError, Error
from jitcache.runtime.cuda.api import STREAM_LEGACY, has_gpu, quick_context_id
from jitcache.runtime.cuda.capture import captures, current_capture
from jitcache.runtime.cuda.device import Context, Resource, current_context
from jitcache.runtime.cuda.library_streams import current_stream
from jitcache.runtime.cuda.stream import handle_of
from jitcache.runtime.cuda.stream_state import FOREIGN, UNKNOWN
from jitcache.runtime.interop import dlpack
from jitcache.runtime.interop.array_info import ABSTRACT_ADDRESS, ArrayInfo
from jitcache.runtime.interop.classes import TRACED_CLASSES, find_by_class, refuse_traced
from jitcache.runtime.interop.elements import element_name, struct_dtype_of
from jitcache.runtime.interop.errors import ArgumentMismatch, raise_unless_repeated
from jitcache.runtime.interop.pointers import PointerHolderBase, is_pinned, pointer_device
from jitcache.runtime.interop.strides import is_c_contiguous

#: The groups of types that have a reader of their own. "other" is read through the standard protocols.
ArrayKind = Literal[
    "numpy", "torch", "cupy", "cupy memory", "gpuarray", "jax", "allocation", "buffer", "traced", "abstract", "other"
]

_MAX_NESTING = 8
_DLPACK_NAMES = {code: name for name, code in dlpack.TYPES.items()}


class ArrayWrapper:
    """The base of the kernel arguments that say how to pass an array, which they keep as the attribute `array`."""

    __slots__ = ("array",)
    array: Any


def _numpy(array: Any) -> ArrayInfo:
    pointer, readonly = array.__array_interface__["data"]
    strides = None if array.flags.c_contiguous else array.strides
    sizes = (array.nbytes, array.shape, strides, array.itemsize)
    return ArrayInfo(
        pointer,
        element_name(array.dtype),
        *sizes,
        keep_alive=array,
        readonly=readonly,
        stream_state=UNKNOWN,
        struct_dtype=struct_dtype_of(array.dtype),
    )


@functools.lru_cache(maxsize=64)
def _torch_element_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


_META = "To check a launch on meta tensors, import jitcache.torch first"
LAZY_TENSOR = "is conjugated or negated only lazily. Pass tensor.resolve_conj().resolve_neg()"


def wrapper_mismatch(tensor: Any) -> ArgumentMismatch | None:
    """The error for a torch tensor that only wraps other tensors, or None for one that has memory of its own."""
    torch, cls = sys.modules["torch"], type(tensor)
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        fix = (
            "This one belongs to a transform of torch.func, such as vmap or grad. Launch the kernel in an "
            "autograd.Function or a custom_op that has a rule for that transform"
        )
    elif cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and array_kind(tensor.__class__) == "torch":
        if _has_memory(tensor):
            return None
        fix = (
            f"A {cls.__name__} only wraps other tensors. Pass the one that holds the data, as DTensor.to_local() gives"
        )
    else:
        return None
    return ArgumentMismatch("a tensor that has memory of its own", fix)


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr() or not tensor.numel())
    except RuntimeError:
        return False


def _refuse_if_traced(torch: Any) -> None:
    """Raise `ArgumentMismatch` if a tracer is recording real tensors, since its graph would lack this use of one."""
    # TorchScript does not look inside an `autograd.Function`, whose forward pass runs with forward-mode AD off.
    if torch._C._is_tracing() and (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        fix = "torch.jit.trace would leave this out of its graph. Use torch.export, or launch in a custom_op"
    elif (tracer := sys.modules.get("torch.fx.experimental.proxy_tensor")) and tracer.get_proxy_mode():
        fix = "make_fx records only plain calls of a kernel, and only after import jitcache.torch"
    else:
        return
    raise ArgumentMismatch("a tensor that is not being traced", fix)


def _torch(tensor: Any) -> ArrayInfo:
    if core := sys.modules.get("torch._C"):
        if core._len_torch_dispatch_stack() or core._len_torch_function_stack() or core._is_tracing():
            _refuse_if_traced(sys.modules["torch"])
        may_wrap = type(tensor).__name__ != "Tensor" or core._are_functorch_transforms_active()
        if may_wrap and (mismatch := wrapper_mismatch(tensor)):
            raise mismatch
    if tensor.is_cuda:
        device = stream_device = tensor.get_device()
        keep_alive = None
    elif getattr(tensor, "is_meta", False):
        return _meta_tensor(tensor)
    else:
        cuda = sys.modules["torch"].cuda
        device, stream_device = None, cuda.current_device() if cuda.is_initialized() else None
        keep_alive = tensor  # torch reuses freed pinned memory at once, whatever is still running on its streams.
    stream = None if stream_device is None else current_stream("torch", stream_device)
    element, problem = _torch_element_name(tensor.dtype), None
    if tensor.is_neg() or ("complex" in element and tensor.is_conj()):
        problem = LAZY_TENSOR
    pointer, itemsize = tensor.data_ptr(), tensor.element_size()
    try:
        shape = tensor.shape
    except RuntimeError:  # A nested tensor has no one shape.
        shape = None
    strides = None
    if not tensor.is_contiguous():
        strides = [] if shape is None else [itemsize * stride for stride in tensor.stride()]
    nbytes, chooses_stream = tensor.numel() * itemsize, stream is not None
    # The fields go by position, which is measurably quicker on this, the most used reader.
    return ArrayInfo(
        pointer, element, nbytes, shape, strides, itemsize, device, stream, stream_device, chooses_stream, keep_alive,
        problem, True,
    )  # fmt: skip


def _meta_tensor(tensor: Any) -> ArrayInfo:
    """Describe a meta tensor, but only on a machine where nothing can be launched on it."""
    if has_gpu():
        raise ArgumentMismatch("a tensor that has data", f"{_META}, and pass no other arrays")
    size, element = tensor.element_size(), _torch_element_name(tensor.dtype)
    strides = None if tensor.is_contiguous() else [size * stride for stride in tensor.stride()]
    address = ABSTRACT_ADDRESS + size * tensor.storage_offset()
    return ArrayInfo(address, element, tensor.numel() * size, tuple(tensor.shape), strides, size, is_abstract=True)


def _cupy_memory(memory: Any) -> ArrayInfo:
    device = memory.device_id if memory.device_id >= 0 else None  # System memory belongs to no device.
    stream = current_stream("cupy", memory.device_id)
    return ArrayInfo(memory.ptr, stream=stream, stream_device=device, chooses_stream=True)


def _cupy(array: Any) -> ArrayInfo:
    memory, dtype = array.data, array.dtype
    device = memory.device_id
    return ArrayInfo(
        memory.ptr,
        element_name(dtype),
        array.nbytes,
        array.shape,
        None if array.flags.c_contiguous else array.strides,
        dtype.itemsize,
        device,
        current_stream("cupy", device),
        device if device >= 0 else None,
        chooses_stream=True,
        struct_dtype=struct_dtype_of(dtype),
    )


def address_of(memory: Any) -> int:
    """The address of a `GPUArray`'s `gpudata`, for jitcache's own use. Unlike `int()`, it never counts as an export."""
    if isinstance(memory, Resource) and isinstance(memory, PointerHolderBase):  # A `DeviceAllocation`.
        return memory._address  # type: ignore[attr-defined,no-any-return]
    return 0 if memory is None else int(memory)


def _allocation(memory: Any) -> ArrayInfo:
    nbytes, state = getattr(memory, "nbytes", None), getattr(memory, "stream_state", FOREIGN)
    return ArrayInfo(address_of(memory), None, nbytes, stream_state=state)


def _gpuarray(array: Any) -> ArrayInfo:
    """Read jitcache's `GPUArray`, or PyCUDA's, which has no `stream_state`."""
    dtype, stream, state = array.dtype, getattr(array, "stream", None), getattr(array, "stream_state", FOREIGN)
    return ArrayInfo(
        address_of(array.gpudata) if state is FOREIGN else array._address,
        element_name(dtype),
        array.nbytes,
        array.shape,
        None if array.flags.c_contiguous else array.strides,
        dtype.itemsize,
        None,
        None if stream is None else handle_of(stream),
        None if stream is None or state is FOREIGN else state.device,
        allows_fortran=True,
        stream_state=state,
        struct_dtype=struct_dtype_of(dtype),
    )


def _buffer(buffer: Any) -> ArrayInfo:
    """Read a `Buffer` of cuda.core."""
    pointer = int(buffer.handle)
    return ArrayInfo(
        pointer, None, buffer.size, keep_alive=buffer if is_pinned(pointer) else None, stream_state=UNKNOWN
    )


def _cuda_array_interface(array: Any, interface: dict[str, Any]) -> ArrayInfo:
    pointer, readonly = interface["data"]
    pointer = operator.index(pointer or 0)
    dtype = getattr(array, "dtype", None)  # For a struct or bfloat16, the dtype says more than the typestr does.
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and interface.get("descr", [("",)])[0][0]:
            dtype = np.dtype(interface["descr"])
    shape, strides, stream = interface["shape"], interface.get("strides"), interface.get("stream")
    if strides is not None and is_c_contiguous(shape, strides, dtype.itemsize):  # This rejects malformed strides too.
        strides = None
    info = ArrayInfo(pointer, element_name(dtype), math.prod(shape) * dtype.itemsize, shape, strides, dtype.itemsize)
    info.readonly, info.struct_dtype = bool(readonly), struct_dtype_of(dtype)
    if stream is None:
        info.stream_state = FOREIGN
    else:
        info.stream, info.stream_device, info.chooses_stream = handle_of(stream), pointer_device(pointer), True
    if interface.get("mask") is not None:
        info.value_problem = "has a mask, which a kernel would not see. Pass its data"
    return info


def _dlpack(array: Any) -> ArrayInfo:
    # The exporter makes the default stream wait for the data, and the launch is ordered after that stream.
    on_gpu = array.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    stream = None
    if on_gpu:  # A graph's capture would end if the default stream were used.
        stream = capture.side_stream if (capture := current_capture()) else STREAM_LEGACY
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # An exporter from before DLPack 1.0 does not know `max_version`.
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = dlpack.open_capsule(capsule)
    data, device_type, device, ndim, code, bits, lanes, _, has_strides, offset = dlpack.FIELDS.unpack(tensor)
    shape, item_bits = tensor.shape[:ndim], bits * lanes
    itemsize, strides = item_bits // 8 or 1, None
    if has_strides and (steps := tensor.strides[:ndim]) != [1] and not is_c_contiguous(shape, steps, 1):
        strides = [itemsize * step for step in steps]
    element = _DLPACK_NAMES.get((code, bits)) or f"DLPack type {code} of {bits} bits"
    device, nbytes = device if device_type == dlpack.CUDA else None, math.prod(shape) * item_bits // 8
    info = ArrayInfo(data + offset, element, nbytes, shape, strides, itemsize, device, 0 if on_gpu else None, device)
    info.keep_alive, info.needs_host_wait = capsule, True
    info.readonly, info.is_copy = bool(flags & dlpack.READ_ONLY), bool(flags & dlpack.IS_COPIED)
    return info


def _jax(array: Any) -> ArrayInfo:
    info = _dlpack(array)
    info.readonly = True
    return info


def _other(value: Any) -> ArrayInfo | None:
    if captures and (capture := current_capture()) and not capture.is_reading:
        try:
            capture.is_reading = True
            return _other(value)
        finally:
            capture.is_reading = False
    info = _by_protocol(value)
    if info and info.keep_alive is None and is_pinned(info.pointer):
        info.keep_alive = value
    return info


def _by_protocol(value: Any) -> ArrayInfo | None:
    try:
        interface = value.__cuda_array_interface__
    except AttributeError as problem:
        if isinstance(problem, Error):  # The attribute exists and failed, as when it forwards to a freed GPUArray.
            raise
        interface = None
    if interface is not None:
        return _cuda_array_interface(value, interface)
    if hasattr(value, "__dlpack__"):
        return _dlpack(value)
    if hasattr(value, "data_ptr"):
        dtype = str(getattr(value, "dtype", "")).rpartition(".")[2]
        strides = () if hasattr(value, "is_contiguous") and not value.is_contiguous() else None
        element = dtype if dtype in dlpack.TYPES else None
        return ArrayInfo(operator.index(value.data_ptr()), element, strides=strides, is_raw=True)
    if hasattr(value, "gpudata"):
        return ArrayInfo(int(value.gpudata), stream_state=FOREIGN)
    return None


READERS: dict[ArrayKind, Callable[[Any], ArrayInfo | None]] = {
    "numpy": _numpy,
    "torch": _torch,
    "cupy": _cupy,
    "cupy memory": _cupy_memory,
    "gpuarray": _gpuarray,
    "jax": _jax,
    "allocation": _allocation,
    "buffer": _buffer,
    "traced": refuse_traced,
    "abstract": lambda array: array.info,
    "other": _other,
}
# By a class's top-level package and name, so that the package need not be imported.
_KINDS_BY_CLASS: dict[tuple[str, str], ArrayKind] = {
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
    ("jitcache", "AbstractArray"): "abstract",
    **dict.fromkeys(TRACED_CLASSES, "traced"),
}


@functools.lru_cache(maxsize=256)
def array_kind(cls: type) -> ArrayKind:
    """Which reader handles instances of the class `cls`."""
    if found := find_by_class(_KINDS_BY_CLASS, cls):
        return found
    return "allocation" if issubclass(cls, PointerHolderBase) else "other"


def info_of(value: object) -> ArrayInfo | None:
    """Describe an array or a buffer. Return None for any other value."""
    cls: type = type(value)
    return READERS[array_kind(cls)](value)


def context_for(values: Sequence[Any]) -> Context:
    """The current context. A thread with none gets the primary context of the first value that is on a known GPU."""
    if quick_context_id():
        return current_context()
    if not has_gpu() and any(getattr(value, "is_meta", False) is True for value in values):
        raise ArgumentError(f"a meta tensor has no data, and this machine has no GPU. {_META}.")
    return Context.get_current() or current_context(device_of(values))


def values_in(value: Any) -> Sequence[Any]:
    """The values inside a wrapper, a dict, a tuple, a list or a dataclass. It is empty for any other value."""
    if isinstance(value, ArrayWrapper):
        return [value.array]
    if isinstance(value, (dict, tuple, list)):
        return list(value.values() if isinstance(value, dict) else value)
    return [getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())]


def device_of(values: Sequence[Any], depth: int = 0) -> int | None:
    """The ordinal of the GPU that holds the first of these values which is on one."""
    for value in values:
        if isinstance(value, Resource) and isinstance(value, PointerHolderBase):  # A `DeviceAllocation`.
            return value.context.device.ordinal
        if depth < _MAX_NESTING and (ordinal := device_of(values_in(value), depth + 1)) is not None:
            return ordinal
        if hasattr(value, "__dlpack_device__"):
            try:
                kind, ordinal = value.__dlpack_device__()
            except Exception as problem:  # Reading this array fails again later, with a message that names it.
                raise_unless_repeated(problem, lambda: tuple(value.__dlpack_device__()))  # noqa: B023
                continue
            if kind == dlpack.CUDA:
                return int(ordinal)
    return None
