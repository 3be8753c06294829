"""What a tuning stores and reuses, on the stand-in. There every config does the same, in a time that a test sets."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import standin
from standin.tuning import emulate
from support import HIDE_NVCC, ROOT, cli, write

import jitcache
from jitcache import autotune, gpuarray
from jitcache.cache.storage import timings

SOURCE = """
#include "step.h"
static_assert(N != 13, "unlucky");
__global__ void add(float* y, int n) { if (threadIdx.x < n) y[threadIdx.x] += STEP * (N % 100); }
"""


def tune(folder, values=(3, 1, 2), source=SOURCE, n=100, **options):
    """Tune as a new process would. Returns the kernel, and how many times something was timed or loaded."""
    if not Path(folder, "step.h").exists():
        write(Path(folder, "step.h"), "#define STEP 5\n")
    emulate()
    options.setdefault("cache_dir", os.path.join(folder, "cache"))
    kernel = autotune(source, "add", {"N": values}, launch, include_dirs=[folder], **options)
    standin.calls()
    kernel(gpuarray.zeros(n, np.float32), n)
    calls = [call["call"] for call in standin.calls()]
    return kernel, calls.count("graph"), calls.count("load")


def launch(config, y, n):
    """The stand-in's next launches take 100 µs for each unit of N. A config is timed right after this is called."""
    standin.configure(microseconds=100 * (config["N"] % 100))
    return {"block": 32}


def tried(kernel):
    return [trial.config["N"] for trial in kernel.trials]


@standin.isolated
def test_a_later_tuning_builds_and_loads_only_the_winner(tmp_path):
    first, timed, _ = tune(tmp_path, (3, 13, 1, 2))
    assert (first.best, tried(first), timed > 0) == ({"N": 1}, [3, 13, 1, 2], True)
    assert "unlucky" in first.trials[1].error
    with mock.patch("subprocess.Popen", side_effect=AssertionError("a process was started")):
        # For new sizes, the first config and the kernels that compare are loaded too, but only once.
        for n, modules in ((100, 1), (120, 3), (120, 1)):
            later, timed, loaded = tune(tmp_path, (3, 13, 1, 2), n=n)
            assert (later.best, later.trials, timed, loaded) == (first.best, first.trials, 0, modules)
    assert tune(tmp_path, (3, 13, 1, 2), n=200)[1] > 0


@standin.isolated
def test_another_macro_is_not_taken_for_a_tuned_define(tmp_path):
    with pytest.warns(jitcache.CompilerWarning, match='"STEP" redefined') as caught:
        kernel = tune(tmp_path, source="#define STEP 4\n" + SOURCE)[0]
    assert (kernel.best, len(caught)) == ({"N": 1}, 1)


@standin.isolated
def test_what_tunes_again(tmp_path):
    _, everything, _ = tune(tmp_path)
    assert tune(tmp_path, source="// A comment.\n" + SOURCE)[1] == 0
    write(tmp_path / "step.h", "// Another.\n#define STEP 5\n")
    assert tune(tmp_path)[1] == 0
    assert tune(tmp_path, (3, 1, 2, 101, 203))[1] == 0  # These give binaries that have been timed.
    assert tune(tmp_path, (9, 3, 1, 2))[1] in range(1, 6)
    assert tried(tune(tmp_path, where=lambda config: config["N"] > 1)[0]) == [3, 2]
    write(tmp_path / "step.h", "#define STEP (N == 1 ? 5 : 7)\n")  # The winner's own code stays as it was.
    assert 0 < tune(tmp_path)[1] < everything


@standin.isolated
def test_an_edit_that_the_winner_does_not_see(tmp_path):
    write(tmp_path / "step.h", '#if N == 1\n#define STEP 5\n#else\n#include "other.h"\n#endif\n')
    write(tmp_path / "other.h", "#define STEP 6\n")
    tune(tmp_path)
    assert tune(tmp_path)[1] == 0
    write(tmp_path / "other.h", "#define STEP 77\n")
    assert tune(tmp_path)[1] > 0


@standin.isolated
def test_a_config_that_does_not_compile_is_not_compiled_again(tmp_path):
    from jitcache.tuning import candidates

    tune(tmp_path, (1, 13))
    with mock.patch.object(candidates, "run_one", wraps=candidates.run_one) as run:
        assert tried(tune(tmp_path, (1, 13, 2))[0]) == [1, 13, 2]
    assert {call.args[0].request.defines for call in run.call_args_list} == {(), (("N", "1"),), (("N", "2"),)}


@standin.isolated
def test_timings_travel_and_can_be_required(tmp_path):
    first, *_ = tune(tmp_path, (3, 13, 1))
    listed = json.loads(cli("list", "--json", "--cache-dir", tmp_path / "cache").stdout)["timings"]
    assert [(each["kernel"], each["arguments"], each["best"]) for each in listed] == [
        ("add", "float32[128], 128", {"N": "1"})
    ]
    assert "N=1" in cli("list", "--cache-dir", tmp_path / "cache", COLUMNS=200).stdout
    assert cli("export", tmp_path / "bundle.zip", "--cache-dir", tmp_path / "cache").returncode == 0
    os.environ.update(JITCACHE_READONLY_DIRS=str(tmp_path / "bundle.zip"), JITCACHE_REQUIRE_HIT="1")
    later, timed, _ = tune(tmp_path, (3, 13, 1), cache_dir=tmp_path / "empty")
    assert (later.trials, timed) == (first.trials, 0)
    later, timed, loaded = tune(tmp_path, (3, 13, 1), n=99, cache_dir=tmp_path / "empty")
    assert (later.best, timed, loaded) == ({"N": 1}, 0, 3)
    with pytest.raises(jitcache.CacheMissError, match=r"no timing of N=3 on .* for \(float32\[1024\], 1024\)"):
        tune(tmp_path, (3, 1), n=1000, cache_dir=tmp_path / "empty")
    assert cli("clear", "--cache-dir", tmp_path / "cache").returncode == 0
    assert not list((tmp_path / "cache").glob("*/timings/*/*"))


@standin.isolated
def test_a_tuning_ships_to_a_machine_with_no_compiler(tmp_path):
    first, *_ = tune(tmp_path, (3, 13, 1))
    assert cli("export", tmp_path / "bundle.zip", "--cache-dir", tmp_path / "cache").returncode == 0
    jitcache.add_bundle(tmp_path / "bundle.zip")
    with_compiler = dict(os.environ)
    os.environ.update(HIDE_NVCC)
    for settings in ({}, {"PYCUDA_DISABLE_CACHE": "", "PYCUDA_DEFAULT_NVCC_FLAGS": "-O3"}):
        with (
            mock.patch.dict(os.environ, settings),
            mock.patch("jitcache.tuning.stored._PYTHON", "another"),
            mock.patch("jitcache.tuning.digests.digest", lambda _: "another"),
        ):
            for n, modules in ((100, 1), (110 + len(settings), 3)):
                later, timed, loaded = tune(tmp_path, (3, 13, 1), n=n, cache_dir=tmp_path / "empty")
                assert (later.trials, timed, loaded) == (first.trials, 0, modules)

    # For other sizes, it is tuned among the configs that were shipped, and their timings are kept.
    for is_timed in (True, False):
        other, timed, _ = tune(tmp_path, (13, 3, 2, 1), n=1000, cache_dir=tmp_path / "empty")
        assert (other.best, timed > 0) == ({"N": 1}, is_timed)
        assert [bool(trial.error) for trial in other.trials] == [True, False, True, False]
    with mock.patch.dict(os.environ, with_compiler, clear=True):
        other, *_ = tune(tmp_path, (13, 3, 2, 1), n=1000, cache_dir=tmp_path / "empty")
    assert [bool(trial.error) for trial in other.trials] == [True, False, False, False]
    with pytest.raises(ZeroDivisionError):  # The shipped result was checked in another way.
        tune(tmp_path, (3, 13, 1), reference=lambda *_: 1 / 0, cache_dir=tmp_path / "empty")
    write(tmp_path / "step.h", "#define STEP 6\n")
    with pytest.raises(jitcache.ToolchainError, match=r"step\.h changed"):
        tune(tmp_path, (3, 13, 1), cache_dir=tmp_path / "empty")


@standin.isolated
def test_a_broken_toolchain_ends_the_tuning(tmp_path):
    from jitcache.toolchain.nvcc.backend import NvccBackend

    def full_for_one(request, context, preprocess=NvccBackend.preprocess):
        if ("N", "1") in request.defines:
            raise OSError(28, "No space left on device")
        return preprocess(request, context)

    with (
        mock.patch.object(NvccBackend, "preprocess", staticmethod(full_for_one)),
        pytest.raises(jitcache.ToolchainError, match="No space"),
    ):
        tune(tmp_path)
    assert tune(tmp_path)[0].best == {"N": 1}


@standin.isolated
def test_with_only_its_configs_shipped_it_is_tuned_among_those(tmp_path):
    write(tmp_path / "step.h", "#define STEP 5\n")
    jitcache.build(SOURCE, defines={"N": 1}, include_dirs=[tmp_path], cache_dir=tmp_path / "cache")
    os.environ.update(HIDE_NVCC)
    kernel, timed, _ = tune(tmp_path)
    assert (kernel.best, timed > 0) == ({"N": 1}, True)


@standin.isolated
def test_an_executor_compiles(tmp_path):
    with ThreadPoolExecutor(2) as pool, mock.patch.object(pool, "submit", wraps=pool.submit) as submit:
        assert tune(tmp_path, (13, 2, 1), executor=pool)[0].best == {"N": 1}
    assert submit.call_count >= 3


@standin.isolated
def test_instances_share_runs_of_the_compiler(tmp_path):
    from jitcache.tuning import candidates

    source = "template <int N, class T> __global__ void add(T* y, int n) { static_assert(N != 13); *y += N; }"
    emulate()
    with mock.patch.object(candidates, "cores", lambda: 2):
        kernel = autotune(source, "add<{N}>", {"N": range(12, 0, -1)}, launch, cache_dir=tmp_path)
        kernel(gpuarray.zeros(8, np.float64), 8)
        assert (kernel.best, tried(kernel)) == ({"N": 1}, list(range(12, 0, -1)))
        assert standin.calls("launch")[-1]["kernel"] == "_Z3addILi1EdEvPT0_i"
        assert len(list(tmp_path.glob("*/entries/*/*"))) <= 4  # The comparison, the bare template, and two runs.
        kernel = autotune(source, "add<{N}>", {"N": [12, 13, 14, 2]}, launch, cache_dir=tmp_path)
        kernel(gpuarray.zeros(8, np.float64), 8)
    assert [trial.error is None for trial in kernel.trials] == [True, False, True, True]


@standin.isolated
def test_a_types_header_is_added_only_if_the_source_lacks_it(tmp_path):
    lacking = "template <int N, class T> __global__ void add(float* y, int n) { *y += N + sizeof(T); }"
    own = '#ifdef __CUDA_FP16_H__\n#error "it came before my macros"\n#endif\n#include <cuda_fp16.h>\n' + lacking
    emulate()
    for source, folder in ((lacking, tmp_path / "a"), (own, tmp_path / "b")):
        for is_stored in (False, True):
            kernel = autotune(source, "add<{N}, {T}>", {"N": [1], "T": [np.float16]}, launch, cache_dir=folder)
            kernel(gpuarray.zeros(8, np.float32), 8)
            assert (kernel.trials[0].error, not standin.calls("graph")) == (None, is_stored)


@standin.isolated
def test_a_search_goes_on_past_a_slow_build(tmp_path):
    from jitcache.tuning import candidates

    started, all_started, run_one = [], threading.Event(), candidates.run_one

    def slow_second(job, *args):
        if job.request.defines not in ((), (("N", "5"),)):
            started.append(job)
            if len(started) == 4:
                all_started.set()
            assert job is not started[0] or all_started.wait(100)
        return run_one(job, *args)

    with mock.patch.object(candidates, "cores", lambda: 2), mock.patch.object(candidates, "run_one", slow_second):
        kernel, *_ = tune(tmp_path, (5, 4, 3, 2, 1), budget=1000)
    assert (tried(kernel)[0], sorted(tried(kernel))) == (5, [1, 2, 3, 4, 5])
    assert tune(tmp_path, (5, 4, 3, 2, 1), budget=1000)[1:] == (0, 1)


@standin.isolated
def test_a_capture_gets_the_first_config_and_one_warning(tmp_path):
    write(tmp_path / "step.h", "#define STEP 5\n")
    kernel = autotune(SOURCE, "add", {"N": [13, 2, 1]}, launch, include_dirs=[tmp_path], cache_dir=tmp_path / "cache")
    y = gpuarray.zeros(8, np.float32)
    emulate()
    with pytest.warns(jitcache.TuningWarning, match="during a capture") as caught:
        kernel(y, 8, stream=standin.CAPTURING)
        kernel(y, 8, stream=standin.CAPTURING)
    assert (len(caught), kernel.best, len(standin.calls("launch", "graph"))) == (1, {"N": 2}, 2)
    kernel(y, 8)
    assert kernel.best == {"N": 1}
    html = kernel._repr_html_()
    assert (html.count("<circle"), html.count("<tr"), "unlucky" in html) == (2, 4, True)


@standin.isolated
def test_every_candidate_gets_the_memory_of_a_host_array(tmp_path):
    source, y = "__global__ void add(float* y, int n) { *y += N; }", jitcache.InOut(np.zeros(8, np.float32))
    emulate()
    autotune(source, "add", {"N": [1, 2]}, launch, cache_dir=tmp_path)(y, 8)
    addresses = [call["params"][0] for call in standin.calls("launch") if call["kernel"] == "add"]
    # Each config first runs once on a copy, to find out whether it writes outside the array.
    assert addresses.count(int(y.get_device_alloc()).to_bytes(8, "little")) == len(addresses) - 2
    assert y.array.tolist() == [1, 1, 0, 0, 0, 0, 0, 0]


@standin.isolated
def test_what_cannot_be_tuned(tmp_path):
    def call(parameter, *args, body="", **keywords):
        source = f"struct Job {{ const float* x; float* y; }}; __global__ void k({parameter}) {{ {body}; }}"
        autotune(source, "k", {"N": [1]}, lambda *_: {"block": 1}, backend="nvrtc")(*args, **keywords)

    y = gpuarray.zeros(8, np.float32)
    addresses, address = gpuarray.zeros(2, np.uint64), int(y.gpudata)
    surface = type("SurfaceObject", (), {"__module__": "cupy", "ptr": 1})()
    for parameters, args, body in [
        ("float* y", [address], "*y = 1"),
        ("Job j", [(y, address)], "*j.y = 1"),
        ("Job j", [bytes(16)], "*j.y = 1"),
        ("float** y", [addresses], "**y = 1"),
        ("cudaSurfaceObject_t s", [surface], "surf1Dwrite(1, s, 0)"),
        ("cudaSurfaceObject_t s, float* y", [1, y], "surf1Dwrite(*y += 1, s, 0)"),
        ("size_t address, float* y", [address, y], "*(float*)address += *y"),
    ]:
        with pytest.raises(jitcache.ArgumentError, match=r"argument 1 .* is or holds a raw address"):
            call(parameters, *args, body=body)
    for parameter, value in [("const float* x", address), ("Job j", (address, y)), ("float* y", None)]:
        call(parameter, value)
    with pytest.raises(jitcache.ArgumentError, match="needs int32 elements"):
        call("int* y", y)
    with pytest.raises(jitcache.ArgumentError, match="takes its sizes from launch="):
        call("float* y", y, block=1)
    with pytest.raises(jitcache.LogicError, match="no kernel is named 'j'"):
        autotune("__global__ void k() {}", "j", {"N": [1]}, lambda *_: {"block": 1}, cache_dir=tmp_path)()
    with pytest.raises(jitcache.TuningError, match=r"(?s)none of the 1 configs.*1 like this: does not compile.*N=1"):
        call("flot* y", y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": [1]}, "space must be a dict"),
        ({"space": {"N": 3}}, r"space\['N'\] must be a list"),
        ({"space": {"N": []}}, "has no values"),
        ({"space": dict.fromkeys("ABCDEF", range(10))}, "1,000,000 configs, too many to try. Give budget="),
        ({"name": "add<{M}>"}, "the field {M}, which is not in space"),
        ({"defines": {"N": 1}}, "N is in both space and defines"),
        ({"launch": {"block": 1}}, "launch= must be a function"),
        ({"budget": 0}, "budget must be a number that is above zero"),
        ({"rtol": -1}, "rtol must be a number that is zero or more"),
        ({"ignore": 3}, "ignore= must have the names of parameters"),
        ({"space": {"N": [(1, 2)]}}, r"in space\['N'\], \(1, 2\) is not"),
        ({"executor": 4}, "executor must be"),
        ({"blocks": 4}, "unknown keyword 'blocks'"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((jitcache.ArgumentError, jitcache.UsageError), match=message):
        autotune(**{"source": SOURCE, "name": "add", "space": {"N": [1]}, "launch": launch, **changes})


def test_the_samples_of_version_1_open():
    kinds = (timings.StoredTiming, timings.StoredResult, timings.StoredFailures, timings.StoredResult)
    lines = (ROOT / "tests/samples/timings-v1.jsonl").read_bytes().splitlines()
    lines.append((ROOT / "tests/samples/timings-v1-with-python.json").read_bytes())
    records = list(map(timings.decode, lines, kinds))
    assert [record.python for record in records[1::2]] == [None, "cpython-311"]
    for line, record in zip(lines, records, strict=True):
        assert (json.loads(line) | {"version": 2}).items() <= json.loads(timings.encode(record)).items()


def test_the_sample_of_version_2_opens():
    names = ("Timing", "Result", "Failures", "Check", "Macros")
    kinds = [getattr(timings, f"Stored{name}") for name in names]
    lines = (ROOT / "tests/samples/timings-v2.jsonl").read_bytes().splitlines()
    _, result, _, check, macros = records = list(map(timings.decode, lines, kinds))
    assert (result.alignments, check.trials[-1].config, macros.launch_only) == ([16], {"N": "2"}, ["block"])
    assert list(map(timings.encode, records)) == lines
    for line, kind in zip(lines, kinds, strict=True):
        fields = json.loads(line)
        assert [name for name in fields if timings.decode(json.dumps(fields | {name: [7.5]}).encode(), kind)] == []
