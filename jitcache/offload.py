"""A build on an executor's worker, whose result lands in the caller's cache.

The worker builds into an empty cache and sends its records back. The caller adds them and builds as usual, so a
worker that saw other headers or another compiler costs a compile, and never gives a wrong binary.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from . import config, pipeline, scratch
from .artifact import Artifact
from .cache import entry, eviction, manifest
from .cache.disk import DiskStore
from .cache.format import KINDS, Kind
from .cache.layers import layers_for
from .deadline import Deadline
from .intake import CacheDir
from .request import Request
from .toolchain import options

_VARIABLES = (*options.FLAG_VARIABLES, *options.SEARCH_VARIABLES)


class Parcel(NamedTuple):
    request: Request
    timeout: float | None
    reason: str
    variables: dict[str, str]
    #: Dask would take two equal parcels for one task, though a header may have changed between them.
    nonce: bytes


class Delivery(NamedTuple):
    artifact: Artifact
    records: list[tuple[Kind, str, bytes]]


def pack(request: Request, timeout: float | None, reason: str) -> Parcel:
    """A request that does not depend on the worker's working directory or flag variables."""
    folders = tuple(os.path.join(os.getcwd(), folder) for folder in request.include_dirs)
    request = request._replace(options=options.with_absolute_paths(request.options), include_dirs=folders)
    environ = config.settings().environ
    return Parcel(
        request, timeout, reason, {name: environ[name] for name in _VARIABLES if name in environ}, os.urandom(8)
    )


def work(parcel: Parcel) -> Delivery:
    own = config.settings()
    settings = own._replace(
        environ={name: value for name, value in own.environ.items() if name not in _VARIABLES} | parcel.variables,
        disable_cache=False, require_hit=False, record=None, readonly_dirs=(), max_size=config.DEFAULT_MAX_SIZE,
    )  # fmt: skip
    with scratch.temporary_folder() as folder:
        artifact = pipeline.obtain(parcel.request, folder, Deadline(parcel.timeout), settings=settings)
        store = DiskStore(folder)
        kinds: dict[str, Kind] = {str(kind): kind for kind in KINDS if kind != "tools"}
        found = [(kinds[item.kind], item.key) for item in eviction.scan(store.base) if item.kind in kinds]
        records = [(kind, key, content) for kind, key in found if (content := store.get(kind, key))]
    reason = parcel.reason if artifact.origin == "compiled" else None
    return Delivery(artifact._replace(miss_reason=reason, recipe=None), records)


def receive(delivery: Delivery, request: Request, cache_dir: CacheDir, deadline: Deadline) -> Artifact:
    layers = layers_for(cache_dir, config.settings())
    theirs = delivery.artifact._replace(recipe=(request, cache_dir))
    if layers.local is None:
        return theirs
    for kind, key, content in delivery.records:
        if kind == "manifests":
            manifest.add(key, manifest.parse(content), layers)
        elif kind == "entries":
            if artifact := entry.decode(key, content, "compiled"):
                layers.store(artifact, entry.about(content), deadline)
        else:
            layers.local.put(kind, key, content)
    ours = pipeline.obtain(request, cache_dir, deadline)
    return theirs if ours.key == theirs.key and ours.origin != "compiled" else ours
