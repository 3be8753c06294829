"""Recognising another library's classes by name, so that the library need not be imported."""

from collections.abc import Mapping
from typing import TypeVar

_Value = TypeVar("_Value")


def find_by_class(table: Mapping[tuple[str, str], _Value], cls: type) -> _Value | None:
    """The value for `cls` or its nearest base, in a table whose keys are a top-level package and a class's name."""
    keys = ((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
    return next((table[key] for key in keys if key in table), None)
