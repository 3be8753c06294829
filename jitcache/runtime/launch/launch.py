"""A launch in plain Python. This defines the behaviour; the compiled path is a short cut for the common calls."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jitcache.core.signature import Kernel
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES
from jitcache.errors import ArgumentError, UnsupportedError, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.kernel import Dims, dims
from jitcache.runtime.cuda.lifetimes import keep_forever, keep_until_done, release_finished
from jitcache.runtime.cuda.ordering import Ordering, order
from jitcache.runtime.cuda.stream import Event, handle_of, is_capturing
from jitcache.runtime.interop.libraries import current_streams
from jitcache.runtime.interop.views import context_for
from jitcache.runtime.launch.arguments import Arguments
from jitcache.runtime.memory.allocation import count_of, owns_memory

if TYPE_CHECKING:
    from jitcache.runtime.launch.function import KernelFunction

__all__ = ["Launch"]


class Launch:
    """A checked call, ready to go."""

    def __init__(
        self,
        function: KernelFunction,
        kernel: Kernel,
        args: Sequence[Any],
        *,
        block: Any = None,
        grid: Any = 1,
        stream: Any = None,
        shared: int | None = 0,
        cluster: Any = None,
        cooperative: bool = False,
        texrefs: Sequence[Any] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise ArgumentError(
                f"{kernel.name} got the unknown keyword {next(iter(unknown))!r}. A kernel's arguments go by position; "
                "the keywords are block, grid, stream, shared, time_kernel, cluster and cooperative."
            )
        if block is None:
            raise ArgumentError(f"{kernel.name} needs the number of threads in a block, as in block=256")
        if texrefs:
            raise UnsupportedError(NO_TEXTURE_REFERENCES)
        self._block, self._grid = dims(block, "block"), dims(grid, "grid")
        self._cluster = None if cluster is None else dims(cluster, "cluster")
        self._shared = 0 if shared is None else count_of(shared, "shared")
        self._cooperative = bool(cooperative)
        self._module, self._given_stream = function._loader, stream

        self.context = context_for(args)
        self.entry = function._loader._entry(self.context, kernel.name, kernel.symbol)
        self._arguments = Arguments(kernel, args, self.entry.device, function.check)
        self.entry.check(self._grid, self._block, self._shared, self._cluster)

        self._ordering = self._choose_stream(stream)
        self.stream, self.capturing = self._ordering.stream, self._ordering.capturing
        if self._ordering.escapes_capture:
            raise UsageError(
                f"{kernel.name}: an array's stream is capturing a graph, which the default stream cannot join. "
                "Leave out stream=, or pass the capturing stream."
            )
        if self.capturing and self._arguments.handlers:
            raise UsageError(f"{kernel.name}: In, Out and InOut cannot be captured in a graph. Pass device arrays.")

    def _choose_stream(self, given: Any) -> Ordering:
        """Pick the launch's stream, and the other streams that it must be ordered with."""
        device, views = self.entry.device, self._arguments.views
        others: set[tuple[int, int | None]] = set()
        leaders, uses_default = [], False
        for view in views:
            if view.stream is None:
                uses_default = uses_default or not view.is_bare
                continue
            others.add((view.stream, view.stream_device))
            if view.leads and view.stream_device in (None, device):
                leaders.append(view.stream)
        if given is not None:
            return Ordering(handle_of(given), device, others)
        if not leaders and self._arguments.has_raw_memory and self.context.is_primary:
            current = current_streams(device)
            others.update((stream, None) for stream in current)
            leaders = list(filter(None, current))
            uses_default = uses_default or owns_memory()
        if uses_default:
            others.add((0, None))
        if len(others) > 1 and len(leaders) > 1:
            leaders = list(filter(is_capturing, leaders)) or leaders
        return Ordering(leaders[0] if leaders else 0, device, others)

    def run(self) -> None:
        self.before()
        self.enqueue()
        self.after()

    def run_timed(self) -> Callable[[], float]:
        """Run, and return a function that waits for the kernel and gives the seconds that it took."""
        self.before()
        seconds = self.enqueue_timed()
        self.after()
        return seconds

    def before(self) -> None:
        """Copy host arrays in, and wait for the arrays' own streams."""
        arguments = self._arguments
        for index, handler in arguments.handlers.items():
            arguments.data[index] = int(handler.get_device_alloc()).to_bytes(8, "little")
            handler.pre_call(self._given_stream)
        if arguments.handlers and self.stream:
            order(0, self.stream)  # A copy from pageable memory can return before it has arrived.
        self._ordering.before()
        if not self.capturing:  # Now, since freeing device memory after the launch would wait for this kernel.
            release_finished(self.context)

    def after(self, copy_back: bool = True) -> None:
        """Make the arrays' own streams wait for the kernel, and copy host arrays out."""
        arguments = self._arguments
        self._ordering.after()
        for view in arguments.views if self.stream else ():
            view.note_work_on(self.stream)
        borrowed = [view.borrowed for view in arguments.views if view.borrowed is not None]
        if not (self.capturing or borrowed or arguments.handlers):
            return
        outputs = [handler for handler in arguments.handlers.values() if hasattr(handler, "post_call")]
        if self.capturing:
            keep_forever([self._module, *borrowed])
        elif outputs and copy_back and 0 not in self._grid:
            api.call("cuStreamSynchronize", self.stream)
            for handler in outputs:
                handler.post_call(self._given_stream)
        else:
            # Freeing a handler's device memory would wait for the kernel, so that is kept too.
            borrowed += [handler.get_device_alloc() for handler in arguments.handlers.values()]
            keep_until_done(self.context, self.stream, borrowed)
            if arguments.handlers and self.stream:
                order(self.stream, 0)  # A handler that is used again is copied into the same memory, on that stream.

    def enqueue(self) -> None:
        """Hand the kernel to the driver. An empty grid has nothing to run."""
        if 0 in self._grid:
            return
        data = self._arguments.data
        pointers = (ctypes.c_char_p * len(data))(*data)
        params = ctypes.addressof(pointers) if data else 0
        if self._cluster or self._cooperative:
            status, _ = api.attempt("cuLaunchKernelEx", self._config(), self.entry.handle, params, 0)
        else:
            shape = (*self._grid, *self._block, self._shared)
            status, _ = api.attempt("cuLaunchKernel", self.entry.handle, *shape, self.stream, params, 0)
        if status:
            advice = self.entry.advice(status, self._grid, self._block, self._shared, self._cluster)
            raise api.error(status, f"launching {self.entry.name}", advice)

    def enqueue_timed(self) -> Callable[[], float]:
        """Enqueue the kernel between two events."""
        if self.capturing:
            raise UsageError(f"{self.entry.name} cannot be timed while its stream is capturing a graph")
        start, end = Event(), Event()
        api.call("cuEventRecord", start.handle, self.stream)
        self.enqueue()
        api.call("cuEventRecord", end.handle, self.stream)
        return lambda: end.synchronize().time_since(start) / 1000

    def _config(self) -> Any:
        driver = api.bindings()
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self._block
        config.sharedMemBytes, config.hStream = self._shared, driver.CUstream(self.stream)
        attributes = []
        if self._cluster:
            attributes.append(_cluster_attribute(driver, self._cluster))
        if self._cooperative:
            attributes.append(driver.CUlaunchAttribute())
            attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            attributes[-1].value.cooperative = 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


def _cluster_attribute(driver: Any, cluster: Dims) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sizes = attribute.value.clusterDim
    sizes.x, sizes.y, sizes.z = cluster
    return attribute
