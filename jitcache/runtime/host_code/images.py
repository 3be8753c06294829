"""Loading a shared library from memory, with the libraries that it needs. This imports nothing of CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator

from jitcache.errors import ToolchainError

#: Every C++ program has these, and the system's loader finds them.
_SYSTEM_LIBRARIES = ("libc.", "libm.", "libstdc++.", "libgcc_s.", "libdl.", "librt.", "libpthread.", "ld-linux")

_serial_numbers = itertools.count(2)
#: The checksum of each shared library of the user's that has been loaded, by its name.
_own_libraries: dict[str, int] = {}


def load_needed(names: Iterable[str], folders: Callable[[], Iterable[str]], own_folders: Iterable[str]) -> None:
    """Load the libraries that another needs, from the user's `own_folders` or else from `folders`."""
    for name in names:
        if not name.startswith(_SYSTEM_LIBRARIES):
            _load(name, folders, own_folders)


def _load(name: str, folders: Callable[[], Iterable[str]], own_folders: Iterable[str]) -> None:
    """Load a library, unless the process has one of that name already, as it may through torch."""
    if own := _first_file(name, own_folders):
        with open(own, "rb") as file:
            digest = zlib.crc32(file.read())
        if _own_libraries.setdefault(name, digest) != digest:
            raise ToolchainError(
                f"this process has loaded another {os.path.basename(name)}, and can have only one. "
                f"Restart it to use {own} as it is now."
            )
    with contextlib.suppress(OSError):
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        return
    if path := own or _first_file(name, folders()):
        ctypes.CDLL(path)


def _first_file(name: str, folders: Iterable[str]) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)), None)


@contextlib.contextmanager
def in_memory(image: bytes) -> Iterator[str]:
    """A path from which the image can be loaded during the block. The loader knows it by that path ever after."""
    with open(os.memfd_create("jitcache-library"), "wb") as file:
        file.write(image)
        file.flush()
        # The loader takes a path that it has seen for the same library, so each spells the folder its own way.
        detour = "".join("./" if digit == "1" else "/" for digit in f"{next(_serial_numbers):b}")
        yield f"{os.path.realpath('/proc/self')}/fd/{detour}{file.fileno()}"


def reason_of(problem: OSError) -> str:
    """What the loader said, without a path from `in_memory`."""
    return str(problem).split(": ", 1)[-1] if str(problem).startswith("/proc/") else str(problem)


def set_flags(opened: ctypes.CDLL, keeps_default_stream: bool, has_state: bool) -> None:
    """Tell a library's support.cpp what its link has shown."""
    ctypes.c_bool.in_dll(opened, "jitcache_keeps_default_stream").value |= keeps_default_stream
    ctypes.c_bool.in_dll(opened, "jitcache_has_state").value = has_state
