"""Reading which kernels and variables a source has, from the stubs that nvcc's front end writes to register them."""

from __future__ import annotations

import re

from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.brackets import closing

_ENTRY = re.compile(r"__cudaRegisterEntry\(\w+, \((\(.*?)\), ([\w$]+), \([^()]*\)\);")
_INSTANCE_OF_VARIABLE = re.compile(r"__shadow_var\((_Z\w+)")


def registered_kernels(stubs: str) -> dict[str, str]:
    """The C++ expression that names each kernel, by its symbol. It is empty if the stubs are not understood."""
    found = {}
    for cast, symbol in _ENTRY.findall(stubs):
        found[symbol] = " ".join(cast[closing(cast, 0) + 1 :].replace("_NV_ANON_NAMESPACE::", "").split())
    return found if len(found) == stubs.count("__cudaRegisterEntry(") else {}


def instantiated_templates(stubs: str) -> set[str]:
    """The words in the names of the templates whose instances are among the kernels and the variables."""
    symbols = {*re.findall(r"__device_stub_(_Z\w+)", stubs), *_INSTANCE_OF_VARIABLE.findall(stubs)}
    names = {text.partition("<")[0] for text in map(demangle, symbols) if "<" in text.partition("(")[0]}
    return {lexer.words(name)[-1] for name in names}
