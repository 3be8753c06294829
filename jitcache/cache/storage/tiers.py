"""The caches that a build consults, in order: the local folder, read-only folders and bundles, and the remote."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jitcache.cache.storage import entry
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.format import Kind, Store
from jitcache.core import log, scratch
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.config import Settings, default_cache_dir
from jitcache.core.deadline import Deadline
from jitcache.core.kernel import ENTRY_REVISION
from jitcache.core.request import HOST_TARGETS
from jitcache.errors import ArgumentError

if TYPE_CHECKING:
    from jitcache.cache.storage.remote import Remote

_TEMPORARY_SOURCES_LIMIT = 256 << 20
#: An optional record is written only to a cache that could hold this many of its size.
_OPTIONAL_SHARE = 20


class Tiers:
    """The caches of one build.

    `readonly` has the paths of folders and bundles. `remote` is a URL, and whether that server is only to be read.
    `secret` signs remote entries and bundles. `named_by` is what warnings give as the origin of `readonly`.
    """

    def __init__(
        self,
        local: DiskStore | None = None,
        readonly: tuple[str, ...] = (),
        remote: tuple[str, bool] | None = None,
        secret: bytes | None = None,
        named_by: str = "JITCACHE_READONLY_DIRS",
    ) -> None:
        self.local, self._named_by = local, named_by
        self._readonly, self._remote, self._secret = readonly, remote, secret

    @property
    def on_disk(self) -> Iterator[Store]:
        """The local folder, and then each read-only folder and bundle."""
        if self.local:
            yield self.local
        for path in self._readonly:
            if os.path.isdir(path):
                yield DiskStore(path, writable=False)
            else:
                from jitcache.cache.storage import bundle

                if opened := bundle.open_shared(path, self._secret, self._named_by):
                    yield opened

    @property
    def remote(self) -> Remote | None:
        if self._remote is None:
            return None
        from jitcache.cache.storage.remote import connect

        return connect(*self._remote, self._secret)

    def get(self, kind: Kind, key: str) -> bytes | None:
        """A record's content, from the first cache on disk that has it."""
        return next(filter(None, (store.get(kind, key) for store in self.on_disk)), None)

    def put_if_room(self, kind: Kind, key: str, content: bytes) -> None:
        """Write a record that only saves time to the local folder, unless it would crowd out the entries."""
        if self.local and len(content) * _OPTIONAL_SHARE < self.local.max_size:
            self.local.put(kind, key, content)

    def get_shared(self, kind: Kind, key: str) -> bytes | None:
        """A record's content, from disk or else from the remote, in which case it is copied to the local folder."""
        if (content := self.get(kind, key)) is None and (remote := self.remote):
            content = remote.get(key, Deadline(), kind)
            if content and self.local:
                self.local.put(kind, key, content)
        return content

    def put_shared(self, kind: Kind, key: str, content: bytes) -> None:
        """Write a record to the local folder and the remote."""
        if self.local:
            self.local.put(kind, key, content)
        if remote := self.remote:
            remote.put(key, content, Deadline(), kind)

    def _from_disk(self, key: str) -> BuildResult | None:
        binary = entry.decode(self.get("entries", key))
        return BuildResult(binary, key, "disk") if binary else None

    def _from_remote(self, key: str, content: bytes | None) -> BuildResult | None:
        if content is None or (binary := entry.decode(content)) is None:
            return None
        if binary.target in HOST_TARGETS and not self._secret:  # Anybody may have put it under a kernel's key.
            return None
        if self.local:
            self.local.put("entries", key, content)
        return BuildResult(binary, key, "remote")

    def fetch(self, key: str, deadline: Deadline) -> BuildResult | None:
        """The binary with this result key. One that comes from the remote is copied to the local folder."""
        if result := self._from_disk(key):
            return result
        return self._from_remote(key, remote.get(key, deadline)) if (remote := self.remote) else None

    def fetch_partial(self, key: str) -> BuildResult | None:
        """The outline or the part that was stored in place of the binary with this result key."""
        binary = entry.decode(self.get("parts", key))
        is_usable = binary and binary.kernels.revision == ENTRY_REVISION
        return BuildResult(binary, key, "disk", is_partial=True) if binary and is_usable else None

    @contextlib.contextmanager
    def compile_lock(self, key: str, deadline: Deadline) -> Iterator[BuildResult | None]:
        """Wait until nobody else is compiling `key`, and keep others waiting. Gives the result if somebody made it."""
        with contextlib.ExitStack() as stack:
            if self.local:
                stack.enter_context(self.local.compile_lock(key, deadline))
            result = self._from_disk(key)
            if result is None and (remote := self.remote):
                result = self._from_remote(key, stack.enter_context(remote.compile_lock(key, deadline)))
            yield result

    def store(self, key: str, binary: Binary, description: Mapping[str, Any], deadline: Deadline) -> None:
        """Write an entry to the local folder and the remote. Its PTX, which few readers want, is a local record."""
        import zlib

        content = entry.encode(binary, description)
        if self.local:
            packed = zlib.compress(binary.ptx, 1) if binary.ptx else b""
            # Write the PTX before the entry, so that eviction removes it first, and skip it if the cache is tiny.
            if packed and 2 * (len(packed) + len(content)) < self.local.max_size:
                self.local.put("ptx", key, packed)
            self.local.put("entries", key, content)
        if remote := self.remote:
            remote.put(key, content, deadline)

    def stored_ptx(self, key: str) -> bytes | None:
        """The PTX that `store` kept beside the entry with this key."""
        import zlib

        try:
            return zlib.decompress(self.get("ptx", key) or b"")
        except zlib.error:
            return None

    def persist(self, files: Mapping[str, bytes]) -> str:
        """Keep source files for debuggers, in the cache or else among the temporary files, and return their folder."""
        import tempfile

        if self.local and '"' not in self.local.folder and (folder := self.local.put_sources(files)):
            return folder
        temporary = os.path.join(tempfile.gettempdir(), f"jitcache-sources-{os.geteuid()}")
        if folder := DiskStore(temporary, private=True, max_size=_TEMPORARY_SOURCES_LIMIT).put_sources(files):
            return folder
        folder = scratch.make_folder()
        for name, data in files.items():
            scratch.write(os.path.join(folder, name), data)
        return folder


NO_CACHE = Tiers()


@functools.lru_cache(maxsize=64)
def _tiers(
    folder: str | None,
    private: bool,
    max_size: int,
    readonly: tuple[str, ...],
    remote: tuple[str, bool] | None,
    secret: bytes | None,
) -> Tiers:
    if folder is None:
        log.warn_about_cache(
            "home", "this user has no home folder, so nothing is cached on disk. Set JITCACHE_CACHE_DIR."
        )
    return Tiers(DiskStore(folder, private=private, max_size=max_size) if folder else None, readonly, remote, secret)


def tiers_for(cache_dir: object, settings: Settings, is_host_code: bool = False) -> Tiers:
    """The caches for a build's `cache_dir` argument. The same folders and servers give the same object.

    Host code runs with all of its reader's rights, so it uses the remote only where entries are signed.
    """
    if cache_dir is False or settings.disable_cache:
        return NO_CACHE
    if cache_dir is None or cache_dir is True or cache_dir == "":
        named = settings.cache_dir
    elif isinstance(cache_dir, str | bytes | os.PathLike):
        named = os.path.expanduser(os.fsdecode(cache_dir))
    else:
        raise ArgumentError(f"cache_dir must be a path, None or False, not {type(cache_dir).__name__}")
    folder = named or default_cache_dir(settings)
    if folder and not folder.startswith("/"):
        with contextlib.suppress(OSError):
            folder = os.path.abspath(folder)
    remote = (
        (settings.remote, settings.remote_readonly)
        if settings.remote and (settings.secret or not is_host_code)
        else None
    )
    return _tiers(folder, named is None, settings.max_size, settings.readonly_dirs, remote, settings.secret)
