"""Entries from before version 0.2 have no layouts and no templates."""

import json
import os
import pickle
import struct

import numpy as np
import pytest
import standin
from hypothesis import given, settings
from hypothesis import strategies as st
from support import HIDE_NVCC, ROOT

import jitcache
from jitcache import ArgumentError, SourceModule, gpuarray
from jitcache.cache import memory
from jitcache.cache.storage import entry, format
from jitcache.cache.storage.disk import DiskStore
from jitcache.core import codec

SOURCE = """
struct Cell { int count; float weight; };
__global__ void one(Cell cell) {}
__global__ void many(Cell *cells) { cells->count = 0; }
template <class T> __global__ void fill(T *x) {}"""
PACKED = struct.pack("if", 7, 2)
SAMPLE = ROOT / "tests/samples/details-v1/entry"


def with_header(content, change):
    end = 4 + int.from_bytes(content[:4], "little")
    header = json.loads(content[4:end])
    change(header)
    return len(text := codec.dump(header)).to_bytes(4, "little") + text + content[end:]


def age_entry(cache, change, source=SOURCE):
    """Build the source, and change the header of its entry."""
    key, disk = SourceModule(source).artifact.key, DiskStore(str(cache), max_size=1 << 30)
    disk.put("entries", key, with_header(disk.get("entries", key), change))
    memory.results.clear()


@pytest.mark.parametrize("details", [None, {"version": 99}], ids=["earlier", "later"])
@standin.isolated
def test_an_entry_without_readable_details_is_a_miss(details, cache):
    age_entry(cache, lambda header: header.update(details=details) if details else header.pop("details"))
    module = SourceModule(SOURCE)
    assert module.artifact.origin == "compiled" and "another version of jitcache" in module.artifact.miss_reason
    module.get_function("one")({"weight": 2, "count": 7}, block=1)
    assert [call["params"] for call in standin.calls("launch")] == [[PACKED]]
    assert isinstance(module.get_function("fill"), jitcache.Template)
    memory.results.clear()
    assert SourceModule(SOURCE).artifact.origin == "disk"


@standin.isolated
def test_an_entry_with_no_access_tables_is_a_miss_unless_a_hit_is_required(cache):
    age_entry(cache, lambda header: header["details"].pop("accesses"))
    os.environ["JITCACHE_REQUIRE_HIT"] = "1"
    assert SourceModule(SOURCE).artifact.kernels["many"].accesses == ()
    del os.environ["JITCACHE_REQUIRE_HIT"]
    artifact = SourceModule(SOURCE).artifact
    assert "did not record where its kernels load" in artifact.miss_reason and artifact.kernels["many"].accesses


@pytest.mark.parametrize("version", [3, 4])
@standin.isolated
def test_an_entry_from_before_defaults_is_a_miss_unless_a_hit_is_required(version, cache):
    age_entry(cache, lambda header: header["details"].update(version=version))
    os.environ["JITCACHE_REQUIRE_HIT"] = "1"
    assert SourceModule(SOURCE).artifact.origin == "disk"
    del os.environ["JITCACHE_REQUIRE_HIT"]
    assert "did not record its default arguments" in SourceModule(SOURCE).artifact.miss_reason


@standin.isolated
def test_with_no_compiler_it_is_used_and_only_sizes_are_checked(cache):
    age_entry(cache, lambda header: header.pop("details"))
    os.environ.update(HIDE_NVCC)
    one = SourceModule(SOURCE).get_function("one")
    one(np.array((7, 2), "i4,f4"), block=1)
    with pytest.raises(ArgumentError, match="earlier version"):
        one({"count": 7, "weight": 2}, block=1)
    assert [call["params"] for call in standin.calls("launch")] == [[PACKED]]


@pytest.mark.parametrize(
    "pattern", ["v1/cache/*/entries/*/*", "details-v1/entry", "v0.6/entry", "v0.7/entry", "v0.8/entry"]
)
def test_an_old_entry_is_written_back_as_it_was_so_that_links_keep_their_keys(pattern):
    (path,) = (ROOT / "tests/samples").glob(pattern)
    content = format.unseal("entries", path.name, path.read_bytes()) or path.read_bytes()
    assert entry.encode(entry.decode(content), entry.description(content)) == content


def test_stored_details():
    kernels = entry.decode(SAMPLE.read_bytes()).kernels
    assert kernels["job"].params[0].dtype == np.dtype(
        [("cells", "u8"), ("first", [("count", "i4"), ("weight", "f4")], 2)]
    )
    assert kernels["job"].params[0].fields[0].param.dtype == kernels["many"].params[0].dtype != None  # noqa: E711
    assert ([each.name for each in kernels.templates], kernels["one"].local_bytes) == (["fill", "boxed"], 0)
    assert kernels.find_template("boxed").sites == ((0, "element", 0, (("x", 0),), 0),)
    later = with_header(SAMPLE.read_bytes(), lambda header: header.update(details={"version": 99}))
    assert entry.decode(later).kernels["job"].params[0].dtype is None


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data(), st.sampled_from([None, -1, 99, "x", [], [[]], {}, True]))
def test_damaged_details_are_a_miss_or_keep_their_form(data, junk):
    def damage(header):
        parent, key = header, "details"
        while isinstance(parent[key], (list, dict)) and parent[key] and data.draw(st.integers(0, 7)):
            parent = parent[key]
            key = data.draw(st.sampled_from(sorted(parent) if isinstance(parent, dict) else range(len(parent))))
        parent[key] = junk

    if binary := entry.decode(with_header(SAMPLE.read_bytes(), damage)):
        assert entry.decode(entry.encode(binary, {})) == binary and hash(binary.kernels.templates)


@pytest.mark.parametrize("protocol", [0, 4])
@standin.isolated
def test_pickles_keep_layouts_and_templates(protocol):
    things = pickle.loads((ROOT / f"tests/samples/v3/pickles/protocol{protocol}.pickle").read_bytes())
    os.environ["JITCACHE_REQUIRE_HIT"] = "1"
    things["struct_function"]({"weight": 2, "count": 7}, block=1)
    things["template"](gpuarray.zeros(1, "i"), block=1)
    first, second = standin.calls("launch")
    assert (first["params"], second["kernel"]) == ([PACKED], "_Z4fillIiEvPT_")
    assert isinstance(things["template"], jitcache.Template) and things["struct_function"].kernel.local_bytes == 0
