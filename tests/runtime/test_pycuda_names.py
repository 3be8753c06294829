"""The rest of PyCUDA's `driver` and `tools`, and the names that are left out."""

import importlib
import warnings

import numpy as np
import pytest
import standin
from standin.kernels import module

import jitcache
from jitcache import LogicError, driver, gpuarray, tools
from jitcache.core import config


@standin.isolated
def test_devices_and_tools():
    device = driver.Device(1)
    assert (device.name(), device.warp_size, device.compute_capability()) == ("Stand-in GPU", 32, (9, 0))
    assert device.get_attributes()[driver.device_attribute.MAX_BLOCK_DIM_Z] == 64
    with pytest.raises(LogicError, match="0 to 1"):
        driver.Device(2)
    make = tools.context_dependent_memoize(lambda size: [size])
    outer, inner = make(1), []
    assert make(1) is outer is not make(2)
    warnings.simplefilter("ignore")  # pytest does not know the mark here.

    @tools.mark_cuda_test
    def marked():
        inner.append(make(1))

    marked()
    assert inner[0] is not outer is not make(1)
    assert len(standin.calls("destroy_context")) == 1
    assert [tools.dtype_to_ctype(t) for t in ("f4", np.uint32, gpuarray.vec.int2)] == ["float", "unsigned", "int2"]


@standin.isolated
def test_modules_from_files_and_buffers(tmp_path):
    image, heard = module().artifact.image, []
    (tmp_path / "m.cubin").write_bytes(image)
    for loaded in (driver.module_from_file(str(tmp_path / "m.cubin")), driver.module_from_buffer(bytearray(image))):
        loaded.get_function("take_i16")(np.int16(3), block=1)
    assert [call["params"] for call in standin.calls("launch")] == [[b"\3\0"]] * 2
    with pytest.raises(jitcache.Error):
        driver.module_from_buffer(b"garbage", message_handler=lambda ok, log, errors: heard.append((ok, bool(errors))))
    assert heard == [(False, True)]


def test_the_debugging_switch(monkeypatch):
    monkeypatch.setattr(config, "debugging", False)
    driver.CUDA_DEBUGGING = True
    assert config.debugging is True
    driver.set_debugging(False)
    assert config.debugging is driver.CUDA_DEBUGGING is False


@pytest.mark.parametrize(
    ("where", "name", "advice"),
    [
        ("elementwise", "get_linear_combination_kernel", "mul_add"),
        ("driver", "matrix_to_texref", "texture object"),
        ("tools", "DebugMemoryPool", "DeviceMemoryPool"),
    ],
)
def test_what_is_left_out_says_what_to_use(where, name, advice):
    home = importlib.import_module(f"jitcache.{where}")
    left_out = getattr(home, name)
    with pytest.raises(jitcache.Error, match=f"{where}.{name} is not provided.*{advice}"):
        left_out()
    assert not hasattr(home, "no_such_name")


def test_import_star_leaves_the_builtin_errors_alone():
    names = {}
    exec("from jitcache.driver import *", names)
    assert {"Function", "module_from_file", "LogicError"} <= set(names)
    assert not {"RuntimeError", "MemoryError"} & set(names)
    assert (driver.RuntimeError, driver.MemoryError) == (jitcache.RuntimeError, jitcache.MemoryError)
    assert set(driver.__all__) <= set(dir(driver))


def test_importing_driver_loads_no_compiler_and_no_cache():
    heavy = ("jitcache.building", "jitcache.cache", "jitcache.toolchain")
    result = standin.run(f"import sys, jitcache.driver; print(set({heavy}) & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr
