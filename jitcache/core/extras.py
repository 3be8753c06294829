"""Adding attributes to a named tuple that has been released, without changing its items."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import Self


class Extras:
    """A base, listed before a named tuple's, for a class with more attributes than items.

    The attributes that `_extras` names have their defaults in the class. They are set with `_replace`, compared and
    pickled like the items, but do not show when the tuple is indexed or unpacked.
    """

    _extras: ClassVar[tuple[str, ...]]

    def _replace(self, /, **changes: Any) -> Self:
        extras = {name: changes.pop(name, getattr(self, name)) for name in self._extras}
        changed: Self = super()._replace(**changes)  # type: ignore[misc]
        vars(changed).update(extras)
        return changed

    __replace__ = _replace

    def __eq__(self, other: object) -> bool:
        equal = super().__eq__(other)
        if equal is True and isinstance(other, type(self)):
            return all(getattr(self, name) == getattr(other, name) for name in self._extras)
        return equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__
