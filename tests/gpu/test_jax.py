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
from standin.emulated import EMULATED, STATEFUL, child, edited, kernel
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
    ctypes.c_void_p.in_dll(library, "handler").value = address_in(_fast.xla_handler(), None)
    ctypes.c_void_p.in_dll(library, "context").value = jitcache.driver.Context.get_current().handle
    with mock.patch.object(_fast, "xla_handler", lambda: jax.ffi.pycapsule(library.with_stream)):
        handler.target()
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
