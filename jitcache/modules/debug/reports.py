"""The errors of debug mode, which say what went wrong and in which launch."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jitcache.core.kernel import Kernel
from jitcache.errors import KernelError
from jitcache.modules.debug.asserts import FailedAssert
from jitcache.modules.debug.groups import Array
from jitcache.modules.debug.guards import StrayWrite
from jitcache.runtime.cuda import api
from jitcache.runtime.interop.pointers import address_in
from jitcache.runtime.launch.arrays import describe
from jitcache.runtime.launch.config import LaunchConfig
from jitcache.runtime.launch.uses import ArrayUse
from jitcache.runtime.memory.regions import Region

_MOST_ASSERTS = 5


class Call(NamedTuple):
    """A launch, as an error shows it."""

    kernel: Kernel
    args: Sequence[Any]
    uses: Sequence[ArrayUse]
    config: LaunchConfig

    def lines(self) -> Iterator[str]:
        config = self.config
        sizes = {"grid": config.grid, "block": config.block, "shared": config.shared, "cluster": config.cluster}
        yield f"The {'call' if self.kernel.result else 'launch'} of {self.kernel.signature}"
        if not self.kernel.result:
            yield "  " + ", ".join(f"{name}={value}" for name, value in sizes.items() if value)
        for position, (param, value) in enumerate(zip(self.kernel.params, self.args, strict=True)):
            uses = [use for use in self.uses if use.position == position]
            yield from (f"  {use.name}: {describe(use.array)}{_size_text(use)}" for use in uses)
            if not uses:
                address = address_in(value) if param.kind == "pointer" else None
                shown = f"the address {address:#x}" if address else describe(value)
                yield f"  {param.name or f'arg{position}'}: {shown}"


def _size_text(use: ArrayUse) -> str:
    info = use.info
    if info.shape is None:
        return "" if info.nbytes is None else f", {info.nbytes} bytes"
    strides = "" if info.strides is None else f", strides {tuple(info.strides)} in bytes"
    return f", shape {tuple(info.shape)}{strides}"


def _assert_lines(failed: Sequence[FailedAssert]) -> Iterator[str]:
    first_of_each: dict[tuple[str, int, str], FailedAssert] = {}
    for each in failed:
        first_of_each.setdefault((each.file, each.line, each.text), each)
    for file, line, block, thread, text in list(first_of_each.values())[:_MOST_ASSERTS]:
        yield f"{file}:{line}: assertion `{text}` failed in block [{block}], thread [{thread}]"
        linecache.checkcache(file)
        if os.path.isabs(file) and (code := linecache.getline(file, line).strip()):
            yield f"    {code}"


def fault_error(call: Call, status: int, failed: Sequence[FailedAssert]) -> KernelError:
    """The error for a kernel that has ended the context with this status."""
    name = call.kernel.name
    advice = "" if failed else " To find the line, run under compute-sanitizer with JITCACHE_DEBUG=1."
    lines = [f"{name} faulted: {api.status_text(status)}.", *_assert_lines(failed), *call.lines()]
    error = KernelError("\n".join([*lines, api.RESTART + advice]), name)
    error.code = status
    return error


def _is_element_of(region: Region, address: int) -> bool:
    offset = address - region.lowest
    for stride, extent in sorted(zip(map(abs, region.strides), region.shape, strict=True), reverse=True):
        offset -= stride and stride * min(offset // stride, extent - 1)
    return address in region.span and offset < region.itemsize


def _likely_array(stray: StrayWrite) -> tuple[Array, bool]:
    """The array that a write most likely went through, and whether it hit one of that array's elements."""
    arrays, address = stray.group.arrays, stray.address
    if hit := [array for array in arrays if _is_element_of(array.region, address)]:
        return hit[0], True
    return min(arrays, key=lambda a: (not a.may_write, max(a.region.lowest - address, address - a.region.end))), False


def stray_write_error(call: Call, stray: StrayWrite) -> KernelError:
    """The error for a write outside an array or through a `const` parameter."""
    (use, region), is_const = _likely_array(stray)
    size = use.rule.element_size or use.info.itemsize
    index = (stray.address - region.address) // size
    subject = f"argument {use.position + 1} ({call.kernel.params[use.position]})"
    if is_const:
        what = f"wrote to {use.name}[{index}], although {subject} is const there"
        advice = "Look for a cast that removes const, or for an overrun of an array that overlaps this one."
    else:
        where = "in a gap between its elements"
        if stray.address not in region.span:
            side = "before the start" if stray.address < region.lowest else "past the end"
            where = f"{side} of its {(use.info.nbytes or 0) // size} elements"
        what = f"wrote outside {subject}: {use.name}[{index}] is {where}"
        advice = "Check the kernel's bounds test, and the sizes that it is given."
    lines = [f"{call.kernel.name} {what}.", *call.lines(), f"{advice} The kernel ran on copies, which were discarded."]
    return KernelError("\n".join(lines), call.kernel.name, use.name, index)
