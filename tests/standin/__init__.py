"""A recording stand-in for `libcuda.so.1`, so that the runtime is tested on machines with no GPU.

It has two devices, keeps "device" memory on the host and runs no kernels. It lives only in child processes:

    result = standin.run("import jitcache; ...", capability=(8, 0), driver=12040, refuse=209, refuse_times=1)
    assert result.returncode == 0, result.stderr
    assert [call["call"] for call in result.calls].count("load") == 1

    @standin.isolated               # The whole test runs in a child. This is much quicker than `run`.
    def test_something():
        ...
        (launch,) = standin.calls("launch")

`environment()` gives the variables for a child that you start yourself. A call is a dict: `call` is `init`,
`create_context`, `load`, `refuse`, `unload`, `launch`, `wait`, `copy`, `free`, `synchronize`, `failure` (a probe
that failed) and so on, and a launch has `kernel`, `grid`, `block`, `shared`, `stream`, `cluster`, `cooperative`, `pdl` and `params` (bytes for each).
Inside the child, `configure` changes the settings at any time. It reads cubins, PTX and uncompressed fatbins,
and does not itself compare an image's arch with the device's: use `refuse` for that.
"""

import atexit
import ctypes
import functools
import json
import multiprocessing
import os
import runpy
import shutil
import struct
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from xml.etree import ElementTree

#: The handle of a stream that is always capturing a graph.
CAPTURING = 0xCA000

_ROOT = Path(__file__).resolve().parents[2]
_callbacks = []


@functools.cache
def library():
    """The stand-in's path. It is built once a process."""
    folder = tempfile.mkdtemp(prefix="standin-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_name("libcuda.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    subprocess.run(["gcc", *flags, "-o", path, source, "-ldl", "-lpthread"], check=True)
    return path


def _variables(*, capability=None, **settings):
    if capability:
        settings["capability"] = 10 * capability[0] + capability[1]
    return {f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}


def configure(**settings):
    """Change this process's stand-in. The settings, with their defaults:

    `capability` (9, 0); `driver` 13000; `init`, a CUresult for cuInit; `refuse`, a CUresult for loading an image,
    always or only the first `refuse_times` times; `fault`, a CUresult that every call gives after a launch;
    `memory`, the bytes that can be allocated in all, where the default is a GiB at a time; `pageable`, 1 for a device that reaches ordinary host memory, as with ATS;
    `managed`, 1 for all the host's memory to pass for managed memory;
    `log_events`, 1 to log each `record` of an event; `stream_generation`, which gives all streams new ids;
    `nodes` 0, how many a graph has; `busy`, 1 for events and streams that never complete; `microseconds` 250, how long a kernel takes, or such times for the next
    launches with commas between, of which the last repeats; and for kernels not yet looked up, `registers` 32,
    `static_shared` 0, `required_cluster` 0, `block_size` (1 if that cluster is from `__block_size__`) and `launch_bounds`.
    """
    os.environ.update(_variables(**settings))


def emulate(**kernels):
    """Do the work of kernels on the host, in any memory of this process.

    Each keyword is a part of a kernel's symbol. Its value is a `struct` format with a letter for each parameter, and a
    function that takes those parameters.
    """

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(symbol, _, params):
        for name, (letters, work) in kernels.items():
            if name in symbol.decode():
                data = (ctypes.string_at(params[at], struct.calcsize(letter)) for at, letter in enumerate(letters))
                work(*(struct.unpack(letter, each)[0] for letter, each in zip(letters, data, strict=True)))

    _callbacks.append(on_launch)
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value
    configure(managed=1)


def floats(address, count):
    """The floats at an address, as a NumPy array, for the functions that `emulate` takes."""
    import numpy as np

    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def environment(log=None, **settings):
    """The environment for a child process that is to use the stand-in and append its calls to the file `log`."""

    def first(folder, name):
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return {
        **os.environ,
        "LD_LIBRARY_PATH": first(library().parent, "LD_LIBRARY_PATH"),
        "PYTHONPATH": first(f"{_ROOT}{os.pathsep}{_ROOT / 'tests'}", "PYTHONPATH"),
        **_variables(**settings, **({"log": log} if log else {})),
    }


def calls(*kinds, log=None):
    """The calls of these kinds, or of all, since the last time that this was asked."""
    path = Path(log or os.environ["STANDIN_LOG"])
    found = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("")
    for call in found:
        if "params" in call:
            call["params"] = [bytes.fromhex(text) for text in call["params"]]
    return [call for call in found if not kinds or call["call"] in kinds]


def run(code, *args, **settings):
    """Run Python code against the stand-in. Returns the `CompletedProcess`, with text output and `.calls`."""
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-c", code, *map(str, args)]
        result = subprocess.run(command, env=environment(log.name, **settings), capture_output=True, text=True)
        result.calls = calls(log=log.name)
    return result


def run_pytest(*arguments, expected_skips=(), log=None, **variables):
    """Run GPU tests on the stand-in, in a child pytest with these arguments, and return its `CompletedProcess`.

    Fails unless they pass. A skip is a failure too, unless its test's name or its reason is in `expected_skips`.
    """
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--require-gpu", f"--junitxml={report.name}"]
        env = environment(log or os.devnull) | variables
        done = subprocess.run([*command, *arguments], env=env, cwd=_ROOT, capture_output=True, text=True)
        assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
        cases = ElementTree.parse(report.name).iter("testcase")
    skips = [(case.get("name"), skip.get("message")) for case in cases for skip in case.iter("skipped")]
    unexpected = [skip for skip in skips if {skip[0].partition("[")[0], skip[1]}.isdisjoint(expected_skips)]
    assert not unexpected, f"these tests were skipped: {unexpected}"
    return done


def isolated(test):
    """Run a test in a child that has the stand-in loaded. Its fixtures and parameters must be picklable."""

    @functools.wraps(test)
    def in_child(**fixtures):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["cuda.bindings.driver", "cuda.pathfinder", "numpy", "pytest"])
        with tempfile.NamedTemporaryFile() as log, tempfile.NamedTemporaryFile("r") as report:
            where = (test.__code__.co_filename, test.__name__)
            child = context.Process(
                target=_child, args=(where, fixtures, library(), environment(log.name), report.name)
            )
            child.start()
            try:
                child.join()
            finally:
                child.kill()
            if child.exitcode:
                raise AssertionError(report.read() or f"the child ended with status {child.exitcode}")

    return in_child


def _child(where, fixtures, library_path, variables, report):
    os.environ.clear()
    os.environ.update(variables)
    ctypes.CDLL(str(library_path), ctypes.RTLD_GLOBAL)
    try:
        runpy.run_path(where[0])[where[1]].__wrapped__(**fixtures)
    except BaseException as problem:
        frames = [
            frame for frame, _ in traceback.walk_tb(problem.__traceback__) if frame.f_code.co_filename == where[0]
        ]
        variables = frames[-1].f_locals if frames else {}
        values = "".join(f"\n  {name} = {_show(value):.300}" for name, value in variables.items())
        Path(report).write_text(traceback.format_exc() + values)
        os._exit(1)


def _show(value):
    try:
        return repr(value)
    except Exception as problem:  # As for a GPUArray whose memory has been freed.
        return f"<{type(value).__name__}, whose repr raised {problem!r}>"
