"""Large copies of ordinary host memory, which go through pinned buffers on several threads."""

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin
from standin import kernels

import jitcache
from jitcache import LogicError, driver, gpuarray
from jitcache.runtime.memory import staging

SIZE = staging.LEAST_BYTES + 12_345


def data(seed=0, cores=8):
    os.sched_getaffinity = lambda _: range(cores)
    return np.random.default_rng(seed).integers(0, 256, SIZE, "u1")


def sizes():
    return [call["size"] for call in standin.calls("copy")]


@standin.isolated
def test_each_kind_of_copy_is_whole_and_comes_after_its_streams_work():
    host, stream = data(), driver.Stream()
    a = gpuarray.empty(SIZE + 2, "u1").fill(7)
    for upload, download, handle in (
        (a[1:-1].set, a[1:-1].get, 0),
        (lambda x: a[1:-1].set_async(x, stream), lambda: a[1:-1].get_async(stream), stream.handle),
        (lambda x: driver.memcpy_htod(a.ptr + 1, x.tobytes()), lambda: driver.from_device(a.ptr + 1, SIZE, "u1"), 0),
    ):
        host += 1
        standin.calls()
        upload(host)
        first, *_, last = standin.calls("synchronize", "copy")
        assert (first["call"], first["stream"], last["call"]) == ("synchronize", handle, "synchronize")
        assert (download() == host).all() and len(chunks := sizes()) > 1 and sum(chunks) == SIZE
        assert (a[0].item(), a[-1].item()) == (7, 7)
    floats = host[: SIZE // 4 * 4].view("f")
    for _ in range(2):
        before = floats.tobytes()
        kernels.module().get_function("take_floats")(jitcache.InOut(floats), block=1)
        assert floats.tobytes() == before and len(sizes()) > 4


@standin.isolated
def test_the_driver_copies_where_staging_cannot_help():
    a = gpuarray.empty(SIZE, "u1")
    a.set(data(cores=1))
    pinned = driver.pagelocked_empty_like(data())
    a.get(pinned)
    driver.memcpy_htod_async(a, data(), standin.CAPTURING)
    standin.configure(memory=2 * SIZE + (2 << 20))  # The buffers do not fit.
    assert (a.get() == data()).all() and sizes() == [SIZE] * 4


@standin.isolated
def test_an_overrun_through_an_address_copies_nothing():
    memory = driver.mem_alloc(SIZE - 1)
    with pytest.raises(LogicError):
        driver.memcpy_htod(int(memory), data())
    assert not sizes()


@standin.isolated
def test_threads_share_one_set_of_buffers():
    def round_trip(seed):
        host = data(seed)
        return (gpuarray.to_gpu(host).get() == host).all()

    standin.configure(memory=1 << 30)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(8)))
    free, total = driver.mem_get_info()
    assert 0 < total - free <= 48 << 20


@pytest.mark.parametrize("on_main_thread", [True, False])
@standin.isolated
def test_no_thread_copies_on_after_an_interrupt_or_an_error(on_main_thread):
    host, a, move, main = data(), gpuarray.empty(SIZE, "u1"), ctypes.memmove, threading.get_ident()

    def failing(*args):
        time.sleep(0.05)
        if (threading.get_ident() == main) == on_main_thread:
            raise KeyboardInterrupt
        time.sleep(0.1)
        move(*args)

    ctypes.memmove = failing
    with pytest.raises(KeyboardInterrupt):
        a.set(host)
    ctypes.memmove = move
    standin.calls()
    time.sleep(0.3)
    assert not sizes()
    a.set(host)
    assert (a.get() == host).all()


@standin.isolated
def test_a_forked_child_gets_the_usual_error_and_the_parent_goes_on():
    host = data()
    a = gpuarray.to_gpu(host)
    if not (child := os.fork()):
        try:
            a.get()
        except jitcache.RuntimeError as error:
            os._exit("forked" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and (a.get() == host).all()
