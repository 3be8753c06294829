"""`DebugLaunch`, which runs a kernel on guarded copies of its arrays, waits for it, and checks what it did."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jitcache import errors
from jitcache.core import log
from jitcache.core.kernel import Kernel
from jitcache.modules.debug import addresses, asserts, reports
from jitcache.modules.debug.groups import groups_of
from jitcache.modules.debug.guards import Copies
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import relaxed_capture
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.launch.python_path import Launch
from jitcache.runtime.launch.rules import has_pointer
from jitcache.runtime.launch.uses import RecordedArguments

T = TypeVar("T")

# By the device's ordinal. Two threads that each had a copy of one array would lose each other's updates to it.
_device_locks: dict[int, threading.RLock] = {}


class DebugLaunch(Launch):
    """A launch in debug mode. It is a plain one during a capture, and where `enqueue` is given a stream."""

    allows_compiled_path = False
    _arguments_class = RecordedArguments
    _arguments: RecordedArguments

    def __init__(
        self, loader: ModuleLoader, kernel: Kernel, check: bool, args: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        super().__init__(loader, kernel, check, args, options)
        self._call = reports.Call(kernel, args, self._arguments.uses, self.config)

    def refuse_overrun(self, is_call: bool = False) -> None:
        """A call's stray write is left to the guard bands, which tell where it starts."""
        if not (is_call and self._overrun and self._overrun.witness.is_store and not self.capturing):
            super().refuse_overrun()

    def _refuse_unless_guarded(self, copies: Copies | None) -> None:
        if (found := self._overrun) and not (copies and copies.is_guarded(found.witness.place, found.witness.offset)):
            super().refuse_overrun()

    def enqueue(self, stream: int | None = None) -> None:
        if stream is None and not self.capturing:
            self.enqueue_and_wait(self.stream)
        else:
            super().enqueue(stream)

    def enqueue_and_wait(self, stream: int) -> None:
        self._debug(functools.partial(self.enqueue, stream), stream)

    def enqueue_timed(self) -> Callable[[], float]:
        self.refuse_timing_in_capture()
        return self._debug(super().enqueue_timed, self.stream)

    def _debug(self, enqueue: Callable[[], T], stream: int) -> T:
        """Call `enqueue`, which hands the kernel to the driver for `stream`, with all of debug mode's checks."""
        if 0 in self.config.grid:
            return enqueue()
        lock = _device_locks.setdefault(self.loaded_kernel.device, threading.RLock())
        with lock, relaxed_capture():  # Another thread may be capturing.
            if status := api.attempt("cuStreamSynchronize", stream)[0]:
                raise api.error(status, f"the work before {self.loaded_kernel.name}")
            variables = addresses.variables_of(self._loader)
            copies = self._make_copies(variables, stream)
            if copies is None:
                self._refuse_unless_guarded(None)
                return self._run(enqueue, stream)
            data = list(self._arguments.data)
            try:
                self._refuse_unless_guarded(copies)
                for group, shift in copies.shifts.items():
                    for use, region in group.arrays:
                        self._arguments.set_address(use.position, use.offset, region.address + shift)
                result = self._run(enqueue, stream)
                self._finish(copies, variables, stream)
            finally:
                self._arguments.data[:] = data
                copies.free()
        return result

    def _make_copies(self, variables: Sequence[range], stream: int) -> Copies | None:
        groups = groups_of(self._arguments.uses, self._arguments.data)
        in_place = addresses.reached_otherwise(groups, self._arguments, variables, stream) if groups else set()
        if self._may_keep_addresses():
            in_place = set(groups)
        for group in in_place:
            names = ", ".join(array.use.name for array in group.arrays)
            log.info(
                "%s: %s is not guarded, since the kernel may have another address of it", self.loaded_kernel.name, names
            )
        guarded = [group for group in groups if group not in in_place]
        try:
            return Copies(guarded, stream) if guarded else None
        except errors.MemoryError:
            log.warn(
                f"{self.loaded_kernel.name} runs with no guard bands, since the GPU has no room to copy its arrays"
            )
            return None

    def _may_keep_addresses(self) -> bool:
        """Whether a host function could remember an array's address, in a variable or in an object, or return it."""
        kernel, library = self._call.kernel, self._loader.binary.kernels.library
        if not (kernel.result and library):
            return False
        return kernel.symbol in library.reached or has_pointer([kernel.result]) or self._arguments.has_raw_address

    def _run(self, enqueue: Callable[[], T], stream: int) -> T:
        with asserts.listening() as failed_asserts:
            try:
                result = enqueue()
                api.call("cuStreamSynchronize", stream)
            except errors.KernelError as fault:
                raise reports.fault_error(self._call, fault.code or 0, failed_asserts()) from None
        return result

    def _finish(self, copies: Copies, variables: Sequence[range], stream: int) -> None:
        """Raise for any stray write, and otherwise copy the kernel's changes back to the real arrays."""
        for memory in variables:
            addresses.redirect(memory, copies.shifts, stream)
        if stray := copies.stray_write():
            raise reports.stray_write_error(self._call, stray)
        changed = copies.changed()
        for group, array in changed:
            if addresses.may_hold_addresses(array):
                addresses.redirect(array.region.shifted(copies.shifts[group]).span, copies.shifts, stream)
        for group in {group for group, _ in changed}:
            copies.write_back(group)
        api.call("cuStreamSynchronize", stream)
