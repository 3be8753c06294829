"""Turning what a host function's entry gives into a Python value or an error. `entries.hpp` describes the bytes."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from typing import Any

from jitcache.core.cxx.parameter import Param
from jitcache.core.cxx.types import CONTAINERS, SCALARS
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError, Error, HostError, LaunchError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.status import STICKY

#: The statuses of `support.cpp`. The last is added to a `cudaError_t` that the function returned.
THREW, CANNOT_CAPTURE, FREED_IN_CAPTURE, PAGEABLE_IN_CAPTURE, RETURNED = -1, -2, -3, -4, 1 << 16
_NUMBERS = ("signed", "unsigned", "bool", "float", "pointer")


def _unsupported(param: Param, allowed: tuple[str, ...]) -> Param | None:
    """The first type in a value that cannot cross between C++ and Python."""
    if param.kind not in CONTAINERS:
        return None if param.kind in allowed else param
    return next(filter(None, (_unsupported(item.param, allowed) for item in param.items)), None)


def check_callable(kernel: Kernel) -> None:
    """Raise `ArgumentError` if a host function has a type that Python cannot give or take."""
    for position, param in enumerate(kernel.params, 1):
        if found := _unsupported(param, (*_NUMBERS, "struct")):
            fix = "Return that value instead" if found.type.endswith("&") else "Call it from a function that makes one"
            raise ArgumentError(
                f"{kernel.label} cannot be called: argument {position} ({param}) needs the type {found.type}, "
                f"which Python cannot pass. {fix}."
            )
    if kernel.result and kernel.returns_value and (found := _unsupported(kernel.result, _NUMBERS)):
        raise ArgumentError(
            f"{kernel.label} cannot be called: its result has the type {found.type}, which Python cannot take. "
            "Return numbers, enums, pointers or strings, or vectors and tuples of those."
        )


def _read(param: Param, data: io.BytesIO) -> Any:
    if param.kind == "tuple":
        return tuple([_read(item.param, data) for item in param.items])
    if param.kind in CONTAINERS:
        count = int.from_bytes(data.read(8), "little")
        if param.kind == "text":
            return data.read(count + 1)[:-1].decode(errors="surrogateescape")
        items = [_read(param.items[0].param, data) for _ in range(count)]
        return items if param.kind == "sequence" else next(iter(items), None)
    own = data.read(param.size)
    if param.kind == "float":
        character = SCALARS[param.type].format_chars
        return struct.unpack(character or "f", own if character else bytes(2) + own)[0]  # bfloat16 has no format.
    number = int.from_bytes(own, "little", signed=param.kind == "signed")
    return bool(number) if param.kind == "bool" else number


def result_reader(kernel: Kernel) -> Callable[[bytes], Any]:
    """The function that gives the value of a call that succeeded, from its data."""
    result = kernel.result
    if not (result and kernel.returns_value):
        return lambda data: None
    if result.type in SCALARS and (characters := SCALARS[result.type].format_chars):
        unpack = struct.Struct(characters[0]).unpack
        return lambda data: unpack(data)[0]
    return lambda data: _read(result, io.BytesIO(data))


def error_of(kernel: Kernel, status: int, data: bytes, describe: Callable[[int, bool], bytes]) -> Error:
    """The error of a call that failed. `describe` gives the name or the text of one of the runtime's errors."""
    name = kernel.label
    if status == THREW:
        kind, _, what = data.decode(errors="replace").partition("\0")
        return HostError(f"{name} threw {kind or 'an exception'}{what and ': '}{what}", what, kind)
    if status == CANNOT_CAPTURE:
        return UsageError(
            f"{name} cannot be captured in a graph. Its library may do work on the default stream that jitcache cannot "
            "send to another. Give the function a cudaStream_t parameter, and put all of its work on that."
        )
    if status == FREED_IN_CAPTURE:
        return UsageError(
            f"{name} cannot be captured in a graph, since it calls cudaFree on memory that a replay would use. "
            "Pass that memory in, or use cudaMallocAsync and cudaFreeAsync."
        )
    if status == PAGEABLE_IN_CAPTURE:
        return UsageError(
            f"{name} cannot be captured in a graph, since it copies from or to ordinary host memory, which a replay "
            "would use again. Use pinned memory that outlives the graph, or pass the values to a kernel."
        )
    code = status % RETURNED
    if code in STICKY:  # The runtime and the driver number these alike.
        return api.error(api.note_failure(code), name)
    text = f"{describe(code, True).decode()} ({describe(code, False).decode()})"
    advice = "If it has handled that, it should call cudaGetLastError()."
    error = LaunchError(
        f"{name} returned {text}."
        if status > RETURNED
        else f"a launch or a call of CUDA in {name} failed: {text}. {advice}"
    )
    error.code = code
    return error
