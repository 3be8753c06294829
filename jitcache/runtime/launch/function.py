"""A kernel that can be called."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from jitcache.core.attributes import raises_attribute_errors
from jitcache.core.kernel import Kernel
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES
from jitcache.errors import ArgumentError, LogicError, UnsupportedError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.attributes import fixed_attribute
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.kernel import LoadedKernel, dims
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.launch.binding import bind, launch_keywords, placed, sources_of
from jitcache.runtime.launch.dispatch import Launcher

if TYPE_CHECKING:
    from typing_extensions import Self

    from jitcache.runtime.launch.python_path import Launch
    from jitcache.runtime.launch.timing import Timing
    from jitcache.runtime.launch.uses import RecordedArguments


class Occupancy(NamedTuple):
    """The sizes that `Function.suggest_block_size` returns.

    Attributes:
        block: The threads in a block that keep the most threads resident on a multiprocessor.
        min_grid: The fewest such blocks that fill the device.
    """

    block: int
    min_grid: int


@functools.cache
def _plain_launch() -> type[Launch]:
    """Import the Python path on the first launch. It needs NumPy, which a program that only builds can do without."""
    from jitcache.runtime.launch.python_path import Launch

    return Launch


def _driver_attribute(name: str, meaning: str) -> Any:
    """Make the property that reads one `function_attribute` in the current context."""

    @raises_attribute_errors
    def read(function: KernelFunction) -> int:
        return function._loaded_kernel().attribute(name)

    return property(
        read, doc=f"{meaning} (`function_attribute.{name}`). Raises `Error` if the kernel cannot be loaded."
    )


class KernelFunction(Launcher):
    """A kernel of a loaded binary, with the methods that launch it. The public `Function` adds display and pickling."""

    #: Gives the class of this function's launches. Debug mode has one of its own.
    _launch_class: Callable[[], type[Launch]] = staticmethod(_plain_launch)

    binary_version = _driver_attribute("BINARY_VERSION", "The arch of the machine code, such as 90")
    cache_mode_ca = _driver_attribute("CACHE_MODE_CA", "Whether it was built with `-Xptxas --dlcm=ca`")
    const_size_bytes = _driver_attribute("CONST_SIZE_BYTES", "The bytes of constant memory that it needs")
    local_size_bytes = _driver_attribute("LOCAL_SIZE_BYTES", "The bytes of local memory in each thread")
    max_dynamic_shared_size_bytes = _driver_attribute(
        "MAX_DYNAMIC_SHARED_SIZE_BYTES", "The present limit on dynamic shared memory"
    )
    max_threads_per_block = _driver_attribute("MAX_THREADS_PER_BLOCK", "The most threads in a block")
    num_regs = _driver_attribute("NUM_REGS", "The registers in each thread")
    preferred_shared_memory_carveout = _driver_attribute(
        "PREFERRED_SHARED_MEMORY_CARVEOUT", "The preferred percentage of the cache for shared memory"
    )
    ptx_version = _driver_attribute("PTX_VERSION", "The virtual arch that it was compiled for, such as 90")
    shared_size_bytes = _driver_attribute("SHARED_SIZE_BYTES", "The bytes of static shared memory in a block")

    def __init__(self, loader: ModuleLoader, kernel: Kernel, check: bool = True) -> None:
        self._loader = loader
        self.kernel = kernel
        self._check = bool(check)
        self.arg_format: str | None = None
        self._reuse_plan(loader, kernel, self._check)

    @property
    def check(self) -> bool:
        """Whether array arguments are checked."""
        return self._check

    def _recorded_arguments(
        self, args: Sequence[Any], device: int = 0, only_abstract: ArgumentMismatch | None = None
    ) -> RecordedArguments:
        """Check a call's arguments without launching, and list its arrays. See `RecordedArguments`."""
        from jitcache.runtime.launch.uses import RecordedArguments

        return RecordedArguments(self.kernel, args, device, self._check, only_abstract=only_abstract)

    def _new_launch(
        self, args: Sequence[Any], options: Mapping[str, Any], prepared: bool = False, is_call: bool = False
    ) -> Launch:
        """Check a call, and set up the compiled path to take later ones. `is_call` is as for `refuse_overrun`."""
        kernel = self._prepared if prepared and self._prepared else self.kernel
        launch = self._launch_class()(self._loader, kernel, self._check, *bind(kernel, args, options))
        launch.refuse_overrun(is_call)
        if launch.allows_compiled_path:
            self._install_plan(self._loader, launch.context, launch.loaded_kernel, kernel, self._check, prepared)
        return launch

    def _call(self, /, *args: Any, **options: Any) -> Any:
        """Launch through the Python path. The compiled path calls this for every call that it cannot take."""
        if len(args) != len(self.kernel.params):
            sources = sources_of(self.kernel, args, options)
            self._add_shape(len(args), tuple(options), sources)
            args, options = placed(sources, args, options), launch_keywords(options, self.kernel.result)
        time_kernel = not self.kernel.result and options.pop("time_kernel", False)
        if (shortcut := self._shortcut) and options.get("stream") is None:
            if not time_kernel and shortcut.run(self._try_call, args, options):
                return None
            if time_kernel and (
                seconds := shortcut.time(functools.partial(self._try_call, *args, **options | {"stream": 0}), args)
            ):
                return seconds()
        launch = self._new_launch(args, options, is_call=True)
        if time_kernel:
            return launch.run_timed()()
        launch.run()
        return launch.result

    def benchmark(
        self,
        /,
        *args: Any,
        warmup: int = 3,
        repeat: int | None = None,
        graph: bool = False,
        flush_cache: bool = False,
        restore: bool = False,
        **options: Any,
    ) -> Timing:
        """Run the kernel many times on the same data, and time each run with events.

        `In` and `InOut` arrays are copied to the device once, outside the timing, and nothing is copied back.

        Args:
            *args: The kernel's arguments.
            warmup: The number of untimed runs that come first.
            repeat: The number of timed runs. By default, as many as fit in a tenth of a second, from 5 to 1,000.
            graph: Time inside a CUDA graph, which leaves out most of the cost of launching.
            flush_cache: Flush the L2 cache before each run, outside the timed part.
            restore: Put back what the kernel may write before each run, outside the timed part, and at the end.
            **options: The keywords of a call, such as `block` and `grid`, but not `time_kernel`.

        Returns:
            The median, the spread and the minimum in seconds, and the number of runs.

        Raises:
            UsageError: `repeat` is less than 1, or the stream is capturing a graph.
            ArgumentError: `time_kernel` was given, or `restore` with a raw address that the kernel may write through.
            Error: Whatever the same call would raise.
        """
        from jitcache.runtime.launch.timing import measure

        if options.pop("time_kernel", False):
            raise ArgumentError("benchmark() does its own timing, so leave out time_kernel=")
        values, keywords = bind(self.kernel, args, options)
        launch = self._new_launch(values, keywords, is_call=not graph)
        arguments = self._recorded_arguments(values, launch.loaded_kernel.device) if restore else None
        return measure(launch, warmup, repeat, graph, flush_cache, arguments)

    def prepare(self, arg_types: Iterable[Any], texrefs: Sequence[Any] | None = None) -> Self:
        """Set the argument types for `prepared_call`, `prepared_async_call` and `prepared_timed_call`.

        Args:
            arg_types: A format of the `struct` module, or a list of NumPy types in which None means a pointer. The
                format is kept as the attribute `arg_format`.
            texrefs: Must be empty, since CUDA 12 removed texture references.

        Returns:
            This function.

        Raises:
            ArgumentError: The types contradict the kernel's signature.
            UnsupportedError: `texrefs` is not empty.
        """
        from jitcache.runtime.launch.prepared import apply_format, format_of

        if texrefs:
            raise UnsupportedError(NO_TEXTURE_REFERENCES)
        text = format_of(arg_types)
        self._set_prepared(apply_format(self.kernel, text))
        self.arg_format = text
        return self

    def _prepared_launch(
        self, grid: Any, block: Any, stream: Any, args: Sequence[Any], /, shared_size: int = 0, **unknown: Any
    ) -> Launch:
        kernel = self._prepared
        if kernel is None:
            raise LogicError(f"{self.kernel.name} has not been prepared. Call prepare() first, or call it directly.")
        if unknown:
            raise ArgumentError(
                f"{kernel.name} got the unknown keyword {next(iter(unknown))!r}. A prepared call takes only "
                "shared_size=; the stream is the third argument of prepared_async_call."
            )
        options = {"grid": grid, "block": block, "stream": stream, "shared": shared_size}
        return self._new_launch(args, options, prepared=True, is_call=True)

    def _prepared_call(self, grid: Any, block: Any, *args: Any, **options: Any) -> None:
        self._prepared_launch(grid, block, None, args, **options).run()

    def _prepared_async_call(self, grid: Any, block: Any, stream: Any, *args: Any, **options: Any) -> None:
        self._prepared_launch(grid, block, stream, args, **options).run()

    def prepared_timed_call(
        self, grid: Any, block: Any, *args: Any, shared_size: int = 0, **unknown: Any
    ) -> Callable[[], float]:
        """Launch as `prepared_call(grid, block, *args, shared_size=shared_size)` does, between two events.

        Returns a function that waits for the kernel and gives the seconds that it took. Any other keyword raises
        `ArgumentError`.
        """
        if (shortcut := self._prepared_shortcut) and not unknown:
            launch = functools.partial(self._try_prepared_call, grid, block, 0, *args, shared_size=shared_size)
            if seconds := shortcut.time(launch, args):
                return seconds
        return self._prepared_launch(grid, block, None, args, shared_size, **unknown).run_timed()

    def _queue(self) -> Callable[..., None]:
        """The quickest way to launch: a function of the grid, the block, the stream and the kernel's arguments."""
        if self._prepared is None:
            self._set_prepared(self.kernel)
        return self.prepared_async_call

    def _loaded_kernel(self) -> LoadedKernel:
        return self._loader.kernel_in(current_context(), self.kernel.name, self.kernel.symbol)

    @property
    @raises_attribute_errors
    def handle(self) -> int:
        """The `CUfunction` in the current context, as an int. Raises `Error` if the kernel cannot be loaded."""
        return self._loaded_kernel().handle

    def suggest_block_size(self, shared: int = 0, limit: int = 0) -> Occupancy:
        """Find the block size with the best occupancy on the current device.

        Args:
            shared: The bytes of dynamic shared memory in each block.
            limit: The most threads that a block may have, or 0 for no limit.

        Returns:
            The block size, and the smallest grid that fills the device.

        Raises:
            LaunchError: The device does not have that much shared memory.
        """
        loaded, shared = self._loaded_kernel(), count_of(shared, "shared")
        loaded.allow_shared(shared)
        if loaded.required_block:  # The driver's suggestion ignores that.
            block = math.prod(loaded.required_block)
            count = fixed_attribute(loaded.device, "MULTIPROCESSOR_COUNT")
            cluster = math.prod(loaded.required_cluster) if loaded.grid_counts_clusters else 1
            return Occupancy(block, count * loaded.blocks_per_multiprocessor(block, shared) // cluster)
        grid, block = api.call("cuOccupancyMaxPotentialBlockSize", loaded.handle, 0, shared, count_of(limit, "limit"))
        return Occupancy(block, grid)

    def max_active_blocks(self, block: Any, shared: int = 0) -> int:
        """Return how many blocks one multiprocessor can hold at once.

        `block` and `shared` are as in a call, and raise `LaunchError` if they are beyond the device's limits.
        """
        loaded, sizes, shared = self._loaded_kernel(), dims(block, "block"), count_of(shared, "shared")
        loaded.check((1, 1, 1), sizes, shared, None)
        return loaded.blocks_per_multiprocessor(math.prod(sizes), shared)

    def get_attribute(self, attr: int) -> int:
        """Return the value of `attr`, a `function_attribute`, in the current context, or raise `ArgumentError`."""
        return int(api.call("cuFuncGetAttribute", _function_attribute(attr), self.handle))

    def set_attribute(self, attr: int, value: int) -> None:
        """Set `attr`, a `function_attribute`, to `value` in the current context, or raise `LogicError`."""
        api.call("cuFuncSetAttribute", self.handle, _function_attribute(attr), value)

    def _removed_from_cuda(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raise `UnsupportedError` for any `args` and `keywords`. A call takes the sizes and the arguments."""
        raise UnsupportedError(
            "Setting up a launch step by step is not provided, and the bank size of shared memory is fixed. Call the "
            "function with its arguments, block=, grid= and shared=, or use prepare() and prepared_call()."
        )

    launch = launch_grid = launch_grid_async = set_block_shape = set_shared_size = _removed_from_cuda
    param_set = param_set_size = param_set_texref = param_setf = param_seti = set_shared_config = _removed_from_cuda

    def set_cache_config(self, fc: int) -> None:
        """Set the split of L1 cache and shared memory to `fc`, a `func_cache`, for the current context."""
        api.call("cuFuncSetCacheConfig", self.handle, api.bindings().CUfunc_cache(int(fc)))


def _function_attribute(attr: int) -> Any:
    try:
        return api.bindings().CUfunction_attribute(int(attr))
    except (TypeError, ValueError):
        raise ArgumentError(f"{attr!r} is not a member of driver.function_attribute") from None
