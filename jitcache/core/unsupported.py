"""The parts of PyCUDA that jitcache leaves to other libraries. Using one raises an error that says what to use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jitcache.core.attributes import as_attribute_error
from jitcache.errors import UnsupportedError

USE_CUPY = "use CuPy: cupy.asarray(a) shares a GPUArray's memory, and kernels take CuPy's arrays as they are."
NO_TEXTURE_REFERENCES = (
    "CUDA 12 removed texture and surface references. Pass a texture object instead, such as "
    "cupy.cuda.texture.TextureObject(...).ptr, or read through a const __restrict__ pointer."
)


def left_out(module: str, advice: Mapping[str, str]) -> Callable[[str], Any]:
    """Make the `__getattr__` of `module`. `advice` maps names, separated by spaces, to what to use in their place.

    Programs import more than they use, so such a name can be imported. It raises when it is called or read from.
    """

    def lookup(name: str) -> Any:
        for names, text in advice.items():
            if name in names.split():
                return _Placeholder(f"{module}.{name} is not provided. {text}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return lookup


class _Placeholder:
    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else as_attribute_error(UnsupportedError(self._message))
