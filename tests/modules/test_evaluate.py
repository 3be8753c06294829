"""`Module.evaluate`. None of this needs a GPU."""

import math
import random

import pytest
from support import ARCH, HIDE_NVCC, cli, processes, python, write

import jitcache
from jitcache import ArgumentError, CompileError, LogicError, SourceModule, UsageError

both = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])

SOURCE = """
#define TILE 32
template <class T, int N> struct Storage { T a[N], b[N]; char flag; };
enum class Mode : short { A, B = -3 };
template <int N> struct Int { constexpr operator int() const { return N; } };
namespace config { constexpr float eps = 0.1f; constexpr double huge = 1e308; }
__device__ int changing;
__global__ void k() {}
"""
VALUES = {
    "TILE / 2": 16,
    "sizeof(Storage<long, TILE>)": 520,
    "Mode::B": -3,
    "Int<7>{}": 7,
    "TILE > 4": True,
    "~0ull": 2**64 - 1,
    "-9223372036854775807LL - 1": -(2**63),
    "')'": 41,
    "config::eps": 0.10000000149011612,
    "config::huge": 1e308,
    "-4.9e-324": -5e-324,
    "0.0": 0.0,
    "1.0 * TILE": 32.0,
}


@both
@pytest.mark.parametrize("standard", ["c++11", "c++20"])
def test_numbers_of_each_kind(standard, backend):
    rng = random.Random(0)
    floats = [math.ldexp(rng.uniform(-1, 1), rng.randint(-1070, 1023)) for _ in range(20)]
    values = VALUES | {repr(each): each for each in floats}
    names = [f"constexpr({expression})" for expression in values]
    artifact = jitcache.build(SOURCE, arch=ARCH, backend=backend, name_expressions=names, options=[f"-std={standard}"])
    module = jitcache.Module(artifact)
    with processes() as commands:
        found = {expression: module.evaluate(expression) for expression in values}
    assert (found, commands, list(artifact.kernels)) == (values, [], ["k"])
    assert list(map(type, found.values())) == list(map(type, values.values()))


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_a_zero_keeps_its_sign(backend):
    module = SourceModule("constexpr float ZERO = 0;", arch=ARCH, backend=backend)
    assert [repr(module.evaluate(text)) for text in ("-0.0", "-ZERO", "ZERO")] == ["-0.0", "-0.0", "0.0"]


def test_infinity_and_nan():
    module = SourceModule("#include <math.h>", arch=ARCH, name_expressions=["constexpr(-INFINITY)", "constexpr(NAN)"])
    assert module.evaluate("-INFINITY") == -math.inf and math.isnan(module.evaluate("NAN"))


@both
def test_it_is_cached_like_a_build_and_follows_a_header(backend, tmp_path):
    def module():
        return SourceModule('#include "size.h"', arch=ARCH, backend=backend, include_dirs=[tmp_path])

    write(tmp_path / "size.h", "constexpr int N = 4;")
    first = module()
    assert first.evaluate("N * 2 // twice\n") == 8
    again = f"import jitcache; m = jitcache.SourceModule('#include \"size.h\"', arch={ARCH!r}, include_dirs=['.'])"
    variables = {"JITCACHE_REQUIRE_HIT": 1, "JITCACHE_BACKEND": backend}
    assert python(f"{again}; print(m.evaluate('N * 2'))", cwd=tmp_path, **variables).stdout == "8\n"
    write(tmp_path / "size.h", "constexpr int N = 50;")
    assert module().evaluate("N * 2") == 100
    with pytest.raises(UsageError, match="would be built from other code"):
        first.evaluate("N")


def test_a_value_is_not_taken_from_another_archs_binary(tmp_path, cache):
    source = "#if __CUDA_ARCH__ > 800\n#define TILE 64\n#else\n#define TILE 128\n#endif"
    assert SourceModule(source, arch="sm_80").evaluate("TILE") == 128 and SourceModule(source, arch="sm_86")
    assert cli("export", tmp_path / "k.zip").returncode == 0
    program = f"import jitcache; jitcache.add_bundle('k.zip'); jitcache.SourceModule({source!r}).evaluate('TILE')"
    variables = {**HIDE_NVCC, "JITCACHE_ARCH": "sm_86", "JITCACHE_CACHE_DIR": tmp_path / "empty"}
    assert "shipped for sm_80 but not for sm_86" in python(program, cwd=tmp_path, check=False, **variables).stderr


@both
def test_what_is_no_constant_number_is_refused(backend):
    module = SourceModule(SOURCE, arch=ARCH, backend=backend)
    for expression, words in {"changing": "constant value", "TILES": "undefined", "&changing": "deleted"}.items():
        with pytest.raises(CompileError, match=f"(?s){expression}. cannot be evaluated as a constant number.*{words}"):
            module.evaluate(expression)
    for expression in ("", "1) + (2", "1\n#define X", 4):
        with pytest.raises(ArgumentError):
            module.evaluate(expression)
    with pytest.raises(LogicError, match=r"name_expressions=\['constexpr\(TILE\)'\]"):
        jitcache.Module(module.artifact).evaluate("TILE")
