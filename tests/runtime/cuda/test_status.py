"""The driver's constants that jitcache writes out, against cuda.bindings."""

import pytest
from cuda.bindings import driver as cu
from cuda.bindings import runtime

from jitcache import errors
from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.status import STICKY, Status, error_class
from jitcache.runtime.launcher import COMPILED


def test_each_status_has_the_drivers_value():
    theirs = {
        name.removeprefix("CUDA_").removeprefix("ERROR_"): int(code) for name, code in cu.CUresult.__members__.items()
    }
    theirs.setdefault("INSUFFICIENT_DRIVER", int(runtime.cudaError_t.cudaErrorInsufficientDriver))
    ours = {name: value for name, value in vars(Status).items() if name.isupper()}
    assert len(set(ours.values())) == len(ours)
    if cu.CUDA_VERSION < 13010:  # Older bindings do not have the latest statuses.
        ours = {name: value for name, value in ours.items() if name in theirs or name != "EXTERNAL_DEVICE"}
    assert ours == {name: theirs[name] for name in ours}


def test_the_class_of_each_error():
    released = {
        errors.MemoryError: {2},
        errors.ToolchainError: {34, 35, 36, 100, 209, 221, 222, 223, 803, 804},
        errors.RuntimeError: {46, 304, 802, 999},
        errors.LaunchError: {701, 703, 720, 912},
        errors.KernelError: STICKY,
    }
    assert {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911} == STICKY
    for status in range(1, 1000):
        assert error_class(status) is next((kind for kind in released if status in released[kind]), errors.LogicError)


def test_other_constants():
    assert (api.EVENT_DISABLE_TIMING, api.STREAM_LEGACY) == (
        cu.CUevent_flags.CU_EVENT_DISABLE_TIMING,
        cu.CU_STREAM_LEGACY,
    )


@pytest.mark.skipif(not COMPILED, reason="the compiled path is not built")
def test_the_c_extensions_constants():
    from jitcache.runtime import _fast

    theirs = {"CU_STREAM_LEGACY": cu.CU_STREAM_LEGACY}
    for kind in (cu.CUresult, cu.CUpointer_attribute, cu.CUlaunchAttributeID):
        theirs |= kind.__members__
    ours = {name: value for name, value in vars(_fast).items() if name.startswith("CU")}
    assert ours and ours == {name: int(theirs[name]) for name in ours}
