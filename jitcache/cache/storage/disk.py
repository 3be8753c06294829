"""A cache folder. Reading takes no lock; a record is written to a temporary file and then renamed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping

from jitcache.cache.storage import format
from jitcache.cache.storage.format import Kind
from jitcache.core import log, scratch
from jitcache.core.deadline import Deadline

#: Everything is written under this subfolder, so that the cache folder can hold other things too.
SUBFOLDER = f"jitcache-v{format.VERSION}"
_SWEEP_EVERY = 60
#: The part of the size limit that is set aside for the `usage` file.
_RESERVED_BYTES = 128


class DiskStore:
    """The records in one cache folder. No method raises because of the folder: each warns, and does without it.

    A `private` folder is for its user alone, and is not used if anyone else could write to it. Reading from one that is
    not `writable` neither marks records as used nor removes damaged ones.
    """

    def __init__(self, folder: str, *, private: bool = False, max_size: int = 0, writable: bool = True) -> None:
        self.folder = folder
        self.base = os.path.join(folder, SUBFOLDER)
        self.max_size = max_size
        self.file_mode = 0o600 if private else 0o666
        self._private, self._writable = private, writable
        self._next_sweep = 0.0

    def path(self, kind: str, key: str) -> str:
        return f"{self.base}/{kind}/{key[:2]}/{key}"

    def _warn(self, what: str) -> None:
        log.warn_about_cache(self.folder, f"the cache folder {self.folder} {what}")

    def _warn_of_error(self, action: str, problem: OSError) -> None:
        self._warn(
            f"cannot be {action} ({problem.strerror}), so builds go on without it. "
            "Repair it, or set JITCACHE_CACHE_DIR to another folder."
        )

    def is_trusted(self) -> bool:
        """False, with a warning, if the folder should be private and is not."""
        for folder in (self.folder, self.base) if self._private else ():
            try:
                stat = os.stat(folder)
            except OSError:
                break
            if stat.st_uid != os.geteuid() or stat.st_mode & 0o022:
                self._warn(
                    "is not used, because another user could write to it, and so run code on your GPU. Remove it and "
                    "it will be made again, private. To share it on purpose, name it in JITCACHE_CACHE_DIR."
                )
                return False
        return True

    def read(self, kind: str, key: str) -> bytes | None:
        """A record with its envelope, unchecked, or None if it cannot be read."""
        try:
            descriptor = os.open(self.path(kind, key), os.O_RDONLY | os.O_NONBLOCK)
            try:
                with open(descriptor, "rb", buffering=0, closefd=False) as file:
                    return file.readall() or b""
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as problem:
            self._warn_of_error("read", problem)
            return None

    def peek(self, kind: str, key: str) -> bytes | None:
        """A record's content, or None if it is missing or damaged. Unlike `get`, this changes nothing in the folder."""
        return format.unseal(kind, key, self.read(kind, key) or b"")

    def get(self, kind: Kind, key: str) -> bytes | None:
        """A record's content, or None if it is missing or damaged."""
        data = self.read(kind, key) if self.is_trusted() else None
        if data is None:
            return None
        content = format.unseal(kind, key, data)
        if content is None:
            self._warn(f"has a damaged file, {kind}/{key[:2]}/{key}, which is ignored.")
            if self._writable:
                scratch.remove(self.path(kind, key))
        else:
            self.touch(kind, key)
        return content

    def touch(self, kind: str, key: str) -> None:
        """Mark a record as used now."""
        if self._writable:
            with contextlib.suppress(OSError):
                os.utime(self.path(kind, key))

    def _make_folder(self, folder: str) -> None:
        if os.path.isdir(folder):
            return
        if folder == self.folder:
            os.makedirs(folder, 0o700 if self._private else 0o777, exist_ok=True)
            return
        self._make_folder(self.folder if folder == self.base else os.path.dirname(folder))
        if os.path.isfile(folder):  # A file has taken the name of one of our subfolders.
            os.unlink(folder)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700 if self._private else 0o777)

    def _write(self, path: str, data: bytes) -> None:
        from jitcache.cache.storage import eviction

        staging = os.path.join(self.base, "tmp")
        self._make_folder(staging)
        self._make_folder(os.path.dirname(path))
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_EVERY
            eviction.sweep(self.base)
        temporary = os.path.join(staging, scratch.unique_name())
        try:
            # No fsync: a file that a power cut tears fails its checksum.
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.file_mode), "wb") as file:
                file.write(data)
            if os.path.isdir(path):
                scratch.remove(path)
            os.replace(temporary, path)
        except BaseException:
            scratch.remove(temporary)
            raise
        eviction.count_write(self.base, self.file_mode, len(data), self.max_size)

    def _store(self, path: str, data: bytes) -> bool:
        if not self.is_trusted():
            return False
        if len(data) + _RESERVED_BYTES > self.max_size:
            self._warn(
                f"is limited to {self.max_size} bytes, too few for a file of {len(data)}. Raise JITCACHE_MAX_SIZE."
            )
            return False
        try:
            try:
                self._write(path, data)
            except FileNotFoundError:  # Someone removed the folder meanwhile.
                self._write(path, data)
        except OSError as problem:
            self._warn_of_error("written", problem)
            return False
        return True

    def put(self, kind: Kind, key: str, content: bytes) -> bool:
        """Write a record, and return whether that worked."""
        return self._store(self.path(kind, key), format.seal(kind, key, content))

    def put_sources(self, files: Mapping[str, bytes]) -> str | None:
        """Keep plain copies of source files for debuggers, and return their folder, or None on failure."""
        key = format.make_key(field for item in sorted(files.items()) for field in item)
        folder = self.path("sources", key)
        for name, data in files.items():
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):
                if self.is_trusted() and scratch.read(path) == data:
                    continue
            if not self._store(path, data):
                return None
        self.touch("sources", key)
        return folder

    @contextlib.contextmanager
    def compile_lock(self, key: str, deadline: Deadline) -> Iterator[None]:
        """Hold the lock on compiling `key`, where it can be had. The wait for it ends early if the entry appears."""
        from jitcache.cache.storage import locks

        if not self.is_trusted():
            yield
            return
        with contextlib.suppress(OSError):
            self._make_folder(os.path.join(self.base, "locks"))
        lock, entry = os.path.join(self.base, "locks", key), self.path("entries", key)
        with locks.held(lock, self.file_mode, deadline, lambda: os.path.isfile(entry)):
            yield
