"""What torch's graphs must know about the memory of a launch. tests/frameworks runs this file on the stand-in too."""

import ctypes
import gc
import logging
import weakref
from unittest import mock

import numpy as np
import pytest
from standin.emulated import EMULATED, Job, child, kernel

import jitcache

pytestmark = pytest.mark.gpu
DEVICE = "cpu" if EMULATED else "cuda"
BACKENDS = ["eager", "aot_eager", "inductor"]
IN_PLACE = "modified by an inplace operation"


@pytest.fixture(autouse=True)
def _traceable():
    """Import torch when a test runs, so that collecting this file does not."""
    global torch, twice, chain, mix, double_in_place
    torch = pytest.importorskip("torch")
    import jitcache.torch  # noqa: F401

    twice, chain, mix, double_in_place = map(kernel, ["twice", "chain", "mix", "double_in_place"])
    torch._dynamo.reset()


def squares(count=16):
    return torch.arange(float(count), device=DEVICE) ** 2


def double(x):
    double_in_place(x, x.numel(), threads=x.numel())


def doubled(x):
    out = torch.empty_like(x)
    twice(x, out, x.numel(), threads=x.numel())
    return out


def check(function, *calls, backend="inductor", fullgraph=True):
    """Compare a compiled function with an eager one. Each call is a function from a new buffer to the arguments."""
    compiled = torch.compile(function, backend=backend, fullgraph=fullgraph)
    for arguments in calls or [lambda buffer: [buffer]]:
        ours, theirs = squares(), squares()
        torch.testing.assert_close((compiled(*arguments(ours)), ours), (function(*arguments(theirs)), theirs))


def launches_of(compiled, *inputs):
    """For each launch of a compiled function: whether a backend compiled it, and the addresses of its tensors."""
    from jitcache.frameworks.pytorch import calls

    seen, read_call = [], calls.read_call

    def read_as_spy(text):
        def spy(*args, **_):
            seen.append(('"written"' in text, [each.data_ptr() for each in args if isinstance(each, torch.Tensor)]))

        return spy, read_call(text)[1]

    calls.launcher.cache_clear()
    with mock.patch.object(calls, "read_call", read_as_spy):
        compiled(*inputs)
    calls.launcher.cache_clear()
    return seen


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("where", ["inside", "after", "before"])
def test_overwriting_a_saved_tensor_raises(backend, where):
    def forward(x):
        a = x * 1
        return a, (a * a).sum()

    def overwrite(a, y):
        double(a)
        return y

    def whole(x):
        y = overwrite(*forward(x))
        return y.backward() if where == "inside" else y

    x = torch.ones(4, device=DEVICE, requires_grad=True)
    with pytest.raises(Exception, match=IN_PLACE):
        if where == "before":  # The forward pass is eager.
            torch.compile(overwrite, fullgraph=True, backend=backend)(*forward(x)).backward()
        else:
            torch.compile(whole, fullgraph=where == "after", backend=backend)(x).backward()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_input_that_only_lacks_const_is_left_alone(backend):
    loose = kernel("loose")

    def function(x):
        out, y = torch.empty_like(x), (x * x).sum()
        loose(x, out, 16, block=16)
        return y, out

    x = squares().requires_grad_()
    y, out = (compiled := torch.compile(function, fullgraph=True, backend=backend))(x)
    y.backward()
    torch.testing.assert_close((x.grad, out, x._version), (2 * x, 2 * x, 0))
    ((_, (address, _)),) = launches_of(compiled, x)
    assert address == x.data_ptr()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_backward_pass_sees_an_input_as_it_was(backend):
    def function(weight, state):
        y, later = weight * state.clone(), state + 1
        double(state)
        double(later)
        return y, later

    weight, state = torch.ones(16, device=DEVICE, requires_grad=True), squares()
    y, later = torch.compile(function, fullgraph=True, backend=backend)(weight, state)
    y.sum().backward()
    torch.testing.assert_close((weight.grad, state, later), (squares(), 2 * squares(), 2 * squares() + 2))


def test_the_backward_pass_leaves_a_written_input_alone():
    def function(weight, state):
        double(state)
        return weight * state

    weight, state = torch.ones(16, device=DEVICE, requires_grad=True), squares()
    torch.compile(function, fullgraph=True)(weight, state).backward(squares())
    torch.testing.assert_close((weight.grad, state), (2 * squares() ** 2, 2 * squares()))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_pass_can_run_twice(checkpointed):
    from torch.utils.checkpoint import checkpoint

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(slope := doubled(x))
            return x * slope / 2

        @staticmethod
        def backward(ctx, gradient):
            double(slope := ctx.saved_tensors[0].clone())
            return gradient * slope / 2

    def function(x):
        return checkpoint(Square.apply, x + 1, use_reentrant=False) if checkpointed else Square.apply(x + 1)

    x = squares().requires_grad_()
    y = torch.compile(function, fullgraph=True)(x).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], 2 * x + 2)


@pytest.mark.parametrize("copy", ["x.clone()", "x * torch.ones_like(x)", "x.to(copy=True)"])
def test_a_copy_stays_apart_from_its_source(copy):
    copy = eval(f"lambda x: {copy}")

    def function(x):
        y = x + 1
        chain(copy(x), x, 16, block=1)
        chain(copy(y), y, 16, block=1)
        return y

    check(function)


def test_a_copy_outlives_a_change_to_its_source():
    def function(x):
        double(x)
        snapshot = x.clone()
        x.add_(1)
        return snapshot

    check(function)


def test_a_written_input_can_then_be_permuted_in_place():
    def function(x):
        double(x)
        x.copy_(x.flip(0))

    check(function)


def test_no_copy_is_made_in_the_ordinary_case():
    def function(x, keys, values):
        blend(x[1:4], keys, values[1:], block=1)
        double(x)
        return x[:2]

    blend, x, (keys, values) = kernel("blend"), squares(), squares().view(2, 8)
    (compiled := torch.compile(function, fullgraph=True))(x, keys, values)
    wanted = [(True, [each.data_ptr() for each in tensors]) for tensors in ([x[1:], keys, values[1:]], [x])]
    assert launches_of(compiled, x, keys, values) == wanted


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("first", ["separate", "adjacent", "overlapping"])
def test_inputs_may_share_memory_in_any_call(backend, first):
    calls = {
        "separate": lambda buffer: (buffer[4:8], squares(4)),
        "adjacent": lambda buffer: (buffer[:4], buffer[4:8]),
        "overlapping": lambda buffer: (buffer[:4], buffer[1:5]),
        "reversed": lambda buffer: (buffer[6:10], buffer[3:7]),
        "detached": lambda buffer: (buffer[:4].detach(), buffer[2:6].detach()),
    }
    blend = kernel("blend")
    check(lambda a, b: mix(a, 1, a, 1, b, 1, 4, block=1), calls[first], *calls.values(), backend=backend)
    check(lambda a, b: blend(a, a, b, block=1), calls[first], *calls.values(), backend=backend)


def test_a_graph_is_compiled_once_its_inputs_are_apart():
    from torch._dynamo.testing import CompileCounter

    counter, x = CompileCounter(), squares()
    compiled = torch.compile(lambda a, b: chain(a, b, 4, block=1), fullgraph=True, backend=counter)
    for start, graphs in ((1, 0), (2, 0), (4, 1), (3, 1), (8, 1)):
        compiled(x[:4], x[start : start + 4])
        assert counter.frame_count == graphs


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_input_that_starts_inside_its_storage(backend):
    blend = kernel("blend")

    def change(x):
        blend(x, x, x, block=1)

    def function(x):
        x.add_(1)
        change(x[2:])

    def returning(x):
        change(x)
        x.add_(1)
        return x.chunk(2)[0]

    check(function, lambda buffer: [buffer[8:]], lambda buffer: [buffer[1:9]], backend=backend)
    check(returning, lambda buffer: [buffer[8:]], backend=backend)


def test_strides_survive_an_operator_in_place():
    def function(x, derive):
        x.cumsum_(0)
        y, out = x + 1 if derive else x, x.new_empty(4)
        gather(jitcache.Strided(y), y.stride(1), out, 4, block=4)
        return out

    gather = kernel("gather")
    for derive in (False, True):
        check(function, lambda buffer: (buffer.view(4, 4).t(), derive), backend="aot_eager")  # noqa: B023


@pytest.mark.parametrize("part", ["y[4:6]", "y[4:6].detach()"])
def test_a_kernel_may_reach_beyond_a_view(part):
    part = eval(f"lambda y: {part}")

    def function(x):
        out, y = x.new_empty(8), x + 2
        twice(part(x + 1), out, 8, block=8)
        double_in_place(part(y), 8, block=8)
        return out, y

    check(function)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("first", ["whole", "slice"])
@pytest.mark.parametrize("case", ["write", "write beside a copy", "read after a change", "read a changed neighbour"])
def test_a_kernel_may_reach_beyond_an_input(backend, first, case):
    def function(x, other, n):
        if case.startswith("write"):
            result = x.clone() if case == "write beside a copy" else None
            double_in_place(x, n, block=8)
        else:
            (x if case == "read after a change" else other).add_(1)
            twice(x, result := x.new_zeros(8), n, block=8)
            other.mul_(3)
        return result

    calls = {
        "whole": lambda buffer: (squares(4), squares(4), torch.tensor(4)),
        "slice": lambda buffer: (buffer[4:8], squares(4), torch.tensor(4 if case.endswith("neighbour") else 8)),
        "neighbours": lambda buffer: (buffer[4:8], buffer[8:12], torch.tensor(8)),
    }
    check(function, calls[first], *calls.values(), backend=backend)


def test_a_backward_pass_may_reach_beyond_a_saved_input():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, x):
            ctx.save_for_backward(x)
            return weight * 1

        @staticmethod
        def backward(ctx, gradient):
            twice(ctx.saved_tensors[0], slope := torch.empty_like(gradient), 8, block=8)
            return slope, None

    compiled, buffer = torch.compile(lambda weight, x: Scale.apply(weight, x), fullgraph=True), squares()
    for start in (4, 1):
        weight = squares(8).requires_grad_()
        y = compiled(weight, buffer[start : start + 4])
        assert ("Compiled" in y.grad_fn.name()) == (start == 4)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), weight)[0], 2 * buffer[start : start + 8])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_slice_that_is_only_read_is_compiled_unless_torch_may_copy_it(mode):
    def function(x):
        twice(x, out := x.new_empty(8), 8, block=8)
        return out

    compiled, buffer = torch.compile(function, fullgraph=True, mode=mode), squares()
    for start in (4, 1, 8):
        x = buffer[start : start + 4]
        torch.testing.assert_close(compiled(x), 2 * buffer[start : start + 8])
        ((is_compiled, (address, _)),) = launches_of(compiled, x)
        assert (is_compiled, address) == (mode == "default" and start != 1, x.data_ptr())


@pytest.mark.parametrize(("name", "is_compiled"), [("mix", False), ("blend", True)])
def test_a_written_slice_is_compiled_if_the_kernel_is_told_its_bounds(name, is_compiled, caplog):
    launch = kernel(name)

    def function(x):
        launch(*((x, x, x) if is_compiled else (x, 1, x, 1, x, 1, 4)), block=1)

    compiled, x = torch.compile(function, fullgraph=True), squares()[4:8]
    with caplog.at_level(logging.INFO, "jitcache"):
        compiled(x)
    assert ("a kernel's pointer gets an input that is a slice" in caplog.text) != is_compiled
    assert launches_of(compiled, x) == [(is_compiled, [x.data_ptr()] * 3)]


@pytest.mark.parametrize("form", ["plain", "saved", "compiled"])
def test_a_decomposed_program_refuses_inputs_that_it_would_get_wrong(form, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, *, out):
            chain(x, out, 4, block=1)
            return x + 1

    def reloaded(program):
        torch.export.save(program, tmp_path / "model.pt2")
        return torch.export.load(tmp_path / "model.pt2") if form == "saved" else program

    program = torch.export.export(Model(), (squares(4),), {"out": squares(4)})
    whole, decomposed = (reloaded(each).module() for each in (program, program.run_decompositions()))
    if form == "compiled":
        decomposed = torch.compile(decomposed)
    for problem, arguments in [
        (None, lambda buffer: (buffer[4:8], squares(4))),
        ("overlaps another input", lambda buffer: (buffer[:4], buffer[1:5])),
        ("overlaps another input", lambda _: [squares(4)] * 2),
        ("is a slice", lambda buffer: (squares(4), buffer[4:8])),
    ]:
        (x, out), (their_x, their_out) = arguments(squares()), arguments(squares())
        if problem:
            with pytest.raises(jitcache.ArgumentError, match=rf"changes \w+, which {problem}.* run_decompositions"):
                decomposed(x, out=out)
        result = (whole if problem else decomposed)(x, out=out)
        torch.testing.assert_close((result, out), (Model()(their_x, out=their_out), their_out))


def test_a_decomposed_program_refuses_a_changed_buffer_that_is_a_slice():
    class Model(torch.nn.Module):
        def __init__(self, state):
            super().__init__()
            self.register_buffer("state", state)

        def forward(self, x):
            double(self.state)
            return x + self.state

    def run(state, wrap=lambda module: module):
        module = torch.export.export(Model(state), (squares(4),)).run_decompositions().module()
        return wrap(lambda x: module(x))(squares(4))

    torch.testing.assert_close(run(squares(4)), 3 * squares(4))
    torch.testing.assert_close(run(squares(4), torch.compile(fullgraph=True)), 3 * squares(4))
    with pytest.raises(jitcache.ArgumentError, match="changes state, which is a slice"):
        run(squares()[:4])


def test_a_trace_forgets_the_value_of_a_constant_that_is_written():
    def function(x):
        flag = torch.tensor([0.0], device=DEVICE)
        twice(x[3:], flag, 1, block=1)
        return x * flag.item()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(function, backend="aot_eager")
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    torch.testing.assert_close(torch.export.export(model, (squares(),)).module()(squares()), 18 * squares())


def test_a_lazily_negated_view_is_refused():
    def function(x):
        twice(torch._neg_view(x + 1)[1:], x, 8, block=8)

    with pytest.raises(Exception, match="negated only lazily"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(squares())


def test_launches_in_branches_and_regions():
    region = torch.compiler.nested_compile_region(doubled)
    check(lambda x: torch.cond(x.sum() > 0, doubled, torch.neg, (x,)) + region(region(x)))


def second_element(tensor):
    return tensor.data_ptr() + 4


@pytest.mark.parametrize(
    "address",
    [
        lambda y: y[1:].data_ptr(),
        second_element,
        lambda y: y.untyped_storage().data_ptr() + 4,
        lambda y: ctypes.c_void_p(y.data_ptr() + 4),
    ],
)
def test_a_tensor_whose_address_is_taken_stays_alive(address):
    run, storages = kernel("run"), []

    @torch.compiler.disable
    def watch(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))

    @torch.compiler.disable
    def is_alive():
        return storages[-1]() is not None

    def function(x):
        y, out = x + 1, torch.zeros_like(x)
        watch(y)
        start = address(y)
        assert is_alive()
        run(Job(start, out, 8, 2.0), block=8)
        return out + 1

    check(function, backend="aot_eager", fullgraph=False)


def test_an_address_is_refused_in_a_full_graph():
    with pytest.raises(Exception, match=r"with a data_ptr\(\) .* Pass the tensor itself"):
        torch.compile(lambda x: twice(x.data_ptr(), x, 8, block=8), fullgraph=True)(squares())


def test_an_address_from_outside_sees_the_graphs_changes(caplog):
    def function(x, address):
        out = torch.empty_like(x.add_(1))
        twice(address, out, 16, block=16)
        return out, x.add_(1)

    with caplog.at_level(logging.INFO, "jitcache"):
        check(function, lambda buffer: (buffer, buffer.data_ptr()))
    assert "runs uncompiled. A kernel takes a raw address" in caplog.text


def test_an_address_in_an_integer_parameter_is_recognised(caplog):
    source = "__global__ void fetch(size_t address, float* out) { *out = *(float*)address; }"
    fetch = jitcache.SourceModule(source).get_function("fetch")

    def function(x, address):
        out = torch.zeros_like(x.add_(1))
        fetch(address, out, block=1)
        return out, x.add_(1)

    with caplog.at_level(logging.INFO, "jitcache"):
        check(function, lambda buffer: (buffer, buffer.data_ptr()), backend="aot_eager")
    assert "runs uncompiled. A kernel takes a raw address" in caplog.text


def test_a_tuned_kernel_writes_what_any_of_its_configs_does():
    source = "__global__ void k(float* x, float* work, float* y) { if (SPLIT) *work = *x; *y = *x; }"
    tuned = jitcache.autotune(source, "k", {"SPLIT": [0, 1]}, lambda *_: {"block": 1}, ignore="work")
    with torch._subclasses.FakeTensorMode():
        tensors = [torch.empty(4, device=DEVICE) for _ in range(3)]
        torch.fx.experimental.proxy_tensor.make_fx(lambda *each: tuned(*each))(*tensors)
    assert [each._version > 0 for each in tensors] == [False, True, True]


@pytest.mark.skipif(EMULATED, reason="tensors on the CPU never take the compiled path")
def test_a_tracer_is_refused_without_the_import():
    program = """
import torch, jitcache
from standin.emulated import kernel
from torch.fx.experimental.proxy_tensor import make_fx
twice, x = kernel("twice"), torch.ones(8, device="cuda")
launch = lambda x: twice(x, x, 8, block=8) or x
for trace in (lambda: make_fx(launch)(x), lambda: torch.jit.trace(launch, x)):
    launch(x), launch(x)
    try:
        trace()
    except jitcache.ArgumentError as error:
        print(error)
"""
    assert child(program).stdout.count("needs a tensor that is not being traced") == 2


@pytest.mark.parametrize("mode", ["real", "symbolic"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_a_launch(mode, pre_dispatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    def function(x):
        kernel("times")(doubled(x[1:]), x[:7], 7, block=8)

    function(squares(8))  # The compiled path now knows these calls.
    graph = make_fx(function, tracing_mode=mode, pre_dispatch=pre_dispatch)(torch.zeros(16, device=DEVICE)[8:])
    graph(x := squares(8))
    torch.testing.assert_close(x[:7], 4 * squares(8)[1:])


def test_make_fx_refuses_what_it_cannot_record():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, array, prepared = squares(), jitcache.gpuarray.zeros(16, np.float32), kernel("loose").prepare("PPi")
    for function, error in [
        (lambda x: twice(x.data_ptr(), x, 8, block=8), "a raw address"),
        (lambda x: twice(array, array, 8, block=8), "the type GPUArray"),
        (lambda x: prepared.prepared_call((1, 1), (8, 1, 1), x, x, 8), "make_fx records only plain calls"),
    ]:
        function(x)
        with pytest.raises(jitcache.Error, match=error):
            make_fx(function)(x)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_refuses_a_launch_that_it_would_leave_out():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            twice(x, out := torch.empty_like(x), 16, block=16)
            return out

    x = squares()
    twice(x, x.clone(), 8, block=8)
    with pytest.raises(jitcache.ArgumentError, match=r"torch\.jit\.trace would leave this out"):
        torch.jit.trace(lambda x: twice(x, x, 8, block=8) or x, x)
    torch.testing.assert_close(torch.jit.trace(lambda x: Double.apply(x), x * 0)(x), 2 * x)
    gc.collect()
    assert not jitcache.frameworks.pytorch.tracers.running  # So launches are back on the compiled path.


def test_a_wrapper_is_told_apart_from_host_memory():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    x = squares()
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (8,), (1,), storage_offset=4, device=DEVICE)
    with pytest.raises(jitcache.ArgumentError, match="A Wrapper only wraps other tensors"):
        twice(wrapper, x, 8, block=8)
    twice(x.as_subclass(Wrapper), out := x.clone(), 16, block=16)
    torch.testing.assert_close(out, 2 * x)
    for transformed in (torch.vmap(doubled), torch.func.jacrev(doubled), torch.func.functionalize(doubled)):
        with pytest.raises(jitcache.ArgumentError, match=r"a transform of torch\.func"):
            transformed(x)
