"""Building libraries: what is cached, what is linked, and how they travel."""

import json
import shutil
import subprocess
import time

import pytest
from support import cli, python, write

import jitcache
from jitcache import ArgumentError, CompileError, HostModule, LinkError, UsageError

LAUNCHER = """
__constant__ float factor;
template <class T> __global__ void scale(T* x) { *x *= factor; }
static void launch(float* x) { scale<<<1, 1>>>(x); }
int answer() { return 42; }
"""


def library(sources, **options):
    return jitcache.build(sources, target="library", **{"arch": 90, **options})


def machine_code(artifact):
    return [line.partition("/* 0x")[0].strip() for line in artifact.sass.splitlines() if "/*0" in line]


def test_the_kernels_are_those_of_a_cubin_and_trimming_is_enough(cold, messages):
    library(LAUNCHER.replace("42", "41"))
    built = library(LAUNCHER)
    assert messages("trimmed the headers") and not messages("compiling again with whole headers")
    assert list(built.kernels) == ["scale<float>", "launch", "answer"] and built.state == ("factor",)
    cubin = jitcache.build(LAUNCHER, arch=90, no_extern_c=True, name_expressions=["scale<float>"])
    assert machine_code(built) == machine_code(cubin) != []
    assert ".entry _Z5scaleIfEvPT_" in built.ptx


def test_trimmed_host_code_runs_as_it_does_whole(cold, messages):
    source = """#include <iostream>
    #include <sstream>
    std::string run(double x) { std::cout << std::flush; std::ostringstream out; out << rsqrt(x) << EDIT; return out.str(); }
    """
    for edit in (1, 2):
        assert HostModule(source.replace("EDIT", str(edit)), arch=90).get_function("run")(4) == f"0.5{edit}"
    assert messages("trimmed the headers") and not messages("compiling again with whole headers")


def test_each_source_is_cached_alone_and_an_edit_that_only_the_host_sees_misses(cache, tmp_path, messages):
    header = write(tmp_path / "value.h", "#ifndef __CUDA_ARCH__\n#define VALUE 1\n#else\n#define VALUE 0\n#endif\n")
    files = [
        write(tmp_path / "a.cu", '#include "value.h"\nint value() { return VALUE; }'),
        write(
            tmp_path / "b.cpp", "#ifdef __CUDACC__\n#error\n#endif\nint value(); int more() { return value() + 10; }"
        ),
    ]
    first = HostModule(files, arch=90)
    assert first.get_function("more")() == 11
    assert HostModule(files, arch=90).artifact.origin != "compiled"
    messages.clear()
    write(header, header.read_text().replace("VALUE 1", "VALUE 2"))
    second = HostModule(files, arch=90)
    assert (first.get_function("more")(), second.get_function("more")()) == (11, 12)
    assert "value.h" in second.artifact.miss_reason
    assert messages("a.cu: compiling") == messages("a.cu, b.cpp: compiling") == messages("b.cpp: compiling") == 1


def test_a_hit_starts_no_process_and_does_not_load_the_driver(cache):
    library(LAUNCHER)
    time.sleep(0.1)
    library(LAUNCHER)
    code = f"""import sys, jitcache
module = jitcache.HostModule({LAUNCHER!r}, arch=90)
print(module.artifact.origin, "subprocess" in sys.modules, "cuda" in sys.modules, module.get_function("answer")())"""
    assert python(code).stdout.split() == ["disk", "False", "False", "42"]


def test_libraries_share_no_symbol_or_static_and_outlive_the_cache(cache):
    source = "inline int& counter() { static int n; return n; } int step() { return counter() += STEP; }"
    one, two, again = (HostModule(source, arch=90, defines={"STEP": n}).get_function("step") for n in (1, 10, 1))
    shutil.rmtree(cache)
    assert [one(), two(), one(), again(), two()] == [1, 10, 2, 1, 20]


def test_a_missing_symbol_or_library_is_an_error_of_the_build():
    with pytest.raises(LinkError, match=r"no source defines missing\(int\)"):
        library("int missing(int); int f() { return missing(1); }")
    with pytest.raises(LinkError, match=r"cublasCreate_v2.*\['cublas'\]"):
        library('extern "C" int cublasCreate_v2(void**); int f() { return cublasCreate_v2(0); }')
    with pytest.raises(LinkError, match=r"(?s)source 2.*multiple definition of .f\(\)"):
        library(["int f() { return 1; }", "int f() { return 2; }"])
    with pytest.raises(LinkError, match="the library nowhere was not found"):
        library(LAUNCHER, libraries=["nowhere"])


def test_the_drivers_functions_link_without_a_driver():
    built = library("#include <cuda.h>\nint start() { return cuInit(0); }", libraries=["cuda"])
    assert "libcuda.so.1" in built.kernels.library.needed


def test_a_library_is_found_in_nvidias_wheels():
    source = """#include <curand.h>
    int version() { int number = 0; curandGetVersion(&number); return number; }"""
    module = HostModule(source, arch=90, libraries="curand")
    assert module.get_function("version")() > 10_000
    assert module.artifact.kernels.library.keeps_default_stream


USES_PART = 'extern "C" int part(); int f() { return part(); }'


def make_part(folder, value, pack, name):
    source = write(folder / "part.c", f"int part(void) {{ return {value}; }}")
    subprocess.run(["gcc", "-fPIC", "-c", source, "-o", folder / "part.o"], check=True)
    (folder / name).unlink(missing_ok=True)
    subprocess.run([*pack.split(), folder / name, folder / "part.o"], check=True)
    return folder / name


@pytest.mark.parametrize("how", ["by path", "thin", "for the linker"])
def test_a_static_library_is_never_stale(cache, tmp_path, how):
    for value in (1, 2):
        path = make_part(tmp_path, value, "ar rcsT" if how == "thin" else "ar rcs", "libpart.a")
        named = {"options": ["-Xlinker", f"-L{tmp_path},-lpart"]} if how == "for the linker" else {"libraries": [path]}
        assert HostModule(USES_PART, arch=90, **named).get_function("f")() == value


def test_a_library_behind_a_linker_script_is_never_stale(cache, tmp_path):
    script = write(tmp_path / "libscript.so", f"GROUP({tmp_path}/libpart.a)")
    for value in (1, 2):
        make_part(tmp_path, value, "ar rcs", "libpart.a")
        assert HostModule(USES_PART, arch=90, libraries=[script]).get_function("f")() == value


@pytest.mark.parametrize("how", ["LIBRARY_PATH", "-L"])
def test_a_new_library_earlier_in_the_search_is_noticed(cache, tmp_path, how):
    first, second = folders = [tmp_path / "first", tmp_path / "second"]
    variables = {"LIBRARY_PATH": f"{first}:{second}"} if how == "LIBRARY_PATH" else {}
    options = [] if variables else [f"-L{folder}" for folder in folders]
    code = f"""import jitcache
print(jitcache.HostModule({USES_PART!r}, arch=90, options={options}, libraries="libpart.a").get_function("f")())"""
    for folder in folders:
        folder.mkdir()
    for folder, value in ((second, 2), (first, 1)):
        make_part(folder, value, "ar rcs", "libpart.a")
        assert python(code, **variables).stdout.split() == [str(value)]


def test_a_library_that_is_named_by_its_path_is_not_taken_from_another_folder(tmp_path):
    (tmp_path / "other").mkdir()
    other, wanted = (make_part(folder, 1, "ar rcs", "libpart.a") for folder in (tmp_path / "other", tmp_path))
    for named in ({"libraries": [other, wanted]}, {"libraries": [wanted], "options": ["-L", other.parent]}):
        with pytest.raises(UsageError, match=r"would take .*other/libpart.a in place of"):
            library(USES_PART, **named)
    assert "f" in library(USES_PART, libraries=[wanted], options=["-L", tmp_path]).kernels


def test_a_shared_library_is_never_stale(cache, tmp_path):
    def value_with(folder, value, pack="gcc -shared -o", name="libnameless.so"):
        (tmp_path / folder).mkdir(exist_ok=True)
        path = make_part(tmp_path / folder, value, pack, name)
        return HostModule(USES_PART, arch=90, libraries=[path]).get_function("f")()

    assert [value_with("a", 1), value_with("b", 1), value_with("c", 3)] == [1, 1, 3]
    named = "gcc -shared -Wl,-soname,libnamed.so -o"
    assert value_with("a", 4, named, "libnamed.so") == 4
    for again in (("b", 2), ("a", 5, named, "libnamed.so"), ("b", 5, named, "libnamed.so")):
        with pytest.raises(jitcache.ToolchainError, match=r"has loaded another .*Restart"):
            value_with(*again)


def test_march_native_is_resolved_in_the_key_and_the_manifest(cache, monkeypatch, tmp_path):
    source, native = write(tmp_path / "a.cpp", "int f() { return 1; }"), ["-Xcompiler", "-march=native"]
    first = library(source, options=native)
    monkeypatch.setattr("jitcache.building.query._cpu", lambda: "another")
    monkeypatch.setattr("jitcache.toolchain.nvcc.host_compiler.HostReport.target_flags", lambda _: ["-march=other"])
    assert library(source, options=native, cache_dir=tmp_path / "other").key != first.key
    monkeypatch.setenv("JITCACHE_READONLY_DIRS", str(cache))
    assert library(source, options=native, cache_dir=tmp_path / "third").origin == "compiled"


def test_an_error_has_its_own_line_and_nothing_of_the_entries():
    with pytest.raises(CompileError, match=r'kernel.cu\(3\): error: identifier "typo"') as raised:
        library("int f(int x = 1) { return x; }\n\nint g() { return typo; }")
    assert "jitcache_" not in str(raised.value)


def test_a_warning_is_given_once():
    with pytest.warns(jitcache.CompilerWarning) as caught:
        library("int f() { int unused; return 1; }")
    assert str(caught[0].message).count("never referenced") == 1


def test_a_header_gives_its_launchers_and_any_function_that_is_asked_for():
    header = """__global__ void k() {} inline void launcher() { k<<<1, 1>>>(); } int defined() { return 1; }
    inline int helper() { return 2; } void elsewhere(); inline void unused() { elsewhere(); }"""
    options = {"headers": {"lib.h": header}, "arch": 90}
    assert list(library('#include "lib.h"', **options).kernels) == ["k", "launcher", "defined"]
    assert HostModule('#include "lib.h"', name_expressions=["helper"], **options).get_function("helper")() == 2
    with pytest.raises(CompileError, match="'nothing<int>' is nothing that the sources define"):
        library('#include "lib.h"', name_expressions=["nothing<int>"], **options)


@pytest.mark.parametrize(
    ("options", "arch"),
    [
        ({"arch": "sm_90a"}, "sm_90a"),
        ({"arch": [80, "compute_90"]}, "sm_80,compute_90"),
        ({"options": "-rdc=true -lineinfo -g -std=c++14 --default-stream per-thread -Xcompiler -flto"}, "sm_90"),
    ],
)
def test_archs_and_flags(options, arch):
    module = HostModule(LAUNCHER, **{"arch": 90, **options})
    assert (module.artifact.arch, module.get_function("answer")()) == (arch, 42)


def test_relocatable_sources_share_device_code_and_name_expressions_find_their_source():
    sources = [
        "__device__ int one() { return 1; } template <int N> int plus(int x) { return x + N; }",
        "__device__ int one(); template <class T> __global__ void k(T* x) { *x = one(); } constexpr int TILE = 8;",
    ]
    module = HostModule(sources, arch=90, options="-rdc=true", name_expressions=["k<int>", "plus<2>"])
    assert list(module.artifact.kernels) == ["plus<2>", "k<int>"] and module.get_function("plus<2>")(1) == 3
    assert module.evaluate("TILE * 2") == 16


def test_bad_arguments_are_refused():
    for error, words, options in [
        (ArgumentError, "only a library has a list", {"source": ["", ""]}),
        (UsageError, "libraries= is for host code", {"source": "", "libraries": ["m"]}),
        (UsageError, "at least one source", {"source": [], "target": "library"}),
        (UsageError, "NVRTC cannot compile host code", {"source": "", "target": "library", "backend": "nvrtc"}),
        (UsageError, "neither a name", {"source": "", "target": "library", "libraries": ["-lm; ls"]}),
    ]:
        with pytest.raises(error, match=words):
            jitcache.build(**options, arch=90)


def test_a_timeout_stops_every_source(cache):
    slow = "#include <cub/cub.cuh>\nint f%d() { return 1; }"
    with pytest.raises(jitcache.CompileTimeoutError):
        library([slow % 1, slow % 2], timeout=0.3)


def test_the_command_builds_one_library_of_its_files(cache, tmp_path):
    files = [
        write(tmp_path / "a.cu", "int b(); int a() { return b(); }"),
        write(tmp_path / "b.cpp", "int b() { return 5; }"),
    ]
    (built,) = json.loads(cli("build", *files, "--arch", "90", "-lm", "-o", tmp_path / "ab.so", "--json").stdout)[
        "builds"
    ]
    assert (built["target"], built["kernels"]) == ("library", ["a", "b"])
    assert (tmp_path / "ab.so").read_bytes()[:4] == b"\x7fELF"


def test_a_recorded_library_runs_from_a_bundle_with_no_compiler(cache, tmp_path):
    program = f"""import jitcache, pathlib
module = jitcache.HostModule([{LAUNCHER!r}, pathlib.Path("b.cpp")], arch=90, libraries=["m"])
print(module.get_function("answer")(), module.get_function("plus")(1.5))"""
    write(tmp_path / "b.cpp", "template <class T> T plus(T x) { return x + 1; }")
    assert python(program, cwd=tmp_path, JITCACHE_RECORD=str(tmp_path / "record")).stdout.split() == ["42", "2.5"]
    cli("warm", tmp_path / "record", "--cache-dir", tmp_path / "warm")
    cli("export", tmp_path / "bundle.zip", "--cache-dir", tmp_path / "warm")
    elsewhere = {"JITCACHE_CACHE_DIR": str(tmp_path / "empty"), "JITCACHE_READONLY_DIRS": str(tmp_path / "bundle.zip")}
    for how in ({"JITCACHE_NVCC": "/nowhere/nvcc", "PATH": "/nowhere"}, {"JITCACHE_REQUIRE_HIT": "1"}):
        assert python(program, cwd=tmp_path, **elsewhere, **how).stdout.split() == ["42", "2.5"]


def test_a_saved_library_loads(tmp_path):
    library(LAUNCHER).save(tmp_path / "saved")
    assert jitcache.load(tmp_path / "saved").get_function("answer")() == 42


def test_a_remote_holds_host_code_only_if_it_is_signed(tmp_path, monkeypatch):
    monkeypatch.setenv("JITCACHE_REMOTE", f"file://{tmp_path}/remote")

    def origin(name):
        return library(LAUNCHER, cache_dir=tmp_path / name).origin

    assert origin("a") == "compiled" and not list(tmp_path.glob("remote/**/*.*"))
    monkeypatch.setenv("JITCACHE_SECRET", "known to the team")
    assert (origin("b"), origin("c")) == ("compiled", "remote")
    monkeypatch.delenv("JITCACHE_SECRET")
    assert origin("d") == "compiled"


def test_threads_and_a_quoted_flag_for_the_host_compiler():
    options = ["--threads", "2", "-Xcompiler", "'-DSUM=1 + 2'"]
    module = jitcache.HostModule("__global__ void k() {}\nint f() { return SUM; }", arch=[80, 90], options=options)
    assert module.get_function("f")() == 3
