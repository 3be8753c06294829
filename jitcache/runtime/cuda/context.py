"""Contexts: which one is current, and how what was made in one is given back."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from jitcache.errors import ArgumentError, Error, LogicError, UnsupportedError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import Device, default_ordinal, fixed_attribute
from jitcache.runtime.interop.libraries import current_streams

__all__ = [
    "Context",
    "Resource",
    "create",
    "current",
    "current_arch",
    "driver_version",
    "is_alive",
    "is_capturing_here",
    "primary",
    "relaxed_capture",
    "synchronize_if_used",
]

# By the driver's id, which unlike a handle is never used twice.
_known: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()
# The contexts that we did not create, by handle. One that we created lives while something uses it.
_borrowed: dict[int, Context] = {}
_lock = threading.RLock()


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []


_pushed = _Pushed()


class Context:
    """A CUDA context. The static methods act on the calling thread's current one."""

    def __init__(self, handle: int, identity: int, device: Device, is_primary: bool) -> None:
        self.handle = handle
        self.id = identity
        self.device = device
        self.is_primary = is_primary
        self.alive = True
        self.has_modules = False
        self._destroy: weakref.finalize[..., Context] | None = None
        self._postponed: list[tuple[str, int]] = []

    @staticmethod
    def get_current() -> Context | None:
        status, identity = _current_id()
        if status not in (0, 201, 709):  # Invalid, or destroyed.
            raise api.error(status, "cuCtxGetId")
        if identity is None:
            return None
        context = _known.get(identity) or _adopt(identity)
        while context._postponed:
            with contextlib.suppress(IndexError):
                _release_now(*context._postponed.pop())
        return context

    def push(self) -> None:
        """Make this context current, on top of the one that was."""
        if not self.alive:
            raise LogicError("this context has been detached, and cannot be made current again")
        api.call("cuCtxPushCurrent", self.handle)
        _pushed.contexts.append(self)

    @staticmethod
    def pop() -> None:
        """Go back to the context that was current before."""
        if not int(api.call("cuCtxGetCurrent")):
            raise LogicError("there is no current context to pop")
        handle = int(api.call("cuCtxPopCurrent"))
        if _pushed.contexts and _pushed.contexts[-1].handle == handle:
            _pushed.contexts.pop()

    def detach(self) -> None:
        """Pop this context if it is current, and destroy it if `make_context` made it."""
        if self.alive and int(api.call("cuCtxGetCurrent")) == self.handle:
            self.pop()
        if self._destroy:
            self.alive = False
            self._destroy()

    @staticmethod
    def synchronize() -> None:
        from jitcache.runtime.cuda.lifetimes import release_finished

        context = current()
        api.call("cuCtxSynchronize")
        release_finished(context)

    @staticmethod
    def get_device() -> Device:
        return current().device

    @staticmethod
    def get_limit(limit: int) -> int:
        current()
        return int(api.call("cuCtxGetLimit", api.bindings().CUlimit(int(limit))))

    @staticmethod
    def set_limit(limit: int, value: int) -> None:
        current()
        api.call("cuCtxSetLimit", api.bindings().CUlimit(int(limit)), value)

    @staticmethod
    def get_cache_config() -> Any:
        from jitcache.runtime.cuda.enums import func_cache

        current()
        return func_cache(int(api.call("cuCtxGetCacheConfig")))

    @staticmethod
    def set_cache_config(cc: int) -> None:
        current()
        api.call("cuCtxSetCacheConfig", api.bindings().CUfunc_cache(int(cc)))

    @staticmethod
    def enable_peer_access(peer: Context, flags: int = 0) -> None:
        """Let the current context's kernels reach the memory of `peer`."""
        current()
        api.call("cuCtxEnablePeerAccess", _peer_handle(peer), int(flags))

    @staticmethod
    def disable_peer_access(peer: Context) -> None:
        current()
        api.call("cuCtxDisablePeerAccess", _peer_handle(peer))

    @staticmethod
    def attach(flags: int = 0) -> NoReturn:
        raise UnsupportedError("Context.attach is not provided. Use Context.get_current(), which needs no detach().")

    @staticmethod
    def set_shared_config(sc: object = None) -> NoReturn:
        raise UnsupportedError("Shared memory's bank size has been fixed since Maxwell. Remove this call.")

    get_shared_config = set_shared_config

    def get_api_version(self) -> int:
        return int(api.call("cuCtxGetApiVersion", self.handle))

    @contextlib.contextmanager
    def _visit(self) -> Iterator[bool]:
        """Make this context current for a moment, if that is safe, and say whether it is.

        Another library may have destroyed a context of its own, and then even pushing the handle can crash.
        """
        if _current_id() == (0, self.id):
            yield True
        elif self.alive and (self.is_primary or self._destroy) and not api.attempt("cuCtxPushCurrent", self.handle)[0]:
            try:
                yield _current_id() == (0, self.id)
            finally:
                api.attempt("cuCtxPopCurrent")
        else:
            yield False

    def release_with(self, owner: object, function: str, handle: int) -> weakref.finalize[..., Any]:
        """Call a driver function on `handle`, in this context, when `owner` goes. This keeps neither alive."""
        finalizer = weakref.finalize(owner, _release, self.id, function, handle)
        finalizer.atexit = False
        return finalizer

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a context belongs to its process and cannot be pickled")

    def __repr__(self) -> str:
        return f"<{'primary ' * self.is_primary}Context {self.handle:#x} on device {self.device.ordinal}>"


def _current_id() -> tuple[int, int | None]:
    """The driver's status, and the id of the current context if there is one.

    With no context, `cuCtxGetId` would fail, and compute-sanitizer counts each call that fails as an error.
    """
    status, handle = api.attempt("cuCtxGetCurrent")
    if status or not int(handle):
        return status, None
    status, identity = api.attempt("cuCtxGetId", 0)
    return status, None if status else identity


def _peer_handle(peer: object) -> int:
    if not isinstance(peer, Context):
        raise ArgumentError(f"peer must be a jitcache.driver.Context, but it is {peer!r}")
    if not peer.alive:
        raise LogicError("the peer context has been detached")
    return peer.handle


class Resource:
    """Something that the driver made in the current context, and that goes back with its last reference."""

    def _own(self, handle: int, release: str) -> None:
        self.context = current()
        self._release = self.context.release_with(self, release, handle)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(f"a {type(self).__name__} belongs to its process and cannot be pickled or copied")


def is_alive(identity: int) -> bool:
    """Whether the context with this id still exists, as far as we know."""
    context = _known.get(identity)
    return context is not None and context.alive


def _release(identity: int, function: str, handle: int) -> None:
    context = _known.get(identity)
    if api.healthy() and context and context.alive:
        with context._visit() as inside:
            if inside:
                _release_now(function, handle)
            else:
                context._postponed.append((function, handle))


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread make calls that would otherwise break a graph capture in progress on any thread."""
    relaxed = api.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, mode = api.attempt("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        if not status:
            api.attempt("cuThreadExchangeStreamCaptureMode", mode)


def _release_now(function: str, handle: int) -> None:
    with relaxed_capture():  # The garbage collector can strike during a capture.
        api.attempt(function, handle)


def _register(handle: int, identity: int, ordinal: int, is_primary: bool) -> Context:
    with _lock:
        context = _known.get(identity)
        if context is None:
            if handle in _borrowed:
                _borrowed[handle].alive = False
            context = _known[identity] = _borrowed[handle] = Context(handle, identity, Device(ordinal), is_primary)
        return context


def _adopt(identity: int) -> Context:
    """The record for a current context that another library made."""
    handle, ordinal = int(api.call("cuCtxGetCurrent")), int(api.call("cuCtxGetDevice"))
    _, active = api.call("cuDevicePrimaryCtxGetState", ordinal)
    return _register(handle, identity, ordinal, bool(active) and primary(ordinal).handle == handle)


def primary(ordinal: int) -> Context:
    """A device's primary context, which we then hold for the life of the process."""
    handle = int(api.call("cuDevicePrimaryCtxRetain", ordinal))
    return _register(handle, api.call("cuCtxGetId", handle), ordinal, True)


def create(device: Device, flags: int) -> Context:
    """A new context, made current."""
    no_params = (None,) if api.bindings().CUDA_VERSION >= 13000 else ()
    handle = int(api.call("cuCtxCreate", *no_params, int(flags), device.ordinal))
    context = _register(handle, api.call("cuCtxGetId", handle), device.ordinal, False)
    del _borrowed[handle]
    context._destroy = weakref.finalize(context, _destroy, handle)
    context._destroy.atexit = False
    _pushed.contexts.append(context)
    return context


def _destroy(handle: int) -> None:
    if not api.healthy():
        return
    if not api.attempt("cuCtxPushCurrent", handle)[0]:  # A kernel's failure would vanish with its context.
        api.attempt("cuCtxSynchronize")
        api.attempt("cuCtxPopCurrent")
    api.attempt("cuCtxDestroy", handle)


def current(ordinal: int | None = None) -> Context:
    """The current context. A thread that has none gets the primary one of the given or the default device."""
    context = Context.get_current()
    if context is None:
        context = primary(default_ordinal() if ordinal is None else ordinal)
        api.call("cuCtxSetCurrent", context.handle)
    return context


def current_arch() -> tuple[int, int]:
    """The compute capability of the current context's device, else of the default device. Creates no context."""
    status, device = api.attempt("cuCtxGetDevice") if int(api.call("cuCtxGetCurrent")) else (0, None)
    ordinal = default_ordinal() if status or device is None else int(device)
    return fixed_attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), fixed_attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


def driver_version() -> int:
    """The newest CUDA that the driver supports: 13000 for 13.0."""
    return int(api.call("cuDriverGetVersion"))


def synchronize_if_used() -> None:
    """Wait for the contexts in which we have loaded modules, which flushes their kernels' `printf`.

    Never starts CUDA. Does nothing after a fatal error has been raised, or while a blocking stream or the current
    stream of torch or CuPy is capturing a graph.
    """
    if not api.healthy():
        return
    with _lock:
        contexts = [context for context in _known.values() if context.has_modules]
    for context in contexts:
        with context._visit() as inside:
            if inside and not is_capturing_here(context.device.ordinal):
                api.call("cuCtxSynchronize")
    api.raise_unreported_fault()


def is_capturing_here(device: int) -> bool:
    """Whether a blocking stream, or the current stream of torch or CuPy, is capturing a graph."""
    answers = (api.attempt("cuStreamIsCapturing", stream) for stream in dict.fromkeys([*current_streams(device), 0]))
    # The default stream answers with the status 906 while a blocking stream captures.
    return any(status == 906 or (not status and capturing) for status, capturing in answers)


def _exit_with_failure() -> None:
    """Make the process's status 1, once Python has run its other exit handlers and closed its files."""
    import ctypes

    libc = ctypes.CDLL(None)
    for function, argument in ((libc._exit, 1), (libc.fflush, 0)):  # They are called in reverse order.
        libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


@atexit.register
def _finish() -> None:
    """A program that ends right after a launch still gets the kernel's output, or fails if the kernel did."""
    try:
        synchronize_if_used()
    except Error as problem:
        print(f"jitcache: at exit, {problem}", file=sys.stderr)
        if problem.code in api.FATAL:
            _exit_with_failure()
