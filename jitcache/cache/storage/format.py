"""Keys, and the envelope round every record. A record is one file of the cache.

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
| `preludes` | the md5 of a source's start and its flags | that start, preprocessed: see `cache.header_cache` |
| `indexes` | the md5 of a preprocessed header | its declarations: see `toolchain.trimming.index` |
| `parts` | a result key, or one made from it | what stands for a binary that is not whole: see `building.part_store` |
| `timings` | the md5 of what was timed or tuned | a trial of one kernel, or the result of a tuning: see `timings` |
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from typing import Annotated, Literal, Protocol, get_args

#: The version of keys, records and the folder's layout.
VERSION = 1

Kind = Literal["entries", "ptx", "manifests", "headers", "recent", "tools", "preludes", "indexes", "parts", "timings"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_MAGIC = b"jitcache" + bytes([VERSION])
_HEADER_BYTES = len(_MAGIC) + 32


class Store(Protocol):
    """Somewhere that records can be read from."""

    def get(self, kind: Kind, key: str) -> bytes | None:
        """A record's content, or None if it is missing or damaged. Never raises."""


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


def version_refusal(found: object, known: int) -> str:
    """Why a file in a later format is refused."""
    return f"its format is version {found}, and this jitcache reads {known}. Upgrade jitcache"


def sign(secret: bytes, data: bytes) -> bytes:
    import hmac

    return hmac.digest(secret, data, "sha256")


def is_signed(secret: bytes, data: bytes, signature: bytes) -> bool:
    import hmac

    return hmac.compare_digest(sign(secret, data), signature)


def are_paths(texts: list[str]) -> bool:
    """Whether the system would take each text as a path. Its calls raise ValueError for any other."""
    try:
        return b"\0" not in os.fsencode("".join(texts))
    except UnicodeEncodeError:
        return False


#: Text in a record that is safe to use as a path, and a key, which is safe to use as a file's name.
PathText = Annotated[str, are_paths]
Key = Annotated[str, lambda names: all(map(is_key, names))]
