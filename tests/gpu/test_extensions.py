"""torch extensions that launch kernels, on both paths: their streams, graphs and errors."""

import functools
import threading

import pytest

pytestmark = pytest.mark.gpu

NAMES = [
    "add",
    "on_current",
    "checked",
    "fails",
    "launches_nothing",
    "with_constant",
    "on_own_stream",
    "product",
    "frees",
    "halved",
    "forks",
]
DECLARATIONS = "".join(f"torch::Tensor {name}(torch::Tensor x);\n" for name in NAMES) + """
TORCH_LIBRARY(SCOPE, m) { m.def("add(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(SCOPE, CUDA, m) { m.impl("add", add); }
"""  # fmt: skip
PLAIN = """
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
using torch::Tensor;
__constant__ float step;
template <class T> __global__ void add_kernel(const T* x, T* y, int n, float by) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += x[i] + by + step;
}
static Tensor launch(Tensor x, cudaStream_t stream, int block = 256) {
    Tensor y = torch::zeros_like(x);
    add_kernel<<<(x.numel() + 255) / 256, block, 0, stream>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel(), 1);
    return y;
}
Tensor add(Tensor x) { return x.numel() == 7 ? launch(x, 0, 5000) : launch(x, 0) * 1; }
Tensor on_current(Tensor x) {
    const at::cuda::OptionalCUDAGuard guard(device_of(x));
    TORCH_CHECK(at::cuda::getCurrentDeviceProperties()->warpSize == 32);
    return launch(x, at::cuda::getCurrentCUDAStream());
}
Tensor fails(Tensor x) { return launch(x, 0, 5000); }
Tensor launches_nothing(Tensor x) { c10::cuda::CUDAGuard guard(x.device()); return x.to("cpu").cuda() + 1; }
Tensor checked(Tensor x) { C10_CUDA_CHECK(cudaSetDevice(99)); return x; }
struct Holder { void* memory = nullptr; ~Holder() { cudaFree(memory); } } holder;
Tensor with_constant(Tensor x) {
    cudaMemcpyToSymbol(step, x.data_ptr<float>(), 4, 0, cudaMemcpyDeviceToDevice);
    Tensor y = launch(x, 0);
    void* address;
    cudaGetSymbolAddress(&address, step);
    cudaMemset(address, 0, 4);
    return y;
}
Tensor product(Tensor x) {
    Tensor y = x.clone();
    float two = 2;
    cublasSaxpy(at::cuda::getCurrentCUDABlasHandle(), x.numel(), &two, x.data_ptr<float>(), 1, y.data_ptr<float>(), 1);
    return y;
}
Tensor frees(Tensor x) { cudaMalloc(&holder.memory, 4); void* memory; cudaMalloc(&memory, 4); cudaFree(memory); return x; }
Tensor halved(Tensor x) {
    Tensor y = torch::zeros_like(x);
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "halved", [&] {
        add_kernel<<<1, 256>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel(), 0.5f);
    });
    return y;
}
Tensor on_own_stream(Tensor x) {
    cudaStream_t own;
    cudaStreamCreate(&own);
    Tensor y = launch(x, own), z = launch(y, 0);
    cudaStreamDestroy(own);
    return z * 1;
}
"""
#: Only the real headers can change torch's stream. This passes its caller's, which may be the default one.
FORKS = """
Tensor forks(Tensor x) {
    auto callers = at::cuda::getCurrentCUDAStream(), other = at::cuda::getStreamFromPool();
    at::cuda::CUDAStreamGuard guard(other);
    cudaEvent_t event;
    cudaEventCreate(&event);
    cudaEventRecord(event, callers);
    cudaStreamWaitEvent(other, event);
    Tensor y = launch(x, other);
    cudaEventRecord(event, other);
    cudaStreamWaitEvent(callers, event);
    cudaEventDestroy(event);
    return y;
}
"""
N = 1 << 20


@functools.cache
def build(is_quick, kind):
    """A blocking stream changes how a whole library runs, so each `kind` of test has its own."""
    from jitcache.cpp_extension import load_inline

    name, start = f"{kind}_{'quick' if is_quick else 'real'}", "" if is_quick else "#include <ATen/Context.h>\n"
    forks = "Tensor forks(Tensor x) { return add(x); }" if is_quick else FORKS
    return load_inline(name, start + DECLARATIONS.replace("SCOPE", name), PLAIN + forks, functions=NAMES)


def behind_a_busy_stream(torch, function):
    """What a function makes of threes that a busy stream has yet to write."""
    x = torch.zeros(N, device="cuda")
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        return function(x.fill_(3)).unique().tolist()


@pytest.mark.parametrize("is_quick", [True, False])
def test_streams_graphs_and_errors(torch, is_quick, messages):
    """This is one test, since the real headers take a minute."""
    module = build(is_quick, "plain")
    assert bool(messages("real headers")) != is_quick
    operator = getattr(torch.ops, module.__name__).add
    functions = {module.add: 4, module.on_current: 4, operator: 4, module.with_constant: 7, module.product: 9}
    for function, expected in functions.items():
        assert function(torch.full((N,), 3.0, device="cuda")).unique().tolist() == [expected]
        assert behind_a_busy_stream(torch, function) == [expected]
        x, graph = torch.zeros(N, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = function(x)
        x.fill_(3)
        graph.replay()
        assert y.unique().tolist() == [expected]

    x = torch.zeros(N, device="cuda")
    assert behind_a_busy_stream(torch, module.forks) == [4]
    torch.cuda._sleep(100_000_000)
    assert module.forks(x.fill_(3)).unique().tolist() == [4]

    x = torch.ones(8, device="cuda")
    with pytest.raises(torch.AcceleratorError, match=r"invalid .*did not check"):
        module.fails(x)
    with pytest.raises(torch.AcceleratorError, match="invalid"):
        module.checked(x)
    with pytest.raises(RuntimeError, match="invalid"):
        operator(x[:7])
    with pytest.raises(RuntimeError, match="expected scalar type Float but found Double"):
        module.add(x.double())
    assert module.launches_nothing(module.frees(x)).tolist() == (x + 1).tolist()
    assert [module.halved(x.to(each)).tolist() for each in (torch.half, torch.bfloat16)] == [[1.5] * 8] * 2
    assert torch.compile(lambda x: module.add(x * 2), backend="aot_eager")(x).tolist() == [3] * 8

    results = []
    thread = threading.Thread(target=lambda: results.append(behind_a_busy_stream(torch, module.add)))
    thread.start()
    thread.join()
    assert results == [[4]]


def test_a_blocking_stream_keeps_its_order_with_the_default_one(torch):
    module = build(True, "blocking")
    assert behind_a_busy_stream(torch, module.on_own_stream) == [5]
    assert behind_a_busy_stream(torch, module.add) == [4]
    x, graph = torch.zeros(N, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module.add(x)
    x.fill_(3)
    graph.replay()
    assert y.unique().tolist() == [4]


def test_a_launch_outside_any_call_follows_torch(torch):
    """torch runs an operator of the real headers, or a function of a library that is no module, with no word to us."""
    import ctypes

    from jitcache.cpp_extension import load_inline

    source = """
    __global__ void step(float* x) { x[blockIdx.x * blockDim.x + threadIdx.x] += 1; }
    extern "C" bool run(float* x, int block) {
        step<<<4096, block>>>(x);
        return true;
    }"""
    run = ctypes.CDLL(load_inline("bare", "", source, is_python_module=False)).run
    run.restype, run.argtypes = ctypes.c_bool, (ctypes.c_void_p, ctypes.c_int)
    assert behind_a_busy_stream(torch, lambda x: x if run(x.data_ptr(), 256) else None) == [4]
    assert run(None, 5000)  # Nothing could catch an exception, so the error is left for torch's next launch.
    with pytest.raises(torch.AcceleratorError, match="invalid"):
        torch.ones(1, device="cuda")
