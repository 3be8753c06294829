import re
import struct

import pytest

from jitcache.core.durations import format_duration

SAXPY = """
__global__ void saxpy(float a, const float *x, float *y, size_t n) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""


def test_a_cell_binds_its_kernel_and_is_a_hit_the_second_time(kernel):
    first = kernel.run("%%cuda --name module" + SAXPY)
    assert re.search(r"saxpy\(float a, const float\* x, float\* y, unsigned long n\) +\d+ +0 B +0 B", first.shown())
    took = format_duration(float(kernel.value("module.artifact.seconds")))
    assert re.search(rf"sm_90 cubin, nvcc [\d.]+, compiled in {re.escape(took)}", first.shown())
    assert "<table" in first.shown("text/html")
    assert "from the cache" in kernel.run("%%cuda --name module" + SAXPY).shown()
    assert kernel.value("saxpy.module is module") == "True"

    kernel.driver_calls()
    kernel.run("x = np.ones(8, np.float32)\nsaxpy(2, jitcache.In(x), jitcache.InOut(x), 8, block=8)")
    (launch,) = kernel.driver_calls("launch")
    assert (launch["kernel"], launch["params"][0]) == ("saxpy", struct.pack("f", 2))


def test_a_cell_with_host_binds_the_host_functions_that_can_be_called(kernel):
    source = (
        "int add(int x, int y = 2) { return x + y; } template <class T> T same(T x) { return x; } void aid(int&) {}"
    )
    assert "add(int x, int y = 2)" in kernel.run(f"%%cuda --host -lm\n{source}").shown()
    assert kernel.value("add(1), same(7), 'aid' in globals()") == "(3, 7, False)"


def test_help_and_tables_show_the_parameters(kernel):
    kernel.run("%%cuda --name module" + SAXPY)
    assert "saxpy(float a, const float* x, float* y, unsigned long n)" in kernel.run("saxpy?").page
    assert kernel.value("list(inspect.signature(saxpy).parameters)[:5]") == "['a', 'x', 'y', 'n', 'block']"
    assert "--backend" in kernel.run("%%cuda?").page
    for name in ("saxpy", "module", "module.artifact"):
        cell = kernel.run(f"display({name})")
        assert "saxpy(float a" in cell.shown() and "<b>saxpy</b>" in cell.shown("text/html")


def test_options_reach_the_compiler(kernel):
    (kernel.folder / "my headers").mkdir()
    (kernel.folder / "my headers" / "rows.h").write_text("#define ROWS 4\n")
    kernel.run("columns = 64")
    cell = kernel.run(
        """%%cuda -I "my headers" -DCOLUMNS={columns} -D "PAIR=pair<int, int>" -std=c++20 --arch=sm_90a
        #include "rows.h"
        static_assert(__cplusplus >= 202002L);
        template <class A, class B> struct pair { A a; B b; };
        __global__ void tile(PAIR *out) {
            __shared__ PAIR cells[ROWS * COLUMNS];
            cells[threadIdx.x] = out[0];
            __syncthreads();
            out[1] = cells[out[2].a];
        }"""
    )
    assert "2 KiB" in cell.shown() and "sm_90a cubin" in cell.shown()
    assert "tile(pair<int, int>* out)" in cell.shown()
    assert "pair&lt;int, int&gt;" in cell.shown("text/html")


def test_the_backend_can_be_chosen(kernel):
    assert "nvrtc" in kernel.run("%%cuda --backend nvrtc" + SAXPY).shown().lower()


def test_every_kind_of_kernel_gets_a_name(kernel):
    cell = kernel.run(
        """%%cuda
        namespace a { __global__ void same() {} __global__ void inner() {} }
        namespace b { __global__ void same() {} }
        __global__ void lambda() {}
        __global__ void twice(int *p) {}
        __global__ void twice(float *p) {}
        // template <class T> __global__ void commented(T *p) {}
        template <class T, int N> __global__ void __launch_bounds__(64) fill(T *p) { *p = N; }"""
    )
    assert 'as in fill["float"]' in cell.stream("stdout")
    chosen = "a_same, b_same, inner, lambda_, twice['float*'], fill['double', 3]"
    assert kernel.run(f"for f in {chosen}: print(f.kernel.signature)").stream("stdout").splitlines() == [
        *("a::same()", "b::same()", "a::inner()", "lambda()", "twice(float* p)", "fill<double, 3>(double* p)")
    ]
    assert kernel.value("'commented' in globals()") == "False"
    assert 'twice["int*"]' in kernel.attempt("twice(None, block=1)").error
    assert "in brackets, as in fill[T, N]" in kernel.attempt("fill(None, block=1)").error
    kernel.run("import numpy, jitcache; fill['short'][2](None, block=1)")
    kernel.run("%%cuda\ntemplate <class T> __global__ void clear(T *p) { *p = 0; }")
    kernel.run("clear(jitcache.Out(numpy.ones(1, 'd')), block=1)")
    assert [call["kernel"] for call in kernel.driver_calls("launch")][-2:] == ["_Z4fillIsLi2EEvPT_", "_Z5clearIdEvPT_"]
    assert "not C++ text" in kernel.attempt("fill[float, 3]").error


def test_editing_a_cell_unloads_its_old_module(kernel):
    kernel.run("import gc; gc.collect(); gc.disable()")
    kernel.driver_calls()
    for number, name in enumerate(["draft", "draft", "renamed"]):
        kernel.run(f"%%cuda --name edited\n__global__ void {name}(int *p) {{ *p = {number}; }}", cell_id="edited")
        kernel.run(f"{name}(None, block=1); {name}(None, block=1)")
    calls = [call["call"] for call in kernel.driver_calls("load", "unload")]
    kernel.run("gc.enable()")
    assert calls == ["load", "load", "unload", "load", "unload"]
    assert kernel.value("'draft' in globals()") == "False"


def test_a_name_that_the_user_took_over_survives_an_edit(kernel):
    kernel.run("%%cuda" + SAXPY, cell_id="taken")
    kernel.run("kept, saxpy = saxpy, 5")
    kernel.run("%%cuda\n__global__ void draft(int *p) { *p = 0; }", cell_id="taken")
    assert kernel.value("saxpy") == "5"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--arch", "--arch needs a value"),
        ("--name --arch sm_90", "--name needs a value"),
        ("--name 3d", "'3d' is not one"),
        ("--name saxpy", "would hide the kernel"),
        ("module", "write --name module"),
        ("-D 'open", "cannot be split"),
        ("--arch hopper", "'hopper' is not an arch"),
        ("--backend clang", "not one of nvcc, nvrtc"),
        ("--no-such-flag", "no-such-flag"),
    ],
)
def test_a_bad_line_is_explained(kernel, line, message):
    error = kernel.attempt(f"%%cuda {line}{SAXPY}").error
    assert message in error and "Traceback" not in error


def test_a_cell_for_another_gpu_still_builds(kernel):
    kernel.run("import standin; standin.configure(refuse=209)")
    try:
        assert "sm_80 cubin" in kernel.run("%%cuda --arch sm_80" + SAXPY).shown()
        assert "built for sm_80" in kernel.attempt("saxpy(1, None, None, 0, block=1)").error
    finally:
        kernel.run("standin.configure(refuse=0)")


def test_with_no_gpu_kernels_raise_only_when_called(start_kernel):
    with start_kernel(init=100) as kernel:
        kernel.run("%load_ext jitcache")
        assert "%%cuda --arch sm_90" in kernel.attempt("%%cuda" + SAXPY).error
        cell = kernel.run("%%cuda --arch sm_90" + SAXPY + "\ntemplate <class T> __global__ void zero(T *p) { *p = 0; }")
        assert "saxpy(float a" in cell.shown() and not cell.stream("stderr")
        assert "zero<int>(int* p)" in kernel.value("zero['int']")
        error = kernel.attempt("saxpy(1, None, None, 0, block=1)").error
        assert re.search("NO_DEVICE|no GPU|no CUDA", error), error


def test_templates_in_namespaces_and_beside_plain_kernels(kernel):
    cell = kernel.run(
        """%%cuda
        namespace outer { namespace deep { template <class T> __global__ void nested(T *p) { *p = '}'; } } }
        __global__ void both(int *p) {}
        template <class T> __global__ void both(T *p, T value) { *p = value.missing; }
        template <class T> __global__ void mixed(T *p) {}
        __global__ void mixed(int n) {}"""
    )
    assert 'as in nested["float"]' in cell.stream("stdout")
    assert kernel.value("nested['float'].kernel.name") == "'outer::deep::nested<float>'"
    kernel.driver_calls()
    kernel.run("mixed(3, block=1); mixed['float'](None, block=1)")
    assert [call["params"] for call in kernel.driver_calls("launch")] == [[struct.pack("i", 3)], [bytes(8)]]
    error = kernel.attempt("both['float']").error
    assert "line 4: error" in error and "kernel.cu" not in error


def test_brackets_take_an_array_that_is_one_integer(kernel):
    kernel.run("%%cuda\ntemplate <int N, bool B> __global__ void sized(int *p) { *p = N + B; }")
    kernel.run("import numpy as np")
    assert kernel.value("sized[np.array(4), True].kernel.name") == "'sized<4, true>'"
    assert "is not C++ text" in kernel.attempt("sized[4.0, True]").error


def test_a_template_that_shares_a_variable(kernel):
    source = "\n__device__ float gain;\ntemplate <class T> __global__ void amplify(T *p) { *p *= gain++; }"
    kernel.run("%%cuda" + source)
    assert '%%cuda --name-expression "amplify<float>"' in kernel.attempt("amplify['float']").error
    kernel.run('%%cuda --name module --name-expression "amplify<float>"' + source)
    assert kernel.value("amplify['float'].module is module") == "True"


def test_a_kernel_that_hides_a_builtin_gets_a_warning(kernel):
    try:
        cell = kernel.run("%%cuda\n__global__ void sum(int *x) {}\n__global__ void total(int *x) {}")
        assert cell.stream("stderr").count("warning") == 1 and "sum now hides Python's builtin" in cell.stream("stderr")
        assert kernel.value("type(sum).__name__") == "'Function'"
    finally:
        kernel.run("del sum")
    assert kernel.value("sum([1, 2])") == "3"
