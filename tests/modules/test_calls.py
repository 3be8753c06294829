"""Calls that name their arguments or leave some out, and templates that are given theirs by name or choose a built one."""

import inspect
import pickle
import random
import struct
from unittest import mock

import numpy as np
import pytest
import standin
from standin import libraries

from jitcache import ArgumentError, Function, SourceModule, Template, gpuarray, load
from jitcache.runtime.launcher import COMPILED

both = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

SOURCE = """
__device__ int unknown;
__global__ void norm(float *x, int n, float eps = 0.5f, const float *w = nullptr, uint3 size = make_uint3(1, 2, 3)) {}
__global__ void clash(int block, int in, int n = 4) {}
__global__ void runtime(int n = unknown, int m = 2) {}
template <class T, bool NEOX, int N = 8> __global__ void rope(const T *x, T scale = N) {}
template <bool FORWARD, class T, class U = T> __global__ void turn(T *x, U *y = nullptr) {}
"""
#: Types that are named and laid out as CuTe's are.
CUTE = """
namespace cute {
template <auto N> struct C {};
template <class... T> struct Items {};
template <class T, class... R> struct Items<T, R...> { T first; Items<R...> rest; };
template <auto N, class... R> struct Items<C<N>, R...> : Items<R...> {};
template <class... T> struct tuple : Items<T...> {};
}
using namespace cute;
using Tile = tuple<C<128>, C<8>>;
template <class Shape, class Tiler, class T, class Stride, class Alpha>
__global__ void gemm(Shape shape, Tiler tiler, const T *a, Stride stride, Tiler, Alpha alpha) {}
template <int N, class T> __global__ void only(T *x) {}
"""
SHAPE = "tuple<int, tuple<int, long>>"
BUILT = [
    f"gemm<{SHAPE}, Tile, float, tuple<C<1>, int>, float>",
    f"gemm<{SHAPE}, Tile, float, tuple<int, C<1>>, float>",
    f"gemm<{SHAPE}, Tile, double, tuple<int, C<1>>, double>",
    "only<64, float>",
]


def launched(kernel, *args, **named):
    """The symbol and the parameters of a call. The compiled path must take its repeats, and give the same."""
    standin.calls()
    for _ in range(2):
        kernel(*args, **named, block=1)
    with (
        mock.patch.object(Function, "_call", side_effect=Function._call, autospec=True) as slow,
        mock.patch.object(Template, "instance_for", side_effect=Template.instance_for, autospec=True) as deduced,
    ):
        kernel(*args, **named, block=1)
    first, *others = [(call["kernel"], call["params"]) for call in standin.calls("launch")]
    assert others == [first, first] and (slow.called or deduced.called) == (not COMPILED)
    return first


def refused(kernel, *args, **named):
    standin.calls()
    with pytest.raises(ArgumentError) as caught:
        kernel(*args, **named, block=1)
    assert not standin.calls("launch")
    return str(caught.value)


@both
@standin.isolated
def test_arguments_by_name_and_defaults(backend):
    module, x = SourceModule(SOURCE, backend=backend, options=["-w"]), gpuarray.zeros(4, np.float32)
    norm = module.get_function("norm")
    full = launched(norm, x, 4, 0.5, None, (1, 2, 3))
    assert launched(norm, x, 4) == launched(norm, n=4, x=x) == launched(norm, x, size=(1, 2, 3), n=4) == full
    assert launched(norm, x, 4, w=x, time_kernel=False) == launched(norm, x, 4, 0.5, x, (1, 2, 3)) != full
    assert launched(norm, x, **{"".join(["e", "p", "s"]): 2, "n": 4})[1][2] == struct.pack("f", 2)
    assert launched(module.get_function("clash"), 1, in_=2)[1] == [struct.pack("i", each) for each in (1, 2, 4)]
    assert launched(module.get_function("runtime"), 5)[1] == [struct.pack("i", each) for each in (5, 2)]
    assert norm.benchmark(x, n=4, block=1, repeat=2, restore=True).runs == 2
    assert launched(pickle.loads(pickle.dumps(norm)), x, 4) == full
    signature = inspect.signature(norm)
    assert signature.bind(x, n=4, block=1) and signature.parameters["eps"].default == "0.5f"


@standin.isolated
def test_a_call_that_does_not_match_is_refused_on_both_paths():
    module, x = SourceModule(SOURCE, options=["-w"]), gpuarray.zeros(4, np.float32)
    norm = module.get_function("norm")
    launched(norm, x, n=4)
    assert "argument 2 (int n) needs an integer" in refused(norm, x, n=4.5)
    assert "is missing argument 2 (int n)" in refused(norm, x, eps=1.0)
    assert "got n twice: by name, and as argument 2" in refused(norm, x, 4, n=4)
    assert "got n twice" in refused(norm, x, 4, 0.5, None, (1, 2, 3), n=4)
    assert "unknown keyword 'esp'. Its parameters are x, n, eps, w, size" in refused(norm, x, 4, esp=1.0)
    assert "takes 2 to 5 arguments, but it got 6" in refused(norm, x, 4, 0.5, None, (1, 2, 3), 6)
    assert "is missing argument 1 (int block)" in refused(module.get_function("clash"), in_=2)
    message = refused(module.get_function("runtime"), m=3)
    assert "argument 1 (int n) must be passed. Its default, unknown, is not a constant" in message


@standin.isolated
def test_random_calls_bind_as_python_would():
    def model(a, b, c=30, d=40, e=50):
        return [struct.pack("i", each) for each in (a, b, c, d, e)]

    source = "struct E {}; __global__ void k(int a, E, int b, int c = 30, E = {}, int d = 40, int e = 50) {}"
    kernel, rng = SourceModule(source).get_function("k"), random.Random(0)
    for _ in range(400):  # That is more shapes than the compiled path remembers.
        args = [rng.randrange(9) for _ in range(rng.randrange(6))]
        named = {name: rng.randrange(9) for name in rng.sample("abcde", rng.randrange(4))}
        try:
            wanted = model(*args, **named)
        except TypeError:
            refused(kernel, *args, **named)
            continue
        for _ in range(2):
            kernel(*args, **named, block=1)
        assert [[p for p in call["params"] if len(p) == 4] for call in standin.calls("launch")] == [wanted] * 2


@standin.isolated
def test_kernels_with_the_same_parameters_keep_their_own_defaults():
    for n in (1, 2):
        kernel = SourceModule(f"__global__ void k(int n = {n}) {{}}").get_function("k")
        assert launched(kernel)[1] == [struct.pack("i", n)]


@both
@standin.isolated
def test_template_arguments_by_name(backend):
    module = SourceModule(SOURCE, backend=backend, options=["-w"])
    rope, turn = module.get_function("rope"), module.get_function("turn")
    x, doubles = gpuarray.zeros(4, np.float32), gpuarray.zeros(4, np.float64)
    neox = rope.bind(NEOX=True)
    assert neox is rope.bind(NEOX=True) and repr(neox) == "<Template rope<T, true, N>>"
    assert neox.instance_for(x).kernel.name == "rope<float, true, 8>"
    assert launched(neox, x)[1][1] == struct.pack("f", 8)
    assert launched(neox, scale=2, x=doubles)[1][1] == launched(neox, doubles, 2)[1][1] == struct.pack("d", 2)
    assert launched(neox.bind(N=3), x=x)[1][1] == struct.pack("f", 3)
    assert neox[np.float32].kernel.name == "rope<float, true, 8>"
    assert isinstance(rope.bind(N=1, T="int", NEOX=False), Function)
    assert pickle.loads(pickle.dumps(neox)).instance_for(doubles).kernel.name == "rope<double, true, 8>"
    assert turn.bind(FORWARD=False).instance_for(y=doubles, x=x).kernel.name == "turn<false, float, double>"
    assert turn[True].instance_for(x).kernel.name == "turn<true, float, float>"
    for arguments, words in [
        ({"NEO": True}, "no open parameter named 'NEO'. It has T, N"),
        ({"NEOX": False}, "no open parameter named 'NEOX'"),
        ({"N": "1, 2"}, "N is one parameter"),
        ({"N": 1.5}, "is not C[+][+] text"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            neox.bind(**arguments)
    assert "NEOX cannot be deduced" in refused(rope, x)


@both
@standin.isolated
def test_a_bare_name_chooses_among_the_built_instances(backend):
    libraries.install()
    module = SourceModule(CUTE, backend=backend, name_expressions=BUILT, options=["-std=c++17"])
    gemm, a, doubles = module.get_function("gemm"), libraries.Tensor(), libraries.Tensor("float64")
    by_columns, by_rows, wide = (module.artifact.names[name] for name in BUILT[:3])
    for _ in range(2):
        assert launched(gemm, (2, 3, 4), a, (1, 7), 1.0)[0] == by_columns
        assert launched(gemm, (2, 3, 4), a, (7, 1), 1)[0] == by_rows
        assert launched(gemm, (2, 3, 4), doubles, (7, 1), 1.0)[0] == wide
    assert launched(gemm, (2, 3, 4), (128, 8), doubles, (7,), (), 1.0)[0] == wide
    assert "2 built instances fit" in (message := refused(gemm, (2, 3, 4), a, (1, 1), 1.0))
    assert "\n  Stride=cute::tuple<cute::C<1>, int>" in message
    assert launched(gemm.bind(Stride="cute::tuple<int,cute::C<1>>"), (2, 3, 4), a, (1, 1), 1.0)[0] == by_rows
    assert "no built instance fits" in (message := refused(gemm, (2, 3, 4), a, (7, 7), 1.0))
    assert (
        "stride[0] needs 1, but it got the int 7" in message and "its T is double, and the call's is float" in message
    )

    assert refused(gemm, (2, 3, 4), a, (1, 7), alfa=1.0).startswith("gemm got the unknown keyword 'alfa'")
    only = module.get_function("only")
    assert launched(only, a)[0] == only.kernel.symbol == module.artifact.names[BUILT[3]]
    assert "its T is float, and the call's is double" in refused(only, doubles)
    both_built = SourceModule(
        SOURCE, backend=backend, name_expressions=["rope<int, true, 2>", "rope<int, true>"], options=["-w"]
    )
    assert both_built.get_function("rope").instance_for(libraries.Tensor("int32")).kernel.name == "rope<int, true, 8>"
    assert only[32].instance_for(doubles).kernel.name == "only<32, double>"
    assert launched(load(module.artifact.image).get_function("only"), a)[0] == only.kernel.symbol


@both
@standin.isolated
def test_types_that_real_kernels_take(backend):
    source = """#include <cstdint>
    namespace cutlass { struct half_t { uint16_t storage; }; struct bfloat16_t { uint16_t storage; }; }
    namespace cute {
    template <class S, class D> struct Layout : private tuple<S, D> {};
    template <class P> struct ViewEngine { P storage; };
    template <class E, class L> struct Tensor { tuple<L, E> rep; };
    }
    struct Sizes { int64_t a; int32_t b; int16_t c; signed d; };
    using Matrix = Layout<tuple<int, C<4>>, tuple<long, C<1>>>;
    __global__ void scalars(Sizes sizes, cutlass::half_t alpha, cutlass::bfloat16_t beta, Matrix layout) {}
    __global__ void tensor(Tensor<ViewEngine<float *>, Layout<tuple<int, C<4>>, tuple<C<4>, C<1>>>> x) {}
    __device__ float same(float x) { return x; }
    template <class T, float (*Op)(float)> __global__ void apply(T *x) { *x = Op(*x); }"""
    module = SourceModule(source.replace("\n", "\n" + CUTE, 1), backend=backend, options=["-std=c++17"])
    scalars, x = module.get_function("scalars"), gpuarray.zeros(8, np.float32)
    sizes, alpha, beta, layout = launched(scalars, (-1, -2, -3, -4), 1, 2.0, (5, 4, 6, 1))[1]
    assert (struct.unpack_from("qihi", sizes), alpha, beta) == ((-1, -2, -3, -4), b"\0\x3c", b"\0\x40")
    assert sorted(np.frombuffer(layout, np.int32))[-2:] == [5, 6]
    assert "needs a real number" in refused(scalars, (0, 0, 0, 0), (1,), 2.0, (5, 6))
    scalars((0, 0, 0, 0), b"\1\0", np.uint16([2]), (5, 6), block=1)
    assert standin.calls("launch")[0]["params"][1:3] == [b"\1\0", b"\2\0"]
    apply = module.get_function("apply")
    assert "same" in apply.bind(Op="same").instance_for(x).kernel.name
    assert "Op is a template parameter of apply. Give it by bind(Op=...)" in refused(apply, x, Op="same")
    if backend == "nvcc":
        assert struct.pack("Q", x.ptr) in launched(module.get_function("tensor"), (x, 2, 4, 4, 1))[1][0]


@standin.isolated
def test_the_choice_does_not_depend_on_earlier_calls():
    source = "template <class T> struct Of { using type = T; }; template <class I> __global__ void k(typename Of<I>::type) {}"
    kernel = SourceModule(source, name_expressions=["k<short>", "k<long>", "k<float>"]).get_function("k")
    assert kernel.instance_for(0.5).kernel.name == "k<float>"
    for value in (1, 100_000, 100_000, 1):
        assert "3 built instances fit" in refused(kernel, value)


@both
@standin.isolated
def test_empty_parameters_and_flat_tuples(backend):
    module = SourceModule(CUTE, backend=backend, name_expressions=BUILT[:1], options=["-std=c++17"])
    gemm, a = module.get_function(BUILT[0]), gpuarray.zeros(4, np.float32)
    _, params = full = launched(gemm, (2, 3, 4), (), a, (1, 7), (), 1.0)
    shape = np.frombuffer(params[0], gemm.kernel.params[0].dtype)[0]
    inner = shape["rest"]["first"]
    assert (shape["first"], inner["first"], inner["rest"]["first"], params[3][:4]) == (2, 3, 4, struct.pack("i", 7))
    assert launched(gemm, [2, 3, 4], a, (7,), 1.0) == launched(gemm, (2, 3, 4), a, alpha=1, stride=(1, 7)) == full
    standin.calls()
    gemm((2, (3, 4)), (), a, (7,), 1.0, block=1)
    gemm((2, ((3, (4,)),)), a, {"first": 7}, 1.0, block=1)
    assert [call["params"] for call in standin.calls("launch")] == [params] * 2
    assert "needs a tuple of 3 integers, but it got" in refused(gemm, (2, 3), a, (7,), 1.0)
    assert "tiler[0] (fixed by the type) needs 128" in refused(gemm, (2, 3, 4), a, (7,), 1.0, tiler=(64, 8))
    assert "shape[1] (int) needs an integer" in refused(gemm, (2, 3.5, 4), a, (7,), 1.0)

    # An instance that is built on demand can have its empty parameters left out too.
    on_demand = module.get_function("gemm").bind(Shape="tuple<int, int>", Tiler="Tile", Stride="tuple<long>")
    function = on_demand.instance_for((2, 3), gpuarray.zeros(4, np.int32), (5,), np.float32(1))
    assert [param.type for param in function.kernel.params[2::3]] == ["const int*", "float"]
