"""`Artifact.save`, and the two ways to load what it wrote."""

import pytest
import standin
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ARCH, ROOT, SAXPY, write

import jitcache
from jitcache import ArgumentError, Artifact, UsageError, build, gpuarray
from jitcache.cache.storage import saved

SAMPLE = ROOT / "tests/samples/artifact-v1"
SOURCE = """
struct Job { const float *x; int n; };
__device__ int calls;
__global__ void run(Job job, double *out) { *out = job.x[job.n] + calls++; }
template <class T> __global__ void twice(T *x) { *x *= 2; }
"""


@pytest.mark.parametrize(
    "options", [{}, {"arch": ["sm_80", "sm_90"]}, {"target": "ptx"}, {"target": "ltoir"}, {"backend": "nvrtc"}]
)
def test_a_loaded_artifact_equals_the_saved_one(options, tmp_path):
    artifact = build(SOURCE, **{"arch": ARCH, "name_expressions": ["twice<float>"], **options})
    artifact.save(write(tmp_path / "k", "an older file"))
    loaded = Artifact.load(str(tmp_path / "k"))
    assert loaded == artifact and loaded.origin == "disk" and [path.name for path in tmp_path.iterdir()] == ["k"]
    assert loaded.kernels.templates == artifact.kernels.templates
    assert loaded.kernels["run"].params[0].dtype == artifact.kernels["run"].params[0].dtype


@standin.isolated
def test_the_stored_sample_keeps_its_checks():
    for module in (jitcache.load(SAMPLE), jitcache.load(SAMPLE.read_bytes())):
        x, out = gpuarray.zeros(4, "f4"), gpuarray.zeros(1, "f8")
        module.get_function("run")({"x": x, "n": 3}, out, block=1)
        module.get_function("twice")(x, block=1)
        assert [call["kernel"] for call in standin.calls("launch")] == ["_Z3run3JobPd", "_Z5twiceIfEvPT_"]
        with pytest.raises(ArgumentError, match=r"job\.x .* needs float32"):
            module.get_function("run")({"x": out, "n": 3}, out, block=1)
        assert module.artifact.state == ("calls",)


def test_a_saved_part_links_with_its_signatures(tmp_path):
    build(SAXPY, arch=ARCH, options="-rdc=true").save(tmp_path / "part")
    assert jitcache.link([tmp_path / "part"]).kernels["saxpy"].params[1].type == "const float*"


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_damage_is_refused(data):
    whole = bytearray(SAMPLE.read_bytes())
    at = data.draw(st.integers(0, 100) | st.integers(0, len(whole) - 1))
    if data.draw(st.booleans()):
        del whole[at:]
    else:
        whole[at] ^= data.draw(st.integers(1, 255))
    with pytest.raises(UsageError, match=r"^k is (refused|not a file that)"):
        saved.decode(bytes(whole), "k")


@pytest.mark.parametrize("load", [Artifact.load, jitcache.load])
def test_a_refusal_gives_the_cause(load, tmp_path):
    whole = SAMPLE.read_bytes()
    for data, words in (
        (whole[:-1], "damaged or cut short"),
        (whole.replace(b" 1\n", b" 2\n", 1), "version 2, and this jitcache reads 1. Upgrade"),
    ):
        with pytest.raises(UsageError, match=f"k.art is refused: .*{words}"):
            load(write(tmp_path / "k.art", data))
    with pytest.raises(UsageError, match="cannot be read"):
        load(tmp_path / "none")


def test_a_file_that_cannot_be_written(tmp_path):
    artifact = Artifact.load(SAMPLE)
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "none/k", tmp_path / "folder"):
        with pytest.raises(UsageError, match="cannot be written"):
            artifact.save(path)
    with pytest.raises(ArgumentError):
        artifact.save(None)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
