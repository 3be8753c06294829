"""What is remembered of a source's use from one edit to the next: what to compile ahead, and whether in parts.

The kernels are the same either way, so a record that is missing or that is another source's costs only time. It is
among the cache's `parts`:

    record = JSON: {"kernels": number, "asked": [expression], "refused": [expression], "size": number,
                    "instances": [[name, [flag], bool]]}
"""

from collections.abc import Mapping
from typing import NamedTuple

from jitcache.cache.storage.format import make_key
from jitcache.cache.storage.tiers import Tiers
from jitcache.core import codec
from jitcache.core.binary import Binary

#: A source is large if its whole binary has at least this many kernels and bytes.
LEAST_KERNELS, LEAST_BYTES = 6, 130_000
#: A source with this many kernels is large whatever their size, and even if it was never built.
MANY_KERNELS = 64
#: A part takes about a quarter of the time in which this much of a binary is made.
_BYTES_PER_PART = 600_000
#: A guess, for a source that has never been compiled whole.
_BYTES_PER_KERNEL = 8000
_MOST_INSTANCES = 4


def is_large(whole: Binary) -> bool:
    count = len(whole.kernels)
    return count >= MANY_KERNELS or (count >= LEAST_KERNELS and len(whole.image) >= LEAST_BYTES)


class Instance(NamedTuple):
    """An instance that was built on demand."""

    name: str
    flags: tuple[str, ...]
    takes_partial: bool


class Usage(NamedTuple):
    """How a program used a source's latest build. Kernels are given by their C++ expressions."""

    #: The number of the source's kernels if it is large, and otherwise 0.
    kernels: int = 0
    #: The kernels that the program asked for, up to one more than `is_broad` allows.
    asked: tuple[str, ...] = ()
    #: Those of them that could not be parts.
    refused: tuple[str, ...] = ()
    #: The bytes of its latest whole binary, or 0 if it has had none.
    size: int = 0
    instances: tuple[Instance, ...] = ()

    @property
    def _spare(self) -> int:
        """So many parts add little to the time of a program that goes on to ask for every kernel."""
        by_size = self.size // _BYTES_PER_PART if self.size else max(3, self.kernels // 48)
        return min(by_size, self.kernels // 6)

    @property
    def is_broad(self) -> bool:
        """Whether the program asked for so many kernels that the whole binary is quicker than their parts."""
        return len(self.asked) > max(2, self._spare, self.kernels // 8)

    @property
    def favours_parts(self) -> bool:
        """Whether to check the source first. For the largest, that costs little even if the whole is then needed."""
        return bool(self.kernels) and not self.refused and (self._spare > 3 or not self.is_broad)

    @property
    def most_parts(self) -> int:
        """The number of parts that a module may compile, beyond those that were `asked` for before."""
        return 0 if self.is_broad else self._spare


def _key(identity: str) -> str:
    return make_key(["usage 1", identity])


def load(tiers: Tiers, identity: str) -> Usage | None:
    """The record of the source with this identity."""
    return codec.load_or_none(Usage, tiers.get("parts", _key(identity)))


def store(tiers: Tiers, identity: str, usage: Usage) -> None:
    tiers.put_if_room("parts", _key(identity), codec.dump(usage._asdict()))


class Recorder:
    """Records the use of a new build, whose kernels have these `expressions` by their symbols."""

    def __init__(self, tiers: Tiers, identity: str, expressions: Mapping[str, str], earlier: Usage) -> None:
        self._tiers, self._identity, self._expressions = tiers, identity, expressions
        #: The use of the build before this one.
        self.earlier = earlier._replace(kernels=len(expressions))
        self._usage = Usage(len(expressions), size=earlier.size or len(expressions) * _BYTES_PER_KERNEL)
        store(tiers, identity, self._usage)

    def add_instance(self, instance: Instance) -> None:
        """Note that the program has had an instance built."""
        if len(self._usage.instances) < _MOST_INSTANCES:
            self._usage = self._usage._replace(instances=(*self._usage.instances, instance))
            store(self._tiers, self._identity, self._usage)

    def set_size(self, whole: Binary) -> None:
        """Note the size of the whole binary, which was compiled after all."""
        self._usage = self._usage._replace(size=len(whole.image))
        store(self._tiers, self._identity, self._usage)

    def add(self, symbol: str, is_refused: bool = False) -> None:
        """Note that the program has asked for a kernel."""
        usage, expression = self._usage, self._expressions.get(symbol)
        if expression and expression not in usage.asked and not usage.is_broad:
            refused = (expression,) if is_refused or expression in self.earlier.refused else ()
            self._usage = usage._replace(asked=(*usage.asked, expression), refused=usage.refused + refused)
            store(self._tiers, self._identity, self._usage)
