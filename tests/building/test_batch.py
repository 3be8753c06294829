import multiprocessing
import os
import pickle
import pty
import select
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from support import (
    ARCH,
    STORE,
    build_elsewhere,
    compiles,
    environment,
    is_running,
    processes,
    python,
    store,
    wait_until,
    wrapper,
    write,
)  # fmt: skip

from jitcache import ArgumentError, BuildManyError, CompileError, UsageError, build_many


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)


def request(value, **more):
    return {"source": store(value), "arch": ARCH, "target": "ptx", **more}


def values(artifacts):
    return [next(n for n in range(100, 110) if b" %d;" % n in artifact.image) for artifact in artifacts]


def test_results_are_in_order_and_duplicates_are_built_once():
    with processes() as started:
        built = build_many(request(value, cache_dir=False) for value in (103, 101, 103, 102))
    assert (values(built), compiles(started)) == ([103, 101, 103, 102], 3)
    assert build_many([]) == []


def test_every_core_is_used(tmp_path):
    cores = min(len(os.sched_getaffinity(0)), 8)
    nvcc = wrapper(
        tmp_path / "nvcc", on_compile=f"touch in.$$; until [ $(ls in.* | wc -l) -ge {cores} ]; do sleep 0.05; done"
    )
    assert len(build_many([request(100 + n, nvcc=nvcc, timeout=60) for n in range(cores)])) == cores


def test_each_failure_is_reported_and_the_rest_are_kept():
    requests = [request(101), request("oops"), request(102, arch="sm_x"), {"sauce": ""}, "text", request(103)]
    with pytest.raises(BuildManyError, match=r"(?s)4 of 6 builds failed.*request 1: .*oops.*request 4") as caught:
        build_many(requests)
    error = pickle.loads(pickle.dumps(caught.value))
    assert {index: type(e) for index, e in error.errors.items()} == {
        1: CompileError,
        2: UsageError,
        3: ArgumentError,
        4: ArgumentError,
    }
    assert values(error.results[::5]) == [101, 103] and error.results[1:5] == [None] * 4
    assert build_elsewhere(**request(103)).origin == "disk"


@pytest.mark.parametrize("arguments", [{"jobs": 0}, {"executor": object()}, {"requests": request(1)}])
def test_bad_arguments(arguments):
    with pytest.raises((UsageError, ArgumentError), match=next(iter(arguments))):
        build_many(**{"requests": [], **arguments})


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request, tmp_path_factory, monkeypatch):
    """Its workers have another working directory and another cache folder."""
    elsewhere = tmp_path_factory.mktemp("worker")
    if request.param == "threads":
        with ThreadPoolExecutor(2) as pool:
            yield pool
    elif request.param == "processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), os.chdir, (elsewhere,)) as pool:
            yield pool
    else:
        from distributed import Client, LocalCluster

        settings = {"host": "127.0.0.1", "dashboard_address": None, "env": {"JITCACHE_CACHE_DIR": str(elsewhere)}}
        settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster, Client(cluster) as client:
            client.run(os.chdir, elsewhere)
            yield client.get_executor()


def test_an_executors_results_land_in_the_callers_cache(executor, monkeypatch):
    requests = [request(f"BASE + {n} + FLAG", include_dirs=["inc"], options="-include v.h") for n in range(3)]
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DFLAG=1")
    for base in (100, 103):
        write("inc/v.h", f"#define BASE {base}")
        with processes() as started:
            built = build_many(requests, executor=executor)
        assert values(built) == [base + 1, base + 2, base + 3] and {a.origin for a in built} == {"compiled"}
        assert isinstance(executor, ThreadPoolExecutor) or not [c for c in started if "nvcc" in c[0]]
    assert built[0].miss_reason == "header inc/v.h changed"
    again = build_elsewhere(**requests[0])
    assert (again.origin, again.processes, again.image) == ("disk", 0, built[0].image)
    assert {artifact.origin for artifact in build_many(requests, executor=executor)} == {"memory"}
    with pytest.raises(BuildManyError, match="oops") as caught:
        build_many([request("oops"), request(109, cache_dir=False)], executor=executor)
    assert values(caught.value.results[1:]) == [109]


def test_a_worker_that_sees_another_header_gives_no_wrong_binary(tmp_path):
    class Stale(ThreadPoolExecutor):
        def submit(self, work, parcel):
            write("inc/v.h", "#define V 101")
            future = super().submit(work, parcel)
            future.result()
            write("inc/v.h", "#define V 102")
            return future

    with Stale() as pool:
        assert values(build_many([request("V", include_dirs=["inc"], options="-include v.h")], executor=pool)) == [102]


def test_with_prefork_this_process_never_forks():
    program = f"""if True:
        import pytools.prefork
        pytools.prefork.enable_prefork()
        import os, sys, jitcache
        def refuse(event, arguments):
            assert event not in ("subprocess.Popen", "os.fork", "os.posix_spawn"), event
        sys.addaudithook(refuse)
        os.environ["NVCC_APPEND_FLAGS"] = "-DFLAG=100"
        requests = [dict(source={STORE!r}, arch=90, target="ptx", defines=dict(V=f"FLAG + {{n}}")) for n in (0, 1, 2, "oops")]
        try:
            jitcache.build_many(requests, jobs=4)
        except jitcache.BuildManyError as error:
            print([b" %d;" % (100 + n) in error.results[n].image for n in range(3)], "oops" in str(error.errors[3]))"""
    assert python(program).stdout == "[True, True, True] True\n"


def test_ctrl_c_stops_every_build(tmp_path):
    (tmp_path / "tmp").mkdir()
    nvcc = wrapper(tmp_path / "nvcc", on_compile="sleep 300 & touch pid.$!; wait")
    program = f"import signal, jitcache; signal.signal(2, signal.default_int_handler); jitcache.build_many({[request(n, nvcc=nvcc) for n in range(6)]}, jobs=2)"
    with subprocess.Popen(
        [sys.executable, "-c", program], env=environment(TMPDIR=tmp_path / "tmp"), stderr=subprocess.PIPE
    ) as child:
        wait_until(lambda: len(list(tmp_path.glob("pid.*"))) == 2)
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=30)[1]
    wait_until(lambda: not any(is_running(path.suffix[1:]) for path in tmp_path.glob("pid.*")))
    assert len(list(tmp_path.glob("pid.*"))) == 2 and os.listdir("tmp") == []


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(tmp_path):
    nvcc = wrapper(tmp_path / "nvcc", on_compile="sleep 0.5")
    program = (
        f"import jitcache; jitcache.build_many({[request(n, nvcc=nvcc, cache_dir=False) for n in range(2)]}, jobs=1)"
    )
    assert python(program).stderr == ""
    reader, writer = pty.openpty()
    subprocess.run([sys.executable, "-c", program], env=environment(TERM="xterm"), stderr=writer, check=True)
    shown = b""
    while select.select([reader], [], [], 0.1)[0]:
        shown += os.read(reader, 1 << 16)
    assert b"1/2" in shown
    os.close(reader), os.close(writer)
