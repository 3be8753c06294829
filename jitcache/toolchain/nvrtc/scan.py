"""The headers that an NVRTC build could read. NVRTC cannot say, so every `#include` counts, in every `#if` branch."""

from __future__ import annotations

import hashlib
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.core.dependencies import RootedPath, Roots
from jitcache.core.request import Request
from jitcache.toolchain import discovery
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx import directives
from jitcache.toolchain.cxx.directives import Include
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import as_included, clean
from jitcache.toolchain.nvrtc import host_headers
from jitcache.toolchain.search import Doubt, Search, Spot, embeds

_TOOLKIT_INCLUDES = ("include/cuda_fp16.h", "targets/*/include/cuda_fp16.h", "../cuda_runtime/include/cuda_fp16.h")


class UserFile(NamedTuple):
    """The source, or one of the user's headers."""

    #: Its canonical path, and a path by which it is reached. Both are empty for the source.
    path: str
    shown: str
    source: Source
    #: It has a BOM or a lone carriage return, which NVRTC does not read.
    needs_cleaning: bool
    #: Each include, with the canonical path of the user's header that it finds, if it finds one.
    includes: list[tuple[Include, str | None]]


def toolkit_folders(library: str, request: Request, context: BuildContext) -> list[str]:
    """The toolkit's include folders: those beside NVRTC, else those beside nvcc."""
    beside = os.path.dirname(os.path.dirname(library)) if library else None
    header = discovery.find_part(_TOOLKIT_INCLUDES, beside, request.nvcc, context.environ)
    folders = [os.path.dirname(header)] if header else []
    if not any(os.path.isdir(os.path.join(folder, part, "cub")) for folder in folders for part in ("", "cccl")):
        patterns = ("include/cccl/cub", "targets/*/include/cccl/cub", "../cuda_cccl/include/cub")
        if cub := discovery.find_part(patterns, beside, request.nvcc, context.environ):
            folders.append(os.path.dirname(cub))
    folders += [path for folder in folders if os.path.isdir(path := os.path.join(folder, "cccl"))]
    return [*dict.fromkeys(folders), *filter(None, [discovery.pycuda_headers()])]


def _canonical(path: str) -> str:
    """One spelling of a path. A link to a file stays, since the file's own includes are looked for beside the link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


class _Walk:
    """A walk over `#include` lines."""

    def __init__(self, folders: Sequence[Spot], roots: Roots) -> None:
        self.search = Search([], folders, roots)
        #: The stand-ins that are needed, by name.
        self.supplied: dict[str, str] = {}
        #: Each file that a name was found to mean.
        self.meanings: dict[str, set[Spot | None]] = {}
        #: The files that were reached, in order. It grows while it is walked.
        self.reached: list[Spot] = []
        self._seen: set[tuple[str | None, str]] = set()

    def reach(self, spot: Spot) -> None:
        # `a/../b.h` and `b.h` may include each other under ever longer names.
        path = self.search.path(spot)
        if "./" in path:
            path = _canonical(path)
        if (spot.place.root, path) not in self._seen:
            self._seen.add((spot.place.root, path))
            self.reached.append(spot)

    def follow(self, includes: Iterable[Include], beside: Spot | None, *, own: bool) -> list[Spot | None]:
        """Reach what each include could find, and give the file that each finds first."""
        return [self._follow(include, beside, own) for include in includes]

    def _follow(self, include: Include, beside: Spot | None, own: bool) -> Spot | None:
        if (name := include.name) is None:
            return None
        found = self.search.first(name, beside if include.quoted else None)
        if found is None:
            stand_in = host_headers.C_HEADERS.get(name, host_headers.CXX_HEADERS.get(name) if own else None)
        else:
            stand_in = host_headers.REPLACEMENTS.get(name) if own and found.system else None
        if stand_in is None:
            self.meanings.setdefault(name, set()).add(found)
            for spot in self.search.every(name) if include.is_next else filter(None, [found]):
                self.reach(spot)
        elif name not in self.supplied:
            self.supplied[name] = stand_in
            self.follow(directives.includes(Source(stand_in)), None, own=False)
        return None if include.is_next else found


def _identity(path: str) -> tuple[int, int]:
    stat = os.stat(path)
    return stat.st_ino, stat.st_ctime_ns


class _ToolkitWalk(_Walk):
    """All that some toolkit headers lead to. For CUB that is over a thousand files, so the last few walks are kept."""

    def __init__(self, starts: Sequence[Spot], folders: Sequence[Spot], context: BuildContext) -> None:
        super().__init__(folders, context.roots)
        self._identities: dict[str, tuple[int, int]] = {}
        digests = hashlib.md5(usedforsecurity=False)
        for spot in starts:
            self.reach(spot)
        for spot in self.reached:
            if spot.system:
                path = self.search.path(spot)
                self._identities[path] = _identity(path)
                digests.update(context.digest(path).encode())
                source = Source(as_included(scratch.read(path)))
                self.follow(directives.includes(source), spot.parent(), own=False)
        self.search.follow_system_probes()
        #: Of the content of them all.
        self.digest = digests.hexdigest()
        #: One of them includes a header of the user's.
        self.entangled = not all(spot.system for spot in self.reached)
        looked = self.search.looked
        self.search.looked = {
            spot: found for spot, found in looked.items() if found or not spot.place.path.startswith(context.folder)
        }
        self._absent = [self.search.path(spot) for spot, found in self.search.looked.items() if not found]
        probed = (self.search.path(spot) for spot, found in self.search.looked.items() if found)
        self._identities = {path: self._identities.get(path) or _identity(path) for path in probed} | self._identities

    def __len__(self) -> int:
        return len(self.reached)

    def paths(self) -> tuple[str, ...]:
        return tuple(self.search.path(spot) for spot in self.reached if spot.system)

    def still_holds(self) -> bool:
        try:
            same = all(_identity(path) == known for path, known in self._identities.items())
        except OSError:
            return False
        return same and not any(os.access(path, os.F_OK) and os.path.isfile(path) for path in self._absent)


_recent: deque[tuple[object, _ToolkitWalk]] = deque(maxlen=4)


def _toolkit_walk(starts: list[Spot], folders: Sequence[Spot], request: Request, context: BuildContext) -> _ToolkitWalk:
    lasting = [spot for spot in folders if not spot.place.path.startswith(context.folder)]
    question = (starts, lasting, dict(context.roots), [name for name, _ in request.headers])
    for asked, walk in _recent.copy():
        if asked == question and walk.still_holds():
            return walk
    walk = _ToolkitWalk(starts, folders, context)
    if starts and not walk.entangled:
        _recent.appendleft((question, walk))
    return walk


class Scan(_Walk):
    def __init__(self, request: Request, context: BuildContext, folders: Sequence[Spot], forced: Sequence[str]) -> None:
        super().__init__(folders, context.roots)
        #: The source, and then each of the user's headers once.
        self.files: list[UserFile] = []
        #: The raw content of the user's headers.
        self.own: dict[Spot, bytes] = {}
        #: Why the list of headers may be incomplete.
        self.doubt: str | None = None
        beside = Spot(RootedPath("source", ""), False) if request.path else None
        self._follow_own(request.source, "", beside)
        for name in forced:
            for spot in self.search.every(name, [Spot(RootedPath(None, ""), False), *filter(None, [beside])]):
                self.meanings.setdefault(name, set()).add(spot)
                self.reach(spot)
        while True:  # More than once only if a header of the user's shadows one that the toolkit includes.
            for spot in self.reached:
                if not spot.system and spot not in self.own:
                    self.own[spot] = scratch.read(self.search.path(spot))
                    self._follow_own(self.own[spot], self.search.path(spot), spot.parent())
            self.toolkit = _toolkit_walk([spot for spot in self.reached if spot.system], folders, request, context)
            count = len(self.reached)
            for spot in self.toolkit.reached if self.toolkit.entangled else ():
                if not spot.system:
                    self.reach(spot)
            if len(self.reached) == count:
                break
        self.files = list({file.path: file for file in self.files}.values())
        self._named_by_user = set(self.meanings)
        self.search.looked.update((spot, True) for spot in self.own)
        self._follow_probes(request, beside)
        self.supplied = self.toolkit.supplied | self.supplied
        for name in (*self._named_by_user, *self.supplied):
            if name in self.toolkit.meanings:
                self.meanings[name] = self.meanings.get(name, set()) | self.toolkit.meanings[name]
        #: The looks that the user's own code led to. `search` gains the toolkit's.
        self.own_looks = dict(self.search.looked)
        self.search.looked.update(self.toolkit.search.looked)

    def _follow_own(self, text: str | bytes, path: str, beside: Spot | None) -> None:
        try:
            source = Source(clean(text))
        except ValueError as problem:
            self.doubt = str(problem)
            return
        includes = directives.includes(source)
        if source.ambiguity:
            self.doubt = f"{os.path.basename(path) or 'the source'} has {source.ambiguity}, which compilers differ on"
        if embeds(source):
            self.doubt = "the source uses #embed"
        if not all(include.name for include in includes):
            self.doubt = "an #include names its file by a macro"
        found = [self._user_path(spot) for spot in self.follow(includes, beside, own=True)]
        needs_cleaning = isinstance(text, bytes) and bool(re.search(rb"\A\xef\xbb\xbf|\r(?![\n\0])", text))
        real = path and _canonical(path)
        self.files.append(UserFile(real, path, source, needs_cleaning, list(zip(includes, found, strict=True))))

    def _user_path(self, spot: Spot | None) -> str | None:
        return _canonical(self.search.path(spot)) if spot and not spot.system else None

    def _follow_probes(self, request: Request, beside: Spot | None) -> None:
        flags = "".join(f"#define {name} {value}\n" for name, value in request.defines)
        flags += "".join(f"#define FLAG {option}\n" for option in request.options)
        try:
            self.search.follow_own_probes([request.source, flags], filter(None, [beside]))
        except Doubt as doubt:
            self.doubt = str(doubt)
        for name in self.search.probe_names:
            if name in host_headers.C_HEADERS and not self.search.first(name, None):
                self.supplied[name] = host_headers.C_HEADERS[name]

    def is_toolkit_header(self, name: str) -> bool:
        meanings = self.meanings.get(name)
        return all(spot and spot.system for spot in meanings) if meanings else name in self.supplied

    def toolkit_paths(self) -> dict[str, str]:
        """The toolkit headers that the user's code names, where a name means one file wherever it stands."""
        meanings = self.toolkit.meanings | self.meanings
        names = sorted({*self._named_by_user, host_headers.LIBCUDACXX_STDINT}.intersection(meanings))
        found = ((name, next(iter(meanings[name]))) for name in names if len(meanings[name]) == 1)
        return {name: self.search.path(spot) for name, spot in found if spot and spot.system}

    def user_paths(self) -> dict[str, list[str | None]]:
        """The paths that each name in the user's code means somewhere, with None for all but user headers."""
        return {name: list(set(map(self._user_path, self.meanings[name]))) for name in sorted(self._named_by_user)}
