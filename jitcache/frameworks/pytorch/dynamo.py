"""Makes jitcache's classes traceable, at no cost to an eager launch.

Dynamo cannot trace C, so a kernel's class gets a Python `__call__` for it to read. Python itself keeps calling the
compiled path, which passes any call with a fake tensor to `_call`. Other methods get a second body that only Dynamo
uses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_scalar

from jitcache.errors import UnsupportedError
from jitcache.frameworks.pytorch import calls, dynamo_patches, ops, tracers, tracing
from jitcache.frameworks.trees import Tree
from jitcache.modules.function import Function
from jitcache.modules.host_function import HostFunction
from jitcache.modules.module import Module
from jitcache.modules.template import Template
from jitcache.modules.variables import Variables
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.interop.readers import array_kind, values_in
from jitcache.runtime.launch.dispatch import bypass_call
from jitcache.runtime.launch.tensor_map import TensorMap
from jitcache.tuning.kernel import TunedKernel
from jitcache.tuning.variables import TunedVariables

_MAX_NESTING = 8
# Dynamo runs a function with this mark once, and takes its result for a constant.
_constant: Callable[[Callable[..., str]], Callable[..., str]] = torch.compiler.assume_constant_result
_untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


@_constant
def _look_up(owner: Any, identity: object, method: str | None, *args: Any) -> str:
    """The name of the kernel `owner`, or of the one that its `method` returns.

    It is installed as a method, which is how Dynamo comes to pass the real object. `identity` is there so that Dynamo
    guards on it, and compiles again for another kernel.
    """
    return calls.name_of(getattr(owner, method)(*args) if method else owner)


@_constant
def _index(name: str, arguments: Any) -> str:
    return calls.name_of(calls.kernel_named(name)[arguments])


@_constant
def _bind(name: str, names: tuple[str, ...], values: tuple[Any, ...]) -> str:
    return calls.name_of(calls.kernel_named(name).bind(**dict(zip(names, values, strict=True))))


@_constant
def _bind_family(owner: Any, identity: object, names: tuple[str, ...], values: tuple[Any, ...]) -> str:
    return calls.name_of(owner.bind(**dict(zip(names, values, strict=True))))


@_constant
def _evaluate(module: Any, identity: object, expression: str) -> Any:
    return module.evaluate(expression)


@_constant
def _returns_value(name: str) -> Any:
    return calls.kernel_named(name)._may_return_value


@_constant
def _write_call(name: str, tree: Tree) -> str:
    return calls.write_call(name, tree)


def _static(arguments: Any) -> Any:
    """Make a template's arguments concrete. Dynamo guards on the value of each that was symbolic."""
    items = arguments if isinstance(arguments, tuple) else (arguments,)
    return tuple([guard_scalar(item) if isinstance(item, int) else item for item in items])


def _cannot_trace(flat: tracing.FlatCall) -> str:
    return f"torch cannot trace a kernel launch with {flat.obstacles[0]}. Launch it outside the traced function."


@_untraced
def _launch_eagerly(name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    return calls.kernel_named(name)(*args, **options)


class _TracedKernel:
    """Stands for a kernel inside a function that Dynamo traces, and still works after a graph break."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            comptime(dynamo_patches.break_on_address)
            flat = tracing.FlatCall(args, options)
            if _returns_value(self._name):
                flat.obstacles.append("a host function that returns a value")
            if not flat.obstacles:
                return ops.record(_write_call(self._name, flat.tree), flat.tensors, flat.numbers)
            torch._dynamo.graph_break(msg=_cannot_trace(flat))
        return _launch_eagerly(self._name, args, options)

    def __getitem__(self, arguments: Any) -> _TracedKernel:
        return _TracedKernel(_index(self._name, _static(arguments)))

    def bind(self, /, **arguments: Any) -> _TracedKernel:
        return _TracedKernel(_bind(self._name, tuple(arguments), _static(tuple(arguments.values()))))

    @_untraced
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(calls.kernel_named(self._name), name)


def _traced(owner: Any, method: str | None = None, *args: Any) -> _TracedKernel:
    return _TracedKernel(owner._look_up(owner._identity, method, *args))


def _contains(is_wanted: Callable[[Any], bool], values: Sequence[Any], depth: int = 0) -> bool:
    """Whether any of the values, or anything inside them, passes `is_wanted`."""
    for value in values:
        if type(value) in (int, float):
            continue
        if is_wanted(value) or (depth < _MAX_NESTING and _contains(is_wanted, values_in(value), depth + 1)):
            return True
    return False


def _has_data(value: Any) -> bool:
    return array_kind(value.__class__) in ("cupy", "gpuarray") or (
        isinstance(value, torch.Tensor) and not ops.is_fake(value) and value.dim() > 0
    )


def _is_only_checked(args: Sequence[Any]) -> bool:
    """Whether a call has fake tensors, and so is checked but not launched. Real arrays beside them need a fake mode."""
    return _contains(ops.is_fake, args) and bool(torch._C._len_torch_dispatch_stack() or not _contains(_has_data, args))


def _launch_traced(kernel: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
    """Record the launch if a graph is being made. Otherwise only check it."""
    flat = tracing.FlatCall(args, options)
    if get_proxy_mode() is None and not any(isinstance(tensor, FunctionalTensor) for tensor in flat.tensors):
        effects = tracing.check(kernel, flat.tree, flat.tensors, flat.numbers, in_graph=False)
        if isinstance(kernel, TunedKernel) and not has_gpu():
            kernel._check_ahead(args, options)
        return ops.note_writes([flat.tensors[at] for at in effects.written if ops.is_fake(flat.tensors[at])])
    is_real = not flat.obstacles and torch._guards.detect_fake_mode(flat.tensors) is None
    if is_real and tracing.check(kernel, flat.tree, flat.tensors, flat.numbers, in_graph=True).has_addresses:
        flat.obstacles.append("a raw address, such as a data_ptr(), in place of a tensor")
    if flat.obstacles:
        raise UnsupportedError(_cannot_trace(flat))
    tracers.forget_constants(flat.tensors)
    return ops.record(calls.write_call(calls.name_of(kernel), flat.tree), flat.tensors, flat.numbers)


def _is_recorded() -> bool:
    """Whether this thread is making a graph with `make_fx`, as `torch.export` also does."""
    return bool(tracers.running) and get_proxy_mode() is not None


def _take_fakes(cls: Any) -> None:
    """Make a class's `_call` take fake tensors, and keep Dynamo out of it."""
    python_path = cls._call

    @functools.wraps(python_path)
    def _call(self: Any, /, *args: Any, **options: Any) -> Any:
        values = (*args, *options.values())
        # A host function that returns a value and takes no tensor, as to give a size, is simply called.
        is_query = self._is_host and self._may_return_value and not _contains(torch.is_tensor, values)
        if not is_query and (_is_recorded() or _is_only_checked(values)):
            return _launch_traced(self, args, options)
        return python_path(self, *args, **options)

    cls._call, cls._look_up = _untraced(_call), _look_up


def _trace_calls_of(cls: Any) -> None:
    eager_call = _untraced(cls.__call__)

    def __call__(self: Any, /, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(self)(*args, **options)
        if _is_recorded() or torch._C._is_tracing():
            return self._call(*args, **options)
        # The class is new, or its `__call__` was replaced and has been put back.
        if type(self).__call__ is __call__ and not tracers.running:
            bypass_call(type(self))
        return eager_call(self, *args, **options)

    cls.__call__ = __call__
    _take_fakes(cls)
    bypass_call(cls)


def _trace_as(method: Any, body: Callable[..., Any]) -> None:
    """Have Dynamo trace `body` in place of `method`."""
    method._torchdynamo_inline = body


def trace_family(cls: Any) -> None:
    """Make a class traceable whose `_default` and `__getitem__` return kernels."""
    cls._look_up, cls._bind_family = _look_up, _bind_family
    _trace_as(
        cls.bind,
        lambda self, /, **named: _TracedKernel(
            self._bind_family(self._identity, tuple(named), _static(tuple(named.values())))
        ),
    )
    _trace_as(cls.__call__, lambda self, /, *args, **options: _traced(self, "_default")(*args, **options))
    _trace_as(cls.__getitem__, lambda self, arguments: _traced(self, "__getitem__", _static(arguments)))


def install() -> None:
    """Make kernels of every kind, `get_function`, `evaluate` and `TensorMap` traceable."""
    _trace_calls_of(Function)
    _trace_calls_of(HostFunction)
    _trace_calls_of(Template)
    _take_fakes(TunedKernel)
    _trace_as(TunedKernel.__call__, lambda self, /, *args, **options: _traced(self)(*args, **options))
    Template.instance_for = _untraced(Template.instance_for)  # type: ignore[method-assign]
    _trace_as(Template.__getitem__, lambda self, arguments: _traced(self)[arguments])
    _trace_as(Template.bind, lambda self, /, **arguments: _traced(self).bind(**arguments))
    Module._look_up, Module._evaluate = _look_up, _evaluate  # type: ignore[attr-defined]
    _trace_as(Module.evaluate, lambda self, expression: self._evaluate(self._identity, expression))
    for cls, name in ((Variables, "__getitem__"), (Variables, "__setitem__"), (TunedVariables, "__setitem__")):
        setattr(cls, name, _untraced(getattr(cls, name)))
    TunedKernel._shared_variables = _untraced(TunedKernel._shared_variables)  # type: ignore[method-assign]
    _trace_as(Module.get_function, lambda self, name, check=True: _traced(self, "get_function", name, check))
    encode = TensorMap._encode_unless_traced
    TensorMap._encode_unless_traced = lambda self: None if _is_recorded() else encode(self)  # type: ignore[method-assign]
    _trace_as(TensorMap._encode_unless_traced, lambda self: None)
