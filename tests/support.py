"""What the build tests share: a bare nvcc to judge by, new processes, and wrapper scripts."""

import contextlib
import inspect
import json
import os
import shlex
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jitcache.toolchain import discovery
from jitcache.toolchain.nvcc.command import STOP_FLAG

ROOT = Path(__file__).resolve().parents[1]
NVCC = discovery.require_nvcc(os.environ.get("JITCACHE_NVCC"), os.environ)
ARCH = "sm_90"
SAXPY = """
__global__ void saxpy(float a, const float *x, float *y, size_t n) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""
#: Its machine code differs for each value of the macro V.
STORE = '\nextern "C" __global__ void k(int *x) { *x = V; }\n'


def store(value):
    return STORE.replace("V", str(value))


def changed(artifact, **attributes):
    """A new artifact like this one, with other values for some attributes."""
    names = inspect.signature(type(artifact)).parameters
    return type(artifact)(**{name: getattr(artifact, name) for name in names} | attributes)


def sections(cubin):
    """A cubin's sections, by name. One that takes no room in the file is all zeros."""
    table, count, names = (struct.unpack_from(f, cubin, at)[0] for f, at in (("<Q", 40), ("<H", 60), ("<H", 62)))
    rows = [struct.unpack_from("<II16xQQ", cubin, table + 64 * index) for index in range(count)]
    empty = (8, 0x70000007, 0x7000000A)  # NOBITS, and relocatable code's global and shared memory.
    return {
        cubin[rows[names][2] + name :].partition(b"\0")[0].decode(): bytes(size)
        if kind in empty
        else cubin[at : at + size]
        for name, kind, at, size in rows
    }


def code(cubin):
    """A cubin's `.text.*` sections, by name."""
    found = {name: data for name, data in sections(cubin).items() if name.startswith(".text.")}
    assert found
    return found


def fresh(source, *options, arch=ARCH, phase="-cubin"):
    """What nvcc itself makes of a text or a file, in the current directory and environment."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(source, str):
            Path(folder, "kernel.cu").write_text(source)
            source = Path(folder, "kernel.cu")
        subprocess.run([NVCC, phase, f"-arch={arch}", *map(str, options), source, "-o", f"{folder}/out"], check=True)
        return Path(folder, "out").read_bytes()


def fresh_nvrtc(source, *options, name="kernel.cu"):
    """The cubin that NVRTC itself makes of a text, or None if it refuses."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), str(name).encode(), 0, [], [])
    flags = [f"-arch={ARCH}".encode(), b"-default-device", *(str(option).encode() for option in options)]
    if int(nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]):
        return None
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin)


def machine_code(cubin):
    """A cubin's code, whatever its functions are called."""
    return sorted(code(cubin).values())


def without_slots(text):
    """sm_90's instructions without the numbers that choose a slot in the table of addresses, in bank 4."""
    words = [int.from_bytes(text[at : at + 16], "little") for at in range(0, len(text), 16)]
    uses = [word >> 54 & 31 == 4 and word & 0xFFF in (0xAB9, 0xB82) for word in words]
    # A function's address is loaded through a register, which a move sets.
    return [
        word & ~(0x3FFFFF << 32) if used or (any(uses) and word & 0xFFF == 0x802) else word
        for word, used in zip(words, uses, strict=True)
    ]


def include_folder(home):
    """The folder in which the nvcc of the toolkit at `home` finds its headers."""
    return next(Path(home).glob("targets/*/include"), Path(home, "include"))


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def script(path, body):
    write(path, f"#!/bin/sh\n{body}\n").chmod(0o755)
    return str(path)


def wrapper(path, on_compile="", before="", flags=""):
    """An nvcc that runs `before` on each call, and `on_compile` when it is really about to compile."""
    body = f'{before}\ncase "$*" in *.cup*) {on_compile or ":"} ;; esac\nexec {shlex.quote(NVCC)} {flags} "$@"'
    return script(path, body)


def environment(**changes):
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    return {name: str(value) for name, value in (merged | changes).items() if value is not None}


def python(program, *arguments, check=True, cwd=None, **variables):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def cli(*arguments, cwd=None, **variables):
    command = [sys.executable, "-m", "jitcache", *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True)


#: Hides every nvcc from a child, including those in the usual folders.
HIDE_NVCC = {"PATH": "/nonexistent", "JITCACHE_NVCC": "/nonexistent/nvcc"}

#: Starts a program that is to find no NVRTC.
HIDE_NVRTC = "import sys; sys.modules['cuda.bindings.nvrtc'] = None\n"

BUILD = """
import json, pathlib, sys, warnings
import jitcache
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))
arguments = json.loads(sys.argv[1])
source = pathlib.Path(arguments.pop("path")) if "path" in arguments else arguments.pop("source")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        artifact = jitcache.build(source, **arguments)
        result = {name: getattr(artifact, name) for name in ("origin", "key", "miss_reason")}
        result.update(image=artifact.image.hex(), error=None)
    except jitcache.Error as error:
        result = {"error": type(error).__name__, "message": str(error), "image": ""}
print(json.dumps({**result, "processes": len(started), "warnings": [str(w.message) for w in caught]}))
"""


class Result(dict):
    __getattr__ = dict.__getitem__


def start_build(source, env=None, cwd=None, prefix="", **arguments):
    arguments = {"arch": ARCH, "path" if isinstance(source, Path) else "source": source, **arguments}
    command = [sys.executable, "-c", prefix + BUILD, json.dumps(arguments, default=str)]
    return subprocess.Popen(
        command, env=environment(**(env or {})), cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish_build(child):
    stdout, stderr = child.communicate(timeout=120)
    assert child.returncode == 0, stderr
    result = Result(json.loads(stdout), stderr=stderr)
    result["image"] = bytes.fromhex(result["image"])
    return result


def build_elsewhere(source, **arguments):
    """Build in a new process, and say how that went."""
    return finish_build(start_build(source, **arguments))


@contextlib.contextmanager
def processes():
    """The commands that this process starts meanwhile."""
    commands, real = [], subprocess.Popen.__init__

    def spy(self, command, *arguments, **keywords):
        commands.append(command)
        real(self, command, *arguments, **keywords)

    subprocess.Popen.__init__ = spy
    try:
        yield commands
    finally:
        subprocess.Popen.__init__ = real


def compiles(commands):
    return sum(any(str(word).endswith(".cup") for word in command) for command in commands)


def preprocessor_runs(commands):
    return sum(f"-Xcicc {STOP_FLAG}" in " ".join(map(str, command)) for command in commands)


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def wait_until(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
