"""Names for modules and kernels that follow from their content, for the graphs and caches of frameworks."""

from __future__ import annotations

import collections
import itertools
import weakref
from typing import Any

# What holds kernels, by its `id()` and its identity. The `id()` is there since a subclass need not be hashable.
_owners: weakref.WeakValueDictionary[tuple[int, object], Any] = weakref.WeakValueDictionary()
_copies: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)


def register(owner: object, key: str, is_unique: bool) -> str:
    """Record that `owner` holds the kernels with this key, in place of any that it held, and return its identity.

    Owners with equal identities can stand for each other. One that `is_unique` has a serial number after its key.
    """
    identity = f"{key}#{next(_copies[key])}" if is_unique else key
    _owners.pop((id(owner), vars(owner).get("_identity")), None)
    _owners[id(owner), identity] = owner
    return identity


def find_owner(identity: str) -> Any:
    """The living owner with this identity, or else the only one with its key. None if there is neither."""
    key = identity.partition("#")[0]
    found = {its: owner for (_, its), owner in _owners.copy().items() if str(its).partition("#")[0] == key}
    return found.get(identity, next(iter(found.values())) if len(found) == 1 else None)
