"""`hasattr` never raises, whatever state an object or the driver is in."""

import importlib
import itertools
import os
import pickle

import numpy as np
import pytest
import standin
from standin.kernels import module

from jitcache import ArgumentError, LaunchError, LogicError, ToolchainError, driver, gpuarray

OTHER_NAMES = ["no_such_name", "warp_size", "gpu_direct_rdma_supported", "__array__", "__cuda_array_interface__", ""]


def probe(*objects):
    for value in objects:
        for name in [*dir(value), *OTHER_NAMES]:
            hasattr(value, name)


def live_objects():
    array, stream, host = gpuarray.zeros((2, 2), "f"), driver.Stream(), np.zeros(4, "f")
    return [
        module(), module().get_function("saxpy"), driver.Device(0), driver.Context.get_current(), stream, driver.Event(),
        array, array.flags, array.gpudata, gpuarray.empty(0, "f"), gpuarray.empty(4, "f").fill(0, stream),
        driver.pagelocked_zeros(1, "f").base, driver.managed_zeros(1, "f").base, driver.aligned_zeros(1, "f").base,
        driver.register_host_memory(host).base, driver.InOut(host), driver.PointerHolderBase(),
    ]  # fmt: skip


@standin.isolated
def test_modules_classes_enums_and_placeholders():
    for name in ("driver", "gpuarray", "tools", "cumath", "curandom", "elementwise", "reduction", "scan", "autoinit"):
        home = importlib.import_module(f"jitcache.{name}")
        probe(home, *(getattr(home, public) for public in home.__all__))
    probe(driver.limit.STACK_SIZE, driver.Memcpy2D, gpuarray.sum, *live_objects())


@standin.isolated
def test_with_no_gpu():
    standin.configure(init=100)
    saxpy = module().get_function("saxpy")
    probe(module(), saxpy, driver.Device.__new__(driver.Device))
    assert not hasattr(saxpy, "num_regs") and not hasattr(saxpy, "handle")
    with pytest.raises(ToolchainError, match="CUDA_VISIBLE_DEVICES") as caught:
        _ = saxpy.num_regs
    assert type(pickle.loads(pickle.dumps(caught.value))) is ToolchainError and caught.value.code == 100


@pytest.mark.parametrize("status", [2, 209, 700, 999])
@standin.isolated
def test_when_the_driver_refuses_the_binary(status):
    standin.configure(refuse=status)
    probe(module().get_function("saxpy"))


@standin.isolated
def test_after_a_context_is_detached():
    context = driver.Device(0).make_context()
    objects = live_objects()
    context.detach()
    probe(*objects)


@standin.isolated
def test_after_a_fault_and_after_a_fork():
    objects = live_objects()
    if not os.fork():
        try:
            probe(*objects)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.wait()[1] == 0
    standin.configure(fault=700)
    module().get_function("nothing")(block=1)
    probe(*objects)
    with pytest.raises(LaunchError, match="must restart"):
        _ = objects[1].handle


@standin.isolated
def test_gpuarrays_that_cannot_answer():
    freed, bad_stream = gpuarray.zeros(4, "f"), gpuarray.zeros(4, "f")
    view = freed[1:]
    freed.gpudata.free()
    bad_stream.stream = "text"
    overlapping = gpuarray.empty(4, {"names": ["a", "b"], "formats": ["f4", "i4"], "offsets": [0, 0]})
    probe(freed, freed.gpudata, bad_stream, overlapping)
    for array, name in itertools.product((freed, freed.T, view), ("ptr", "__cuda_array_interface__")):
        with pytest.raises(LogicError, match="has been freed"):
            getattr(array, name)


@standin.isolated
def test_a_launch_reports_an_interface_that_fails():
    class Wrapper:
        @property
        def __cuda_array_interface__(self):
            return array.__cuda_array_interface__

    array = gpuarray.zeros(4, "f")
    array.gpudata.free()
    with pytest.raises(ArgumentError, match=r"Reading it failed: .* has been freed"):
        module().get_function("take_floats")(Wrapper(), block=1)
    with pytest.raises(LogicError, match="has been freed"):
        driver.memset_d8(Wrapper(), 0, 4)
