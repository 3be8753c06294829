"""`autotune`, which checks its arguments and makes a `TunedKernel` of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from jitcache.building.arguments import Sources
from jitcache.building.batches.many import check_executor
from jitcache.building.options import BuildOptions
from jitcache.errors import ArgumentError, UsageError
from jitcache.tuning.candidates import ConfigBuilder
from jitcache.tuning.digests import Reference
from jitcache.tuning.kernel import TunedKernel
from jitcache.tuning.macros import Macros
from jitcache.tuning.problem import Problem, no_sizes
from jitcache.tuning.search import LISTED_UP_TO
from jitcache.tuning.space import Config, Space


def _check_number(name: str, value: Any, least: str) -> None:
    if value is not None and not (
        isinstance(value, numbers.Real) and 0 <= float(value) < math.inf and (value or least == "zero or more")
    ):
        raise UsageError(f"{name} must be a number that is {least}, or None, but it is {value!r}")


def autotune(
    source: Sources,
    name: str,
    space: Mapping[str, Iterable[Any]],
    launch: Callable[..., Mapping[str, Any]] | None = None,
    *,
    where: Callable[[Config], object] | None = None,
    key: Callable[..., Any] | None = None,
    reference: Callable[..., object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: str | Iterable[str] = (),
    budget: float | None = None,
    flush_cache: bool = True,
    executor: Executor | None = None,
    **build_options: Any,
) -> TunedKernel:
    """Make a kernel that finds its fastest right config the first time that it sees such arguments on such a GPU.

    Each candidate runs on the call's own arrays, from the same data, and a call has the kernel's effect exactly once.
    The winner is checked again the first time that it meets other shapes, strides or integers. The timings and the
    checks' results are kept in the cache. Nothing is built before the first call.

    Args:
        source: As for `build`.
        name: The kernel's name. A field such as `{TILE}` in `"matmul<{TILE}>"` takes its value from the config.
        space: The values to try for each parameter. One that is not a field of `name` is a define, unless the source
            has a variable of that name.
        launch: Takes a config and a call's arguments, and returns the launch's keywords, such as `block` and `threads`.
            It is left out for a host function, which needs `target="library"`.
        where: Takes a config, and returns whether to try it.
        key: Takes a call's arguments, and returns what tells one tuning from another, beside the arrays' dtypes. The
            default is their shapes and the integers, each rounded up to a power of two.
        reference: Takes a call's arguments, and writes the right outputs into them. The default is the first config
            that runs.
        rtol: The relative error that a float may have. The default follows its dtype.
        atol: The absolute error that it may have too. The default follows the dtype and the size of the values.
        ignore: The names of parameters that are scratch space. They are restored, but not compared.
        budget: The seconds to search for. The default is to try every config.
        flush_cache: Flush the L2 cache before each timed run.
        executor: A `concurrent.futures.Executor` to compile on, in place of this machine's cores.
        **build_options: The other keywords of `build`.

    Returns:
        The kernel, to be called with its arguments.

    Raises:
        ArgumentError, UsageError: An argument has a wrong type or value, or the space is too large to have no budget.
    """
    if not isinstance(name, str):
        raise ArgumentError(f"a kernel's name must be a str, but it is {name!r}")
    if launch is None and build_options.get("target") == "library":
        launch = no_sizes
    for keyword, function in {"launch": launch, "where": where, "key": key, "reference": reference}.items():
        if not callable(function) and (function is not None or keyword == "launch"):
            raise ArgumentError(f"{keyword}= must be a function, but it is {function!r}")
    if unknown := sorted(build_options.keys() - set(BuildOptions._fields)):
        raise ArgumentError(f"autotune() got the unknown keyword {unknown[0]!r}")
    _check_number("rtol", rtol, "zero or more")
    _check_number("atol", atol, "zero or more")
    _check_number("budget", budget, "above zero")
    check_executor(executor)
    configs, options = Space(space, where), BuildOptions(**build_options)
    if budget is None and configs.size > LISTED_UP_TO:
        raise UsageError(f"the space has {configs.size:,} configs, too many to try. Give budget=, in seconds.")
    builder = ConfigBuilder(source, name, configs.values, options)
    ignored = (ignore,) if isinstance(ignore, str) or not isinstance(ignore, Iterable) else tuple(ignore)
    if not all(isinstance(each, str) for each in ignored):
        raise ArgumentError(f"ignore= must have the names of parameters, but it is {ignore!r}")
    assert launch
    checks = (None if reference is None else Reference(reference), rtol, atol, ignored)
    how = (budget, bool(flush_cache), executor, options)
    return TunedKernel(Problem(builder, Macros(builder), configs, launch, key, *checks, *how))
