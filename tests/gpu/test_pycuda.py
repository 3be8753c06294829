"""The two ways in from PyCUDA. Each program runs under the real PyCUDA too, and must print the same."""

import functools
import importlib.util
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.gpu
needs_pycuda = pytest.mark.skipif(not importlib.util.find_spec("pycuda"), reason="PyCUDA is not installed")

PRELUDE = '''
import numpy as np
import pycuda.autoinit
import pycuda.driver as cuda
import pycuda.gpuarray as gpuarray
import pycuda.tools
from pycuda.compiler import SourceModule

module = SourceModule("""
__constant__ float offset;
__global__ void scale(float *out, const float *in, float by, int n) {
    __shared__ float stage[64];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    stage[threadIdx.x] = i < n ? in[i] : 0;
    __syncthreads();
    if (i < n) out[i] = stage[threadIdx.x] * by + offset;
}
__global__ void sum4(float4 v, float *out, const int2 *pairs) { *out = v.x + v.y + v.z + v.w + pairs[1].y; }
""")
scale, x = module.get_function("scale"), np.arange(6, dtype=np.float32)
six = dict(block=(6, 1, 1), grid=(1, 1))

def show(*values):
    print(*[value.tolist() if isinstance(value, np.ndarray) else value for value in values])
'''

PROGRAMS = {
    "handlers": """
        y = np.zeros_like(x)
        show(scale(cuda.Out(y), cuda.In(x), np.float32(2), np.int32(6), texrefs=[], **six), y)
        cuda.memcpy_htod(module.get_global("offset")[0], np.float32(0.5))
        scale(cuda.InOut(y), cuda.In(y), np.float32(2), np.int32(3), stream=cuda.Stream(), **six)
        show(y, module.get_global("offset")[1])
        show(0 < scale(cuda.Out(y), cuda.In(x), np.float32(1), np.int32(6), time_kernel=True, **six) < 1)
        fortran = np.asfortranarray(x.reshape(2, 3))
        scale(cuda.Out(y), cuda.In(fortran), np.float32(1), np.int32(6), **six)
        show(y)
    """,
    "prepared": """
        a, b, stream = cuda.to_device(x), cuda.mem_alloc_like(x), cuda.Stream()
        show(scale.prepare("PPfi") is scale, scale.arg_format)
        for by in (2, 3):
            scale.prepared_call((1, 1), (6, 1, 1), b, a, by, 6)
            show(cuda.from_device_like(b, x))
        scale.prepare([np.intp, None, np.float32, np.dtype("i4")])
        for by in (4, 5):
            scale.prepared_async_call((1, 1), (6, 1, 1), stream, int(b), a, by, 6, shared_size=16)
            stream.synchronize()
            show(cuda.from_device(b, (2, 3), np.float32, "F"), stream.is_done())
        show(0 < scale.prepared_timed_call((1, 1), (6, 1, 1), int(b), a, 6, 6)() < 1)
        show(scale.num_regs, scale.shared_size_bytes, scale.local_size_bytes, scale.max_threads_per_block)
        scale.set_cache_config(cuda.func_cache.PREFER_L1)
        scale.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, 60000)
        show(scale.get_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES))
    """,
    "devices": """
        cuda.init()
        device = pycuda.autoinit.device
        show(cuda.Device.count(), device.name(), device.compute_capability(), device.total_memory())
        show(device.pci_bus_id(), cuda.Device(device.pci_bus_id()) == device == cuda.Context.get_device())
        show(device.warp_size, device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT), device.compute_mode)
        attributes = {str(key): value for key, value in device.get_attributes().items()}
        show(attributes["MAX_THREADS_PER_BLOCK"], attributes["L2_CACHE_SIZE"])
        show(cuda.get_driver_version(), len(cuda.get_version()), cuda.Context.get_current() == pycuda.autoinit.context)
        cuda.Context.set_limit(cuda.limit.STACK_SIZE, 2048)
        cuda.Context.set_cache_config(cuda.func_cache.PREFER_SHARED)
        show(cuda.Context.get_limit(cuda.limit.STACK_SIZE), cuda.Context.get_cache_config())
        memoized = pycuda.tools.context_dependent_memoize(lambda: object())
        first, other = memoized(), device.make_context(cuda.ctx_flags.SCHED_BLOCKING_SYNC)
        show(cuda.Context.get_current() == other, memoized() is first, other.get_api_version() > 0)
        other.pop()
        other.push()
        other.synchronize()
        other.detach()
        show(cuda.Context.get_current() == pycuda.autoinit.context, memoized() is first)
        pycuda.tools.clear_context_caches()
        show(memoized() is first, [pycuda.tools.dtype_to_ctype(t) for t in [*"?bBhHiIlLfdFD", gpuarray.vec.float4]])
        cuda.start_profiler()
        cuda.stop_profiler()
    """,
    "memory": """
        free, total = cuda.mem_get_info()
        a, b, stream = cuda.mem_alloc(24), cuda.mem_alloc(24), cuda.Stream()
        show(0 < free <= total, cuda.mem_get_address_range(int(a) + 4) == (int(a), 24))
        cuda.memset_d32(a, 7, 6)
        cuda.memset_d16_async(a, 1, 2, stream)
        cuda.memset_d8(int(a) + 20, 255, 4)
        cuda.memcpy_dtod(b, a, 24)
        show(cuda.from_device(b, 6, np.int32))
        cuda.memcpy_peer(b, int(a) + 4, 8, pycuda.autoinit.context, pycuda.autoinit.context)
        show(cuda.from_device(b, 6, np.int32))
        rows, pitch = cuda.mem_alloc_pitch(12, 2, 4)
        cuda.memset_d2d32(rows, pitch, 5, 3, 2)
        cuda.memset_d2d16_async(rows, pitch, 2, 2, 2, stream)
        cuda.memset_d2d8(rows, pitch, 9, 1, 1)
        show(pitch, cuda.from_device(rows, (2, pitch // 4), np.int32)[:, :3])
        source, target = cuda.pagelocked_empty_like(x), cuda.pagelocked_zeros_like(x)
        source[:] = x
        start, end = cuda.Event(), cuda.Event(cuda.event_flags.BLOCKING_SYNC)
        start.record(stream)
        cuda.memcpy_htod_async(a, source, stream)
        cuda.memcpy_dtod_async(b, a, 24, stream)
        other = cuda.Stream()
        other.wait_for_event(cuda.Event().record(stream))
        cuda.memcpy_dtoh_async(target, b, other)
        show(end.record(other).synchronize().query(), target, start.time_till(end) == end.time_since(start) > 0)
        show(cuda.aligned_zeros(6, np.float32).ctypes.data % 4096, cuda.aligned_zeros_like(x))
        mapped = cuda.pagelocked_zeros(6, np.float32, mem_flags=cuda.host_alloc_flags.DEVICEMAP)
        managed = cuda.managed_zeros(6, np.float32, mem_flags=cuda.mem_attach_flags.GLOBAL)

        class Holder(cuda.PointerHolderBase):
            def get_pointer(self):
                return int(a)

        cuda.memcpy_dtod(b, Holder(), 24)
        scale(np.intp(mapped.base.get_device_pointer()), b, np.float32(2), np.int32(6), **six)
        scale(managed, b, np.float32(3), np.int32(6), **six)
        cuda.Context.synchronize()
        show(mapped, managed, mapped.base.get_flags() & 2)
        for failure in (lambda: cuda.memcpy_htod(a, np.zeros(7, "f")), lambda: cuda.memset_d32(int(a) + 4, 0, 6),
                        lambda: cuda.mem_alloc(1 << 50), lambda: (b.free(), b.free())):
            try:
                failure()
            except cuda.Error as error:
                show(type(error).__name__)
    """,
    "arrays": """
        a = gpuarray.to_gpu(x)
        b = gpuarray.empty_like(a)
        scale(b, a.gpudata, np.float32(2), np.int32(6), **six)
        scale(b[4:], a[1:3], np.float32(-1), np.int32(2), **six)
        show(b.get(), b.shape, b.strides, b.dtype, b.size, b.nbytes, b.ndim, len(b), b.ptr == int(b.gpudata), repr(b))
        grid = b.copy().reshape(2, -1)
        show(grid[1].get(), grid[1, 2].get(), grid.T.get(), grid.T.flags.f_contiguous, grid.ravel().view("i4").get())
        stream, fortran = cuda.Stream(), np.asfortranarray(x.reshape(2, 3))
        c = gpuarray.to_gpu_async(fortran, stream=stream)
        host = c.get_async(stream)
        stream.synchronize()
        show(host, c.strides, gpuarray.zeros_like(c).strides, gpuarray.zeros(2).dtype, gpuarray.empty(0, "f").get())
        c.set(fortran * 2)
        show(c.get(), [gpuarray.empty(3, t).fill(3).get().tolist() for t in "bhifdFD"])
        interface = a.__cuda_array_interface__
        show([interface[key] for key in ("shape", "strides", "typestr", "version")])
        pairs = gpuarray.to_gpu(np.array([(1, 2), (3, 40)], gpuarray.vec.int2))
        module.get_function("sum4")(gpuarray.vec.make_float4(1, 2, 3, 4), a, pairs, block=(1, 1, 1))
        show(a.get())
    """,
    "binaries": """
        import tempfile
        from pycuda.compiler import compile
        source, y = "__global__ void one(int *x) { *x += 1; }", np.zeros(1, np.int32)
        ptx, heard = compile(source, target="ptx"), []
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compile(source))
            file.flush()
            modules = [cuda.module_from_file(file.name), cuda.module_from_buffer(ptx), SourceModule(source).module]
        options = [(cuda.jit_option.MAX_REGISTERS, 32)]
        modules.append(cuda.module_from_buffer(ptx, options, lambda ok, info, errors: heard.append(ok)))
        for each in modules:
            each.get_function("one")(cuda.InOut(y), block=(1, 1, 1))
        show(y, heard)
    """,
}

COMPLEX = '''
    rotate = SourceModule("""
    #include <pycuda-complex.hpp>
    __global__ void rotate(pycuda::complex<float> *z, pycuda::complex<float> by) { z[threadIdx.x] *= by; }
    """).get_function("rotate")
    z = gpuarray.to_gpu(x.astype(np.complex64))
    rotate(z, np.complex64(1j), **six)
    rotate(z, np.complex64(2), **six)
    show((z + 1).get())
    pool = pycuda.tools.DeviceMemoryPool()
    pooled = pool.allocate(24)
    cuda.memcpy_htod(pooled, x)
    for _ in range(2):
        scale(pooled, pooled, np.float32(2), np.int32(6), **six)
    show(cuda.from_device_like(pooled, x))
    del pooled, pool
'''


@functools.cache
def output(program, old="", new=""):
    code = (PRELUDE + textwrap.dedent(program)).replace(old, new)
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not (new and result.stderr)
    return result.stdout.splitlines()


def only_source_module(program):
    return output(program, "from pycuda.compiler import SourceModule", "from jitcache import SourceModule")


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_package_name_replaced(name):
    ours = output(PROGRAMS[name], "pycuda", "jitcache")
    if not importlib.util.find_spec("pycuda"):
        pytest.skip("it ran, but PyCUDA is not installed to compare with")
    assert ours == output(PROGRAMS[name])


@needs_pycuda
@pytest.mark.parametrize("name", [*PROGRAMS, "complex"])
def test_only_source_module_replaced(name):
    program = PROGRAMS.get(name, COMPLEX)
    assert only_source_module(program) == output(program)


@needs_pycuda
def test_pycudas_objects_are_checked():
    lines = only_source_module("""
        import jitcache
        a, freed = gpuarray.to_gpu(x), cuda.mem_alloc(24)
        scale(a, a, 1, 6, **six)
        for bad in (a.astype(np.float64), a[::2], cuda.In(x.astype(np.int32)), freed):
            try:
                scale(a, bad, 1, 3, **six) if bad is not freed else (freed.free(), scale(a, freed, 1, 3, **six))
            except jitcache.ArgumentError as error:
                print(str(error).split(" needs ")[1].split(",")[0])
    """)
    assert lines == ["float32 elements", "a C-contiguous array", "float32 elements", "device"]


@needs_pycuda
def test_modules_outlive_pycudas_contexts():
    lines = only_source_module("""
        for by in (1, 2, 3):
            context = pycuda.autoinit.device.make_context()
            extra, y = SourceModule("__global__ void nothing() {}"), np.zeros_like(x)
            scale(cuda.Out(y), cuda.In(x), by, 6, **six)
            show(y[1])
            context.pop()
            context.detach()
            del extra
    """)
    assert lines == ["1.0", "2.0", "3.0"]


def test_debugging_builds_run():
    program = """
        cuda.CUDA_DEBUGGING = True
        debug, y = SourceModule("__global__ void one(int *x) { *x = 1; }"), np.zeros(1, np.int32)
        debug.get_function("one")(cuda.Out(y), block=(1, 1, 1))
        cuda.set_debugging(False)
        show(y, b".debug_info" in debug.artifact.image, b".debug_info" in module.artifact.image)
    """
    code = (PRELUDE + textwrap.dedent(program)).replace("pycuda", "jitcache")
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1:] == ["[1] True False"], result.stderr
