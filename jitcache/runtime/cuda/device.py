"""`Device` and `Context`, and the choice of the current context. The two classes return each other."""

from __future__ import annotations

import functools
import operator
import sys
import threading
from typing import Any, NoReturn

from jitcache.core.attributes import raises_attribute_errors
from jitcache.errors import ArgumentError, LogicError, UnsupportedError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import functions, quick_context_id
from jitcache.runtime.cuda.attributes import compute_capability, default_ordinal, device_count
from jitcache.runtime.cuda.capture import after_graphs, captures, refuse_in_graph
from jitcache.runtime.cuda.context import (
    TrackedContext,
    current_context_id,
    known_contexts,
    known_contexts_lock,
    release_in,
)
from jitcache.runtime.cuda.lifetimes import in_use, lingering, release_finished
from jitcache.runtime.cuda.status import Status

# Primary contexts and other libraries' contexts, by handle. This keeps their `Context` objects alive.
# A context that jitcache created is not here: it lives only while something refers to it.
_borrowed: dict[int, Context] = {}
# The primary contexts by id. They are never released, and a plain dict is quicker to read than `known_contexts`.
_primaries: dict[int | None, Context] = {}


class _PushedContexts(threading.local):
    """The contexts that this thread has pushed, which must stay alive until they are popped."""

    def __init__(self) -> None:
        self.contexts: list[Context] = []


_pushed = _PushedContexts()


@functools.cache
def _attribute(attr: int) -> tuple[Any, type[int]]:
    """The driver's member for a `device_attribute`, and the class of its values."""
    from jitcache.runtime.cuda.enums import compute_mode, device_attribute

    return api.bindings().CUdevice_attribute(int(attr)), compute_mode if attr == device_attribute.COMPUTE_MODE else int


class Device:
    """A GPU. Each `device_attribute` can also be read as a field in lower case, such as `device.warp_size`.

    Args:
        number: The device's ordinal, or its PCI bus id as text. The ordinal is kept as the attribute `ordinal`.

    Raises:
        LogicError: There is no such device.
        ToolchainError: There is no driver, or no GPU at all.
    """

    def __init__(self, number: int | str) -> None:
        if isinstance(number, str):
            number = int(api.call("cuDeviceGetByPCIBusId", number.encode()))
        self.ordinal = operator.index(number)
        if not 0 <= self.ordinal < self.count():
            raise LogicError(f"there is no device {number}: the numbers run from 0 to {self.count() - 1}")

    @staticmethod
    def count() -> int:
        """Return the number of GPUs that this process can see. Raises `ToolchainError` if there is none."""
        return device_count()

    def name(self) -> str:
        """Return the product's name, such as `NVIDIA H100`."""
        return self._text("cuDeviceGetName")

    def pci_bus_id(self) -> str:
        """Return the PCI address, as `domain:bus:device.function`."""
        return self._text("cuDeviceGetPCIBusId")

    def _text(self, query: str) -> str:
        return bytes(api.call(query, 256, self.ordinal)).partition(b"\0")[0].decode()

    def compute_capability(self) -> tuple[int, int]:
        """Return the compute capability, as (major, minor)."""
        return compute_capability(self.ordinal)

    def total_memory(self) -> int:
        """Return the size of the device's memory in bytes."""
        return int(api.call("cuDeviceTotalMem", self.ordinal))

    def get_attribute(self, attr: int) -> int:
        """Return the value of `attr`, a `device_attribute`. Raises `LogicError` if the driver does not know it."""
        attribute, kind = _attribute(attr)
        status, value = functions["cuDeviceGetAttribute"](attribute, self.ordinal)
        if status:
            raise api.error(status, "cuDeviceGetAttribute")
        return kind(value)

    def get_attributes(self) -> dict[Any, int]:
        """Return the value of every `device_attribute` that this driver knows."""
        from jitcache.runtime.cuda.enums import device_attribute

        found = {}
        for attribute in device_attribute:
            try:
                found[attribute] = self.get_attribute(attribute)
            except LogicError:  # cuda.bindings is newer than the driver, which does not know this attribute.
                continue
        return found

    def can_access_peer(self, dev: Device) -> bool:
        """Return whether this device's kernels can be given access to the memory of the device `dev`."""
        return bool(api.call("cuDeviceCanAccessPeer", self.ordinal, dev.ordinal))

    def make_context(self, flags: int = 0) -> Context:
        """Create a context on this device, make it current and return it. `flags` combines `ctx_flags`.

        It is destroyed by `detach`, or when nothing refers to it any more. Raises `Error` if the driver refuses.
        """
        return _create_context(self, flags)

    def retain_primary_context(self) -> Context:
        """Return the primary context, which torch, CuPy, JAX and the runtime API share. It is not made current."""
        return primary_context(self.ordinal)

    @raises_attribute_errors
    def __getattr__(self, name: str) -> int:
        from jitcache.runtime.cuda.enums import device_attribute

        if name.upper() not in device_attribute.__members__:
            raise AttributeError(f"'Device' object has no attribute {name!r}")
        return self.get_attribute(device_attribute[name.upper()])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.ordinal == self.ordinal

    def __hash__(self) -> int:
        return self.ordinal

    def __repr__(self) -> str:
        return f"Device({self.ordinal})"


class Context(TrackedContext):
    """A CUDA context. Get one from `Device.make_context`, `Device.retain_primary_context` or `get_current`.

    The static methods act on the calling thread's current context. If there is none, all but `get_current` and `pop`
    first make the default device's primary context current. Any method raises `Error` if the driver refuses it.

    Args:
        handle: The `CUcontext`.
        identity: The driver's unique id for it, kept as the attribute `id`.
        device: The device that it is on.
        is_primary: Whether it is that device's primary context.
    """

    def __init__(self, handle: int, identity: int, device: Device, is_primary: bool) -> None:
        super().__init__(handle, identity, device.ordinal, is_primary)
        self.device = device

    @staticmethod
    def get_current() -> Context | None:
        """Return this thread's current context, whichever library made it, or None if there is none."""
        if (primary := _primaries.get(quick_context_id())) and not primary._postponed:
            return primary
        status, identity = current_context_id()
        if identity is None:
            if status not in (Status.SUCCESS, Status.INVALID_CONTEXT, Status.CONTEXT_IS_DESTROYED):
                raise api.error(status, "cuCtxGetId")
            return None
        context: Context = known_contexts.get(identity) or _register_current(identity)
        if context._postponed:
            context._release_postponed()
        return context

    def push(self) -> None:
        """Make this context current, on top of the one that was. Raises `LogicError` if it has been destroyed."""
        if not self.alive:
            raise LogicError("this context has been detached, and cannot be made current again")
        if status := functions["cuCtxPushCurrent"](self.handle)[0]:
            raise api.error(status, "cuCtxPushCurrent")
        _pushed.contexts.append(self)

    @staticmethod
    def pop() -> None:
        """Go back to the context that was current before. Raises `LogicError` if no context is current."""
        if not (quick_context_id() or int(api.call("cuCtxGetCurrent"))):
            raise LogicError("there is no current context to pop")
        status, handle = functions["cuCtxPopCurrent"]()
        if status:
            raise api.error(status, "cuCtxPopCurrent")
        if (pushed := _pushed.contexts) and pushed[-1].handle == int(handle):
            pushed.pop()

    def detach(self) -> None:
        """Pop this context if it is current, and destroy it if `make_context` made it."""
        if self.alive and int(api.call("cuCtxGetCurrent")) == self.handle:
            self.pop()
        if self._destroy:
            self.alive = False
            self._destroy()

    @staticmethod
    def synchronize() -> None:
        """Wait for all work in the current context. Raises `LaunchError` if a kernel has faulted."""
        if captures:
            refuse_in_graph("a wait for the device")
        context = current_context()
        if status := functions["cuCtxSynchronize"]()[0]:
            raise api.error(status, "cuCtxSynchronize")
        if in_use or lingering:
            release_finished(context)

    @staticmethod
    def get_device() -> Device:
        """Return the current context's device."""
        return current_context().device

    @staticmethod
    def get_limit(limit: int) -> int:
        """Return the current context's value of `limit`, a member of `driver.limit`."""
        current_context()
        return int(api.call("cuCtxGetLimit", api.bindings().CUlimit(int(limit))))

    @staticmethod
    def set_limit(limit: int, value: int) -> None:
        """Set `limit`, a member of `driver.limit`, to `value` in the current context."""
        current_context()
        api.call("cuCtxSetLimit", api.bindings().CUlimit(int(limit)), value)

    @staticmethod
    def get_cache_config() -> Any:
        """Return the current context's preference between L1 cache and shared memory, as a `func_cache`."""
        from jitcache.runtime.cuda.enums import func_cache

        current_context()
        return func_cache(int(api.call("cuCtxGetCacheConfig")))

    @staticmethod
    def set_cache_config(cc: int) -> None:
        """Set the current context's preference between L1 cache and shared memory to `cc`, a `func_cache`."""
        current_context()
        api.call("cuCtxSetCacheConfig", api.bindings().CUfunc_cache(int(cc)))

    @staticmethod
    def enable_peer_access(peer: Context, flags: int = 0) -> None:
        """Let the current context's kernels reach the memory of the context `peer`. `flags` must be 0.

        Raises `ArgumentError` if `peer` is not a `Context`, and `LogicError` if it is detached or is refused.
        """
        current_context()
        api.call("cuCtxEnablePeerAccess", _peer_handle(peer), int(flags))

    @staticmethod
    def disable_peer_access(peer: Context) -> None:
        """Undo `enable_peer_access` for the context `peer`. Raises `LogicError` if access was not enabled."""
        current_context()
        api.call("cuCtxDisablePeerAccess", _peer_handle(peer))

    @staticmethod
    def attach(flags: int = 0) -> NoReturn:
        """Raise `UnsupportedError` for any `flags`. Use `get_current` instead."""
        raise UnsupportedError("Context.attach is not provided. Use Context.get_current(), which needs no detach().")

    @staticmethod
    def set_shared_config(sc: object = None) -> NoReturn:
        """Raise `UnsupportedError` for any `sc`, since the bank size of shared memory can no longer be chosen."""
        raise UnsupportedError("Shared memory's bank size has been fixed since Maxwell. Remove this call.")

    get_shared_config = set_shared_config

    def get_api_version(self) -> int:
        """Return the version of the driver API with which this context was created."""
        return int(api.call("cuCtxGetApiVersion", self.handle))

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a context belongs to its process and cannot be pickled")

    def __repr__(self) -> str:
        kind = "primary Context" if self.is_primary else "Context"
        return f"<{kind} {self.handle:#x} on device {self.device.ordinal}>"


def _peer_handle(peer: object) -> int:
    if not isinstance(peer, Context):
        raise ArgumentError(f"peer must be a jitcache.driver.Context, but it is {peer!r}")
    if not peer.alive:
        raise LogicError("the peer context has been detached")
    return peer.handle


class Resource:
    """The base of objects that own a driver handle, which is released when the object is garbage collected."""

    #: The arguments of `release_in`, or None if there is no handle to release.
    _owned: tuple[int, str, int] | None = None
    #: Whether a graph has ever used it.
    _is_captured = False
    #: Once Python exits, finalizers may find this module's names cleared. The handles go with the process anyway.
    _is_exiting = staticmethod(sys.is_finalizing)

    def _own(self, handle: int, release: str, context: Context | None = None) -> None:
        """Take ownership of `handle`, from the current `context`. The driver's function `release` frees it."""
        self.context = context = context or current_context()
        self._owned = context.id, release, handle

    def _release(self) -> None:
        """Release the handle now, unless that has been done."""
        owned, self._owned = self._owned, None
        if owned and not self._is_exiting():
            release_in(*owned)

    __del__ = _release

    def _release_unless_captured(self) -> None:
        """`_release`, but if a graph uses the handle, it stays until that graph is collected."""
        if self._is_captured and (owned := self._owned):
            self._owned = None
            after_graphs(self, functools.partial(release_in, *owned))
        self._release()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(f"a {type(self).__name__} belongs to its process and cannot be pickled or copied")


def _register(handle: int, identity: int, ordinal: int, is_primary: bool) -> Context:
    """Return the one `Context` for a driver's context, which is created the first time that its id is seen."""
    with known_contexts_lock:
        context: Context | None = known_contexts.get(identity)
        if context is None:
            if handle in _borrowed:  # The driver has reused the handle, so its earlier context was destroyed.
                _borrowed[handle].alive = False
            context = Context(handle, identity, Device(ordinal), is_primary)
            known_contexts[identity] = _borrowed[handle] = context
            if is_primary:
                _primaries[identity] = context
        return context


def _register_current(identity: int) -> Context:
    """Make the `Context` for the current context, which another library created."""
    handle, ordinal = int(api.call("cuCtxGetCurrent")), int(api.call("cuCtxGetDevice"))
    _, active = api.call("cuDevicePrimaryCtxGetState", ordinal)
    return _register(handle, identity, ordinal, bool(active) and primary_context(ordinal).handle == handle)


def primary_context(ordinal: int) -> Context:
    """Retain and return a device's primary context. It is never released, so it lives until the process ends."""
    handle = int(api.call("cuDevicePrimaryCtxRetain", ordinal))
    return _register(handle, api.call("cuCtxGetId", handle), ordinal, True)


def _create_context(device: Device, flags: int) -> Context:
    """Create a context and make it current."""
    no_params = (None,) if api.bindings().CUDA_VERSION >= 13000 else ()  # CUDA 13 added a `CUctxCreateParams`.
    handle = int(api.call("cuCtxCreate", *no_params, int(flags), device.ordinal))
    context = _register(handle, api.call("cuCtxGetId", handle), device.ordinal, False)
    del _borrowed[handle]
    context._take_ownership()
    _pushed.contexts.append(context)
    return context


def current_context(ordinal: int | None = None) -> Context:
    """The current context. A thread with none gets the primary context of `ordinal`, or of the default device."""
    context = _primaries.get(quick_context_id())
    if context is None or context._postponed:
        context = Context.get_current()
    if context is None:
        context = primary_context(default_ordinal() if ordinal is None else ordinal)
        api.call("cuCtxSetCurrent", context.handle)
    return context


def start_profiler() -> None:
    """Tell an attached profiler to start recording the current context. Raises `Error` if the driver refuses."""
    current_context()
    api.call("cuProfilerStart")


def stop_profiler() -> None:
    """Tell an attached profiler to stop recording the current context. Raises `Error` if the driver refuses."""
    current_context()
    api.call("cuProfilerStop")


def initialize_profiler(config_file: str, output_file: str, output_mode: int) -> None:
    """Do nothing, as in CUDA 11 and later. `config_file`, `output_file` and `output_mode` are ignored.

    Nsight takes its settings from its command line.
    """
