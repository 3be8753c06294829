"""Giving a backend the cache's records of preprocessed and indexed headers."""

from __future__ import annotations

from collections.abc import Sequence

from jitcache.building import query
from jitcache.building.lookup import Lookup
from jitcache.cache.manifest import guarded
from jitcache.cache.storage import format
from jitcache.core.dependencies import Dependencies


class HeaderRecords:
    """The `toolchain.backend.Records` of the build that began at `started`, in nanoseconds."""

    def __init__(self, lookup: Lookup, started: int) -> None:
        self._query, self._tiers, self._settings, self._started = lookup.query, lookup.tiers, lookup.settings, started

    def _prelude_key(self, fields: Sequence[bytes]) -> str:
        return format.make_key([*fields, format.dump(query.variables(self._settings, "nvcc"))])

    def fetch_index(self, fields: Sequence[bytes]) -> bytes | None:
        return self._tiers.get("indexes", format.make_key(fields))

    def store_index(self, fields: Sequence[bytes], content: bytes) -> None:
        self._tiers.put_if_room("indexes", format.make_key(fields), content)

    def fetch_prelude(self, fields: Sequence[bytes]) -> bytes | None:
        return guarded.fetch("preludes", self._prelude_key(fields), self._query, self._tiers, self._settings.environ)

    def store_prelude(self, fields: Sequence[bytes], content: bytes, dependencies: Dependencies) -> bool:
        key, environ = self._prelude_key(fields), self._settings.environ
        return guarded.store("preludes", key, content, dependencies, self._query, self._tiers, environ, self._started)
