"""The current streams of torch and CuPy. Neither library is imported here."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from jitcache.runtime.cuda.api import STREAM_LEGACY

#: When a launch could go to the current stream of either library, the first is preferred.
LIBRARIES = ("torch", "cupy")


class StreamSource(NamedTuple):
    """How to ask a library for its current stream. The compiled launch path reads these fields by position."""

    #: Says whether the library has started CUDA. None if asking for its stream is always harmless.
    is_started: Callable[[], bool] | None
    #: Takes a device's ordinal. Returns the stream's handle, or an object that has the handle as `ptr`.
    get: Callable[[int], Any]
    #: A capsule with a C function that does the work of `get` more quickly, or None.
    native: object


_sources: dict[str, StreamSource] = {}


def _torch(torch: Any) -> StreamSource:
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    get = quick or (lambda index: torch.cuda.current_stream(index).cuda_stream)
    return StreamSource(torch.cuda.is_initialized, get, getattr(torch.Tensor, "__dlpack_c_exchange_api__", None))


def _cupy(cupy: Any) -> StreamSource:
    exports = getattr(sys.modules.get("cupy_backends.cuda.stream"), "__pyx_capi__", {})
    return StreamSource(None, cupy.cuda.get_current_stream, exports.get("get_stream_ptr"))


def stream_source(library: str) -> StreamSource | None:
    """Find out how to ask one of `LIBRARIES` for its stream. Return None if it has not been imported."""
    if library not in _sources and (module := sys.modules.get(library)):
        with contextlib.suppress(AttributeError):  # Another thread may still be importing it.
            _sources[library] = _torch(module) if library == "torch" else _cupy(module)
    return _sources.get(library)


def current_stream(library: str, device: int) -> int:
    """The handle of a library's current stream on a device. The default stream is 0."""
    source = _sources.get(library) or stream_source(library)
    stream = source.get(device) if source else 0
    handle = stream if isinstance(stream, int) else int(stream.ptr)
    return 0 if handle == STREAM_LEGACY else handle


def is_started(library: str) -> bool:
    """Whether one of `LIBRARIES` is using CUDA."""
    source = _sources.get(library) or stream_source(library)
    return bool(source and (source.is_started is None or source.is_started()))


def current_streams(device: int) -> list[int]:
    """The current stream of each library that is using CUDA."""
    return [current_stream(library, device) for library in LIBRARIES if is_started(library)]
