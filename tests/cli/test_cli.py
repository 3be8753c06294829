import json
import os
import shutil
from pathlib import Path

import pytest
from support import ARCH, HIDE_NVCC, SAXPY, STORE, build_elsewhere, cli, code, files_in, fresh, python, store, write

from jitcache import BuildManyError, build, build_many
from jitcache.cli import main
from jitcache.toolchain.binary import binaries


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    write("k.cu", '#include "v.h"' + STORE), write("inc/v.h", "#define V (BASE + 1)")


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return command


def test_build_writes_binaries_that_a_program_then_finds(run):
    report = run("build", "k.cu", "-Iinc", "-DBASE=4", "--arch", "80", "9.0", "-j2", "-o", "out")
    assert [(b["arch"], b["origin"], b["output"]) for b in report["builds"]] == [
        (a, "compiled", f"out/k.{a}.cubin") for a in ("sm_80", "sm_90")
    ]
    assert code(Path("out/k.sm_90.cubin").read_bytes()) == code(fresh(store(5)))
    assert build_elsewhere(Path("k.cu"), options="-I inc -DBASE=4", env=HIDE_NVCC).origin == "disk"
    run("build", "k.cu", "-Iinc", "-DBASE", "--arch=80,90", "-o", "k.fatbin")
    assert binaries.read(Path("k.fatbin").read_bytes()).arch.count("sm_") == 2


def test_one_bad_file_fails_the_command_and_not_the_others():
    write("good.cu", SAXPY)
    done = cli("build", "k.cu", "good.cu", "nowhere.cu", "--arch", ARCH)
    assert done.returncode == 1 and "3 builds: 1 compiled, 0 cached, 2 failed" in done.stdout
    assert "v.h" in done.stderr and "nowhere.cu cannot be read" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "k.cu", "--arch", "80", "90", "-o", "x.cubin"], "names one file"),
        (["build", "k.cu", "--arch", "ninety"], "not an arch"),
        (["show", "zz"], "no key starts"),
        (["prune", "--max-size", "lots"], "500MB"),
        (["prune", "--older-than", "soon"], "30d"),
        (["export", "x.zip"], "nothing to export"),
        (["import", "x.zip"], "No such file"),
        (["warm", "x.jsonl"], "cannot be read"),
    ],
)
def test_errors(arguments, message, run):
    assert message in run(*arguments, status=1)["error"]
    assert sorted(os.listdir()) == ["inc", "k.cu"]


@pytest.mark.parametrize(
    "command", ["list", "show ab", "stats", "verify", "prune", "clear", "export x", "import k.zip"]
)
def test_a_bundle_is_not_taken_for_an_empty_cache_folder(command, run):
    run("build", "k.cu", "-Iinc", "-DBASE", "--arch", ARCH), run("export", "k.zip")
    bundle = Path("k.zip").read_bytes()
    assert "k.zip is a file, not a cache folder" in run(*command.split(), "--cache-dir", "k.zip", status=1)["error"]
    assert Path("k.zip").read_bytes() == bundle


def test_the_source_is_never_overwritten(run):
    run("build", "k.cu", "-Iinc", "-DBASE", "--arch", ARCH, "-o", "k.cu", status=1)
    assert STORE in Path("k.cu").read_text()


def test_a_wrong_command_line():
    assert [cli(*arguments).returncode for arguments in ([], ["nonsense"], ["build"], ["--version"])] == [2, 2, 2, 0]


def test_looking_after_the_cache(run, cache, capsys):
    strangers = [
        write(cache / name, "mine") for name in ("notes.txt", "0" * 32 + ".cubin", "jitcache-v1/entries/notes.txt")
    ]
    old = build(Path("k.cu"), arch=ARCH, include_dirs=["inc"], defines={"BASE": 1}, options="--use_fast_math")
    for path in files_in(cache):
        os.utime(path, (1, 1))
    new = build(SAXPY, arch=ARCH)
    assert [entry["key"] for entry in run("list")["entries"]] == [new.key, old.key]
    shown = run("show", old.key[:6])
    assert (shown["options"], shown["defines"], shown["kernels"][0]["signature"]) == (
        ["--use_fast_math"],
        ["BASE=1"],
        "k(int* x)",
    )
    assert "inc/v.h" in shown["headers"] and shown["kernels"][0]["registers"] == old.kernels["k"].registers
    assert main(["show", new.key]) == 0 and "saxpy(float a, const float* x" in capsys.readouterr().out
    stats = run("stats")
    assert stats["entries"] == 2 and stats["bytes"] == sum(
        p.stat().st_size for p in files_in(cache) if p not in strangers and p.name != "usage"
    )

    assert run("verify")["damaged"] == []
    victim = write(next(cache.glob("*/manifests/*/*")), "damage")
    assert run("verify", status=1)["damaged"] == [str(victim)] and victim.exists()
    assert run("verify", "--repair")["removed"] == 1 and not victim.exists()

    run("prune", "--older-than", "30d")
    assert [entry["key"] for entry in run("list")["entries"]] == [new.key]
    run("prune", "--max-size", "3kB")
    assert run("stats")["bytes"] <= 3000
    run("clear")
    assert files_in(cache) == sorted(strangers)


def test_a_recording_is_replayed_for_other_archs_in_another_checkout(run, tmp_path, monkeypatch):
    program = f"""if True:
        import pathlib, jitcache
        for _ in range(2):
            jitcache.build(pathlib.Path("k.cu"), arch=90, options=["-I", pathlib.Path("inc").absolute()], defines={{"BASE": 1}})
        jitcache.build('#include "h.h"' + {STORE!r}, arch=90, backend="nvrtc", headers={{"h.h": "#define V 1 // é"}})"""
    python(program, JITCACHE_RECORD="calls.jsonl", JITCACHE_DISABLE_CACHE=1)
    assert len(Path("calls.jsonl").read_text().splitlines()) == 2
    other = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-other"))
    write(other / "inc/v.h", "#define V 7")
    monkeypatch.chdir(other)
    report = run("warm", "calls.jsonl", "--arch", "80", "90")
    assert [(b["arch"], b["origin"]) for b in report["builds"]] == [("sm_80", "compiled"), ("sm_90", "compiled")] * 2
    python(program.replace("arch=90", "arch=80"), JITCACHE_REQUIRE_HIT=1, **HIDE_NVCC)

    write("calls.jsonl", Path("calls.jsonl").read_text() + '{"version": 1, "cw\n{"version": 9}\n')
    report = run("warm", "calls.jsonl", status=1)
    assert len(report["builds"]) == 2 and "line 3" in report["unreadable"][0] and "version 9" in report["unreadable"][1]


def test_doctor(cache):
    done = cli("doctor", "--json", JITCACHE_CACHE_DRI="typo")
    report = json.loads(done.stdout)
    found = {finding["subject"]: finding for finding in report["findings"]}
    assert (
        done.returncode == 0
        and "(from " in found["nvcc"]["detail"]
        and "built a cubin" in found["nvcc trial"]["detail"]
    )
    assert report["environment"]["JITCACHE_CACHE_DRI"] == "(not a setting)"
    for variables, fix in (
        (HIDE_NVCC, "JITCACHE_NVCC names"),
        ({"JITCACHE_MAX_SIZE": "x"}, "JITCACHE_MAX_SIZE"),
        ({"JITCACHE_CACHE_DIR": "k.cu/x"}, "writable"),
    ):
        done = cli("doctor", **variables)
        assert done.returncode == 1 and fix in done.stderr


def test_doctor_says_what_is_lost_without_the_extension():
    code = (
        "import sys; sys.modules['jitcache.runtime._fast'] = None; import jitcache.cli; jitcache.cli.main(['doctor'])"
    )
    assert "not checked for overruns" in python(code).stdout


def test_doctor_names_a_driver_that_is_too_old():
    import standin

    for driver, fix in ((11080, "Update the NVIDIA driver"), (12040, "newer than the driver (CUDA 12.4)")):
        done = standin.run("import sys, jitcache.cli; sys.exit(jitcache.cli.main(['doctor']))", driver=driver)
        assert fix in done.stderr + done.stdout
        assert done.returncode == 1 or "its cubins" in done.stdout  # A CUDA 12 toolkit still works with 12.4.


def test_flags_may_come_before_the_files(run):
    report = run("build", "--options", "-DBASE=1 -Iinc", "--arch", "sm_80", "90", "k.cu")
    assert [b["arch"] for b in report["builds"]] == ["sm_80", "sm_90"]


def test_warm_keeps_an_arch_that_the_program_chose(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JITCACHE_RECORD", "calls.jsonl")
        patch.setattr("jitcache.building.gpu.device_arch", lambda: "sm_86")
        for value, arch in enumerate(("sm_90a", "sm_89", None)):
            build(SAXPY + "//" * value, arch=arch, backend="nvrtc")
    assert [b["arch"] for b in run("warm", "calls.jsonl", "--arch", "80")["builds"]] == [
        "sm_90a",
        "sm_80",
        "sm_89",
        "sm_80",
    ]


def test_a_source_that_only_a_compiler_can_find_is_named():
    source = write("dated.cu", "__global__ void k(const char **x) { *x = __DATE__; }")
    build(source, arch=ARCH)
    assert "cannot get dated.cu from this bundle" in cli("export", "k.zip").stderr
    assert "it uses __TIME__, __DATE__" in build_elsewhere(source, env=HIDE_NVCC).message


def test_a_request_that_does_not_compile_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("JITCACHE_RECORD", str(recording := tmp_path / "calls.jsonl"))
    with pytest.raises(BuildManyError):
        build_many([{"source": source, "arch": ARCH} for source in ("broken", SAXPY)])
    assert [json.loads(line)["source"] for line in recording.read_text().splitlines()] == [SAXPY]
