"""Telling autograd that a tensor has been written, so that a backward pass which saved it raises an error."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from jitcache.runtime.interop.views import array_kind


@functools.cache
def version_bumper() -> Callable[[tuple[Any, ...]], object]:
    """The function that bumps the version of each tensor in a tuple. torch must have been imported."""
    torch = sys.modules["torch"]
    bump = torch._C._increment_version
    if torch.__version__ >= (2, 5):
        return bump  # type: ignore[no-any-return]
    return lambda tensors: [bump(tensor) for tensor in tensors if not tensor.is_inference()]


def bump_version(array: Any) -> None:
    """Bump the version of an array that is written, if it is a torch tensor."""
    if array_kind(array.__class__) == "torch":
        version_bumper()((array,))
