"""Loading ready-made binaries into the current context."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from jitcache.building import gpu
from jitcache.building.arguments import StrPath
from jitcache.building.artifact import Artifact, artifact_of, read_artifact_or_image
from jitcache.core import log
from jitcache.core.binary import BuildResult
from jitcache.errors import Error
from jitcache.modules.module import Module
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.cuda.loading import check_loadable, is_rejected_image
from jitcache.toolchain import arch as archs


def load(binary: Artifact | bytes | bytearray | memoryview | StrPath) -> Module:
    """Load an artifact, a cubin, PTX or a fatbin into the current context, if this machine has a GPU.

    Args:
        binary: An artifact, the bytes or the path of a binary or of a file that `Artifact.save` wrote, or PTX text.
            In a bare binary, only mangled kernels have known parameter types.

    Returns:
        The loaded module.

    Raises:
        UsageError: It cannot be read, is damaged or from a later release, or is not a binary that the driver loads.
        Error: The driver refuses it, as when it is for another GPU.
    """
    artifact = read_artifact_or_image(binary)
    if isinstance(artifact, bytes):
        from jitcache.cache.storage.format import make_key
        from jitcache.toolchain.binary import describe

        artifact = artifact_of(BuildResult(describe.from_image(artifact), make_key([artifact]), "memory"))
    check_loadable(artifact.target)
    module = Module(artifact)
    if has_gpu():
        warn_if_newer(artifact)
        module.load()
    return module


def module_from_file(filename: str | os.PathLike[str]) -> Module:
    """Load the cubin, PTX or fatbin in the file `filename`. The result and the errors are those of `load`."""
    from pathlib import Path

    return load(Path(filename))


def module_from_buffer(
    buffer: Any,
    options: Iterable[tuple[int, int]] = (),
    message_handler: Callable[[bool, str, str], object] | None = None,
) -> Module:
    """Load a cubin, PTX or fatbin from memory into the current context.

    Args:
        buffer: The binary's bytes, or PTX text.
        options: `(jit_option, value)` pairs, with which the driver assembles PTX.
        message_handler: Called with whether loading succeeded, the log, and the errors.

    Returns:
        The loaded module.

    Raises:
        LinkError: There are options, and the PTX cannot be assembled with them.
        Error: Whatever `load` raises.
    """
    image = buffer.encode() if isinstance(buffer, str) else bytes(memoryview(buffer))
    chosen, messages = dict(options), ""
    try:
        if chosen and b"\0" not in image.rstrip(b"\0"):  # Only PTX is text, and only PTX takes options.
            from jitcache.runtime.cuda.linker import link_with_driver

            image, messages = link_with_driver([("ptx", image, "buffer")], arch=gpu.device_arch(), options=chosen)
        module = load(image)
    except Error as problem:
        if message_handler:
            message_handler(False, messages, str(problem))
        raise
    if message_handler:
        message_handler(True, messages, "")
    return module


def warn_if_newer(artifact: Artifact) -> None:
    device = gpu.device_arch()
    if artifact.arch not in ("", device) and min(map(archs.number, artifact.arch.split(","))) > archs.number(device):
        log.warn(
            f"this module is built for {artifact.arch}, which is newer than the GPU ({device}). "
            "Leave out arch= to build for it."
        )


def load_or_rebuild(module: Module, rebuild: Callable[[str], Artifact]) -> None:
    """Load a module. If its binary came from a cache and the driver rejects it, load what `rebuild(reason)` makes.

    On a machine with no GPU this does nothing, and the first launch says what is missing.
    """
    if not has_gpu():
        return
    warn_if_newer(module.artifact)
    try:
        module.load()
    except Error as rejection:
        if not is_rejected_image(rejection) or module.artifact.origin == "compiled":
            raise
        try:
            module.artifact = rebuild("the driver rejected the cached binary")
        except Error:
            raise rejection from None
        module.load()
