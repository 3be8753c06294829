"""`threads=`, `pdl=`, and numbers that are on the device."""

import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths, module
from standin.libraries import Tensor, streams

from jitcache import ArgumentError, LaunchError


@standin.isolated
def test_threads_gives_enough_blocks():
    call = BothPaths("nothing")
    for options, grid, block in (
        ({"threads": 1000}, [4, 1, 1], [256, 1, 1]),
        ({"threads": 1 << 33}, [1 << 25, 1, 1], [256, 1, 1]),
        ({"threads": (33, 8)}, [2, 1, 1], [32, 8, 1]),
        ({"threads": [1, 9, 3]}, [1, 3, 2], [32, 4, 2]),
        ({"threads": (100, 3), "block": 10}, [10, 3, 1], [10, 1, 1]),
        ({"threads": 1025, "cluster": 4}, [8, 1, 1], [256, 1, 1]),
    ):
        launch = call(**{"block": None} | options)
        assert (launch["grid"], launch["block"], call.compiled in (None, True)) == (grid, block, True)
    call.function(threads=(5, 0))
    assert not standin.calls("launch")
    for options, error, message in (
        ({"threads": 5, "grid": 1}, ArgumentError, "both grid= and threads="),
        ({"threads": 1.5}, ArgumentError, "threads must be an int"),
        ({"threads": -1}, LaunchError, "negative"),
        ({"threads": 5, "block": 0}, LaunchError, "block.x is 0"),
        ({"threads": 1 << 62}, LaunchError, "grid.x"),
        ({"block": None}, ArgumentError, "threads=n"),
    ):
        with pytest.raises(error, match=message):
            call(**options)


@standin.isolated
def test_threads_respects_the_kernels_own_limits():
    standin.configure(launch_bounds=96, required_cluster=2)
    call = BothPaths("nothing")
    launches = [call(threads=threads, block=None) for threads in (200, (1, 1), (1, 1, 2))]
    assert [(each["grid"], each["block"]) for each in launches] == [
        ([4, 1, 1], [96, 1, 1]),
        ([2, 1, 1], [32, 3, 1]),
        ([2, 1, 2], [32, 3, 1]),
    ]


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), 1), ((8, 0), 0)])
@standin.isolated
def test_pdl_is_asked_for_where_the_device_has_it(capability, expected):
    standin.configure(capability=capability)
    call = BothPaths("nothing")
    assert (call(pdl=True)["pdl"], call.compiled in (None, True), call()["pdl"]) == (expected, True, 0)


@standin.isolated
def test_a_device_scalar_is_not_copied_during_a_capture():
    libraries.install()
    saxpy, x, copies = module().get_function("saxpy"), Tensor(), []
    scalar = type("Tensor", (Tensor,), {"__module__": "torch", "__index__": lambda self: self.item()})("int32", (), ())
    scalar.item = lambda: copies.append(1) or 2
    saxpy(scalar, x, x, 4, block=1, shared=scalar)
    assert len(copies) == 2
    for streams.torch, stream in ((standin.CAPTURING, None), (0, standin.CAPTURING)):
        with pytest.raises(ArgumentError, match=r"argument 1 \(float a\) needs a value on the host while a graph"):
            saxpy(scalar, x, x, 4, block=1, stream=stream)
        with pytest.raises(ArgumentError, match="grid= needs a value on the host"):
            saxpy(1, x, x, 4, block=1, grid=(1, scalar), stream=stream)
    assert len(copies) == 2
    scalar.is_cuda = False
    saxpy(scalar, x, x, 4, block=1, stream=standin.CAPTURING)
    assert len(copies) == 3
