"""Misses, hits and a sweep, beside bare nvcc and each peer that is installed. Needs no GPU, except for CuPy's rows.

    python benchmarks/builds.py [--json FILE] [--only SECTION ...] [--rounds N]

The tools take turns, and each figure is a median, in milliseconds.
"""

import argparse
import functools
import itertools
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import peers

import jitcache
from jitcache.building.gpu import device_arch
from jitcache.toolchain import discovery, toolkit

OURS, NVRTC, BARE, PREPROCESS = "jitcache", "jitcache, NVRTC", "bare nvcc", "nvcc -E"
WHOLE, NAMED = "jitcache, whole headers", "jitcache, named folder"
NVCC = discovery.require_nvcc(os.environ.get("JITCACHE_NVCC"), os.environ)
edits = itertools.count(1)
most_rounds = sys.maxsize


class TrimmingCounts(logging.Handler):
    """Counts this process's trimmed compiles, and those that had to be repeated whole."""

    def __init__(self):
        super().__init__()
        self.trimmed = self.repeated = 0
        logger = logging.getLogger("jitcache")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)

    def emit(self, record):
        self.trimmed += "trimmed the headers" in record.getMessage()
        self.repeated += "again with whole headers" in record.getMessage()

    def __str__(self):
        return f"{self.repeated} of {self.trimmed} trimmed compiles were repeated whole"


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - start) * 1e3


def in_turns(rounds, actions):
    """`actions` maps a name to a function that gives one measurement."""
    samples = [{name: action() for name, action in actions.items()} for _ in range(min(rounds, most_rounds))]
    return {name: statistics.median(sample[name] for sample in samples) for name in actions}


def nvcc(phase, arch, folder):
    def run(text):
        Path(folder, "bare.cu").write_text(text)
        subprocess.run([NVCC, phase, f"-arch={arch}", "bare.cu", "-o", "bare.out"], cwd=folder, check=True)

    return run


def untrimmed(action):
    """The same action under JITCACHE_TRIM_HEADERS=0."""
    return mock.patch.dict(os.environ, JITCACHE_TRIM_HEADERS="0")(lambda *arguments: action(*arguments))


def in_named_folder(action):
    """The same action where JITCACHE_CACHE_DIR names the default folder, so that platformdirs is not imported."""
    folder = os.path.join(os.environ["XDG_CACHE_HOME"], "jitcache")
    return mock.patch.dict(os.environ, JITCACHE_CACHE_DIR=folder)(lambda: action())


def available(arch):
    tools = {}
    for name in (OURS, NVRTC, "PyCUDA", "CuPy", "cuda.core"):
        try:
            tools[name] = peers.builder(name, arch)
            tools[name](peers.source("saxpy", 0))
        except Exception as problem:
            tools.pop(name, None)
            print(f"{name} is left out: {str(problem).splitlines()[0][:100]}", file=sys.stderr)
    return tools


def child(tool, arch, kernel, edit):
    """The milliseconds of the build and of the whole process, and the heavy modules that it imported."""
    start = time.perf_counter()
    command = [sys.executable, peers.__file__, tool, arch, kernel, str(edit)]
    seconds, *heavy = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    return float(seconds) * 1e3, (time.perf_counter() - start) * 1e3, heavy


def misses(kernel, tools, arch, folder):
    def edited(build):
        return lambda: timed(build, peers.source(kernel, next(edits)))

    builders = {BARE: nvcc("-cubin", arch, folder), **tools, WHOLE: untrimmed(tools[OURS])}
    return in_turns(5 if kernel == "cub" else 11, {name: edited(build) for name, build in builders.items()})


def first_misses(kernel, tools, arch, folder):
    bare = nvcc("-cubin", arch, folder)
    ours = {
        name: lambda name=name: child(name, arch, kernel, next(edits))[0] for name in (OURS, NVRTC) if name in tools
    }
    return in_turns(5, {BARE: lambda: timed(bare, peers.source(kernel, 0)), **ours})


def cold_misses(kernel, tools, arch, folder):
    def ours():
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=tempfile.mkdtemp(dir=folder)):
            return child(OURS, arch, kernel, 0)[0]

    bare = functools.partial(timed, nvcc("-cubin", arch, folder), peers.source(kernel, 0))
    return in_turns(5, {BARE: bare, OURS: ours, WHOLE: untrimmed(ours)})


def hits(measure_one):
    def section(kernel, tools, arch, folder):
        actions = {PREPROCESS: lambda: timed(nvcc("-E", arch, folder), peers.source(kernel, 0))}
        for name in (OURS, "PyCUDA", "CuPy"):
            if name in tools:
                actions[name] = functools.partial(measure_one, name, tools[name], kernel, arch)
        actions[NAMED] = in_named_folder(actions[OURS])
        return in_turns(3, actions)

    return section


@hits
def first_hits(name, build, kernel, arch):
    return child(name, arch, kernel, 0)[0]


@hits
def repeated_hits(name, build, kernel, arch):
    text, count = peers.source(kernel, 0), 1 if name == "PyCUDA" and kernel != "saxpy" else 200
    return statistics.median(timed(build, text) for _ in range(count))


def repeated_hits_and_floor(kernel, tools, arch, folder):
    """The floor is the questions that a hit must ask the file system, asked again with nothing around them."""
    figures = repeated_hits(kernel, tools, arch, folder)
    with mock.patch("os.stat", wraps=os.stat) as stat, mock.patch("os.access", wraps=os.access) as access:
        tools[OURS](peers.source(kernel, 0))
    calls = [
        functools.partial(real, *c.args, **c.kwargs)
        for real, spy in ((os.stat, stat), (os.access, access))
        for c in spy.call_args_list
    ]
    floor = statistics.median(timed(lambda: [call() for call in calls]) for _ in range(200))
    return figures | {"its stat and access calls": floor}


def whole_process(flags):
    """With `-S`, Python skips the environment's `.pth` files, whose hooks can take longer than either tool."""

    def section(kernel, tools, arch, folder):
        if heavy := child(OURS, arch, kernel, 0)[2]:
            raise SystemExit(f"a hit imported {heavy}")
        run = functools.partial(subprocess.run, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
        programs = {"bare python": ["-c", "pass"]}
        programs |= {name: [peers.__file__, name, arch, kernel, "0"] for name in (OURS, "PyCUDA") if name in tools}
        quiet = functools.partial(run, stdout=subprocess.DEVNULL)
        return in_turns(
            9,
            {
                name: functools.partial(timed, quiet, [sys.executable, *flags, *words])
                for name, words in programs.items()
            },
        )

    return section


def sweep(kernel, tools, arch, folder):
    def requests():
        return [{"source": peers.source(kernel, next(edits)), "arch": arch} for _ in range(64)]

    def bare(request):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            nvcc("-cubin", arch, own)(request["source"])

    def bare_on_every_core():
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(bare, requests()))

    serial = timed(lambda: [jitcache.build(**request) for request in requests()])
    parallel = {
        OURS: lambda: timed(jitcache.build_many, requests()),
        WHOLE: untrimmed(lambda: timed(jitcache.build_many, requests())),
        "bare nvcc on every core": lambda: timed(bare_on_every_core),
    }
    return {"one at a time": serial} | in_turns(3, parallel)


SECTIONS = {
    "miss": ("miss after an edit", misses, peers.KERNELS),
    "rehit": ("the same build again", repeated_hits_and_floor, peers.KERNELS),
    "process": ("a whole process with one hit", whole_process([]), ["saxpy"]),
    "process-S": ("the same under python -S", whole_process(["-S"]), ["saxpy"]),
    "sweep": (f"64 variants on {len(os.sched_getaffinity(0))} cores", sweep, ["saxpy"]),
    "hit": ("first hit in a new process", first_hits, peers.KERNELS),
    "first-miss": ("first miss in a new process", first_misses, peers.KERNELS),
    "cold": ("first miss in an empty cache", cold_misses, peers.KERNELS),
}


def measure(names):
    """Yields each section's title, and its figures by kernel and tool."""
    try:
        arch = device_arch()
    except jitcache.Error:
        arch = "sm_90"
    with tempfile.TemporaryDirectory() as folder:
        for name in ("JITCACHE_CACHE_DIR", "PYCUDA_CACHE_DIR"):  # Both tools must find their default folders.
            os.environ.pop(name, None)
        for name in ("XDG_CACHE_HOME", "CUPY_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name)
            os.mkdir(os.environ[name])
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have their bytecode.
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC's own cache.
        os.environ["BENCH_INCLUDE"] = os.path.dirname(
            toolkit.find_toolkit_file(("include/cuda.h",), None, NVCC, os.environ)
        )
        tools = available(arch) if set(names) != {"cold"} else {}  # That section needs no peer and no warm cache.
        for name, build in tools.items():
            for kernel in {kernel for section in names for kernel in SECTIONS[section][2]}:
                build(peers.source(kernel, 0))
            if name in (OURS, NVRTC, "PyCUDA"):  # Writes the bytecode.
                child(name, arch, "saxpy", next(edits))
        for title, section, kernels in map(SECTIONS.get, names):
            yield title, {kernel: section(kernel, tools, arch, folder) for kernel in kernels}


def main():
    global most_rounds
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=most_rounds, help="measure each figure at most this many times")
    args, figures, trimming = parser.parse_args(), {}, TrimmingCounts()
    most_rounds = args.rounds
    for title, kernels in measure(args.only):
        figures[title] = kernels
        print(f"\n{title:32}" + "".join(f"{kernel + ', ms':>12}{'ratio':>9}" for kernel in kernels))
        for tool in kernels["saxpy"]:
            cells = (
                f"{times[tool]:12.3f}{times[tool] / next(iter(times.values())):9.4f}" for times in kernels.values()
            )
            print(f"  {tool:30}" + "".join(cells), flush=True)
        if args.json:
            args.json.write_text(json.dumps({"milliseconds": figures}, indent=1))
    print(f"\n{trimming}")


if __name__ == "__main__":
    main()
