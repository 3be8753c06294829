from collections.abc import Callable
from typing import Any

MAX_BYTES: int
MAX_PARAMS: int
NEED_BFLOAT: int
NEED_BOOL: int
NEED_FLOAT: int
NEED_POINTER: int
NEED_SIGNED: int
NEED_STRUCT: int
NEED_UNKNOWN: int
NEED_UNSIGNED: int
READ_ALLOCATION: int
READ_BYTES: int
READ_CUPY: int
READ_FLOAT: int
READ_GPUARRAY: int
READ_RECORD: int
READ_SIGNED: int
READ_STREAM: int
READ_TENSOR: int
READ_UNSIGNED: int

class Launcher:
    def __call__(
        self,
        *args: Any,
        block: Any,
        grid: Any = 1,
        stream: Any = None,
        shared: int = 0,
        time_kernel: bool = False,
        cluster: Any = None,
        cooperative: bool = False,
        texrefs: Any = None,
    ) -> Any: ...
    def prepared_call(self, grid: Any, block: Any, *args: Any, shared_size: int = 0) -> None: ...
    def prepared_async_call(self, grid: Any, block: Any, stream: Any, *args: Any, shared_size: int = 0) -> None: ...
    def _plan(self, prepared: bool, plan: bytes | None, /) -> None: ...
    def _bind(self, context: int, function: int, device: int, is_primary: bool, /) -> None: ...

def enable(
    entry_points: tuple[int, ...],
    classify: Callable[[type], tuple[int, object] | None],
    element_of: Callable[[Any], int],
    dlpack_elements: dict[tuple[int, int], int],
    stream_source: Callable[[str], tuple[object, object, object] | None],
    allocations: set[Any],
    own_error: type[Exception],
    /,
) -> None: ...
def disable() -> None: ...
