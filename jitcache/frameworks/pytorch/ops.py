"""The operators that stand for launches in torch's graphs.

A trace records `call`, which takes all the tensors as one list, since Dynamo cannot run the checks that tell which are
written. torch decomposes it before it does anything with the graph. That runs the checks, and records `launch`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.effects import EffectType

from jitcache.frameworks.pytorch import calls, tracing
from jitcache.frameworks.pytorch.lowering import Operands
from jitcache.runtime.interop.views import array_kind

_LAUNCH = "(str call, Tensor[] read, Tensor(a!)[] written, Scalar[] numbers) -> ()"
#: torch cannot save an exported program that has an empty list of numbers.
_NO_NUMBERS = [0]


def is_fake(value: Any) -> bool:
    """Whether this is a tensor that has no data."""
    return isinstance(value, torch.Tensor) and (array_kind(value.__class__) == "traced" or value.is_meta)


def record(text: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
    """Put a launch into the graph that is being traced."""
    torch.ops.jitcache.call.default(text, tensors, numbers or _NO_NUMBERS)


def _launch(text: str, read: Sequence[Any], written: Sequence[Any], numbers: Sequence[Any]) -> None:
    calls.launcher(text)(read, written, numbers)


def _call(text: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
    if not torch._C._len_torch_dispatch_stack() and not any(map(is_fake, tensors)):
        return _launch(text, tensors, (), numbers)
    kernel, pattern = calls.read_call(text)
    effects = tracing.check(kernel, pattern, tensors, numbers, in_graph=True)
    with torch.no_grad():  # As for an eager launch, autograd does not see the write.
        operands, operators = Operands(pattern, tensors, numbers, effects.written), torch.ops.jitcache
        # With no tensor, the launch does not go to torch's stream, and so not into its capture either.
        is_uncaptured = effects.reads_values or operands.reads_values or not tensors
        launch = operators.launch.uncaptured if is_uncaptured else operators.launch.default
        written = operands.written
        is_fenced = effects.is_opaque or not written
        if is_fenced:
            devices = [tensor.device for tensor in tensors if tensor.is_cuda] or [torch.device("cpu")]
            written.append(operators.fence(torch.empty(1, device=devices[0])))
        launch(calls.with_pattern(text, operands.pattern), operands.read, written, operands.numbers or _NO_NUMBERS)
        if is_fenced:
            operators.fence(written[-1])
    return None


def _generate_launch(node: Any, write_line: Callable[[str], None]) -> None:
    """Write Inductor's line for a launch. Going round the dispatcher halves what the launch costs the host."""
    from torch._inductor.virtualized import V

    V.graph.wrapper_code.add_import_once(f"from {calls.__name__} import launcher as jitcache_launcher")
    text, *arguments = node.codegen_args()
    write_line(f"jitcache_launcher({text})({', '.join(arguments)})")


def define() -> object:
    """Define the operators. They last as long as the result does."""
    library = torch.library.Library("jitcache", "DEF")
    library.define("call(str call, Tensor(a!)[] tensors, Scalar[] numbers) -> ()")
    library.impl("call", _call, "CompositeImplicitAutograd")

    for name, tags in (("launch", ()), ("launch.uncaptured", (torch.Tag.cudagraph_unsafe,))):
        library.define(name + _LAUNCH, tags=(torch.Tag.needs_exact_strides, *tags))
        library.impl(name, _launch, "CompositeExplicitAutograd")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"jitcache::{name}", lambda *_: None, lib=library)

    # torch drops or moves a launch whose effect it cannot see. It keeps fences in order, so such a launch is put
    # between two: it is said to write a token that the first one makes and the second one reads.
    library.define("fence(Tensor token) -> Tensor")
    library.impl("fence", torch.empty_like, "CompositeExplicitAutograd")
    torch.library.register_fake("jitcache::fence", lambda token: torch.empty_like(token), lib=library)
    library._register_effectful_op("jitcache::fence", EffectType.ORDERED)

    with contextlib.suppress(ImportError):  # Without this part of Inductor, launches go through the dispatcher.
        from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

        CUSTOM_EXTERN_KERNEL_CODEGEN["torch.ops.jitcache.launch.default"] = CustomCodegen(python=_generate_launch)
    return library
