"""The layouts of views are NumPy's, and a remembered answer is the one that would have been worked out."""

import numpy as np
import pytest
import standin
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jitcache import ArgumentError, UnsupportedError, gpuarray
from jitcache.arrays import views as layouts

BOUNDS = st.none() | st.integers(-6, 6)
PARTS = st.integers(-5, 5) | st.sampled_from([None, ..., np.int8(1)]) | st.builds(slice, BOUNDS, BOUNDS, BOUNDS)


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0), st.sampled_from("CF"), st.lists(PARTS, max_size=5))
def test_an_index_gives_numpys_view(shape, order, parts):
    whole = np.empty(shape, "f", order)
    layout = layouts.layout_of(shape, whole.dtype, whole.strides)
    try:
        view = whole[(*parts, *([] if any(part is ... for part in parts) else [...]))]
    except (IndexError, ValueError):
        with pytest.raises((IndexError, ValueError)):
            layouts.indexed(layout, tuple(parts))
        return
    found, offset = layouts.indexed(layout, tuple(parts))
    assert (found.shape, found.flags[:2]) == (view.shape, (view.flags.c_contiguous, view.flags.f_contiguous))
    if view.size:
        assert (found.strides, offset) == (view.strides, view.ctypes.data - whole.ctypes.data)


@standin.isolated
def test_a_number_that_changes_is_read_each_time():
    class Counter:
        def __index__(self):
            return self.value

        def __array__(self, *args, **options):
            return np.array(self.value)

    n, a = Counter(), gpuarray.empty(12, "f")
    for n.value in (2, 4):
        made = a[:n], gpuarray.empty(n, "f"), gpuarray.zeros((n, 1), "f"), a.reshape(n, -1), gpuarray.arange(n)
        assert [len(each) for each in made] == [n.value] * 5
    assert gpuarray.zeros(map(int, "23"), [("x", "f")]).shape == a[:6].reshape(np.array(2), 3).shape == (2, 3)


@standin.isolated
def test_an_array_has_the_dtype_that_it_was_given_and_not_an_equal_one():
    fields = [("x", "f"), ("y", "f")]
    for dtype in map(np.dtype, ("i8", np.dtype("i8", metadata={"a": 1}), fields, fields, (np.record, fields))):
        a = gpuarray.to_gpu(np.zeros(2, dtype))
        for each in (a, a.copy(), a[::-1], gpuarray.empty_like(a, dtype), gpuarray.zeros(2, "d").view(dtype)):
            assert each.dtype is dtype
    gpuarray.zeros(2, "f4,f4").get().dtype.names = ("u", "v")
    assert gpuarray.zeros(2, "f4,f4").dtype.names == ("f0", "f1")


def test_a_float_is_refused_even_after_its_equal_int():
    layout = layouts.new_layout((2, 4), "f")
    for action in (
        lambda n: layouts.new_layout(n, "f"),
        lambda n: layouts.new_layout((n, 4), "f"),
        lambda n: layouts.new_layout([n, 4], [("x", "f")]),
        lambda n: layouts.reshaped(layout, "C", 4, n),
        lambda n: layouts.sliced(layout, None, n, None),
        lambda n: layouts.indexed(layout, (n - 1,)),
    ):
        action(2)
        with pytest.raises((ArgumentError, TypeError, UnsupportedError)):
            action(2.0)
