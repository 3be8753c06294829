"""What does not change the binary does not cost a compile, and a miss says why it is one."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import (
    ARCH,
    BUILD,
    NVCC,
    SAXPY,
    STORE,
    build_elsewhere,
    compiles,
    environment,
    finish_build,
    processes,
    python,
    start_build,
    store,
    wrapper,
    write,
)  # fmt: skip

from jitcache import CacheMissError, build
from jitcache.cache import memory


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)


def checkout(folder):
    write(f"{folder}/inc/v.h", "#pragma once\n#define V 1\n__device__ int unused(int a) { return a; }")
    return {
        "source": write(f"{folder}/k.cu", '#include "v.h"' + STORE).absolute(),
        "include_dirs": [Path(folder, "inc").absolute()],
    }


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_a_hit_starts_no_process_and_imports_nothing_heavy(backend):
    source = "#include <cuda_fp16.h>\n" + SAXPY
    first = build(source, arch=ARCH, backend=backend)
    report = "\nprint(*{'numpy', 'cuda', 'pytools', 'subprocess', 'logging', 'platformdirs', 'rich', 'fcntl'} & set(sys.modules))"
    arguments = f'{{"source": {source!r}, "arch": 90, "backend": "{backend}"}}'.replace("'", '"')
    result, heavy = python(BUILD + report, arguments).stdout.split("\n")[:2]
    assert '"origin": "disk"' in result and '"processes": 0' in result and first.image.hex() in result
    assert heavy == ""


def test_a_hit_compiles_no_annotation():
    build(SAXPY, arch=ARCH)
    program = (
        "import sys, typing; texts = []; sys.addaudithook(lambda event, args: event == 'compile' and texts.append(args))\n"
        f"import jitcache; print(jitcache.build({SAXPY!r}, arch=90).origin)\n"
        "print([text for text, name in texts if name == '<string>' and not text.startswith(b'lambda')])"
    )
    assert python(program).stdout == "disk\n[]\n"


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_a_touch_a_new_checkout_and_a_copied_cache(backend, cache, tmp_path):
    first = build(**checkout("one"), arch=ARCH, backend=backend)
    os.utime("one/inc/v.h")
    shutil.copytree(cache, tmp_path / "copy")
    for folder, arguments in (("one", {}), ("two", {}), ("two", {"cache_dir": tmp_path / "copy"})):
        again = build_elsewhere(**checkout(folder), backend=backend, **arguments)
        assert (again.origin, again.key, again.processes) == ("disk", first.key, 0)


def test_comment_and_layout_edits():
    request = checkout("p")
    key = build(**request, arch=ARCH).key
    write(
        "p/inc/v.h",
        "// one\n#pragma once\n\n#define V 1 // two\n__device__ int /* three\n\n */ unused(/**/int a)\n{\n"
        + "\n" * 20
        + "return a;}",
    )
    write("p/k.cu", '/* four */\n\n#include "v.h"\n\n' + STORE + "// five")
    with processes() as started:
        assert build(**request, arch=ARCH).key == key
        assert build(**request, arch=ARCH, defines={"UNUSED": 1}, options=["-Inowhere"]).key == key
    assert compiles(started) == 0


def test_another_python_version():
    others = [
        path
        for minor in (10, 11, 12, 13)
        if minor != sys.version_info.minor
        for path in (shutil.which(f"python3.{minor}"), *Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python"))
    ]
    working = [
        path for path in others if path and subprocess.run([path, "-c", ""], capture_output=True).returncode == 0
    ]
    if not working:
        pytest.skip("there is no other Python")
    key = build(store(1), arch=ARCH).key
    program = f"import jitcache; a = jitcache.build({store(1)!r}, arch=90); print(a.origin, a.key)"
    for path in working:
        assert subprocess.check_output([path, "-c", program], env=environment(), text=True) == f"disk {key}\n"


def test_the_same_toolkit_at_another_path_gives_the_same_key(tmp_path, toolkit_copy):
    source = "#include <cub/block/block_reduce.cuh>\n" + SAXPY
    first = build(source, arch=ARCH)
    second = build(source, arch=ARCH, nvcc=toolkit_copy(tmp_path / "cuda") / "bin/nvcc")
    assert (second.origin, second.key) == ("disk", first.key)


def test_eight_processes_compile_once(tmp_path):
    nvcc = wrapper(tmp_path / "nvcc", on_compile="echo >> compiles; sleep 1")
    results = list(map(finish_build, [start_build(store(1), nvcc=nvcc) for _ in range(8)]))
    assert Path("compiles").read_text() == "\n"
    assert sorted(result.origin for result in results) == ["compiled", *["disk"] * 7]
    assert len({result.image for result in results}) == 1


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
def test_eight_threads_compile_once(backend):
    with ThreadPoolExecutor(8) as pool:
        origins = list(pool.map(lambda _: build(store(1), arch=ARCH, backend=backend).origin, range(8)))
    assert origins.count("compiled") == 1


def test_different_keys_compile_side_by_side(tmp_path):
    # Each compile waits for the other to have begun.
    meet = "touch in.$$; until [ $(ls in.* | wc -l) -ge 2 ]; do sleep 0.05; done"
    nvcc = wrapper(tmp_path / "nvcc", on_compile=meet)
    with ThreadPoolExecutor(2) as pool:
        assert [a.origin for a in pool.map(lambda n: build(store(n), arch=ARCH, nvcc=nvcc, timeout=60), (1, 2))] == [
            "compiled"
        ] * 2


def test_miss_reasons_and_the_log(monkeypatch, capsys):
    source = 'extern "C" __global__ void k(float *x) { *x = sinf(*x) + N; }'
    monkeypatch.setenv("JITCACHE_LOG", "info")
    steps = [
        ({}, "the source (kernel.cu) is new or changed"),
        ({"options": "--use_fast_math"}, "options differ: +--use_fast_math"),
        ({"options": "--use_fast_math", "defines": {"N": 2}}, "defines differ: +N=2 -N=1"),
        ({"options": "--use_fast_math", "defines": {"N": 2}, "arch": 80}, "arch differs: sm_90 -> sm_80"),
        ({"cache_dir": False}, "the cache is disabled"),
        ({}, None),
    ]
    for change, reason in steps:
        assert build(source, **{"arch": ARCH, "defines": {"N": 1}, **change}).miss_reason == reason
    logged = build_elsewhere(source, options="-Xptxas=-O1", defines={"N": 1}).stderr
    assert "jitcache: kernel.cu: compiling, because options differ: +-Xptxas=-O1" in logged


def test_require_hit(monkeypatch):
    request = checkout("p")
    build(**request, arch=ARCH)
    monkeypatch.setenv("JITCACHE_REQUIRE_HIT", "1")
    write("p/inc/v.h", Path("p/inc/v.h").read_text() + "// A comment needs no compile.")
    assert build(**request, arch=ARCH).origin == "disk"
    write("p/inc/v.h", "#define V 2")
    with processes() as started, pytest.raises(CacheMissError, match=r"header p/inc/v\.h changed") as caught:
        build(**request, arch=ARCH)
    assert (caught.value.reason, compiles(started)) == ("header p/inc/v.h changed", 0)


def test_the_in_memory_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(memory.results, "max_items", 3)
    memory.results.clear()
    for value in range(5):
        build(store(value), arch=ARCH, backend="nvrtc")
    assert len(memory.results) == 3
    assert [build(store(value), arch=ARCH, backend="nvrtc").origin for value in (4, 0)] == ["memory", "disk"]


def test_the_same_source_gives_the_same_bytes():
    source = "namespace { __global__ void k(int *x) { *x = 1; } }"
    images = {build(source, NVCC, ["-w"], arch=ARCH, cache_dir=False, no_extern_c=True).image for _ in range(2)}
    assert len(images) == 1


def test_a_source_in_the_temporary_folder_that_probes_for_a_header(tmp_path, monkeypatch):
    """Where file times are exact, making the build's own folder must not look like a change beside the source."""
    make = tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "mkdtemp", lambda **arguments: time.sleep(0.05) or make(**arguments))
    path = write(tmp_path / "k.cu", "#if __has_include(<absent.h>)\n#endif\n" + store(1))
    build(path, arch=ARCH)
    with processes() as started:
        assert build(path, arch=ARCH).origin == "memory"
    assert not started
