"""What earlier releases stored still opens. The samples are never made again: a new format gets a new folder."""

import pickle
import shutil

import pytest
from support import HIDE_NVCC, ROOT, build_elsewhere, cli, code

from jitcache.building import recording
from jitcache.cache.manifest.variant import decode_manifest
from jitcache.cache.storage import entry
from jitcache.toolchain.nvcc.prelude import stored

SAMPLES = ROOT / "tests/samples/v1"


@pytest.fixture
def samples(tmp_path, monkeypatch, cache):
    copy = shutil.copytree(SAMPLES, tmp_path / "samples")
    monkeypatch.chdir(copy / "project")
    return copy


@pytest.mark.parametrize("way", ["folder", "bundle in place", "bundle imported"])
def test_a_stored_binary_is_found_without_a_compiler(way, samples):
    variables = {**HIDE_NVCC, "JITCACHE_SECRET": "sample"}
    if way == "folder":
        variables["JITCACHE_CACHE_DIR"] = samples / "cache"
    elif way == "bundle in place":
        variables["JITCACHE_READONLY_DIRS"] = samples / "bundle.zip"
    else:
        assert cli("import", samples / "bundle.zip", **variables).returncode == 0
    result = build_elsewhere(samples / "project/k.cu", include_dirs=["inc"], defines={"N": 1}, env=variables)
    (entry,) = SAMPLES.glob("cache/*/entries/*/*")
    assert (result.origin, result.key, result.warnings) == ("disk", entry.name, [])
    assert entry.read_bytes().endswith(result.image) and list(code(result.image)) == [".text.k"]


@pytest.mark.parametrize("has_compiler", [False, True])
def test_an_added_bundle_of_an_old_revision_is_only_a_last_resort(has_compiler, samples):
    prefix = "import jitcache; jitcache.add_bundle('../bundle.zip')\n"
    arguments = {"include_dirs": ["inc"], "defines": {"N": 1}, "env": {} if has_compiler else HIDE_NVCC}
    result = build_elsewhere(samples / "project/k.cu", prefix=prefix, **arguments)
    assert result.origin == ("compiled" if has_compiler else "disk")


def test_every_stored_record_is_sound_and_keeps_its_signature(samples):
    folder = {"JITCACHE_CACHE_DIR": samples / "cache"}
    assert "0 damaged" in cli("verify", **folder).stdout
    assert "k(int* x)" in cli("show", next(SAMPLES.glob("cache/*/entries/*/*")).name, **folder).stdout


def test_a_stored_recording(samples):
    (request,) = recording.read(samples / "recording.jsonl")
    assert (request["source"], request["defines"], request["arch"]) == (samples / "project/k.cu", {"N": "1"}, ["sm_90"])
    assert "1 compiled" in cli("warm", samples / "recording.jsonl").stdout


def test_a_stored_ptx_record(monkeypatch, cache):
    artifact = pickle.loads((SAMPLES / "pickles/protocol0.pickle").read_bytes())["artifact"]
    shutil.copytree(ROOT / "tests/samples/ptx-v1", cache, dirs_exist_ok=True)
    monkeypatch.setenv("JITCACHE_REQUIRE_HIT", "1")
    assert ".entry _Z1kPif(" in artifact.ptx and ".target sm_90" in artifact.ptx


def test_what_version_0_6_stored(cache):
    folder = ROOT / "tests/samples/v0.6"
    kernels = entry.decode((folder / "entry").read_bytes()).kernels
    points, modes = kernels["k"].params
    assert (points.layout.alignment, modes.dtype, kernels.variables["taps"].element) == (16, "i2", "float")
    assert b"#define V 7" in stored.decode((folder / "prelude").read_bytes()).macros
    variables = {
        **HIDE_NVCC,
        "JITCACHE_READONLY_DIRS": folder / "bundle.zip",
        "NVCC_APPEND_FLAGS": "-I/project/include",
    }
    assert build_elsewhere((folder / "k.cu").read_text(), env=variables).origin == "disk"
    variables["NVCC_APPEND_FLAGS"] = "-I/other/include"
    assert "NVCC_APPEND_FLAGS changed" in build_elsewhere((folder / "k.cu").read_text(), env=variables).message


def test_an_entry_that_says_what_its_kernels_write():
    kernel = entry.decode((ROOT / "tests/samples/v0.7/entry").read_bytes()).kernels["k"]
    assert kernel.writes == (((1, 0, 8),), ((2, 0, 8),), ((3, 0, 8),), True, False)
    assert entry.decode((ROOT / "tests/samples/v0.6/entry").read_bytes()).kernels["k"].writes is None


def test_what_version_0_10_stored():
    kernels = entry.decode((ROOT / "tests/samples/v0.10/entry").read_bytes()).kernels
    assert (kernels.revision, kernels["k"].signature) == (5, "k(float* x, int n = 4)")
    assert (kernels["k"].defaults[1].data, kernels["k"].variables) == (b"\4\0\0\0", ("taps",))
    assert (kernels.variables["taps"].field.shape, kernels.find_template("t").argument_names) == ((2,), ("x",))
    template = pickle.loads((ROOT / "tests/samples/v0.10/template.pickle").read_bytes())
    assert (repr(template), template.module.variables["taps"].tolist()) == ("<Template t<T, true>>", [1, 2])
    (variant,) = decode_manifest((ROOT / "tests/samples/v0.10/imported-manifest").read_bytes())
    assert variant.is_imported


def test_the_access_table_that_version_0_13_stored():
    fast = pytest.importorskip("jitcache.runtime._fast")
    kernels = entry.decode((ROOT / "tests/samples/v0.13/entry").read_bytes()).kernels
    assert (kernels.revision, kernels["k"].signature) == (6, "k(const float* x, float* y, int n)")
    # Version 0.12 reads no later version of the details, and ignores their keys that it does not know.
    assert b'"details":{"version":5,' in entry.encode(
        entry.decode((ROOT / "tests/samples/v0.13/entry").read_bytes()), {}
    )
    bounds, data = (
        fast.Bounds(*kernels["k"].accesses, None),
        (bytes(8), bytes(8), (100).to_bytes(4, "little")),
    )
    found = [bounds.find(data, (2, 1, 1), (8, 1, 1), 0, ((0, 0, size, None),)) for size in (200, 196)]
    assert found == [None, (True, False, (0, 0), 196, 4, (0, 196), (0, 0, 0), (3, 0, 0))]


def test_the_library_and_its_recording_that_version_0_10_stored():
    kernels = entry.decode((ROOT / "tests/samples/v0.10/library-entry").read_bytes()).kernels
    function = kernels["f"]
    assert (str(function.result), function.signature) == ("std::vector<int>", "f(std::vector<float*> x, int n = 4)")
    assert (function.params[0].items[0].param.element, function.defaults[1].data) == ("float", b"")
    assert kernels.library.state == ("calls",) and kernels.find_template("g").is_host
    (request,) = recording.read(str(ROOT / "tests/samples/v0.10/recording-v2.jsonl"))
    assert (request["target"], len(request["source"]), request["options"]) == ("library", 2, ("--library", "m"))


def test_an_entry_with_a_const_between_two_pointers():
    kernels = entry.decode((ROOT / "tests/samples/v0.8/entry").read_bytes()).kernels
    assert (kernels.revision, kernels["k"].signature) == (4, "k(const float* const* rows, float* y)")
