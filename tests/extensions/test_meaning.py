"""The quick path against torch's own build of the same code: results, conversions, exceptions and machine code."""

import decimal
import fractions
import inspect
import os
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import support
import torch
from torch.utils import cpp_extension as torchs

from jitcache import cpp_extension
from jitcache.frameworks.extensions import installation, operators
from jitcache.toolchain.binary import binaries

SOURCE = Path(__file__).with_name("everything.cpp").read_text()
REAL = "with torch's real headers"


def grid(dtype=torch.float32, **options):
    return torch.arange(6).reshape(2, 3).to(dtype).requires_grad_(options.get("grad", False))


class Index:
    def __index__(self):
        return 5


def values():
    """New each time, since some can be read only once."""
    numbers = [0, -1, 255, 256, 2**31, 2**63, 2**64, -(2**63), True, 1.5, 2.0, 1e40, float("inf"), 1j, Index()]
    numbers += [
        np.int32(3),
        np.uint64(2**63),
        np.float32(2.5),
        np.float64(2.5),
        np.bool_(True),
        np.array(2),
        np.array([1, 2]),
    ]
    numbers += [decimal.Decimal("2.5"), fractions.Fraction(5, 2), torch.tensor(3), torch.tensor(2.5), grid()]
    texts = ["é", "3", "\ud800", b"ab", b"\xff", bytearray(b"ab"), Path("a")]
    lists = [
        [],
        [1, 2],
        (1, 2),
        [1.5],
        [[1]],
        (1, [2, 3]),
        [1, (2.5,)],
        range(2),
        {1},
        {1: 2},
        {1: 2}.keys(),
        iter([1]),
    ]
    lists += [(i for i in (1, 2)), map(int, "12"), torch.Size([2, 3]), [grid(), grid()], [grid(), None], [True, None]]
    return [*numbers, *texts, *lists, None, object, torch.float16, torch.nn.Parameter(grid())]


def calls():
    """What to do with a module and with the namespace of its operators, by a description of that."""
    found = {}

    def add(name, *makers):
        for number, make in enumerate(makers):
            found[f"{name} {number}"] = lambda module, _, make=make: getattr(module, name)(*make())

    kinds = "int long byte size float double bool string tensor scalar dtype shape ints bools tensors optional tuple"
    for name in (*(f"same_{kind}" for kind in kinds.split()), "scalar"):
        add(name, *(lambda at=at: [values()[at]] for at in range(len(values()))))
    dtypes = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
    common = [each for each in dtypes if not re.search(r"q|bits|u?int[1-7]$", str(each))]
    add("facts", lambda: [grid(grad=True).t()[1:]], lambda: [torch.tensor(1)], lambda: [torch.empty(0, device="meta")])
    found |= {
        f"facts of {dtype}": lambda m, _, dtype=dtype: m.facts(torch.empty(2, 3, dtype=dtype)) for dtype in common
    }
    add("size_of", *(lambda dim=dim: [grid(), dim] for dim in range(-3, 3)), lambda: [torch.tensor(1), 0])
    for name in ("first", "made", "dispatched", "without_grad"):
        add(
            name,
            *(lambda dtype=dtype: [grid(dtype)] for dtype in (torch.float32, torch.half, torch.bfloat16, torch.int64)),
        )
        found[f"{name} with autograd"] = lambda m, _, name=name: getattr(m, name)(grid(grad=True))
    add(
        "dispatched",
        lambda: [torch.ones(3)],
        lambda: [grid(torch.half)],
        lambda: [grid(torch.bfloat16)],
        lambda: [grid(torch.int8)],
    )
    add("item", lambda: [torch.tensor(2)], lambda: [grid()], lambda: [torch.tensor(1e300, dtype=torch.double)])
    pairs = [
        lambda: [grid(), grid() + 1],
        lambda: [grid(grad=True), grid(torch.half) + 1],
        lambda: [grid(), grid().t()],
    ]
    for name in ("operators", "written"):
        add(name, *pairs)
    for name in ("throws", "throws_wrapped"):
        add(name, *(lambda kind=kind: [kind, grid()] for kind in range(19)))
    for name in ("undefined", "nothing", "named"):
        add(name, lambda: [], lambda: [1], lambda: [1, 2, 3], lambda: [1, 2, 3, 4])
    add("has_data", lambda: [grid()], lambda: [grid().to_mkldnn()], lambda: [grid().to_sparse()])
    add("warns", lambda: [grid()])
    add("with_object", lambda: [grid()], lambda: [grid(), 2], lambda: [grid(), "2"], lambda: ["no real"], lambda: [2])
    others = [
        *(
            lambda m, _, given=given: m.named(1, **given)
            for given in ({"c": 3}, {"b": 4, "c": None}, {"a": 1}, {"d": 1})
        ),
        lambda m, _: m.named(b=1, a=2),
        lambda m, _: m.same_int(arg0=1),
        lambda m, _: (m.__doc__, m.warns.__name__, type(m.warns), m.warns.__doc__.endswith("\n\nIt warns.\n")),
        lambda m, _: m.same_tensor(x := torch.nn.Parameter(grid())) is x,
        lambda m, _: torch.autograd.grad(m.operators(x := grid(grad=True), grid() + 1)[7].sum(), x),
        lambda m, _: (m.written(x := grid(), y := grid() + 1), x, y),
        lambda _, ops: ops.scaled(grid()),
        lambda _, ops: ops.scaled(grid(), 3, plus=1, flips=True, bias=grid()),
        lambda _, ops: ops.scaled(grid(), -1),
        lambda _, ops: ops.scaled(grid(), "1"),
        lambda _, ops: ops.scaled(grid().to("meta")),
        lambda _, ops: ops.joined([grid(), grid()], [3, 4], "word"),
        lambda _, ops: str(ops.joined.default._schema).partition("(")[2],
        lambda _, ops: (ops.fill(x := grid(), None), ops.fill(y := grid(), 2), x, y),
        lambda _, ops: ops.twice(grid(grad=True)),
    ]
    return found | {f"other {number}": call for number, call in enumerate(others)}


def described(value):
    if isinstance(value, torch.Tensor):
        facts = (
            value.dtype,
            value.stride(),
            value.requires_grad,
            type(value.grad_fn),
            value._version,
            value._is_view(),
        )
        return type(value), repr(value.tolist()), facts
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    return type(value), repr(value)


def outcome(call, *arguments):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = described(call(*arguments))
        except Exception as error:
            result = "raises", type(error)
    return result, [each.category for each in warned if "resized" in str(each.message)]


def test_results_conversions_and_exceptions_are_torchs(tmp_path, messages, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])  # For ninja.
    quick = cpp_extension.load_inline("quick", SOURCE.replace("SCOPE", "quick"))
    assert not messages(REAL)
    real = torchs.load_inline("real", SOURCE.replace("SCOPE", "real"), build_directory=str(tmp_path))
    expected = {name: outcome(call, real, torch.ops.real) for name, call in calls().items()}
    actual = {name: outcome(call, quick, torch.ops.quick) for name, call in calls().items()}
    assert [(name, actual[name], expected[name]) for name in expected if actual[name] != expected[name]] == []
    assert not any(
        expected[f"{name} 0"][0][0] == "raises" for name in ("made", "operators", "written", "facts", "warns")
    )
    assert expected["warns 0"][1] == [UserWarning]

    def message(module, kind):
        with pytest.raises(Exception, match=r".") as raised:
            module.throws(kind, grid())
        return str(raised.value)

    assert [message(quick, kind) for kind in range(11)] == [message(real, kind) for kind in range(11)]


def test_a_call_leaks_no_reference():
    module, x = cpp_extension.load_inline("leaks", SOURCE.replace("SCOPE", "leaks")), grid()
    parts, shape = [x, x], [3, 4]

    def run():
        module.operators(x, x), module.same_tensors(parts), module.same_shape(shape), module.with_object(x)
        torch.ops.leaks.joined(parts, shape, "a"), torch.ops.leaks.scaled(x, bias=x)
        for call in (
            lambda: module.throws(0, x),
            lambda: module.same_ints(parts),
            lambda: torch.ops.leaks.scaled(x, -1),
        ):
            with pytest.raises((RuntimeError, TypeError, ValueError)):
                call()
        return sys.getrefcount(x), x._use_count(), sys.getrefcount(parts), sys.getrefcount(shape)

    assert run() == run() == run()


@pytest.mark.parametrize("name", ["load", "load_inline"])
def test_the_signatures_are_torchs(name):
    mine, its = (inspect.signature(getattr(each, name)).parameters.values() for each in (cpp_extension, torchs))
    assert [(each.name, each.default) for each in mine] == [(each.name, each.default) for each in its]


def test_the_layouts_are_those_of_this_torch():
    assert installation.unknown_layout() is None


KERNELS = """
#include <torch/types.h>
template <class T> __global__ void dispatched(const T* x, T* y, float a) { y[threadIdx.x] = T(exp(x[threadIdx.x] * a)) / __ldg(x) + 1; }
__global__ void accessed(torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits> x) { x[blockIdx.x][1] = std::min(x[0][0], 1.f) / x.size(1); }
__global__ void plain(__half* x, float* y) {
#ifdef __CUDA_NO_HALF_OPERATORS__
    *y = abs(y[1]) * __half2float(*x) + CUDA_VERSION + __cplusplus + SCALE;
#endif
}
void run(torch::Tensor x) {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "run", [&] {
        dispatched<scalar_t><<<1, 1>>>(x.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(), 2);
    });
}
"""


def machine_code(image):
    members = (member for fatbin in binaries.fatbins_in(image) for member in binaries.fatbin_members(fatbin))
    return {(arch, *sorted(support.code(cubin).items())) for arch, cubin in members if cubin.startswith(b"\x7fELF")}


def test_kernels_get_the_machine_code_of_torchs_command(tmp_path, monkeypatch, messages):
    """A torch for the CPU cannot link CUDA, so only the command that it writes is run."""
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0a+PTX")
    monkeypatch.setattr(torchs, "CUDA_HOME", str(tmp_path))
    source, flags = support.write(tmp_path / "kernels.cu", KERNELS), ["-O3 --use_fast_math", "-DSCALE='(1 + 2)'"]
    lists = dict.fromkeys(("extra_cflags", "extra_sycl_cflags", "extra_ldflags", "extra_include_paths"), ())
    torchs._write_ninja_file_to_build_library(
        str(tmp_path / "build.ninja"), "kernels", [str(source)], extra_cuda_cflags=flags,
        with_cuda=True, with_sycl=False, is_standalone=False, **{name: [] for name in lists},
    )  # fmt: skip
    words = shlex.split(re.search(r"(?m)^cuda_cflags = (.*)", (tmp_path / "build.ninja").read_text())[1])
    with subprocess.Popen([support.NVCC, *words, "-c", source, "-o", tmp_path / "kernels.o"]) as torchs_compile:
        path = cpp_extension.load("kernels", [source], extra_cuda_cflags=flags, is_python_module=False)
    assert torchs_compile.returncode == 0 and not messages(REAL)
    expected = machine_code((tmp_path / "kernels.o").read_bytes())
    assert len(next(iter(expected))) == 7
    assert machine_code(Path(path).read_bytes()) == expected


def test_each_operator_that_is_declared_compiles_and_is_in_torch(messages):
    roots = [path.name.removesuffix("_ops.h") for path in Path(installation.INCLUDE, "ATen/ops").glob("*_ops.h")]
    public = [root for root in roots if not root.startswith("_") and "backward" not in root]
    methods = [name for root in public for name in (root, f"{root}_") if operators.declare([name], []).members]
    functions = [name for name in public if f" {name}(" in operators.declare([], [name]).definitions]
    assert len(methods) > 450 and len(functions) > 700
    mentions = " ".join([*(f"x.{name}()" for name in methods), *(f"at::{name}" for name in functions)])
    # With this flag, loading the library finds each of torch's functions that the declarations call.
    cpp_extension.load_inline(
        "all", f"#define UNUSED {mentions}", functions=[], extra_cflags=["-fkeep-inline-functions"]
    )
    assert not messages(REAL)
