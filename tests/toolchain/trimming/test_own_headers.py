"""Headers that are not standard are trimmed only where that hides no error and loses no kernel."""

import pytest
from support import ARCH, code, fresh, machine_code, store, write

from jitcache import CompileError, build

pytestmark = pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")

UNUSED = "".join(f"inline __device__ int unused_{n}(int x) {{ return x + {n}; }}\n" for n in range(200))


@pytest.fixture
def edit(cache, tmp_path, monkeypatch):
    """Builds a source, checks it against bare nvcc, and says whether the unused functions were left out."""
    from jitcache.core import scratch

    monkeypatch.chdir(tmp_path)
    real, texts = scratch.write, []
    monkeypatch.setattr(
        scratch, "write", lambda path, data: (path.endswith(".cup") and texts.append(data), real(path, data))[1]
    )

    def run(source, options=()):
        texts.clear()
        artifact = build(source, arch=ARCH, options=["-I.", *options], no_extern_c=True)
        expected = fresh(source, "-I.", *options)
        assert code(artifact.image) == code(expected) and machine_code(artifact.image)
        run.log = artifact.log
        return not any(b"unused_7" in text for text in texts)

    return run


def source(value, before="", after=""):
    return f'{before}\n#include "library.h"\n{after}\n{store(value)}'


def test_a_header_is_trimmed_once_it_has_compiled_whole(edit):
    write("library.h", UNUSED)
    assert [edit(source(value)) for value in (1, "unused_3(2)", 3)] == [False, True, True]
    assert edit(source(4, after="__global__ void added() {} constexpr int TILE = 8;"))
    assert [edit(source(value), ["-std=c++14"]) for value in (5, 6)] == [False, True]


def test_the_headers_before_an_edited_one_are_trimmed(edit):
    write("library.h", UNUSED + '#include <stdint.h>\n#include <cuda_fp16.h>\n#include "edited.h"')
    found = []
    for value in range(4):
        write("edited.h", f"constexpr int VALUE = {value};")
        found.append(edit(source("VALUE")))
    assert found == [False, False, True, True]


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("inline real f() { return 1; }", {"before": "typedef float real;"}, {"before": "typedef void real;"}),
        (
            "template <class> struct Size { enum { value }; }; inline int f() { return Size<int>::value; }"
            "template <class T> struct Other { enum { value }; }; inline int g() { return Other<int>::value; }",
            {},
            {"after": "template <> struct Other<int> {};"},
        ),
        (
            "struct Mine; template <class T> int read(T *x) { return x->field; } inline int f(Mine *x) { return read(x); }"
            " int (*keep)(Mine *);",
            {"after": "struct Mine { int field; };"},
            {"after": "struct Mine { int renamed; };"},
        ),
        (
            "struct Mine; template <class T> int size(T *x) { static_assert(sizeof(*x) < 99); return 1; }"
            "inline int f(Mine *x) { return size(x); }",
            {"after": "constexpr int N = 'A'; struct Mine { char field[N]; };"},
            {"after": "constexpr int N = 'z'; struct Mine { char field[N]; };"},
        ),
        ("inline int f() { return 1; }", {}, {"after": "inline int f() { return 2; }"}),
    ],
    ids=[
        "the text before",
        "a specialisation",
        "a type that is completed later",
        "a constant in that",
        "a second definition",
    ],
)
def test_an_edit_that_breaks_unused_code_gives_its_error(header, good, bad, edit):
    write("library.h", UNUSED + header)
    assert [edit(source(value, **good)) for value in (1, 2)] == [False, True]
    with pytest.raises(CompileError):
        build(source(3, **bad), arch=ARCH, options=["-I."], no_extern_c=True)


@pytest.mark.parametrize("where", ["library.h", "small.h"])
def test_unused_code_still_instantiates_its_kernels(where, edit):
    kernel = "template <class T> __global__ void fill(T *x) { *x = 1; }\n"
    write("small.h", kernel * (where == "small.h") + "#include <cuda_fp16.h>")
    launchers = """
template <class T> void start() { fill<T><<<1, 1>>>(0); }
struct Runner { void run() { start<short>(); } };
inline void launch() { start<float>(); Runner().run(); }
void *const registered = (void *)fill<char>;
"""
    write("library.h", '#include "small.h"\n' + UNUSED + kernel * (where == "library.h") + launchers)
    assert [edit(source(value)) for value in (1, 2)] == [False, True]


@pytest.mark.parametrize("where", ["library.h", "small.h"])
def test_a_header_that_uses_a_later_template_is_not_trimmed(where, edit):
    declared = "template <class T> void start(T *); template <class T> void pass_on(T *x) { start(x); }\n"
    write("small.h", declared * (where == "small.h") + "#include <cuda_fp16.h>")
    unused = UNUSED + declared * (where == "library.h") + "inline void api(float *x) { pass_on(x); }"
    write("library.h", '#include "small.h"\n' + unused)
    later = "template <class T> __global__ void fill(T *x) { *x = 1; }"
    later += "template <class T> void start(T *x) { fill<<<1, 1>>>(x); }"
    assert not any(edit(source(value, after=later)) for value in (1, 2, 3))


def test_a_header_that_warns_is_not_trimmed(edit):
    write("library.h", UNUSED + "inline __device__ void f() { int never_read; }")
    for value in (1, 2, 3):
        assert not edit(source(value)) and "never_read" in edit.log


def test_a_warning_that_trimming_would_cause_is_not_given(edit):
    write("library.h", UNUSED + "static __device__ int x() { return 1; } inline __device__ int f() { return x(); }")
    for value in (1, 2, 3):
        edit(source(value))
        assert not edit.log


def test_a_header_inside_a_function_is_not_trimmed(edit):
    write("library.h", "".join(f"int unused_{n} = y[{n}]++;\n" for n in range(400)))
    write("wrapped.h", '#include <limits.h>\n#include "library.h"\n#include <float.h>\n')
    for value in (1, 2):
        assert not edit(f'__global__ void g(int *y) {{\n#include "wrapped.h"\n}}\n{store(value)}', ["-w"])
