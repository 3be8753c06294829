"""Listing how the binaries in some caches were built, which their keys do not tell."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jitcache.cache.storage import entry, eviction, format
from jitcache.cache.storage.bundle import Bundle
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.format import Store
from jitcache.cache.storage.tiers import Tiers
from jitcache.core.binary import Binary
from jitcache.core.lru import LruCache


class Form(NamedTuple):
    """The form in which some source was built."""

    #: These members of the request's description.
    arch: str
    code: str | None
    target: str
    backend: str
    name_expressions: tuple[str, ...]
    #: The binary's own target and archs. They can differ, as when nvcc adds PTX to a fatbin.
    kind: str
    members: tuple[str, ...]

    def of_binary(self, binary: Binary) -> Form:
        """This form, with the target and the archs of `binary`."""
        return self._replace(kind=binary.target, members=tuple(filter(None, binary.arch.split(","))))


#: By a store and an entry's key. The tuple is empty for an entry that is not a build's, such as a link's.
_forms: LruCache[tuple[object, str], tuple[Form, ...]] = LruCache(100_000)


def _form_of(content: bytes | None) -> tuple[Form, ...]:
    if content is None or (binary := entry.decode(content)) is None:
        return ()
    about = entry.description(content)
    try:
        arch, target, backend = (format.expect(about.get(name), str) for name in ("arch", "target", "backend"))
        expressions = format.expect(about.get("name_expressions"), list)
        format.expect_each([*expressions, about.get("code") or ""], str)
    except format.MalformedRecord:
        return ()
    return (Form(arch, about.get("code"), target, backend, tuple(expressions), "", ()).of_binary(binary),)


def _content(store: Store, key: str) -> bytes | None:
    """An entry's content. A folder's `get` would mark every entry as used."""
    return store.peek("entries", key) if isinstance(store, DiskStore) else store.get("entries", key)


def _entries(store: Store) -> Iterator[tuple[object, str]]:
    if isinstance(store, Bundle):
        yield from ((store, key) for key in store.keys("entries"))
    elif isinstance(store, DiskStore) and store.is_trusted():
        yield from ((store.base, item.key) for item in eviction.scan(store.base) if item.kind == "entries")


def forms_in(tiers: Tiers) -> set[Form]:
    """The forms of all the entries in the caches on disk. A process reads each entry once."""
    found: set[Form] = set()
    for store in tiers.on_disk:
        for identity in _entries(store):
            forms = _forms.get(identity)
            found.update(_forms.put(identity, _form_of(_content(store, identity[1]))) if forms is None else forms)
    return found
