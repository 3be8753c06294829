"""`Function`: a loaded kernel, as users see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitcache.building.artifact import result_of
from jitcache.core.kernel import Kernel
from jitcache.runtime.launch.function import KernelFunction
from jitcache.runtime.launch.keywords import own_keywords, positions_by_keyword

if TYPE_CHECKING:
    import inspect

    from jitcache.runtime.launch.python_path import Launch


class PerInstance:
    """An attribute that is computed for an instance and has a plain value on the class, for `help` and `inspect`."""

    def __init__(self, compute: Callable[[Function], object], on_class: object) -> None:
        self._compute, self._on_class = compute, on_class

    def __get__(self, instance: Function | None, owner: type | None = None) -> Any:
        return self._on_class if instance is None else self._compute(instance)


def _python_signature(function: Function) -> inspect.Signature:
    import keyword
    from inspect import Parameter, Signature

    kernel, own = function.kernel, own_keywords(function.kernel.result)
    positions, taken = positions_by_keyword([param.name for param in kernel.params], kernel.result), set(own)
    parameters: list[Parameter] = []
    is_named = has_default = True  # Python allows either only where every later parameter has it too.
    for index, param in reversed(list(enumerate(kernel.params))):
        name = param.name if param.name and param.name.isidentifier() else f"arg{index}"
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        default = kernel.defaults[index] if kernel.defaults else None
        is_named = is_named and positions.get(name) == index
        has_default = has_default and default is not None and default.data is not None
        kind = Parameter.POSITIONAL_OR_KEYWORD if is_named else Parameter.POSITIONAL_ONLY
        shown = default.text if default and has_default else Parameter.empty
        parameters.insert(0, Parameter(name, kind, default=shown, annotation=str(param._replace(name=None))))
    keywords = ((name, value) for name, value in own.items() if name != "texrefs")
    return Signature(
        [*parameters, *(Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in keywords)]
    )


def _docstring(function: Function) -> str:
    return (
        f"__global__ void {function.kernel.signature}\n\n"
        "Call it with those arguments, block= (threads in a block) and grid= (blocks), each an int or a tuple.\n"
        "Or give threads= (in all), from which both follow.\n"
        "shared= is dynamic shared memory in bytes. With time_kernel=True it waits, and returns the seconds taken."
    )


def _debug_launch() -> type[Launch]:
    from jitcache.modules.debug.launch import DebugLaunch

    return DebugLaunch


class Function(KernelFunction):
    """A kernel, as `Module.get_function` returns it. Calling it checks the arguments and launches it.

    It works from any thread and in any context, and can be pickled. The driver's attributes read as fields: `num_regs`,
    `shared_size_bytes`, `local_size_bytes`, `max_threads_per_block` and so on.

    Args:
        module: The module that holds the kernel. It is kept as the attribute `module`.
        kernel: One of the module's `artifact.kernels`. It is kept as the attribute `kernel`.
        check: Whether calls check their array arguments.

    A call takes the kernel's arguments by position or by their C++ names. One that has a default, or is of an empty
    struct, may be left out. A parameter that is named like one of a launch's own keywords goes by position only.

    Those keywords are:
        block: The threads in a block, as an int or a tuple. It is required unless `threads` is given.
        grid: The blocks, as an int or a tuple.
        threads: In place of `grid`, the least number of threads along each axis, as an int or a tuple.
        stream: A stream of any library, or a handle. The default is the current stream of the arrays' library.
        shared: The bytes of dynamic shared memory.
        cluster: The blocks in a cluster, as an int or a tuple.
        cooperative: Launch so that the whole grid can synchronise.
        pdl: Let the kernel start before the one ahead of it has ended (programmatic dependent launch).
        time_kernel: Wait for the kernel, and return the seconds that it took. A call otherwise returns None.

    A call raises:
        ArgumentError: An argument does not fit the kernel's signature. Nothing was launched.
        LaunchError: The sizes are beyond the device's limits, or the driver refused the launch.
        KernelError: An earlier kernel has faulted, or in debug mode, this one went wrong.
    """

    __doc__ = PerInstance(_docstring, __doc__)
    __signature__ = PerInstance(_python_signature, None)
    #: What the frameworks ask of anything that can be called. `HostFunction` explains them.
    _is_host = _may_return_value = _has_host_state = False
    _can_replay = True

    def __init__(self, module: Any, kernel: Kernel, check: bool = True) -> None:
        #: Of a large source, this holds only the one kernel.
        self._holder = module._holder_of(kernel)
        super().__init__(self._holder._module_loader, kernel, check)
        self.module = module

        if module._is_debugged:
            self._launch_class = _debug_launch
        #: What names this kernel in a framework's graph. Functions with equal identities are interchangeable.
        self._identity = (module._identity, kernel.symbol, self._check, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # An instance that was compiled alone may have another symbol in the whole binary.
        is_known = self._holder is self.module or self.module.artifact.kernels.matches(self.kernel.symbol)
        name = self.kernel.symbol if is_known else self.kernel.name
        return _unpickle, (self.module, name, self.check, self.arg_format)

    def __repr__(self) -> str:
        return f"<Function {self.kernel.signature}>"

    def _repr_html_(self) -> str:
        from jitcache.building import display

        return display.html(result_of(self._holder.artifact), self._holder.artifact.seconds, [self.kernel])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        from jitcache.building import display

        printer.text(display.text(result_of(self._holder.artifact), self._holder.artifact.seconds, [self.kernel]))


def _unpickle(module: Any, symbol: str, check: bool, arg_format: str | None) -> Any:
    """Pickles name this function, so it must keep its path."""
    function = module.get_function(symbol, check)
    return function if arg_format is None else function.prepare(arg_format)
