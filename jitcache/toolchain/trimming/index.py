"""The index of a preprocessed header: where its parts end, and which names lead to each.

    index = JSON: {"ends": [offset], "always": [part], "scopes": [part], "names": {name: [part]},
                   "pragmas": [[part, text]]}

A part is a position in `ends`. An index with no parts stands for a header that could not be split.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

#: The version of the format, and of the rules that make an index. It is part of each record's key.
VERSION = 1


class Index(NamedTuple):
    """The parts of one text. Each starts where the one before it ends, and the last ends with the text."""

    ends: Sequence[int]
    #: The parts that are kept whatever the code mentions.
    always: Sequence[int]
    #: The parts that open or close a namespace or a linkage block. They are kept too, but lead to no other part.
    scopes: Sequence[int]
    names: Mapping[str, Sequence[int]]
    #: The pragmas that stay in effect after the part that holds them, in order.
    pragmas: Sequence[tuple[int, str]]


NOT_SPLIT = Index([], [], [], {}, [])


def encode(index: Index) -> bytes:
    return json.dumps(index._asdict(), separators=(",", ":")).encode()


def decode(content: bytes) -> Index | None:
    """The index in a record, or None if that is malformed."""
    try:
        index = Index(**json.loads(content))
        pragmas = [(int(part), str(text)) for part, text in index.pragmas]
        parts = set(chain(index.always, index.scopes, *index.names.values()))
        is_valid = set(map(type, chain(index.ends, parts))) <= {int} and parts.issubset(range(len(index.ends)))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return index._replace(pragmas=pragmas) if is_valid else None
