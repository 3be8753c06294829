"""Shipped kernels run, with no compiler."""

import pytest
from support import HIDE_NVCC, HIDE_NVRTC, SAXPY, cli, python

import jitcache
from jitcache import driver

pytestmark = pytest.mark.gpu

ADD_BUNDLE = f"{HIDE_NVRTC}import jitcache; jitcache.add_bundle('kernels.zip')\n"
USERS = {**HIDE_NVCC, "PYCUDA_DISABLE_CACHE": "1", "PYCUDA_DEFAULT_NVCC_FLAGS": "-O3"}
LAUNCH = f"""
from jitcache import gpuarray
module, y = jitcache.SourceModule({SAXPY!r}), gpuarray.ones(4, "f4")
module.get_function("saxpy")(2, y, y, 4, block=4)
print(module.artifact.target, y.get()[0])
"""
TUNE = """
import jitcache
from jitcache import gpuarray
source = "template <int N, class T> __global__ void add(T *y, int n) { for (int i = threadIdx.x; i < n; i += N) y[i] += 1; }"
add = jitcache.autotune(source, "add<{N}>", {"N": [1, 32, 256]}, lambda config, *_: {"block": config["N"]})
y = gpuarray.zeros(SIZE, "f4")
add(y, y.size)
print(gpuarray.sum(y * 2).get(), add.best, [trial.seconds for trial in add.trials])
"""


@pytest.mark.parametrize("kind", ["cubin", "fatbin", "ptx"])
def test_a_substitute(kind, cache, tmp_path):
    major, minor = driver.Device(0).compute_capability()
    own = f"sm_{major}{minor}"
    arch = {"cubin": f"{own}a" if major >= 9 else f"sm_{major}0", "fatbin": ["compute_75", own], "ptx": "compute_75"}
    jitcache.build(SAXPY, arch=arch[kind])
    assert cli("export", tmp_path / "kernels.zip").returncode == 0
    assert python(ADD_BUNDLE + LAUNCH, cwd=tmp_path, **USERS).stdout == f"{kind} 3.0\n"


def test_a_tuning_and_array_kernels(cache, tmp_path):
    authors = python("SIZE = 10_000" + TUNE).stdout
    assert cli("export", tmp_path / "kernels.zip").returncode == 0
    assert python(ADD_BUNDLE + "SIZE = 10_000" + TUNE, cwd=tmp_path, **USERS).stdout == authors
    retuned = python(ADD_BUNDLE + "SIZE = 50_000" + TUNE, cwd=tmp_path, **USERS)
    assert retuned.stdout.startswith("100000.0 {'N': 256} ") and "None" not in retuned.stdout and not retuned.stderr


def test_a_saved_artifact(tmp_path):
    jitcache.build(SAXPY, target="fatbin").save(tmp_path / "saxpy")
    saxpy, y = jitcache.load(tmp_path / "saxpy").get_function("saxpy"), jitcache.gpuarray.ones(4, "f4")
    saxpy(2, y, y, 4, block=4)
    assert y.get().tolist() == [3] * 4
    with pytest.raises(jitcache.ArgumentError, match="needs float32"):
        saxpy(2, y, jitcache.gpuarray.ones(4, "f8"), 4, block=4)
