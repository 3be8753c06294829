"""The C extension of the compiled launch path. csrc/types.h explains its constants."""

from collections.abc import Callable, Sequence
from typing import Any

MAX_BYTES: int
MAX_PARAMS: int
OTHER_ELEMENT: int
RECORD: int
COMPUTED_DEFAULT: int
ASPECT_ELEMENT: int
ASPECT_EQUALS: int
ASPECT_EXTENT: int
ASPECT_LAYOUT: int
ASPECT_LENGTH: int
ASPECT_RANK: int
ASPECT_VALUE: int
READ_ALLOCATION: int
READ_ATTRIBUTES: int
READ_BYTES: int
READ_CHECKED: int
READ_CUPY: int
READ_FLOAT: int
READ_GPUARRAY: int
READ_HANDLE: int
READ_NUMPY_STRUCT: int
READ_SIGNED: int
READ_STREAM: int
READ_STRIDED: int
READ_TENSOR: int
READ_TENSOR_MAP: int
READ_UNSIGNED: int

class Bounds:
    """Checks launches against an access table. Raises `ValueError` if that is not valid.

    `room_of` takes an array and its address. It gives the bytes of its storage before and from there, or None.
    """

    def __init__(self, table: bytes, room_of: Callable[[Any, int], tuple[int, int] | None], /) -> None: ...
    def find(
        self,
        data: tuple[bytes, ...],
        grid: Sequence[int],
        block: Sequence[int],
        shared: int,
        arrays: tuple[tuple[int, int, int, object], ...],
        /,
    ) -> tuple[Any, ...] | None:
        """The fields of a `Witness` for a launch whose parameters have these bytes, or None. No size may be 0.

        Each of `arrays` is the position and the offset of an address, the array's bytes, and the array. That is None
        if the array is to be taken for all of its storage.
        """

    def allow_stray_reads(self) -> None:
        """From now on, report a load only if its value reaches a store."""

class Dispatcher:
    """Calls the instance that the attribute `_dispatch` or the method `instance_for` gives, or else `_call`."""

    def __call__(self, *args: Any, **options: Any) -> Any: ...

class Launcher:
    def __call__(
        self,
        *args: Any,
        block: Any = None,
        grid: Any = 1,
        threads: Any = None,
        stream: Any = None,
        shared: int = 0,
        time_kernel: bool = False,
        cluster: Any = None,
        cooperative: bool = False,
        pdl: bool = False,
        texrefs: Any = None,
        **arguments: Any,
    ) -> Any: ...
    def prepared_call(self, grid: Any, block: Any, *args: Any, shared_size: int = 0) -> None: ...
    def prepared_async_call(self, grid: Any, block: Any, stream: Any, *args: Any, shared_size: int = 0) -> None: ...
    def _try_call(self, *args: Any, **options: Any) -> bool:
        """Make a plain call if the compiled path can, and say whether it did."""

    def _try_prepared_call(self, grid: Any, block: Any, stream: Any, *args: Any, shared_size: int = 0) -> bool:
        """Make a `prepared_async_call` if the compiled path can, and say whether it did."""

    def _set_plan(self, prepared: bool, plan: tuple[bytes, int, object, object, object] | None, check: bool, /) -> None:
        """Set the plan for plain or for prepared calls. With None, those calls go to Python."""

    def _bind(
        self,
        context: int,
        function: int,
        device: int,
        is_primary: bool,
        has_pdl: bool,
        requires_block: bool,
        grid_counts_clusters: bool,
        has_variables: bool,
        is_host: bool,
        default_blocks: object,
        required_cluster: object,
        copies: int,
        name: str,
        /,
    ) -> None:
        """Give the kernel's `CUfunction` for the context with that id. Calls in other contexts go to Python."""

def set_driver(functions: tuple[int, ...], /) -> None:
    """Give the addresses of the driver's functions. If one is 0, the extension stays off."""

def enable(
    classify: Callable[[type], tuple[int, object] | None],
    element_bit_of: Callable[[Any], int],
    dlpack_bits: dict[tuple[int, int], int],
    stream_source: Callable[[str], tuple[object, object, object] | None],
    allocations: set[Any],
    recent: list[str | None],
    stream_state: tuple[object, ...],
    jitcache_error: type[Exception],
    check_variable: bytes,
    /,
) -> None:
    """Turn the compiled path on.

    Args:
        classify: Gives a type's `READ_*` constant and its detail, or None if only Python can read the type.
        element_bit_of: Gives a NumPy dtype's bit in a rule's mask of element types.
        dlpack_bits: The same bits for torch's tensors, by DLPack's (type code, bits).
        stream_source: Gives the `StreamSource` of "torch" or "cupy".
        allocations: A set that is empty exactly while jitcache holds no memory.
        recent: The names of the kernels that were launched last, as `api.note_launch` keeps them.
        stream_state: `marks`, `busy`, `busy_with_unknown`, `captures`, `FOREIGN`, `UNKNOWN` and `order_work`.
        jitcache_error: The base class of jitcache's errors.
        check_variable: The name of the environment variable that can turn the checks off.
    """

def bypass_call(cls: type, /) -> None:
    """Make calls of a subclass's instances skip its Python `__call__`, until that attribute is next assigned."""

def quick_context_id() -> int | None:
    """The id of the current context. None if there is none, or if the extension has no driver."""

def memory_at(address: int, /) -> tuple[int, int] | None:
    """A pointer's attributes `DEVICE_POINTER` and `MEMORY_TYPE`. None if the driver fails, or if there is none."""

def xla_handler(may_capture: bool, /) -> object:
    """A capsule of the function through which XLA launches kernels. It says whether XLA `may_capture` them."""

def add_xla_kernel(key: bytes, context: int, function: int, copies: int, is_host: bool, /) -> None:
    """Give that function the `CUfunction` for a key of 16 bytes, in the context with that id. The first one stays.

    `copies` is the address of the kernel's `VariableCopies`, or 0, here and in `Launcher._bind`.
    """

def disable() -> None:
    """Send every call to Python from now on, as a forked child must."""

def locate_versions(implementation: int, counter: int, version: int, /) -> None:
    """Tell `bump_versions` the indexes that lead from a torch tensor to its version."""

def bump_versions(tensors: Sequence[Any], /) -> None:
    """Bump the version of each item of a tuple or a list. They must be torch tensors, which is not checked."""
