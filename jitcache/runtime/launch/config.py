"""Checks and converts the keywords of a launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jitcache.core.kernel import Kernel
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES
from jitcache.errors import ArgumentError, UnsupportedError
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.kernel import Dims, LoadedKernel, dims, sizes_for
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.launch.arrays import refuse_copy_in_capture
from jitcache.runtime.launch.keywords import unknown_keyword

#: The default of `grid`. It is compared by identity, to tell whether the caller gave a grid.
_ONE_BLOCK = [1]


class LaunchConfig:
    """The sizes and the attributes of one launch. `grid`, `block` and `pdl` are final only after `fit`.

    Args:
        kernel: The kernel, which errors name.
        args: The kernel's arguments. The keywords that follow are those of a call of `Function`.

    Raises:
        ArgumentError: A keyword is unknown, missing or of the wrong type.
    """

    block: Dims
    grid: Dims
    cluster: Dims | None

    def __init__(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        /,
        *,
        block: Any = None,
        grid: Any = _ONE_BLOCK,
        threads: Any = None,
        stream: Any = None,
        shared: int | None = 0,
        cluster: Any = None,
        cooperative: bool = False,
        pdl: bool = False,
        texrefs: Sequence[Any] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise unknown_keyword(kernel.label, [param.name for param in kernel.params], next(iter(unknown)))
        if block is None and threads is None:
            raise ArgumentError(
                f"{kernel.name} needs the number of threads in a block, as in block=256, or in all, as in threads=n"
            )
        if threads is not None and grid is not _ONE_BLOCK:
            raise ArgumentError(
                f"{kernel.name} got both grid= and threads=. The grid follows from threads, so give one."
            )
        if texrefs:
            raise UnsupportedError(NO_TEXTURE_REFERENCES)
        self._given_block: Dims | None
        if type(block) is type(grid) is type(shared) is int and not shared and threads is cluster is None:
            self._given_block, self.grid, self.cluster, self.shared = (block, 1, 1), (grid, 1, 1), None, 0
        else:
            given = {"block": block, "grid": grid, "threads": threads, "shared": shared, "cluster": cluster}
            _refuse_copies(kernel, stream, args, given)
            self._given_block, self.grid = None if block is None else dims(block, "block"), dims(grid, "grid")
            self.cluster = None if cluster is None else dims(cluster, "cluster")
            self.shared = 0 if shared is None else count_of(shared, "shared")
        self._threads, self.stream, self.cooperative, self.pdl = threads, stream, bool(cooperative), bool(pdl)

    @property
    def shape(self) -> tuple[object, ...]:
        """The sizes and attributes as one tuple, for use as a key. Call `fit` first."""
        return self.grid, self.block, self.shared, self.cluster, self.cooperative, self.pdl

    def fit(self, loaded: LoadedKernel) -> None:
        """Compute the final sizes for a loaded kernel, and raise `LaunchError` if they are beyond its limits."""
        block = self._given_block
        if block is None or self._threads is not None:
            self.grid, block = sizes_for(self._threads, block, self.cluster, loaded)
        self.block = block
        loaded.check(self.grid, block, self.shared, self.cluster)
        # Without the overlap that `pdl` allows, kernels simply run one after the other.
        self.pdl = self.pdl and loaded.has_clusters


class _HostConfig(LaunchConfig):
    """The keywords of a host function's call. It has sizes only so that code for launches need not ask."""

    block = grid = (1, 1, 1)
    cluster, shared, cooperative, pdl = None, 0, False, False

    def __init__(self, kernel: Kernel, args: Sequence[Any], /, *, stream: Any = None, **unknown: Any) -> None:
        if unknown:
            raise unknown_keyword(kernel.label, [param.name for param in kernel.params], next(iter(unknown)), True)
        self.stream = stream

    def fit(self, loaded: LoadedKernel) -> None:
        pass


def config_for(kernel: Kernel, args: Sequence[Any], options: Mapping[str, Any]) -> LaunchConfig:
    """The config of a call of a kernel or a host function, with the keywords `options`."""
    return (_HostConfig if kernel.result else LaunchConfig)(kernel, args, **options)


def _refuse_copies(kernel: Kernel, stream: Any, args: Sequence[Any], sizes: dict[str, Any]) -> None:
    """Raise `ArgumentError` if one of a launch's sizes would have to be copied from the device during a capture."""
    for name, value in sizes.items():
        for size in value if isinstance(value, (tuple, list)) else (value,):
            try:
                if size is not None and type(size) is not int:
                    refuse_copy_in_capture(size, stream, args)
            except ArgumentMismatch as mismatch:
                fix = mismatch.fix if array_kind(size.__class__) == "traced" else "Pass a number"
                raise ArgumentError(f"{kernel.name}: {name}= needs {mismatch.needs}. {fix}.") from None
