"""Every public operation beside PyCUDA, torch and CuPy, in microseconds a call up to the end of the device's work.

    python benchmarks/operations.py [PATTERN] [--json FILE]

The rows are in operation_rows.py. The tools take turns, and each figure is the median of a few rounds. A peer that is
not installed is left out. A failure is printed and the run goes on. The exit status is 1 if jitcache's side failed.
"""

import argparse
import contextlib
import faulthandler
import functools
import importlib.util
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from operation_rows import COPIES, HELPERS, LARGE_COPY, RECIPES, ROWS, SHARED, SMALL, TOOLS, names_in

from jitcache.driver import Context

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SAMPLE_SECONDS, HANG_SECONDS, MOST_RESTARTS = 0.005, 45, 3
#: How many processes fill each tool's disk cache.
WARMERS = {"jitcache": 6, "pycuda": 5, "cupy": 3}
MEAN_TARGET = 1.1
#: Each target's words, the rows that it holds for, the ratio that it limits, and the limit.
TARGETS = (
    ("behind PyCUDA", lambda row, n: True, "pycuda", 1),
    ("beyond 2.5 of the best peer", lambda row, n: True, "best", 2.5),
    (
        "large host copies beyond 0.4 of the best peer",
        lambda row, n: row.sizes == COPIES and n >= LARGE_COPY,
        "best",
        0.4,
    ),
    ("replays beyond 1.1 of torch", lambda row, n: ".replay(" in row.jitcache, "torch", 1.1),
)
SPAWN = multiprocessing.get_context("spawn")


@functools.cache
def is_sized(tool, code):
    """Whether some code depends on the row's size."""
    recipes = SHARED | RECIPES[tool]
    return any(name == "n" or (name in recipes and is_sized(tool, recipes[name])) for name in names_in(code))


@functools.cache
def made(tool, name, n):
    recipe = (SHARED | RECIPES[tool])[name]
    return eval(recipe, namespace(tool, recipe, n))


def namespace(tool, code, n):
    """The objects that some code uses. Each is made once, or once for each size if it depends on the size."""
    found = HELPERS | {"n": n}
    for name in names_in(code):
        if name in SHARED or name in RECIPES[tool]:
            found[name] = made("jitcache" if name in SHARED else tool, name, n if is_sized(tool, name) else None)
    return found


def clock():
    Context.synchronize()
    return time.perf_counter()


def loop_of(tool, row, n):
    """A function that runs a tool's statement so many times, and returns the seconds for each."""
    made("jitcache", "context", None)
    names = namespace(tool, row.statement(tool), n)
    around, statement = re.fullmatch(r"(?:with (\w+): )?(.*)", row.statement(tool)).groups()
    as_locals = "\n".join(f"{name} = names['{name}']" for name in names)
    timer = timeit.Timer(statement, as_locals, clock, {"names": names})

    def loop(calls):
        with names[around] if around else contextlib.nullcontext():
            return timer.timeit(calls) / calls

    return loop


def samples_of(tool, row, n):
    """Yield the microseconds for one call, from one sample after another."""
    loop = loop_of(tool, row, n)
    loop(1)
    calls, seconds = 1, loop(1)
    if seconds > SAMPLE_SECONDS / 2:
        yield seconds * 1e6
    else:
        calls = round(SAMPLE_SECONDS / loop(max(2, int(SAMPLE_SECONDS / 10 / seconds)))) or 1
    while True:
        yield loop(calls) * 1e6


@contextlib.contextmanager
def watched():
    """Show where the process crashes, and end it if it hangs. The peers' warnings are hidden."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    warnings.simplefilter("ignore")
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def measure(row, n, tools, rounds):
    """Each tool's microseconds, each tool's error, and whether the context has survived."""
    sources = {tool: samples_of(tool, row, n) for tool in tools if row.statement(tool)}
    samples, errors = {tool: [] for tool in sources}, {}
    with watched():
        for turn in range(rounds):
            for tool in list(samples)[:: -1 if turn % 2 else 1]:
                try:
                    samples[tool].append(next(sources[tool]))
                except Exception as problem:
                    errors[tool] = " ".join(f"{type(problem).__name__}: {problem}".split())[:400]
                    del samples[tool]
                    try:
                        clock()
                    except Exception:
                        return {}, errors, False
    return {tool: statistics.median(each) for tool, each in samples.items()}, errors, True


def warm(tool, cases):
    """Run each row once to compile its kernels. A large row is cut down to a size that still takes the same ones."""
    with watched(), contextlib.redirect_stdout(None):
        for row, n in cases:
            with contextlib.suppress(Exception):  # The timed run reports it.
                loop_of(tool, row, min(n, SMALL**2))(1)


def warm_all(cases, tools, worker):
    """Fill the disk caches from many processes. Meanwhile the worker loads the two peers that are slow even so."""
    cases = [(row, n) for row, n in cases if not re.search("jax|numba", row.jitcache)]
    of = {tool: [(row, n) for row, n in cases if tool in tools and row.statement(tool)] for tool in TOOLS}
    slow = [(row, n) for row, n in of["pycuda"] if "xorwow" in row.jitcache]  # These share one long compilation.
    of["pycuda"] = [case for case in of["pycuda"] if case not in slow]
    shares = [("pycuda", slow)]
    for tool, count in WARMERS.items():
        rows = list(dict.fromkeys(row for row, _ in of[tool]))
        shares += [(tool, [case for case in of[tool] if case[0] in rows[at::count]]) for at in range(count)]
    children = [SPAWN.Process(target=warm, args=share, daemon=True) for share in shares if share[1]]
    for child in children:
        child.start()
    for tool in ("torch", "pycuda"):
        worker.call(warm, tool, of[tool])
    for child in children:
        child.join()


class Worker:
    """The process that times the rows. Another takes its place if it dies or a fault ruins its context."""

    def __init__(self):
        self.pool, self.restarts = ProcessPoolExecutor(1, SPAWN), 0

    def call(self, function, *arguments):
        """The function's result, or None if the process died."""
        try:
            return self.pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            return self.restart()

    def restart(self):
        self.pool.shutdown()
        self.pool, self.restarts = ProcessPoolExecutor(1, SPAWN), self.restarts + 1


def size_of(n):
    return str(n) if n == SMALL else f"2^{n.bit_length() - 1}"


def result_of(row, n, times, errors):
    peers = {tool: each for tool, each in times.items() if tool != "jitcache"}
    peers |= {"best": min(peers.values())} if peers else {}
    ratios = {tool: times["jitcache"] / each for tool, each in peers.items() if "jitcache" in times}
    missed = {words: ratios[to] for words, holds, to, most in TARGETS if holds(row, n) and ratios.get(to, 0) > most}
    return {"name": row.name, "size": n, "microseconds": times, "ratios": ratios, "missed": missed, "errors": errors}


def show(result):
    figures = [*map(result["microseconds"].get, TOOLS), *map(result["ratios"].get, ("pycuda", "best"))]
    cells = "".join(f"{'-':>9}" if each is None else f"{each:9.{2 if each < 100 else 0}f}" for each in figures)
    errors = "".join(f"\n  FAILED, {tool}: {error}" for tool, error in result["errors"].items())
    print(f"{result['name']:44.43}{size_of(result['size'])}{cells}{errors}", flush=True)


def summarize(results):
    def listed(words, found):
        items = "; ".join(f"{each['name']} {size_of(each['size'])} ({note})" for each, note in found)
        print(f"\n{words}: {len(found)}\n{items}".rstrip())

    for words, *_ in TARGETS:
        listed(words, [(each, f"{each['missed'][words]:.2f}") for each in results if words in each["missed"]])
    listed("failed", [(each, ", ".join(each["errors"])) for each in results if each["errors"]])
    if ratios := [each["ratios"]["best"] for each in results if each["ratios"]]:
        mean = statistics.geometric_mean(ratios)
        verdict = f"target {MEAN_TARGET}, {'met' if mean <= MEAN_TARGET else 'MISSED'}"
        print(f"\ngeometric mean over the best peer, in {len(ratios)} of {len(results)} rows: {mean:.2f}, {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for a row's name and size")
    parser.add_argument("--json", type=Path, help="also write the figures to this file, after each row")
    parser.add_argument("--rounds", type=int, default=3, help="how many samples each figure is the median of")
    options, start = parser.parse_args(), time.perf_counter()
    cases = [(row, n) for row in ROWS for n in row.sizes if re.search(options.pattern, f"{row.name} {size_of(n)}")]
    if not cases or options.rounds < 1:
        parser.error("there is nothing to time")
    tools, worker, results = [tool for tool in TOOLS if importlib.util.find_spec(tool)], Worker(), []
    try:
        warm_all(cases, tools, worker)
        print(f"{len(cases)} rows; the caches were warm after {time.perf_counter() - start:.0f} s")
        print(f"{'µs':44}size" + "".join(f"{each:>9}" for each in (*TOOLS, "/pycuda", "/best")), flush=True)
        for row, n in cases:
            died = {}, {"jitcache": "The process died, in this tool or in a peer."}, True
            times, errors, has_survived = worker.call(measure, row, n, tools, options.rounds) or died
            results.append(result_of(row, n, times, errors))
            show(results[-1])
            if options.json:
                options.json.with_suffix(".part").write_text(json.dumps(results))
                options.json.with_suffix(".part").replace(options.json)
            if not has_survived:
                worker.restart()
            if worker.restarts > MOST_RESTARTS:
                sys.exit("The process or its context was lost too often to go on.")
    finally:
        summarize(results)
        print(f"{time.perf_counter() - start:.0f} s in all", flush=True)
    return any("jitcache" in each["errors"] for each in results)


if __name__ == "__main__":
    sys.exit(main())
