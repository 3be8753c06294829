"""Code with no namespace, template or overload gets C linkage, and no source has its meaning changed."""

import pytest
import standin
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ARCH, code, compiles, fresh, machine_code, processes, store, write

import jitcache
from jitcache import CompileError, build, link
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.cxx import linkage
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.nvrtc.library import Call

pytestmark = pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
backends = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

TWO = "namespace a { __shared__ int x; } namespace b { __shared__ int x; }"
RACE = "a::x = 1; b::x = 2; *o = a::x;"
SQRT = "namespace safe { __device__ double sqrt(double v) { return v > 0 ? ::sqrt(v) : 0; } }"
MACROS = "#define OPEN(name) namespace name {\n#define CLOSE }\n"
#: Each stores the value in `*o`.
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
    "before the block is left": (f'{TWO} }} template <class T> struct S {{}}; extern "C" {{ __global__ void k(int *o) {{ {RACE} }}', 1),
    "header in a block that is left": (f'}} extern "C" {{\n#include "two.h"\n__global__ void k(int *o) {{ {RACE} }}', 1),
    "header by a macro": (f'#define NAME "two.h"\n#include NAME\n__global__ void k(int *o) {{ {RACE} }}', 1),
    "branch": (f"#ifndef UNSET\n{TWO}\n#endif\n__global__ void k(int *o) {{ {RACE} }}", 1),
    "after a brace in each branch": ("#ifdef UNSET\nstruct S : Base {\n#else\nstruct S {\n#endif\n};" f"{TWO} __global__ void k(int *o) {{ {RACE} }}", 1),
    "in a C++ block that is switched off": (f'#ifdef UNSET\nextern "C++" {{\n#endif\n{TWO}\n#ifdef UNSET\n}}\n#endif\n__global__ void k(int *o) {{ {RACE} }}', 1),
    "filled by a macro": (f"#define X __shared__ int x;\nnamespace a {{ X }} namespace b {{ X }} __global__ void k(int *o) {{ {RACE} }}", 1),
    "filled by a header": (f'namespace a {{\n#include "x.h"\n}} namespace b {{\n#include "x.h"\n}} __global__ void k(int *o) {{ {RACE} }}', 1),
    "filled by a branch": ("__shared__ int x; namespace b {\n#if __CUDA_ARCH__\n__shared__ int x;\n#endif\n} __global__ void k(int *o) { x = 1; b::x = 2; *o = x; }", 1),
    "passed to a macro": (f"#define WITH_X(head) head {{ __shared__ int x; }}\nWITH_X(namespace a); WITH_X(namespace b); __global__ void k(int *o) {{ {RACE} }}", 1),
    "pasted": (f"#define NS name##space\nNS a {{ __shared__ int x; }} NS b {{ __shared__ int x; }} __global__ void k(int *o) {{ {RACE} }}", 1),
    "pasted from arguments": ("#define WITH_X(p, q, r, id) p %:%: q %:%: r id { __shared__ int x; }\n"
                              f"WITH_X(n, ames, pace, a); WITH_X(n, ames, pace, b); __global__ void k(int *o) {{ {RACE} }}", 1),
    "pasted by a library": ("#include <cuda/std/cstdint>\n#define NS _CCCL_PP_CAT(name, space)\n"
                            f"NS a {{ __shared__ int x; }} NS b {{ __shared__ int x; }} __global__ void k(int *o) {{ {RACE} }}", 1),
    "in a block that a macro opens": (f'#define BLOCK extern "C++"\nBLOCK {{ {TWO} }} __global__ void k(int *o) {{ {RACE} }}', 1),
    "friend": ("namespace m { struct S { friend __device__ double fabs(double v) { return 7; } }; } __global__ void k(int *o) { *o = fabs(-2.0); }", 2),
}  # fmt: skip


@backends
@pytest.mark.parametrize("case", CLASHES)
def test_names_that_c_linkage_would_merge(case, backend, tmp_path):
    source, value = CLASHES[case]
    write(tmp_path / "two.h", f"#pragma once\n{TWO}")
    write(tmp_path / "x.h", "__shared__ int x;")
    artifact = build(source, arch=ARCH, backend=backend, include_dirs=[tmp_path])
    assert machine_code(artifact.image) == machine_code(fresh(store(value)))
    assert artifact.kernels["k"].params[0].type == "int*"


@backends
def test_a_namespace_that_a_define_opens(backend):
    source = f"NS a {{ __shared__ int x; }} NS b {{ __shared__ int x; }} __global__ void k(int *o) {{ {RACE} }}"
    for given_as in ({"defines": {"NS": "namespace"}}, {"options": "-DNS=namespace"}):
        image = build(source, arch=ARCH, backend=backend, **given_as).image
        assert machine_code(image) == machine_code(fresh(store(1)))


#: The code before a kernel, and whether the kernel then has its plain symbol.
NEIGHBOURS = {
    "function": ("__device__ int f(int v) { return v; }", True),
    "directive and alias": ("#include <cuda/std/cstdint>\nusing namespace cuda; namespace cs = cuda::std;", True),
    "namespace in a C++ block": ('extern "C++" { namespace a { __device__ int x; } }', True),
    "namespace outside the block": ('} namespace a { __device__ int x; } extern "C" {', True),
    "namespace switched off": ("#if 0\nnamespace a { __device__ int x; }\n#endif", True),
    "brace in each branch": ("#ifdef UNSET\nstruct S : Base {\n#else\nstruct S {\n#endif\n};", True),
    "pasting of other words": ("#define VAR(name) name##_x\n__device__ int VAR(a);", True),
    "halves of the keyword": ("__device__ int name, space;", True),
    "namespace": (TWO, False),
    "unnamed namespace": ("namespace { constexpr int n = 4; }", False),
    "empty namespace": ("namespace a {}", False),
    "template": ("template <class T> struct S {};", False),
    "overload": ("__device__ int f(int) { return 1; } __device__ int f(float) { return 2; }", False),
    "template inside a block that is left": ('template <class T> struct S {}; } extern "C" {', False),
}


@backends
@pytest.mark.parametrize("case", NEIGHBOURS)
def test_the_linkage_is_chosen_before_the_only_compile(case, backend, monkeypatch):
    (before, is_plain), calls, real = NEIGHBOURS[case], [], Call.run
    monkeypatch.setattr(Call, "run", lambda self, deadline: calls.append(self) or real(self, deadline))
    with processes() as started:
        artifact = build(before + "\n__global__ void k(int *o) {}", arch=ARCH, backend=backend, cache_dir=False)
    assert artifact.kernels["k"].symbol == ("k" if is_plain else "_Z1kPi")
    assert compiles(started) + sum(call.target == "cubin" for call in calls) == 1


@backends
def test_a_source_that_leaves_the_block_is_not_served_where_there_is_no_block(backend):
    source = CLASHES["only in the wrapper"][0]
    build(source, arch=ARCH, backend=backend)
    with pytest.raises(CompileError, match="expected a declaration"):
        build(source, arch=ARCH, backend=backend, no_extern_c=True)


@backends
def test_a_source_that_leaves_the_block_is_repeated_inside_one(backend):
    start = '} template <class T> __device__ T twice(T x) { return x + x; } extern "C" {\n'
    with pytest.raises(CompileError, match='"y" is undefined') as failure:
        build(start + "__global__ void k(int *o) { *o = twice(y); }", arch=ARCH, backend=backend)
    assert "expected a declaration" not in str(failure.value)
    overload = "struct S { int v; }; __device__ S min(S a, S b) { return a.v < b.v ? a : b; }"
    artifact = build(f"{start}{overload} __global__ void k(int *o) {{ *o = twice(min(S{{3}}, S{{2}}).v); }}", arch=ARCH, backend=backend)  # fmt: skip
    assert machine_code(artifact.image) == machine_code(fresh(store(4)))


@backends
@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ('__global__ void k(int *); extern "C" __global__ void k(int *) {}', "before the first declaration"),
        ("__device__ float __nv_expf(float); __global__ void k(float *x) { *x = __nv_expf(*x); }", "before its declaration"),
    ],
)  # fmt: skip
def test_code_that_relied_on_c_linkage_is_told_the_fix(source, advice, backend):
    with pytest.raises(CompileError, match=f'extern "C" {advice}'):
        build(TWO + source, arch=ARCH, backend=backend)
    build(f'{TWO} extern "C" {source}', arch=ARCH, backend=backend)


def test_overloads_in_two_plain_sources_are_told_the_fix():
    def parts(**options):
        sources = (f"__device__ {kind} f({kind} v) {{ return v; }}" for kind in ("int", "float"))
        return [build(source, arch=ARCH, options="-rdc=true", **options) for source in sources]

    with pytest.raises(jitcache.LinkError, match="no_extern_c=True"):
        link(parts())
    link(parts(no_extern_c=True))


@backends
@pytest.mark.parametrize(
    "neighbour", ["__device__ float turn(float a)", "template <class T> __device__ void turn(T &a)"]
)
def test_a_kernel_that_shares_its_name_with_a_function_has_its_types(neighbour, backend):
    source = f"struct P {{ float a; }}; {neighbour} {{ __trap(); }}"
    source += 'extern "C" __global__ void turn(const float *__restrict__ x, P p, unsigned n = 1 + 2) {}'
    kernel = build(source, arch=ARCH, backend=backend).kernels["turn"]
    assert kernel.signature == "turn(const float* x, P p, unsigned int n = 1 + 2)" and kernel.params[1].layout.size == 4


@backends
def test_a_variable_in_a_namespace_that_a_macro_opens_has_its_type(backend):
    source = f"{MACROS}OPEN(a) __constant__ float taps[4]; CLOSE\n"
    source += "__global__ void k(float *o) { static int calls; *o = a::taps[calls++]; }"
    assert build(source, arch=ARCH, backend=backend).kernels.variables["_ZN1a4tapsE"].element == "float"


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
def test_every_kind_of_output_keeps_namespaces_apart(arguments):
    artifact = build(CLASHES["shared"][0], **{"arch": ARCH, **arguments})
    cubin = artifact.image if artifact.target in ("cubin", "fatbin") else link(artifact, arch=ARCH).image
    if artifact.target == "fatbin":
        cubin = dict(binaries.fatbin_members(artifact.image))[ARCH]
    assert (machine_code(cubin), artifact.kernels["k"].symbol) == (machine_code(fresh(store(1))), "_Z1kPi")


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
    assert code(linked.image)[".text._Z1kPi"] == code(fresh(store(12)))[".text.k"]


@backends
def test_an_unnamed_namespace_is_not_shared(backend):
    def part(source):
        return build(source, arch=ARCH, backend=backend, options="-rdc=true")

    helper = "namespace { __device__ int h(int v) { return v * v; } }"
    library = part(helper + "namespace lib { __device__ int gain; __device__ int f(int v) { return h(v) * gain; } }")
    caller = part(helper + "namespace lib { __device__ int f(int); } __global__ void k(int *o) { *o = lib::f(h(*o)); }")
    assert list(link([caller, library]).kernels) == ["k"]


@pytest.mark.parametrize(
    "declaration", ["__constant__ float g(9.8f);", "__device__ int g(1);", "__constant__ struct S g{1};"]
)
def test_a_variable_has_its_cxx_name_however_it_is_initialised(declaration):
    source = f"struct S {{ int a; }}; namespace cfg {{ {declaration} }} __global__ void k() {{}}"
    assert build(source, arch=ARCH).names == {"cfg::g": "_ZN3cfg1gE"}


PIECES = [
    *"{}();\n",
    "namespace ",
    "a",
    'extern "C" ',
    'extern "C++" ',
    "template <",
    "#if A\n",
    "#endif\n",
    "#define ",
    "\\\n",
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_gets_a_linkage(text):
    source = Source(text)
    assert linkage.for_unpreprocessed([source], [], has_all_files=False) != "C"
    if linkage.for_unpreprocessed([source], [], has_all_files=True) == "C++":
        assert all(text[start - 2 : end + 1] == '"C"' for start, end, _ in linkage.edits_for_cxx_block(source))
