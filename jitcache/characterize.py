"""PyCUDA's `characterize`: facts about the platform and the device."""

from jitcache.arrays.characterize import has_double_support, has_stack, platform_bits, sizeof

__all__ = ["has_double_support", "has_stack", "platform_bits", "sizeof"]
