"""Finds addresses of a launch's arrays that the kernel gets, or stores, outside its array arguments.

A kernel that can reach an array by such an address must not be given a copy of that array, and an address of a copy
that it has stored must become that of the original. As a conservative garbage collector does, this takes any aligned
64-bit word with a fitting value for an address.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitcache.core.cxx.parameter import Param
from jitcache.core.cxx.type_names import numbers_in
from jitcache.core.cxx.types import POINTER_SIZE
from jitcache.errors import LogicError
from jitcache.modules.debug.groups import Array, ArrayGroup
from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.launch.rules import has_pointer
from jitcache.runtime.launch.uses import RecordedArguments
from jitcache.runtime.memory.regions import download, upload


def may_hold_addresses(array: Array) -> bool:
    """Whether an array is of pointers, of structs with pointers, or of 64-bit integers."""
    item = array.use.rule.param.pointee
    if item and (has_pointer([item]) or (item.kind in ("signed", "unsigned") and item.size == POINTER_SIZE)):
        return True
    return array.use.info.element in ("int64", "uint64")


def variables_of(loader: ModuleLoader) -> list[range]:
    """The addresses of each of a module's device variables that can change."""
    found = []
    for name in loader.binary.state:
        with contextlib.suppress(LogicError):  # The driver does not know one that the assembler has removed.
            address, size = loader.find_variable(current_context(), name)
            found.append(range(address, address + size))
    return found


def _words_in(memory: range, stream: int) -> tuple[int, Any]:
    """Download the aligned 64-bit words in a range of memory. Returns the first one's address, and the words."""
    start = memory.start + -memory.start % POINTER_SIZE
    count = (memory.stop - start) // POINTER_SIZE
    return start, download(start, count, np.uint64, stream) if count > 0 else np.empty(0, np.uint64)


def _points_into(words: Any, first: int, last: int) -> Any:
    return (words >= np.uint64(first)) & (words <= np.uint64(last))


def _may_nest(item: Param) -> bool:
    """Whether a pointer in this item of an array may lead to yet more pointers."""
    if item.kind != "pointer":
        return any(_may_nest(field.param) for field in item.fields or ())
    if pointee := item.pointee:
        return has_pointer([pointee])
    target = re.sub(r"\b(?:const|volatile)\b", "", item.type.rpartition("*")[0]).strip()
    return target != "void" and not numbers_in(target)


def reached_otherwise(
    groups: Sequence[ArrayGroup], arguments: RecordedArguments, variables: Sequence[range], stream: int
) -> set[ArrayGroup]:
    """The groups that the kernel may also reach by a raw address, a tensor map, a pointer table or a variable."""
    arrays = [array for group in groups for array in group.arrays]
    items = (array.use.rule.param.pointee for array in arrays)
    if arguments.has_raw_table or any(item and _may_nest(item) for item in items):
        return set(groups)
    parameters = [np.frombuffer(each, np.uint64, len(each) // POINTER_SIZE).copy() for each in arguments.data]
    for use, _ in arrays:
        parameters[use.position][use.offset // POINTER_SIZE :][:1] = 0
    tables = {array.region.span for array in arrays if may_hold_addresses(array)}
    stored = [_words_in(memory, stream)[1] for memory in {*tables, *variables}]
    return {
        group
        for group in groups
        if any(array.use.is_tensor_map for array in group.arrays)
        # In a parameter, the address just after a group may be its end pointer. In memory, it is likely another array.
        or any(_points_into(words, group.start, group.end).any() for words in parameters)
        or any(_points_into(words, group.start, group.end - 1).any() for words in stored)
    }


def redirect(memory: range, shifts: dict[ArrayGroup, int], stream: int) -> None:
    """Replace each address in `memory` that points into a copy by the original's. `shifts` has the copies' offsets."""
    start, words = _words_in(memory, stream)
    found = {group: _points_into(words, group.start + shift, group.end + shift) for group, shift in shifts.items()}
    if any(mask.any() for mask in found.values()):
        for group, mask in found.items():
            words[mask] -= np.uint64(shifts[group] % (1 << 64))
        upload(start, words, stream)
