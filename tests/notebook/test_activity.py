import os
import threading
from pathlib import Path

from jitcache.notebook.activity import elapsed_time


def test_a_slow_build_shows_itself_and_stops_on_an_interrupt(kernel):
    # The preprocessor waits for a writer that never comes.
    os.mkfifo(kernel.folder / "endless.h")
    marker = f"-DWAITING_{os.urandom(6).hex()}"

    def compilers():
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                found += [path] * (marker.encode() in path.read_bytes())
            except OSError:
                continue
        return found

    running = []

    def interrupt(message):
        if message["msg_type"] == "display_data":
            running.extend(compilers())
            kernel.manager.interrupt_kernel()

    cell = kernel.attempt(f'%%cuda -I . -Xcompiler {marker}\n#include "endless.h"\n', on_message=interrupt)
    assert cell.reply["ename"] == "KeyboardInterrupt", cell.error
    assert cell.shown().startswith("Compiling")
    assert cell.of("update_display_data")[-1]["data"]["text/plain"] == ""
    assert running and not compilers()
    assert kernel.value("1 + 1") == "2"


def test_quick_builds_and_worker_threads_are_silent(kernel):
    cell = kernel.run(
        """import threading, time
from jitcache.notebook.activity import elapsed_time
def slow():
    with elapsed_time("k"):
        time.sleep(1.2)
with elapsed_time("k"):
    pass
worker = threading.Thread(target=slow); worker.start(); worker.join()"""
    )
    assert not cell.of("display_data")


def test_outside_a_kernel_nothing_is_started():
    import ipykernel  # noqa: F401

    before = threading.active_count()
    with elapsed_time("k"):
        assert threading.active_count() == before
