"""Reads from a kernel's PTX what would make a check fault or hang. No verdict on its results comes from here."""

from __future__ import annotations

import re
from typing import NamedTuple

from jitcache.building import pipeline
from jitcache.core import config
from jitcache.core.lru import LruCache
from jitcache.toolchain.ptx import parser
from jitcache.tuning.candidates import Build
from jitcache.tuning.keys import ALIGNED

_ACCESS = re.compile(r"(?:ldu?|st|red|atom)\.(?!.*\b(?:param|shared|local|const)\b).*?(?:\bv(\d)\.)?[a-z]+(\d+)(x2)?$")
_SYNCHRONIZING = re.compile(r"atom\.(?!.*shared)|ld\.(?!.*shared).*\b(?:volatile|acquire|relaxed)\b")


class Hazards(NamedTuple):
    #: The bytes in its widest access to global memory. It is 1 if the kernel tests the alignment of an address.
    alignment: int
    #: Whether its threads may wait on integers in global memory, and whether they may search those for a free slot.
    synchronizes: bool
    swaps: bool


_known: LruCache[tuple[str, str], Hazards] = LruCache(1024)


def hazards_of(build: Build, symbol: str) -> Hazards:
    """The hazards of a kernel in a build. A bundle has no PTX, so its source is searched for words instead."""
    key = (build.artifact.key, symbol)
    return _known.get(key) or _known.put(key, _read(build, symbol))


def _read(build: Build, symbol: str) -> Hazards:
    binary, request = build.artifact._result.binary, build.job.request
    ptx = binary.ptx or pipeline.tiers_of(build.job, config.settings()).stored_ptx(build.artifact.key)
    if not ptx:
        text = " ".join([request.source, *dict(request.headers).values()])
        return Hazards(ALIGNED, bool(re.search("atomic|volatile|acquire", text)), "CAS" in text or "exchange" in text)
    opcodes, tests_address = set(), False
    functions = (
        each for each in parser.functions(parser.without_comments(ptx)) if each.name == symbol or not each.is_kernel
    )
    for instruction in (instruction for each in functions for instruction in each.instructions()):
        opcodes.add(instruction.opcode)
        tests_address |= instruction.opcode == "and.b64" and instruction.operands()[-1].number in (7, 15)
    accesses = filter(None, map(_ACCESS.match, opcodes))
    widest = max((int(each[1] or 1) * int(each[2]) * (2 if each[3] else 1) // 8 for each in accesses), default=1)
    synchronizing = list(filter(_SYNCHRONIZING.match, opcodes))
    return Hazards(1 if tests_address else widest, bool(synchronizing), any(".cas" in each for each in synchronizing))
