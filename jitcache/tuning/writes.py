"""Finds the arrays that any config of a tuned kernel may write, for a framework that must know before it is tuned."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from jitcache.core.deadline import POLL
from jitcache.errors import ArgumentError, CacheMissError, CompileError, LogicError, ToolchainError
from jitcache.modules.module import Function
from jitcache.tuning.candidates import Build, BuildQueue
from jitcache.tuning.problem import Problem

#: With a budget, a space of up to this size is still built whole. With none, the tuning builds it anyway.
_MOST_BUILT = 32


def written_by_any(problem: Problem, args: Sequence[Any], some: Function) -> set[tuple[int, int]]:
    """The position and the offset of each such array. `some` is any config's kernel for these arguments.

    If a config cannot be examined, it is taken to write all that the signature allows.
    """
    uses, space = list(some._recorded_arguments(args).uses), problem.space
    is_complete = problem.budget is None or space.size <= _MOST_BUILT
    if is_complete:
        with contextlib.closing(BuildQueue(problem.recipe, args, problem.executor, problem.macros.resolve)) as builds:
            try:
                builds.add(list(map(space.spell, space.points())))
                while builds:
                    spelled, build = builds.take(POLL, in_order=False) or ({}, None)
                    is_complete &= not isinstance(build, ToolchainError)
                    if isinstance(build, Build):
                        try:
                            uses += problem.recipe.function(build, spelled, args)._recorded_arguments(args).uses
                        except (ArgumentError, CompileError, LogicError):  # It may fit a later call of the graph.
                            is_complete = False
            except CacheMissError:
                is_complete = False
    return {(use.position, use.offset) for use in uses if use.may_write or (use.is_writable and not is_complete)}
