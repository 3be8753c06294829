"""Other libraries' tensor maps, textures and surfaces, which a kernel takes as they are."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from jitcache.runtime.interop.classes import find_by_class

TENSOR_MAP_BYTES = 128


def bytes_of_tensor_map(tensor_map: Any) -> bytes:
    """The bytes of a `CUtensorMap` of cuda.bindings."""
    return ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES)


def _of_cuda_core(tensor_map: Any) -> bytes:
    """cuda.core shows a descriptor's bytes only in the list of pointers that it makes for a launch."""
    from cuda.core._kernel_arg_handler import ParamHolder

    holder = ParamHolder([tensor_map])
    return ctypes.string_at(ctypes.c_uint64.from_address(holder.ptr).value, TENSOR_MAP_BYTES)


def _of_cupy(texture: Any) -> bytes:
    return int(texture.ptr).to_bytes(8, "little")


# By a class's top-level package and name, so that the package need not be imported.
_READERS = {
    ("cuda", "CUtensorMap"): bytes_of_tensor_map,
    ("cuda", "CUtensorMap_st"): bytes_of_tensor_map,
    ("cuda", "TensorMapDescriptor"): _of_cuda_core,
    ("cupy", "TextureObject"): _of_cupy,
    ("cupy", "SurfaceObject"): _of_cupy,
}


@functools.lru_cache(maxsize=256)
def handle_reader(cls: type) -> Callable[[Any], bytes] | None:
    """The function that gives the bytes of a tensor map, texture or surface of this class. None for other classes."""
    return find_by_class(_READERS, cls)
