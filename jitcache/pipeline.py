"""`build`: with `job`, the one place where the toolchain and the cache meet.

request -> (memo | manifest | preprocess -> key -> entry | compile) -> artifact
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from . import config, gpu, intake, log
from .artifact import Artifact
from .cache import format
from .cache.layers import NOWHERE, layers_for
from .cache.manifest import Order
from .config import Settings
from .deadline import Deadline
from .errors import CompilerWarning
from .job import Job, memo
from .request import Prepared, Request, Workshop
from .toolchain import discovery, options

if TYPE_CHECKING:
    from .intake import Arch, CacheDir, Folders, Options, Source, StrPath


def build(
    source: Source,
    nvcc: StrPath = "nvcc",
    options: Options = None,
    keep: bool = False,
    no_extern_c: bool = False,
    arch: Arch = None,
    code: Arch = None,
    cache_dir: CacheDir = None,
    include_dirs: Folders = None,
    *,
    target: str = "cubin",
    backend: str | None = None,
    defines: Mapping[str, object] | None = None,
    headers: Mapping[str, str | bytes] | None = None,
    name_expressions: Iterable[str] = (),
    timeout: float | None = None,
) -> Artifact:
    """Compile CUDA C++, or fetch the result from the cache. Needs no GPU when the arch is known."""
    settings = config.settings()
    request = intake.make_request(
        source, nvcc, options, no_extern_c, arch, code, include_dirs, target, backend, defines, headers,
        name_expressions, settings, gpu.device_arch,
    )  # fmt: skip
    intake.check_timeout(timeout)
    return announce(obtain(request, cache_dir, Deadline(timeout), keep=keep))


def compile(
    source: Source,
    nvcc: StrPath = "nvcc",
    options: Options = None,
    keep: bool = False,
    no_extern_c: bool = False,
    arch: Arch = None,
    code: Arch = None,
    cache_dir: CacheDir = None,
    include_dirs: Folders = None,
    target: str = "cubin",
    *,
    backend: str | None = None,
    defines: Mapping[str, object] | None = None,
    headers: Mapping[str, str | bytes] | None = None,
    name_expressions: Iterable[str] = (),
    timeout: float | None = None,
) -> bytes:
    """The image that `build` gives."""
    return build(
        source, nvcc, options, keep, no_extern_c, arch, code, cache_dir, include_dirs, target=target, backend=backend,
        defines=defines, headers=headers, name_expressions=name_expressions, timeout=timeout,
    ).image  # fmt: skip


def announce(artifact: Artifact) -> Artifact:
    """Pass on what the compiler said, whether it said it just now or long ago."""
    if artifact.log:
        log.warn(f"{artifact.compiler} said:\n{artifact.log.rstrip()}", CompilerWarning)
    return artifact


def obtain(
    request: Request, cache_dir: CacheDir, deadline: Deadline, *, keep: bool = False, refresh: str | None = None,
    hit_only: bool = False, settings: Settings | None = None,
) -> Artifact:  # fmt: skip
    """Build a request. `refresh` is a reason to compile whatever the cache holds."""
    begun = time.perf_counter()
    settings = settings or config.settings()
    layers = NOWHERE if config.debugging else layers_for(cache_dir, settings)
    keep = keep or config.debugging
    if settings.record:
        from .recording import record

        record(request, settings.record)
    identity = (request, layers, _variables(settings, request.backend))
    artifact = None if keep or refresh else memo.get(identity, settings.environ, layers.local)
    if artifact is None:
        job = Job(order_for(request, settings), layers, settings, deadline, identity, len(request.source))
        refresh = refresh or ("keep=True needs a compile" if keep else None)
        artifact = job.run(lambda shop: _prepare(request, shop), keep=keep, refresh=refresh, hit_only=hit_only)
    return artifact._replace(seconds=time.perf_counter() - begun, recipe=(request, cache_dir))


def _prepare(request: Request, shop: Workshop) -> Prepared:
    from . import threads

    if request.backend == "nvrtc":
        with threads.no_fork:
            from .toolchain import nvrtc

        return nvrtc.NvrtcBuild(request, shop)
    discovery.require_nvcc(request.nvcc, shop.environ)  # Before the imports, which a machine without one never needs.
    with threads.no_fork:
        from .toolchain import nvcc

    return nvcc.prepare(request, shop)


Variables = tuple[tuple[str, str], ...]
_last_variables: tuple[Settings, str, tuple[Variables, Variables]] | None = None


def _variables(settings: Settings, backend: str) -> tuple[Variables, Variables]:
    """The variables that add flags, and those that say where things are."""
    global _last_variables
    last = _last_variables
    if last and last[0] is settings and last[1] == backend:
        return last[2]
    environ = settings.environ
    flags, places = [], [(name, environ[name]) for name in options.TOOL_VARIABLES[backend] if environ.get(name)]
    if backend == "nvcc":
        places += [(name, environ[name]) for name in options.SEARCH_VARIABLES if environ.get(name)]
        for name in options.FLAG_VARIABLES:
            if value := environ.get(name, "").strip():  # conda's activation script puts its host compiler here.
                places.append((name, value))
                flags.append((name, re.sub(r"(?:-ccbin|--compiler-bindir)[= ]\S+", "", value).strip()))
    _last_variables = last = (settings, backend, (tuple(pair for pair in flags if pair[1]), tuple(places)))
    return last[2]


def order_for(request: Request, settings: Settings) -> Order:
    topic = format.make_key([request.source])
    portable, defines, folders = options.portable(request)
    about = {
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
    flags, places = _variables(settings, request.backend)
    if macros := [value or "" for flag, value in options.parse(request.options) if flag == "-D"]:
        # Unlike one of `defines`, a -D reaches every header, and a -D from a variable or a wrapper overrides it.
        spelling = ("the -D options", " ".join(macros))
        flags, places = (*flags, spelling) if flags else (), (*places, spelling)
    return Order(
        key=format.make_key([topic, format.dump(about)]),
        topic=topic,
        about=about,
        roots=options.roots(request, settings.environ),
        flags=dict(flags),
        places=dict(places),
        locate=locator(request.nvcc),
        native=request.native,
    )


def locator(nvcc: str | None) -> Callable[[str, Mapping[str, str]], str | None]:
    return lambda question, environ: discovery.locate(question, nvcc, environ)
