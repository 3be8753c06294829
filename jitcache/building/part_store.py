"""Storing the parts of large sources. The cache's `parts` hold these, besides the records of `usage`.

| key | content |
| --- | --- |
| a result key | in place of its entry, the source's outline, or the part for its one name expression, as an entry |
| the md5 of what a kernel reaches | its part as an entry, or `whole` if the kernel cannot be a part |
| the md5 of a result key and a symbol | the key of that kernel's part |
"""

from typing import Any, NamedTuple

from jitcache.building.usage import Recorder
from jitcache.cache.storage import entry, format
from jitcache.cache.storage.tiers import Tiers
from jitcache.core.binary import Binary
from jitcache.core.lru import LruCache

_NEEDS_WHOLE = b"whole"


class Part(NamedTuple):
    key: str
    #: None if the kernel must come from the whole binary.
    binary: Binary | None
    is_new: bool = False


#: What a build leaves for its module, by result key: the preprocessed source, from which later code comes even if the
#: files change, and the recorder of its use.
units: LruCache[str, Any] = LruCache(4)
recorders: LruCache[str, Recorder] = LruCache(16)


def fetch(tiers: Tiers, key: str) -> Part | None:
    """The part with this key."""
    if found := tiers.fetch_partial(key):
        return Part(key, found.binary)
    return Part(key, None) if tiers.get("parts", key) == _NEEDS_WHOLE else None


def store(tiers: Tiers, part: Part) -> None:
    tiers.put_if_room("parts", part.key, entry.encode(part.binary, {}) if part.binary else _NEEDS_WHOLE)


def _link_key(result_key: str, symbol: str) -> str:
    return format.make_key(["kernel 1", result_key, symbol])


def fetch_linked(tiers: Tiers, result_key: str, symbol: str) -> Part | None:
    """The part that `link` gave to a kernel of the source with this result key."""
    key = (tiers.get("parts", _link_key(result_key, symbol)) or b"").decode("latin-1")
    return fetch(tiers, key) if format.is_key(key) else None


def link(tiers: Tiers, result_key: str, symbol: str, part: Part) -> None:
    tiers.put_if_room("parts", _link_key(result_key, symbol), part.key.encode())
