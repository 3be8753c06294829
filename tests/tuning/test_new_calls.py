"""What is checked for each exact call, on the stand-in. There `copy<1>` is the faster, and each test gives it a fault."""

import json
import os
import warnings
from unittest import mock

import numpy as np
import pytest
import standin
from standin import floats
from standin.tuning import emulate

import jitcache
from jitcache import Strided, autotune, gpuarray
from jitcache.frameworks.abstract import AbstractArray
from jitcache.runtime.launch.uses import Snapshot
from jitcache.tuning import choosing
from jitcache.tuning.trials import comparers, overruns

#: The compiler's view of each config. What it does on the stand-in is up to the test.
SOURCE = """
template <int K> __global__ void copy(float* x, float* y, float* extra, int n) {
    if (K == 2) *(float4*)y = *(float4*)x;
    else if (K != 3) *y = *x + K * n;
    if (K == 4) *extra = 1;
}"""


def right(x, y, extra, n):
    floats(y, n)[:] = floats(x, n)


def drops_tail(x, y, extra, n):
    right(x, y, extra, n // 4 * 4)


def launch(config, *args):
    standin.configure(microseconds=500 - 100 * config["K"])
    return {"block": 32}


def reference(x, y, extra, n):
    y[:n].set(x[:n].get())


@pytest.fixture(params=[None, reference], ids=["the first", "a reference"])
def standard(request):
    return request.param and "reference"


def tuned(folder, standard=None, ks=(0, 1), works=None, launch=launch, **options):
    works = {0: right, 1: drops_tail} | (works or {})
    emulate(**{f"copyILi{k}": ("QQQi", work) for k, work in works.items()})
    warnings.filterwarnings("ignore", ".*disagree")
    options.setdefault("reference", standard and reference)
    # The tests share their builds. Each has a GPU model of its own, and so its own timings.
    mock.patch("jitcache.tuning.kernel._gpu_models", lambda: [str(folder)]).start()
    return autotune(SOURCE, "copy<{K}>", {"K": ks}, launch, backend="nvrtc", **options)


def data(n):
    return gpuarray.to_gpu(np.arange(1, n + 1, dtype="f"))


def best(kernel, n, x=None, y=None, **options):
    """The config that a call launches, whose result must be right."""
    x, y = data(n) if x is None else x, gpuarray.zeros(n, "f") if y is None else y
    standin.calls()
    kernel(x, y, None, n, **options)
    assert y[:n].get().tolist() == x[:n].get().tolist()
    return kernel.best["K"]


def runs():
    return sum("copy" in call["kernel"] for call in standin.calls("launch"))


@standin.isolated
def test_a_winner_that_drops_the_tail_is_not_used_where_there_is_one(tmp_path, standard):
    for is_stored in (False, True):
        kernel = tuned(tmp_path, standard)
        assert best(kernel, 1024) == 1
        with mock.patch("threading.Thread.start", side_effect=AssertionError("a thread was started")):
            for n, config in ((1023, 0), (1020, 1)):
                assert best(kernel, n) == config
                calls = standin.calls("launch", "graph")
                assert (len(calls) == 1) == is_stored and all(call["call"] == "launch" for call in calls)
        assert (best(kernel, 1023), runs()) == (0, 1)
        assert kernel.trials[1].error.startswith("wrong result: 3 of 1023 values of y differ. At [1020]")
        assert (best(kernel, 1024), runs(), kernel.trials[1].error) == (1, 1, None)
    # The same shapes with another integer, and under a key that tells nothing apart.
    for each in (kernel, tuned(tmp_path, standard, key=lambda *_: 0)):
        assert [best(each, n, data(1024), gpuarray.zeros(1024, "f")) for n in (1024, 1022)] == [1, 0]


@standin.isolated
def test_an_integer_may_be_given_as_an_array(tmp_path):
    kernel = tuned(tmp_path)
    for n, config in ((8, 1), (7, 0), (8, 1)):
        kernel(data(8), gpuarray.zeros(8, "f"), None, gpuarray.to_gpu(np.array(n, "i")))
        assert kernel.best["K"] == config


@standin.isolated
def test_a_first_config_that_is_wrong_at_a_new_size_is_questioned(tmp_path):
    kernel = tuned(tmp_path, ks=(1, 0))
    best(kernel, 1024)
    with pytest.warns(jitcache.TuningWarning, match="K=0 disagrees with the first config, K=1"):
        kernel(data(1023), gpuarray.zeros(1023, "f"), None, 1023)


@standin.isolated
def test_a_winner_that_does_not_fit_gives_way(tmp_path, standard):
    def limited(config, x, y, extra, n):
        return launch(config) | {"grid": (1, 65536 if config["K"] == 1 and n == 1000 else 1)}

    kernel = tuned(tmp_path, standard, (0, 1, 2), {2: right}, limited)
    assert best(kernel, 1024) == 2
    # Its vectors would fault, so it must not even be tried.
    assert best(kernel, 1020, data(1021)[1:]) == 1
    assert not [call for call in standin.calls("launch") if "Li2" in call["kernel"]]
    assert (best(kernel, 1020), best(kernel, 1000, data(1001)[1:])) == (2, 0)
    assert "grid.y is 65536" in kernel.trials[1].error
    with pytest.raises(jitcache.ArgumentError, match="needs a C-contiguous array"):
        kernel(data(2000)[::2], data(1000), None, 1000)


@standin.isolated
def test_other_strides_are_checked(tmp_path):
    step = [1]

    def strided(x, y, extra, n):
        floats(y, n)[:] = floats(x, n * step[0])[:: step[0]]

    kernel = tuned(tmp_path, works={0: strided, 1: right})
    for step[0], config in ((1, 1), (2, 0)):
        kernel(Strided(data(8 * step[0])[:: step[0]]), y := gpuarray.zeros(8, "f"), None, 8)
        assert (kernel.best["K"], y.get()[1]) == (config, 1 + step[0])


@standin.isolated
def test_new_sizes_in_a_capture(tmp_path):
    kernel, checked = tuned(tmp_path), tuned(tmp_path, "reference")
    assert [best(each, 1024) for each in (kernel, checked)] == [1, 1]
    with pytest.warns(jitcache.TuningWarning, match="for new shapes or integers during a capture"):
        assert (best(kernel, 1020, stream=standin.CAPTURING), runs()) == (0, 1)
    with pytest.raises(jitcache.TuningError, match="Call it once with the same shapes and integers before"):
        best(checked, 1020, stream=standin.CAPTURING)
    for each in (kernel, checked):
        assert best(each, 1020) == 1
    for each in (kernel, tuned(tmp_path, "reference")):
        assert (best(each, 1020, stream=standin.CAPTURING), runs()) == (1, 1)


@standin.isolated
def test_a_trace_checks_new_sizes_on_made_up_data(tmp_path):
    def traced(n):
        abstract = [AbstractArray("an array", "float32", 4, [n]) for _ in "xy"]
        made = mock.Mock(side_effect=lambda: (data(n), gpuarray.zeros(n, "f"), None, n))
        return kernel._choose((*abstract, None, n), {}, made, is_random=True)[0].config["K"], made.call_count

    kernel = tuned(tmp_path)
    best(kernel, 1024)
    assert [traced(n) for n in (1024, 1023, 1020, 1020)] == [(1, 0), (0, 1), (1, 1), (1, 0)]
    assert best(kernel, 1020) == 1 and runs() > 1  # That verdict does not stand for real data.


@standin.isolated
def test_zeros_settle_no_new_size(tmp_path, standard):
    def sums(count):
        return lambda x, y, extra, n: floats(y, n).fill(floats(x, n)[: count(n)].sum())

    works = {0: sums(lambda n: n), 1: sums(lambda n: n // 4 * 4)}
    kernel = tuned(tmp_path, works=works, reference=standard and (lambda x, y, *_: y.fill(x.get().sum()).get()))
    for n, value, config in ((8, 1, 1), (7, 0, 0), (7, 1, 0)):
        kernel(gpuarray.to_gpu(np.full(n, value, "f")), y := data(n), None, n)
        assert (kernel.best["K"], y.get()[0]) == (config, n * value)
    assert "wrong result" in kernel.trials[1].error


@standin.isolated
def test_endless_integers_take_bounded_memory(tmp_path):
    kernel = tuned(tmp_path, key=lambda *_: 0)
    with (
        mock.patch.multiple(choosing, MOST_CALLS=5, _MOST_STORED=3),
        mock.patch("jitcache.tuning.kernel.MOST_CALLS", 5),
        mock.patch.object(choosing.Store, "put_check") as stored,
    ):
        assert [best(kernel, n) for n in range(20, 4, -1)] == [1, 0, 0, 0] * 4
    assert stored.call_count == 3
    (chooser,) = kernel._choosers.values()
    assert max(len(kernel._by_summary), len(chooser._final)) <= 5


@pytest.mark.parametrize("on_host", [False, True])
@standin.isolated
def test_skipping_outputs_that_were_right_already_is_noticed(tmp_path, standard, on_host):
    values = np.arange(1, 8, dtype="f")
    zero_tail = np.where(values > 4, 0, values)
    with mock.patch.object(comparers, "load_kernels", (lambda _: {}) if on_host else comparers.load_kernels):
        for case, (x, y) in enumerate([(values, values), (values, values - zero_tail), (zero_tail, 0 * values)]):
            kernel = tuned(tmp_path, standard, key=lambda *_, case=case: case)
            assert best(kernel, 7, gpuarray.to_gpu(x), gpuarray.to_gpu(y)) == 0
            assert "3 of 7 values of y differ" in kernel.trials[1].error
    assert on_host == all("copy" in call["kernel"] for call in standin.calls("launch"))


@standin.isolated
def test_integers_are_changed_unless_they_may_be_locks():
    def call(body, reference=None):
        seen = []

        def work(k, y, flags):
            seen.append(floats(flags, 1).view("i")[0])
            floats(y, 1)[0], floats(flags, 1 - k + 1)[1:] = 1, 0

        emulate(**{f"markILi{k}": ("QQ", lambda *args, k=k: work(k, *args)) for k in (0, 1)})
        source = f"template <int K> __global__ void mark(float* y, int* flags) {{ *y = K; {body}; }}"
        kernel = autotune(source, "mark<{K}>", {"K": [0, 1]}, launch, reference=reference, backend="nvrtc")
        kernel(gpuarray.zeros(1, "f"), gpuarray.zeros(2, "i"))
        return kernel.best["K"], any(seen)

    locks = "while (atomicCAS(flags, 0, 1)) {}"
    warnings.simplefilter("ignore")
    assert call("*flags = 0") == (0, True)
    assert call(locks) == call(locks, lambda y, flags: y.set(np.ones(1, "f"))) == (1, False)


@standin.isolated
def test_configs_that_all_add_to_zeros_may_have_a_reference_that_overwrites(tmp_path):
    def adds(x, y, extra, n):
        floats(y, n)[:] += floats(x, n)

    kernel = tuned(tmp_path, "reference", works={0: adds, 1: lambda x, y, extra, n: adds(x, y, extra, n // 4 * 4)})
    with pytest.warns(jitcache.TuningWarning, match="every config skips or adds to some outputs") as caught:
        for n in (8, 7):
            best(kernel, n, gpuarray.to_gpu(np.arange(n, dtype="f") % 6))
            assert [trial.error is None for trial in kernel.trials] == [True, n == 8]
    assert len(caught) == 1


@standin.isolated
def test_memory_beyond_a_view_is_restored_and_compared(tmp_path):
    def adds(count):
        def work(x, y, extra, n):
            floats(y, n)[: count(n)] += 1

        return work

    kernel, whole = (
        tuned(tmp_path, works={0: adds(lambda n: n), 1: adds(lambda n: n // 4 * 4)}),
        gpuarray.zeros(12, "f"),
    )
    for n, config in ((8, 1), (7, 0)):
        kernel(data(8), whole[2:3], None, n)
        assert kernel.best["K"] == config
    assert whole.get().tolist() == [0, 0, 2, 2, 2, 2, 2, 2, 2, 1, 0, 0]


@standin.isolated
def test_a_winner_that_overruns_at_a_new_size_does_no_harm(tmp_path, standard):
    kernel = tuned(tmp_path, standard, works={1: lambda x, y, extra, n: right(x, y, extra, -(-n // 4) * 4)})
    assert (best(kernel, 8), best(kernel, 7, data(8))) == (1, 0)
    assert kernel.trials[1].error.startswith("stray write: ")
    whole = gpuarray.zeros(8, "f")
    assert (best(kernel, 6, data(8), whole[:6]), whole.get()[6:].tolist()) == (0, [0, 0])


@standin.isolated
def test_an_overrun_that_the_call_caused_is_not_held_against_the_configs(tmp_path):
    with pytest.raises(jitcache.TuningError, match="stray write"):
        tuned(tmp_path, works={1: right})(data(8), data(7), None, 8)
    best(tuned(tmp_path), 8)


FAULTS = """
import sys, jitcache, standin.tuning
standin.tuning.emulate()
def launch(config, y, n):
    standin.configure(microseconds=500 - 100 * config["K"])
    return {"block": 1 + config["K"]}
kernel = jitcache.autotune(
    "__global__ void add(float* y, int n) { *y += 1; }", "add", {"K": [0, 1]}, launch, key=lambda *_: sys.argv[1],
    reference=lambda y, n: y.set(y.get() + 1), backend="nvrtc",
)
for n in (8, 7):
    if n == 7 and sys.argv[2:]:
        standin.tuning.emulate(add=("Q", lambda y: standin.configure(fault=700)))
    kernel(jitcache.gpuarray.zeros(2, "f"), n)
    print(kernel.best)
"""


def test_a_winner_that_faults_at_a_new_size_is_named_and_then_skipped(tmp_path):
    assert "add faulted with K=1 while it was tuned or checked" in standin.run(FAULTS, tmp_path, "fault").stderr
    assert standin.run(FAULTS, tmp_path).stdout == "{'K': 1}\n{'K': 0}\n"


@standin.isolated
def test_other_work_on_the_rest_of_an_allocation_is_kept(tmp_path):
    whole, done = gpuarray.zeros(9, "f"), []

    def beside_another_stream(*args):
        right(*args)
        done.append(1)
        floats(whole.ptr, 9)[8] += 1

    assert best(tuned(tmp_path, works=dict.fromkeys((0, 1), beside_another_stream)), 8, y=whole[:8]) == 1
    assert whole.get()[8] == len(done)
    # The same holds when the input is a raw address in that allocation.
    kernel = tuned(tmp_path / "raw", works=dict.fromkeys((0, 1), beside_another_stream))
    whole[4:8].set(np.arange(1, 5, dtype="f"))
    kernel(whole.ptr + 16, whole[:4], None, 4)
    assert whole.get().tolist() == [1, 2, 3, 4] * 2 + [len(done)]


@standin.isolated
def test_the_outputs_grow_as_configs_are_met(tmp_path):
    def with_workspace(x, y, extra, n):
        right(x, y, extra, n)
        floats(extra, 1)[0] += 1

    x, works = data(8), {3: lambda *_: None, 4: with_workspace}
    for ignore, config in (("extra", 4), ((), 0)):
        kernel, extra = tuned(tmp_path, None, (0, 4), works, ignore=ignore), gpuarray.zeros(1, "f")
        with mock.patch.object(Snapshot, "add", autospec=True, side_effect=Snapshot.add) as copied:
            kernel(x, gpuarray.zeros(8, "f"), extra, 8)
        assert (kernel.best["K"], extra.get()[0]) == (config, config // 4)
        assert {call.args[1].use.name for call in copied.call_args_list} == {"y", "extra"}
    # A first config that writes nothing must not win, even if the outputs are right already.
    for case, y in enumerate((gpuarray.zeros(8, "f"), data(8))):
        assert best(tuned(tmp_path, "reference", (3, 0), works, key=lambda *_, case=case: case), 8, y=y) == 0
    with pytest.raises(jitcache.TuningError, match="8 of 8 values of y differ"):
        tuned(tmp_path, "reference", [3], works)(x, y := gpuarray.zeros(8, "f"), None, 8)
    assert not y.get().any()


@standin.isolated
def test_what_any_config_writes(tmp_path):
    args = (*(AbstractArray("an array", "float32", 4, [8]) for _ in range(3)), 8)
    assert tuned(tmp_path, ks=(3, 0))._written_by_any(args) == {(1, 0)}
    assert tuned(tmp_path, ks=(3, 0, 4))._written_by_any(args) == {(1, 0), (2, 0)}
    assert tuned(tmp_path, ks=range(100), budget=1)._written_by_any(args) == {(0, 0), (1, 0), (2, 0)}
    os.environ["JITCACHE_REQUIRE_HIT"] = "1"
    assert tuned(tmp_path, ks=(3, 7))._written_by_any(args) == {(0, 0), (1, 0), (2, 0)}


@standin.isolated
def test_no_warning_hides_another(tmp_path):
    works = {2: lambda x, y, extra, n: right(x, y, extra, n + 1)}
    for _ in ("tuned", "stored"):
        kernel = tuned(tmp_path, None, (0, 1, 2), works)
        with pytest.warns(jitcache.TuningWarning) as caught:
            best(kernel, 7, data(8))
        assert [("must not" in str(each.message), "disagree" in str(each.message)) for each in caught] == [
            (True, False),
            (False, True),
        ]
    kernel, zeros = tuned(tmp_path), gpuarray.zeros(64, "f")
    with pytest.warns(jitcache.TuningWarning, match="during a capture"):
        best(kernel, 64, stream=standin.CAPTURING)
    with pytest.warns(jitcache.TuningWarning, match="on this data"):
        best(kernel, 64, zeros)


@standin.isolated
def test_a_tuning_of_version_1_is_checked_again(tmp_path):
    """Its checks passed a config that skips outputs which are right already."""
    from jitcache.cache.storage import timings

    def as_version_1(record, encode=timings.encode):
        fields = json.loads(encode(record)) | {"version": 1}
        return json.dumps({name: fields[name] for name in fields.keys() - {"builds", "alignments"}}).encode()

    with mock.patch.object(timings, "encode", as_version_1), mock.patch("jitcache.tuning.problem._REVISION", 1):
        assert best(tuned(tmp_path, works={1: right}, ks=(0, 1)), 7) == 1
        tuned(tmp_path)._any_instance((data(7), data(7), None, 7))
    for settings in ({"JITCACHE_REQUIRE_HIT": "1"}, {}):
        with mock.patch.dict(os.environ, settings):
            assert best(tuned(tmp_path), 7, y=data(7)) == 0


@standin.isolated
def test_a_stored_tuning_follows_the_reference(tmp_path):
    def scaled(factor, calls):
        def reference(x, y, extra, n):
            calls.append(n)
            y.set(factor * x.get())

        return reference

    for is_stored in (False, True):
        kernel = tuned(tmp_path, reference=scaled(1, calls := []))
        assert ([best(kernel, n) for n in (8, 7, 6)], not calls) == ([1, 0, 0], is_stored)
    with pytest.raises(jitcache.TuningError, match="wrong result"):
        best(tuned(tmp_path, reference=scaled(2, [])), 8)
    # As with a model's random weights, another reference that agrees costs only a check of the winner.
    assert best(tuned(tmp_path, reference=scaled(1.0, [])), 8) == 1
    assert not [call for call in standin.calls("launch", "graph") if "Li0" in call.get("kernel", "Li0")]


@standin.isolated
def test_what_launch_can_reach_does_not_end_a_tuning(tmp_path):
    for step, n in enumerate((8, 7)):
        best(tuned(tmp_path, works={1: right}, launch=lambda config, *_, step=step: launch(config)), n)
        assert bool(standin.calls("graph")) == (step == 0)


@standin.isolated
def test_another_address_is_not_another_size(tmp_path):
    kernel, inputs = tuned(tmp_path), [data(9) for _ in range(2)]
    for address, is_checked in ((inputs[0].ptr, True), (inputs[1].ptr, False), (inputs[1].ptr + 4, True)):
        kernel(address, gpuarray.zeros(8, "f"), None, 8)
        assert (runs() > 1) == is_checked


@standin.isolated
def test_a_capture_after_a_warm_up_on_zeros_says_that_it_is_not_tuned(tmp_path):
    kernel, zeros = tuned(tmp_path, works={1: right}), data(7)
    assert (best(kernel, 8), best(kernel, 7, zeros.fill(0))) == (1, 0)
    with pytest.warns(jitcache.TuningWarning, match="Use real data"):
        best(kernel, 7, zeros, stream=standin.CAPTURING)


@standin.isolated
def test_a_small_view_of_an_allocation_that_there_is_no_room_to_copy(tmp_path):
    def writing(index):
        def work(x, y, extra, n):
            right(x, y, extra, n)
            floats(y, index + 1)[index] += 1

        return work

    whole, far = gpuarray.zeros(1 << 18, "f"), 1 << 17
    with mock.patch.object(overruns, "has_room_for", lambda _: False), mock.patch.object(overruns, "_MOST_GUARD", 256):
        with mock.patch.object(overruns.api, "call", wraps=overruns.api.call) as called:
            assert best(tuned(tmp_path), 8, y=whole[:8]) == 1
        assert max(call.args[3] for call in called.call_args_list if call.args[0] == "cuMemcpyAsync") <= 512
        assert best(tuned(tmp_path / "near", works={1: writing(8)}), 8, y=whole[:8]) == 0
        assert not whole.get()[8:].any()

        def beside_another_stream(*args):
            right(*args)
            floats(whole.ptr, far + 1)[far] += 1

        assert best(tuned(tmp_path / "busy", works={1: beside_another_stream}), 8, y=whole[:8]) == 1
        with pytest.raises(jitcache.UsageError, match="far beyond the view y"):
            best(tuned(tmp_path / "far", works={1: writing(far)}), 8, y=whole[:8])
