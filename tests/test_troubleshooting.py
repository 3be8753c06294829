"""The messages that docs/troubleshooting.md quotes are still the package's own words.

Each code span in a `###` heading is a fragment of one message, with `...` for the parts that vary. Other libraries'
messages are in quotation marks there, and are not checked.
"""

import ast
import functools
import re

import pytest
from support import ROOT

HEADINGS = re.findall(r"(?m)^### (.*)", (ROOT / "docs/troubleshooting.md").read_text())
FRAGMENTS = [fragment for heading in HEADINGS for fragment in re.findall(r"`([^`]+)`", heading)]


def text_of(node):
    """The text of a string or an f-string, with `{}` for each field, or None for any other node."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def strings_in(node):
    """The strings in a syntax tree, except docstrings. The parser has already joined adjacent literals."""
    if isinstance(node, ast.Expr) and text_of(node.value) is not None:
        return
    if text := text_of(node):
        yield text
    # A refused argument's message has "needs" before the first argument of its `ArgumentMismatch`.
    is_mismatch = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "ArgumentMismatch"
    if is_mismatch and node.args and (needs := text_of(node.args[0])):
        yield f"needs {needs}"
    for child in ast.iter_child_nodes(node):
        yield from strings_in(child)


@functools.cache
def package_strings():
    package = ROOT / "jitcache"
    found = [text for path in package.rglob("*.py") for text in strings_in(ast.parse(path.read_bytes()))]
    for path in package.rglob("*.[ch]"):
        found += re.findall(r'"((?:[^"\\\n]|\\.)*)"', path.read_text())
    return found


def occurs(fragment, strings):
    """Whether one string has the fragment's words, with a field of an f-string wherever the fragment has `...`."""
    pattern = re.compile(r"\W*\{\}.*".join(re.escape(part.strip()) for part in fragment.split("...")), re.DOTALL)
    return any(pattern.search(text) for text in strings)


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_a_quoted_message_is_in_the_source(fragment):
    assert occurs(fragment, package_strings()), "Update this heading of docs/troubleshooting.md to the new wording."


def test_the_page_quotes_messages():
    assert len(FRAGMENTS) >= 35


def test_a_reworded_message_is_noticed():
    code = 'def f(n):\n    "the grid is empty"\n    raise Error(f"a block of {n} threads " "is too large")'
    strings = list(strings_in(ast.parse(code)))
    assert occurs("a block of ... threads is too large", strings)
    assert not occurs("a block of ... threads is too big", strings)
    assert not occurs("a block ... is too large", strings)
    assert not occurs("the grid is empty", strings)
