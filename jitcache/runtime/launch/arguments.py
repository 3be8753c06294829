"""Checks a call's arguments against the kernel's signature, and converts them to bytes."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcache.core import log
from jitcache.core.config import settings
from jitcache.core.cxx.parameter import Param
from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError, ArgumentWarning
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.classes import handle_reader
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.pointers import address_in, device_pointer
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.interop.strided import Strided
from jitcache.runtime.launch import containers
from jitcache.runtime.launch.arrays import (
    check_array,
    describe,
    device_address,
    extents_and_strides,
    is_handler,
    read_array,
    refuse_copy_in_capture,
)
from jitcache.runtime.launch.binding import bind, default_of, missing_argument
from jitcache.runtime.launch.rules import Member, ParamRule, rules_for
from jitcache.runtime.launch.tensor_map import TensorMap, array_rule
from jitcache.runtime.launch.values import encode, has_members, pair_up, raw_bytes

_HOW_TO_SKIP = "To skip the array checks, use get_function(name, check=False) or JITCACHE_CHECK=off."
_FOR_THE_CPU = "If it is the CPU that reads it, pass the array's ctypes.data."

# Under JITCACHE_CHECK=warn, the kernels that have had their one warning.
_warned: set[tuple[str, tuple[Param, ...]]] = set()


class PlacedArray(NamedTuple):
    """An array in a launch. It goes into the parameter at `position`, or into the field at the end of `path`."""

    array: Any
    info: ArrayInfo
    rule: ParamRule
    position: int
    path: Sequence[tuple[str, Member, Any]]

    def name_in(self, kernel: Kernel) -> str:
        """The parameter's name, followed by the path to a field, as in `job.rows[1]`."""
        name = kernel.params[self.position].name or f"arg{self.position}"
        return name + "".join(label for label, _, _ in self.path)


class Arguments:
    """The arguments of one launch, checked and converted. Creating this changes nothing on the device.

    Args:
        kernel: The kernel whose signature they must fit.
        values: The call's positional arguments, with `...` for any that is left out.
        device: The ordinal of the GPU that will run the kernel.
        check: Whether to check arrays. Other values are always checked.
        stream: The call's `stream=`.

    Raises:
        ArgumentError: An argument does not fit its parameter.
    """

    #: Whether an argument is or may contain an address with no array, so that its owner and stream are unknown.
    has_raw_address = False
    #: (position, offset, object) for each `In`, `Out` and `InOut`. `set_address` fills in their addresses later.
    handlers: Sequence[tuple[int, int, Any]] = ()
    #: If the kernel chooses at run time which tensor map to store through, whether each choice is read-only.
    _picked_maps: tuple[bool, ...] = ()
    #: The path from the current argument to the field that is being converted, as (label, member, value) steps.
    _path: Sequence[tuple[str, Member, Any]] = ()

    def __init__(self, kernel: Kernel, values: Sequence[Any], device: int, check: bool, stream: Any = None) -> None:
        rules = rules_for(kernel.params, kernel.writes)
        if len(values) != len(rules):
            values, _ = bind(kernel, values, {})
        self._kernel, self._device, self._check = kernel, device, check
        self._values, self._stream = values, stream
        #: A description of each array, apart from those in `handlers`.
        self.infos: list[ArrayInfo] = []
        #: The arrays that are checked for overruns, and for each, what `Bounds.find` takes.
        self.placed: list[PlacedArray] = []
        self.extents: list[tuple[int, int, int, object]] = []
        #: The torch tensors that the kernel may write.
        self.written_tensors: list[Any] = []
        #: The bytes of each parameter.
        self.data: list[bytes] = []
        add = self.data.append
        try:
            for rule, value in zip(rules, values):  # noqa: B905  The lengths are equal, and `strict` is slow.
                cls: type = type(value)
                if cls is rule.number_class:  # This branch and the next are shortcuts for `_convert`.
                    try:
                        add(rule.pack(value))
                    except (struct.error, OverflowError):
                        add(encode(rule, value))
                elif rule.conversion == "pointer" and _is_always_array(cls) and (info := read_array(value)):
                    add(self._add_array(rule, value, info, False).to_bytes(POINTER_SIZE, "little"))
                else:
                    add(self._default() if value is ... else self._convert(rule, value))
        except ArgumentMismatch as mismatch:
            raise ArgumentError(self._explain(mismatch)) from mismatch.__cause__
        if self._picked_maps and all(self._picked_maps):
            fix = "Leave out readonly=True for those that it writes"
            raise ArgumentError(f"{kernel.name} stores through one of its tensor maps, but all are read-only. {fix}.")

    def set_address(self, position: int, offset: int, address: int) -> None:
        """Overwrite the address that is `offset` bytes into the parameter at `position`."""
        data = self.data[position]
        self.data[position] = data[:offset] + address.to_bytes(POINTER_SIZE, "little") + data[offset + POINTER_SIZE :]

    def _default(self) -> bytes:
        if (data := default_of(self._kernel, len(self.data))) is None:
            raise missing_argument(self._kernel, len(self.data))
        return data

    def _convert(self, rule: ParamRule, value: Any) -> bytes:
        cls: type = type(value)
        conversion = rule.conversion
        if conversion == "container":
            return self._container(rule, value)
        if conversion == "pointer":
            if self._kernel.result and rule.param.type == "const char*" and isinstance(value, containers.TEXT):
                return containers.TEXT_FOLLOWS + containers.encode_text(value, ends_at_nul=True)
            return self._pointer(rule, value).to_bytes(POINTER_SIZE, "little")
        if conversion == "view":
            return self._view(rule, value)
        if cls is str and self._kernel.result and rule.param.type == "char" and len(value) == 1 and value.isascii():
            return bytes(value, "ascii")
        if cls is not int and cls is not float and (data := self._convert_object(rule, value)) is not None:
            return data
        if rule.may_hold_address:
            self.has_raw_address = True
        return encode(rule, value)

    def _pointer(self, rule: ParamRule, value: Any) -> int:
        cls: type = type(value)
        if not _is_always_array(cls) and (address := address_in(value)) is not None:
            self.has_raw_address = self.has_raw_address or bool(address)
            return address
        if (address := self._address_if_array(rule, value)) is not None:
            return address
        is_map = isinstance(value, TensorMap)
        fix = "A tensor map goes by value: declare the parameter const __grid_constant__ CUtensorMap" if is_map else ""
        raise ArgumentMismatch("a device array, In(), Out(), InOut(), an address or None", fix)

    def _address_if_array(self, rule: ParamRule, value: Any) -> int | None:
        is_strided = isinstance(value, Strided)
        array = value.array if is_strided else value
        info = read_array(array)
        return None if info is None else self._add_array(rule, array, info, is_strided)

    def _view(self, rule: ParamRule, value: Any) -> bytes:
        array = value.array if isinstance(value, Strided) else value
        if data := _prebuilt_view(rule, array):
            self.has_raw_address = True
            return data
        info = read_array(array)
        if info is None or rule.view is None:
            raise ArgumentMismatch(f"a device array, In(), Out(), InOut() or the view's own {rule.size} bytes")
        if not rule.element_size:
            fix = f"The size of {rule.view.element} is not known. Declare a view of numbers or of a plain struct"
            raise ArgumentMismatch(f"the view's own {rule.size} bytes", fix)
        address = self._add_array(rule, array, info, any_strides=True).to_bytes(POINTER_SIZE, "little")
        return (address + extents_and_strides(rule.view, rule.element_size, info)).ljust(rule.size, b"\0")

    def _convert_object(self, rule: ParamRule, value: Any) -> bytes | None:
        """Convert a struct given by its fields, a tensor map, a handle or an untyped pointer, or else return None."""
        cls: type = type(value)
        is_opaque = rule.conversion in ("struct", "list", "unknown")
        if rule.conversion in ("struct", "list") and has_members(rule, value):
            return self._by_members(rule, value)
        if isinstance(value, TensorMap) and rule.takes_tensor_map:
            return self._tensor_map(rule, value)
        if (read := handle_reader(cls)) and (is_opaque or rule.conversion == "integer"):
            self.has_raw_address = True
            if len(data := read(value)) != rule.size:
                raise ArgumentMismatch(f"{rule.size} bytes", f"That is {len(data)} bytes")
            return data
        if rule.takes_array and not _is_host_struct(value):  # A parameter of unknown type that may be a pointer.
            address = 0 if value is None else self._address_if_array(rule, value)
            if address is None and cls.__name__ == "CUdeviceptr":
                address, self.has_raw_address = int(value), True
            return None if address is None else address.to_bytes(POINTER_SIZE, "little")
        if not is_opaque and not isinstance(value, np.generic) and getattr(value, "shape", None) == ():
            refuse_copy_in_capture(value, self._stream, self._values)
        return None

    def _by_members(self, rule: ParamRule, value: Any) -> bytes:
        data, outer = bytearray(rule.size), self._path
        for step in pair_up(rule, value):
            _, member, item = step
            self._path = (*outer, step)  # An error leaves this as it is, for `_explain`.
            data[member.offset : member.offset + member.rule.size] = self._convert(member.rule, item)
        self._path = outer
        return bytes(data)

    def _container(self, rule: ParamRule, value: Any) -> bytes:
        start, items = containers.split(rule, value)
        data, outer = bytearray(start), self._path
        for index, (item_rule, item) in enumerate(items):
            label = "" if rule.param.kind == "optional" else f"[{index}]"
            self._path = (*outer, (label, Member("", len(data), item_rule), item))
            data += self._convert(item_rule, item)
        self._path = outer
        return bytes(data)

    def _tensor_map(self, rule: ParamRule, tensor_map: TensorMap) -> bytes:
        info = read_array(tensor_map.array)
        if info is None or tensor_map._address not in (info.pointer, None):
            raise ArgumentMismatch("a tensor map of live memory", "Its array has moved, so make a new TensorMap")
        if rule.is_stored and tensor_map._readonly:
            fix = "The kernel stores through this one, so leave out readonly=True"
            raise ArgumentMismatch("a tensor map that may be written", fix)
        if rule.is_indirect:
            self._picked_maps += (tensor_map._readonly,)
        may_write = rule.is_stored or (rule.escapes and not tensor_map._readonly)
        self._add_array(
            array_rule(rule.is_stored, rule.is_indirect, may_write), tensor_map.array, info, any_strides=True
        )
        return bytes(tensor_map)

    def _add_array(self, rule: ParamRule, array: Any, info: ArrayInfo, any_strides: bool) -> int:
        """Check an array, add it to the launch's arrays, and return the address to pass for it."""
        pointer = info.pointer
        has_no_memory = not pointer and is_handler(array)
        if has_no_memory:
            self.handlers = (*self.handlers, (len(self.data), self._field_offset(), array))
        else:
            self.infos.append(info)
            info.array = array
            if rule.may_write and (not info.readonly or rule.needs_writable):
                info.is_written = True
                if info.has_version:
                    self.written_tensors.append(array)
            if info.is_raw:
                self.has_raw_address = True
        if not self._check:
            return pointer
        if self._kernel.accesses and info.nbytes is not None:
            position, path = len(self.data), self._path
            in_storage = None if has_no_memory or info.is_abstract else array
            nbytes = info.nbytes if info.strides is None or in_storage is None else 0  # With gaps, its storage tells.
            self.extents.append((position, self._field_offset() if path else 0, nbytes, in_storage))
            self.placed.append(tuple.__new__(PlacedArray, (array, info, rule, position, path)))
        try:
            check_array(rule, info, any_strides)
            is_in_place = has_no_memory or (pointer and info.device == self._device)
            return pointer if is_in_place else device_address(info, self._device)
        except ArgumentMismatch as mismatch:
            is_for_cpu = self._kernel.result and isinstance(array, np.ndarray) and "pinned" in mismatch.needs
            self.report(f"{self._explain(mismatch)} {_FOR_THE_CPU if is_for_cpu else _HOW_TO_SKIP}")
            return pointer

    def _field_offset(self) -> int:
        """How far into its parameter the field that is being converted starts."""
        return sum(member.offset for _, member, _ in self._path)

    def report(self, message: str, is_overrun: bool = False) -> None:
        """Raise, warn about or ignore a failed array check, as `JITCACHE_CHECK` says."""
        mode = settings().check
        if mode == "error":
            raise _refusal(message, is_overrun) from None
        if mode == "warn" and (key := (self._kernel.symbol, self._kernel.params)) not in _warned:
            log.warn(message, ArgumentWarning)
            _warned.add(key)

    def _explain(self, mismatch: ArgumentMismatch) -> str:
        """The message for a mismatch in the argument, or the field of it, that is being converted."""
        position = len(self.data)
        param, value = self._kernel.params[position], self._values[position]
        subject = f"argument {position + 1} ({param})"
        if self._path:
            _, member, value = self._path[-1]
            way = (param.name or "") + "".join(label for label, _, _ in self._path)
            subject = f"in {subject}, {way.lstrip('.')} ({member.rule.param._replace(name=None)})"
        return explain(f"{self._kernel.label}: {subject}", mismatch, value)


def _refusal(message: str, is_overrun: bool) -> ArgumentError:
    """The error of a failed check. In a variable of a frame that raises it, it would keep the arrays alive."""
    error = ArgumentError(message)
    error._is_overrun = is_overrun
    return error


def explain(subject: str, mismatch: ArgumentMismatch, value: Any) -> str:
    """The message for a value that does not fit the argument or the variable which `subject` names."""
    text = f"{subject} needs {mismatch.needs}, but it got {describe(value)}."
    return f"{text} {mismatch.fix.rstrip('.')}." if mismatch.fix else text


@functools.lru_cache(maxsize=256)
def _is_always_array(cls: Any) -> bool:
    """Whether a value of this class can be neither a raw address nor a wrapper, so that those tests can be skipped."""
    return array_kind(cls) in ("torch", "cupy", "gpuarray", "jax")


def _is_host_struct(value: Any) -> bool:
    """Whether this is an 8-byte array in pageable memory. As in PyCUDA, an untyped parameter takes it by value."""
    return isinstance(value, np.ndarray) and value.nbytes == POINTER_SIZE and device_pointer(value.ctypes.data) is None


def _prebuilt_view(rule: ParamRule, value: Any) -> bytes | None:
    """The bytes of a span or an mdspan that the caller has built, or None if the value is something else.

    A NumPy array in pageable memory counts if it has the right size and starts with a device address.
    """
    if not isinstance(value, np.ndarray):
        data = None if isinstance(value, np.number) else raw_bytes(value)
        return data if data and len(data) == rule.size else None
    if value.nbytes != rule.size or device_pointer(value.ctypes.data) is not None or not (data := raw_bytes(value)):
        return None
    address = int.from_bytes(data[:POINTER_SIZE], "little")
    # A null address proves nothing, so the dtype must then show that this is not meant as the view's data.
    looks_like_view = (value.dtype.names and not value.ndim) or (
        value.dtype == np.uintp and not rule.takes_element("uint64")
    )
    return data if (device_pointer(address) if address else looks_like_view) else None
