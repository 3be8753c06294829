"""What a build may ask of the GPU. The runtime is imported only when it asks, which keeps it off the path of a hit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence


@functools.cache
def _ask_for_arch() -> Callable[[], str]:
    """Import once, since an import statement would add a microsecond to every hit."""
    from jitcache.runtime.cuda.attributes import arch_name
    from jitcache.runtime.cuda.context import current_arch

    return lambda: arch_name(current_arch())


def device_arch() -> str:
    """The current device's arch, as in `sm_90`."""
    return _ask_for_arch()()


def device_name() -> str:
    """The current device's model. Like `device_arch`, it creates no context."""
    from jitcache.runtime.cuda.context import current_ordinal
    from jitcache.runtime.cuda.device import Device

    return Device(current_ordinal()).name()


def driver_version() -> str:
    """The newest CUDA version that the driver supports, as in `13.0`."""
    from jitcache.runtime.cuda import api, context

    return api.version_text(context.driver_version())


def link(parts: Sequence[tuple[str, bytes, str]], arch: str, options: Mapping[int, int]) -> tuple[bytes, str]:
    """Link with the driver, and return the cubin and the log. The keys of `options` are values of `CUjit_option`."""
    from jitcache.runtime.cuda.linker import link_with_driver

    return link_with_driver(parts, arch=arch, options=options, verbose=True)
