"""The same as `autoinit`, which here uses the primary context too."""

from jitcache.autoinit import context, device

__all__ = ["context", "device"]
