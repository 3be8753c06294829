"""The keywords of a call: those of the launch, and the names of the kernel's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from keyword import iskeyword

from jitcache.errors import ArgumentError

#: Each with its default. PyCUDA's `texrefs` is accepted while it is empty.
LAUNCH_KEYWORDS = {
    "block": None,
    "grid": 1,
    "stream": None,
    "shared": 0,
    "time_kernel": False,
    "cluster": None,
    "cooperative": False,
    "threads": None,
    "pdl": False,
    "texrefs": None,
}
_HOST_KEYWORDS: Mapping[str, object] = {"stream": None}


def own_keywords(is_host: object) -> Mapping[str, object]:
    """The keywords that are jitcache's in a call of a kernel, or of a host function."""
    return _HOST_KEYWORDS if is_host else LAUNCH_KEYWORDS


def positions_by_keyword(names: Sequence[str | None], is_host: object = False) -> dict[str, int]:
    """The position of each parameter that a keyword can name. A Python keyword, such as `in`, may also end in `_`."""
    positions = {name: at for at, name in enumerate(names) if name and names.count(name) == 1}
    positions = {f"{name}_": at for name, at in positions.items() if iskeyword(name)} | positions
    return {name: at for name, at in positions.items() if name not in own_keywords(is_host)}


def unknown_keyword(kernel: str, names: Sequence[str | None], keyword: str, is_host: object = False) -> ArgumentError:
    """The error for a keyword that names no parameter, or one that already has its value."""
    positions = positions_by_keyword(names, is_host)
    if keyword in positions:
        return ArgumentError(f"{kernel} got {keyword} twice: by name, and as argument {positions[keyword] + 1}")
    own = ", ".join(name for name in names if name in positions)
    *others, last = (name for name in LAUNCH_KEYWORDS if name != "texrefs")
    parameters = f"Its parameters are {own}" if own else "It has no parameter whose name is known"
    launch = "a host function also takes stream" if is_host else f"a launch takes {', '.join(others)} and {last}"
    return ArgumentError(f"{kernel} got the unknown keyword {keyword!r}. {parameters}, and {launch}.")
