"""A define reaches the user's code and every header that tests it, and breaks no header of the toolkit's."""

import functools

import pytest
from support import ARCH, STORE, build_elsewhere, code, fresh, preprocessor_runs, processes, store, wrapper, write

from jitcache import CompilerWarning, ToolchainError, build

backends = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
DEFAULT = "#ifndef N\n#define N 16\n#endif\nenum { V = N };\n"


@functools.cache
def storing(value):
    return code(fresh(store(value)))


@pytest.mark.parametrize("route", ["-I", "-isystem", "-idirafter", "wrapper", "INCLUDES", "system", "demands"])
def test_a_header_sees_a_short_define_however_it_is_found(route, tmp_path):
    folder = write(
        tmp_path / "inc/size.h", DEFAULT if route != "demands" else "#ifndef N\n#error\n#endif\n" + DEFAULT
    ).parent
    arguments = {"options": ["-Xcompiler", f"{route if route[0] == '-' else '-I'},{folder}"]}
    if route == "wrapper":
        arguments = {"nvcc": wrapper(tmp_path / "nvcc", flags=f"-I{folder}")}
    elif route == "INCLUDES":
        arguments = {"env": {"INCLUDES": f"-I{folder}"}}
    elif route == "system":  # As /usr/local/include is.
        write(tmp_path / "inc/outer.h", "#include <size.h>")
        arguments = {"nvcc": wrapper(tmp_path / "nvcc", before=f"export CPLUS_INCLUDE_PATH=$(echo {folder})")}
    source = f"#include <cuda_fp16.h>\n#include <{'outer' if route == 'system' else 'size'}.h>\n" + STORE
    result = build_elsewhere(source, defines={"N": 32, "T": "int"}, **arguments)
    assert (result.error, result.warnings) == (None, []) and code(result.image) == storing(32)


REDUCE = """
extern "C" __global__ void k(T *x) {
    using Reduce = cub::BlockReduce<T, BLOCK_THREADS>;
    __shared__ Reduce::TempStorage storage;
    *x = Reduce(storage).Sum(x[threadIdx.x]) + ITEMS_PER_THREAD;
}"""
CUB = "#include <cub/block/block_reduce.cuh>\n"


@functools.cache
def reducing():
    return code(fresh(f"{CUB}#define T float\n#define BLOCK_THREADS 128\n#define ITEMS_PER_THREAD 4\n{REDUCE}"))


@backends
@pytest.mark.parametrize("place", ["first", "in a header", "forced"])
def test_tuning_names_do_not_break_cub(place, backend, tmp_path):
    write(
        tmp_path / "my.h",
        f"#ifndef BLOCK_THREADS\n#define BLOCK_THREADS 64\n#endif\nstatic_assert(BLOCK_THREADS == 128);\n{CUB}",
    )
    start = {"first": CUB, "in a header": 'struct Before {};\n#include "my.h"\n', "forced": ""}[place]
    arguments = {
        "arch": ARCH,
        "backend": backend,
        "include_dirs": [tmp_path],
        "options": ["-include", "my.h"] * (not start),
    }
    defines = {"T": "float", "BLOCK_THREADS": 128, "ITEMS_PER_THREAD": 4}
    artifact = build(start + REDUCE, defines=defines, **arguments)
    assert (code(artifact.image)[".text.k"], artifact.log) == (reducing()[".text.k"], "")
    again = build_elsewhere(start + REDUCE, defines=defines, **arguments)
    assert (again.origin, again.processes) == ("disk", 0)


@backends
def test_a_define_still_configures_the_toolkit_and_can_be_redefined(backend):
    source = "#undef N\n#define N 5\n#include <cuda_fp16.h>\n#include <assert.h>\n"
    source += (
        "#ifdef __CUDA_FP16_TYPES_EXIST__\n#define V (assert(!x), N + sizeof(__half) * sizeof(T))\n#endif\n" + STORE
    )
    artifact = build(source, arch=ARCH, backend=backend, defines={"N": 1, "NDEBUG": 1, "T": "int"})
    assert code(artifact.image) == storing(13)


@backends
@pytest.mark.parametrize("include", ["/* groups */", "// groups", "/* a\n b */", "\f"])
def test_a_comment_after_a_toolkit_include(include, backend):
    source = f"#include <cooperative_groups.h> {include}\n#define V sizeof(T)" + STORE
    assert code(build(source, arch=ARCH, backend=backend, defines={"T": "int"}).image) == storing(4)


@backends
@pytest.mark.parametrize(
    ("start", "defines"), [("constexpr char p = 3;", {}), ("", {"p": "char(3)", "type": 1, "A": 2})]
)
def test_a_name_expression_may_use_any_name(start, defines, backend):
    source = start + "template <int V, int W> __global__ void k(int *x) {}"
    kernels = build(source, arch=ARCH, backend=backend, defines=defines, name_expressions=["k<p, sizeof(p)>"]).kernels
    assert [kernel.signature for kernel in kernels.values()] == ["k<3, 1>(int* x)"]


@backends
@pytest.mark.parametrize("way", ["defines", "short defines", "options"])
def test_ten_thousand_macros(way, backend):
    macros = {f"{'p' if way == 'short defines' else 'P'}ARAMETER_NUMBER_{n}": n for n in range(10_000)}
    given = (
        {"options": [f"-D{name}={value}" for name, value in macros.items()]}
        if way == "options"
        else {"defines": macros}
    )
    source = f"#include <cuda_fp16.h>\n#define V {[*macros][-1]}" + STORE
    assert code(build(source, arch=ARCH, backend=backend, **given).image) == storing(9999)


def test_more_folders_than_a_command_holds(tmp_path):
    with pytest.raises(ToolchainError, match="too long for one command"):
        build(store(1), arch=ARCH, include_dirs=[tmp_path / str(n) for n in range(5000)])


def test_ordinary_defines_cost_one_preprocessing_run():
    with processes() as started:
        build(
            "#include <cuda_fp16.h>\n#define V (N + BLOCK_SIZE)" + STORE,
            arch=ARCH,
            defines={"N": 1, "BLOCK_SIZE": 2},
            cache_dir=False,
        )
    assert preprocessor_runs(started) == 1


def test_a_define_that_replaces_a_headers_macro_is_not_overridden():
    with pytest.warns(CompilerWarning, match='"I" redefined'):
        artifact = build("#include <complex.h>\n#define V I" + STORE, arch=ARCH, defines={"I": 3})
    assert code(artifact.image) == code(fresh(store(3)))
