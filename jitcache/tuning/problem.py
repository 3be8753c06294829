"""The arguments of `autotune`, and the results of a tuning."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitcache.building.options import BuildOptions
from jitcache.core import log
from jitcache.errors import ArgumentError, TuningWarning
from jitcache.tuning import keys
from jitcache.tuning.candidates import ConfigBuilder
from jitcache.tuning.digests import Reference
from jitcache.tuning.macros import Macros
from jitcache.tuning.space import Config, Space

#: Raise this when a check gets stricter, so that no stored check is trusted.
_REVISION = 2


def no_sizes(config: Config, *args: Any) -> dict[str, Any]:
    """The `launch` of a host function, which chooses its own sizes."""
    return {}


@dataclass(frozen=True, eq=False)
class Problem:
    """The arguments of `autotune`, which documents them."""

    builder: ConfigBuilder
    macros: Macros
    space: Space
    launch: Callable[..., Mapping[str, Any]]
    key: Callable[..., Any] | None
    reference: Reference | None
    rtol: float | None
    atol: float | None
    ignore: tuple[str, ...]
    budget: float | None
    flush_cache: bool
    executor: Executor | None
    options: BuildOptions
    #: The kernels that compare outputs, by the ordinal of each GPU that has needed them.
    comparison_kernels: dict[int, dict[str, Any]] = field(default_factory=dict)
    _warnings_given: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            log.warn(message, TuningWarning)
            self._warnings_given.add(message)

    def checks(self, with_reference: bool = True) -> str:
        """A digest of how outputs are checked. Without `with_reference`, it shows only whether there is a reference."""
        reference = self.reference and (not with_reference or self.reference.digest())
        return keys.as_text([_REVISION, reference, self.rtol, self.atol, self.ignore])

    def launch_keywords(self, texts: Mapping[str, str], args: Sequence[Any]) -> dict[str, Any]:
        """The keywords that launch a config on these arguments."""
        keywords = self.launch(self.space.config(texts), *args)
        if not isinstance(keywords, Mapping):
            raise ArgumentError(f"launch= must return a dict such as dict(block=256, threads=n), not {keywords!r}")
        return dict(keywords)

    def trial_keywords(
        self, texts: Mapping[str, str], args: Sequence[Any], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The launch keywords for a trial of a config. `options` are the call's own keywords."""
        keywords = {**self.launch_keywords(texts, args), **options}
        keywords.pop("time_kernel", None)
        return keywords


class Trial(NamedTuple):
    """One config of a tuning.

    Attributes:
        config: Its value for each name of the space.
        seconds: The time of one run, or None if it has an error.
        error: Why it cannot be used, or None.
    """

    config: Config
    seconds: float | None
    error: str | None


class Choice(NamedTuple):
    """The config that is chosen for some calls, its `Function` or `Template`, and the trials of its tuning."""

    config: Config
    kernel: Any
    trials: Sequence[Trial]
