import subprocess
import sys

import pytest

import jitcache
from jitcache.building import display
from jitcache.building.listings import Listing
from jitcache.core.signature import Kernel, Kernels, Param
from jitcache.toolchain import discovery

SOURCE = "__global__ void add(float *x) { x[threadIdx.x] += __CUDA_ARCH__; }"
EVIL = '"><script>alert(1)</script>'


def artifact_of(*kernels, **fields):
    return jitcache.Artifact(b"", "0" * 32, "cubin", "sm_90", Kernels(kernels), {}, compiler="nvcc 13")._replace(
        **fields
    )


def test_the_text_table():
    kernels = Kernel("k", "k", (Param("n", "int", 4),), 255, 4096, 24), Kernel("other", "other", ())
    assert display.text(artifact_of(*kernels, origin="disk", seconds=0.0012)).splitlines() == [
        "kernel    registers  shared  spills",
        "k(int n)        255   4 KiB    24 B",
        "other()           -       -       -",
        "sm_90 cubin, nvcc 13, from the cache (disk) in 1.20 ms",
    ]


def test_empty_and_long_tables():
    assert "no kernels" in display.html(artifact_of())
    many = artifact_of(*(Kernel(f"k{number}", f"k{number}", ()) for number in range(100)))
    assert "and 60 more" in display.text(many) and display.html(many).count("<tr") == 41


def test_html_escapes_all_text():
    kernel = Kernel(EVIL, EVIL, (Param(EVIL, EVIL, 4),))
    table = artifact_of(kernel, arch=EVIL, compiler=EVIL, miss_reason=EVIL)._repr_html_()
    assert "<script" not in table and table.count("&quot;&gt;&lt;script") == 6
    assert "<script" not in Listing(f"// {EVIL}\nmov {EVIL};\n{EVIL * 100}")._repr_html_()


def test_showing_an_artifact_needs_neither_ipython_nor_the_driver():
    code = (
        f"import jitcache, sys; jitcache.build({SOURCE!r}, arch=90)._repr_html_()\n"
        "assert not {'IPython', 'jitcache.runtime', 'jitcache.notebook'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_listings_of_a_cubin():
    artifact = jitcache.build(SOURCE, arch=90)
    assert ".entry add(" in artifact.ptx and ".target sm_90" in artifact.ptx
    assert "add:" in artifact.sass and "FADD" in artifact.sass and ", 900" in artifact.sass
    assert repr(artifact.ptx) == artifact.ptx
    assert artifact._replace(recipe=None).sass == artifact.sass
    with pytest.raises(jitcache.UsageError, match="linked or loaded ready-made"):
        _ = artifact._replace(recipe=None).ptx


def test_listings_of_a_fatbin_cover_each_arch():
    artifact = jitcache.build(SOURCE, arch=90, options=["-gencode", "arch=compute_80,code=sm_80"])
    assert ".target sm_80" in artifact.ptx and ".target sm_90" in artifact.ptx
    assert ", 800" in artifact.sass and ", 900" in artifact.sass


def test_an_nvrtc_cubin_has_listings_too():
    artifact = jitcache.build(SOURCE, arch=90, backend="nvrtc")
    assert ".entry add(" in artifact.ptx and "FADD" in artifact.sass


def test_ptx_has_no_sass():
    artifact = jitcache.build(SOURCE, arch=90, target="ptx")
    assert artifact.ptx == artifact.image.decode().rstrip("\0")
    with pytest.raises(jitcache.UsageError, match="holds no machine code"):
        _ = artifact.sass


def test_ptx_is_never_that_of_an_edited_header(tmp_path, cache):
    header, own_cache = tmp_path / "value.h", tmp_path / "cache"
    header.write_text("#define VALUE 1234\n")
    source = '#include "value.h"\n__global__ void k(int *p) { *p = VALUE; }'
    artifact = jitcache.build(source, arch=90, include_dirs=[tmp_path], cache_dir=own_cache)
    for edit in ("#define VALUE 5678\n", "#error broken\n"):
        header.write_text(edit)
        with pytest.raises(jitcache.UsageError, match="would show other code"):
            _ = artifact.ptx
    header.write_text("#define VALUE 1234\n")
    assert "1234" in artifact.ptx
    assert not any(cache.iterdir())


def test_a_missing_disassembler_gets_an_install_hint(monkeypatch):
    artifact = jitcache.build(SOURCE, arch=90)
    monkeypatch.setattr(discovery, "find_part", lambda *_: None)
    monkeypatch.setattr(discovery, "which", lambda *_: None)
    with pytest.raises(jitcache.ToolchainError, match="pip install nvidia-cuda-nvdisasm"):
        _ = artifact.sass
