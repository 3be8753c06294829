"""Sends launches to the Python path while `make_fx` or `torch.jit.trace` runs.

Those can trace real tensors, which the compiled path would launch on unseen. Assigning to a class's `__call__` takes it
off that path at no cost to other times, and `dynamo` puts it back at the first call after the last tracer has ended.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_mode

from jitcache.frameworks.pytorch.memory import storage_of
from jitcache.frameworks.pytorch.tracing import hint
from jitcache.modules.function import Function
from jitcache.modules.host_function import HostFunction
from jitcache.modules.template import Template

#: One item for each tracer that is running, in any thread.
running: list[None] = []
_lock = threading.RLock()
_PREPARED = ("prepared_call", "prepared_async_call")


def _start() -> None:
    with _lock:
        running.append(None)
        if len(running) == 1:
            for cls in (Function, HostFunction, Template):
                cls.__call__ = cls.__call__  # type: ignore[method-assign]
            for name in _PREPARED:
                setattr(Function, name, getattr(Function, f"_{name}"))


def _end() -> None:
    with _lock:
        running.pop()
        for name in () if running else _PREPARED:
            delattr(Function, name)


def forget_constants(tensors: Sequence[Any]) -> None:
    """Stop `make_fx` from folding a launch's one-element tensors to the values that they were created with."""
    mode, storages = get_proxy_mode(), {storage_of(each) for each in tensors if hint(each.numel()) == 1}
    for tensor, tracked in mode.tracer.tensor_tracker.items() if mode and storages else ():
        if tracked.constant is not None and storage_of(tensor) in storages:
            tracked.constant = None


def install() -> None:
    """Have torch's tracers say when they start and end."""
    mode: Any = ProxyTorchDispatchMode
    enter, leave, make_namer = mode.__enter__, mode.__exit__, torch.jit._trace._create_interpreter_name_lookup_fn

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        _start()
        return enter(self)

    @functools.wraps(leave)
    def __exit__(self: Any, *error: Any) -> Any:
        _end()
        return leave(self, *error)

    @functools.wraps(make_namer)
    def for_one_trace(*args: Any) -> Any:  # Every way into TorchScript's tracer makes one, and holds it to the end.
        _start()
        weakref.finalize(namer := make_namer(*args), _end)
        return namer

    mode.__enter__, mode.__exit__ = __enter__, __exit__
    torch.jit._trace._create_interpreter_name_lookup_fn = for_one_trace
