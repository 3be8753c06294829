"""`HostFunction`: a function of a library's host code, as users see it."""

from __future__ import annotations

from typing import Any, NoReturn

from jitcache.core.kernel import Kernel, Library
from jitcache.errors import LogicError
from jitcache.modules.function import Function, PerInstance
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.cuda.device import Context, primary_context
from jitcache.runtime.host_code.results import check_callable, result_reader
from jitcache.runtime.launch.binding import bind


def _docstring(function: Function) -> str:
    kernel = function.kernel
    return (
        f"{kernel.result} {kernel.signature}\n\nCall it with those arguments. stream= chooses the stream of its work."
    )


class HostFunction(Function):
    """A host function, as `HostModule.get_function` returns it. Calling it checks the arguments, and runs it.

    Args:
        module: The module that holds the function. It is kept as the attribute `module`.
        kernel: Its signature, which is one of the module's `artifact.kernels`. It is kept as the attribute `kernel`.
        check: Whether calls check their array arguments.

    A call takes the function's arguments by position or by their C++ names, but for a `cudaStream_t`, which is filled
    in. The keyword `stream` chooses that stream, and the default is the one that a launch would take. The call returns
    what the function does, or None for a `cudaError_t`. It does not wait for the device.

    A call raises:
        ArgumentError: An argument does not fit the function's signature. Nothing was called.
        HostError: The function threw an exception.
        LaunchError: It returned an error of CUDA's, or ignored one.
        KernelError: A kernel has faulted, or in debug mode, one of the function's went wrong.
    """

    __doc__ = PerInstance(_docstring, __doc__)
    _is_host = True

    def __init__(self, module: Any, kernel: Kernel, check: bool = True) -> None:
        check_callable(kernel)
        super().__init__(module, kernel, check)
        self._read_result = result_reader(kernel)
        library = module.artifact.kernels.library or Library()
        #: Whether a call gives a value, which no framework's graph can hold.
        self._may_return_value = kernel.returns_value
        #: Whether it uses host variables, so that calls must be neither dropped nor reordered.
        self._has_host_state = kernel.symbol in library.reached
        #: Whether a framework may capture a call in a CUDA graph without being asked to.
        self._can_replay = not (self._has_host_state or library.keeps_default_stream or library.may_wait)

    def _call(self, /, *args: Any, **options: Any) -> Any:
        from jitcache.runtime.interop.readers import device_of

        if not has_gpu():
            return self._call_without_gpu(*bind(self.kernel, args, options))
        current = Context.get_current()
        device = device_of((*args, *options.values())) if current else None
        if current is None or device in (None, current.device.ordinal):
            return super()._call(*args, **options)
        context = primary_context(device)
        context.push()
        try:
            return super()._call(*args, **options)
        finally:
            context.pop()

    def _call_without_gpu(self, args: Any, options: Any) -> Any:
        from jitcache.runtime.launch.arguments import Arguments
        from jitcache.runtime.launch.config import config_for

        config_for(self.kernel, args, options)
        data = Arguments(self.kernel, args, 0, self.check).data
        return self.module._module_loader.without_device(self.kernel).call(0, data)

    def _finish(self, status: int, data: bytes) -> Any:
        """The compiled path calls this for a call's value or error."""
        if status:
            return self._loaded_kernel().finish(status, data)  # type: ignore[attr-defined]
        return self._read_result(data)

    def _only_for_kernels(self, *args: Any, **options: Any) -> NoReturn:
        """Raise `LogicError` for any `args` and `options`, since only a kernel has this method."""
        raise LogicError(f"{self.kernel.name} is a host function. Call it directly, or get a kernel by get_function.")

    prepare = suggest_block_size = max_active_blocks = _only_for_kernels
    get_attribute = set_attribute = set_cache_config = _only_for_kernels

    def __repr__(self) -> str:
        return f"<HostFunction {self.kernel.result} {self.kernel.signature}>"
