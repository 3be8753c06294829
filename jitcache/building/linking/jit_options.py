"""Translating between the flags of nvJitLink and the options of the driver's linker, which PyCUDA's calls take."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum

from jitcache.errors import UsageError


class JitOption(IntEnum):
    """Values of `CUjit_option`, without the prefix `CU_JIT_`. They are written out so that no driver is needed."""

    MAX_REGISTERS = 0
    WALL_TIME = 2
    INFO_LOG_BUFFER = 3
    INFO_LOG_BUFFER_SIZE_BYTES = 4
    ERROR_LOG_BUFFER = 5
    ERROR_LOG_BUFFER_SIZE_BYTES = 6
    OPTIMIZATION_LEVEL = 7
    TARGET_FROM_CUCONTEXT = 8
    TARGET = 9
    FALLBACK_STRATEGY = 10
    GENERATE_DEBUG_INFO = 11
    LOG_VERBOSE = 12
    GENERATE_LINE_INFO = 13
    CACHE_MODE = 14


#: The flag for an option, with `{}` where it takes the value. The other options concern logs, timing and the target.
_FLAGS: dict[int, str] = {
    JitOption.MAX_REGISTERS: "-maxrregcount={}",
    JitOption.OPTIMIZATION_LEVEL: "-O{}",
    JitOption.GENERATE_DEBUG_INFO: "-g",
    JitOption.GENERATE_LINE_INFO: "-lineinfo",
}
#: By the values of `CUjit_cacheMode`.
_CACHE_MODE_FLAGS = {1: "-Xptxas=-dlcm=cg", 2: "-Xptxas=-dlcm=ca"}


def to_flags(options: Iterable[str | tuple[int, int]]) -> tuple[list[str], int | None]:
    """Turn flags and `(option, value)` pairs into flags alone. Also returns the arch that they name, if any."""
    flags, arch = [], None
    for item in options.items() if isinstance(options, Mapping) else options:
        if isinstance(item, str):
            flags.append(item)
            continue
        option = int(item[0])
        if option not in tuple(JitOption):
            raise UsageError(f"the link option {item[0]!r} is not supported. Pass nvJitLink's flags as text.")
        if option == JitOption.TARGET:
            arch = arch or int(item[1])
        elif option == JitOption.CACHE_MODE and int(item[1]) in _CACHE_MODE_FLAGS:
            flags.append(_CACHE_MODE_FLAGS[int(item[1])])
        elif option in _FLAGS and ("{}" in _FLAGS[option] or int(item[1])):
            flags.append(_FLAGS[option].format(int(item[1])))
    return flags, arch


def from_flag(flag: str) -> tuple[int, int] | None:
    """The driver's option and value for a flag of nvJitLink, or None if it has none."""
    for option, template in _FLAGS.items():
        if match := re.fullmatch(template.format(r"(\d+)"), flag):
            return int(option), int(match[1]) if match.groups() else 1
    return None
