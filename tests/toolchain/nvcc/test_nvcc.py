import os
import pickle
import re
import shutil
import sys
import warnings
from pathlib import Path

import pytest
from support import (
    ARCH,
    NVCC,
    SAXPY,
    STORE,
    build_elsewhere,
    code,
    compiles,
    fresh,
    preprocessor_runs,
    processes,
    script,
    store,
    wrapper,
    write,
)

import jitcache
from jitcache import CompileError, CompilerWarning, ToolchainError, UsageError, build, compiler
from jitcache.toolchain import discovery
from jitcache.toolchain.binary import binaries

backends = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

HALF = "#include <cuda_fp16.h>\n__global__ void twice(__half *x) { x[threadIdx.x] += x[threadIdx.x]; }"
CUB = """#include <cub/block/block_reduce.cuh>
__global__ void total(float *x) {
    using Reduce = cub::BlockReduce<float, 128>;
    __shared__ Reduce::TempStorage storage;
    *x = Reduce(storage).Sum(x[threadIdx.x]);
}"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("source", "name"), [(SAXPY, "saxpy"), (HALF, "twice"), (CUB, "total")], ids=["plain", "half", "cub"]
)
def test_the_machine_code_is_nvccs_and_comes_from_one_compile(source, name):
    with processes() as started:
        artifact = build(source, arch=ARCH, cache_dir=False)
    assert sorted(code(artifact.image).values()) == sorted(code(fresh(source)).values())
    assert artifact.kernels[name].symbol == name
    assert (compiles(started), preprocessor_runs(started)) == (1, 1)
    assert re.fullmatch("[0-9a-f]{32}", artifact.key) and artifact.log == ""


def test_each_arch_of_a_fatbin_takes_its_own_branch():
    source = "__device__ const int archs[] = {__CUDA_ARCH_LIST__};" + store("__CUDA_ARCH__ + sizeof archs")
    artifact = build(source, arch=["sm_90", "8.0", "compute_90"], options="-w")
    members = dict(binaries.fatbin_members(artifact.image))
    assert (artifact.target, artifact.arch, sorted(members)) == (
        "fatbin",
        "sm_80,sm_90,compute_90",
        ["compute_90", "sm_80", "sm_90"],
    )
    for arch, value in (("sm_80", 808), ("sm_90", 908)):
        assert code(members[arch]) == code(fresh(store(value), arch=arch))


def test_a_specific_arch_has_two_passes_in_a_fatbin():
    source = "#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n#define V 111\n#else\n#define V 222\n#endif" + STORE
    image = build(source, arch="sm_90a", target="fatbin", options="-Xfatbin=-compress=false").image
    assert sorted(re.findall(rb"\.target (\w+).*?, (111|222);", image, re.DOTALL)) == [
        (b"sm_90", b"222"),
        (b"sm_90a", b"111"),
    ]


@pytest.mark.parametrize(
    ("arguments", "target", "arch"),
    [
        ({"options": "-arch sm_80"}, "cubin", "sm_80"),
        ({"options": ["--gpu-architecture=compute_80", "-code=sm_86"]}, "cubin", "sm_86"),
        ({"arch": "compute_80", "code": "sm_86"}, "cubin", "sm_86"),
        ({"arch": "compute_80"}, "ptx", "compute_80"),
        ({"options": ["-gencode", "arch=compute_80,code=sm_80"]}, "cubin", "sm_80"),
        ({"arch": 90, "options": ["-gencode=arch=compute_80,code=sm_80"]}, "fatbin", "sm_80,sm_90"),
        ({"arch": 90, "target": "ltoir"}, "ltoir", "sm_90"),
    ],
    ids=str,
)
def test_archs_and_targets(arguments, target, arch):
    artifact = build(SAXPY, **arguments)
    assert (artifact.target, artifact.arch, binaries.kind_of(artifact.image)) == (target, arch, target)


@backends
def test_optix_ir(backend):
    artifact = build(SAXPY, arch=ARCH, target="optixir", backend=backend)
    assert (
        len(artifact.image) > 500 and artifact.image != build(SAXPY, arch=ARCH, target="ltoir", backend=backend).image
    )


@backends
def test_an_error_shows_the_users_line(backend):
    source = (
        "#include <stdio.h>\n#define TWICE(x) (2 * x)\n__global__ void k(int *x) {\n\t*x = TWICE(1)  + oops; // why\n}"
    )
    with pytest.raises(CompileError) as caught:
        build(source, arch=ARCH, backend=backend)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (
        'kernel.cu(4): error: identifier "oops" is undefined\n    4 |  *x = TWICE(1)  + oops; // why\n      |                   ^'
        in str(error)
    )
    assert error.command_line and error.msg and "oops" in error.stderr and "jitcache-tmp" not in str(error)


@backends
def test_a_missing_header_shows_its_line_and_the_fix(backend):
    write("here.h", ""), write("kernel.cu", "unrelated\nunrelated")
    with pytest.raises(
        CompileError, match=r"""(?s)pass include_dirs=\['\.'\].*    2 \| #include "here.h"\n"""
    ) as caught:
        build('\n#include "here.h"', arch=ARCH, backend=backend)
    assert "unrelated" not in str(caught.value) and "search starts" not in str(caught.value)


@backends
def test_warnings_are_repeated_on_hits(backend, cache):
    source = "#warning careful\n__global__ void k() { int unused; }"
    for origin in ("compiled", "memory"):
        with pytest.warns(CompilerWarning, match=r'(?s)careful.*"unused" was declared') as caught:
            assert build(source, arch=ARCH, backend=backend).origin == origin
        assert len(caught) == 1 and caught[0].filename == __file__
    assert build_elsewhere(source, backend=backend).warnings == [str(caught[0].message)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "careful" not in build(source.replace("#warning careful", ""), arch=ARCH, backend=backend).log


@backends
def test_the_report_of_ptxas_shows_only_when_asked_for(backend):
    with pytest.warns(CompilerWarning, match="registers"):
        build(SAXPY, arch=ARCH, options=["-Xptxas", "-v"], backend=backend)
    assert build(SAXPY, arch=ARCH, backend=backend).log == ""


@pytest.mark.parametrize(
    ("backend", "kept"), [("nvcc", {".cu", ".cup", ".ptx", ".cubin"}), ("nvrtc", {".cu", ".ptx", ".cubin"})]
)
def test_keep_leaves_the_files_and_says_where(backend, kept, capsys):
    build(SAXPY, arch=ARCH, backend=backend)
    build(SAXPY, arch=ARCH, backend=backend, keep=True)
    folder = Path(capsys.readouterr().err.split()[-1])
    assert {path.suffix for path in folder.rglob("*")} >= kept
    shutil.rmtree(folder)


def test_no_nvcc_says_where_it_looked_and_what_to_do(monkeypatch, cache):
    monkeypatch.setenv("PATH", "/nonexistent"), monkeypatch.delenv("JITCACHE_NVCC", raising=False)
    monkeypatch.setattr(discovery, "installations", lambda _: [("/nowhere/cuda", "CUDA_HOME")])
    with pytest.raises(ToolchainError, match=r'(?s)PATH.*/nowhere/cuda/bin.*cuda13.*backend="nvrtc"'):
        build(SAXPY, arch=ARCH)


def test_where_nvcc_is_looked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])  # This hides any wheel of nvcc that is installed.
    places = ["path", "home/bin", "site/nvidia/cu13/bin", "conda/bin"]
    environ = {
        "PATH": str(tmp_path / "path"),
        "CUDA_HOME": str(tmp_path / "home"),
        "CONDA_PREFIX": str(tmp_path / "conda"),
    }
    for place in reversed(places):
        assert script(tmp_path / place / "nvcc", "") == discovery.find_nvcc(None, environ)
    assert discovery.find_nvcc(str(tmp_path / "conda/bin/nvcc"), environ) == str(tmp_path / "conda/bin/nvcc")


def test_a_host_compiler_that_nvcc_rejects():
    too_new = script(Path("cc/g++").absolute(), 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')
    with pytest.raises(
        ToolchainError, match=r"nvcc \d+\.\d+\S* rejects the host compiler, gcc version \d.*later than \d+.*-ccbin"
    ):
        build(SAXPY, arch=ARCH, options=["-ccbin", too_new])


def test_no_host_compiler():
    with pytest.raises(ToolchainError, match=r"needs a host C\+\+ compiler.*Install g\+\+"):
        build(SAXPY, arch=ARCH, options=["-ccbin", "/nonexistent/g++"])


@backends
@pytest.mark.parametrize(("arch", "fix"), [("sm_30", "older CUDA"), ("sm_990", 'arch="compute_1')])
def test_an_arch_that_the_toolkit_lacks(arch, fix, backend):
    with pytest.raises(ToolchainError, match=rf"\d+\.\d+\S* does not support {arch}.*sm_90.*{fix}"):
        build(SAXPY, arch=arch, backend=backend)


NASTY = "a b,c'd\"e$HOME`touch ran`$(touch ran);é\\"


@backends
@pytest.mark.parametrize("way", ["include_dirs", "option", "source", "forced", "cache", "cwd"])
def test_folder_names_stay_text(way, backend, monkeypatch):
    expected = code(fresh(store(3)))
    folder = write(f"{NASTY}/v.h", "#define V 3").parent.absolute()
    source, arguments = '#include "v.h"' + STORE, {"include_dirs": [folder]}
    if way == "option":
        arguments = {"options": ["-I", folder]}
    elif way == "source":
        source, arguments = write(folder / f"{NASTY}.cu", source), {}
    elif way == "forced":
        source, arguments = STORE, {"options": ["-include", folder / "v.h"]}
    elif way == "cache":
        arguments |= {"cache_dir": folder / "cache", "options": "-lineinfo"}
    elif way == "cwd":
        monkeypatch.chdir(folder), monkeypatch.setenv("TMPDIR", str(folder))
    assert code(build(source, arch=ARCH, backend=backend, **arguments).image) == expected
    assert build(source, arch=ARCH, backend=backend, **arguments).origin == "memory"
    assert not list(folder.parent.rglob("ran"))


@backends
@pytest.mark.parametrize("name", ["S", "TEXT"])
def test_defines_stay_text(name, backend):
    text = "a, b $HOME `touch ran` 'q' é"
    source = f"__global__ void k(const char **x) {{ *x = {name}; }}"
    ptx = build(source, arch=ARCH, target="ptx", backend=backend, defines={name: f'"{text}\\""'}).image
    assert ", ".join(map(str, text.encode() + b'"')).encode() in ptx and not os.path.exists("ran")


@backends
@pytest.mark.parametrize("as_file", [False, True])
def test_a_define_may_have_a_name_that_the_toolkit_uses(as_file, backend):
    source = '// T\n#include <cuda_fp16.h>\n#include "pair.h"\n__global__ void k(T x, size_t n, real *y) { *y = N + (int)sizeof(Same); }'
    write("inc/pair.h", "template <class A, class B> struct pair { A a; B b; };\ntypedef T Same;")
    defines = {"T": "pair<int, float>", "real": "__half", "N": 4}
    artifact = build(
        write("k.cu", source) if as_file else source, arch=ARCH, backend=backend, defines=defines, include_dirs="inc"
    )
    assert artifact.kernels["k"].signature == "k(pair<int, float> x, unsigned long n, __half* y)"


def test_a_define_beats_the_same_one_in_the_default_flags(monkeypatch):
    monkeypatch.setenv("JITCACHE_DEFAULT_NVCC_FLAGS", "-DVALUE=1 -arch=sm_80")
    assert code(build(store("VALUE"), arch=ARCH, defines={"VALUE": 2}).image) == code(fresh(store(2)))
    assert code(build(store("VALUE")).image) == code(fresh(store(1), arch="sm_80"))


@pytest.mark.parametrize("option", ["-Xcompiler=`touch ran`", "-ccbin=$CC", "-o=x", "-c", "-ptx", "--keep-dir=x"])
def test_options_that_cannot_be_passed_on(option):
    with pytest.raises(UsageError, match=re.escape(option.partition("=")[0])):
        build(SAXPY, arch=ARCH, options=[option])


@backends
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1"])
def test_files_as_people_save_them(encoding, backend):
    write("src/v.h", '\ufeff// é\r\n#pragma once\r\n#include "sub/w.h" // no final newline'.encode())
    write("src/sub/w.h", '\ufeff#include "x.h"'), write("src/sub/x.h", "// é\n#define V 3".encode("latin-1"))
    source = write("src/k.cu", ('// déjà vu\n#include "v.h"' + STORE + "// end").replace("\n", "\r\n").encode(encoding))
    result = build_elsewhere(source, backend=backend, env={"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0})
    assert code(result.image) == code(fresh(store(3))) and not result.warnings


@backends
def test_diagnostics_that_are_not_utf8(backend):
    with pytest.raises(CompileError, match="déjà") as caught:
        build("__global__ void k() { oops; /* déjà */ }".encode("latin-1"), arch=ARCH, backend=backend)
    str(caught.value).encode()


@backends
def test_a_utf16_header_is_named_as_the_cause(backend):
    write("inc/v.h", "#define V 3\n".encode("utf-16"))
    with pytest.raises(CompileError, match=r"inc/v\.h is saved as UTF-16"):
        build('#include "v.h"' + STORE, arch=ARCH, backend=backend, include_dirs=["inc"])


def test_pycudas_lower_level_calls(monkeypatch, cache):
    assert "release" in compiler.get_nvcc_version(NVCC)
    assert "*x = 42;" in compiler.preprocess_source(STORE, ["-DV=42"], "nvcc")
    assert b"_Z5saxpy" in compiler.compile_plain(SAXPY, ["-arch", ARCH], False, "nvcc", None, "ptx")
    assert os.listdir(cache) == []
    monkeypatch.setattr(compiler, "DEFAULT_NVCC_FLAGS", ["-DV=5"])
    assert compiler.compile is jitcache.compile
    assert b" 5;" in compiler.compile(STORE, "nvcc", None, False, False, ARCH, None, None, [], "ptx")
    assert b" 6;" in compiler.compile(STORE, options=["-DV=6"], arch=ARCH, target="ptx")


def test_pycudas_debugging_switch(monkeypatch, cache, capsys):
    monkeypatch.setattr("jitcache.core.config.debugging", True)
    assert b".debug_info" in jitcache.compile(SAXPY, arch=ARCH) and os.listdir(cache) == []
    shutil.rmtree(capsys.readouterr().err.split()[-1])


@backends
def test_pycudas_own_headers_are_found(backend, monkeypatch, tmp_path):
    write("site/pycuda/__init__.py", ""), write("site/pycuda/cuda/pycuda-complex.hpp", "#define V 8")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(__import__("sys").modules, "pycuda", raising=False)
    assert b" 8;" in build("#include <pycuda-complex.hpp>" + STORE, arch=ARCH, target="ptx", backend=backend).image


@backends
def test_the_complex_header_needs_no_pycuda(backend):
    source = "#include <pycuda-complex.hpp>\n__global__ void k(pycuda::complex<float> *z) { *z = exp(*z) * 2.f; }"
    assert build(source, arch=ARCH, backend=backend).kernels["k"].params[0].dtype == "complex64"


@pytest.mark.filterwarnings("error")
def test_a_whole_program_with_x_cu():
    assert (
        build(SAXPY + "\nint main() { saxpy<<<1, 1>>>(1, 0, 0, 0); }", arch=ARCH, options="-x cu")
        .kernels["saxpy"]
        .symbol
        == "saxpy"
    )


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_wgmma_on_sm_90_suggests_sm_90a(backend):
    with pytest.raises(CompileError, match='arch="sm_90a"'):
        build('__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }', arch="sm_90", backend=backend)


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("__device__ int f();\n__global__ void k(int* x) { *x = f(); }", 'options="-rdc=true" and link'),
        ("__global__ void child() {}\n__global__ void k() { child<<<1, 1>>>(); }", "needs DynamicSourceModule"),
    ],
)
def test_code_that_must_be_linked_is_told_so(source, advice, backend):
    with pytest.raises(CompileError, match=advice):
        build(source, arch=ARCH, backend=backend)
    assert "k" in build(source, arch=ARCH, backend=backend, options="-rdc=true").kernels


def test_an_older_nvcc_has_no_lto_ir_and_other_words_for_an_unknown_arch(tmp_path, monkeypatch):
    version = 'echo "Cuda compilation tools, release 12.4, V12.4.131"; exit'
    refuse = """echo "nvcc fatal   : Value 'sm_130' is not defined for option 'gpu-architecture'" >&2; exit 1"""
    nvcc = wrapper(tmp_path / "nvcc", before=f'case "$*" in --version) {version};; *sm_130*) {refuse};; esac')
    with pytest.raises(ToolchainError, match=r"needs nvcc 12\.8"):
        build(store(1), arch=ARCH, target="ltoir", nvcc=nvcc)
    with pytest.raises(ToolchainError, match="does not support sm_130"):
        build(store(1), arch="sm_130", nvcc=nvcc)
    monkeypatch.setattr("jitcache.building.gpu.device_arch", lambda: "sm_130")
    assert build(store(1), nvcc=nvcc).target == "ptx"


@pytest.mark.parametrize("spelled", ["8.0;9.0+PTX", "9.0+ptx 8.0", ["8.0", "9.0 + PTX"]])
def test_torchs_spelling_of_archs(spelled):
    artifact = build(store(1), arch=spelled)
    assert (artifact.target, artifact.arch) == ("fatbin", "sm_80,sm_90,compute_90")


def test_raw_strings_that_differ_in_spaces():
    sizes = (f'#define V sizeof(R""(a{gap}b)"")' + STORE for gap in (" ", "   "))
    assert [code(build(source, arch=ARCH).image) for source in sizes] == [code(fresh(store(n))) for n in (4, 6)]


def test_the_preprocessor_starts_before_the_later_stages_are_imported(cache):
    prefix = """import sys
def note(event, arguments):
    if event == "subprocess.Popen":
        print(*sys.modules, file=sys.stderr)
sys.addaudithook(note)
"""
    first, *_, last = (set(line.split()) for line in build_elsewhere(SAXPY, prefix=prefix).stderr.splitlines())
    later = {f"jitcache.toolchain.nvcc.{name}" for name in ("unit", "dry_run", "preprocessed", "compile", "signatures")}
    assert later <= last - first
