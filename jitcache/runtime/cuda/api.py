"""The one door to the CUDA driver: it starts the driver on first use and turns each status into an error."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from jitcache import errors
from jitcache.core import log

__all__ = [
    "attempt",
    "bindings",
    "bindings_advice",
    "call",
    "error",
    "healthy",
    "init",
    "raise_unreported_fault",
    "version_text",
]

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_FOUND = 500
NOT_READY = 600
#: The flag for an event that only orders work.
DISABLE_TIMING = 2

_OLDEST_DRIVER = 12000
# After one of these, every later call in the process fails.
FATAL = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
_KINDS: dict[int, type[errors.Error]] = {
    OUT_OF_MEMORY: errors.MemoryError,
    **dict.fromkeys((34, 35, 36, 100, 209, 221, 222, 223, 803, 804), errors.ToolchainError),
    **dict.fromkeys((46, 304, 802, 999), errors.RuntimeError),
    **dict.fromkeys((701, 703, 720, 912, *FATAL), errors.LaunchError),
}
_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had started CUDA. "
    "Start workers with multiprocessing.get_context('spawn'), or fork before the first use of the GPU."
)
_NO_GPU_NEEDED = "Building needs no GPU: give build() an arch, such as arch='sm_90'."
_ADVICE = {
    3: _FORKED,
    34: "The libcuda.so.1 that was found is the toolkit's stub. Take its stubs folder off LD_LIBRARY_PATH.",
    100: f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_NO_GPU_NEEDED}",
    400: "A stream, an event or a module works only in the context that made it, and only until it is destroyed.",
    803: "The driver's library and its kernel module differ in version. Reboot after a driver update.",
}
_RESTART = (
    "A kernel failed while it ran, possibly one launched earlier. CUDA cannot recover from that: the process must "
    "restart. To find the kernel, run with CUDA_LAUNCH_BLOCKING=1 or under compute-sanitizer."
)

_functions: dict[str, Callable[..., tuple[Any, ...]]] = {}
_started = _forked = _failed = False
_fault = 0


def bindings() -> Any:
    """The module `cuda.bindings.driver`, for its types. Importing it starts nothing."""
    from cuda.bindings import driver

    return driver


def version_text(version: int) -> str:
    """`13.0` for 13000."""
    return f"{version // 1000}.{version % 1000 // 10}"


def init(flags: int = 0) -> None:
    """Start the driver. Every call that needs it does so by itself."""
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
        raise error(int(status), "starting CUDA")
    if driver.cuDriverGetVersion()[1] < _OLDEST_DRIVER:
        raise _too_old(f"jitcache needs CUDA {version_text(_OLDEST_DRIVER)} or later")
    if advice := bindings_advice():
        log.warn(advice)
    _started = True


def bindings_advice() -> str:
    """What to install if cuda-bindings is of a later major version than the driver. Otherwise nothing."""
    driver = bindings()
    version = driver.cuDriverGetVersion()[1]
    if not _OLDEST_DRIVER // 1000 <= version // 1000 < driver.CUDA_VERSION // 1000:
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


def attempt(name: str, *args: Any) -> tuple[int, Any]:
    """Call the driver. Returns the status, and the call's output: None, a value, or a tuple of several."""
    global _fault
    function = _functions.get(name)
    if function is None:
        init()
        function = _functions[name] = getattr(bindings(), name)
    try:
        result = function(*args)
    except RuntimeError as problem:
        if "not found" not in str(problem):
            raise
        raise _too_old(f"this needs {name}") from problem
    status = int(result[0])
    if status in FATAL:
        _fault = status
    return status, result[1] if len(result) == 2 else result[1:] or None


def call(name: str, *args: Any) -> Any:
    """Call the driver, and return the call's output or raise its error."""
    status, value = attempt(name, *args)
    if status:
        raise error(status, name)
    return value


def error(status: int, doing: str, advice: str = "") -> errors.Error:
    """The error for a `CUresult`."""
    global _failed
    driver = bindings()
    try:
        code = driver.CUresult(status)
        text = (driver.cuGetErrorString(code)[1] or b"error").decode()
        text = f"{text} ({code.name})"
    except (RuntimeError, ValueError):
        text = f"error {status}"
    if status in FATAL:
        _failed, advice = True, _RESTART
    elif status in (35, 36):  # The driver is too old for the caller.
        advice = advice or bindings_advice()
    made = _KINDS.get(status, errors.LogicError)(f"{doing} failed: {text}. {advice or _ADVICE.get(status, '')}".strip())
    made.code = status
    return made


def raise_unreported_fault() -> None:
    """Raise for a kernel's failure that the driver has told only to callers that ignore its status, like finalisers."""
    if _fault and healthy():
        raise error(_fault, "a kernel")


def healthy() -> bool:
    """Whether the driver has been started and can still be used. Finalisers do nothing otherwise."""
    return _started and not _forked and not _failed


def _after_fork() -> None:
    global _forked
    _forked = _started
    _functions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_no_device(error: errors.Error) -> bool:
    """Whether the driver raised this error because there is no GPU."""
    return error.code == 100
