"""Work on non-blocking streams, with memory that has no stream of its own."""

import collections
import functools
import itertools
import random
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import standin
from standin import libraries
from standin.kernels import BothPaths, module, module_with_variable
from standin.libraries import Tensor, interface, streams

from jitcache import cumath, driver, gpuarray, load
from jitcache.runtime.cuda import stream_state
from jitcache.runtime.launcher import COMPILED

# The stand-in takes a stream's flags from bit 4 of its handle.
ORDINARY, NON_BLOCKING = (0x100, 0x200), (0x110, 0x210, 0x310)
FIRST, SECOND = NON_BLOCKING[:2]


class Order:
    """Works out from the driver's log which work CUDA would run before which."""

    def __init__(self):
        standin.configure(log_events=1)
        self._before, self._events, self._numbers = collections.defaultdict(set), {}, itertools.count()
        self.of(lambda: None)

    def of(self, action):
        """Run `action`, and return the number of its last launch, copy or fill, with those of all that it follows."""
        action()
        last = None
        for call in standin.calls("launch", "copy", "fill", "wait", "record"):
            stream = call["stream"]
            before = self._before[stream]
            for other in (0, *ORDINARY) if stream == 0 else (0,) if stream in ORDINARY else ():
                before |= self._before[other]
            if call["call"] == "record":
                self._events[call["event"]] = set(before)
            elif call["call"] == "wait":
                before |= self._events[call["event"]]
            else:
                last = SimpleNamespace(number=next(self._numbers), follows=set(before), stream=stream)
                before.add(last.number)
        return last

    def is_kept(self, first, then):
        earlier = self.of(first)
        return earlier.number in self.of(then).follows


def kernels(path="__call__"):
    """A kernel that writes its array, and one that reads it."""
    found = (getattr(module().get_function(name), path) for name in ("take_floats", "take_const_floats"))
    return [lambda array, stream=None, call=call: call(array, block=1, stream=stream) for call in found]


@pytest.mark.parametrize("path", ["__call__", "_call"])
@standin.isolated
def test_random_work_on_one_array_keeps_its_order(path):
    (write, read), order, host = kernels(path), Order(), np.zeros(4, "f")
    actions = [  # Each with whether it writes, and whether it names the memory by its address.
        (write, True, False),
        (read, False, False),
        (read, False, False),
        (lambda a, stream: write(a[1:], stream), True, False),
        (lambda a, stream: write(a.gpudata, stream), True, False),
        (lambda a, stream: driver.memset_d8_async(a.gpudata, 0, 4, stream), True, False),
        (lambda a, stream: driver.memcpy_dtoh_async(host, a, stream), False, False),
        (lambda a, stream: a.get(), False, False),
        (lambda a, stream: a.fill(1, stream), True, False),
        (lambda a, stream: a.set_async(host, stream), True, False),
        (lambda a, stream: write(a.ptr, stream), True, True),
        (lambda a, stream: driver.memcpy_htod_async(a.ptr, host, stream), True, True),
    ]
    for seed in range(150):
        rng, arrays, history = random.Random(seed), [gpuarray.empty(4, "f") for _ in range(2)], []
        some_actions, some_streams = rng.sample(actions, 4), rng.sample([0, *ORDINARY, *NON_BLOCKING], 3)
        for _ in range(25):
            (action, writes, is_raw), array, stream = map(rng.choice, (some_actions, arrays, some_streams))
            work = order.of(lambda: action(array, stream))  # noqa: B023
            for earlier, its_array, wrote, was_raw in history:
                pair = {earlier.stream, work.stream}
                may_overlap = pair == set(ORDINARY) or ((is_raw or was_raw) and pair <= set(NON_BLOCKING))
                if its_array is array and (writes or wrote) and not may_overlap:
                    assert earlier.number in work.follows, seed
            history.append((work, array, writes, is_raw))


@standin.isolated
def test_work_that_does_not_conflict_overlaps_and_stays_compiled():
    saxpy, read = BothPaths("saxpy"), BothPaths("take_const_floats")
    shared, outputs = gpuarray.zeros(4, "f"), {each: gpuarray.zeros(4, "f") for each in (0, *ORDINARY, *NON_BLOCKING)}
    for stream, output in outputs.items():
        saxpy.function(1, shared, output, 4, block=1, stream=stream)
    for stream, output in outputs.items():
        for call, args in ((saxpy, (1, shared, output, 4)), (read, (shared.gpudata,))):
            assert (call(*args, stream=stream)["waits"], call.compiled in (True, None)) == (["launch"], True)
    outputs[0] + outputs[0], outputs[0] + outputs[0], outputs[0].fill(1).get(), shared.get()
    assert not standin.calls("wait", "synchronize")
    assert len(stream_state.busy) == len(NON_BLOCKING)


@standin.isolated
def test_raw_addresses_overlap_and_need_no_order_unless_they_could_be_ours():
    (write, _), call = kernels(), BothPaths("take_floats")
    for stream in (FIRST, 0, FIRST):
        assert call(0x1000, stream=stream)["waits"] == ["launch"]
    array = gpuarray.zeros(4, "f")
    write(array.ptr, FIRST), write(array.ptr, SECOND)
    for stream in (FIRST, SECOND):
        assert (call(array.ptr, stream=stream)["waits"], call.compiled) == (["launch"], True if COMPILED else None)


@standin.isolated
def test_an_operations_inputs_are_not_overwritten_early():
    libraries.install(cupy=False)
    order, (write, _), a, tensor = Order(), kernels(), gpuarray.zeros(4, "f"), Tensor()
    for _ in range(2):
        assert order.is_kept(lambda: cumath.exp(a, stream=FIRST), lambda: a.fill(0))
        assert order.is_kept(lambda: gpuarray.sum(a, stream=FIRST), lambda: write(a, SECOND))
        assert order.is_kept(lambda: write(a, FIRST), lambda: gpuarray.sum(a))
        assert order.is_kept(lambda: write(a, FIRST), lambda: a + a)
        assert order.is_kept(lambda: write(a, FIRST), lambda: gpuarray.GPUArray(4, "f", gpudata=a.ptr).get())
        assert order.is_kept(lambda: a + a, lambda: write(a, FIRST))
    for streams.torch in (0, SECOND):
        assert order.is_kept(lambda: cumath.exp(tensor, stream=FIRST), lambda: write(tensor))
        assert order.is_kept(lambda: cumath.exp(a, out=tensor, stream=FIRST), lambda: write(tensor))
        assert order.is_kept(lambda: write(tensor), lambda: cumath.exp(a, out=tensor, stream=FIRST))


@standin.isolated
def test_memory_that_another_library_uses_is_ordered_with_the_default_stream_at_once():
    order, (write, _), exported, unrelated = Order(), kernels(), gpuarray.zeros(4, "f"), driver.mem_alloc(4)
    write(exported, FIRST)
    exported.__dlpack__(stream=-1)
    theirs = type("DeviceAllocation", (), {"__module__": "pycuda", "__index__": lambda self: int(unrelated)})()
    for array in (exported, interface(), theirs):
        for _ in range(2):  # The launch with no memory stands for that library's own work.
            assert order.is_kept(lambda: write(None), lambda: write(array, FIRST))  # noqa: B023
            assert order.is_kept(lambda: write(array, FIRST), lambda: write(None))  # noqa: B023


@standin.isolated
def test_a_new_stream_with_an_old_handle_is_another_stream():
    (write, _), array = kernels(), gpuarray.zeros(4, "f")
    for generation in range(300):
        standin.configure(stream_generation=generation)
        write(array, FIRST)
        assert (FIRST, FIRST if generation else 0) in [
            (call["stream"], call["after"]) for call in standin.calls("wait")
        ]
    assert len(stream_state.busy) <= len(stream_state.marks) < 300


@standin.isolated
def test_a_capture_and_the_work_outside_it_do_not_wait_for_each_other():
    (write, _), array = kernels(), gpuarray.zeros(4, "f")
    write(array, FIRST)
    for value in (array, array.gpudata, array.ptr, interface()):
        assert BothPaths("take_floats")(value, stream=standin.CAPTURING)["waits"] == ["launch"]
    array.get()
    assert [(call["stream"], call["after"]) for call in standin.calls("wait")] == [(0, FIRST)]


@standin.isolated
def test_the_work_of_a_destroyed_context_is_forgotten():
    write, _ = kernels()
    array = gpuarray.zeros(4, "f")
    context = driver.Device(0).make_context()
    write(gpuarray.zeros(4, "f"), FIRST)
    context.detach()
    standin.calls()
    write(array.ptr)
    assert (standin.calls("wait"), stream_state.busy) == ([], set())


@standin.isolated
def test_the_host_waits_for_what_is_written_to_a_dlpack_array():
    (write, read), array = kernels(), gpuarray.zeros(4, "f")
    theirs = SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)
    for action, waits in (
        (lambda: read(theirs), []),
        (lambda: driver.memcpy_dtod_async(array, theirs, 4), []),
        (lambda: write(theirs, standin.CAPTURING), []),
        (lambda: write(theirs), [0]),
        (lambda: write(theirs, FIRST), [FIRST]),
        (lambda: driver.memset_d8_async(theirs, 0, 4, FIRST), [FIRST]),
    ):
        action()
        assert [call["stream"] for call in standin.calls("synchronize")] == waits


@pytest.mark.skipif(not COMPILED, reason="the compiled path is not built")
@standin.isolated
def test_a_launch_that_must_wait_stays_compiled_and_keeps_no_reference():
    take, array, order = module().get_function("take_floats"), gpuarray.zeros(4, "f"), Order()
    take(array, block=1)
    take._call, references = None, sys.getrefcount(array.stream_state)
    for first, then in itertools.permutations((0, FIRST, SECOND), 2):
        assert order.is_kept(*(functools.partial(take, array, block=1, stream=each) for each in (first, then)))
    remaining = sys.getrefcount(array.stream_state)
    assert remaining == references


@pytest.mark.parametrize("path", ["__call__", "_call"])
@standin.isolated
def test_work_that_another_thread_queues_during_a_launch_is_waited_for(path):
    (write, _), order = kernels(path), Order()
    x, y, z = (gpuarray.empty(4, "f") for _ in range(3))
    for array in (y, z, x, x):
        order.of(functools.partial(write, array, FIRST))

    context = driver.Context.get_current()

    def meanwhile():
        context.push(), z.get(), y.fill(0), driver.Context.pop()

    threads = [threading.Thread(target=meanwhile)]
    standin.emulate(take_floats=("P", lambda _: threads and (threads[0].start(), threads.pop().join())))
    standin.configure(managed=0)
    write(x, FIRST), write(y, FIRST)
    work = [(call["call"], call["stream"]) for call in standin.calls("launch", "fill", "wait")]
    assert ("wait", FIRST) in work[work.index(("fill", 0)) :]


@pytest.mark.parametrize("path", ["__call__", "_call"])
@standin.isolated
def test_a_variable_is_copied_in_order_with_its_modules_kernels(path):
    order, host, built = Order(), np.zeros(3, "i"), module_with_variable()
    for loaded, kind in itertools.product((built, load(built.artifact.image)), ("null", "array")):
        count, (counter, _) = getattr(loaded.get_function("count"), path), loaded.get_global("counter")
        argument = gpuarray.zeros(1, "i") if kind == "array" else np.uint64(0)
        launch = functools.partial(count, argument, block=1, stream=FIRST)
        for _ in range(3):
            assert order.is_kept(launch, functools.partial(driver.memcpy_dtoh, host, counter))
            assert order.is_kept(functools.partial(driver.memcpy_htod, counter, host), launch)
