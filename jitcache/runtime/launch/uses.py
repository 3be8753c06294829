"""Tells where each array of a launch goes and whether the kernel may write it, and saves and restores those arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsInt

from jitcache import errors
from jitcache.errors import ArgumentError
from jitcache.runtime.cuda import api
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.classes import handle_reader
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.launch.arguments import Arguments, PlacedArray
from jitcache.runtime.launch.arrays import is_handler
from jitcache.runtime.launch.rules import ParamRule, has_pointer, rules_for
from jitcache.runtime.launch.tensor_map import MAPPED_ARRAY, TensorMap
from jitcache.runtime.launch.values import has_members
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.host import managed_empty
from jitcache.runtime.memory.regions import Region, copy_region

if TYPE_CHECKING:
    from jitcache.core.kernel import Kernel

#: Where an array goes in a launch: the position of its parameter, and the offset of its address in that.
Place = tuple[int, int]
#: A copy of up to this many bytes is made without asking how much memory is free.
_SMALL = 1 << 26


class ArrayUse(NamedTuple):
    """An array in a launch. It goes `offset` bytes into the parameter at `position`, under `rule`."""

    array: Any
    info: ArrayInfo
    rule: ParamRule
    position: int
    offset: int
    #: Whether the kernel's code may write the array, and whether its declaration allows that.
    may_write: bool
    is_writable: bool
    #: The parameter's name, followed by the path to a field, as in `job.rows[1]`.
    name: str

    @property
    def place(self) -> Place:
        return self.position, self.offset

    @property
    def is_tensor_map(self) -> bool:
        """Whether a tensor map of the array goes there, and not its address."""
        return self.rule.param is MAPPED_ARRAY


def _may_write_through(rule: ParamRule, if_unknown: bool) -> bool:
    """Whether the kernel may write through an address that is in a value, or through one that it finds there."""
    if rule.is_stored or rule.is_indirect:
        return True
    if rule.members is None and rule.conversion in ("struct", "unknown"):
        return if_unknown and rule.escapes and rule.may_hold_address
    return rule.may_write or any(_may_write_through(member.rule, if_unknown) for member in rule.members or ())


class RecordedArguments(Arguments):
    """`Arguments` that also lists each array in `uses`, and the raw addresses that the kernel may write through.

    If `only_abstract` is given, it is raised for any array that has memory. A framework's trace uses that.
    """

    def __init__(
        self,
        kernel: Kernel,
        values: Sequence[Any],
        device: int,
        check: bool,
        stream: Any = None,
        only_abstract: ArgumentMismatch | None = None,
    ) -> None:
        self.uses: list[ArrayUse] = []
        #: The positions of the arguments that hold an address with no array, through which the kernel may write.
        self.raw_outputs: list[int] = []
        #: Whether a raw address leads to memory that holds further addresses.
        self.has_raw_table = False
        #: Those of `raw_outputs` that the kernel's code is seen to store through.
        self.raw_stores: list[int] = []
        self.kernel, self._only_abstract = kernel, only_abstract
        super().__init__(kernel, values, device, check, stream)

    def _convert(self, rule: ParamRule, value: Any) -> bytes:
        had_raw_address, self.has_raw_address = self.has_raw_address, False
        data = super()._convert(rule, value)
        cls: type = type(value)
        if handle_reader(cls):
            may_write = (rule.is_stored or rule.escapes) and cls.__name__ != "TextureObject"
        else:
            is_whole = rule.conversion != "container" and not has_members(rule, value)
            may_write = is_whole and _may_write_through(rule, if_unknown=True)
        if self.has_raw_address and may_write:
            self.raw_outputs.append(len(self.data))
            if rule.is_stored or rule.is_indirect:
                self.raw_stores.append(len(self.data))
        if self.has_raw_address and (item := rule.param.pointee) and has_pointer([item]):
            self.has_raw_table = True
        self.has_raw_address |= had_raw_address
        return data

    def _tensor_map(self, rule: ParamRule, tensor_map: TensorMap) -> bytes:
        data = super()._tensor_map(rule, tensor_map)
        self.uses[-1] = self.uses[-1]._replace(is_writable=not tensor_map._readonly)
        return data

    def _add_array(self, rule: ParamRule, array: Any, info: ArrayInfo, any_strides: bool) -> int:
        if info.is_abstract:
            array.choose_strides(rule)
        elif self._only_abstract:
            raise self._only_abstract
        position = len(self.data)
        name = PlacedArray(array, info, rule, position, self._path).name_in(self.kernel)
        is_writable = rule.is_writable or rule.conversion == "unknown"
        self.uses.append(ArrayUse(array, info, rule, position, self._field_offset(), rule.may_write, is_writable, name))
        is_table = rule.is_indirect and rule.param is not MAPPED_ARRAY
        if is_table or ((item := rule.param.pointee) and _holds_output_addresses(item)):
            self.raw_outputs.append(position)
        if is_table:
            self.raw_stores.append(position)
        return super()._add_array(rule, array, info, any_strides)


def _holds_output_addresses(item: Any) -> bool:
    """Whether an array of such items holds pointers through which a kernel may write."""
    if item.kind == "pointer":
        return not item.type.startswith("const ")
    return _may_write_through(rules_for((item,))[0], if_unknown=False)


class Output(NamedTuple):
    """An array of a launch with its memory. Most often it is one that the kernel may write."""

    use: ArrayUse
    region: Region


def outputs_of(arguments: RecordedArguments) -> list[Output]:
    """The distinct arrays that a launch may write. Raises `ArgumentError` if it may write anywhere else."""
    uses = [use for use in arguments.uses if use.may_write]
    if unsized := [*arguments.raw_outputs, *(use.position for use in uses if use.info.nbytes is None)]:
        kernel, position = arguments.kernel, unsized[0]
        raise ArgumentError(
            f"{kernel.name}: argument {position + 1} ({kernel.params[position]}) is or holds a raw address, so what "
            "the kernel writes there has no known size and cannot be restored between runs. Pass an array, and a "
            "struct by its fields. If the kernel only reads there, declare the pointer const."
        )
    return distinct(uses)


def region_of(use: ArrayUse) -> Region:
    """The memory of an array's elements."""
    return region_at(int(use.array.get_device_alloc()) if is_handler(use.array) else use.info.pointer, use.info)


def region_at(address: int, info: ArrayInfo) -> Region:
    """The memory of an array's elements, if the first is at this address."""
    if info.shape is None:
        return Region(address, (info.nbytes or 0,), (1,), 1)
    return Region(address, tuple(info.shape), tuple(info.byte_strides()), info.itemsize)


def distinct(uses: Iterable[ArrayUse]) -> list[Output]:
    """The first use of each array that has elements."""
    found: dict[Region, Output] = {}
    for use in uses:
        if use.info.nbytes:
            found.setdefault(region := region_of(use), Output(use, region))
    return list(found.values())


def has_room_for(nbytes: int) -> bool:
    """Whether a copy of this size is small, or leaves the program half of the device's free memory."""
    return nbytes <= _SMALL or 2 * nbytes <= api.call("cuMemGetInfo")[0]


def managed_memory(nbytes: int) -> SupportsInt:
    """Allocate managed memory, which takes no room until it is used and can spill to the host."""
    memory: SupportsInt = managed_empty(nbytes, "uint8").base  # type: ignore[assignment]
    return memory


def scratch_memory(nbytes: int) -> SupportsInt:
    """Memory for a copy. It is managed memory if the device is full."""
    try:
        return mem_alloc(nbytes)
    except errors.MemoryError:
        return managed_memory(nbytes)


class Snapshot:
    """A copy of some outputs, as they are after the work that is now on `stream`."""

    def __init__(self, outputs: Sequence[Output], stream: int) -> None:
        self.outputs: list[Output] = []
        #: Each output's region, and that of its copy.
        self.pairs: list[tuple[Region, Region]] = []
        self._memory: list[SupportsInt] = []
        for output in outputs:
            self.add(output, stream)

    def add(self, output: Output, stream: int) -> None:
        """Copy one more output."""
        self._memory.append(memory := scratch_memory(output.region.packed_size))
        copy_region(copy := output.region.packed_at(int(memory)), output.region, stream)
        self.outputs.append(output)
        self.pairs.append((output.region, copy))

    def restore(self, stream: int, only: Sequence[Output] | None = None) -> None:
        """Enqueue the copies that put the outputs back, or `only` some of them."""
        for region, copy in self.pairs:
            if only is None or any(region == output.region for output in only):
                copy_region(region, copy, stream)

    def restore_and_wait(self, stream: int) -> None:
        """Put the outputs back and wait for that. It does nothing if a fault has ended the context."""
        if api.is_usable():
            self.restore(stream)
            api.call("cuStreamSynchronize", stream)
