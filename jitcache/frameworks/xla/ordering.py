"""Keeps launches in order when they share memory that XLA does not see, such as a `__device__` variable.

JAX has no public way to declare an ordered effect, so only such a launch imports this module. The launch takes a
dummy array, the ticket, from one fence, and passes it to a second fence. JAX keeps all fences in the program's order.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax._src import core, effects
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jitcache.frameworks.xla import handler


class _Order(effects.Effect):  # type: ignore[misc]
    """Keeps a launch in its place among the others."""

    def __repr__(self) -> str:
        return "the order of kernels that share device variables"


class _Write(effects.Effect):  # type: ignore[misc]
    """Keeps `jax.checkpoint` from running a launch twice."""

    def __repr__(self) -> str:
        return "a kernel's write to a device variable. Keep that state in an array, or launch the kernel outside"


_ORDER, _WRITE = _Order(), _Write()
_fence = Primitive("jitcache_fence")


def _lower(context: Any, ticket: Any, writes: bool) -> list[Any]:
    """Lower a fence to a launch of nothing that takes and gives both the ticket and JAX's token."""
    with_token = context.replace(
        avals_in=[*context.avals_in, core.abstract_token], avals_out=[*context.avals_out, core.abstract_token]
    )
    lower = jax.ffi.ffi_lowering(handler.target(True), has_side_effect=True)
    ticket, token = lower(with_token, ticket, context.tokens_in.get(_ORDER), kernel="a fence", launch=b"")
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_ORDER: token})))
    return [ticket]


for _kind in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
):
    _kind.add_type(_Order)
    _kind.add_type(_Write)
for _kind in (effects.ordered_effects, effects.shardable_ordered_effects, effects.remat_allowed_effects):
    _kind.add_type(_Order)
_fence.def_impl(lambda ticket, writes: ticket)  # Eager calls are in order as they are.
_fence.def_effectful_abstract_eval(lambda ticket, writes: (ticket, {_ORDER, _WRITE} if writes else {_ORDER}))
batching.defvectorized(_fence)
mlir.register_lowering(_fence, _lower)


def fence(ticket: Any = None, writes: bool = False) -> Any:
    """A ticket that is ready after all earlier fences and `ticket`. `writes` is for a launch that changes state."""
    return _fence.bind(jax.numpy.zeros((), np.uint8) if ticket is None else ticket, writes=writes)
