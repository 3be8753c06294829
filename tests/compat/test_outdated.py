"""What version 0.5.0 got wrong is compiled again where there is a compiler, and is otherwise still used."""

import os
import pickle
import shutil
import struct

import pytest
import standin
from support import HIDE_NVCC, ROOT, build_elsewhere, cli, fresh, machine_code

import jitcache
from jitcache import Artifact, CacheWarning, build, gpuarray

SAMPLES = ROOT / "tests/samples/v0.5"
SPECIFIC = (SAMPLES / "specific.cu").read_text()
WAYS = ["imported", "in place", "added"]

pytestmark = pytest.mark.usefixtures("cache")


def with_bundle(way, source, env=None, **arguments):
    bundle, prefix, env = SAMPLES / "bundle.zip", "", dict(env or {})
    if way == "imported":
        assert cli("import", bundle).returncode == 0
    elif way == "in place":
        env["JITCACHE_READONLY_DIRS"] = bundle
    else:
        prefix = f"import jitcache; jitcache.add_bundle({str(bundle)!r})\n"
    return build_elsewhere(source, env=env, prefix=prefix, **arguments)


@pytest.mark.parametrize("way", WAYS)
def test_a_binary_for_a_specific_arch_is_compiled_again(way):
    first, second = (with_bundle(way, SPECIFIC, arch="sm_90a") for _ in range(2))
    assert (first.origin, first.warnings, second.origin, second.key) == ("compiled", [], "disk", first.key)
    assert machine_code(first.image) == machine_code(fresh(SPECIFIC, arch="sm_90a"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_90"])
def test_without_a_compiler_it_is_used_with_a_warning(way, arch):
    source = SPECIFIC if arch == "sm_90a" else SPECIFIC + "// Only for sm_90a, which then stands in.\n"
    result = with_bundle(way, source, HIDE_NVCC, arch=arch)
    assert result.origin == "disk" and ["Rebuild it" in warning for warning in result.warnings] == [True]


def test_the_other_binaries_of_an_added_bundle_are_used_as_before():
    result = with_bundle("added", SPECIFIC, arch="sm_90")
    assert (result.origin, result.processes, result.warnings) == ("disk", 0, [])


def test_a_saved_artifact_warns_and_a_new_one_does_not(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr("jitcache.core.log._warned", set())
    build(SPECIFIC, arch="sm_90a").save(tmp_path / "new")
    assert Artifact.load(tmp_path / "new").arch == "sm_90a" and not recwarn
    with pytest.warns(CacheWarning, match="Rebuild it"):
        Artifact.load(SAMPLES / "artifact").save(tmp_path / "copy")
    monkeypatch.setattr("jitcache.core.log._warned", set())
    with pytest.warns(CacheWarning, match="Rebuild it"):
        Artifact.load(shutil.move(tmp_path / "copy", tmp_path / "moved"))


@pytest.mark.parametrize("has_compiler", [True, False])
@standin.isolated
def test_a_pickled_module(has_compiler):
    data = (SAMPLES / "module.pickle").read_bytes()
    if has_compiler:
        assert machine_code(pickle.loads(data).artifact.image) == machine_code(fresh(SPECIFIC, arch="sm_90a"))
    else:
        os.environ.update(HIDE_NVCC)
        with pytest.warns(CacheWarning, match="Rebuild it"):
            assert pickle.loads(data).artifact.image == Artifact.load(SAMPLES / "artifact").image


@pytest.mark.parametrize("way", WAYS)
def test_the_layout_of_a_packed_struct_is_read_again(way):
    result = with_bundle(way, (SAMPLES / "described.cu").read_text())
    assert (result.origin, result.warnings) == ("compiled", [])


def test_a_kernel_of_plain_numbers_is_still_a_hit():
    assert with_bundle("imported", SPECIFIC, {"JITCACHE_REQUIRE_HIT": 1}).origin == "disk"


@standin.isolated
def test_shipped_templates_and_structs_serve_with_no_compiler():
    os.environ.update(HIDE_NVCC)
    jitcache.add_bundle(SAMPLES / "bundle.zip")
    module = jitcache.SourceModule((SAMPLES / "described.cu").read_text(), arch="sm_90")
    names = [module.get_function("fill").instance_for(gpuarray.empty(1, dtype)).kernel.name for dtype in "fl"]
    assert names == ["fill<4, float>", "fill<4, long>"]
    module.get_function("k")(None, gpuarray.empty(3, "f"), (1, 2, 3), block=1)
    assert standin.calls("launch")[-1]["params"][2] == struct.pack("fff", 1, 2, 3)


def test_an_entry_that_does_not_say_what_is_written_is_compiled_again_where_that_is_allowed():
    assert with_bundle("imported", SPECIFIC, {"JITCACHE_REQUIRE_HIT": 1}).origin == "disk"
    assert [build_elsewhere(SPECIFIC).origin for _ in range(2)] == ["compiled", "disk"]
