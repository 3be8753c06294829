"""The operators that extensions register with TORCH_LIBRARY. Those of an edited extension replace its earlier ones."""

from __future__ import annotations

import ctypes
import operator
import re
from typing import Any, NamedTuple

import torch

from jitcache.core import scratch
from jitcache.errors import RuntimeError
from jitcache.frameworks.extensions.extension import Extension, NeedsRealHeaders


class _Owner(NamedTuple):
    """A library whose operators are registered. Only one that took the quick path can give them up."""

    name: str
    opened: ctypes.PyDLL
    scopes: frozenset[str]
    is_quick: bool


_owners: list[_Owner] = []


def _code(extension: Extension) -> str:
    """The masked text of those sources that register operators."""
    texts = (extension.cpp, extension.cuda, *(scratch.read(path).decode("latin-1") for path in extension.paths))
    found = [text for text in texts if text and "TORCH_LIBRARY" in text]
    if not found:
        return ""
    from jitcache.toolchain.cxx.lexer import Source

    return "\n".join(Source(text).masked for text in found).replace("TORCH_EXTENSION_NAME", extension.name)


def _defined_in(code: str) -> frozenset[str]:
    """The namespaces of TORCH_LIBRARY. Each counts with the value of the macro of its name, if there is one."""
    names = re.findall(r"\bTORCH_LIBRARY\s*\(\s*(\w+)", code)
    return frozenset(names).union(*(re.findall(rf"#\s*define\s+{name}\s+(\w+)", code) for name in names))


def _lines(opened: ctypes.PyDLL) -> list[list[str]]:
    """The namespace, the operator and the C++ function's schema of each registration. The last two may be empty."""
    if not hasattr(opened, "jitcache_registrations"):
        return []
    opened.jitcache_registrations.restype = ctypes.c_char_p
    return [line.split("\t") for line in opened.jitcache_registrations().decode().splitlines()]


def _unregister(opened: ctypes.PyDLL) -> None:
    lines = _lines(opened)
    for scope, name, _ in lines:
        namespace, name = getattr(torch.ops, scope), name.rpartition("::")[2].partition(".")[0]
        if packet := vars(namespace).pop(name, None):  # torch remembers each operator that has been looked up.
            namespace._dir.remove(name)
            for each in (packet, *(getattr(packet, overload) for overload in packet._dir)):
                _forward(each, f"{scope}.{name}" if each is packet else f"{scope}.{name}.{each._overloadname}")
    if lines:
        opened.jitcache_register(False)


def _forward(held: Any, path: str) -> None:
    """Make an operator that the program may still hold call the current one, since torch is about to free its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return operator.attrgetter(path)(torch.ops)(*args, **kwargs)

    held._op = call
    vars(held).pop("_handle", None)


def make_room(extension: Extension) -> None:
    """Remove the operators of an earlier build of the extension, before the new one is loaded."""
    code = _code(extension) if any(owner.scopes for owner in _owners) else ""
    words, defined = set(re.findall(r"\w+", " ".join([code, *extension.cflags]) if code else "")), _defined_in(code)
    for owner in list(_owners):
        if owner.name == extension.name and owner.scopes & words and owner.is_quick:
            _unregister(owner.opened)
            _owners.remove(owner)
        elif owner.scopes & defined:  # torch would end the process.
            raise RuntimeError(
                f"this process has loaded the operators of {min(owner.scopes & defined)} from {owner.name} already, "
                "and cannot replace them. Restart it, or give TORCH_LIBRARY another namespace."
            )


def register(extension: Extension, opened: ctypes.PyDLL, is_quick: bool) -> None:
    """Check the operators that a library registered as it was loaded, or register them again if it gave them up."""
    if any(owner.opened is opened for owner in _owners):
        return
    if not is_quick:
        _owners.append(_Owner(extension.name, opened, _defined_in(_code(extension)), False))
        return
    if not hasattr(opened, "jitcache_register"):
        return
    if not _lines(opened):
        make_room(extension)
        opened.jitcache_register(True)
    try:
        if ctypes.c_bool.in_dll(opened, "jitcache_registration_failed").value:
            raise RuntimeError(f"torch refused an operator of {extension.name}, and has printed why")
        check_support(opened)
        for scope, name, schema in _lines(opened):
            if schema:
                _check_kernel(name if "::" in name else f"{scope}::{name}", schema)
    except BaseException:
        _unregister(opened)
        raise
    if defined := frozenset(scope for scope, *_ in _lines(opened)):
        _owners.append(_Owner(extension.name, opened, defined, True))


def check_support(opened: ctypes.PyDLL) -> None:
    """Raise `NeedsRealHeaders` if the library has met, as it ran, what the stand-ins lack."""
    if reason := ctypes.c_char_p.in_dll(opened, "jitcache_unsupported").value:
        _owners[:] = [owner for owner in _owners if owner.opened is not opened]
        _unregister(opened)
        raise NeedsRealHeaders(f"what the stand-ins lack: {reason.decode()}")


def _check_kernel(name: str, of_function: str) -> None:
    """A kernel reads torch's stack by its C++ types, so they must be those of the operator's schema."""

    def types(schema: Any, kind: str) -> list[list[str]]:
        parts = (schema.arguments, schema.returns)
        return [[str(getattr(each, kind)).replace("SymInt", "int") for each in part] for part in parts]

    base, _, overload = name.partition(".")
    found = [each for each in torch._C._jit_get_schemas_for_operator(base) if each.overload_name == overload]
    ours = torch._C.parse_schema(base + of_function)
    if found and types(found[0], "type") != types(ours, "type"):
        raise RuntimeError(f"the C++ function of {name} has the types {of_function}, and its schema is {found[0]}")
    if not found or types(found[0], "real_type") != types(ours, "real_type"):
        raise NeedsRealHeaders(f"a kernel for {name}, whose schema the stand-ins cannot check")
