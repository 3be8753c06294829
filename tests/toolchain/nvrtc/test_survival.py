"""NVRTC runs inside the process, and must not bring it down."""

import subprocess
import sys

import pytest
from support import environment, python

START = """
import os, signal, sys, threading, time, jitcache
from jitcache.toolchain.nvrtc import library as nvrtc_library
signal.signal(signal.SIGINT, signal.default_int_handler)
SLOW = "".join(f"__global__ void k{n}(float *x) {{ *x = powf(sinf(*x), x[1]); }}\\n" for n in range(60))
def build(source):
    return jitcache.build(source, arch=90, backend="nvrtc", cache_dir=False)
def wait_until_inside():
    while not nvrtc_library._running_calls:
        time.sleep(0.001)
"""


@pytest.mark.parametrize("delay", [0.001, 0.01, 0.03])
def test_ctrl_c_in_the_first_compile(delay):
    program = f"""{START}
threading.Thread(target=lambda: (wait_until_inside(), time.sleep({delay}), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    build(SLOW)
except KeyboardInterrupt:
    print(*build("__global__ void after() {{}}").kernels)
"""
    assert python(program).stdout == "after\n"


def test_ctrl_c_while_the_library_loads():
    program = f"""{START}
def interrupt(event, arguments):
    if event == "ctypes.dlopen" and "nvrtc" in str(arguments[0]) and not nvrtc_library._loaded:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
try:
    build(SLOW)
except KeyboardInterrupt:
    print(*build("__global__ void after() {{}}").kernels)
"""
    assert python(program).stdout == "after\n"


def test_an_interrupt_at_any_step_of_starting_and_waiting():
    program = f"""{START}
from jitcache.core import threads
from jitcache.core.deadline import Deadline
call, interrupted = nvrtc_library.Call("__global__ void k() {{}}", "k.cu", {{}}, [], [], "ptx"), 0
nvrtc_library.library()
for step in range(60):
    steps = iter(range(step))
    def trace(frame, event, argument):
        # A signal is never handled between the start of a with or finally block and its first call.
        if event in ("call", "return") and next(steps, None) is None:
            raise KeyboardInterrupt
        return trace
    try:
        sys.settrace(trace)
        call._replace().run(Deadline())
    except KeyboardInterrupt:
        interrupted += 1
    finally:
        sys.settrace(None)
print(interrupted > 10, call.run(Deadline()).succeeded, threading.stack_size())
"""
    assert python(program).stdout == "True True 0\n"


def test_a_deep_expression_with_an_unlimited_stack():
    program = (
        START
        + 'print(*build("__global__ void k(float *x) { float v = *x; *x = " + "1.5f + v * (" * 2000 + "v" + ")" * 2000 + "; }").kernels)'
    )
    command = ["sh", "-c", 'ulimit -s unlimited || ulimit -s 1024; exec "$@"', "sh", sys.executable, "-c", program]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "k\n"), done.stderr


def test_a_child_forked_during_a_compile_gets_an_error():
    program = f"""{START}
def in_child():
    if not os.fork():
        try:
            print(*build("__global__ void child() {{}}").kernels, flush=True)
        except jitcache.ToolchainError as error:
            print("spawn" in str(error), flush=True)
        os._exit(0)
    os.wait()
thread = threading.Thread(target=build, args=(SLOW,))
thread.start()
wait_until_inside()
in_child()
thread.join()
in_child()
"""
    assert python(program).stdout == "True\nchild\n"
