"""The preprocessor defines the same macros for us as for a bare compile."""

import subprocess
from pathlib import Path

import pytest
from support import NVCC, STORE, fresh, fresh_nvrtc, machine_code, store, write

from jitcache import UsageError, build
from jitcache.toolchain import options
from jitcache.toolchain.nvcc import installation

KNOWN = installation.supported_archs(NVCC, {"PATH": "/usr/bin:/bin"})
PHASES = {"cubin": "-cubin", "ptx": "-ptx", "fatbin": "-fatbin", "ltoir": "-ltoir -dlto", "optixir": "-optix-ir"}
#: The host compiler lists its macros in a file of its own for each run, and then does what it was asked to.
SPY = """#!/bin/bash
case "$*" in *-D__CUDA_ARCH__=*)
    arguments=(); skip=
    for word in "$@"; do [ -n "$skip" ] || [ "$word" = -o ] || arguments+=("$word"); [ "$word" = -o ] && skip=1 || skip=; done
    g++ "${arguments[@]}" -D__CUDA_RUNTIME_H__ -dM -o "$(mktemp -p "$MACROS")" 2>/dev/null
esac
exec g++ "$@" -D__CUDA_RUNTIME_H__
"""


class Stop(Exception):
    pass


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Checks that a build's passes get the macros that nvcc gives its own passes with the `flags`."""

    def stop(unit):
        raise Stop

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jitcache.toolchain.nvcc.backend.NvccBackend.compile", staticmethod(stop))
    write("g++", SPY).chmod(0o755)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-ccbin {tmp_path}/g++")
    write("forced.h", "#define FORCED 1\n"), write("more.txt", "-DFROM_FILE=2 --use_fast_math"), write("k.cu", "")

    def listing_in(name):
        folder = Path(name).absolute()
        folder.mkdir()
        monkeypatch.setenv("MACROS", str(folder))
        return lambda: sorted(sorted(path.read_text().splitlines()) for path in folder.iterdir())

    def run(flags, **arguments):
        ours = listing_in("ours")
        with pytest.raises(Stop):
            build("", cache_dir=False, **arguments)
        bare = listing_in("bare")
        phase = PHASES[arguments.get("target", "cubin")]
        subprocess.run([NVCC, *phase.split(), *flags.split(), "k.cu", "-o", "out"], capture_output=True)
        assert ours() == bare() != []

    return run


def needs(number):
    return pytest.mark.skipif(number not in KNOWN, reason=f"this nvcc lacks sm_{number}")


ARCHS = [
    *(f"{kind}_{name}" for kind in ("sm", "compute") for name in ("80", "90", "90a")),
    *(pytest.param(f"{kind}_100{suffix}", marks=needs(100)) for kind in ("sm", "compute") for suffix in ("", "a", "f")),
    *(pytest.param(f"sm_120{suffix}", marks=needs(120)) for suffix in "af"),
]


@pytest.mark.parametrize("target", PHASES)
@pytest.mark.parametrize("arch", ARCHS)
def test_each_arch_and_target(arch, target, compare):
    target = "ptx" if target == "cubin" and arch.startswith("compute") else target
    compare(f"-arch={arch}", arch=arch, target=target)


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("-arch=sm_90a", {"arch": "9.0a"}),
        ("-arch=sm_90a", {"options": "-arch sm_90a"}),
        ("-arch=sm_90a", {"options": "--gpu-architecture=sm_90a"}),
        ("-arch=compute_90a -code=sm_90a", {"arch": "sm_90a", "code": "sm_90a"}),
        ("-gencode arch=compute_90a,code=sm_90a", {"options": "-gencode arch=compute_90a,code=sm_90a"}),
        (
            "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90a,code=[sm_90a,compute_90a]",
            {"arch": "8.0;9.0a+PTX", "target": "fatbin"},
        ),
        ("-arch=all-major", {"options": "-arch=all-major", "target": "fatbin"}),
    ],
    ids=str,
)
def test_each_spelling_of_an_arch(flags, arguments, compare):
    compare(flags, **arguments)


#: What follows each option of the table that needs more than its name.
VALUES = {
    **{"-I": " .", "-isystem": " .", "-include": " forced.h", "-D": "A=1", "-U": "__NVCC__", "-x": " cu"},
    **{"-std": "=c++20", "-rdc": "=true", "-Xcompiler": " -fPIC,-O2", "-Xptxas": " -O1", "-Xcicc": " -w"},
    **{"-Xcudafe": " -w", "-Xnvlink": " -w", "-Xfatbin": " -compress-all", "-Xlinker": " -s", "-O": "3"},
    **{
        "--optimize": "=2",
        "--machine": "=64",
        "-L": ".",
        "-l": "m",
        "-cudart": "=shared",
        "-t": "2",
        "--threads": "=2",
    },
    "-optf": " more.txt",
}
#: These are refused, are not nvcc's own, or need another target. The tests above have the archs, and all have -ccbin.
LEFT_OUT = options.ARCH | options.CHOOSES_OUTPUT | options.PRECOMPILES | options.LTO
FOREIGN = {"-ccbin", "-fPIC", "-pthread", "-Wall", "-Wextra", "-use-local-env", "-dc", "--device-c"}
FLAGS = [
    name + VALUES.get(name, "")
    for spec in options.TABLE
    for name in spec.names[: 1 if spec.traits & options.TAKES_VALUE else None]
    if name in VALUES
    or not (spec.traits & LEFT_OUT or name in FOREIGN or "-" + name.lstrip("-") in spec.names[: spec.names.index(name)])
]


@pytest.mark.parametrize("flag", [*FLAGS, "--use_fast_math", "--default-stream per-thread"])
def test_each_flag(flag, compare):
    compare(f"-arch=sm_90a {flag}", arch="sm_90a", options=flag)


def test_the_flags_that_are_rewritten(compare):
    compare("-arch=sm_90a -rdc=true", arch="sm_90a", options="-dc")


SPECIFIC = """extern "C" __global__ void k(int *x) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.fence.sync.aligned;");
    *x = %d;
#else
    __trap();
#endif
}"""


def test_the_code_for_a_specific_arch_is_nvccs(cold):
    for source in (SPECIFIC % 1, SPECIFIC % 2):  # The second build goes on from the first one's prelude.
        assert machine_code(build(source, arch="sm_90a").image) == machine_code(fresh(source, arch="sm_90a"))


WHERE = """#include "level.h"
extern "C" __global__ void k(int *x) { x[0] = __INCLUDE_LEVEL__; x[1] = LEVEL; x[2] = sizeof(__BASE_FILE__); x[3] = %d; }
"""


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@pytest.mark.parametrize("pasted", [False, True])
def test_the_include_level_and_the_base_file_of_a_file(backend, pasted, cold, tmp_path):
    write(tmp_path / "level.h", "constexpr int LEVEL = __INCLUDE_LEVEL__ + sizeof(__BASE_FILE__);")
    text = (
        "#define CAT(a, b) a##b\n" + WHERE.replace("__INCLUDE_LEVEL__", "CAT(__INCLUDE, _LEVEL__)") if pasted else WHERE
    )
    if backend == "nvrtc":
        text = text.replace("__INCLUDE_LEVEL__", "0") if fresh_nvrtc("int x = __INCLUDE_LEVEL__;") is None else text
    for edit in (1, 2):
        path = write(tmp_path / "k.cu", text % edit)
        bare = fresh(path) if backend == "nvcc" else fresh_nvrtc(path.read_text(), name=path)
        assert machine_code(build(path, arch="sm_90", backend=backend).image) == machine_code(bare)


def test_the_base_file_is_the_sources_own_path(cold, tmp_path):
    text = '#include "name.h"\nextern "C" __global__ void k(int *x) { *x = SIZE; }'
    for folder in ("short", "much longer"):
        write(tmp_path / folder / "name.h", "constexpr int SIZE = sizeof(__BASE_FILE__);")
        path = write(tmp_path / folder / "k.cu", text)
        assert machine_code(build(path, arch="sm_90").image) == machine_code(fresh(path))
    named = build('extern "C" __global__ void k(int *x) { *x = sizeof(__BASE_FILE__); }', arch="sm_90")
    assert machine_code(named.image) == machine_code(fresh(store(len("kernel.cu") + 1)))


def test_a_copied_source_never_gives_a_header_the_wrong_file(tmp_path):
    write(tmp_path / "a/outer.h", '#include "v.h"'), write(tmp_path / "b/v.h", "#define V 1")
    path = write(tmp_path / "src/k.cu", "#include <outer.h>\nint level = __INCLUDE_LEVEL__;" + STORE)
    folders = [tmp_path / "a", tmp_path / "b"]
    assert machine_code(build(path, arch="sm_90", include_dirs=folders).image) == machine_code(fresh(store(1)))
    write(tmp_path / "src/v.h", "#define V 2")
    with pytest.raises(UsageError, match=r"would include .*src/v\.h in place of .*b/v\.h"):
        build(path, arch="sm_90", include_dirs=folders)


@pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])
@pytest.mark.parametrize("options", [[], ["-DPIECE=__has_"]], ids=["in the source", "in a flag"])
def test_a_header_that_a_pasted_has_include_asks_for_is_noticed(backend, options, tmp_path):
    source = "#define PIECE __has_\n" * (not options) + "#define CAT2(a, b) a##b\n#define CAT(a, b) CAT2(a, b)\n"
    source += "#if CAT(PIECE, include)(<new.h>)\n#define V 2\n#else\n#define V 1\n#endif" + STORE
    for value in (1, 2):
        built = build(source, arch="sm_90", include_dirs=[tmp_path], backend=backend, options=options)
        assert machine_code(built.image) == machine_code(build(store(value), arch="sm_90", backend=backend).image)
        write(tmp_path / "new.h", "")
