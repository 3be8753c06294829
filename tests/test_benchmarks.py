"""Each name in `public_api.txt` has a row in `benchmarks/operation_rows.py`, or a reason there for having none."""

import builtins
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent
TABLE = SimpleNamespace(**runpy.run_path(str(HERE.parent / "benchmarks" / "operation_rows.py")))
PUBLIC = set(re.findall(r"(?m)^jitcache\.([\w.]+)", (HERE / "public_api.txt").read_text()))
PATTERNS = [pattern for patterns in TABLE.NOT_TIMED.values() for pattern in patterns]
GUARDED = ("gpuarray", "cumath", "curandom", "driver", "tools", "elementwise", "reduction", "scan", "Function", "Graph")


def is_excused(name):
    return any(re.fullmatch(pattern, name) for pattern in PATTERNS)


def test_each_public_name_is_timed_or_has_a_reason():
    missing = sorted(name for name in PUBLIC - TABLE.timed_names() if not is_excused(name))
    assert not missing, f"add these to ROWS or to NOT_TIMED in benchmarks/operation_rows.py: {missing}"


def test_each_pattern_is_needed():
    untimed = PUBLIC - TABLE.timed_names()
    assert not [pattern for pattern in PATTERNS if not any(re.fullmatch(pattern, name) for name in untimed)]


def test_no_pattern_would_excuse_a_new_name():
    old = {*GUARDED, *(name for name in PUBLIC if name.partition(".")[0] in GUARDED)}
    new = ["novel", *(name + ending for name in old for ending in (".novel", ".Novel", "_novel"))]
    assert not sorted(filter(is_excused, new))


def test_rows_have_names_of_their_own():
    assert len({row.name for row in TABLE.ROWS}) == len(TABLE.ROWS)


@pytest.mark.parametrize("tool", TABLE.TOOLS)
def test_statements_parse_and_use_only_objects_that_have_a_recipe(tool):
    recipes = TABLE.SHARED | TABLE.RECIPES[tool]

    def unknown_in(code):
        own = re.findall(r"(?:^|lambda )(\w+)(?: =|:)", code)
        names = set(TABLE.names_in(code)) - {"n", *own, *TABLE.HELPERS, *dir(builtins)}
        return {each for name in names for each in (unknown_in(recipes[name]) if name in recipes else [name])}

    assert not {name for row in TABLE.ROWS for name in unknown_in(row.statement(tool) or "")}
