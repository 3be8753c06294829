"""Writing the source and the in-memory headers to files, for the compiler and for debuggers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.core.request import SOURCE_NAME, Request
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx.text import encode, line_directive


class FileNames(NamedTuple):
    """The names that diagnostics and debug information use for the source and the in-memory headers."""

    source: str
    #: By the name under which each header is included.
    headers: Mapping[str, str]
    #: The files that were written so that a debugger can open those names.
    copies: tuple[str, ...] = ()


def name_files(request: Request, context: BuildContext, *, debug: bool) -> FileNames:
    """Name the request's texts. With `debug`, each text that has no file is copied to one that outlives the build."""
    if not debug:
        return FileNames(request.filename, {name: name for name, _ in request.headers})
    copies = {os.path.join("include", name): encode(text) for name, text in request.headers}
    if not (request.path and os.path.isfile(request.path)) or '"' in request.path:  # PTX cannot escape a quote.
        copies[SOURCE_NAME] = encode(request.source)
    folder = context.persist(copies) if copies else ""
    source = os.path.join(folder, SOURCE_NAME) if SOURCE_NAME in copies else request.filename
    headers = {name: os.path.join(folder, "include", name) for name, _ in request.headers}
    return FileNames(source, headers, tuple(os.path.join(folder, name) for name in copies))


def write_headers(request: Request, names: FileNames, parent: str) -> list[str]:
    """Write the in-memory headers below `parent`, in place of any earlier ones. Returns the include folders to add.

    NVRTC could take them in memory, but as files they are searched for in the same order by both compilers.
    """
    folder = os.path.join(parent, "include")
    scratch.remove(folder)
    for name, text in request.headers:
        scratch.write(os.path.join(folder, name), encode(line_directive(names.headers[name]) + text + "\n"))
    return [folder] if request.headers else []
