"""Translating a request into the `CacheQuery` by which its manifest is found."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jitcache.cache.manifest.query import CacheQuery
from jitcache.cache.storage import format
from jitcache.core import codec
from jitcache.core.config import Settings
from jitcache.core.dependencies import ASK_SCRIPTS
from jitcache.core.request import Request
from jitcache.toolchain import discovery, options

Variables = tuple[tuple[str, str], ...]


@functools.lru_cache(maxsize=4)
def variables(settings: Settings, backend: str) -> tuple[Variables, Variables]:
    """The environment variables that affect a backend: those that add flags, and those that say where things are."""
    environ = settings.environ
    flags, paths = [], [(name, environ[name]) for name in options.TOOL_VARIABLES[backend] if environ.get(name)]
    if backend == "nvcc":
        paths += [(name, environ[name]) for name in options.SEARCH_VARIABLES if environ.get(name)]
        for name in options.FLAG_VARIABLES:
            if value := environ.get(name, "").strip():
                # conda's activation script names its host compiler here. That is a path, and not a flag.
                paths.append((name, value))
                flags.append((name, re.sub(r"(?:-ccbin|--compiler-bindir)[= ]\S+", "", value).strip()))
    return tuple(pair for pair in flags if pair[1]), tuple(paths)


def for_request(request: Request, settings: Settings) -> CacheQuery:
    source_key, texts = format.make_key([request.source]), (request.source, *(text for _, text in request.headers))
    portable, defines, folders = options.without_paths(request)
    # The manifest's key is made from this, so a change to it would hide every stored manifest.
    description = {
        "name": os.path.basename(request.filename),
        "given_as": "a file" if request.path else "text",
        "options": portable,
        "folders": folders,
        "defines": defines,
        "headers": {name: format.make_key([text]) for name, text in request.headers},
        "name_expressions": list(request.name_expressions),
        "arch": ",".join(request.arch),
        "code": request.code,
        "target": request.target,
        "backend": request.backend,
        "no_extern_c": request.no_extern_c,
    }
    compiler_variables = variables(settings, request.backend)
    if request.target == "object":
        flag_words = (*portable, *(value for _, value in compiler_variables[0]))
        description["cpu"] = _cpu() if any("=native" in word for word in flag_words) else os.uname().machine
    flags, paths = map(dict, compiler_variables)
    if macros := [value or "" for flag, value in options.parse(request.options) if flag == "-D"]:
        # The description spells a plain -D like one of `defines`. They can differ: a -D reaches every header, and a
        # -D from a variable or a wrapper script overrides it.
        paths["the -D options"] = " ".join(macros)
        if flags:
            flags["the -D options"] = " ".join(macros)
    return CacheQuery(
        key=_key(source_key, description),
        source_key=source_key,
        description=description,
        roots=options.roots(request, settings.environ),
        flag_variables=flags,
        path_variables=paths,
        locate=locator(request),
        native=request.native,
        named_folders=_named_folders(texts, [*portable, *flags.values()]),
        compiler_variables=compiler_variables,
        texts=texts,
    )


@functools.cache
def _cpu() -> str:
    """A name for what `-march=native` stands for on this machine."""
    with open("/proc/cpuinfo") as file:
        first = itertools.takewhile(str.strip, file)
        lines = [line for line in first if line.startswith(("model", "flags", "Features", "CPU part"))]
    return f"{os.uname().machine} {format.make_key(lines)}"


def _named_folders(texts: Iterable[str], flags: list[str]) -> dict[str, str]:
    """Each absolute path in the flags or in an `#include` of these texts, and the folder that holds it."""
    paths = []
    for flag in (each for each in flags if "/" in each):
        paths += re.findall(r"(?:^|[\s=,@]|-I)(/[^\s,]+)", flag) + re.findall(r"^[^/]*=(/.*)", flag)
    for text in texts:
        paths += re.findall(r'include\s*["<](/[^">\n]+)', text) if '"/' in text or "</" in text else ()
    folders = (folder.rstrip("/") for path in paths for folder in (path, os.path.dirname(path)))
    return {f"named{index}": folder for index, folder in enumerate(folders) if folder}


def _key(source_key: str, description: Mapping[str, Any]) -> str:
    return format.make_key([source_key, codec.dump(description)])


def varied(query: CacheQuery, changes: Mapping[str, Any]) -> CacheQuery:
    """The query of a request that differs in these members of its description."""
    description = {**query.description, **changes}
    return query._replace(key=_key(query.source_key, description), description=description)


def locator(request: Request | None) -> Callable[[str, Mapping[str, str]], str | None]:
    """The `CacheQuery.locate` of a request, or with None, that of a link."""

    def locate(question: str, environ: Mapping[str, str]) -> str | None:
        if question == ASK_SCRIPTS and request:
            from jitcache.toolchain import ask_wrappers

            return ask_wrappers.answer(request, environ)
        return discovery.locate(question, request.nvcc if request else None, environ)

    return locate
