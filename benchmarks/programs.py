"""A miss after an edit for each CUDA program in a folder, beside bare nvcc. Needs no GPU.

    python benchmarks/programs.py cuda-samples -I Common

The programs are edited in a copy of the folder. Those that bare nvcc cannot compile are left out. The exit status is 1
if any program's machine code differs from bare nvcc's.
"""

import argparse
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from builds import NVCC, TrimmingCounts, timed

import jitcache

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import machine_code

ARCH = "sm_90"


def measure(path, include_dirs):
    """Our time over bare nvcc's and whether the code is the same, or None if nvcc refuses the program."""
    text, output = path.read_bytes(), path.with_suffix(".cubin")
    command = [NVCC, "-cubin", f"-arch={ARCH}", *(f"-I{folder}" for folder in include_dirs), path, "-o", output]
    build = functools.partial(jitcache.build, path, arch=ARCH, include_dirs=include_dirs, no_extern_c=True)
    try:
        for edit in (1, 2):
            path.write_bytes(text + b"\n__global__ void benchmark_edit(int *x) { *x = %d; }\n" % edit)
            bare = timed(functools.partial(subprocess.run, command, capture_output=True, check=True))
            ours = timed(build)
        return ours / bare, machine_code(build().image) == machine_code(output.read_bytes())
    except subprocess.CalledProcessError:
        return None
    finally:
        path.write_bytes(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-I", dest="include_dirs", action="append", default=[], help="relative to the folder")
    args, trimming, results = parser.parse_args(), TrimmingCounts(), {}
    warnings.simplefilter("ignore", jitcache.CompilerWarning)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JITCACHE_CACHE_DIR"] = os.path.join(scratch, "cache")
        copy = shutil.copytree(args.folder, Path(scratch, "programs"))
        for path in sorted(copy.rglob("*.cu")):
            if result := measure(path, [copy / folder for folder in args.include_dirs]):
                results[path] = result
                print(f"{result[0]:5.2f} {path.relative_to(copy)}{'' if result[1] else ' DIFFERS'}", flush=True)
    if len(results) < 2:
        raise SystemExit(f"nvcc compiled {len(results)} of the .cu files in {args.folder}. Is an -I missing?")
    low, median, high = statistics.quantiles([ratio for ratio, _ in results.values()])
    equal = sum(is_equal for _, is_equal in results.values())
    print(f"\n{len(results)} programs over bare nvcc: median {median:.2f}, quartiles {low:.2f} and {high:.2f}")
    print(f"{equal} have bare nvcc's machine code, and {trimming}")
    sys.exit(equal < len(results))


if __name__ == "__main__":
    main()
