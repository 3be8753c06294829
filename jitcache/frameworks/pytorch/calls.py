"""Encodes a launch as text, which is how torch's graphs, caches and exported programs hold it.

The text is a JSON object, and this is version 2 of it:

    format    2. Version 1 lacked only the leaf "read view".
    revision  `REVISION`, which only torch's caches look at.
    kernel    The kernel's identity: its module's, its symbol or a template's name, whether arrays are checked, and the
              leading arguments of a template, of which the open ones are empty, or else null.
    about     A description of the kernel, for the error when it has not been built.
    call      The tree of the pair (arguments, keywords). `frameworks/trees.py` describes its containers.

The leaves of the tree:

    ["tensor", i]                   The operator's tensor i. For `launch`, that counts those that are read.
    ["numpy", i]                    The same, standing for a NumPy value, which Dynamo traces as a tensor.
    ["number", i]                   The operator's symbolic number i.
    ["constant", value]             None, a bool, a number or a str.
    ["complex", real, imaginary]
    ["bytes", hex]
    ["record", dtype, shape, hex]   A NumPy value. The dtype is described as in a .npy file.

Those that only the text of a `launch` has:

    ["item", i]                     The Python number in tensor i.
    ["written", i]                  Tensor i of those that the kernel may write.
    ["view", i, dtype, offset, shape, strides]
                                    A view of that, `offset` bytes after its start. Each number is a leaf.
    ["read view", i, dtype, offset, shape, strides]
                                    The same for a tensor that is read.
"""

from __future__ import annotations

import ast
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype
from torch._C._dynamo.guards import _reinterpret_tensor

from jitcache.errors import LogicError, UnsupportedError
from jitcache.frameworks.trees import BUILDERS, Tree
from jitcache.modules.identity import find_owner
from jitcache.modules.template import Template
from jitcache.tuning.kernel import TunedKernel

FORMAT = 2
#: Raise this when a launch is decomposed or generated differently, so that torch does not use the code that it cached.
REVISION = 2

#: The source of each leaf that names an operand by its position.
_OPERANDS = {
    "tensor": "read[{}]",
    "numpy": "read[{}].numpy(force=True)[()]",
    "item": "read[{}].item()",
    "written": "written[{}]",
    "number": "numbers[{}]",
}
_CONSTANTS: dict[str, Callable[..., Any]] = {
    "constant": lambda value: value,
    "complex": complex,
    "bytes": bytes.fromhex,
    "record": lambda dtype, shape, data: np.frombuffer(
        bytes.fromhex(data), descr_to_dtype(ast.literal_eval(dtype))
    ).reshape(shape)[()],
}

# The kernels that have been traced or looked up, by name. torch does not say when a graph is gone, so they all stay.
_kernels: dict[str, Any] = {}


def name_of(kernel: Any) -> str:
    """Keep a `Function` or a `Template` for the graphs that launch it, and return the name that they know it by."""
    name = json.dumps(kernel._identity)
    _kernels.setdefault(name, kernel)
    return name


def kernel_named(name: str) -> Any:
    """The kernel for which `name_of` returned this."""
    return _kernels[name]


def constant_of(leaf: Tree) -> Any:
    """The value of a leaf that is neither a tensor nor a symbolic number."""
    return _CONSTANTS[leaf[0]](*leaf[1:])


def _about(kernel: Any) -> str:
    """Describe a kernel's build. A tuned kernel's identity leaves out its headers and options, but this has them."""
    if isinstance(kernel, TunedKernel):
        artifact = kernel._any_artifact()
        what = f"{kernel._identity[1]} with autotune (first config {artifact.key})"
    else:
        artifact = kernel.module._described
        what = f"{repr(kernel)[1:-1].partition(' ')[2]} (artifact key {artifact.key})"
    return f"{what} for {artifact.arch or 'an unknown arch'} with {artifact.compiler or 'an unknown compiler'}"


def write_call(name: str, tree: Tree) -> str:
    """The text of a launch of the kernel with this name."""
    kernel = _kernels[name]
    about = _about(kernel)
    fields = {"format": FORMAT, "revision": REVISION, "kernel": kernel._identity, "about": about, "call": tree}
    return json.dumps(fields, separators=(",", ":"))


def with_tree(text: str, tree: Tree) -> str:
    """The text of the same launch with another tree of arguments."""
    fields = {**json.loads(text), "format": FORMAT, "revision": REVISION, "call": tree}
    return json.dumps(fields, separators=(",", ":"))


def read_call(text: str) -> tuple[Any, Tree]:
    """The kernel of a launch, and its tree.

    Raises:
        UnsupportedError: A later release wrote it, in another format.
        LogicError: The kernel has not been built in this process.
    """
    fields = json.loads(text)
    if fields["format"] > FORMAT:
        raise UnsupportedError(
            f"this program's launches are in format {fields['format']}, and this jitcache reads up to {FORMAT}. "
            "Update jitcache, or export the program again."
        )
    name = json.dumps(fields["kernel"])
    kernel = _kernels[name] if name in _kernels else _find_kernel(*fields["kernel"])
    if kernel is None or (isinstance(kernel, TunedKernel) and _about(kernel) != fields["about"]):
        raise LogicError(
            f"this program launches a kernel that has not been built in this process. Build {fields['about']}, from "
            "the same source and options as when it was exported, and keep the module while the program is first run."
        )
    return _kernels.setdefault(name, kernel), fields["call"]


def _find_kernel(module_identity: str, name: str, check: bool, given: Sequence[str] | None) -> Any:
    module = find_owner(module_identity)
    if module is None or isinstance(module, TunedKernel):
        return module
    if given is None:
        return module.get_function(name, check)
    return Template(module, module._described.kernels.find_template(name), check, tuple(given))


def _view(base: Any, dtype: Any, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


def _read_view(base: Any, dtype: Any, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A quicker `_view`. The result does not share its base's version counter, so it must not be written."""
    if dtype == base.dtype:
        return _reinterpret_tensor(base, shape, strides, offset // dtype.itemsize)
    return _view(base, dtype, offset, shape, strides)


@functools.cache
def launcher(text: str) -> Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], None]:
    """A function that makes this launch from the tensors that are read, those that are written, and the numbers.

    It runs for every launch of a compiled graph, so it is generated as one expression. Only positions are written
    into its source. All else in the text is passed as data.
    """
    kernel, tree = read_call(text)
    names: dict[str, Any] = {"kernel": kernel, "view": _view, "read_view": _read_view}

    def named(value: Any) -> str:
        names[name := f"value{len(names)}"] = value
        return name

    def source(tree: Tree) -> str:
        kind = tree[0]
        if kind in _CONSTANTS:
            return named(constant_of(tree))
        if kind in BUILDERS:
            return f"{named(BUILDERS[kind])}({named(tree[1])}, [{', '.join(map(source, tree[2]))}])"
        if kind in _OPERANDS:
            return _OPERANDS[kind].format(int(tree[1]))
        _, at, dtype, offset, *sizes = tree
        shape, strides = (f"({''.join(f'{source(size)},' for size in each)})" for each in sizes)
        start = "view(written" if kind == "view" else "read_view(read"
        return f"{start}[{int(at)}], {named(getattr(torch, dtype))}, {source(offset)}, {shape}, {strides})"

    (_, _, args), (_, keywords, options) = tree[2]
    by_name = ", ".join(f"{named(name)}: {source(value)}" for name, value in zip(keywords, options, strict=True))
    parts = [*map(source, args), f"**{{{by_name}}}"]
    return eval(f"lambda read, written, numbers: kernel({', '.join(parts)})", names)  # type: ignore[no-any-return]
