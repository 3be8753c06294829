"""Launches in torch's graphs. tests/frameworks runs this file on the stand-in too, with tensors on the CPU."""

import collections
import json
import sys
from unittest import mock

import numpy as np
import pytest
import standin
from standin.emulated import EMULATED, STATEFUL, WEIGHTED, Job, child, edited, kernel, module
from support import ROOT

import jitcache
from jitcache.notebook.names import bindings
from jitcache.runtime.launcher import COMPILED

pytestmark = pytest.mark.gpu
DEVICE = "cpu" if EMULATED else "cuda"
real_gpu = pytest.mark.skipif(EMULATED, reason="the stand-in cannot do this")


@pytest.fixture(autouse=True)
def _traceable():
    """Import torch when a test runs, so that collecting this file does not."""
    global torch, twice, axpy
    torch = pytest.importorskip("torch")
    import jitcache.torch  # noqa: F401

    twice, axpy = kernel("twice"), kernel("axpy")
    torch._dynamo.reset()


def rand(*shape):
    return torch.rand(*shape, device=DEVICE)


def doubled(x):
    out = torch.empty_like(x)
    twice(x, out, x.numel(), block=32, grid=(x.numel() + 31) // 32)
    return out


def same_as_eager(function, *inputs, backend="inductor", **options):
    """Compile a function, and compare its result and its inputs afterwards with an eager run's."""
    ours, theirs = ([each.clone() for each in inputs] for _ in range(2))
    result = torch.compile(function, fullgraph=True, backend=backend, **options)(*ours)
    torch.testing.assert_close((result, ours), (function(*theirs), theirs))
    return result


def counting():
    from torch._dynamo.testing import CompileCounterWithBackend

    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_launch_traces_as_it_is_written(backend):
    x = rand(100)
    result = same_as_eager(lambda x: doubled(doubled(x + 1)) + x, x, backend=backend)
    torch.testing.assert_close(result, 5 * x + 4)


@pytest.mark.parametrize("debug", ["0", "1"])
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=real_gpu)])
def test_names_defaults_constants_and_variables(mode, debug, monkeypatch):
    if EMULATED and debug == "1":
        pytest.skip("the stand-in cannot do this")
    monkeypatch.setenv("JITCACHE_DEBUG", debug)
    own = jitcache.SourceModule(WEIGHTED)
    template, family = own.get_function("twice_plus"), bindings(own, WEIGHTED)["twice_plus"]

    def function(x):
        y, z, block = torch.empty_like(x), torch.empty_like(x), own.evaluate("BLOCK")
        template.bind(FLIP=False)(x, n=x.numel(), out=y, block=block, threads=x.numel())
        family.bind(FLIP=False)(out=z, x=y + 1, n=x.numel(), block=block, threads=x.numel())
        return z

    compiled, x = torch.compile(function, fullgraph=True, mode=mode), rand(100)
    for offset in [0] if EMULATED else [0, 0, 0, 1, 2]:
        own.variables["offset"] = offset
        torch.testing.assert_close(compiled(x), 4 * x + 2 + 3 * offset)

    def setting(x):
        own.variables["offset"] = 0 if EMULATED else 5
        first = function(x)
        own.variables["offset"] = 0
        return first - function(x) + float(own.variables["offset"])

    torch.testing.assert_close(torch.compile(setting)(x), torch.full_like(x, 0 if EMULATED else 15))


@real_gpu
def test_a_tuned_kernel_takes_names_and_variables():
    def launch(config, x, out, n):
        return {"block": 32, "threads": n + config["PAD"]}

    tuned = jitcache.autotune(WEIGHTED, "twice_plus<float, false>", {"PAD": [0, 32]}, launch)

    def function(x):
        tuned(x, n=x.numel(), out=(out := torch.empty_like(x)))
        return out

    compiled, x = torch.compile(function, fullgraph=True), rand(100)
    for offset in (1, 2):
        tuned.variables["offset"] = offset
        torch.testing.assert_close(compiled(x), 2 * x + offset)


EXPORTED_TEMPLATE = """
import sys, torch, jitcache.torch
from standin.emulated import WEIGHTED, module
_, own = module(), jitcache.SourceModule(WEIGHTED)
print(torch.export.load(sys.argv[1]).module()(torch.ones(8, device=sys.argv[2])).sum().item())
"""


def test_an_exported_template_is_found_in_another_process(tmp_path):
    bound = jitcache.SourceModule(WEIGHTED).get_function("twice_plus").bind(FLIP=False)

    class Model(torch.nn.Module):
        def forward(self, x):
            bound(x, out=(out := torch.empty_like(x)), n=8, block=32)
            return out

    torch.export.save(torch.export.export(Model(), (rand(8),)), tmp_path / "model.pt2")
    assert child(EXPORTED_TEMPLATE, tmp_path / "model.pt2", DEVICE).stdout == "16.0\n"


def test_bytes_are_a_constant_of_the_graph():
    source = "struct Size { int n; }; __global__ void twice_of(const float* x, float* y, Size s) { *y = s.n * *x; }"
    twice_of = jitcache.SourceModule(source).get_function("twice_of")

    def function(x, size):
        twice_of(x, y := torch.zeros_like(x), size, block=1)
        return y

    compiled, x = torch.compile(function, fullgraph=True), rand(4)
    for size in (b"\1\0\0\0", b"\2\0\0\0"):
        torch.testing.assert_close(compiled(x, size), function(x, size))


def test_one_graph_serves_all_sizes():
    compiled = torch.compile(doubled, fullgraph=True, dynamic=True)
    compiled(rand(40))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (7, 33, 1000):
            x = rand(size)
            torch.testing.assert_close(compiled(x), 2 * x)
            if EMULATED:
                assert standin.calls("launch")[-1]["grid"] == [(size + 31) // 32, 1, 1]


def test_a_size_that_depends_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        same_as_eager(lambda x: doubled(x[x > 0.5]), rand(100), backend="aot_eager")


def test_numbers_of_every_kind():
    def function(x, a, b):
        y = torch.ones_like(x)
        for factor in (a, b, np.float32(0.5), 3, True, float("inf") * 0 == 1, x[0]):
            axpy(factor, x, y, np.int32(50), threads=(50,), block=[64], stream=None)
        return y

    compiled, x = torch.compile(function, fullgraph=True, dynamic=True), rand(50)
    for a, b in ((1.5, np.float32(2)), (2.5, np.float32(7))):
        torch.testing.assert_close(compiled(x, a, b), 1 + (a + float(b) + 4.5 + x[0]) * x)


@real_gpu
def test_cuda_graphs():
    from torch._dynamo.utils import counters

    from jitcache.frameworks.pytorch.calls import launcher

    counters.clear()
    compiled = torch.compile(lambda x: doubled(x + 1) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        x = rand(100)
        torch.testing.assert_close(compiled(x), 2 * x + 3)
    launches, x = launcher.cache_info(), rand(100)
    torch.testing.assert_close(compiled(x), 2 * x + 3)
    assert launcher.cache_info() == launches  # The graph was replayed, with no launch from Python.
    assert not counters["inductor"]["cudagraph_skips"]


@real_gpu
def test_a_value_that_is_read_on_the_host_is_not_frozen_in_a_cuda_graph():
    def function(x, a):
        y = torch.zeros_like(x)
        axpy(a, x, y, x.numel(), threads=x.numel())
        return y + 1

    compiled, x = torch.compile(function, fullgraph=True, mode="reduce-overhead"), rand(100)
    for a in range(5):
        torch.testing.assert_close(compiled(x, torch.tensor(float(a), device=DEVICE)), a * x + 1)


@real_gpu
def test_a_compiled_launch_goes_to_the_current_stream():
    def function(x):
        out = torch.empty_like(x)
        twice(x, out, x.numel(), threads=x.numel(), stream=torch.cuda.current_stream())
        return out

    compiled, x = torch.compile(function, fullgraph=True), rand(100)
    with torch.cuda.stream(torch.cuda.Stream()):
        compiled(x)
        torch.cuda._sleep(100_000_000)
        torch.testing.assert_close(compiled(x.fill_(3)), torch.full_like(x, 6))


@pytest.mark.parametrize("name", ["twice", "loose"])
def test_an_autograd_function(name):
    launch = kernel(name)

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            launch(x, out, x.numel(), threads=x.numel())
            return out

        @staticmethod
        def backward(ctx, gradient):
            return doubled(gradient.contiguous())

    x = rand(70).requires_grad_()
    torch.compile(lambda x: Twice.apply(x).square().sum(), fullgraph=True)(x).backward()
    torch.testing.assert_close(x.grad, 8 * x.detach())


@pytest.mark.parametrize("with_setup", [False, True])
def test_an_autograd_function_follows_the_kernel_in_its_closure(with_setup):
    def scaled(x):
        launch(x, out := torch.empty_like(x), 8, block=8)
        return out

    class Scale(torch.autograd.Function):
        forward = staticmethod((lambda x: scaled(x)) if with_setup else (lambda ctx, x: scaled(x)))
        backward = staticmethod(lambda ctx, gradient: scaled(gradient.contiguous()))
        if with_setup:
            setup_context = staticmethod(lambda ctx, inputs, output: None)

    compiled = torch.compile(lambda x: Scale.apply(x), fullgraph=True, backend="aot_eager")
    for factor in (2, 3):
        launch, x = kernel("times")["float", factor], rand(8).requires_grad_()
        (y := compiled(x)).backward(x.detach())
        torch.testing.assert_close((y, x.grad), (factor * x, factor * x))


def test_writes_to_views():
    def function(x, y):
        twice(x[:10], y[1], 10, block=32)
        twice(y[1], y[2], 10, block=32)
        z = y + 1
        axpy(1.0, x[10:], z.view(-1)[5:], 10, block=32)
        return z

    same_as_eager(function, rand(20), rand(3, 10))


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_view_whose_place_changes_between_runs(backend, mode):
    def function(x, cache, row, flat):
        twice(x, cache[row], 10, block=32)
        twice(x, flat[1:], 10, block=32)
        axpy(1.0, x, flat.view(-1), 10, block=32)

    compiled, x = torch.compile(function, fullgraph=True, backend=backend), rand(10)
    with getattr(torch, mode)():
        ours, theirs = (torch.zeros(2, 6, 12, device=DEVICE).unbind() for _ in range(2))
        for row in (0, 2, 3, 1, 4):
            for run, (cache, other) in ((compiled, ours), (function, theirs)):
                run(x, cache[1:], row, other[row])
            torch.testing.assert_close(ours, theirs)


def test_a_view_with_another_dtype():
    def function(x):
        raw = torch.arange(48, dtype=torch.uint8, device=x.device)
        twice(x, raw.view(torch.float32)[2:], 10, block=32)
        twice(raw.view(torch.float32)[7:], raw.view(torch.int32).view(torch.float32)[1:], 5, block=32)
        return raw + 0

    same_as_eager(function, rand(10))


def test_detached_tensors_still_share_memory():
    chain = kernel("chain")

    def function(x):
        y, z = x + 0.0, x * 1.0
        chain(y.detach(), y, 10, block=1)
        chain(z[1:].detach(), z[1:], 9, block=1)
        twice(z[:5].detach(), z[5:].detach(), 5, block=32)
        return y, z

    same_as_eager(function, rand(10))
    same_as_eager(lambda x: chain(x[:6].detach(), x[4:].detach(), 6, block=1), rand(10))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_changes_is_never_stale(dynamic):
    def function(x, a):
        y = x * a
        axpy(a, x, y, 10, block=32)
        axpy(1 - a / 2, x, y, 10, block=32)
        axpy(1 / x.numel(), x, y, 10, block=32)
        return y

    compiled, x = torch.compile(function, fullgraph=True, dynamic=dynamic), rand(10)
    for step in range(12):  # That is more than torch compiles for.
        torch.testing.assert_close(compiled(x, step + 0.25), function(x, step + 0.25))


def test_a_tensor_map_that_is_only_loaded_leaves_its_array_alone():
    tile = kernel("tile")

    def function(x):
        out = x.new_empty(8, 32)
        tile(jitcache.TensorMap(x, (8, 32)), out, block=1)
        return out

    x = rand(8, 32)
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), x)
    assert x._version == 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_arguments_that_share_memory_still_do(backend):
    chain = kernel("chain")

    def function(x):
        y, z = x + 0.0, x * 1.0
        chain(y, y, 10, block=1)
        chain(z[:], z.view(10), 10, block=1)
        chain(x, x, 10, block=1)
        return y, z

    x = rand(10)
    for result in same_as_eager(function, x, backend=backend):
        torch.testing.assert_close(result, x[0] + torch.arange(10, device=DEVICE))


def test_the_kernel_gets_the_strides_that_were_checked():
    gather, rows = kernel("gather"), kernel("rows")

    def function(x):
        column, out = (x + 1)[:, 1], x.new_empty(6)
        gather(jitcache.Strided(column), column.stride(0), out, 6, block=32)
        turned = x.new_zeros(8, 12).t()[::2]
        rows((x * 3).t().contiguous().t(), turned, block=32)
        return out, turned, doubled(x.t().sin().contiguous())

    x = rand(6, 8)
    out, turned, _ = same_as_eager(function, x)
    torch.testing.assert_close((out, turned), (x[:, 1] + 1, 3 * x + torch.arange(6, device=DEVICE)[:, None]))


JobTuple = collections.namedtuple("JobTuple", "scale n out x")


def test_structs():
    run = kernel("run")

    def function(x):
        outs, n = [torch.empty_like(x) for _ in range(4)], x.numel()
        run({"x": x, "out": outs[0], "n": n, "scale": 2.0}, threads=n)
        run((x, outs[1], n, 3), threads=n)
        run(Job(x, outs[2], n, 4.0), threads=n)
        run(JobTuple(5.0, n, outs[3], x), threads=n)
        return torch.stack(outs)

    x = rand(40)
    torch.testing.assert_close(same_as_eager(function, x, dynamic=True), torch.stack([k * x for k in (2, 3, 4, 5)]))


def test_templates_and_lookups():
    times, source = kernel("times"), module()
    family = bindings(source, standin.emulated.SOURCE)["times"]

    def function(x):
        outs, n = [torch.empty_like(x) for _ in range(6)], x.numel()
        times(x, outs[0], n, threads=n)
        times[torch.float32, 3](x, outs[1], n, threads=n)
        times[x.dtype](x, outs[2], n, threads=n)
        source.get_function("times")["float"][3](x, outs[3], n, threads=n)
        family(x, outs[4], n, threads=n)
        family["float", 3](x, outs[5], n, threads=n)
        return torch.stack(outs)

    x = rand(40)
    result = torch.compile(function, fullgraph=True, dynamic=True)(x)
    torch.testing.assert_close(result, torch.stack([2 * x, 3 * x] * 3))


def test_tensor_maps():
    tile = kernel("tile")

    def function(x, made_outside):
        inside, outside = x.new_empty(8, 32), x.new_empty(8, 32)
        tile(jitcache.TensorMap(x + 1, (8, 32)), inside, block=1)
        tile(made_outside, outside, block=1)
        return inside, outside, jitcache.TensorMap(x, (8, 32))

    compiled = torch.compile(function, fullgraph=True)
    for x, y in [(rand(16, 32), rand(16, 32)) for _ in range(2)]:
        inside, outside, returned = compiled(x, jitcache.TensorMap(y, (8, 32)))
        torch.testing.assert_close((inside, outside), (x[:8] + 1, y[:8]))
        tile(returned, outside, block=1)
        torch.testing.assert_close(outside, x[:8])


def test_launches_that_touch_device_variables_stay_in_order():
    source = jitcache.SourceModule(STATEFUL)
    deposit, withdraw = source.get_function("deposit"), source.get_function("withdraw")

    def function(x):
        first, second = x.new_empty(1), x.new_empty(1)
        deposit(x + 1, block=1)
        deposit(x, block=1)
        withdraw(first, block=1)
        deposit(x * 5, block=1)
        withdraw(second, block=1)
        return second, first

    x = rand(1)
    torch.testing.assert_close(same_as_eager(function, x), (5 * x, 2 * x + 1))


def test_another_kernel_gets_another_graph_and_an_equal_one_does_not():
    def function(launch, x):
        out = torch.empty_like(x)
        launch(x, out, 8, block=1)
        return out

    counter, x = counting(), rand(8)
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for factor, graphs in ((2, 1), (3, 2), (2, 2)):
        result = compiled(edited(factor), x)
        assert counter.frame_count == graphs
        assert EMULATED or torch.equal(result, factor * x)


EDITED = """
import sys, torch, jitcache.torch
from standin.emulated import edited, module
from torch._dynamo.utils import counters
module()
launch, x = edited(sys.argv[1]), torch.ones(8, device=sys.argv[2])
def function(x):
    out = torch.empty_like(x)
    launch(x, out, 8, block=1)
    return out
print(torch.compile(function, fullgraph=True)(x)[0].item(), counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_an_edited_kernel_is_not_served_from_torchs_cache(tmp_path):
    def run(factor):
        value, hits = child(EDITED, factor, DEVICE, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout.split()
        return int(hits), factor if EMULATED else float(value)

    assert [run(factor) for factor in (2, 3, 2)] == [(0, 2), (0, 3), (1, 2)]


def test_a_wrong_argument_is_found_when_tracing():
    x = rand(8).double()
    with pytest.raises(Exception, match=r"argument 1 \(const float\* x\) needs float32 .* a torch.Tensor of float64"):
        torch.compile(doubled, fullgraph=True, backend="aot_eager")(x)
    with pytest.raises(Exception, match="needs a C-contiguous array"):
        torch.compile(lambda x: twice(x[::2], x.clone(), 4, block=4), fullgraph=True, backend="aot_eager")(rand(8))
    with pytest.raises(Exception, match="unknown keyword 'blok'"):
        torch.compile(lambda x: twice(x, x, 4, blok=4), backend="aot_eager")(rand(8))


def test_what_no_graph_can_hold_is_launched_eagerly():
    def function(x):
        out = torch.empty_like(x)
        return twice(x + 1, out, 8, block=8, time_kernel=True), out + 1

    x = rand(8)
    with pytest.raises(Exception, match="cannot trace a kernel launch with this time_kernel="):
        torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    torch._dynamo.reset()
    seconds, out = torch.compile(function, backend="aot_eager")(x)
    assert seconds > 0
    torch.testing.assert_close(out, 2 * x + 3)


def test_on_fake_tensors_a_launch_only_checks():
    from torch._subclasses import FakeTensorMode

    with mock.patch("jitcache.runtime.launch.python_path.Launch.run") as run:
        assert doubled(torch.empty(8, device="meta")).is_meta
        with FakeTensorMode():
            x = torch.empty(8, device=DEVICE)
            assert doubled(x).shape == (8,)
            kernel("times")(x, x, 8, threads=8)
            kernel("run")({"x": x, "out": x, "n": np.int32(8), "scale": 1}, threads=8, stream=0)
            with pytest.raises(jitcache.ArgumentError, match="needs float32 elements"):
                doubled(x.half())
            with pytest.raises(jitcache.ArgumentError, match="unknown keyword 'blok'"):
                twice(x, x, 8, blok=8)
    run.assert_not_called()


def test_one_function_is_the_body_and_the_fake_of_a_custom_op():
    operator = torch.library.custom_op("test::doubled", doubled, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(doubled)
    assert set(torch.library.opcheck(operator, (rand(50),)).values()) == {"SUCCESS"}
    same_as_eager(lambda x: operator(x) + 1, rand(50), dynamic=True)


LOAD = """
import sys, torch, jitcache.torch
from standin.emulated import module
program, x = torch.export.load(sys.argv[1]).module(), torch.ones(77, device=sys.argv[2])
try:
    program(x)
except jitcache.LogicError as error:
    print(error)
module()
print(program(x).sum().item())
"""


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program(strict, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return doubled(x) + 1

    sizes = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(Model(), (rand(40),), dynamic_shapes=sizes, strict=strict)
    x = rand(99)
    torch.testing.assert_close(program.run_decompositions().module()(x), 2 * x + 1)
    torch.export.save(program, tmp_path / "model.pt2")
    error, total = child(LOAD, tmp_path / "model.pt2", DEVICE).stdout.splitlines()
    assert "Build twice(const float* x, float* out, int n) (artifact key" in error
    assert module().artifact.key in error
    assert float(total) == 3 * 77


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("sizes", [None, "dynamic"])
def test_an_exported_program_is_saved_whatever_its_numbers(strict, sizes, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x + 1
            axpy(1 / x.numel(), x, y[1:], x.numel() - 1, threads=x.numel())
            return y

    x = rand(40)
    sizes = sizes and {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(Model(), (x,), dynamic_shapes=sizes, strict=strict)
    for each in (program, program.run_decompositions()):
        torch.export.save(each, tmp_path / "model.pt2")
        torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), Model()(x))


TUNED = """
import sys, torch, jitcache.torch
source, x = "__global__ void add(float* y) { *y += STEP; }", torch.zeros(1, device=sys.argv[2])
add = jitcache.autotune(source, "add", {"N": [1]}, lambda *_: {"block": 1}, defines={"STEP": sys.argv[3]})
class Model(torch.nn.Module):
    def forward(self, x):
        add(y := x + 1)
        return y
if sys.argv[4:]:
    torch.export.save(torch.export.export(Model(), (x,)), sys.argv[1])
try:
    torch.export.load(sys.argv[1]).run_decompositions()
    print("found")
except Exception as error:
    print(error)
"""


def test_an_exported_tuned_kernel_is_not_taken_for_one_with_other_options(tmp_path):
    path = tmp_path / "model.pt2"
    assert [child(TUNED, path, DEVICE, 1, *save).stdout for save in (["save"], [])] == ["found\n"] * 2
    assert "Build add with autotune (first config" in child(TUNED, path, DEVICE, 2).stdout


def stored(name):
    call = json.loads((ROOT / f"tests/samples/torch-{name}.json").read_text())
    call["kernel"][0] = module()._identity  # That follows from the compiler's version.
    return call


def test_a_stored_launch_still_runs():
    call, x, out = stored("call-v1"), rand(8), rand(8)
    torch.ops.jitcache.call(json.dumps(call), [x, out], [8])
    torch.testing.assert_close(out, 0.5 * x)
    with pytest.raises(jitcache.UnsupportedError, match="Update jitcache"):
        torch.ops.jitcache.call(json.dumps(call | {"format": 3}), [x, out], [8])


@pytest.mark.parametrize(("version", "start"), [(1, 0), (2, 2)])
def test_a_stored_launch_that_was_decomposed_still_runs(version, start):
    x, out = rand(8), torch.zeros(8, device=DEVICE)
    torch.ops.jitcache.launch(json.dumps(stored(f"launch-v{version}")), [x], [out], [0])
    torch.testing.assert_close(out[4:], 2 * x[start : start + 4])


@pytest.mark.skipif(not COMPILED, reason="the C extension is not built")
def test_an_eager_launch_runs_no_python():
    def python_frames():
        seen = []
        launch(), launch()
        sys.setprofile(lambda frame, event, _: seen.append(frame.f_code.co_name) if event == "call" else None)
        launch()
        sys.setprofile(None)
        return [name for name in seen if "call" in name]

    x = jitcache.gpuarray.zeros(8, np.float32) if EMULATED else rand(8)
    times = kernel("times")

    def launch():
        twice(x, x, 8, block=8)
        times(x, x, 8, block=8)

    assert python_frames() == []
    with mock.patch.object(jitcache.Function, "__call__") as replaced:
        twice(x, x, 8, block=8)
    replaced.assert_called_once()
    assert python_frames() == []
    torch.fx.experimental.proxy_tensor.make_fx(doubled)(rand(8))
    assert python_frames() == []


def test_a_meta_tensor_beside_a_real_one_is_refused():
    with pytest.raises(jitcache.ArgumentError, match=r"argument 1 .* needs a tensor that has data"):
        twice(torch.empty(8, device="meta"), rand(8), 8, block=8)


@pytest.mark.skipif(not COMPILED, reason="the check is in the C extension")
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_an_overrun_is_refused_for_each_dynamic_size(backend):
    def padded(x):
        out = torch.empty_like(x)
        twice(x, out, (x.numel() + 31) // 32 * 32, block=32, grid=(x.numel() + 31) // 32)
        return out

    compiled = torch.compile(padded, fullgraph=True, dynamic=True, backend=backend)
    for size in (64, 96):
        torch.testing.assert_close(compiled(x := rand(size)), 2 * x)
        with pytest.raises(jitcache.ArgumentError, match=rf"twice would write out\[{size - 1}\]"):
            compiled(rand(size - 1))
