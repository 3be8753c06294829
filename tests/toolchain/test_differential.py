"""Generated sources give the bare compiler's machine code on both backends. Every run tries the same sources.

`JITCACHE_TEST_SOURCES=500` tries more of them.
"""

import os
import random
import re

import pytest
from support import ARCH, fresh, fresh_nvrtc, machine_code, write

from jitcache import build
from jitcache.toolchain.binary import describe

pytestmark = pytest.mark.filterwarnings("ignore::jitcache.CompilerWarning")

COUNT = int(os.environ.get("JITCACHE_TEST_SOURCES", 10))
SPACES = [" "] * 8 + [
    "\n",
    "\t",
    "\f",
    "\v",
    " /* { */ ",
    " // don't }\n",
    " \\\n",
    "\n#if 0\nit's dir/*.h {\n#endif\n",
]
MACROS = "#define OPEN(name) namespace name {\n#define CLOSE }\n#define DEVICE __device__\n"


def members(rng, scope):
    """Declarations for one namespace, each with a statement that adds what it finds to `sum`."""
    for name in rng.sample(["x", "y", "table", "f", "sqrt", "fabs", "limit"], rng.randint(1, 3)):
        value, path = rng.randrange(2, 100), f"{scope}::{name}"
        prefix = rng.choice(["", "", "static "])
        if name in ("x", "y"):
            yield f"{prefix}{rng.choice(['__shared__', 'DEVICE'])} int {name} ;", f"{path} = {value};", path
        elif name == "table":
            yield f"__constant__ int table [ 2 ] = {{ {value} , N }} ;", "", f"{path}[*o & 1]"
        elif name == "limit":
            yield f"constexpr int limit = {value} + BLOCK_SIZE ;", "", path
        elif name == "f":
            kinds = rng.sample(["int", "float"], rng.choice([1, 1, 1, 2]))
            head = prefix + rng.choice(["", "inline ", "__noinline__ " if scope == "a" and len(kinds) == 1 else ""])
            text = " ".join(f"{head}DEVICE int f ( {kind} v ) {{ return v * {value + len(kind)} ; }}" for kind in kinds)
            yield text, "", f"{path}(*o)"
        elif scope:
            yield (
                f"{prefix}DEVICE double {name} ( double v ) {{ return ::{name} ( v ) + {value} ; }}",
                "",
                f"{path}(16.0)",
            )


def generate(seed, folder):
    rng = random.Random(seed)
    parts, stores, reads = [], [], []
    for scope in rng.sample(["", "a", "b", "a::inner", "c"], rng.randint(1, 3)):
        found = list(members(rng, scope))
        text = " ".join(declaration for declaration, _, _ in found)
        stores += [store for _, store, _ in found]
        reads += [read for _, _, read in found]
        if scope:
            text = f"OPEN({scope}) {text} CLOSE" if rng.random() < 0.3 else f"namespace {scope} {{ {text} }}"
        text = "".join(word + rng.choice(SPACES) for word in text.split())
        if rng.random() < 0.4:
            name = write(folder / f"part{len(parts)}.h", f"#pragma once\n{text}\n").name
            text = (
                "\n{0}#{0}include{0}{1}\n".format(rng.choice(["", "\f", "/**/"]), rng.choice(['"%s"', "<%s>"]) % name)
                * 2
            )
        parts.append(text)
    kernel = f"__global__ void k(int *o) {{ {' '.join(stores)} *o = N {''.join(f' * 3 + {read}' for read in reads)}; }}"
    return MACROS + "\n".join([*parts, rng.choice(["%s", "namespace last { %s }"]) % kernel]) + "\n"


def instructions(cubin):
    """The kernel's SASS, with the places of variables numbered: C linkage can lay them out in another order."""
    places = {}
    found = re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*;)", describe.from_image(cubin, "").sass)
    assert found
    return [
        re.sub(r"c\[0x[34]\]\[.*?\]|`\(.*\)", lambda place: str(places.setdefault(place[0], len(places))), line)
        for line in found
    ]


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_generated_source_gives_the_bare_compilers_code(seed, tmp_path):
    source, flags = generate(seed, tmp_path), ["-DN=7", "-DBLOCK_SIZE=64", f"-I{tmp_path}"]
    bare = {"nvcc": fresh(source, "-w", *flags), "nvrtc": fresh_nvrtc(source, *flags)}
    for backend, expected in bare.items():
        artifact = build(
            source, arch=ARCH, backend=backend, defines={"N": 7, "BLOCK_SIZE": 64}, include_dirs=[tmp_path]
        )
        if machine_code(artifact.image) != machine_code(expected):
            assert instructions(artifact.image) == instructions(expected), source
        assert [str(param) for param in artifact.kernels["k"].params] == ["int* o"]
