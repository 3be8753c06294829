"""Generates the source of kernels that loop over elements, and defines `ElementwiseKernel`."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from jitcache.arrays.base import current_device, key_of, remember
from jitcache.arrays.dtypes import Argument
from jitcache.arrays.kernels.sizes import SizeCheck
from jitcache.arrays.kernels.source import (
    BuildSettings,
    build_module,
    check_name,
    index_type,
    names_in,
    parameter_list,
    user_code,
)
from jitcache.core.fork import cached_property
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES
from jitcache.errors import ArgumentError, UnsupportedError, UsageError
from jitcache.runtime.device_data import splay
from jitcache.runtime.memory.default_pool import default_pool

if TYPE_CHECKING:
    from jitcache.modules.function import Function
    from jitcache.modules.source import SourceModule

_PLAIN_BOUNDS = {int, type(None)}


def elementwise_source(
    name: str,
    parameters: str,
    operation: str,
    loop: str = "n",
    preamble: str = "",
    before: str = "",
    after: str = "",
    index: str = "size_t",
) -> str:
    """The source of a kernel that runs `operation` for each `i`, in strides of its whole grid.

    Args:
        name: The kernel's name.
        parameters: Its parameters.
        operation: The body of the loop.
        loop: "n" adds that parameter, and `i` goes from 0 to `n`. "range" adds `start`, `stop` and `step`.
            "given" adds nothing, since `parameters` has an `n`.
        preamble: What comes before the kernel.
        before, after: What each thread does before and after its loop.
        index: The type of `i` and `n`. With "range", `i` is always signed.
    """
    taken = names_in(parameters) if loop != "given" else set()
    n, start, stop, step = (f"jitcache_{each}" if each in taken else each for each in ("n", "start", "stop", "step"))
    if loop == "range":
        added = f", long {start}, long {stop}, long {step}"
        declaration = f"long i = {start} + (cta_start + tid) * {step}"
        steps = f"{step} < 0 ? i > {stop} : i < {stop}; i += total_threads * {step}"
    else:
        added = f", {index} {n}" if loop == "n" else ""
        declaration, steps = f"{index} i = cta_start + tid", f"i < {n}; i += total_threads"
    return f"""{user_code("preamble", preamble)}
extern "C" __global__ void {check_name(name)}({user_code("arguments", parameters, after=f"{added})")}
{{
    const size_t tid = threadIdx.x, cta_start = size_t(blockIdx.x) * blockDim.x;
    const size_t total_threads = size_t(gridDim.x) * blockDim.x;
    {declaration};
    {user_code("loop_prep", before, after=";")}
    for (; {steps}) {{
        {user_code("operation", operation, after=";")}
    }}
    {user_code("after_loop", after, after=";")}
}}
"""


def _user_source(
    name: str, parameters: str, loop: str, preamble: str, pieces: tuple[str, str, str], settings: BuildSettings
) -> str:
    """`elementwise_source` for the user's code: the operation, and what comes before and after its loop."""
    operation, before, after = pieces
    index = index_type(pieces, preamble, settings)
    return elementwise_source(name, parameters, operation, loop, preamble, before, after, index)


def real_scalars(function: Function, args: Sequence[Any]) -> list[int]:
    """The position of each real number that is for a complex parameter. A plain launch would refuse it."""
    return [
        at
        for at, (param, value) in enumerate(zip(function.kernel.params, args, strict=False))
        if "complex<" in param.type and param.kind != "pointer" and isinstance(value, (int, float, np.number))
    ]


def made_complex(args: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    """The arguments, with those at these positions converted to complex numbers."""
    return tuple(complex(value) if at in positions else value for at, value in enumerate(args))


class ElementwiseKernel:
    """A kernel that runs a statement for each element of its arrays. It is built on its first call.

    Args:
        arguments: The parameters, as C++ text such as `"float a, float *x"`, or as `ScalarArg` and `VectorArg` objects.
        operation: Statements that index the arrays with `i`. `n` is the number of elements. Both are signed, and have
            64 bits.
        name: The kernel's name.
        keep, options: As for `SourceModule`.
        preamble: Code that comes before the kernel, such as includes and device functions.
        loop_prep, after_loop: Statements that each thread runs once, before and after its elements.
    """

    def __init__(
        self,
        arguments: str | Iterable[Argument],
        operation: str,
        name: str = "kernel",
        keep: bool = False,
        options: Sequence[str] | None = None,
        preamble: str = "",
        loop_prep: str = "",
        after_loop: str = "",
    ) -> None:
        parameters = parameter_list(arguments)
        if not parameters.strip():
            raise UsageError(f"{name} needs an array among its arguments, such as 'float *x'")
        self._name, self._operation, self._settings = name, operation, BuildSettings(keep, options)
        pieces = (operation, loop_prep, after_loop)
        self._sources = {
            loop: _user_source(name, parameters, loop, preamble, pieces, self._settings) for loop in ("n", "range")
        }
        #: By the device's ordinal and the kind of loop.
        self._built: dict[tuple[int, str], tuple[Function, SizeCheck]] = {}

    def __call__(
        self, *args: Any, range: slice | range | None = None, slice: slice | None = None, stream: Any = None
    ) -> None:
        """Launch the kernel, by default for every element of the first array.

        Args:
            *args: A number for each scalar, and a contiguous device array of any library for each pointer.
            range: The values of `i`, as they are.
            slice: The values of `i`, as a slice of the first array: it may count from the end, and is cut to fit.
            stream: As in a launch.

        Raises:
            ArgumentError: An argument does not fit its parameter, or the arrays' sizes do not match.
            CompileError: The code does not compile.
        """
        is_whole = range is None and slice is None
        key = (default_pool(args).device, key_of(args), is_whole or (_key_of_bounds(range), _key_of_bounds(slice)))
        function, reals, bounds, block, grid = self._plans.get(key) or self._plan(key, args, range, slice)
        function(*(made_complex(args, reals) if reals else args), *bounds, block=block, grid=grid, stream=stream)

    @cached_property
    def _plans(self) -> dict[tuple[Any, ...], tuple[Any, ...]]:
        """The answers of `_plan` that can be remembered."""
        return {}

    def _plan(self, key: tuple[Any, ...], args: Sequence[Any], range: Any, slice: Any) -> tuple[Any, ...]:
        """Check a call's sizes. Return its function, its `real_scalars`, its last arguments, its block and its grid."""
        if range is None and slice is None:
            function, sizes = self._build("n", args)
            indices = builtins.range(sizes.size_of(args))
            bounds: tuple[int, ...] = (indices.stop,)
        else:
            function, sizes = self._build("range", args)
            indices = _indices(range, slice, sizes, args)
            bounds = (indices.start, indices.stop, indices.step)
        grid, block = splay(len(indices))
        plan = function, real_scalars(function, args), bounds, block[0], grid[0] if indices else 0
        if sizes.check(args, indices, is_whole=len(bounds) == 1):
            remember(self._plans, key, plan)
        return plan

    def _build(self, loop: str, args: Sequence[Any] = ()) -> tuple[Function, SizeCheck]:
        key = (current_device(args), loop)
        if key not in self._built:
            function = build_module(self._sources[loop], self._settings).get_function(self._name)
            count = len(function.kernel.params) - (1 if loop == "n" else 3)
            self._built[key] = function, SizeCheck(self._name, function.kernel, count, self._operation)
        return self._built[key]

    def get_texref(self, name: str, use_range: bool = False) -> NoReturn:
        """Raise `UnsupportedError` for any `name` and `use_range`, since CUDA 12 removed texture references."""
        raise UnsupportedError(NO_TEXTURE_REFERENCES)


def _key_of_bounds(given: Any) -> Any:
    """A key for `range=` or `slice=`. One that has other bounds than ints gets a key that equals no other."""
    if type(given) not in (slice, range):
        return given if given is None else object()
    bounds = given.start, given.stop, given.step
    return bounds if _PLAIN_BOUNDS.issuperset(map(type, bounds)) else object()


def _indices(as_given: Any, of_first: Any, sizes: SizeCheck, args: Sequence[Any]) -> range:
    if as_given is not None and of_first is not None:
        raise ArgumentError("pass range= or slice=, but not both")
    chosen = of_first if as_given is None else as_given
    if not isinstance(chosen, (slice, range)):
        raise ArgumentError(f"range= and slice= take a slice, such as slice(0, 100), but this is {chosen!r}")
    if chosen.step == 0:
        raise UsageError("the step of a range cannot be 0")
    if as_given is None:
        return range(sizes.size_of(args))[chosen.start : chosen.stop : chosen.step]
    if chosen.start is not None and chosen.stop is not None:
        return range(chosen.start, chosen.stop, chosen.step or 1)
    whole = range(sizes.size_of(args))[:: chosen.step]
    start, stop = (getattr(whole if getattr(chosen, end) is None else chosen, end) for end in ("start", "stop"))
    return range(start, stop, whole.step)


def get_elwise_module(
    arguments: str | Iterable[Argument],
    operation: str,
    name: str = "kernel",
    keep: bool = False,
    options: Sequence[str] | None = None,
    preamble: str = "",
    loop_prep: str = "",
    after_loop: str = "",
) -> SourceModule:
    """Build an elementwise kernel's module. The parameters are those of `ElementwiseKernel`, with `n` among them."""
    settings, pieces = BuildSettings(keep, options), (operation, loop_prep, after_loop)
    return build_module(_user_source(name, parameter_list(arguments), "given", preamble, pieces, settings), settings)


def get_elwise_kernel(*args: Any, **keywords: Any) -> Function:
    """Return the prepared `Function` of `ElementwiseKernel(*args, **keywords)`. Its last parameter is `n`."""
    function, _ = ElementwiseKernel(*args, **keywords)._build("n")
    return function.prepare([None if param.kind == "pointer" else param.dtype for param in function.kernel.params])
