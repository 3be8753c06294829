"""A binary, loaded into each context that uses it."""

from __future__ import annotations

import re
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from ..artifact import Artifact
from ..errors import ArgumentError, Error, UnsupportedError, UsageError
from ..signature import Kernel, Param, squeeze
from . import api
from .context import Context, current, driver_version, is_alive
from .entry import Entry
from .unsupported import NO_TEXTURE_REFERENCES

if TYPE_CHECKING:
    from ..listings import Listing
    from .function import Function

__all__ = ["Module"]

_LOG_BYTES = 16384
# Two threads must not load one module twice: each copy would have its own device variables.
_loading = threading.RLock()


class _Loaded:
    """A `CUmodule`. It does not keep its context alive: a module that visits many would hold them all."""

    def __init__(self, artifact: Artifact, context: Context) -> None:
        if artifact.target in ("ltoir", "optixir"):
            fix = "Pass it to link(..., lto=True) first" if artifact.target == "ltoir" else "Only OptiX can load it"
            raise UsageError(f"{artifact.target} is not code that the driver can run. {fix}.")
        option = api.bindings().CUjit_option
        log = bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        status, handle = api.attempt("cuModuleLoadDataEx", artifact.image + b"\0", 2, options, [log, len(log)])
        if status:
            raise _refusal(status, artifact, log.partition(b"\0")[0].decode(errors="replace").strip())
        self.handle = int(handle)
        self.entries: dict[str, Entry] = {}
        context.release_with(self, "cuModuleUnload", self.handle)
        context.has_modules = True


def _refusal(status: int, artifact: Artifact, log: str) -> Error:
    device = current().device
    arch = "sm_{}{}".format(*device.compute_capability())
    cuda = api.version_text(driver_version())
    maker = f" from {artifact.compiler}" if artifact.compiler else ""
    advice = ""
    if status == 222:
        version = re.search(rb"^\s*\.version\s+([\d.]+)", artifact.image, re.MULTILINE)
        advice = (
            f"The PTX{f' (version {version[1].decode()})' if version else ''}{maker} is newer than the driver, which "
            f"supports CUDA {cuda}. Update the driver, use a toolkit no newer than {cuda}, or build a cubin for {arch}."
        )
    elif status == 209:
        advice = (
            f"It was built for {artifact.arch or 'another GPU'}, and this {device.name()} is {arch}. "
            f"Build it with arch={arch!r}, or leave arch out to build for the current device."
        )
    elif status in (200, 300):
        advice = (
            f"Either the binary{maker} is damaged, or it is not for this {arch} device and its driver, which supports "
            f"CUDA {cuda}. Build it again with a toolkit no newer than that, or update the driver."
        )
    if status in (200, 222, 300):
        advice = f"{advice} {api.bindings_advice()}".strip()
    return api.error(status, f"loading the {artifact.target}", f"{advice}\n{log}".strip())


class Module:
    """The kernels and device variables of an `Artifact`.

    It is loaded into a context on first use there, and unloaded when it and its functions are gone.
    """

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._loaded: dict[int, _Loaded] = {}

    def load(self) -> None:
        """Load into the current context now."""
        self._in(current())

    def _in(self, context: Context) -> _Loaded:
        loaded = self._loaded.get(context.id)
        if loaded is None:
            with _loading:
                loaded = self._loaded.get(context.id) or _Loaded(self.artifact, context)
                living = {key: other for key, other in self._loaded.items() if is_alive(key)}
                self._loaded = {**living, context.id: loaded}
        return loaded

    def _entry(self, context: Context, name: str, symbol: str) -> Entry:
        loaded = self._in(context)
        entry = loaded.entries.get(symbol)
        if entry is None:
            status, handle = api.attempt("cuModuleGetFunction", loaded.handle, symbol.encode())
            if status:
                advice = self._listing(loaded) if status == api.NOT_FOUND else ""
                raise api.error(status, f"finding the kernel {name!r}", advice)
            entry = loaded.entries[symbol] = Entry(name, int(handle), context.device.ordinal)
        return entry

    @staticmethod
    def _listing(loaded: _Loaded) -> str:
        try:
            count = api.call("cuModuleGetFunctionCount", loaded.handle)
            handles = api.call("cuModuleEnumerateFunctions", count, loaded.handle) if count else []
            symbols = sorted(api.call("cuFuncGetName", handle).decode() for handle in handles)
        except Error:  # Drivers before CUDA 12.4 cannot list them.
            return ""
        return "This module has:" + ("".join(f"\n  {symbol}" for symbol in symbols) or " no kernels.")

    def get_function(self, name: str, check: bool = True) -> Function:
        """The kernel with this C++ name. `check=False` skips the checks on its array arguments."""
        from .function import Function

        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name must be a str, but it is {name!r}")
        if not self.artifact.kernels and self.artifact.target == "fatbin":
            return Function(self, self._ask_driver(name), check)
        return Function(self, self.artifact.kernels.find(name), check)

    def _ask_driver(self, name: str) -> Kernel:
        """Describe a kernel of an image that only the driver can read."""
        symbol = self.artifact.names.get(name, name)
        entry = self._entry(current(), name, symbol)
        params: list[Param] = []
        while True:
            status, layout = api.attempt("cuFuncGetParamInfo", entry.handle, len(params))
            if status == api.INVALID_VALUE:
                break
            if status:
                raise api.error(status, "cuFuncGetParamInfo")
            params.append(Param(None, "?", layout[1]))
        return Kernel(name, symbol, tuple(params), entry.attribute("NUM_REGS"), entry.attribute("SHARED_SIZE_BYTES"))

    def get_global(self, name: str) -> tuple[int, int]:
        """The address and the size of a `__device__` or `__constant__` variable, in the current context.

        `name` is its C++ name or its symbol. Its namespaces may be left out where no other variable has that name.
        """
        names, handle = self.artifact.names, self._in(current()).handle
        status, found = api.attempt("cuModuleGetGlobal", handle, names.get(name, name).encode())
        if status:
            kernels = {kernel.symbol for kernel in self.artifact.kernels.values()}
            variables = {squeeze(key): symbol for key, symbol in names.items() if symbol not in kernels}
            wanted = squeeze(name)
            symbols = {symbol for key, symbol in variables.items() if f"::{key}".endswith(f"::{wanted}")}
            if status == api.NOT_FOUND and len(symbols) < 2 and (symbol := min(symbols, default=wanted)) != name:
                status, found = api.attempt("cuModuleGetGlobal", handle, symbol.encode())
        if status:
            known = ", ".join(key for key, value in names.items() if value not in kernels)
            advice = f"This module has: {known}." if known else "It must be a __device__ or __constant__ variable."
            raise api.error(status, f"finding the variable {name!r}", advice if status == api.NOT_FOUND else "")
        return int(found[0]), found[1]

    def get_texref(self, name: str) -> NoReturn:
        raise UnsupportedError(NO_TEXTURE_REFERENCES)

    get_surfref = get_texref

    @property
    def ptx(self) -> Listing:
        """The PTX listing."""
        return self.artifact.ptx

    @property
    def sass(self) -> Listing:
        """The machine code listing."""
        return self.artifact.sass

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self.artifact,)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.artifact.arch}: {', '.join(self.artifact.kernels)}>"

    def _repr_html_(self) -> Any:
        return import_module("jitcache.display").html(self)

    def _repr_pretty_(self, p: Any, cycle: bool) -> None:
        p.text(import_module("jitcache.display").text(self))
