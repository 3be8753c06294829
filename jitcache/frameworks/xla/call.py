"""`call`: a launch as a function of JAX arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jitcache.errors import ArgumentError
from jitcache.frameworks.trees import rebuild, tree_of
from jitcache.frameworks.xla import debug, handler
from jitcache.frameworks.xla.buffers import Buffer, Buffers, is_traced
from jitcache.modules.function import Function
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.launch.binding import bind, launch_keywords
from jitcache.runtime.launch.bounds import find_overrun
from jitcache.runtime.launch.config import config_for
from jitcache.runtime.launch.keywords import own_keywords
from jitcache.tuning.kernel import TunedKernel


def _map_values(function: Callable[[Any], Any], values: Any) -> Any:
    """A call's arguments, with `function` applied to each thing in them that is not a container."""
    return rebuild(tree_of(values, lambda value: ("leaf", value)), lambda leaf: function(leaf[1]))


def _stand_ins(kernel: TunedKernel, values: Any) -> Any:
    """A call's arguments with arrays that have memory, each in the memory order that its parameter needs."""
    arrays = [use.array for use in kernel._any_instance(values)._recorded_arguments(values, 0, _not_jax()).uses]
    return _map_values(lambda value: value.stand_in() if any(value is each for each in arrays) else value, values)


def _not_jax() -> ArgumentMismatch:
    return ArgumentMismatch("a JAX array", "Convert it with jax.numpy.asarray")


def _varying_axes(value: Any) -> set[Any]:
    """The axes of a `shard_map`'s mesh along which an array differs between devices."""
    return set(jax.typeof(value).manual_axis_type.varying) if is_traced(value) else set()


def _varying(value: Any, axes: set[Any]) -> Any:
    """Mark an array as differing between devices along these axes. Without the mark, its gradient would be summed."""
    missing = tuple(sorted(axes - _varying_axes(value), key=str))
    return jax.lax.pcast(value, missing, to="varying") if missing else value


def _is_tracing() -> bool:
    """Whether operations are being recorded, even those on arrays that have data."""
    return is_traced(jax.lax.optimization_barrier(0))


def _writes_variables(function: Function) -> bool:
    """Whether some function of a function's module may write the module's variables."""
    artifact = function._holder.artifact
    writes = (kernel.writes for kernel in artifact.kernels.values())
    return function._has_host_state or (bool(artifact.state) and any(not each or each.elsewhere for each in writes))


def _on_own_buffers(custom_call: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Make a custom call so that XLA gives each array a buffer of its own, once for each item under `vmap`.

    XLA would otherwise fuse the call with the slices around it. An updated operand then loses its result, an array can
    lose its alignment, and a result can overlap an operand. The barriers must be inside the loop that `vmap` makes.
    """

    def barrier(value: Any) -> Any:
        return jax.lax.optimization_barrier(value) if is_traced(value) else value

    def between_barriers(*values: Any) -> list[Any]:
        return list(map(barrier, custom_call(*map(barrier, values))))

    is_eager = not any(map(is_traced, inputs))
    return list((between_barriers if is_eager else jax.custom_batching.sequential_vmap(between_barriers))(*inputs))


def _check_keywords(name: str, launch: dict[str, Any]) -> None:
    if launch.get("stream") is not None or launch.pop("time_kernel", False):
        raise ArgumentError(f"{name}: XLA chooses where and when a kernel runs, so leave out stream= and time_kernel=")
    for keyword, value in launch.items():
        if any(map(is_traced, jax.tree.leaves(value))):
            raise ArgumentError(
                f"{name}: {keyword}= must be known when the function is traced. "
                "Compute it from shapes with Python's arithmetic, or make it static, as with static_argnums."
            )


def call(kernel: Any, /, *args: Any, **launch: Any) -> Any:
    """Launch a kernel as a function of JAX arrays, eagerly or under `jax.jit`, and return what it writes.

    Args:
        kernel: A `Function`, a `Template` or a `TunedKernel`. The last is tuned when it is traced, and needs no sizes.
        *args: The kernel's arguments, as for any launch. At a parameter or a field that is not `const`, a
            `jax.ShapeDtypeStruct` is a new output, whose memory is not cleared. An array there is updated and returned
            as a new array, and the caller's stays as it was. A `TensorMap` is an output if it is of a
            `ShapeDtypeStruct`, and is otherwise read-only.
        **launch: Arguments by name, and a launch's keywords, such as `block`, but not `stream` or `time_kernel`.

    Returns:
        The outputs in the order of their parameters, as a tuple, or the output itself if there is only one.

    Raises:
        ArgumentError: An argument does not fit the kernel's signature, a number that must be static is traced, the
            kernel stores through an array that is not returned, or it would overrun an array.
        LaunchError: The sizes are beyond the device's limits.
        UnsupportedError: jitcache's C extension was not built.
    """
    if not isinstance(kernel, (Function, TunedKernel)) and not hasattr(kernel, "instance_for"):
        raise ArgumentError(f"the first argument of jitcache.jax.call must be a kernel, but it is {kernel!r}")
    leaves: list[Any] = []

    def abstract(value: Any) -> Any:
        leaves.append(value)
        return Buffer(value) if isinstance(value, (jax.Array, jax.ShapeDtypeStruct)) else value

    handler.target(True)
    own = own_keywords(kernel._is_host)
    named = {name: _map_values(abstract, value) for name, value in launch.items() if name not in own}
    values, launch = _map_values(abstract, args), launch_keywords(launch, kernel._is_host)
    if isinstance(kernel, TunedKernel):
        (values, launch), named = kernel._by_position(values, named | launch), {}
        if has_gpu():
            is_random = any(map(is_traced, leaves))
            choice, _ = kernel._choose(values, {}, lambda: _stand_ins(kernel, values), is_random=is_random)
            kernel, launch = choice.kernel, {**kernel._launch(choice.config.copy(), *values), **launch}
        else:
            kernel._build_ahead(values)
            kernel, launch = kernel._check_ahead(values, launch)
    function = kernel if isinstance(kernel, Function) else kernel.instance_for(*values, **named)
    values, unknown = bind(function.kernel, values, named)
    launch |= unknown
    name = function.kernel.name
    _check_keywords(name, launch)
    if function.kernel.returns_value:
        raise ArgumentError(
            f"{name} returns {function.kernel.result}, which XLA would lose. Call it from a function that returns void "
            "or a cudaError_t, or write that value to an array."
        )
    config, target = config_for(function.kernel, values, launch), handler.target(function._can_replay)
    arguments = function._recorded_arguments(values, 0, _not_jax())
    # With no GPU, a function can still be traced. Running it then gives the handler's error.
    key = handler.load(function, config) if has_gpu() else None
    is_checked = key and function.check and not function.module._is_debugged  # Debug mode makes a launch of its own.
    if is_checked and (overrun := find_overrun(function.kernel, arguments, config, is_traced=True)):
        overrun.report(arguments)

    buffers = Buffers(function.kernel, arguments.uses)
    operands, results = buffers.operands, buffers.results
    axes = set().union(*(_varying_axes(each.value) for each in operands))
    if arguments.raw_stores and _is_tracing():
        position = arguments.raw_stores[0]
        raise ArgumentError(
            f"{name}: argument {position + 1} ({function.kernel.params[position]}) is or holds a raw address that the "
            "kernel stores through. XLA cannot see such a write, and could reorder or drop it. Pass the array itself."
        )
    is_ordered = bool(arguments.raw_outputs) or _writes_variables(function)
    # XLA would otherwise drop a kernel that only prints, say.
    has_side_effect = not (is_ordered or set(results).intersection(buffers.returned))

    def run_in_python(placed: Mapping[int, Any], stream: int) -> None:
        keywords: dict[str, Any] = launch | {"stream": stream}
        function(*_map_values(lambda value: placed.get(id(value), value), values), **keywords)

    def custom_call(*inputs: Any) -> Any:
        if function.module._is_debugged:
            return debug.call_back(run_in_python, inputs, buffers, has_side_effect)
        return jax.ffi.ffi_call(
            target,
            [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results],
            has_side_effect=has_side_effect,
            input_layouts=[each.axis_order for each in operands],
            output_layouts=[each.axis_order for each in results],
            input_output_aliases=buffers.aliases,
        )(*inputs, kernel=name, launch=handler.pack(key, config, arguments.data, buffers.patches) if key else b"")

    if 0 in config.grid:
        outputs = [jax.numpy.zeros(each.shape, each.dtype) if each.is_new else each.value for each in results]
    elif is_ordered:
        from jitcache.frameworks.xla.ordering import fence

        writes = function.kernel.writes
        buffers.add(Buffer(fence(writes=bool(arguments.raw_outputs) or not writes or writes.elsewhere)), is_result=True)
        outputs = _on_own_buffers(custom_call, [_varying(each.value, axes) for each in operands])
        fence(outputs[-1])
    else:
        outputs = _on_own_buffers(custom_call, [_varying(each.value, axes) for each in operands])
    written = dict(zip(results, outputs, strict=True))
    returned = [_varying(written.get(each, each.value), axes) for each in buffers.returned]
    return returned[0] if len(returned) == 1 else tuple(returned)
