"""A call's arguments, checked against the kernel's signature and turned into bytes."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitcache.core import log
from jitcache.core.config import settings
from jitcache.core.signature import Kernel, Param
from jitcache.errors import ArgumentError, ArgumentWarning, Error
from jitcache.runtime.interop.elements import name_of, pointee
from jitcache.runtime.interop.views import View, family, raise_unless_repeated, view_of
from jitcache.runtime.launch.scalars import Refusal, address_in, encode, may_hold_address
from jitcache.runtime.memory.allocation import device_pointer
from jitcache.runtime.memory.copies import host_array

__all__ = ["Arguments"]

_SKIP = "To skip the array checks, use get_function(name, check=False) or pass the address as an int."
_ON_HOST = "Wrap a NumPy array in In(), Out() or InOut(), or move the data to the device"
_NOT_ARRAYS = (bool, int, float, complex, str, bytes, np.generic)
_ALWAYS_ARRAYS = ("torch", "cupy", "gpuarray", "jax")

# Under JITCACHE_CHECK=warn, the kernels that have had their warning.
_warned: set[tuple[str, tuple[Param, ...]]] = set()


class Arguments:
    """The arguments of one launch. Making this changes nothing on the device."""

    def __init__(self, kernel: Kernel, values: Sequence[Any], device: int, check: bool) -> None:
        if len(values) != len(kernel.params):
            count = len(kernel.params)
            raise ArgumentError(
                f"{kernel.signature} takes {count} argument{'s' * (count != 1)}, but it got {len(values)}"
            )
        self._kernel, self._device, self._check = kernel, device, check
        self.views: list[View] = []
        #: `In` and `Out` objects by position. Their bytes are filled in once they have device memory.
        self.handlers: dict[int, Any] = {}
        self.data: list[bytes] = []
        #: Whether an address or a struct's bytes may point to memory of which nothing else is known.
        self.has_raw_memory = False
        for index, (param, value) in enumerate(zip(kernel.params, values, strict=True)):
            try:
                self.data.append(self._convert(index, param, value))
            except Refusal as refusal:
                raise ArgumentError(self._explain(index, value, refusal)) from refusal.__cause__

    def _convert(self, index: int, param: Param, value: Any) -> bytes:
        if param.kind == "pointer":
            kind: type = type(value)
            if family(kind) in _ALWAYS_ARRAYS:
                address = self._read(index, param, value, handler=False)
            elif (address := address_in(value)) is None:
                address = self._array(index, param, value)
            elif address:
                self.has_raw_memory = True
            if address is None:
                raise Refusal("a device array, In(), Out(), InOut(), an address or None")
            return address.to_bytes(8, "little")
        if param.kind == "unknown" and param.size == 8 and not _by_value(value):
            address = 0 if value is None else self._array(index, param, value)
            if address is None and type(value).__name__ == "CUdeviceptr":
                address, self.has_raw_memory = int(value), True
            if address is not None:
                return address.to_bytes(8, "little")
        if may_hold_address(param, self._kernel.params):
            self.has_raw_memory = True
        return encode(param, value)

    def _array(self, index: int, param: Param, value: Any) -> int | None:
        if isinstance(value, _NOT_ARRAYS):
            return None
        return self._read(index, param, value, handler=hasattr(type(value), "get_device_alloc"))

    def _read(self, index: int, param: Param, value: Any, *, handler: bool) -> int | None:
        read = _host_view if handler else view_of
        try:
            view = read(value)
        except Exception as problem:
            if isinstance(problem, Error) and problem.code is not None:
                raise
            raise_unless_repeated(problem, functools.partial(read, value))
            raise Refusal("an array whose memory can be used", f"Reading it failed: {problem}") from problem
        if view is None:
            return None
        if handler:
            self.handlers[index] = value
        else:
            self.views.append(view)
            if view.is_bare:
                self.has_raw_memory = True
        if not self._check:
            return view.pointer
        try:
            _check_layout(param, view)
            return 0 if handler else self._reach(view)
        except Refusal as refusal:
            self._complain(f"{self._explain(index, value, refusal)} {_SKIP}")
            return view.pointer

    def _reach(self, view: View) -> int:
        if view.nbytes == 0 or (view.device == self._device and view.pointer):
            return view.pointer
        address = device_pointer(view.pointer) if view.pointer else None
        if address is not None:
            return address
        if view.device not in (None, self._device):
            raise Refusal(f"memory that device {self._device} can reach", f"It is on device {view.device}")
        raise Refusal("device, pinned or managed memory", _ON_HOST)

    def _complain(self, message: str) -> None:
        mode = settings().check
        if mode == "error":
            raise ArgumentError(message) from None
        if mode == "warn" and (key := (self._kernel.symbol, self._kernel.params)) not in _warned:
            log.warn(message, ArgumentWarning)
            _warned.add(key)

    def _explain(self, index: int, value: Any, refusal: Refusal) -> str:
        text = (
            f"{self._kernel.name}: argument {index + 1} ({self._kernel.params[index]}) needs {refusal.needs}, "
            f"but it got {_describe(value)}."
        )
        return f"{text} {refusal.fix.rstrip('.')}." if refusal.fix else text


def _host_view(handler: Any) -> View:
    """Describe the array of an `In`, `Out` or `InOut`, which has no device memory yet."""
    return View(0, name_of(host_array(handler.array, writable=hasattr(handler, "post_call")).dtype))


def _by_value(value: Any) -> bool:
    """For a parameter of unknown type: whether this is a host array that stands for a struct, as in PyCUDA."""
    return isinstance(value, np.ndarray) and value.nbytes == 8 and device_pointer(value.ctypes.data) is None


def _check_layout(param: Param, view: View) -> None:
    rule = pointee(param.element)
    if rule and not rule.any_data and view.element is not None and view.element not in rule.accepted:
        raise Refusal(f"{rule.wanted} elements", "Convert the array, or change the parameter's type")
    if view.flaw:
        raise Refusal("an array whose memory holds its values", f"This one {view.flaw}")
    if not view.contiguous:
        raise Refusal("a C-contiguous array", "This view is strided or transposed, so pass a contiguous copy")
    if view.readonly and param.kind == "pointer" and not param.const:
        raise Refusal("a writable array", "This one is read-only: if the kernel only reads it, declare it const")
    if view.is_copy and param.kind == "pointer" and not param.const:
        raise Refusal(
            "an array that is not copied",
            "This one's library exports a copy, so writes would be lost. If the kernel only reads it, declare it const",
        )
    if rule and view.nbytes != 0 and view.pointer % rule.alignment:
        raise Refusal(f"an address that is a multiple of {rule.alignment}", f"This view starts at {view.pointer:#x}")


def _describe(value: Any) -> str:
    kind: type = type(value)
    if hasattr(kind, "get_device_alloc"):
        return f"{kind.__name__}() of {_describe(value.array)}"
    library = kind.__module__.partition(".")[0]
    name = kind.__name__ if library in ("builtins", "__main__") else f"{library}.{kind.__name__}"
    if value is None:
        return "None"
    if isinstance(value, _NOT_ARRAYS):
        huge = isinstance(value, int) and value.bit_length() > 256
        shown = str(value) if isinstance(value, np.generic) else "of that size" if huge else reprlib.repr(value)
        return f"the {name} {shown}"
    dtype = getattr(value, "dtype", None)
    if dtype is None and family(kind) == "other":
        try:
            view = view_of(value)
        except Exception as problem:  # The message is about something else.
            raise_unless_repeated(problem, functools.partial(view_of, value))
            view = None
        dtype = view and view.element
    text = f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"
    return text if dtype is None else f"{text} of {str(dtype).removeprefix('torch.')}"
