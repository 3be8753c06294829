"""Runs generated kernels on the CPU, so that their results are tested on machines with no GPU.

Once `install` has been called, each source that is built for the stand-in by nvcc is also compiled by g++, when one of
its kernels is first launched. That shows mistakes in indexing and in arithmetic, but no races. It is a pytest plugin too.
"""

import ctypes
import functools
import itertools
import subprocess
import tempfile
import traceback
from pathlib import Path

import pytest
import support

from jitcache.modules.source import SourceModule
from jitcache.toolchain import pycuda_headers, toolkit

_modules = {}
_failures = []


@functools.cache
def _library(image):
    module = _modules[image]
    request = module.artifact._job.request
    header = Path(toolkit.find_toolkit_file(("include/cuda.h", "targets/*/include/cuda.h"), None, support.NVCC, {}))
    entries = "".join(
        f'extern "C" void run_{name}(const unsigned *sizes, void **params) {{ host::run<{name}>(sizes, params); }}\n'
        for name in module.artifact.kernels
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**dict(request.headers), "main.cpp": f"{request.source}\n{entries}"}.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text, "utf-8")
        folders = [folder, header.parent, header.parent / "cccl", *request.include_dirs, pycuda_headers.OWN_HEADERS]
        flags = [
            "-std=c++17",
            "-w",
            "-fmax-errors=3",
            "-shared",
            "-fPIC",
            "-fwrapv",
            "-fcf-protection=none",
            "-fno-gnu-unique",
            "-DQUALIFIERS=static inline",
        ]
        flags += ["-include", Path(__file__).with_name("host.h"), *(f"-I{each}" for each in folders)]
        flags += [f"-D{value}" for flag, value in itertools.pairwise(request.options) if flag == "-D"]
        subprocess.run(["g++", *flags, "main.cpp", "-o", "kernels.so"], cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
def _on_launch(symbol, sizes, params):
    try:
        find = ctypes.CDLL("libcuda.so.1").standin_image
        find.restype = ctypes.c_void_p
        header = ctypes.string_at(find(), 64)  # It holds the image's length, so no longer one is compared.
        image = next(
            each for each in _modules if each.startswith(header) and ctypes.string_at(find(), len(each)) == each
        )
        getattr(_library(image), f"run_{symbol.decode()}")(ctypes.c_void_p(sizes), ctypes.c_void_p(params))
    except Exception:
        _failures.append(traceback.format_exc())


def install():
    build = SourceModule._build

    def remember(module, job, **options):
        build(module, job)  # The CPU runs kernels by their whole binaries, so no part will do.
        _modules[module.artifact.image] = module

    SourceModule._build = remember
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_on_launch")
    hook.value = ctypes.cast(_on_launch, ctypes.c_void_p).value


def pytest_configure():
    install()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    failures, _failures[:] = list(_failures), []
    assert not failures, failures[0]
