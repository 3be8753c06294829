"""`jitcache.jax.call`. tests/frameworks runs this file on the stand-in too, with XLA's CPU backend."""

import ctypes
import functools
import gc
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import standin
from standin.emulated import EMULATED, STATEFUL, WEIGHTED, child, edited, kernel
from support import ROOT

import jitcache

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(EMULATED, reason="the stand-in cannot do this")


@pytest.fixture(scope="module", autouse=True)
def shim(tmp_path_factory):
    """Import JAX when a test runs. On the stand-in, register the handler behind tests/standin/xla.c."""
    global jax, jnp, call, twice, axpy
    jax, jnp = pytest.importorskip("jax"), pytest.importorskip("jax.numpy")
    call, twice, axpy = jitcache.jax.call, kernel("twice"), kernel("axpy")
    if not EMULATED:
        return None
    from jitcache.frameworks.xla import handler
    from jitcache.runtime import _fast

    path = tmp_path_factory.mktemp("xla") / "xla.so"
    flags = ["-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-o", path]
    subprocess.run(["gcc", *flags, ROOT / "tests/standin/xla.c", standin.library()], check=True)
    library, address_in = ctypes.CDLL(str(path)), ctypes.pythonapi.PyCapsule_GetPointer
    address_in.argtypes, address_in.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.c_void_p
    ctypes.c_void_p.in_dll(library, "handler").value = address_in(_fast.xla_handler(True), None)
    ctypes.c_void_p.in_dll(library, "context").value = jitcache.driver.Context.get_current().handle
    with mock.patch.object(_fast, "xla_handler", lambda _: jax.ffi.pycapsule(library.with_stream)):
        handler.target(True)
    return library


def rand(*shape):
    return jnp.asarray(np.random.default_rng(sum(shape)).random(shape, np.float32))


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def doubled(x):
    return call(twice, x, like(x), x.size, threads=x.size)


def assert_close(ours, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), ours, wanted)


def test_a_new_output_eagerly_and_under_jit():
    x = rand(1000)
    assert_close(doubled(x), 2 * x)
    assert_close(jax.jit(lambda x: doubled(doubled(x + 1)) + x)(x), 5 * x + 4)


@pytest.mark.parametrize("how", ["plain", pytest.param("debug", marks=real_gpu), pytest.param("tuned", marks=real_gpu)])
def test_names_defaults_and_variables(how, monkeypatch):
    monkeypatch.setenv("JITCACHE_DEBUG", str(int(how == "debug")))
    owner = jitcache.SourceModule(WEIGHTED)
    weighted, sizes = owner.get_function("twice_plus").bind(FLIP=False), {"block": 32, "threads": 100}
    if how == "tuned":
        launch, sizes = lambda config, x, out, n: {"block": 32, "threads": n + config["PAD"]}, {}
        owner = weighted = jitcache.autotune(WEIGHTED, "twice_plus<float, false>", {"PAD": [0, 32]}, launch)

    def function(x):
        for _ in range(8):  # XLA makes a graph of several launches.
            x = call(weighted, n=x.size, out=like(x), x=x, **sizes) / 2
        return x

    jitted, x, results = jax.jit(function), rand(100), {}
    for offset in [0] if EMULATED else [1, 2, 3, 4]:
        owner.variables["offset"] = offset
        results[offset] = jitted(x)
    assert_close(list(results.values()), [x + 4 * offset for offset in results])
    assert_close(function(x), x + 4 * offset)


@pytest.mark.parametrize("jit", [False, True])
def test_an_updated_array_is_a_new_one(jit):
    def function(x, y):
        return call(axpy, 3.0, x, y, x.size, block=128, grid=1), y, call(axpy, 1, y, y, y.size, block=128)

    x, y = rand(100), rand(100) + 1
    before = np.array(y)
    assert_close((jax.jit(function) if jit else function)(x, y), (before + 3 * x, before, 2 * before))
    assert_close(y, before)


def test_outputs_come_in_order():
    x = rand(10)
    assert_close(call(kernel("loose"), x, like(x), 10, block=32), (x, 2 * x))


def test_scan_vmap_and_custom_vjp():
    xs = rand(4, 50)
    total, _ = jax.lax.scan(lambda y, x: (call(axpy, 2.0, x, y, 50, block=64), None), jnp.zeros(50), xs)
    assert_close(total, 2 * xs.sum(0))
    assert_close(jax.jit(jax.vmap(doubled, in_axes=1))(xs), 2 * xs.T)
    assert_close(jax.vmap(lambda y: call(axpy, 1.0, xs[0], y, 50, block=64))(xs), xs + xs[0])

    differentiable = jax.custom_vjp(doubled)
    differentiable.defvjp(lambda x: (doubled(x), None), lambda _, gradient: (doubled(gradient),))
    assert_close(jax.jit(jax.grad(lambda x: (differentiable(x) ** 2).sum()))(xs), 8 * xs)


def test_every_kind_of_argument():
    @jax.jit
    def function(x):
        n, times = x.size, kernel("times")
        return [
            call(times, x, like(x), n, threads=n),
            call(times[jnp.float32, 3], x, like(x), np.int32(n), threads=n, pdl=True),
            call(kernel("run"), {"x": x, "out": like(x), "n": n, "scale": 4}, threads=n, shared=100_000),
            call(kernel("rows"), x, like(x), block=32),
            call(kernel("columns"), x, like(x), block=32, grid=2, cluster=2),
            call(kernel("tile"), jitcache.TensorMap(x + 1, (8, 32)), like(x[:8]), block=1),
        ]

    for x in (rand(16, 32), rand(16, 32) + 1):
        with_rows = x + np.arange(16)[:, None]
        assert_close(function(x), [2 * x, 3 * x, 4 * x, with_rows, with_rows, x[:8] + 1])


def test_under_shard_map_an_output_varies_as_the_inputs_do():
    def function(shard, whole):
        outputs = call(axpy, 2.0, shard, whole, 8, block=8), doubled(shard), doubled(shard[:0]), doubled(whole)
        assert [bool(jax.typeof(each).manual_axis_type.varying) for each in outputs] == [True, True, True, False]
        return outputs[0]

    mesh, split, x = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.P("i"), rand(8)
    assert_close(jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(split, jax.P()), out_specs=split))(x, x), 3 * x)


def test_an_empty_grid_launches_nothing():
    assert jax.jit(doubled)(jnp.zeros((0, 3))).shape == (0, 3)


def test_a_kernel_with_no_output_still_runs():
    source, x = jitcache.SourceModule(STATEFUL), rand(1)
    assert jax.jit(lambda x: call(source.get_function("deposit"), x, block=1))(x) == ()
    jax.effects_barrier()
    assert_close(call(source.get_function("withdraw"), like(x), block=1), x)


WRONG = {
    "needs float32 elements, but it got a traced array of int32": lambda x: doubled(x.astype("int32")),
    r"\(float a\) needs a number .* Pass it by pointer, or make it static": lambda x: call(
        axpy, x[0], x, x, 8, block=8
    ),
    "grid= must be known when the function is traced": lambda x: call(twice, x, x, 8, block=8, grid=(x.argmax(),)),
    "has a ShapeDtypeStruct for const float. x, which the kernel only": lambda x: call(twice, like(x), x, 8, block=8),
    "needs a JAX array, but it got a numpy.ndarray": lambda x: call(twice, np.ones(8, "f"), x, 8, block=8),
    "JAX would make it float32": lambda x: call(twice, x, jax.ShapeDtypeStruct((8,), np.float64), 8, block=8),
    "jax.random.key_data": lambda x: call(twice, jax.random.key(0), x, 8, block=8),
    "elements of whole bytes": lambda x: call(twice, x.astype(jnp.int4), x, 8, block=8),
    "leave out stream=": lambda x: call(twice, x, x, 8, block=8, stream=1),
    "takes 3 arguments, but it got 2": lambda x: call(twice, x, x, block=8),
    "must be a kernel": lambda x: call("twice", x, x, 8, block=8),
    r"argument 1 \(const float. x\) needs a value that has data.* jitcache.jax.call": lambda x: twice(x, x, 8, block=8),
    r"argument 1 \(float a\) needs a value that has data.* jitcache.jax.call": lambda x: axpy(x[0], x, x, 8, block=8),
    "times: argument 1 needs a value that has data.* jitcache.jax.call": lambda x: kernel("times")(x, x, 8, block=8),
    "grid= needs a value that has data.* jitcache.jax.call": lambda x: twice(x, x, 8, block=8, grid=x.argmax()),
}


@pytest.mark.parametrize("message", WRONG, ids=range(len(WRONG)))
def test_a_wrong_call_is_refused_when_it_is_traced(message):
    with pytest.raises(jitcache.ArgumentError, match=message):
        jax.eval_shape(WRONG[message], rand(8))


def test_sizes_are_checked_when_tracing():
    with pytest.raises(jitcache.LaunchError, match=r"block\.x is 2000"):
        jax.eval_shape(lambda x: call(twice, x, x, 8, block=2000), rand(8))


def test_a_plain_launch_that_would_write_an_array_points_to_call():
    with pytest.raises(jitcache.ArgumentError, match=r"needs a writable array.* jitcache\.jax\.call"):
        twice(rand(8), rand(8), 8, block=8)


def test_a_compiled_function_outlives_its_kernel():
    x = rand(8)
    compiled = jax.jit(lambda x: call(edited(7), x, like(x), 8, block=1)).lower(x).compile()
    jax.clear_caches()
    gc.collect()
    result = compiled(x).block_until_ready()
    if EMULATED:
        assert standin.calls("launch", "unload")[-1]["kernel"] == "edited"
    else:
        assert_close(result, 7 * x)


def test_the_program_differs_for_an_edited_kernel():
    texts = [
        jax.jit(lambda x, factor=factor: call(edited(factor), x, like(x), 8, block=1)).lower(rand(8)).as_text()
        for factor in (2, 3, 2)
    ]
    assert texts[0] == texts[2] != texts[1]


CACHED = """
import sys, jax, jitcache
from standin.emulated import edited
jax.config.update("jax_compilation_cache_dir", sys.argv[2])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits, launch, x = [], edited(sys.argv[1]), jax.numpy.ones(8)
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
out = jax.jit(lambda x: jitcache.jax.call(launch, x, jax.ShapeDtypeStruct((8,), x.dtype), 8, block=1))(x)
print(sum(hits), int(jax.device_get(out)[0]))
"""


@real_gpu
def test_the_persistent_cache_runs_the_right_kernel(tmp_path):
    printed = [child(CACHED, factor, tmp_path).stdout.strip() for factor in (2, 3, 2)]
    assert printed == ["0 2", "0 3", "1 2"]


@real_gpu
def test_it_runs_in_a_command_buffer(tmp_path):
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    function = jax.jit(lambda x: doubled(doubled(x + 1)) + 1, compiler_options=options)
    for x in [rand(100) + step for step in range(5)]:
        assert_close(function(x), 4 * x + 5)
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes*")
    assert [line.split()[1] for line in thunks.read_text().splitlines() if line[:1].isdigit()] == ["kCommandBuffer"]


def test_the_handler_says_that_it_suits_command_buffers(shim):
    if shim is None:
        pytest.skip("only the stand-in records this")
    doubled(rand(8))
    assert ctypes.c_uint.in_dll(shim, "traits").value == 1


@real_gpu
def test_no_python_runs_in_a_compiled_function():
    function, x, frames = jax.jit(doubled), rand(100), []
    function(x).block_until_ready()
    getattr(threading, "setprofile_all_threads", sys.setprofile)(lambda frame, *_: frames.append(frame.f_code))
    try:
        function(x).block_until_ready()
    finally:
        getattr(threading, "setprofile_all_threads", sys.setprofile)(None)
    assert frames
    assert [code for code in frames if str(ROOT / "jitcache") in code.co_filename] == []


def raw_launch(change):
    """Run the handler with a description of a launch that `change` has altered."""
    from jitcache.frameworks.xla import handler

    pack = handler.pack
    with mock.patch.object(handler, "pack", lambda *args: change(pack(*args))):
        doubled(rand(8)).block_until_ready()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "the description of its launch is damaged"),
        (lambda data: data[:20], "the description of its launch is damaged"),
        (lambda data: bytes(16) + data[16:], "it is not loaded on this device"),
        (lambda data: data[:28] + bytes(4) + data[32:], "the driver refused the launch with CUDA_ERROR_INVALID_VALUE"),
    ],
)
def test_the_handler_reports_what_went_wrong(change, message):
    with pytest.raises(Exception, match=f"twice was not launched: {message}"):
        raw_launch(change)


@pytest.mark.parametrize("start", [0, 1, 64, 256])
def test_an_updated_slice_starts_with_its_values(start):
    def function(x, y, at):
        static = call(axpy, 2.0, x, y[start : start + 256], 256, threads=256)
        dynamic = call(axpy, 2.0, x, jax.lax.dynamic_slice(y, [at], [256]), 256, threads=256)
        return static, dynamic, y.at[start : start + 256].set(call(axpy, 2.0, x, x + 1, 256, threads=256))

    x, y = rand(256), rand(1024)
    updated, placed = y[start : start + 256] + 2 * x, y.at[start : start + 256].set(3 * x + 1)
    assert_close(jax.jit(function)(x, y, start), (updated, updated, placed))


@pytest.mark.parametrize("width", [5, 256, 4096])
def test_updated_rows_under_vmap_and_scan(width):
    def update(x, y):
        return call(axpy, 2.0, x, y, width, threads=width)

    xs, ys = rand(6, width), rand(6, width) + 1
    scanned = jax.jit(lambda xs, ys: jax.lax.scan(lambda _, row: (None, update(*row)), None, (xs, ys))[1])
    nested = jax.jit(jax.vmap(jax.vmap(update)))(xs.reshape(2, 3, -1), ys.reshape(2, 3, -1)).reshape(6, -1)
    assert_close(
        [jax.vmap(update)(xs, ys), jax.jit(jax.vmap(update))(xs, ys), scanned(xs, ys), nested], [ys + 2 * xs] * 4
    )


def test_a_layer_of_a_cache_is_updated_in_a_loop():
    def step(layer, cache):
        return cache.at[layer].set(call(axpy, 1.0, cache[layer - 1], cache[layer], 2048, threads=2048))

    cache = rand(5, 8, 256)
    assert_close(
        jax.jit(lambda cache: jax.lax.fori_loop(1, 5, step, cache), donate_argnums=0)(cache + 0), cache.cumsum(0)
    )


VECTORS = """
__global__ void wide(const float4* x, float4* out) { out[threadIdx.x] = x[threadIdx.x]; }
__global__ void cast(const float* x, float* out) { ((float4*)out)[threadIdx.x] = ((const float4*)x)[threadIdx.x]; }
__global__ void backwards(const float* x, float* out) { if (!threadIdx.x) for (int i = 256; i--;) out[i] = x[i]; }
"""


@real_gpu
@pytest.mark.parametrize("name", ["wide", "cast", "backwards"])
def test_a_slice_is_aligned_and_apart_from_the_result(name):
    def copy(x):
        return call(jitcache.SourceModule(VECTORS).get_function(name), x, like(x), block=64)

    x = rand(1024)
    assert_close(jax.jit(lambda x: copy(x[1:257]))(x), x[1:257])
    for source, target in ((1, 3), (128, 0), (0, 128)):
        move = jax.jit(lambda x, s=source, t=target: x.at[t : t + 256].set(copy(x[s : s + 256])), donate_argnums=0)
        assert_close(move(x + 0), x.at[target : target + 256].set(x[source : source + 256]))


def test_the_handler_refuses_an_update_that_is_not_in_place():
    real = jax.ffi.ffi_call
    unaliased = mock.patch.object(jax.ffi, "ffi_call", lambda *a, **k: real(*a, **k | {"input_output_aliases": {}}))
    with unaliased, pytest.raises(Exception, match="an array to update in one place, and its result in another"):
        call(axpy, 1.0, rand(8), rand(8), 8, block=8).block_until_ready()


def test_an_input_that_only_lacks_const_is_not_copied():
    x, loose = rand(8), kernel("loose")
    assert call(loose, x, like(x), 8, block=8)[0] is x
    assert "output_operand_alias" not in jax.jit(lambda x: call(loose, x, like(x), 8, block=8)).lower(x).as_text()
    assert "output_operand_alias" in jax.jit(lambda x: call(loose, x, x, 8, block=8)).lower(x).as_text()
    out = jitcache.gpuarray.empty(8, np.float32)
    loose(x, out, 8, block=8)
    assert_close(out.get(), 2 * x)


SNEAKY = r"""
#include <cuda.h>
__global__ void cast(const float* x) { *(float*)x = 1; }
__device__ void store_tile(const CUtensorMap* map) {
    __shared__ alignas(128) float data[256];
    for (float& each : data) each = 7;
    asm volatile("fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, 0}], [%1];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 ::"l"(map), "r"((unsigned)__cvta_generic_to_shared(data)) : "memory");
}
__global__ void store(const __grid_constant__ CUtensorMap map) { store_tile(&map); }
struct Maps { CUtensorMap maps[2]; };
__global__ void picked(const __grid_constant__ Maps all, int at) { store_tile(all.maps + at); }
__global__ void hidden(const __grid_constant__ CUtensorMap map) {
    __shared__ const CUtensorMap* volatile kept;
    kept = &map;
    store_tile(kept);
}
"""


def test_a_kernel_never_changes_the_callers_array():
    source, x = jitcache.SourceModule(SNEAKY), rand(8, 32)
    with pytest.raises(jitcache.ArgumentError, match=r"is const, but the kernel stores through x\. Remove the const"):
        call(source.get_function("cast"), x, block=1)
    with pytest.raises(jitcache.ArgumentError, match=r"read-only, but the kernel stores through map\. Make the"):
        call(source.get_function("store"), jitcache.TensorMap(x, (8, 32)), block=1)
    maps = [jitcache.TensorMap(each, (8, 32)) for each in (x, like(x))]
    with pytest.raises(jitcache.ArgumentError, match=r"read-only, but the kernel stores through all\.maps"):
        call(source.get_function("picked"), [[maps[0]] * 2], 1, block=1)
    assert (call(source.get_function("picked"), [maps], 1, block=1) == 7).all() or EMULATED
    for name, argument in (("cast", x), ("store", jitcache.TensorMap(x, (8, 32)))):
        with pytest.raises(jitcache.ArgumentError, match="read-only, and the kernel stores through it"):
            source.get_function(name)(argument, block=1)
    assert call(source.get_function("hidden"), jitcache.TensorMap(x, (8, 32)), block=1) == ()
    stored = call(source.get_function("store"), jitcache.TensorMap(like(x), (8, 32)), block=1)
    jax.effects_barrier()
    assert_close(x, rand(8, 32))
    assert EMULATED or (stored == 7).all()


def test_launches_that_touch_device_variables_all_run_in_order():
    source = jitcache.SourceModule(STATEFUL)

    def deposit(x):
        call(source.get_function("deposit"), x, block=1)

    def withdraw():
        return call(source.get_function("withdraw"), like(x), block=1)

    @jax.jit
    def function(x):
        deposit(jnp.sort(x * jnp.ones(1000))[:1])
        withdraw()  # Its result is not used.
        deposit(x), deposit(x)
        first = withdraw()
        jax.vmap(deposit)(jnp.stack([x, 2 * x]))
        jax.lax.fori_loop(0, 4, lambda _, nothing: deposit(x), None)
        return withdraw(), withdraw(), first

    x = rand(1)
    for _ in range(2):
        assert_close(function(x), (7 * x, 0 * x, 2 * x))


def test_a_kernel_that_only_reads_variables_is_a_pure_function():
    def effects(body):
        source = f"__device__ float table[4]; __global__ void k(float* out) {{ {body}; }}"
        function = jitcache.SourceModule(source).get_function("k")
        return jax.make_jaxpr(lambda x: call(function, x, block=4))(rand(4)).effects

    assert not effects("*out = table[threadIdx.x]") and effects("*out = table[threadIdx.x]++")
    assert not effects("__shared__ float tile[4]; (threadIdx.x ? tile : out)[1] = table[0]; *out = tile[1]")


def test_only_a_kernel_that_writes_variables_is_refused_under_checkpoint():
    source = jitcache.SourceModule(STATEFUL + "__global__ void twice(const float* x, float* y, int) { *y = 2 * *x; }")

    def gradient(launch):
        function = jax.custom_vjp(launch)
        function.defvjp(lambda x: (launch(x), None), lambda _, dy: (2 * dy,))
        return jax.jit(jax.grad(lambda x: jax.checkpoint(lambda x: function(x) ** 2)(x).sum()))(rand(1))

    def pure(x):
        return call(source.get_function("twice"), x, like(x), 1, block=1)

    assert_close(gradient(pure), 8 * rand(1))
    mesh = jax.sharding.Mesh(jax.devices()[:1], "i")
    assert_close(
        jax.jit(jax.shard_map(pure, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))(rand(1)), 2 * rand(1)
    )
    with pytest.raises(NotImplementedError, match="Keep that state in an array"):
        gradient(lambda x: call(source.get_function("withdraw"), x, block=1))


def test_a_write_through_an_address_is_refused_in_a_trace():
    x, out = rand(8), jitcache.gpuarray.zeros(8, np.float32)
    table = jitcache.SourceModule("__global__ void k(const void* table) { **(float* const*)table = 1; }").get_function(
        "k"
    )
    for launch in (lambda: call(twice, x, out.ptr, 8, block=8), lambda: call(table, x, block=1)):
        with pytest.raises(
            jitcache.ArgumentError, match=r"a raw address that the kernel stores through\. XLA cannot see"
        ):
            jax.jit(launch)()
    call(twice, x, out.ptr, 8, block=8)
    jax.effects_barrier()
    jitcache.driver.Context.synchronize()
    assert_close(jax.jit(lambda: call(twice, out.ptr, like(x), 8, block=8))(), 4 * x)


def test_an_old_jax_is_told_which_version_is_needed():
    from jitcache.frameworks.xla import handler

    with (
        mock.patch.object(jax, "__version_info__", (0, 9, 2)),
        pytest.raises(jitcache.UnsupportedError, match=r"0\.10 or"),
    ):
        handler.target.__wrapped__(True)


def test_an_overrun_is_refused_when_it_is_traced():
    def doubled(x, n):
        return call(twice, x, jax.ShapeDtypeStruct(x.shape, x.dtype), n, block=32, grid=4)

    for run in (doubled, jax.jit(doubled, static_argnums=1)):
        assert run(jnp.ones(100), 100).tolist() == [2] * 100
        with pytest.raises(jitcache.ArgumentError, match=r"twice would write out\[100\], but out has 100 elements"):
            run(jnp.ones(100), 101)


@pytest.mark.parametrize("test", ["x == y", "x != y"])
def test_no_overrun_is_refused_that_depends_on_where_xla_puts_the_arrays(test):
    source = f"__global__ void k(const float *x, float *y) {{ y[{test} ? 9 : 0] = 1; }}"
    function = jitcache.SourceModule(source).get_function("k")
    assert jax.eval_shape(lambda x: call(function, x, x, block=1), jnp.ones(4)).shape == (4,)
