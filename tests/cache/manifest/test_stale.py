"""A hit is what a fresh compile would give. Each build is judged by the machine code of a bare nvcc run."""

import contextlib
import functools
import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from support import (
    ARCH,
    NVCC,
    STORE,
    build_elsewhere,
    code,
    fresh,
    include_folder,
    processes,
    script,
    store,
    wrapper,
    write,
)

from jitcache import CompilerWarning, build, link
from jitcache.building.compilation import Compilation
from jitcache.cache import memory
from jitcache.cache.manifest import digests
from jitcache.toolchain import toolkit
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.nvcc.command import STOP_FLAG

INCLUDE = '#include "v.h"' + STORE


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    # Here stats are trusted almost at once, so that the tests reach the path that skips reading files.
    monkeypatch.setattr(digests, "SETTLE_NS", 30_000_000)


@functools.cache
def storing(value):
    return code(fresh(store(value)))


def define(path, value):
    return write(path, f"#define V {value}\n")


class Watcher:
    """Builds one request again and again. A change is met first by this process or by a new one, in turns."""

    def __init__(self, source, turn=0, **arguments):
        self.source, self.arguments, self.turn = source, {"arch": ARCH, **arguments}, turn

    def here(self):
        time.sleep(0.04)
        return build(self.source, **self.arguments)

    def there(self):
        return build_elsewhere(self.source, **self.arguments)

    def expect(self, value, quick=True):
        """Both give the code for `value`, and then there is a hit that starts no process."""
        first, second = (self.here, self.there) if self.turn % 2 else (self.there, self.here)
        self.turn += 1
        result = first()
        assert code(result.image) == storing(value)
        assert code(second().image) == storing(value)
        with processes() as started:
            again = self.here()
        assert code(again.image) == storing(value)
        assert not quick or (again.origin, started) == ("memory", [])
        return result.miss_reason


@pytest.fixture(params=["nvcc", "nvrtc"])
def watch(request):
    return functools.partial(Watcher, backend=request.param)


def test_a_nested_header_changes_with_its_size_and_mtime_kept(watch):
    write("inc/v.h", '#include "deep/w.h"')
    header = define("inc/deep/w.h", 1)
    before, watcher = header.stat(), watch(INCLUDE, include_dirs=["inc"])
    watcher.expect(1)
    for value in (2, 3):
        define(header, value)
        os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert watcher.expect(value) == "header inc/deep/w.h changed"
    define(header, 1)
    assert watcher.expect(1) is None


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (STORE, ["-include", "inc/v.h"]),
        ("#include <v.h>" + STORE, ["-isystem", "inc"]),
        (INCLUDE, ["--include-path=a,inc"]),
    ],
)
def test_a_header_reached_through_options(watch, source, options):
    watcher = watch(source, options=options)
    for value in (1, 2):
        define("inc/v.h", value)
        watcher.expect(value)


def test_a_header_named_by_a_macro(watch):
    watcher = watch('#define NAME "v.h"\n#include NAME' + STORE, include_dirs=["inc"])
    for value in (1, 2):
        define("inc/v.h", value)
        watcher.expect(value, quick=watcher.arguments["backend"] == "nvcc")


def test_a_header_beside_a_source_file_and_the_file_itself(watch):
    watcher = watch(write("src/k.cu", INCLUDE), include_dirs=["inc"])
    define("inc/v.h", 1)
    watcher.expect(1)
    define("src/v.h", 2)
    assert "src/v.h appeared" in watcher.expect(2)
    write("src/k.cu", store(3))
    watcher.expect(3)


def test_a_library_header_does_not_see_the_sources_folder():
    write("src/k.cu", "#include <lib.h>" + STORE)
    write("lib/lib.h", '#include "v.h"')
    define("src/v.h", 1), define("inc/v.h", 2)
    assert code(fresh(Path("src/k.cu"), "-Ilib", "-Iinc")) == storing(2)
    Watcher(Path("src/k.cu"), include_dirs=["lib", "inc"]).expect(2)


def test_in_memory_headers(watch):
    for value in (1, 2):
        reason = watch(
            INCLUDE, headers={"v.h": '#include "a/b.h"', "a/b.h": '#include "c.h"', "a/c.h": f"#define V {value}"}
        ).expect(value)
    assert reason == "header a/c.h changed"


def test_a_new_header_earlier_in_the_search(watch):
    os.mkdir("empty")
    define("last/sub/v.h", 1)
    watcher = watch('#include "sub/v.h"' + STORE, include_dirs=["missing", "empty", "last"])
    watcher.expect(1)
    define("empty/sub/v.h", 2)
    watcher.expect(2)
    define("missing/sub/v.h", 3)
    watcher.expect(3)
    shutil.rmtree("missing")
    watcher.expect(2)


def test_a_new_header_shadows_one_of_the_toolkits(watch):
    os.mkdir("inc")
    watcher = watch(
        "#include <library_types.h>\n#include <cuda_fp8.h>\n#ifndef V\n#define V 1\n#endif" + STORE,
        1,
        include_dirs=["inc"],
    )
    watcher.expect(1)
    define("inc/cuda_fp8.h", 2)
    watcher.expect(2)


def test_a_new_header_shadows_one_that_a_guard_skipped(watch):
    write("last/once.h", "#pragma once\n#define V 1")
    write("lib/lib.h", '#include "once.h"')
    watcher = watch("#include <once.h>\n#include <lib.h>" + STORE, include_dirs=["last", "lib"])
    watcher.expect(1)
    write("lib/once.h", "#undef V\n#define V 2")
    watcher.expect(2)


def test_include_next():
    write("a/v.h", "#include_next <v.h>")
    os.mkdir("b")
    define("c/v.h", 1)
    watcher = Watcher(INCLUDE, include_dirs=["a", "b", "c"])
    watcher.expect(1)
    define("b/v.h", 2)
    watcher.expect(2)


def test_a_cuda_runtime_header_appears_in_the_working_directory():
    source = "#ifndef V\n#define V 1\n#endif" + STORE
    watcher = Watcher(source)
    watcher.expect(1)
    write("cuda_runtime.h", "#include <cuda_runtime.h>\n#define V 2")
    assert code(fresh(source)) == storing(2)
    watcher.expect(2)


def test_symlinks_are_repointed_or_come_alive(watch):
    define("one/v.h", 1), define("two/v.h", 2)
    os.mkdir("first")
    os.symlink("../elsewhere/v.h", "first/v.h")
    os.symlink("one", "link")
    watcher = watch(INCLUDE, include_dirs=["first", "link"])
    watcher.expect(1)
    os.remove("link"), os.symlink("two", "link")
    watcher.expect(2)
    define("elsewhere/v.h", 3)
    watcher.expect(3)


def test_a_repeated_folder_stops_being_a_repeat():
    os.mkdir("a")
    define("b/v.h", 2), define("c/v.h", 1)
    os.symlink("a", "link")
    watcher = Watcher(INCLUDE, include_dirs=["a", "link", "c"])
    watcher.expect(1)
    os.remove("link"), os.symlink("b", "link")
    watcher.expect(2)


def test_the_same_relative_folder_in_another_directory(watch, monkeypatch):
    define("a/inc/v.h", 1), define("b/inc/v.h", 2)
    watcher = watch(INCLUDE, include_dirs=["inc"])
    for folder, value in (("a", 1), ("../b", 2)):
        monkeypatch.chdir(folder)
        watcher.expect(value)


def test_include_folders_that_differ_only_by_path(watch):
    write("p/k.cu", INCLUDE)
    define("p/inc/v.h", 1), define("q/v.h", 2)
    watch(Path("p/k.cu"), include_dirs=[os.path.abspath("p/inc")]).expect(1)
    watch(Path("p/k.cu"), include_dirs=[os.path.abspath("q")]).expect(2)


@pytest.mark.parametrize(
    ("test", "quick"),
    [
        ('#if __has_include("sub/opt.h")', True),
        ("#define MY_HAS_INCLUDE(x) __has_include(x)\n#if MY_HAS_INCLUDE(<sub/opt.h>)", True),
        ("#define NAME <sub/opt.h>\n#if __has_include(NAME)", False),
        ("#define HAS(x) __has_include(x)\n#if HAS(<sub/opt.h>)", False),
    ],
)
def test_has_include_flips_either_way(watch, test, quick):
    write("inc/v.h", f"{test}\n#define V 2\n#else\n#define V 1\n#endif")
    watcher = watch(INCLUDE, include_dirs=["inc"])
    watcher.expect(1, quick)
    write("inc/sub/opt.h", "")
    watcher.expect(2, quick)
    os.remove("inc/sub/opt.h")
    watcher.expect(1, quick)


def test_a_header_under_one_arch_of_a_fatbin():
    source = '#if __CUDA_ARCH__ >= 900\n#include "v.h"\n#else\n#define V 5\n#endif' + STORE
    for value in (1, 2):
        define("inc/v.h", value)
        members = dict(binaries.fatbin_members(build(source, arch=[80, 90], include_dirs=["inc"]).image))
        assert code(members["sm_90"]) == storing(value)
        assert code(members["sm_80"]) == code(fresh(source, arch="sm_80"))


def after_preprocessing(command):
    """The body of an nvcc that runs a command once, after it has first preprocessed."""
    once = f"[ -e done ] || {{ {command}; touch done; }}"
    return f'{NVCC} "$@"\nstatus=$?\ncase "$*" in *{STOP_FLAG}*) {once} ;; esac\nexit $status'


@pytest.mark.parametrize("moment", ["on_compile", "after_preprocess"])
def test_a_header_changes_during_the_build(moment, tmp_path):
    define("inc/v.h", 1)
    edit = "echo '#define V 2' > inc/v.h"
    if moment == "on_compile":
        nvcc = wrapper(tmp_path / "nvcc", on_compile=f"[ -e done ] || {{ {edit}; touch done; }}")
    else:
        nvcc = script(tmp_path / "nvcc", after_preprocessing(edit))
    watcher = Watcher(INCLUDE, include_dirs=["inc"], nvcc=nvcc)
    assert code(watcher.here().image) == storing(1)
    watcher.expect(2)
    define("inc/v.h", 1)
    watcher.expect(1)


def test_a_symlink_is_repointed_to_a_twin_folder_during_the_build(tmp_path):
    define("one/v.h", 1), define("two/v.h", 2)
    os.symlink("one", "inc")
    nvcc = script(tmp_path / "nvcc", after_preprocessing("ln -sfn two inc"))
    watcher = Watcher(INCLUDE, include_dirs=["inc"], nvcc=nvcc)
    assert code(watcher.here().image) == storing(1)
    watcher.expect(2)


def test_a_header_changes_while_nvrtc_reads_it(monkeypatch):
    from jitcache.toolchain.nvrtc.library import Call

    define("inc/v.h", 1)
    watcher, real = Watcher(INCLUDE, include_dirs=["inc"], backend="nvrtc"), Call.run
    with monkeypatch.context() as patch:
        patch.setattr(Call, "run", lambda self, deadline: (define("inc/v.h", 2), real(self, deadline))[1])
        assert code(watcher.here().image) == storing(2)
    define("inc/v.h", 1)
    watcher.expect(1)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("NVCC_PREPEND_FLAGS", "-DV={}"),
        ("NVCC_APPEND_FLAGS", "-DV={}"),
        ("CPATH", "inc{}"),
        ("CPLUS_INCLUDE_PATH", "inc{}"),
        ("INCLUDES", "-Iinc{}"),
        ("NVCC_CCBIN", "./cc{}/g++"),
        ("PATH", "{cwd}/cc{}:{path}"),
    ],
)
def test_variables_that_steer_the_preprocessor(name, template, monkeypatch):
    template = template.replace("inc", "{cwd}/inc")
    for value in (1, 2):
        define(f"inc{value}/v.h", value)
        for program in ("gcc", "g++"):
            script(f"cc{value}/{program}", f'exec {shutil.which(program)} -DV={value} "$@"')
    watcher, path = Watcher("#ifndef V\n#include <v.h>\n#endif" + STORE), os.environ["PATH"]
    for value in (1, 2):
        monkeypatch.setenv(name, template.format(value, cwd=os.getcwd(), path=path))
        reason = watcher.expect(value)
    assert ("gcc" if name == "PATH" else name) in reason
    if "inc" in template:
        define("inc2/v.h", 3)
        watcher.expect(3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NVCC_APPEND_FLAGS", "--use_fast_math"),
        ("NVCC_APPEND_FLAGS", "-arch=sm_80"),
        ("PTXAS_FLAGS", "-O0"),
        ("OCG_FLAGS", "-O0"),
    ],
)
@pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
def test_variables_that_steer_the_code(name, value, monkeypatch):
    source = 'extern "C" __global__ void k(float *x) { *x = sinf(*x) / x[1]; }'
    plain = code(build(source, arch=ARCH).image)
    monkeypatch.setenv(name, value)
    artifact = build(source, arch=ARCH)
    assert code(artifact.image) == code(fresh(source)) != plain
    assert artifact.arch == ("sm_80" if "arch" in value else ARCH)


@pytest.mark.parametrize("name", ["CUDAFE_FLAGS", "NVVM_FLAGS", "SYSTEM_INCLUDES", "GCC_EXEC_PREFIX", "COMPILER_PATH"])
def test_other_variables_end_the_quick_hit(name, monkeypatch):
    build(store(1), arch=ARCH)
    monkeypatch.setenv(
        name,
        {"SYSTEM_INCLUDES": "-Inowhere", "GCC_EXEC_PREFIX": "/usr/lib/gcc/", "COMPILER_PATH": "/nowhere"}.get(
            name, "-w"
        ),
    )
    assert build_elsewhere(store(1)).processes > 0


@pytest.mark.parametrize("options", [["--options-file", "outer"], ["-optf=flags"], ["-Xcompiler", "@flags"], None])
def test_options_files(options, monkeypatch):
    write("outer", "--options-file flags")
    if options is None:
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "--options-file flags")
    watcher = Watcher(STORE, options=options)
    for value in (1, 2):
        write("flags", f"-DV={value}")
        watcher.expect(value)


def test_an_options_file_of_ptxas():
    source = 'extern "C" __global__ void k(float *x) { *x = sinf(*x); }'
    options = ["-Xptxas", "--options-file=flags"]
    for level in (3, 0):
        write("flags", f"-O{level}")
        assert code(build(source, arch=ARCH, options=options).image) == code(fresh(source, *options))


def test_an_options_file_of_ptxas_on_nvrtc_and_in_a_link():
    source = 'extern "C" __global__ void k(float *x) { *x = sinf(*x); }'
    ptx, given = build(source, arch=ARCH, target="ptx"), {"arch": ARCH, "options": ["-Xptxas=--options-file=flags"]}
    for make in functools.partial(build, source, backend="nvrtc", **given), functools.partial(link, [ptx], **given):
        codes = []
        for level in (3, 0):
            write("flags", f"-O{level}")
            codes.append(code(make().image))
            assert codes[-1] == code(make(cache_dir=False).image)
        assert codes[0] != codes[1]


def test_a_source_that_is_not_utf_8_names_its_own_path(tmp_path):
    for folder in "ab":
        path = write(
            tmp_path / folder / "k.cu", "__global__ void k(const char **x) { *x = __FILE__; }".encode("utf-16")
        )
        assert ", ".join(map(str, bytes(path))).encode() in build(path, arch=ARCH, target="ptx").image


def test_a_variable_overrides_a_d_option_but_not_a_define(monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DVAL=2")
    with pytest.warns(CompilerWarning, match="redefined"):
        assert code(build(store("VAL"), arch=ARCH, options="-DVAL=1").image) == storing(2)
        assert code(build(store("VAL"), arch=ARCH, defines={"VAL": 1}).image) == storing(1)


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_another_pycuda_comes_first(backend, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "pycuda", raising=False)
    for value in (1, 2):
        write(f"site{value}/pycuda/__init__.py", "")
        define(f"site{value}/pycuda/cuda/pycuda-complex.hpp", value)
        monkeypatch.syspath_prepend(tmp_path / f"site{value}")
        assert code(build("#include <pycuda-complex.hpp>" + STORE, arch=ARCH, backend=backend).image) == storing(value)


def test_the_program_behind_a_scripted_ptxas_changes(tmp_path, toolkit_copy):
    source = 'extern "C" __global__ void k(float *x) { *x = sinf(*x); }'
    home = toolkit_copy(tmp_path / "cuda")
    real = os.path.realpath(home / "bin/ptxas")
    os.remove(home / "bin/ptxas")
    script(home / "bin/ptxas", f'exec {tmp_path}/behind "$@"')
    for level in (3, 0):
        script(tmp_path / "behind", f'exec {real} -O{level} "$@"')
        assert code(build(source, arch=ARCH, nvcc=home / "bin/nvcc").image) == code(fresh(source, f"-Xptxas=-O{level}"))


def test_nvrtcs_builtins_are_in_its_key(monkeypatch):
    before, real = build(store(1), arch=ARCH, backend="nvrtc"), Compilation._context

    @contextlib.contextmanager
    def with_other_builtins(self, *arguments):
        with real(self, *arguments) as (context, started):
            yield (
                context._replace(digest=lambda path: "other" if "nvrtc-builtins" in path else context.digest(path)),
                started,
            )

    assert build(store(1), arch=ARCH, backend="nvrtc", cache_dir="second").key == before.key
    monkeypatch.setattr(Compilation, "_context", with_other_builtins)
    assert build(store(1), arch=ARCH, backend="nvrtc", cache_dir="third").key != before.key


def test_options_that_join_to_the_same_string(watch):
    source = "#ifdef A\n#define V 1\n#else\n#define V 2\n#endif" + STORE
    watch(source, options=["-DB", "-DA"]).expect(1)
    watch(source, options=["-DB=1-DA"]).expect(2)
    watch(source, options=["-DB=1", "-DA"]).expect(1)


def test_a_wrapper_script_is_edited_or_reads_a_variable(tmp_path, monkeypatch):
    watcher = Watcher(STORE, nvcc=wrapper(tmp_path / "nvcc", flags="-DV=1"))
    watcher.expect(1)
    wrapper(tmp_path / "nvcc", flags="-DV=$MY_VALUE")
    for value in (2, 3):
        monkeypatch.setenv("MY_VALUE", str(value))
        watcher.expect(value)


def test_another_nvcc_comes_first_on_path(tmp_path, monkeypatch):
    monkeypatch.delenv("JITCACHE_NVCC", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}/a:{tmp_path}/b:{os.environ['PATH']}")
    watcher = Watcher(STORE)
    for folder, value in (("b", 1), ("a", 2)):
        wrapper(tmp_path / folder / "nvcc", flags=f"-DV={value}")
        watcher.expect(value)


def test_the_reason_names_a_new_version(tmp_path):
    for version in ("13.0", "13.1"):
        nvcc = wrapper(tmp_path / "nvcc", before=f'[ "$1" != --version ] || exec echo "release {version}, V{version}"')
        reason = build(store(1), arch=ARCH, nvcc=nvcc).miss_reason
    assert reason == "nvcc 13.0 -> 13.1"


def test_the_toolkit_behind_a_wrapper_changes(tmp_path, toolkit_copy):
    source = 'extern "C" __global__ void k(float *x) { *x = sinf(*x); }'
    home = toolkit_copy(tmp_path / "cuda")
    nvcc = script(tmp_path / "wrapper", f'exec {home}/bin/nvcc "$@"')
    time.sleep(2.1)  # Old enough for nvcc's plan to be remembered.
    assert code(build(source, arch=ARCH, nvcc=nvcc).image) == code(fresh(source))
    real = os.path.realpath(home / "bin/ptxas")
    os.remove(home / "bin/ptxas")
    script(home / "bin/ptxas", f'exec {real} -O0 "$@"')
    slow = code(fresh(source, "-Xptxas=-O0"))
    assert code(build(source, arch=ARCH, nvcc=nvcc).image) == code(build_elsewhere(source, nvcc=nvcc).image) == slow
    assert slow != code(fresh(source))


def test_a_toolkit_header_changes_between_processes(tmp_path, toolkit_copy):
    home = toolkit_copy(tmp_path / "cuda")
    header = Path(
        toolkit.find_toolkit_file(("targets/*/include/cuda_fp16.h", "include/cuda_fp16.h"), str(home), None, {})
    ).with_name("extra.h")
    assert header.is_relative_to(home)
    for value in (1, 2):
        define(header, value)
        assert code(build_elsewhere("#include <extra.h>" + STORE, nvcc=home / "bin/nvcc").image) == storing(value)


@pytest.mark.parametrize("option", ["-lineinfo", "-G"])
def test_debug_builds_follow_lines_and_name_a_file_that_exists(watch, option, cache):
    arguments = {
        **watch("").arguments,
        "options": [option],
        "target": "ptx",
        "headers": {"v.h": "__device__ int f() { return 1; }"},
    }
    source = '#include "v.h"\n__global__ void k(int *x) { *x = f(); }'
    first, moved = build(source, **arguments), build("\n\n" + source, **arguments)
    assert re.search(rb"\.loc\s+\d+ 4 ", moved.image) and not re.search(rb"\.loc\s+\d+ 4 ", first.image)
    shutil.rmtree(next(cache.glob("*/sources")))
    for artifact in (build(source, **arguments), build_elsewhere(source, **arguments)):
        named = [
            line.split('"')[1] for line in artifact.image.decode().splitlines() if line.strip().startswith(".file")
        ]
        assert source in [Path(path).read_text() for path in named]


def test_line_numbers_that_only_the_compiler_sees():
    source = "__device__ int line(int n = __builtin_LINE()) { return n; }\n" + store("line()")
    assert code(build(source, arch=ARCH).image) == storing(3)
    assert code(build("\n" + source, arch=ARCH).image) == storing(4)


def test_the_files_path_in_the_binary(watch):
    source = "__global__ void k(const char **x) { *x = __FILE__; }"
    for folder in ("a", "b"):
        path = write(f"{folder}/k.cu", source).absolute()
        ptx = build(path, **watch("").arguments, target="ptx").image
        assert ", ".join(map(str, bytes(path))).encode() in ptx


def test_the_clock(watch):
    arguments = {**watch("").arguments, "target": "ptx"}
    source = "__global__ void k(const char **x) { x[0] = __TIME__; x[1] = __DATE__; }"
    first = build(source, **arguments)
    time.sleep(1.1)
    assert build(source, **arguments).image != first.image


def test_a_raw_string_that_looks_like_line_markers(watch):
    def text(inside):
        return f'__global__ void k(const char **x) {{ *x = R"(\n{inside}\n)"; }}'

    insides = ['# 1 "a.h" 2', '# 2 "a.h" 2', "a  b", "a b", "a\n\nb"]
    for inside in insides:
        ptx = build(text(inside), **watch("").arguments, target="ptx").image
        assert ", ".join(map(str, inside.encode())).encode() in ptx


def test_where_an_options_file_stands_among_the_folders(watch):
    define("a/v.h", 1), define("b/v.h", 2), write("flags", "-Ib")
    watch(INCLUDE, options="-Ia -optf flags").expect(1)
    watch(INCLUDE, options="-optf flags -Ia").expect(2)


def test_include_dirs_come_before_appended_flags_as_options_do(monkeypatch):
    define("a/v.h", 1), define("b/v.h", 2)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Ib")
    Watcher(INCLUDE, include_dirs=["a"]).expect(1)


@pytest.mark.parametrize(
    "start",
    [
        "#include <assert.h>\n#define NDEBUG\n#include <stdint.h>\n__global__ void check(int *x) { assert(*x); }",
        "#define V 8\n#include <stdint.h>",
        "#undef V\n#include <stdint.h>\n#ifndef V\n#define V 5\n#endif",
    ],
)
@pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
def test_a_late_define_means_what_the_option_means(watch, start):
    def meaning(ptx):
        return re.findall(rb"mov.[bu]32\s+%r1, (\d+);", ptx.partition(b".entry k")[2])[:1], b"__assertfail" in ptx

    ours = build(start + STORE, **watch("").arguments, target="ptx", defines={"V": 4}).image
    assert meaning(ours) == meaning(fresh(start + STORE, "-DV=4", "-w", phase="-ptx"))


def test_the_users_header_in_a_folder_that_holds_the_toolkit():
    include = Path(toolkit.find_toolkit_file(("include/crt", "targets/*/include/crt"), None, NVCC, {}))
    watcher = Watcher(INCLUDE, include_dirs=[os.path.abspath("env")])
    for value in (1, 2):
        define("env/v.h", value)
        if value == 1:
            os.symlink(include, "env/crt")
        watcher.expect(value)


def test_ptx_that_quotes_the_source():
    for comment in ("one", "two"):
        path = write("k.cu", store(1).replace("}", "} // " + comment))
        assert comment.encode() in build(path, arch=ARCH, target="ptx", options="-lineinfo -src-in-ptx").image


def test_a_remembered_plan_is_dropped_when_the_toolkits_profile_changes(tmp_path, toolkit_copy):
    source = 'extern "C" __global__ void k(float *x) { *x = sinf(*x); }'
    profile = toolkit_copy(tmp_path / "cuda") / "bin/nvcc.profile"
    arguments, text = {"arch": ARCH, "nvcc": profile.with_name("nvcc")}, profile.read_text()
    time.sleep(2.1)
    build(store(1), **arguments)
    with processes() as started:
        build(source, **arguments)
    assert not any("--dryrun" in command for command in started)
    profile.unlink(), profile.write_text(text + "\nPTXAS_FLAGS += -O0\n")
    assert code(build(source, **arguments).image) == code(fresh(source, "-Xptxas=-O0"))


@pytest.mark.parametrize("tool", ["nvcc", "g++", "g++ by CPATH"])
def test_a_script_that_chooses_from_a_file_is_asked_once_in_a_process(tool, tmp_path):
    for value in (1, 2):
        define(f"inc{value}/v.h", value)
        script(tmp_path / f"real{value}", f'exec {NVCC if tool == "nvcc" else "g++"} -I{tmp_path}/inc{value} "$@"')
    body = 'CPATH=inc$(cat choice) exec g++ "$@"' if "CPATH" in tool else f'exec "{tmp_path}/real$(cat choice)" "$@"'
    noise = 'echo "process $$" >&2\n' * (tool == "nvcc")
    path = script(tmp_path / "bin" / tool.split()[0], noise + body)
    arguments = {"nvcc": path} if tool == "nvcc" else {"options": ["-ccbin", path]}
    for value, origin in ((1, "compiled"), (1, "disk"), (2, "compiled"), (1, "disk")):
        write("choice", str(value))
        result = build_elsewhere("#include <v.h>" + STORE, **arguments)
        assert (result.origin, code(result.image)) == (origin, storing(value))
    build("#include <v.h>" + STORE, arch=ARCH, **arguments)
    memory.results.clear()
    with processes() as started:
        assert build("#include <v.h>" + STORE, arch=ARCH, **arguments).origin == "disk" and not started


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_a_running_process_notices_an_edited_system_header(backend, toolkit_copy, tmp_path, monkeypatch):
    home = toolkit_copy(tmp_path / "cuda")
    monkeypatch.setattr(
        "jitcache.toolchain.nvrtc.preprocess.find_toolkit_folders", lambda *_: [str(include_folder(home))]
    )
    monkeypatch.setattr("jitcache.cache.manifest.system_headers.TRUSTED_SECONDS", 0.2)
    source, arguments = "#include <extra.h>" + STORE, {"arch": ARCH, "backend": backend, "nvcc": home / "bin/nvcc"}
    for value in (1, 2):
        define(include_folder(home) / "extra.h", value)
        time.sleep(0.3)
        assert [code(build(source, **arguments).image) for _ in range(2)] == [storing(value)] * 2
