"""The headers that an NVRTC build could read. NVRTC cannot say, so every `#include` counts, in every `#if` branch."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.core.dependencies import Roots
from jitcache.core.lru import LruCache
from jitcache.core.request import Request
from jitcache.toolchain import discovery
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx import directives
from jitcache.toolchain.cxx.directives import Include
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import as_included, clean
from jitcache.toolchain.nvrtc import host_headers
from jitcache.toolchain.search import (
    SOURCE_FOLDER,
    WORKING_DIRECTORY,
    Location,
    Search,
    UnknownDependencies,
    embeds,
    file_stamp,
)

_TOOLKIT_INCLUDES = ("include/cuda_fp16.h", "targets/*/include/cuda_fp16.h", "../cuda_runtime/include/cuda_fp16.h")


class UserFile(NamedTuple):
    """The source, or one of the user's headers."""

    #: Its canonical path, and a path by which it is reached. Both are empty for the source.
    path: str
    reached_as: str
    source: Source
    #: It has a BOM or a lone carriage return, which NVRTC does not read.
    needs_cleaning: bool
    #: Each include, with the canonical path of the user's header that it finds, if it finds one.
    includes: list[tuple[Include, str | None]]


def find_toolkit_folders(library: str, request: Request, context: BuildContext) -> list[str]:
    """The toolkit's include folders: those beside NVRTC, else those beside nvcc."""
    toolkit = os.path.dirname(os.path.dirname(library)) if library else None
    header = discovery.find_part(_TOOLKIT_INCLUDES, toolkit, request.nvcc, context.environ)
    folders = [os.path.dirname(header)] if header else []
    if not any(os.path.isdir(os.path.join(folder, part, "cub")) for folder in folders for part in ("", "cccl")):
        patterns = ("include/cccl/cub", "targets/*/include/cccl/cub", "../cuda_cccl/include/cub")
        if cub := discovery.find_part(patterns, toolkit, request.nvcc, context.environ):
            folders.append(os.path.dirname(cub))
    folders += [path for folder in folders if os.path.isdir(path := os.path.join(folder, "cccl"))]
    return [*dict.fromkeys(folders), *filter(None, [discovery.pycuda_headers()])]


def _canonical(path: str) -> str:
    """One spelling of a path. A link to a file stays, since the file's own includes are checked for includer_folder the link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


class _Walk:
    """A walk over `#include` lines."""

    def __init__(self, folders: Sequence[Location], roots: Roots) -> None:
        self.search = Search([], folders, roots)
        #: The stand-ins that are needed, by name.
        self.stand_ins: dict[str, str] = {}
        #: Each file that a name was found to mean.
        self.resolved: dict[str, set[Location | None]] = {}
        #: The files that were reached, in order. It grows while it is walked.
        self.reached: list[Location] = []
        self._seen: set[tuple[str | None, str]] = set()

    def reach(self, location: Location) -> None:
        # `a/../b.h` and `b.h` may include each other under ever longer names.
        path = self.search.path(location)
        if "./" in path:
            path = _canonical(path)
        if (location.rooted.root, path) not in self._seen:
            self._seen.add((location.rooted.root, path))
            self.reached.append(location)

    def follow(
        self, includes: Iterable[Include], includer_folder: Location | None, *, in_user_code: bool
    ) -> list[Location | None]:
        """Reach what each include could find, and give the file that each finds first."""
        return [self._follow(include, includer_folder, in_user_code) for include in includes]

    def _follow(self, include: Include, includer_folder: Location | None, in_user_code: bool) -> Location | None:
        if (name := include.name) is None:
            return None
        found = self.search.find(name, includer_folder if include.quoted else None)
        if found is None:
            stand_in = host_headers.C_HEADERS.get(name, host_headers.CXX_HEADERS.get(name) if in_user_code else None)
        else:
            stand_in = host_headers.REPLACEMENTS.get(name) if in_user_code and found.system else None
        if stand_in is None:
            self.resolved.setdefault(name, set()).add(found)
            for location in self.search.find_all(name) if include.is_next else filter(None, [found]):
                self.reach(location)
        elif name not in self.stand_ins:
            self.stand_ins[name] = stand_in
            self.follow(directives.includes(Source(stand_in)), None, in_user_code=False)
        return None if include.is_next else found


class _ToolkitWalk(_Walk):
    """All that some toolkit headers lead to. For CUB that is over a thousand files, so the last few walks are kept."""

    def __init__(self, starts: Sequence[Location], folders: Sequence[Location], context: BuildContext) -> None:
        super().__init__(folders, context.roots)
        self._stamps: dict[str, tuple[int, int]] = {}
        digests = hashlib.md5(usedforsecurity=False)
        for location in starts:
            self.reach(location)
        for location in self.reached:
            if location.system:
                path = self.search.path(location)
                self._stamps[path] = file_stamp(path)
                digests.update(context.digest(path).encode())
                source = Source(as_included(scratch.read(path)))
                self.follow(directives.includes(source), location.parent(), in_user_code=False)
        self.search.follow_system_probes()
        #: Of the content of them all.
        self.digest = digests.hexdigest()
        #: One of them includes a header of the user's.
        self.includes_user_header = not all(location.system for location in self.reached)
        checked = self.search.checked
        self.search.checked = {
            location: found
            for location, found in checked.items()
            if found or not location.rooted.path.startswith(context.folder)
        }
        self._absent = [self.search.path(location) for location, found in self.search.checked.items() if not found]
        probed = (self.search.path(location) for location, found in self.search.checked.items() if found)
        self._stamps = {path: self._stamps.get(path) or file_stamp(path) for path in probed} | self._stamps

    def __len__(self) -> int:
        return len(self.reached)

    def paths(self) -> tuple[str, ...]:
        return tuple(self.search.path(location) for location in self.reached if location.system)

    def is_current(self) -> bool:
        try:
            same = all(file_stamp(path) == known for path, known in self._stamps.items())
        except OSError:
            return False
        return same and not any(os.access(path, os.F_OK) and os.path.isfile(path) for path in self._absent)


_recent: LruCache[Hashable, _ToolkitWalk] = LruCache(4)


def _toolkit_walk(
    starts: list[Location], folders: Sequence[Location], request: Request, context: BuildContext
) -> _ToolkitWalk:
    """The walk from these toolkit headers, from this process's cache if no header has changed."""
    permanent = tuple(folder for folder in folders if not folder.rooted.path.startswith(context.folder))
    key = (tuple(starts), permanent, frozenset(context.roots.items()), tuple(name for name, _ in request.headers))
    walk = _recent.get(key)
    if walk is None or not walk.is_current():
        walk = _ToolkitWalk(starts, folders, context)
        if starts and not walk.includes_user_header:
            _recent.put(key, walk)
    return walk


class Scan(_Walk):
    def __init__(
        self, request: Request, context: BuildContext, folders: Sequence[Location], forced: Sequence[str]
    ) -> None:
        super().__init__(folders, context.roots)
        #: The source, and then each of the user's headers once.
        self.files: list[UserFile] = []
        #: The raw content of the user's headers.
        self.user_headers: dict[Location, bytes] = {}
        #: Why the list of headers may be incomplete.
        self.incomplete_reason: str | None = None
        includer_folder = SOURCE_FOLDER if request.path else None
        self._follow_user_file(request.source, "", includer_folder)
        for name in forced:
            for location in self.search.find_all(name, [WORKING_DIRECTORY, *filter(None, [includer_folder])]):
                self.resolved.setdefault(name, set()).add(location)
                self.reach(location)
        while True:  # More than once only if a header of the user's shadows one that the toolkit includes.
            for location in self.reached:
                if not location.system and location not in self.user_headers:
                    self.user_headers[location] = scratch.read(self.search.path(location))
                    self._follow_user_file(self.user_headers[location], self.search.path(location), location.parent())
            self.toolkit = _toolkit_walk(
                [location for location in self.reached if location.system], folders, request, context
            )
            count = len(self.reached)
            for location in self.toolkit.reached if self.toolkit.includes_user_header else ():
                if not location.system:
                    self.reach(location)
            if len(self.reached) == count:
                break
        self.files = list({file.path: file for file in self.files}.values())
        self.sources = [file.source for file in self.files]
        #: The user's headers, except the request's in-memory ones.
        self.headers_on_disk = [at for at in self.user_headers if not at.rooted.path.startswith(context.folder)]
        self._named_by_user = set(self.resolved)
        self.search.checked.update((location, True) for location in self.user_headers)
        self._follow_probes(request, includer_folder)
        self.stand_ins = self.toolkit.stand_ins | self.stand_ins
        for name in (*self._named_by_user, *self.stand_ins):
            if name in self.toolkit.resolved:
                self.resolved[name] = self.resolved.get(name, set()) | self.toolkit.resolved[name]
        #: The looks that the user's own code led to. `search` gains the toolkit's.
        self.user_checks = dict(self.search.checked)
        self.search.checked.update(self.toolkit.search.checked)

    def _follow_user_file(self, text: str | bytes, path: str, includer_folder: Location | None) -> None:
        try:
            source = Source(clean(text))
        except ValueError as problem:
            self.incomplete_reason = str(problem)
            return
        includes = directives.includes(source)
        if source.ambiguity:
            self.incomplete_reason = (
                f"{os.path.basename(path) or 'the source'} has {source.ambiguity}, which compilers differ on"
            )
        if embeds(source):
            self.incomplete_reason = "the source uses #embed"
        if not all(include.name for include in includes):
            self.incomplete_reason = "an #include names its file by a macro"
        found = [self._user_path(location) for location in self.follow(includes, includer_folder, in_user_code=True)]
        needs_cleaning = isinstance(text, bytes) and bool(re.search(rb"\A\xef\xbb\xbf|\r(?![\n\0])", text))
        real = path and _canonical(path)
        self.files.append(UserFile(real, path, source, needs_cleaning, list(zip(includes, found, strict=True))))

    def _user_path(self, location: Location | None) -> str | None:
        return _canonical(self.search.path(location)) if location and not location.system else None

    def _follow_probes(self, request: Request, includer_folder: Location | None) -> None:
        flags = "".join(f"#define {name} {value}\n" for name, value in request.defines)
        flags += "".join(f"#define FLAG {option}\n" for option in request.options)
        try:
            self.search.follow_user_probes([request.source, flags], filter(None, [includer_folder]))
        except UnknownDependencies as reason:
            self.incomplete_reason = str(reason)
        for name in self.search.probe_names:
            if name in host_headers.C_HEADERS and not self.search.find(name, None):
                self.stand_ins[name] = host_headers.C_HEADERS[name]

    def is_toolkit_header(self, name: str) -> bool:
        resolved = self.resolved.get(name)
        return all(location and location.system for location in resolved) if resolved else name in self.stand_ins

    def toolkit_paths(self) -> dict[str, str]:
        """The toolkit headers that the user's code names, where a name means one file wherever it stands."""
        resolved = self.toolkit.resolved | self.resolved
        names = sorted({*self._named_by_user, host_headers.LIBCUDACXX_STDINT}.intersection(resolved))
        found = ((name, next(iter(resolved[name]))) for name in names if len(resolved[name]) == 1)
        return {name: self.search.path(location) for name, location in found if location and location.system}

    def user_paths(self) -> dict[str, list[str | None]]:
        """The paths that each name in the user's code means somewhere, with None for all but user headers."""
        return {name: list(set(map(self._user_path, self.resolved[name]))) for name in sorted(self._named_by_user)}
