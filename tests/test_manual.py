"""`make docs` fails on each kind of mistake, and finds new pages and names. This builds a small stand-in project."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, write

PACKAGE = '''
__version__ = "1"
__all__ = ["Child"]

class _Base:
    def inherited(self):
        """Takes `x<1>`."""

class Child(_Base):
    """{docstring}"""
'''
README = """# Front

| page |
| --- |
| [Second](docs/z.md) |

{links}
"""


@pytest.fixture
def build_manual(request, tmp_path):
    try:
        import myst_parser  # noqa: F401
    except ImportError:
        (pytest.fail if request.config.getoption("--require-services") else pytest.skip)("the docs extra is missing")

    def build(links, docstring):
        settings = (ROOT / "docs/conf.py").read_text()
        write(tmp_path / "docs/conf.py", settings + '\nMODULES = {"jitcache": ""}\n')
        shutil.copy(ROOT / "docs/api.md", tmp_path / "docs")
        write(tmp_path / "jitcache/__init__.py", PACKAGE.format(docstring=docstring))
        write(tmp_path / "README.md", README.format(links=links))
        write(tmp_path / "docs/z.md", "# Z\n\n## A `part`\n\n[Up](../README.md#front), [all](../examples)\n")
        for page in ("CHANGELOG.md", "docs/reference.md", "docs/unlisted.md", "examples/one.py"):
            write(tmp_path / page, "# Title\n")
        command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "--conf-dir", "docs", ".", "out"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return build


def test_new_pages_and_names_appear(build_manual, tmp_path):
    done = build_manual("[a](docs/z.md#a-part) [b](#front) [c](examples/one.py)", "Fine.")
    assert done.returncode == 0, done.stderr
    front = (tmp_path / "out/index.html").read_text()
    assert front.index("docs/z.html") < front.index("docs/api.html") < front.index("docs/unlisted.html")
    api = (tmp_path / "out/docs/generated/jitcache.html").read_text()
    assert 'id="jitcache.Child.inherited"' in api and "x&lt;1&gt;" in api and "_Base" not in api


def test_each_mistake_is_reported(build_manual):
    targets = ["docs/lost.md", "docs/z.md#lost-there", "#lost-here", "examples/lost.py", "lost-folder"]
    done = build_manual(" ".join(f"[text]({target})" for target in targets), "An `open quote.")
    assert done.returncode == 1
    for words in ("docs/lost", "lost-there", "lost-here", "lost.py", "lost-folder", "docstring of jitcache.Child"):
        assert words in done.stderr
