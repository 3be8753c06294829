"""`TensorMap`: a descriptor for the tensor memory accelerator (TMA), with the driver's rules checked by name."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from jitcache.core.cxx.parameter import Param
from jitcache.errors import ArgumentError, UnsupportedError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.attributes import compute_capability, fixed_attribute
from jitcache.runtime.interop.array_info import ArrayInfo
from jitcache.runtime.interop.classes import TENSOR_MAP_BYTES, bytes_of_tensor_map
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.readers import ArrayWrapper, array_kind, context_for
from jitcache.runtime.launch.arrays import check_array, device_address, is_handler, read_array
from jitcache.runtime.launch.rules import ParamRule, rules_for
from jitcache.runtime.memory.regions import Region

#: The made-up parameter against which a tensor map's array is checked.
MAPPED_ARRAY = Param(None, "const void*", 8, "pointer", "void", True)

_MAX_RANK, _MAX_BOX, _MAX_ELEMENT_STRIDE, _MAX_EXTENT, _STRIDE_LIMIT = 5, 256, 8, 1 << 32, 1 << 40
# The major compute capabilities of Blackwell GPUs.
_BLACKWELL = (10, 11, 12)
#: The dtypes that the driver has a name for. Any other is copied as unsigned integers of its size.
_NAMED_TYPES = ("int32", "int64", "float16", "float32", "float64", "bfloat16")
# The options in the order in which the driver takes them, each with its values in the order of the driver's enum.
_CHOICES: dict[str, tuple[object, ...]] = {
    "interleave": (None, 16, 32),
    "swizzle": (None, 32, 64, 128),
    "l2_promotion": (None, 64, 128, 256),
    "oob_fill": ("zero", "nan"),
}


@functools.cache
def array_rule(is_stored: bool = False, is_indirect: bool = False, may_write: bool = False) -> ParamRule:
    """The rule for a tensor map's array. The arguments say what the kernel does with the map."""
    (rule,) = rules_for((MAPPED_ARRAY,))
    return replace(rule, param=MAPPED_ARRAY, is_stored=is_stored, is_indirect=is_indirect, may_write=may_write)


def _refuse(needs: str, found: str) -> NoReturn:
    raise ArgumentError(f"a TensorMap needs {needs}, but {found}")


def _per_axis(name: str, value: Any, rank: int, most: int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, value if hasattr(value, "__len__") else (value,)))
    except TypeError:
        sizes = ()
    if len(sizes) != rank:
        _refuse(f"{name} to have an int for each axis of the array, whose rank is {rank}", f"it is {value!r}")
    if not all(1 <= size <= most for size in sizes):
        _refuse(f"each size in {name} to be from 1 to {most}", f"it is {sizes}")
    return sizes


def _reachable(array: Any, device: int) -> tuple[ArrayInfo, int]:
    """An array's description and its address on the device."""
    try:
        info = None if is_handler(array) else read_array(array)
        if info is None or info.shape is None:
            raise ArgumentMismatch("a device array that has a shape", f"It got {type(array).__name__}")
        check_array(array_rule(), info, any_strides=True)
        return info, device_address(info, device, "Move the data to the device")
    except ArgumentMismatch as mismatch:
        raise ArgumentError(f"a TensorMap needs {mismatch.needs}. {mismatch.fix}.") from mismatch.__cause__


def _outer_strides(info: ArrayInfo, shape: Sequence[int], alignment: int) -> list[int]:
    """The strides in bytes of all axes but the last, which must be contiguous."""
    *outer, inner = info.byte_strides()
    if inner != info.itemsize and shape[-1] != 1:
        found = f"its stride is {inner} bytes. Transpose the array, and the box with it, or pass a contiguous copy"
        _refuse("the last axis to be contiguous", found)
    for axis, stride in enumerate(outer):
        if stride % alignment or not 0 < stride < _STRIDE_LIMIT:
            if shape[axis] != 1:
                needs = f"strides that are positive multiples of {alignment} bytes, below 2**40"
                _refuse(needs, f"axis {axis} has a stride of {stride} bytes. Pad the rows, or pass a contiguous copy")
            outer[axis] = alignment  # It is never used.
    return outer


class TensorMap(ArrayWrapper):
    """A TMA descriptor of an array, for a parameter that is declared `const __grid_constant__ CUtensorMap`.

    It keeps the array alive, and a launch is ordered with the array's stream. The kernel gives coordinates with the
    last axis first, as CUDA does.

    Args:
        array: A device array of rank 1 to 5 whose last axis is contiguous. It is kept as the attribute `array`.
        box: The elements that one copy moves along each axis, in the array's own order. It is kept as `box`.
        swizzle: The span in bytes of the swizzle in shared memory: 32, 64, 128 or None.
        interleave: The bytes of an interleaved layout: 16, 32 or None.
        element_strides: The step along each axis, from 1 to 8, in the array's own order.
        l2_promotion: The bytes by which the L2 cache is filled: 64, 128, 256 or None.
        oob_fill: What a load from outside the array gives: "zero", or for floats "nan".
        readonly: Declares that kernels only load through it, as `const` does for a pointer. A kernel that stores
            through it is refused.

    Raises:
        ArgumentError: The array or an option breaks one of the driver's rules, which the message names.
        UnsupportedError: The device's compute capability is below 9.0.
    """

    __slots__ = ("_address", "_data", "_options", "_readonly", "box")
    #: The address that was encoded. None while the array is being traced.
    _address: int | None
    box: Any

    def __init__(
        self,
        array: Any,
        box: int | Sequence[int],
        *,
        swizzle: int | None = None,
        interleave: int | None = None,
        element_strides: Sequence[int] | None = None,
        l2_promotion: int | None = None,
        oob_fill: str = "zero",
        readonly: bool = False,
    ) -> None:
        self.array, self.box, self._address, self._readonly = array, box, None, bool(readonly)
        self._options: dict[str, Any] = {
            "swizzle": swizzle,
            "interleave": interleave,
            "element_strides": element_strides,
            "l2_promotion": l2_promotion,
            "oob_fill": oob_fill,
            "readonly": readonly,
        }
        self._encode_unless_traced()

    def _encode_unless_traced(self) -> None:
        """Encode now, unless the array has no memory yet. A framework then makes a new map for each launch."""
        if array_kind(self.array.__class__) != "traced" and not getattr(self.array, "is_meta", False):
            self._encode()

    def _encode(self) -> None:
        """Check the array and the options against the driver's rules, and have it make the descriptor."""
        array, element_strides = self.array, self._options["element_strides"]
        options = {name: self._options[name] for name in _CHOICES}
        interleave, swizzle, _, oob_fill = options.values()
        for name, value in options.items():
            if value not in _CHOICES[name]:
                _refuse(f"{name} to be one of {_CHOICES[name]}", f"it is {value!r}")
        # An array with no memory can be checked on a machine with no GPU.
        is_only_checked = array_kind(array.__class__) == "abstract" and not api.has_gpu()
        device = None if is_only_checked else context_for([array]).device.ordinal
        if device is not None and compute_capability(device) < (9, 0):
            raise UnsupportedError("this device has no tensor maps; they need compute capability 9.0")
        info, address = _reachable(array, device or 0)
        shape, alignment = tuple(info.shape or ()), 32 if interleave == 32 else 16
        least_rank = 3 if interleave else 1
        if not least_rank <= len(shape) <= _MAX_RANK:
            _refuse(f"an array of rank {least_rank} to {_MAX_RANK}", f"its shape is {shape}")
        if not all(1 <= extent <= _MAX_EXTENT for extent in shape):
            _refuse("each extent to be from 1 to 2**32", f"the array's shape is {shape}")
        if address % alignment:
            _refuse(f"an address with an alignment of {alignment} bytes", f"this view starts at {address:#x}")
        strides = _outer_strides(info, shape, alignment)
        self.box = _per_axis("box", self.box, len(shape), _MAX_BOX)
        given_steps = [1] * len(shape) if element_strides is None else element_strides
        steps = _per_axis("element_strides", given_steps, len(shape), _MAX_ELEMENT_STRIDE)
        _check_box(self.box, steps, info.itemsize, swizzle, interleave, device)
        data_type = _data_type(info, oob_fill)
        if device is None:
            self._data, self._address = bytes(TENSOR_MAP_BYTES), info.pointer
            return
        data = _descriptor(data_type, address, shape, strides, self.box, steps, options)
        region = Region(address, shape, (*strides, info.itemsize), info.itemsize)
        self._data = _without_driver_bug(data, region.end - address, device)
        self._address = info.pointer

    def __bytes__(self) -> bytes:
        if self._address is None:
            self._encode()
        return self._data

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a TensorMap holds an address, so it cannot be pickled or copied. Make another one.")

    def __repr__(self) -> str:
        place = "" if self._address is None else f" at {self._address:#x}"
        return f"<TensorMap of {type(self.array).__name__}{place}, box {self.box}>"


def _check_box(
    box: Sequence[int],
    steps: Sequence[int],
    itemsize: int,
    swizzle: int | None,
    interleave: int | None,
    device: int | None,
) -> None:
    row = box[-1] * itemsize
    found = f"{box[-1]} elements of {itemsize} bytes make {row}"
    if not interleave and row % 16:
        _refuse("the last size of the box to be a multiple of 16 bytes", found)
    if not interleave and swizzle and row > swizzle:
        _refuse(f"the last size of the box to be at most the swizzle's {swizzle} bytes", found)
    if not interleave and steps[-1] != 1:
        _refuse("the last of the element_strides to be 1", f"it is {steps[-1]}, which the hardware would ignore")
    if interleave == 32 and swizzle != 32:
        _refuse("swizzle=32 with interleave=32", f"it is {swizzle}")
    total = itemsize * math.prod(-(-size // step) for size, step in zip(box, steps, strict=True))
    if device is not None and total > (most := fixed_attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")):
        _refuse(f"a box that fits in the {most} bytes of a block's shared memory", f"this one has {total}")


def _data_type(info: ArrayInfo, oob_fill: str) -> str:
    """The driver's name for the type of an array's elements."""
    if info.itemsize not in (1, 2, 4, 8):
        _refuse("elements of 1, 2, 4 or 8 bytes", f"these have {info.itemsize}")
    is_named = info.element in _NAMED_TYPES and info.struct_dtype is None
    name = str(info.element).upper() if is_named else f"UINT{8 * info.itemsize}"
    if oob_fill == "nan" and "FLOAT" not in name:
        _refuse('float16, bfloat16, float32 or float64 elements for oob_fill="nan"', f"these are {info.element}")
    return name


def _descriptor(
    data_type: str,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    options: dict[str, Any],
) -> bytes:
    """Have the driver make the descriptor. It takes the axes in the reverse order."""
    driver = api.bindings()
    enums = (
        driver.CUtensorMapInterleave,
        driver.CUtensorMapSwizzle,
        driver.CUtensorMapL2promotion,
        driver.CUtensorMapFloatOOBfill,
    )
    descriptor = api.call(
        "cuTensorMapEncodeTiled",
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{data_type}"),
        len(shape),
        address,
        [driver.cuuint64_t(extent) for extent in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in reversed(strides or [0])],  # The driver wants a list even for rank 1.
        [driver.cuuint32_t(size) for size in reversed(box)],
        [driver.cuuint32_t(step) for step in reversed(steps)],
        *(enum(_CHOICES[name].index(value)) for enum, (name, value) in zip(enums, options.items(), strict=True)),
    )
    return bytes_of_tensor_map(descriptor)


def _without_driver_bug(descriptor: bytes, span: int, device: int) -> bytes:
    """Correct the descriptor of an array whose `span`, from its first byte to its last, is under 128 KiB.

    On Blackwell, bit 85 lets the hardware touch the 128 KiB from the array's start, and the driver can set it for a
    smaller array that has gaps. NVIDIA's release notes say to clear it. They list the bug for drivers well after CUDA
    13.1, where CUTLASS and Triton stop, so this ignores the driver's version. Other GPUs may give the bit another use.
    """
    if span >= 128 << 10 or compute_capability(device)[0] not in _BLACKWELL:
        return descriptor
    return (int.from_bytes(descriptor, "little") & ~(1 << 85)).to_bytes(len(descriptor), "little")
