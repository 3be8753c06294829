"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import argparse
import inspect
import re
import subprocess

import pytest
from support import ROOT, python

import jitcache
from jitcache import cli
from jitcache.core import config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: The code of these pages launches kernels. That of the others must run with no GPU.
NEED_A_GPU = {
    "README.md",
    "tutorial.md",
    "debugging.md",
    "overruns.md",
    "launching.md",
    "arguments.md",
    "variables.md",
    "arrays.md",
    "graphs.md",
    "host.md",
    "from-pycuda.md",
    "from-load-inline.md",
    "linking.md",
    "torch.md",
    "jax.md",
    "tuning.md",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=[pytest.mark.gpu] * (p.name in NEED_A_GPU))
        for p in PAGES
        if blocks(p, "python")
    ],
)
def test_the_code_of_a_page_runs(page, tmp_path, cache, framework):
    if page.name == "ci.md":
        framework("torch")
    program = tmp_path / "page.py"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    program.write_text("\n".join(blocks(page, "python")))
    arch = "sm_90" if page.name == "ci.md" else None
    done = python("import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path, JITCACHE_ARCH=arch)
    for printed in re.findall(r"(?ms)^```python\n(?:(?!^```).)*^```\n\n```text\n(.*?)^```$", page.read_text()):
        assert printed in done.stdout


def test_the_workflow_passes_actionlint(program):
    (workflow,) = blocks(ROOT / "docs/ci.md", "yaml")
    done = subprocess.run([program("actionlint"), "-"], input=workflow, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_the_reference_covers_every_name_setting_and_command():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    flags = [
        action.option_strings[0]
        for sub in commands.choices.values()
        for action in sub._actions[1:]
        if action.option_strings
    ]
    fields = [name for name in inspect.signature(jitcache.Artifact).parameters if name != "recipe"]
    code = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/reference.md").read_text()))
    words = set(re.findall(r"[\w-]+", code))
    assert [
        name for name in (*jitcache.__all__, *config.VARIABLES, *commands.choices, *flags, *fields) if name not in words
    ] == []
