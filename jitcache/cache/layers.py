"""The caches that a build consults, in order: the local folder, read-only folders and bundles, the remote."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import log, scratch
from ..artifact import Artifact
from ..config import Settings, default_cache_dir
from ..deadline import Deadline
from ..errors import ArgumentError
from . import entry
from .disk import DiskStore
from .format import Kind, Store

if TYPE_CHECKING:
    from .remote import Remote

_SPARE_SOURCES_LIMIT = 256 << 20


class Layers:
    def __init__(
        self,
        local: DiskStore | None = None,
        readonly: tuple[str, ...] = (),
        remote: tuple[str, bool] | None = None,
        secret: bytes | None = None,
    ) -> None:
        self.local = local
        self._readonly, self._remote, self._secret = readonly, remote, secret

    @property
    def readable(self) -> Iterator[Store]:
        if self.local:
            yield self.local
        for path in self._readonly:
            if os.path.isdir(path):
                yield DiskStore(path, writable=False)
            else:
                from . import bundle

                if opened := bundle.in_place(path, self._secret):
                    yield opened

    @property
    def remote(self) -> Remote | None:
        if self._remote is None:
            return None
        from .remote import connect

        return connect(*self._remote, self._secret)

    def get(self, kind: Kind, key: str) -> bytes | None:
        return next(filter(None, (store.get(kind, key) for store in self.readable)), None)

    def nearby(self, key: str) -> Artifact | None:
        return entry.decode(key, self.get("entries", key), "disk")

    def _from_remote(self, key: str, content: bytes | None) -> Artifact | None:
        artifact = entry.decode(key, content, "remote")
        if artifact and content and self.local:
            self.local.put("entries", key, content)
        return artifact

    def fetch(self, key: str, deadline: Deadline) -> Artifact | None:
        if artifact := self.nearby(key):
            return artifact
        return self._from_remote(key, remote.get(key, deadline)) if (remote := self.remote) else None

    @contextlib.contextmanager
    def turn_to_build(self, key: str, deadline: Deadline) -> Iterator[Artifact | None]:
        """Wait until nobody else is compiling `key`. Gives the artifact if somebody did."""
        with contextlib.ExitStack() as stack:
            if local := self.local:
                stack.enter_context(local.building(key, deadline, lambda: os.path.isfile(local.path("entries", key))))
            artifact = self.nearby(key)
            if artifact is None and (remote := self.remote):
                artifact = self._from_remote(key, stack.enter_context(remote.building(key, deadline)))
            yield artifact

    def store(self, artifact: Artifact, about: Mapping[str, Any], deadline: Deadline) -> None:
        content = entry.encode(artifact, about)
        if self.local:
            self.local.put("entries", artifact.key, content)
        if remote := self.remote:
            remote.put(artifact.key, content, deadline)

    def persist(self, files: Mapping[str, bytes]) -> str:
        """Keep source files for debuggers: in the cache, or failing that among the temporary files."""
        import tempfile

        if self.local and '"' not in self.local.folder and (folder := self.local.put_sources(files)):
            return folder
        spare = os.path.join(tempfile.gettempdir(), f"jitcache-sources-{os.geteuid()}")
        if folder := DiskStore(spare, private=True, max_size=_SPARE_SOURCES_LIMIT).put_sources(files):
            return folder
        folder = scratch.make_folder()
        for name, data in files.items():
            scratch.write(os.path.join(folder, name), data)
        return folder


#: No cache at all.
NOWHERE = Layers()


@functools.lru_cache(maxsize=64)
def _layers(
    folder: str | None, private: bool, max_size: int, readonly: tuple[str, ...], remote: tuple[str, bool] | None,
    secret: bytes | None,
) -> Layers:  # fmt: skip
    if folder is None:
        log.cache_trouble("home", "this user has no home folder, so nothing is cached on disk. Set JITCACHE_CACHE_DIR.")
    return Layers(DiskStore(folder, private=private, max_size=max_size) if folder else None, readonly, remote, secret)


def layers_for(cache_dir: object, settings: Settings) -> Layers:
    """The same object comes back for the same places."""
    if cache_dir is False or settings.disable_cache:
        return NOWHERE
    if cache_dir is None or cache_dir is True or cache_dir == "":
        named = settings.cache_dir
    elif isinstance(cache_dir, str | bytes | os.PathLike):
        named = os.path.expanduser(os.fsdecode(cache_dir))
    else:
        raise ArgumentError(f"cache_dir must be a path, None or False, not {type(cache_dir).__name__}")
    folder = named or default_cache_dir(settings.environ)
    if folder and not folder.startswith("/"):
        with contextlib.suppress(OSError):
            folder = os.path.abspath(folder)
    remote = (settings.remote, settings.remote_readonly) if settings.remote else None
    return _layers(folder, named is None, settings.max_size, settings.readonly_dirs, remote, settings.secret)
