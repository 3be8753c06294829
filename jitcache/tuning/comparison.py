"""Holding a candidate's outputs against the right ones. That is done on the device, so it needs no third copy."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitcache.building.options import BuildOptions, Job
from jitcache.core import config
from jitcache.core.signature import Kernel
from jitcache.errors import UsageError
from jitcache.modules.module import Module
from jitcache.runtime.cuda import api
from jitcache.runtime.launch.outputs import Output, Snapshot
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.regions import Region
from jitcache.tuning.problem import Problem

#: The relative error that is allowed by default. It leaves room for sums that are taken in another order.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
_SAMPLE, _MAX_RANK, _MOST_THREADS = 4096, 16, 1 << 18
# The values of `Kind` in compare.cu.
_UNSIGNED, _SIGNED, _IEEE, _BFLOAT = range(4)


def comparison_job(options: BuildOptions) -> Job:
    """The build of the kernels that compare, with the compiler and the cache of a tuned kernel."""
    ours = BuildOptions(options.nvcc, (), cache_dir=options.cache_dir, backend=options.backend, arch="native")
    return ours.job(Path(__file__).with_name("compare.cu").read_text(), config.settings())


class _Column(NamedTuple):
    """The numbers at one place in each element of an array, such as a field. `shape` is that of an array field."""

    path: str
    element: str
    size: int
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def repeated(self, count: int, stride: int) -> _Column:
        return self._replace(shape=(count, *self.shape), strides=(stride, *self.strides))

    def within(self, region: Region) -> dict[str, Any]:
        """The `Numbers` of compare.cu."""
        axes = [
            axis for axis in zip(region.shape + self.shape, region.strides + self.strides, strict=True) if axis[0] > 1
        ]
        if len(axes) > _MAX_RANK:
            raise UsageError(f"an output with more than {_MAX_RANK} axes cannot be compared. Reshape it.")
        shape, strides = zip(*axes, *[(1, 0)] * (_MAX_RANK - len(axes)), strict=True)
        kind = _BFLOAT if self.element == "bfloat16" else _IEEE if self.element in _TOLERANCES else _UNSIGNED
        kind = _SIGNED if self.element.startswith("int") else kind
        layout = {"data": region.address + self.offset, "shape": shape, "strides": strides, "rank": max(len(axes), 1)}
        return layout | {"kind": kind, "size": self.size}


def _columns(element: str, size: int, dtype: Any = None) -> Iterator[_Column]:
    """The numbers in an element. The padding of a struct is left out."""
    if dtype is not None and dtype.subdtype:
        item = dtype.base
        yield from (c.repeated(size // item.itemsize, item.itemsize) for c in _columns(item.name, item.itemsize, item))
    elif dtype is not None and dtype.names:
        for name in dtype.names:
            field, offset, *_ = dtype.fields[name]
            for column in _columns(field.name, field.itemsize, field):
                yield column._replace(path=f".{name}{column.path}", offset=offset + column.offset)
    elif element.startswith("complex"):
        yield from (
            _Column(part, f"float{4 * size}", size // 2, at) for part, at in ((".real", 0), (".imag", size // 2))
        )
    else:
        yield _Column("", element, size) if size <= 8 else _Column("", "uint8", 1).repeated(size, 1)


def _typed(output: Output, copy: Region) -> tuple[Region, Region, list[_Column]]:
    """An output and its copy, with the numbers in each element. Untyped memory has the type of its parameter."""
    region, view, rule = output.region, output.use.view, output.use.rule
    dtype, wanted = view.record, rule.elements and rule.elements.wanted
    is_untyped = view.element is None or (dtype is not None and not dtype.names) or (rule.record and dtype is None)
    if is_untyped and rule.element_size and view.strides is None and not region.packed_size % rule.element_size:
        size, dtype = rule.element_size, rule.param.dtype
        shape = (region.packed_size // size,)
        region, copy = (Region(each.address, shape, (size,), size) for each in (region, copy))
        return region, copy, list(_columns(wanted or "uint8", size, dtype))
    return region, copy, list(_columns(view.element or "uint8", region.itemsize, dtype))


class _Check(NamedTuple):
    name: str
    shape: tuple[int, ...]
    got: dict[str, Any]
    wanted: dict[str, Any]
    rtol: float
    atol: float


class Expected:
    """The right outputs: those in `copy`, but for the parameters that the problem ignores.

    `module` has the kernels of `comparison_job`. A tolerance that is None follows the dtype, and for `atol`, the size
    of the smaller values too, so that a sum that cancels to nearly zero can still agree. `slack` multiplies both.
    """

    def __init__(
        self, problem: Problem, kernel: Kernel, copy: Snapshot, stream: int, module: Module, slack: float = 1
    ) -> None:
        self._copy, self._stream, self._scratch = copy, stream, mem_alloc(16 * _SAMPLE)
        self._compare, self._gather, self._clear = map(module.get_function, ("compare", "gather", "clear"))
        rtol, atol, names = problem.rtol, problem.atol, [param.name for param in kernel.params]
        for name in sorted(set(problem.ignore).difference(names)):
            raise UsageError(f"ignore= has {name!r}, which is not a parameter of {kernel.signature}")
        self._checks = []
        for output, (_, packed) in zip(copy.outputs, copy.pairs, strict=True):
            param = names[output.use.position] or f"argument {output.use.position + 1}"
            if param in problem.ignore:
                continue
            region, packed, columns = _typed(output, packed)
            name = f"{param}.{output.use.rule.param.name}" if output.use.rule.param.name not in (param, None) else param
            for column in columns:
                shape, wanted = region.shape + column.shape, column.within(packed)
                default = _TOLERANCES.get(column.element, 0.0)
                floor = default and default * self._typical(wanted, math.prod(shape)) if atol is None else atol
                tolerances = (slack * (default if rtol is None else rtol), slack * floor)
                self._checks.append(_Check(name + column.path, shape, column.within(region), wanted, *tolerances))
        self.checks_anything = bool(self._checks)

    def clear_outputs(self) -> None:
        """Set the numbers that are checked to zero."""
        for check in self._checks:
            count = math.prod(check.shape)
            self._clear(check.got, count, threads=min(count, _MOST_THREADS), stream=self._stream)

    def _download(self, count: int, dtype: Any, offset: int = 0) -> Any:
        values = np.empty(count, dtype)
        api.call("cuMemcpyDtoHAsync", values.ctypes.data, int(self._scratch) + offset, values.nbytes, self._stream)
        api.call("cuStreamSynchronize", self._stream)
        return values

    def _read(self, numbers: dict[str, Any], indexes: Any) -> Any:
        indexes, start, count = np.asarray(indexes, np.int64), int(self._scratch), len(indexes)
        api.call("cuMemcpyHtoDAsync", start, indexes.ctypes.data, indexes.nbytes, self._stream)
        self._gather(numbers, start, start + indexes.nbytes, count, threads=count, stream=self._stream)
        return self._download(count, np.float64, indexes.nbytes)

    def _typical(self, numbers: dict[str, Any], count: int) -> float:
        """The lower quartile of the magnitudes, zeros aside. A mean would follow huge values, such as a mask's."""
        indexes = np.arange(count) if count <= _SAMPLE else np.random.default_rng(0).integers(count, size=_SAMPLE)
        sizes = np.abs(self._read(numbers, indexes))
        sizes = np.sort(sizes[np.isfinite(sizes) & (sizes != 0)])
        return float(sizes[len(sizes) // 4]) if len(sizes) else 0.0

    def mismatch(self) -> str | None:
        """How the outputs now differ from the right ones, or None if they agree."""
        for name, shape, got, wanted, rtol, atol in self._checks:
            count, found = math.prod(shape), int(self._scratch)
            api.call("cuMemsetD8Async", found, 0, 16, self._stream)
            self._compare(got, wanted, count, rtol, atol, found, threads=min(count, _MOST_THREADS), stream=self._stream)
            mismatches, from_end = map(int, self._download(2, np.uint64))
            if mismatches:
                index = ", ".join(map(str, np.unravel_index(count - from_end, shape)))
                ours, right = (self._read(numbers, [count - from_end])[0] for numbers in (got, wanted))
                return (
                    f"{mismatches} of {count} values of {name} differ. At [{index}] it has {ours:.9g} for {right:.9g}"
                )
        return None
