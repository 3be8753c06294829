"""DLPack capsules, read and written through ctypes."""

from __future__ import annotations

import ctypes
from typing import Any

__all__ = ["CUDA", "IS_COPIED", "READ_ONLY", "Tensor", "add_flags", "open_capsule"]

#: The device type of ordinary CUDA memory.
CUDA = 2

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


class _Versioned(ctypes.Structure):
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
    """Set flags in a capsule, if it is of the versioned kind, which has them."""
    if (name := _name(capsule)) == b"dltensor_versioned":
        _Versioned.from_address(_pointer(capsule, name)).flags |= flags
