"""Arrays for `span` and `mdspan` parameters, and `Strided`. tests/gpu checks these bytes against real kernels."""

import ctypes
import functools
import os
import struct

import numpy as np
import pytest
import standin
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from standin import libraries
from standin.kernels import LEAK, BothPaths, address
from standin.libraries import like, streams

import jitcache
from jitcache import ArgumentError, In, Out, Strided, driver, gpuarray

TYPES = {
    "span": "span<float>",
    "const_span": "span<const float>",
    "span4": "span<float, 4>",
    "vectors": "span<float4>",
    "uchars": "span<unsigned char>",
    "bytes": "span<byte>",
    "points": "span<Point>",
    "right": "mdspan<float, dextents<int, 2>>",
    "left": "mdspan<float, dextents<size_t, 2>, layout_left>",
    "stride": "mdspan<float, dextents<int, 2>, layout_stride>",
    "small": "mdspan<float, dextents<signed char, 3>, layout_stride>",
    "mixed": "mdspan<const float, extents<short, 3, dynamic_extent>, layout_stride>",
    "fixed": "mdspan<float, extents<int, 3, 4>>",
    "scalar": "mdspan<float, extents<int>>",
    "pixels": "mdspan<float4, dextents<int, 1>, layout_stride>",
}
SOURCE = (
    LEAK
    + """
#include <cuda/std/mdspan>
#include <cuda/std/span>
using namespace cuda::std;
struct Point { float x, y; };
"""
    + "".join(f"__global__ void take_{key}({kind} x) LEAK(x)\n" for key, kind in TYPES.items())
)
LIBRARIES = ("torch", "cupy", "interface")
MATRIX = np.zeros((3, 4), "f")


@functools.cache
def module(backend="nvcc"):
    libraries.install()
    return jitcache.SourceModule(SOURCE, backend=backend)


def take(key, backend="nvcc"):
    return BothPaths(module(backend).get_function(f"take_{key}"))


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@standin.isolated
def test_a_view_gets_its_dynamic_extents_and_its_strides(backend):
    cases = [
        ("span", MATRIX, struct.pack("Q", 12)),
        ("span4", MATRIX[0], b""),
        ("vectors", MATRIX, struct.pack("Q", 3)),
        ("bytes", MATRIX, struct.pack("Q", 48)),
        ("points", MATRIX, struct.pack("Q", 6)),
        ("right", MATRIX, struct.pack("2i", 3, 4)),
        ("left", MATRIX.T, struct.pack("2Q", 4, 3)),
        ("stride", MATRIX.T, struct.pack("4i", 4, 3, 1, 4)),
        ("stride", MATRIX[:, ::2], struct.pack("4i", 3, 2, 4, 2)),
        ("mixed", MATRIX[:, 1:3], struct.pack("3h2x", 2, 4, 1)),
        ("fixed", MATRIX, b""),
        ("scalar", np.zeros((), "f"), b""),
        ("pixels", MATRIX[::2], struct.pack("2i", 2, 2)),
    ]
    for key, host, expected in cases:
        for library in LIBRARIES:
            call, array = take(key, backend), like(library, host)
            padded = (address(array.memory) + expected).ljust(call.function.kernel.params[0].size, b"\0")
            assert call(array)["params"] == [padded], (key, library)
            assert call.compiled in (None, library != "interface")


@standin.isolated
def test_what_does_not_fit_is_refused_by_name():
    huge = as_strided(MATRIX, (1 << 31, 1), (4, 4))
    cases = [
        ("span", MATRIX.astype("d"), "needs float32 elements"),
        ("uchars", MATRIX, "needs uint8 elements"),
        ("points", MATRIX.astype("d"), "needs Point elements"),
        ("span", MATRIX.T, "C-contiguous.*layout_stride"),
        ("span4", MATRIX, "static extent of 4 elements.*has 12"),
        ("vectors", MATRIX[0, :3], "whole number of 16-byte elements"),
        ("right", MATRIX[0], r"rank 2.*shape \(4,\)"),
        ("right", MATRIX.T, "C-contiguous array for its layout_right"),
        ("left", MATRIX, "Fortran-contiguous array for its layout_left"),
        ("fixed", MATRIX[:, :3], "static extent of 4 elements along axis 1.*has 3"),
        ("stride", MATRIX[::-1], "Axis 0 has a negative stride"),
        ("stride", np.broadcast_to(MATRIX[:, :1], (3, 4)), "Axis 1 has a zero stride"),
        ("stride", huge, f"index type, int.*extent of axis 0 is {1 << 31}"),
        ("stride", as_strided(MATRIX, (3, 4), (1 << 32, 4)), "index type, int.*spans 2147483652 elements"),
        ("pixels", MATRIX[:, :2], "elements of 16 bytes"),
        ("pixels", as_strided(MATRIX, (2, 4), (24, 4)), "stride of 24 bytes"),
    ]
    for key, host, message in cases:
        for library in LIBRARIES:
            with pytest.raises(ArgumentError, match=rf"argument 1 \((md)?span<.*> x\) .*{message}|x\) {message}"):
                take(key)(like(library, host))
    for value, message in (
        (None, "device array"),
        (256, "device array"),
        (MATRIX[0], "In"),
        (driver.mem_alloc(8), "shape"),
    ):
        with pytest.raises(ArgumentError, match=message):
            take("right")(value)
    take("const_span")(libraries.interface(readonly=True))
    with pytest.raises(ArgumentError, match="writable"):
        take("span")(libraries.interface(readonly=True))


@standin.isolated
def test_any_layout_is_passed_exactly_or_refused():
    call = take("small")
    axes = st.tuples(st.integers(0, 5), st.sampled_from([-1, 0, 1, 2, 3, 5, 15, 30, 63, 126, 127, 128]))

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.lists(axes, min_size=3, max_size=3), st.sampled_from(LIBRARIES))
    def check(layout, library):
        shape, strides = zip(*layout, strict=True)
        array = like(library, as_strided(MATRIX, shape, [4 * stride for stride in strides]))
        offsets = [int(np.dot(index, strides)) for index in np.ndindex(shape)]
        if offsets and (max(offsets) >= 127 or any(size > 1 and stride < 1 for size, stride in layout)):
            with pytest.raises(ArgumentError, match=r"stride|index type"):
                call(array)
            return
        numbers = struct.unpack("6b2x", call(array)["params"][0][8:])
        assert numbers[:3] == shape and min(numbers[3:]) > 0
        assert [np.dot(index, numbers[3:]) for index in np.ndindex(shape)] == offsets

    check()


@standin.isolated
def test_host_arrays_allocations_and_views_made_by_hand():
    memory, fortran = driver.mem_alloc(40), gpuarray.zeros((3, 4), "f", order="F")
    assert take("span")(memory)["params"] == [address(memory) + struct.pack("Q", 10)]
    assert take("left")(fortran)["params"][0][8:] == struct.pack("2Q", 3, 4)
    with pytest.raises(ArgumentError, match="layout_right"):
        take("right")(fortran)
    for handler in (In(MATRIX.T), Out(MATRIX.T.copy("F"))):
        assert take("stride")(handler)["params"] == [address(handler.dev_alloc) + struct.pack("4i", 4, 3, 1, 4)]

    class Span(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))

    made = struct.pack("2Q", int(memory), 7)
    for value in (made, Span(int(memory), 7), np.frombuffer(made, "u8"), np.frombuffer(made, "u8,u8")[0]):
        assert take("span")(value)["params"] == [made]
    with pytest.raises(ArgumentError, match="float32"):
        take("scalar")(np.zeros(()))
    assert take("span")(np.zeros(2, "u8"))["params"] == [bytes(16)]
    with pytest.raises(ArgumentError, match="In"):
        take("span")(np.zeros(4, "f"))  # It has a span's 16 bytes.


@standin.isolated
def test_a_view_names_its_stream_and_its_layout_is_checked_whatever_the_mode():
    call, streams.torch = take("stride"), 0x5000
    assert call(like("torch", MATRIX))["stream"] == 0x5000
    os.environ["JITCACHE_CHECK"] = "off"
    assert call(like("torch", MATRIX.view("i")))["params"][0][8:] == struct.pack("4i", 3, 4, 4, 1)
    with pytest.raises(ArgumentError, match="rank 2"):
        call(like("torch", MATRIX[0]))


@standin.isolated
def test_strided_lifts_only_the_check_of_contiguity():
    libraries.install()
    call, streams.cupy = BothPaths("take_floats"), 0x6000
    for library in LIBRARIES:
        array = like(library, MATRIX.T)
        with pytest.raises(ArgumentError, match=r"mdspan.*Strided\(array\)") as error:
            call(array)
        assert "address" not in str(error.value)
        launch = call(Strided(array))
        assert (launch["params"], launch["stream"]) == ([address(array.memory)], 0x6000 * (library == "cupy"))
        assert call.compiled in (None, library != "interface")
        with pytest.raises(ArgumentError, match=r"float32 elements, but it got Strided\(\) of"):
            call(Strided(like(library, MATRIX.T.astype("d"))))
    for value, message in ((libraries.interface(readonly=True), "writable"), (MATRIX.T, "In"), (256, "device array")):
        with pytest.raises(ArgumentError, match=message):
            call(Strided(value))


@standin.isolated
def test_calls_stay_on_the_compiled_path_while_the_checks_are_off():
    libraries.install()
    call, wrong = BothPaths("take_floats"), like("torch", MATRIX.T.astype("d"))
    os.environ["JITCACHE_CHECK"] = "off"
    assert call(wrong)["params"] == [address(wrong.memory)] and call.compiled in (None, True)
    del os.environ["JITCACHE_CHECK"]
    with pytest.raises(ArgumentError, match="float32"):
        call(wrong)
