"""Builds the package's kernels into a bundle, which goes into the wheel beside their source."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# A cubin also runs on the later GPUs of its major version, and the PTX of a virtual arch on all later GPUs.
ARCHS = ["sm_80", "sm_90", "compute_90"]
INSTANCES = ["axpy<float>", "axpy<double>"]


class BuildWithKernels(build_py):
    def run(self):
        super().run()
        if self.editable_mode:  # A checkout has no bundle, and compiles its kernels when they are first used.
            return
        package = Path(self.build_lib, "axpy")
        # The author's own settings of jitcache, such as default flags, must not decide what is shipped.
        ours = [name for name in os.environ if name.startswith(("JITCACHE_", "PYCUDA_")) and name != "JITCACHE_NVCC"]
        environ = {name: value for name, value in os.environ.items() if name not in ours}
        with tempfile.TemporaryDirectory() as cache:
            jitcache = [sys.executable, "-m", "jitcache", "--cache-dir", cache]
            instances = [f"--name-expression={name}" for name in INSTANCES]
            build = ["build", package / "axpy.cu", "--arch", *ARCHS, *instances]
            for command in (build, ["export", package / "kernels.zip"]):
                subprocess.run([*jitcache, *command], env=environ, check=True)


setup(cmdclass={"build_py": BuildWithKernels})
