"""Classes that pickles from 0.1.0 and 0.1.1 name, and that have since changed their form or their name."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

from jitcache.building import artifact
from jitcache.errors import LogicError

_NotLinkedError = LogicError


class _MatchesEveryArtifact(ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, artifact.Artifact)


class Artifact(artifact.Artifact, tuple[Any, ...], metaclass=_MatchesEveryArtifact):
    """Loads an `Artifact` that was pickled as a named tuple.

    Pickle protocols from 2 on call this `__new__`, and get a plain artifact. Protocols 0 and 1 call `tuple.__new__` and
    nothing else. Their object stays of this class, and reads its attributes from a plain artifact made of its tuple.
    """

    def __new__(cls, *fields: Any, **named: Any) -> Any:
        return artifact.Artifact(*fields, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(artifact.Artifact(*tuple.__iter__(self)), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return artifact.Artifact, tuple(tuple.__iter__(self))
