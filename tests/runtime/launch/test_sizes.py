"""`threads=`, `pdl=`, and numbers that are on the device."""

import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths, module
from standin.libraries import Tensor, streams

from jitcache import ArgumentError, LaunchError, Module, build, driver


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


FIXED = """
__global__ void __block_size__((128, 1, 1), (2, 1, 1)) pairs() {}
__global__ void __block_size__((512, 1, 1)) large() {}
__global__ void __block_size__((16, 4, 2)) cube() {}
__global__ void free_to_choose() {}
"""


def fixed(artifact, name, cluster):
    standin.configure(required_cluster=cluster, block_size=1)
    return BothPaths(Module(artifact).get_function(name))


@pytest.mark.parametrize("arch", ["sm_90", "compute_90", ["sm_100", "sm_90"]])
@standin.isolated
def test_threads_follows_block_size(arch):
    artifact = build(FIXED, arch=arch)
    pairs = fixed(artifact, "pairs", 2)
    for options in ({"block": None}, {"block": 128}, {"block": 1}, {"block": None, "cluster": 2}):
        launch = pairs(threads=1024, **options)
        assert (launch["grid"], launch["block"]) == ([4, 1, 1], [128, 1, 1])
        assert pairs.compiled is not False or options["block"] == 1
    assert pairs(block=128, grid=3)["grid"] == [3, 1, 1]
    assert pairs.function.suggest_block_size() == (128, 32)
    for options, words in (({"block": 64}, r"blocks of \(128, 1, 1\)"), ({"cluster": 4}, r"clusters of \(2, 1, 1\)")):
        with pytest.raises(LaunchError, match=words):
            pairs._python(threads=1024, **options)
    for name, cluster, threads, grid, block in (
        ("large", 1, 1025, [3, 1, 1], [512, 1, 1]),
        ("cube", 1, (17, 4, 5), [2, 1, 3], [16, 4, 2]),
        ("free_to_choose", 0, 1025, [5, 1, 1], [256, 1, 1]),
    ):
        launch = fixed(artifact, name, cluster)(threads=threads, block=None)
        assert (launch["grid"], launch["block"]) == (grid, block)


@standin.isolated
def test_threads_follows_a_block_that_ptx_requires():
    ptx = b".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry k()\n.reqntid 96\n{ ret; }\n"
    launch = BothPaths(driver.module_from_buffer(ptx).get_function("k"))(threads=200, block=None)
    assert (launch["grid"], launch["block"]) == ([3, 1, 1], [96, 1, 1])


@standin.isolated
def test_a_block_size_that_cannot_be_read_must_be_given():
    source = "#if __CUDA_ARCH__ >= 900\n__block_size__((128, 1, 1), (2, 1, 1))\n#endif\n__global__ void k() {}"
    call = fixed(build(source, arch=["sm_80", "compute_90"]), "k", 2)  # A fatbin's PTX is compressed.
    assert call(threads=1024, block=128)["grid"] == [4, 1, 1]
    for block in (None, 1):
        with pytest.raises(LaunchError, match="Pass that size as block="):
            call(threads=1024, block=block)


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
