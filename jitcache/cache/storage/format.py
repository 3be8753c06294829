"""Keys, the envelope round every stored record, and the checks on what is read from one.

    record   = "jitcache" version checksum content
    version  = one byte
    checksum = the SHA-256 of "KIND/KEY\\n" followed by the content

| kind | key | content |
| --- | --- | --- |
| `entries` | the result key | a binary and its signatures: see `entry` |
| `ptx` | the result key | the PTX that the binary was assembled from, compressed by zlib |
| `manifests` | the query's key | the conditions under which a request has a result key: see `manifest.variant` |
| `headers` | the md5 of the content | a snapshot of the system's headers: see `manifest.snapshot` |
| `recent` | the source's key | the last request for a source, as JSON, with which a miss is compared |
| `tools` | the md5 of a path and its stat | the digest of a large file, such as a compiler |
| `preludes` | the md5 of a source's start and its flags | that start, preprocessed: see `manifest.guarded` |
| `indexes` | the md5 of a preprocessed header | its declarations: see `toolchain.trimming.index` |
| `timings` | the md5 of what was timed or tuned | a trial of one kernel, or the result of a tuning: see `timings` |
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from itertools import repeat
from typing import Any, Literal, Protocol, TypeVar, get_args

T = TypeVar("T")
R = TypeVar("R", bound=tuple[Any, ...])

#: The version of keys, records and the folder's layout.
VERSION = 1

Kind = Literal["entries", "ptx", "manifests", "headers", "recent", "tools", "preludes", "indexes", "timings"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_MAGIC = b"jitcache" + bytes([VERSION])
_HEADER_BYTES = len(_MAGIC) + 32


class Store(Protocol):
    """Somewhere that records can be read from."""

    def get(self, kind: Kind, key: str) -> bytes | None:
        """A record's content, or None if it is missing or damaged. Never raises."""


class MalformedRecord(ValueError):
    """A record's content does not follow its grammar."""


def make_key(fields: Iterable[bytes | str]) -> str:
    """The md5 of the fields. Each is hashed with its length, so that different lists cannot join to the same bytes."""
    md5 = hashlib.md5(b"%d" % VERSION, usedforsecurity=False)
    for field in fields:
        data = field.encode("utf-8", "surrogatepass") if isinstance(field, str) else field
        md5.update(len(data).to_bytes(8, "little"))
        md5.update(data)
    return md5.hexdigest()


def is_key(name: str) -> bool:
    return len(name) == 32 and not name.strip("0123456789abcdef")


def _checksum(kind: str, key: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(f"{kind}/{key}\n".encode())
    checksum.update(content)
    return checksum.digest()


def seal(kind: str, key: str, content: bytes) -> bytes:
    """Put `content` in its envelope. The checksum covers the name too, so a file under another name is damaged."""
    return b"".join((_MAGIC, _checksum(kind, key, content), content))


def unseal(kind: str, key: str, data: bytes) -> bytes | None:
    """The content of a record, or None if its envelope is damaged."""
    content = data[_HEADER_BYTES:]
    return content if data[:_HEADER_BYTES] == _MAGIC + _checksum(kind, key, content) else None


def sign(secret: bytes, data: bytes) -> bytes:
    import hmac

    return hmac.digest(secret, data, "sha256")


def is_signed(secret: bytes, data: bytes, signature: bytes) -> bool:
    import hmac

    return hmac.compare_digest(sign(secret, data), signature)


def dump(value: object) -> bytes:
    """Compact JSON. A named tuple becomes an array."""
    return json.dumps(value, separators=(",", ":")).encode()


def parse(content: bytes) -> object:
    """The value of JSON text. Pass it through the functions below to learn its type."""
    try:
        return json.loads(content.decode())
    except (ValueError, RecursionError) as problem:
        raise MalformedRecord(str(problem)) from None


def expect(value: object, kind: type[T]) -> T:
    """`value`, which must be of this type."""
    if type(value) is not kind:
        raise MalformedRecord(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def expect_each(values: Iterable[object], *kinds: type) -> None:
    """Check that each value is of one of these types. This loops in C, since a snapshot has thousands of values."""
    if unexpected := set(map(type, values)).difference(kinds):
        raise MalformedRecord(f"expected {kinds[0].__name__}, found {unexpected.pop().__name__}")


def expect_mapping(value: object, *kinds: type) -> dict[str, Any]:
    """A JSON object whose values are of these types."""
    mapping = expect(value, dict)
    expect_each(mapping.values(), *kinds)
    return mapping


def expect_records(value: object, record: type[R], *columns: tuple[type, ...]) -> list[R]:
    """An array of arrays, as tuples of the class `record`. Each column lists the types that one field may have."""
    rows = expect(value, list)
    if rows:
        expect_each(rows, list)
        if set(map(len, rows)) != {len(columns)}:
            raise MalformedRecord(f"expected rows of {len(columns)} items")
        for values, kinds in zip(zip(*rows, strict=True), columns, strict=True):
            expect_each(values, *kinds)
    return list(map(tuple.__new__, repeat(record), rows))


def expect_paths(texts: Iterable[str]) -> None:
    """Check that the system would take each text as a path. Its calls raise ValueError for any other."""
    try:
        if b"\0" in os.fsencode("".join(texts)):
            raise MalformedRecord("a path holds a NUL")
    except UnicodeEncodeError as problem:
        raise MalformedRecord(str(problem)) from None


def expect_key(value: object) -> str:
    """A key, which is safe to use as a file's name."""
    key = expect(value, str)
    if not is_key(key):
        raise MalformedRecord(f"{key!r} is not a key")
    return key
