"""Manifests: from a raw request to its result key, without running a preprocessor.

A manifest holds the last few variants of one request. A variant is the conditions under which a build gave one
result key: files, absent paths, tools and environment. The toolkit's and the host compiler's headers are much the
same for every kernel, so their snapshot is a record of its own, checked once a process.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..request import Inputs, Place, Prepared, Roots
from . import format, snapshot
from .layers import Layers
from .snapshot import Watch

MAX_VARIANTS = 12
#: Raised when a fix makes some requests lead to other keys. Where there is a compiler, an older variant is not trusted:
#: the key is worked out again, and a sound entry is still found under it. A variant with no revision has the first.
REVISION = 2

Variant = dict[str, Any]


class Order(NamedTuple):
    """A request as the cache sees it."""

    #: The manifest's key. It holds no include folder's path, and nothing about the compiler.
    key: str
    #: The same for all requests of one source, so that a miss can be compared with the last of them.
    topic: str
    #: The request, for people and for miss reasons.
    about: Mapping[str, Any]
    roots: Roots
    #: The variables that add flags, and those that only say where things are.
    flags: Mapping[str, str]
    places: Mapping[str, str]
    #: Answers a question from `Inputs.lookups`, given the environment.
    locate: Callable[[str, Mapping[str, str]], str | None]
    native: bool = False


_checked_headers: set[str] = set()
_recent_headers: deque[tuple[object, Watch, bytes]] = deque(maxlen=4)


def _working_directory() -> str:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return ""


def _variable_digest(environ: Mapping[str, str], name: str) -> str | None:
    """A wrapper script could mention any variable, a password among them."""
    return format.make_key([environ[name]]) if name in environ else None


class Conditions:
    """One variant, ready to be checked again and again.

    With `portable`, only what the user owns is compared: that is all a machine without a compiler has.
    """

    def __init__(self, variant: Variant, order: Order, layers: Layers, *, portable: bool = False) -> None:
        self.variant, self._order, self._layers, self._portable = variant, order, layers, portable
        self._own = Watch(variant["user"], order.roots, "header", layers.local)
        self._tools = Watch(variant["tools"], order.roots, "compiler file", layers.local)
        self._lookups = variant["lookups"]

    def expect_same_machine(self, environ: Mapping[str, str]) -> None:
        """From now on, a portable variant holds only until a compiler is installed."""
        self._lookups = [(question, self._order.locate(question, environ)) for question, _ in self._lookups]

    @property
    def renewed(self) -> int:
        return self._own.renewed + self._tools.renewed

    def first_change(self, environ: Mapping[str, str]) -> str | None:
        """The full check."""
        variant, order = self.variant, self._order
        for mine, theirs in [(order.flags, variant["flags"])] + [(order.places, variant["places"])] * (
            not self._portable
        ):
            for name in sorted({*mine, *theirs}):
                if mine.get(name) != theirs.get(name):
                    return f"{name} changed: {theirs.get(name, '')!r} -> {mine.get(name, '')!r}"
        if variant["fallback"] and not order.native:
            return "the compiler does not know this arch"
        if self._portable:
            return self._own.change()
        if variant.get("revision", 1) < REVISION:
            return "an earlier version of jitcache built it, in a way that could give a wrong binary"
        if variant["pinned"] and variant["pinned"]["roots"] != order.roots:
            return "the binary holds the source's path, which changed"
        return self.change(environ) or self._system_change()

    def change(self, environ: Mapping[str, str]) -> str | None:
        """The part of the check that is repeated on every build."""
        if reason := self._own.change():
            return reason
        for question, answer in self._lookups:
            if (now := self._order.locate(question, environ)) != answer:
                name = question.split(":")[1] if ":" in question else question
                return f"{name} changed: {answer or 'none'} -> {now or 'none'}"
        if self._portable:
            return None
        variant = self.variant
        if variant["pinned"] and variant["pinned"]["cwd"] != _working_directory():
            return "the binary holds the working directory, which changed"
        for name, digest in variant["variables"].items():
            if _variable_digest(environ, name) != digest:
                return f"{name} changed, which a wrapper script uses"
        return self._tools.change()

    def _system_change(self) -> str | None:
        key = self.variant["headers"]
        if key is None or key in _checked_headers:
            return None
        content = self._layers.get("headers", key)
        if content is None:
            return "the record of the toolkit's headers is gone"
        state = format.parse(content)
        watch = Watch(state, {}, "system header", self._layers.local)
        if reason := watch.change():
            return reason
        if watch.renewed:  # Another machine's stats. Keep ours, so that the next process need not compare content.
            self.variant["headers"] = _keep_headers(format.dump(state), self._layers)
            self._tools.renewed += watch.renewed
        _checked_headers.update((key, self.variant["headers"]))
        return None


def _keep_headers(content: bytes, layers: Layers) -> str:
    key = format.make_key([content])
    if layers.local and layers.local.get("headers", key) is None:
        layers.local.put("headers", key, content)
    return key


def _system_record(inputs: Inputs, layers: Layers, started: int) -> str | None:
    """Store the snapshot of the system's headers, and give its key. The last few are reused while no stat differs."""
    paths = (inputs.system_files, inputs.system_absent)
    if not any(paths):
        return None
    reusable = (text for known, watch, text in _recent_headers.copy() if known == paths and watch.is_untouched())
    if (content := next(reusable, None)) is None:
        state = snapshot.take(*paths, {}, started, layers.local)
        content = format.dump(state)
        _recent_headers.appendleft((paths, Watch(state, {}, "", None), content))
    key = _keep_headers(content, layers)
    _checked_headers.add(key)
    return key


def parse(content: bytes | None) -> list[Variant]:
    with contextlib.suppress(ValueError):
        if isinstance(variants := format.parse(content or b"[]"), list):
            return [variant for variant in variants if isinstance(variant, dict)]
    return []


def variants(order: Order, layers: Layers) -> list[Variant]:
    """Newest first, and the local cache's before those of read-only ones."""
    return [variant for store in layers.readable for variant in parse(store.get("manifests", order.key))]


def make(
    key: str, prepared: Prepared, inputs: Inputs, order: Order, layers: Layers, environ: Mapping[str, str], started: int
) -> Variant:
    """Raises `Unsteady` or `OSError` if an input changed after `started`."""
    roots, store = order.roots, layers.local
    own = snapshot.take(inputs.files, inputs.absent, roots, started, store)
    snapshot.check_steady(inputs.files, inputs.probed, roots, started)
    tools = snapshot.take([Place(None, path) for path in inputs.tools], (), roots, started, store)
    tools["files"] += snapshot.take([Place(None, path) for path in inputs.copies], (), roots, None, store)["files"]
    return {
        "key": key,
        "revision": REVISION,
        "compiler": prepared.compiler,
        "log": prepared.log,
        "fallback": prepared.fallback,
        "flags": dict(order.flags),
        "places": dict(order.places),
        "variables": {name: _variable_digest(environ, name) for name in inputs.variables},
        "lookups": [list(pair) for pair in inputs.lookups],
        "pinned": {"roots": dict(roots), "cwd": _working_directory()} if inputs.pinned else None,
        "user": own,
        "tools": tools,
        "headers": _system_record(inputs, layers, started),
    }


def _essence(variant: Variant) -> object:
    """What tells variants apart: not their stamps."""
    files = [[state[:3] for state in variant.get(part, {}).get("files", ())] for part in ("user", "tools")]
    return [files, *map(variant.get, ("key", "flags", "places", "variables", "lookups", "pinned"))]


def add(manifest_key: str, new: list[Variant], layers: Layers) -> bool:
    """Put variants at the front of the local manifest. If two writers race, one's variant is lost, at no harm."""
    if layers.local is None:
        return False
    essences = list(map(_essence, new))
    others = [old for old in parse(layers.local.get("manifests", manifest_key)) if _essence(old) not in essences]
    return layers.local.put("manifests", manifest_key, format.dump([*new, *others][:MAX_VARIANTS]))
