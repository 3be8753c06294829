"""What a cell shows while it builds: the seconds that a slow build has taken, or the progress of a batch."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jitcache.core.fork import new_lock
from jitcache.notebook.shell import kernel_shell

_TICK = 1.0
_showing = new_lock()


@contextlib.contextmanager
def elapsed_time(name: str) -> Iterator[None]:
    """Show that `name` is being built, once that takes over a second. Only a kernel's main thread shows this."""
    shell = kernel_shell()
    if shell is None or threading.current_thread() is not threading.main_thread() or _showing.locked():
        yield
        return
    done = threading.Event()
    # The context tells the kernel which cell the output belongs to.
    counter = threading.Thread(
        target=contextvars.copy_context().run, args=(_count, shell, name, done), name="jitcache-activity", daemon=True
    )
    with _showing:
        try:
            counter.start()
            yield
        finally:
            done.set()
            if counter.is_alive():
                counter.join()


def _count(shell: Any, name: str, done: threading.Event) -> None:
    started, shown = time.monotonic(), False
    line = {"display_id": f"jitcache-{os.urandom(8).hex()}"}
    while not done.wait(_TICK):
        text = f"Compiling {name}… {time.monotonic() - started:.0f} s. Interrupt the kernel to stop."
        shell.display_pub.publish({"text/plain": text}, transient=line, update=shown)
        shown = True
    if shown:
        shell.display_pub.publish({"text/plain": "", "text/html": ""}, transient=line, update=True)


@contextlib.contextmanager
def progress_bar(total: int, what: str) -> Iterator[Callable[[int], None]]:
    """Show a bar for `total` items, and give a function that takes the number that are done."""
    from IPython.display import display

    def output(done: int) -> dict[str, str]:
        label = f"{done} of {total} {what}"
        return {"text/plain": label, "text/html": f'<progress value="{done}" max="{total}"></progress> {label}'}

    handle = display(output(0), raw=True, display_id=True)  # type: ignore[no-untyped-call, unused-ignore]
    yield lambda done: handle.update(output(done), raw=True)
