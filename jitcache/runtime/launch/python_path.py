"""The Python launch path. It defines how a launch behaves, and the compiled path is a shortcut for common calls."""

from __future__ import annotations

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitcache.core.kernel import Kernel
from jitcache.errors import UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import note_launch
from jitcache.runtime.cuda.capture import current_capture
from jitcache.runtime.cuda.library_streams import current_streams
from jitcache.runtime.cuda.lifetimes import keep_until_done, keep_with_graph, release_finished
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.cuda.ordering import StreamOrdering, order_streams
from jitcache.runtime.cuda.stream import Event, handle_of, is_capturing
from jitcache.runtime.cuda.stream_state import UNKNOWN, busy, order_work
from jitcache.runtime.interop.readers import address_of, context_for
from jitcache.runtime.interop.tensors import version_bumper
from jitcache.runtime.launch.arguments import Arguments
from jitcache.runtime.launch.bounds import Overrun, find_overrun
from jitcache.runtime.launch.config import config_for
from jitcache.runtime.memory.allocation import owns_memory, pooled_memory

#: The ordering of a launch that involves no other stream than the default one.
_ON_DEFAULT_STREAM = StreamOrdering(0, 0, ())
#: The offset from a bytes object's `id` to its content. Adding it is quicker than asking ctypes for the address.
_BYTES_OFFSET = bytes.__basicsize__ - 1


class Launch:
    """One call of a kernel. Creating it checks the call and chooses its stream. `refuse_overrun` and `run` follow.

    Args:
        loader: The module that holds the kernel.
        kernel: The signature that the arguments must fit.
        check: Whether to check array arguments.
        args: The kernel's arguments.
        options: The keywords of a call of `Function`.
    """

    #: Whether the compiled path may take later calls.
    allows_compiled_path = True
    #: The class that checks and converts the arguments.
    _arguments_class = Arguments
    #: What `order_work` has left to do once the kernel is queued.
    _finish_ordering: Callable[[], None] | None = None
    _overrun: Overrun | None = None
    #: What a host function has returned.
    result: Any = None

    def __init__(
        self, loader: ModuleLoader, kernel: Kernel, check: bool, args: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        config = self.config = config_for(kernel, args, options)
        self._loader, self.context = loader, context_for(args)
        loaded = self.loaded_kernel = loader.kernel_in(self.context, kernel.name, kernel.symbol)
        self._arguments = self._arguments_class(kernel, args, loaded.device, check, config.stream)
        config.fit(loaded)

        self._ordering = self._choose_stream(config.stream)
        self.stream, self.capturing = self._ordering.stream, self._ordering.capturing
        if self._ordering.escapes_capture:
            raise UsageError(
                f"{kernel.name}: an array's stream is capturing a graph, which the default stream cannot join. "
                "Leave out stream=, or pass the capturing stream."
            )
        if self.capturing and self._arguments.handlers:
            raise UsageError(f"{kernel.name}: In, Out and InOut cannot be captured in a graph. Pass device arrays.")
        if check and kernel.accesses:
            self.place_handlers()
            self._overrun = find_overrun(kernel, self._arguments, config)

    def refuse_overrun(self, is_call: bool = False) -> None:
        """Raise `ArgumentError` if the kernel would overrun an array. With `is_call`, it is to run as a call does."""
        if self._overrun:
            self._overrun.report(self._arguments)

    def _choose_stream(self, given: Any) -> StreamOrdering:
        """Pick the launch's stream, and the other streams that it must be ordered with."""
        device, infos = self.loaded_kernel.device, self._arguments.infos
        if capture := current_capture():
            handle_of(given)
            return StreamOrdering(capture.stream_in(self.context.id), device, ())
        if infos and given is None:  # Most often, one library's stream serves all the arrays.
            stream = infos[0].stream
            for info in infos:
                if info.stream != stream or info.stream_device != device or not info.chooses_stream:
                    break
            else:
                return StreamOrdering(stream, device, ()) if stream else _ON_DEFAULT_STREAM
        others: set[tuple[int, int | None]] = set()
        # The streams that the launch could go to, best first, and whether any memory is used on the default stream.
        candidates, uses_default = [], False
        for info in infos:
            if info.stream is None:
                uses_default = uses_default or not info.is_raw
                continue
            others.add((info.stream, info.stream_device))
            if info.chooses_stream and info.stream_device in (None, device):
                candidates.append(info.stream)
        if given is not None:
            return StreamOrdering(handle_of(given), device, others)
        if not candidates and self._arguments.has_raw_address and self.context.is_primary:
            current = current_streams(device)
            others.update((stream, None) for stream in current)
            candidates = list(filter(None, current))
            uses_default = uses_default or owns_memory()
        if uses_default:
            others.add((0, None))
        if len(others) > 1 and len(candidates) > 1:  # Prefer a capturing stream, so that the launch joins its graph.
            candidates = list(filter(is_capturing, candidates)) or candidates
        return StreamOrdering(candidates[0] if candidates else 0, device, others)

    def run(self) -> None:
        """Launch the kernel, with the copies and the waits that its arguments need."""
        self.before()
        try:
            self.enqueue()
        except Exception:
            if self.loaded_kernel.is_host:  # It may have queued work before it failed.
                self.after(copy_back=False)
            raise
        self.after()

    def run_timed(self) -> Callable[[], float]:
        """Run, and return a function that waits for the kernel and gives the seconds that it took."""
        self.before()
        seconds = self.enqueue_timed()
        self.after()
        return seconds

    def place_handlers(self) -> None:
        """Give the kernel the addresses of the device memory of `In` and `Out` arrays."""
        for position, offset, handler in self._arguments.handlers:
            self._arguments.set_address(position, offset, address_of(handler.get_device_alloc()))

    def before(self) -> None:
        """Copy `In` arrays to the device, and make the launch's stream wait for earlier work on the arrays."""
        arguments = self._arguments
        if arguments.handlers:
            self.place_handlers()
            for *_, handler in arguments.handlers:
                handler.pre_call(self.config.stream)
            if self.stream:
                order_streams(0, self.stream)  # A copy from pageable memory can return before its data has arrived.
        self._ordering.before()
        if not self.capturing:  # Freeing device memory after the launch instead would wait for this kernel.
            release_finished(self.context)
            if self.stream or busy:
                uses = [(info.stream_state, info.is_written) for info in arguments.infos if info.stream_state]
                # A copy to or from a device variable waits for every busy stream, so this stream must be among them.
                needs_mark = self.stream and not uses and self.loaded_kernel.has_variables
                if needs_mark or (arguments.has_raw_address and owns_memory()):
                    uses.append((UNKNOWN, True))
                self._finish_ordering = order_work(self.stream, uses)
        self.copy_variables()

    def copy_variables(self) -> None:
        """Queue the copies that bring the variables of an instance or a config up to date."""
        if copies := self.loaded_kernel.copies:
            copies.enqueue(self.stream, everything=self.capturing)

    def after(self, copy_back: bool = True) -> None:
        """Make the arrays' streams wait for the kernel, tell autograd, copy `Out` arrays back and keep memory alive."""
        arguments = self._arguments
        self._ordering.after()
        if self._finish_ordering:
            self._finish_ordering()
        if arguments.written_tensors and 0 not in self.config.grid:
            version_bumper()(arguments.written_tensors)
        keep_alive = []
        for info in arguments.infos:
            if info.stream_state and not current_capture():
                info.note_work_on(self.stream)
            if info.keep_alive is not None:
                keep_alive.append(info.keep_alive)
                if info.needs_host_wait and not self.capturing:
                    info.wait_if_written(self.stream)
        if not (self.capturing or keep_alive or arguments.handlers):
            return
        outputs = [handler for *_, handler in arguments.handlers if hasattr(handler, "post_call")]
        if capture := current_capture():
            capture.keep(self._loader)
            capture.has_raw_address |= arguments.has_raw_address
            capture.has_variables |= self.loaded_kernel.has_variables
            for info in arguments.infos:
                capture.add(info)
        elif self.capturing:
            keep_with_graph(self.stream, [self._loader, *keep_alive, *pooled_memory(arguments.infos)])
        elif outputs and copy_back and 0 not in self.config.grid:
            api.call("cuStreamSynchronize", self.stream)
            for handler in outputs:
                handler.post_call(self.config.stream)
        else:
            # Freeing a handler's device memory could wait for the kernel, so that memory is kept alive too.
            keep_alive += [handler.get_device_alloc() for *_, handler in arguments.handlers]
            keep_until_done(self.context, self.stream, keep_alive)
            if arguments.handlers and self.stream:
                # If a handler is used again, its array is copied into the same memory on the default stream.
                order_streams(self.stream, 0)

    def enqueue(self, stream: int | None = None) -> None:
        """Hand the kernel to the driver, for the launch's own stream by default. An empty grid has nothing to run."""
        config, stream = self.config, self.stream if stream is None else stream
        if 0 in config.grid:
            return
        if self.loaded_kernel.is_host:
            self.result = self.loaded_kernel.call(stream, self._arguments.data)  # type: ignore[attr-defined]
            return
        pointers = array.array("Q", [id(data) + _BYTES_OFFSET for data in self._arguments.data])
        params = pointers.buffer_info()[0]
        if config.cluster or config.cooperative or config.pdl:
            status, _ = api.attempt(
                "cuLaunchKernelEx", self._driver_config(stream), self.loaded_kernel.handle, params, 0
            )
        else:
            (x, y, z), (width, height, depth), handle = config.grid, config.block, self.loaded_kernel.handle
            status, _ = api.attempt(
                "cuLaunchKernel", handle, x, y, z, width, height, depth, config.shared, stream, params, 0
            )
        if status:
            advice = self.loaded_kernel.advice(status, config.grid, config.block, config.shared, config.cluster)
            raise api.error(status, f"launching {self.loaded_kernel.name}", advice)
        note_launch(self.loaded_kernel.name)

    def enqueue_and_wait(self, stream: int) -> None:
        """Run the kernel on `stream`, which must not be capturing, and wait for it."""
        self.enqueue(stream)
        api.call("cuStreamSynchronize", stream)

    def refuse_timing_in_capture(self) -> None:
        """Raise `UsageError` if the launch goes into a graph."""
        if self.capturing:
            raise UsageError(f"{self.loaded_kernel.name} cannot be timed while its stream is capturing a graph")

    def enqueue_timed(self) -> Callable[[], float]:
        """Enqueue the kernel between two events. Return a function that waits for it and gives its seconds."""
        self.refuse_timing_in_capture()
        start, end = Event(), Event()
        api.call("cuEventRecord", start.handle, self.stream)
        self.enqueue(self.stream)
        api.call("cuEventRecord", end.handle, self.stream)
        return lambda: end.synchronize().time_since(start) / 1000

    def _driver_config(self, stream: int) -> Any:
        """The `CUlaunchConfig` of a launch that needs attributes."""
        driver = api.bindings()
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.config.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.config.block
        config.sharedMemBytes, config.hStream = self.config.shared, driver.CUstream(stream)
        attributes = []

        def add(name: str) -> Any:
            attributes.append(driver.CUlaunchAttribute())
            attributes[-1].id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attributes[-1].value

        if self.config.cluster:
            sizes = add("CLUSTER_DIMENSION").clusterDim
            sizes.x, sizes.y, sizes.z = self.config.cluster
        if self.config.cooperative:
            add("COOPERATIVE").cooperative = 1
        if self.config.pdl:
            add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config
