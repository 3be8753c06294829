"""Finding the chunks of headers that some code can reach, and writing the text that has only those."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache.core.lru import LruCache
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.trimming.index import Index

#: The names that the language or the compiler looks up although the code does not spell them.
IMPLICIT_NAMES = frozenset(
    {
        # Range-based `for`, structured bindings, braced lists, `typeid`, `<=>` and coroutines.
        *("begin", "end", "get", "tuple_size", "tuple_element", "initializer_list", "type_info", "__class_type_info"),
        *("strong_ordering", "weak_ordering", "partial_ordering", "coroutine_traits", "coroutine_handle"),
        # Types that the language treats specially, and what `new`, `delete`, copies and `printf` are lowered to.
        *("size_t", "ptrdiff_t", "nullptr_t", "byte", "source_location", "__gnuc_va_list", "va_list"),
        *("nothrow", "align_val_t", "destroying_delete_t", "malloc", "free", "memcpy", "memset", "vprintf"),
        # The built-in variables, and what `<<<...>>>` is lowered to on the host and on the device.
        *("dim3", "uint3", "threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize"),
        *("__cudaPushCallConfiguration", "cudaGetParameterBufferV2", "cudaLaunchDeviceV2"),
        *("__cudaCDP2GetParameterBufferV2", "__cudaCDP2LaunchDeviceV2"),
    }
)
_MARKER = re.compile(rb"\n# (\d+)( [^\n]*)")

# Most edits leave the set of library names that a kernel mentions as it was.
_recent: LruCache[Hashable, list[bytes]] = LruCache(8, max_bytes=32 << 20)


def names_in(marked: bytes) -> set[str]:
    """The words of preprocessed text and of its pragmas. A builtin also counts as the function that it stands for."""
    pieces = lexer.split_verbatim(marked.decode("latin-1"))
    code = " ".join([*pieces[::2], *(piece for piece in pieces[1::2] if piece.startswith("#p"))])
    names = lexer.identifiers(code)
    return names | {name.removeprefix("__builtin_") for name in names} if "__builtin_" in code else names


class IndexedText:
    """A header's preprocessed text with its index."""

    def __init__(self, marked: bytes, index: Index) -> None:
        self._marked, self.index = marked, index
        self._starts = [0, *index.ends]
        self._names: dict[int, tuple[str, ...]] = {}

    def names_in(self, chunk: int) -> tuple[str, ...]:
        """The names that a chunk mentions."""
        if (names := self._names.get(chunk)) is None:
            names = self._names[chunk] = tuple(names_in(self._marked[self._starts[chunk] : self._starts[chunk + 1]]))
        return names

    def _position(self, offset: int, keeps_columns: bool) -> bytes:
        """A line marker, after which text has the file and the line that it has at `offset`, and perhaps the column."""
        marked = self._marked
        marker = _MARKER.match(marked, marked.rfind(b"\n# ", 0, offset)) if offset else None
        if marker is None:
            return b""
        line = int(marker[1]) + marked.count(b"\n", marker.end() + 1, offset)
        name, _, flags = marker[2].rpartition(b'"')
        flags = flags.removeprefix(b" 1").removeprefix(b" 2")  # No file is entered or left here.
        column = offset - marked.rfind(b"\n", 0, offset) - 1 if keeps_columns else 0
        return b'\n# %d%s"%s\n' % (line, name, flags) + b" " * column

    def with_only(self, chunks: Iterable[int], keeps_columns: bool = True) -> bytes:
        """The text of these chunks, each in its original position, and the lasting pragmas of the others."""
        pragmas, out, dropped_from = self.index.pragmas, [], 0
        for first, stop in _runs(sorted(chunks)):
            between = pragmas[bisect.bisect(pragmas, (dropped_from,)) : bisect.bisect(pragmas, (first,))]
            out += [b"\n" + pragma.encode("latin-1") for _, pragma in between]
            start = self._starts[first]
            out += (self._position(start, keeps_columns), self._marked[start : self._starts[stop]])
            dropped_from = stop
        return b"".join(out)


def _runs(ordered: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The bounds of each range of consecutive numbers."""
    first = 0
    for at, number in enumerate(ordered):
        if at + 1 == len(ordered) or ordered[at + 1] != number + 1:
            yield ordered[first], number + 1
            first = at + 1


class Base(NamedTuple):
    """What any code reaches in some texts. In large headers, that is most of what a kernel reaches."""

    #: The chunks of each text.
    chunks: Mapping[IndexedText, Collection[int]] = {}
    #: All the names that those chunks mention.
    names: Collection[str] = ()


def base_of(texts: Sequence[IndexedText]) -> Base:
    """What these texts keep for code that mentions nothing, and needs nothing that they would emit."""
    return _reached(texts, set(), texts, Base())


def trim(
    texts: Sequence[IndexedText],
    names: set[str],
    *,
    keeps_columns: bool = True,
    sliced: Collection[IndexedText] = (),
    base: Callable[[], Base] = Base,
) -> list[bytes]:
    """Each text with only the chunks that are always kept, or that can be reached from these names.

    The texts among `sliced` also lose what the compiler would emit unasked, such as their other kernels. `base` gives
    `base_of` some of the texts, which saves time.
    """
    own_names = frozenset().union(*(text.index.names.keys() & names for text in texts))
    if (trimmed := _recent.get(key := (*texts, own_names, keeps_columns, *sliced))) is None:
        kept = _reached(texts, names, sliced, base()).chunks
        trimmed = [text.with_only({*kept[text], *text.index.scopes}, keeps_columns) for text in texts]
        _recent.put(key, trimmed, sum(text.index.ends[-1] for text in texts))
    return trimmed


def _reached(texts: Sequence[IndexedText], names: set[str], sliced: Collection[IndexedText], base: Base) -> Base:
    kept = {text: set(base.chunks.get(text, ())) for text in texts}
    new, followed = {*IMPLICIT_NAMES, *names, *base.names}, set[str]()
    for text, chunks in kept.items():
        found = {*text.index.always, *(() if text in sliced else text.index.emitted)} - chunks
        chunks |= found
        new.update(*map(text.names_in, found))
    while new:
        followed |= new
        mentioned: set[str] = set()
        for text, chunks in kept.items():
            by_name = text.index.names
            found = {chunk for name in new & by_name.keys() for chunk in by_name[name]} - chunks
            chunks |= found
            mentioned.update(*map(text.names_in, found))
        new = mentioned - followed
    return Base(kept, followed)


def leading_to(texts: Sequence[IndexedText], names: set[str]) -> set[str]:
    """The names of the chunks from which one of these names can be reached."""
    names = {name for name in names if any(name in text.index.names for text in texts)}
    users: dict[str, set[str]] = {}
    for text in texts if names else ():
        for name, chunks in text.index.names.items():
            for mentioned in set().union(*map(text.names_in, chunks)):
                users.setdefault(mentioned, set()).add(name)
    found, new = set[str](), names
    while new:
        found |= new
        new = set().union(*(users.get(name, ()) for name in new)) - found
    return found
