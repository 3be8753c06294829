"""The `extern "C"` wrapper never changes what a source means, and keeps every plain symbol that it can."""

import pytest
import standin
from support import ARCH, code, compiles, fresh, machine_code, processes, store, write

import jitcache
from jitcache import build, link
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.comparison import cxx_names

pytestmark = pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
backends = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

TWO = "namespace a { __shared__ int x; } namespace b { __shared__ int x; }"
RACE = "a::x = 1; b::x = 2; *o = a::x;"
SQRT = "namespace safe { __device__ double sqrt(double v) { return v > 0 ? ::sqrt(v) : 0; } }"
MACROS = "#define OPEN(name) namespace name {\n#define CLOSE }\n"
#: Each stores the value in `*o`, and `k` keeps its plain symbol.
CLASHES = {
    "shared": (f"{TWO} __global__ void k(int *o) {{ {RACE} }}", 1),
    "library": (f"{SQRT} __global__ void k(int *o) {{ *o = safe::sqrt(9); }}", 3),
    "global": ("__shared__ int x; namespace b { __shared__ int x; } void __global__ k(int *o) { x = 1; b::x = 2; *o = x; }", 1),
    "unnamed": ("namespace { __shared__ int x; } namespace b { __shared__ int x; } __global__ void k(int *o) { x = 1; b::x = 2; *o = x; }", 1),
    "nested": ("namespace a { __shared__ int x; inline namespace v { namespace b { __shared__ int x; } } } using namespace a::v;"
               f"__global__ void k(int *o) {{ namespace c = b; {RACE} }}", 1),
    "kernel inside": (f"{TWO} namespace a::c {{ __global__ void __launch_bounds__(32) k(int *o) {{ {RACE} }} }}", 1),
    "macros": (f"{MACROS}OPEN(a) __shared__ int x; CLOSE\nOPEN(b) __shared__ int x;\nCLOSE __global__ void k(int *o) {{ {RACE} }}", 1),
    "kernel in a macro's namespace": (f"{MACROS}{TWO} OPEN(c) __global__ void k(int *o) {{ {RACE} }} CLOSE", 1),
    "digraphs": (f"namespace a <% __shared__ int x; %> name\\\nspace b <% __shared__ int x; %> __global__ void k(int *o) {{ {RACE} }}", 1),
    "header": (f'#include "two.h"\n__global__ void k(int *o) {{ {RACE} }}', 1),
    "only in the wrapper": (f'}} template <class T> struct S {{}}; extern "C" {{ {TWO} __global__ void k(int *o) {{ {RACE} }}', 1),
    "friend": ("namespace m { struct S { friend __device__ double fabs(double v) { return 7; } }; } __global__ void k(int *o) { *o = fabs(-2.0); }", 2),
}  # fmt: skip


@backends
@pytest.mark.parametrize("case", CLASHES)
def test_names_that_c_linkage_would_merge(case, backend, tmp_path):
    source, value = CLASHES[case]
    write(tmp_path / "two.h", f"#pragma once\n{TWO}")
    artifact = build(source, arch=ARCH, backend=backend, include_dirs=[tmp_path])
    assert machine_code(artifact.image) == machine_code(fresh(store(value)))
    assert (artifact.kernels["k"].symbol, artifact.kernels["k"].params[0].type) == ("k", "int*")


@pytest.mark.parametrize(
    "arguments",
    [
        {"target": "ptx"},
        {"arch": [80, 90]},
        {"options": "-lineinfo"},
        {"options": "-lineinfo", "backend": "nvrtc"},
        {"target": "ltoir"},
        {"target": "ltoir", "backend": "nvrtc"},
    ],
    ids=str,
)
def test_every_kind_of_output_is_compared(arguments):
    artifact = build(CLASHES["shared"][0], **{"arch": ARCH, **arguments})
    cubin = artifact.image if artifact.target in ("cubin", "fatbin") else link(artifact, arch=ARCH).image
    if artifact.target == "fatbin":
        cubin = dict(binaries.fatbin_members(artifact.image))[ARCH]
    assert (machine_code(cubin), artifact.kernels["k"].symbol) == (machine_code(fresh(store(1))), "k")


HARMLESS = """
namespace cfg { __constant__ float taps[4]; constexpr int n = 4; }
__global__ void first(float *x) { __shared__ float s[9]; s[threadIdx.x] = *x; __syncthreads(); if (s[3] > 1) printf("%f", sinf(s[2])); }
namespace lib {
__device__ __noinline__ float tap(int i) { static int calls; assert(i < cfg::n); return cfg::taps[i] + calls++; }
__global__ void second(float *x) { for (int i = 0; i < *x; i++) x[i] = tap(i); }
}
__global__ void third(float *x) { *x = lib::tap(1); printf("done"); }"""


@backends
@pytest.mark.parametrize("options", ["", "-rdc=true", "-G"])
def test_where_nothing_is_merged_every_symbol_stays_plain(backend, options):
    artifact = build("#include <assert.h>\n#include <stdio.h>" + HARMLESS, arch=ARCH, backend=backend, options=options)
    assert {name: kernel.symbol for name, kernel in artifact.kernels.items()} == {
        "first": "first",
        "lib::second": "second",
        "third": "third",
    }
    assert artifact.names["cfg::taps"] == "taps"


@backends
@standin.isolated
def test_a_variable_is_found_by_its_cxx_name(backend):
    alone = "namespace cfg { __constant__ float taps[4]; } __global__ void k(float *x) { *x = cfg::taps[1]; }"
    for source in (alone, alone + "template <class T> struct S {};"):
        module = jitcache.SourceModule(source, backend=backend)
        assert len({module.get_global(name) for name in ("cfg::taps", "taps", "::cfg::taps", "cfg :: taps")}) == 1
        with pytest.raises(jitcache.LogicError, match="has: cfg::taps"):
            module.get_global("other::taps")
    module = jitcache.SourceModule(alone + "namespace old { __constant__ float taps[4]; }", backend=backend)
    assert module.get_global("cfg::taps") != module.get_global("old::taps")
    with pytest.raises(jitcache.LogicError, match="old::taps"):
        module.get_global("taps")


@backends
def test_linked_sources_keep_their_inline_functions_apart(backend):
    def part(source):
        return build(source, arch=ARCH, backend=backend, target="ltoir")

    library = "namespace %s { inline __device__ int get() { return %d; } __device__ int %s_get() { return get(); } }"
    kernel = "namespace a { __device__ int a_get(); } namespace b { __device__ int b_get(); }"
    kernel += "__global__ void k(int *o) { *o = 10 * a::a_get() + b::b_get(); }"
    linked = link([part(kernel), part(library % ("a", 1, "a")), part(library % ("b", 2, "b"))])
    assert code(linked.image)[".text.k"] == code(fresh(store(12)))[".text.k"]


@backends
def test_an_unnamed_namespace_costs_no_plain_symbol_and_is_not_shared(backend):
    def part(source, options="-rdc=true"):
        return build(source, arch=ARCH, backend=backend, options=options)

    kernels = (
        "namespace { __constant__ int c; __global__ void q(int *o) { *o = c; } } __global__ void k(int *o) { *o = 1; }"
    )
    for options in ("", "-rdc=true"):
        found = part(kernels, options).kernels
        assert found["k"].symbol == "k" and (found["q"].symbol == "q" or backend == "nvrtc")  # It always mangles q.
    helper = "namespace { __device__ int h(int v) { return v * v; } }"
    library = part(helper + "namespace lib { __device__ int gain; __device__ int f(int v) { return h(v) * gain; } }")
    caller = part(helper + "namespace lib { __device__ int f(int); } __global__ void k(int *o) { *o = lib::f(h(*o)); }")
    assert list(link([caller, library]).kernels) == ["k"]


@pytest.mark.parametrize(
    "declaration", ["__constant__ float g(9.8f);", "__device__ int g(1);", "__constant__ struct S g{1};"]
)
def test_a_variable_has_its_cxx_name_however_it_is_initialised(declaration):
    source = f"struct S {{ int a; }}; namespace cfg {{ {declaration} }} __global__ void k() {{}}"
    assert build(source, arch=ARCH).names == {"cfg::g": "g"}


def test_a_namespace_of_unique_functions_compiles_once():
    source = """namespace util { __device__ void fill() {} struct P { int a; }; constexpr int two = 2; using std::size_t;
    __device__ int doubled(P p) { return two * p.a; } __global__ void doubler(int *x) { *x = doubled({*x}); } }
    using util::doubled;"""
    with processes() as started:
        assert build(source, arch=ARCH, cache_dir=False).kernels["util::doubler"].symbol == "doubler"
    assert compiles(started) == 1


def test_ptx_that_differs_in_more_than_names_is_told_apart():
    bare = ".global .u32 _ZN1a1xE; .visible .entry _Z1kv() { add.s32 %r1, %r2, 1; st.u32 [_ZN1a1xE], %r1; ret; }"
    plain = bare.replace("_ZN1a1xE", "x").replace("_Z1kv", "k")
    assert cxx_names(bare, plain) == {"x": "a::x", "k": "k"}
    for old, new in (("add", "sub"), (", 1;", ", 2;"), ("ret", "trap"), (".global .u32 x;", "")):
        assert cxx_names(bare, plain.replace(old, new)) is None
