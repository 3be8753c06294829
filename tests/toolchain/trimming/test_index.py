"""Which declarations each name keeps. g++ judges whether what is left still compiles."""

import random
import subprocess

import pytest
from support import ARCH, NVCC

from jitcache.toolchain.trimming import index, reach
from jitcache.toolchain.trimming.indexing import make_index

DEVICE, GLOBAL = "__attribute__((device))", "__attribute__((global))"
CONTEXT = "template <class T> struct Box {}; template <class T> using Same = T; struct Plain; namespace ns {}"


def trim(text, *names):
    marked = b'\n# 1 "header.h" 1 3\n' + text.encode()
    made = make_index(marked)
    assert index.decode(index.encode(made)) == made
    return reach.trim([reach.IndexedText(marked, made)], set(names))[0].decode()


@pytest.mark.parametrize(
    ("declaration", "names"),
    [
        ("int f(int g) noexcept(true) __attribute__((h(1)));", "f"),
        ("inline int move_if_noexcept(int) { return 0; }", "move_if_noexcept"),
        ("typedef struct tag { int f; } one, *two;", "tag one two"),
        ("typedef struct Opaque *handle;", "Opaque handle"),
        ("typedef void (*handler)(int f);", "handler"),
        ("template <class T> T (max)(T, T);", "max"),
        ("extern int a[3], b = (1, 2), c{4};", "a b c"),
        ("enum Colour : int { red = (1, 2), green };", "Colour red green"),
        ("enum class Mode { fast };", "Mode"),
        ("using ns::f;", "f"),
        ("template <class T = decltype(int{}), bool = (1 > 2)> struct D final : Box<T> { int f; };", "D"),
        ("template <> struct Box<int> {};", "Box"),
        ("template <class T> Box<T>::Box() : f{1}, g(2) {}", "Box"),
        ("template <class T> template <class U> int Box<T>::Inner::f(U) { return 0; }", "Box"),
        ("template <class T> Box<T>::operator int() const { return 0; }", "Box"),
        ("template <class T> const int Box<T>::f;", "Box"),
        ("inline int ns::f() try { return 0; } catch (...) { return 1; }", "f"),
        ("template <class T> Box(T) -> Box<T>;", "Box"),
        ("extern template struct Box<char>;", "Box"),
        ("template <class T> concept C = requires(T f) { f + 1; };", "C"),
        ("template <class T> requires requires(T g) { g + 1; } int f(T) { return 0; }", "f"),
        ("template <class T> bool operator<(int, const Box<T> &) { return 0; }", "Box"),
        (f"template <class T> {GLOBAL} void f(T) {{}}", "f"),
        (f"static {DEVICE} int f() {{ return 0; }}", "f"),
        (f"struct S {{ static {DEVICE} int f() {{ return static_cast<int>(1); }} }};", "S"),
        ('static_assert(sizeof(f) > 0, "g");', ""),
    ],
)
def test_a_declaration_is_kept_for_its_names_alone(declaration, names):
    candidates = {*names.split(), "f", "g", "h", "T", "fast", "Inner", "Plain", "ns", "int"}
    assert {name for name in candidates if declaration in trim(f"{CONTEXT} {declaration}", name)} == set(names.split())


@pytest.mark.parametrize(
    "declaration",
    [
        f"{GLOBAL} void f() {{}}",
        f"{DEVICE} int f() {{ return 0; }}",
        f"template <> {DEVICE} int f<int>() {{ return 0; }}",
        f"static {DEVICE} constexpr Plain x{{}};",
        f"{DEVICE} int x(3);",
        "__attribute__((constant)) float table[2];",
        f"inline {DEVICE} int f(int i) {{ static const int table[2] = {{1, 2}}; return table[i]; }}",
        f"struct S {{ {DEVICE} int f() {{ static int calls; return calls++; }} }};",
        "template struct Box<float>;",
        "struct S { __attribute__((used)) static int f() { return 0; } };",
        "using namespace ns;",
        "static union { int x; };",
        "int f(), g();",
        "int (*f(int))(int);",
        "template <int N, bool = N < 3> struct S {};",
        "void *operator new(unsigned long, Plain *);",
        'int operator""_x(char);',
        "int operator+(const Plain &, const Plain &);",
        "template <class T> int operator+(T, const Box<int> &);",
        "template <class T> int operator+(T, Same<Box<T>>);",
        "template <class T> int operator+(T, typename Box<T>::type);",
        "inline int Unknown::f() { return 0; }",
        "\n#pragma unknown\nint f();",
    ],
)
def test_a_declaration_that_is_always_kept(declaration):
    assert declaration in trim(f"{CONTEXT} {declaration} int dropped;")
    assert "dropped" not in trim(f"{CONTEXT} {declaration} int dropped;")


def test_names_are_followed_through_code_pragmas_and_builtins_but_not_strings():
    text = """int root(int); int by_code; int by_pragma; int sqrt(); int in_string; int header;
    inline int root() { by_code; __builtin_sqrt(); "in_string";\n#pragma unroll by_pragma\n}"""
    kept = trim(text, "root")
    assert all(each in kept for each in ("int root(int)", "int by_code", "int by_pragma", "int sqrt"))
    assert "int in_string" not in kept and "int header" not in kept


def test_only_lasting_pragmas_outlive_their_declaration():
    text = (
        "#pragma pack(push, 1)\n#pragma nv_exec_check_disable\nstruct A {\n#pragma nv_diag_suppress 1\n};\nstruct B {};"
    )
    assert [line for line in trim(text, "B").split("\n") if "pragma" in line] == [
        "#pragma pack(push, 1)",
        "#pragma nv_diag_suppress 1",
    ]


def test_a_kept_declaration_has_its_file_line_and_column():
    text = 'int a;\n# 40 "other.h" 1 3 4\n\nint b;\n int c; int kept = wrong;\n'
    done = subprocess.run(
        ["g++", "-xc++-cpp-output", "-fsyntax-only", "-"], input=trim(text, "kept"), text=True, capture_output=True
    )
    assert "other.h:42:20: error" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "int f(",
        "int f(;",
        "int x",
        "struct S {",
        "struct S {}",
        "namespace n {",
        "}",
        "int x; /* { */",
        'auto s = R"(\n# 1 "x"\n)";',
    ],
)
def test_text_that_is_not_whole_declarations_is_not_split(text):
    assert make_index(b'\n# 1 "header.h" 1\n' + text.encode()) == index.NOT_SPLIT


def test_real_headers_compile_whichever_names_are_kept(tmp_path):
    headers = ["cuda_fp16.h", "cooperative_groups.h", "cuda/std/tuple", "functional", "map", "sstream", "unistd.h"]
    (tmp_path / "all.cu").write_text("".join(f"#include <{name}>\n" for name in headers))
    marked = subprocess.run(
        [NVCC, "-E", f"-arch={ARCH}", "all.cu"], cwd=tmp_path, capture_output=True, check=True
    ).stdout
    text = reach.IndexedText(b"\n" + marked, make_index(b"\n" + marked))
    for seed in range(6):
        (kept,) = reach.trim([text], set(random.Random(seed).sample(sorted(text.index.names), 3**seed)))
        assert len(kept) < 0.8 * len(marked)
        (tmp_path / "kept.cup").write_bytes(kept)
        subprocess.run([NVCC, "-ptx", "-w", f"-arch={ARCH}", "kept.cup"], cwd=tmp_path, check=True)
