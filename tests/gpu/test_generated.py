"""Kernels from snippets, and random numbers. Without a GPU, tests/arrays runs this on the CPU."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from standin.emulated import EMULATED

from jitcache import ArgumentError, ArgumentWarning, CompileError, characterize, curandom, driver, gpuarray, tools
from jitcache.elementwise import ElementwiseKernel, get_elwise_kernel, get_elwise_module
from jitcache.gpuarray import to_gpu
from jitcache.reduction import ReductionKernel
from jitcache.scan import ExclusiveScanKernel, InclusiveScanKernel

pytestmark = pytest.mark.gpu

SIZES = [1, 5, 128, 1025, 4096, 4097, 3 * 4096 + 7] + [4096 * 4096 + 4097] * (not EMULATED)
# Composing the maps x -> ax + b is associative, but does not commute.
AFFINE = """
struct affine { unsigned a, b, count; };
__device__ affine then(affine f, affine g) { return {g.a * f.a, g.a * f.b + g.b, f.count + g.count}; }
"""


@pytest.fixture(params=["nvcc", "nvrtc"])
def backend(request, monkeypatch):
    monkeypatch.setenv("JITCACHE_BACKEND", request.param)


def test_elementwise(backend):
    kernel = ElementwiseKernel("float k, const float x[], float *y", "y[i] = f(k, x[i]) + n // A comment",
                               preamble="__device__ float f(float k, float x) { return k * x; }")  # fmt: skip
    x, y = gpuarray.to_gpu(np.arange(1000, dtype="f")), gpuarray.zeros(1000, "f")
    kernel(2, x, y)
    assert_array_equal(y.get(), 2 * np.arange(1000) + 1000)
    kernel(2, x[:0], y[:0])
    for args, words in (((2, x, y[1:]), "y has 999"), ((2, x[1:], y), "y has 1,000"), ((2, x), "takes 3 arguments"),
                        ((2, x, y.view("i")), "float32"), ((2, x[::2], y[::2]), "contiguous"),
                        ((2, x.reshape(10, 100), y.reshape(100, 10).T), "Fortran")):  # fmt: skip
        with pytest.raises(ArgumentError, match=words):
            kernel(*args)


def test_ranges_and_slices():
    mark = ElementwiseKernel([tools.VectorArg("i", "x"), tools.ScalarArg("i", "start")], "x[i] += start")
    for part in (slice(3, 900, 7), slice(-5, None), slice(800, 2, -3), slice(None, None, -1), slice(5, 5), slice(5000)):
        x, a = np.zeros(1000, "i"), gpuarray.zeros(1000, "i")
        x[part] += 2
        mark(a, 1, slice=part)
        mark(a, 1, range=slice(*part.indices(1000)))
        assert_array_equal(a.get(), x)
    mark(a.fill(0), 1, range=slice(2, None, -1))
    assert a[:4].get().tolist() == [1, 1, 1, 0]
    for part in (slice(0, 1001), slice(-1, 5)):
        with pytest.raises(ArgumentError, match=r"x has 1,000|negative"):
            mark(a, 1, range=part)


def test_the_index_and_the_count_are_signed(backend):
    y, wanted = gpuarray.zeros(4, "d"), [-2, -1, 0, 1]
    for operation, options in (
        ("y[i] = i - 2", {}),
        ("y[i] = i - n / 2", {}),
        ("y[i] = SHIFTED", {"preamble": "#define SHIFTED (i - 2)"}),
        ("y[i] = first", {"loop_prep": "double first = i - 2"}),
    ):
        ElementwiseKernel("double *y", operation, **options)(y.fill(9))
        assert y.get().tolist() == wanted
    get_elwise_kernel("double *y", "y[i] = i - 2").prepared_call(y._grid, y._block, y.fill(9).gpudata, y.size)
    assert y.get().tolist() == wanted
    get_elwise_module("double *y, size_t n", "y[i] = i - 2").get_function("kernel")(y.fill(9), 4, block=32)
    assert y.get().tolist() == wanted
    for value, total in (("i - 2", -2), ("in[i] * 0 + (n - 5)", -4)):
        assert ReductionKernel("d", 0, "a + b", value)(y).item() == total


def test_no_block_is_larger_than_pycudas():
    for size in (0, 1, 100, 129, 10**4, 10**6, 10**10):
        (blocks, _), (threads, _, _) = gpuarray.splay(size)
        assert 32 <= threads <= 128 and blocks * threads >= min(size, 10**6)
    y = gpuarray.zeros(1000, "i")
    ElementwiseKernel("int *y", "y[i] = blockDim.x")(y)
    assert y.get().max() == y._block[0] == 128


def test_arrays_that_are_not_indexed_by_i_may_have_other_sizes(monkeypatch):
    x, out = to_gpu(np.array([1, 4, 9], "i")), gpuarray.zeros(2, "i")
    for arguments, operation, args, wanted in (
        ("int *out, int *x", "out[i] = x[i + 1] - x[i]", (out, x), [3, 5]),
        ("int *x, int *out", "if (i > 0 && i < n) out[i - 1] = x[i]", (x, out), [4, 9]),
        ("int *x, int *out", "if (i < n - 1) out[i] = x[i]", (x, out), [1, 4]),
    ):
        ElementwiseKernel(arguments, operation)(*args)
        assert out.get().tolist() == wanted
    with pytest.raises(ArgumentError, match="do not match"):
        ElementwiseKernel("int *x, int *out", "out[i] = x[i] & i")(x, out)
    monkeypatch.setenv("JITCACHE_CHECK", "warn")
    with pytest.warns(ArgumentWarning, match="do not match"):
        ElementwiseKernel("int *out, int *x", "out[i] = x[i]")(out, x)
    get_elwise_kernel("int *out, int k", "out[i] = k").prepared_call(out._grid, out._block, out.gpudata, 7, 2)
    assert out.get().tolist() == [7, 7]


def test_an_error_points_into_the_snippet(backend):
    a = gpuarray.zeros(1, "f")
    for action, place in (
        (lambda: ElementwiseKernel("float *x", "x[i] = 1;\nx[i] += oops")(a), r"<operation>\(2\)"),
        (lambda: ElementwiseKernel("float *x", "x[i] = 1", preamble="\n\nint f() { oops; }")(a), r"<preamble>\(3\)"),
        (lambda: ReductionKernel("f", 0, "a + b", "oops", "float *x"), r"<map_expr>\(1\)"),
        (lambda: InclusiveScanKernel("f", "a + oops"), r"<scan_expr>\(1\)"),
    ):
        with pytest.raises(CompileError, match=rf"{place}.*oops"):
            action()


def test_reductions_and_scans_keep_the_order(backend):
    dtype = tools.get_or_register_dtype("affine", [("a", "u4"), ("b", "u4"), ("count", "u4")])
    reduce = ReductionKernel(dtype, "{1, 0, 0}", "then(a, b)", preamble=AFFINE)
    inclusive = InclusiveScanKernel(dtype, "then(a, b)", preamble=AFFINE)
    exclusive = ExclusiveScanKernel(dtype, "then(a, b)", "{1, 0, 0}", preamble=AFFINE)
    for size in SIZES:
        x, rng = np.ones(size, dtype), np.random.default_rng(size)
        x["a"], x["b"] = rng.choice(np.array([1, 2**32 - 1], "u4"), size), rng.integers(0, 99, size)
        wanted = x.copy()
        wanted["a"], wanted["count"] = np.cumprod(x["a"], dtype="u4"), np.arange(size) + 1
        wanted["b"] = wanted["a"] * np.cumsum(wanted["a"] * x["b"], dtype="u4")  # Each `a` is its own inverse.
        a = to_gpu(x)
        assert reduce(a).get() == wanted[-1]
        assert (inclusive(a, "new").get() == wanted).all()
        found = exclusive(a).get()
        assert found[0].tolist() == (1, 0, 0) and (found[1:] == wanted[:-1]).all()


@pytest.mark.parametrize("dtype", ["u1", "i4", "f8"])
def test_sums(dtype):
    scan, stream = InclusiveScanKernel(dtype, "a + b"), driver.Stream(driver.stream_flags.NON_BLOCKING)
    for size in (0, *SIZES, 5 * 16384 + 1):
        x = np.random.default_rng(size).integers(0, 9, size + 1).astype(dtype)
        for part in (slice(1, None), slice(-1)):
            a = to_gpu(x)[part]
            assert gpuarray.sum(a, stream=stream).get() == x[part].sum()
            assert_array_equal(scan(a, stream=stream).get(), np.cumsum(x[part], dtype=dtype))
    a = gpuarray.zeros(8, dtype)
    for args, words in (
        ((a[1:], a[:-1]), "overlap"),
        ((a, a[1:]), "one length"),
        ((a.view("u2"),), "this scan is for"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            scan(*args)


def test_a_reduction_with_scalars_and_out():
    largest = ReductionKernel("f", "least", "fmaxf(a, fabsf(b))", "a[i] * b[i]", "float least, float *a, float *b")
    a, out = to_gpu(np.array([1, -3, 2], "f")), gpuarray.zeros(2, "f")
    largest(0, a, abs(a), out=out[0])
    largest(5, a[:0], a[:0], out=out[1])
    assert out.get().tolist() == [9, 5]
    with pytest.raises(ValueError, match="must hold one float32"):
        largest(0, a, a, out=out)
    with pytest.raises(ArgumentError, match="do not match"):
        largest(0, a, out)


def test_a_neutral_value_can_be_any_number():
    for dtype, neutral in (("d", -np.inf), ("?", True), ("c8", 1 - 2j)):
        assert ReductionKernel(dtype, neutral, "b")(gpuarray.empty(0, dtype)).item() == neutral


def test_a_users_options_leave_our_headers_alone():
    options = ["-DN=4", "-DWARPS=1", "-DROWS=1", "-std=c++11"]
    a = InclusiveScanKernel("i", "a + b", options=options)(gpuarray.ones(3, "i"))
    assert ReductionKernel("i", 0, "a + b", "N * in[i]", options=options)(a).item() == 24


def test_pycudas_complex_type(backend):
    z = np.array([1 + 2j, -0.5 + 0.25j, 3 - 1j], "c8")
    a = to_gpu(z)
    operation = """pycuda::complex<double> wide = z[i]; auto w = pow(z[i], 3) / (2 + conj(z[i])) + exp(z[i]) * abs(z[i]);
                   w -= pycuda::polar(-2.f, arg(z[i])); w._M_im += real(wide); z[i] = w * k"""
    ElementwiseKernel("pycuda::complex<float> *z, pycuda::complex<float> k", operation)(a, 1j)
    assert_allclose(
        a.get(), (z**3 / (2 + z.conj()) + np.exp(z) * abs(z) + 2 * z / abs(z) + 1j * z.real) * 1j, rtol=1e-5
    )
    fill = ElementwiseKernel("pycuda::complex<float> *z, pycuda::complex<float> k", "z[i] = k")
    for number in (2, 0.5, np.float32(3), np.float64(4)):
        fill(a, number)
        assert a[0].item() == number
    assert characterize.sizeof("S", "struct S { float x; pycuda::complex<float> z; };") == 12


def test_rand():
    np.random.seed(1)
    first, second = curandom.rand((100, 200)).get(), curandom.rand(20000, "d").get()
    np.random.seed(1)
    assert_array_equal(curandom.rand((100, 200)).get(), first)
    for x in (first, second):
        assert x.min() >= 0 and x.max() < 1 and abs(x.mean() - 0.5) < 0.01 and len(np.unique(x)) > 19900
    with pytest.raises(NotImplementedError, match="astype"):
        curandom.rand(3, "c8")


@pytest.mark.parametrize("name", ["XORWOW", "MRG32k3a"][: 2 - EMULATED])
def test_pseudorandom_generators(name):
    def make(offset=0):
        return getattr(curandom, f"{name}RandomNumberGenerator")(lambda n: gpuarray.ones(n, "i"), offset)

    generator, skipping = make(), make(1)
    count = generator.block_count * generator.generators_per_block
    skipping.call_skip_ahead(1)
    skipping.call_skip_ahead_array(gpuarray.ones(count, "u8"))
    assert_array_equal(skipping.gen_uniform(count, "f").get(), generator.gen_uniform((4, count), "f").get()[3])
    normal, poisson = generator.gen_normal(40000, "f").get(), generator.gen_poisson(40000, "u4", 13).get()
    logs = np.log(generator.gen_log_normal(40001, "d", 1, 2).get())
    assert_allclose([normal.mean() + 1, normal.std(), logs.mean(), logs.std(), poisson.var()], [1, 1, 1, 2, 13], 0.05)
    gaps = gpuarray.zeros((5, 2), "f")
    generator.fill_uniform(gaps[:, 1])
    assert (gaps.get() > 0).tolist() == [[False, True]] * 5
    with pytest.raises(TypeError, match="the seeds must be a GPUArray of int32"):
        getattr(curandom, f"{name}RandomNumberGenerator")(np.zeros)


def test_pythons_seed_repeats_the_uniform_seed():
    random.seed(5)
    wanted = random.randint(0, 2**31 - 1)
    random.seed(5)
    assert curandom.seed_getter_uniform(3).get().tolist() == [wanted] * 3


def test_poisson_numbers_with_means_beyond_32_bits():
    generator = curandom.XORWOWRandomNumberGenerator()
    means = np.repeat([[3], [4e9], [1e10], [1e15]], 20000, axis=1)
    generator.fill_poisson(each := to_gpu(means))
    samples = [*zip(each.get(), means[:, 0], strict=True)]
    samples += [(generator.gen_poisson(20000, dtype, 1e10).get().astype("d"), 1e10) for dtype in "fd"]
    for x, mean in samples:
        assert abs(x.mean() - mean) < 0.05 * mean**0.5 and abs(x.var() / mean - 1) < 0.08 and (x == x.round()).all()
    for action, words in (
        (lambda: generator.gen_poisson(4, "u4", 1e10), "Use float64"),
        (lambda: generator.fill_poisson(to_gpu(np.array([1, 2**32 - 1], "u4"))), "Use float64"),
        (lambda: generator.gen_poisson(4, "d", np.inf), "above"),
        (lambda: generator.gen_poisson(4, "d", -1), "negative"),
    ):
        with pytest.raises(ValueError, match=words):
            action()


@pytest.mark.parametrize("name", ["ScrambledSobol64", "Sobol32", "Sobol64", "ScrambledSobol32"][: 4 - 3 * EMULATED])
def test_each_dimension_of_a_sobol_sequence_is_evenly_spread(name):
    generator = getattr(curandom, f"{name}RandomNumberGenerator")()
    points = generator.gen_uniform((16, generator.block_count * generator.generators_per_block), "d").get()
    assert (np.arange(16) == np.sort(np.floor(16 * points), axis=0).T).all()
