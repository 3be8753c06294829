"""torch's `load_inline` and `load`, with their signatures and their meaning, built quickly and cached by content."""

from __future__ import annotations

import os as _os
from collections.abc import Mapping, Sequence
from typing import Any

from jitcache.frameworks.extensions import front as _front

__all__ = ["install", "load", "load_inline"]

_Texts = str | Sequence[str]
_Words = Sequence[str | _os.PathLike[str]] | None


def load_inline(
    name: str,
    cpp_sources: _Texts,
    cuda_sources: _Texts | None = None,
    sycl_sources: _Texts | None = None,
    functions: _Texts | Mapping[str, str] | None = None,
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_sycl_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | _os.PathLike[str] | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
) -> Any:
    """Build an extension from text, or fetch it from the cache, and load it.

    The parameters are those of `torch.utils.cpp_extension.load_inline`.
    `keep_intermediates` and `use_pch` change nothing.

    Returns:
        The module, or with `is_python_module=False` the path of the library.

    Raises:
        RuntimeError: The compiler or the linker refuses the code. It is a `CompileError` or a `LinkError` too.
        ImportError: The library uses a symbol that nothing defines.
    """
    return _front.load("load_inline", dict(locals()))


def load(
    name: str,
    sources: str | _os.PathLike[str] | Sequence[str | _os.PathLike[str]],
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_sycl_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | _os.PathLike[str] | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Like `load_inline`, for files. The parameters are those of `torch.utils.cpp_extension.load`."""
    return _front.load("load", dict(locals()))


def __getattr__(name: str) -> Any:
    """Any other public name, such as `CUDA_HOME`, is torch's, so that an import needs no other change."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch.utils import cpp_extension

    return getattr(cpp_extension, name)


def install() -> None:
    """Put `load_inline` and `load` in place of torch's, for the programs that import those afterwards."""
    _front.replace_torchs({"load_inline": load_inline, "load": load})
