"""Launches on the default stream that the compiled path makes, with a little help from Python.

That is to read `In`, `Out` and the arrays that come by a protocol, such as Numba's and JAX's, or to time the kernel.
Those arrays get the Python path's checks, and go on as addresses and sizes. Any other call, and any that fails a check,
is left to the Python path.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitcache.runtime.cuda.api import quick_context_id
from jitcache.runtime.cuda.capture import captures
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.lifetimes import is_lingering, linger
from jitcache.runtime.cuda.stream import Event
from jitcache.runtime.cuda.stream_state import busy
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.launch.arrays import check_array, device_address, read_array
from jitcache.runtime.launch.rules import ParamRule
from jitcache.runtime.launch.values import encode
from jitcache.runtime.memory.allocation import ArrayBase
from jitcache.runtime.memory.transfer import In, InOut, Out

_NUMBERS = ("integer", "bool", "float", "bfloat16")
_MOST_REMEMBERED = 64

#: The positions of the `In` and `Out` arguments, and of the arrays that are read here.
_Roles = tuple[list[int], list[int]]


class CheckedArray(tuple[int, int, Any]):
    """The address, the bytes and the object of an array that has passed the Python path's checks."""

    __slots__ = ()


class Shortcut:
    """The shortcut for a kernel with these rules. Its methods take `launch`, which is a try at the compiled path."""

    def __init__(self, rules: Sequence[ParamRule]) -> None:
        self._rules = rules
        #: By the classes of a call's arguments. None if such a call is the Python path's.
        self._roles: dict[tuple[type, ...], _Roles | None] = {}
        #: The position and the dtype of each `In` or `Out` that has passed its check.
        self._approved: set[tuple[int, Any]] = set()

    def _roles_of(self, args: Sequence[Any]) -> _Roles | None:
        if busy or captures or not quick_context_id():
            return None
        if (classes := tuple(map(type, args))) not in self._roles:
            if len(self._roles) >= _MOST_REMEMBERED:
                self._roles = {}
            self._roles[classes] = self._find_roles(classes)
        return self._roles.get(classes)

    def _find_roles(self, classes: tuple[type, ...]) -> _Roles | None:
        if len(classes) != len(self._rules):
            return None
        copied, read = [], []
        for position, (rule, cls) in enumerate(zip(self._rules, classes, strict=True)):
            kind, has_protocol = array_kind(cls), hasattr(cls, "__cuda_array_interface__") or hasattr(cls, "__dlpack__")
            if rule.conversion != "pointer":
                if (
                    rule.conversion not in _NUMBERS
                    or rule.may_hold_address
                    or not issubclass(cls, (int, float, np.number))
                ):
                    return None
            elif cls in (In, Out, InOut):
                copied.append(position)
            elif kind == "jax" or (kind == "other" and has_protocol and not hasattr(cls, "get_device_alloc")):
                read.append(position)
            elif kind not in ("gpuarray", "allocation"):  # Only these never choose another stream.
                return None
        return copied, read

    def run(self, launch: Callable[..., bool], args: Sequence[Any], options: dict[str, Any]) -> bool:
        """Make a call that has no stream, and say whether that was done. If not, the user's memory is unchanged."""
        if not (roles := self._roles_of(args)) or not any(roles):
            return False
        (copied, read), context, values, infos = roles, current_context(), list(args), []
        device = context._ordinal
        try:
            for position in read:
                rule, info = self._rules[position], read_array(args[position])
                if (
                    not info
                    or info.stream
                    or info.is_raw
                    or not info.nbytes
                    or info.stream_device not in (None, device)
                ):
                    return False
                check_array(rule, info, False)
                info.is_written = rule.may_write and not info.readonly
                values[position] = CheckedArray((device_address(info, device), info.nbytes, args[position]))
                infos.append(info)
            if copied and not self._can_copy(copied, args):
                return False
        except ArgumentMismatch:
            return False
        for position in copied:
            values[position] = args[position].get_device_alloc()
            args[position].pre_call(None)
        if not launch(*values, **options | {"stream": 0}):
            return False
        for info in infos:
            if info.keep_alive is not None and not is_lingering(key := (context.id, None, info.pointer)):
                linger(context, key, info.keep_alive)
            if info.needs_host_wait:
                info.wait_if_written(0)
        for position in copied:
            if type(args[position]) is not In:
                args[position].post_call(None)
        return True

    def _can_copy(self, copied: list[int], args: Sequence[Any]) -> bool:
        """Check a call's host arrays, and the usual reasons for which the compiled path would waste their copies."""
        for position in copied:
            handler = args[position]
            array = handler.array
            if (
                type(array) is not np.ndarray
                or not (flags := array.flags).forc
                or not (flags.writeable or type(handler) is In)
            ):
                return False
            if not array.size:  # The compiled path takes no null address.
                return False
            if (key := (position, array.dtype)) not in self._approved:
                if not (info := read_array(handler)) or len(self._approved) >= _MOST_REMEMBERED:
                    return False
                check_array(self._rules[position], info, False)
                self._approved.add(key)
        for rule, value in zip(self._rules, args, strict=True):
            if rule.conversion != "pointer" and type(value) is not rule.number_class:
                encode(rule, value)
            elif isinstance(value, ArrayBase) and value.stream_state.stream is not None:
                return False
        return True

    def time(self, launch: Callable[[], bool], args: Sequence[Any]) -> Callable[[], float] | None:
        """Make a call that has no stream between two events, and return a function that waits and gives its seconds."""
        if not (roles := self._roles_of(args)) or any(roles):
            return None
        start, end = Event(), Event()
        start.record()
        if not launch():
            return None
        end.record()
        return lambda: end.synchronize().time_since(start) / 1000
