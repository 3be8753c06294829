"""`ModuleLoader`: the kernels of a binary, in each context that uses it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitcache.core.binary import Binary
from jitcache.core.cxx.parameter import Param
from jitcache.core.kernel import Kernel
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import Context, current_context
from jitcache.runtime.cuda.kernel import LoadedKernel, dims
from jitcache.runtime.cuda.loading import LoadedModule, loading
from jitcache.runtime.cuda.sharing import VariableLoader
from jitcache.runtime.cuda.status import Status

#: Takes an image, a kernel's symbol and the archs that were loaded. Gives the block that the kernel requires and
#: whether its grid counts clusters, or None if the image cannot be read.
BlockReader = Callable[[bytes, str, tuple[int, int]], tuple[tuple[int, ...], bool] | None]


class ModuleLoader(VariableLoader):
    """The kernels and device variables of a `Binary`.

    The driver does not tell which block a kernel requires, so `read_block` finds that in the binary.
    """

    #: Whether the binary is one kernel of another, whose symbol there is in `names`.
    is_part = False

    def __init__(self, binary: Binary, read_block: BlockReader | None = None) -> None:
        super().__init__(binary)
        self._read_block = read_block
        #: For each kernel's symbol, how the compiled launch path was last set up for it.
        self.last_installed: dict[str, tuple[Any, ...]] = {}

    def kernel_in(self, context: Context, name: str, symbol: str) -> LoadedKernel:
        """Find the kernel `symbol` in `context`, which must be current. `name` is what errors call it."""
        loaded = self._module_in(context)
        kernel = loaded.kernels.get(symbol)
        if kernel is None:
            kernel = self._new_kernel(loaded, context, name, symbol)
            with loading:
                if kernel.has_variables:
                    self._with_values(context)
                    kernel.copies = self._copies_for(context, symbol)
                kernel = loaded.kernels.setdefault(symbol, kernel)
        return kernel

    def _new_kernel(self, loaded: LoadedModule, context: Context, name: str, symbol: str) -> LoadedKernel:
        symbol = self.binary.names.get(symbol, symbol) if self.is_part else symbol
        status, handle = loaded.find_kernel(symbol)
        if status:
            advice = loaded.list_kernels() if status == Status.NOT_FOUND else ""
            raise api.error(status, f"finding the kernel {name!r}", advice)
        has_variables = bool(self.binary.state) or not self.binary.compiler  # Bare bytes do not list theirs.
        kernel = LoadedKernel(name, int(handle), context.device.ordinal, has_variables)
        if (loaded.may_require_blocks or kernel.grid_counts_clusters) and self._read_block:
            archs = kernel.attribute("BINARY_VERSION"), kernel.attribute("PTX_VERSION")
            if found := self._read_block(self.binary.image, symbol, archs):
                block, kernel.grid_counts_clusters = found
                kernel.required_block = dims(block, "block") if block else None
        return kernel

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
