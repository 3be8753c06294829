"""PyCUDA's `tools`."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jitcache.core.config import settings
from jitcache.core.unsupported import left_out
from jitcache.errors import Error, UsageError
from jitcache.runtime.cuda.context import Context, current
from jitcache.runtime.cuda.device import Device, default_ordinal
from jitcache.runtime.interop.elements import VECTORS

__all__ = [
    "clear_context_caches",
    "context_dependent_memoize",
    "dtype_to_ctype",
    "get_or_register_dtype",
    "make_default_context",
    "mark_cuda_test",
    "register_dtype",
]

P = ParamSpec("P")
T = TypeVar("T")

_CTYPES = {
    np.dtype(name): ctype
    for name, ctype in {
        "bool": "bool",
        "int8": "signed char",
        "uint8": "unsigned char",
        "int16": "short",
        "uint16": "unsigned short",
        "int32": "int",
        "uint32": "unsigned",
        "int64": "long",
        "uint64": "unsigned long",
        "float16": "__half",
        "float32": "float",
        "float64": "double",
        "complex64": "pycuda::complex<float>",
        "complex128": "pycuda::complex<double>",
    }.items()
}
_DTYPES = {ctype: dtype for dtype, ctype in _CTYPES.items()}
for _name, (_scalar, _lanes) in VECTORS.items():
    _DTYPES[_name] = np.dtype([(field, _scalar) for field in "xyzw"[:_lanes]])
    _CTYPES.setdefault(_DTYPES[_name], _name)

_memos: weakref.WeakKeyDictionary[Callable[..., Any], dict[Any, Any]] = weakref.WeakKeyDictionary()


def make_default_context(ctx_maker: Callable[[Device], Context] | None = None) -> Context:
    """Make a context on the device that `CUDA_DEVICE` names, or else on the first that allows one."""
    make = ctx_maker or Device.make_context
    *others, last = range(Device.count()) if settings().cuda_device is None else [default_ordinal()]
    for ordinal in others:
        try:
            return make(Device(ordinal))
        except Error:
            continue
    return make(Device(last))


def context_dependent_memoize(func: Callable[P, T]) -> Callable[P, T]:
    """Remember a function's results, apart for each context, until `clear_context_caches`."""
    memo: dict[Any, T] = {}

    @functools.wraps(func)
    def remembering(*args: P.args, **kwargs: P.kwargs) -> T:
        key = (current().id, args, frozenset(kwargs.items()))
        if key not in memo:
            memo[key] = func(*args, **kwargs)
        return memo[key]

    _memos[remembering] = memo
    return remembering


def clear_context_caches() -> None:
    for memo in list(_memos.values()):
        memo.clear()


def dtype_to_ctype(dtype: Any, with_fp_tex_hack: bool = False) -> str:
    """The C++ type for a NumPy dtype."""
    if with_fp_tex_hack:
        raise UsageError("with_fp_tex_hack is for texture references, which CUDA 12 removed")
    if dtype is None or np.dtype(dtype) not in _CTYPES:
        raise UsageError(f"no C++ type is known for the dtype {dtype!r}")
    return _CTYPES[np.dtype(dtype)]


def get_or_register_dtype(c_names: str | Iterable[str], dtype: Any = None) -> np.dtype[Any]:
    """The dtype of these C++ names. Given a `dtype`, they become its names, and `dtype_to_ctype` knows it."""
    names = [c_names] if isinstance(c_names, str) else list(c_names)
    if dtype is None and (unknown := [name for name in names if name not in _DTYPES]):
        raise UsageError(f"no dtype is known for the C++ type {unknown[0]!r}")
    meant = {_DTYPES[name] for name in names if name in _DTYPES} | (set() if dtype is None else {np.dtype(dtype)})
    if not names or len(meant) != 1:
        raise UsageError(f"the names {names} must stand for one dtype, but they would stand for {len(meant)}")
    found: np.dtype[Any] = meant.pop()
    _DTYPES.update(dict.fromkeys(names, found))
    _CTYPES.setdefault(found, names[0])
    return found


def register_dtype(dtype: Any, c_names: str | Iterable[str], alias_ok: bool = False) -> None:
    """Name a dtype's C++ type. One that has a name already needs `alias_ok`."""
    if not alias_ok and np.dtype(dtype) in _CTYPES:
        raise UsageError(f"{np.dtype(dtype)} is registered already, as {_CTYPES[np.dtype(dtype)]!r}")
    get_or_register_dtype(c_names, np.dtype(dtype))


def mark_cuda_test(inner_f: Callable[P, object]) -> Callable[P, None]:
    """Run a test in a context of its own, and give it pytest's mark `cuda` where pytest is installed."""

    @functools.wraps(inner_f)
    def in_own_context(*args: P.args, **kwargs: P.kwargs) -> None:
        context = make_default_context()
        try:
            inner_f(*args, **kwargs)
        finally:
            context.pop()
            clear_context_caches()
            gc.collect()

    try:
        import pytest
    except ImportError:
        return in_own_context
    return pytest.mark.cuda(in_own_context)


__getattr__ = left_out(
    __name__,
    {
        "DeviceData OccupancyRecord": "Use Function.suggest_block_size() or Function.max_active_blocks().",
        "DebugMemoryPool DeviceMemoryPool PageLockedMemoryPool": (
            "For pooled memory, pass allocator=cupy.cuda.alloc to gpuarray's functions, or use CuPy's arrays."
        ),
    },
)
