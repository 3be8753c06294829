"""The commands `build` and `warm`."""

from __future__ import annotations

import importlib.util
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jitcache.building import gpu, recording
from jitcache.building.artifact import Artifact
from jitcache.building.batches.many import BuildManyError, build_many
from jitcache.building.options import TARGETS
from jitcache.cli.output import Report, Table, counted
from jitcache.core.durations import format_duration
from jitcache.errors import Error, UsageError
from jitcache.toolchain import arch as archs
from jitcache.toolchain import options


def _archs(args: Namespace) -> tuple[str, ...]:
    return archs.parse(args.arch, gpu.device_arch) if args.arch else ()


def _run(
    names: list[str], requests: list[dict[str, Any]], args: Namespace, done: Iterable[tuple[str, Artifact | Error]] = ()
) -> tuple[list[Artifact | None], Report]:
    """Build the requests, and report on them and on the builds that are `done`."""
    results: list[Artifact | None]
    try:
        results, errors = [*build_many([{**r, "cache_dir": args.cache_dir} for r in requests], jobs=args.jobs)], {}
    except BuildManyError as failed:
        results, errors = failed.results, failed.errors
    for name, outcome in done:
        if isinstance(outcome, Error):
            errors[len(results)] = outcome
        names, results = [*names, name], [*results, None if isinstance(outcome, Error) else outcome]
    builds: list[dict[str, Any]] = []
    for index, (name, artifact) in enumerate(zip(names, results, strict=True)):
        if artifact is None:
            builds.append({"source": name, "error": str(errors[index])})
        else:
            fields = {
                field: getattr(artifact, field)
                for field in ("key", "arch", "target", "origin", "miss_reason", "seconds")
            }
            builds.append({"source": name, **fields, "kernels": list(artifact.kernels)})
    rows = [
        (b["source"], b["arch"], b["target"], b["key"][:12], b["origin"], format_duration(b["seconds"]))
        for b in builds
        if "key" in b
    ]
    compiled = sum(b.get("origin") == "compiled" for b in builds)
    summary = (
        f"{counted(len(builds), 'build')}: {compiled} compiled, {len(rows) - compiled} cached, {len(errors)} failed"
    )
    table = Table(("source", "arch", "target", "key", "from", "time"), rows)
    failures = list(dict.fromkeys(f"{names[index]}: {error}" for index, error in errors.items()))
    return results, Report({"builds": builds}, [table, summary], failures)


def _output_paths(args: Namespace, names: list[str], results: list[Artifact | None]) -> list[str | None]:
    output: str = args.output
    if len(results) == 1 and not (os.path.isdir(output) or output.endswith(os.sep)):
        return [output if results[0] else None]
    return [
        os.path.join(output, f"{Path(name).stem}.{a.arch.replace(',', '-')}.{a.target.replace('library', 'so')}")
        if a
        else None
        for name, a in zip(names, results, strict=True)
    ]


def build(args: Namespace) -> Report:
    extension = Path(args.output or "").suffix[1:]
    target = args.target or (extension if extension in TARGETS else "library" if extension == "so" else "cubin")
    named = _archs(args)
    each: list[Any] = [named] if target in ("fatbin", "library") and named else [*named] or [None]
    files = list(dict.fromkeys(args.files))
    # All the files make one library.
    sources: dict[str, Any] = {files[0]: [*map(Path, files)]} if target == "library" else {f: Path(f) for f in files}
    if args.output and len(sources) * len(each) > 1:
        if extension in TARGETS or os.path.isfile(args.output):
            raise UsageError(
                f"-o names one file, and there are {len(files) * len(each)} builds. Name a folder, or make a .fatbin."
            )
        if len({Path(file).stem for file in files}) < len(files):
            raise UsageError("two sources have the same name, so -o would write one over the other. Build them apart.")
    shared = {
        "target": target,
        "backend": args.backend,
        "options": args.options,
        "include_dirs": args.include_dirs,
        "defines": {name: value if equals else 1 for name, equals, value in (d.partition("=") for d in args.defines)},
        "name_expressions": args.name_expression,
        "no_extern_c": args.no_extern_c,
        "libraries": args.libraries,
    }
    names = [name for name in sources for _ in each]
    requests = [{"source": source, "arch": arch, **shared} for source in sources.values() for arch in each]
    results, report = _run(names, requests, args)
    failures = list(report.failures)
    for path, artifact, row in zip(
        _output_paths(args, names, results) if args.output else (), results, report.data["builds"], strict=False
    ):
        if path and artifact:
            try:
                if any(
                    os.path.exists(path) and os.path.exists(file) and os.path.samefile(path, file) for file in files
                ):
                    raise OSError(0, "it is the source")
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_bytes(artifact.image)
                row["output"] = path
            except OSError as problem:
                failures.append(f"{path} cannot be written: {problem.strerror}")
    return report._replace(failures=failures)


def _for_archs(request: dict[str, Any], named: tuple[str, ...]) -> list[dict[str, Any]]:
    """A recorded request for each of the archs `named`. An arch that the program chose itself is kept as well."""
    request = dict(request)
    native, recorded = request.pop("native"), list(request["arch"] or ())
    ordinary = len(recorded) == 1 and re.fullmatch(r"sm_\d+", recorded[0]) and not request["code"]
    if (
        not named
        or not ordinary
        or any(option.flag in options.ARCH_FLAGS for option in options.parse(request["options"]))
    ):
        return [request]
    return [{**request, "arch": [name]} for name in dict.fromkeys(named if native else (*named, *recorded))]


def _warm_extensions(
    lines: list[dict[str, Any]], named: tuple[str, ...], args: Namespace
) -> Iterator[tuple[str, Artifact | Error]]:
    if not importlib.util.find_spec("torch"):
        yield "extensions", UsageError("the recording has torch extensions, and torch is not installed")
        return
    from jitcache.frameworks.extensions import recorded

    for line in {repr(line): line for line in lines}.values():
        yield from recorded.build_again(line["extension"], line["is_quick"], named, args.cache_dir)


def warm(args: Namespace) -> Report:
    lines = list(recording.read(args.recording))
    if not lines:
        raise UsageError(
            f"the recording {args.recording} is empty. Run the program with JITCACHE_RECORD set to write it."
        )
    named = _archs(args)
    extensions = [line for line in lines if isinstance(line, dict) and "extension" in line]
    others = (line for line in lines if isinstance(line, dict) and "extension" not in line)
    wanted = (request for line in others for request in _for_archs(line, named))
    requests = list({repr(sorted(request.items())): request for request in wanted}.values())
    names = [r["source"].name if isinstance(r["source"], Path) else f"source {n}" for n, r in enumerate(requests, 1)]
    _, report = _run(names, requests, args, _warm_extensions(extensions, named, args) if extensions else ())
    unread = [str(line) for line in lines if not isinstance(line, dict)]
    return Report({**report.data, "unreadable": unread}, report.parts, [*unread, *report.failures])
