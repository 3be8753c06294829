"""A binary, loaded into each context that uses it."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

from jitcache.core.binary import Binary
from jitcache.core.cxx.parameter import Param
from jitcache.core.fork import cached_property
from jitcache.core.kernel import Kernel, Variable, normalise_name
from jitcache.errors import Error, UsageError
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.attributes import arch_name
from jitcache.runtime.cuda.context import driver_version, is_alive
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.kernel import LoadedKernel, dims
from jitcache.runtime.cuda.status import Status
from jitcache.runtime.cuda.variables import (
    Assignments,
    VariableCopies,
    can_copy,
    not_shared,
    variables_by_name,
    write_first_values,
)

_LOG_BYTES = 16384
# A cubin or PTX holds one of these if one of its kernels requires a certain block.
_REQUIRED_BLOCK_MARKS = (b"\x04\x10\x0c\x00", b".reqntid")
#: Held while a module is loaded or its variables are set. Two threads that both loaded one would have two of each.
loading = threading.RLock()

#: Takes an image, a kernel's symbol and the archs that were loaded. Gives the block that the kernel requires and
#: whether its grid counts clusters, or None if the image cannot be read.
BlockReader = Callable[[bytes, str, tuple[int, int]], tuple[tuple[int, ...], bool] | None]


def check_loadable(target: str) -> None:
    """Raise `UsageError` unless the driver can load this kind of binary."""
    if target not in ("cubin", "ptx", "fatbin"):
        way = "give it to OptiX" if target == "optixir" else "pass it to link() first, as in link([it], lto=True)"
        raise UsageError(f"the driver loads a cubin, PTX or fatbin, not {target}: take what build() returns, and {way}")


class _LoadedModule:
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
        #: By symbol.
        self.kernels: dict[str, LoadedKernel] = {}
        #: Whether its variables have got the values that the program has assigned. Nothing uses it before that.
        self.has_values = False
        #: What `_look_up` has found.
        self.places: dict[str, tuple[int, int, str]] = {}
        self.may_require_blocks = any(mark in binary.image for mark in _REQUIRED_BLOCK_MARKS)
        context.release_with(self, "cuModuleUnload", self.handle)
        context.has_modules = True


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


class ModuleLoader:
    """The kernels and device variables of a `Binary`.

    The binary is loaded into a context on first use there, and unloaded when the loader is garbage collected. The
    driver does not tell which block a kernel requires, so `read_block` finds that in the binary.
    """

    def __init__(self, binary: Binary, read_block: BlockReader | None = None) -> None:
        self.binary, self._read_block = binary, read_block
        #: For each kernel's symbol, how the compiled launch path was last set up for it.
        self.last_installed: dict[str, tuple[Any, ...]] = {}
        # By the context's id.
        self._loaded: dict[int, _LoadedModule] = {}
        #: The module whose variables this one's are copies of.
        self.owner: ModuleLoader | None = None
        #: What the program has done to the variables. A module that has an owner goes by that one's.
        self.assignments = Assignments()
        #: Where there is an owner, the variables of the kernels that may be launched.
        self.variables_in_use: set[str] = set()

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The variables that can change, by their C++ names."""
        return variables_by_name(self.binary)

    @cached_property
    def _copiers(self) -> weakref.WeakSet[ModuleLoader]:
        return weakref.WeakSet()

    def copy_variables_of(self, owner: ModuleLoader) -> None:
        """Make this module's variables follow those of another, where they can. Nothing may have used it yet."""
        with loading:
            self.owner = owner
            owner._copiers.add(self)

    def used_by(self, kernel: Kernel) -> list[str]:
        """The names of the variables that a kernel uses. Of a binary from before version 0.10, that may be all."""
        names, variables = self.binary.names, self.variables
        return [name for name in variables if names.get(name, name) in kernel.variables or not variables[name].size]

    def follows(self, name: str, by_address: bool = False) -> bool:
        """Whether this module's variable can follow its owner's. To do so `by_address`, both must start out equal."""
        source, own = self.owner.variables.get(name) if self.owner else None, self.variables.get(name)
        if source is None or own is None or not can_copy(source, own):
            return False
        return not by_address or (source.initial or "") == (own.initial or "")

    def check_copy(self, name: str, by_address: bool = False) -> None:
        """Raise `LogicError` if this module has such a variable, and what is done to its owner's would not reach it."""
        is_exposed = by_address or (self.owner is not None and name in self.owner.assignments.exposed)
        if name in self.variables and not self.follows(name, is_exposed):
            raise not_shared(name)

    def check_shared(self, name: str, by_address: bool = False) -> None:
        """Raise `LogicError` unless this module's variable stands for that of each module which is to follow it."""
        with loading:
            for each in self._copiers:
                if name in each.variables_in_use:
                    each.check_copy(name, by_address)

    def load(self) -> None:
        """Load into the current context now."""
        self._module_in(current_context())

    def _module_in(self, context: Context) -> _LoadedModule:
        loaded = self._loaded.get(context.id)
        if loaded is None:
            with loading:
                loaded = self._loaded.get(context.id) or _LoadedModule(self.binary, context)
                living = {key: other for key, other in self._loaded.items() if is_alive(key)}
                self._loaded = {**living, context.id: loaded}
        return loaded

    def kernel_in(self, context: Context, name: str, symbol: str) -> LoadedKernel:
        """Find the kernel `symbol` in `context`, which must be current. `name` is what errors call it."""
        loaded = self._module_in(context)
        kernel = loaded.kernels.get(symbol)
        if kernel is None:
            status, handle = api.attempt("cuModuleGetFunction", loaded.handle, symbol.encode())
            if status:
                advice = self._list_kernels(loaded) if status == Status.NOT_FOUND else ""
                raise api.error(status, f"finding the kernel {name!r}", advice)
            has_variables = bool(self.binary.state) or not self.binary.compiler  # Bare bytes do not list theirs.
            kernel = LoadedKernel(name, int(handle), context.device.ordinal, has_variables)
            if (loaded.may_require_blocks or kernel.grid_counts_clusters) and self._read_block:
                archs = kernel.attribute("BINARY_VERSION"), kernel.attribute("PTX_VERSION")
                if found := self._read_block(self.binary.image, symbol, archs):
                    block, kernel.grid_counts_clusters = found
                    kernel.required_block = dims(block, "block") if block else None
            with loading:
                if has_variables:
                    self._with_values(context)
                    kernel.copies = self._copies_for(context, symbol)
                kernel = loaded.kernels.setdefault(symbol, kernel)
        return kernel

    @staticmethod
    def _list_kernels(loaded: _LoadedModule) -> str:
        try:
            count = api.call("cuModuleGetFunctionCount", loaded.handle)
            handles = api.call("cuModuleEnumerateFunctions", count, loaded.handle) if count else []
            symbols = sorted(api.call("cuFuncGetName", handle).decode() for handle in handles)
        except Error:  # Drivers before CUDA 12.4 cannot list them.
            return ""
        return "This module has:" + ("".join(f"\n  {symbol}" for symbol in symbols) or " no kernels.")

    def describe_kernel(self, name: str) -> Kernel:
        """Ask the driver for a kernel's parameter sizes. This is for a fatbin whose contents jitcache cannot read."""
        symbol = self.binary.names.get(name, name)
        kernel = self.kernel_in(current_context(), name, symbol)
        params: list[Param] = []
        while True:
            status, offset_and_size = api.attempt("cuFuncGetParamInfo", kernel.handle, len(params))
            if status == Status.INVALID_VALUE:  # There are no more parameters.
                break
            if status:
                raise api.error(status, "cuFuncGetParamInfo")
            params.append(Param(None, "?", offset_and_size[1]))
        return Kernel(name, symbol, tuple(params), kernel.attribute("NUM_REGS"), kernel.attribute("SHARED_SIZE_BYTES"))

    def _with_values(self, context: Context) -> _LoadedModule:
        """The module in `context`, once its variables have the values that were assigned before it was loaded."""
        if (loaded := self._module_in(context)).has_values:
            return loaded
        with loading:
            if not loaded.has_values:
                values = (self.owner or self).assignments.values_in(context.id)
                wanted = (name for name in values if not self.owner or self.follows(name))
                write_first_values({self._look_up(context, loaded, name)[0]: values[name] for name in wanted})
                loaded.has_values = True
        return loaded

    def _copies_for(self, context: Context, symbol: str) -> VariableCopies | None:
        if not (owner := self.owner):
            return None
        kernel = self.binary.kernels[symbol]
        items = [
            (name, self.find_variable(context, name)[0], *owner.find_variable(context, name))
            for name in self.used_by(kernel)
            if self.follows(name, by_address=True)
        ]
        return VariableCopies(items, owner.assignments.exposed) if items else None

    def context_ids(self) -> list[int]:
        """The ids of the contexts into which this module, or one that follows it, has been loaded."""
        return list({key for each in self._family() for key in each._loaded})

    def addresses_of(self, context: Context, name: str) -> list[int]:
        """Where `context` has a variable and its copies. One that has not been used yet will get its value then."""
        return [
            each._look_up(context, loaded, name)[0]
            for each in self._family()
            if (loaded := each._loaded.get(context.id)) and loaded.has_values and (each is self or each.follows(name))
        ]

    def _family(self) -> tuple[ModuleLoader, ...]:
        return (self, *self._copiers) if self._copiers else (self,)

    def find_variable(self, context: Context, name: str) -> tuple[int, int]:
        """The address and the size of a variable in `context`, which must be current. `name` is as for `get_global`."""
        return self._look_up(context, self._with_values(context), name)[:2]

    def get_global(self, name: str) -> tuple[int, int]:
        """Give the program the address and the size of a variable in the current context.

        `name` is its C++ name or its symbol. Its namespaces may be left out where no other variable has that name.
        """
        context = current_context()
        address, size, symbol = self._look_up(context, self._with_values(context), name)
        own = next((each for each in self.variables if self.binary.names.get(each, each) == symbol), None)
        if own is None:
            return address, size
        if self.owner and self.follows(own, by_address=True):
            return self.owner.get_global(own)
        with loading:
            if own not in self.assignments.exposed:
                self.check_shared(own, by_address=True)
                self.assignments.exposed.add(own)
                for loaded in [loaded for each in self._copiers for loaded in each._loaded.values()]:
                    for copies in filter(None, (kernel.copies for kernel in loaded.kernels.values())):
                        copies.expose(own)
        return address, size

    def _look_up(self, context: Context, loaded: _LoadedModule, name: str) -> tuple[int, int, str]:
        """A variable's address, size and symbol. Copies to that address are checked from now on."""
        if name in loaded.places:
            return loaded.places[name]
        names, handle = self.binary.names, loaded.handle
        status, found = api.attempt("cuModuleGetGlobal", handle, (symbol := names.get(name, name)).encode())
        if status:
            kernels = {kernel.symbol for kernel in self.binary.kernels.values()}
            variables = {normalise_name(key): symbol for key, symbol in names.items() if symbol not in kernels}
            wanted = normalise_name(name)
            symbols = {symbol for key, symbol in variables.items() if f"::{key}".endswith(f"::{wanted}")}
            if status == Status.NOT_FOUND and len(symbols) < 2 and (symbol := min(symbols, default=wanted)) != name:
                status, found = api.attempt("cuModuleGetGlobal", handle, symbol.encode())
        if status:
            known = ", ".join(key for key, value in names.items() if value not in kernels)
            advice = f"This module has: {known}." if known else "It must be a __device__ or __constant__ variable."
            raise api.error(status, f"finding the variable {name!r}", advice if status == Status.NOT_FOUND else "")
        element = self.binary.kernels.variables.get(symbol, Variable()).element
        with loading:
            context.variables.add(name, int(found[0]), found[1], loaded, element)
        return loaded.places.setdefault(name, (int(found[0]), found[1], symbol))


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
