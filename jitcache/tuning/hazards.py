"""Reads from a kernel's PTX what would make a check fault or hang. No verdict on its results comes from here."""

from __future__ import annotations

import re
from typing import NamedTuple

from jitcache.building import pipeline
from jitcache.core import config
from jitcache.core.lru import LruCache
from jitcache.toolchain.ptx import parser
from jitcache.tuning.candidates import Build
from jitcache.tuning.feedback import Feedback, feedback_of
from jitcache.tuning.keys import ALIGNED

_ACCESS = re.compile(r"(?:ldu?|st|red|atom)\.(?!.*\b(?:param|shared|local|const)\b).*?(?:\bv(\d)\.)?[a-z]+(\d+)(x2)?$")
_SYNCHRONIZING = re.compile(r"atom\.(?!.*shared)|ld\.(?!.*shared).*\b(?:volatile|acquire|relaxed)\b")


class Hazards(NamedTuple):
    #: The bytes in its widest access to global memory. It is 1 if the kernel tests the alignment of an address.
    alignment: int
    #: Whether its threads may wait on integers in global memory, and whether they may search those for a free slot.
    synchronizes: bool
    swaps: bool
    #: It is None if there is no PTX.
    feedback: Feedback | None


_known: LruCache[tuple[str, str, bool], Hazards] = LruCache(1024)


def hazards_of(build: Build, symbol: str, is_exact: bool = True) -> Hazards:
    """The hazards of a kernel in a build. A bundle has no PTX, so its source is searched for words instead.

    `is_exact` is as for `feedback_of`.
    """
    key = (build.artifact.key, symbol, is_exact)
    return _known.get(key) or _known.put(key, _read(build, symbol, is_exact))


def _read(build: Build, symbol: str, is_exact: bool) -> Hazards:
    binary, request = build.artifact._result.binary, build.job.request
    ptx = binary.ptx or pipeline.tiers_of(build.job, config.settings()).stored_ptx(build.artifact.key)
    if not ptx:
        text = " ".join([request.source, *dict(request.headers).values()])
        swaps = bool(re.search(r"CAS|exchange|\bwhile\b", text))
        return Hazards(ALIGNED, bool(re.search("atomic|volatile|acquire", text)), swaps, None)
    functions = parser.functions(parser.without_comments(ptx))
    code = {each.name: each.instructions() for each in functions if each.name == symbol or not each.is_kernel}
    opcodes, tests_address, has_reading_callee = set(), False, False
    for name, instructions in code.items():
        own = {each.opcode for each in instructions}
        opcodes |= own
        masks = (each.operands()[-1].number for each in instructions if each.opcode == "and.b64")
        tests_address |= any(mask in (7, 15) for mask in masks)
        if name != symbol and not name.startswith("__internal"):  # The math library's functions read only its tables.
            has_reading_callee |= any(_ACCESS.match(each) for each in own if each.startswith(("ld", "atom")))
    accesses = filter(None, map(_ACCESS.match, opcodes))
    widest = max((int(each[1] or 1) * int(each[2]) * (2 if each[3] else 1) // 8 for each in accesses), default=1)
    synchronizing = list(filter(_SYNCHRONIZING.match, opcodes))
    swaps = any(".cas" in each for each in synchronizing)
    kernel = next((each for each in functions if each.name == symbol), None)
    feedback = kernel and feedback_of(kernel, code[symbol], has_reading_callee, is_exact)
    return Hazards(1 if tests_address else widest, bool(synchronizing), swaps, feedback)
