"""The time from an edit of a kernel to its code, in a new process, for large files beside bare nvcc. Needs no GPU.

    python benchmarks/edits.py ggml 'src/ggml-cuda/*.cu' -I include -I src --options=-std=c++17

The files are edited in a copy of the folder. One kernel of each is chosen by a seed, and each edit adds a statement to
its body, in whichever file that is. After the edits, a program asks for that kernel, then one calls `build`, and then
one asks for every kernel, twice. Times include importing jitcache, but not starting the driver. The exit status is 1 if
the kernel's instructions differ from bare nvcc's.
"""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from builds import NVCC

from jitcache.toolchain.binary.demangle import demangle, split_function
from jitcache.toolchain.cxx.declarations import declarations
from jitcache.toolchain.cxx.lexer import Source

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import code, without_slots

ARCH = "sm_90"
PROGRAM = """
import json, pathlib, sys, time, warnings
from cuda.bindings import driver
try:
    driver.cuInit(0), driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
except Exception:
    pass
warnings.simplefilter("ignore")
path, arguments, mode, names = json.load(sys.stdin)
started = time.perf_counter()
import jitcache
if mode == "build":
    jitcache.build(pathlib.Path(path), **arguments)
else:
    module = jitcache.SourceModule(pathlib.Path(path), **arguments)
    first, *_ = map(module.get_function, names)
print(time.perf_counter() - started)
if mode != "build":
    binary, symbol = first._loader.binary, first.kernel.symbol
    print(binary.names.get(symbol, symbol), binary.image.hex())
"""


def name_of(section):
    text = demangle(section.removeprefix(".text."))
    return (split_function(text) or (text,))[0]


def body_of(name, files):
    """The file that defines a kernel, and the position at which its body starts."""
    word = re.findall(r"\w+", name.partition("<")[0])[-1]
    for file in files:
        if word in (text := file.read_text(errors="replace")):
            source = Source(text)
            for item in declarations(source.code):
                if item.body and item.is_kernel and word in item.tokens:
                    return file, source.offset(item.start + len(item.head)) + 1
    return None


def measure(folder, relative, args):
    """A file's kernels, bare nvcc's time, each of our times over that, and whether the code is nvcc's. Or None."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch, "copy")))
        path, output = copy / relative, Path(scratch, "bare.cubin")
        folders = [str(copy / each) for each in args.include_dirs]
        command = [NVCC, "-cubin", f"-arch={ARCH}", *args.options.split(), *(f"-I{each}" for each in folders)]
        arguments = {"arch": ARCH, "options": args.options, "include_dirs": folders, "cache_dir": f"{scratch}/cache"}

        def bare():
            started = time.perf_counter()
            done = subprocess.run([*command, path, "-o", output], capture_output=True)
            is_built = not done.returncode and b".text." in output.read_bytes()
            kernels = {name_of(name): text for name, text in code(output.read_bytes()).items()} if is_built else {}
            return time.perf_counter() - started, kernels

        def ours(mode, names=()):
            request = json.dumps([str(path), arguments, mode, names])
            done = subprocess.run(
                [sys.executable, "-c", PROGRAM], input=request, stdout=subprocess.PIPE, text=True, check=True
            )
            seconds, *rest = done.stdout.split()
            return float(seconds), rest and code(bytes.fromhex(rest[1]))[".text." + rest[0]]

        first, kernels = bare()
        own = sorted(name for name in kernels if "cub::" not in name)
        name = random.Random(path.name).choice(own) if own else ""
        if first < args.least or not (name and (found := body_of(name, [path, *copy.rglob("*.cuh")]))):
            return None
        text = found[0].read_text(errors="replace")

        def edit(number):
            statement = f'asm volatile("nanosleep.u32 {number};");'
            found[0].write_text(text[: found[1]] + statement + text[found[1] :])

        ours("one", [name])
        edit(1)
        ours("one", [name])  # The first edit of a header differs from the later ones.
        edit(2)
        (second, kernels), (one, instructions) = bare(), ours("one", [name])
        times = [one]
        for number, mode in enumerate(("build", "all", "all"), 3):
            edit(number)
            times.append(ours(mode, own)[0])
    seconds = min(first, second)
    return (
        len(own),
        seconds,
        [each / seconds for each in times],
        without_slots(instructions) == without_slots(kernels[name]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="+", help="the files, relative to the folder")
    parser.add_argument("-I", dest="include_dirs", action="append", default=[], help="relative to the folder")
    parser.add_argument("--options", default="", help="nvcc's flags")
    parser.add_argument("--least", type=float, default=1.5, help="leave out files that take nvcc fewer seconds")
    parser.add_argument("--jobs", type=int, default=1, help="the files to measure at once")
    args, results = parser.parse_args(), []
    files = sorted(path.relative_to(args.folder) for pattern in args.patterns for path in args.folder.glob(pattern))
    print(f"on {len(os.sched_getaffinity(0))} cores\nkernels  nvcc, s  one kernel  build  every kernel  again")
    with ThreadPoolExecutor(args.jobs) as pool:
        for file, result in zip(files, pool.map(lambda each: measure(args.folder, each, args), files), strict=True):
            if result:
                results.append(result)
                count, seconds, (one, whole, every, again), is_equal = result
                figures = f"{count:7} {seconds:8.1f} {one:11.2f} {whole:6.2f} {every:13.2f} {again:6.2f}"
                print(f"{figures}  {file.name}{'' if is_equal else ' DIFFERS'}", flush=True)
    if not results:
        raise SystemExit(f"nvcc compiled no such file that takes {args.least} s. Is an -I missing?")
    medians = (f"{statistics.median(column):.2f}" for column in zip(*(each[2] for each in results), strict=True))
    print(f"the medians of {len(results)} files: {', '.join(medians)}")
    sys.exit(not all(each[3] for each in results))


if __name__ == "__main__":
    main()
