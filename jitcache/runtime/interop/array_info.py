"""`ArrayInfo`, the one description of any library's array or buffer. `readers` makes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.context import relaxed_capture
from jitcache.runtime.cuda.stream_state import UNKNOWN, StreamState
from jitcache.runtime.interop.strides import is_c_contiguous, is_f_contiguous

#: Where the storage of an array with no memory is taken to start. It has every alignment that a kernel can ask for.
ABSTRACT_ADDRESS = 1 << 32


@dataclass(slots=True)  # Slots are several times quicker to read than the fields of a named tuple.
class ArrayInfo:
    """What a launch or a copy needs to know about an array or a buffer."""

    #: The address of the first element.
    pointer: int
    #: NumPy's name for the element type. None for untyped memory.
    element: str | None = None
    #: The size of all elements together. None if it is not known.
    nbytes: int | None = None
    #: None for untyped memory, and for an array whose library does not tell.
    shape: Sequence[int] | None = None
    #: In bytes. As in NumPy's array interface, None stands for C order with no gaps, which spares the common case the
    #: work of computing and checking strides. Empty for a strided array whose shape is not known.
    strides: Sequence[int] | None = None
    #: The bytes in one element. It is meaningful only where there is a shape.
    itemsize: int = 1
    #: The ordinal of the GPU that holds it, if its library tells. Otherwise the driver is asked.
    device: int | None = None
    #: The stream on which its library works with it.
    stream: int | None = None
    #: The ordinal of the GPU that `stream` belongs to, if that is known.
    stream_device: int | None = None
    #: Whether a launch with no `stream=` should go to `stream`. If not, the launch is only ordered with it.
    chooses_stream: bool = False
    #: An object that must stay alive until the kernel ends, because its library would reuse the memory too early.
    keep_alive: object = None
    #: Why the bytes in memory are not the array's values, worded to follow "This one". None if they are.
    value_problem: str | None = None
    #: Whether it is a torch tensor, whose version must be bumped when it is written.
    has_version: bool = False
    readonly: bool = False
    #: Whether its library exported a copy, so that anything written to it is lost.
    is_copy: bool = False
    #: Whether, as with a raw address, nothing says which library owns the memory and so which stream works on it.
    is_raw: bool = False
    #: Whether Fortran order counts as contiguous too, as it does for a `GPUArray`.
    allows_fortran: bool = False
    #: Which streams are using the memory. None where ordering with `stream` is enough.
    stream_state: StreamState | None = None
    #: The NumPy dtype, if it is a structured or a void one.
    struct_dtype: Any = None
    #: Whether it describes an array that has no memory yet. `pointer` then tells only how it will be aligned.
    is_abstract: bool = False
    #: Whether its library cannot be made to wait for a stream, so that the host must wait for work that writes it.
    needs_host_wait: bool = False
    #: Whether the work that it was read for may write it.
    is_written: bool = False
    #: Whether it is the host's side of a copy.
    is_host_buffer: bool = False
    #: The object that it describes, once it has been read for a launch or a copy. A `Graph` keeps that alive.
    array: Any = None

    def is_ordered_by_owner(self) -> bool:
        """Whether its owner waits for the device's work on it, even if it is ordinary host memory.

        That is so for jitcache's own allocations, and for a device array with a stream, such as CuPy's system memory.
        """
        if (state := self.stream_state) is not None:
            return state is not UNKNOWN and not state.is_shared
        return self.chooses_stream and self.keep_alive is None

    def is_contiguous(self) -> bool:
        """Whether the elements have no gaps and lie in C order, or in Fortran order where that is allowed."""
        shape, strides = self.shape, self.strides
        if strides is None or shape is None:
            return strides is None
        if self.allows_fortran and is_f_contiguous(tuple(shape), tuple(strides), self.itemsize):
            return True
        return is_c_contiguous(shape, strides, self.itemsize)

    def byte_strides(self) -> Sequence[int]:
        """`strides`, worked out from the shape if the array is in C order."""
        shape = self.shape or ()
        if self.strides is None:
            return [self.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return self.strides

    def note_work_on(self, stream: int) -> None:
        """Record that memory with no stream of its own was used on `stream`. Exporting or reusing it must then wait."""
        if stream and self.stream is None and self.stream_state:
            self.stream_state.untracked = True

    def wait_if_written(self, stream: int) -> None:
        """Wait on the host for the work on `stream`, if that work may write this array."""
        if self.is_written:
            with relaxed_capture():  # Another thread may be capturing.
                api.call("cuStreamSynchronize", stream)
