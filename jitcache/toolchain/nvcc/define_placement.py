"""Checking that each define reached the right headers, from the files that the preprocessor really read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jitcache.toolchain import defines
from jitcache.toolchain.nvcc.preprocessed import Enter, Include, Preprocessed


class Inclusion(NamedTuple):
    """A header of the user's, or a system header that the user's code or a flag includes directly."""

    #: The name in the `#include`, or None if that is not known.
    name: str | None
    #: How many of the source's includes come before the one that led to this header. It is -1 for `-include`.
    position: int
    is_users: bool
    #: For a system header: its path, and those of the system headers that it led to.
    paths: list[str]


def _inclusions(text: Preprocessed, forced: Sequence[str]) -> Iterator[Inclusion]:
    stack: list[Inclusion | None] = []  # For each open file, the system inclusion that led to it.
    name, position = None, -1
    for event in text.events:
        if isinstance(event, Include):
            name, position = event.name, position + (not stack)
        elif isinstance(event, Enter):
            inclusion = stack[-1] if stack else None
            if inclusion is None and not event.path.startswith("<"):
                name = name or next((each for each in forced if event.path.endswith("/" + each)), None)
                made = Inclusion(name, position, not event.system, [])
                inclusion = made if event.system else None
                yield made
            if inclusion and event.system:
                inclusion.paths.append(event.path)
            stack.append(inclusion)
            name = None
        else:
            stack.pop()
            name = None


class DefinePlacement:
    """Finds the misplaced defines of one build. `toolchain.defines` explains early and late defines."""

    def __init__(
        self,
        texts: Iterable[Preprocessed],
        forced: Sequence[str],
        is_toolkit: Callable[[str], bool],
        early: defines.Defines,
        late: defines.Defines,
        preamble_includes: int,
    ) -> None:
        self._inclusions = [inclusion for text in texts for inclusion in list(_inclusions(text, forced))]
        self._early, self._late = defines.macro_names(early), defines.macro_names(late)
        self._is_toolkit, self._preamble_includes = is_toolkit, preamble_includes

    def _paths(self, inclusion: Inclusion, *, toolkit: bool) -> tuple[str, ...]:
        return tuple(path for path in dict.fromkeys(inclusion.paths) if self._is_toolkit(path) == toolkit)

    def shorter_preamble(self) -> int | None:
        """How many includes the preamble may keep, or None if it may keep all.

        It must end before the first header that is the user's, or that is outside the toolkit and tests a late define.
        """
        for inclusion in self._inclusions:
            if not 0 <= inclusion.position < self._preamble_includes:
                continue
            if inclusion.is_users or defines.tested_by(self._paths(inclusion, toolkit=False), self._late):
                return inclusion.position
        return None

    def defines_to_hide(self) -> dict[str, set[str]]:
        """The defines that would break toolkit headers, by the name of the include that leads to those headers."""
        hidden: dict[str, set[str]] = {}
        for inclusion in self._inclusions:
            visible = self._early | self._late if inclusion.position >= self._preamble_includes else self._early
            names = defines.conflicting_names(self._paths(inclusion, toolkit=True), visible) if visible else frozenset()
            if names and inclusion.name and not inclusion.name.startswith(("/", "..")):
                hidden.setdefault(inclusion.name, set()).update(names)
        return hidden


def hiding_header(name: str, macros: Iterable[str]) -> str:
    """The text of a header that shadows the header `name`, and includes it with these macros undefined."""
    macros = sorted(macros)
    hide = "".join(f'#pragma push_macro("{macro}")\n#undef {macro}\n' for macro in macros)
    return f"{hide}#include_next <{name}>\n" + "".join(f'#pragma pop_macro("{macro}")\n' for macro in macros)
