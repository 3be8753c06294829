"""Loads a binary into each context that uses it."""

from __future__ import annotations

import re
import threading
from typing import Any

from jitcache.core.binary import Binary
from jitcache.errors import Error, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.attributes import arch_name
from jitcache.runtime.cuda.context import driver_version, is_alive
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.kernel import LoadedKernel
from jitcache.runtime.cuda.status import Status

_LOG_BYTES = 16384
# A cubin or PTX holds one of these if one of its kernels requires a certain block.
_REQUIRED_BLOCK_MARKS = (b"\x04\x10\x0c\x00", b".reqntid")
#: Held while a module is loaded or its variables are set. Two threads that both loaded one would have two of each.
loading = threading.RLock()


def check_loadable(target: str) -> None:
    """Raise `UsageError` unless the driver can load this kind of binary."""
    if target not in ("cubin", "ptx", "fatbin", "library"):
        way = "give it to OptiX" if target == "optixir" else "pass it to link() first, as in link([it], lto=True)"
        raise UsageError(f"the driver loads a cubin, PTX or fatbin, not {target}: take what build() returns, and {way}")


class LoadedModule:
    """A `CUmodule`. It does not keep its context alive, or a binary would hold every context it was ever used in."""

    def __init__(self, binary: Binary, context: Context) -> None:
        check_loadable(binary.target)
        option = api.bindings().CUjit_option
        log = bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        status, handle = api.attempt("cuModuleLoadDataEx", binary.image + b"\0", 2, options, [log, len(log)])
        if status:
            raise _load_error(status, binary, log.partition(b"\0")[0].decode(errors="replace").strip())
        self.handle = int(handle)
        context.release_with(self, "cuModuleUnload", self.handle)
        self._start(binary, context)

    def _start(self, binary: Binary, context: Context) -> None:
        #: By symbol.
        self.kernels: dict[str, LoadedKernel] = {}
        #: Whether its variables have got the values that the program has assigned. Nothing uses it before that.
        self.has_values = False
        #: The address, the size and the symbol of each variable that has been looked up.
        self.places: dict[str, tuple[int, int, str]] = {}
        self.may_require_blocks = any(mark in binary.image for mark in _REQUIRED_BLOCK_MARKS)
        context.has_modules = True

    def find_kernel(self, symbol: str) -> tuple[int, Any]:
        """The driver's status, and a kernel's handle."""
        return api.attempt("cuModuleGetFunction", self.handle, symbol.encode())

    def find_variable(self, symbol: str) -> tuple[int, Any]:
        """The driver's status, and a variable's address and size."""
        return api.attempt("cuModuleGetGlobal", self.handle, symbol.encode())

    def list_kernels(self) -> str:
        """A sentence for the error about a missing kernel."""
        try:
            count = api.call("cuModuleGetFunctionCount", self.handle)
            handles = api.call("cuModuleEnumerateFunctions", count, self.handle) if count else []
            symbols = sorted(api.call("cuFuncGetName", handle).decode() for handle in handles)
        except Error:  # Drivers before CUDA 12.4 cannot list them.
            return ""
        return "This module has:" + ("".join(f"\n  {symbol}" for symbol in symbols) or " no kernels.")


def _load_error(status: int, binary: Binary, log: str) -> Error:
    """Make the error for a binary that the driver would not load, with advice and the driver's log."""
    device = current_context().device
    arch = arch_name(device.compute_capability())
    cuda = api.version_text(driver_version())
    maker = f" from {binary.compiler}" if binary.compiler else ""
    advice = ""
    if status == Status.UNSUPPORTED_PTX_VERSION:
        version = re.search(rb"^\s*\.version\s+([\d.]+)", binary.image, re.MULTILINE)
        advice = (
            f"The PTX{f' (version {version[1].decode()})' if version else ''}{maker} is newer than the driver, which "
            f"supports CUDA {cuda}. Update the driver, use a toolkit no newer than {cuda}, or build a cubin for {arch}."
        )
    elif status == Status.NO_BINARY_FOR_GPU:
        advice = (
            f"It was built for {binary.arch or 'another GPU'}, and this {device.name()} is {arch}. "
            f"Build it with arch={arch!r}, or leave arch out to build for the current device."
        )
    elif status in (Status.INVALID_IMAGE, Status.INVALID_SOURCE):
        advice = (
            f"Either the binary{maker} is damaged, or it is not for this {arch} device and its driver, which supports "
            f"CUDA {cuda}. Build it again with a toolkit no newer than that, or update the driver."
        )
    if status in (Status.INVALID_IMAGE, Status.UNSUPPORTED_PTX_VERSION, Status.INVALID_SOURCE):
        advice = f"{advice} {api.bindings_advice()}".strip()
    return api.error(status, f"loading the {binary.target}", f"{advice}\n{log}".strip())


class BinaryLoader:
    """A `Binary`, which is loaded into a context on first use there, and unloaded when this is garbage collected."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        # By the context's id.
        self._loaded: dict[int, LoadedModule] = {}

    def load(self) -> None:
        """Load into the current context now."""
        self._module_in(current_context())

    def _new_module(self, context: Context) -> LoadedModule:
        return LoadedModule(self.binary, context)

    def _module_in(self, context: Context) -> LoadedModule:
        loaded = self._loaded.get(context.id)
        if loaded is None:
            with loading:
                loaded = self._loaded.get(context.id) or self._new_module(context)
                living = {key: other for key, other in self._loaded.items() if is_alive(key)}
                self._loaded = {**living, context.id: loaded}
        return loaded


def is_rejected_image(error: Error) -> bool:
    """Whether the driver raised this error because it will not take a binary."""
    return error.code in (
        Status.INVALID_IMAGE,
        Status.NO_BINARY_FOR_GPU,
        Status.INVALID_PTX,
        Status.UNSUPPORTED_PTX_VERSION,
        Status.INVALID_SOURCE,
        Status.FILE_NOT_FOUND,
    )


def is_for_another_gpu(error: Error) -> bool:
    """Whether the driver raised this error because a binary has no code for the device."""
    return error.code == Status.NO_BINARY_FOR_GPU
