"""A command's output: as JSON, as tables on a terminal, or as plain columns in a pipe."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jitcache.core.log import printable


class Table(NamedTuple):
    #: Empty for a list of names and values.
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


class Report(NamedTuple):
    """What a command returns."""

    #: The output under `--json`.
    data: Mapping[str, Any]
    #: The output otherwise.
    parts: Sequence[str | Table] = ()
    #: These go to stderr, and make the exit status 1.
    failures: Sequence[str] = ()


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def counted(count: int, one: str, many: str | None = None) -> str:
    """A number with its noun, as in `1 file` or `2 files`."""
    return f"{count} {one if count == 1 else many or one + 's'}"


def _print_table(table: Table) -> None:
    rows = [["-" if cell is None else printable(str(cell)).replace("\n", "\\n") for cell in row] for row in table.rows]
    if sys.stdout.isatty():
        from rich import box
        from rich.console import Console
        from rich.table import Column
        from rich.table import Table as RichTable
        from rich.text import Text

        columns = (Column(name, overflow="fold") for name in table.columns or ("", ""))
        drawn = RichTable(
            *columns, box=box.SIMPLE_HEAD, show_header=bool(table.columns), show_edge=False, pad_edge=False
        )
        for row in rows:
            drawn.add_row(*map(Text, row))
        Console().print(drawn)
        return
    rows = [list(table.columns), *rows] if table.columns else rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def show(report: Report, as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if as_json:
        print(json.dumps({"ok": not report.failures, **report.data}, indent=2))
    else:
        for part in report.parts:
            if isinstance(part, str):
                print(printable(part))
            elif part.rows:
                _print_table(part)
    sys.stdout.flush()
    for failure in report.failures:
        print(f"jitcache: {printable(failure)}", file=sys.stderr)
