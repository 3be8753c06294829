"""Calling host functions that need no GPU: their parameters, results and errors. tests/gpu/test_host.py has the rest."""

import inspect
import math
import pathlib
import pickle
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitcache
from jitcache import ArgumentError, CompileError, HostError, HostFunction, HostModule, LaunchError, LogicError

SOURCE = r"""
#include <array>
#include <atomic>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <unistd.h>
#include <vector>
using std::string; using std::vector;

enum class Mode : short { Low = -3, High = 7 };
struct Inner { char tag; double mass; };
struct Outer { int ids[2]; Inner inner; enum { SIZE = 2 }; float4 place; int sum() const { return ids[0] + ids[1]; } };
struct Bits { int a : 3, b : 5; };

#define ECHO(name, ...) __VA_ARGS__ name(__VA_ARGS__ value) { return value; }
ECHO(echo_bool, bool) ECHO(echo_i8, signed char) ECHO(echo_u64, unsigned long long) ECHO(echo_float, float)
ECHO(echo_half, __half) ECHO(echo_bfloat, __nv_bfloat16) ECHO(echo_mode, Mode) ECHO(echo_string, string)
ECHO(echo_c_string, const char*) ECHO(echo_view, std::string_view) ECHO(echo_floats, vector<float>)
ECHO(echo_bools, vector<bool>) ECHO(echo_array, std::array<int, 3>) ECHO(echo_optional, std::optional<int>)
ECHO(echo_pair, std::pair<string, Mode>) ECHO(echo_pointer, void*)
using Nested = vector<std::tuple<long, std::optional<string>, vector<double>>>;
ECHO(echo_nested, Nested)
const string& by_reference(const string& text) { return text; }

double weigh(const Outer& outer) { return outer.sum() + outer.inner.tag * outer.inner.mass + outer.place.w; }
double weigh_all(vector<Inner> all) { double sum = 0; for (auto& each : all) sum += each.tag * each.mass; return sum; }
int low_bits(Bits bits) { return bits.a; }

int next_id() { static int id; return ++id; }
constexpr int WIDTH = 3;
namespace shapes { constexpr int WIDTH = 5; long area(int height, int width = WIDTH, int depth = 1 < 2 ? 1 : 0); }
long shapes::area(int h, int width, int depth) { return h * width * depth; }
string greet(const string& name = "you", vector<int> marks = {1, 2}, int id = next_id()) {
    return name + std::to_string(marks.size()) + ":" + std::to_string(id);
}
int sizes(int block, cudaStream_t first, int grid, int threads = 4, cudaStream_t = 0) { return block * grid * threads; }

int twice(int x) { return 2 * x; }
double twice(double x) { return 2.5 * x; }
namespace { int hidden() { return 11; } }
static int file_local() { return 12; }
extern "C" int with_c_linkage() noexcept { return 13; }
auto trailing(int x) -> decltype(x + 1) { return x + 1; }
int guarded(int x) try { if (x) throw 1; return 0; } catch (int) { return 14; }
__host__ __device__ int on_both() { return 15; }
__device__ int on_device() { return 16; }
struct Class { static int member(); };
int Class::member() { return 17; }
int variadic(int count, ...) { return count; }
#ifndef __CUDA_ARCH__
static int only_on_host() { return 18; }
#endif

void fail(int how) {
    if (how == 0) throw std::invalid_argument("no such <size>");
    if (how == 1) throw "a literal";
    if (how == 2) throw string("a string");
    throw Mode::Low;
}
cudaError_t status(int code) { return cudaError_t(code); }
void out_parameter(size_t& bytes) {}
void takes_map(vector<std::map<int, int>> tables) {}
Inner returns_struct() { return {}; }

std::atomic<int> arrived;
bool meet() { ++arrived; for (int i = 0; i < 5000 && arrived < 2; i++) usleep(1000); return arrived == 2; }
"""
TEMPLATES = """
#include <type_traits>
#define SCALE 6
template <int N = 2, class T> T times(T x, T plus = N) { return N * x + plus; }
template <class T, class = std::enable_if_t<std::is_integral<T>::value>> int width(T) { return sizeof(T); }
template <class... T> int count() { return sizeof...(T); }
template <int N> int checked() { static_assert(N > 0, "N must be positive"); return N; }
"""


@pytest.fixture(scope="module")
def module():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return HostModule(SOURCE, arch=90)


@pytest.fixture
def call(module):
    return lambda name, /, *args, **named: module.get_function(name)(*args, **named)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("echo_bool", True), ("echo_i8", -128), ("echo_u64", 2**64 - 1), ("echo_float", 0.25), ("echo_half", -1.5)),
        *(("echo_bfloat", 3.0), ("echo_mode", -3), ("echo_string", "a\0é\udcff"), ("echo_c_string", "naïve")),
        *(("echo_c_string", None), ("echo_view", ""), ("echo_floats", [1.0, math.inf]), ("echo_bools", [True, False])),
        *(("echo_array", [1, 2, 3]), ("echo_optional", None), ("echo_optional", 0), ("echo_pair", ("x", 7))),
        *(("echo_pointer", 4096), ("by_reference", "long" * 1000)),
    ],
)
def test_a_value_comes_back_as_it_went_in(call, name, value):
    returned = call(name, value)
    assert (returned, type(returned)) == (value, type(value))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.none() | st.text(), st.lists(st.floats(allow_nan=False))))
)
def test_containers_nest(module, value):
    assert module.get_function("echo_nested")(value) == value


def test_other_python_values_convert(call):
    assert call("echo_string", pathlib.Path("a/b")) == "a/b"
    assert call("echo_c_string", b"raw") == "raw"
    assert call("echo_floats", range(3)) == call("echo_floats", np.arange(3, dtype=">f4")) == [0, 1, 2]
    assert call("echo_floats", np.arange(10**5, dtype=np.float32)[::2]) == list(range(0, 10**5, 2))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("echo_i8", 128, "argument 1 .signed char value"),
        ("echo_string", 3, "needs a str"),
        ("echo_c_string", "a\0b", "no NUL"),
        ("echo_floats", "12", "needs a list"),
        ("echo_floats", {1.0}, "needs a list"),
        ("echo_floats", [1.0, "2"], r"value\[1\] \(float\)"),
        ("echo_array", [1, 2], "needs 3 items"),
        ("echo_array", np.array([1.5, 2, 3]), r"value\[0\] \(int\)"),
        ("echo_optional", 1.5, "needs an int"),
        ("echo_pair", ("x",), "needs 2 items"),
        ("low_bits", (1, 2), "fields are not known"),
    ],
)
def test_a_wrong_value_is_refused(call, name, value, words):
    with pytest.raises(ArgumentError, match=words):
        call(name, value)


def test_a_struct_that_no_kernel_uses_goes_by_its_fields(call):
    assert call("weigh", {"ids": [1, 2], "inner": (3, 0.5), "place": (0, 0, 0, 8)}) == 12.5
    assert call("weigh_all", [(1, 0.5), {"mass": 2, "tag": 3}]) == 6.5


def test_defaults_are_computed_by_the_function_at_each_call(call):
    assert call("area", 2) == 10
    assert call("shapes::area", depth=3, h=2) == 30
    first = int(call("greet").removeprefix("you2:"))
    assert call("greet", marks=[]) == f"you0:{first + 1}"
    assert call("greet", "me", id=-1) == "me2:-1"


def test_only_stream_is_a_keyword_of_ours_and_streams_are_no_arguments(module, call):
    assert call("sizes", grid=3, block=2) == call("sizes", 2, 3, stream=None) == 24
    assert list(inspect.signature(module.get_function("sizes")).parameters) == ["block", "grid", "threads", "stream"]
    with pytest.raises(ArgumentError, match="cudaStream_t parameter is filled in"):
        call("sizes", 1, 0, 2, 3)
    with pytest.raises(ArgumentError, match=r"unknown keyword 'shared'.*also takes stream"):
        call("sizes", 1, 2, 3, shared=1)


def test_functions_are_found_however_they_are_declared(module, call):
    assert (call("twice(int)", 2), call("twice(double)", 2)) == (4, 5.0)
    names = ("hidden", "file_local", "with_c_linkage", "on_both", "only_on_host")
    assert [*map(call, names), call("trailing", 1), call("guarded", 1)] == [11, 12, 13, 15, 18, 2, 14]
    for name in ("twice", "on_device", "member", "variadic"):
        with pytest.raises(LogicError, match=r"ambiguous|no function is named"):
            module.get_function(name)


@pytest.mark.parametrize(
    ("how", "kind", "what"),
    [(0, "std::invalid_argument", "no such <size>"), (1, "char const*", "a literal"), (3, "Mode", "")],
)
def test_an_exception_is_a_host_error(call, how, kind, what):
    with pytest.raises(HostError, match=f"fail threw .*{what}") as raised:
        call("fail", how)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, RuntimeError) and (copy.type, copy.what) == (kind, what)


def test_a_returned_error_of_cuda_is_raised(call):
    assert call("status", 0) is None
    with pytest.raises(LaunchError, match="status returned cudaErrorMemoryAllocation") as raised:
        call("status", 2)
    assert raised.value.code == 2
    assert call("hidden") == 11


@pytest.mark.parametrize(
    ("name", "kind"),
    [("out_parameter", "unsigned long&"), ("takes_map", "std::map<int, int"), ("returns_struct", "Inner")],
)
def test_a_type_that_cannot_cross_is_named(module, name, kind):
    with pytest.raises(ArgumentError, match=f"cannot be called.* the type {kind}"):
        module.get_function(name)


def test_other_threads_run_during_a_call(module):
    meet, results = module.get_function("meet"), []
    other = threading.Thread(target=lambda: results.append(meet()))
    other.start()
    results.append(meet())
    other.join()
    assert results == [True, True]


def test_a_function_can_be_pickled_and_has_none_of_a_kernels_methods(module):
    function = pickle.loads(pickle.dumps(module.get_function("area")))
    assert isinstance(function, HostFunction) and function(1) == 5
    assert repr(function).startswith("<HostFunction long shapes::area(int h, int width = WIDTH")
    with pytest.raises(LogicError, match="is a host function"):
        function.prepare("iii")


def test_templates_are_deduced_given_and_bound():
    module = HostModule(TEMPLATES, arch=90, name_expressions=["times<SCALE, int>", "count<int, char>", "width<short>"])
    times = module.get_function("times")
    assert (times(1.5), times.bind(N=6)(2), module.get_function("times<SCALE, int>")(2, plus=0)) == (5.0, 18, 12)
    assert (module.get_function("count")["int, char"](), module.get_function("width")(np.int16(1))) == (2, 2)
    with pytest.raises(CompileError, match="N must be positive"):
        module.get_function("checked")[0]


@pytest.mark.parametrize(
    ("variable", "total"),
    [
        ("static int total;", "total"),
        ("static int* const total = new int();", "*total"),
        ("struct Box { mutable int value; }; const Box total = {};", "total.value"),
        ("int& find() { static int total; return total; }", "find()"),
        ("namespace other { const int total = 1; } int total;", "total"),
    ],
)
def test_a_variable_is_used_through_only_one_library(variable, total):
    source = f"""{variable} int get() {{ return {total}; }} template <int N> void add() {{ {total} += N; }}
    template <int N> int same() {{ return N; }}"""
    module = HostModule(source, arch=90, name_expressions=["add<1>"])
    module.get_function("add")[1]()
    with pytest.raises(LogicError, match=r"own copy of \S*total.*name_expressions=\['add<1>', 'add<2>'\]"):
        module.get_function("add")[2]
    assert (module.get_function("get")(), module.get_function("same")[5]()) == (1, 5)


def test_an_instance_may_have_a_variable_that_nothing_else_uses():
    module = HostModule("int n; int get() { return n; } template <int N> int add() { return n += N; }", arch=90)
    add = module.get_function("add")
    assert [add[2](), add[2]()] == [2, 4]
    with pytest.raises(LogicError, match="own copy of n"):
        module.get_function("get")


def test_each_overload_is_itself_and_has_its_own_defaults():
    source = """int pick(int x, int y = 1); int pick(const char* x, int y = 2);
    int pick(const char*, int y) { return y; } int pick(int, int y) { return 10 * y; }
    int split(int a, int b, int c = 3); int split(int a, int b = 2, int c); int split(int a, int b, int c) { return a * b * c; }
    inline int reads(float*, cudaStream_t) { return 1; } inline int reads(const float*, cudaStream_t) { return 2; }
    int twin(int x, cudaStream_t) { return 2 * x; } int twin(int x) { return 3 * x; }
    int code(char letter) { return letter; }"""
    get = HostModule(source, arch=90).get_function
    assert (get("pick(int, int)")(0), get("pick(const char*, int)")("")) == (10, 2)
    assert (get("reads(float*)")(None), get("reads(const float*)")(None)) == (1, 2)
    assert (get("twin(int)")(1), get("twin(int, cudaStream_t)")(1)) == (3, 2)
    assert (get("split")(1), get("code")("N"), get("code")(78)) == (6, 78, 78)


def test_a_source_module_points_to_host_modules():
    with pytest.raises(LogicError, match=r"jitcache\.HostModule"):
        jitcache.SourceModule("void launch() {}", arch=90).get_function("launch")
