import json
import shutil
import zipfile

import pytest
from support import ARCH, HIDE_NVCC, NVCC, STORE, build_elsewhere, cli, files_in, script, wrapper, write

from jitcache import UsageError, build
from jitcache.cache.publishing import Publisher
from jitcache.cache.storage import bundle
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.unpack import import_bundle

SOURCE = '#include <assert.h>\n#include <cuda_fp16.h>\n#include "v.h"\n__device__ void f(int a) { assert(a); }' + STORE


def checkout(folder):
    write(folder / "inc/v.h", "#define V 1")
    (folder / "first").mkdir()
    return {"source": write(folder / "k.cu", SOURCE), "include_dirs": [folder / "first", folder / "inc"]}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A cache folder, its bundle, a signed bundle, and the image that they hold."""
    home = tmp_path_factory.mktemp("builder")
    image = build(**checkout(home / "project"), arch=ARCH, cache_dir=home / "cache").image
    for name, secret in (("plain.zip", None), ("signed.zip", b"s3cret")):
        assert bundle.export(Publisher(DiskStore(str(home / "cache")), print).records(), str(home / name), secret) == 1
    shutil.rmtree(home / "project")
    return home, image


@pytest.fixture
def runner(made, tmp_path, cache):
    """Builds in another checkout, with no compiler, and with a bundle to read."""
    request = checkout(tmp_path / "elsewhere")

    def run(layer="plain.zip", env=HIDE_NVCC, **changes):
        readonly = {"JITCACHE_READONLY_DIRS": made[0] / layer} if layer else {}
        return build_elsewhere(**request | changes, env={**readonly, **env}, cwd=tmp_path / "elsewhere")

    return run


@pytest.mark.parametrize("layer", ["plain.zip", "cache"])
def test_a_layer_serves_a_machine_with_no_compiler(layer, runner, made, cache):
    before = {path: path.stat().st_mtime_ns for path in files_in(made[0])}
    result = runner(layer)
    assert (result.image, result.origin, result.processes, result.warnings) == (made[1], "disk", 0, [])
    assert before == {path: path.stat().st_mtime_ns for path in files_in(made[0])} and not files_in(cache)


def test_an_imported_bundle_does_too(runner, made):
    assert cli("import", made[0] / "plain.zip").returncode == 0
    assert runner(None).image == made[1]


def test_with_nvcc_but_no_host_compiler(runner, made, tmp_path):
    assert runner(env={"JITCACHE_NVCC": NVCC, "PATH": "/nonexistent"}).image == made[1]
    other = wrapper(tmp_path / "nvcc", before='[ "$1" != --version ] || { echo "release 99.1, V99.1"; exit; }')
    assert "-> 99.1" in runner(env={"JITCACHE_NVCC": other, "PATH": "/nonexistent"}).message


@pytest.mark.parametrize(
    ("edit", "changes", "reason"),
    [
        ({"inc/v.h": "#define V 2"}, {}, "header inc/v.h changed"),
        ({"first/v.h": "#define V 2"}, {}, "first/v.h appeared"),
        ({"first/cuda_fp16.h": ""}, {}, "first/cuda_fp16.h appeared"),
        ({"k.cu": SOURCE + "// edit"}, {}, "the source (k.cu) is new or changed"),
        ({}, {"options": "--use_fast_math"}, "options differ: +--use_fast_math"),
        ({}, {"arch": 80}, "arch differs: sm_90 -> sm_80"),
        ({}, {"include_dirs": ["inc", "first"]}, "header first/v.h is gone"),
        ({}, {"source": SOURCE}, "built from a file, and is now given as text"),
        ({}, {"env": {**HIDE_NVCC, "NVCC_APPEND_FLAGS": "-G"}}, "NVCC_APPEND_FLAGS changed"),
    ],
)
def test_a_change_is_an_error_that_names_it(edit, changes, reason, runner, tmp_path):
    for name, text in edit.items():
        write(tmp_path / "elsewhere" / name, text)
    result = runner(**changes)
    assert result.error == "ToolchainError" and reason in result.message and "nvcc was not found" in result.message


def test_a_compiler_that_is_present_must_match_unless_a_hit_is_required(runner, tmp_path):
    other = wrapper(tmp_path / "nvcc", flags="-Xptxas=-O0")
    assert runner(env={"JITCACHE_NVCC": other, "JITCACHE_REQUIRE_HIT": 1}).origin == "disk"
    assert runner(env={"JITCACHE_NVCC": other}).origin == "compiled"


@pytest.mark.filterwarnings("ignore::jitcache.CacheWarning")
def test_a_compiler_that_is_installed_later_is_noticed(made, tmp_path, monkeypatch, cache):
    request = checkout(tmp_path / "p") | {"arch": ARCH, "nvcc": tmp_path / "nvcc"}
    monkeypatch.setenv("JITCACHE_READONLY_DIRS", str(made[0] / "plain.zip"))
    assert [build(**request).origin for _ in range(2)] == ["disk", "memory"]
    script(tmp_path / "nvcc", f'exec {NVCC} -Xptxas=-O0 "$@"')
    assert build(**request).origin == "compiled"


@pytest.mark.parametrize(
    ("layer", "secret", "works"),
    [("signed.zip", "s3cret", True), ("signed.zip", "other", False), ("plain.zip", "s3cret", False)],
)
def test_signatures(layer, secret, works, runner):
    result = runner(layer, {**HIDE_NVCC, "JITCACHE_SECRET": secret})
    assert (result.error is None, any("not signed" in warning for warning in result.warnings)) == (works, not works)
    assert "s3cret" not in str(result)


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        members = {name: old.read(name) for name in old.namelist()}
        entry = next(name for name in members if name.startswith("entries/"))
        for name, data in (members | change(entry, members)).items():
            if data is not None:
                new.writestr(name, data)


DAMAGE = {
    "leads outside": lambda entry, members: {"../evil": b"x"},
    "leads outside it": lambda entry, members: {"/tmp/evil": b"x"},
    "no part of": lambda entry, members: {"entries/notes.txt": b"x"},
    "too large": lambda entry, members: {entry: bytes(100 << 20)},
    "fails its checksum": lambda entry, members: {entry: members[entry][:-1] + b"?"},
    "not those that its index lists": lambda entry, members: {entry: None},
    "no index": lambda entry, members: {"jitcache-bundle.json": None},
    "unreadable": lambda entry, members: {"jitcache-bundle.json": b"[]"},
    "version 2": lambda entry, members: {"jitcache-bundle.json": json.dumps({"version": 2, "records": {}})},
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_bundle_is_refused_and_changes_nothing(cause, made, tmp_path):
    rewritten(made[0] / "plain.zip", tmp_path / "bad.zip", DAMAGE[cause])
    with pytest.raises(UsageError, match=cause):
        import_bundle(str(tmp_path / "bad.zip"), DiskStore(str(tmp_path / "cache"), max_size=1 << 30), None)
    assert list(tmp_path.iterdir()) == [tmp_path / "bad.zip"]


def test_a_bundle_that_is_cut_short_or_too_large_for_the_cache(made, runner, tmp_path, cache):
    cut = write(tmp_path / "cut.zip", (made[0] / "plain.zip").read_bytes()[:2000])
    for done, cause in (
        (cli("import", cut), "damaged"),
        (cli("import", made[0] / "plain.zip", JITCACHE_MAX_SIZE="5kB"), "too large"),
    ):
        assert done.returncode == 1 and cause in done.stderr and not files_in(cache)
    result = runner(cut, env={})
    assert result.origin == "compiled" and len(result.warnings) == 1 and "damaged" in result.warnings[0]
