"""A call's arguments, checked against the kernel's signature and turned into bytes."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitcache.core import log
from jitcache.core.config import settings
from jitcache.core.cxx_types import POINTER_SIZE
from jitcache.core.signature import Kernel, Param
from jitcache.errors import ArgumentError, ArgumentWarning, Error
from jitcache.runtime.interop.elements import element_name
from jitcache.runtime.interop.errors import ArgumentMismatch, raise_unless_repeated
from jitcache.runtime.interop.pointers import address_in, device_pointer
from jitcache.runtime.interop.views import ArrayView, array_kind, view_of
from jitcache.runtime.launch.rules import ParamRule, rules_for
from jitcache.runtime.launch.values import encode
from jitcache.runtime.memory.copies import host_array

_HOW_TO_SKIP = "To skip the array checks, use get_function(name, check=False) or pass the address as an int."
_HOST_MEMORY_FIX = "Wrap a NumPy array in In(), Out() or InOut(), or move the data to the device"
_NOT_ARRAYS = (bool, int, float, complex, str, bytes, np.generic)
# The kinds of value that can be neither a raw address nor an `In` or `Out`, so that those tests can be skipped.
_ALWAYS_ARRAYS = ("torch", "cupy", "gpuarray", "jax")

# Under JITCACHE_CHECK=warn, the kernels that have had their one warning.
_warned: set[tuple[str, tuple[Param, ...]]] = set()


class Arguments:
    """The arguments of one launch, checked and converted. Creating this changes nothing on the device.

    Args:
        kernel: The kernel whose signature they must fit.
        values: The call's positional arguments.
        device: The ordinal of the GPU that will run the kernel.
        check: Whether to check arrays. Other values are always checked.

    Raises:
        ArgumentError: An argument does not fit its parameter.
    """

    def __init__(self, kernel: Kernel, values: Sequence[Any], device: int, check: bool) -> None:
        rules = rules_for(kernel.params)
        if len(values) != len(rules):
            noun = "argument" if len(rules) == 1 else "arguments"
            raise ArgumentError(f"{kernel.signature} takes {len(rules)} {noun}, but it got {len(values)}")
        self._kernel, self._device, self._check = kernel, device, check
        #: A view of each array, apart from those in `handlers`.
        self.views: list[ArrayView] = []
        #: The `In` and `Out` objects, by position. Their items of `data` are filled in once they have device memory.
        self.handlers: dict[int, Any] = {}
        #: The bytes of each parameter.
        self.data: list[bytes] = []
        #: Whether a raw address, or one inside a struct, may point to memory whose owner and stream are unknown.
        self.has_raw_memory = False
        for index, value in enumerate(values):
            try:
                self.data.append(self._convert(index, rules[index], value))
            except ArgumentMismatch as mismatch:
                raise ArgumentError(self._explain(index, value, mismatch)) from mismatch.__cause__

    def _convert(self, index: int, rule: ParamRule, value: Any) -> bytes:
        if rule.conversion == "pointer":
            cls: type = type(value)
            if array_kind(cls) in _ALWAYS_ARRAYS:
                address = self._read_array(index, rule, value, is_handler=False)
            elif (address := address_in(value)) is None:
                address = self._address_if_array(index, rule, value)
            elif address:
                self.has_raw_memory = True
            if address is None:
                raise ArgumentMismatch("a device array, In(), Out(), InOut(), an address or None")
            return address.to_bytes(POINTER_SIZE, "little")
        if rule.takes_array and not _is_host_struct(value):  # A parameter of unknown type that may be a pointer.
            address = 0 if value is None else self._address_if_array(index, rule, value)
            if address is None and type(value).__name__ == "CUdeviceptr":
                address, self.has_raw_memory = int(value), True
            if address is not None:
                return address.to_bytes(POINTER_SIZE, "little")
        if rule.may_hold_address:
            self.has_raw_memory = True
        return encode(rule, value)

    def _address_if_array(self, index: int, rule: ParamRule, value: Any) -> int | None:
        if isinstance(value, _NOT_ARRAYS):
            return None
        return self._read_array(index, rule, value, is_handler=hasattr(type(value), "get_device_alloc"))

    def _read_array(self, index: int, rule: ParamRule, value: Any, *, is_handler: bool) -> int | None:
        """Record and check an array, and return the address to pass for it. Return None if it is no array."""
        read = _handler_view if is_handler else view_of
        try:
            view = read(value)
        except Exception as problem:  # Its library may raise any type. The error is kept as the cause.
            if isinstance(problem, Error) and problem.code is not None:  # The driver failed, and not the array.
                raise
            raise_unless_repeated(problem, functools.partial(read, value))
            raise ArgumentMismatch("an array whose memory can be used", f"Reading it failed: {problem}") from problem
        if view is None:
            return None
        if is_handler:
            self.handlers[index] = value
        else:
            self.views.append(view)
            if view.is_raw:
                self.has_raw_memory = True
        if not self._check:
            return view.pointer
        try:
            _check_array(rule, view)
            return 0 if is_handler else self._device_address(view)
        except ArgumentMismatch as mismatch:
            self._report(f"{self._explain(index, value, mismatch)} {_HOW_TO_SKIP}")
            return view.pointer

    def _device_address(self, view: ArrayView) -> int:
        """The address at which the kernel sees an array. Raises `ArgumentMismatch` if it cannot reach it."""
        if (view.device == self._device and view.pointer) or view.nbytes == 0:
            return view.pointer
        address = device_pointer(view.pointer) if view.pointer else None
        if address is not None:
            return address
        if view.device not in (None, self._device):
            raise ArgumentMismatch(f"memory that device {self._device} can reach", f"It is on device {view.device}")
        raise ArgumentMismatch("device, pinned or managed memory", _HOST_MEMORY_FIX)

    def _report(self, message: str) -> None:
        """Raise, warn about or ignore a failed array check, as `JITCACHE_CHECK` says."""
        mode = settings().check
        if mode == "error":
            raise ArgumentError(message) from None
        if mode == "warn" and (key := (self._kernel.symbol, self._kernel.params)) not in _warned:
            log.warn(message, ArgumentWarning)
            _warned.add(key)

    def _explain(self, index: int, value: Any, mismatch: ArgumentMismatch) -> str:
        text = (
            f"{self._kernel.name}: argument {index + 1} ({self._kernel.params[index]}) needs {mismatch.needs}, "
            f"but it got {_describe(value)}."
        )
        return f"{text} {mismatch.fix.rstrip('.')}." if mismatch.fix else text


def _handler_view(handler: Any) -> ArrayView:
    """Describe the array of an `In`, `Out` or `InOut`, which has no device memory yet."""
    return ArrayView(0, element_name(host_array(handler.array, writable=hasattr(handler, "post_call")).dtype))


def _is_host_struct(value: Any) -> bool:
    """Whether this is an 8-byte array in pageable memory. As in PyCUDA, an untyped parameter takes it by value."""
    return isinstance(value, np.ndarray) and value.nbytes == POINTER_SIZE and device_pointer(value.ctypes.data) is None


def _check_array(rule: ParamRule, view: ArrayView) -> None:
    """Raise `ArgumentMismatch` if an array's element type, layout, writability or alignment breaks the rule."""
    elements = rule.elements
    if elements and view.element not in elements.accepted and view.element is not None:
        raise ArgumentMismatch(f"{elements.wanted} elements", "Convert the array, or change the parameter's type")
    if view.value_problem:
        raise ArgumentMismatch("an array whose memory holds its values", f"This one {view.value_problem}")
    if view.strides is not None and not view.is_contiguous():
        raise ArgumentMismatch("a C-contiguous array", "This view is strided or transposed, so pass a contiguous copy")
    if view.readonly and rule.writes:
        fix = "This one is read-only: if the kernel only reads it, declare it const"
        raise ArgumentMismatch("a writable array", fix)
    if view.is_copy and rule.writes:
        raise ArgumentMismatch(
            "an array that is not copied",
            "This one's library exports a copy, so writes would be lost. If the kernel only reads it, declare it const",
        )
    if view.pointer % rule.alignment and view.nbytes != 0:
        needs = f"an address that is a multiple of {rule.alignment}"
        raise ArgumentMismatch(needs, f"This view starts at {view.pointer:#x}")


def _describe(value: Any) -> str:
    """Name a value for an error message, as in "the float 2.0" or "a torch.Tensor of float64"."""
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
    if dtype is None and array_kind(kind) == "other":
        try:
            view = view_of(value)
        except Exception as problem:  # The error being reported is another one, so do without the dtype.
            raise_unless_repeated(problem, functools.partial(view_of, value))
            view = None
        dtype = view and view.element
    text = f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"
    return text if dtype is None else f"{text} of {str(dtype).removeprefix('torch.')}"
