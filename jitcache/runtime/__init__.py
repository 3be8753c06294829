"""Loads binaries and launches their kernels. It knows no compiler or cache, and importing it never starts CUDA."""

from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """`jitcache.runtime.launcher` is public, and needs no import statement of its own."""
    if name != "launcher":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import jitcache.runtime.launcher as launcher

    return launcher
