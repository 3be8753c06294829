"""PyCUDA's helpers for choosing a context, and for caching and testing in one. `jitcache.tools` exports them."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from jitcache.core.config import settings
from jitcache.errors import Error
from jitcache.runtime.cuda.api import quick_context_id
from jitcache.runtime.cuda.attributes import default_ordinal
from jitcache.runtime.cuda.device import Context, Device, current_context
from jitcache.runtime.memory.allocation import empty_default_pools

P = ParamSpec("P")
T = TypeVar("T")

# The results of each function that `context_dependent_memoize` has wrapped.
_memos: weakref.WeakKeyDictionary[Callable[..., Any], dict[Any, Any]] = weakref.WeakKeyDictionary()


def make_default_context(ctx_maker: Callable[[Device], Context] | None = None) -> Context:
    """Make a context on the device that `CUDA_DEVICE` names, or else on the first device that allows one.

    Args:
        ctx_maker: Takes a device and returns the context. The default is `Device.make_context`, which also makes the
            context current.

    Returns:
        The context.

    Raises:
        UsageError: `CUDA_DEVICE` is not the number of a device.
        Error: No device allows a context.
    """
    make = ctx_maker or Device.make_context
    *others, last = range(Device.count()) if settings().cuda_device is None else [default_ordinal()]
    for ordinal in others:
        try:
            return make(Device(ordinal))
        except Error:  # This device may be in exclusive use. If all fail, the last one's error is raised.
            continue
    return make(Device(last))


def get_default_device(default: int = 0) -> Device:
    """Return the device that `CUDA_DEVICE` names, or else the one with the number `default`."""
    return Device(default if settings().cuda_device is None else default_ordinal())


def context_dependent_memoize(func: Callable[P, T]) -> Callable[P, T]:
    """Return a wrapper of `func` that caches its results by arguments and by the current context.

    The arguments must be hashable. The results are kept until `clear_context_caches` is called.
    """
    memo: dict[Any, T] = {}

    @functools.wraps(func)
    def memoized(*args: P.args, **kwargs: P.kwargs) -> T:
        key = (quick_context_id() or current_context().id, args, frozenset(kwargs.items()) if kwargs else None)
        try:
            return memo[key]
        except KeyError:
            pass
        return memo.setdefault(key, func(*args, **kwargs))

    _memos[memoized] = memo
    return memoized


def clear_context_caches() -> None:
    """Forget all that `context_dependent_memoize` has cached, and free the memory that array operations keep unused."""
    for memo in list(_memos.values()):
        memo.clear()
    empty_default_pools()


def init_cuda_context_fixture() -> Iterator[None]:
    """Yield once, inside a new context, and then clear the context caches. A pytest fixture can `yield from` this."""
    context = make_default_context()
    try:
        yield
    finally:
        context.pop()
        clear_context_caches()
        del context
        gc.collect()


def mark_cuda_test(inner_f: Callable[P, object]) -> Callable[P, None]:
    """Return a wrapper that runs the test `inner_f` in a context of its own, and then clears the context caches.

    If pytest is installed, the wrapper has the mark `cuda`.
    """

    @functools.wraps(inner_f)
    def in_own_context(*args: P.args, **kwargs: P.kwargs) -> None:
        with contextlib.contextmanager(init_cuda_context_fixture)():
            inner_f(*args, **kwargs)

    try:
        import pytest
    except ImportError:
        return in_own_context
    return pytest.mark.cuda(in_own_context)
