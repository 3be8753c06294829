"""A library in this process, and its kernels, variables and host functions in each context."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernel, Library
from jitcache.errors import LogicError, ToolchainError
from jitcache.runtime.cuda.api import note_launch
from jitcache.runtime.cuda.device import Context
from jitcache.runtime.cuda.kernel import LoadedKernel
from jitcache.runtime.cuda.loading import LoadedModule, loading
from jitcache.runtime.cuda.module import BlockReader, ModuleLoader
from jitcache.runtime.host_code import images, results

#: The libraries that have no state, by their images. Any module may use these.
_stateless: dict[bytes, ctypes.CDLL] = {}
_libc = ctypes.CDLL(None)


class _Call(ctypes.Structure):
    """The struct `HostCall` of csrc/types.h."""

    _fields_ = (("stream", ctypes.c_void_p), ("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        reason = images.reason_of(problem)
        raise ToolchainError(
            f"the library cannot be loaded: {reason}. It needs the libraries that it was linked with."
        ) from None


def _open(binary: Binary, library: Library) -> ctypes.CDLL:
    """Load an image from memory, so that it depends on no file of the cache. It is never unloaded."""
    with _explaining_failure(), images.in_memory(binary.image) as path:
        opened = ctypes.CDLL(path)
    images.set_flags(opened, library.keeps_default_stream, bool(library.reached or binary.state))
    opened.jitcache_error_text.restype = ctypes.c_char_p
    return opened


class LibraryModule(LoadedModule):
    """A library's device code in one context. The CUDA runtime inside the library loads it."""

    def __init__(self, opened: ctypes.CDLL, binary: Binary, context: Context) -> None:
        self._opened = opened
        self._start(binary, context)

    @staticmethod
    def _find(function: Any, symbol: str) -> tuple[int, tuple[int, int]]:
        address, size = ctypes.c_uint64(), ctypes.c_size_t()
        status = function(symbol.encode(), ctypes.byref(address), ctypes.byref(size))
        return status, (address.value, size.value)

    def find_kernel(self, symbol: str) -> tuple[int, Any]:
        status, (handle, _) = self._find(self._opened.jitcache_find_kernel, symbol)
        return status, handle

    def find_variable(self, symbol: str) -> tuple[int, Any]:
        return self._find(self._opened.jitcache_find_variable, symbol)

    def list_kernels(self) -> str:
        return ""


class LoadedHostFunction(LoadedKernel):
    """A host function's entry. It stands where a launch has a kernel, and has no limits."""

    is_host = True
    has_clusters = grid_counts_clusters = False
    required_block, required_cluster, max_threads = None, (0, 0, 0), 1

    def __init__(self, opened: ctypes.CDLL, kernel: Kernel, device: int, has_variables: bool) -> None:
        self._opened, self._kernel, self._entry = opened, kernel, opened[kernel.symbol]
        self.name, self.device, self.has_variables, self.copies = sys.intern(kernel.name), device, has_variables, None
        self.handle = ctypes.cast(self._entry, ctypes.c_void_p).value or 0

    def attribute(self, name: str) -> NoReturn:
        raise LogicError(f"{self.name} is a host function, which has none of a kernel's attributes")

    def call(self, stream: int, data: Sequence[bytes]) -> Any:
        """Call it with the bytes of each parameter, which are empty for a default. This releases the GIL."""
        call, params = _Call(stream), (ctypes.c_char_p * len(data))(*[each or None for each in data])
        status = self._entry(ctypes.byref(call), params)
        note_launch(self.name)
        returned = b""
        if call.data:
            returned = ctypes.string_at(call.data, call.size)
            _libc.free(ctypes.c_void_p(call.data))
        return self.finish(status, returned)

    def finish(self, status: int, data: bytes) -> Any:
        """The value of a call that gave this status and data, or its error."""
        if status:
            raise results.error_of(self._kernel, status, data, self._opened.jitcache_error_text)
        return results.result_reader(self._kernel)(data)


class LibraryLoader(ModuleLoader):
    """The kernels, variables and host functions of a library.

    The libraries that it needs are searched for in the user's `own_folders`, and then in `folders`.
    """

    def __init__(
        self, binary: Binary, read_block: BlockReader, own_folders: Sequence[str], folders: Callable[[], Iterable[str]]
    ) -> None:
        super().__init__(binary, read_block)
        self._own_folders, self._folders = own_folders, folders
        self._opened: ctypes.CDLL | None = None

    def _library(self) -> ctypes.CDLL:
        with loading:
            if self._opened is None:
                image, library = self.binary.image, self.binary.kernels.library or Library()
                with _explaining_failure():
                    images.load_needed(library.needed, self._folders, self._own_folders)
                self._opened = _stateless.get(image) or _open(self.binary, library)
                if not (library.state or self.binary.state):
                    _stateless[image] = self._opened
            return self._opened

    def load(self) -> None:
        """Load into the process. The device code reaches a context when it is first used there."""
        self._library()

    def _new_module(self, context: Context) -> LoadedModule:
        return LibraryModule(self._library(), self.binary, context)

    def _new_kernel(self, loaded: LoadedModule, context: Context, name: str, symbol: str) -> LoadedKernel:
        if not (kernel := self.binary.kernels[symbol]).result:
            return super()._new_kernel(loaded, context, name, symbol)
        return LoadedHostFunction(self._library(), kernel, context.device.ordinal, bool(self.binary.state))

    def without_device(self, kernel: Kernel) -> LoadedHostFunction:
        """A host function, for a call on a machine that has no GPU."""
        return LoadedHostFunction(self._library(), kernel, 0, False)
