"""The classes of signatures as pickles up to version 3 name them. Those hold some fields beside a shorter tuple."""

from __future__ import annotations

from typing import Any

from jitcache.compat import entries
from jitcache.core import kernel
from jitcache.core.cxx import parameter, template


class _Pickled:
    """A base for what such a pickle makes. It forwards everything to the named tuple with all the fields."""

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else getattr(_current(self), name)

    def __eq__(self, other: object) -> bool:
        return bool(_current(self) == _current(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_current(self))

    def __iter__(self) -> Any:
        return iter(_current(self))

    def __getitem__(self, index: Any) -> Any:
        return _current(self)[index]

    def __repr__(self) -> str:
        return repr(_current(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(_current(self)), tuple(_current(self))


class Param(_Pickled, parameter.Param): ...


class Struct(_Pickled, parameter.Struct): ...


class Kernel(_Pickled, kernel.Kernel): ...


class KernelTemplate(_Pickled, template.KernelTemplate): ...


def _current(value: Any) -> Any:
    """The value with each `_Pickled` in it replaced by the named tuple that it stands for."""
    if not isinstance(value, tuple):
        return value
    items = [_current(item) for item in tuple.__iter__(value)]
    if isinstance(value, _Pickled):
        current = type(value).__bases__[1]
        return current(*items)._replace(**{name: _current(item) for name, item in vars(value).items()})
    # Protocols 0 and 1 do not give a named tuple the fields that were added since.
    added = list(getattr(value, "_fields", ()))[len(items) :]
    return tuple.__new__(type(value), [*items, *(value._field_defaults[name] for name in added)])  # type: ignore[attr-defined]


class Kernels(kernel.Kernels):
    """Turns into a plain `Kernels` once the pickle has given its attributes, of which the oldest have only two."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = kernel.Kernels  # type: ignore[assignment]
        kernels, aliases = map(_current, state["_by_name"].values()), state["_aliases"]
        templates, variables = state.get("templates"), entries.variables_of(state.get("variables") or {})
        revision = state.get("revision", 0 if templates is None else 1)
        kernel.Kernels.__init__(self, kernels, aliases, map(_current, templates or ()), variables, revision)


Clue = template.DeductionSite
