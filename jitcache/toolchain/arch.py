"""Parsing and comparing the names of GPU architectures, such as `sm_90`. Every cache hit imports this module."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

from jitcache.errors import UsageError

_SPELLING_HINT = (
    'Write it as "sm_90", "sm_90a", "compute_80", 90, "9.0", "9.0+PTX", (9, 0) or "native", or list several.'
)
#: Machine code is compatible within a major version, except to and from these.
_TEGRA = frozenset((53, 62, 72, 87, 101))


@functools.lru_cache(maxsize=256)
def _canonical(text: str) -> str:
    """One arch as `sm_90`, `compute_90` or `native`, from any of its spellings."""
    text = text.strip().lower()
    if text == "native":
        return text
    prefix = "compute" if text.startswith("compute") else "sm"
    rest = text.removeprefix(prefix).lstrip("_- ")
    digits = rest[:-1] if rest.endswith(("a", "f")) else rest
    major, dot, minor = digits.partition(".")
    if not dot:
        major, minor = digits[:-1], digits[-1:]
    if not (digits.isascii() and major.isdecimal() and minor.isdecimal() and len(minor) == 1 and 1 < int(major) < 100):
        raise UsageError(f"{text!r} is not an arch. {_SPELLING_HINT}")
    return f"{prefix}_{int(major)}{minor}{rest[len(digits) :]}"


def _is_capability(value: object) -> bool:
    """Whether `value` is a compute capability such as `(9, 0)`, and not a list of two archs."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return all(hasattr(part, "__index__") for part in value) and 0 <= value[1] < 10


def _split_list(text: str) -> list[str]:
    """The archs in a list such as torch's `8.0;9.0+PTX`, where `+PTX` adds the virtual arch."""
    names = []
    for item in re.split(r"\s*[,;]\s*|(?<=[\dafx])\s+", re.sub(r"\s*\+\s*", "+", text.strip().lower())):
        name = item.removesuffix("+ptx")
        if name != item and name == "native":
            raise UsageError(f"{item!r} is not an arch. {_SPELLING_HINT}")
        names += [name, virtual(_canonical(name))] if name != item else [name]
    return names


def _spellings(value: object) -> list[str]:
    """The text of each arch in a string, a number, a compute capability, or a nested list of those."""
    if isinstance(value, str):
        return [value] if value.isidentifier() else _split_list(value)
    if isinstance(value, tuple | list):
        if _is_capability(value):
            return [f"{value[0]}.{value[1]}"]
        return [text for item in value for text in _spellings(item)]
    return [str(value)]


def parse(value: object, native: Callable[[], str]) -> tuple[str, ...]:
    """The archs that `value` names, sorted and without repeats. `native` is called for the current device's arch."""
    names = [_canonical(text) for text in _spellings(value)]
    if not names:
        raise UsageError(f"the list of archs is empty. {_SPELLING_HINT}")
    unique = {native() if name == "native" else name for name in names}
    return tuple(unique) if len(unique) == 1 else tuple(sorted(unique, key=lambda name: (number(name), name)))


def number(name: str) -> int:
    """The number in an arch's name: 90 for `sm_90a`."""
    return int(name.rpartition("_")[2].rstrip("af"))


def suffix(name: str) -> str:
    """The "a" or "f" that limits an arch's code to one GPU or one family, or "" for none."""
    return name[len(name.rstrip("af")) :]


def is_virtual(name: str) -> bool:
    return name.startswith("compute_")


def virtual(name: str) -> str:
    """The virtual arch with the same number and suffix: `compute_90a` for `sm_90a`."""
    return "compute_" + name.partition("_")[2]


def real(name: str) -> str:
    """The real arch with the same number and suffix: `sm_90a` for `compute_90a`."""
    return "sm_" + name.partition("_")[2]


def runs_on(name: str, gpu: int) -> bool:
    """Whether code for an arch runs on the GPU with that number. The code of a virtual arch is PTX."""
    own = number(name)
    if suffix(name) == "a" or own >= gpu:
        return own == gpu
    if is_virtual(name) and not suffix(name):
        return True
    return own // 10 == gpu // 10 and _TEGRA.isdisjoint((own, gpu))


def ptx_for(name: str, supported: Iterable[int]) -> str | None:
    """The newest `supported` virtual arch whose PTX runs on the GPU `name`, or None if the GPU is too old."""
    older = [known for known in supported if known < number(name)]
    return f"compute_{max(older)}" if older else None


def unsupported(name: str, compiler: str, supported: Iterable[int]) -> str:
    """The error message for an arch that `compiler` does not support."""
    known = sorted(supported)
    if number(name) > known[-1]:
        fix = f'Install a newer CUDA toolkit, or build PTX that newer GPUs can run with arch="compute_{known[-1]}".'
    elif number(name) < known[0]:
        fix = "Use an older CUDA toolkit: CUDA 12 goes back to sm_50."
    else:
        fix = "Choose one of those."
    return f"{compiler} does not support {name}. It knows {', '.join(f'sm_{n}' for n in known)}. {fix}"
