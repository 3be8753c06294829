"""Adding another cache's records to the local folder."""

from __future__ import annotations

import contextlib

from jitcache.cache.manifest.variant import add_variants, decode_manifest
from jitcache.cache.storage.bundle import BUNDLED_KINDS, Bundle
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.format import Kind
from jitcache.errors import UsageError


def add_record(store: DiskStore, kind: Kind, key: str, content: bytes, is_imported: bool = False) -> bool:
    """Write a record, and return whether that worked. A manifest is merged with the one that is there."""
    if kind == "manifests":
        return add_variants(store, key, [each._replace(is_imported=is_imported) for each in decode_manifest(content)])
    return store.put(kind, key, content)


def import_bundle(path: str, store: DiskStore, secret: bytes | None) -> int:
    """Add a bundle to a cache folder, and return its number of entries. All of it is checked before any is written."""
    with contextlib.closing(Bundle(path, secret)) as bundle:
        if bundle.size > store.max_size:
            raise UsageError(
                f"the bundle {path} is refused: it is too large for this cache ({bundle.size} bytes). "
                "Raise JITCACHE_MAX_SIZE."
            )
        records = [(kind, key) for kind in BUNDLED_KINDS for key in bundle.keys(kind)]
        for kind, key in records:
            bundle.read(kind, key)
        for kind, key in records:
            if not add_record(store, kind, key, bundle.read(kind, key), is_imported=True):
                raise UsageError(f"the cache folder {store.folder} cannot be written, so the import is incomplete")
        return len(bundle.keys("entries"))
