"""Digests of the user's functions. One changes with anything that its function can reach, and holds no address."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np

from jitcache.cache.storage.format import make_key
from jitcache.errors import Error
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import is_capturing_here
from jitcache.runtime.cuda.stream import Stream
from jitcache.runtime.interop.errors import ArgumentMismatch
from jitcache.runtime.interop.views import array_kind
from jitcache.runtime.launch.arrays import read_array

_OURS = __name__.partition(".")[0]
_ARRAY_LIBRARIES = (_OURS, "numpy", "torch", "cupy", "jax", "jaxlib")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
#: A device array up to this size counts as a constant, whose values matter. A larger one is data, as an argument is.
_SMALL_ARRAY = 1024
_MAX_DEPTH = 60
_NON_BLOCKING = 1
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, type(...))
#: The attributes in which the standard library's wrappers and descriptors hold what they call.
_INNER = ("__wrapped__", "__func__", "__self__", "func", "args", "keywords", "fget", "pyfunc")


def _is_installed(path: str) -> bool:
    return (
        path.startswith((_STANDARD_LIBRARY, "frozen", "built-in")) or "site-packages" in path or "dist-packages" in path
    )


@functools.lru_cache(maxsize=1024)
def _is_library(module: str | None) -> bool:
    """Whether a module is part of Python, of jitcache or of an installed package, and so is not followed."""
    package = (module or "").partition(".")[0]
    if package == _OURS or package in sys.builtin_module_names:
        return True
    return package != "__main__" and _is_installed(getattr(sys.modules.get(package), "__file__", None) or "")


@functools.lru_cache(maxsize=1024)
def _references(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """All the names in some code, the globals that it reads, and the modules that it imports."""
    names: dict[str, None] = {}
    loaded, imported = [], []
    for each in _codes_in(code):
        names |= dict.fromkeys(each.co_names)
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        loaded += [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        # An import's level is the last operand but one.
        imported += ["." * steps[at - 2].argval + s.argval for at, s in enumerate(steps) if s.opname == "IMPORT_NAME"]
    return tuple(names), tuple(dict.fromkeys(loaded)), tuple(imported)


def _module_code(name: str, package: str | None) -> tuple[types.CodeType, ModuleSpec] | None:
    """The code of a module of the user's, whether or not it has been imported yet."""
    with contextlib.suppress(ImportError, ValueError, SyntaxError, AttributeError):
        name = importlib.util.resolve_name(name, package)
        top = importlib.util.find_spec(name.partition(".")[0])
        if (
            top
            and top.name != _OURS
            and not _is_installed(top.origin or "")
            and (spec := importlib.util.find_spec(name))
        ):
            code = spec.loader.get_code(name)  # type: ignore[union-attr]
            return code and (code, spec)
    return None


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _array_fields(value: Any) -> list[str | bytes]:
    if isinstance(value, np.ndarray):
        return [str((value.dtype, value.shape)), b"" if value.dtype.hasobject else value.tobytes()]
    try:
        view = read_array(value)
        if view is None:
            return []
        nbytes = view.nbytes or 0
        data = np.zeros(nbytes if nbytes <= _SMALL_ARRAY and view.strides is None else 0, np.uint8)
        if data.size:
            stream = Stream(_NON_BLOCKING)  # This cannot end a capture.
            if view.stream is not None and not is_capturing_here(view.stream_device or 0):
                api.call("cuStreamSynchronize", view.stream)
            api.call("cuMemcpyAsync", data.ctypes.data, view.pointer, data.nbytes, stream.handle)
            api.call("cuStreamSynchronize", stream.handle)
    except (ArgumentMismatch, Error):
        return []
    return [str((view.element, tuple(view.shape or ()))), data.tobytes()]


class _Walk:
    """One walk over the objects that a function can reach. The package `home` is followed even if it is installed."""

    def __init__(self, home: str) -> None:
        self._home = home
        # The objects are kept, so that no id is reused.
        self._seen: dict[object, tuple[Any, str]] = {}
        self._modules: set[str] = set()
        self._depth = 0

    def _is_library(self, module: str | None) -> bool:
        return _is_library(module) and (module or "").partition(".")[0] != self._home

    def digest(self, value: Any, names: tuple[str, ...] = ()) -> str:
        """`names` are those in the code that reached the value. Of a module, only these attributes count."""
        if isinstance(value, _PLAIN):
            return hex(value) if type(value) is int else repr(value)
        key = (id(value), names) if isinstance(value, types.ModuleType) else id(value)
        if key not in self._seen:
            self._seen[key] = (value, "a cycle")
            self._depth += 1
            fields = self._fields(value, names) if self._depth < _MAX_DEPTH else ()
            self._seen[key] = (value, make_key([type(value).__qualname__, *fields]))
            self._depth -= 1
        return self._seen[key][1]

    def _named(self, values: Mapping[str, Any], names: Iterable[str], used: tuple[str, ...] = ()) -> list[str]:
        return [f"{name}={self.digest(values[name], used)}" for name in names if name in values]

    def _fields(self, value: Any, names: tuple[str, ...]) -> Iterable[str | bytes]:
        cls: type = type(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, *value.co_names, *map(self.digest, value.co_consts)]
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, types.ModuleType):
            return [value.__name__] if self._is_library(value.__name__) else self._named(vars(value), names, names)
        if isinstance(value, type):
            if self._is_library(value.__module__):
                return [value.__module__, value.__qualname__]
            own = [name for name, each in vars(value).items() if not name.startswith("__") or callable(each)]
            return [*self._named(vars(value), own), *map(self.digest, value.__bases__)]
        if isinstance(value, (set, frozenset)):
            return sorted(map(self.digest, value))
        if isinstance(value, (list, tuple, collections.deque)):
            return map(self.digest, list(value))
        if isinstance(value, dict):
            return [self.digest(each) for item in list(value.items()) for each in item]
        if array_kind(cls) not in ("other", "traced"):
            return _array_fields(value)
        return self._of_object(value)

    def _of_function(self, function: types.FunctionType) -> list[str]:
        code, closure = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                closure[name] = cell.cell_contents
            except ValueError:  # It has no value yet.
                continue
        if self._is_library(function.__globals__.get("__name__")):  # It may be a decorator's, around one of the user's.
            inner = [each for each in (*closure.values(), *vars(function).values()) if inspect.isfunction(each)]
            return [str(function.__module__), function.__qualname__, *map(self.digest, inner)]
        names, loaded, _ = _references(code)
        defaults = (function.__defaults__, function.__kwdefaults__, vars(function))
        reached = self._named(closure, closure, names) + self._named(function.__globals__, loaded, names)
        reached += self._of_imports(code, function.__globals__.get("__package__"))
        return [self.digest(code), *map(self.digest, defaults), *reached]

    def _of_imports(self, code: types.CodeType, package: str | None) -> list[str]:
        """The digests of the user's modules that some code imports when it runs, and of those that they import."""
        names, _, imported = _references(code)
        found, left = [], list(imported)
        for name in left:
            if (module := _module_code(name, package)) and module[1].name not in self._modules:
                self._modules.add(module[1].name)
                found += [self.digest(module[0]), *self._of_imports(module[0], module[1].parent)]
                if module[1].submodule_search_locations and name in imported:  # As in `from package import module`.
                    left += [f"{module[1].name}.{each}" for each in names if each.isidentifier()]
        return found

    def _of_object(self, value: Any) -> list[str]:
        cls: type = type(value)
        fields, state = [self.digest(cls)], dict(getattr(value, "__dict__", ()))
        if cls.__module__.partition(".")[0] == _OURS:
            return [*fields, *_ours(value)]
        if self._is_library(cls.__module__):
            # A library's object is followed if it computes. A logger or a lock has only state that does not matter.
            if not (
                callable(value) or isinstance(value, (property, classmethod)) or cls.__name__.endswith("Namespace")
            ):
                is_value = (
                    inspect.getattr_static(cls, "__hash__") not in (None, object.__hash__) or cls.__name__ == "dtype"
                )
                return [*fields, text] if is_value and " at 0x" not in (text := repr(value)) else fields
            state |= {name: getattr(value, name) for name in _INNER if hasattr(cls, name)}
            fields.append(str(getattr(value, "__name__", "")))
        slots = (name for base in cls.__mro__ for name, each in vars(base).items() if inspect.ismemberdescriptor(each))
        if not self._is_library(cls.__module__):
            state |= {name: getattr(value, name, None) for name in slots}
        return fields + self._named(state, sorted(state, key=str))


def _ours(value: Any) -> list[str]:
    """What tells one of jitcache's kernels or modules from another."""
    state = getattr(value, "__dict__", {})
    if problem := state.get("_problem"):
        return [problem.recipe.source_text, problem.recipe.name]
    if artifact := getattr(state.get("module", value), "artifact", None):
        return [artifact.key, *map(str, state["_identity"][1:] if "module" in state else ())]
    return [f"{name}={each}" for name, each in state.items() if isinstance(each, str)]


def digest(function: Any) -> str:
    """A digest of a function's code, defaults, closure and globals, and of the user's functions that it calls."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    home = (getattr(inner, "__module__", None) or "").partition(".")[0]
    return _Walk("" if home in _ARRAY_LIBRARIES or home in sys.stdlib_module_names else home).digest(function)
