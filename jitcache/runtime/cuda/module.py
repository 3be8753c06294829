"""A binary, loaded into each context that uses it."""

from __future__ import annotations

import re
import threading

from jitcache.core.binary import Binary
from jitcache.core.signature import Kernel, Param, normalise_name
from jitcache.errors import Error, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import Context, current, driver_version, is_alive
from jitcache.runtime.cuda.kernel import Entry

_LOG_BYTES = 16384
# Two threads must not load one module twice: each copy would have its own device variables.
_loading = threading.RLock()


class _Loaded:
    """A `CUmodule`. It does not keep its context alive: a module that visits many would hold them all."""

    def __init__(self, binary: Binary, context: Context) -> None:
        if binary.target in ("ltoir", "optixir"):
            fix = "Pass it to link(..., lto=True) first" if binary.target == "ltoir" else "Only OptiX can load it"
            raise UsageError(f"{binary.target} is not code that the driver can run. {fix}.")
        option = api.bindings().CUjit_option
        log = bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        status, handle = api.attempt("cuModuleLoadDataEx", binary.image + b"\0", 2, options, [log, len(log)])
        if status:
            raise _refusal(status, binary, log.partition(b"\0")[0].decode(errors="replace").strip())
        self.handle = int(handle)
        self.entries: dict[str, Entry] = {}
        context.release_with(self, "cuModuleUnload", self.handle)
        context.has_modules = True


def _refusal(status: int, binary: Binary, log: str) -> Error:
    device = current().device
    arch = "sm_{}{}".format(*device.compute_capability())
    cuda = api.version_text(driver_version())
    maker = f" from {binary.compiler}" if binary.compiler else ""
    advice = ""
    if status == 222:
        version = re.search(rb"^\s*\.version\s+([\d.]+)", binary.image, re.MULTILINE)
        advice = (
            f"The PTX{f' (version {version[1].decode()})' if version else ''}{maker} is newer than the driver, which "
            f"supports CUDA {cuda}. Update the driver, use a toolkit no newer than {cuda}, or build a cubin for {arch}."
        )
    elif status == 209:
        advice = (
            f"It was built for {binary.arch or 'another GPU'}, and this {device.name()} is {arch}. "
            f"Build it with arch={arch!r}, or leave arch out to build for the current device."
        )
    elif status in (200, 300):
        advice = (
            f"Either the binary{maker} is damaged, or it is not for this {arch} device and its driver, which supports "
            f"CUDA {cuda}. Build it again with a toolkit no newer than that, or update the driver."
        )
    if status in (200, 222, 300):
        advice = f"{advice} {api.bindings_advice()}".strip()
    return api.error(status, f"loading the {binary.target}", f"{advice}\n{log}".strip())


class ModuleLoader:
    """The kernels and device variables of an `Binary`.

    It is loaded into a context on first use there, and unloaded when it and its functions are gone.
    """

    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self._loaded: dict[int, _Loaded] = {}

    def load(self) -> None:
        """Load into the current context now."""
        self._in(current())

    def _in(self, context: Context) -> _Loaded:
        loaded = self._loaded.get(context.id)
        if loaded is None:
            with _loading:
                loaded = self._loaded.get(context.id) or _Loaded(self.binary, context)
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

    def describe_kernel(self, name: str) -> Kernel:
        """Describe a kernel of an image that only the driver can read."""
        symbol = self.binary.names.get(name, name)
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
        names, handle = self.binary.names, self._in(current()).handle
        status, found = api.attempt("cuModuleGetGlobal", handle, names.get(name, name).encode())
        if status:
            kernels = {kernel.symbol for kernel in self.binary.kernels.values()}
            variables = {normalise_name(key): symbol for key, symbol in names.items() if symbol not in kernels}
            wanted = normalise_name(name)
            symbols = {symbol for key, symbol in variables.items() if f"::{key}".endswith(f"::{wanted}")}
            if status == api.NOT_FOUND and len(symbols) < 2 and (symbol := min(symbols, default=wanted)) != name:
                status, found = api.attempt("cuModuleGetGlobal", handle, symbol.encode())
        if status:
            known = ", ".join(key for key, value in names.items() if value not in kernels)
            advice = f"This module has: {known}." if known else "It must be a __device__ or __constant__ variable."
            raise api.error(status, f"finding the variable {name!r}", advice if status == api.NOT_FOUND else "")
        return int(found[0]), found[1]


def is_rejected_image(error: Error) -> bool:
    """Whether the driver raised this error because it will not take a binary."""
    return error.code in (200, 209, 218, 222, 300, 301)


def is_for_another_gpu(error: Error) -> bool:
    """Whether the driver raised this error because a binary has no code for the device."""
    return error.code == 209
