"""Host functions that launch kernels: their streams, graphs, errors and state, and their use under torch and JAX."""

import functools
import importlib.metadata
import threading

import numpy as np
import pytest
import support

import jitcache
from jitcache import ArgumentError, HostError, HostModule, KernelError, LaunchError, UsageError, driver, gpuarray

pytestmark = pytest.mark.gpu

KERNELS = """
#include <cuda/std/span>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>
template <class T> __global__ void add_kernel(const T* x, T* y, T step, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + step;
}
void add(const float* x, float* y, int n, float step = 1) { add_kernel<<<(n + 255) / 256, 256>>>(x, y, step, n); }
"""
PLAIN = KERNELS + """
template <class T> void add_any(const T* x, T* y, int n, cudaStream_t stream, T step = 2) {
    add_kernel<<<(n + 255) / 256, 256, 0, stream>>>(x, y, step, n);
}
// Every way onto the default stream that a graph can hold. It leaves y = x + 3.
cudaError_t chain(const float* x, float* y, int n) {
    float *scratch, step = 1;
    cudaMallocAsync(&scratch, 4 * n, 0);
    cudaMemsetAsync(scratch, 0, 4 * n);
    cudaMemset(y, 0, 4 * n);
    add(x, scratch, n);
    cudaLaunchConfig_t config = {dim3((n + 255) / 256), dim3(256)};
    cudaLaunchKernelEx(&config, add_kernel<float>, (const float*)scratch, scratch, step, n);
    void* params[] = {&scratch, &scratch, &step, &n};
    cudaLaunchKernel(add_kernel<float>, config.gridDim, config.blockDim, params, 0, cudaStreamLegacy);
    cudaMemcpyAsync(y, scratch, 4 * n, cudaMemcpyDeviceToDevice);
    return cudaFreeAsync(scratch, 0);
}
size_t stream_of(const float*, cudaStream_t stream) { return (size_t)stream; }
void each(const std::vector<float*>& arrays, int n, const std::string& how, std::optional<const float*> from = {}) {
    for (float* y : arrays) add(from.value_or(y), y, n, how == "up" ? 1 : -1);
}
void too_large(float* y) { add_kernel<<<1, 2000>>>(y, y, 1.f, 1); }
bool handled(float* y) { too_large(y); return cudaGetLastError() != cudaSuccess; }
void add_then_throw(float* y, int n) { add(y, y, n); throw std::out_of_range("late"); }
void spans(cuda::std::span<const float> x, cuda::std::span<float> y) { add(x.data(), y.data(), y.size()); }
"""  # fmt: skip
WAITING = KERNELS + """
float first(const float* x, float* y, int n) {
    float value = 0;
    add(x, y, n);
    cudaMemcpy(&value, y, 4, cudaMemcpyDeviceToHost);
    return value;
}
void upload(float* y) { float value = 1; cudaMemcpyAsync(y, &value, 4, cudaMemcpyHostToDevice); }
void ignores_failure() { void* memory; cudaMallocHost(&memory, size_t(1) << 60); }
void with_scratch(const float* x, float* y, int n) {
    float* scratch;
    cudaMalloc(&scratch, 4 * n);
    add(x, scratch, n);
    add(scratch, y, n);
    cudaFree(scratch);
}
"""  # fmt: skip
#: Each leaves y = x + 3, and does the middle step where jitcache cannot send it to the call's stream.
ELSEWHERE = {
    "a blocking stream": """void run(const float* x, float* y, int n) {
        add(x, y, n);
        cudaStream_t own;
        cudaStreamCreate(&own);
        add_kernel<<<(n + 255) / 256, 256, 0, own>>>(y, y, 1.f, n);
        add(y, y, n);
        cudaStreamDestroy(own);
    }""",
    "a thread": """#include <thread>
    void run(const float* x, float* y, int n) { add(x, y, n); std::thread([=] { add(y, y, n); }).join(); add(y, y, n); }""",
}
CUBLAS = KERNELS + """
#include <cublas_v2.h>
void run(const float* x, float* y, int n) {
    static cublasHandle_t handle;
    if (!handle) cublasCreate(&handle);
    float two = 2;
    add(x, y, n);
    cublasSscal(handle, n, &two, y, 1);
    add(y, y, n);
}"""  # fmt: skip
N = 1000


@functools.cache
def module(source=PLAIN, **options):
    return HostModule(source, **options)


def on_busy_stream(torch, function, *rest):
    """What a function makes of an input that a slow kernel has yet to write, on a stream that waits for no other."""
    x, y = torch.zeros(N, device="cuda"), torch.zeros(N, device="cuda")
    results = []
    for value in (5, 6, 7):  # The first call takes the Python path.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            function(x, y, N, *rest)
            results.append(y.unique().tolist())
    return [value for (value,) in results]


def replayed(torch, function):
    """What a graph of a call makes of an input that is changed after the capture."""
    x, y, graph = torch.zeros(N, device="cuda"), torch.zeros(N, device="cuda"), torch.cuda.CUDAGraph()
    function(x, y, N)
    with torch.cuda.graph(graph):
        function(x, y, N)
    x.fill_(5)
    graph.replay()
    return y.unique().tolist()


@pytest.mark.parametrize("options", ["", "--default-stream per-thread", "-O3 -rdc=true"])
def test_work_on_the_default_stream_is_ordered_and_captured(torch, options):
    chain = module(options=options).get_function("chain")
    assert on_busy_stream(torch, chain) == [8, 9, 10]
    assert replayed(torch, chain) == [8]


def test_the_stream_is_filled_in(torch, cp):
    stream_of, stream = module().get_function("stream_of"), torch.cuda.Stream()
    for _ in range(2):
        assert stream_of(x := torch.zeros(1, device="cuda")) == 0
        assert stream_of(x, stream=stream) == stream.cuda_stream
        with torch.cuda.stream(stream):
            assert stream_of(x) == stream.cuda_stream
        with cp.cuda.Stream(non_blocking=True) as own:
            assert stream_of(cp.zeros(1, "f4")) == own.ptr


def test_a_graph_of_ours_holds_a_call():
    x, y = gpuarray.zeros(N, np.float32), gpuarray.zeros(N, np.float32)
    with jitcache.Graph() as graph:
        module().get_function("chain")(x, y, N)
    x.fill(5)
    graph.replay()
    assert (y.get() == 8).all()


def test_a_copy_to_the_host_waits_for_the_calls_stream(torch):
    seen = []
    on_busy_stream(torch, lambda *args: seen.append(module(WAITING).get_function("first")(*args)))
    assert seen == [6, 7, 8]


def test_memory_that_is_freed_cannot_be_captured():
    x, with_scratch = gpuarray.zeros(N, np.float32), module(WAITING).get_function("with_scratch")
    with_scratch(x, x, N)
    with pytest.raises((UsageError, LaunchError), match=r"cudaFree|apture"), jitcache.Graph():
        with_scratch(x, x, N)
    assert (x.get() == 2).all()


@pytest.mark.parametrize("how", ELSEWHERE)
def test_work_that_cannot_be_sent_elsewhere_is_ordered_and_is_not_captured(torch, how):
    run = module(KERNELS + ELSEWHERE[how]).get_function("run")
    assert on_busy_stream(torch, run) == [8, 9, 10]
    with pytest.raises(UsageError, match="cannot be captured"), jitcache.Graph():
        run(None, None, N)


def test_cublas_follows_the_stream_and_is_torchs_copy(torch):
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    run = module(CUBLAS, libraries="cublas").get_function("run")
    assert on_busy_stream(torch, run) == [13, 15, 17]
    assert replayed(torch, run) == [13]
    with open("/proc/self/maps") as maps:
        assert len({line.split()[-1] for line in maps if "libcublas.so" in line}) == 1


def test_a_handle_from_elsewhere_follows_the_stream_and_is_left_as_it_was(torch):
    source = """#include <cublas_v2.h>
    void* make() { cublasHandle_t handle; cublasCreate(&handle); return handle; }
    size_t stream_of(void* handle) { cudaStream_t s; cublasGetStream((cublasHandle_t)handle, &s); return (size_t)s; }
    template <class T> int square(const T* x, T* y, int n, void* handle) {
        T one = 1, zero = 0;
        return cublasGemmStridedBatchedEx((cublasHandle_t)handle, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, &one, x, CUDA_R_32F, 1, 1,
            x, CUDA_R_32F, 1, 1, &zero, y, CUDA_R_32F, 1, 1, n, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    }"""
    get = module(source, libraries="cublas").get_function
    assert on_busy_stream(torch, get("square"), handle := get("make")()) == [25, 36, 49]
    assert get("stream_of")(handle) == 0


def test_calls_that_share_a_variable_stay_in_order_across_streams(torch):
    source = """__device__ float kept; __global__ void put(float v) { kept = v; } __global__ void take(float* y) { *y = kept; }
    void store(float value) { put<<<1, 1>>>(value); } void load(float* y) { take<<<1, 1>>>(y); }"""
    store, load = map(module(source).get_function, ("store", "load"))
    y, slow, other = torch.zeros(1, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    for value in (1, 2, 3):
        with torch.cuda.stream(slow):
            torch.cuda._sleep(20_000_000)
        store(value, stream=slow)
        load(y, stream=other)
        torch.cuda.synchronize()
        assert y.item() == value


def test_a_copy_from_ordinary_memory_cannot_be_captured():
    y, upload = gpuarray.zeros(1, np.float32), module(WAITING).get_function("upload")
    upload(y)
    with pytest.raises(UsageError, match="pinned memory that outlives"), jitcache.Graph():
        upload(y)
    assert y.get()[0] == 1


def test_a_failure_is_blamed_on_its_own_call():
    get = module(WAITING).get_function
    with pytest.raises(LaunchError, match="in ignores_failure failed"):
        get("ignores_failure")()
    get("upload")(gpuarray.zeros(1, np.float32))


def test_threads_keep_their_own_streams(torch):
    run, results = module(CUBLAS, libraries="cublas").get_function("run"), []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            y = torch.zeros(1 << 20, device="cuda")
            for _ in range(10):
                run(y, y, y.numel())
            results.append(y.unique().tolist())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert results == [[3 * 2**10 - 3]] * 4


def test_arrays_are_checked_wherever_they_are(torch):
    x, y = torch.zeros(N, device="cuda"), torch.ones(N, device="cuda")
    each, version = module().get_function("each"), x._version
    for _ in range(2):
        each([x, y], N, "up")
        with pytest.raises(ArgumentError, match=r"arrays\[1\] \(float\*\) needs"):
            each([x, y.double()], N, "up")
        with pytest.raises(ArgumentError, match=r"argument 1 \(const float\* x\).*ctypes.data"):
            module().get_function("add")(np.zeros(N, "f4"), y, N)
    assert x._version > version and (x[0].item(), y[0].item()) == (2, 3)
    each([x] * 100, N, "down", y)
    module().get_function("spans")(x, driver.Out(out := np.empty(N, "f4")))
    assert (out == 3).all()


def test_templates_are_deduced(torch):
    add_any = module().get_function("add_any")
    for dtype in (torch.int32, torch.float64) * 2:
        y = torch.zeros(N, dtype=dtype, device="cuda")
        add_any(y, y, N)
        add_any(y, y, step=3, n=N)
        assert (y == 5).all()


def test_errors_are_raised_once_and_earlier_work_stays_ordered(torch):
    y = torch.zeros(N, device="cuda")
    too_large, handled, add_then_throw = map(module().get_function, ("too_large", "handled", "add_then_throw"))
    for _ in range(3):
        with pytest.raises(LaunchError, match="in too_large failed: cudaErrorInvalid"):
            too_large(y)
        assert handled(y) is True
        with pytest.raises(HostError, match="threw std::out_of_range: late"):
            add_then_throw(y, N)
    assert (y == 3).all()


def test_kernels_host_functions_and_python_share_the_variables():
    source = """__constant__ float factor; __device__ int count; namespace ns { static __managed__ int flag = 4; }
    __global__ void scale(float* x) { *x *= factor; count++; }
    void launch(float* x) { scale<<<1, 1>>>(x); }
    void set(float value) { cudaMemcpyToSymbol(factor, &value, 4); }
    int flag() { return ns::flag; }"""
    first, second, x = HostModule(source), HostModule(source), gpuarray.to_gpu(np.ones(1, "f4"))
    first.variables["factor"] = 2
    first.get_function("launch")(x)
    first.get_function("set")(3)
    for _ in range(2):
        first.get_function("scale")(x, block=1)
    assert (x.get()[0], first.variables["factor"], first.variables["count"], second.variables["count"]) == (18, 3, 3, 0)
    assert (first.get_function("flag")(), first.variables["flag"]) == (4, 4)


def test_a_constant_reaches_an_instance_and_a_second_context():
    source = """__constant__ float value; template <class T> __global__ void k(T* x) { *x = value; }
    template <class T> void fill(T* x) { k<<<1, 1>>>(x); }"""
    built = HostModule(source)
    built.variables["value"] = 3
    built.get_function("fill")(x := gpuarray.zeros(1, np.int32))
    context = driver.Device(0).make_context()
    try:
        built.get_function("fill")(y := gpuarray.zeros(1, np.int32))
        assert y.get()[0] == 3
        del y
    finally:
        context.pop()
    assert x.get()[0] == 3


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_under_torch_compile(torch, mode):
    import jitcache.torch  # noqa: F401

    add, each, add_any = map(module().get_function, ("add", "each", "add_any"))
    with_scratch = module(WAITING).get_function("with_scratch")

    def steps(x):
        y, z = torch.empty_like(x), x * 2
        add(x, y, x.numel(), step=0.5)
        each([y, z], x.numel(), "up")
        add_any(y, y, x.numel())
        with_scratch(z, z, x.numel())
        return y * z

    compiled = torch.compile(steps, fullgraph=True, mode=mode)
    for _ in range(4):
        x = torch.rand(N, device="cuda")
        torch.testing.assert_close(compiled(x), (x + 3.5) * (2 * x + 3))


def test_a_result_breaks_torchs_graph(torch):
    import jitcache.torch  # noqa: F401

    first = module(WAITING).get_function("first")
    compiled = torch.compile(lambda x: x * first(x, torch.empty_like(x), N), backend="aot_eager")
    assert [compiled(torch.full((N,), value, device="cuda"))[0].item() for value in (1.0, 2.0)] == [2, 6]


def test_under_jax():
    jax = pytest.importorskip("jax")
    from jitcache.jax import call

    def steps(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        y = call(module().get_function("add"), x, like, x.size)
        y, z = call(module().get_function("each"), [y, x * 2], x.size, "up")
        y = call(module().get_function("add_any"), y, like, n=x.size)
        return y * call(module(WAITING).get_function("with_scratch"), z, like, x.size)

    x, compiled = jax.numpy.arange(N, dtype="float32"), jax.jit(steps)
    for _ in range(3):
        np.testing.assert_allclose(compiled(x), (x + 4) * (2 * x + 3), rtol=1e-6)
    with pytest.raises(Exception, match="add_then_throw failed: it threw std::out_of_range: late"):
        call(module().get_function("add_then_throw"), x, N).block_until_ready()
    with pytest.raises(ArgumentError, match="returns float, which XLA would lose"):
        call(module(WAITING).get_function("first"), x, x, N)


@pytest.mark.parametrize("wait", ["", "cudaStreamSynchronize(0);"])
def test_autotune(torch, wait):
    source = """__global__ void k(float* y, int n) { int i = blockIdx.x * BLOCK + threadIdx.x; if (i < n) y[i] += 1; }
    void bump(float* y, int n) { if (BLOCK == 48) throw "no"; k<<<n / BLOCK, BLOCK>>>(y, n); WAIT }"""
    space = {"BLOCK": [256, 1, 48, 96, 2048]}
    tuned = jitcache.autotune(source.replace("WAIT", wait), "bump", space, target="library")
    y = torch.zeros(1 << 20, device="cuda")
    tuned(y, n=y.numel())
    assert (y == 1).all() and tuned.best == {"BLOCK": 256}
    assert sorted(trial.config["BLOCK"] for trial in tuned.trials if trial.error) == [48, 96, 2048]


def test_debug_mode_finds_an_overrun(torch, monkeypatch):
    monkeypatch.setenv("JITCACHE_DEBUG", "1")
    add, y = HostModule(KERNELS).get_function("add"), torch.zeros(N, device="cuda")
    add(y, y, N)
    with pytest.raises(KernelError, match=rf"add wrote outside argument 2 \(float\* y\): y\[{N}\]"):
        add(torch.zeros(2 * N, device="cuda"), y, N + 1)
    assert (y == 1).all()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["cub_sort", "cutlass_gemm"])
def test_examples(torch, name):
    if name == "cutlass_gemm":
        if not list(importlib.metadata.distributions(name="nvidia-cutlass")):
            pytest.skip("nvidia-cutlass is not installed")
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("it needs a Hopper GPU")
    path = support.ROOT / "examples" / f"{name}.py"
    assert support.python(f"import runpy; runpy.run_path({str(path)!r})").stdout.startswith(("sorted", "multiplied"))
