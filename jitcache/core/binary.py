"""What a build produces."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from jitcache.core.kernel import Kernels

Origin = Literal["compiled", "memory", "disk", "remote"]


class Binary(NamedTuple):
    """A compiler's or linker's output, with what was read from it. `Artifact` documents the fields for users."""

    image: bytes
    target: str
    arch: str
    kernels: Kernels
    names: Mapping[str, str]
    log: str = ""
    compiler: str = ""
    state: tuple[str, ...] = ()
    #: The PTX from which the compiler assembled a cubin or fatbin, for every arch. Empty where it is not available.
    ptx: bytes = b""


class BuildResult(NamedTuple):
    """A binary with its result key, and where this call found it."""

    binary: Binary
    key: str
    origin: Origin = "compiled"
    miss_reason: str | None = None
    #: The digest of each of the user's files that the build read, by root and path. Empty if it has no manifest.
    user_files: Mapping[tuple[str, str], str] = {}
    #: Whether `binary` is only an outline or one kernel of the binary that has this key. See `building.part_store`.
    is_partial: bool = False
