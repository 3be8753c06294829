"""The manifest record. It holds the latest variants of one request, newest first.

    manifest = JSON: [variant]
    variant  = {"key": key, "revision": number, "compiler": text, "log": text, "fallback": bool,
                "flags": {variable: value}, "places": {variable: value}, "variables": {variable: digest or null},
                "lookups": [[question, answer or null]], "pinned": {"roots": {name: path}, "cwd": path} or null,
                "user": snapshot, "tools": snapshot, "headers": key or null, "named": {name: path}}

A variant with no revision has revision 1, and `named` may be missing. In a bundle, a variable's value may be a digest:
see `conditions.concealed`. Members that are not listed here are a later release's, and are kept.
"""

import contextlib
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

from jitcache.cache.manifest import snapshot
from jitcache.cache.manifest.snapshot import Snapshot
from jitcache.cache.storage import format
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.format import (
    MalformedRecord,
    expect,
    expect_key,
    expect_mapping,
    expect_paths,
    expect_records,
)
from jitcache.core.dependencies import Roots

MAX_VARIANTS = 12
#: Raise this when a fix gives some requests other result keys. Where there is a compiler, a variant of an older
#: revision is not trusted: its key is computed again, and a sound entry is still found under it.
REVISION = 3
#: A bundle that a program adds is used whatever compiler is installed, if its variants have at least this revision.
#: Raising it would make the users of every shipped package compile.
LEAST_SHIPPED_REVISION = 2


class Variant(NamedTuple):
    """The conditions under which a request gave one result key."""

    key: str
    revision: int
    #: `compiler`, `log` and `fallback` are copied from `KeyMaterial`.
    compiler: str
    log: str
    fallback: bool
    #: `flag_variables` and `path_variables` are copied from `CacheQuery`.
    flag_variables: Mapping[str, str]
    path_variables: Mapping[str, str]
    #: The digest of each variable that a wrapper script mentions, or None if it was unset.
    script_variables: Mapping[str, str | None]
    tool_searches: Sequence[tuple[str, str | None]]
    #: If the binary holds paths, the roots and the working directory that it was built with.
    pinned: tuple[Roots, str] | None
    user_files: Snapshot
    tools: Snapshot
    #: The key of the `headers` record with the snapshot of the system's headers, if any were read.
    system_headers: str | None
    #: `CacheQuery.named_folders`, from which a bundle's paths can start.
    named_folders: Roots
    #: The JSON members that this release does not know.
    unknown: Mapping[str, Any]


def encode(variant: Variant) -> dict[str, Any]:
    """A variant as a JSON value."""
    return {
        **variant.unknown,
        "key": variant.key,
        "revision": variant.revision,
        "compiler": variant.compiler,
        "log": variant.log,
        "fallback": variant.fallback,
        "flags": dict(variant.flag_variables),
        "places": dict(variant.path_variables),
        "variables": dict(variant.script_variables),
        "lookups": variant.tool_searches,
        "pinned": variant.pinned and {"roots": dict(variant.pinned[0]), "cwd": variant.pinned[1]},
        "user": variant.user_files._asdict(),
        "tools": variant.tools._asdict(),
        "headers": variant.system_headers,
        **({"named": dict(variant.named_folders)} if variant.named_folders else {}),
    }


def _decode_pinned(value: object) -> tuple[Roots, str]:
    pinned = expect(value, dict)
    return expect_mapping(pinned.get("roots"), str), expect(pinned.get("cwd"), str)


def _decode(value: object) -> Variant:
    members = expect(value, dict)

    def take(name: str) -> object:
        if name not in members:
            raise MalformedRecord(f"a variant lacks {name!r}")
        return members.pop(name)

    tool_searches = expect_records(take("lookups"), tuple, (str,), (str, NoneType))
    expect_paths(question for question, _ in tool_searches)
    return Variant(
        key=expect_key(take("key")),
        revision=expect(members.pop("revision", 1), int),
        compiler=expect(take("compiler"), str),
        log=expect(take("log"), str),
        fallback=expect(take("fallback"), bool),
        flag_variables=expect_mapping(take("flags"), str),
        path_variables=expect_mapping(take("places"), str),
        script_variables=expect_mapping(take("variables"), str, NoneType),
        tool_searches=tool_searches,
        pinned=None if (pinned := take("pinned")) is None else _decode_pinned(pinned),
        user_files=snapshot.decode(take("user")),
        tools=snapshot.decode(take("tools")),
        system_headers=None if (headers := take("headers")) is None else expect_key(headers),
        named_folders=expect_mapping(members.pop("named", {}), str),
        unknown=members,
    )


def decode_manifest(content: bytes | None) -> list[Variant]:
    """The variants in a manifest, without those that are malformed."""
    variants = []
    with contextlib.suppress(MalformedRecord):
        for value in expect(format.parse(content), list) if content else ():
            with contextlib.suppress(MalformedRecord):
                variants.append(_decode(value))
    return variants


def _identity(variant: Variant) -> object:
    """What tells variants apart. Their stamps do not."""
    files = [[file[:3] for file in part.files] for part in (variant.user_files, variant.tools)]
    variables = (variant.flag_variables, variant.path_variables, variant.script_variables)
    return variant.key, files, variables, list(variant.tool_searches), variant.pinned


def add_variants(store: DiskStore | None, manifest_key: str, new: Sequence[Variant]) -> bool:
    """Put variants at the front of a manifest, and return whether it was written.

    If two writers race, one of them loses its variant. That costs a later build one preprocessor run.
    """
    if store is None:
        return False
    replaced = list(map(_identity, new))
    others = [old for old in decode_manifest(store.get("manifests", manifest_key)) if _identity(old) not in replaced]
    return store.put("manifests", manifest_key, format.dump([*map(encode, [*new, *others][:MAX_VARIANTS])]))
