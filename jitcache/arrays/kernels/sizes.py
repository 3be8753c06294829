"""Checks that the arrays in a call of a generated kernel are large enough for the user's code."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jitcache.arrays.base import DeviceArray
from jitcache.core import log
from jitcache.core.config import settings
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError, ArgumentWarning, UsageError
from jitcache.runtime.interop.strided import Strided
from jitcache.runtime.interop.strides import order_of
from jitcache.runtime.launch.arrays import try_read_array
from jitcache.toolchain.cxx import lexer

_CONDITION = re.compile(r"\b(?:if|for|while|switch|and|or)\b|\?|&&|\|\|")


class _Array(NamedTuple):
    """A pointer parameter, and how the code indexes it."""

    position: int
    name: str
    #: The bytes of what it points to, or 0 if that is not known.
    element_size: int
    #: Whether the code is sure to reach `name[i]` for every `i`.
    is_indexed: bool
    #: Whether that is its only use.
    is_only_indexed: bool


class _Extent(NamedTuple):
    """The shape, the size and the memory order of an argument."""

    shape: tuple[int, ...]
    nbytes: int
    is_fortran: bool


def _extent_of(value: Any) -> _Extent | None:
    """None for untyped memory, and for a value that is not an array. The launch reports the latter."""
    if isinstance(value, DeviceArray):
        return _Extent(value.shape, value.nbytes, order_of(value) == "F")
    info = None if isinstance(value, Strided) else try_read_array(value)
    if info is None or info.shape is None or info.nbytes is None:
        return None
    return _Extent(tuple(info.shape), info.nbytes, info.strides is not None and info.is_contiguous())


class SizeCheck:
    """Checks the number and the sizes of a generated kernel's arguments.

    The first array decides how far `i` goes. An array that the code uses only as `x[i]` must have that size, and
    one that it uses in other ways too must have no less. An array with no `x[i]`, such as a table, can have any size.
    So can every array if the code has a condition that could depend on `i`.

    Args:
        name: What errors call the kernel.
        kernel: Its signature.
        count: How many of its parameters are the user's.
        code: The user's code.
    """

    def __init__(self, name: str, kernel: Kernel, count: int, code: str) -> None:
        tokens = lexer.tokens(masked := lexer.Source(code).masked)
        subscripts = [at for at in range(len(tokens)) if tokens[at + 1 : at + 4] == ["[", "i", "]"]]
        is_guarded = "#" in tokens or (tokens.count("i") > len(subscripts) and _CONDITION.search(masked))
        indexed = [tokens[at] for at in subscripts if not (is_guarded or tokens[at - 1] in (".", "->"))]
        self._name, self._params = name, kernel.params[:count]
        self._arrays = [
            _Array(
                position,
                param.name or f"argument {position + 1}",
                param.pointee.size if param.pointee else 0,
                param.name in indexed,
                0 < indexed.count(param.name or "") == tokens.count(param.name or ""),
            )
            for position, param in enumerate(self._params)
            if param.kind == "pointer"
        ]
        if not self._arrays:
            raise UsageError(f"{name} needs an array among its arguments, such as 'float *x'")

    @property
    def first(self) -> int:
        """The position of the first array."""
        return self._arrays[0].position

    def arrays_in(self, args: Sequence[Any]) -> list[Any]:
        """The arguments for the pointer parameters. Raises `ArgumentError` unless there is one for each parameter."""
        if len(args) != len(self._params):
            listed = ", ".join(map(str, self._params))
            raise ArgumentError(f"{self._name}({listed}) takes {len(self._params)} arguments, but it got {len(args)}")
        return [args[array.position] for array in self._arrays]

    def size_of(self, args: Sequence[Any]) -> int:
        """The number of elements in the first array."""
        first = self.arrays_in(args)[0]
        if isinstance(first, DeviceArray):
            return first.size
        if (extent := _extent_of(first)) is None:
            raise ArgumentError(
                f"{self._name}: the size of {self._arrays[0].name} decides how many elements there are, so it must be "
                f"a device array, but it is {type(first).__name__}"
            )
        return math.prod(extent.shape)

    def check(self, args: Sequence[Any], indices: range, is_whole: bool) -> bool:
        """Check the arrays for these values of `i`, which are all of the first array's if `is_whole`.

        Returns whether the answer can be remembered: they fit, and so would any arguments with the same `key_of`.
        """
        problems = list(self._problems(args, indices, is_whole))
        for problem in problems:
            self._report(problem)
        return not problems and all(
            each is None or isinstance(each, (DeviceArray, int)) for each in self.arrays_in(args)
        )

    def _problems(self, args: Sequence[Any], indices: range, is_whole: bool) -> Iterator[str]:
        needed = max(indices[0], indices[-1]) + 1 if indices else 0
        first: tuple[str, _Extent] | None = None
        for array, value in zip(self._arrays, self.arrays_in(args), strict=True):
            if not array.is_indexed or (extent := _extent_of(value)) is None:
                continue
            size = math.prod(extent.shape)
            room = extent.nbytes // array.element_size if array.element_size else size
            first = first or (array.name, extent)
            if indices and min(indices[0], indices[-1]) < 0:
                yield f"i is negative in {indices}, and {array.name}[i] is used. For that, pass slice="
            elif room < needed or (is_whole and array.is_only_indexed and needed not in (size, room)):
                reach = (
                    f"{self._arrays[0].name} has {needed:,} elements" if is_whole else f"i goes up to {needed - 1:,}"
                )
                fix = "Pass arrays of one size, or choose the indices with range=slice(start, stop)"
                yield f"the sizes do not match: {reach}, but {array.name} has {room:,}. {fix}"
            elif extent.shape == first[1].shape and extent.is_fortran != first[1].is_fortran:
                yield (
                    f"one of {first[0]} and {array.name} is in C order and the other in Fortran order, so [i] would "
                    "pair other elements. Copy one into the other's order"
                )

    def _report(self, problem: str) -> None:
        mode = settings().check
        if mode == "error":
            raise SizeError(f"{self._name}: {problem}.")
        if mode == "warn":
            log.warn(f"{self._name}: {problem}.", ArgumentWarning)


class SizeError(ArgumentError, UsageError):
    """The arrays of a generated kernel do not fit each other. It is an argument check, and about their values."""
