"""The PTX and SASS listings of a binary. `job` is what it was built from, or None if it was linked or loaded."""

from __future__ import annotations

import os
import re

from jitcache.building import pipeline
from jitcache.building.options import Job
from jitcache.building.recording import record
from jitcache.cache.storage import format
from jitcache.core import config
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.request import Request
from jitcache.errors import CompileError, UsageError
from jitcache.toolchain import options
from jitcache.toolchain.binary import binaries, disassembler
from jitcache.toolchain.cxx.text import readable


class Listing(str):
    """Text that shows itself without quotes, and in a notebook with colours."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from jitcache.building.display import listing_html

        return listing_html(self)


def sass(binary: Binary, job: Job | None) -> Listing:
    settings = config.settings()
    nvcc = job.request.nvcc if job else settings.nvcc
    images = [binary.image] if binary.target in ("cubin", "fatbin") else []
    images += binaries.fatbins_in(binary.image) if binary.target == "library" else ()
    if text := "".join(disassembler.sass(image, nvcc, settings.environ) or "" for image in images):
        return Listing(text)
    raise UsageError(
        f'this {binary.target} holds no machine code. For SASS, build a cubin for a real arch, such as "sm_90".'
    )


def ptx(result: BuildResult, job: Job | None) -> Listing:
    binary = result.binary
    if binary.target == "ptx":
        return Listing(readable(binary.image.rstrip(b"\0")))
    if binary.target not in ("cubin", "fatbin", "library"):
        raise UsageError(f'{binary.target} is made before PTX is. Build the source with target="ptx".')
    if job is None:
        raise UsageError(
            f"a PTX listing is built from source, and this {binary.target} was linked or loaded ready-made. "
            'Use .sass, or build the source with target="ptx".'
        )
    settings = config.settings()
    if binary.target == "library":
        return _ptx_of_library(result, job, settings)
    if kept := _kept_ptx(result, job, settings):
        if settings.record:  # `jitcache warm` then builds the listing too.
            for request in _ptx_requests(job.request, binary):
                record(request, settings.record)
        return Listing(readable(kept))
    _check_unchanged(result, job)
    requests = _ptx_requests(job.request, binary)
    rebuilt = [pipeline.run(job._replace(request=each), settings, exact=True) for each in requests]
    if any(each.origin == "compiled" for each in rebuilt):  # That took long enough for an editor to save a file.
        _check_unchanged(result, job)
    return Listing("\n".join(ptx(each, None) for each in rebuilt))


def _ptx_of_library(result: BuildResult, job: Job, settings: Settings) -> Listing:
    """The PTX of each of a library's sources. One whose PTX is no longer in the cache is compiled again."""
    from jitcache.building.libraries import object_jobs

    _check_unchanged(result, job)
    texts, tiers = [], pipeline.tiers_of(job, settings)
    for each in (each for each in object_jobs(job) if not each.request.is_plain_cxx):
        built = pipeline.run(each, settings, exact=True)
        kept = built.binary.ptx or tiers.stored_ptx(built.key)
        texts.append(kept or pipeline.run(each, settings, recompile="its PTX is not in the cache").binary.ptx)
    return Listing(readable(b"\n".join(texts)))


def _kept_ptx(result: BuildResult, job: Job, settings: Settings) -> bytes | None:
    """The PTX that the build itself made, if that is still available.

    Every build keeps its PTX, but only locally. PTX that is asked for also becomes an entry, so that bundles and
    remotes carry it to machines that cannot compile.
    """
    tiers, binary = pipeline.tiers_of(job, settings), result.binary
    # The image is part of the key, since the result key of a build that cannot be cached does not determine its code.
    entry_key, deadline = format.make_key([result.key, binary.image, "ptx"]), Deadline()
    if stored := tiers.fetch(entry_key, deadline):
        return binary.ptx or stored.binary.image
    if kept := binary.ptx or tiers.stored_ptx(result.key):
        description = {"name": os.path.basename(job.request.filename)}
        tiers.store(entry_key, binary._replace(image=kept, target="ptx", ptx=b""), description, deadline)
    return kept


def _check_unchanged(result: BuildResult, job: Job) -> None:
    """Raise if the job now gives other code, because a header, the compiler or the working directory has changed."""
    try:
        again = pipeline.run(job, config.settings())
    except CompileError:
        reason = "it no longer compiles"
    else:
        if again.key == result.key or again.binary.image == result.binary.image:
            return
        reason = again.miss_reason or "a header, the compiler or a setting differs"
    raise UsageError(
        f"the source no longer builds into this {result.binary.target} ({reason}), so its PTX would show other code. "
        "Build it again first, or use .sass, which reads the binary itself."
    )


def _ptx_requests(request: Request, binary: Binary) -> list[Request]:
    """A request for PTX for each arch that the source was compiled for."""
    kept: list[str] = []
    archs = list(request.arch)
    for option in options.expand(options.parse(request.options), []):
        if option.flag == "-gencode":
            archs += re.findall(r"arch=(compute_\w+)", option.value or "")
        elif option.flag not in options.ARCH_FLAGS:
            kept += option.words()
    by_number = {name.partition("_")[2]: name for name in archs or binary.arch.split(",")}
    return [request._replace(options=tuple(kept), arch=(name,), code=None, target="ptx") for name in by_number.values()]
