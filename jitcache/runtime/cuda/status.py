"""The driver's statuses by name, and the error class that each one raises."""

from __future__ import annotations

from jitcache import errors


class Status:
    """The values of `CUresult` that jitcache tells apart, without the prefix `CUDA_ERROR_`. Success is 0.

    They are written out so that they can be used without importing cuda.bindings. They are plain ints, which is what
    `Error.code` holds.
    """

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    STUB_LIBRARY = 34
    INSUFFICIENT_DRIVER = 35  # cuda.h does not list this one. It is the runtime API's `cudaErrorInsufficientDriver`.
    CALL_REQUIRES_NEWER_DRIVER = 36
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    ECC_UNCORRECTABLE = 214
    INVALID_PTX = 218
    NVLINK_UNCORRECTABLE = 220
    JIT_COMPILER_NOT_FOUND = 221
    UNSUPPORTED_PTX_VERSION = 222
    JIT_COMPILATION_DISABLED = 223
    CONTAINED = 226
    INVALID_SOURCE = 300
    FILE_NOT_FOUND = 301
    OPERATING_SYSTEM = 304
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    LAUNCH_TIMEOUT = 702
    LAUNCH_INCOMPATIBLE_TEXTURING = 703
    CONTEXT_IS_DESTROYED = 709
    ASSERT = 710
    HARDWARE_STACK_ERROR = 714
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    INVALID_ADDRESS_SPACE = 717
    INVALID_PC = 718
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    TENSOR_MEMORY_LEAK = 721
    SYSTEM_NOT_READY = 802
    SYSTEM_DRIVER_MISMATCH = 803
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
    MPS_CLIENT_TERMINATED = 810
    STREAM_CAPTURE_IMPLICIT = 906
    EXTERNAL_DEVICE = 911
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999


#: The sticky errors: after one of these, every later driver call in the process fails.
STICKY = frozenset(
    {
        Status.ECC_UNCORRECTABLE,
        Status.NVLINK_UNCORRECTABLE,
        Status.CONTAINED,
        Status.ILLEGAL_ADDRESS,
        Status.LAUNCH_TIMEOUT,
        Status.ASSERT,
        Status.HARDWARE_STACK_ERROR,
        Status.ILLEGAL_INSTRUCTION,
        Status.MISALIGNED_ADDRESS,
        Status.INVALID_ADDRESS_SPACE,
        Status.INVALID_PC,
        Status.LAUNCH_FAILED,
        Status.TENSOR_MEMORY_LEAK,
        Status.MPS_CLIENT_TERMINATED,
        Status.EXTERNAL_DEVICE,
    }
)

_STATUSES_BY_ERROR: dict[type[errors.Error], tuple[int, ...]] = {
    errors.MemoryError: (Status.OUT_OF_MEMORY,),
    errors.ToolchainError: (
        Status.STUB_LIBRARY,
        Status.INSUFFICIENT_DRIVER,
        Status.CALL_REQUIRES_NEWER_DRIVER,
        Status.NO_DEVICE,
        Status.NO_BINARY_FOR_GPU,
        Status.JIT_COMPILER_NOT_FOUND,
        Status.UNSUPPORTED_PTX_VERSION,
        Status.JIT_COMPILATION_DISABLED,
        Status.SYSTEM_DRIVER_MISMATCH,
        Status.COMPAT_NOT_SUPPORTED_ON_DEVICE,
    ),
    errors.RuntimeError: (Status.DEVICE_UNAVAILABLE, Status.OPERATING_SYSTEM, Status.SYSTEM_NOT_READY, Status.UNKNOWN),
    errors.LaunchError: (
        Status.LAUNCH_OUT_OF_RESOURCES,
        Status.LAUNCH_INCOMPATIBLE_TEXTURING,
        Status.COOPERATIVE_LAUNCH_TOO_LARGE,
        Status.INVALID_CLUSTER_SIZE,
    ),
    errors.KernelError: tuple(STICKY),
}


def error_class(status: int) -> type[errors.Error]:
    """The class of the error to raise for a status. Any status that is not listed is the program's own mistake."""
    return next((kind for kind, statuses in _STATUSES_BY_ERROR.items() if status in statuses), errors.LogicError)
