"""What `TensorMap` tells the driver and what it refuses, and other libraries' handles."""

import gc
import weakref

import numpy as np
import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths, address
from standin.libraries import Tensor, like, streams

import jitcache
from jitcache import ArgumentError, TensorMap

SOURCE = """#include <cuda.h>
struct Maps { CUtensorMap a; int n; };
__global__ void one(const __grid_constant__ CUtensorMap map) {}
__global__ void inside(const __grid_constant__ Maps maps) {}"""
MATRIX = np.zeros((6, 64), "f")


@standin.isolated
def test_the_driver_gets_the_axes_in_its_own_order():
    libraries.install()
    array = like("torch", MATRIX[::2, :32])
    TensorMap(array, (2, 16), swizzle=64, element_strides=(2, 1), l2_promotion=256, oob_fill="nan")
    TensorMap(like("cupy", np.zeros(32, "i2")), 8)
    found = [(call["type"], call["axes"], call["options"]) for call in standin.calls("tensor_map")]
    assert found == [(7, [[32, 0, 16, 1], [3, 512, 2, 2]], [0, 2, 3, 1]), (1, [[32, 0, 8, 1]], [0, 0, 0, 0])]


@standin.isolated
def test_each_rule_is_named():
    libraries.install()
    cube = np.zeros((4, 4, 8), "f")
    for host, box, options, message in (
        (np.zeros((1,) * 5 + (4,), "f"), (1,) * 5 + (4,), {}, "rank 1 to 5"),
        (MATRIX, (2, 4), {"interleave": 16}, "rank 3 to 5"),
        (MATRIX[:0], (2, 4), {}, "extent"),
        (MATRIX.T, (4, 4), {}, "last axis to be contiguous"),
        (np.zeros((4, 6), "f"), (2, 4), {}, "multiples of 16 bytes.*axis 0 has a stride of 24"),
        (MATRIX[::-1], (2, 4), {}, "positive"),
        (MATRIX, 4, {}, "box to have an int for each axis"),
        (MATRIX, (2, 4.0), {}, "box to have an int"),
        (MATRIX, (257, 4), {}, "box to be from 1 to 256"),
        (MATRIX, (4, 2), {}, "multiple of 16 bytes.*make 8"),
        (MATRIX, (256, 256), {}, "shared memory"),
        (MATRIX, (2, 64), {"swizzle": 128}, "at most the swizzle's 128 bytes"),
        (MATRIX, (2, 4), {"swizzle": 48}, "swizzle to be one of"),
        (MATRIX, (2, 4), {"element_strides": (9, 1)}, "from 1 to 8"),
        (MATRIX, (2, 4), {"element_strides": (1, 2)}, "would ignore"),
        (cube, (2, 2, 8), {"interleave": 32}, "swizzle=32"),
        (MATRIX.view("i"), (2, 4), {"oob_fill": "nan"}, "these are int32"),
        (MATRIX.astype("D"), (2, 4), {}, "1, 2, 4 or 8 bytes"),
    ):
        with pytest.raises(ArgumentError, match=f"a TensorMap needs .*{message}"):
            TensorMap(like("cupy", host), box, **options)
    for array, message in (
        (Tensor(offset=4), "alignment of 16"),
        (MATRIX[0], "Move the data"),
        (jitcache.In(MATRIX), "device array"),
    ):
        with pytest.raises(ArgumentError, match=message):
            TensorMap(array, 4)
    assert not standin.calls("tensor_map")


@standin.isolated
def test_an_older_device_is_named():
    standin.configure(capability=(8, 9))
    with pytest.raises(jitcache.UnsupportedError, match=r"9\.0"):
        TensorMap(libraries.interface(), 4)


@standin.isolated
def test_a_map_keeps_its_array_and_names_its_stream():
    libraries.install()
    module, array, streams.cupy = jitcache.SourceModule(SOURCE), like("cupy", MATRIX), 0x6000
    one, inside = (BothPaths(module.get_function(name)) for name in ("one", "inside"))
    tensor_map, alive, expected = TensorMap(array, (2, 4)), weakref.ref(array), address(array.memory) + bytes(120)
    del array
    gc.collect()
    for call, value in ((one, tensor_map), (inside, {"a": tensor_map, "n": 0})):
        launch = call(value)
        assert (launch["params"][0][:128], launch["stream"], call.compiled in (None, True)) == (expected, 0x6000, True)
    with pytest.raises(ArgumentError, match="__grid_constant__"):
        BothPaths("take_void")(tensor_map)
    alive().data.ptr += 256
    with pytest.raises(ArgumentError, match="has moved"):
        one(tensor_map)


@standin.isolated
def test_the_handles_of_other_libraries():
    from cuda.bindings.driver import CUtensorMap

    call = BothPaths(jitcache.SourceModule(SOURCE).get_function("one"))
    assert call(CUtensorMap())["params"] == [bytes(128)] and call.compiled in (None, True)
    texture, call = type("TextureObject", (), {"__module__": "cupy.cuda.texture", "ptr": 3})(), BothPaths("take_u64")
    assert call(texture)["params"] == [address(3)] and call.compiled in (None, True)
    for key in ("i32", "f64", "floats"):
        with pytest.raises(ArgumentError):
            BothPaths(f"take_{key}")(texture)


@pytest.mark.parametrize(("capability", "driver"), [((10, 0), 13000), ((12, 1), 13030), ((13, 0), 13000)])
@standin.isolated
def test_bit_85_is_cleared_for_small_arrays_on_blackwell(capability, driver):
    standin.configure(capability=capability, driver=driver)
    libraries.install()
    rows = np.zeros((129, 256), "f")
    for host, is_small in (
        (rows[:4, :16], True),
        (rows[:128, :252], True),
        (rows[:128], False),
        (rows[::128, :4], False),
        (rows[0], True),
    ):
        array = like("torch", host)
        data = int.from_bytes(bytes(TensorMap(array, (1, 4)[-host.ndim :])), "little")
        assert data == array.data_ptr() | (not is_small or capability == (13, 0)) << 85
