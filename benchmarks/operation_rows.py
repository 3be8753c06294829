"""What `operations.py` times: the rows, the objects that their statements use, and the public names that have no row.

Everything here is text, so the table can be read and checked with no GPU and no peer.
"""

import ast
import importlib
import re
from typing import NamedTuple

import numpy as np

TOOLS = ("jitcache", "pycuda", "torch", "cupy")
#: The sizes of a row, in float32 elements. Copies of pageable host memory are timed at 32 MB and 256 MB too.
SMALL, LARGE, LARGE_COPY = 1 << 10, 1 << 24, 1 << 23
ONCE, BOTH, COPIES = (SMALL,), (SMALL, LARGE), (SMALL, LARGE_COPY, LARGE, 1 << 26)
SAME = "the statement of jitcache"
SOURCE = """
extern "C" __global__ void twice(const float *x, float *out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}
extern "C" __global__ void negate(float *x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = -x[i];
}
__constant__ float taps[16];"""
GEOMETRY = "count, block=block, grid=grid"


class Row(NamedTuple):
    """One job, as a statement for each tool that can do it. A leading `with x: ` is entered outside the timing."""

    jitcache: str
    torch: str | None = None
    cupy: str | None = None
    sizes: tuple[int, ...] = BOTH
    pycuda: str | None = SAME

    @property
    def name(self):
        return re.sub(r"\b(gpuarray|drv)\.", "", self.jitcache.replace(f", {GEOMETRY}", ""))

    def statement(self, tool):
        return self.jitcache if getattr(self, tool) == SAME else getattr(self, tool)


def alike(*statements, **options):
    """Rows that every tool spells in the same way."""
    return [Row(statement, SAME, SAME, **options) for statement in statements]


def function(module, name, arguments, torch=None, cupy=None):
    """The row of a function that torch and CuPy have too, under the same name unless another is given."""
    return Row(
        f"{module}.{name}({arguments})", f"torch.{torch or name}({arguments})", f"cupy.{cupy or name}({arguments})"
    )


def launch(arguments, cupy=None, sizes=ONCE, pycuda=SAME):
    """The row of a launch of `twice`. The peers are given its arguments in the form that they accept."""
    ours, theirs = (f"twice({each}, {GEOMETRY})" for each in (arguments, pycuda))
    raw = f"twice(grid, block, ({cupy or arguments}, count))"
    return Row(ours, None, raw, sizes, pycuda if pycuda in (SAME, None) else theirs)


def memsets(bits):
    """The rows of the four fills of one width. A peer fills an array, or the left part of each of its rows."""
    line, plane = f"7, nbytes // {bits // 8}", "pitch, 7, mid, side"
    for kind, arguments, view in (("d", line, f"plane{bits}"), ("d2d", plane, f"left{bits}")):
        peers = f"{view}.fill_(7)", f"{view}.fill(7)"
        yield Row(f"drv.memset_{kind}{bits}(dst, {arguments})", *peers)
        queued = f"drv.memset_{kind}{bits}_async(sdst, {arguments}, stream)"
        yield Row(queued, *(f"with current: {each}" for each in peers), ONCE)


OTHER_GENERATORS = {
    name.lower(): f"curandom.{name}RandomNumberGenerator"
    for name in ("MRG32k3a", "Sobol32", "Sobol64", "ScrambledSobol32", "ScrambledSobol64")
}

# Graphs come first and JAX's arrays last, because XLA's polling thread can end a capture.
ROWS = [
    *(Row(f"graph{k}.replay()", SAME, f"graph{k}.launch()", ONCE, None) for k in (1, 50)),
    *(
        Row(f"graph{k}.replay(stream)", f"with current: graph{k}.replay()", f"graph{k}.launch(stream)", ONCE, None)
        for k in (1, 50)
    ),
    # A module's variable. The peers are spared looking it up.
    Row("module.variables['taps'] = taps", None, "on_taps.set(taps)", ONCE, "drv.memcpy_htod(taps_at, taps)"),
    Row("module.variables['taps']", None, "on_taps.get()", ONCE, "drv.from_device(taps_at, 16, f32)"),
    # Operators.
    *alike("a + b", "a - b", "a * b", "a / b", "a ** b", "a + 1.5", "a * 1.5", "1.5 / a", "a ** 2", "-a", "abs(a)"),
    *alike("u += b", "u -= b", "u *= one", "u /= one", "u += 1.5", "u *= -1.0", "a < b", "a == b", "a > 0.5"),
    *alike("a + scalar", "2 * a + b * b", "doubles + doubles", "ints + ints", "ints * 3", "a + doubles", "z * z"),
    # Indexing. PyCUDA has no arithmetic on strided arrays, and its copy keeps their order.
    *alike("a[1:100]", "a[3]", "m[3]", "m[3, 5]", "m[1:9, 2:7]", "a[next(places)]", "c[3] = 1.5", sizes=ONCE),
    *alike("i = next(places); a[i : i + 8]", "m.T", "a.reshape(side, side)", "m.ravel()", "row.squeeze()", sizes=ONCE),
    *alike("c[:half] = 1.5", "c[:half] = a[half:]", "canvas[:, :mid] = m[:, mid:]"),
    *alike("a[::2] + b[::2]", "m[:, :mid] * 1.5", "m + m.T", "c[::2] = 1.5", pycuda=None),
    Row("m.T.copy(order='C')", "m.T.contiguous()", SAME, pycuda=None),
    Row("m.transpose()", "m.t()", SAME, ONCE),
    Row("gpuarray.transpose(m)", "torch.t(m)", "cupy.transpose(m)", ONCE),
    Row("gpuarray.reshape(a, (side, side))", "torch.reshape(a, (side, side))", "cupy.reshape(a, (side, side))", ONCE),
    Row("a.view(i32)", SAME, SAME, ONCE),
    Row("lent.ptr", "lent.data_ptr()", "lent.data.ptr", ONCE),
    Row("lent.__cuda_array_interface__", SAME, SAME, ONCE),
    Row("lent.__dlpack__()", SAME, SAME, ONCE, None),
    Row("gpuarray.splay(n)", sizes=ONCE),
    # New arrays.
    Row("gpuarray.GPUArray(n, f32)", "torch.empty(n, dtype=f32, device=gpu)", "cupy.ndarray(n, f32)", ONCE),
    *(
        Row(f"gpuarray.{name}(n, {kind})", f"torch.{name}(n, dtype={kind}, device=gpu)", f"cupy.{name}(n, {kind})")
        for name, kind in (("empty", "f32"), ("zeros", "f32"), ("ones", "f32"), ("ones", "f64"))
    ),
    *(function("gpuarray", f"{name}_like", "a") for name in ("empty", "zeros", "ones")),
    Row("gpuarray.arange(n, dtype=f32)", "torch.arange(n, dtype=f32, device=gpu)", "cupy.arange(n, dtype=f32)"),
    *(Row(f"{name}.fill(3)", f"{name}.fill_(3)", SAME) for name in ("c", "doubles", "ints")),
    Row("a.copy()", "a.clone()", SAME),
    Row("a.astype(f64)", "a.to(f64)", SAME),
    Row("a.reverse()", "a.flip(0)", "a[::-1].copy()"),
    Row("a.mul_add(2, b, 3)", "(2 * a).add_(b, alpha=3)", "2 * a + 3 * b"),
    *(Row(f"z.{part}", f"z.{part}.clone()", f"z.{part}.copy()") for part in ("real", "imag")),
    Row("z.conj()", "z.conj_physical()", SAME),
    # Functions of arrays. PyCUDA's gathers need texture references, which CUDA 12 removed.
    *(function("gpuarray", name, "(a, b)") for name in ("concatenate", "stack")),
    *(function("gpuarray", name, "a, b") for name in ("maximum", "minimum", "logical_and", "logical_or")),
    function("gpuarray", "logical_not", "a"),
    function("gpuarray", "where", "mask, a, b"),
    Row("gpuarray.if_positive(a, b, one)", "torch.where(a > 0, b, one)", "cupy.where(a > 0, b, one)"),
    Row("gpuarray.take(a, index)", "a.index_select(0, index)", "a.take(index)", pycuda=None),
    Row("gpuarray.multi_take([a, b], index)", "a[index], b[index]", "a.take(index), b.take(index)", pycuda=None),
    Row("gpuarray.multi_put([a], index, out=[c])", "c[index] = a", "c.put(index, a)"),
    Row(
        "gpuarray.multi_take_put([a], index, index, out=[c])",
        "c[index] = a[index]",
        "c.put(index, a.take(index))",
        pycuda=None,
    ),
    # Reductions.
    *(Row(f"gpuarray.{name}(a)", f"a.{name}()", f"a.{name}()") for name in ("sum", "max", "min", "any", "all")),
    *(Row(f"gpuarray.sum({name})", f"{name}.sum()", f"{name}.sum()") for name in ("doubles", "ints")),
    *alike("a.any()", "a.all()", sizes=ONCE),
    Row("gpuarray.dot(a, b)", "a.dot(b)", "a.dot(b)"),
    Row("gpuarray.max(a).get()", "a.max().item()", "a.max().get()"),
    *(
        Row(f"gpuarray.subset_{name}(index, a)", f"a.index_select(0, index).{name}()", f"a.take(index).{name}()")
        for name in ("sum", "max", "min")
    ),
    Row("gpuarray.subset_dot(index, a, b)", "a[index].dot(b[index])", "a.take(index).dot(b.take(index))"),
    # cumath.
    *(function("cumath", name, "a") for name in ("ceil", "floor", "exp", "log", "log10", "sqrt", "frexp")),
    *(function("cumath", name, "a") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    *(function("cumath", f"a{name}", "a", cupy=f"arc{name}") for name in ("sin", "cos", "tan")),
    function("cumath", "fabs", "a", "abs", "abs"),
    function("cumath", "fmod", "a, b"),
    function("cumath", "exp", "a, out=c"),
    Row("cumath.ldexp(a, one)", "torch.ldexp(a, ints)", "cupy.ldexp(a, ints)"),
    Row("cumath.modf(a)", "a.frac(), a.trunc()", "cupy.modf(a)"),
    # Generated kernels.
    Row("axpy(2.0, a, b, c)", "torch.add(b, a, alpha=2.0, out=c)", SAME),
    Row("axpy(2.0, sa, sa, sc, stream=stream)", None, "with current: axpy(2.0, sa, sa, sc)", ONCE),
    Row("squares(a)", "a.dot(a)", SAME),
    Row("inclusive(a, c)", "torch.cumsum(a, 0, out=c)", "cupy.cumsum(a, out=c)"),
    Row(
        "exclusive(a, c)",
        "c[:1].zero_(); torch.cumsum(a[:-1], 0, out=c[1:])",
        "c[:1].fill(0); cupy.cumsum(a[:-1], out=c[1:])",
    ),
    Row("memoized()", None, SAME, ONCE),
    # Random numbers. PyCUDA compiles its other generators for too long to be timed here.
    Row("curandom.rand(n)", "torch.rand(n, device=gpu)", "cupy.random.random(n, f32)"),
    Row("xorwow.gen_uniform(n, f32)", "torch.rand(n, device=gpu)", "cupy.random.random(n, f32)"),
    Row("xorwow.gen_normal(n, f32)", "torch.randn(n, device=gpu)", "cupy.random.standard_normal(n, f32)"),
    Row(
        "xorwow.gen_log_normal(n, f32, 0.0, 1.0)",
        "torch.empty(n, device=gpu).log_normal_(0.0, 1.0)",
        "cupy.random.lognormal(0.0, 1.0, n, f32)",
    ),
    Row("xorwow.gen_poisson(n, np.uint32, 1.0)", "torch.poisson(one)", "cupy.random.poisson(1.0, n, i32)"),
    Row("xorwow.fill_uniform(c)", "c.uniform_()", "xorwow.random(n, f32, out=c)"),
    Row("xorwow.fill_normal(c)", "c.normal_()", "xorwow.standard_normal(n, f32, out=c)"),
    Row("xorwow.fill_log_normal(c, 0.0, 1.0)", "c.log_normal_(0.0, 1.0)"),
    Row("xorwow.fill_poisson(unsigned, 1.0)"),
    # In the next two, PyCUDA moves only the first block's generators, which is not the same job.
    Row("xorwow.call_skip_ahead(1)", sizes=ONCE, pycuda=None),
    Row("xorwow.call_skip_ahead_array(skips)", sizes=ONCE, pycuda=None),
    Row("xorwow.call_skip_ahead_sequence(1)", sizes=ONCE),
    Row("xorwow.call_skip_ahead_sequence_array(skips)", sizes=ONCE),
    Row("mrg32k3a.call_skip_ahead_subsequence(1)", sizes=ONCE, pycuda=None),
    Row("mrg32k3a.call_skip_ahead_subsequence_array(skips)", sizes=ONCE, pycuda=None),
    Row("mrg32k3a.fill_uniform(c)", None, "mrg32k3a.random(n, f32, out=c)", pycuda=None),
    *(Row(f"{name}.fill_uniform(c)", pycuda=None) for name in OTHER_GENERATORS if "sobol" in name),
    # Memory straight from the driver, which torch never gives, and then from pools.
    Row("drv.mem_alloc(nbytes)", None, "cupy.cuda.Memory(nbytes)"),
    Row("drv.mem_alloc(nbytes).free()", None, "runtime.free(runtime.malloc(nbytes))", ONCE),
    Row("drv.mem_alloc_like(host)", None, "cupy.cuda.Memory(host.nbytes)", ONCE),
    Row("drv.mem_alloc_pitch(pitch, side, 4)", sizes=ONCE),
    Row("drv.mem_get_info()", "torch.cuda.mem_get_info()", "runtime.memGetInfo()", ONCE),
    Row("drv.mem_get_address_range(src)", sizes=ONCE),
    *(
        Row(f"drv.{kind}_{name}({arguments}{flags})", sizes=ONCE)
        for kind, flags in (("pagelocked", ""), ("aligned", ""), ("managed", ", mem_flags=everywhere"))
        for name, arguments in (
            ("empty", "n, f32"),
            ("zeros", "n, f32"),
            ("empty_like", "host"),
            ("zeros_like", "host"),
        )
    ),
    # PyCUDA 2026.1 raises SystemError in the next one.
    Row("drv.register_host_memory(aligned).base.unregister()", sizes=ONCE, pycuda=None),
    Row("pool.allocate(nbytes)", "torch.empty(n, device=gpu)", "pool.malloc(nbytes)"),
    Row("pool.allocate(nbytes).free()", "torch.empty(n, device=gpu)", "pool.malloc(nbytes)", ONCE),
    Row("pool.allocate(nbytes); pool.free_held()", None, "pool.malloc(nbytes); pool.free_all_blocks()", ONCE),
    Row("gpuarray.empty(n, f32, pool.allocate)", "torch.empty(n, device=gpu)", "cupy.empty(n, f32)"),
    Row("pooled + pooled", "a + a", "a + a"),
    Row("host_pool.allocate((n,), f32)", "torch.empty(n, pin_memory=True)", "cupyx.empty_pinned(n, f32)"),
    Row("host_pool.allocate((n,), f32); host_pool.free_held()", sizes=ONCE),
    # Copies.
    Row("gpuarray.to_gpu(host)", "torch.from_numpy(host).cuda()", "cupy.asarray(host)", COPIES),
    Row("a.get()", "a.cpu().numpy()", SAME, COPIES),
    Row("a.get(result)", "result_tensor.copy_(a)", "a.get(out=result)", COPIES),
    Row("c.set(host)", "c.copy_(host_tensor)", SAME, COPIES),
    Row("drv.memcpy_htod(dst, host)", "c.copy_(host_tensor)", "c.data.copy_from_host(host_at, nbytes)", COPIES),
    Row("drv.memcpy_dtoh(result, src)", "result_tensor.copy_(a)", "a.data.copy_to_host(result_at, nbytes)", COPIES),
    Row("drv.to_device(host)", "torch.from_numpy(host).cuda()", "cupy.asarray(host)"),
    Row("drv.from_device(src, n, f32)", "a.cpu().numpy()", "a.get()"),
    Row("drv.from_device_like(src, host)", "a.cpu().numpy()", "a.get()", ONCE),
    Row("m[:, :mid].get()", "m[:, :mid].cpu().numpy()", SAME),
    Row("scalar.item()", SAME, SAME, ONCE, "scalar.get().item()"),
    Row("drv.memcpy_htod(dst, pinned)", "c.copy_(pinned)", "c.data.copy_from_host(pinned_at, nbytes)"),
    Row("drv.memcpy_dtoh(pinned, src)", "pinned.copy_(a)", "a.data.copy_to_host(pinned_at, nbytes)"),
    Row("drv.memcpy_dtod(dst, src, nbytes)", "c.copy_(a)", "c.data.copy_from_device(a.data, nbytes)"),
    Row("copy2d(aligned=True)", "canvas[:, :mid] = m[:, :mid]", "canvas[:, :mid] = m[:, :mid]"),
    Row("copy3d()", "canvas[:, :mid] = m[:, :mid]", "canvas[:, :mid] = m[:, :mid]"),
    Row(
        "gpuarray.to_gpu_async(pinned, stream=stream)",
        "with current: pinned.cuda(non_blocking=True)",
        "with current: cupy.asarray(pinned)",
    ),
    Row("sc.set_async(pinned, stream)", "with current: sc.copy_(pinned, True)", "sc.set(pinned, stream)"),
    Row(
        "sa.get_async(stream, pinned)",
        "with current: pinned.copy_(sa, True)",
        "sa.get(stream, out=pinned, blocking=False)",
    ),
    Row(
        "drv.memcpy_htod_async(sdst, pinned, stream)",
        "with current: sc.copy_(pinned, True)",
        "sc.data.copy_from_host_async(pinned_at, nbytes, stream)",
    ),
    Row(
        "drv.memcpy_dtoh_async(pinned, ssrc, stream)",
        "with current: pinned.copy_(sa, True)",
        "sa.data.copy_to_host_async(pinned_at, nbytes, stream)",
    ),
    Row(
        "drv.memcpy_dtod_async(sdst, ssrc, nbytes, stream)",
        "with current: sc.copy_(sa)",
        "sc.data.copy_from_device_async(sa.data, nbytes, stream)",
    ),
    *(row for bits in (8, 16, 32) for row in memsets(bits)),
    # CUDA arrays. PyCUDA exports two of their copies under other names.
    Row("drv.Array(descriptor).free()", sizes=ONCE),
    Row("drv.np_to_array(matrix, 'C')"),
    Row("drv.gpuarray_to_array(m, 'C')"),
    Row("drv.matrix_to_array(matrix, 'C')", sizes=ONCE),
    Row("drv.make_multichannel_2d_array(matrix.reshape(side, -1, 4), 'C')", sizes=ONCE),
    Row("drv.memcpy_htoa(line, 0, host)", sizes=ONCE, pycuda="drv.py_memcpy_htoa(line, 0, host)"),
    Row("drv.memcpy_atoh(result, line, 0)", sizes=ONCE, pycuda="drv.py_memcpy_atoh(result, line, 0)"),
    Row("drv.memcpy_dtoa(line, 0, src, nbytes)", sizes=ONCE),
    Row("drv.memcpy_atod(dst, line, 0, nbytes)", sizes=ONCE),
    Row("drv.memcpy_atoa(other_line, 0, line, 0, nbytes)", sizes=ONCE),
    # Streams, events and the context.
    Row("drv.Stream()", "torch.cuda.Stream()", "cupy.cuda.Stream()", ONCE),
    Row("drv.Event().record()", "torch.cuda.Event(enable_timing=True).record()", "cupy.cuda.Event().record()", ONCE),
    *alike("stream.synchronize()", "event.record()", "event.record(stream)", "end.synchronize()", sizes=ONCE),
    Row("stream.is_done()", "stream.query()", "stream.done", ONCE),
    Row("stream.wait_for_event(end)", "stream.wait_event(end)", "stream.wait_event(end)", ONCE),
    Row("end.query()", SAME, "end.done", ONCE),
    *(
        Row(ours, "start.elapsed_time(end)", "cupy.cuda.get_elapsed_time(start, end)", ONCE)
        for ours in ("end.time_since(start)", "start.time_till(end)")
    ),
    Row("drv.Context.synchronize()", "torch.cuda.synchronize()", "runtime.deviceSynchronize()", ONCE),
    Row("drv.Context.get_device()", "torch.cuda.current_device()", "cupy.cuda.Device()", ONCE),
    Row("drv.Context.get_current()", sizes=ONCE),
    Row("context.push(); context.pop()", sizes=ONCE),
    Row("device.get_attribute(warp_size)", None, "runtime.deviceGetAttribute(runtime.cudaDevAttrWarpSize, 0)", ONCE),
    # Launches.
    Row("module.get_function('twice')", None, SAME, ONCE),
    launch("a, c", sizes=BOTH),
    launch("src, dst", "a, c"),
    launch("jitcache.Strided(a), c", "a, c", pycuda=None),
    Row(f"twice(sa, sc, {GEOMETRY}, stream=stream)", None, "with current: twice(grid, block, (sa, sc, count))", ONCE),
    Row("prepared.prepared_call(grid, block, src, dst, n)", None, "twice(grid, block, (a, c, count))", ONCE),
    Row(
        "prepared.prepared_async_call(grid, block, stream, ssrc, sdst, n)",
        None,
        "with current: twice(grid, block, (sa, sc, count))",
        ONCE,
    ),
    Row("prepared.prepared_timed_call(grid, block, src, dst, n)()", sizes=ONCE),
    launch("drv.In(host), c", "cupy.asarray(host), c", COPIES),
    Row(
        f"twice(a, drv.Out(result), {GEOMETRY})",
        None,
        "t = cupy.empty(n, f32); twice(grid, block, (a, t, count)); t.get(out=result)",
        COPIES,
    ),
    Row(
        f"negate(drv.InOut(result), {GEOMETRY})",
        None,
        "t = cupy.asarray(result); negate(grid, block, (t, count)); t.get(out=result)",
        COPIES,
    ),
    launch("dlpack_a, c", "cupy.from_dlpack(dlpack_a), c", pycuda="cupy.from_dlpack(dlpack_a), c"),
    launch("numba_a, numba_c", "cupy.asarray(numba_a), cupy.asarray(numba_c)"),
    launch("jax_a, c", "cupy.from_dlpack(jax_a), c"),
]


class OnlyDLPack:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def with_fields(item, **fields):
    for name, value in fields.items():
        setattr(item, name, value)
    return item


def left_half(copy, src, dst, side, **fields):
    """Make a pitched copy move the left half of a square of floats."""
    copy.set_src_device(src)
    copy.set_dst_device(dst)
    return with_fields(copy, src_pitch=4 * side, dst_pitch=4 * side, width_in_bytes=2 * side, **fields)


def recorded(event):
    event.record()
    event.synchronize()
    return event


def captured(library, array, operations):
    """A library's graph of so many additions in place. The caller keeps the array alive."""

    def add(target, times):
        for _ in range(times):
            target += 1.5

    add(array, 1)  # The kernel is loaded before the capture.
    if library.__name__ == "jitcache":
        with library.Graph() as graph:
            add(array, operations)
    elif library.__name__ == "torch":
        with library.cuda.graph(graph := library.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            add(array, operations)
    else:
        with library.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                add(array, operations)
            finally:
                graph = stream.end_capture()
    return graph


#: The names that any statement or recipe may use, besides `n`, which is the row's size.
HELPERS = {"np": np, "load": importlib.import_module, "SOURCE": SOURCE} | {
    each.__name__: each for each in (OnlyDLPack, with_fields, left_half, recorded, captured)
}
#: How to make each object that all the tools share. An object is made when a row first uses it.
SHARED = {
    **{name: f"load('{name}')" for name in ("jitcache", "torch", "cupy", "cupyx", "itertools")},
    "nbytes": "4 * n",
    "half": "n // 2",
    "side": "int(n**0.5)",
    "mid": "side // 2",
    "pitch": "4 * side",
    "count": "np.int32(n)",
    "block": "256, 1, 1",
    "grid": "n // 256, 1",
    "places": "itertools.cycle(range(1000))",
    "host": "np.tile(np.random.default_rng(0).uniform(0.1, 0.9, 1024).astype('f'), n // 1024)",
    "result": "host.copy()",
    "matrix": "host.reshape(side, side)",
    "permutation": "np.arange(n, dtype='I') * 7919 & n - 1",
    **{f"{name}_at": f"{name}.ctypes.data" for name in ("host", "result")},
    **{f"{name}_tensor": f"torch.from_numpy({name})" for name in ("host", "result")},
    "dlpack_a": "OnlyDLPack(cupy.asarray(host))",
    "jax_a": "load('jax.numpy').asarray(host).block_until_ready()",
    **dict.fromkeys(("numba_a", "numba_c"), "load('numba.cuda').to_device(host)"),
}
# An array remembers the streams that used it and whether it was exported, so such rows have arrays of their own.
_ARRAYS = {
    **dict.fromkeys(("a", "c", "u", "sa", "sc", "lent", "counter"), "upload(host)"),
    **dict.fromkeys(("m", "canvas"), "upload(matrix)"),
    "b": "upload(1 - host)",
    "one": "upload(np.ones(n, 'f'))",
    "row": "a.reshape(1, n)",
    "scalar": "upload(np.array(1.5, 'f'))",
    "doubles": "upload(host.astype('d'))",
    "ints": "upload(np.ones(n, 'i'))",
    "z": "upload(host.astype('F'))",
    "mask": "upload(host > 0.5)",
    "index": "upload(permutation.view('i'))",
    **{f"plane{bits}": f"upload(matrix.view('i{bits // 8}'))" for bits in (8, 16, 32)},
    **{f"left{bits}": f"plane{bits}[:, :mid]" for bits in (8, 16, 32)},
    **{f"graph{k}": f"captured(library, counter, {k})" for k in (1, 50)},
    "taps": "np.ones(16, np.float32)",
    "f32": "np.float32",
    "f64": "np.float64",
    "i32": "np.int32",
    "event": "new_event()",
    "start": "recorded(new_event())",
    "end": "start and recorded(new_event())",
    **{name: f"module.get_function('{name}')" for name in ("twice", "negate")},
}


def _like_pycuda(package):
    modules = ("gpuarray", "cumath", "curandom", "tools", "elementwise", "reduction", "scan", "compiler")
    return {
        **_ARRAYS,
        **{name: f"context and load('{package}.{name}')" for name in modules},
        "context": f"load('{package}.autoprimaryctx').context",
        "drv": f"context and load('{package}.driver')",
        "library": package,
        "device": "drv.Context.get_device()",
        "warp_size": "drv.device_attribute.WARP_SIZE",
        "everywhere": "drv.mem_attach_flags.GLOBAL",
        "upload": "gpuarray.to_gpu",
        "new_event": "drv.Event",
        "stream": "drv.Stream()",
        **dict.fromkeys(("src", "ssrc"), "drv.to_device(host)"),
        **dict.fromkeys(("dst", "sdst"), "drv.mem_alloc(nbytes)"),
        "pinned": "drv.pagelocked_zeros(n, f32)",
        "aligned": "drv.aligned_zeros(n, f32)",
        "pool": "tools.DeviceMemoryPool()",
        "host_pool": "tools.PageLockedMemoryPool()",
        "pooled": "gpuarray.to_gpu(host, pool.allocate)",
        "copy2d": "left_half(drv.Memcpy2D(), src, dst, side, height=side)",
        "copy3d": "left_half(drv.Memcpy3D(), src, dst, side, height=mid, src_height=mid, dst_height=mid, depth=2)",
        "descriptor": "with_fields(drv.ArrayDescriptor(), width=n, height=0, format=floats, num_channels=1)",
        "floats": "drv.array_format.FLOAT",
        **dict.fromkeys(("line", "other_line"), "drv.Array(descriptor)"),
        "module": "compiler.SourceModule(SOURCE, no_extern_c=True)",
        "taps_at": "module.get_global('taps')[0]",
        "prepared": "module.get_function('twice').prepare('PPi')",
        "axpy": "elementwise.ElementwiseKernel('float s, float *x, float *y, float *z', 'z[i] = s * x[i] + y[i]')",
        "squares": "reduction.ReductionKernel(f32, '0', 'a + b', 'x[i] * x[i]', 'const float *x')",
        "inclusive": "scan.InclusiveScanKernel(f32, 'a + b')",
        "exclusive": "scan.ExclusiveScanKernel(f32, 'a + b', '0')",
        "memoized": "tools.context_dependent_memoize(lambda: 1)",
        "xorwow": "curandom.XORWOWRandomNumberGenerator()",
        **{name: f"{path}()" for name, path in OTHER_GENERATORS.items()},
        "unsigned": "gpuarray.empty(n, np.uint32)",
        "skips": "upload(np.ones(xorwow.block_count * xorwow.generators_per_block, np.uint64))",
    }


#: How each tool makes its own objects.
RECIPES = {
    "jitcache": _like_pycuda("jitcache"),
    "pycuda": _like_pycuda("pycuda"),
    "torch": {
        **_ARRAYS,
        "library": "torch",
        "gpu": "torch.device('cuda', 0)",
        "upload": "lambda array: torch.tensor(array, device=gpu)",
        "f32": "torch.float32",
        "f64": "torch.float64",
        "i32": "torch.int32",
        "new_event": "lambda: torch.cuda.Event(enable_timing=True)",
        "stream": "torch.cuda.Stream()",
        "current": "torch.cuda.stream(stream)",
        "pinned": "torch.zeros(n, pin_memory=True)",
    },
    "cupy": {
        **_ARRAYS,
        "library": "cupy",
        "runtime": "cupy.cuda.runtime",
        "upload": "cupy.array",
        "new_event": "cupy.cuda.Event",
        "stream": "cupy.cuda.Stream()",
        "current": "stream",
        "pinned": "cupyx.zeros_pinned(n, f32)",
        "pinned_at": "pinned.ctypes.data",
        "pool": "cupy.cuda.MemoryPool()",
        "module": "cupy.RawModule(code=SOURCE)",
        "on_taps": "cupy.ndarray(16, np.float32, module.get_global('taps'))",
        "axpy": "cupy.ElementwiseKernel('float32 s, float32 x, float32 y', 'float32 z', 'z = s * x + y', 'axpy')",
        "squares": "cupy.ReductionKernel('float32 x', 'float32 y', 'x * x', 'a + b', 'y = a', '0', 'squares')",
        "memoized": "cupy.memoize(for_each_device=True)(lambda: 1)",
        "xorwow": "cupy.random.Generator(cupy.random.XORWOW(0))",
        "mrg32k3a": "cupy.random.Generator(cupy.random.MRG32k3a(0))",
    },
}

#: The public name, less `jitcache.`, of the module or the class of an expression in jitcache's statements.
KINDS = {
    **{name: name for name in ("gpuarray", "cumath", "curandom")},
    **dict.fromkeys(("a", "c", "m", "z", "sa", "sc", "row", "lent", "scalar"), "gpuarray.GPUArray"),
    **dict.fromkeys(("event", "start", "end"), "driver.Event"),
    **dict.fromkeys(("graph1", "graph50"), "Graph"),
    **OTHER_GENERATORS,
    "drv": "driver",
    "jitcache.Strided": "Strided",
    "context": "driver.Context",
    "device": "driver.Device",
    "stream": "driver.Stream",
    "copy2d": "driver.Memcpy2D",
    "copy3d": "driver.Memcpy3D",
    "drv.Array(descriptor)": "driver.Array",
    "drv.mem_alloc(nbytes)": "driver.DeviceAllocation",
    "drv.register_host_memory(aligned).base": "driver.RegisteredHostMemory",
    "pool.allocate(nbytes)": "driver.PooledDeviceAllocation",
    "pool": "tools.DeviceMemoryPool",
    "host_pool": "tools.PageLockedMemoryPool",
    "memoized": "tools.context_dependent_memoize",
    "module": "SourceModule",
    "prepared": "Function",
    "axpy": "elementwise.ElementwiseKernel",
    "squares": "reduction.ReductionKernel",
    "inclusive": "scan.InclusiveScanKernel",
    "exclusive": "scan.ExclusiveScanKernel",
    "xorwow": "curandom.XORWOWRandomNumberGenerator",
}

_HOST_MEMORY = (
    r"driver\.((Aligned|Pagelocked|Pooled|)HostAllocation|HostPointer|ManagedAllocation|RegisteredHostMemory)"
)
#: Why a public name has no row, and patterns for the whole of such names, less `jitcache.`.
NOT_TIMED = {
    "It is an error or a warning.": [r"(\w+\.)?\w*(Error|Warning)(\.code)?"],
    "It is an enum, a constant or a stored attribute.": [
        r"driver\.(array3d|ctx|event|host_alloc|ipc_mem|mem_attach|mem_host_register|stream)_flags",
        r"driver\.((device|function|pointer)_attribute|jit_(fallback|input_type|option|target))",
        r"driver\.(array_format|compute_mode|func_cache|limit|memory_type|(Array|Stream)\.handle)",
        r"gpuarray\.(vec|GPUArray\.(shape|stream))|Strided\.array|Function\.(check|handle)",
        r"gpuarray\.GPUArray\.(allocator|base|dtype|flags|gpudata|itemsize|mem_size|nbytes|ndim|size|strides)",
        r"curandom\.(direction_vector_set|\w+\.(generator_bits|generators_per_block|has_box_muller|state|state_type))",
    ],
    "It is another name for something that is timed.": [
        r"In|Out|InOut|driver\.(Function|Module)|tools\.Pooled(Device|Host)Allocation|gpuarray\.GPUArray\.conjugate",
        r"elementwise\.(Scalar|Vector)Arg",
    ],
    "It only raises UnsupportedError.": [
        r"driver\.(\w+\.as_buffer|Context\.(attach|[gs]et_shared_config))",
        r"gpuarray\.GPUArray\.bind_to_texref(_ext)?|elementwise\.ElementwiseKernel\.get_texref",
        r"Function\.(launch(_grid(_async)?)?|param_set(_size|_texref|f|i)?|set_(block_shape|shared_config|shared_size))",
    ],
    "It builds or loads code, which builds.py times.": [
        r"add_bundle|build|build_many|compile|link|load|compiler\.\w+|(Artifact|(Dynamic)?(Source)?Module)(\.\w+)?",
        r"driver\.module_from_(buffer|file)|elementwise\.get_elwise_(kernel|module)",
    ],
    "It helps to write a kernel's source.": [
        r"tools\.((Argument|ScalarArg|VectorArg)(\.declarator|\.struct_char)?|dtype_to_ctype|get_arg_type|parse_c_arg)",
        r"tools\.(get_or_)?register_dtype",
    ],
    "host.py times it.": [r"Host(Module|Function)(\.\w+)?"],
    "launch.py or tuning.py times it.": [r"autotune|(Template|TensorMap|TunedKernel)(\.\w+)?|Function\.benchmark"],
    "It is a step or a result of a call that is timed.": [
        r"(In|Out|InOut|driver\.ArgumentHandler)\.(get_device_alloc|pre_call|post_call)|driver\.ArgumentHandler",
        rf"{_HOST_MEMORY}(\.as_array|\.free)?|driver\.(\w+\.get_pointer|PointerHolderBase|dtype_to_array_format)",
        r"tools\.(bitlog2|\w+Pool\.(alloc_size|bin_number))",
    ],
    "It describes a CUDA array or a pitched copy, and moves no data.": [
        r"driver\.(ArrayDescriptor(3D)?(\.(width|height|depth|flags|format|num_channels))?|Array\.get_descriptor(_3d)?)",
        r"driver\.Memcpy\w+\.((src|dst)_(pitch|x_in_bytes|y|z|height|lod)|width_in_bytes|height|depth)",
        r"driver\.Memcpy\w+\.set_(src|dst)_(array|context|device|host|unified)",
    ],
    "It is the code that is timed on XORWOW, with another type of state.": [
        r"curandom\.(MRG32k3a|\w*Sobol)\w+\.((fill|gen)_(uniform|normal|log_normal|poisson))",
        r"curandom\.(MRG32k3a|\w*Sobol)\w+\.call_skip_ahead(_sequence)?(_array)?",
    ],
    "It needs a second GPU or process.": [
        r"driver\.(memcpy_peer(_async)?|Memcpy3DPeer|Context\.(en|dis)able_peer_access|Device\.can_access_peer)",
        r"driver\.(IPCMemoryHandle(\.close|\.free)?|mem_get_ipc_handle|Event\.(from_)?ipc_handle)",
    ],
    "A program calls it once, to set something up or to end it.": [
        r"notebook\.\w+|driver\.(init|set_debugging|(start|stop)_profiler|ManagedAllocation\.attach)",
        r"driver\.(Context\.(detach|release_with|set_cache_config|set_limit)|Device\.(make|retain_primary)_context)",
        r"Function\.(prepare|set_attribute|set_cache_config)",
        r"curandom\.(generate_(direction_vectors|scramble_constants(32|64))|seed_getter_(uniform|unique))",
        r"tools\.(clear_context_caches|get_default_device|init_cuda_context_fixture|make_default_context)",
        r"tools\.(mark_cuda_test|PageLockedAllocator|\w+Pool\.stop_holding)",
    ],
    "It reports on the device, a kernel, an allocation or a pool, which a program does not ask in its loops.": [
        r"characterize\.\w+|curandom\.get_curand_version|driver\.get_(driver_)?version",
        r"driver\.Device\.(compute_capability|count|get_attributes|name|pci_bus_id|total_memory)",
        rf"driver\.Context\.get_(api_version|cache_config|limit)|{_HOST_MEMORY}\.get_(device_pointer|flags)",
        r"Function\.((binary|ptx)_version|\w+_size_bytes|cache_mode_ca|get_attribute|num_regs|suggest_block_size)",
        r"Function\.(max_active_blocks|max_threads_per_block|preferred_shared_memory_carveout)",
        r"tools\.(OccupancyRecord|\w+Pool\.(active_blocks|active_bytes|held_blocks|managed_bytes))",
        r"tools\.DeviceData(\.(align(_bytes|_dtype|_words)?|coalesce|make_valid_tex_channel_count))?",
        r"tools\.DeviceData\.(register_allocation_unit|smem_granularity)",
    ],
}


def names_in(code):
    """The variables that some code mentions."""
    return sorted({node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)})


def timed_names():
    """The public names, less `jitcache.`, that the rows use. A class counts if a row uses one of its objects."""

    def public_name(node):
        if isinstance(node, ast.Attribute) and (owner := public_name(node.value)):
            return KINDS.get(ast.unparse(node), f"{owner}.{node.attr}")
        return KINDS.get(ast.unparse(node))

    return {public_name(node) for row in ROWS for node in ast.walk(ast.parse(row.jitcache))} - {None}
