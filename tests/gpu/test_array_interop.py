"""Arrays and generated kernels with other libraries, streams, processes and much memory."""

import importlib.util
import re

import numpy as np
import pytest
import support
from cuda.bindings import driver as cuda
from numpy.testing import assert_array_equal

import jitcache
from jitcache import cumath, driver, gpuarray, tools
from jitcache.elementwise import ElementwiseKernel
from jitcache.reduction import ReductionKernel
from jitcache.scan import InclusiveScanKernel

pytestmark = pytest.mark.gpu

LATE_COPY = """
__global__ void late_copy(const float *x, float *y) { for (int i = 0; i < 200; i++) __nanosleep(1000000); *y = *x; }
"""


def test_torch_and_cupy_arrays_on_their_own_streams(torch, cp):
    twice, total = ElementwiseKernel("float *x", "x[i] *= 2"), ReductionKernel("f", 0, "a + b")
    scan, size = InclusiveScanKernel("f", "a + b"), 1 << 20
    for stream, ones in ((torch.cuda.stream(torch.cuda.Stream()), lambda: torch.ones(size, device="cuda")),
                         (cp.cuda.Stream(non_blocking=True), lambda: cp.ones(size, "f"))):  # fmt: skip
        with stream:
            x = ones()
            twice(x)
            assert total(x).item() == gpuarray.sum(x).item() == 2 * size
            assert scan(x) is x and x[-1].item() == 2 * size
            assert cumath.sqrt(x[1::2], out=x[1::2])[0].item() == 2
            assert (gpuarray.ones(size, "f") + x)[0].item() == 3
            with pytest.raises(jitcache.ArgumentError, match="float32"):
                twice(x.view(torch.int32 if isinstance(x, torch.Tensor) else "i"))
    view = gpuarray.arange(12, dtype="f").reshape(3, 4)[1:, ::2]
    assert torch.from_dlpack(view).tolist() == cp.asarray(view).tolist() == [[4, 6], [8, 10]]


def test_a_reduction_and_a_scan_can_be_captured(torch):
    total, scan = ReductionKernel("f", 0, "a + b"), InclusiveScanKernel("f", "a + b")
    x, out, graph = torch.ones(100_000, device="cuda"), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total(x, out=out)
        scan(x)
    x.fill_(2)
    graph.replay()
    assert out.item() == x[-1].item() == 200_000


@pytest.mark.parametrize(
    "argument", [lambda a: a, lambda a: a.gpudata, lambda a: a.ptr], ids=["array", "memory", "ptr"]
)
def test_a_result_is_not_reused_while_another_stream_reads_it(argument):
    late_copy = jitcache.SourceModule(LATE_COPY).get_function("late_copy")
    a, out, stream = gpuarray.ones(1, "f"), gpuarray.zeros(1, "f"), driver.Stream(driver.stream_flags.NON_BLOCKING)
    for _ in range(2):  # The second launch takes the compiled path.
        result, _ = a + a, a * a
        driver.Context.synchronize()
        late_copy(argument(result), out, block=1, stream=stream)
        result = None
        later = [a * a for _ in range(40)]
        stream.synchronize()
        assert (out.item(), later[0].item()) == (2, 1)


@pytest.mark.parametrize("make", [lambda a: gpuarray.empty(1, "f"), gpuarray.empty_like], ids=["empty", "empty_like"])
def test_a_new_arrays_address_is_free_of_its_blocks_last_owner(make):
    late_copy = jitcache.SourceModule(LATE_COPY).get_function("late_copy")
    a, stream = gpuarray.ones(1, "f"), driver.Stream(driver.stream_flags.NON_BLOCKING)
    old = gpuarray.zeros(1, "f")
    late_copy(a, old, block=1)
    address, old = old._address, None
    new = make(a)
    assert new.ptr == address
    cuda.cuMemsetD32Async(new.ptr, 0, 1, stream.handle)  # As another library would, unseen by jitcache.
    driver.Context.synchronize()
    assert new.item() == 0


@pytest.mark.parametrize("flags", [None, 0, 1])
def test_large_copies_keep_their_order(flags):
    late_copy = jitcache.SourceModule(LATE_COPY).get_function("late_copy")
    stream, size = None if flags is None else driver.Stream(flags), (40 << 18) + 3
    host, one = np.random.default_rng(0).random(size, "f"), gpuarray.ones(1, "f")
    a = gpuarray.zeros(size, "f")
    for is_async in (False, True):
        late_copy(one, a[-1:], block=1, stream=stream)
        a.set(host, is_async, stream)
        late_copy(one, a[:1], block=1, stream=stream)
        found = a.get(None, False, is_async, stream)
        assert found[0] == 1 and (found[1:] == host[1:]).all()
    result, double = (
        np.empty_like(host),
        "__global__ void k(const float *x, float *y) { int i = blockIdx.x; y[i] = 2 * x[i]; }",
    )
    for _ in range(2):
        jitcache.SourceModule(double).get_function("k")(
            driver.In(host), driver.Out(result), block=1, grid=size, stream=stream
        )
        assert (result == 2 * host).all()
        host += 1


def test_indexes_have_64_bits():
    size = (1 << 32) + 5
    if driver.mem_get_info()[0] < 4 * size:
        pytest.skip("too little memory")
    a = gpuarray.empty(size, "u1")
    ElementwiseKernel("unsigned char *x", "x[i] = i >> 32")(a)
    a += 1
    assert gpuarray.sum(a, "i8").item() == size + 5 and a[::-1].copy()[:6].get().tolist() == [2] * 5 + [1]
    assert InclusiveScanKernel("u1", "a + b")(a)[-2:].get().tolist() == [8, 10]


def test_occupancy_records_agree_with_the_driver():
    source = "__global__ void k(float *x) { float v[60]; for (int i = 0; i < 60; i++) v[i] = x[i * 9]; __syncthreads(); for (int i = 0; i < 60; i++) x[i] = v[i]; }"
    function, data = jitcache.SourceModule(source).get_function("k"), tools.DeviceData()
    for threads, shared in ((32, 0), (100, 0), (256, 40_000), (512, 0), (64, 10_001)):
        record = tools.OccupancyRecord(data, threads, shared, function.num_regs)
        assert record.tb_per_mp == function.max_active_blocks(threads, shared), (threads, shared, record.limited_by)


def test_cuda_arrays_and_pitched_copies():
    volume = np.arange(60, dtype="f").reshape(3, 4, 5)
    for array in (driver.np_to_array(volume, "C"), driver.gpuarray_to_array(gpuarray.to_gpu(volume.T), "F", True)):
        found, copy = array.get_descriptor_3d(), driver.Memcpy3D()
        assert (found.width, found.height, found.depth, found.format) == (5, 4, 3, driver.array_format.FLOAT)
        out = gpuarray.zeros((2, 2, 3), "f")
        copy.set_src_array(array)
        copy.set_dst_device(out)
        copy.src_x_in_bytes, copy.src_y, copy.src_z, copy.width_in_bytes, copy.height, copy.depth = 8, 1, 1, 12, 2, 2
        copy(driver.Stream())
        assert_array_equal(out.get(), volume[1:, 1:3, 2:])
    for array in (
        driver.matrix_to_array(volume[0], "C"),
        driver.make_multichannel_2d_array(volume[0].reshape(2, 5, 2), "C"),
    ):
        copy, host = driver.Memcpy2D(), np.zeros(20, "f")
        copy.set_src_array(array)
        copy.set_dst_host(host)
        copy.height = array.get_descriptor().height
        copy.width_in_bytes = 80 // copy.height
        copy(aligned=True)
        assert_array_equal(host, volume[0].ravel())
    first, second = (driver.Array(driver.ArrayDescriptor(8, 0, driver.array_format.FLOAT, 1)) for _ in range(2))
    device, host = gpuarray.zeros(2, "f"), np.zeros(8, "f")
    driver.memcpy_htoa(first, 0, np.arange(8, dtype="f"))
    driver.memcpy_atoa(second, 0, first, 0, 32)
    driver.memcpy_atod(device, second, 24, 8)
    driver.memcpy_dtoa(second, 4, device, 8)
    driver.memcpy_atoh(host, second, 0)
    assert host.tolist() == [0, 6, 7, 3, 4, 5, 6, 7]
    with pytest.raises(jitcache.LogicError, match="inside the Array"):
        driver.memcpy_htoa(first, 4, host)
    first.free()
    with pytest.raises(jitcache.LogicError, match="freed"):
        driver.memcpy_atoh(host, first, 0)


def test_another_process_opens_memory_and_events():
    a = gpuarray.ones(4, "f") * 3
    event = driver.Event(driver.event_flags.INTERPROCESS | driver.event_flags.DISABLE_TIMING).record()
    support.python(f"""
from jitcache import driver, gpuarray
memory = driver.IPCMemoryHandle({driver.mem_get_ipc_handle(a.gpudata)!r})
driver.Event.from_ipc_handle({event.ipc_handle()!r}).synchronize()
shared = gpuarray.GPUArray(4, "f", gpudata=memory)
shared += 1
driver.Context.synchronize()
memory.close()
""")
    assert a.get().tolist() == [4] * 4
    with pytest.raises(jitcache.LogicError, match="INTERPROCESS"):
        driver.Event().ipc_handle()


COMPARED = """
import operator, warnings, numpy as np, {0}.autoinit
from {0} import curandom, gpuarray
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
def array(dtype, order):
    return gpuarray.to_gpu(np.asarray(rng.integers(1, 9, (2, 3)), dtype, order))
def show(a):
    print("array", a.dtype, a.strides, np.round(a.get(), 4).tolist())
for first, second, order in (("i4", "i4", "F"), ("i2", "f4", "C"), ("f4", "f8", "C"), ("c8", "f4", "F")):
    a, b = array(first, order), array(second, order)
    for result in (a + b, a / b, a == b, 2 * a, gpuarray.sum(a, a.dtype), gpuarray.dot(a, b), a[1:, ::2]):
        show(result)
show(gpuarray.arange(1, 1.3, 0.1, dtype=np.float32))
show(array("i4", "C") > 2.5), show(array("i1", "C") * 0.5), show(gpuarray.maximum(array("f4", "C"), 3))
for name in ("XORWOW", "MRG32k3a"):
    generator = getattr(curandom, name + "RandomNumberGenerator")(lambda n: gpuarray.to_gpu(np.arange(n, dtype="i")))
    show(generator.gen_uniform(4, "f")), show(generator.gen_normal(4, "d")), show(generator.gen_poisson(4, "u4", 5.0))
show(curandom.ScrambledSobol32RandomNumberGenerator(offset=5).gen_uniform(4, "f"))
"""


@pytest.mark.skipif(not importlib.util.find_spec("pycuda"), reason="PyCUDA is not installed")
def test_dtypes_layouts_and_random_numbers_are_pycudas():
    outputs = (support.python(COMPARED.format(package)).stdout for package in ("jitcache", "pycuda"))
    ours, theirs = (
        re.findall(r"(?m)^array .*", output) for output in outputs
    )  # PyCUDA prints its compiler's warnings.
    assert len(ours) == 39 and ours == theirs
