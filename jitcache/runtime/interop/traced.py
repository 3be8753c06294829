"""The placeholders that torch and JAX put in the place of arrays while they trace a program."""

from __future__ import annotations

from typing import Any, NoReturn

from jitcache.runtime.interop.classes import find_by_class
from jitcache.runtime.interop.errors import ArgumentMismatch

_USE_JAX_CALL = "Under jax.jit, and for a new output, launch with jitcache.jax.call(kernel, *args, **launch)"
_IMPORT_TORCH = "To launch kernels under torch.compile or on fake tensors, import jitcache.torch first"

#: The placeholders' classes, each with advice for one that reaches a plain launch.
TRACED_CLASSES = {
    ("jax", "Tracer"): _USE_JAX_CALL,
    ("jax", "ShapeDtypeStruct"): _USE_JAX_CALL,
    ("torch", "FakeTensor"): _IMPORT_TORCH,
    ("torch", "FunctionalTensor"): _IMPORT_TORCH,
}


def refuse_traced(value: Any) -> NoReturn:
    """Raise the `ArgumentMismatch` for an instance of one of `TRACED_CLASSES`."""
    raise ArgumentMismatch("a value that has data", find_by_class(TRACED_CLASSES, type(value)) or "")
