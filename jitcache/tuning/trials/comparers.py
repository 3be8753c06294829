"""Compares, changes and hashes device memory: with the kernels of compare.cu, or on the host if those are missing."""

from __future__ import annotations

import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitcache.building.arguments import Arch
from jitcache.building.builds import run_job
from jitcache.building.options import BuildOptions, Job
from jitcache.core import config
from jitcache.errors import CacheMissError, ToolchainError
from jitcache.modules.module import Module
from jitcache.runtime.cuda import api
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.regions import Region, download, upload
from jitcache.tuning.problem import Problem

# The values of `Kind` in compare.cu.
UNSIGNED, SIGNED, IEEE, BFLOAT = range(4)
MAX_RANK, MOST_READ = 16, 4096
_MOST_THREADS, _MOST_DOWNLOADED = 1 << 18, 1 << 26


class Numbers(NamedTuple):
    """Some numbers in device memory. The region has from one to `MAX_RANK` axes."""

    region: Region
    kind: int

    @property
    def length(self) -> int:
        return math.prod(self.region.shape)

    def as_struct(self) -> dict[str, Any]:
        """The `Numbers` of compare.cu."""
        address, shape, strides, size = self.region
        unused = MAX_RANK - len(shape)
        axes = {"shape": shape + (1,) * unused, "strides": strides + (0,) * unused, "rank": len(shape)}
        return {"data": address, **axes, "kind": self.kind, "size": size}


class Pair(NamedTuple):
    """Actual numbers, the expected ones, and the tolerances for floats."""

    got: Numbers
    wanted: Numbers
    rtol: float = 0.0
    atol: float = 0.0


def comparison_job(options: BuildOptions, arch: Arch = "native") -> Job:
    """The build of the kernels that compare, with the compiler and the cache of a tuned kernel."""
    ours = BuildOptions(options.nvcc, (), cache_dir=options.cache_dir, backend=options.backend, arch=arch)
    return ours.job(Path(__file__).with_name("compare.cu").read_text(), config.settings())


def load_kernels(options: BuildOptions) -> dict[str, Any]:
    """The kernels of compare.cu by name. There are none if they were not shipped and cannot be built."""
    try:
        module = Module(run_job(comparison_job(options), config.settings()))
    except (CacheMissError, ToolchainError) as error:
        if isinstance(error, ToolchainError) and not error._lacks_compiler:
            raise
        return {}
    return {name: module.get_function(name) for name in ("compare", "gather", "disturb", "checksum")}


class DeviceComparer:
    """Works on `stream` with the `kernels` of `load_kernels`."""

    def __init__(self, kernels: dict[str, Any], stream: int) -> None:
        self._kernels, self._stream, self._scratch = kernels, stream, mem_alloc(16 * MOST_READ)

    def _run(self, kernel: str, count: int, *args: Any) -> tuple[int, int]:
        """Launch a kernel for `count` items, and return the two 64-bit results that it accumulates."""
        found = int(self._scratch)
        api.call("cuMemsetD8Async", found, 0, 16, self._stream)
        self._kernels[kernel](*args, found, threads=min(count, _MOST_THREADS), stream=self._stream)
        first, second = download(found, 2, np.uint64, self._stream)
        return int(first), int(second)

    def compare(self, pair: Pair) -> tuple[int, int]:
        """How many numbers differ, and the index of the first of those."""
        count = pair.got.length
        numbers = (pair.got.as_struct(), pair.wanted.as_struct())
        mismatches, from_end = self._run("compare", count, *numbers, count, pair.rtol, pair.atol)
        return mismatches, count - from_end

    def disturb(self, pair: Pair, fill: int, first: int = 0) -> int:
        """Change the numbers that agree to the bits `first`, or to `fill` if those agree too. Returns their count."""
        count = pair.got.length
        numbers = (pair.got.as_struct(), pair.wanted.as_struct())
        return self._run("disturb", count, *numbers, count, pair.rtol, pair.atol, fill, first)[0]

    def read(self, numbers: Numbers, indexes: Any) -> Any:
        """The numbers at up to `MOST_READ` indexes, as doubles."""
        indexes, start, count = np.asarray(indexes, np.int64), int(self._scratch), len(indexes)
        api.call("cuMemcpyHtoDAsync", start, indexes.ctypes.data, indexes.nbytes, self._stream)
        values = start + indexes.nbytes
        self._kernels["gather"](numbers.as_struct(), start, values, count, threads=count, stream=self._stream)
        return download(values, count, np.float64, self._stream)

    def checksum(self, address: int, nbytes: int) -> int:
        """A hash of some memory, whose address and size are multiples of 8."""
        return self._run("checksum", nbytes // 8, address, nbytes // 8)[0]


def _values(bits: Any, numbers: Numbers) -> Any:
    size = numbers.region.itemsize
    with np.errstate(invalid="ignore"):
        if numbers.kind == BFLOAT:
            return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return bits.view(f"{'uif'[numbers.kind]}{size}").astype(np.float64)


def _agree(got: Any, wanted: Any, pair: Pair) -> Any:
    if pair.got.kind < IEEE:
        return got == wanted
    return np.isclose(_values(got, pair.got), _values(wanted, pair.got), pair.rtol, pair.atol, equal_nan=True)


class HostComparer:
    """Does what `DeviceComparer` does, more slowly, on copies in the host's memory."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def _bits(self, numbers: Numbers) -> Any:
        """A copy of some numbers as unsigned integers. Its `base` has all the bytes from the lowest to the highest."""
        region = numbers.region
        data = download(region.lowest, region.end - region.lowest, np.uint8, self._stream)
        return np.ndarray(region.shape, f"u{region.itemsize}", data, region.address - region.lowest, region.strides)

    def compare(self, pair: Pair) -> tuple[int, int]:
        differs = ~_agree(self._bits(pair.got), self._bits(pair.wanted), pair)
        return int(differs.sum()), int(differs.argmax())

    def disturb(self, pair: Pair, fill: int, first: int = 0) -> int:
        got, wanted = self._bits(pair.got), self._bits(pair.wanted)
        if (agrees := _agree(got, wanted, pair)).any():
            firsts = np.full_like(wanted, first)
            got[agrees] = np.where(_agree(firsts, wanted, pair), got.dtype.type(fill), firsts)[agrees]
            upload(pair.got.region.lowest, got.base, self._stream)
        return int(agrees.sum())

    def read(self, numbers: Numbers, indexes: Any) -> Any:
        return _values(self._bits(numbers).flat[indexes], numbers)

    def checksum(self, address: int, nbytes: int) -> int:
        found = 0
        for start in range(0, nbytes, _MOST_DOWNLOADED):
            piece = download(address + start, min(nbytes - start, _MOST_DOWNLOADED), np.uint8, self._stream)
            found = zlib.crc32(piece, found)
        return found


Comparer = DeviceComparer | HostComparer


def comparer_for(problem: Problem, device: int, stream: int) -> Comparer:
    """A comparer that works on `stream`. It uses the device if the kernels of compare.cu are available."""
    loaded = problem.comparison_kernels
    if device not in loaded:
        loaded[device] = load_kernels(problem.options)
    return DeviceComparer(loaded[device], stream) if loaded[device] else HostComparer(stream)


def checksum_of(span: range, comparer: Comparer) -> int:
    """A hash of the whole words in some memory."""
    start, stop = -(-span.start // 8) * 8, span.stop // 8 * 8
    return comparer.checksum(start, stop - start) if start < stop else 0
