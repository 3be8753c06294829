"""Installed outside the checkout, from a wheel, an sdist or a git URL, the package does its main job."""

import os
import shutil
import subprocess
import sys

import pytest
import standin
from support import ROOT, SAXPY

MAIN_JOB = f"""
import pathlib, sys, numpy, jitcache
from jitcache.runtime.launcher import COMPILED
assert pathlib.Path(jitcache.__file__).is_relative_to(sys.argv[1]), jitcache.__file__
assert pathlib.Path(jitcache.__file__).with_name("py.typed").exists()
x = numpy.ones(8, "f4")
for _ in range(2):
    jitcache.SourceModule({SAXPY!r}).get_function("saxpy")(2, jitcache.In(x), None, 8, block=8)
jitcache.gpuarray.sum(jitcache.gpuarray.ones(8, "c8") * 2)  # This needs each of the package's headers.
print(COMPILED)
"""


def run(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    home = tmp_path_factory.mktemp("sources")
    project = home / "project"
    shutil.copytree(ROOT / "jitcache", project / "jitcache", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"],
    ):
        run("git", *command, cwd=project)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", home, project)
    return {"wheel": next(home.glob("*.whl")), "sdist": next(home.glob("*.tar.gz")), "git": f"git+{project.as_uri()}"}


@pytest.mark.parametrize(("kind", "has_compiler"), [("wheel", True), ("sdist", True), ("git", True), ("sdist", False)])
def test_an_installed_copy_builds_and_launches(kind, has_compiler, sources, tmp_path):
    site, log = tmp_path / "site", tmp_path / "calls"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    variables = os.environ | ({} if has_compiler else {"CC": "/nonexistent/cc"})
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, sources[kind], env=variables)
    variables = standin.environment(log) | {"PYTHONPATH": str(site)}
    # An editable install of the checkout must not lend its extension to the copy.
    alone = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]"
    assert run(sys.executable, "-c", alone + MAIN_JOB, site, cwd=tmp_path, env=variables) == f"{has_compiler}\n"
    assert [call["kernel"] for call in standin.calls("launch", log=log)] == [
        "saxpy",
        "saxpy",
        "gpuarray_multiply",
        "gpuarray_sum",
    ]
    assert run(site / "bin/jitcache", "--version", env=variables).startswith("jitcache 0.")


def test_the_demo_says_that_it_did_not_launch():
    from support import environment

    output = run(sys.executable, ROOT / "examples/saxpy.py", env=environment(CUDA_VISIBLE_DEVICES=""))
    assert "cold build" in output and "(memory, sm_90)" in output and "was not launched" in output
