"""Flattens a launch for torch's operators, and checks one whose tensors are fake.

Dynamo traces `FlatCall` and `position_in`, so they keep to plain Python.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.format import dtype_to_descr
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from jitcache.core.config import settings
from jitcache.errors import ArgumentError, UnsupportedError
from jitcache.frameworks.abstract import AbstractArray
from jitcache.frameworks.pytorch.calls import constant_of
from jitcache.frameworks.trees import Tree, rebuild, tree_of
from jitcache.modules.function import Function
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.pointers import device_pointer
from jitcache.runtime.interop.readers import LAZY_TENSOR, context_for, wrapper_mismatch
from jitcache.runtime.launch.binding import bind
from jitcache.runtime.launch.config import config_for
from jitcache.runtime.launch.rules import has_pointer
from jitcache.tuning.kernel import TunedKernel

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _hex(data: bytes) -> str:
    """Dynamo cannot trace this method of bytes."""
    return data.hex()


class FlatCall:
    """A launch as a tree, tensors and symbolic numbers. `calls` describes the tree's leaves.

    `obstacles` names what no graph can hold. Such a value gets the leaf `("object", value)`.
    """

    def __init__(self, args: Sequence[Any], options: dict[str, Any]) -> None:
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self.obstacles: list[str] = []
        kept = {}
        for name, value in options.items():
            if name not in ("stream", "time_kernel", "texrefs"):
                kept[name] = value
            elif name == "stream" and isinstance(value, (torch.Stream, torch.cuda.Stream)):
                if value != torch.cuda.current_stream():
                    self.obstacles.append("a stream= that is not torch's current stream")
            elif value is not None and (name == "stream" or value):
                self.obstacles.append(f"this {name}=")
        self.tree = tree_of((args, kept), self._leaf)

    def _leaf(self, value: Any) -> Tree:
        if isinstance(value, torch.Tensor):
            return "tensor", position_in(self.tensors, value)
        if torch.compiler.is_dynamo_compiling() and isinstance(value, (np.ndarray, np.generic)):
            return "numpy", position_in(self.tensors, torch.as_tensor(value))
        if isinstance(value, (np.ndarray, np.generic)):
            if not value.dtype.hasobject:
                return "record", repr(dtype_to_descr(value.dtype)), value.shape, value.tobytes().hex()
        elif isinstance(value, (bool, int, float, *_SYMBOLIC)):
            if has_static_value(value):
                return "constant", guard_scalar(value)
            self.numbers.append(value)
            return "number", len(self.numbers) - 1
        elif value is None or isinstance(value, str):
            return "constant", value
        elif isinstance(value, complex):
            return "complex", value.real, value.imag
        elif isinstance(value, bytes):
            return "bytes", _hex(value)
        self.obstacles.append(f"an argument of the type {type(value).__name__}")
        return "object", value


def position_in(tensors: list[Any], tensor: Any) -> int:
    """The position of this tensor object in a list. It is appended if it is not there."""
    for position, other in enumerate(tensors):
        if other is tensor:
            return position
    tensors.append(tensor)
    return len(tensors) - 1


def hint(number: Any) -> Any:
    """The value that a symbolic number has in the example being traced. Asking does not tie the graph to it."""
    if not isinstance(number, _SYMBOLIC):
        return number
    return number.node.pytype(1 if number.node.hint is None else number.node.hint)


class _AbstractTensor(AbstractArray):
    """The tensor at `position` among an operator's."""

    def __init__(self, tensor: Any, position: int) -> None:
        if mismatch := wrapper_mismatch(tensor):
            raise ArgumentError(f"a kernel needs {mismatch.needs}. {mismatch.fix}.")
        element, sizes = str(tensor.dtype).removeprefix("torch."), (*tensor.shape, *tensor.stride())
        # A size that depends on data has no example, so the strides tell nothing. The launch itself checks them.
        is_known = all(size.node.hint is not None for size in sizes if isinstance(size, _SYMBOLIC))
        strides = list(map(hint, tensor.stride())) if is_known else None
        offset = tensor.storage_offset()
        offset = offset.node.hint or 0 if isinstance(offset, _SYMBOLIC) else offset
        shape = list(map(hint, tensor.shape))
        super().__init__(f"a torch.Tensor of {element}", element, tensor.element_size(), shape, strides, offset)
        self.position, self._dtype = position, tensor.dtype
        if tensor.is_neg() or tensor.is_conj():
            self.info.value_problem = LAZY_TENSOR

    def item(self) -> Any:
        """A number of the right type, for a parameter that takes this tensor's value."""
        dtype = self._dtype
        return True if dtype == torch.bool else 1j if dtype.is_complex else 1.0 if dtype.is_floating_point else 1

    def __index__(self) -> int:
        return self.item()  # type: ignore[no-any-return]


class Effects(NamedTuple):
    """What a graph must know about a launch."""

    #: The positions of the tensors that the kernel may write.
    written: set[int]
    #: The positions of those that it gets with no bounds, so that it may use the rest of their storage.
    unbounded: set[int]
    #: Whether an argument is, or may hold, a raw address.
    has_addresses: bool
    #: Whether it may use memory that is not an operand's: through such an address, or its module's variables.
    is_opaque: bool
    #: Whether the host does something that a CUDA graph would not do again, such as reading a tensor's value.
    reads_values: bool


def _is_address(value: Any) -> bool:
    """Whether a number is the address of memory that a kernel can reach, whatever the type of its parameter."""
    if not isinstance(value, int) or not 1 << 32 <= value < 1 << 57 or not has_gpu():
        return False
    context_for(())
    return device_pointer(value) is not None


def check(kernel: Any, tree: Tree, tensors: Sequence[Any], numbers: Sequence[Any], in_graph: bool) -> Effects:
    """Check a launch without making it, or raise `ArgumentError`. Only a graph refuses other libraries' arrays."""
    abstract: list[_AbstractTensor] = []
    plain: list[Any] = []

    def value_of(leaf: Tree) -> Any:
        kind = leaf[0]
        if kind not in ("tensor", "numpy"):
            plain.append(
                hint(numbers[leaf[1]]) if kind == "number" else leaf[1] if kind == "object" else constant_of(leaf)
            )
            return plain[-1]
        abstract.append(tensor := _AbstractTensor(tensors[leaf[1]], leaf[1]))
        return tensor if kind == "tensor" else np.ones(tensor.shape, tensor.info.element)[()]

    args, options = rebuild(tree, value_of)
    if isinstance(kernel, TunedKernel):  # It is tuned when the graph first runs, on real data.
        args, _ = kernel._by_position(args, options)
        function = kernel._any_instance(args)
        if not in_graph and (settings().record or not has_gpu()):
            kernel._build_ahead(args)
    else:
        function = kernel if isinstance(kernel, Function) else kernel.instance_for(*args, **options)
        args, options = bind(function.kernel, args, options)
        config_for(function.kernel, args, options)
    if in_graph and function.kernel.returns_value:
        raise UnsupportedError(
            f"torch cannot trace a call of {function.kernel.label}, since it returns a value. Call it outside the "
            "traced function, or from a function that returns void or a cudaError_t."
        )
    only = ArgumentMismatch("a torch.Tensor", "Under torch.compile, every array must be one") if in_graph else None
    arguments = function._recorded_arguments(args, only_abstract=only)
    uses = [use for use in arguments.uses if isinstance(use.array, _AbstractTensor)]
    has_table = any((item := use.rule.param.pointee) and has_pointer([item]) for use in uses)
    has_addresses = arguments.has_raw_address or bool(arguments.raw_outputs) or has_table
    has_addresses = has_addresses or (in_graph and any(map(_is_address, plain)))
    by_any_config = kernel._written_by_any(args) if in_graph and isinstance(kernel, TunedKernel) else ()
    return Effects(
        {use.array.position for use in uses if use.may_write or use.place in by_any_config},
        {use.array.position for use in uses if use.rule.view is None and not use.is_tensor_map},
        has_addresses,
        has_addresses or bool(function._holder.artifact.state) or function._has_host_state,
        len(uses) < len(abstract) or not function._can_replay,
    )
