"""The kernels that were launched last, which the error for a fault names."""

from __future__ import annotations

from jitcache.core.config import settings

RESTART = "CUDA cannot recover from that: the process must restart."

#: The names of the last distinct kernels, latest first, and then None. The compiled path updates this list too.
recent: list[str | None] = [None] * 5


def note_launch(name: str) -> None:
    """Move a kernel's name, which must be interned, to the front of `recent`."""
    if recent[0] is not name:
        recent[:] = [name, *(other for other in recent if other is not name)][: len(recent)]


def advice() -> str:
    """What to tell of a fault that was noticed some time after the launch."""
    names = ", ".join(filter(None, recent))
    suspects = f"The last kernels that jitcache launched, latest first, were: {names}. " if names else ""
    way = (
        "Debug mode is on, so suspect a launch that it does not wait for: another library's, a CUDA graph's, or one "
        "of a module that was made before JITCACHE_DEBUG was set."
        if settings().debug
        else "To find the launch at fault, run with JITCACHE_DEBUG=1."
    )
    return f"A kernel failed while it ran, possibly one launched earlier. {RESTART} {suspects}{way}"
