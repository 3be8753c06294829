"""The workflow of docs/ci.md, from a CPU runner to a GPU runner that has another toolkit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import standin
from support import HIDE_NVCC, ROOT, SAXPY, build_elsewhere, cli, environment, python, script, wrapper, write

PAGE = (ROOT / "docs/ci.md").read_text()
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def block(language):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```$", PAGE)[1]


def run_job(name, folder, variables):
    """Run a job's own commands with its variables, in a checkout that has the page's test file."""
    job = re.search(rf"(?ms)^  {name}:\n(.*?)(?=^  \w|\Z)", block("yaml"))[1]
    own = dict(re.findall(r'(?m)^      (JITCACHE_\w+): "?([^"\n]+)', job))
    commands = re.findall(r"(?m)^(?:      - run: | {10})((?:JITCACHE_\S+ )?(?:pytest|jitcache ).*)", job)
    for program in ("pytest", "jitcache"):
        script(folder / "bin" / program, f'exec {sys.executable} -m {program} "$@"')
    write(folder / "test_kernels.py", block("python"))
    env = variables | own | {"JITCACHE_CACHE_DIR": str(folder / "cache"), "JITCACHE_SECRET": "secret"}
    env["PATH"] = f"{folder / 'bin'}{os.pathsep}{env['PATH']}"
    return subprocess.run(["sh", "-ec", "\n".join(commands)], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("gpu", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def test_the_workflow(gpu, tmp_path, framework):
    framework("torch")
    built = run_job("build", tmp_path / "cpu", environment(**NO_GPU))
    assert built.returncode == 0 and "2 passed" in built.stdout, built.stdout + built.stderr
    write(tmp_path / "gpu/kernels.zip", (tmp_path / "cpu/kernels.zip").read_bytes())
    nvcc = wrapper(tmp_path / "toolkit/nvcc", before=f"touch {tmp_path}/ran")
    variables = environment() if gpu == "real" else standin.environment(tmp_path / "calls", capability=(8, 0))
    tested = run_job("test", tmp_path / "gpu", variables | {"JITCACHE_NVCC": nvcc})
    assert tested.returncode == 0 and "2 passed" in tested.stdout, tested.stdout + tested.stderr
    assert not (tmp_path / "ran").exists()
    assert gpu == "real" or len(standin.calls("load", log=tmp_path / "calls")) == 3


@pytest.mark.parametrize("way", ["in place", "imported"])
def test_a_required_hit_compares_a_bundles_headers_but_not_its_compiler(way, tmp_path, cache):
    header, source = write(tmp_path / "inc/v.h", "#define V 1"), '#include "v.h"\n' + SAXPY
    options = {"include_dirs": [header.parent]}
    other = {"JITCACHE_NVCC": wrapper(tmp_path / "nvcc", flags="--use_fast_math"), "JITCACHE_REQUIRE_HIT": 1}
    key = build_elsewhere(source, **options).key
    assert build_elsewhere(source, env=other, **options).error == "CacheMissError"  # This is no bundle.
    assert cli("export", tmp_path / "k.zip").returncode == 0
    other["JITCACHE_CACHE_DIR"] = tmp_path / "empty"
    if way == "imported":
        assert cli("import", tmp_path / "k.zip", **other).returncode == 0
    else:
        other["JITCACHE_READONLY_DIRS"] = tmp_path / "k.zip"
    found = build_elsewhere(source, env=other, **options)
    assert (found.key, found.processes) == (key, 0)
    assert build_elsewhere(source, env=other | {"JITCACHE_REQUIRE_HIT": None}, **options).origin == "compiled"
    write(header, "#define V 2\n__global__ void more() {}")
    missed = build_elsewhere(source, env=other, **options)
    assert missed.error == "CacheMissError" and "v.h" in missed.message


WITHOUT_GPU = f"""
import pickle, numpy as np, jitcache
module = jitcache.SourceModule({SAXPY!r} + "template <class T> __global__ void k(T *) {{}}")
assert module.get_function("k")[np.int8].kernel.name == "k<signed char>"
saxpy = pickle.loads(pickle.dumps(jitcache.load(module.artifact).get_function("saxpy")))
try:
    saxpy(1, None, None, 0, block=1)
except jitcache.ToolchainError as error:
    print("launch:", error)
"""


def test_only_a_launch_needs_a_gpu():
    assert "launch: " in python(WITHOUT_GPU, JITCACHE_ARCH="sm_90", **NO_GPU).stdout
    assert "no arch was given" in python(WITHOUT_GPU, check=False, **NO_GPU).stderr
    broken = standin.run("import jitcache; jitcache.SourceModule('', arch='sm_90')", init=803)
    assert "SYSTEM_DRIVER_MISMATCH" in broken.stderr


TUNED = """
import sys, jitcache
source = "__constant__ float step; template <class T, int N> __global__ void add(T *y) { y[threadIdx.x] += step * M; }"
tuned = jitcache.autotune(source, "add<float, {N}>", {"N": [1, 2, 3], "M": [1, 2]}, lambda config, y: {"block": 2})
tuned.variables["step"] = 1
"""
ON_META = """
import torch, jitcache.torch
tuned(y=torch.empty(8, device="meta"))
typed = jitcache.SourceModule("__constant__ float taps[2]; __device__ int *p; template <class T> __global__ void k(T *) {}")
typed.variables["taps"], typed.variables["p"] = torch.empty(2, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
assert typed.get_function("k").instance_for(torch.empty(2, device="meta")).kernel.name == "k<float>"
unset = jitcache.autotune(source, "add<float, 1>", {"M": [1]}, lambda config, y: {"blocks": 2})
for step in (None, 1):
    try:
        if step:
            unset.variables["step"] = step
        unset(torch.empty(8, device="meta"))
    except jitcache.Error as error:
        print(error)
tiles = jitcache.SourceModule('#include <cuda.h>\\n__global__ void k(const __grid_constant__ CUtensorMap map) {}')
tiles.get_function("k")(jitcache.TensorMap(torch.empty(64, 64, device="meta"), (8, 8)), block=1)
for wrong in (lambda: tuned(torch.empty(8, dtype=torch.int32, device="meta")),
              lambda: tiles.get_function("k")(jitcache.TensorMap(torch.empty(64, 64, device="meta"), (8, 3)), block=1)):
    try:
        wrong()
    except jitcache.ArgumentError as error:
        print(error)
"""
ON_GPU = """
from standin.tuning import emulate
emulate()
tuned(jitcache.gpuarray.zeros(8, "f"))
print([trial.error for trial in tuned.trials])
"""


def test_a_tuned_kernel_on_meta_tensors_builds_all_that_tuning_needs(tmp_path, cache, framework):
    framework("torch")
    unset, keyword, dtype, box = python(TUNED + ON_META, JITCACHE_ARCH="sm_90", **NO_GPU).stdout.splitlines()
    assert "has no value" in unset and "unknown keyword 'blocks'" in keyword
    assert "needs float32 elements" in dtype and "multiple of 16 bytes" in box
    assert cli("export", tmp_path / "k.zip").returncode == 0
    places = {"JITCACHE_CACHE_DIR": str(tmp_path / "empty"), "JITCACHE_READONLY_DIRS": str(tmp_path / "k.zip")}
    done = python(TUNED + ON_GPU, **standin.environment(Path(os.devnull)) | HIDE_NVCC | places)
    assert done.stdout == f"{[None] * 6}\n"


def test_jax_traces_a_call_with_no_gpu_and_refuses_to_run_it(framework):
    framework("jax")
    program = """
import jax
x = jax.numpy.ones(8)
print(jax.eval_shape(lambda x: jitcache.jax.call(tuned, y=x), x).shape)
jitcache.jax.call(tuned, x).block_until_ready()"""
    done = python(TUNED + program, check=False, JITCACHE_ARCH="sm_90", JAX_PLATFORMS="cpu", **NO_GPU)
    assert done.stdout == "(8,)\n" and "JAX is running this function on the CPU" in done.stderr, done.stderr


def test_a_meta_tensor_without_the_import_points_to_it(framework):
    framework("torch")
    program = f"""import torch, jitcache
x = torch.empty(4, device="meta")
jitcache.SourceModule({SAXPY!r}, arch="sm_90").get_function("saxpy")(1, x, x, 4, block=4)"""
    for done in (python(program, check=False, **NO_GPU), standin.run(program)):
        assert "ArgumentError" in done.stderr and "import jitcache.torch first" in done.stderr
