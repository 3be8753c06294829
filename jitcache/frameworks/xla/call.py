"""`call`: a launch as a function of JAX arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jitcache.arrays.creation import to_gpu
from jitcache.errors import ArgumentError
from jitcache.frameworks.abstract import AbstractArray
from jitcache.frameworks.patterns import pattern_of, rebuild
from jitcache.frameworks.xla import debug, handler
from jitcache.modules.module import Function
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.launch.config import LaunchConfig
from jitcache.runtime.launch.rules import ParamRule
from jitcache.tuning.kernel import TunedKernel

_TENSOR_MAP_ALIGNMENT = 16


class _Buffer(AbstractArray):
    """A JAX array or tracer, or the `ShapeDtypeStruct` of a new output."""

    def __init__(self, value: Any) -> None:
        self.value, self.is_new = value, isinstance(value, jax.ShapeDtypeStruct)
        kind = "ShapeDtypeStruct" if self.is_new else "traced array" if _is_traced(value) else "jax.Array"
        super().__init__(f"a {kind} of {value.dtype}", str(value.dtype), value.dtype.itemsize, value.shape)
        self.dtype, self.ndim, self.size = value.dtype, len(self.shape), math.prod(self.shape)
        #: Its axes, from the one with the largest stride to the one with the smallest.
        self.layout = list(range(len(self.shape)))

    def lay_out_for(self, rule: ParamRule) -> None:
        """Refuse what XLA would not store as the kernel expects, and choose Fortran order for a `layout_left`."""
        dtype = self.dtype
        if not isinstance(dtype, np.dtype):
            raise ArgumentMismatch("an array of numbers", "For a random key, pass jax.random.key_data(key)")
        if jax.dtypes.itemsize_bits(dtype) < 8:
            raise ArgumentMismatch("elements of whole bytes", "XLA packs smaller ones, so pass them as uint8")
        if (stored := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            raise ArgumentMismatch("a dtype that JAX has", f"JAX would make it {stored}, unless jax_enable_x64 is set")
        if rule.view and rule.view.order == "layout_left":
            rank = len(rule.view.extents)  # A further axis makes up each element, and stays last.
            self.layout[:rank] = reversed(self.layout[:rank])
            inner = [self.layout[self.layout.index(axis) + 1 :] for axis in range(len(self.shape))]
            self.view.strides = [dtype.itemsize * math.prod(self.shape[axis] for axis in axes) for axes in inner]

    def __len__(self) -> int:
        return self.shape[0]

    def stand_in(self) -> Any:
        """A `GPUArray` to tune on. For traced data it has floats from 0 to 1, or zeros, which are safe indexes."""
        if not self.is_new and not _is_traced(self.value):
            data = np.asarray(self.value)
        elif not self.is_new and jax.numpy.issubdtype(self.dtype, jax.numpy.inexact):
            data = np.asarray(np.random.default_rng(0).random(self.shape, np.float32)).astype(self.dtype)
        else:
            data = np.zeros(self.shape, self.dtype)
        return to_gpu(data if self.layout == sorted(self.layout) else np.asfortranarray(data))

    def item(self) -> Any:
        """The value of a scalar, for a parameter that is passed by value."""
        if self.is_new or _is_traced(self.value):
            fix = "Pass it by pointer, or make it static, as with static_argnums"
            raise ArgumentMismatch("a number that is known when the function is traced", fix)
        return self.value.item()


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _map_leaves(function: Callable[[Any], Any], values: Any) -> Any:
    """A call's arguments, with `function` applied to each thing in them that is not a container."""
    return rebuild(pattern_of(values, lambda value: ("leaf", value)), lambda leaf: function(leaf[1]))


def _stand_ins(kernel: TunedKernel, values: Any) -> Any:
    """A call's arguments with arrays that have memory, each in the layout that its parameter needs."""
    arrays = [use.array for use in kernel._any_instance(values)._recorded_arguments(values, 0, _not_jax()).uses]
    return _map_leaves(lambda value: value.stand_in() if any(value is each for each in arrays) else value, values)


def _not_jax() -> ArgumentMismatch:
    return ArgumentMismatch("a JAX array", "Convert it with jax.numpy.asarray")


def _varying_axes(value: Any) -> set[Any]:
    """The axes of a `shard_map`'s mesh along which an array differs between devices."""
    return set(jax.typeof(value).manual_axis_type.varying) if _is_traced(value) else set()


def _varying(value: Any, axes: set[Any]) -> Any:
    """An array that is marked as differing along these axes. Without the mark, its gradient would be summed."""
    missing = tuple(sorted(axes - _varying_axes(value), key=str))
    return jax.lax.pcast(value, missing, to="varying") if missing else value


def _check_keywords(name: str, launch: dict[str, Any]) -> None:
    if launch.get("stream") is not None or launch.pop("time_kernel", False):
        raise ArgumentError(f"{name}: XLA chooses where and when a kernel runs, so leave out stream= and time_kernel=")
    for keyword, value in launch.items():
        if any(map(_is_traced, jax.tree.leaves(value))):
            raise ArgumentError(
                f"{name}: {keyword}= must be known when the function is traced. "
                "Compute it from shapes with Python's arithmetic, or make it static, as with static_argnums."
            )


def call(kernel: Any, /, *args: Any, **launch: Any) -> Any:
    """Launch a kernel as a function of JAX arrays, eagerly or under `jax.jit`, and return what it writes.

    Args:
        kernel: A `Function`, a `Template` or a `TunedKernel`. The last is tuned when it is traced, and needs no sizes.
        *args: The kernel's arguments, in order. At a parameter or a field that is not `const`, a
            `jax.ShapeDtypeStruct` is a new output, whose memory is not cleared. An array there is updated and returned
            as a new array, and the caller's stays as it was. A `TensorMap` is an output if it is of a
            `ShapeDtypeStruct`, and is otherwise only read.
        **launch: The keywords of a launch, such as `block` and `grid`, but not `stream` or `time_kernel`.

    Returns:
        The outputs in order, as a tuple, or the output itself if there is only one.

    Raises:
        ArgumentError: An argument does not fit the kernel's signature, or a number that must be static is traced.
        LaunchError: The sizes are beyond the device's limits.
        UnsupportedError: jitcache's C extension was not built.
    """
    if not isinstance(kernel, (Function, TunedKernel)) and not hasattr(kernel, "instance_for"):
        raise ArgumentError(f"the first argument of jitcache.jax.call must be a kernel, but it is {kernel!r}")
    leaves: list[Any] = []

    def abstract(value: Any) -> Any:
        leaves.append(value)
        return _Buffer(value) if isinstance(value, (jax.Array, jax.ShapeDtypeStruct)) else value

    target, values = handler.target(), _map_leaves(abstract, args)
    if isinstance(kernel, TunedKernel):
        kernel._check_keywords(launch)
        choice, _ = kernel._choose(
            values, {}, lambda: _stand_ins(kernel, values), is_made_up=any(map(_is_traced, leaves))
        )
        kernel, launch = choice.kernel, {**kernel._launch(choice.config.copy(), *values), **launch}
    function = kernel if isinstance(kernel, Function) else kernel.instance_for(*values)
    name = function.kernel.name
    _check_keywords(name, launch)
    config = LaunchConfig(function.kernel, values, **launch)
    arguments = function._recorded_arguments(values, 0, _not_jax())
    key = handler.load(function, config)

    operands: list[_Buffer] = []
    results: list[_Buffer] = []
    aliases, patches = {}, []
    for use in arguments.uses:
        buffer = use.array
        if buffer.is_new and not use.is_writable:
            raise ArgumentError(
                f"{name}: argument {use.position + 1} ({function.kernel.params[use.position]}) has a ShapeDtypeStruct "
                f"for {use.rule.param}, which the kernel only reads. Pass an array."
            )
        is_result = buffer.is_new or (use.is_writable and not use.is_tensor_map)
        if is_result and not buffer.is_new:
            aliases[len(operands)] = len(results)
        alignment = _TENSOR_MAP_ALIGNMENT if use.is_tensor_map else use.rule.alignment if buffer.view.nbytes else 1
        index = len(results if is_result else operands)
        patches.append(handler.Patch(use.position, use.offset, use.is_tensor_map, alignment, is_result, index))
        results += [buffer] * is_result
        operands += [buffer] * (not buffer.is_new)

    axes = set().union(*(_varying_axes(each.value) for each in operands))
    inputs = [_varying(each.value, axes) for each in operands]
    if 0 in config.grid:
        outputs = [jax.numpy.zeros(each.shape, each.dtype) if each.is_new else each.value for each in results]
    elif function.module._is_debugged:

        def run(placed: Mapping[int, Any], stream: int) -> None:
            keywords: dict[str, Any] = launch | {"stream": stream}
            function(*_map_leaves(lambda value: placed.get(id(value), value), values), **keywords)

        outputs = debug.call_back(run, inputs, operands, results, aliases)
    else:
        outputs = jax.ffi.ffi_call(
            target,
            [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results],
            has_side_effect=not results,  # Or XLA would drop a kernel that only prints, say.
            vmap_method="sequential",
            input_layouts=[each.layout for each in operands],
            output_layouts=[each.layout for each in results],
            input_output_aliases=aliases,
        )(*inputs, kernel=name, launch=handler.pack(key, config, arguments.data, patches))
    outputs = [_varying(each, axes) for each in outputs]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
