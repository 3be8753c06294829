"""Calls to the CUDA driver. The driver is started on first use, and each failing status becomes an error."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from jitcache import errors
from jitcache.core import log
from jitcache.core.config import settings
from jitcache.core.fork import after_fork
from jitcache.runtime.cuda.status import STICKY, Status, error_class

try:
    from jitcache.runtime import _fast

    quick_context_id, quick_memory_at = _fast.quick_context_id, _fast.memory_at
except ImportError:
    _fast = None  # type: ignore[assignment]

    def quick_context_id() -> int | None:
        """With no extension, the current context must be found in the usual way."""
        return None

    def quick_memory_at(address: int, /) -> tuple[int, int] | None:
        """With no extension, cuda.bindings must be asked."""
        return None


#: `CU_EVENT_DISABLE_TIMING`, the flag for an event that only orders work.
EVENT_DISABLE_TIMING = 2
#: `CU_EVENT_RECORD_EXTERNAL` and `CU_EVENT_WAIT_EXTERNAL`: a graph records or awaits the event at each replay.
EVENT_IN_GRAPH = 1
#: `CU_STREAM_NON_BLOCKING`.
NON_BLOCKING = 1
#: `CU_STREAM_LEGACY`, the default stream's explicit handle. The array protocols use it in place of 0.
STREAM_LEGACY = 1
#: The oldest CUDA version that the driver may have.
OLDEST_DRIVER = 12000
_IPC_HANDLE_SIZE = 64

_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had started CUDA. "
    "Start workers with multiprocessing.get_context('spawn'), or fork before the first use of the GPU."
)
_NO_GPU_NEEDED = "Building needs no GPU: give build() an arch, such as arch='sm_90'."
_ADVICE = {
    Status.NOT_INITIALIZED: _FORKED,
    Status.STUB_LIBRARY: (
        "The libcuda.so.1 that was found is the toolkit's stub. Take its stubs folder off LD_LIBRARY_PATH."
    ),
    Status.NO_DEVICE: f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_NO_GPU_NEEDED}",
    Status.INVALID_HANDLE: (
        "A stream, an event or a module works only in the context that made it, and only until it is destroyed."
    ),
    Status.SYSTEM_DRIVER_MISMATCH: (
        "The driver's library and its kernel module differ in version. Reboot after a driver update."
    ),
}

# The functions that the C extension calls, in the order of the fields of `driver` in csrc/types.h.
_COMPILED_FUNCTIONS = (
    b"cuCtxGetId",
    b"cuLaunchKernel",
    b"cuStreamIsCapturing",
    b"cuPointerGetAttributes",
    b"cuLaunchKernelEx",
    b"cuCtxGetCurrent",
    b"cuTensorMapReplaceAddress",
    b"cuGetErrorName",
    b"cuStreamGetFlags",
    b"cuStreamGetId",
    b"cuEventRecord",
    b"cuMemcpyAsync",
)
# Values of `CUdriverProcAddress_flags`.
_PROC_ADDRESS_DEFAULT, _PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 0, 2


class _Functions(dict[str, Callable[..., tuple[Any, ...]]]):
    def __missing__(self, name: str) -> Callable[..., tuple[Any, ...]]:
        init()
        function: Callable[..., tuple[Any, ...]] = getattr(bindings(), name)
        return self.setdefault(name, function)


#: The driver's functions by name. Each returns its status and its outputs. Only the quickest operations call one
#: directly, and raise the `error` for its status themselves.
functions = _Functions()
_started = _forked = _fault_raised = _lacks_gpu = False
#: The sticky error that some call has returned, whether or not it was raised.
_sticky_status = Status.SUCCESS

RESTART = "CUDA cannot recover from that: the process must restart."

#: The names of the last distinct kernels, latest first, and then None. The compiled path updates this list too.
recent_kernels: list[str | None] = [None] * 5


@functools.cache  # A finalizer may need it when imports no longer work.
def bindings() -> Any:
    """Import and return `cuda.bindings.driver`. Importing it is slow, but does not start CUDA."""
    from cuda.bindings import driver

    return driver


def version_text(version: int) -> str:
    """Format one of the driver's version numbers: `13.0` for 13000."""
    return f"{version // 1000}.{version % 1000 // 10}"


def get_version() -> tuple[int, int, int]:
    """Return the CUDA version that cuda-bindings was built for, as (major, minor, patch). It needs no driver."""
    version = bindings().CUDA_VERSION
    return version // 1000, version % 1000 // 10, version % 10


def init(flags: int = 0) -> None:
    """Start the driver. This is optional, since every call that needs the driver starts it.

    Args:
        flags: Passed to `cuInit`, which accepts only 0.

    Raises:
        ToolchainError: There is no driver or no GPU, or the driver is too old.
        RuntimeError: This process was forked after its parent had started CUDA.
    """
    global _started
    if _forked:
        raise errors.RuntimeError(_FORKED)
    if _started:
        return
    driver = bindings()
    try:
        (status,) = driver.cuInit(flags)
    except (OSError, RuntimeError) as problem:
        raise errors.ToolchainError(
            "no NVIDIA driver was found: libcuda.so.1 did not load. Running a kernel needs a GPU and a driver for "
            f"CUDA {driver.CUDA_VERSION // 1000}, to match cuda-bindings {version_text(driver.CUDA_VERSION)}. "
            f"Install one, or start the container with --gpus all. {_NO_GPU_NEEDED}"
        ) from problem
    if status:
        raise error(status, "starting CUDA")
    if driver.cuDriverGetVersion()[1] < OLDEST_DRIVER:
        raise _too_old(f"jitcache needs CUDA {version_text(OLDEST_DRIVER)} or later")
    if advice := bindings_advice():
        log.warn(advice)
    if _fast:  # It takes the same variants of the functions as cuda.bindings, and so the same default stream.
        kind = _PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM if settings().has_per_thread_stream else _PROC_ADDRESS_DEFAULT
        found = (driver.cuGetProcAddress(name, OLDEST_DRIVER, kind)[1] for name in _COMPILED_FUNCTIONS)
        _fast.set_driver(tuple(int(address or 0) for address in found))
    _started = True


def has_gpu() -> bool:
    """Whether this machine has a driver and a GPU. It starts the driver, and raises what else goes wrong in that."""
    global _lacks_gpu
    if not (_started or _lacks_gpu) or _forked:
        try:
            init()
        except errors.ToolchainError as problem:
            if problem.code not in (Status.NO_DEVICE, Status.STUB_LIBRARY) and not problem.__cause__:
                raise
            _lacks_gpu = True
    return _started


def bindings_advice() -> str:
    """Say what to install if cuda-bindings has a later major version than the driver. Otherwise return ""."""
    driver = bindings()
    version = driver.cuDriverGetVersion()[1]
    if not OLDEST_DRIVER // 1000 <= version // 1000 < driver.CUDA_VERSION // 1000:
        return ""
    return (
        f"cuda-bindings {version_text(driver.CUDA_VERSION)} is newer than the driver, which supports CUDA "
        f"{version_text(version)}. Run pip install 'cuda-bindings=={version // 1000}.*', or install jitcache with its "
        f"cuda{version // 1000} extra, and compile with a CUDA {version // 1000} toolkit."
    )


def _too_old(need: str) -> errors.ToolchainError:
    driver = bindings()
    return errors.ToolchainError(
        f"{need}, but the driver supports CUDA {version_text(driver.cuDriverGetVersion()[1])} "
        f"(cuda-bindings is {version_text(driver.CUDA_VERSION)}). Update the NVIDIA driver. {bindings_advice()}".strip()
    )


def note_failure(status: int) -> int:
    """Remember a status that may not be raised, if it is sticky. Returns it as a plain int."""
    global _sticky_status
    status = int(status)
    _sticky_status = status if status in STICKY else _sticky_status
    return status


def attempt(name: str, *args: Any) -> tuple[int, Any]:
    """Call the driver function `name`. Return its status, and its output: None, a value, or a tuple of several."""
    function = functions[name]
    try:
        result = function(*args)
    except RuntimeError as problem:
        if "not found" not in str(problem):  # This is how cuda.bindings says that the driver lacks a function.
            raise
        raise _too_old(f"this needs {name}") from problem
    status = note_failure(result[0]) if result[0] else 0
    return status, result[1] if len(result) == 2 else result[1:] or None


def call(name: str, *args: Any) -> Any:
    """Call the driver function `name` and return its output, or raise the error for its status."""
    status, value = attempt(name, *args)
    if status:
        raise error(status, name)
    return value


def call_with_advice(doing: str, advice: str, name: str, *args: Any) -> Any:
    """Like `call`, but its error says that `doing` failed, and ends with `advice`."""
    status, value = attempt(name, *args)
    if status:
        raise error(status, doing, advice)
    return value


def status_text(status: int) -> str:
    """The driver's words for a status, and its name."""
    driver = bindings()
    try:
        code = driver.CUresult(status)
        return f"{(driver.cuGetErrorString(code)[1] or b'error').decode()} ({code.name})"
    except (RuntimeError, ValueError):
        return f"error {status}"


def error(status: int, doing: str, advice: str = "") -> errors.Error:
    """Make the error for a failing status. `doing` names the action, and `advice` replaces the default advice."""
    global _fault_raised
    status = int(status)
    if status in STICKY:
        _fault_raised, advice = True, _fault_advice()
    elif status in (Status.INSUFFICIENT_DRIVER, Status.CALL_REQUIRES_NEWER_DRIVER):
        advice = advice or bindings_advice()
    made = error_class(status)(f"{doing} failed: {status_text(status)}. {advice or _ADVICE.get(status, '')}".strip())
    made.code = status
    return made


def raise_unreported_fault() -> None:
    """Raise a kernel's fault that so far only reached callers that ignore statuses, such as finalizers."""
    if _sticky_status and is_usable():
        raise error(_sticky_status, "a kernel")


def is_usable() -> bool:
    """Whether the driver has been started and can still be used. Finalizers do nothing otherwise."""
    return _started and not _forked and not _fault_raised


@after_fork
def _disable_in_child() -> None:
    """CUDA does not survive a fork. With no function cached, each call goes through `init`, which says so."""
    global _forked
    _forked = _started
    functions.clear()
    if _fast:
        _fast.disable()


def is_no_device(error: errors.Error) -> bool:
    """Whether the driver raised this error because there is no GPU."""
    return error.code == Status.NO_DEVICE


def ipc_bytes(handle: Any) -> bytes:
    """The bytes of one of the driver's IPC handles."""
    import ctypes

    return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_SIZE)


def ipc_handle_from(data: Any, type_name: str) -> Any:
    """The driver's IPC handle of that type, from the bytes that `ipc_bytes` gave."""
    import ctypes

    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise errors.ArgumentError(f"an IPC handle must be bytes, but it is {type(data).__name__}")
    if len(data := bytes(data)) != _IPC_HANDLE_SIZE:
        raise errors.UsageError(f"an IPC handle has {_IPC_HANDLE_SIZE} bytes, but this has {len(data)}")
    handle = getattr(bindings(), type_name)()
    ctypes.memmove(handle.getPtr(), data, len(data))
    return handle


def count_of(value: Any, what: str) -> int:
    """Convert a size or a count to an int that the driver can take. `what` names it in errors."""
    try:
        count = value if type(value) is int else operator.index(value)
    except TypeError:
        raise errors.ArgumentError(f"{what} must be an integer, but it is {value!r}") from None
    if not 0 <= count < 1 << 63:
        raise errors.UsageError(f"{what} must be from 0 to 2**63 - 1, but it is {count}")
    return count


def note_launch(name: str) -> None:
    """Move a kernel's name, which must be interned, to the front of `recent_kernels`."""
    if recent_kernels[0] is not name:
        recent_kernels[:] = [name, *(other for other in recent_kernels if other is not name)][: len(recent_kernels)]


def _fault_advice() -> str:
    """Advice for a fault that was noticed some time after the launch. It names the kernels launched last."""
    names = ", ".join(filter(None, recent_kernels))
    suspects = f"The last kernels that jitcache launched, latest first, were: {names}. " if names else ""
    way = (
        "Debug mode is on, so suspect a launch that it does not wait for: another library's, a CUDA graph's, or one "
        "of a module that was made before JITCACHE_DEBUG was set."
        if settings().debug
        else "To find the launch at fault, run with JITCACHE_DEBUG=1."
    )
    return f"A kernel failed while it ran, possibly one launched earlier. {RESTART} {suspects}{way}"
