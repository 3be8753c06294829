"""The GPU tests of arrays and generated kernels, run on the stand-in, with their kernels compiled for the CPU."""

import subprocess
import sys

import pytest
import standin
from support import ROOT


@pytest.mark.parametrize("name", ["arrays", "generated"])
def test_on_the_stand_in(name):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--require-gpu", "-p", "standin.host"]
    command.append(f"tests/gpu/test_{name}.py")
    done = subprocess.run(command, env=standin.environment("/dev/null"), cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert " passed" in done.stdout
