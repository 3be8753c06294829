"""Generated kernels come from a bundle, on a machine with no compiler and another installation of jitcache."""

import shutil
import subprocess
import sys

import pytest
import standin
from support import HIDE_NVCC, HIDE_NVRTC, ROOT, cli

PROGRAM = """
from jitcache import curandom, elementwise, gpuarray, scan
a = curandom.rand(8)
gpuarray.sum(a[::2] * 1j)
elementwise.ElementwiseKernel("float *x", "x[i] = 1", "mine")(a)
scan.InclusiveScanKernel("f", "a + b")(a)
"""
KERNELS = ["curandom_rand", "gpuarray_multiply", "gpuarray_sum", "mine", "scan_tiles"]


@pytest.mark.parametrize("way", ["run", "record"])
def test_from_a_bundle(way, cache, tmp_path):
    bundle, recording, log, site = (tmp_path / name for name in ("kernels.zip", "kernels.jsonl", "calls", "site"))

    def run(program, cwd, **variables):
        log.write_text("")
        variables = standin.environment(log) | {name: str(value) for name, value in variables.items()}
        return subprocess.run([sys.executable, "-c", program], env=variables, cwd=cwd, capture_output=True, text=True)

    if way == "run":
        run(PROGRAM, tmp_path, STANDIN_CAPABILITY=80)
        done = run(PROGRAM, tmp_path)
    else:
        run(PROGRAM, tmp_path, JITCACHE_RECORD=recording, JITCACHE_CACHE_DIR=tmp_path / "other")
        done = cli("warm", recording, "--arch", "sm_80", "sm_90", cwd=tmp_path)
    assert done.returncode == cli("export", bundle).returncode == 0, done.stderr
    shutil.copytree(ROOT / "jitcache", site / "jitcache")
    elsewhere = {**HIDE_NVCC, "PYTHONPATH": site, "JITCACHE_CACHE_DIR": tmp_path / "empty"}
    assert (
        "ToolchainError: The generated kernel curandom_rand is not available"
        in run(HIDE_NVRTC + PROGRAM, site, **elsewhere).stderr
    )
    for prefix, required in ((HIDE_NVRTC, ""), (HIDE_NVRTC, "1"), ("", "1")):
        done = run(prefix + PROGRAM, site, **elsewhere, JITCACHE_READONLY_DIRS=bundle, JITCACHE_REQUIRE_HIT=required)
        assert done.returncode == 0, done.stderr
        assert [call["kernel"] for call in standin.calls("launch", log=log)] == KERNELS
    added = f"{HIDE_NVRTC}import jitcache; jitcache.add_bundle({str(bundle)!r})\n"
    for settings in ({}, {"PYCUDA_DEFAULT_NVCC_FLAGS": "-O3", "PYCUDA_DISABLE_CACHE": ""}, {"JITCACHE_DEBUG": 1}):
        done = run(added + PROGRAM, site, **elsewhere, **settings, STANDIN_CAPABILITY=86)
        assert done.returncode == 0, done.stderr
        assert [call["kernel"] for call in standin.calls("launch", log=log)] == KERNELS
