"""Resuming from a saved prelude gives the output of a whole run of the preprocessor, or is not done."""

import os
import time

import pytest
from support import ARCH, STORE, build_elsewhere, fresh, include_folder, machine_code, script, store, wrapper, write

from jitcache import CompileError, CompilerWarning, build
from jitcache.building.lookup import Miss

#: With this builtin, the result key holds every byte of the preprocessor's output, its line markers too.
EXACT = "__device__ int line() { return __builtin_LINE(); }\n"
PASTE = "#define CAT(a, b) a##b\n#define QUOTED(x) _Pragma(#x)\n#define PRAGMA(x) QUOTED(x)\n"
PUSHED = '#define V 1\n#pragma push_macro("V")\n#undef V\n'
RESUMED, SAVED = "resumed from the saved prelude", "saved the prelude"


@pytest.fixture(autouse=True)
def _project(cold, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def edit(messages, monkeypatch, tmp_path):
    """Builds a text, or a file with that text. Checks its key against a whole run, and says whether it resumed."""

    def run(text, as_file=False, **arguments):
        source = write(tmp_path / "src/k.cu", text) if as_file else text
        messages.clear()
        artifact = build(source, arch=ARCH, **arguments)
        resumed = bool(messages(RESUMED))
        with monkeypatch.context() as patch:
            patch.setenv("JITCACHE_TRIM_HEADERS", "0")
            patch.setattr("jitcache.cache.memory.get", lambda *_: None)
            patch.setattr("jitcache.building.pipeline.try_cache", Miss)
            whole = build(source, arch=ARCH, **arguments)
        assert (whole.key, whole.log) == (artifact.key, artifact.log)
        return resumed

    return run


STARTS = {
    "no include": "",
    "a toolkit header": "#include <cuda_fp16.h>\n",
    "a header that was read already": "// A licence.\n\n#include <stdio.h>\n#include <cuda_runtime.h>\n",
    "a header with no guard": "#define NDEBUG\n#include <assert.h>\n#undef NDEBUG\n#include <cassert>\n",
    "code between includes": '#include "mine.h"\n__device__ int one() { return ONE; }\n#include <stdint.h>\n',
    "open conditionals": "#ifndef GUARD\n#if 0\n#else\n#include <float.h>\n#endif\n#endif\n",
    "a skipped include": "#include <limits.h>\n#define AFTER 1\n#ifdef _WIN32\n#include <windows.h>\n#endif\n",
    "a counter": 'int first = __COUNTER__;\n#include "mine.h"\n',
    "a raw string": 'const char *text = R"(\nNULL\n)";\n#include "mine.h"\n',
}
TAIL = """
__global__ void other(float *x, char **p) { *x = M_PI+INT_MAX+__COUNTER__; *p = NULL; }
#if defined(__CUDA_FP16_DECL__) || defined(EXCLUDE_FROM_RTC) || defined(GONE)
#error These were undefined.
#endif
__device__ const char *name() { return __FILE__; }
"""


@pytest.mark.parametrize("as_file", [False, True], ids=["text", "file"])
@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_resumed_run_gives_the_same_bytes(start, as_file, edit):
    write("inc/mine.h", "#pragma once\n#define ONE 1\n#define GONE\nint second = __COUNTER__;\n#undef GONE\n")
    assert not edit(start + EXACT, as_file, include_dirs=["inc"])
    assert edit(start + "\n" * 9 + EXACT + TAIL, as_file, include_dirs=["inc"])


@pytest.mark.parametrize(
    "variant",
    [
        lambda value: {"defines": {"V": value, "NDEBUG": value, "T": "int"}},
        lambda value: {"options": [f"-DV={value}", "-std=c++14"]},
        lambda value: {"defines": {"V": value}, "name_expressions": ["k"], "headers": {"unused.h": ""}},
    ],
    ids=["defines", "options", "name expressions"],
)
def test_variants_share_a_prelude(variant, edit):
    source = "#include <cassert>\n#include <cuda_fp16.h>\n#ifndef V\n#define V 0\n#endif\n" + EXACT + STORE
    assert [edit(source, **variant(value)) for value in (1, 2)] == [False, True]


def test_variants_share_a_prelude_from_which_their_define_is_hidden(edit):
    source = "#include <cuda_bf16.h>\n" + EXACT + STORE.replace("V", "__half_raw_bits + _value")
    hidden = {"_value": 1, "__half_raw_bits": 2, "__x": 1}
    assert [edit(source, defines={**hidden, "_value": value}) for value in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    "header",
    [
        "#if SIZE > 1\n#define V 20\n#else\n#define V 10\n#endif",
        "#define PASTE(a, b) a##b\n#if PASTE(SI, ZE) > 1\n#define V 20\n#else\n#define V 10\n#endif",
        "constexpr int V = SIZE * 10;",
        "#pragma GCC system_header\n#undef __has_attribute\n#define __has_attribute(x) 0\nconstexpr int V = SIZE * 10;",
    ],
    ids=["tested", "pasted", "in code", "with builtin macros redefined"],
)
def test_a_prelude_that_expands_a_define_holds_only_for_that_value(header, edit):
    source, headers = '#include "v.h"\n' + STORE, {"v.h": header}
    assert not edit(source, defines={"SIZE": 1}, headers=headers)
    assert edit(source + EXACT, defines={"SIZE": 1}, headers=headers)
    assert not edit(source, defines={"SIZE": 2}, headers=headers)
    built = build(source, arch=ARCH, defines={"SIZE": 2}, headers=headers)
    assert machine_code(built.image) == machine_code(fresh(store(20)))


def test_a_define_that_reaches_a_skipped_include(edit):
    source = '#include <stdint.h>\n#if MODE\n#include "v.h"\n#else\n#define V 1\n#endif\n' + STORE
    assert [edit(source, defines={"MODE": mode}, headers={"v.h": "#define V 2"}) for mode in (0, 1)] == [False, False]


@pytest.mark.parametrize(
    ("start", "tail"),
    [
        ('#define V 1\n#pragma push_macro("V")\n#undef V\n#include "empty.h"\n', '#pragma pop_macro("V")\n'),
        ('#define V 1\n#pragma push_macro("V")\n#undef V\n#pragma pop_macro("V")\n#include "empty.h"\n', ""),
        (
            '#define BACK _Pragma("pop_macro(\\"unrelated\\")")\n#define BOTH BACK\n#include "empty.h"\n',
            "BOTH\n#define V 1",
        ),
        ('#include "empty.h"\n', '#if __has_include("empty.h")\n#define V 1\n#endif\n'),
        ('#line 50 "other.cu"\n#include "empty.h"\n', "#define V 1"),
        ('#define A R"(a\\\nb R"()"\n#define V 1\n#include "empty.h"\n', ""),
        ('#define A R"(a\\\nb)"\n#define V 1\n#include "empty.h"\n', ""),
        ('#define A \\ /**/\n#define V 1\n#include "empty.h"\n', ""),
        ('const char *text = R"(\n#define V 5\n# 1 "x" 3\n)";\n#define V 1\n#include "empty.h"\n', ""),
        (PASTE + PUSHED + '#include "empty.h"\n', 'PRAGMA(CAT(pop_, macro)("V"))\n'),
        (PASTE + PUSHED + 'PRAGMA(CAT(pop_, macro)("V"))\n#include "empty.h"\n', ""),
        (PASTE + '#define V 1\nPRAGMA(push_macro("V"))\nPRAGMA(CAT(pop_, macro)("V"))\n#include "empty.h"\n', ""),
        (PASTE + '#include "empty.h"\n', '#if CAT(__has_in, clude)("empty.h")\n#define V 1\n#endif\n'),
        ('#assert fast(yes)\n#include "empty.h"\n', "#if #fast(yes)\n#define V 1\n#endif\n"),
    ],
    ids=[
        *("pop in the tail", "pop in the prelude", "pop by macro", "has_include", "line", "a raw string in one"),
        *("a raw string in a macro", "a backslash", "directives in a raw string", "a pasted pop in the tail"),
        *("a pasted pop in the prelude", "a pop with no undef", "a pasted has_include", "assert"),
    ],
)
def test_what_the_saved_macros_cannot_carry_gets_a_whole_run(start, tail, edit):
    write("src/empty.h", "")
    edit(start, True, options=["-Xcompiler", "-w"])
    assert not edit(start + tail + STORE, True, options=["-Xcompiler", "-w"])


def test_a_source_that_includes_itself_gets_a_whole_run(edit):
    source = '#ifndef AGAIN\n#define AGAIN\n#include "k.cu"\n#else\nconstexpr int V = %d;\n#endif\n'
    assert [edit(source % value, True) for value in (1, 2)] == [False, False]


@pytest.mark.parametrize("first", ["#if __has_include(<absent.h>)\n#endif\n", "const char *now = __TIME__;"])
def test_a_tail_that_needs_a_whole_run_does_not_cost_other_sources_their_prelude(first, edit):
    build(first, arch=ARCH)
    assert [edit(f"int embed = {value};") for value in (1, 2)] == [False, True]


def test_each_arch_gets_its_prelude_at_once(messages):
    for value in (1, 2):
        for arch in ("sm_80", "sm_86", "sm_90"):
            build(store(value), arch=arch)
    assert (messages(SAVED), messages(RESUMED)) == (3, 3)


def test_a_sweep_gets_a_prelude_after_another_build_with_its_headers(edit):
    edit("#include <stdint.h>\n" + store(0))
    assert [edit("#include <stdint.h>\n" + STORE, defines={"V": value}) for value in (1, 2)] == [False, True]


def test_a_prelude_that_depends_on_a_sources_folder_is_not_shared(tmp_path):
    options, text = ["-Xcompiler", f"-I{tmp_path}/a"], "#ifndef V\n#define V 2\n#endif" + STORE
    for source in (write(tmp_path / "a/k.cu", store(1)), store(3), write(tmp_path / "b/k.cu", text)):
        build(source, arch=ARCH, options=options)
    write("a/limits.h", "#include_next <limits.h>\n#define V 99\n")
    assert machine_code(build_elsewhere(source, options=options).image) == machine_code(fresh(store(99)))


def test_a_header_with_an_odd_name_as_the_source(messages, tmp_path):
    for value in (1, 2):
        build(write(tmp_path / "é \\x.cuh", "#pragma once\n#include <stdint.h>\n" + store(value)), arch=ARCH)
    assert messages(RESUMED) == 1


def test_a_second_else_is_refused(edit):
    start = "#ifdef UNDEFINED\n#else\n#include <stdint.h>\n"
    assert [edit(f"{start}#endif{store(value)}") for value in (1, 2)] == [False, True]
    with pytest.raises(CompileError, match="#else after #else"):
        build(start + "#else\n#endif\n", arch=ARCH)


@pytest.mark.parametrize("pragma", ["#pragma GCC poison /* slow */ forbidden", "PRAGMA(GCC CAT(poi, son) forbidden)"])
def test_a_poisoned_name_is_refused(pragma, edit):
    start = f"{PASTE}{pragma}\n#include <stdint.h>\n"
    assert [edit(start + store(value)) for value in (1, 2)] == [False, False]
    with pytest.raises(CompileError, match="poisoned"):
        build(start + "int forbidden;", arch=ARCH)


def test_the_preprocessors_messages_are_those_of_a_whole_run(edit):
    start = "#include <stdint.h>\n"
    edit(start + store(1))
    with pytest.warns(CompilerWarning, match=r"(?s)INT8_MAX.* redefined.*stdint\.h:\d+"):
        assert not edit(start + "#define INT8_MAX 3\n" + store(2))
    with pytest.raises(CompileError, match=r"kernel\.cu:3:.*no good"):
        build(start + "\n#error no good\n", arch=ARCH)


@pytest.mark.parametrize("folder", ["first", "second"], ids=["a new header shadows it", "it is edited"])
def test_a_changed_header_is_seen_and_saved_once_it_stays(folder, edit):
    write("second/v.h", "#define V 1")
    write("first/other.h", "")

    def resumes(number):
        return edit(f"#include <v.h>\n{STORE}int edit{number};", include_dirs=["first", "second"])

    assert [resumes(1), resumes(2)] == [False, True]
    write(f"{folder}/v.h", "#define V 2")
    assert [resumes(3), resumes(4)] == [False, True]


def test_a_header_that_changes_with_each_build_is_not_saved_each_time(edit, messages):
    saves = []
    for value in (1, 2, 3):
        write("v.h", f"constexpr int V = {value};")
        messages.clear()
        build('#include "v.h"\n' + STORE, arch=ARCH, include_dirs=["."])
        saves.append(messages(SAVED))
    assert saves == [1, 0, 0]
    assert [edit(f'#include "v.h"\n{STORE}int edit{n};', include_dirs=["."]) for n in (1, 2)] == [False, True]


def test_a_resumed_builds_manifest_watches_the_source_and_its_headers(edit, tmp_path):
    header = write("src/v.h", "#define V 1")
    assert [edit(f'#include "v.h"\n{STORE}int edit{n};', True) for n in (1, 2)] == [False, True]
    assert build_elsewhere(tmp_path / "src/k.cu").processes == 0
    write(header, "#define V 2")
    assert machine_code(build_elsewhere(tmp_path / "src/k.cu").image) == machine_code(fresh(store(2)))


def test_a_changed_system_header_is_seen_by_the_next_miss(edit, toolkit_copy, tmp_path):
    home = toolkit_copy(tmp_path / "cuda")
    header = write(include_folder(home) / "cuda_extra.h", "#define V 1")
    time.sleep(2.1)  # A prelude is not saved for a compiler that has only just been installed.

    def resumes(number):
        return edit(f"#include <cuda_extra.h>\n{STORE}int edit{number};", nvcc=home / "bin/nvcc")

    assert [resumes(1), resumes(2)] == [False, True]
    write(header, "#define V 2")
    assert not resumes(3)


def test_a_flag_variable_gets_a_prelude_of_its_own(edit, monkeypatch):
    edit("#include <cassert>\n" + store(1))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DNDEBUG")
    assert not edit("#include <cassert>\n__global__ void k(int *x) { assert(*x); }")


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"options": ["-include", str(write("forced.h", "int forced;"))]},
        lambda: {"nvcc": wrapper(os.path.abspath("nvcc"), flags="-DX=$(cat /dev/null)")},
        lambda: {"options": ["-ccbin", script("cc/g++", 'true; exec g++ "$@"')]},
    ],
    ids=["-include", "an nvcc script", "a host compiler script"],
)
def test_nothing_is_saved_where_a_run_might_differ(arguments, edit, monkeypatch):
    arguments, later = arguments(), time.time() + 3
    monkeypatch.setattr("jitcache.toolchain.nvcc.dry_run.time.time", lambda: later)
    assert [edit(store(value), **arguments) for value in (1, 2)] == [False, False]


@pytest.mark.parametrize("header", ["cub/cub.cuh", "cuda/std/mdspan", "cooperative_groups.h"])
def test_the_toolkits_large_headers_get_a_prelude(header, edit):
    assert [edit(f"#include <{header}>\n{store(value)}", True) for value in (1, 2)] == [False, True]


def test_a_pedantic_host_compiler_has_nothing_to_say(edit):
    options = ["-Xcompiler", "-pedantic-errors,-Wall,-Wextra,-Werror"]
    for value in (1, 2):
        edit(f"#include <stdint.h>\n{store(value)}", True, options=options)


@pytest.mark.parametrize(("name", "resumes"), [("<absent.h>", True), ('"absent.h"', False)])
def test_a_file_whose_header_probes_for_another(name, resumes, edit):
    write("src/probing.h", f"#if defined(__has_include)\n#if !__has_include({name})\n#define V 1\n#endif\n#endif\n")
    assert not edit('#include "probing.h"\n' + STORE, True)
    assert edit('#include "probing.h"\n\n' + STORE, True) == resumes
