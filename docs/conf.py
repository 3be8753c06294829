"""Sphinx's settings. `make docs` takes the repository's root as the source folder, so links work as on a git host."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.autodoc.mock import mock
from sphinx.util.docutils import SphinxRole

import jitcache

#: The modules of the API reference, each with its public names that `__all__` leaves out.
MODULES = {
    "jitcache": "MemoryError RuntimeError",
    "jitcache.jax": "",
    "jitcache.cpp_extension": "",
    "jitcache.compiler": "",
    "jitcache.driver": "CUDA_DEBUGGING MemoryError RuntimeError",
    "jitcache.gpuarray": "all any max min sum",
    "jitcache.tools": "",
    "jitcache.elementwise": "",
    "jitcache.reduction": "",
    "jitcache.scan": "",
    "jitcache.cumath": "",
    "jitcache.curandom": "",
    "jitcache.characterize": "",
}

project, release = "jitcache", jitcache.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 6
myst_ref_domains = ["std"]  # A link to a Python name would be broken on a git host.

default_role = "name"
add_module_names = False
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 100
napoleon_numpy_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # Or the parameter `async_` would lose its underscore.
autodoc_preserve_defaults = True
autodoc_mock_imports = ["jax", "torch"]
autodoc_default_options = {
    "members": True,
    "special-members": "__call__",
    "inherited-members": "object, int, tuple, Enum, Sequence",  # From all bases but these.
}

#: The dotted name under which each public object is described, by its `id`. The first module that has it wins.
_homes: dict[int, str] = {}


def _entry(name: str, value: object) -> tuple[str, str]:
    """The section for a public object, and the directive that describes it."""
    if not isinstance(value, type):
        if callable(value):
            return "Functions", f".. autofunction:: {name}\n"
        return "Variables", f".. autodata:: {name}\n   :no-value:\n"
    if issubclass(value, BaseException):
        return "Errors and warnings", f".. autoexception:: {name}\n   :no-inherited-members:\n"
    return "Classes", f".. autoclass:: {name}\n" + "   :undoc-members:\n" * issubclass(value, Enum)


def _api_page(module: str) -> Iterator[str]:
    with mock(autodoc_mock_imports):
        imported = import_module(module)
    names = sorted({*imported.__all__, *MODULES[module].split()}, key=str.lower)
    values = {name: getattr(imported, name) for name in names}
    for name in sorted(names, key=lambda name: name != getattr(values[name], "__name__", name)):  # Aliases go last.
        if callable(values[name]):
            _homes.setdefault(id(values[name]), f"{module}.{name}")
    sections = {title: [] for title in ("Functions", "Classes", "Errors and warnings", "Variables", "Other names")}
    for name, value in values.items():
        home = _homes.get(id(value), f"{module}.{name}")
        alias = "Other names", f"- ``{name}`` is :py:obj:`{home}`."
        title, entry = _entry(name, value) if home == f"{module}.{name}" else alias
        sections[title].append(entry)
    yield f"{module}\n{'=' * len(module)}\n\n.. py:module:: {module}\n\n{imported.__doc__}\n"
    yield from ("\n".join([title, "-" * len(title), "", *entries]) for title, entries in sections.items() if entries)


def _examples_page(root: Path) -> Iterator[str]:
    for folder, title, patterns in (
        ("examples", "Examples\n========", ["*.*"]),
        ("examples/wheel", "A package\n---------", ["*.toml", "*.py", "axpy/*.*"]),
    ):
        yield f"\n.. _../{folder}:\n\n{title}\n"  # Links to the folder find this label.
        for path in sorted(path for pattern in patterns for path in (root / folder).glob(pattern)):
            yield f"- :download:`{path.relative_to(root / folder)} </{path.relative_to(root)}>`"


def write_generated_pages(app: Sphinx) -> None:
    folder = app.srcdir / "docs/generated"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for module in MODULES:
        (folder / f"{module}.rst").write_text("\n".join(_api_page(module)))
    (folder / "examples.rst").write_text("\n".join(_examples_page(app.srcdir)))


def add_contents(app: Sphinx, docname: str, source: list[str]) -> None:
    """List the pages in the order of the README's table, followed by any that it lacks."""
    if docname == root_doc:
        listed = re.findall(r"(?m)^\| \[[^]]+\]\((docs/[^)#]+)\.md\)", source[0])
        rest = sorted(name for name in app.env.found_docs if re.fullmatch("docs/[^/]+", name))
        pages = [*dict.fromkeys(listed + rest), "docs/generated/examples", "CHANGELOG"]
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```"])
    elif docname == "docs/api":
        source[0] += "\n".join(["\n```{toctree}", ":maxdepth: 1", *(f"generated/{name}" for name in MODULES), "```"])


class Name(SphinxRole):
    """Backticks in a docstring: code, which is also a link if it is a public name."""

    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        code = nodes.literal(self.rawtext, self.text)
        return [pending_xref("", code, refdomain="py", reftype="obj", reftarget=self.text, **self.env.ref_context)], []


def find_in_other_modules(app: Sphinx, env: BuildEnvironment, node: pending_xref, text: nodes.Element) -> Any:
    """Link a name that is given without its module, unless it is a plain word that could be a parameter."""
    target = node["reftarget"]
    if node.get("refdomain") != "py" or (re.fullmatch("[a-z]+", target) and target not in jitcache.__all__):
        return None
    python = env.get_domain("py")
    targets = (f"{module}.{target}" for module in MODULES)
    links = (python.resolve_xref(env, node.get("refdoc"), app.builder, "obj", name, node, text) for name in targets)
    return next(filter(None, links), None)


def adapt_docstring(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """Prepare two forms that napoleon would misread."""
    if lines and what in ("property", "attribute", "data") and re.match("[^`]*: |.*`: ", lines[0]):
        lines[0] = f": {lines[0]}"  # The text before the first colon is taken for a type, so give an empty one.
    in_list = False  # A class lists the keywords and errors of its instances under a line such as "A call raises:".
    for index, line in enumerate(lines):
        if not line.startswith(" "):
            in_list = line.startswith("A call ") and line.endswith(":")
        elif in_list:
            lines[index] = re.sub(r"^    (\w+): ", r"    - `\1`: ", line).replace(8 * " ", 6 * " ", 1)


def skip_plain_call(app: Sphinx, what: str, name: str, obj: Any, skip: bool, options: Any) -> bool | None:
    """Leave out a `__call__` that has no docstring of its own. Its class describes the call."""
    return True if name == "__call__" and obj.__doc__ in (None, type.__call__.__doc__) else None


def show_public_bases(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """Name the nearest bases of a class that are public, or Python's own."""
    if isinstance(obj, type) and what in ("class", "exception"):
        public = [
            base for base in obj.__mro__[1:-1] if id(base) in _homes or not base.__module__.startswith("jitcache")
        ]
        nearest = [base for base in public if not any(base in other.__mro__[1:] for other in public)]
        names = [_homes.get(id(base), f"{base.__module__}.{base.__name__}") for base in nearest]
        if names:
            lines[:0] = ["Bases: " + ", ".join(f":py:class:`~{name}`" for name in names), ""]


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.format == "html":
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.add_role("name", Name())
    app.connect("builder-inited", write_generated_pages)
    app.connect("source-read", add_contents)
    app.connect("autodoc-skip-member", skip_plain_call)
    app.connect("autodoc-process-docstring", adapt_docstring, priority=100)  # Before napoleon.
    app.connect("autodoc-process-docstring", show_public_bases)
    app.connect("missing-reference", find_in_other_modules)
    app.connect("build-finished", write_index)
