"""The `jitcache` command. It exits with 0 for success, 1 for a failure, and 2 for a wrong command line."""

from __future__ import annotations

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence

from jitcache import __version__
from jitcache.building.options import TARGETS
from jitcache.cli import building, doctor, stored
from jitcache.cli.output import Report, show
from jitcache.core.config import BACKENDS
from jitcache.errors import Error

__all__ = ["main"]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--json", action="store_true", help="print one JSON object")
    common.add_argument("--cache-dir", metavar="DIR", help="the cache folder (default: JITCACHE_CACHE_DIR)")
    parser = argparse.ArgumentParser(
        "jitcache", description="Build CUDA kernels, and manage their cache.", parents=[common]
    )
    parser.add_argument("--version", action="version", version=f"jitcache {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], Report], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary.capitalize() + ".", parents=[common])
        sub.set_defaults(run=run)
        return sub

    command("doctor", doctor.run, "check the compilers, the driver, the GPUs and the settings")
    build = command("build", building.build, "build source files into the cache")
    build.add_argument("files", metavar="FILE", nargs="+")
    warm = command("warm", building.warm, "build what JITCACHE_RECORD wrote down")
    warm.add_argument("recording", metavar="RECORDING")
    for sub in (build, warm):
        sub.add_argument("--arch", action="append", help="one or more archs; each gets a build of its own")
        sub.add_argument("-j", "--jobs", type=_positive, metavar="N", help="builds at a time (default: one a core)")
    build.add_argument("-o", "--output", metavar="OUT", help="a file for one binary, or a folder for several")
    build.add_argument(
        "--target", choices=TARGETS, help="default: OUT's extension, else cubin; a fatbin holds every arch"
    )
    build.add_argument("--backend", choices=BACKENDS)
    build.add_argument("-I", dest="include_dirs", action="append", default=[], metavar="DIR")
    build.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]")
    build.add_argument("-l", dest="libraries", action="append", default=[], metavar="LIBRARY", help="for a library")
    build.add_argument("--options", metavar="FLAGS", help="the compiler's own flags, as in --options='--use_fast_math'")
    build.add_argument("--name-expression", action="append", default=[], metavar="EXPR", help="instantiate a template")
    build.add_argument("--no-extern-c", action="store_true")
    command("list", stored.listing, "list the cached binaries, most recently used first")
    command("show", stored.details, "describe one cached binary").add_argument(
        "key", metavar="KEY", help="a key, or its start"
    )
    command("stats", stored.stats, "say how much the cache holds")
    verify = command("verify", stored.verify, "check every cached file against its checksum")
    verify.add_argument("--repair", action="store_true", help="remove the damaged files")
    prune = command("prune", stored.prune, "remove the least recently used files, and leftovers")
    prune.add_argument("--max-size", metavar="SIZE", help="as in 500MB (default: JITCACHE_MAX_SIZE)")
    prune.add_argument(
        "--older-than", metavar="AGE", help="also remove what was not used for this long, as in 30d or 12h"
    )
    command("clear", stored.clear, "remove everything that jitcache cached")
    command("export", stored.export, "write the cache to a bundle").add_argument("bundle", metavar="BUNDLE.zip")
    command("import", stored.import_, "add a bundle to the cache").add_argument("bundle", metavar="BUNDLE.zip")
    return parser


def _joined(arguments: Sequence[str]) -> list[str]:
    """Join `--arch` to the archs after it, and `--options` to its flags. argparse cannot tell where either ends."""
    words: list[str] = []
    for word in arguments:
        last = words[-1] if words else ""
        if last in ("--arch", "--options"):
            words[-1] += "=" + word
        elif last.startswith("--arch=") and re.fullmatch(r"(?i)(?:sm|compute)?_?[\d.]+[af]?|native", word):
            words[-1] += "," + word
        else:
            words.append(word)
    return words


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these `arguments`, by default the process's, and return its exit status."""
    args = _parser().parse_args(
        _joined(sys.argv[1:] if arguments is None else arguments), argparse.Namespace(json=False, cache_dir=None)
    )
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"jitcache: warning: {message}", file=sys.stderr)
            try:
                report: Report = args.run(args)
            except Error as error:
                report = Report({"error": str(error)}, failures=[str(error)])
        show(report, args.json)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `jitcache list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 1 if report.failures else 0
