"""Recordings: the requests that `JITCACHE_RECORD` writes down, and that `jitcache warm` builds again elsewhere.

A recording is a JSON Lines file. Each line is an object with `version`, `cwd`, and the fields of `Request`, among which
`defines` and `headers` are objects. The line of a torch extension has `extension` and `is_quick` in their place.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jitcache.cache.storage.format import version_refusal
from jitcache.core import codec, log
from jitcache.core.lru import LruCache
from jitcache.core.request import Request
from jitcache.errors import UsageError
from jitcache.toolchain import options

#: A line has the lowest version that can hold it: 2 for a library, with `more_sources`, and 3 for an extension.
VERSION = 3

#: The recording's path and the request's hash, for each line that this process has written.
_written: LruCache[tuple[str, int], bool] = LruCache(100_000)


def record(request: Request, path: str) -> None:
    """Append a request to the recording at `path`, unless this process already has. Never raises."""

    def fields() -> dict[str, Any]:
        found = request._asdict() | {"defines": dict(request.defines), "headers": dict(request.headers)}
        if request.target != "library":
            del found["more_sources"]
        return found

    _append(path, hash(request), 2 if request.target == "library" else 1, fields)


def record_extension(extension: Mapping[str, Any], is_quick: bool, path: str) -> None:
    """Like `record`, for the fields of a torch extension, with whether it took the quick path."""
    _append(path, hash(repr(extension)), 3, lambda: {"extension": extension, "is_quick": is_quick})


def _append(path: str, identity: int, version: int, fields: Callable[[], Mapping[str, Any]]) -> None:
    mark = (path, identity)
    if _written.get(mark) and os.path.exists(path):
        return
    try:
        line = codec.dump({"version": version, "cwd": os.getcwd(), **fields()}) + b"\n"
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


def _arguments(text: str) -> dict[str, Any]:
    """The arguments of `build` in one line. Raises `UsageError`."""
    try:
        line = codec.load(dict[str, Any], text)
        if (version := codec.convert(int, line.get("version"))) not in range(1, VERSION + 1):
            raise UsageError(version_refusal(version, VERSION))
        cwd = codec.convert(str, line.get("cwd"))
        if version == 3:
            extension = codec.convert(dict[str, Any], line.get("extension"))
            for name in ("paths", "include_dirs"):
                extension[name] = [_relocated(each, cwd) for each in codec.convert(list[str], extension.get(name))]
            return {"extension": extension, "is_quick": bool(line.get("is_quick"))}
        defines, headers = (codec.convert(dict[str, Any], line.get(name)) for name in ("defines", "headers"))
        request = codec.convert(Request, line | {"defines": [], "headers": []})
    except codec.MalformedRecord:
        raise UsageError("it is not a request that JITCACHE_RECORD wrote") from None
    has_nvcc = request.nvcc and shutil.which(request.nvcc)
    sources = [Path(_relocated(path, cwd)) if path else text for text, path in request.sources]
    return {
        "source": sources if request.more_sources else sources[0],
        "options": options.with_folders(request.options, lambda folder: _relocated(folder, cwd)),
        "include_dirs": [_relocated(folder, cwd) for folder in request.include_dirs],
        "arch": list(request.arch) or None,
        "nvcc": request.nvcc if has_nvcc else "nvcc",
        "defines": defines,
        "headers": headers,
        **{name: line[name] for name in ("native", "code", "target", "backend", "no_extern_c", "name_expressions")},
    }


def read(path: str) -> Iterator[dict[str, Any] | UsageError]:
    """For each line, the arguments of `build` and whether the arch was the GPU's (`native`), or an error.

    A torch extension gives the arguments of `record_extension`.
    """
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    try:
                        yield _arguments(text)
                    except UsageError as problem:
                        yield UsageError(f"{path}, line {number}: {problem}")
    except OSError as problem:
        raise UsageError(f"the recording {path} cannot be read: {problem.strerror}") from None
