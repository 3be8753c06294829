"""Recordings: the requests that `JITCACHE_RECORD` writes down, and that `jitcache warm` builds again elsewhere.

A recording is a JSON Lines file. Each line is an object with `version`, `cwd`, and the fields of `Request`, among which
`defines` and `headers` are objects.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from types import NoneType
from typing import Any

from jitcache.core import log
from jitcache.core.lru import LruCache
from jitcache.core.request import Request
from jitcache.errors import UsageError
from jitcache.toolchain import discovery, options

VERSION = 1
#: The JSON types that each member of a line may have. The items of an array are strings.
_MEMBERS = {
    **dict.fromkeys(("cwd", "source", "target", "backend"), (str,)),
    **dict.fromkeys(("path", "code", "nvcc"), (str, NoneType)),
    **dict.fromkeys(("options", "arch", "include_dirs", "name_expressions"), (list,)),
    **dict.fromkeys(("defines", "headers"), (dict,)),
    **dict.fromkeys(("no_extern_c", "native"), (bool,)),
}
_NOT_A_REQUEST = "it is not a request that JITCACHE_RECORD wrote"

#: The recording's path and the request's hash, for each line that this process has written.
_written: LruCache[tuple[str, int], bool] = LruCache(100_000)


def record(request: Request, path: str) -> None:
    """Append a request to the recording at `path`, unless this process already has. Never raises."""
    mark = (path, hash(request))
    if _written.get(mark) and os.path.exists(path):
        return
    try:
        fields = request._asdict() | {"defines": dict(request.defines), "headers": dict(request.headers)}
        line = json.dumps({"version": VERSION, "cwd": os.getcwd(), **fields}).encode() + b"\n"
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "ab", buffering=0) as file:  # One write, so that processes' lines do not mix.
            file.write(line)
    except OSError as problem:
        log.warn_about_cache(path, f"JITCACHE_RECORD names {path}, which cannot be written ({problem.strerror}).")
        return
    _written.put(mark, True)


def _relocated(path: str, recorded_in: str) -> str:
    """Translate a recorded path to the working directory if the file exists there. Otherwise keep its old location."""
    there = os.path.join(recorded_in, path)
    relative = os.path.relpath(there, recorded_in) if os.path.isabs(path) else path
    if (not os.path.isabs(path) or not relative.startswith("..")) and os.path.exists(relative):
        return os.path.abspath(relative) if os.path.isabs(path) else path
    return there


def _parse(text: str) -> dict[str, Any]:
    """One line, validated. Raises `UsageError`."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        raise UsageError(_NOT_A_REQUEST) from None
    if not isinstance(line, dict) or "version" not in line:
        raise UsageError(_NOT_A_REQUEST)
    if line["version"] != VERSION:
        raise UsageError(
            f"its format is version {line['version']}, and this jitcache reads {VERSION}. Upgrade jitcache"
        )
    for name, kinds in _MEMBERS.items():
        value = line.get(name, ...)
        items = value if isinstance(value, list) else ()
        if not isinstance(value, kinds) or not all(isinstance(item, str) for item in items):
            raise UsageError(_NOT_A_REQUEST)
    return line


def _arguments(line: dict[str, Any]) -> dict[str, Any]:
    from pathlib import Path

    cwd = line["cwd"]
    path = line["path"] and _relocated(line["path"], cwd)
    return {
        "source": Path(path) if path else line["source"],
        "options": options.with_folders(line["options"], lambda folder: _relocated(folder, cwd)),
        "include_dirs": [_relocated(folder, cwd) for folder in line["include_dirs"]],
        "arch": line["arch"] or None,
        "native": line["native"],
        "nvcc": line["nvcc"] if line["nvcc"] and discovery.which(line["nvcc"], os.environ.get("PATH", "")) else "nvcc",
        **{
            name: line[name]
            for name in ("code", "target", "backend", "no_extern_c", "defines", "headers", "name_expressions")
        },
    }


def read(path: str) -> Iterator[dict[str, Any] | UsageError]:
    """For each line, the arguments of `build` and whether the arch was the GPU's (`native`), or an error."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    try:
                        yield _arguments(_parse(text))
                    except UsageError as problem:
                        yield UsageError(f"{path}, line {number}: {problem}")
    except OSError as problem:
        raise UsageError(f"the recording {path} cannot be read: {problem.strerror}") from None
