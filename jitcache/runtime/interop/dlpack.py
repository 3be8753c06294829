"""DLPack capsules, read and written through ctypes."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

#: The device types of ordinary and of managed CUDA memory.
CUDA, CUDA_MANAGED = 2, 13

#: The type codes that come in several sizes.
INT, UINT, FLOAT, COMPLEX = 0, 1, 2, 5

#: DLPack's (type code, bits) for each element type, by NumPy's name.
TYPES = {
    **{f"int{bits}": (INT, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (UINT, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (FLOAT, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (COMPLEX, bits) for bits in (32, 64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}

#: The flags of a versioned capsule.
READ_ONLY, IS_COPIED = 1, 2


class Tensor(ctypes.Structure):
    """`DLTensor`, with its nested structs flattened."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


#: Unpacks all the fields of a `Tensor` at once, which is quicker than reading three of them.
FIELDS = struct.Struct("QiiiBBHQQQ")


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: Any) -> tuple[Tensor, int]:
    """The tensor inside a capsule, and its flags. The tensor is valid while the capsule is kept."""
    name = _name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_pointer(capsule, name)), 0
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise BufferError(f"it uses DLPack {managed.major}.{managed.minor}, and only version 1 is known")
    return managed.tensor, managed.flags


def add_flags(capsule: Any, flags: int) -> None:
    """Set flags in a versioned capsule. An unversioned capsule has no flags, and is left as it is."""
    if (name := _name(capsule)) == b"dltensor_versioned":
        _Versioned.from_address(_pointer(capsule, name)).flags |= flags
