"""The index of a preprocessed header: where its chunks end, and which names lead to each.

    index = JSON: {"ends": [offset], "always": [chunk], "emitted": [chunk], "scopes": [chunk],
                   "names": {name: [chunk]}, "pragmas": [[chunk, text]]}

A chunk is given by its position in `ends`. An index with no chunks stands for a header that could not be split.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from jitcache.core import codec

#: The version of the format, and of the rules that make an index. It is in the key of each cached index.
VERSION = 2


class Index(NamedTuple):
    """The chunks of one text. Each starts where the one before it ends, and the last ends with the text."""

    ends: Sequence[int]
    #: The chunks that are kept whatever the code mentions.
    always: Sequence[int]
    #: The chunks that open or close a namespace or a linkage block. They are kept too, but lead to no other chunk.
    scopes: Sequence[int]
    names: Mapping[str, Sequence[int]]
    #: The pragmas that stay in effect after the chunk that holds them, in order.
    pragmas: Sequence[tuple[int, str]]
    #: The chunks that the compiler emits even if nothing uses them. Only a whole binary needs those that are not named.
    emitted: Sequence[int] = ()


NOT_SPLIT = Index([], [], [], {}, [], [])


def encode(index: Index) -> bytes:
    return codec.dump(index._asdict())


def decode(content: bytes) -> Index | None:
    """The index that `encode` gave this content for, or None if it is malformed."""
    index = codec.load_or_none(Index, content)
    chunks = set(chain(index.always, index.emitted, index.scopes, *index.names.values())) if index else set()
    return index if index and chunks.issubset(range(len(index.ends))) else None
