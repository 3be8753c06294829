"""Finding cuRAND. Its numbers are tested in tests/gpu."""

from support import write

from jitcache.arrays import curand
from jitcache.core import config
from jitcache.toolchain import discovery


def test_the_header_of_cuda_12s_wheel_is_found(monkeypatch, tmp_path):
    header = write(tmp_path / "nvidia/curand/include/curand_kernel.h", "")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(discovery, "find_toolkit_file", lambda *_: None)
    assert curand.find_header(config.settings()) == str(header)
