"""Default arguments. The judge is g++, which calls the same declarations as ordinary functions."""

import random
import subprocess

import pytest
from support import ARCH, compiles, fresh, machine_code, processes, write

import jitcache

both = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

PRELUDE = """
#define EPS 1e-5f
struct Point { int x; float y[2]; };
enum class Mode : short { A, B = -3 };
constexpr int TILE = 32;
const float half_way = 0.5f;
template <class A, class B> struct Same { static constexpr bool value = true; };
constexpr long twice(long n) { return 2 * n; }
"""
DEFAULTS = {
    "int": [
        "0",
        "-7",
        "TILE / 3",
        "'a'",
        "2.9",
        "sizeof(Point)",
        "1 << 4",
        "(TILE > 2 ? 3 : 4)",
        "TILE < 2 ? 4 : 8",
        "1 <= TILE",
        "{}",
    ],
    "unsigned char": ["255", "true", "{9}"],
    "long": ["1L << 40", "twice(TILE)", "-1", "0x7fffffffffffffff"],
    "float": ["EPS", "1 / 3.0", "-0.f", "half_way", "16777217", "1e-42f", "0x1p-3f"],
    "double": ["0.1f", "0.1", "TILE", "1e308 /* , */"],
    "bool": ["true", "2", "TILE == 31", "TILE < 40", "TILE > 40", "3 >= TILE", "Same<int, long>::value"],
    "const float *": ["nullptr", "0", "NULL"],
    "Mode": ["Mode::B", "Mode(7)"],
    "Point": ["{1, {2, 3}}", "Point{TILE}", "Point()"],
}


def defaults_of(source, name="k", **options):
    kernel = jitcache.build(source, **{"arch": ARCH, **options}).kernels[name]
    return [default and default.data for default in kernel.defaults]


def ints(*numbers):
    return [None if each is None else each.to_bytes(4, "little", signed=True) for each in numbers]


@both
@pytest.mark.parametrize("seed", range(2))
def test_each_default_has_the_bytes_that_a_call_in_cxx_gives_it(seed, backend, tmp_path):
    pairs = [(kind, text) for kind, texts in DEFAULTS.items() for text in texts]
    random.Random(seed).shuffle(pairs)
    head = "void k(" + ",\n".join(f"{kind} p{at} = {text}" for at, (kind, text) in enumerate(pairs)) + ")"
    shown = "".join(f"fwrite(&p{at}, sizeof p{at}, 1, stdout);" for at in range(len(pairs)))
    program = write(tmp_path / "main.cpp", f"#include <cstdio>\n{PRELUDE}{head} {{ {shown} }} int main() {{ k(); }}")
    subprocess.run(["g++", "-w", program, "-o", tmp_path / "main"], check=True)
    wanted = subprocess.run([tmp_path / "main"], capture_output=True).stdout
    assert b"".join(defaults_of(f"{PRELUDE}__global__ {head} {{}}", backend=backend, options=["-w"])) == wanted


@both
@pytest.mark.parametrize("options", [[], ["-G"], ["--use_fast_math", "-rdc=true"]])
def test_the_toolkits_constructors_count_as_constants(options, backend):
    source = """#include <cuda_fp16.h>
    #include <cuda_bf16.h>
    __global__ void k(uint3 a = make_uint3(1, 2, 3), __half b = 1.5f, __nv_bfloat16 c = -2, dim3 d = 5) {}"""
    found = defaults_of(source, backend=backend, options=options)
    assert found == [b"".join(ints(1, 2, 3)), b"\0\x3e", b"\0\xc0", b"".join(ints(5, 1, 1))]


@both
def test_names_mean_what_they_do_at_the_declaration(backend):
    source = """
    constexpr int N = 1;
    constexpr int pick(long) { return 10; }
    #define M 100
    namespace inner { __global__ void k(int a, int b = pick(0), int c = M); constexpr int N = 2; }
    namespace inner { __global__ void k(int a = N, int b, int c) {} }
    constexpr int pick(int) { return 20; }
    #undef M
    #define M 200
    #if TILE > 4
    __global__ void other(int n = 1) {}
    #else
    __global__ void other(int n = 2) {}
    #endif
    """
    assert defaults_of(source, backend=backend) == ints(2, 10, 100)
    assert defaults_of(source, "other", backend=backend) == ints(2)
    assert defaults_of(source, "other", backend=backend, defines={"TILE": 8}) == ints(1)


@both
def test_overloads_and_instances_each_have_their_own(backend):
    source = """
    __global__ void k(float *, int n = 1) {}
    __global__ void k(int *, int n = 2) {}
    __global__ void k(char *, int n) {}
    template <class T, int N = 3> static __global__ void __launch_bounds__(64) t(T *, int n = N * sizeof(T)) {}
    """
    options = {"backend": backend, "name_expressions": ["t<short>", "t<double, 5>"]}
    found = [defaults_of(source, name, **options) for name in ("k(float*, int)", "k(int*, int)", "t<short>")]
    assert found == [ints(None, 1), ints(None, 2), ints(None, 6)]
    assert defaults_of(source, "t<double, 5>", **options) == ints(None, 40)
    assert not any(defaults_of(source, "k(char*, int)", **options))


@both
def test_one_that_is_no_constant_has_no_value_and_spares_the_others(backend):
    source = """
    int count = 3;
    int next() { return count++; }
    __host__ __device__ int both() { return next(); }
    __host__ __device__ inline int reads() { return count; }
    __constant__ int limit = 4;
    constexpr int N = 5;
    __global__ void k(int a = count, int b = N, int c = next(), int d = both(), int e = limit, const char *f = "x",
                      int g = __builtin_LINE(), int i = reads(), int h = N + 1) {}"""
    found = defaults_of(source, backend=backend, options=["-w"])
    assert found == ints(None, 5, None, None, None, None, None, None, 6)


def test_a_default_that_the_archs_disagree_on_has_no_value():
    source = "#ifdef __CUDA_ARCH__\n__global__ void k(int a = __CUDA_ARCH__, int b = 2) {}\n#endif"
    assert defaults_of(source, arch=["sm_80", "sm_90"]) == ints(None, 2)


def test_they_leave_the_binary_alone_and_survive_saving_and_linking(tmp_path):
    source = "constexpr int N = 7; __global__ void k(int *x, int n = N) { *x = n; }"
    artifact = jitcache.build(source, arch=ARCH)
    assert machine_code(artifact.image) == machine_code(fresh(source))
    artifact.save(tmp_path / "saved")
    linked = jitcache.link([jitcache.build(source, arch=ARCH, options=["-rdc=true"])], arch=ARCH)
    for each in (jitcache.Artifact.load(tmp_path / "saved"), linked):
        assert each.kernels["k"].signature == "k(int* x, int n = N)"
        assert each.kernels["k"].defaults[1].data == ints(7)[0]


def test_literals_cost_an_edit_no_further_compile(cache):
    source = "__global__ void k(int *x, float eps = 1e-5f, uint3 n = make_uint3(0, 0, 1), int *y = nullptr) { *x = V; }"
    first = defaults_of(source.replace("V", "1"))
    with processes() as commands:
        assert defaults_of(source.replace("V", "2")) == first and all(first[1:])
    assert compiles(commands) == 1
