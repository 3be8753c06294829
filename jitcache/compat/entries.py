"""The entries of other releases: which must be compiled again, and how they are written back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jitcache.core import log
from jitcache.core.binary import Binary, BuildResult
from jitcache.core.cxx.parameter import Field, Param
from jitcache.core.cxx.type_names import numbers_in
from jitcache.core.kernel import ENTRY_REVISION, Kernels, Variable

#: The `Kernels.revision` of versions 0.2, 0.6, 0.7, 0.10 and 0.13.
_HAS_LAYOUTS, _HAS_FIXES, _HAS_WRITES, _HAS_DEFAULTS, _HAS_ACCESSES = 1, 2, 3, 5, 6
_EARLIER = "an earlier version of jitcache built it"


def may_be_wrong(binary: Binary) -> bool:
    """Whether nvcc may have compiled it, or a part of it, without the macros of its arch, such as `sm_90a`."""
    if binary.kernels.revision >= _HAS_FIXES or not binary.compiler or binary.compiler.startswith("NVRTC"):
        return False
    return any(arch.endswith(("a", "f")) for arch in binary.arch.split(","))


def reason_to_recompile(binary: Binary, require_hit: bool) -> str | None:
    """Why a cached binary is a miss where there is a compiler, or None if it can be used."""
    kernels = binary.kernels
    if may_be_wrong(binary):
        return f"{_EARLIER} without the macros of {binary.arch}"
    if binary.compiler.startswith(("nvcc", "NVRTC")):
        if not _HAS_LAYOUTS <= kernels.revision <= ENTRY_REVISION:
            return "another version of jitcache built it, and its structs and templates cannot be read"
        is_plain = _has_plain_params(binary) and not (kernels.templates or binary.state or binary.target == "fatbin")
        if kernels.revision < _HAS_FIXES and not is_plain:
            return f"{_EARLIER}, and may have misread its structs, enums, variables or templates"
    if (kernels or kernels.templates or binary.state) and kernels.revision < _HAS_DEFAULTS and not require_hit:
        return f"{_EARLIER}, and did not record its default arguments and all that its kernels use"
    if kernels and not kernels.library and kernels.revision < _HAS_ACCESSES and not require_hit:
        return f"{_EARLIER}, and did not record where its kernels load and store"
    return None


def reason_to_distrust_bundle(binary: Binary, texts: Iterable[str]) -> str | None:
    """Like `reason_to_recompile`, for a bundle that the program added, which is used unless it may really be wrong.

    `texts` are the source and the user's headers.
    """
    is_suspect = binary.kernels.revision < _HAS_FIXES and binary.compiler.startswith("nvcc")
    special = r"\b(?:pack|enum|no_unique_address|alignas|__align__|aligned)\b"
    may_be_misread = is_suspect and not _has_plain_params(binary) and any(re.search(special, text) for text in texts)
    return reason_to_recompile(binary, require_hit=True) if may_be_misread or may_be_wrong(binary) else None


def _has_plain_params(binary: Binary) -> bool:
    return all(_is_plain(param) for kernel in binary.kernels.values() for param in kernel.params)


def _is_plain(param: Param) -> bool:
    """Whether a parameter is made of built-in numbers whose sign is the same on all machines."""
    if param.target:
        return param.struct_name is None
    return param.type not in ("char", "wchar_t") and numbers_in(param.type) is not None


def warn_if_wrong(result: BuildResult, name: str) -> None:
    """Warn about a binary that is used although it should be compiled again."""
    if may_be_wrong(result.binary):
        log.warn_about_cache(
            ("outdated", result.key),
            f"{name} was built for {result.binary.arch} by jitcache 0.5 or earlier, which left macros such as "
            "__CUDA_ARCH_SPECIFIC__ undefined. If its code tests them, it is wrong. Rebuild it with this version.",
        )


def variables_of(elements: Mapping[str, str]) -> dict[str, Variable]:
    """The variables of a binary from before version 0.10, which has only the type of their elements."""
    return {symbol: Variable(Field(Param(None, element, 0), 0)) for symbol, element in elements.items()}


def restore_old_header(header: dict[str, Any], kernels: Kernels) -> None:
    """Remove from an entry's header what its release did not write. A link's key covers the headers of its inputs."""
    details = header["details"]
    if not _HAS_LAYOUTS <= details["version"] <= ENTRY_REVISION:
        del header["details"]
    if details["version"] < _HAS_DEFAULTS:
        details["kernels"] = [[*row[:2], row[2] and row[2][:4]] for row in details["kernels"]]
        details["templates"] = [row[:4] for row in details["templates"]]
        if details.pop("declared", None):
            details["variables"] = {symbol: each.element for symbol, each in kernels.variables.items()}
    if details["version"] < _HAS_FIXES:
        details["structs"] = [row[:2] for row in details["structs"]]
    if details["version"] < _HAS_WRITES:
        details["kernels"] = [row[:2] for row in details["kernels"]]
