"""Which headers an extension gets, its errors, its flags, and how it is cached and shipped."""

import ctypes
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import support
import torch

import jitcache
from jitcache.cpp_extension import load, load_inline
from jitcache.frameworks.extensions import building, installation
from jitcache.toolchain.binary import binaries

REAL = "with torch's real headers"
LAUNCHER = """
__global__ void fill_kernel(float* x) { *x = VALUE; }
torch::Tensor fill(torch::Tensor x) {
    auto y = torch::empty_like(x);
    if (x.is_cuda()) fill_kernel<<<1, 1>>>(y.data_ptr<float>()); else *y.data_ptr<float>() = VALUE;
    return y;
}
"""
PROGRAM = f"""
import sys, torch, jitcache
from jitcache.cpp_extension import load_inline
def build(value):
    return load_inline("filler", "torch::Tensor fill(torch::Tensor x);", {LAUNCHER!r}.replace("VALUE", value), functions="fill")
"""
PRINT = PROGRAM + "print(build(sys.argv[1]).fill(torch.ones(1)).item())"


class TookRealHeaders(Exception):
    pass


@pytest.fixture
def quick_only(monkeypatch):
    """Stops a build that turns to the real headers, before it has spent any time on them."""
    run = building._Build.run

    def refuse(build):
        if not build.is_quick:
            raise TookRealHeaders
        return run(build)

    monkeypatch.setattr(building._Build, "run", refuse)


def function(body, before="", *, cuda=False, **options):
    code = f"{before}\ndouble f(torch::Tensor x) {{ {body} }}"
    sources = ("double f(torch::Tensor x);", code) if cuda else (code,)
    module = load_inline("one", *sources, functions=["f"], **options)
    return lambda: module.f(torch.ones(2))


@pytest.mark.parametrize("cuda", [False, True])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("return idx;", "idx"),
        ("return x.shape[0];", "shape"),
        ("return x.sizee(0);", "sizee"),
        ("return torch::zeros({1}, torch::float32).numel();", "float32"),
        ("TORCH_CHEK(true); return 0;", "TORCH_CHEK"),
        ("return std::maxx(1, 2);", "maxx"),
        ("return x.size();", "size"),
        ("return f(x, 1);", "arguments"),
        ("int a = 1 return a;", "expected"),
        ("float* p = x.data_ptr<int>(); return *p;", "float"),
    ],
)
def test_a_typo_needs_no_slow_build(quick_only, body, named, cuda):
    with pytest.raises(
        RuntimeError, match=rf"(?s)Error building extension 'one'.*(cuda\.cu\(5\)|main\.cpp:3).*{named}"
    ) as raised:
        function(body, cuda=cuda)
    assert isinstance(raised.value, jitcache.CompileError)


@pytest.mark.parametrize(
    ("before", "body", "named", "compiles"),
    [
        ("#include <ATen/Context.h>", "return 0;", "<ATen/Context.h>", False),
        ("#if __has_include(<ATen/Context.h>)\n#endif", "return 0;", "<ATen/Context.h>", False),
        ("#ifdef TORCH_WARN\n#endif", "return 0;", "TORCH_WARN", False),
        ("", "return torch::nn::functional::relu(x).numel();", "functional", False),
        ("#ifndef CHECK\n#define CHECK(x)\n#endif", "return 0;", "CHECK", False),
        ("struct F : torch::autograd::Function<F> {};", "return 0;", "Function", False),
        ("namespace th = torch;", "return th::tensor(1).numel();", "tensor", True),
        ("using namespace torch::autograd; struct F : Function<F> {};", "return 0;", "Function", True),
        ("using namespace torch; using namespace nn;", "return 0;", "nn", True),
        ("", "x.options().dtype<float>(); return 0;", "dtype", True),
        ("typedef at::Tensor T;", "const T y = x; return y.grad().defined();", "grad", True),
        ("", "return x.grad().defined();", "grad", True),
        ("", "return x.is_contiguous(at::MemoryFormat::ChannelsLast);", "is_contiguous", True),
        ("", "LOG(INFO) << 1; return 0;", "LOG", True),
        ("", "return exp(x).numel();", "at::Tensor", True),
        ("using namespace torch;", "manual_seed(1); return 0;", "manual_seed", True),
        ("", "return x.item().to<short>();", "Scalar::to", True),
    ],
)
def test_the_name_that_needs_the_real_headers_is_logged(quick_only, caplog, messages, before, body, named, compiles):
    with pytest.raises(TookRealHeaders):
        function(body, before)
    assert [named in line for line in caplog.messages if REAL in line] == [True]
    assert bool(messages("main.cpp: compiling")) == compiles


def test_a_users_header_can_need_the_real_headers(quick_only, tmp_path, messages):
    support.write(tmp_path / "own.h", "#ifdef C10_THROW_ERROR\n#endif")
    with pytest.raises(TookRealHeaders):
        function("return 0;", '#include "own.h"', extra_include_paths=[tmp_path])
    assert messages("because it uses C10_THROW_ERROR")


def test_a_torch_with_other_layouts_gets_the_real_headers(quick_only, monkeypatch):
    monkeypatch.setitem(installation.LAYOUTS, "c10/core/Scalar.h", "another layout")
    monkeypatch.setattr(installation, "unknown_layout", installation.unknown_layout.__wrapped__)
    with pytest.raises(TookRealHeaders):
        function("return 77;")


def test_a_missing_definition_is_an_import_error(quick_only):
    with pytest.raises(ImportError, match=r"undefined symbol: g\(at::Tensor\)"):
        function("return g(x);", "double g(torch::Tensor);")
    with pytest.raises(ImportError, match="data_ptr"):
        function("return !x.data_ptr<char*>();")


def test_the_real_headers_serve_the_rest_and_a_name_can_be_reused(messages):
    source = """
    template <class T> int count() { static int calls = START; return ++calls; }
    struct Counter { int next() { return count<int>(); } };
    int twice(int x) { return 2 * x; }
    TORCH_LIBRARY(SCOPE, m) { m.def("twice", [](int64_t x) { return 2 * x; }); }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
        py::class_<Counter>(m, "Counter", py::module_local()).def(py::init<>()).def("next", &Counter::next);
        m.def("twice", twice).def("twice", [](std::string x) { return x + x; });
    }"""
    texts = [source.replace("START", start).replace("SCOPE", f"real{start}") for start in ("0", "10")]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda text: load_inline("reused", text), texts)
    assert messages("because it uses class_") == 2
    assert (first.Counter().next(), second.Counter().next(), first.twice(2), first.twice("a")) == (1, 11, 4, "aa")
    assert (first.__name__, torch.ops.real10.twice(4)) == ("reused", 8)
    with support.processes() as started:
        assert load_inline("reused", texts[0]) is first
    assert not started
    with pytest.raises(RuntimeError, match="cannot replace them"):
        load_inline("reused", 'TORCH_LIBRARY(real0, m) { m.def("other() -> ()"); }', is_python_module=False)


def test_a_generic_stream_guard_leaves_the_default_streams_work_in_place():
    def keeps_default_stream(source):
        library = ctypes.CDLL(load_inline("guarded", source, with_cuda=True, is_python_module=False))
        return ctypes.c_bool.in_dll(library, "jitcache_keeps_default_stream").value

    assert keeps_default_stream(
        "#include <c10/core/StreamGuard.h>\nvoid f(c10::Stream s) { c10::StreamGuard guard(s); }"
    )
    assert not keeps_default_stream("void f() {}")


def test_a_change_of_torchs_schemas_is_noticed(quick_only, tmp_path, monkeypatch, messages):
    assert len(installation.schema_files()) == 3
    schemas = support.write(tmp_path / "schemas.h", "one")
    monkeypatch.setattr(installation, "schema_files", lambda: [str(schemas)])
    function("return 78;")
    support.write(schemas, "another")
    messages.clear()
    assert function("return 78;")() == 78 and messages("main.cpp: hit (disk) after preprocessing")


def test_overloads_need_the_real_headers(quick_only, messages):
    with pytest.raises(TookRealHeaders):
        load_inline("two", 'PYBIND11_MODULE(two, m) { m.def("f", [](int) {}).def("f", [](double) {}); }')
    assert messages("a function has overloads")


def test_each_edit_has_its_own_static_variables(quick_only):
    before = "template <class T> int count() { static int calls = %d; return ++calls; }"
    first, second = (function("return count<int>();", before % start) for start in (0, 10))
    assert (first(), second(), first()) == (1, 11, 2)


def test_an_edit_of_a_header_is_noticed(quick_only, tmp_path):
    source = (
        '#include <torch/extension.h>\n#include "value.h"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("f", f); }'
    )
    path = support.write(tmp_path / "a, b" / "module.c", source)
    for body, expected in (("x + 1", 2), ("torch::tanh(x * 0)", 0), ("x + 1", 2)):
        support.write(
            path.with_name("value.h"),
            f"\ufeffinline auto f(at::Tensor x) {{ std::map<int, int> m; return {body}; }}\r\n",
        )
        assert load("edited", str(path)).f(torch.ones(1)).item() == expected


def test_operators_are_replaced_by_their_edits(quick_only):
    source = '#define SCOPE edited\nint unused; TORCH_LIBRARY(SCOPE, m) { m.def("f(%s x) -> int", [](int64_t x) { return x + %d; }); }'
    held = []
    for step in (1, 2, 1):
        path = load_inline("operators", source % ("int", step), is_python_module=False)
        torch.ops.load_library(path)
        held += (torch.ops.edited.f, torch.ops.edited.f.default)
        assert {each(1) for each in held} == {1 + step}
    assert (
        support.python(f"import torch; torch.ops.load_library({path!r}); print(torch.ops.edited.f(1))").stdout == "2\n"
    )
    with pytest.raises(
        RuntimeError, match=r"edited::f has the types \(int _0\) -> \(int _0\), and its schema is .*Tensor x"
    ):
        load_inline("operators", source % ("Tensor", 1), is_python_module=False)
    assert not hasattr(torch.ops.edited, "f")


def test_flags_mean_what_they_do_to_torchs_shell(quick_only, tmp_path):
    support.write(tmp_path / "lib" / "seven.c", "int seven(void) { return 7; }")
    subprocess.run(["gcc", "-shared", "-fPIC", "seven.c", "-o", "libseven.so"], cwd=tmp_path / "lib", check=True)
    support.write(tmp_path / "build" / "beside.h", "#define BESIDE 1")
    support.write(tmp_path / "in c" / "far.h", "#define FAR 2")
    source = r"""
    #include "beside.h"
    #include <far.h>
    #include <omp.h>
    extern "C" int seven();
    extern "C" int plain() { return 5; }
    #if defined __NVCC__ || defined __CUDACC__ || !defined __OPTIMIZE__ || __cplusplus != 201703 || !defined TORCH_API_INCLUDE_EXTENSION_H
    #error
    #endif
    std::string f() { return TEXT C10_STRINGIZE(TORCH_EXTENSION_NAME) + std::to_string(SUM(BESIDE, FAR) + seven() + omp_in_parallel()); }
    """
    module = load_inline(
        "flags", [source], functions={"f": "Its doc."}, build_directory=tmp_path / "build",
        extra_cflags=["", "-O2 -fopenmp -std=c++17", f"-I{installation.INCLUDE}", r"""'-DTEXT="a, \\b "'""", "'-DSUM(a,b)=a+b'", "-I'../in c'"],
        extra_ldflags=["-L ../lib -lseven", "-lc10", "-fopenmp", "-Wl,-z,now"],
        extra_include_paths=jitcache.cpp_extension.include_paths(),
    )  # fmt: skip
    assert module.f() == "a, \\b flags10" and "Its doc." in module.f.__doc__
    assert ctypes.CDLL(tmp_path / "build" / "flags.so").plain() == 5


def test_cudnn_home_is_searched_and_its_change_is_noticed(quick_only, tmp_path, monkeypatch):
    for value in (1, 2):
        support.write(tmp_path / str(value) / "include" / "value.h", f"#define VALUE {value}")
        monkeypatch.setenv("CUDNN_HOME", str(tmp_path / str(value)))
        assert function("return VALUE;", "#include <value.h>", with_cuda=True)() == value


def test_an_extension_can_be_linked_with_another(quick_only):
    path = load_inline("helper", "double helper(at::Tensor x) { return x.numel(); }", is_python_module=False)
    assert function("return helper(x);", "double helper(at::Tensor);", extra_ldflags=[path])() == 2


def test_a_modules_file_is_the_library_that_is_loaded(quick_only):
    module = load_inline(
        "filed", 'TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) { m.def("f", [] { return 1.5; }); }', functions=[]
    )
    torch.ops.load_library(module.__file__)
    assert torch.ops.filed.f() == 1.5


def test_errors_of_cuda_that_the_code_handles_or_that_come_at_exit_are_left_alone():
    source = """struct Holder { void* p = nullptr; ~Holder() { cudaFree(p); } } holder;
    bool fails() { return cudaMalloc(&holder.p, 1ull << 50); }"""
    program = f"""from jitcache.cpp_extension import load_inline
print(load_inline("handled", "bool fails();", {source!r}, functions="fails").fails())"""
    assert support.python(program).stdout == "True\n"


@pytest.mark.parametrize(
    ("listed", "flags", "expected"),
    [
        ("8.0 9.0+PTX", [], "sm_80,sm_90,compute_90"),
        ("Hopper", [], "sm_90,compute_90"),
        ("9.0", ["-arch=sm_80"], "sm_80,compute_80"),
        ("8.0", ["-arch", "sm_90a"], "sm_90a,compute_90,compute_90a"),
        ("9.0", ["-gencode arch=compute_80,code=sm_86", "-lineinfo"], "sm_86"),
        ("8.0;9.0", ["--threads", "4", "-t2"], "sm_80,sm_90"),
    ],
)
def test_the_archs_are_torchs(quick_only, monkeypatch, listed, flags, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    path = load_inline(
        "archs", "", "__global__ void k(int* x) { *x = 1; }", extra_cuda_cflags=flags, is_python_module=False
    )
    (fatbin,) = binaries.fatbins_in(Path(path).read_bytes())
    assert sorted(arch for arch, _ in binaries.fatbin_members(fatbin)) == sorted(expected.split(","))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "a b"}, ValueError, "cannot be the name"),
        ({"functions": 3}, ValueError, "functions must be"),
        ({"cpp_sources": 3}, TypeError, "cpp_sources must be"),
        ({"extra_cflags": ["'"]}, ValueError, "extra_cflags cannot be split"),
        ({"extra_ldflags": ["-lnowhere"]}, RuntimeError, "nowhere was not found"),
        ({"functions": None}, ImportError, "PyInit_bad"),
    ],
)
def test_bad_arguments(quick_only, arguments, error, message):
    with pytest.raises(error, match=message):
        load_inline(**{"name": "bad", "cpp_sources": "", "functions": [], **arguments})


def test_a_hit_starts_no_process_and_imports_no_compiler(cache):
    assert support.python(PRINT, 1).stdout == "1.0\n"
    watch = "import sys, torch; sys.addaudithook(lambda event, _: event.startswith(('subprocess', 'os.posix_spawn')) and 1 / 0)\n"
    heavy = "\nprint([name for name in sys.modules if name.endswith(('extensions.backends', 'setuptools', 'toolchain.nvcc'))])"
    assert support.python(watch + PRINT + heavy, 1, cwd=cache).stdout == "1.0\n[]\n"
    edited = support.python(PRINT, 2, cwd=cache, JITCACHE_LOG="info").stderr
    assert re.findall(r"jitcache: (\S+): (?:compiling,|hit .* after)", edited) == ["cuda.cu"], edited


def test_builds_run_at_once_and_survive_a_kill(cache):
    def start(value):
        return subprocess.Popen([sys.executable, "-c", PRINT, value], env=support.environment(), stdout=subprocess.PIPE)

    killed = start("3")
    support.wait_until(lambda: any(cache.rglob("*.lock")) or any(cache.glob("**/locks/*")), 120)
    others = [start(value) for value in "334"]
    time.sleep(0.2)
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    assert [each.communicate()[0] for each in others] == [b"3.0\n", b"3.0\n", b"4.0\n"]


def test_an_extension_is_recorded_warmed_and_shipped(tmp_path):
    recording, bundle = tmp_path / "builds.jsonl", tmp_path / "kernels.zip"
    support.python(PRINT, 5, JITCACHE_RECORD=recording)
    assert json.loads(recording.read_text())["version"] == 3
    warmed = support.cli("--cache-dir", tmp_path / "fresh", "warm", recording, "--arch", "sm_80")
    assert "2 compiled" in warmed.stdout, warmed.stderr
    assert not support.cli("--cache-dir", tmp_path / "fresh", "export", bundle).returncode
    shipped = f"import jitcache; jitcache.add_bundle({str(bundle)!r})\n{PRINT}"
    elsewhere = {**support.HIDE_NVCC, "JITCACHE_CACHE_DIR": tmp_path / "empty"}
    for listed in ("8.0", "8.6", "9.0"):
        assert support.python(shipped, 5, TORCH_CUDA_ARCH_LIST=listed, **elsewhere).stdout == "5.0\n"
    assert "must be compiled" in support.python(shipped, 6, check=False, **elsewhere).stderr


def test_the_sample_of_a_recorded_extension_is_built(tmp_path):
    warmed = support.cli("warm", support.ROOT / "tests/samples/v0.11/extension.jsonl")
    assert "1 build: " in warmed.stdout and "0 failed" in warmed.stdout, warmed.stderr


def test_install_replaces_torchs_functions_and_can_still_hand_over():
    program = """
import torch, torch.utils.cpp_extension as torchs, jitcache.cpp_extension as ours
torchs.load = torchs.load_inline = lambda **given: print(given)
ours.install(), ours.install()
from torch.utils.cpp_extension import load, load_inline
print(load_inline("installed", "int f() { return 4; }", functions=["f"]).f())
load("program", ["a.cpp"], is_python_module=False, is_standalone=True)
load("shell", "a.cpp", ["-I$$HOME"])
torch.__version__ = "2.9.1"
load_inline("old", "", verbose=True)
"""
    assert support.python(program).stdout.splitlines() == [
        "4",
        "{'name': 'program', 'sources': ['a.cpp'], 'is_python_module': False, 'is_standalone': True}",
        "{'name': 'shell', 'sources': 'a.cpp', 'extra_cflags': ['-I$$HOME']}",
        "{'name': 'old', 'cpp_sources': '', 'verbose': True}",
    ]
