"""Large copies between ordinary host memory and the device, through pinned buffers on several threads.

The driver stages such a copy on one thread, whose speed at moving host memory is a fraction of the bus's. Here each
thread takes a chunk at a time, moves it to its own pinned buffer and has the driver copy that. The chunks are large,
since handing over the GIL after each call is what limits the speed.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import os
import queue
import weakref
from operator import length_hint

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.api import quick_context_id
from jitcache.runtime.cuda.context import relaxed_capture
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.interop.pointers import memory_at

#: The size from which staging is quicker than the driver's own copy.
LEAST_BYTES = 16 << 20
_CHUNK = 4 << 20
# More threads contend for the GIL, which pays only in a large copy.
_THREADS, _MOST_THREADS, _LARGE_COPY = 8, 12, 128 << 20
# With fewer cores, staging gains too little to pay for its buffers.
_FEWEST_THREADS = 4
# `CU_STREAM_PER_THREAD`.
_OWN_STREAM = 2

# The address of each context's buffers, which are freed with the context.
_buffers: weakref.WeakKeyDictionary[Context, int] = weakref.WeakKeyDictionary()
# Held during a staged copy. A copy on another thread is meanwhile left to the driver.
_staging = _thread.allocate_lock()
# Each worker's queue of copies to help with. They are started on first use, and idle between copies.
_workers: list[queue.SimpleQueue[_Copy]] = []


class _Copy:
    """One copy, which any number of threads can work on."""

    def __init__(self, is_upload: bool, device: int, host: int, nbytes: int, threads: int) -> None:
        self._is_upload, self._device, self._host, self._nbytes = is_upload, device, host, nbytes
        self._context = current_context()
        self._offsets = iter(range(0, nbytes, _CHUNK))
        #: A thread holds its lock from before it takes a chunk until it has no more.
        self._working = [_thread.allocate_lock() for _ in range(threads)]
        self.problem: BaseException | None = None

    def work(self, number: int) -> None:
        """Copy chunks until none is left, through the buffer of the thread with this number."""
        buffer = _buffers[self._context] + number * _CHUNK
        for offset in self._offsets:
            size = min(_CHUNK, self._nbytes - offset)
            if self._is_upload:
                ctypes.memmove(buffer, self._host + offset, size)
                _transfer("cuMemcpyHtoDAsync", self._device + offset, buffer, size)
            else:
                _transfer("cuMemcpyDtoHAsync", buffer, self._device + offset, size)
                ctypes.memmove(self._host + offset, buffer, size)

    def help(self, number: int) -> None:
        """`work`, on a worker's thread. The context stays current there, which spares the next copy a call."""
        with self._working[number]:
            try:
                if length_hint(self._offsets):  # Otherwise the copy has ended, and its context may be gone.
                    if quick_context_id() != self._context.id:
                        api.call("cuCtxSetCurrent", self._context.handle)
                    self.work(number)
            except BaseException as problem:
                self.problem = problem

    def stop(self) -> None:
        """Let no thread take another chunk, and wait for those that have one."""
        for _ in self._offsets:
            pass
        for lock in self._working:
            with lock:
                pass


def _transfer(function: str, target: int, source: int, size: int) -> None:
    try:
        api.call(function, target, source, size, _OWN_STREAM)
    finally:  # Even an interrupt must not leave the copy in flight.
        api.call("cuStreamSynchronize", _OWN_STREAM)


def _serve(copies: queue.SimpleQueue[_Copy], number: int) -> None:
    with relaxed_capture():  # Another thread may be capturing.
        while True:
            copies.get().help(number)


def _is_allocated(address: int, nbytes: int) -> bool:
    """Whether one allocation holds all these bytes. The driver would check only each chunk."""
    status, found = api.attempt("cuMemGetAddressRange", address)
    return not status and address + nbytes <= int(found[0]) + found[1]


def _prepare(threads: int) -> bool:
    """Make the current context's buffers, and start as many workers as possible. Say whether there are buffers."""
    if (context := current_context()) not in _buffers:
        with relaxed_capture():
            status, address = api.attempt("cuMemHostAlloc", _MOST_THREADS * _CHUNK, 0)
        if status:
            return False
        _buffers[context] = int(address)
    with contextlib.suppress(RuntimeError):  # The system may allow no more threads.
        while len(_workers) < threads - 1:
            copies: queue.SimpleQueue[_Copy] = queue.SimpleQueue()
            _thread.start_new_thread(_serve, (copies, len(_workers) + 1))
            _workers.append(copies)
    return True


def copy(is_upload: bool, device: int, host: int, nbytes: int, stream: int) -> bool:
    """Copy between two addresses after the work on `stream`, and wait for that. Or return False, having done nothing.

    When this returns or raises, no thread is using either memory any more.
    """
    threads = min(len(os.sched_getaffinity(0)), _THREADS if nbytes < _LARGE_COPY else _MOST_THREADS)
    is_suitable = threads >= _FEWEST_THREADS and not memory_at(host)[1]
    if not (is_suitable and not _staging.locked() and _is_allocated(device, nbytes)):
        return False
    api.call("cuStreamSynchronize", stream)
    with _staging:
        if not _prepare(threads):
            return False
        job = _Copy(is_upload, device, host, nbytes, threads)
        try:
            for worker in _workers[: min(threads, -(-nbytes // _CHUNK)) - 1]:
                worker.put(job)
            job.work(0)
        finally:
            _stop(job)
    if job.problem:
        raise job.problem
    return True


def _stop(job: _Copy) -> None:
    """Stop a copy. An interrupt meanwhile is raised only afterwards, since the caller may then free the memory."""
    try:
        job.stop()
    except BaseException:
        _stop(job)
        raise
