"""`Artifact` as version 1 of its pickles names it. It was a named tuple then."""

from __future__ import annotations

from typing import Any

from jitcache.building import artifact


class _MatchesEveryArtifact(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, artifact.Artifact)


class Artifact(artifact.Artifact, tuple[Any, ...], metaclass=_MatchesEveryArtifact):
    """Pickle protocols from 2 on call this `__new__`, and get a plain artifact.

    Protocols 0 and 1 call `tuple.__new__` and nothing else. Their object stays of this class, and takes its attributes
    from its tuple when the first is needed.
    """

    def __new__(cls, *fields: Any, **named: Any) -> Any:
        return artifact.Artifact(*fields, **named)

    def __getattr__(self, name: str) -> Any:
        if not vars(self):
            artifact.Artifact.__init__(self, *tuple.__iter__(self))
        return object.__getattribute__(self, name)
