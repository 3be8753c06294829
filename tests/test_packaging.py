"""Installed outside the checkout, from a wheel, an sdist or a git URL, the package does its main job."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import standin
from support import HIDE_NVCC, ROOT, SAXPY, environment

OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
MAIN_JOB = f"""
import os, pathlib, sys, numpy, jitcache
from jitcache.runtime.launcher import COMPILED
assert pathlib.Path(jitcache.__file__).is_relative_to(sys.argv[1]), jitcache.__file__
assert pathlib.Path(jitcache.__file__).with_name("py.typed").exists()
x = numpy.ones(8, "f4")
for _ in range(2):
    jitcache.SourceModule({SAXPY!r}).get_function("saxpy")(2, jitcache.In(x), None, 8, block=8)
jitcache.gpuarray.sum(jitcache.gpuarray.ones(8, "c8") * 2)  # This needs each of the package's headers.
os.environ["JITCACHE_DEBUG"] = "1"  # This needs its PTX.
jitcache.SourceModule({SAXPY!r}).get_function("saxpy")(2, jitcache.In(x), None, 8, block=8)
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
    variables = os.environ | ({} if has_compiler else {"CC": "/nonexistent/cc"})
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, sources[kind], env=variables)
    variables = standin.environment(log) | {"PYTHONPATH": str(site)}
    # An editable install of the checkout must not lend its extension to the copy.
    alone = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]"
    assert run(sys.executable, "-c", alone + MAIN_JOB, site, cwd=tmp_path, env=variables) == f"{has_compiler}\n"
    assert [call["kernel"] for call in standin.calls("launch", log=log)] == [
        "saxpy",
        "saxpy",
        "gpuarray_multiply",
        "gpuarray_sum",
        "saxpy",
    ]
    assert run(site / "bin/jitcache", "--version", env=variables).startswith("jitcache 0.")


def test_the_demo_says_that_it_did_not_launch():
    output = run(sys.executable, ROOT / "examples/saxpy.py", env=environment(CUDA_VISIBLE_DEVICES=""))
    assert "cold build" in output and "(memory, sm_90)" in output and "was not launched" in output


USE_THE_EXAMPLE = """
import importlib.util, numpy, axpy
from jitcache import gpuarray
assert not importlib.util.find_spec("nvidia") and "site-packages" in axpy.__file__
for dtype in ("f4", "f8"):
    y = gpuarray.to_gpu(numpy.ones(1000, dtype))
    axpy.axpy(2.0, gpuarray.to_gpu(numpy.arange(1000, dtype=dtype)), y)
    print(y.get()[-1])
"""
#: What jitcache needs when it runs. NVIDIA's compilers are not among these.
DEPENDENCIES = ["cuda.bindings", "cuda.pathfinder", "numpy", "platformdirs", "pytools"]


@pytest.fixture(scope="module")
def users_python(sources, tmp_path_factory):
    """Runs a program in a new environment that has the wheels of jitcache and of the example, and no compiler."""
    home = tmp_path_factory.mktemp("user")
    project = shutil.copytree(ROOT / "examples/wheel", home / "project", ignore=shutil.ignore_patterns("build"))
    authors = environment(PYCUDA_DEFAULT_NVCC_FLAGS="-DAUTHORS_OWN", PYCUDA_DISABLE_CACHE="1")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", home, project, env=authors)
    shutil.rmtree(project)
    run(sys.executable, "-m", "venv", "--without-pip", home / "venv")
    (site,) = home.glob("venv/lib/python*/site-packages")
    wheels = [home / "axpy-1.0-py3-none-any.whl", sources["wheel"]]
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, *wheels)
    for name in DEPENDENCIES:
        folder, link = Path(importlib.util.find_spec(name).origin).parent, site / name.replace(".", "/")
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(folder)

    def use(variables):
        variables = {**variables, **HIDE_NVCC, "PYTHONPATH": "", "JITCACHE_LOG": "info"}
        command = [home / "venv/bin/python", "-c", USE_THE_EXAMPLE]
        return subprocess.run(command, env=variables, cwd=home, capture_output=True, text=True)

    return use


USERS_SETTINGS = {"PYCUDA_DISABLE_CACHE": "1", "PYCUDA_DEFAULT_NVCC_FLAGS": "-O3", "JITCACHE_SECRET": "the user's"}


@pytest.mark.parametrize("variables", [{}, USERS_SETTINGS])
@pytest.mark.parametrize(
    ("capability", "used"), [((8, 6), "cubin for sm_80"), ((9, 0), "cubin for sm_90"), ((12, 0), "ptx for compute_90")]
)
def test_the_example_wheel_needs_no_compiler(capability, used, variables, users_python, tmp_path):
    done = users_python(standin.environment(tmp_path / "calls", capability=capability) | variables)
    assert done.returncode == 0, done.stderr
    assert f"the {used}" in done.stderr or (capability, variables) == ((9, 0), {})
    launched = [call["kernel"] for call in standin.calls("launch", log=tmp_path / "calls")]
    assert [symbol[:9] for symbol in launched] == ["_Z4axpyIf", "_Z4axpyId"]


def test_the_example_wheel_on_too_old_a_gpu(users_python):
    done = users_python(standin.environment(capability=(7, 5)))
    assert re.search(
        r"ToolchainError: This GPU is sm_75 \(.+\), and axpy.cu was shipped only for sm_80, compute_90, sm_90\.\n",
        done.stderr,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("variables", [{}, USERS_SETTINGS, {"JITCACHE_DEBUG": "1"}])
def test_the_example_wheel_launches(variables, users_python):
    done = users_python(os.environ | variables)
    assert done.stdout == "1999.0\n1999.0\n", done.stderr
