"""Pickles that releases wrote still load. The samples are never made again: a new version gets a new folder."""

import importlib
import pickle
import struct

import numpy as np
import pytest
import standin
from support import ROOT, code, python

import jitcache
from jitcache.compat.moved import MOVED

VERSIONS = sorted(path.parent.name for path in ROOT.glob("tests/samples/*/pickles"))


def sample(version, protocol):
    return pickle.loads((ROOT / f"tests/samples/{version}/pickles/protocol{protocol}.pickle").read_bytes())


def launched(call):
    standin.calls()
    call()
    (launch,) = standin.calls("launch")
    return launch["kernel"], launch["params"]


@pytest.mark.parametrize("protocol", [0, 4])
@pytest.mark.parametrize("version", VERSIONS)
@standin.isolated
def test_artifacts_and_prepared_functions(version, protocol):
    things = sample(version, protocol)
    artifact, prepared = things["artifact"], things["prepared_function"]
    assert isinstance(artifact, jitcache.Artifact) and not hasattr(artifact, "no_such_field")
    assert (artifact.target, artifact.arch, artifact.origin, len(artifact.key)) == ("cubin", "sm_90", "compiled", 32)
    assert {kernel.signature for kernel in artifact.kernels.values()} == {
        "k(int* x, float a)",
        "fill<int>(int* x, int value)",
    }
    assert len(code(artifact.image)) == 2 and artifact.recipe[0].name_expressions == ("fill<int>",)
    again = pickle.loads(pickle.dumps(artifact))
    assert type(again) is jitcache.Artifact and again == artifact and len({again, artifact}) == 1
    assert (prepared.check, prepared.arg_format) == (False, "Pf")
    assert launched(lambda: prepared.prepared_call((1, 1), (1, 1, 1), 0, 2))[1][1] == struct.pack("f", 2)


@pytest.mark.parametrize("version", VERSIONS)
@standin.isolated
def test_modules_and_functions(version):
    things = sample(version, 4)
    modules = [things[name] for name in ("module", "source_module", "cell_module", "dynamic_module")]
    assert [type(module).__name__ for module in modules] == ["Module", "SourceModule", "CellModule", "Module"]
    modules.append(jitcache.load(things["linked"]))
    for function in (things["function"], *(module.get_function("k") for module in modules)):
        assert type(function) is jitcache.Function
        assert launched(lambda f=function: f(None, 3, block=1))[1] == [bytes(8), struct.pack("f", 3)]
        with pytest.raises(jitcache.ArgumentError):
            function(None, "three", block=1)
    assert things["family"]["int"].kernel.name == "fill<int>"
    instance = things["source_module"].get_function("fill<double>")
    assert launched(lambda: instance(None, 3, block=1))[1][1] == struct.pack("d", 3)


@pytest.mark.parametrize("version", VERSIONS)
@standin.isolated
def test_errors_arrays_and_other_values(version):
    from jitcache import driver

    things = sample(version, 4)
    error = things["batch_error"]
    assert type(error) is jitcache.BuildManyError and error.results == [things["artifact"], None]
    assert str(error.errors[1]) == "refused\nerror"
    assert things["array"].get().tolist() == things["handler"].array.tolist() == np.arange(4).tolist()
    assert (things["device"], things["enum"]) == (driver.Device(1), driver.func_cache.PREFER_L1)
    assert things["timing"].minimum <= things["timing"].median and things["occupancy"].block > 0
    assert ".entry k(" in repr(things["listing"])
    assert all(item is getattr(jitcache, item.__name__) for item in things["callables"])


@pytest.mark.parametrize("version", VERSIONS)
@standin.isolated
def test_every_public_function_and_class_by_reference(version):
    references = pickle.loads((ROOT / f"tests/samples/{version}/pickles/references.pickle").read_bytes())
    assert len(references) > 100
    for (module, name), item in references.items():
        public = getattr(importlib.import_module(module), name)
        assert item is public or (name == "Artifact" and issubclass(item, public)), (module, name)


@standin.isolated
def test_generated_kernels_of_0_8_still_run():
    *kernels, error, flags = pickle.loads((ROOT / "tests/samples/v0.8/arrays.pickle").read_bytes())
    a = jitcache.gpuarray.zeros(8, "f")
    for kernel in kernels:
        kernel(a)
    assert [call["kernel"] for call in standin.calls("launch")] == ["kernel", "reduce_kernel"]
    assert isinstance(error, IndexError) and flags == a.flags


def test_a_kernel_of_version_3_has_the_same_fields_by_name_by_index_and_in_its_repr():
    kernel = pickle.loads((ROOT / "tests/samples/v3/pickles/kernel.pickle").read_bytes())
    assert kernel.writes.stored and kernel[7] == kernel.writes and repr(kernel.writes) in repr(kernel)
    assert kernel[2][0][-1].size == kernel.params[0].layout.size == 4


@pytest.mark.parametrize(("old", "homes"), MOVED.items())
def test_each_old_path_is_free_and_leads_to_real_modules(old, homes):
    assert importlib.import_module(f"jitcache.{old}").__spec__.origin is None
    assert all(importlib.import_module(f"jitcache.{home}").__spec__.origin for home in homes)


def test_other_missing_names_stay_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("jitcache.no_such_module")
    with pytest.raises(ImportError):
        from jitcache.pipeline import no_such_name  # noqa: F401


@pytest.mark.parametrize("imported", ["jitcache", "jitcache.notebook, jitcache.runtime.launcher"])
def test_the_documented_paths_below_the_top(imported):
    program = (
        f"import {imported}; jitcache.driver.Context, jitcache.tools.dtype_to_ctype, jitcache.errors.Error\n"
        "print(jitcache.notebook.wait_for_kernels, type(jitcache.runtime.launcher.COMPILED).__name__)"
    )
    assert python(program).stdout == "True bool\n"
