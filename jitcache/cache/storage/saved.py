"""The file that `Artifact.save` writes.

file     = "jitcache artifact " version "\\n" key record
version  = decimal digits
key      = the result key, as 32 hex digits
record   = an entry in its envelope: see `format` and `entry`

The file may be published, so it leaves out the compiler's messages, which quote the source and its paths.
"""

from __future__ import annotations

import re

from jitcache.cache.storage import entry, format
from jitcache.core.binary import BuildResult
from jitcache.errors import UsageError

VERSION = 1
MAGIC = b"jitcache artifact "
_KEY_BYTES = 32


def encode(result: BuildResult) -> bytes:
    key = result.key if format.is_key(result.key) else format.make_key([result.key])
    record = format.seal("entries", key, entry.encode(result.binary._replace(log=""), {}))
    return b"%s%d\n%s%s" % (MAGIC, VERSION, key.encode(), record)


def decode(data: bytes, name: str) -> BuildResult:
    """The result in a file that errors call `name`. Raises `UsageError`."""
    if not data.startswith(MAGIC):
        raise UsageError(f"{name} is not a file that Artifact.save wrote. For a bare binary, use jitcache.load.")
    header = re.match(rb"(\d{1,9})\n", data[len(MAGIC) : len(MAGIC) + 10])
    if header and int(header[1]) > VERSION:
        raise UsageError(
            f"{name} is refused: its format is version {int(header[1])}, and this jitcache reads {VERSION}. "
            "Upgrade jitcache."
        )
    rest = data[len(MAGIC) + header.end() :] if header and header[1] == b"%d" % VERSION else b""
    key = rest[:_KEY_BYTES].decode("latin-1")
    content = format.unseal("entries", key, rest[_KEY_BYTES:])
    if (binary := entry.decode(content)) is None:
        cause = "it fails its checksum, so it is damaged or cut short" if content is None else "it is malformed"
        raise UsageError(f"{name} is refused: {cause}. Copy it again, or save the artifact again.")
    return BuildResult(binary, key, "disk")
