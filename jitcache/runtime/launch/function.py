"""A kernel that can be called."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache.core.signature import Kernel
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES
from jitcache.errors import ArgumentError, LogicError, UnsupportedError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import current
from jitcache.runtime.cuda.kernel import Entry, dims
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.launcher import Launcher
from jitcache.runtime.memory.allocation import count_of

if TYPE_CHECKING:
    from typing import Self

    from jitcache.runtime.launch.launch import Launch
    from jitcache.runtime.launch.timing import Timing

__all__ = ["KernelFunction", "Occupancy"]


class Occupancy(NamedTuple):
    """The block size that keeps the most threads resident, and the smallest grid that then fills the device."""

    block: int
    min_grid: int


@functools.cache
def _launch_type() -> type[Launch]:
    from jitcache.runtime.launch.launch import (
        Launch,  # It needs NumPy, which a program that never launches can do without.
    )

    return Launch


def _driver_attribute(name: str) -> Any:
    return property(lambda function: function._entry().attribute(name), doc=f"`function_attribute.{name}`.")


class KernelFunction(Launcher):
    """A kernel of a loaded binary, with the methods that launch it. The public `Function` adds display and pickling."""

    binary_version = _driver_attribute("BINARY_VERSION")
    cache_mode_ca = _driver_attribute("CACHE_MODE_CA")
    const_size_bytes = _driver_attribute("CONST_SIZE_BYTES")
    local_size_bytes = _driver_attribute("LOCAL_SIZE_BYTES")
    max_dynamic_shared_size_bytes = _driver_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
    max_threads_per_block = _driver_attribute("MAX_THREADS_PER_BLOCK")
    num_regs = _driver_attribute("NUM_REGS")
    preferred_shared_memory_carveout = _driver_attribute("PREFERRED_SHARED_MEMORY_CARVEOUT")
    ptx_version = _driver_attribute("PTX_VERSION")
    shared_size_bytes = _driver_attribute("SHARED_SIZE_BYTES")

    def __init__(self, loader: ModuleLoader, kernel: Kernel, check: bool = True) -> None:
        self._loader = loader
        self.kernel = kernel
        self._check = bool(check)
        self.arg_format: str | None = None

    @property
    def check(self) -> bool:
        """Whether array arguments are checked."""
        return self._check

    def _call(self, /, *args: Any, time_kernel: bool = False, **options: Any) -> float | None:
        launch = _launch_type()(self, self.kernel, args, **options)
        self._remember(launch, self.kernel, self._check, prepared=False)
        if time_kernel:
            return launch.run_timed()()
        launch.run()
        return None

    def benchmark(self, /, *args: Any, warmup: int = 3, repeat: int | None = None, **options: Any) -> Timing:
        """Time this call with events, after a warm-up. It takes a call's arguments, and runs the kernel many times.

        `In` and `InOut` arrays are copied to the device once, outside the timing, and nothing is copied back.
        """
        from jitcache.runtime.launch.timing import measure

        if options.pop("time_kernel", False):
            raise ArgumentError("benchmark() does its own timing, so leave out time_kernel=")
        return measure(_launch_type()(self, self.kernel, args, **options), warmup, repeat)

    def prepare(self, arg_types: Iterable[Any], texrefs: Sequence[Any] | None = None) -> Self:
        """Set the argument types for the `prepared_*` calls: a `struct` format, or a list of NumPy types."""
        from jitcache.runtime.launch.prepared import apply_format, format_of

        if texrefs:
            raise UnsupportedError(NO_TEXTURE_REFERENCES)
        text = format_of(arg_types)
        self._set_prepared(apply_format(self.kernel, text))
        self.arg_format = text
        return self

    def _launch_prepared(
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
        launch = _launch_type()(self, kernel, args, grid=grid, block=block, stream=stream, shared=shared_size)
        self._remember(launch, kernel, self._check, prepared=True)
        return launch

    def _prepared_call(self, grid: Any, block: Any, *args: Any, **options: Any) -> None:
        self._launch_prepared(grid, block, None, args, **options).run()

    def _prepared_async_call(self, grid: Any, block: Any, stream: Any, *args: Any, **options: Any) -> None:
        self._launch_prepared(grid, block, stream, args, **options).run()

    def prepared_timed_call(
        self, grid: Any, block: Any, *args: Any, shared_size: int = 0, **unknown: Any
    ) -> Callable[[], float]:
        """Launch, and return a function that waits for the kernel and gives the seconds that it took."""
        return self._launch_prepared(grid, block, None, args, shared_size, **unknown).run_timed()

    def _entry(self) -> Entry:
        return self._loader._entry(current(), self.kernel.name, self.kernel.symbol)

    @property
    def handle(self) -> int:
        """The `CUfunction` in the current context."""
        return self._entry().handle

    def suggest_block_size(self, shared: int = 0, limit: int = 0) -> Occupancy:
        """The block size with the best occupancy, given `shared` dynamic bytes, and at most `limit` threads."""
        entry, shared = self._entry(), count_of(shared, "shared")
        entry.allow_shared(shared)
        grid, block = api.call("cuOccupancyMaxPotentialBlockSize", entry.handle, 0, shared, count_of(limit, "limit"))
        return Occupancy(block, grid)

    def max_active_blocks(self, block: Any, shared: int = 0) -> int:
        """How many such blocks one multiprocessor can hold at once."""
        entry, sizes, shared = self._entry(), dims(block, "block"), count_of(shared, "shared")
        entry.check((1, 1, 1), sizes, shared, None)
        return entry.blocks_per_multiprocessor(math.prod(sizes), shared)

    def get_attribute(self, attr: int) -> int:
        return int(api.call("cuFuncGetAttribute", _function_attribute(attr), self.handle))

    def set_attribute(self, attr: int, value: int) -> None:
        """Set a `function_attribute`, in the current context."""
        api.call("cuFuncSetAttribute", self.handle, _function_attribute(attr), value)

    def set_cache_config(self, fc: int) -> None:
        """Set the `func_cache` preference, in the current context."""
        api.call("cuFuncSetCacheConfig", self.handle, api.bindings().CUfunc_cache(int(fc)))


def _function_attribute(attr: int) -> Any:
    try:
        return api.bindings().CUfunction_attribute(int(attr))
    except (TypeError, ValueError):
        raise ArgumentError(f"{attr!r} is not a member of driver.function_attribute") from None
