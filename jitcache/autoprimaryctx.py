"""The same as `autoinit`. Unlike PyCUDA's, jitcache's `autoinit` already uses the primary context."""

from jitcache.autoinit import context, device

__all__ = ["context", "device"]
