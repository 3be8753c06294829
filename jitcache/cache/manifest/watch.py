"""Comparing a snapshot with the files as they are now."""

from __future__ import annotations

import contextlib
import os

from jitcache.cache.manifest import digests
from jitcache.cache.manifest.snapshot import Snapshot, is_present
from jitcache.cache.storage.disk import DiskStore
from jitcache.core.dependencies import RootedPath, Roots


class Watch:
    """A snapshot whose paths are resolved against the roots of one request, which must have all that it names.

    `noun` is what the reason for a miss calls its files, such as "header".
    """

    def __init__(self, snapshot: Snapshot, roots: Roots, noun: str, store: DiskStore | None) -> None:
        self._noun, self._store = noun, store
        #: Where a file's stamp has changed and its content has not, this gets the new stamp.
        self.snapshot = Snapshot(list(snapshot.files), list(snapshot.folders), snapshot.gaps)
        #: The number of files for which that has happened.
        self.renewed = 0
        self._files = [RootedPath(root, path).locate(roots) if root else path for root, path, _, _ in snapshot.files]
        self._file_stamps = [file.stamp for file in snapshot.files]
        self._folders = [
            RootedPath(root, path).locate(roots) if root else path or "." for root, path, _, _ in snapshot.folders
        ]
        self._gaps = [gap.locate(roots) for gap in snapshot.gaps]

    def is_untouched(self) -> bool:
        """Whether stamps alone show that nothing has changed."""
        return (
            digests.have_stamps(self._files, self._file_stamps)
            and digests.have_stamps(self._folders, [folder.stamp for folder in self.snapshot.folders])
            and not any(map(is_present, self._gaps))
        )

    def change(self) -> str | None:
        """The first difference from the snapshot, in words, or None if there is none."""
        if self._files and not digests.have_stamps(self._files, self._file_stamps) and (reason := self._changed_file()):
            return reason
        return self._new_header() if self._folders or self._gaps else None

    def _changed_file(self) -> str | None:
        files = self.snapshot.files
        for index, path in enumerate(self._files):
            try:
                if digests.stamp(os.stat(path)) == files[index].stamp:
                    continue
                digest, settled = digests.examine(path, self._store)
            except OSError:
                return f"{self._noun} {_shown(path)} is gone"
            if digest != files[index].digest:
                return f"{self._noun} {_shown(path)} changed"
            files[index], self._file_stamps[index] = files[index]._replace(stamp=settled), settled
            self.renewed += settled is not None
        return None

    def _new_header(self) -> str | None:
        folders = self.snapshot.folders
        for index, path in enumerate(self._folders):
            try:
                stat = os.stat(path)
            except OSError:
                continue  # A folder that is gone holds no header.
            if digests.stamp(stat) != folders[index].stamp:
                settled = digests.settled_stamp(stat)
                for name in folders[index].absent_names:
                    if os.access(f"{path}/{name}", os.F_OK, follow_symlinks=False):
                        return f"{_shown(os.path.join(path, name))} appeared in the search for headers"
                folders[index] = folders[index]._replace(stamp=settled)
        for path in self._gaps:
            if is_present(path):
                return f"{_shown(path)} appeared in the search for headers"
        return None


def _shown(path: str) -> str:
    """A path as the user knows it: relative, if it is under the working directory."""
    path = os.path.normpath(path)
    with contextlib.suppress(OSError):
        return path.removeprefix(os.getcwd() + os.sep)
    return path
