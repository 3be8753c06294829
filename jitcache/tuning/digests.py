"""Computes digests of the user's functions, and wraps `reference=` with one.

A digest changes with anything that its function can reach. It contains no address, so it is the same in every process.
"""

from __future__ import annotations

import array
import collections
import contextlib
import dis
import functools
import importlib.util
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np

from jitcache.cache.storage.format import make_key
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import is_capturing_here
from jitcache.runtime.cuda.stream import Stream
from jitcache.runtime.interop.readers import array_kind
from jitcache.runtime.launch.arrays import read_array
from jitcache.runtime.launch.uses import region_at
from jitcache.runtime.memory.regions import copy_region

_OURS = __name__.partition(".")[0]
_ARRAY_LIBRARIES = (_OURS, "numpy", "torch", "cupy", "jax", "jaxlib")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
#: A device array up to this size counts as a constant, whose values matter. A larger one is data, as an argument is.
_SMALL_ARRAY = 1024
_MAX_DEPTH = 60
_NON_BLOCKING = 1
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, type(...))
_SEQUENCES = (list, tuple, collections.deque, collections.UserList)
_MAPPINGS = (dict, types.MappingProxyType, collections.ChainMap, collections.UserDict)
_FOLLOWED = (*_SEQUENCES, *_MAPPINGS, set, frozenset, classmethod, types.CodeType)
#: The attributes in which the standard library's wrappers and descriptors hold what they call.
_INNER = ("__wrapped__", "__func__", "__self__", "func", "args", "keywords", "fget", "pyfunc")

#: Held during a tuning or a check, since two at once would spoil each other's timings.
tuning_lock = threading.RLock()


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
    kind = array_kind(value.__class__)
    if kind == "numpy" or (kind == "jax" and value.nbytes <= _SMALL_ARRAY):
        return [str((value.dtype, value.shape)), np.asarray(value).tobytes()]
    if kind == "torch" and value.device.type == "cpu":
        is_small = value.numel() * value.element_size() <= _SMALL_ARRAY
        return [str((value.dtype, value.shape, is_small and value.tolist()))]
    if (info := read_array(value)) is None:
        return []
    shape, nbytes, region = tuple(info.shape or ()), info.nbytes or 0, region_at(info.pointer, info)
    data = np.zeros(region.packed_size if 0 < nbytes <= _SMALL_ARRAY else 0, np.uint8)
    if data.size:
        stream = Stream(_NON_BLOCKING)  # This cannot end a capture.
        if info.stream is not None and not is_capturing_here(info.stream_device or 0):
            api.call("cuStreamSynchronize", info.stream)
        copy_region(region.packed_at(data.ctypes.data), region, stream._handle)
        api.call("cuStreamSynchronize", stream._handle)
    return [str((info.element, shape, region.strides)), data.tobytes()]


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

    def _is_passive(self, value: Any) -> bool:
        """Whether a value is a library's plain object, such as a logger. Only the attributes that are used count."""
        cls: type = type(value)
        if callable(value) or isinstance(value, _FOLLOWED) or cls.__name__.endswith(("Namespace", "property")):
            return False
        return self._is_library(cls.__module__) and array_kind(cls) in ("other", "traced")

    def digest(self, value: Any, names: tuple[str, ...] = ()) -> str:
        """Digest a value. Of a module or a library's plain object, only the attributes in `names` count."""
        depth = self._depth
        try:
            return self._digest(value, names)
        except Exception:  # Any object may refuse to be read, as a dead weak proxy or a lazy module's weight does.
            return type(value).__qualname__
        finally:
            self._depth = depth

    def _digest(self, value: Any, names: tuple[str, ...]) -> str:
        if isinstance(value, _PLAIN):
            return hex(value) if type(value) is int else repr(value)
        is_by_name = isinstance(value, types.ModuleType) or self._is_passive(value)
        key = (id(value), names) if is_by_name else id(value)
        if key not in self._seen:
            self._seen[key] = (value, "a cycle")
            self._depth += 1
            fields = self._fields(value, names) if self._depth < _MAX_DEPTH else ()
            self._seen[key] = (value, make_key([type(value).__qualname__, *fields]))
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
        if isinstance(value, (bytearray, array.array)):
            return [bytes(value)]
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return [self.digest(value.tolist())]
        if array_kind(cls) not in ("other", "traced"):
            return _array_fields(value)
        items: list[str] = []
        if isinstance(value, (set, frozenset)):
            items = sorted(map(self.digest, value))
        elif isinstance(value, _SEQUENCES):
            items = [self.digest(each, names) for each in list(value)]
        elif isinstance(value, _MAPPINGS):
            items = [self.digest(each, names) for item in list(value.items()) for each in item]
        return items if cls in (list, tuple, dict) else [*items, *self._of_object(value, names)]

    def _of_function(self, function: types.FunctionType) -> list[str]:
        code, closure = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                closure[name] = cell.cell_contents
            except ValueError:  # It has no value yet.
                continue
        if self._is_library(function.__globals__.get("__name__")):  # It may be a decorator's, around one of the user's.
            inner = [each for each in (*closure.values(), *vars(function).values()) if self._is_wrapped(each)]
            return [str(function.__module__), function.__qualname__, *map(self.digest, inner)]
        names, loaded, _ = _references(code)
        defaults = (function.__defaults__, function.__kwdefaults__, vars(function))
        reached = self._named(closure, closure, names) + self._named(function.__globals__, loaded, names)
        reached += self._of_imports(code, function.__globals__.get("__package__"))
        return [self.digest(code), *(self.digest(each, names) for each in defaults), *reached]

    def _is_wrapped(self, value: Any) -> bool:
        """Whether something that a library's function holds may be the user's code."""
        if isinstance(value, (types.FunctionType, types.MethodType, functools.partial)):
            return True
        return callable(value) and not self._is_library(type(value).__module__)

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

    def _of_object(self, value: Any, names: tuple[str, ...]) -> list[str]:
        cls: type = type(value)
        fields, state = [self.digest(cls)], dict(getattr(value, "__dict__", ()))
        if cls.__module__.partition(".")[0] == _OURS:
            return [*fields, *_jitcache_fields(value)]
        if self._is_passive(value):
            hashed_by = inspect.getattr_static(cls, "__hash__")
            is_value = hashed_by not in (None, object.__hash__) or cls.__name__ == "dtype" or is_dataclass(cls)
            fields += [text] if is_value and " at 0x" not in (text := repr(value)) else []
            return fields + self._named(state, names, names)
        if self._is_library(cls.__module__):
            state |= {name: getattr(value, name) for name in _INNER if hasattr(cls, name)}
            fields.append(str(getattr(value, "__name__", "")))
        else:
            members = [item for base in cls.__mro__ for item in vars(base).items()]
            state |= {name: getattr(value, name, None) for name, each in members if inspect.ismemberdescriptor(each)}
            names += _names_in_methods(cls)
        return fields + self._named(state, sorted(state, key=str), tuple(dict.fromkeys(names)))


@functools.lru_cache(maxsize=1024)
def _names_in_methods(cls: Any) -> tuple[str, ...]:
    """The names in the code of a class's methods, apart from those that it inherits from a library."""
    own = [base for base in cls.__mro__ if base is cls or not _is_library(base.__module__)]
    methods = (each for base in own for each in vars(base).values() if inspect.isfunction(each))
    return tuple(name for each in methods for name in _references(each.__code__)[0])


def _jitcache_fields(value: Any) -> list[str]:
    """The fields that identify one of jitcache's kernels or modules."""
    state = getattr(value, "__dict__", {})
    if problem := state.get("_problem"):
        return [problem.builder.source_text, problem.builder.name, str(problem.options.defines)]
    if artifact := getattr(state.get("module", value), "artifact", None):
        return [artifact.key, *map(str, state["_identity"][1:] if "module" in state else ())]
    return [f"{name}={each}" for name, each in state.items() if isinstance(each, str)]


def code_digest(function: Any) -> str:
    """A digest of a function's own code."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return _Walk("").digest(getattr(inner, "__code__", type(inner)))


def digest(function: Any) -> str:
    """A digest of a function's code, defaults, closure and globals, and of the user's functions that it calls."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    home = (getattr(inner, "__module__", None) or "").partition(".")[0]
    return _Walk("" if home in _ARRAY_LIBRARIES or home in sys.stdlib_module_names else home).digest(function)


class Reference:
    """The user's `reference=`, with a digest that ignores state which its own calls change."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        #: The digest that is reported, and the real one after the latest calls. They differ if those changed its state.
        self._digest = self._latest = ""
        self._has_run = False

    def digest(self) -> str:
        """A digest of all that the function depends on. A counter of its own calls keeps its first value."""
        if (now := digest(self._function)) != self._latest:
            self._digest = self._latest = now
        return self._digest

    def ignore_own_changes(self) -> None:
        """Keep what the latest calls have changed out of the digest. Call this before the program goes on."""
        if self._has_run:
            self._latest, self._has_run = digest(self._function), False

    def __call__(self, *args: Any) -> None:
        """Call the function. Other tunings may run meanwhile, since it may wait for a thread that needs one."""
        self._has_run = True
        tuning_lock.release()
        try:
            self._function(*args)
        finally:
            tuning_lock.acquire()
