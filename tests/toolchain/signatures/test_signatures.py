"""Kernel names, parameter types and linkage, on both backends."""

import pytest
from support import ARCH, SAXPY, compiles, fresh, processes, write

from jitcache import CompileError, LogicError, build
from jitcache.toolchain.binary import binaries, describe

pytestmark = pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
backends = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

SOURCE = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <stdint.h>
typedef float real;
using index_t = uint32_t;
#define INPUT(type, name) const type *__restrict__ name
#define KERNEL(name) __global__ void name(short a, real b)
enum Colour { red = -1 };
enum class Small : unsigned char { one };
struct Point { int a; double b; };
struct Large { char bytes[3000]; };
namespace outer { namespace inner {
__global__ void __launch_bounds__(128) mixed(real a, INPUT(real, x), index_t n, bool flag, size_t, double d) {
    while (n--) d *= x[n];
}
} }
extern "C" __global__ void halves(__half h, __nv_bfloat16 b, __half2 *v, float4 f, int8_t c) {}
__global__ void named(Colour c, Small s, Point p, const Point *ps, const __grid_constant__ Large l) {}
__global__ void pointers(void *v, float **pp, const float *const *cpp, int (*rows)[3], float a[], int (*f)(int, int)) {}
__global__ void nothing() {}
KERNEL(from_macro) {}
#if 0
__global__ void never(int x) {}
#endif
"""
EXPECTED = {
    "outer::inner::mixed": [
        ("float", 4, "float"), ("const float*", 8, "pointer", "float", True), ("unsigned int", 4, "unsigned"),
        ("bool", 1, "bool"), ("unsigned long", 8, "unsigned"), ("double", 8, "float"),
    ],
    "halves": [
        ("__half", 2, "float"), ("__nv_bfloat16", 2, "float"), ("__half2*", 8, "pointer", "__half2", False),
        ("float4", 16, "struct"), ("signed char", 1, "signed"),
    ],
    "named": [
        ("Colour", 4, "signed"), ("Small", 1, "unsigned"), ("Point", 16, "struct"),
        ("const Point*", 8, "pointer", "Point", True), ("Large", 3000, "struct"),
    ],
    "pointers": [
        ("void*", 8, "pointer", "void", False), ("float**", 8, "pointer", "float*", False),
        ("const float* const*", 8, "pointer", "float*", True), ("int (*)[3]", 8, "pointer", "int", False),
        ("float*", 8, "pointer", "float", False), ("int (*)(int, int)", 8, "pointer", "void", True),
    ],
    "nothing": [],
    "from_macro": [("short", 2, "signed"), ("float", 4, "float")],
}  # fmt: skip


def types(kernel):
    return [tuple(param[1:6] if param.kind == "pointer" else param[1:4]) for param in kernel.params]


@pytest.mark.parametrize(
    ("backend", "target", "no_extern_c"),
    [
        ("nvcc", "cubin", False),
        ("nvcc", "ptx", False),
        ("nvcc", "fatbin", True),
        ("nvrtc", "cubin", False),
        ("nvrtc", "ptx", True),
    ],
)
def test_types_come_through_typedefs_macros_and_namespaces(backend, target, no_extern_c):
    source, expected = SOURCE, EXPECTED
    if not no_extern_c:  # A source with a namespace would not get C linkage.
        source = SOURCE.replace("namespace outer { namespace inner {", "").replace("\n} }\n", "\n")
        expected = {name.rpartition("::")[2]: params for name, params in EXPECTED.items()}
    kernels = build(source, arch=ARCH, backend=backend, target=target, no_extern_c=no_extern_c).kernels
    assert {name: types(kernel) for name, kernel in kernels.items()} == expected
    assert [param.name for param in kernels["pointers"].params] == ["v", "pp", "cpp", "rows", "a", "f"]
    assert backend == "nvrtc" or [param.name for param in kernels["mixed"].params] == ["a", "x", "n", "flag", None, "d"]
    assert (kernels["mixed"].symbol == "mixed", kernels["halves"].symbol) == (not no_extern_c, "halves")
    assert (kernels["mixed"].registers is None) == (target == "ptx")


@backends
def test_a_pointer_to_pointers_is_const_only_if_those_pointers_are(backend):
    source = "__global__ void k(const float **x) {} __global__ void k(const float *const *x) {} __global__ void k(float *const **x) {}"
    kernels = build(source, arch=ARCH, backend=backend).kernels
    assert {label: kernel.params[0].const for label, kernel in kernels.items()} == {
        "k(const float**)": False,
        "k(const float* const*)": True,
        "k(float* const**)": False,
    }


@backends
def test_a_variable_has_its_element_type_through_typedefs(backend):
    source = (
        "typedef float Row[3]; typedef int *Ints; __device__ Row rows[2]; __managed__ short count; __device__ Ints p;"
    )
    variables = build(source, arch=ARCH, backend=backend).kernels.variables
    assert {name: each.element for name, each in variables.items()} == {"rows": "float", "count": "short", "p": None}
    assert variables["rows"].field.shape == (2, 3)


@backends
def test_templates_and_name_expressions(backend):
    source = """template <class T> struct Same { typedef T type; };
    template <class T, int N> __global__ void fill(typename Same<T>::type value, const typename Same<T>::type *x) {}
    template <class... T> __global__ void many(T... values) {}
    template __global__ void fill<short, 1>(short, const short *);
    template <class T> __device__ T cell;
    #define WIDE double
    typedef float real;"""
    wanted = ["fill< size_t ,2>", "fill<real, 1 + 2>", "&fill<WIDE, 4>", "many<int, float>", "cell<real>"]
    artifact = build(source, arch=ARCH, backend=backend, name_expressions=wanted)
    kernels = artifact.kernels
    assert sorted(kernels) == [
        "fill<double, 4>",
        "fill<float, 3>",
        "fill<short, 1>",
        "fill<unsigned long, 2>",
        "many<int, float>",
    ]
    for expression, scalar in zip(
        [*wanted[:3], "fill<short,1>"], ("unsigned long", "float", "double", "short"), strict=True
    ):
        assert [param.type for param in kernels[expression].params] == [scalar, f"const {scalar}*"]
    assert [param.type for param in kernels["many<int, float>"].params] == ["int", "float"]
    assert (artifact.names["cell<real>"], artifact.state) == ("_Z4cellIfE", ("cell<float>",))


@backends
@pytest.mark.parametrize("expression", ["missing<int>", "helper"])
def test_a_name_expression_that_is_no_kernel(backend, expression):
    with pytest.raises(CompileError, match=expression.partition("<")[0]):
        build("__device__ int helper() { return 1; }", arch=ARCH, backend=backend, name_expressions=[expression])


@backends
def test_overloads_and_lookups(backend):
    source = "__global__ void k(int *x) {} __global__ void k(float *x) {} namespace a { __global__ void f() {} __global__ void g() {} } namespace b { __global__ void f() {} }"
    kernels = build(source, arch=ARCH, backend=backend).kernels
    assert sorted(kernels) == ["a::f", "a::g", "b::f", "k(float*)", "k(int*)"]
    assert kernels["k(float *)"].symbol == "_Z1kPf" and kernels["g"] == kernels["a::g"] == kernels["_ZN1a1gEv"]
    assert "k" not in kernels and "nope" not in kernels
    with pytest.raises(LogicError, match=r"ambiguous. Use one of:\n  .::f\n  .::f$"):
        kernels.find("f")
    with pytest.raises(LogicError, match=r"(?s)no kernel is named 'nope'.*a::g"):
        kernels.find("nope")


@backends
def test_resources(backend):
    source = """__global__ void shares(int *x) { __shared__ int s[100]; s[threadIdx.x] = *x; __syncthreads(); *x = s[1]; }
    __global__ void __launch_bounds__(1024, 2) spills(volatile float *x) {
        float v[64];
        for (int i = 0; i < 64; i++) v[i] = x[i];
        for (int i = 0; i < 64; i++) x[i] = v[63 - i];
    }"""
    artifact = build(source, arch=ARCH, backend=backend)
    shares, spills = artifact.kernels["shares"], artifact.kernels["spills"]
    assert (shares.shared_bytes, shares.spill_bytes, spills.shared_bytes, spills.registers) == (400, 0, 0, 32)
    assert spills.spill_bytes > 0
    ready = describe.from_image(artifact.image, "").kernels
    assert [ready[k.name][3:5] for k in (shares, spills)] == [shares[3:5], spills[3:5]]


@backends
def test_state_is_the_users_mutable_variables(backend):
    source = """#include <cuda/std/tuple>
    __device__ int counter; __constant__ float table[2]; __device__ const int fixed[] = {1, 2};
    namespace ns { __managed__ int shared; }
    __global__ void k(int i) {
        static int calls; static const int odd[] = {1, 3, 5};
        printf("%f", sinf(table[i]) + fixed[i] + odd[i] + calls++ + counter + ns::shared);
    }"""
    artifact = build("#include <stdio.h>\n" + source, arch=ARCH, backend=backend)
    assert sorted(name.rpartition("::")[2] for name in artifact.state) == ["calls", "counter", "shared", "table"]


def test_a_ready_binary_has_the_types_of_its_mangled_names_and_no_guesses():
    source = SAXPY + 'extern "C" __global__ void plain(float a, int *b) {}'
    for phase in ("-cubin", "-ptx", "-fatbin"):
        kernels = describe.from_image(fresh(source, phase=phase), "").kernels
        assert [param.type for param in kernels["saxpy"].params] == ["float", "const float*", "float*", "unsigned long"]
        assert types(kernels["plain"]) == [("?", 4, "unknown"), ("?", 8, "unknown")]


def test_a_fatbin_whose_archs_disagree_is_refused():
    source = "#if __CUDA_ARCH__ < 900\ntypedef int T;\n#else\ntypedef float T;\n#endif\n__global__ void k(T x) {}"
    with pytest.raises(CompileError, match=r"k\(int x\) and k\(float x\)"):
        build(source, arch=[80, 90])


K = "\n__global__ void k(int *x) {}\n"
WRAPPABLE = {
    "static overloads": "static __device__ int f(int) { return 1; } static __device__ int f(float) { return 1; }" + K,
    "own C++ block": 'extern "C++" { template <class T> __device__ T f(T x) { return x; } }' + K,
    "own C++ declaration": 'extern "C++" template <class T> __device__ T f(T x) { return x; }' + K,
    "closes the wrapper": '} template <class T> __device__ T f(T x) { return x; } extern "C" {' + K,
    "members": "struct S { __device__ int f(int) { return 1; } __device__ int f(float); }; __device__ int S::f(float) { return 1; }"
    + K,
    "declared, then defined": "__device__ int f(int); __device__ int f(int) { return 1; }" + K,
    "template in a string or comment": '__device__ const char *s() { return "template <{"; } // template <' + K,
    "template switched off": "#if 0\ntemplate <class T> struct S {};\n#endif" + K,
    "two branches": "#ifdef A\n__device__ int f(int) { return 1; }\n#else\n__device__ int f(float) { return 1; }\n#endif"
    + K,
    "C header": "#include <stdio.h>\n#include <math.h>" + K,
}


@backends
@pytest.mark.parametrize("name", WRAPPABLE)
def test_what_pycudas_wrapper_compiles_has_its_symbols(name, backend):
    theirs = binaries.read(fresh(f'extern "C" {{\n{WRAPPABLE[name]}\n}}', "-w", phase="-ptx")).kernels
    ours = build(WRAPPABLE[name], arch=ARCH, backend=backend, target="ptx").kernels
    assert [kernel.symbol for kernel in ours.values()] == list(theirs) == ["k"]


@pytest.mark.parametrize(
    "source",
    [
        "template <class T> __device__ T f(T x) { return x; }",
        "struct S { template <class T> __device__ T f(T x) { return x; } };",
        "__device__ inline int f(int) { return 1; } __device__ inline int f(float) { return 1; }",
        "struct A {}; __device__ A operator+(A a, A) { return a; } __device__ A operator+(A a, int) { return a; }",
        '#include "templates.h"',
    ],
)
def test_what_the_wrapper_breaks_needs_no_failed_first_try(source):
    with processes() as started:
        artifact = build(
            source + K, arch=ARCH, cache_dir=False, headers={"templates.h": "template <class T> struct S {};"}
        )
    assert (artifact.kernels["k"].symbol, compiles(started)) == ("_Z1kPi", 1)


@backends
def test_what_the_wrapper_breaks_unforeseen_still_compiles(backend):
    assert (
        build("__device__ float3 min(float3 a, float3) { return a; }" + K, arch=ARCH, backend=backend)
        .kernels["k"]
        .symbol
        == "_Z1kPi"
    )


@backends
def test_a_toolkit_header_inside_the_users_header_stays_outside_the_wrapper(backend, tmp_path):
    write(tmp_path / "mine.h", "#include <cuda_fp16.h>\n#include <type_traits>")
    artifact = build('#include "mine.h"' + K, arch=ARCH, backend=backend, include_dirs=[tmp_path])
    assert artifact.kernels["k"].symbol == "k"
