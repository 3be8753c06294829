"""PyCUDA's descriptions of a generated kernel's parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitcache.arrays.dtypes import dtype_to_ctype, get_or_register_dtype
from jitcache.errors import UsageError
from jitcache.toolchain.cxx import lexer

_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__"}


class Argument:
    """A parameter that is called `name`, and whose values or elements have the NumPy `dtype`."""

    def __init__(self, dtype: Any, name: str) -> None:
        self.dtype, self.name = np.dtype(dtype), name

    def declarator(self) -> str:
        """Return the parameter as C++ text."""
        return f"{dtype_to_ctype(self.dtype)} {self.name}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {self.dtype})"


class ScalarArg(Argument):
    """A parameter that is called `name`, and takes one value of the NumPy `dtype`."""

    @property
    def struct_char(self) -> str:
        """Its item in the format of `Function.prepare`."""
        return f"{self.dtype.itemsize}s" if self.dtype.kind == "V" else self.dtype.char


class VectorArg(Argument):
    """A parameter that is called `name`, and points to elements of the NumPy `dtype`."""

    struct_char = "P"

    def declarator(self) -> str:
        """Return the parameter as C++ text."""
        return f"{dtype_to_ctype(self.dtype)} *{self.name}"


def parse_c_arg(c_arg: str) -> ScalarArg | VectorArg:
    """Describe `c_arg`, one parameter such as `const float *x`. Raises `UsageError` if its type is not registered."""
    declaration, bracket, _ = lexer.Source(c_arg).masked.partition("[")
    *tokens, name = [token for token in lexer.tokens(declaration) if token not in _QUALIFIERS] or [""]
    if not (tokens and name.isidentifier()) or name in lexer.KEYWORDS or tokens.count("*") + bool(bracket) > 1:
        raise UsageError(f"{c_arg!r} is not a type and a name, such as 'float a' or 'const float *x'")
    words = [token for token in tokens if token != "*"]
    dtype = get_or_register_dtype((" " if all(map(lexer.is_word, words)) else "").join(words))
    return VectorArg(dtype, name) if bracket or "*" in tokens else ScalarArg(dtype, name)


def get_arg_type(c_arg: str) -> str:
    """Return the item in the format of `Function.prepare` for the parameter `c_arg`."""
    return parse_c_arg(c_arg).struct_char
