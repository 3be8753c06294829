"""A kernel's `printf`, in the cell that launched it.

The text passes through three buffers, and can be held up in each: the GPU's buffer, until the host waits for the GPU;
C's `stdout` buffer; and file descriptor 1. ipykernel forwards that descriptor only in some set-ups, and offers no
way to wait until it has done so, so we forward it ourselves.
"""

from __future__ import annotations

import _thread
import atexit
import codecs
import contextlib
import ctypes
import fcntl
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

from jitcache.core.fork import new_lock
from jitcache.errors import Error
from jitcache.runtime.cuda.context import synchronize_if_used

_PIPE_BYTES = 1 << 20
_attaching = new_lock()
_attached = False


def _descriptor(stream: Any) -> int | None:
    try:
        return int(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return None


class _Relay:
    """Copies what is written to descriptor 1 into the notebook, and on to the terminal as before."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._turn = threading.Lock()
        self._previous = os.dup(1)
        # Where ipykernel forwards the descriptor, its stream knows the real terminal.
        self._terminal = _descriptor(stream) or self._previous
        self._outlet, self._inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        with contextlib.suppress(AttributeError, OSError):  # A writer that holds the GIL must not fill the pipe.
            fcntl.fcntl(self._inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.dup2(self._inlet, 1)
        atexit.register(self._restore)
        # Not a `threading.Thread`: ipykernel 6 sends all the output of those to the cell that started them.
        _thread.start_new_thread(self._follow, ())

    def _follow(self) -> None:
        waiting = select.poll()
        waiting.register(self._outlet, select.POLLIN)
        while all(event == select.POLLIN for _, event in waiting.poll()):
            self.drain()

    def drain(self) -> None:
        """When this returns, all that was written before the call is in the notebook's stream."""
        with self._turn, contextlib.suppress(OSError, ValueError):  # Nothing to read, or the kernel is closing.
            data = os.read(self._outlet, _PIPE_BYTES)
            self._stream.write(self._decode(data))
            os.write(self._terminal, data)

    def _restore(self) -> None:
        """ipykernel stops its own forwarding by writing to descriptor 1, and would wait for ever."""
        with contextlib.suppress(OSError):
            if os.path.sameopenfile(1, self._inlet):
                os.dup2(self._previous, 1)


def _wait_for_gpu() -> Error | None:
    """Wait for the current context if it has been used, and return the error of a kernel that failed."""
    try:
        synchronize_if_used()
    except Error as failure:
        return failure
    return None


def attach(shell: Any, should_wait: Callable[[], bool]) -> None:
    """End each cell of `shell` by showing what the GPU printed, after waiting for it if `should_wait` says so."""
    global _attached
    with _attaching:
        if _attached:
            return
        _attached = True
    stream = getattr(shell.kernel, "_stdout", None) or sys.stdout  # `%%capture` replaces sys.stdout for a while.
    # A stream that leads back to descriptor 1 would make the text go round for ever.
    circular = 1 in (_descriptor(stream), _descriptor(getattr(stream, "echo", None)))
    relay = None if circular else _Relay(stream)
    libc = ctypes.CDLL(None)

    def finish_cell() -> None:
        failure = _wait_for_gpu() if should_wait() else None
        libc.fflush(ctypes.c_void_p.in_dll(libc, "stdout"))
        if relay:
            relay.drain()
        if failure:
            print(f"{type(failure).__name__}: {failure}", file=sys.stderr)

    shell.events.register("post_execute", finish_cell)
