"""The commands that manage the cache folder. They touch only jitcache's own files."""

from __future__ import annotations

import contextlib
import os
import re
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from jitcache.building.parts import complete_all
from jitcache.cache.manifest import reasons
from jitcache.cache.publishing import Publisher
from jitcache.cache.storage import bundle, entry, eviction, timings
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.eviction import StoredRecord
from jitcache.cache.storage.tiers import tiers_for
from jitcache.cache.unpack import import_bundle
from jitcache.cli.output import Report, Table, counted, size_text
from jitcache.core import config, log, scratch
from jitcache.core.binary import Binary
from jitcache.core.cxx.parameter import Param
from jitcache.core.durations import format_duration
from jitcache.core.kernel import Kernel
from jitcache.errors import UsageError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _store(args: Namespace) -> DiskStore:
    store = tiers_for(args.cache_dir, config.Settings(config.settings().environ, disable_cache=False)).local
    if store is None or not store.is_trusted():
        raise UsageError("there is no cache folder that can be used. Name one with --cache-dir or JITCACHE_CACHE_DIR.")
    if os.path.isfile(store.folder):
        raise UsageError(
            f"{store.folder} is a file, not a cache folder. "
            "To look inside a bundle, first run: jitcache import BUNDLE --cache-dir NEW_FOLDER"
        )
    return store


def _entries(store: DiskStore, start: str = "") -> Iterator[tuple[StoredRecord, Binary, dict[str, Any]]]:
    for item in sorted(eviction.scan(store.base), reverse=True):
        wanted = item.kind == "entries" and item.key.startswith(start)
        if wanted and (content := store.peek(item.kind, item.key)) and (binary := entry.decode(content)):
            yield item, binary, entry.description(content)


def _summary(item: StoredRecord, binary: Binary, description: dict[str, Any]) -> dict[str, Any]:
    return {
        "key": item.key,
        "source": description.get("name"),
        "arch": binary.arch,
        "target": binary.target,
        "compiler": binary.compiler,
        "bytes": item.size,
        "last_used": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(item.used)),
        "kernels": list(binary.kernels),
    }


def _tunings(store: DiskStore) -> Iterator[dict[str, Any]]:
    for item in sorted(eviction.scan(store.base), reverse=True):
        if item.kind == "timings" and (result := timings.decode(store.peek(item.kind, item.key), timings.StoredResult)):
            seconds = min((trial.seconds for trial in result.trials if trial.seconds is not None), default=0.0)
            about = {"key": item.key, "kernel": result.kernel, "gpu": result.gpu, "arguments": result.arguments}
            yield about | {"trials": len(result.trials), "best": result.fingerprints[0].config, "seconds": seconds}


def listing(args: Namespace) -> Report:
    store = _store(args)
    found = [_summary(*parts) for parts in _entries(store)]
    rows = [
        (e["key"][:12], e["arch"], e["target"], size_text(e["bytes"]), e["last_used"], ", ".join(e["kernels"]))
        for e in found
    ]
    table = Table(("key", "arch", "target", "size", "last used", "kernels"), rows)
    parts: list[Table | str] = [table if found else f"{store.folder} holds no binaries"]
    if tunings := list(_tunings(store)):
        lines = [
            (
                t["key"][:12],
                t["kernel"],
                t["gpu"],
                t["arguments"],
                t["trials"],
                " ".join(map("=".join, t["best"].items())),
                format_duration(t["seconds"]),
            )
            for t in tunings
        ]
        parts += ["", Table(("key", "tuned kernel", "GPU", "arguments", "trials", "best", "time"), lines)]
    return Report({"entries": found, **({"timings": tunings} if tunings else {})}, parts)


def _without(item: Kernel | Param, *fields: str) -> dict[str, Any]:
    return {name: value for name, value in item._asdict().items() if name not in fields}


def details(args: Namespace) -> Report:
    found = list(_entries(_store(args), args.key.lower()))
    if len(found) != 1:
        problem = f"{len(found)} keys start" if found else "no key starts"
        raise UsageError(f"{problem} with {args.key!r}. `jitcache list` shows the keys.")
    _, binary, description = found[0]
    data = _summary(*found[0]) | {
        name: description.get(name, []) for name in ("options", "defines", "name_expressions")
    }
    data["headers"] = [*description.get("headers", ()), *description.get("files", ())]
    facts = [
        (name.replace("_", " "), " ".join(v) if isinstance(v, list) else v)
        for name, v in data.items()
        if v and name != "kernels"
    ]
    kernels = binary.kernels.values()
    data["kernels"] = [
        {
            **_without(k, "writes", "accesses"),
            "signature": k.signature,
            "overrun_check": bool(k.accesses),
            "params": [_without(p, "layout") for p in k.params],
        }
        for k in kernels
    ]
    rows = [
        (k.signature, k.registers, k.shared_bytes, k.local_bytes, k.spill_bytes, "yes" if k.accesses else "no")
        for k in kernels
    ]
    table = Table(("kernel", "registers", "shared", "local", "spills", "overrun check"), rows)
    return Report(data | {"log": binary.log}, [Table((), facts), "", table, *filter(None, [binary.log])])


def stats(args: Namespace) -> Report:
    store = _store(args)
    items = list(eviction.scan(store.base))
    kinds, size = Counter(item.kind for item in items), sum(item.size for item in items)
    data = {"folder": store.folder, "entries": kinds["entries"], "manifests": kinds["manifests"], "files": len(items)}
    rows = [*data.items(), ("size", f"{size_text(size)} of {size_text(store.max_size)}")]
    return Report({**data, "bytes": size, "max_bytes": store.max_size}, [Table((), rows)])


def verify(args: Namespace) -> Report:
    store = _store(args)
    items = [item for item in eviction.scan(store.base) if item.kind != "sources"]
    damaged = [item.path for item in items if store.peek(item.kind, item.key) is None and os.path.lexists(item.path)]
    for path in damaged if args.repair else ():
        scratch.remove(path)
    left = [path for path in damaged if os.path.lexists(path)]
    summary = f"{counted(len(items), 'file')} checked: {len(damaged)} damaged, {len(damaged) - len(left)} removed"
    fix = "cannot be removed" if args.repair else "is ignored by builds; `jitcache verify --repair` removes it"
    data = {"checked": len(items), "damaged": damaged, "removed": len(damaged) - len(left)}
    return Report(data, [summary], [f"{path} is damaged, and {fix}" for path in left])


def _remove(store: DiskStore, max_size: int, used_since: float) -> Report:
    try:
        chosen = eviction.prune(store.base, store.file_mode, max_size, used_since) if os.path.isdir(store.base) else []
    except OSError as problem:
        raise UsageError(f"the cache folder {store.folder} cannot be changed: {problem.strerror}") from None
    removed = [item for item in chosen if not os.path.lexists(item.path)]
    size, stuck = sum(item.size for item in removed), len(chosen) - len(removed)
    return Report(
        {"removed": len(removed), "bytes": size},
        [f"removed {counted(len(removed), 'file')}, {size_text(size)}"],
        [f"{counted(stuck, 'file')} in {store.folder} could not be removed"] if stuck else [],
    )


def prune(args: Namespace) -> Report:
    store = _store(args)
    try:
        max_size = config.parse_size(args.max_size) if args.max_size else store.max_size
    except ValueError as problem:
        raise UsageError(f"--max-size {args.max_size} is not valid: {problem}") from None
    age = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw])", args.older_than or "")
    if args.older_than is not None and not age:
        raise UsageError(f"--older-than {args.older_than} is not valid: write an age such as 30d, 12h or 90m")
    return _remove(store, max_size, time.time() - float(age[1]) * _SECONDS[age[2]] if age else 0)


def clear(args: Namespace) -> Report:
    store = _store(args)
    report = _remove(store, 0, 0)
    scratch.remove(os.path.join(store.base, "usage"))
    for folder, _, _ in os.walk(store.base, topdown=False):
        if re.fullmatch(r"\.|[a-z]+(/[0-9a-f]{2})?", os.path.relpath(folder, store.base)):
            with contextlib.suppress(OSError):  # Only empty folders go.
                os.rmdir(folder)
    return report


def export(args: Namespace) -> Report:
    secret = config.settings().secret
    store = _store(args)
    for name in complete_all(store, config.settings()):
        log.warn(
            f"this bundle lacks {name}, which was only compiled a kernel at a time and cannot be compiled whole now. "
            "Build it with jitcache.build, or export where its files and nvcc are as they were."
        )
    private: set[str] = set()
    count = bundle.export(Publisher(store, private.add).records(), args.bundle, secret)
    for path in sorted(private):
        log.warn(
            f"a machine with no compiler cannot get the binaries that read {path} from this bundle, because a bundle "
            "holds no absolute paths. Include it by a relative name, with its folder in include_dirs."
        )
    recent = (store.peek(item.kind, item.key) for item in eviction.scan(store.base) if item.kind == "recent")
    for name in filter(None, map(reasons.name_if_no_manifest, filter(None, recent))):
        log.warn(f"a machine with no compiler cannot get {name} from this bundle, because {reasons.NEEDS_COMPILER}")
    data = {"bundle": args.bundle, "entries": count, "bytes": os.path.getsize(args.bundle), "signed": bool(secret)}
    return Report(
        data, [f"wrote {counted(count, 'binary', 'binaries')} to {args.bundle}{', signed' if secret else ''}"]
    )


def import_(args: Namespace) -> Report:
    store = _store(args)
    count = import_bundle(args.bundle, store, config.settings().secret)
    return Report(
        {"bundle": args.bundle, "entries": count}, [f"added {counted(count, 'binary', 'binaries')} to {store.folder}"]
    )
