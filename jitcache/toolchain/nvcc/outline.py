"""Checking a source without generating its code. The result is its outline: a binary that only names its kernels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from jitcache.core import scratch
from jitcache.core.binary import Binary
from jitcache.core.deadline import Deadline
from jitcache.core.kernel import Kernel, Kernels
from jitcache.errors import CompileError
from jitcache.toolchain.binary.demangle import demangle, split_function
from jitcache.toolchain.cxx.linkage import is_malformed
from jitcache.toolchain.cxx.templates import kernel_templates
from jitcache.toolchain.nvcc import front_end, trimmed
from jitcache.toolchain.nvcc.compile import check_unit, is_recent
from jitcache.toolchain.nvcc.signatures import shown_log
from jitcache.toolchain.nvcc.unit import Unit
from jitcache.toolchain.signatures.registered import name_in, registered_kernels

#: The flags, of cicc or of ptxas, with which a kernel is not all that its binary is for, or is not built on its own.
_NEEDS_WHOLE = re.compile(
    r"--device-c|--compile-only|-lto|-olto|--keep-device-functions|-e(?:=|$)|--entry|-ewp|-show-src"
)


def can_split(unit: Unit) -> bool:
    """Whether a unit's kernels may be compiled one at a time."""
    if unit.command.request.target != "cubin" or not is_recent(unit.runner.compiler) or unit.linkage == "C++":
        return False
    if unit.command.reports_resources or any(_NEEDS_WHOLE.match(word) for step in unit.dry_run.steps for word in step):
        return False
    return trimmed.can_trim(unit, unit.passes[0]) and not is_malformed(unit.passes[0].text.user_code)


def _declared_kernels(unit: Unit) -> Iterator[str]:
    return (function.name for item in unit.passes[0].outline if item.is_kernel and (function := item.kernel()))


def identity(unit: Unit) -> str:
    """A name for a source that most edits leave as it is: its first kernel's, and its file's. Empty with no kernel."""
    first = next(_declared_kernels(unit), "")
    return first and f"{first} {os.path.basename(unit.command.request.filename)}"


def check(unit: Unit) -> Binary | None:
    """Run nvcc's front end. Raises `CompileError`, and returns None if the kernels cannot be listed.

    The outline's kernels have no parameters. Its `names` give the symbol for the C++ expression of each.
    """
    try:
        each, (result, stubs) = unit.passes[0], check_unit(unit)
    except CompileError as error:
        if front_end.NAME not in error.stderr:
            raise
        return None  # Some flag has changed the form of the messages.
    expressions = {symbol: text for symbol, text in registered_kernels(stubs).items() if front_end.NAME not in symbol}
    if not expressions:
        return None
    kernels = [
        Kernel((split_function(demangle(symbol)) or (name_in(expression),))[0], symbol, ())
        for symbol, expression in expressions.items()
    ]
    names = {expression: symbol for symbol, expression in expressions.items()}
    declared = kernel_templates([*each.text.outline(forced=True), *each.outline], each.text.includes)
    templates = {template.name: template for template in declared}.values()
    messages = shown_log(unit, [result.stderr + result.stdout])
    return Binary(b"", "cubin", unit.arch, Kernels(kernels, names, templates), names, messages, unit.runner.compiler)


class ManyKernels(Exception):
    """The front end has found so many kernels that generating them all is not worth the wait."""


class UntilManyKernels(Deadline):
    """A unit's deadline, which also raises `ManyKernels` while code is generated for at least `count` kernels."""

    def __init__(self, unit: Unit, count: int) -> None:
        vars(self).update(vars(unit.command.context.deadline))
        self._command, self._count = unit.command, count

    def check(self) -> None:
        super().check()
        stubs, ptx = (self._command.pass_file(0, extension) for extension in ("cudafe1.stub.c", "ptx"))
        # The front end writes the stubs when it has parsed the source. Each kernel has one of these calls in them.
        if (
            os.path.exists(stubs)
            and not os.path.exists(ptx)
            and scratch.read(stubs).count(b"__cudaLaunch(") >= self._count
        ):
            raise ManyKernels
