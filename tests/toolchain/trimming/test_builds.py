"""When a build trims, when it does not, and what it stores."""

import os
import shutil
import signal
import sys

import pytest
from support import (
    ARCH,
    ROOT,
    build_elsewhere,
    files_in,
    fresh,
    include_folder,
    is_running,
    machine_code,
    script,
    start_build,
    store,
    wait_until,
    write,
)

from jitcache import CompileError, build, build_many
from jitcache.cache.manifest import variant
from jitcache.cache.storage import format
from jitcache.cache.storage.disk import DiskStore
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.prelude import stored
from jitcache.toolchain.trimming import index, indexing, reach

TRIMMED, REPEATED, RESUMED = "trimmed the headers", "compiling again with whole headers", "resumed from"
LOG = {"JITCACHE_LOG": "debug"}


@pytest.fixture
def warm(cold, messages, tmp_path, monkeypatch):
    """A cache that has the prelude and the index of `cuda_runtime.h`."""
    monkeypatch.chdir(tmp_path)
    build(store(0), arch=ARCH)
    assert not messages(TRIMMED)
    messages.clear()
    return cold


def records(cache, kind):
    return files_in(cache / "jitcache-v1" / kind)


def test_a_new_process_has_the_prelude_and_the_index(warm):
    result = build_elsewhere(store(1), env=LOG)
    assert TRIMMED in result.stderr and RESUMED in result.stderr and REPEATED not in result.stderr
    assert machine_code(result.image) == machine_code(fresh(store(1)))


def test_the_switch_turns_all_of_it_off(warm, messages, monkeypatch, tmp_path):
    monkeypatch.setenv("JITCACHE_TRIM_HEADERS", "0")
    build(store(1), arch=ARCH, cache_dir=tmp_path / "other")
    assert not (messages(TRIMMED) or messages(RESUMED))
    assert not (records(tmp_path / "other", "preludes") or records(tmp_path / "other", "indexes"))


@pytest.mark.parametrize("arguments", [{"keep": True}, {"cache_dir": False}, {"options": ["-G"]}], ids=str)
def test_a_build_that_gets_the_whole_text(arguments, warm, messages, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for value in (1, 2):
        build(store(value), arch=ARCH, **arguments)
    assert not messages(TRIMMED)


def test_another_host_compiler_gets_the_whole_text(warm, messages, monkeypatch):
    monkeypatch.setattr("jitcache.toolchain.nvcc.host_compiler.HostReport.is_gcc", False)
    for value in (1, 2):
        build("#include <stdint.h>\n" + store(value), arch=ARCH)
    assert not (messages(TRIMMED) or messages(RESUMED))


def test_an_error_is_that_of_the_whole_text(warm, messages, monkeypatch):
    source = "__global__ void k(int *x) { *x = min(x, 1) + missing; }"
    with pytest.raises(CompileError) as first:
        build(source, arch=ARCH)
    assert messages(REPEATED)
    monkeypatch.setenv("JITCACHE_TRIM_HEADERS", "0")
    with pytest.raises(CompileError) as whole:
        build(source, arch=ARCH)
    assert str(first.value) == str(whole.value)


def test_a_declaration_that_was_wrongly_dropped_costs_only_a_compile(warm, messages, monkeypatch):
    monkeypatch.setattr(reach, "trim", lambda texts, names, **_: [b"" for _ in texts])
    assert machine_code(build(store("threadIdx.x"), arch=ARCH).image) == machine_code(fresh(store("threadIdx.x")))
    assert messages(REPEATED) == 1


def test_a_header_that_a_macro_breaks_fails_every_time(warm):
    """The kernel needs none of the broken declarations, so a trimmed compile would succeed."""
    for value in (1, 2):
        with pytest.raises(CompileError, match=r"cuda_fp16\.h"):
            build("#define __hisinf 1\n#include <cuda_fp16.h>\n" + store(value), arch=ARCH)


@pytest.fixture
def toolkit(warm, toolkit_copy, tmp_path, monkeypatch):
    """The include folder of a toolkit to which a test may add headers."""
    home = toolkit_copy(tmp_path / "cuda")
    monkeypatch.setenv("JITCACHE_NVCC", str(home / "bin/nvcc"))
    return include_folder(home)


FILLER = "".join(f"typedef int filler{number};\n" for number in range(300))


@pytest.mark.parametrize(
    ("header", "source"),
    [
        (FILLER + "namespace open {\n", "#include <extra.h>\n}\n#define V 4\n"),
        (FILLER + "int member;\n", "struct S {\n#include <extra.h>\n};\n#define V sizeof(S)\n"),
    ],
    ids=["it leaves a scope open", "it is inside a declaration"],
)
def test_a_header_that_is_not_whole_declarations(header, source, toolkit, messages):
    write(toolkit / "extra.h", header)
    build(source, arch=ARCH)
    messages.clear()
    assert machine_code(build(source + store("V"), arch=ARCH).image) == machine_code(fresh(store(4)))
    assert not messages(TRIMMED)


def test_a_header_that_directly_follows_a_declaration_is_trimmed(warm, messages):
    build("inline int f() { return 1; }\n#include <vector>\nint x;\n#include <map>\n", arch=ARCH)
    assert messages(TRIMMED)


@pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")
def test_a_warning_about_a_trimmed_header_is_that_of_the_whole_text(toolkit, messages):
    functions = (f"inline __device__ int {name}() {{ int in_{name}; return 1; }}\n" for name in ("used", "other"))
    write(toolkit / "extra.h", FILLER + "".join(functions))
    logs = [build("#include <extra.h>\n" + store(f"used() + {value}"), arch=ARCH).log for value in (1, 2)]
    assert logs[0] == logs[1] and "in_other" in logs[1] and messages(REPEATED) == 1


def test_a_batch_in_an_empty_cache_prepares_once(cold, messages):
    artifacts = build_many([{"source": store("V"), "arch": ARCH, "defines": {"V": v}} for v in range(8)], jobs=4)
    assert len({artifact.image for artifact in artifacts}) == 8
    assert len(records(cold, "preludes")) == len(records(cold, "indexes")) == 1 and messages(TRIMMED)


@pytest.fixture
def indexed_here(cold, monkeypatch):
    """Builds in an empty cache, checks the stored index, and says whether this process made it."""
    made, make_index = [], indexing.make_index
    monkeypatch.setattr(indexing, "make_index", lambda marked: made.append(marked) or make_index(marked))
    trimmed._not_yet_stored.clear()

    def run():
        build(store(1), arch=ARCH)
        ((marked, _),), (path,) = trimmed._indexed.items(), records(cold, "indexes")
        content = format.unseal("indexes", path.name, path.read_bytes())
        assert index.decode(content) == index.decode(index.encode(make_index(marked))) != index.NOT_SPLIT
        return bool(made)

    return run


def test_another_process_indexes_large_headers(indexed_here):
    assert not indexed_here()


@pytest.mark.parametrize(
    "body", [None, "exit 1", "exit 0", 'for last; do :; done; echo "{" > "$last.index"'], ids=lambda body: str(body)[:6]
)
def test_this_process_indexes_if_the_other_fails(body, indexed_here, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", script(tmp_path / "python", body) if body else str(tmp_path / "python"))
    assert indexed_here()


def test_a_package_that_was_upgraded_meanwhile_makes_no_index(indexed_here, monkeypatch):
    monkeypatch.setattr(index, "VERSION", index.VERSION - 1)
    assert indexed_here()


@pytest.mark.parametrize(("name", "frozen"), [("server", False), ("python-app", True)])
def test_a_program_with_python_built_in_is_not_started_again(name, frozen, indexed_here, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", script(tmp_path / name, f"touch {tmp_path}/started"))
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    assert indexed_here() and not (tmp_path / "started").exists()


@pytest.mark.parametrize("stop", ["Ctrl-C", "timeout"])
def test_the_indexing_process_ends_with_its_build(stop, cache, tmp_path):
    pid, temporary = tmp_path / "pid", tmp_path / "tmp"
    temporary.mkdir()
    stuck = script(tmp_path / "python", f"echo $$ > {pid}.part; mv {pid}.part {pid}; exec sleep 600")
    prefix = f"import signal, sys; sys.executable = {stuck!r}; signal.signal(2, signal.default_int_handler)\n"
    child = start_build(store(1), {"TMPDIR": temporary}, prefix=prefix, timeout=5 if stop == "timeout" else None)
    wait_until(pid.exists)
    if stop == "Ctrl-C":
        child.send_signal(signal.SIGINT)
    stdout, stderr = child.communicate(timeout=60)
    assert "KeyboardInterrupt" in stderr if stop == "Ctrl-C" else '"origin": "compiled"' in stdout
    assert not is_running(int(pid.read_text())) and not os.listdir(temporary)


@pytest.mark.parametrize("content", [b"", b"[]\nx", b'{"ends":[1],"always":[5],"scopes":[],"names":{},"pragmas":[]}'])
def test_malformed_records_are_made_again(content, warm):
    disk = DiskStore(str(warm), max_size=1 << 30)
    for kind in ("preludes", "indexes"):
        (path,) = records(warm, kind)
        disk.put(kind, path.name, content)
    assert machine_code(build_elsewhere(store(1)).image) == machine_code(fresh(store(1)))
    log = build_elsewhere(store(2), env=LOG).stderr
    assert TRIMMED in log and RESUMED in log


def test_the_stored_samples_open(tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/headers-v1", tmp_path / "cache")
    (prelude,), (indexed,) = (
        [format.unseal(kind, path.name, path.read_bytes()) for path in records(folder, kind)]
        for kind in ("preludes", "indexes")
    )
    manifest, _, content = prelude.partition(b"\n")
    assert [file.path for file in variant.decode_manifest(manifest)[0].user_files.files] == ["v.h"]
    assert stored.decode(content).line == 2 and b"#define V 7" in stored.decode(content).macros
    text = reach.IndexedText(stored.decode(content).output, index.decode(indexed))
    (kept,) = reach.trim([text], {"twice"})
    assert b"twice" in kept and b"real" in kept and b"unused" not in kept
