"""The files that an NVRTC build depends on, and the checks that its result is the one that its key describes."""

from __future__ import annotations

import os

from jitcache.core import scratch
from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.toolchain import discovery
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.nvrtc.preprocess import Unit
from jitcache.toolchain.search import file_stamp, under_roots


def find_dependencies(unit: Unit) -> Dependencies:
    """The headers that the scan found or looked for, the libraries, and the files that options name."""
    context = unit.context
    headers = unit.scan.search.dependencies(context.folder)
    tool_searches = [
        (name, discovery.locate(name, unit.request.nvcc, context.environ)) for name in ("libnvrtc", "nvcc")
    ]
    # If headers are installed beside NVRTC later, they will be preferred to those that are used now.
    preferred = os.path.join(os.path.dirname(os.path.dirname(unit.nvrtc.path)), "include", "cuda_fp16.h")
    not_installed = [] if os.path.exists(preferred) else [RootedPath(None, preferred)]
    return headers._replace(
        files=(*headers.files, *(RootedPath(None, path) for path in (*unit.options.files, *unit.flag_files))),
        system_absent=(*headers.system_absent, *not_installed),
        tools=(*unit.libraries, *under_roots(headers.system_files, context.roots)),
        copies=unit.names.copies,
        tool_searches=(*tool_searches, *discovery.pycuda_searches(headers, discovery.pycuda_headers())),
        pinned=unit.pinned or unit.has_toolkit_as_root,
    )


def headers_unchanged(unit: Unit) -> bool:
    """Whether no file of the user's has appeared, vanished or been edited since the scan."""
    search = unit.scan.search
    try:
        return (
            all(search.exists(at) == existed for at, existed in search.checked.items() if not at.system)
            and all(file_stamp(path) == stamp for path, stamp in unit.stamps)
            and all(scratch.read(search.path(at)) == data for at, data in unit.scan.user_headers.items())
        )
    except OSError:
        return False


def leaks_path(unit: Unit, ptx: bytes) -> bool:
    """Whether a path that the key lacks reached the binary, through a macro that the scan did not recognise."""
    if unit.pinned:
        return False
    paths = [*filter(None, [unit.request.path]), *map(unit.scan.search.path, unit.scan.headers_on_disk)]
    return any(", ".join(map(str, encode(path))).encode() in ptx for path in paths)  # PTX lists a string's bytes.
