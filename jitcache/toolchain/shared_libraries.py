"""Finding the libraries that host code is linked with, when it is built and when it is loaded."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping

from jitcache.toolchain import discovery

_SYSTEM_FOLDERS = ("/usr/local/lib", f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib")


def toolkit_folders(toolkit: str) -> list[str]:
    """The folders in which a toolkit has its libraries."""
    names = ("lib64", "lib", f"targets/{os.uname().machine}-linux/lib", "targets/sbsa-linux/lib")
    return list(filter(os.path.isdir, (os.path.join(toolkit, name) for name in names)))


def link_folders(own: Iterable[str], toolkit: list[str], environ: Mapping[str, str]) -> list[str]:
    """The folders to search when linking, in the order in which those of the headers are searched."""
    stubs = (os.path.join(folder, "stubs") for folder in toolkit)
    listed = filter(None, environ.get("LIBRARY_PATH", "").split(os.pathsep))
    return [*own, *toolkit, *stubs, *listed, *_SYSTEM_FOLDERS, *discovery.library_wheels("lib")]


def candidates(name: str, folders: Iterable[str]) -> Iterator[str]:
    """The paths to try for `-lNAME`, in order. In one of NVIDIA's wheels, a library's name ends with its version."""
    wheels = discovery.library_wheels("lib")
    for folder in folders:
        names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        if folder in wheels:
            names += sorted((each for each in os.listdir(folder) if each.startswith(f"lib{name}.so.")), key=len)
        yield from (os.path.join(folder, each) for each in names)


def find_for_link(name: str, folders: Iterable[str]) -> str | None:
    """The file for `-lNAME`."""
    return next(filter(os.path.isfile, candidates(name, folders)), None)


def load_folders(nvcc: str | None, environ: Mapping[str, str]) -> Iterator[str]:
    """The folders to search when loading. Wheels come before toolkits, since torch would load their copies later."""
    yield from discovery.library_wheels("lib")
    from jitcache.toolchain.toolkit import toolkit_of

    if compiler := discovery.find_nvcc(nvcc, environ):
        yield from toolkit_folders(toolkit_of(compiler))
    for toolkit, _ in discovery.installations(environ):
        yield from toolkit_folders(toolkit)
    yield from filter(None, environ.get("LIBRARY_PATH", "").split(os.pathsep))
