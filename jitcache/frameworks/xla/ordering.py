"""Keeping launches in order when they share memory that XLA does not see, such as a `__device__` variable.

JAX has no public way to declare an ordered effect, so only such a launch imports this module. The launch takes the
ticket that one fence gives, and passes it to a second fence. JAX keeps all fences in the program's order.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax._src import core, effects
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jitcache.frameworks.xla import handler


class _HiddenState(effects.Effect):  # type: ignore[misc]
    def __str__(self) -> str:
        return "a kernel's use of device variables or raw addresses"


_HIDDEN_STATE = _HiddenState()
_fence = Primitive("jitcache_fence")


def _lower(context: Any, ticket: Any) -> list[Any]:
    """Lower a fence to a launch of nothing that takes and gives both the ticket and JAX's token."""
    with_token = context.replace(
        avals_in=[*context.avals_in, core.abstract_token], avals_out=[*context.avals_out, core.abstract_token]
    )
    lower = jax.ffi.ffi_lowering(handler.target(), has_side_effect=True)
    ticket, token = lower(with_token, ticket, context.tokens_in.get(_HIDDEN_STATE), kernel="a fence", launch=b"")
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_HIDDEN_STATE: token})))
    return [ticket]


for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
):
    _allowed.add_type(_HiddenState)
_fence.def_impl(lambda ticket: ticket)  # Eager calls are in order as they are.
_fence.def_effectful_abstract_eval(lambda ticket: (ticket, {_HIDDEN_STATE}))
batching.defvectorized(_fence)
mlir.register_lowering(_fence, _lower)


def fence(ticket: Any = None) -> Any:
    """A ticket that is ready only after all earlier fences, and after `ticket` if that is given."""
    return _fence.bind(jax.numpy.zeros((), np.uint8) if ticket is None else ticket)
