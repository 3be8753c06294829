"""The bookkeeping for contexts: which exist, their device variables, releasing their resources, and the exit.

The public `Context` is in `device`, beside `Device`, because each of those two classes returns the other.
"""

from __future__ import annotations

import atexit
import bisect
import contextlib
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from jitcache.errors import Error, LogicError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import quick_context_id
from jitcache.runtime.cuda.attributes import compute_capability, default_ordinal
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.status import STICKY, Status

_start_of = operator.attrgetter("start")

#: Each `Context` that jitcache has seen, by the driver's id. Unlike a handle, an id is never used twice.
known_contexts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: Held while a context is added to `known_contexts`, and while that is iterated over.
known_contexts_lock = threading.RLock()


class LoadedVariable(NamedTuple):
    """A `__device__` or `__constant__` variable. Its memory goes when `module` does."""

    name: str
    start: int
    end: int
    module: weakref.ref[object]
    #: The C++ type of its elements, if they are numbers.
    element: str | None

    def check_room(self, address: int, nbytes: int) -> None:
        """Raise `LogicError` if `nbytes` from `address` on would run past its end."""
        if address + nbytes > self.end:
            place = f" from byte {address - self.start:,} on" if address != self.start else ""
            raise LogicError(
                f"{nbytes:,} bytes{place} would overrun the variable {self.name!r}, which holds "
                f"{self.end - self.start:,}. Check that the data has the variable's element type and length"
            )


class Variables:
    """The device variables that `get_global` has found in one context. A copy to a bare address is checked by them."""

    def __init__(self) -> None:
        # Sorted by address. The list is replaced and never changed, so that reading it needs no lock.
        self._sorted: list[LoadedVariable] = []

    def add(self, name: str, start: int, size: int, module: object, element: str | None) -> None:
        """Remember a variable for as long as `module` lives. Only one thread at a time may add one."""
        if size and not self.at(start):
            living = [variable for variable in self._sorted if variable.module() is not None]
            bisect.insort(
                living, LoadedVariable(name, start, start + size, weakref.ref(module), element), key=_start_of
            )
            self._sorted = living

    def at(self, address: int) -> LoadedVariable | None:
        """The variable that holds this address."""
        known = self._sorted
        position = bisect.bisect(known, address, key=_start_of)
        found = known[position - 1] if position else None
        return found if found and address < found.end and found.module() is not None else None


class TrackedContext:
    """The base of `Context`: a context's identity, and the release of the resources that were created in it."""

    def __init__(self, handle: int, identity: int, ordinal: int, is_primary: bool) -> None:
        self.handle = handle
        self.id = identity
        self.is_primary = is_primary
        #: False once the context is known to have been destroyed.
        self.alive = True
        #: Whether jitcache has loaded a module into it.
        self.has_modules = False
        self.variables = Variables()
        self._ordinal = ordinal
        # Destroys a context that jitcache created. None for the primary context, and for another library's.
        self._destroy: weakref.finalize[..., Any] | None = None
        # The (driver function, handle) pairs that wait for this context to become current again.
        self._postponed: list[tuple[str, int]] = []

    def release_with(self, owner: object, function: str, handle: int) -> weakref.finalize[..., Any]:
        """Arrange to call the driver's `function` on `handle`, in this context, when `owner` is garbage collected.

        Returns the finalizer, which keeps neither the owner nor the context alive. Calling it releases the handle now.
        """
        finalizer = weakref.finalize(owner, release_in, self.id, function, handle)
        finalizer.atexit = False
        return finalizer

    def _take_ownership(self) -> None:
        """Destroy the driver's context when this object is garbage collected or detached."""
        self._destroy = weakref.finalize(self, _destroy_context, self.handle)
        self._destroy.atexit = False

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[bool]:
        """Make this context current inside a `with` block if that is safe, and yield whether it is current.

        Another library may have destroyed a context of its own, and then even pushing the handle can crash.
        """
        this_is_current = (Status.SUCCESS, self.id)
        if current_context_id() == this_is_current:
            yield True
        elif self.alive and (self.is_primary or self._destroy) and not api.attempt("cuCtxPushCurrent", self.handle)[0]:
            try:
                yield current_context_id() == this_is_current
            finally:
                api.attempt("cuCtxPopCurrent")
        else:
            yield False

    def _release_postponed(self) -> None:
        """Release the resources whose owners died while this context could not be made current. It is current now."""
        while self._postponed:
            try:
                function, handle = self._postponed.pop()
            except IndexError:  # Another thread took the last one.
                return
            _release_now(function, handle)


def current_context_id() -> tuple[int, int | None]:
    """Return the driver's status, and the id of the current context or None.

    It first asks whether there is a context, because `cuCtxGetId` fails without one and compute-sanitizer reports every
    failing call as an error.
    """
    if identity := quick_context_id():
        return Status.SUCCESS, identity
    status, handle = api.attempt("cuCtxGetCurrent")
    if status or not int(handle):
        return status, None
    status, identity = api.attempt("cuCtxGetId", 0)
    return status, None if status else identity


def is_alive(identity: int) -> bool:
    """Whether the context with this id still exists, as far as jitcache knows."""
    context = known_contexts.get(identity)
    return context is not None and context.alive


def _destroy_context(handle: int) -> None:
    if not api.is_usable():
        return
    with relaxed_capture():  # The garbage collector can run during a capture in another context.
        if not api.attempt("cuCtxPushCurrent", handle)[0]:  # Wait first, or a kernel's fault would go unnoticed.
            api.attempt("cuCtxSynchronize")
            api.attempt("cuCtxPopCurrent")
        api.attempt("cuCtxDestroy", handle)


def release_in(identity: int, function: str, handle: int) -> None:
    """Release a handle in the context `identity`, or postpone that if the context cannot be made current safely."""
    if not api.is_usable():
        return
    if quick_context_id() == identity:
        _release_now(function, handle)
    elif (context := known_contexts.get(identity)) and context.alive:
        with context._made_current() as is_current:
            if is_current:
                _release_now(function, handle)
            else:
                context._postponed.append((function, handle))


class relaxed_capture:
    """Let this thread make calls that would otherwise break a graph capture in progress on any thread."""

    __slots__ = ("_answer",)

    def __enter__(self) -> None:
        self._answer = api.functions["cuThreadExchangeStreamCaptureMode"](relaxed_mode())

    def __exit__(self, *problem: object) -> None:
        if not self._answer[0]:
            api.functions["cuThreadExchangeStreamCaptureMode"](self._answer[1])


@functools.cache
def relaxed_mode() -> Any:
    """The capture mode that forbids only the calls that really conflict with a capture."""
    return api.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def _release_now(function: str, handle: int) -> None:
    if function in ("cuEventDestroy", "cuStreamDestroy"):  # No capture minds these.
        api.functions[function](handle)
        return
    with relaxed_capture():  # The garbage collector can run during a capture.
        if status := api.functions[function](handle)[0]:
            api.note_failure(status)


def current_ordinal() -> int:
    """The ordinal of the current context's device, else of the default device. Creates no context."""
    if int(api.call("cuCtxGetCurrent")):
        status, device = api.attempt("cuCtxGetDevice")
        if not status:
            return int(device)
    return default_ordinal()


def current_arch() -> tuple[int, int]:
    """The compute capability of that device."""
    return compute_capability(current_ordinal())


def driver_version() -> int:
    """Return the newest CUDA version that the driver supports: 13000 for 13.0. With no GPU, raise `ToolchainError`."""
    return int(api.call("cuDriverGetVersion"))


def synchronize_if_used() -> None:
    """Wait for each context in which jitcache has loaded a module, which flushes its kernels' `printf` output.

    It never starts CUDA. It does nothing after a sticky error has been raised, and skips a context in which a blocking
    stream, or the current stream of torch or CuPy, is capturing a graph.
    """
    if not api.is_usable():
        return
    with known_contexts_lock:
        contexts = [context for context in known_contexts.values() if context.has_modules]
    for context in contexts:
        with context._made_current() as is_current:
            if is_current and not is_capturing_here(context._ordinal):
                api.call("cuCtxSynchronize")
    api.raise_unreported_fault()


def is_capturing_here(device: int) -> bool:
    """Whether a blocking stream, or the current stream of torch or CuPy, is capturing a graph."""
    answers = (api.attempt("cuStreamIsCapturing", stream) for stream in dict.fromkeys([*current_streams(device), 0]))
    # The default stream answers with STREAM_CAPTURE_IMPLICIT while a blocking stream captures.
    return any(status == Status.STREAM_CAPTURE_IMPLICIT or (not status and capturing) for status, capturing in answers)


def _exit_with_failure() -> None:
    """Make the process exit with status 1, after Python has run its other exit handlers and closed its files."""
    import ctypes

    libc = ctypes.CDLL(None)
    for function, argument in ((libc._exit, 1), (libc.fflush, 0)):  # They are called in reverse order.
        libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


@atexit.register
def _wait_at_exit() -> None:
    """Wait for running kernels, so that a program that ends right after a launch shows their output or their fault."""
    try:
        synchronize_if_used()
    except Error as problem:
        print(f"jitcache: at exit, {problem}", file=sys.stderr)
        if problem.code in STICKY:
            _exit_with_failure()
