"""A module's variables, and how their values reach instances and configs. tests/modules runs this on the stand-in too.

There, no kernel runs, so `seen` reads the memory that a kernel would.
"""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from standin.emulated import EMULATED

import jitcache
from jitcache import ArgumentError, LogicError, SourceModule, UsageError, driver, gpuarray

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])]
real_gpu = pytest.mark.skipif(EMULATED, reason="the stand-in cannot do this")

TYPED = """
#include <cuda_bf16.h>
struct Body { char tag; double mass; float4 place; int ids[2]; };
enum class Mode : short { A, B };
__constant__ float taps[4];
static __constant__ int table[2][3];
namespace sim { __constant__ Body body; __device__ Body bodies[2]; __constant__ float dt; }
namespace { __device__ unsigned long long count; }
__constant__ Mode mode;
__constant__ __nv_bfloat16 small[2];
__constant__ const float *input;
__constant__ const int fixed = 3;
__global__ void read(double *out) {
    double all[] = {taps[3], (double)table[1][2], sim::body.mass, sim::bodies[1].place.y, (double)count++,
                    (double)mode, (float)small[1], input[2], sim::dt + fixed};
    for (int i = 0; i < 9; i++) out[i] = all[i];
}"""
STENCIL = """
__constant__ float taps[2];
__device__ float gains[2];
__device__ int count;
template <int N> __constant__ float own[N];
template <class T> __global__ void apply(T *out) { out[0] = taps[0] + gains[0]; out[1] = taps[1] + gains[1]; }
template <class T> __global__ void tally(T *out) { *out = count++; }
template <class T> __global__ void peek(T *out) { *out = count; }
template <class T> __global__ void leak(T **out) { *out = (T *)gains; }
template <int N> __global__ void unset(float *out) { *out = own<N>[0]; }
__global__ void bump() { count++; }
"""


def seen(template, dtype, launch=None):
    """What an instance of `apply` adds up."""
    out = gpuarray.zeros(2, dtype)
    (launch or template)(out, block=1)
    if not EMULATED:
        return out.get().tolist()
    loader, context = (
        (template.instance_for(out) if hasattr(template, "bind") else template)._loader,
        driver.Context.get_current(),
    )
    return sum(
        driver.from_device(loader.find_variable(context, name)[0], 2, "f") for name in ("taps", "gains")
    ).tolist()


def test_each_type_is_written_and_read_back(backend):
    module = SourceModule(TYPED, backend=backend)
    variables, data = module.variables, gpuarray.to_gpu(np.arange(4, dtype=np.float32) + 30)
    body = {"tag": 1, "mass": 2.5, "place": (0, 4, 0, 0), "ids": [1, 2]}
    values = {"taps": np.arange(4.0), "table": [[1, 2, 3], [4, 5, 6]], "sim::body": body, "bodies": [body, body]}
    for name, value in (values | {"count": 2**40, "mode": 1, "small": [0, 1.5], "input": data, "dt": 1}).items():
        variables[name] = value
    del data
    assert (variables["taps"].dtype, variables["taps"].tolist()) == (np.float32, [0, 1, 2, 3])
    assert variables["table"].tolist() == values["table"] and variables["small"].dtype == ml_dtypes.bfloat16
    assert variables["body"].shape == () and variables["bodies"]["mass"].tolist() == [2.5, 2.5]
    assert "dt" in variables and "fixed" not in variables and len(variables) == len(dict(variables)) == 9
    assert "int table[2][3]" in repr(variables)
    variables["bodies"] = variables["bodies"][::-1]
    variables["taps"] = gpuarray.to_gpu(np.arange(4.0))
    variables["table"] = np.asfortranarray(values["table"])
    if not EMULATED:
        module.get_function("read")(out := gpuarray.zeros(9, np.float64), block=1)
        assert out.get().tolist() == [3, 6, 2.5, 4, 2**40, 1, 1.5, 32, 4]
        assert variables["count"] == 2**40 + 1
    assert variables["table"].tolist() == values["table"]
    with pytest.raises(UsageError, match="input holds an address"):
        pickle.dumps(module)


def test_a_wrong_value_is_refused_and_changes_nothing(backend):
    variables = SourceModule(TYPED, backend=backend).variables
    variables["taps"], variables["table"] = [1, 2, 3, 4], np.ones((2, 3), int)
    for name, value, words in [
        ("taps", [1, 2, 3], r"the variable taps \(float\[4\]\) needs a list of 4 items"),
        ("taps", np.zeros(5, np.float32), "needs 16 bytes"),
        ("taps", np.zeros(2), "float|16 bytes"),
        ("taps", 1.0, "needs 16 bytes"),
        ("taps", [1, 2, 3, "4"], r"taps\[3\] \(float\) needs a real number"),
        ("taps", np.zeros(4, complex), "needs a real number"),
        ("table", np.zeros((3, 2), np.int32), "needs a list of 2 items"),
        ("table", np.full((2, 3), 0.5), "needs an integer"),
        ("table", np.full((2, 3), 2**31), "needs an integer from"),
        ("count", -1, "needs an integer from 0"),
        ("body", {"tag": 1}, "Missing: mass, place, ids"),
        ("input", gpuarray.zeros(4, np.int32), "needs float32 elements"),
        ("input", jitcache.In(np.zeros(4, np.float32)), "cannot hold In"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            variables[name] = value
    assert variables["taps"].tolist() == [1, 2, 3, 4] and variables["table"].sum() == 6
    for name in ("tap", "fixed"):
        with pytest.raises(LogicError, match=r"no variable that can change is named .* This module has: .*taps"):
            variables[name] = 1
        assert variables.get(name) is None
    with pytest.raises(ValueError, match="read-only"):
        variables["taps"][0] = 5
    with jitcache.Graph(), pytest.raises(UsageError, match="setting a variable cannot be captured"):
        variables["taps"] = [0, 0, 0, 0]


def test_a_value_reaches_instances_built_before_and_after(backend):
    module, other = (SourceModule(STENCIL, backend=backend) for _ in range(2))
    apply = module.get_function("apply")
    assert seen(apply, np.float32) == [0, 0]
    module.variables["taps"], module.variables["gains"], other.variables["taps"] = [1, 2], [10, 20], [5, 6]
    assert seen(apply, np.float32) == seen(apply, np.float64) == [11, 22]
    assert seen(other.get_function("apply"), np.float32) == [5, 6]
    apply["double"].module.variables["taps"] = [3, 4]
    assert seen(apply, np.float32) == seen(apply, np.float64) == [13, 24]
    assert seen(pickle.loads(pickle.dumps(apply)), np.int32) == [13, 24]
    copied, instance = copy.deepcopy((module, apply["float"]))
    copied.variables["taps"] = [5, 6]
    assert seen(apply, np.float32) == [13, 24] and seen(instance, np.float32) == [15, 26]


def test_so_does_any_write_to_its_address(backend):
    module = SourceModule(STENCIL, backend=backend)
    apply = module.get_function("apply")
    for _ in range(3):
        seen(apply, np.float32)
    address, _ = module.get_global("taps")
    for step in range(1, 4):  # This is a copy that jitcache does not see.
        driver_call("cuMemcpyHtoD", address, np.float32([step, 7]).tobytes(), 8)
        assert seen(apply, np.float32) == seen(apply, np.float64) == seen(apply, np.int32, apply._call) == [step, 7]
    module.variables["taps"] = [8, 9]
    assert seen(apply, np.float32) == [8, 9] and apply["float"].module.get_global("taps") == (address, 8)


def driver_call(name, *args):
    from cuda.bindings import driver

    assert not getattr(driver, name)(*args)[0]


def test_an_instance_is_refused_only_for_a_variable_that_must_stay_single(backend):
    module = SourceModule(STENCIL, backend=backend)
    for name, variable in {
        "tally<int>": "count",
        "peek<int>": "count",
        "leak<int>": "gains",
        "unset<2>": "own<2>",
    }.items():
        with pytest.raises(LogicError, match=f"with its own copy of {variable}. To share"):
            module.get_function(name)
    instance = module.get_function("apply<float>").module
    assert instance is not module and instance.get_global("count") == module.get_global("count")
    with pytest.raises(LogicError, match="bump has its own copy of count"):
        instance.get_function("bump")


def test_each_context_follows_the_last_assignment_until_it_has_its_own(backend):
    module = SourceModule(STENCIL, backend=backend)
    apply = module.get_function("apply")
    module.variables["taps"] = [1, 2]
    second = driver.Device(0).make_context()
    try:
        assert seen(apply, np.float32) == [1, 2]
        module.variables["gains"] = [10, 20]
        module.variables["taps"] = [3, 4]
        assert seen(apply, np.float32) == [13, 24]
    finally:
        second.pop()
    assert seen(apply, np.float32) == [11, 22]
    second.detach()


def test_a_bare_binary_takes_bytes_of_the_right_size(backend):
    variables = jitcache.load(jitcache.build(STENCIL, backend=backend).image).variables
    variables["taps"] = np.float32([1, 2])
    assert variables["taps"].view(np.float32).tolist() == [1, 2]
    with pytest.raises(ArgumentError, match="needs 8 bytes"):
        variables["taps"] = np.zeros(2)


@real_gpu
@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_graph_sees_later_values(backend, debug, monkeypatch):
    monkeypatch.setenv("JITCACHE_DEBUG", debug)
    module, out = SourceModule(STENCIL, backend=backend), gpuarray.zeros(2, np.float32)
    apply = module.get_function("apply")
    module.variables["taps"] = [1, 2]
    with jitcache.Graph() as graph:
        apply(out, block=1)
    for values, write in [
        ([1, 2], lambda values: None),
        ([3, 4], lambda values: module.variables.__setitem__("taps", values)),
        ([5, 6], lambda values: driver.memcpy_htod(module.get_global("taps")[0], np.float32(values))),
    ]:
        write(values)
        graph.replay()
        assert out.get().tolist() == values == seen(apply, np.float64)


@real_gpu
@pytest.mark.parametrize("is_exposed", [False, True])
def test_assignments_are_ordered_with_launches_on_other_streams(backend, is_exposed, torch):
    source = """__constant__ float value; __device__ float last;
    template <class T> __global__ void slow(T *out) {
        for (long long start = clock64(); clock64() - start < 3000000;);
        *out = *(volatile float *)&value;
    }
    __global__ void finish(float x) { for (long long start = clock64(); clock64() - start < 3000000;); last = x; }"""
    module, out = SourceModule(source, backend=backend), torch.zeros(12, device="cuda")
    slow, streams = module.get_function("slow"), [torch.cuda.Stream() for _ in range(3)]
    if is_exposed:
        module.get_global("value")
    torch.cuda.synchronize()
    for step in range(12):
        module.variables["value"] = torch.tensor(step + 1.0, device="cuda") if step % 2 else step + 1
        with torch.cuda.stream(streams[step % 3]):
            slow(out[step:], block=1)
    for step in range(3):
        module.get_function("finish")(step, block=1, stream=streams[step])
        assert module.variables["last"] == step
    torch.cuda.synchronize()
    assert out.tolist() == list(range(1, 13))


TUNED = """
__constant__ float taps[3];
__constant__ float bias = 0;
__constant__ float unused;
__constant__ int own[2] = {STEP, STEP};
__device__ int runs;
template <class T> __global__ void stencil(const T *x, T *y, int n, T scale = 1) {
    int first = (blockIdx.x * blockDim.x + threadIdx.x) * own[0];
    for (int i = first; i < first + STEP && i < n - 2; i++)
        y[i] = scale * (taps[0] * x[i] + taps[1] * x[i + 1] + taps[2] * x[i + 2]) + bias;
}
__global__ void count() { runs++; }
"""


def tuned_stencil(backend):
    def launch(config, x, y, n, scale=None):
        return {"threads": -(-n // config["STEP"]), "block": 32}

    return jitcache.autotune(TUNED, "stencil", {"STEP": [1, 2, 4]}, launch, backend=backend)


def test_tuning_on_a_constant_with_no_value_is_refused(backend):
    tuned, x = tuned_stencil(backend), gpuarray.zeros(100, np.float32)
    with pytest.raises(UsageError, match=r"reads the __constant__ variable taps, which has no value.*tuned.variables"):
        tuned(x, x, 100)
    with pytest.raises(LogicError, match="each config has its own runs"):
        tuned.variables["runs"] = 1
    with pytest.raises(ArgumentError, match="needs a list of 3 items"):
        tuned.variables["taps"] = [1, 2]


def test_a_variable_that_only_later_configs_have_can_be_set(backend):
    source = "__constant__ int a;\n#if M > 1\n__constant__ int b;\n#endif\n__global__ void k() {}"
    variables = jitcache.autotune(source, "k", {"M": [1, 2]}, lambda config: {"block": 1}, backend=backend).variables
    variables["a"], variables["b"] = 1, 2
    assert dict(variables) == {"a": 1, "b": 2}


@real_gpu
@pytest.mark.parametrize("way", ["variables", "get_global"])
def test_a_value_reaches_every_config(backend, way):
    def assign(kernel, taps):
        if way == "variables":
            kernel.variables["taps"] = taps
        else:
            driver.memcpy_htod(kernel.get_global("taps")[0], np.float32(taps))

    tuned, host = tuned_stencil(backend), np.random.default_rng(0).random(1000, np.float32)
    for taps in ([1, 2, 3], [4, 0, -1]):
        assign(tuned, taps)
        for dtype in (np.float32, np.float64):
            x, y = gpuarray.to_gpu(host.astype(dtype)), gpuarray.zeros(998, dtype)
            for _ in range(3):
                tuned(x, n=1000, y=y, scale=2)
            np.testing.assert_allclose(y.get(), 2 * np.correlate(host, taps), atol=1e-5)
            assert [trial.error for trial in tuned.trials] == [None] * 3
    assert tuned.variables["taps"].tolist() == [4, 0, -1]
    with pytest.raises(UsageError, match="has no value"):  # Not even a stored result launches on zeros.
        tuned_stencil(backend)(x, y, 1000, 2)
