"""Arguments and settings: each spelling gives the same request, and bad input a clear error."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from support import SAXPY, python, write

import jitcache
from jitcache import ArgumentError, UsageError, build
from jitcache.building.options import BuildOptions
from jitcache.cache.storage.tiers import NO_CACHE, tiers_for
from jitcache.core import config


def request(source=SAXPY, device="sm_86", **arguments):
    def device_arch():
        if device is None:
            raise jitcache.ToolchainError("no driver")
        return device

    return BuildOptions(**arguments).job(source, config.settings(), device_arch).request


@pytest.mark.parametrize(
    "arch", ["sm_90", "SM_90", " sm90 ", "sm-90", 90, "90", "9.0", 9.0, (9, 0), [9, 0], ["sm_90", 90], np.int64(90)]
)
def test_arch_spellings(arch):
    assert request(arch=arch).arch == ("sm_90",)


def test_more_archs():
    assert [request(arch=a).arch[0] for a in ("9.0a", "SM_100F", (12, 0), "Compute_80", "native")] == [
        "sm_90a",
        "sm_100f",
        "sm_120",
        "compute_80",
        "sm_86",
    ]
    assert {request(arch=a)[3:6] for a in ([90, 80], "8.0;9.0", "sm_80, sm_90", [(8, 0), "90"])} == {
        (("sm_80", "sm_90"), None, "fatbin")
    }


def test_where_the_arch_comes_from(monkeypatch):
    assert request().arch == ("sm_86",) and request().native
    with pytest.raises(UsageError, match=r"no arch was given.*JITCACHE_ARCH"):
        request(device=None)
    with pytest.raises(UsageError, match="needs a GPU"):
        request(options="-arch=native", device=None)
    monkeypatch.setenv("JITCACHE_ARCH", "8.9")
    assert [request(**given).arch[0] for given in ({}, {"options": "-arch=sm_80"}, {"arch": 90})] == [
        "sm_89",
        "sm_80",
        "sm_90",
    ]
    with pytest.warns(UserWarning, match="-arch=sm_80 is ignored"):
        assert request(arch=90, options="-arch=sm_80").arch == ("sm_90",)


def test_option_spellings():
    spellings = [
        "-O3 -I 'a b' -DX=1",
        ["-O3", "-Ia b", "-D", "X=1"],
        ("-O3", "-I", Path("a b"), "-D X=1"),
        ["-O3", "", "--include-path=a b", "-DX=1"],
    ]
    assert {request(options=options).options for options in spellings} == {("-O3", "-I", "a b", "-D", "X=1")}


def test_define_values():
    defines = {"A": True, "B": None, "C": 1.5, "D": np.int32(3), "F(x)": "x +\n 1", "G": np.False_}
    assert dict(request(defines=defines).defines) == {
        "A": "1",
        "B": "1",
        "C": "1.5",
        "D": "3",
        "F(x)": "x +  1",
        "G": "0",
    }


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"source": 3}, ArgumentError, "str of code"),
        ({"source": "kernel.cu"}, UsageError, r"pathlib\.Path"),
        ({"source": Path("nowhere.cu")}, UsageError, "nowhere.cu cannot be read"),
        ({"source": b"\x7fELF\2\1\0\0\0"}, UsageError, r"load\(\)"),
        ({"source": Path("/dev/zero")}, UsageError, "64 MiB"),
        ({"arch": "sm_9x"}, UsageError, "not an arch"),
        ({"arch": 9}, UsageError, "not an arch"),
        ({"arch": []}, UsageError, "empty"),
        ({"arch": [80, 90], "target": "ptx"}, UsageError, "fatbin"),
        ({"target": "exe"}, UsageError, "cubin, ptx"),
        ({"backend": "clang"}, UsageError, "nvcc, nvrtc"),
        ({"options": "'open"}, UsageError, "cannot be split"),
        ({"options": ["-I"]}, UsageError, "needs a value"),
        ({"options": [3]}, ArgumentError, "text or a path"),
        ({"options": ["-optf", "nowhere"]}, UsageError, "options file nowhere"),
        ({"options": ["-w"] * 10_001}, UsageError, "limit of 10000"),
        ({"defines": ["A=1"]}, ArgumentError, "must be a dict"),
        ({"defines": {"A=1": 1}}, UsageError, "not a macro's name"),
        ({"defines": {"T": np.float32}}, ArgumentError, r"C\+\+ text"),
        ({"headers": {"../a.h": ""}}, UsageError, "relative path"),
        ({"headers": {"a.h": Path("a.h")}}, ArgumentError, "header's text"),
        ({"timeout": 0}, UsageError, "above zero"),
        ({"cache_dir": 3}, ArgumentError, "cache_dir"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        build(**{"source": SAXPY, "arch": 90, **arguments})


def test_a_source_over_the_limit_is_refused_unread(tmp_path):
    with write(tmp_path / "big.cu", "").open("wb") as file:
        file.truncate(1 << 40)
    for source in (tmp_path / "big.cu", " " * (65 << 20)):
        with pytest.raises(UsageError, match="64 MiB"):
            build(source, arch=90)


def test_precedence(monkeypatch):
    def folder(argument=None):
        layers = tiers_for(argument, config.settings())
        return None if layers is NO_CACHE else layers.local.folder

    monkeypatch.delenv("JITCACHE_CACHE_DIR"), monkeypatch.setenv("PYCUDA_CACHE_DIR", "/theirs")
    assert folder() == "/theirs"
    monkeypatch.setenv("JITCACHE_CACHE_DIR", "/ours")
    assert (folder(), folder(Path("/given")), folder(False)) == ("/ours", "/given", None)
    monkeypatch.setenv("PYCUDA_DISABLE_CACHE", "0")
    assert folder("/given") is None
    for value in ("0", "False", "no", "OFF", ""):
        monkeypatch.setenv("JITCACHE_DISABLE_CACHE", value)
        assert folder() == "/ours"
    monkeypatch.setenv("PYCUDA_DEFAULT_NVCC_FLAGS", "-O1")
    assert (request().options, request(options=[]).options) == (("-O1",), ())
    monkeypatch.setenv("JITCACHE_DEFAULT_NVCC_FLAGS", "-O2")
    assert request().options == ("-O2",)


def test_the_default_flags_can_be_changed_in_place_assigned_and_patched():
    program = """
from unittest import mock
from jitcache import compiler
from jitcache.building.options import BuildOptions
from jitcache.core import config
show = lambda: print(*BuildOptions(arch=90).job("", config.settings()).request.options)
compiler.DEFAULT_NVCC_FLAGS.append("-O1"), show()
with mock.patch("jitcache.compiler.DEFAULT_NVCC_FLAGS", ["-O2"]):
    show()
show()
compiler.DEFAULT_NVCC_FLAGS = ["-O3"]
show()
"""
    assert python(program).stdout.split() == ["-O1", "-O2", "-O1", "-O3"]


def test_the_entry_points_take_the_same_parameters():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(build) == parameters(jitcache.compile)
    assert parameters(jitcache.SourceModule) == [each for each in parameters(build) if each[0] != "libraries"]
    fields = [(name, BuildOptions._field_defaults[name]) for name in BuildOptions._fields]
    assert parameters(build)[1:] == fields


@pytest.mark.parametrize("name", ["build", "compile", "SourceModule", "HostModule"])
def test_each_argument_reaches_the_field_of_its_name(name, monkeypatch):
    def stop(options, source, settings):
        raise LookupError(options._asdict())

    monkeypatch.setattr(BuildOptions, "job", stop)
    given = {field: f"the {field}" for field in BuildOptions._fields}
    fixed = {"SourceModule": {"libraries": ()}, "HostModule": {"target": "library"}}.get(name, {})
    taken = {field: given[field] for field in list(inspect.signature(getattr(jitcache, name)).parameters)[1:]}
    with pytest.raises(LookupError) as caught:
        getattr(jitcache, name)(SAXPY, **taken)
    assert caught.value.args == (BuildOptions._field_defaults | fixed | taken,)
