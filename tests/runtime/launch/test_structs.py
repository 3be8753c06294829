"""Structs given by their fields, and structured data checked by offsets and types."""

import collections
import ctypes
import dataclasses
import functools
import struct

import ml_dtypes
import numpy as np
import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths, address
from standin.libraries import Tensor, like, ndarray, streams

import jitcache
from jitcache import ArgumentError, In, Out, driver, gpuarray

SOURCE = """
#include <cuda_fp16.h>
#include <cuda/std/array>
#include <cuda/std/span>
struct Range { int first, last; };
struct Job { const float *in; float *out; Range range; float weights[2][2]; bool flag; };
struct Cell { int count; float weight; };
struct Padded { char tag; char name[3]; __half h; short unused; int *p; };
union Either { int i; float f; };
struct Bits { int a : 3, b : 5; };
struct Rich { cuda::std::span<const float> data; cuda::std::array<short, 2> pair; float2 xy; Either either; Cell *cells; };
__global__ void job(Job job) { *job.out = 1; }
__global__ void cell(Cell cell) {}
__global__ void padded(Padded p) {}
__global__ void rich(Rich rich) { rich.cells->count = 0; }
__global__ void bits(Bits bits) {}
__global__ void cells(Cell *cells) { cells->count = 0; }
"""
CELL = np.dtype([("a", "u4"), ("b", "f4")])
Range = collections.namedtuple("Range", "last first")


@dataclasses.dataclass
class Job:
    flag: bool
    in_: object
    out: object
    range: object
    weights: object


@functools.cache
def module(backend="nvcc"):
    libraries.install()
    return jitcache.SourceModule(SOURCE, backend=backend)


def take(name, backend="nvcc"):
    return BothPaths(module(backend).get_function(name))


def fields(**changes):
    return {"in": None, "out": None, "range": (1, 2), "weights": [[1, 2], [3, 4.5]], "flag": True} | changes


def structure(*types, base=ctypes.Structure):
    return type("Mirror", (base,), {"_fields_": [(f"f{id(base)}_{at}", kind) for at, kind in enumerate(types)]})


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@standin.isolated
def test_each_way_to_give_the_fields(backend):
    call, x, y, weights = take("job", backend), Tensor(), ndarray(), [[1, 2], (3, 4.5)]
    expected = address(x.memory) + address(y.memory) + struct.pack("2i4f?7x", 1, 2, 1, 2, 3, 4.5, True)
    for value in (
        {"flag": True, "in": x, "out": y, "range": {"last": 2, "first": 1}, "weights": weights},
        (x, y, [1, np.int64(2)], [np.array(row, "f") for row in weights], True),
        Job(True, x, y, Range(2, 1), weights),
        Job(True, x, y, np.array((1, 2), "i4,i4"), [np.array([1, 2], "f"), struct.pack("2f", 3, 4.5)]),
    ):
        assert call(value)["params"] == [expected] and call.compiled in (None, True)
    for dtype in "fde":
        assert call((x, y, np.array([1, 2], "i"), np.array(weights, dtype), True))["params"] == [expected]
    assert call(collections.OrderedDict(fields(out=y), **{"in": x}))["params"] == [expected]
    rich = take("rich", backend)((x, [1, 2], (3, 4), struct.pack("f", 5), None))
    assert rich["params"] == [address(x.memory) + struct.pack("Q2h4x2ff4xQ", 4, 1, 2, 3, 4, 5, 0)]


@standin.isolated
def test_errors_name_the_field():
    without = {"in": None, "range": (1, 2), "weights": None, "flga": True}
    for value, message in (
        (
            fields(range=(1.5, 2)),
            r"in argument 1 \(Job job\), job.range.first \(int\) needs an integer, but it got the float",
        ),
        (fields(range={"first": 1, "last": 1 << 31}), "job.range.last .* from -2147483648"),
        (fields(range=(1,)), "job.range .* needs the fields first, last.*Missing: last"),
        (fields(range=(1, 2, 3)), "has 3 items"),
        (fields(range=7), "job.range .* in a dict"),
        (without, "Missing: out, flag. Unknown: 'flga'"),
        (collections.namedtuple("Other", "a b c d e")(*fields().values()), "Missing: in, out"),
        (fields(weights=[[1, 2], [3, "4"]]), r"job.weights\[1\]\[1\] \(float\) needs a real number"),
        (fields(weights=[[1, 2]]), r"job.weights \(float\[2\]\[2\]\) needs a list of 2 items"),
        (fields(weights=np.zeros(4, "i")), "is not made of int32"),
        (fields(weights=np.zeros((4, 1), "f")), "a list of 2 items"),
        (fields(out=Tensor("float64")), r"job.out \(float\*\) needs float32 elements"),
        (fields(out=libraries.interface(readonly=True)), "job.out .* writable"),
        (fields(out=ndarray(contiguous=False)), "job.out .*Strided"),
    ):
        with pytest.raises(ArgumentError, match=message):
            take("job")(value)
    with pytest.raises(ArgumentError, match=r"4 bytes.*bit fields"):
        take("bits")({"a": 1, "b": 2})
    assert take("bits")(np.array([9], "i"))["params"] == [struct.pack("i", 9)]


@standin.isolated
def test_a_pointer_field_names_its_stream_and_takes_host_arrays():
    call, streams.torch, streams.cupy = take("job"), 0x5000, 0x6000
    assert (call(fields(out=ndarray()))["stream"], call.compiled in (None, True)) == (0x6000, True)
    both = call(fields(out=ndarray(), **{"in": Tensor()}))
    assert (both["stream"], both["waits"]) == (0x5000, [(0x5000, 0x6000), "launch", (0x6000, 0x5000)])
    assert call(fields())["stream"] == 0
    assert call(fields(out=0x1000))["stream"] == 0x5000  # A raw address follows the libraries.
    source, result = In(np.ones(4, "f")), Out(np.ones(4, "f"))
    launch = call(fields(out=result, **{"in": source}))
    assert launch["params"][0][:16] == address(source.dev_alloc) + address(result.dev_alloc)
    assert not result.array.any()  # The stand-in runs no kernel, and an Out starts as zeros.


@standin.isolated
def test_a_thread_with_no_context_finds_the_device_of_a_field():
    function = module().get_function("job")
    peer = driver.Device(1).retain_primary_context()
    peer.push()
    array = Tensor()
    while driver.Context.get_current():
        driver.Context.pop()
    function(fields(out=array), block=1)
    assert driver.Context.get_device() == driver.Device(1)


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@standin.isolated
def test_structured_values_are_checked_by_offsets_and_types(backend):
    call, right, (c_int, c_float) = take("cell", backend), struct.pack("if", 7, 2), (ctypes.c_int, ctypes.c_float)
    own = call.function.kernel.params[0].dtype
    derived = structure(c_float, base=structure(c_int))
    for value in (
        np.array((7, 2), CELL),
        np.array((7, 2), own)[()],
        structure(c_int, c_float)(7, 2),
        derived(7, 2),
        right,
    ):
        assert call(value)["params"] == [right] and call.compiled in (None, True)
    for value in (
        np.frombuffer(right, "u1"),
        np.frombuffer(right, "u4"),
        np.frombuffer(right, "i4,V4"),
        bytearray(right),
    ):
        assert call(value)["params"] == [right]
    for value, message in (
        (np.array((2, 7), "f4,i4"), "cell.count is int at offset 0, where this has float32"),
        (structure(c_int, c_int)(7, 2), "cell.weight is float at offset 4, where this has int32"),
        (np.zeros((), {"names": ["a"], "formats": ["i4"], "itemsize": 8}), "cell.weight .* no field"),
        (np.zeros((), "i2,i2,f4"), "cell.count .* int16"),
        (np.array([7, 2], "f"), "is not made of float32"),
        (np.array([7, 2], "i"), "is not made of int32"),
    ):
        with pytest.raises(ArgumentError, match=message):
            call(value)
    mirror = structure(ctypes.c_char, c_int * 0, ctypes.c_uint16, ctypes.POINTER(c_int))
    for value in (mirror(), np.zeros((), np.dtype("i1,S3,f2,i2,u8"))):
        assert take("padded", backend)(value)["params"] == [bytes(16)]
    prepared = module(backend).get_function("cell").prepare("8s")
    with pytest.raises(ArgumentError, match=r"cell\.count"):
        prepared.prepared_call(1, 1, np.array((2, 7), "f4,i4"))


@standin.isolated
def test_arrays_of_records_are_checked_by_item_size_too():
    call, rich = take("cells"), take("rich")
    makers = (gpuarray.to_gpu, In, functools.partial(like, "cupy"), functools.partial(like, "interface"))
    for make in makers:
        for dtype in (CELL, "u1", "V8"):  # Bytes are only storage.
            call(make(np.zeros(4, dtype)))
            assert call.compiled in (None, make in makers[::2])
        for dtype, message in (
            ("i4,f4,f4", "records of 8 bytes.*have 12"),
            ("V12", "have 12"),
            ("f4", "Cell elements.*view it as uint8"),
            ("f4,i4", r"Cell\.count is int"),
        ):
            with pytest.raises(ArgumentError, match=message):
                call(make(np.zeros(4, dtype)))
            with pytest.raises(ArgumentError, match=rf"rich\.cells .*{message}"):
                rich((Tensor(), [1, 2], (3, 4), bytes(4), make(np.zeros(4, dtype))))


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@standin.isolated
def test_a_view_never_guesses_the_size_of_its_elements(backend):
    source = """#include <cuda/std/span>
    struct Tagged { int tag; union { float f; int i; }; }; struct Bits { int a : 3, b : 30; }; struct Cell { int n; float w; };
    enum class Label : int { a }; typedef float Triple[3]; struct Floats { float m[32]; };
    """ + "".join(
        f"__global__ void of_{name}(cuda::std::span<{name}> x) {{ x[0] = x[1]; }}\n"
        for name in ("Tagged", "Bits", "Cell", "Label")
    )
    source += "__global__ void of_Triple(cuda::std::span<Triple> x, float4 *v, Floats f) { x[0][0] = 1; }"
    find = jitcache.SourceModule(source, backend=backend).get_function
    for name in ("Tagged", "Bits", "Cell"):
        call = BothPaths(find(f"of_{name}"))
        assert call(gpuarray.zeros(64, "u1"))["params"][0][8:] == struct.pack("Q", 8)
        for dtype, message in (("f", f"{name} elements"), ("i,i,i", "records of 8 bytes")):
            with pytest.raises(ArgumentError, match=message):
                call(gpuarray.zeros(16, dtype))
    floats, triple = gpuarray.zeros(12, "f"), BothPaths(find("of_Triple"))
    for call, args, message in (
        (
            BothPaths(find("of_Label")),
            [floats],
            "size of Label is not known" if backend == "nvcc" else "int32 elements",
        ),
        (triple, [floats, None, bytes(128)], r"size of float \[3\] is not known"),
        (triple, [bytes(16), gpuarray.zeros(4, "f,f,f"), bytes(128)], "records of 16 bytes"),
        (triple, [bytes(16), None, jitcache.TensorMap(floats, 4)], r"Floats f\) needs 128 bytes"),
    ):
        with pytest.raises(ArgumentError, match=message):
            call(*args)


POINTEES = """#include <cuda/std/complex>
namespace c10 { struct alignas(2) Half { unsigned short x; }; struct Float8_e4m3fn { unsigned char x; }; }
namespace cutlass { struct alignas(2) bfloat16_t { unsigned short storage; }; template <class T, int N> struct Array { unsigned words[N / 2]; }; }
struct Huge { float x[1 << 26]; };
struct Point { float x, y, z; }; struct Padded { float x, y, z; int pad; }; struct alignas(16) Wide { float x[4]; };
struct Halves { c10::Half x[2]; }; union Either { float f; int i; }; struct Raw { char bytes[4]; };
enum Plain { first }; enum class Small : short { second };
"""
#: For each element type: the dtypes that its pointer takes, those that it refuses, and its alignment.
POINTERS = {
    "c10::Half": ("float16 uint8", "bfloat16 float32 int16", 2),
    "cutlass::bfloat16_t": ("bfloat16", "float16", 2),
    "c10::Float8_e4m3fn": ("float8_e4m3fn uint8", "float8_e5m2 float16", 1),
    "cutlass::Array<cutlass::bfloat16_t, 8>": ("bfloat16", "int32", 4),
    "Huge": ("float32", "float64", 4),
    "Halves": ("float16", "bfloat16 float32", 2),
    "Point": ("float32 uint8", "float64 int32", 4),
    "Padded": ("float32", "int32", 4),
    "Wide": ("float32", "float64", 16),
    "Either": ("float32 int32", "", 4),
    "Raw": ("float64", "", 1),
    "Plain": ("int32 uint32", "int64 float32 uint8", 4),
    "Small": ("int16", "int32", 2),
    "unsigned char": ("uint8 int8 bool float8_e5m2", "float32 int64", 1),
    "uchar4": ("uint8 uint32", "float32 int64", 4),
    "char": ("float32 int64", "", 1),
    "cuda::std::complex<float>": ("complex64 float32", "complex128", 8),
}


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@standin.isolated
def test_a_pointer_checks_the_dtype_and_the_alignment_of_whatever_it_points_to(backend):
    kernels = (
        f"__global__ void k{n}({element} *p) {{ if (threadIdx.x) *(char *)(p + 1) = sizeof(*p); }}\n"
        for n, element in enumerate(POINTERS)
    )
    module = jitcache.SourceModule(POINTEES + "".join(kernels), backend=backend)
    for number, (right, wrong, alignment) in enumerate(POINTERS.values()):
        call = BothPaths(module.get_function(f"k{number}"))
        for dtype in right.split():
            call(gpuarray.empty(48, getattr(ml_dtypes, dtype, dtype)))
        for dtype in wrong.split():
            with pytest.raises(ArgumentError, match=f"elements, but it got .* of {dtype}"):
                call(gpuarray.empty(48, getattr(ml_dtypes, dtype, dtype)))
        memory, dtype = gpuarray.empty(96, "u1"), getattr(ml_dtypes, right.split()[0], right.split()[0])
        call(gpuarray.GPUArray(2, dtype, gpudata=memory.ptr + alignment, base=memory))
        if alignment > 1:
            with pytest.raises(ArgumentError, match=f"multiple of {alignment}"):
                call(gpuarray.GPUArray(2, dtype, gpudata=memory.ptr + alignment // 2, base=memory))
