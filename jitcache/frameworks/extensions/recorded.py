"""Building an extension again from its line in a recording, without loading it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jitcache.building.arguments import CacheDir
from jitcache.building.artifact import Artifact, artifact_of
from jitcache.core import codec, config
from jitcache.core.binary import BuildResult
from jitcache.errors import Error, UsageError
from jitcache.frameworks.extensions import building
from jitcache.frameworks.extensions.extension import Extension


def build_again(
    fields: Mapping[str, Any], is_quick: bool, archs: Sequence[str], cache_dir: CacheDir
) -> Iterator[tuple[str, Artifact | Error]]:
    """The name and the outcome of a build for each of `archs`. Archs that the program chose itself are kept as well."""
    try:
        extension = codec.convert(Extension, fields)
    except codec.MalformedRecord:
        yield "an extension", UsageError("its line is not one that JITCACHE_RECORD wrote")
        return
    named = [(name,) for name in archs if extension.arch]

    def keep(result: BuildResult, is_quick: bool) -> Artifact:
        return artifact_of(result, started)

    for arch in dict.fromkeys(named if named and extension.native else [*named, tuple(extension.arch)]):
        started, each = time.perf_counter(), extension._replace(arch=arch, native=False)
        try:
            yield extension.name, building.build(each, config.settings(), keep, cache_dir, may_be_quick=is_quick)
        except Error as error:
            yield extension.name, error
