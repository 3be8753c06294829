"""The parts of a torch tensor that a launch reads or changes, and that DLPack does not reach.

Calling torch for them costs more than a launch can spare. So each is located once, by searching the memory of a few
tensors for what torch reports of them. These are torch's internals. Where a search fails, torch is called after all.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jitcache.runtime.interop.readers import array_kind

# How far to search torch's `TensorImpl` and `StorageImpl`, in 8-byte words, and its version counter, in 4-byte ones.
_TENSOR_WORDS, _STORAGE_WORDS, _COUNTER_WORDS = 26, 10, 7


def _word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value


def _find(values: Sequence[int], addresses: Sequence[int], words: int) -> int | None:
    """The index of the first word at which each address has its value."""
    return next((at for at in range(words) if [_word(each, at) for each in addresses] == list(values)), None)


def _find_implementation(tensors: Sequence[Any]) -> int | None:
    """The index of the word in a tensor's Python object that points to the C++ `TensorImpl`."""
    return _find([each._cdata for each in tensors], list(map(id, tensors)), type(tensors[0]).__basicsize__ // 8)


@contextlib.contextmanager
def _searching(torch: Any) -> Iterator[None]:
    """Turn off torch's modes, so that new tensors are plain ones, and ignore errors from changed internals."""
    with contextlib.suppress(AttributeError, RuntimeError, TypeError), contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError):
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch._C.DisableTorchFunction())
            stack.enter_context(torch._C._DisableTorchDispatch())
        yield


@functools.cache
def find_negation_bit() -> tuple[int, int, int]:
    """Find where torch records that a tensor is lazily negated.

    Returns:
        The index of the word in the Python object that points to the `TensorImpl`, the index of the word in that which
            holds the dispatch keys, and the mask of the negation bit. If they cannot be found, all are zero.
    """
    torch = sys.modules["torch"]
    with _searching(torch):
        tensors = (plain := torch.empty(1, device="cpu"), torch._neg_view(plain))
        keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in tensors]
        pointer, bit = _find_implementation(tensors), keys[1] & ~keys[0]
        flags = _find(keys, [tensor._cdata for tensor in tensors], _TENSOR_WORDS)
        if pointer is not None and flags is not None and bit.bit_count() == 1:
            return pointer, flags, bit
    return 0, 0, 0


@functools.cache
def find_storage() -> tuple[int, ...]:
    """Find where torch records a tensor's storage.

    Returns:
        The indexes of the word in the Python object that points to the `TensorImpl`, of the word in that which points
            to the `StorageImpl`, and of that one's address and size. If they cannot be found, all are zero.
    """
    torch = sys.modules["torch"]
    with _searching(torch):
        tensors = [torch.empty(size, device="cpu")[1:] for size in (1001, 77)]
        storages = [each.untyped_storage() for each in tensors]
        addresses = [each._cdata for each in storages]
        found = (
            _find_implementation(tensors),
            _find(addresses, [each._cdata for each in tensors], _TENSOR_WORDS),
            _find([each.data_ptr() for each in storages], addresses, _STORAGE_WORDS),
            _find([each.nbytes() for each in storages], addresses, _STORAGE_WORDS),
        )
        if None not in found:
            return tuple(each or 0 for each in found)
    return 0, 0, 0, 0


def find_tracer_test() -> tuple[int, ...]:
    """The address of torch's test for a dispatch key of this thread, and the keys of its tracers. Or else zeros."""
    torch = sys.modules["torch"]
    try:
        test = ctypes.CDLL("libc10.so")._ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE
        keys = [int(torch._C._dispatch_key_parse(name)) for name in ("Python", "PreDispatch", "Tracer")]
    except (AttributeError, OSError, RuntimeError):  # These are torch's internals, which may change.
        return 0, 0, 0, 0
    return ctypes.cast(test, ctypes.c_void_p).value or 0, *keys


def _find_version(torch: Any, bump: Callable[[Sequence[Any]], object]) -> tuple[int, int, int] | None:
    """The indexes that lead to a tensor's version: in its Python object, in its `TensorImpl`, and in its counter."""
    with _searching(torch):
        plain = torch.empty(1, device="cpu")
        with torch.inference_mode():
            inference = torch.empty(1, device="cpu")
        # The first two share their counter, the third shares all but that, and the last has none.
        tensors = (plain, plain.detach(), plain.data, inference)
        rows = ([_word(each._cdata, at) for each in tensors] for at in range(_TENSOR_WORDS))
        found = [(at, a) for at, (a, b, c, d) in enumerate(rows) if a == b != c and a and c and not (d or a % 8)]
        if not found or (pointer := _find_implementation(tensors)) is None:
            return None
        for _ in range(77):
            bump([plain])
        for at in range(_COUNTER_WORDS):
            if ctypes.c_uint32.from_address(found[0][1] + 4 * at).value == plain._version == 77:
                return pointer, found[0][0], at
    return None


@functools.cache
def version_bumper() -> Callable[[Sequence[Any]], object]:
    """The function that bumps the version of each tensor in a tuple or a list. torch must have been imported.

    A backward pass that saved such a tensor then raises an error. An inference tensor has no version.
    """
    torch = sys.modules["torch"]
    bump = torch._C._increment_version
    if torch.__version__ < (2, 5):
        return lambda tensors: [bump(tensor) for tensor in tensors if not tensor.is_inference()]
    with contextlib.suppress(ImportError):  # The C extension is optional.
        from jitcache.runtime._fast import bump_versions, locate_versions

        if indexes := _find_version(torch, bump):
            locate_versions(*indexes)
            return bump_versions
    return bump  # type: ignore[no-any-return]


def bump_version(array: Any) -> None:
    """Bump the version of an array that is written, if it is a torch tensor."""
    if array_kind(array.__class__) == "torch":
        version_bumper()((array,))
