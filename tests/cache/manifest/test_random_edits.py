"""Random edits of a header tree, options and environment. After each, the build must equal an uncached one."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support import ARCH, code, fresh, write

from jitcache import build
from jitcache.cache import memory
from jitcache.cache.manifest import digests, system_headers

FOLDERS = st.sampled_from(["src", "one", "two", "link", "base"])
HEADERS = st.sampled_from(["a.h", "sub/b.h", "maybe.h"])
SOURCE = """#include "a.h"
#if __has_include(<maybe.h>)
#include <maybe.h>
#else
#define M 0
#endif
#ifndef FLAG
#define FLAG 0
#endif
extern "C" __global__ void k(int *x, float *y) { x[0] = A; x[1] = B; x[2] = M; x[3] = FLAG; y[0] = y[1] * y[2] + y[3]; }
"""


def header(name, value):
    return {
        "a.h": f'#include "sub/b.h"\n#define A {value}',
        "sub/b.h": f"#define B {value}",
        "maybe.h": f"#define M {value}",
    }[name]


class Project(RuleBasedStateMachine):
    backend = "nvcc"

    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        self.patch.chdir(tempfile.mkdtemp(dir="."))
        self.patch.setattr(digests, "SETTLE_NS", 15_000_000)
        write("src/k.cu", SOURCE)
        for name in ("a.h", "sub/b.h"):
            write(f"base/{name}", header(name, 1))
        os.mkdir("x"), os.symlink("x", "link")
        write("y/a.h", header("a.h", 7))
        self.folders, self.options = ["one", "link", "two"], []

    def teardown(self):
        self.patch.undo()

    @rule(folder=FOLDERS, name=HEADERS, value=st.integers(1, 4), keep_mtime=st.booleans())
    def edit(self, folder, name, value, keep_mtime):
        path = Path(folder, name)
        before = path.stat() if path.exists() else None
        write(path, header(name, value))
        if before and keep_mtime:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    @rule(folder=st.sampled_from(["src", "one", "two", "link"]), name=HEADERS)
    def remove(self, folder, name):
        Path(folder, name).unlink(missing_ok=True)

    @rule(folder=st.sampled_from(["one", "two"]))
    def remove_folder(self, folder):
        shutil.rmtree(folder, ignore_errors=True)

    @rule()
    def repoint(self):
        other = "y" if os.readlink("link") == "x" else "x"
        os.remove("link"), os.symlink(other, "link")

    @rule(folders=st.permutations(["one", "link", "two"]))
    def reorder(self, folders):
        self.folders = folders

    @rule(options=st.lists(st.sampled_from(["-DFLAG=5", "--fmad=false"]), unique=True))
    def set_options(self, options):
        self.options = options

    @rule(variable=st.sampled_from([("NVCC_APPEND_FLAGS", "--fmad=false"), ("CPATH", "y")]))
    def toggle_variable(self, variable):
        self.patch.delenv(variable[0]) if os.environ.get(variable[0]) == variable[1] else self.patch.setenv(*variable)

    @rule()
    def forget_as_a_new_process_would(self):
        memory.results.clear()
        system_headers.verified.clear()

    @invariant()
    def equals_an_uncached_build(self):
        folders, source = [*self.folders, "base"], Path("src/k.cu")
        arguments = {"arch": ARCH, "options": self.options, "include_dirs": folders, "backend": self.backend}
        if self.backend == "nvcc":
            expected = fresh(source, *self.options, *(f"-I{folder}" for folder in folders))
        else:
            expected = build(source, cache_dir=False, **arguments).image
        assert code(build(source, **arguments).image) == code(expected)


class NvrtcProject(Project):
    backend = "nvrtc"


class EditedProject(Project):
    """Its kernel is edited before each build, so that builds meet a saved prelude and no manifest."""

    edits = 0

    @invariant()
    def equals_an_uncached_build(self):
        for _ in range(2):
            self.edits += 1
            write("src/k.cu", SOURCE.replace("__has_include(<maybe.h>)", "0") + f"int edit{self.edits};")
            super().equals_an_uncached_build()


@pytest.mark.parametrize(
    ("project", "runs", "steps"), [(Project, 2, 20), (NvrtcProject, 6, 25), (EditedProject, 2, 10)]
)
def test_random_edits(project, runs, steps, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    machine = seed(20)(project)
    quick = settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=quick)
