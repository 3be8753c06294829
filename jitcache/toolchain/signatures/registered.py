"""Reading which kernels and variables a source has, from the stubs that nvcc's front end writes to register them."""

from __future__ import annotations

import re

from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.brackets import closing

_ENTRY = re.compile(r"__cudaRegisterEntry\(\w+, (?=\(\()")
_SYMBOL = re.compile(r"\), ([\w$]+), ")
_TYPEDEF = re.compile(r"(?m)^typedef (.*) (_Z\w+|__T\d+);$")
_INSTANCE_OF_VARIABLE = re.compile(r"__shadow_var\((_Z\w+)")


def registered_kernels(stubs: str) -> dict[str, str]:
    """A C++ expression for each kernel, by its symbol. It is empty if the stubs are not understood.

    The expression casts the kernel's name to its type, which chooses among overloads.
    """
    types: dict[str, str] = {}

    def spelled(text: str) -> str:
        whole = re.sub(r"\b_(?:Z|_T)\w+", lambda word: types.get(word[0], word[0]), text)
        return " ".join(whole.replace("_NV_ANON_NAMESPACE::", "").split())

    for text, name in _TYPEDEF.findall(stubs):
        types[name] = spelled(text)
    found = {}
    for entry in _ENTRY.finditer(stubs):
        if symbol := _SYMBOL.match(stubs, closing(stubs, entry.end())):
            found[symbol[1]] = "*" + spelled(stubs[entry.end() + 1 : symbol.start()])
    return found if len(found) == stubs.count("__cudaRegisterEntry(") else {}


def name_in(expression: str) -> str:
    """The kernel's name in one of those expressions. A name expression is returned as it is."""
    return expression[closing(expression, 1) + 1 :].strip() if expression.startswith("*(") else expression


def instantiated_templates(stubs: str) -> set[str]:
    """The words in the names of the templates whose instances are among the kernels and the variables."""
    symbols = {*re.findall(r"__device_stub_(_Z\w+)", stubs), *_INSTANCE_OF_VARIABLE.findall(stubs)}
    names = {text.partition("<")[0] for text in map(demangle, symbols) if "<" in text.partition("(")[0]}
    return {lexer.words(name)[-1] for name in names}
