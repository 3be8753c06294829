"""The Python half of the handler in csrc/xla.h: registering it, loading its kernels, and packing its launches."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jitcache.errors import ArgumentError, Error, UnsupportedError
from jitcache.modules.function import Function
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import Context, primary_context
from jitcache.runtime.cuda.loading import is_for_another_gpu
from jitcache.runtime.launch.config import LaunchConfig
from jitcache.runtime.launch.dispatch import COMPILED

#: `MAX_PACKED_BYTES` of csrc/xla.h. No kernel has more, but a host function's vectors may.
_MOST_BYTES = 32768
# The keys of the kernels that the handler has, each with the function whose module it launches from.
_functions: dict[bytes, Function] = {}


class Patch(NamedTuple):
    """Where the address of one of XLA's buffers goes: `offset` bytes into the parameter at `position`."""

    position: int
    offset: int
    is_tensor_map: bool
    alignment: int
    #: The buffer's numbers among the operands and the results, counted from 1. It may be in both, or have 0 for one.
    operand: int
    result: int


@functools.cache
def target(may_capture: bool, /) -> str:
    """Register the handler with XLA, and return its name. The name has the version of what `pack` writes."""
    if jax.__version_info__ < (0, 10):
        raise UnsupportedError(f"jitcache.jax needs JAX 0.10 or later, but this is {jax.__version__}. Upgrade JAX.")
    if not COMPILED:
        raise UnsupportedError(
            "jitcache.jax needs jitcache's C extension, which was not built. "
            "Install a C compiler and Python's headers, and then install jitcache again."
        )
    from jitcache.runtime._fast import xla_handler

    name = "jitcache_launch_v2" if may_capture else "jitcache_uncaptured_v2"
    for platform in ("CUDA", "cpu"):  # On the CPU, the handler says what is wrong.
        jax.ffi.register_ffi_target(name, xla_handler(may_capture), platform=platform)
    return name


@functools.cache
def _contexts() -> list[Context]:
    """The contexts in which XLA runs. With no GPU among JAX's devices, a function can still be traced."""
    try:
        ordinals = [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:
        ordinals = [0]
    return [primary_context(ordinal) for ordinal in ordinals]


def _wait_for_launches() -> None:
    """Wait for all that JAX has been asked to compute. It has streams of its own, and may not have queued it yet."""
    jax.effects_barrier()
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # It has been donated meanwhile, or holds an error for its reader.
            array.block_until_ready()
    api.call("cuCtxSynchronize")


def load(function: Function, config: LaunchConfig) -> bytes:
    """Give the handler a kernel on each of JAX's GPUs that can run it, fit `config` to it, and return its key."""
    from jitcache.runtime._fast import add_xla_kernel
    from jitcache.runtime.launch.compiled_path import enable

    module, symbol, *_ = function._identity
    key = hashlib.blake2b(f"{module} {symbol}".encode(), digest_size=16).digest()
    function = _functions.setdefault(key, function)  # It stays, since XLA does not say when a program is gone.
    loader = function._loader
    (loader.owner or loader).assignments.wait_for_launches = _wait_for_launches
    refusals = []
    for context in _contexts():
        context.push()
        try:
            enable()
            loaded = function._loaded_kernel()
            config.fit(loaded)
            add_xla_kernel(
                key, context.id, loaded.handle, loaded.copies.address if loaded.copies else 0, loaded.is_host
            )
        except Error as problem:
            refusals.append(problem)
            if not is_for_another_gpu(problem) or len(refusals) == len(_contexts()):
                raise
        finally:
            context.pop()
    return key


def pack(key: bytes, config: LaunchConfig, data: Sequence[bytes], patches: Sequence[Patch]) -> bytes:
    """A launch as the handler reads it. `data` has the bytes of each parameter."""
    *offsets, size = itertools.accumulate(map(len, data), initial=0)
    if size > _MOST_BYTES:
        raise ArgumentError(f"a call under JAX may have {_MOST_BYTES:,} bytes of arguments. Pass large data as arrays.")
    numbers = [*config.grid, *config.block, *(config.cluster or (0, 0, 0)), config.shared, config.cooperative]
    numbers += [config.pdl, len(data), len(patches), size, *offsets]
    for position, offset, *rest in patches:
        numbers += [offsets[position] + offset, *rest]
    return key + struct.pack(f"={len(numbers)}I", *numbers) + b"".join(data)
