"""Indexing large headers in a Python process of its own.

That takes nearly as long as compiling them. On a thread it would hold the GIL, which the rest of the build needs.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from jitcache.core import log, scratch
from jitcache.core.deadline import Deadline
from jitcache.errors import ToolchainError
from jitcache.toolchain import process
from jitcache.toolchain.trimming import index

#: Less text than this is indexed in about the time that Python takes to start.
_MIN_BYTES = 512 << 10
#: The folder that holds the package.
_ROOT = os.path.abspath(os.path.join(__file__, "../../../.."))
# The package may have been upgraded since this process imported it, so the program checks the version of its indexes.
_PROGRAM = """
import gc, os, sys
gc.disable()
root, version, *paths = sys.argv[1:]
sys.path.append(root)
from jitcache.toolchain.trimming import index, indexing
assert index.VERSION == int(version)
for path in paths:
    with open(path, "rb") as header, open(path + ".index", "wb") as output:
        output.write(index.encode(indexing.make_index(header.read())))
os._exit(0)
"""


def _can_start_python() -> bool:
    """Whether `sys.executable` is an interpreter, and not a program that has Python built in."""
    return os.path.basename(sys.executable or "").startswith("python") and not getattr(sys, "frozen", False)


def encoded_indexes(
    headers: Sequence[bytes], environ: Mapping[str, str], folder: str, deadline: Deadline
) -> dict[bytes, bytes]:
    """The encoded index of each header. It is empty if the headers are not worth a process, or if that fails."""
    if sum(map(len, headers)) < _MIN_BYTES or not _can_start_python():
        return {}
    python = [sys.executable, "-I", "-S", "-X", f"pycache_prefix={sys.pycache_prefix or ''}"]
    python += ["-B"] if sys.dont_write_bytecode else []
    try:
        paths = [scratch.write(f"{folder}/indexing/{number}", marked) for number, marked in enumerate(headers)]
        result = process.run([*python, "-c", _PROGRAM, _ROOT, str(index.VERSION), *paths], environ, folder, deadline)
        if not result.status:
            return {marked: scratch.read(path + ".index") for marked, path in zip(headers, paths, strict=True)}
        problem = result.stderr
    except (OSError, ToolchainError) as error:
        problem = str(error)
    log.debug("another process could not index the headers: %s", problem)
    return {}
