"""`GPUArray`'s arithmetic, views and functions, against NumPy. Without a GPU, tests/arrays runs this on the CPU."""

import functools
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from standin.emulated import EMULATED

from jitcache import ArgumentError, cumath, driver, gpuarray, tools
from jitcache.gpuarray import to_gpu

pytestmark = pytest.mark.gpu

# Each new pair of dtypes is a compile, and on the CPU a second one.
DTYPES = (
    ["i1", "u2", "i4", "f2", "f4", "f8"] if EMULATED else ["i1", "u1", "u2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
)
examples = settings(max_examples=8 if EMULATED else 20, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.sampled_from([1, 2, 3, 7, 16]), max_size=3).map(tuple)


def numbers(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.uniform(1, 5, shape) + (1j * rng.uniform(-2, 2, shape) if np.dtype(dtype).kind == "c" else 0)
    return np.asarray(values).astype(dtype)


@st.composite
def views(draw, shape, dtypes=DTYPES):
    """A view of that shape on the host and on the device, and the two arrays that they are views of."""
    axes = draw(st.permutations(range(len(shape))))
    steps = draw(st.just([1] * len(shape)) | st.tuples(*[st.sampled_from([1, -1, 2, -3])] * len(shape)))
    sizes = [shape[axis] * abs(step) for axis, step in zip(axes, steps, strict=True)]
    skipped = draw(st.integers(0, 1))  # This moves the array off the alignment of a pack.
    host = numbers(int(np.prod(sizes)) + skipped, draw(st.sampled_from(dtypes)), draw(st.integers(0, 9)))
    index, order = (*(slice(None, None, step) for step in steps), ...), np.argsort(axes).tolist()
    wholes = (host, to_gpu(host))
    return *(whole[skipped:].reshape(sizes)[index].transpose(order) for whole in wholes), *wholes


def check(array, wanted, dtype=None):
    wanted = np.asarray(wanted).astype(dtype or np.asarray(wanted).dtype)
    assert (array.dtype, array.shape) == (wanted.dtype, wanted.shape)
    tolerance = 8 * np.finfo(wanted.dtype).eps if wanted.dtype.kind in "fc" else 0
    assert_allclose(array.get(), wanted, rtol=tolerance)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "lt", "ne"])
@examples
@given(data=st.data(), shape=shapes)
def test_operators(name, data, shape):
    dtypes = [each for each in DTYPES if each[0] != "c" or name not in ("lt", "pow")]
    (x, a, *_), (y, b, *_) = data.draw(views(shape, dtypes)), data.draw(views(shape, dtypes))
    apply = getattr(operator, name)
    if data.draw(st.booleans()):
        y = b = data.draw(st.sampled_from([2, 2.5]))
    dtype = (
        x.dtype
        if name in ("lt", "ne") and np.isscalar(y)
        else (x.reshape(-1) + np.zeros(1, getattr(y, "dtype", x.dtype)) + (y if np.isscalar(y) else 0)).dtype
    )
    if data.draw(st.booleans()):
        x, a, y, b = y, b, x, a
    with np.errstate(all="ignore"):
        check(
            apply(a, b),
            apply(*(each if np.isscalar(each) else np.atleast_1d(each) for each in (x, y))).reshape(shape),
            dtype,
        )


@examples
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(["u1", "f4", "c16", "S3", "i2,f8"]))
def test_copies_through_views(data, shape, dtype):
    pairs = [data.draw(views(shape, [dtype])) for _ in range(2)]
    (x, a, host, whole), (y, b, *_) = pairs
    assert (a.flags.c_contiguous, a.flags.f_contiguous) == (x.flags.c_contiguous, x.flags.f_contiguous)
    for found in (a.get(), a.copy().get(), a.get(np.empty(shape, dtype, "F")), pickle.loads(pickle.dumps(a)).get()):
        assert_array_equal(found, x, strict=True)
    assert_array_equal(a.reverse().get(), np.flip(x))
    for change in (lambda: a.set(y[...]), lambda: a.__setitem__(..., b)):
        a.fill(host[0])
        x[...] = host[0]
        assert_array_equal(whole.get(), host)
        change()
        x[...] = y
        assert_array_equal(whole.get(), host)


@examples
@given(data=st.data(), shape=shapes)
def test_conversions_and_reductions(data, shape):
    (x, a, *_), dtype = data.draw(views(shape)), data.draw(st.sampled_from([*DTYPES, "?"]))
    check(a.astype(dtype), x if np.dtype(dtype).kind in "cb" else x.real, dtype)
    check(gpuarray.sum(a), x.sum(dtype=np.result_type(x.dtype, "f8") if x.dtype.kind in "fc" else None), x.sum().dtype)
    check(gpuarray.max(abs(a)), abs(x).max())


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i4", "u4"])
def test_sums_of_bools_and_integers_widen(dtype):
    x = np.full(5001, True if dtype == "?" else np.iinfo(dtype).max, dtype)
    a, at = to_gpu(x), np.arange(0, 5001, 2, dtype="i")
    check(gpuarray.sum(a), x.sum())
    check(gpuarray.sum(a[:0]), x[:0].sum())
    if dtype == "u1":
        assert gpuarray.sum(a > 100).item() == 5001
        check(gpuarray.subset_sum(to_gpu(at), a), x[at].sum())
        check(gpuarray.sum(a, dtype), x.sum(dtype=dtype))
        check(gpuarray.dot(a, a), x.dot(x))


@settings(examples, max_examples=300)
@given(data=st.data(), shape=st.sampled_from([(12,), (3, 4), (2, 3, 2), (6, 1, 2), (1, 12)]))
def test_reshape_and_ravel_are_numpys_views_or_refused(data, shape):
    x, a, host, whole = data.draw(views(shape, ["f4"]))
    sizes = data.draw(st.sampled_from([(-1,), (4, 3), (3, 4), (2, 2, 3), (1, 6, 2), (2, 3, 1, 2), (12, 1)]))
    order = data.draw(st.sampled_from("CFAK"))

    def on_host(view):
        """The same view of the host's copy. Reading one with gaps from the device would need a compile."""
        return np.ndarray(view.shape, "f4", host, view.ptr - whole.ptr, view.strides)

    if order == "K":
        if x.flags.forc:
            assert_array_equal(on_host(a.ravel("K")), x.ravel("K"), strict=True)
    elif np.shares_memory(wanted := x.reshape(sizes, order=order), host):
        assert_array_equal(on_host(a.reshape(sizes, order=order)), wanted, strict=True)
    else:
        with pytest.raises(ValueError, match=r"reshape a\.copy\(order='[CF]'\)"):
            a.reshape(sizes, order=order)


def test_a_transposed_array_is_not_read_in_memory_order_unasked():
    x = np.arange(6, dtype="f").reshape(2, 3)
    a = to_gpu(x)
    for action in (a.T.ravel, lambda: a.reshape(3, 2, order="F"), lambda: setattr(a.T, "shape", (2, 3))):
        with pytest.raises(ValueError, match=r"ravel\(order='A'\)"):
            action()
    check(a.T.ravel(order="A"), x.ravel())
    check(a.T.copy(order="C").ravel(), x.T.ravel())
    with pytest.warns(UserWarning, match="between the shapes"):
        flat = gpuarray.empty(6, "f")
        flat.set(a.T)
    check(flat, x.T.ravel())


def test_results_keep_the_order_and_the_allocator_of_the_first_array():
    x, pool = numbers((3, 4), "f"), tools.DeviceMemoryPool()
    fortran, c = to_gpu(np.asfortranarray(x), pool.allocate), to_gpu(x)
    for result, wanted in ((fortran + c, 2 * x), (fortran.astype("d"), x.astype("d")), (-fortran, -x)):
        assert (result.flags.c_contiguous, result.flags.f_contiguous, result.allocator) == (False, True, pool.allocate)
        check(result, wanted)
    assert isinstance((c + c).gpudata, driver.DeviceAllocation) and (c + c).allocator is driver.mem_alloc
    check(gpuarray.dot(fortran, c), (x * x).sum())
    assert_array_equal(fortran.view("u2").get(), np.asfortranarray(x).T.view("u2").T, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_whole_and_partial_blocks(dtype):
    for size in (1023, 2048, 16383, 16384, 3 * 8192 + 5, 3 * 8192 + 1000):
        x = numbers(size + 1, dtype)
        a = to_gpu(x)
        for part in (slice(1, None), slice(-1), slice(-1)):  # A repeated call takes the quick way.
            check(a[part] * a[:size], x[part] * x[:size])


def test_in_place_reads_what_it_overwrites_first():
    x = numbers(5000, "f")
    a = to_gpu(x)
    for each in (x, a):
        each[1:] += each[:-1]
        each /= each[:1].reshape(())
        each[::-1] = each
        each[:-3] = each[3:]
        each **= 2
    check(a, x)


def test_integers_are_exact():
    big = to_gpu(np.array([0, 2**63 + 1, 2**64 - 1], "u8"))
    assert (big == 2**63 + 1).get().tolist() == [0, 1, 0] and (big > -1).get().tolist() == [1, 1, 1]
    small = to_gpu(np.array([3, -7, -1], "i8"))
    assert (small**39).get().tolist() == (np.array([3, -7, -1]) ** 39).tolist()
    assert (small**-3).get().tolist() == [0, 0, -1] and (small / 2).get().tolist() == [1, -3, 0]
    assert (gpuarray.min(small).item(), gpuarray.max(small[1:]).item()) == (-7, -1)
    assert (big < 2**64).get().tolist() == (small > -(2**70)).get().tolist() == [1, 1, 1]
    assert (gpuarray.ones(2, "u1") < 300).get().tolist() == [1, 1]


def test_complex_numbers():
    z = numbers(9, "c8")
    a = to_gpu(z)
    for found, wanted in ((a.real, z.real), (a.imag, z.imag), (a.conj(), z.conj()), (1j / a, 1j / z), (a**2, z**2)):
        assert found.dtype == wanted.dtype
        assert_allclose(found.get(), wanted, rtol=1e-6)
    assert_allclose(gpuarray.dot(a, a).get(), z.dot(z), rtol=1e-5)
    with pytest.raises(ArgumentError, match="real numbers"):
        _ = a < a


def test_functions():
    x, y = np.array([-1, 0, 2, np.nan], "f"), np.array([3, -4, 1, 5], "f")
    a, b = to_gpu(x), to_gpu(y)
    check(gpuarray.where(a, b, -b), np.where(x, y, -y))
    check(gpuarray.if_positive(a, b, a), np.where(x > 0, y, x))
    check(gpuarray.maximum(a, b), np.fmax(x, y))
    check(gpuarray.minimum(0, a), np.fmin(0, x))
    check(gpuarray.maximum(b.astype("i"), a / 4, out=gpuarray.empty_like(a)), np.fmax(y, x / 4))
    check(gpuarray.logical_and(a, 0.5), np.logical_and(x, 0.5))
    check(gpuarray.logical_or(0, 2), np.True_)
    check(gpuarray.logical_not(a), np.logical_not(x))
    check(b.mul_add(2, a, 3), 2 * y + 3 * x)
    check(b / gpuarray.sum(b), y / y.sum())
    assert (bool(a.any()), bool(a.all()), bool(b.all()), gpuarray.sum(b[:0]).item()) == (True, False, True, 0)
    assert (b[:0] + 1).shape == (0,) and (a == None) is False  # noqa: E711


@pytest.mark.parametrize(
    "name",
    ["fabs", "floor", "sqrt"]
    if EMULATED
    else [n for n in cumath.__all__ if n not in ("fmod", "frexp", "ldexp", "modf")],
)
def test_cumath(name):
    function, reference = getattr(cumath, name), getattr(np, f"arc{name[1:]}" if name[0] == "a" else name)
    for dtype in ("f4", "f8"):
        x = numbers(50, dtype) / 6
        a, stream = to_gpu(x), driver.Stream(driver.stream_flags.NON_BLOCKING)
        check(function(a, stream=stream), reference(x))
        assert function(a, out=a) is a
        check(a, reference(x))


def test_cumath_takes_floats_apart():
    x = numbers(20, "d") * -7.3
    a = to_gpu(x)
    for found, wanted in zip((*cumath.frexp(a), *cumath.modf(a)), (*np.frexp(x), *np.modf(x)), strict=True):
        check(found, wanted, "d")
    check(cumath.ldexp(*cumath.frexp(a)), x)
    check(cumath.fmod(a, 1.5), np.fmod(x, 1.5))


def test_arange_concatenate_and_stack():
    for args, dtype in (((5,), None), ((9, -3, -4), "i1"), ((0.5, 2, 0.25), "f"), ((3, 1), "f")):
        check(gpuarray.arange(*args, dtype=dtype), np.arange(*args, dtype=dtype))
    x, y = numbers((2, 3), "f"), numbers((2, 3), "d", 1)
    for axis in (0, -1):
        check(gpuarray.concatenate([to_gpu(x), to_gpu(y)], axis), np.concatenate([x, y], axis))
        stacked = gpuarray.stack([to_gpu(x)] * 2, axis)
        check(stacked, np.stack([x, x], axis))
        assert stacked.flags.f_contiguous == bool(axis)


def test_indices():
    x, at, to = numbers(9, "f"), np.array([8, -2, 0], "i"), np.array([2, 0, 1], "i")
    a, indices = to_gpu(x), to_gpu(at)
    check(gpuarray.take(a, indices), x[at])
    check(gpuarray.multi_take([a, -a], indices)[1], -x[at])
    check(gpuarray.multi_put([a[:3]], to_gpu(to), 3)[0], x[np.argsort(to)])
    check(gpuarray.multi_take_put([a, a], to_gpu(to), to_gpu(to), 3, src_offsets=[0, 6])[1], x[6:])
    matrix, places = to_gpu(np.asfortranarray(x.reshape(3, 3))), gpuarray.arange(9, dtype="i").reshape(3, 3)
    check(gpuarray.multi_put([matrix], places, 9)[0], x)
    check(gpuarray.take(a, places, out=gpuarray.empty_like(matrix)), x.reshape(3, 3))
    check(gpuarray.take(a[::-1], indices), x[::-1][at])
    check(gpuarray.subset_sum(indices, a), x[at].sum())
    check(gpuarray.subset_dot(indices, a, a), x[at] @ x[at])
    check(gpuarray.subset_min(indices, a), x[at].min())
    for action in (lambda: gpuarray.take(a[:8], indices), lambda: gpuarray.subset_max(indices, a[:8])):
        with pytest.raises(IndexError, match=r"the index -?\d+ is outside the array, which has 8 elements"):
            action()


def test_a_bad_index_is_named_and_changes_nothing():
    a, out = gpuarray.arange(4, dtype="f"), gpuarray.zeros(4, "f")
    for dtype, bad in (("i4", 4), ("i4", -5), ("u8", (1 << 64) - 1)):
        indices = to_gpu(np.array([1, 2, bad, 3], dtype))
        for action in (
            functools.partial(gpuarray.take, a, indices),
            functools.partial(gpuarray.take, a, indices, out),
            functools.partial(gpuarray.multi_put, [a], indices, out=[out]),
            functools.partial(gpuarray.subset_sum, indices, a),
        ):
            with pytest.raises(IndexError, match=f"the index {bad} is outside the array, which has 4 elements"):
                action()
    for action in (lambda: gpuarray.take(a[:0], indices), lambda: gpuarray.subset_sum(indices, a[:0])):
        with pytest.raises(IndexError, match="which has 0 elements"):
            action()
    assert not out.get().any() and gpuarray.take(a, indices[:2]).get().tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "c8", "c16", "M8[s]", "S3", "i4,i4,i4", "i8,i8,i8"])
def test_fills_and_copies_of_any_dtype_size_and_alignment(dtype):
    itemsize = np.dtype(dtype).itemsize
    value = np.arange(1, 1 + itemsize, dtype="u1").view(dtype)[0]
    for size, skipped in ((1, 0), (1, 4), (2051, 0), (2051, 1), (2051, 8)):
        host = np.zeros(size * itemsize + 16, "u1")
        whole = to_gpu(host)
        for each in (host, whole):
            each[skipped : skipped + size * itemsize].view(dtype).fill(value)
        assert_array_equal(whole.get(), host)
        assert to_gpu(np.full(size, value)).copy().get().tobytes() == value.tobytes() * size
    assert gpuarray.zeros((), dtype).get().tobytes() == bytes(itemsize)


def test_refusals():
    a, whole = gpuarray.zeros((2, 3), "f"), gpuarray.zeros(3, "i")
    for action, error, words in (
        (lambda: a + a[0], ValueError, r"\(2, 3\) and \(3,\) do not match"),
        (lambda: a[0, 0].__iadd__(a), NotImplementedError, "do not match"),
        (lambda: np.ones((2, 3)) + a, TypeError, "to_gpu"),
        (lambda: whole.__imul__(0.5), TypeError, "would be cut"),
        (lambda: gpuarray.maximum(whole, 0.5), TypeError, "would be cut"),
        (lambda: whole + 2**40, TypeError, "2147483647"),
        (lambda: a.__iadd__(1j), TypeError, "cannot hold"),
        (lambda: gpuarray.dot(a, whole), ValueError, "6 and 3 do not match"),
        (lambda: gpuarray.min(a[:0]), ValueError, "empty"),
        (lambda: a[:, :2].ravel(), ValueError, "copy"),
        (lambda: gpuarray.zeros(2, "S3") + 1, TypeError, "needs numbers"),
        (lambda: cumath.sin(a, out=whole), TypeError, "out must be"),
        (lambda: gpuarray.take(a, a), TypeError, "must be integers"),
        (lambda: gpuarray.arange(0, 3, 0.5, dtype="i"), ValueError, "step"),
    ):
        with pytest.raises(error, match=words):
            action()
