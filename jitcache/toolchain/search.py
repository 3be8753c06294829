"""Retracing a compiler's search for headers, to learn what it read and where it found nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.core.dependencies import Dependencies, RootedPath, Roots
from jitcache.toolchain.cxx import directives
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import as_included, clean, encode


class Doubt(Exception):
    """What a build read cannot be known for sure."""


class Spot(NamedTuple):
    """A folder or a file, and whether it is the toolkit's or the host compiler's."""

    place: RootedPath
    system: bool

    def parent(self) -> Spot:
        return Spot(self.place.parent(), self.system)


_system_probes: dict[tuple[str, int, int], list[str]] = {}


def _spliced(data: bytes) -> bytes:
    return data.replace(b"\\\r\n", b"").replace(b"\\\n", b"").replace(b"\\\r", b"")


def lexed(text: str | bytes) -> Source:
    """Lex one of the user's files. Raises `Doubt` if it is no text, or if a compiler might read it otherwise."""
    try:
        source = Source(clean(text))
    except ValueError as problem:
        raise Doubt(str(problem)) from None
    if source.ambiguity:
        raise Doubt(f"the source has {source.ambiguity}")
    return source


def embeds(source: Source) -> bool:
    """Whether it reads or looks for a file that is no header."""
    return any(d.name == "embed" or "__has_embed" in d.text for d in source.directives)


def may_embed(data: bytes) -> bool:
    return b"embed" in _spliced(data) and embeds(lexed(data))


def under_roots(system_files: Iterable[RootedPath], roots: Roots) -> list[str]:
    """A folder that the user names can hold their headers among the toolkit's. These are checked on every build."""
    folders = tuple(folder + "/" for name, folder in roots.items() if name != "source")
    return [place.path for place in system_files if place.path.startswith(folders) and "/cccl/" not in place.path]


class Search:
    """The folders that a compiler searches, and a record of each look into them."""

    def __init__(
        self, quoted: Sequence[Spot], angled: Sequence[Spot], roots: Roots, known: dict[Spot, bool] | None = None
    ) -> None:
        """`known` holds earlier looks for system headers, and gains these."""
        self._roots, self._known = roots, {} if known is None else known
        self._quoted, self._angled = [*quoted, *angled], list(angled)
        #: Folders that the compiler skipped as repeats. They could stop being repeats.
        self.shadows: list[Spot] = []
        self.looked: dict[Spot, bool] = {}
        self._answers: dict[tuple[str, bool], Spot | None] = {}
        self._probed: set[RootedPath] = set()
        #: What the user's own code asks `__has_include` about.
        self.probe_names: list[str] = []

    def path(self, spot: Spot) -> str:
        return spot.place.locate(self._roots)

    def exists(self, spot: Spot) -> bool:
        path = self.path(spot)
        return os.access(path, os.F_OK) and os.path.isfile(path)  # The first is the quicker way to hear no.

    def look(self, folder: Spot, name: str) -> Spot | None:
        spot = Spot(folder.place.child(name), folder.system and not name.startswith("/"))
        answers = self._known if spot.system else self.looked
        exists = answers.get(spot)
        if exists is None:
            exists = answers[spot] = self.exists(spot)
        self.looked[spot] = exists
        return spot if exists else None

    def first(self, name: str, beside: Spot | None) -> Spot | None:
        """The file that an `#include` finds. `beside` is the including file's folder, or None for `<name>`."""
        if beside is not None and (found := self.look(beside, name)):
            return found
        question = (name, beside is None)
        if question not in self._answers:
            for folder in self.shadows:
                self.look(folder, name)
            found_in = (self.look(folder, name) for folder in (self._angled if beside is None else self._quoted))
            self._answers[question] = next(filter(None, found_in), None)
        return self._answers[question]

    def every(self, name: str, besides: Iterable[Spot] = ()) -> list[Spot]:
        """Each file that `name` could mean, wherever the search for it starts."""
        found = (self.look(folder, name) for folder in (*besides, *self._quoted, *self.shadows))
        return list(filter(None, found))

    def follow_own_probes(self, texts: Iterable[str], besides: Iterable[Spot]) -> None:
        """Record the `__has_include` tests in the given texts and in the user's files found so far."""
        own = [spot for spot, exists in self.looked.items() if exists and not spot.system]
        folders = list(dict.fromkeys([*besides, *(spot.parent() for spot in own)]))
        for text in (*map(encode, texts), *(scratch.read(self.path(spot)) for spot in own)):
            if b"has_include" in _spliced(text).lower():
                for name in directives.probed_headers(lexed(text)):
                    if name is None:
                        raise Doubt("__has_include takes its header from a macro")
                    self.probe_names.append(name)
                    self.every(name, folders)
                    self._probed.update(folder.place.child(name) for folder in (*folders, *self._quoted))

    def follow_system_probes(self) -> None:
        for spot in [spot for spot, exists in self.looked.items() if exists and spot.system]:
            for name in self._probes_in(self.path(spot)):
                self.every(name, [spot.parent()])

    @staticmethod
    def _probes_in(path: str) -> list[str]:
        stat = os.stat(path)
        identity = (path, stat.st_ino, stat.st_ctime_ns)
        if identity not in _system_probes:
            data = scratch.read(path)
            asks = b"has_include" in data or b"HAS_INCLUDE" in data
            names = directives.probed_headers(Source(as_included(data))) if asks else ()
            _system_probes[identity] = list(filter(None, names))
        return _system_probes[identity]

    def inputs(self, temporary: str) -> Dependencies:
        """What was found and not found, outside the build's `temporary` folder."""

        places: dict[tuple[bool, bool], list[RootedPath]] = {(s, e): [] for s in (False, True) for e in (False, True)}
        for (place, system), exists in self.looked.items():
            if system or not place.path.startswith(temporary):
                places[system, exists].append(place)
        absent, files, system_absent, system_files = map(tuple, places.values())
        return Dependencies(files, absent, system_files, system_absent, tuple(p for p in absent if p in self._probed))
