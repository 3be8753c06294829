"""`GPUArray`: device memory with a shape, strides and a dtype."""

from __future__ import annotations

from typing import Any, NoReturn

from jitcache.arrays.arithmetic import ArithmeticMethods
from jitcache.arrays.base import DeviceArray
from jitcache.arrays.transfers import ExportMethods
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES
from jitcache.errors import ArgumentError, UnsupportedError, UsageError
from jitcache.runtime.interop.layout import Flags as Flags  # Pickles name it here.
from jitcache.runtime.interop.strides import order_of
from jitcache.runtime.memory.host import Array


class GPUArray(ArithmeticMethods, ExportMethods):
    """An array on the device. `cupy.asarray(a)` and `torch.from_dlpack(a)` share its memory.

    Like a NumPy array, it has `shape`, `dtype`, `strides`, `ndim`, `size`, `itemsize`, `nbytes` and `flags`, and
    indexing it with ints, slices and None gives a view. It has `+ - * / **`, `abs` and comparisons, with a number or
    an array of the same shape.

    Args:
        shape: An int or a sequence of ints.
        dtype: The element type, which cannot hold Python objects.
        allocator: Takes a number of bytes, and returns device memory whose `int()` is its address. With `mem_alloc`
            itself, the memory comes from the default pool.
        base: An object to keep alive along with the array, such as the array that this one is a view of.
        gpudata: Existing memory or its address. By default, uninitialised memory comes from `allocator`.
        strides: The strides in bytes. They take precedence over `order`.
        order: "C" or "F".

    Raises:
        UsageError: The shape, the strides or the order is not valid, or `gpudata` is too small.
        MemoryError: The device has too little free memory.
    """

    def __bool__(self) -> bool:
        if self.size != 1:
            raise UsageError("only a GPUArray of one element has a truth value")
        return bool(self.get())

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise ArgumentError("a GPUArray is on the device. Use get() to copy it to a NumPy array")

    def __float__(self) -> NoReturn:
        raise ArgumentError("a GPUArray is on the device. Use item() for its one element, or ptr for its address")

    __int__ = __complex__ = __float__

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.get(),)

    def __repr__(self) -> str:
        return repr(self.get())

    def __str__(self) -> str:
        return str(self.get())

    def bind_to_texref(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raise `UnsupportedError` for any `args` and `keywords`, since CUDA 12 removed texture references."""
        raise UnsupportedError(NO_TEXTURE_REFERENCES)

    bind_to_texref_ext = bind_to_texref


DeviceArray._result_class = GPUArray


def _restore(host: Array) -> GPUArray:
    """Unpickle an array into the current context. Pickles refer to this function by its name."""
    array = GPUArray(host.shape, host.dtype, order=order_of(host))
    array.set(host)
    return array
