"""Names for modules and kernels that follow from their content, for the graphs and caches of frameworks."""

from __future__ import annotations

import collections
import itertools
import weakref
from typing import Any

from jitcache.building.artifact import Artifact

# The living modules by `id()`, since a subclass need not be hashable.
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_copies: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)


def register(module: object, artifact: Artifact) -> str:
    """Record that a module holds this artifact, and return its identity.

    Modules with equal identities can stand for each other. So the identity is the artifact's key, with a serial number
    if the module has device variables of its own. One that was linked or loaded from bytes may have some.
    """
    _modules[id(module)] = module
    key = artifact.key
    return f"{key}#{next(_copies[key])}" if artifact.state or artifact.recipe is None else key


def find_module(identity: str) -> Any:
    """The living module with this identity, or else the only one with its key. None if there is neither."""
    key = identity.partition("#")[0]
    living = (reference() for reference in _modules.valuerefs())
    found = {module._identity: module for module in living if module is not None and module.artifact.key == key}
    return found.get(identity, next(iter(found.values())) if len(found) == 1 else None)
