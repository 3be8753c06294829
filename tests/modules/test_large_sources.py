"""A large source's kernels are compiled one at a time, and are those of bare nvcc's compile of the whole."""

import pickle
import random
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import standin
from support import ARCH, HIDE_NVCC, ROOT, cli, code, files_in, fresh, processes, python, without_slots, write

from jitcache import CacheMissError, CompileError, CompilerWarning, LogicError, SourceModule, UsageError, build
from jitcache.building import part_store, usage
from jitcache.cache import memory
from jitcache.cache.storage import entry, format
from jitcache.core import codec
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.nvcc import own_headers, trimmed
from jitcache.toolchain.trimming import index

ALONE, CHECKED, WHOLE = " alone", "checking, because", "compiling, because"
RELAXED = "--expt-relaxed-constexpr"
FILLER = "".join(f"__global__ void filler{n}(int *x) {{ x[{n}] = {n}; }}\n" for n in range(24))
PLAIN = (
    FILLER
    + """
__device__ float twice(float x) { return 2 * x; }
__global__ void scale(float *x, int n = 4) { x[n] = twice(x[0]); }
template <class T, int N> __global__ void fill(T *x) { x[threadIdx.x] = N; }
void launch() { fill<float, 1><<<1, 1>>>(0); fill<int, 2><<<1, 1>>>(0); }
"""
)


@pytest.fixture(autouse=True)
def in_own_folder(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def large(monkeypatch):
    """Makes a module of a source that counts as large, whatever was built before."""
    monkeypatch.setattr(usage, "load", lambda *_: usage.Usage(400))

    def make(source, **arguments):
        module = SourceModule(source, **{"arch": ARCH, "no_extern_c": True, "options": [], **arguments})
        assert module._is_partial
        return module

    return make


def new_process():
    memory.results.clear()
    part_store.units.clear()


def instructions(function):
    binary = function._loader.binary
    return code(binary.image)[".text." + binary.names.get(function.kernel.symbol, function.kernel.symbol)]


def bare(source, *options):
    return {demangle(name.removeprefix(".text.")): text for name, text in code(fresh(source, "-w", *options)).items()}


def is_part(function):
    return function._holder is not function.module


def test_a_kernel_is_compiled_when_it_is_asked_for(large, messages):
    module = large(PLAIN)
    assert (messages(CHECKED), messages(ALONE), messages(WHOLE)) == (1, 0, 0)
    function = module.get_function("scale")
    assert (messages(ALONE), messages(WHOLE)) == (1, 0) and len(code(function._loader.binary.image)) == 1
    assert function.module is module and "scale" in repr(module) and "scale" in function._repr_html_()
    assert module._repr_html_() is None and module._is_partial
    whole = build(PLAIN, arch=ARCH, no_extern_c=True, options=[])
    assert function.kernel == whole.kernels["scale"] and function.kernel.defaults[1].data == bytes([4, 0, 0, 0])
    assert module.artifact == whole and whole.miss_reason == "it has only been compiled a kernel at a time"


def test_a_source_with_very_many_kernels_is_large_at_once(monkeypatch):
    monkeypatch.setattr(usage, "_BYTES_PER_PART", 1 << 30)
    body = "float s = 0; for (int i = 0; i < 40; i++) s += sinf(x[i] * N); x[0] = s;"
    source = f"template <int N> __global__ void k(float *x) {{ {body} }}\n"
    source += "".join(f"template __global__ void k<{n}>(float *);\n" for n in range(usage.MANY_KERNELS))
    module = SourceModule(source, arch=ARCH)
    assert is_part(module.get_function("k<5>")) and module._is_partial
    functions = [module.get_function(name) for name in module._described.kernels]
    assert sum(map(is_part, functions)) == 3
    assert not SourceModule(source + "int edit;", arch=ARCH)._is_partial


def test_a_source_is_large_by_its_previous_build(monkeypatch, messages):
    assert not SourceModule(PLAIN, arch=ARCH)._is_partial
    assert not SourceModule(PLAIN + "int a;", arch=ARCH)._is_partial and not messages(CHECKED)
    monkeypatch.setattr(usage, "LEAST_BYTES", 1000)
    monkeypatch.setattr("jitcache.building.partial_compilation.cores", lambda: 2)
    SourceModule(PLAIN + "int b;", arch=ARCH).get_function("scale")
    module = SourceModule(PLAIN.replace("2 * x", "3 * x"), arch=ARCH)
    assert module._is_partial and messages(ALONE) == 1
    with processes() as started:
        assert is_part(module.get_function("scale"))
    assert not started
    assert not SourceModule("__global__ void filler0(int *) {}", arch=ARCH)._is_partial


def test_a_program_that_asks_for_every_kernel_gets_the_whole(monkeypatch, messages):
    monkeypatch.setattr(usage, "LEAST_BYTES", 1000)
    SourceModule(PLAIN, arch=ARCH)
    for edit, parts, checks in ((1, 1, 1), (2, 0, 0), (3, 0, 0)):
        messages.clear()
        module = SourceModule(PLAIN + f"int a{edit};", arch=ARCH)
        functions = [module.get_function(f"filler{n}") for n in range(24)]
        assert (sum(map(is_part, functions)), messages(CHECKED), messages(WHOLE)) == (parts, checks, 1)


def test_an_edit_leaves_the_other_kernels_as_hits(large, messages):
    names = ("scale", "filler3", "fill<float, 1>")
    list(map(large(PLAIN).get_function, names))
    for edit, compiled in (
        (("2 * x", "3 * x"), "scale"),
        (("x[3] = 3", "x[3] = 4"), "filler3"),
        (("= N", "= -N"), "fill<"),
    ):
        messages.clear()
        source = "// Lines move.\n" + PLAIN.replace(*edit)
        functions, expected = list(map(large(source).get_function, names)), bare(source)
        assert messages(ALONE) == messages(f"compiling {compiled}") == 1
        assert all(instructions(each) == expected[demangle(each.kernel.symbol)] for each in functions)


def test_a_hit_starts_no_process(large, monkeypatch):
    large(PLAIN).get_function("scale")
    large(PLAIN).get_function("fill<short, 7>")
    program = """
import sys, jitcache, cuda.bindings.driver
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("a process was started"))
module = jitcache.SourceModule(sys.argv[1], arch=sys.argv[2], no_extern_c=True, options=[])
print(module.get_function("scale"), module.get_function("fill<short, 7>"))
assert "jitcache.building.compilation" not in sys.modules
"""
    assert "scale(float* x, int n = 4)" in python(program, PLAIN, ARCH).stdout
    new_process()
    monkeypatch.setenv("JITCACHE_REQUIRE_HIT", "1")
    module = large(PLAIN)
    assert module.get_function("scale")
    with pytest.raises(CacheMissError, match="filler1 has not been compiled"):
        module.get_function("filler1")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x[7] = 7", "x[7] = absent"),
        ("twice(float x)", "twice(float x, int)"),
        ("= N;", "= N; static_assert(N < 2);"),
        ("__device__ float twice", "float twice"),
        ("x[7] = 7; }", "x[7] = 7; } int host; __global__ void k(int *x) { *x = host; }"),
        ("x[7] = 7; }", "x[7] = 7;"),
    ],
)
def test_an_error_anywhere_is_raised_by_the_module(old, new, large):
    large(PLAIN).get_function("filler0")
    with pytest.raises(CompileError) as ours:
        large(PLAIN.replace(old, new))
    with pytest.raises(CompileError) as whole:
        build(PLAIN.replace(old, new), arch=ARCH, no_extern_c=True, options=[])
    assert ours.value.stderr == whole.value.stderr


@pytest.mark.parametrize(
    "options",
    ["-w", "-Werror all-warnings", "--brief-diagnostics=true", "-std=c++11", "-std=c++20", "-Xcudafe --error_limit=1"],
)
def test_stopping_the_front_end_leaves_no_message(options, large):
    module = SourceModule(PLAIN, arch=ARCH, options=options)
    assert not module._described.log and module.get_function("scale")
    assert module._is_partial or "error_limit" in options


def test_the_assemblers_error_comes_from_its_kernel(large):
    module = large(PLAIN + '__global__ void bad() { asm volatile("no.such.thing;"); }')
    assert is_part(module.get_function("scale"))
    with pytest.raises(CompileError, match="ptxas"):
        module.get_function("bad")
    assert is_part(module.get_function("filler1"))


def test_each_warning_is_given_once(large):
    source = PLAIN + "__global__ void __launch_bounds__(1024, 9) loud(int *x) { int unused; }"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        large(source).get_function("loud")
    first, second = (str(each.message) for each in caught if each.category is CompilerWarning)
    assert "unused" in first and "ptxas" not in first and "ptxas" in second and "unused" not in second


def test_a_missing_kernel_lists_the_others(large):
    module = large(PLAIN)
    with pytest.raises(LogicError, match=r"(?s)no kernel is named 'absent'.*fill<int, 2>"):
        module.get_function("absent")
    assert module._is_partial


LOOP = """(float *p) {
    int t = blockIdx.x, n = CALL;
    for (int i = 0; i < n; i++) for (int k = 0; k <= t; k += 256) {
        __syncthreads();
        for (int q = 0; q < min(t + 1 - k, 256); q++) p[i * 256 + threadIdx.x] += p[q + k];
    }
}
"""


@pytest.mark.parametrize(
    ("head", "end", "name"),
    [
        ("__device__", "", "f"),
        ("static __device__ __forceinline__", "", "f"),
        ("template <class> static __device__", "", "f<int>"),
        ("struct S { static __device__", "};", "S::f"),
        ("namespace { __device__", "}", "f"),
        ("namespace { struct S { __device__", "}; }", "S().f"),
        ("namespace { struct U; } template <class> struct S { static __device__", "};", "S<U>::f"),
        ("static constexpr", "", "f"),
    ],
)
def test_a_function_that_is_fitted_to_its_callers(head, end, name, large, messages):
    alone = f"{head} int f(int a, int b) {{ return (a + b - 1) / b; }} {end}\n"
    alone += "__global__ void k" + LOOP.replace("CALL", f"{name}(t + 1, 256)")
    source = alone + "__global__ void other" + LOOP.replace("CALL", f"{name}(t + 1, 128)") + FILLER
    function = large(source, options=[RELAXED]).get_function("k")
    assert bare(alone, RELAXED)["k(float*)"] != bare(source, RELAXED)["k(float*)"] == instructions(function)
    assert messages("depends on how other kernels call")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("__device__ int n; __global__ void k(int *x) { *x = n; }", "variable"),
        ("__constant__ int n[2]; __global__ void k(int *x) { *x = n[1]; }", "variable"),
        ("__managed__ int n; __global__ void k(int *x) { n = *x; }", "variable"),
        ("__device__ const int *n; __global__ void k(int *x) { *x = *n; }", "variable"),
        ("__device__ int n; __device__ int *const p = &n; __global__ void k(int *x) { *x = *p; }", "variable"),
        ("struct M { mutable int n; }; __device__ const M m{}; __global__ void k(int *) { m.n++; }", "variable"),
        ("template <class T> __device__ T n; __global__ void k(int *x) { *x = n<int>; }", "variable"),
        (
            "__device__ int f(bool b) { static int n; return n += b; } __global__ void k(int *x) { *x = f(0); }",
            "variable",
        ),
        ("__constant__ const int t[2] = {1, 2}; __global__ void k(int *x) { *x = t[*x]; }", "constant memory"),
        ("__shared__ int s[8]; __global__ void k(int *x) { s[*x] = 1; *x = s[x[1]]; }", "same shared"),
        (
            "static __device__ auto f() { return [](int a) { return a; }; } __global__ void k(int *x) { *x = f()(1); }",
            "lambda",
        ),
        ("__device__ void f() {} __global__ void k(void (**p)()) { *p = f; }", "address"),
        ("__global__ void k(void (**p)()) { (*p)(); }", "address"),
        ("struct B { __device__ virtual void f() {} }; __global__ void k(B **p) { *p = new B; }", "address"),
        ("__device__ __noinline__ void f(int *x) { *x = 1; } __global__ void k(int *x) { f(x); }", "inlined"),
        (
            "__global__ void k(int *x) { __shared__ int a[3]; extern __shared__ int b[]; a[*x] = 1; b[1] = a[x[1]]; }"
            "__global__ void other(int *x) { extern __shared__ __align__(1024) int b[]; *x = b[0]; }",
            "alignment",
        ),
    ],
)
def test_a_kernel_that_needs_the_whole_binary(source, reason, large, messages, caplog):
    module = large(source + FILLER)
    function = module.get_function("k")
    assert not is_part(function) and function._loader is module._module_loader
    assert any("needs the whole source" in each and reason in each for each in caplog.messages)


def test_a_kernel_that_was_refused_spares_later_edits_the_check(monkeypatch, messages):
    monkeypatch.setattr(usage, "LEAST_BYTES", 1000)
    source = PLAIN + "__device__ int n; __global__ void k() { n++; }"
    for edit, name in enumerate(["k", "k", "k", "k", "scale", "scale"]):
        function = SourceModule(source + f"int a{edit};", arch=ARCH).get_function(name)
    assert messages(CHECKED) == 2 and is_part(function)


LANGUAGE = """
#include <cassert>
#include <cstdio>
#include <limits>
struct Pair { float a, b; };
namespace std { template <> struct numeric_limits<Pair> { static constexpr int digits = @; }; }
template <class T> struct Width { static constexpr int value = @; };
template <> struct Width<short> { static constexpr int value = @; };
__device__ Pair operator+(Pair x, Pair y) { return {x.a + y.a * @, x.b + y.b}; }
namespace deep { struct Tag {}; __device__ int pick(Tag) { return @; } inline namespace v1 { enum { LEVEL = @ }; } }
__device__ int pick(...) { return @; }
__device__ float mix(float x) { return x * @; }
__device__ float mix(int x) { return x - @; }
struct Late { __device__ int get(int x) const; };
__device__ int Late::get(int x) const { return x + @; }
static const __device__ int table[3] = {@, @, @};
static __device__ float op_a(float x) { return x + @; }
#pragma pack(push, 2)
struct Packed { char c; int i; };
#pragma pack(pop)
using Index = unsigned;
template <class T, class = void> __device__ auto squared(T x) { auto f = [](T y) { return y * y; }; return f(x); }
struct Host { friend __global__ void __launch_bounds__(1024, 2) tiles(float *); };
__global__ void tiles(float *x) { __shared__ float a[@], b[4]; a[threadIdx.x] = b[1] = *x; __syncthreads(); *x = a[1] + b[int(*x)]; }
__global__ void sums(Pair *x) { x[0] = x[1] + x[2]; x[3].a = std::numeric_limits<Pair>::digits; }
namespace deep { extern "C" __global__ void picks(int *x) { *x = pick(Tag()) + ::pick(1) + LEVEL; } }
namespace { __global__ void mixes(float *x, int n) { x[0] = mix(squared(x[1])) + mix(n) + Late().get(n); } }
static __global__ void packs(Packed *x) { x[Index(@)].i = sizeof(Packed); }
__global__ void looks(int *x) { assert(*x < @); printf("%d", table[*x]); }
template <class T, float (*op)(float)> __global__ void maps(T *x) { x[Width<T>::value] = op(x[0]); }
template <class T> __global__ void special(T *x) { *x = @; }
template <> __global__ void special(char *x) { *x = -@; }
void sums(int);
void launch() { maps<short, op_a><<<1, 1>>>(0); maps<int, op_a><<<1, 1>>>(0); special<long><<<1, 1>>>(0); mixes<<<1, 1>>>(0, 0); packs<<<1, 1>>>(0); }
"""


@pytest.mark.parametrize("options", [[], ["--use_fast_math", "-lineinfo"]], ids=str)
def test_random_edits_give_bare_nvccs_kernels(options, large, monkeypatch):
    monkeypatch.setattr(usage.Usage, "most_parts", 100)
    rng = random.Random(len(options))
    numbers = [rng.randrange(2, 90) for _ in range(LANGUAGE.count("@"))]
    for _ in range(4 - len(options)):
        for at in rng.sample(range(len(numbers)), 4):
            numbers[at] = rng.randrange(2, 90)
        source = "".join(map("{}{}".format, LANGUAGE.split("@"), [*numbers, ""]))
        module, expected = large(source, options=options), bare(source, *options)
        kernels = module._described.kernels.values()
        assert {demangle(kernel.symbol) for kernel in kernels} == expected.keys()
        for name in module._described.kernels:
            function = module.get_function(name)
            ours, theirs = instructions(function), expected[demangle(function.kernel.symbol)]
            assert is_part(function) and (
                ours == theirs or (name == "looks" and without_slots(ours) == without_slots(theirs))
            )
    parts = {name: module.get_function(name).kernel for name in module._described.kernels}
    assert parts == dict(module.artifact.kernels)


def test_overloads_and_signatures_come_from_the_whole(large):
    source = PLAIN + "__global__ void twin(int *) {} __global__ void twin(float *) {}"
    assert large(source).get_function("twin(float*)").kernel.params[0].type == "float*"
    with pytest.raises(LogicError, match=r"(?s)ambiguous.*twin\(int\*\)"):
        large(source + "int a;").get_function("twin")
    assert large(source + "int b;").get_function("fill<int, 2>(int*)").kernel.name == "fill<int, 2>"


def test_an_instance_and_a_constant_leave_out_the_other_kernels(large, messages):
    source = "#define TILE 16\n" + PLAIN
    module = large(source)
    function = module.get_function("fill")[("short", "TILE")]
    expected = bare(source + "template __global__ void fill<short, 16>(short *);")
    assert instructions(function) == expected["void fill<short, 16>(short*)"]
    assert module.evaluate("TILE + sizeof(int)") == 20 and not messages(WHOLE)
    assert large(source.replace("16", "17", 1)).get_function("fill<short, TILE>").kernel.name == "fill<short, 17>"
    assert pickle.loads(pickle.dumps(function)).kernel == function.kernel
    with pytest.raises(CompileError, match="cannot be built"):
        large(source + "int a;").get_function("fill<void, 1>")


def test_an_instance_is_built_beside_its_edited_module(monkeypatch):
    monkeypatch.setattr("jitcache.building.partial_compilation.cores", lambda: 2)
    source = "#include <cooperative_groups.h>\ntemplate <class T> __global__ void fill(T *x) { *x = VALUE; }"
    SourceModule(source.replace("VALUE", "1"), arch=ARCH).get_function("fill<int>")
    module = SourceModule(source.replace("VALUE", "2"), arch=ARCH)
    with processes() as started:
        function = module.get_function("fill<int>")
    expected = bare(source.replace("VALUE", "2") + "template __global__ void fill(int *);")
    assert not started and instructions(function) == expected["void fill<int>(int*)"]
    # An instance that no longer compiles is no error until it is asked for.
    assert SourceModule(source.replace("VALUE", "T::value"), arch=ARCH).get_function("fill")


def test_a_pickle_has_the_whole_binary(large):
    function = large(PLAIN).get_function("scale")
    copy = pickle.loads(pickle.dumps(function))
    assert copy.kernel == function.kernel and len(code(copy.module.artifact.image)) == 27
    with processes() as started:
        assert build(PLAIN, arch=ARCH, no_extern_c=True, options=[]) == copy.module.artifact
    assert not started


def test_a_module_keeps_its_text_when_its_files_go(large):
    source = '#include "value.h"\n' + PLAIN.replace("2 * x", "VALUE * x")
    write("include/value.h", "#define VALUE 5")
    module, expected = large(source, include_dirs=["include"]), bare(source, "-Iinclude")
    new_process()
    from_cache = large(source, include_dirs=["include"])
    write("include/value.h", "#define VALUE 6")
    with pytest.raises(UsageError, match="Build the module again"):
        from_cache.get_function("scale")
    shutil.rmtree("include")
    assert instructions(module.get_function("scale")) == expected["scale(float*, int)"]
    assert code(module.artifact.image)[".text._Z5scalePfi"] == expected["scale(float*, int)"]
    write("include/value.h", "#define VALUE 7")
    assert build(source, arch=ARCH, no_extern_c=True, options=[], include_dirs=["include"]).key != module.artifact.key


def test_a_module_from_the_cache_after_a_change_of_directory(large, monkeypatch):
    write("include/value.h", "#define VALUE 5")
    source = '#include "value.h"\n' + PLAIN
    large(source, include_dirs=["include"])
    new_process()
    module = large(source, include_dirs=["include"])
    monkeypatch.chdir("include")
    assert is_part(module.get_function("scale")) and module.artifact.image


def test_a_small_sources_instance_is_whole():
    assert not is_part(SourceModule(PLAIN, arch=ARCH).get_function("fill<char, 3>"))


def test_the_whole_binary_of_an_instance_has_no_variables_of_its_own(large):
    module = large(PLAIN + "__device__ int count; __global__ void up() { count++; }")
    function = module.get_function("fill<short, 3>")
    assert is_part(function) and module._is_partial
    assert function.module.artifact.state
    with pytest.raises(LogicError, match="its own copy of count"):
        function.module.get_function("up")
    assert function.module._module_loader.owner is module._module_loader


def test_threads_share_one_set_of_variables(large):
    module = large(PLAIN + "__device__ int n; __global__ void up() { n++; } __global__ void down() { n--; }")
    with ThreadPoolExecutor(4) as pool:
        functions = list(pool.map(module.get_function, ["up", "down"] * 2))
    assert {each._loader for each in functions} == {module._module_loader}


def test_a_bundle_has_the_whole_binary(large, tmp_path):
    path = write("kernels.cu", PLAIN + "int old;")
    large(path)
    large(write(path, PLAIN)).get_function("scale")
    header = write("gone.h", "int gone;")
    large(write("gone.cu", '#include "gone.h"\n' + PLAIN))
    header.unlink()
    write("include/near.h", "int near;")
    large('#include "near.h"\n' + PLAIN, include_dirs=["include"])
    large(PLAIN + '__global__ void bad() { asm volatile("no.such.thing;"); }')
    exported = cli("export", "../kernels.zip", cwd="include")
    assert "lacks kernel.cu" in exported.stderr
    assert (
        "wrote 2 binaries" in exported.stdout and "gone.cu" in exported.stderr and "kernels.cu" not in exported.stderr
    )
    program = """
import pathlib, sys, jitcache
module = jitcache.SourceModule(pathlib.Path("kernels.cu"), arch=sys.argv[1], no_extern_c=True, options=[])
print(module.get_function("filler9"))
"""
    variables = {"JITCACHE_CACHE_DIR": tmp_path / "empty", "JITCACHE_READONLY_DIRS": "kernels.zip", **HIDE_NVCC}
    assert "filler9" in python(program, ARCH, **variables).stdout


@pytest.mark.parametrize(
    "arguments",
    [
        *({"options": [flag]} for flag in ("-rdc=true", "-G", "-Xptxas=-v", "--keep-device-functions")),
        *(
            {"name_expressions": ["fill<char, 1>"]},
            {"arch": ["sm_80", "sm_90"]},
            {"target": "ptx"},
            {"cache_dir": False},
        ),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
def test_a_build_that_is_always_whole(arguments, large):
    assert not SourceModule(PLAIN, **{"arch": ARCH, **arguments})._is_partial


def test_damaged_parts_are_made_again(large, cache):
    expected = instructions(large(PLAIN).get_function("scale"))
    for path in files_in(cache / "jitcache-v1/parts"):
        path.write_bytes(format.seal("parts", path.name, b"{}"))
    new_process()
    assert instructions(large(PLAIN).get_function("scale")) == expected


def test_on_the_stand_in():
    standin.run_pytest("tests/gpu/test_large_sources.py", expected_skips=["the stand-in cannot do this"])


def test_the_stored_samples_open():
    def sample(name):
        return (ROOT / "tests/samples/v0.12" / name).read_bytes()

    outline, part = entry.decode(sample("outline")), entry.decode(sample("part"))
    assert not outline.image and len(outline.kernels) == 27 and "request" in entry.description(sample("outline"))
    assert part.kernels["scale"].signature == "scale(float* x, int n = 4)" and code(part.image)
    assert codec.load(usage.Usage, sample("usage.json")).asked == ("*(void ( *)(float *, int))scale",)
    assert index.decode(sample("index.json")).emitted
    (chunks,), names = codec.load(trimmed.StoredBase, sample("base.json"))
    assert chunks and "threadIdx" in names
    assert codec.load(own_headers._Record, sample("own-headers.json")).roots == ["fill", "launch"]
