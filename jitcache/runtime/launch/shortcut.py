"""Launches on the default stream that the compiled path makes, after Python has read a few of their arrays.

These are `In`, `Out` and the arrays that come by a protocol, such as Numba's and JAX's. They get the Python path's
checks, and go on as addresses. Any other call, and any that fails a check, is left to the Python path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitcache.runtime.cuda.api import quick_context_id
from jitcache.runtime.cuda.capture import captures
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.lifetimes import keep_until_done, release_finished
from jitcache.runtime.cuda.stream_state import busy
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.launch.arrays import check_array, device_address, read_array
from jitcache.runtime.launch.rules import ParamRule
from jitcache.runtime.launch.values import encode
from jitcache.runtime.memory.transfer import In, InOut, Out

_NUMBERS = ("integer", "bool", "float", "bfloat16")


@functools.lru_cache(maxsize=256)
def _role(cls: type) -> str | None:
    """Whether this class is "copied", "read" here, or "kept" as it is. None if it may choose a stream."""
    if cls in (In, Out, InOut):
        return "copied"
    kind = array_kind(cls)
    if kind in ("gpuarray", "allocation"):
        return "kept"
    is_protocol = hasattr(cls, "__cuda_array_interface__") or hasattr(cls, "__dlpack__")
    return (
        "read" if kind == "jax" or (kind == "other" and is_protocol and not hasattr(cls, "get_device_alloc")) else None
    )


def launch_with_addresses(
    rules: Sequence[ParamRule], launch: Callable[..., bool], args: Sequence[Any], options: dict[str, Any]
) -> bool:
    """Make a call through `launch`, the compiled path, and say whether that was done. If not, nothing has changed."""
    if busy or captures or len(args) != len(rules) or options.get("stream") is not None or not quick_context_id():
        return False
    context, values, handlers, infos = current_context(), list(args), [], []
    try:
        for position, rule in enumerate(rules):
            if rule.conversion in _NUMBERS and not rule.may_hold_address:
                continue
            value = args[position]
            role = _role(value.__class__) if rule.conversion == "pointer" else None
            if role == "kept":
                continue
            if role is None or (info := read_array(value)) is None or info.stream or info.is_raw or not info.nbytes:
                return False
            check_array(rule, info, False)
            if role == "copied":
                handlers.append((position, value))
            elif info.stream_device in (None, context.device.ordinal):
                info.is_written = rule.may_write and not info.readonly
                values[position] = device_address(info, context.device.ordinal)
                infos.append(info)
            else:
                return False
        for rule, value in zip(rules, args, strict=True) if handlers else ():  # A bad call must copy nothing.
            if rule.conversion != "pointer" and type(value) is not rule.number_class:
                encode(rule, value)
    except ArgumentMismatch:
        return False
    for position, handler in handlers:
        values[position] = handler.get_device_alloc()
        handler.pre_call(None)
    if keep_alive := [info.keep_alive for info in infos if info.keep_alive is not None]:
        release_finished(context)
    if not (handlers or infos) or not launch(*values, **{**options, "stream": 0}):
        return False
    keep_until_done(context, 0, keep_alive)
    for info in infos:
        if info.needs_host_wait:
            info.wait_if_written(0)
    for _, handler in handlers:
        if isinstance(handler, Out):
            handler.post_call(None)
    return True
