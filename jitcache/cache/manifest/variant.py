"""A manifest: a JSON array of the latest variants of one request, newest first. Each is a `Variant` as an object.

In a bundle, a variable's value may be a digest: see `conditions.concealed`.
"""

import contextlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

from jitcache.cache.manifest.snapshot import Snapshot
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.format import Key, PathText
from jitcache.core import codec
from jitcache.core.dependencies import Roots

MAX_VARIANTS = 12
#: Raise this when a fix gives some requests other result keys. Where there is a compiler, a variant of an older
#: revision is not trusted: its key is computed again, and a sound entry is still found under it.
MANIFEST_REVISION = 4
#: A bundle that a program adds is used whatever compiler is installed, if its variants have at least this revision.
#: Raising it would make the users of every shipped package compile.
LEAST_SHIPPED_REVISION = 2


class PinnedPaths(NamedTuple):
    """The roots and the working directory of a build whose binary holds paths."""

    roots: Roots
    cwd: str


class Variant(NamedTuple):
    """The conditions under which a request gave one result key."""

    key: Key
    #: `compiler`, `log` and `fallback` are copied from `KeyMaterial`.
    compiler: str
    log: str
    fallback: bool
    #: `flag_variables` and `path_variables` are copied from `CacheQuery`.
    flag_variables: Annotated[Mapping[str, str], "flags"]
    path_variables: Annotated[Mapping[str, str], "places"]
    #: The digest of each variable that a wrapper script mentions, or None if it was unset.
    script_variables: Annotated[Mapping[str, str | None], "variables"]
    tool_searches: Annotated[Sequence[tuple[PathText, str | None]], "lookups"]
    pinned: PinnedPaths | None
    user_files: Annotated[Snapshot, "user"]
    tools: Snapshot
    #: The key of the `headers` record with the snapshot of the system's headers, if any were read.
    system_headers: Annotated[Key | None, "headers"]
    revision: int = 1
    #: `CacheQuery.named_folders`, from which a bundle's paths can start.
    named_folders: Annotated[Roots, "named"] = MappingProxyType({})
    #: Whether `jitcache import` took it from a bundle.
    is_imported: Annotated[bool, "imported"] = False
    #: The JSON members that a later release added. They are written back as they are.
    unknown: Mapping[str, Any] = {}


def encode_manifest(variants: Sequence[Variant]) -> bytes:
    objects = []
    for variant in variants:
        members = codec.as_object(variant) | {"user": variant.user_files._asdict(), "tools": variant.tools._asdict()}
        members["pinned"] = variant.pinned and variant.pinned._asdict()
        if not variant.named_folders:
            del members["named"]
        if not variant.is_imported:
            del members["imported"]
        objects.append({**members.pop("unknown"), **members})
    return codec.dump(objects)


def decode_manifest(content: bytes | None) -> list[Variant]:
    """The variants in a manifest, without those that are malformed."""
    variants = []
    for members in codec.load_or_none(list[Any], content) or ():
        with contextlib.suppress(codec.MalformedRecord):
            variant = codec.convert(Variant, codec.convert(dict[str, Any], members))
            unknown = members.keys() - codec.as_object(variant)
            variants.append(variant._replace(unknown={name: members[name] for name in unknown}))
    return variants


def _identity(variant: Variant) -> object:
    """The key for removing duplicates. It ignores file times."""
    files = [[file[:3] for file in part.files] for part in (variant.user_files, variant.tools)]
    variables = (variant.flag_variables, variant.path_variables, variant.script_variables)
    return variant.key, files, variables, variant.tool_searches, variant.pinned


def add_variants(store: DiskStore | None, manifest_key: str, new: Sequence[Variant]) -> bool:
    """Put variants at the front of a manifest, and return whether it was written.

    If two writers race, one of them loses its variant. That costs a later build one preprocessor run.
    """
    if store is None:
        return False
    replaced = list(map(_identity, new))
    others = [old for old in decode_manifest(store.get("manifests", manifest_key)) if _identity(old) not in replaced]
    return store.put("manifests", manifest_key, encode_manifest([*new, *others][:MAX_VARIANTS]))
