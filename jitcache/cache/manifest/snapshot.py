"""Snapshots: the state of the files that a build read, and of the paths that must stay absent.

    snapshot = JSON: {"files": [file], "folders": [folder], "gaps": [[root, path]]}
    file     = [root, path, digest, stamp]
    folder   = [root, path, stamp, [name]]

A root is null or a name from `Roots`. A stamp is null where the file was too new for it to be trusted.
"""

import os
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import NamedTuple

from jitcache.cache.manifest import digests
from jitcache.cache.manifest.digests import Stamp
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.format import expect, expect_each, expect_paths, expect_records
from jitcache.core.dependencies import RootedPath, Roots

_ROOT, _STAMP = (str, NoneType), (list, NoneType)


class FileState(NamedTuple):
    """A file that was read."""

    root: str | None
    path: str
    digest: str
    stamp: Stamp | None


class FolderState(NamedTuple):
    """A folder in which headers were looked for in vain. While its stamp holds, it has gained none of these names."""

    root: str | None
    path: str
    stamp: Stamp | None
    absent_names: list[str]


class Snapshot(NamedTuple):
    files: list[FileState]
    folders: list[FolderState]
    #: Absent paths that no folder's stamp vouches for, which are checked one by one. See `is_present`.
    gaps: list[RootedPath]

    def roots(self) -> set[str]:
        """The names of the roots that its paths start from."""
        return set(map(itemgetter(0), chain(*self))) - {None}


def decode(value: object) -> Snapshot:
    """A snapshot from its JSON value, which `Snapshot._asdict` gives. Raises `MalformedRecord`."""
    parts = expect(value, dict)
    snapshot = Snapshot(
        expect_records(parts.get("files"), FileState, _ROOT, (str,), (str,), _STAMP),
        expect_records(parts.get("folders"), FolderState, _ROOT, (str,), _STAMP, (list,)),
        expect_records(parts.get("gaps"), RootedPath, _ROOT, (str,)),
    )
    names = list(chain.from_iterable(folder.absent_names for folder in snapshot.folders))
    expect_each(names, str)
    expect_paths(chain(map(itemgetter(1), chain(*snapshot)), names))
    return snapshot


class ChangedDuringBuild(Exception):
    """A file changed while the build ran, so it is not known which version was read."""


def is_present(path: str) -> bool:
    """Whether there is a file at `path`, or a folder if `path` ends in `/.`."""
    return os.access(path, os.F_OK) and (os.path.basename(path) == "." or os.path.isfile(path))


def _changed_since(stat: os.stat_result, started: int) -> bool:
    coarse = stat.st_ctime_ns % 1_000_000_000 == 0
    return stat.st_ctime_ns >= started - (digests.SETTLE_NS if coarse else 0)


def _check_route(path: str, started: int, seen: set[str]) -> None:
    """Make sure that no symlink was repointed, and no folder renamed into place, on the way to `path`."""
    while path not in seen and path != os.path.dirname(path):
        seen.add(path)
        stat = os.lstat(path)
        link = os.path.islink(path)
        if _changed_since(stat, started) and (link or stat.st_ctime_ns != stat.st_mtime_ns):
            raise ChangedDuringBuild(path)
        if link:
            _check_route(os.path.join(os.path.dirname(path), os.readlink(path)), started, seen)
        path = os.path.dirname(path)


def check_routes(
    files: Iterable[RootedPath], has_include_paths: Iterable[RootedPath], roots: Roots, started: int
) -> None:
    """Raise `ChangedDuringBuild` unless these paths lead where they led when the build started."""
    seen: set[str] = set()
    for file in files:
        _check_route(file.locate(roots), started, seen)
    # If __has_include saw a header that was then deleted, only its folder's stamp shows it.
    for header in has_include_paths:
        folder = os.path.dirname(header.locate(roots))
        while not os.path.isdir(folder or "."):
            folder = os.path.dirname(folder)
        if _changed_since(os.stat(folder or "."), started):
            raise ChangedDuringBuild(folder)


def _group_by_folder(absent: Iterable[RootedPath], roots: Roots) -> tuple[dict[RootedPath, set[str]], list[RootedPath]]:
    """Reduce each path to its first missing part, and gather those by folder. The paths left over are the gaps."""
    is_folder: dict[RootedPath, bool] = {}
    folders: dict[RootedPath, set[str]] = {}
    gaps = []
    for missing in dict.fromkeys(absent):
        folder, name = missing.parent(), missing.path.rpartition("/")[2]
        while name not in ("", ".", ".."):
            if folder not in is_folder:
                is_folder[folder] = os.path.isdir(folder.locate(roots))
            if is_folder[folder]:
                break
            folder, name = folder.parent(), folder.path.rpartition("/")[2]
        else:
            gaps.append(missing)
            continue
        if name not in folders.get(folder, ()) and os.path.lexists(folder.child(name).locate(roots)):
            gaps.append(missing)  # A dangling symlink, say, can gain its target while its folder stays the same.
        else:
            folders.setdefault(folder, set()).add(name)
    return folders, gaps


def take(
    files: Iterable[RootedPath],
    absent: Iterable[RootedPath],
    roots: Roots,
    started: int | None,
    store: DiskStore | None,
) -> Snapshot:
    """Record the state of these paths now.

    Raises `ChangedDuringBuild` or OSError if it may not be their state at `started`, which is the time in nanoseconds
    at which the build began. Pass None for files that the build wrote itself.
    """
    states = []
    for file in dict.fromkeys(files):
        path = file.locate(roots)
        states.append(FileState(*file, *digests.examine(path, store)))
        if started is not None and _changed_since(os.stat(path), started):
            raise ChangedDuringBuild(path)
    names_by_folder, gaps = _group_by_folder(absent, roots)
    for gap in gaps:
        if is_present(gap.locate(roots)):
            raise ChangedDuringBuild(gap.locate(roots))
    # The stamps are taken after the names were looked for. A folder that gained one in between is too new to trust.
    folders = [
        FolderState(*folder, digests.settled_stamp(os.stat(folder.locate(roots))), sorted(names))
        for folder, names in names_by_folder.items()
    ]
    return Snapshot(states, folders, gaps)
